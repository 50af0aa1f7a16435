"""Rules that select users and allocate the band for short rounds."""

import math
from typing import ClassVar

import numpy as np

from wfl_baselines.assignments import assign_by_preference
from wfl_baselines.policy import Rule
from wfl_baselines.rules.convergence_bound import BoundRule
from wfl_gym.matching import match_weights
from wfl_gym.radio.links.curves import interpolate_curve
from wfl_gym.radio.links.query import LinkQuery
from wfl_gym.radio.links.request import LinkRequest
from wfl_gym.radio.multiple_access.allocators import compute_min_width
from wfl_gym.scenario.resolved import ResolvedScenario
from wfl_gym.utils.arrays import BoolArray, FloatArray, IntArray, Observation
from wfl_gym.utils.jit import kernel
from wfl_gym.utils.settings import Count, Positive, Settings, UnitInterval

_BISECTION_STEPS = 26
_MIN_DURATION, _MAX_DURATION = 1e-6, 1e6  # s
_LIMIT_FRACTION = 0.999  # the observation's links differ from the env's by rounding


class FastConvergence(BoundRule):
    """Add the user that lengthens the round least, while the bound for `time_limit` decreases."""

    class Parameters(Settings):
        phi: Positive = 0.05
        """φ, the bound's free constant. A higher value selects more users."""
        count: Count | None = None
        """A fixed number of users, in place of the bound."""

    grid: ClassVar = {"phi": (0.005, 0.015, 0.05, 0.15, 0.5, 1.5, 5)}

    @classmethod
    def find_missing_setting(cls, scenario: ResolvedScenario) -> str | None:
        if not scenario.resources.divides_band or scenario.bandwidth_allocator != "min-delay":
            return 'multiple_access="fdma" and bandwidth_allocator="min-delay"'
        return super().find_missing_setting(scenario) if scenario.time_limit else "a time_limit"

    def choose(self, observation: Observation) -> IntArray:
        scenario, fixed_count, users = self.scenario, self.parameters.count, self.scenario.users
        bound = self.estimate_bound(observation, scenario.local_steps)
        search = FastestUserSearch(self.query_links(observation))
        is_selected = np.zeros(observation["samples"].shape, bool)
        is_active, last_gap = np.ones(len(is_selected), bool), np.full(len(is_selected), np.inf)
        time_limit = np.asarray(scenario.time_limit)
        for count in range(1, min(fixed_count or users, users) + 1):
            next_user, duration = search.find_next_users(is_selected, is_active)
            is_active &= next_user < users
            if not fixed_count:
                rounds = np.minimum(np.floor(time_limit / duration[:, None]), scenario.rounds)
                variance = (users - count) / (count * max(users - 1, 1))
                gap = bound.compute_gap(rounds, scenario.local_steps, variance)[:, 0]
                is_active &= gap <= last_gap
                last_gap = gap
            if not is_active.any():
                break
            is_selected[is_active, next_user[is_active]] = True
        return np.where(is_selected, np.arange(users), users)


class FastestUserSearch:
    """Finds the user whose addition gives the shortest round under `min-delay`."""

    def __init__(self, query: LinkQuery) -> None:
        model, workload = query.model, query.compute_workload(LinkRequest())
        sinr = query.state.sinr[:, :, 0]
        upload_budget = workload.energy_budget - workload.compute_energy
        headroom = upload_budget * sinr / (model.max_power * workload.payload)
        capacity, _, self._affordable_tables = model.tables
        affordable_capacity = np.zeros(sinr.shape)
        _fill_affordable_capacity(capacity, self._affordable_tables, headroom, affordable_capacity)
        # Each user's terms, in the order of the allocator's rows
        terms = workload.overhead_delay, workload.payload, sinr, sinr / model.max_power
        self._terms = np.stack(np.broadcast_arrays(*terms, affordable_capacity), axis=2)
        self._total_width = float(query.scenario.blocks)
        limit = np.minimum(model.max_delay[:, 0] * _LIMIT_FRACTION, _MAX_DURATION)
        self._max_durations = np.full(len(sinr), limit)

    def find_next_users(
        self, is_selected: BoolArray, is_active: BoolArray
    ) -> tuple[IntArray, FloatArray]:
        """(B,) The user and the round's duration (s). The user is U if the env is not in
        `is_active`, or if any further user would exceed `delay_limit`."""
        next_users = np.full(len(is_selected), is_selected.shape[1])
        durations = self._max_durations.copy()
        tables, terms, width = self._affordable_tables, self._terms, self._total_width
        _find_next_users(tables, terms, width, is_selected, is_active, next_users, durations)
        return next_users, durations


