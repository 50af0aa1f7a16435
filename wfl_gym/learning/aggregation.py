"""Aggregators, which combine the received updates into one update of the global model."""

from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from wfl_gym.components.base import Component, find_finite_rows, require_finite, validate_array
from wfl_gym.learning.compression import Compressor, TopK
from wfl_gym.learning.distillation import DistillationOptions, distill_models, draw_proxy_rows
from wfl_gym.learning.updates import (
    ClientUpdates,
    UserModels,
    allow_divergence,
    find_packed_indices,
)
from wfl_gym.scenario import FORWARD_PASS_FRACTION
from wfl_gym.state import UplinkResult
from wfl_gym.utils.arrays import BoolArray, DeviceArray, FloatArray, IntArray
from wfl_gym.utils.jit import kernel
from wfl_gym.utils.settings import Settings, UnitInterval

_MIN_STEP_LENGTH = 1e-30  # so that its inverse is finite in float32


class Aggregator(Component):
    """Combines a round's updates. A model's buffers are always averaged by FedAvg instead."""

    method_name = "aggregate_updates"
    payload_factor: ClassVar[float] = 1.0
    """The factor on the size of the uplink and downlink packets."""
    needs_individual_updates: ClassVar[bool] = False
    is_plain_mean: ClassVar[bool] = False  # whether staleness weights may replace its own

    def aggregate_updates(self, updates: ClientUpdates, uplink: UplinkResult) -> DeviceArray:
        """(B, P) The update that the server optimizer applies."""
        raise NotImplementedError(f"{type(self).__name__} must define aggregate_updates")

    def compute_gradient_correction(self, user_mask: BoolArray) -> DeviceArray | None:
        """(N, P) A term added to every local gradient, for the N users in `user_mask` (B, U)."""
        return None

    def get_user_models(self, parameters: DeviceArray) -> UserModels | None:
        """The models that the users hold, or None if all hold the global `parameters` (B, P)."""
        return None

    def compute_server_cost(self, received: BoolArray) -> tuple[FloatArray, FloatArray] | None:
        """(B,) The time (s) and the energy (J) of aggregating the users in `received` (B, U), which
        follow the uploads of a synchronous round. None means that it is free."""
        return None

    def check_scenario(self) -> None:
        if self.needs_individual_updates and self.scenario.resources.is_analog:
            raise ValueError(
                f"aggregator={self.scenario.aggregator!r} needs each user's update, and "
                'multiple_access="over-the-air" gives the station only their sum'
            )

    def check_compressor(self, compressor: Compressor | None) -> None:
        """Raise a `ValueError` if the aggregator cannot work with `compressor`."""

    def validate_result(self, result: Any, *arguments: Any) -> DeviceArray:
        delta = self.to_device(validate_array(result, (self.parameter_count,), self.num_envs))
        if not (is_finite := find_finite_rows(delta)).all():
            # Local training may have diverged, which is not an error of the aggregator.
            updates = arguments[0]
            require_finite(
                is_finite | ~find_finite_rows(updates.compute_weighted_sum(updates.mask))
            )
        return delta

    def _sum_user_rows(self, coefficients: FloatArray, rows: DeviceArray) -> DeviceArray:
        return (self.to_device(coefficients)[:, None] @ rows)[:, 0]


def compute_fedavg_weights(sample_counts: IntArray, mask: BoolArray) -> FloatArray:
    """(B, U) K_i over the sum of the K_j in `mask`, and 0 outside `mask`."""
    weights = np.empty(mask.shape)
    _normalize_counts(sample_counts, mask, weights)
    return weights


@kernel
def _normalize_counts(counts: IntArray, mask: BoolArray, weights: FloatArray) -> None:
    for env in range(len(mask)):
        total = 0
        for user in range(mask.shape[1]):
            total += counts[env, user] * mask[env, user]
        scale = 1 / max(total, 1)
        for user in range(mask.shape[1]):
            weights[env, user] = counts[env, user] * mask[env, user] * scale


def _compute_data_fractions(updates: ClientUpdates) -> FloatArray:
    return updates.sample_counts / updates.sample_counts.sum(axis=1, keepdims=True)


class FedAvg(Aggregator):
    """The K-weighted mean of the received updates."""

    is_plain_mean = True

    def aggregate_updates(self, updates: ClientUpdates, uplink: UplinkResult) -> DeviceArray:
        weights = compute_fedavg_weights(updates.sample_counts, updates.mask)
        return updates.compute_weighted_sum(weights)


class FedNova(Aggregator):
    """Normalizes each update by its number of local steps (Wang et al., arXiv:2007.07481)."""

    def aggregate_updates(self, updates: ClientUpdates, uplink: UplinkResult) -> DeviceArray:
        weights = compute_fedavg_weights(updates.sample_counts, updates.mask)
        steps = updates.step_weights
        # With a proximal term, the authors' code scales by the mean number of steps.
        lengths = updates.step_counts if np.any(self.scenario.proximal) else steps
        effective_steps = (weights * lengths).sum(axis=1, keepdims=True)
        return updates.compute_weighted_sum(effective_steps * weights / steps)


