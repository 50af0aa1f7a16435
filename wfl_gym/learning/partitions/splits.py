"""Each user's sample count, and the partition into shards."""

import numpy as np

from wfl_gym.learning.datasets.dataset import Dataset
from wfl_gym.scenario import Scenario
from wfl_gym.utils.arrays import FloatArray, IntArray


def sample_counts(scenario: Scenario) -> IntArray:
    """K_i, before any quantity skew."""
    if scenario.split is not None:
        return np.array([len(indices) for indices in scenario.split])
    counts = np.resize(scenario.samples, scenario.users)
    if scenario.total_samples is None:
        return counts
    return apportion_samples(counts / counts.sum(), scenario.total_samples)


def apportion_samples(fractions: FloatArray, total: int) -> IntArray:
    """Integer counts of at least 1 that sum to `total`, by the largest remainder method."""
    quotas = fractions * total
    while (is_below_one := quotas < 1).any():
        # Raise these quotas to 1, and rescale the larger ones to keep the total.
        quotas[is_below_one] = 1
        is_above_one = quotas > 1
        quotas[is_above_one] *= (total - (~is_above_one).sum()) / max(quotas[is_above_one].sum(), 1)
    counts = np.floor(quotas).astype(np.int64)
    counts[np.argsort(counts - quotas, kind="stable")[: total - counts.sum()]] += 1
    return counts


def draw_skewed_counts(
    generator: np.random.Generator, alpha: float, user_count: int, total: int
) -> IntArray:
    """Counts whose fractions of `total` are Dirichlet(α)."""
    log_weights = np.log(generator.gamma(alpha + 1, size=user_count))
    log_weights -= generator.exponential(size=user_count) / alpha
    weights = np.exp(log_weights - log_weights.max())
    return apportion_samples(weights / weights.sum(), total)


def draw_shard_indices(
    generator: np.random.Generator,
    dataset: Dataset,
    counts: IntArray,
    shard_count: int,
    group_count: int,
) -> IntArray:
    """The rows of K samples, ordered by user. Each user has `shard_count` shards of sorted rows.

    User i is in group i mod `group_count`, and a group's shards are adjacent.
    """
    indices = generator.choice(len(dataset.train.features), counts.sum(), replace=False)
    sorted_indices = indices[np.argsort(dataset.class_indices[indices], kind="stable")]
    shard_sizes = ((counts[:, None] + np.arange(shard_count)) // shard_count).ravel()
    order = generator.permutation(len(shard_sizes))
    order = order[np.argsort(order // shard_count % group_count, kind="stable")]
    users = np.repeat(order // shard_count, shard_sizes[order])
    return sorted_indices[np.argsort(users, kind="stable")]
