"""The samples that the users of a batch of envs hold."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from wfl_gym.learning.datasets.builtin.generated import GeneratedDataset
from wfl_gym.learning.datasets.dataset import Dataset, Samples
from wfl_gym.learning.datasets.encoding.encoder import check_split_range
from wfl_gym.learning.partitions import batch_splits, splits
from wfl_gym.learning.partitions.inference import reject_partition_settings
from wfl_gym.scenario import LOSS_CAP, Scenario
from wfl_gym.utils import stream_ids, streams
from wfl_gym.utils.arrays import FloatArray, IntArray
from wfl_gym.utils.limits import check_size


class Population:
    """The partition of a dataset among the U users of each of B envs.

    User i of env b holds the rows `sample_indices[b, offsets[b, i]:offsets[b, i + 1]]` of `train`.

    Attributes:
        counts: (B, U) K_i, each user's sample count. Every row sums to `sample_count`, K.
        offsets: (B, U + 1) the cumulative counts.
        sample_indices: (B, K) rows of `train`.
        test_indices: (B, test size) rows of `test`.
        class_labels: the label of each output; empty for regression.
        feature_names: the name of each input, if the dataset is a table.
        target_mean, target_std: a table's regression target is mean + std × the stored value.
        user_ids: each user's id in a natural partition, and otherwise its index.
        unused_sample_count: the samples of a stored training set that no user holds.
        loss_cap: the loss at which an episode has diverged.
        has_integer_inputs: whether the features are integers, such as tokens, held exactly.
    """

    def __init__(self, scenario: Scenario, source: Dataset | GeneratedDataset, num_envs: int):
        self.scenario = scenario
        self.source = source
        self.sample_shape = source.shape
        self.input_size = math.prod(source.shape)
        self.counts = np.tile(splits.sample_counts(scenario), (num_envs, 1))
        self.sample_count = int(self.counts[0].sum())
        self.offsets = np.zeros((num_envs, scenario.users + 1), np.int64)
        self.user_ids: tuple[Any, ...] = tuple(range(scenario.users))
        self.class_labels: tuple[Any, ...] = ()
        self.feature_names: tuple[str, ...] = ()
        self.class_count, self.loss_cap, self.has_integer_inputs = 0, LOSS_CAP, False
        self.target_mean, self.target_std = 0.0, 1.0
        self.unused_sample_count, self._has_fixed_partition = 0, False
        self._relabeled: Dataset | None = None
        if isinstance(source, Dataset):
            self._initialize_stored(source, num_envs)
        else:
            self._initialize_generated(source, num_envs)
        for name in ("dirichlet", "shards"):
            if getattr(scenario, name) is not None and not self.class_count:
                raise ValueError(f"{name} skews labels, and {source.name!r} is a regression")

    def _initialize_stored(self, dataset: Dataset, num_envs: int) -> None:
        self.target_mean, self.target_std = dataset.target_mean, dataset.target_std
        self.class_count, self.class_labels = dataset.class_count, dataset.class_labels
        self.output_size = dataset.class_count or dataset.train.targets.shape[1]
        self.loss_cap, self.has_integer_inputs = dataset.loss_cap, dataset.has_integer_inputs
        self.user_ids, self.feature_names = dataset.user_ids or self.user_ids, dataset.feature_names
        fixed_indices = self._find_fixed_indices(dataset)
        train_size, test_size = len(dataset.train.features), len(dataset.test.features)
        if self.sample_count > train_size:
            raise ValueError(
                f"the users hold {self.sample_count:,} samples, but {dataset.name} has only "
                f"{train_size:,} training samples: lower samples or total_samples"
            )
        self.unused_sample_count = train_size - self.sample_count
        self.sample_indices = np.zeros((num_envs, self.sample_count), np.int64)
        self.test_indices = np.broadcast_to(np.arange(test_size), (num_envs, test_size))
        if fixed_indices is not None:
            self.sample_indices[:], self._has_fixed_partition = fixed_indices, True

    def _find_fixed_indices(self, dataset: Dataset) -> IntArray | None:
        """The sample indices of a natural partition or of `split`, the same for every seed."""
        if dataset.user_indices is not None:
            reject_partition_settings(dict(self.scenario))  # `randomize` may have set them
            if not np.array_equal(np.bincount(dataset.user_indices), self.counts[0]):
                raise ValueError(f"users and samples do not match the partition of {dataset.name}")
            return np.argsort(dataset.user_indices, kind="stable")
        if self.scenario.split is None:
            return None
        check_split_range(self.scenario.split, len(dataset.train.features))
        indices = np.concatenate(self.scenario.split)
        if (occurrences := np.bincount(indices)).max() > 1:
            raise ValueError(f"split assigns sample {occurrences.argmax()} more than once")
        return indices

    def _initialize_generated(self, dataset: GeneratedDataset, num_envs: int) -> None:
        if self.scenario.split is not None:
            raise ValueError(f"split needs a stored dataset; {dataset.name!r} is generated")
        self.output_size = dataset.output_size
        test_size = dataset.test_size + dataset.test_size_per_user * self.scenario.users
        row_count = num_envs * (self.sample_count + test_size)
        check_size("envs × generated values", row_count * (self.input_size + self.output_size))
        self._generated = Samples(
            np.zeros((row_count, self.input_size), np.float32),
            np.zeros((row_count, self.output_size), np.float32),
        )
        row_indices = np.arange(row_count).reshape(num_envs, -1)
        self.sample_indices = row_indices[:, : self.sample_count].copy()
        self.test_indices = row_indices[:, self.sample_count :]

    @property
    def train(self) -> Samples:
        source = self._relabeled or self.source
        return source.train if isinstance(source, Dataset) else self._generated

    @property
    def test(self) -> Samples:
        source = self._relabeled or self.source
        return source.test if isinstance(source, Dataset) else self._generated

    @functools.cached_property
    def flipped_targets(self) -> FloatArray:
        """The training labels with class c replaced by `class_count` − 1 − c."""
        return self.class_count - 1 - self.train.targets

    def expand_classes(self, output_size: int) -> None:
        """Make each integer label its own output index, if a larger output layer has them all.

        The partition is still drawn from `source`, so it does not depend on the model.
        """
        source, labels = self.source, self.class_labels
        if not (isinstance(source, Dataset) and labels and output_size > self.output_size):
            return
        if all(not isinstance(label, str) and label in range(output_size) for label in labels):
            self._relabeled = source.index_by_label(output_size)
            self.class_labels = self._relabeled.class_labels
            self.class_count = self.output_size = output_size

    def reset(self, env_indices: IntArray, keys: IntArray) -> None:
        """Draw these envs' partitions in place. Threads may reset disjoint envs concurrently."""
        if len(keys) != len(env_indices):
            raise ValueError(f"keys has length {len(keys)}; expected {len(env_indices)}")
        if not len(keys):
            return
        scenario = self.scenario
        if scenario.quantity_skew is not None:
            for env_index, key in zip(env_indices, keys, strict=True):
                generator = streams.make_generator(key, stream_ids.QUANTITY)
                self.counts[env_index] = splits.draw_skewed_counts(
                    generator, scenario.quantity_skew, scenario.users, self.sample_count
                )
        counts = self.counts[env_indices]
        self.offsets[env_indices, 1:] = counts.cumsum(axis=1)
        if isinstance(self.source, GeneratedDataset):
            drawn = self.source.draw_samples(keys, counts)
            for array, values in zip(self._generated, drawn, strict=True):
                array.reshape(len(self.counts), *values.shape[1:])[env_indices] = values
        elif not self._has_fixed_partition:
            self.sample_indices[env_indices] = self._draw_indices(self.source, keys, counts)

    def _draw_indices(self, dataset: Dataset, keys: IntArray, counts: IntArray) -> ArrayLike:
        alpha, shard_count = self.scenario.dirichlet, self.scenario.shards
        if alpha is not None:
            return batch_splits.draw_dirichlet_indices(keys, dataset, counts, alpha)
        if shard_count is None:
            return batch_splits.draw_iid_indices(keys, dataset, self.sample_count)
        group_count = self.scenario.shard_groups or 1
        generators = (streams.make_generator(key, stream_ids.SPLIT) for key in keys)
        return [
            splits.draw_shard_indices(generator, dataset, env_counts, shard_count, group_count)
            for generator, env_counts in zip(generators, counts, strict=True)
        ]

    def samples_of(self, env_index: int, user: int | None = None) -> Samples:
        """A copy of one user's samples, or of all K."""
        indices = self.sample_indices[env_index]
        if user is not None:
            indices = indices[self.offsets[env_index, user] : self.offsets[env_index, user + 1]]
        return Samples(*(array[indices] for array in self.train))

    def test_samples_of(self, env_index: int) -> Samples:
        """A copy of an env's test samples."""
        return Samples(*(array[self.test_indices[env_index]] for array in self.test))

    def describe(self) -> dict[str, Any]:
        """The dataset's name, sizes and checksum, to record with a result."""
        stored = self.source if isinstance(self.source, Dataset) else None
        return {
            "name": self.source.name,
            "train_size": len(stored.train.features) if stored else self.sample_count,
            "test_size": self.test_indices.shape[1],
            "sha256": stored.checksum if stored else "generated from the seed",
        }