class InverseProbability(Aggregator):
    """Divides each user's weight by the probability π_i that its update is received."""

    class Options(Settings):
        scheduling: Literal["ignore", "estimate", "policy"] = "ignore"
        """The source of P(scheduled): none, the frequency so far, or the policy."""

    reads_error_rates = True

    def create_state(self) -> dict[str, DeviceArray]:
        users = self.scenario.users
        return {"scheduled_count": np.zeros(users), "selection_probability": np.full(users, np.nan)}

    def aggregate_updates(self, updates: ClientUpdates, uplink: UplinkResult) -> DeviceArray:
        return updates.compute_weighted_sum(self._compute_weights(updates, uplink))

    def _compute_weights(self, updates: ClientUpdates, uplink: UplinkResult) -> FloatArray:
        """(B, U) w_i/π_i for the received users, and 0 for the others."""
        state, source = self.state, self.options.scheduling
        weights = compute_fedavg_weights(updates.sample_counts, uplink.transmitted)
        if source != "ignore" and not self.scenario.perfect_uplink:
            state.scheduled_count += uplink.transmitted
            frequency = state.scheduled_count / (self.episode.round_index[:, None] + 1)
            probability = frequency if source == "estimate" else state.selection_probability
            # NaN marks a policy that gave no probabilities, which is taken as deterministic.
            np.divide(_compute_data_fractions(updates), probability, weights, where=probability > 0)
            state.selection_probability = np.nan
        return np.divide(weights, 1 - uplink.error_rate, np.zeros_like(weights), where=updates.mask)


class FedStale(InverseProbability):
    """Blends fresh updates with each user's last one (Rodio and Neglia, arXiv:2405.04171).

    `beta` = 1 is FedVARP. The stale term is applied even in a round without receptions, or the
    result would be biased.
    """

    class Options(InverseProbability.Options):
        beta: UnitInterval = 0.5

    needs_individual_updates = True

    def create_state(self) -> dict[str, DeviceArray]:
        memory = self.create_zeros(self.scenario.users, self.parameter_count)
        return super().create_state() | {"last_deltas": memory}

    @allow_divergence
    def aggregate_updates(self, updates: ClientUpdates, uplink: UplinkResult) -> DeviceArray:
        weights = self._compute_weights(updates, uplink)
        stale_weights = self.options.beta * (_compute_data_fractions(updates) - weights)
        stale_sum = self._sum_user_rows(stale_weights, self.state.last_deltas)
        self.state.last_deltas[updates.packed_indices] = updates.compute_packed_deltas()
        return stale_sum + updates.compute_weighted_sum(weights)


class MIFA(Aggregator):
    """The K-weighted mean of every user's last received update, which starts at zero.

    Adapted from Gu et al. (arXiv:2106.04159), whose mean is unweighted.
    """

    needs_individual_updates = True

    def create_state(self) -> dict[str, DeviceArray]:
        return {"last_deltas": self.create_zeros(self.scenario.users, self.parameter_count)}

    @allow_divergence
    def aggregate_updates(self, updates: ClientUpdates, uplink: UplinkResult) -> DeviceArray:
        self.state.last_deltas[updates.packed_indices] = updates.compute_packed_deltas()
        return self._sum_user_rows(_compute_data_fractions(updates), self.state.last_deltas)


class Scaffold(Aggregator):
    """Control variates correct client drift.

    Adapted from Karimireddy et al. (arXiv:1910.06378): users are weighted by K_i, and a control
    variate changes only when its user's packet is received.
    """

    payload_factor = 2.0
    needs_individual_updates = True

    def check_scenario(self) -> None:
        super().check_scenario()
        if self.scenario.is_asynchronous:
            raise ValueError(
                'aggregator="scaffold" needs synchronous timing: a control variate is relative to '
                "the server's at the time of training"
            )

    def check_compressor(self, compressor: Compressor | None) -> None:
        if isinstance(compressor, TopK) and compressor.options.error_feedback:
            raise ValueError(
                'aggregator="scaffold" cannot be combined with error feedback: both compensate for '
                'the unsent entries, which diverges. Use compressor="top-k:error_feedback=false"'
            )

    def create_state(self) -> dict[str, DeviceArray]:
        size = self.parameter_count
        return {
            "server_control": self.create_zeros(size),
            "user_controls": self.create_zeros(self.scenario.users, size),
        }

    def compute_gradient_correction(self, user_mask: BoolArray) -> DeviceArray:
        envs, users = find_packed_indices(user_mask, self.model_info.backend)
        return self.state.server_control[envs] - self.state.user_controls[envs, users]

    @allow_divergence
    def aggregate_updates(self, updates: ClientUpdates, uplink: UplinkResult) -> DeviceArray:
        state, (envs, users) = self.state, updates.packed_indices
        step_lengths = (updates.step_weights * updates.learning_rates[:, None])[updates.mask]
        scales = -1 / np.maximum(step_lengths[:, None], _MIN_STEP_LENGTH)
        gradients = updates.compute_packed_deltas() * self.to_device(scales)
        state.user_controls[envs, users] += gradients - state.server_control[envs]
        fractions = _compute_data_fractions(updates)
        state.server_control = self._sum_user_rows(fractions, state.user_controls)
        return updates.compute_weighted_sum(
            compute_fedavg_weights(updates.sample_counts, updates.mask)
        )


