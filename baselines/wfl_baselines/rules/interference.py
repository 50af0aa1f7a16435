"""Matching for links that interfere: under NOMA, across cells, or both."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from wfl_baselines.assignments import gather_assigned
from wfl_baselines.rules.residual import ResidualCorrection, ResidualMatching, compute_base_values
from wfl_gym.matching import match_weights
from wfl_gym.radio.links.query import LinkQuery, find_assigned_users
from wfl_gym.scenario.resolved import ResolvedScenario
from wfl_gym.utils.arrays import FloatArray, IntArray, Observation

# The values (B, U, 1 or C), from an assignment and its entries' success probabilities (B, C)
ValueUpdate = Callable[[IntArray, FloatArray], FloatArray]


class LayeredMatching(ResidualMatching):
    """Match each NOMA layer or cell in turn, counting the interference to and from the others."""

    needs_reports = False
    grid: ClassVar = {"gain": (0.25, 0.5, 1, 2), "p": (0, 1, 2, 3), "repeats": (1, 2, 4)}

    @classmethod
    def find_missing_setting(cls, scenario: ResolvedScenario) -> str | None:
        if not scenario.resources.has_shared_blocks:
            return 'shared blocks: set multiple_access="noma", or cells above 1'
        return None

    def initialize_values(self, observation: Observation) -> tuple[FloatArray, ValueUpdate]:
        """Each user's value (B, U, 1), or its value on each entry, and their update in a sweep."""
        values = compute_base_values(self, observation)
        correction = ResidualCorrection(values, observation, self.parameters.gain)

        def update_values(assignment: IntArray, success: FloatArray) -> FloatArray:
            weights = compute_expected_samples(assignment, success, observation)
            return correction.update_values(weights)[:, :, None]

        return values[:, :, None], update_values

    def choose(self, observation: Observation) -> IntArray:
        values, update_values = self.initialize_values(observation)
        query = self.query_links(observation)
        users, blocks = self.scenario.users, self.scenario.blocks
        # A group is the R entries of one layer of one station.
        assignment = np.full((len(values), self.scenario.resource_count), users)
        for sweep in range(self.parameters.repeats):
            if sweep:
                links = query.evaluate_assignments(assignment, averages_interferers=False)
                values = update_values(assignment, 1 - links.error_rate)
            for start in range(0, assignment.shape[1], blocks):
                group = slice(start, start + blocks)
                assignment[:, group] = users
                assignment[:, group] = match_weights(
                    _compute_gains(query, assignment, group, values)
                )
        return assignment


def compute_expected_samples(
    assignment: IntArray, success: FloatArray, observation: Observation
) -> FloatArray:
    """(B, U) Each user's `samples` times the `success` (B, C) of its entry."""
    samples = observation["samples"]
    return samples * gather_assigned(assignment, success[:, None].repeat(samples.shape[1], 1))


def _compute_gains(
    query: LinkQuery, assignment: IntArray, group: slice, values: FloatArray
) -> FloatArray:
    """(B, U, R) The change in a block's Σ values·success from putting a user on it in `group`.

    Blocks do not interfere with each other, so one alternative evaluates a user on all of them.
    """
    num_envs, users, column_count = values.shape
    alternatives = assignment[:, None].repeat(users + 1, axis=1)
    alternatives[:, :, group] = np.arange(users + 1)[:, None]
    links = query.evaluate_assignments(alternatives, averages_interferers=False)
    entry_values = np.pad(values, ((0, 0), (0, 1), (0, 0)))[
        np.arange(num_envs)[:, None, None], alternatives, np.arange(column_count)
    ]
    expected = entry_values * (1 - links.error_rate)
    totals = expected.reshape(num_envs, users + 1, -1, group.stop - group.start).sum(axis=2)
    is_free = ~find_assigned_users(assignment, users)
    return (totals[:, :-1] - totals[:, -1:]) * (is_free[:, :, None] & links.feasible[:, :-1, group])
