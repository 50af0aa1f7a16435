"""Loading the dataset that a scenario names."""

import functools
import hashlib
import os
from pathlib import Path
from typing import Any

from wfl_gym.learning.datasets.builtin.catalog import load_builtin_dataset
from wfl_gym.learning.datasets.builtin.generated import GeneratedDataset
from wfl_gym.learning.datasets.dataset import Dataset
from wfl_gym.learning.datasets.encoding.encoder import encode_dataset
from wfl_gym.learning.datasets.readers.user_data import is_builtin_name, read_user_data
from wfl_gym.scenario import Scenario
from wfl_gym.scenario.data import SOURCE_SETTINGS, DataSettings
from wfl_gym.utils.files import check_file


def load_dataset(scenario: Scenario) -> Dataset | GeneratedDataset:
    source = scenario.dataset
    if not is_builtin_name(source):
        if isinstance(source, str | os.PathLike) and (checksum := _hash_table_file(source)):
            names = ("dataset", "task", "split", *SOURCE_SETTINGS)
            return _load_table_file(checksum, **{name: getattr(scenario, name) for name in names})
        return encode_dataset(read_user_data(scenario), scenario)
    for name in SOURCE_SETTINGS:
        if getattr(scenario, name) is not None:
            raise ValueError(f"{name} applies to your own dataset, and {source!r} is built in")
    dataset = load_builtin_dataset(source)
    task = "classification" if isinstance(dataset, Dataset) else "regression"
    if scenario.task not in (None, task):
        raise ValueError(f"task is {scenario.task!r}, but the dataset {source!r} is a {task}")
    return dataset


def _hash_table_file(source: str | os.PathLike[str]) -> bytes | None:
    """The SHA-256 of a CSV file, or None for any other path."""
    if Path(source).suffix.lower() != ".csv":
        return None
    from wfl_gym.utils.tables import MAX_CSV_BYTES  # it imports pandas

    return hashlib.sha256(check_file(source, MAX_CSV_BYTES).read_bytes()).digest()


@functools.lru_cache(maxsize=1)
def _load_table_file(checksum: bytes, **values: Any) -> Dataset:
    """A comparison builds many envs on one file, and parsing it would take most of their time."""
    settings = DataSettings.model_construct(**values)
    return encode_dataset(read_user_data(settings), settings)