class Median(Aggregator):
    """Each coordinate's median over the received updates, without weights."""

    needs_individual_updates = True

    def aggregate_updates(self, updates: ClientUpdates, uplink: UplinkResult) -> DeviceArray:
        counts = updates.mask.sum(axis=1)
        return self.model_info.backend.average_middle_ranks(
            updates.compute_packed_deltas(), counts, self._count_trimmed(counts)
        )

    def _count_trimmed(self, counts: IntArray) -> IntArray:
        """(B,) The values that are dropped at each end, out of `counts`."""
        return np.maximum(counts - 1, 0) // 2


class TrimmedMean(Median):
    """Each coordinate's unweighted mean, without the ⌊`fraction`·n⌋ lowest and highest of n."""

    class Options(Settings):
        fraction: Annotated[UnitInterval, Field(lt=0.5)] = 0.2

    def _count_trimmed(self, counts: IntArray) -> IntArray:
        return (self.options.fraction * counts).astype(np.int64)


class FedDF(Aggregator):
    """FedAvg, and then distillation of the received models' mean logits on unlabelled samples.

    After Lin et al. (arXiv:2006.07242). With fewer than two models it equals FedAvg.
    """

    Options = DistillationOptions  # type: ignore[assignment]
    needs_individual_updates = True

    def check_scenario(self) -> None:
        super().check_scenario()
        self.check_constant_buffers('aggregator="feddf"')
        info, count = self.model_info, self.options.proxy_samples or 1
        if not info.class_count or self.scenario.is_asynchronous:
            raise ValueError(
                'aggregator="feddf" needs a classification dataset and synchronous timing: it '
                "fits the class probabilities of one round's models"
            )
        if info.unused_sample_count < count:
            raise ValueError(
                f'aggregator="feddf" needs proxy samples that no user holds (at least {count}), '
                f"and the training set has {info.unused_sample_count}: lower samples or "
                "total_samples"
            )

    def create_state(self) -> dict[str, DeviceArray]:
        return {"proxy_rows": np.full(self._count_proxy_samples(), -1)}

    def compute_server_cost(self, received: BoolArray) -> tuple[FloatArray, FloatArray] | None:
        scenario, options, counts = self.scenario, self.options, received.sum(axis=1, keepdims=True)
        if not np.any(scenario.cycles_per_sample):
            return None
        passes = (counts > 1) * (options.epochs + FORWARD_PASS_FRACTION * counts)
        cycles = scenario.cycles_per_sample * self._count_proxy_samples() * passes
        energy = scenario.capacitance * options.cpu_hz**2 * cycles
        return cycles[:, 0] / (options.cores * options.cpu_hz), energy[:, 0]

    @allow_divergence
    def aggregate_updates(self, updates: ClientUpdates, uplink: UplinkResult) -> DeviceArray:
        trainer: Any = updates.context
        rows = self.state.proxy_rows
        for env_index in np.flatnonzero(rows[:, 0] < 0).tolist():
            rows[env_index] = draw_proxy_rows(trainer, env_index, rows.shape[1])
        teachers = updates.compute_packed_deltas() + updates.parameters[updates.packed_indices[0]]
        delta = updates.compute_weighted_sum(
            compute_fedavg_weights(updates.sample_counts, updates.mask)
        )
        envs = np.flatnonzero(updates.mask.sum(axis=1) > 1)
        if len(envs):
            indices = self.to_device(envs)
            students = updates.parameters[indices] + delta[indices]
            delta[indices] += distill_models(
                trainer, students, envs, teachers, updates.mask, rows, self.options
            )
        return delta

    def _count_proxy_samples(self) -> int:
        return self.options.proxy_samples or min(self.model_info.unused_sample_count, 512)


AGGREGATORS: dict[str, type[Aggregator]] = {
    "fedavg": FedAvg,
    "inverse-probability": InverseProbability,
    "fednova": FedNova,
    "scaffold": Scaffold,
    "mifa": MIFA,
    "fedstale": FedStale,
    "median": Median,
    "trimmed-mean": TrimmedMean,
    "feddf": FedDF,
}