@kernel
def _fill_affordable_capacity(
    capacity_tables: FloatArray,
    affordable_tables: FloatArray,
    headroom: FloatArray,
    out: FloatArray,
) -> None:
    """The capacity at the highest SINR within the energy budget, where `headroom` exceeds 1."""
    for env in range(len(out)):
        law = min(env, len(capacity_tables) - 1)
        for user in range(out.shape[1]):
            if headroom[env, user] > 1:
                sinr = interpolate_curve(affordable_tables[law], math.log(headroom[env, user]))
                out[env, user] = interpolate_curve(capacity_tables[law], math.log(sinr))


@kernel
def _find_next_users(
    affordable_tables: FloatArray,
    terms: FloatArray,
    total_width: float,
    is_selected: BoolArray,
    is_active: BoolArray,
    next_users: IntArray,
    durations: FloatArray,
) -> None:
    """Bisects the least duration at which the selected users and the narrowest other one fit the
    band, so one bisection serves all candidates. `durations` holds the upper limits."""
    for env in range(len(terms)):
        if not is_active[env]:
            continue
        affordable = affordable_tables[min(env, len(affordable_tables) - 1)]
        low = _MIN_DURATION
        for _ in range(_BISECTION_STEPS):
            duration = math.sqrt(low * durations[env])
            selected_width, min_width, narrowest_user = 0.0, math.inf, 0
            for user in range(terms.shape[1]):
                width = compute_min_width(affordable, terms[env, user], duration)
                if is_selected[env, user]:
                    selected_width += width
                elif width < min_width:
                    min_width, narrowest_user = width, user
            if selected_width + min_width <= total_width:
                next_users[env], durations[env] = narrowest_user, duration
            else:
                low = duration


class ConvergenceTime(Rule):
    """Sample users by update norm and proximity, on the blocks that minimize the largest delay."""

    class Parameters(Settings):
        alpha: UnitInterval = 0.85
        """The weight of the update norm. Proximity has the weight 1 − alpha."""

    extra_observations = ("update_norm",)
    grid: ClassVar = {"alpha": (0.5, 0.7, 0.85, 1)}

    @classmethod
    def find_missing_setting(cls, scenario: ResolvedScenario) -> str | None:
        if scenario.resources.has_shared_blocks or scenario.resources.is_analog:
            return 'orthogonal links: set cells=1, and multiple_access="ofdma" or "fdma"'
        return super().find_missing_setting(scenario)

    def choose(self, observation: Observation) -> IntArray:
        keys = self.draw_sampling_keys(self.compute_probabilities(observation))
        return minimize_largest_delay(assign_by_preference(keys, observation), observation)

    def compute_probabilities(self, observation: Observation) -> FloatArray:
        """(B, U) Each user's probability in the first draw."""
        # The distance is not observed. Up to a factor, the power law gives it from the SINR.
        log_sinr = observation["log_sinr"].astype(float).mean(axis=2)
        exponent = np.maximum(self.scenario.path_loss_exponent, 1e-6)
        distance = 10 ** ((log_sinr.min(axis=1, keepdims=True) - log_sinr) / exponent)
        alpha, norm = self.parameters.alpha, observation["update_norm"].astype(float)
        return alpha * _normalize_rows(norm) + (1 - alpha) * _normalize_rows(1 - distance)


def _normalize_rows(weights: FloatArray) -> FloatArray:
    """A row of zeros becomes uniform."""
    return (weights + 1e-30) / (weights + 1e-30).sum(axis=1, keepdims=True)


def minimize_largest_delay(assignment: IntArray, observation: Observation) -> IntArray:
    """The users of `assignment`, on the feasible blocks with the least largest delay. Among such
    assignments, it maximizes the expected number of received packets."""
    num_envs, users, blocks = observation["success"].shape
    envs, is_used = np.arange(num_envs)[:, None], assignment < users
    senders = np.minimum(assignment, users - 1)
    success = observation["success"][envs, senders] * is_used[:, :, None]
    delay = observation["delay_share"][envs, senders]
    thresholds = np.sort(delay.reshape(num_envs, -1))

    def match_below(index: IntArray) -> IntArray:
        is_allowed = (success > 0) & (delay <= thresholds[envs, index[:, None]][:, :, None])
        return match_weights((blocks + success.astype(float)) * is_allowed)

    low, high = np.zeros(num_envs, np.int64), np.full(num_envs, blocks**2 - 1)
    while (low < high).any():
        middle = (low + high) // 2
        is_complete = (match_below(middle) < blocks).sum(axis=1) == is_used.sum(axis=1)
        low, high = np.where(is_complete, low, middle + 1), np.where(is_complete, middle, high)
    return np.hstack([assignment, np.full((num_envs, 1), users)])[envs, match_below(high)]
