"""A round's duration, its costs besides the senders', and the limits that truncate it."""

from typing import NamedTuple

import numpy as np

from wfl_gym.components.base import is_overridden
from wfl_gym.hierarchy import is_cloud_round
from wfl_gym.learning.aggregation import Aggregator
from wfl_gym.mdp.scheduling import Scheduler
from wfl_gym.radio.links.model import Workload, read_broadcast, to_matrix
from wfl_gym.radio.links.request import LinkRequest
from wfl_gym.radio.radio import Radio, find_users_able_to_train
from wfl_gym.scenario import Scenario
from wfl_gym.state import State
from wfl_gym.utils.arrays import BoolArray, FloatArray, IntArray
from wfl_gym.utils.jit import kernel, subroutine

_BISECTION_STEPS = 50
_TOLERANCE = 1e-9  # a round that ends on a limit, up to rounding, is complete


class _Timeline(NamedTuple):
    """Each user's report, training and upload, as arrays (B, U). `block_wait` is (B, C)."""

    report_delay: FloatArray
    report_energy: FloatArray
    overhead_delay: FloatArray
    compute_delay: FloatArray
    compute_energy: FloatArray
    block: IntArray
    block_wait: FloatArray
    delay: FloatArray
    energy: FloatArray


def has_server_cost(scenario: Scenario, aggregator: Aggregator) -> bool:
    """Whether a round may go on after its uploads."""
    has_backhaul = bool(scenario.backhaul_delay or scenario.backhaul_energy)
    return has_backhaul or is_overridden(aggregator.compute_server_cost, Aggregator)


