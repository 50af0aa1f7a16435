"""Simultaneous transmissions: their interference, their limits, and their order of decoding."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import scipy

from wfl_gym.radio.links.curves import FadingLaw
from wfl_gym.radio.links.model import Workload, expand_envs, stack_tables
from wfl_gym.state import Links
from wfl_gym.utils.arrays import Array, BoolArray, FloatArray, IntArray

if TYPE_CHECKING:
    from wfl_gym.radio.links.query import LinkQuery

NODE_COUNT = 256  # of the quadrature over fading that the station does not know
_NODE_CHUNK_SIZE = 2**20  # array entries
_MAX_ATTEMPTS = 10**9
LIMIT_TOLERANCE = 1e-9  # P* and the allocators put uploads exactly on their limits

# The received power (B, K, C, S) at a slice of K quadrature nodes
PowerSampler = Callable[["Transmissions", slice], FloatArray]


def count_attempts(time_budget: FloatArray, upload_time: FloatArray) -> IntArray:
    """The complete uploads that fit in `time_budget`."""
    count = np.fmin(np.fmax(time_budget / upload_time + LIMIT_TOLERANCE, 0), _MAX_ATTEMPTS)
    return count.astype(np.int64)


@functools.cache
def get_uniform_nodes(dimension: int) -> FloatArray:
    """(NODE_COUNT, dimension) Sobol points, each coordinate at the midpoint of its stratum."""
    return scipy.stats.qmc.Sobol(dimension, scramble=False).random(NODE_COUNT) + 0.5 / NODE_COUNT


@functools.lru_cache(64)
def _get_fading_nodes(law: FadingLaw, dimension: int) -> FloatArray:
    return law.get_distribution().ppf(get_uniform_nodes(dimension))


class Transmissions:
    """The uploads of N alternative assignments for each env. Arrays are (B, N, C), by entry.

    A station decodes a block's packets by descending mean power, and stops at the first failure.
    A packet's rate follows its SINR with the later packets and the other cells' as noise.

    Attributes:
        users: The entry's user, where `is_sent` is true.
        is_sent: Whether the entry has a user whose link is feasible.
        power: The transmit power (W), which is 0 where `is_sent` is false.
        signal: The SINR without the other senders.
        upload_time: The duration of one attempt (s).
        attempt_count: The attempts that fit the limits. At 0, the upload stops and is lost.
    """

    @np.errstate(divide="ignore", invalid="ignore")  # an unused entry has no upload time
    def __init__(
        self,
        query: "LinkQuery",
        assignment: IntArray,
        links: Links,
        workload: Workload,
        deadline: FloatArray | None,
    ) -> None:
        self.query, self.workload = query, workload
        scenario, model, entries = query.scenario, query.model, np.arange(assignment.shape[2])
        resources, self._cell_count = scenario.resources, scenario.cells
        self.block_count = min(resources.block_count, len(entries))
        self._layer_count, self.blocks = resources.layer_count, entries % self.block_count
        self._serving = ..., entries, entries // self.block_count % self._cell_count
        self.envs = np.arange(len(assignment))[:, None, None]
        self.users = np.minimum(assignment, scenario.users - 1)
        link = self.envs, self.users, np.minimum(entries, links.power.shape[2] - 1)
        self.is_sent: BoolArray = (assignment < scenario.users) & links.feasible[link]
        self.power = links.power[link] * self.is_sent
        self._scale = np.where(
            self.is_sent, self.power / self.gather(model.max_power * workload.width), 0
        )
        self._log_threshold = self.gather(model.compute_log_threshold(workload))
        self.mean_power = self.compute_received_power(query.state.sinr)
        self.signal = self.mean_power[self._serving]

        wait = query.state.block_wait
        wait = wait[:, None, np.minimum(entries, wait.shape[1] - 1)]
        self.upload_start = np.maximum(self.gather(workload.overhead_delay), wait)
        self.upload_time = np.where(self.is_sent, links.delay[link] - self.upload_start, 0)
        if self._layer_count > 1:
            signal = self._split_entries(self.signal)
            rank = np.argsort(np.argsort(-signal, axis=2, kind="stable"), axis=2)
            self._is_later = rank[:, :, :, None] < rank[:, :, None]  # [l, m]: m is decoded after l
            self._is_first = (rank == 0).reshape(assignment.shape)
        if resources.has_shared_blocks and not model.upload_time.any():
            alone, shared = (
                model.compute_capacity(sinr, model.uplink_laws)
                for sinr in (self.signal, self._compute_sinr(self.mean_power))
            )
            self.upload_time *= alone / shared
        self.end_time = expand_envs(model.max_delay, 3)
        if deadline is not None:
            self.end_time = np.minimum(self.end_time, expand_envs(deadline, 3))
        self._energy_budget = self.gather(workload.energy_budget)
        self._compute_energy = self.gather(workload.compute_energy)
        upload_budget = self._energy_budget - self._compute_energy
        self._time_budget = np.fmin(self.end_time - self.upload_start, upload_budget / self.power)
        self.attempt_count = count_attempts(self._time_budget, self.upload_time) * self.is_sent
        query.multiple_access.adjust_transmissions(self)

    def gather(self, values: Array) -> Array:
        """By entry, from `values` that broadcast to (B, U)."""
        rows, columns = values.shape
        return values[self.envs if rows > 1 else self.envs[:1], self.users if columns > 1 else 0]

    def scatter(self, values: Array, out: Array, fill_value: float) -> None:
        """Write the first alternative's `values` to their senders in `out` (B, U)."""
        envs, entries = self.is_sent[:, 0].nonzero()
        out[:] = fill_value
        out[envs, self.users[envs, 0, entries]] = values[envs, 0, entries]

    def get_columns(self, column_count: int) -> IntArray:
        """(C, S) The link of each entry's block at each station."""
        columns = self.blocks[:, None] + self.block_count * np.arange(self._cell_count)
        return np.minimum(columns, column_count - 1)

    def compute_received_power(self, sinr: FloatArray) -> FloatArray:
        """(B, N, C, S) Each entry's power at each station over the noise, from `sinr` (B, U, …)."""
        link = self.envs[..., None], self.users[..., None], self.get_columns(sinr.shape[2])
        return sinr[link] * self._scale[..., None]

    def compute_costs(self, attempt_count: IntArray | int = 1) -> tuple[FloatArray, FloatArray]:
        """The delay and the energy of `attempt_count` attempts, which stop at the limits."""
        upload_time = np.minimum(attempt_count * self.upload_time, self._time_budget).clip(0)
        delay = np.minimum(self.upload_start + upload_time, self.end_time) * self.is_sent
        compute_delay = self.gather(self.workload.compute_delay)
        compute_start = self.gather(self.workload.overhead_delay) - compute_delay
        trained = ((self.end_time - compute_start) / np.maximum(compute_delay, 1e-200)).clip(0, 1)
        energy = trained * self._compute_energy + self.power * upload_time
        return delay, np.minimum(energy, self._energy_budget) * self.is_sent

    def predict_error_rates(
        self, averages_interferers: bool, sample_power: PowerSampler | None = None
    ) -> FloatArray:
        """The probability of each packet's loss, given what the station knows."""
        is_shared = self.query.scenario.resources.has_shared_blocks
        if sample_power is None and is_shared and self.query.model.has_unknown_fading:
            sample_power = Transmissions._sample_fading
        if sample_power is None or not averages_interferers:
            success = self._compute_success(self.mean_power, is_faded=False)
        else:
            size = max(_NODE_CHUNK_SIZE // (self.mean_power.size * self._layer_count), 1)
            powers = (sample_power(self, slice(i, i + size)) for i in range(0, NODE_COUNT, size))
            total = sum(self._compute_success(p, True).sum(axis=1, keepdims=True) for p in powers)
            # An event at no quadrature node still has a positive probability.
            is_possible = self.stop_at_failures(1.0 * (self.attempt_count > 0))
            success = np.maximum(total, 0.25 * is_possible) / NODE_COUNT
        return 1 - success

    def compute_error_rates(self, power: FloatArray, is_faded: bool) -> FloatArray:
        """(B, K, C, attempts) Each packet's own error rates at `power` (B, K, C, S).

        With `is_faded`, `power` includes a draw of the fading that the station does not know.
        """
        query, noise = self.query, self._compute_noise(power)
        with np.errstate(divide="ignore", invalid="ignore"):
            log_margin = np.log(power[self._serving] / noise) - self._log_threshold
            if not (is_faded and query.model.has_unknown_fading):
                return query.compute_attempt_error_rates(log_margin)
            # No other packet depends on the first one's fading, so it is averaged out exactly.
            rates = query.compute_attempt_error_rates(
                np.log(self.signal / noise) - self._log_threshold
            )
        if self._layer_count == 1:
            return rates
        later_rates = query.compute_attempt_error_rates(log_margin, averages_fading=False)
        return np.where(self._is_first[..., None], rates, later_rates)

    def stop_at_failures(self, success: FloatArray) -> FloatArray:
        """The product of each packet's `success` with that of the packets decoded before it."""
        if self._layer_count == 1:
            return success
        earlier = np.where(self._is_later, self._split_entries(success)[:, :, :, None], 1)
        return success * earlier.prod(axis=2).reshape(success.shape)

    def select_last_attempt(self, error_rates: FloatArray) -> FloatArray:
        last = self.attempt_count.clip(1, error_rates.shape[3])[..., None] - 1
        return np.where(self.attempt_count, np.take_along_axis(error_rates, last, 3)[..., 0], 1)

    def _compute_success(self, power: FloatArray, is_faded: bool) -> FloatArray:
        error_rate = self.select_last_attempt(self.compute_error_rates(power, is_faded))
        return self.stop_at_failures(1 - error_rate)

    def _sample_fading(self, nodes: slice) -> FloatArray:
        cell_count, group_count = self._cell_count, self._layer_count * self._cell_count
        laws = self.query.model.uplink_laws
        factors = stack_tables(_get_fading_nodes, laws, group_count * cell_count)[:, nodes]
        factors = factors.reshape(len(laws), -1, group_count, cell_count)
        return self.mean_power * factors.repeat(self.block_count, axis=2)

    def _compute_sinr(self, power: FloatArray) -> FloatArray:
        return power[self._serving] / self._compute_noise(power)

    def _compute_noise(self, power: FloatArray) -> FloatArray:
        """1 plus the power of the other cells' packets, and of those that are decoded later."""
        own = self._split_entries(power[self._serving])
        noise = np.ones(own.shape)
        if self._cell_count > 1:
            foreign = power.copy()
            foreign[self._serving] = 0
            by_block = foreign.reshape(*power.shape[:2], -1, self.block_count, self._cell_count)
            noise += by_block.sum(axis=2).swapaxes(2, 3)[:, :, None]
        if self._layer_count > 1:
            noise += (self._is_later * own[:, :, None]).sum(axis=3)
        return noise.reshape(power.shape[:3])

    def _split_entries(self, values: Array) -> Array:
        return values.reshape(*values.shape[:2], self._layer_count, self._cell_count, -1)
