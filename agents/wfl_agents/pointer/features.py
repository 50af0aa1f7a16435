"""The network's inputs, in terms that do not depend on the numbers of users, blocks or classes.

Shapes use B envs, U users, R blocks, L power levels and C classes. Intermediate tensors have the
users on their last axis, where torch's CPU kernels vectorize.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

USER_FEATURE_COUNT = 56
LINK_FEATURE_COUNT = 10
_MAX_ENERGY = 2


class Costs(NamedTuple):
    """The tensors of `encode_costs`."""

    users: Tensor
    links: Tensor  # (B, R, U, 2), by sorted block
    energy: Tensor  # (B, R, U, L): `energy_share`, which unlike `Features.energy` has no bound
    overhead: Tensor
    position: Tensor
    band_blocks: Tensor


class Features(NamedTuple):
    """A batch of observations. Blocks are sorted, those with the fewest good links first."""

    users: Tensor  # (B, U, USER_FEATURE_COUNT)
    samples: Tensor  # (B, U): K_i over the mean K_i; 0 for padding
    sample_fraction: Tensor  # (B, U): K_i over the sum of K_i
    residuals: Tensor  # (B, 2, U, C): the current and the initial ones, each of mean square 1
    success: Tensor  # (B, R, U, L)
    energy: Tensor  # (B, R, U, L), as a fraction of the energy limit
    block_order: Tensor  # (B, R): the env's index of each sorted block
    block_count: Tensor  # (B, 1): the blocks that can be used, at least 1
    uplink: Tensor | None  # (B, R, U, channels), from `encode_uplink`
    shares_block: Tensor | None  # (B, R, R): 1 where two different entries share a block
    costs: Costs | None
    problem: Tensor | None  # (B, PROBLEM_FEATURE_COUNT)

    @property
    def is_outcome_observed(self) -> bool:
        """Whether the users received in this round alone decide the next model."""
        return self.uplink is None or self.shares_block is not None


def map_tensors(function: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    """`function` of the corresponding tensors of nested named tuples. None is kept."""
    if isinstance(first, tuple):
        fields = zip(first, *others, strict=True)
        return type(first)(*(map_tensors(function, *values) for values in fields))
    return None if first is None else function(first, *others)


def gather_links(links: Tensor, schedules: Tensor) -> Tensor:
    """(B, K, R): the entries of `links` (B, R, U, L) that are chosen, or 0 for an idle block."""
    return functional.pad(links.flatten(2), (0, 1)).gather(2, schedules.mT).mT


def gather_users(values: Tensor, users: Tensor) -> Tensor:
    """(B, K, R, …) from `values` (B, U, …). An idle block gets the last user's."""
    env_count, user_count = values.shape[:2]
    offsets = user_count * torch.arange(env_count, device=users.device)[:, None, None]
    rows = (users.clamp(max=user_count - 1) + offsets).flatten()
    return values.flatten(0, 1).index_select(0, rows).unflatten(0, users.shape)


def compute_log_cost(costs: Tensor) -> Tensor:
    """A delay or an energy, as a share of its limit, on a scale that suits an input."""
    return (costs + 0.01).log() + 1


def extract_features(observation: dict[str, Tensor], level_count: int) -> Features:
    """The features of the env's observation, with or without the keys that `PointerSpec` adds."""
    samples = observation["samples"]
    fraction = samples / samples.sum(1, keepdim=True)
    success, energy = _get_links(observation, level_count)
    full_power = success.permute(0, 3, 2, 1).contiguous().amax(1)  # (B, R, U)
    # The sum in float64 keeps the order independent of the summation order.
    order = full_power.sum(2, dtype=torch.float64).argsort(dim=1, stable=True)
    best_success = full_power.amax(1)
    usable_counts = [(best > 0).sum(1, keepdim=True) for best in (best_success, full_power.amax(2))]
    block_count = torch.minimum(*usable_counts).clamp(min=1).to(samples.dtype)

    progress, age, battery = observation["progress"], observation["age"], observation["battery"]
    received = (age == 0) * progress.sign()
    participation = observation.get("participation", samples.new_ones(*samples.shape, 3))
    participation = participation.mT.contiguous()
    reachable_weight = _normalize_weights(fraction * best_success)
    mean_success = full_power.sum(1) / block_count
    # In units of the interval between a user's turns under round robin, for 100 rounds
    turns = 100 * age * block_count / (samples > 0).sum(1, keepdim=True)
    log_energy_ratio = ((battery + 0.02) / (1.02 - progress)).log().clamp(-2, 2)
    columns = [
        best_success.sign(),
        best_success,
        mean_success,
        torch.where(full_power > 0, energy.permute(0, 3, 2, 1).contiguous().amax(1), 1).amin(1),
        (samples + 0.05).log(),
        samples - 1,
        received,
        turns.log1p(),
        1 - battery,
        log_energy_ratio,
        *(participation + 0.2).log().unbind(1),
    ]
    cell_columns = [
        2 * progress - 1,
        (-10 * progress).exp(),
        (20 * (progress - 1)).exp(),
        _compute_mean(fraction, best_success),
        _compute_mean(reachable_weight, log_energy_ratio),
    ]
    parts = [_join_columns(columns, cell_columns)]
    if "residual" in observation:
        weights = [fraction, reachable_weight, _normalize_weights(fraction * received)]
        weights += (fraction[:, None] * participation).unbind(1)
        residuals, report_parts = _extract_report_features(observation, torch.stack(weights, 1))
        parts += report_parts
    else:
        residuals = samples.new_zeros(len(samples), 2, samples.shape[1], 1)
        # A user's recent shortfall in FedAvg's weights is then the best estimate of its residual.
        parts.append(samples[:, None] * (1 - participation))
    missing_count = USER_FEATURE_COUNT - sum(part.shape[1] for part in parts)
    parts.append(samples.new_zeros(len(samples), missing_count, samples.shape[1]))
    users = torch.cat(parts, 1).clamp_(-5, 5).mT.contiguous()

    envs = torch.arange(len(samples), device=samples.device)[:, None]
    success, energy = success[envs, :, order], energy[envs, :, order]
    uplink, shares_block = observation.get("uplink"), observation.get("shares_block")
    if uplink is not None:
        uplink = uplink[envs, :, order]
    if shares_block is not None:
        shares_block = shares_block[envs[..., None], order[..., None], order[:, None]]
    costs = None
    if "link_costs" in observation:
        links = (observation[key][envs, :, order] for key in ("link_costs", "energy_share"))
        others = (observation[key] for key in ("overhead", "position", "band_blocks"))
        costs = Costs(observation["cost_features"], *links, *others)
    return Features(
        users,
        samples,
        fraction,
        residuals,
        success,
        energy,
        order,
        block_count,
        uplink,
        shares_block,
        costs,
        observation.get("problem"),
    )