class RoundClock:
    """Completes the `uplink` that the multiple-access scheme has filled.

    Attributes:
        duration: (B,) The round's duration (s), or −1 where that is the longest user's delay.
        is_cut: (B,) Whether `time_limit` or `total_energy_limit` stopped the round.
        server_energy: (B,) The energy of the backhaul and of the aggregator (J).
    """

    def __init__(
        self,
        state: State,
        radio: Radio,
        scheduler: Scheduler,
        aggregator: Aggregator,
        trains_all_users: bool,
    ) -> None:
        self.state, self.radio, self.scheduler = state, radio, scheduler
        self.scenario = scenario = radio.scenario
        self._trains_all_users = trains_all_users
        self.has_budget = scenario.time_limit is not None or scenario.total_energy_limit is not None
        self._is_needed = self.has_budget or trains_all_users or scenario.report_bits is not None
        self._aggregator = aggregator
        self._has_server_cost = has_server_cost(scenario, aggregator)
        self._training: tuple[BoolArray, FloatArray] | None = None  # who trains, and until when
        period = scenario.round_period if scenario.is_asynchronous else -1.0
        self.duration = np.full(len(state.episode.keys), period)
        self.is_cut: BoolArray = np.zeros(len(self.duration), bool)
        self.server_energy = np.zeros(len(self.duration))

    def finish_round(self) -> None:
        if self._is_needed or self.scheduler.request.deadline is not None:
            self._finish_users()
        elif self._has_server_cost:
            self.duration[:] = self.state.transition.uplink.delay.max(axis=1)
        if self._has_server_cost:
            self._add_server_cost()

    def finish_isolated_round(self) -> None:
        """A round in which every user that is within its limits trains, and none communicates."""
        radio, uplink = self.state.radio, self.state.transition.uplink
        delay, energy = radio.compute_delay, radio.compute_energy - radio.packet_energy
        is_training = (radio.energy_budget > energy) & (delay < self.scenario.max_delay)
        uplink.delay[:], uplink.energy[:] = delay * is_training, energy * is_training
        uplink.error_rate[:], self._training = 1, (is_training, delay)
        if self.has_budget:
            workload = self.radio.query.compute_workload(LinkRequest())
            workload = workload._replace(overhead_delay=delay, compute_energy=energy)
            self._stop_work(workload, None, is_training)

    def find_trained_users(self) -> BoolArray:
        """(B, U) The users that finished their local training, whether or not a packet arrived."""
        uplink = self.state.transition.uplink
        if self._training is None:
            return uplink.transmitted
        is_training, end_time = self._training
        return uplink.received | (is_training & (uplink.delay >= end_time))

    def _finish_users(self) -> None:
        request, radio = self.scheduler.request, self.state.radio
        uplink = self.state.transition.uplink
        is_training = uplink.transmitted
        if self._trains_all_users:
            is_idle = find_users_able_to_train(self.scenario, radio) & ~uplink.transmitted
            np.copyto(uplink.energy, radio.compute_energy, where=is_idle)
            np.copyto(uplink.delay, radio.overhead_delay, where=is_idle)
            is_training = is_training | is_idle
        workload = self.scheduler.workload or self.radio.query.compute_workload(request)
        self._training = is_training, workload.overhead_delay
        self._stop_work(workload, request.deadline, uplink.transmitted)

    def _stop_work(
        self, workload: Workload, deadline: FloatArray | None, is_awaited: BoolArray
    ) -> None:
        """End the users' work at the deadline or on a budget, and set the round's duration."""
        scenario, radio, transition = self.scenario, self.state.radio, self.state.transition
        uplink = transition.uplink
        timeline = _Timeline(
            radio.report_delay,
            radio.report_energy,
            workload.overhead_delay,
            workload.compute_delay,
            workload.compute_energy,
            transition.schedule.block,
            radio.block_wait,
            uplink.delay,
            uplink.energy,
        )
        end_time = np.maximum(uplink.delay, radio.report_delay).max(axis=1, keepdims=True)
        if deadline is not None:
            end_time = np.minimum(end_time, deadline)
        duration, stop_time = end_time, self._find_remaining_time()
        if scenario.is_asynchronous:
            duration = scenario.round_period + 0 * end_time
        elif scenario.time_limit is not None:  # with no sender, the station waits until its timeout
            timeout = scenario.delay_unit if deadline is None else deadline
            is_empty = ~is_awaited.any(axis=1, keepdims=True)
            duration = np.where(is_empty, np.maximum(end_time, timeout), end_time)
        _stop_users(timeline, end_time, self._find_remaining_energy(), stop_time, uplink.received)
        self._set_duration(duration, stop_time)

    @np.errstate(divide="ignore", invalid="ignore")  # a cost may be 0
    def _add_server_cost(self, has_energy_cost: bool = True) -> None:
        """Append the backhaul and the aggregator's work to the round, as far as the budget goes."""
        scenario, uplink = self.scenario, self.state.transition.uplink
        is_due = is_cloud_round(scenario, self.state.episode.round_index)
        delay = scenario.backhaul_delay * is_due
        energy = scenario.backhaul_energy * scenario.cells * is_due
        if (cost := self._aggregator.compute_server_cost(uplink.received)) is not None:
            delay, energy = delay + cost[0], energy + cost[1]
        energy = energy * has_energy_cost
        if self.has_budget:
            time_left = self._find_remaining_time()[:, 0] - self.duration
            energy_left = self._find_remaining_energy()[:, 0] - uplink.energy.sum(axis=1)
            fraction = np.ones(len(delay))
            for left, needed in ((time_left, delay), (energy_left, energy)):
                fraction = np.where(needed > 0, np.minimum(fraction, left / needed), fraction)
            fraction = fraction.clip(0) * ~self.is_cut
            self.is_cut |= fraction < 1 - _TOLERANCE
            uplink.received[self.is_cut] = False
            delay, energy = fraction * delay, fraction * energy
        self.duration += delay
        self.server_energy[:] = energy

    def finish_perfect_round(self) -> None:
        """On the clock, a round of `all-users` is as short as the fastest link could make it."""
        scenario, query = self.scenario, self.radio.query
        if scenario.time_limit is None:
            return
        duration = np.ones((len(self.duration), 1)) * scenario.round_period
        if not scenario.is_asynchronous:
            steps = 1 if "local_steps" in scenario.action_controls else None
            request = LinkRequest(local_steps=steps)
            width = np.array(scenario.blocks if scenario.resources.divides_band else 1.0)
            links = query.fill_links(query.compute_workload(request)._replace(width=width), request)
            duration = np.where(links.feasible, links.delay, np.inf).min(axis=(1, 2))[:, None]
            duration = np.where(duration < np.inf, duration, scenario.delay_unit)
        self._set_duration(duration, self._find_remaining_time())
        if self._has_server_cost:
            self._add_server_cost(has_energy_cost=False)

    def _set_duration(self, duration: FloatArray, stop_time: FloatArray) -> None:
        self.is_cut[:] = (duration > stop_time * (1 + _TOLERANCE))[:, 0]
        self.duration[:] = np.minimum(duration, stop_time)[:, 0]
        if not self.scenario.is_asynchronous:
            self.state.transition.uplink.received[self.is_cut] = False

    def _find_remaining_energy(self) -> FloatArray:
        limit = self.scenario.total_energy_limit
        return to_matrix(
            (np.inf if limit is None else limit) - self.state.episode.energy_spent[:, None]
        )

    def _find_remaining_time(self) -> FloatArray:
        time_limit = np.inf if self.scenario.time_limit is None else self.scenario.time_limit
        return np.maximum(time_limit - self.state.episode.clock[:, None], 0)


