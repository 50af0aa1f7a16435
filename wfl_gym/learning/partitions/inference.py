"""The settings that follow from a user's dataset: its size, or its natural partition."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from wfl_gym.learning.datasets.holdout import choose_user_test_samples, count_test_samples
from wfl_gym.learning.datasets.readers.user_data import (
    has_natural_partition,
    is_builtin_name,
    read_user_data,
)
from wfl_gym.scenario.data import SOURCE_SETTINGS, DataSettings

_PARTITION_SETTINGS = (
    "total_samples",
    "dirichlet",
    "shards",
    "shard_groups",
    "quantity_skew",
    "split",
)


def infer_partition_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The caller's `settings`, with the user and sample counts that the data implies.

    They replace an id's values. A caller's own value that contradicts the data is an error.
    """
    inferred = dict(settings)
    if isinstance(split := settings.get("split"), Sized) and len(split):
        inferred.setdefault("users", len(split))
    names = ("dataset", "users", *SOURCE_SETTINGS)
    source = DataSettings(**{name: settings[name] for name in names if name in settings})
    if is_builtin_name(source.dataset):
        return inferred
    if not has_natural_partition(source):
        if all(settings.get(name) is None for name in ("samples", "total_samples", "split")):
            data = read_user_data(source)
            row_count = len(data.train[0])
            inferred["total_samples"] = row_count - (not data.test) * count_test_samples(row_count)
        return inferred
    reject_partition_settings(settings)
    data = read_user_data(source)
    user_indices = data.user_indices
    assert user_indices is not None
    if not data.test:
        user_indices = user_indices[~choose_user_test_samples(user_indices)]
    implied: dict[str, Any] = {
        "users": len(data.user_ids),
        "samples": tuple(np.bincount(user_indices).tolist()),
    }
    for name, value in implied.items():
        if name in settings and not np.array_equal(settings[name], value):
            raise ValueError(
                f"{name} is {settings[name]!r:.60}, but the dataset gives {value!r:.60}: omit it"
            )
    return inferred | implied | dict.fromkeys(_PARTITION_SETTINGS)


def reject_partition_settings(settings: Mapping[str, Any]) -> None:
    for name in _PARTITION_SETTINGS:
        if settings.get(name) is not None:
            raise ValueError(f"{name} can't be given: the dataset is already divided by user")