def weight_link_features(features: Features, weights: Tensor) -> Tensor:
    """(B, n, R, L, U): sums, under `weights` (B, n, LINK_FEATURE_COUNT, U), of features of each
    link and of its user's links on the later blocks."""
    success, energy = features.success.mT.contiguous(), features.energy.mT.contiguous()
    later_count = torch.arange(success.shape[1] - 1, -1, -1, device=success.device)[:, None, None]
    later = functional.pad(success[:, 1:].amax(2, keepdim=True), (0, 0, 0, 0, 0, 1)).flip(1)
    later_best = later.cummax(1).values.flip(1)
    later_mean = later.cumsum(1).flip(1) / later_count.clamp(min=1)
    remaining = (later_count / features.block_count[:, :, None, None]).clamp(max=1)
    columns = [
        success,
        4 * success * (1 - success),
        energy,
        later_best,
        later_mean,
        later_best.sign(),
        4 * (later_best - success).relu(),
        remaining,
        remaining * success,
    ]
    # Stacking the columns would broadcast each to the largest shape, which is several times slower.
    total, *factors = weights[:, :, :, None, None].unbind(2)
    for factor, column in sorted(zip(factors, columns, strict=True), key=lambda x: x[1].numel()):
        total = torch.addcmul(total, factor, column[:, None])
    return total


def _get_links(observation: dict[str, Tensor], level_count: int) -> tuple[Tensor, Tensor]:
    """The success probability and the energy (B, U, R, L) at each power level."""
    # Without an energy limit, a link's share has no bound.
    success, energy = observation["success"], observation["energy_share"].clamp(max=_MAX_ENERGY)
    if success.ndim == 4:
        return success, energy
    # The env's observation describes full power only, so the lower levels are estimates.
    share = torch.arange(1, level_count + 1, device=success.device) / level_count
    return success[..., None] ** (1 / share), energy[..., None] * share


def _extract_report_features(
    observation: dict[str, Tensor], weights: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The normalized residuals, and the user features that reports give.

    `weights` (B, 6, U) are weightings of the users. The first is that of the global loss.
    """
    fraction = weights[:, 0]
    residual, loss = observation["residual"], observation["user_loss"] + 1e-4
    residuals = torch.stack([residual, observation.get("initial_residual", 0 * residual)], 1)
    square = residuals.square().sum(3)
    mean_square = square @ fraction[..., None] + 1e-9
    residuals = residuals * mean_square[..., None].rsqrt()
    scale = mean_square[:, 0]
    previous = observation.get("previous_residual", residual) * scale[..., None].rsqrt()
    change = (loss / (observation.get("previous_loss", loss - 1e-4) + 1e-4)).log()
    mean_loss = _compute_mean(fraction, loss)
    relative_loss = loss / mean_loss

    # Directions in class space: means of the current residuals, the class imbalance of each
    # weighting, and the previous global residual
    directions = torch.cat(
        [
            weights[:, :3] @ residuals[:, 0],
            (weights[:, 1:] - weights[:, :1]) @ residuals[:, 1],
            weights[:, :1] @ previous,
        ],
        1,
    )
    alignments = (3 * directions)[:, None] @ residuals.mT
    columns = [
        relative_loss.log(),
        relative_loss - 1,
        (square[:, 0] / scale + 1e-3).log() / 2,
        square[:, 1] / mean_square[:, 1] - 1,
        0.2 * loss * mean_loss / scale - 1,
        3 * change,
        (residuals[:, 0] * previous).sum(2) - 1,
        (residuals[:, 0] * residuals[:, 1]).sum(2),
    ]
    cell_columns = [
        mean_loss.log(),
        (scale / mean_loss).log() / 2 + 1,
        5 * _compute_mean(fraction, relative_loss * change),
        3 * directions.norm(dim=2),
    ]
    return residuals, [_join_columns(columns, cell_columns), *alignments.unbind(1)]


def _join_columns(user_columns: list[Tensor], cell_columns: list[Tensor]) -> Tensor:
    """(B, features, U), from tensors (B, U) and tensors (B, n) that all users share."""
    users = torch.stack(user_columns, 1)
    return torch.cat(
        [users, torch.cat(cell_columns, 1)[..., None].expand(-1, -1, users.shape[2])], 1
    )


def _normalize_weights(weights: Tensor) -> Tensor:
    return weights / weights.sum(1, keepdim=True).clamp(min=1e-9)


def _compute_mean(weights: Tensor, values: Tensor) -> Tensor:
    return (weights * values).sum(1, keepdim=True)