@subroutine
def _compute_fraction(time: float, start: float, duration: float) -> float:
    return min(max((time - start) / max(duration, 1e-200), 0.0), 1.0)


@subroutine
def _compute_energy_until(timeline: _Timeline, env: int, user: int, time: float) -> float:
    """The energy that a user has spent on its report, its training and its upload by `time`."""
    i = env, user
    energy = timeline.energy[i]
    if timeline.delay[i] > time:
        start, compute_delay = timeline.overhead_delay[i], timeline.compute_delay[i]
        partial = timeline.compute_energy[i] * _compute_fraction(
            time, start - compute_delay, compute_delay
        )
        if timeline.block[i] >= 0:
            start = max(start, read_broadcast(timeline.block_wait, env, timeline.block[i]))
            uploaded = _compute_fraction(time, start, timeline.delay[i] - start)
            partial += uploaded * max(energy - timeline.compute_energy[i], 0.0)
        energy = min(partial, energy)
    return energy + timeline.report_energy[i] * _compute_fraction(
        time, 0.0, timeline.report_delay[i]
    )


@subroutine
def _sum_energy_until(timeline: _Timeline, env: int, time: float) -> float:
    total = 0.0
    for user in range(timeline.delay.shape[1]):
        total += _compute_energy_until(timeline, env, user, time)
    return total


@kernel
def _stop_users(
    timeline: _Timeline,
    end_time: FloatArray,
    remaining_energy: FloatArray,
    stop_time: FloatArray,
    received: BoolArray,
) -> None:
    """Lower `stop_time` to when the energy is spent, and stop all work then or at `end_time`."""
    for env in range(len(received)):
        time, budget = (
            min(end_time[env, 0], stop_time[env, 0] * (1 + _TOLERANCE)),
            remaining_energy[env, 0],
        )
        if budget < np.inf and _sum_energy_until(timeline, env, time) > budget:
            step, time = time, 0.0
            for _ in range(_BISECTION_STEPS):
                step /= 2
                time += step * (_sum_energy_until(timeline, env, time + step) <= budget)
            stop_time[env, 0] = time / (1 + _TOLERANCE)
        for user in range(received.shape[1]):
            i = env, user
            timeline.energy[i] = _compute_energy_until(timeline, env, user, time)
            received[i] &= timeline.delay[i] <= time
            timeline.delay[i] = min(max(timeline.delay[i], timeline.report_delay[i]), time)
