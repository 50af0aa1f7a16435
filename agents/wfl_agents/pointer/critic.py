"""The critic of `pointer`: the value of a state, and of the set of users received in it.

The next model depends on a schedule only through that set. The value of any schedule is therefore
an expectation over packet errors, whose probabilities are observed, or learned where links
interfere. An asynchronous or analog round has no such set, and its critic values the schedule.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from wfl_agents.pointer.encoder import HEAD_COUNT, Encoding, UpdateProxy, create_zero_layer
from wfl_agents.pointer.features import Features
from wfl_agents.pointer.interference import ReceptionModel
from wfl_agents.pointer.uplink import (
    NOISE_FEATURE_COUNT,
    UPLINK_CHANNEL_COUNT,
    compute_noise_features,
)

# An expectation is exact if the blocks have at most this many outcomes, and estimated otherwise.
OUTCOME_COUNT = 32
_STATISTIC_COUNT = 2 * HEAD_COUNT + 5


class CriticInputs(NamedTuple):
    """What does not depend on the schedule."""

    features: Features
    users: Tensor  # (B, U, D): two energy prices, two variances, and values that are averaged
    context: Tensor  # (B, 1, 1, width / 2)
    output_weights: Tensor  # (B, width / 2 + _STATISTIC_COUNT, 1)
    offset: Tensor  # (B, 1, 1)
    link_values: Tensor | None  # (B, R, U, 1), where `success` does not describe the outcome
    noise_weights: Tensor | None  # (B, NOISE_FEATURE_COUNT, 1), likewise


class Critic(nn.Module):
    """A network of averages over the received users, weighted as FedAvg weights their updates."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden_size = width // 2
        self.updates = UpdateProxy(width)
        self.hidden = nn.Linear(width, width)
        self.user_outputs = nn.Linear(width, self.hidden_size + 5)
        self.statistics = nn.Linear(_STATISTIC_COUNT, self.hidden_size, bias=False)
        self.context = nn.Linear(width, self.hidden_size)
        self.output_weights = create_zero_layer(width, self.hidden_size + _STATISTIC_COUNT)
        self.values = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))
        self.reception = ReceptionModel(self.hidden_size)
        self.link_weights = create_zero_layer(width, UPLINK_CHANNEL_COUNT)
        self.noise_weights = create_zero_layer(width, NOISE_FEATURE_COUNT)

    def compute_value(self, encoding: Encoding) -> Tensor:
        """(B, 1): the state's value. The first of its two terms is the offset of every outcome."""
        return self.values(encoding.cell).sum(1, keepdim=True)

    def prepare_inputs(self, encoding: Encoding) -> CriticInputs:
        features, hidden = encoding.features, self.hidden(encoding.users).relu()
        link_values = noise_weights = None
        if not features.is_outcome_observed:
            link_values = (self.link_weights(hidden)[:, None] * features.uplink).sum(3, True)
            noise_weights = self.noise_weights(encoding.cell)[..., None]
        return CriticInputs(
            features,
            torch.cat([self.user_outputs(hidden), self.updates(encoding)], 2),
            self.context(encoding.cell)[:, None, None],
            self.output_weights(encoding.cell)[..., None] / 4,
            self.values(encoding.cell)[:, :1, None],
            link_values,
            noise_weights,
        )

    def compute_success(self, features: Features, schedules: Tensor) -> Tensor:
        """(B, K, R): the probability that each packet of a schedule is received."""
        success = _gather_links(features.success, schedules)
        if features.shares_block is None:
            return success
        return success * self.reception(features, schedules // features.success.shape[3])

    def evaluate_outcomes(
        self, inputs: CriticInputs, schedules: Tensor, received: Tensor
    ) -> Tensor:
        """(B, K, M): the values of M outcomes (B, K, M, R) that say which packets arrive."""
        features = inputs.features
        user_count, level_count = features.success.shape[2:]
        # An idle block has no energy and no packet, so its user is arbitrary.
        users = (schedules // level_count).clamp(max=user_count - 1).flatten(1)
        selected = inputs.users.gather(1, users[..., None].expand(-1, -1, inputs.users.shape[2]))
        price, variance, averaged = selected.unflatten(1, schedules.shape[1:]).tensor_split(
            [2, 4], 3
        )
        mass = received * features.samples.gather(1, users).view_as(schedules)[:, :, None]
        total = mass.sum(3, keepdim=True)
        weights = mass / total.clamp(min=1e-6)
        gain, hidden, update = (weights @ averaged).tensor_split([1, self.hidden_size + 1], 3)
        square = (update * update).unflatten(3, (HEAD_COUNT, -1)).sum(4)
        columns = [square, (square + 1e-3).sqrt(), gain, (weights * weights) @ variance]
        columns += [total / features.block_count[..., None, None], (total == 0).to(total.dtype)]
        statistics = torch.cat(columns, 3)
        hidden = (hidden + self.statistics(statistics) + inputs.context).relu()
        values = torch.cat([hidden, statistics], 3).flatten(1, 2) @ inputs.output_weights
        energy = _gather_links(features.energy, schedules)
        cost = (energy * (price[..., 0] + energy * price[..., 1])).sum(2) / features.block_count
        if inputs.link_values is not None and inputs.noise_weights is not None:
            chosen = schedules // level_count
            cost = cost - _gather_links(inputs.link_values, chosen).sum(2) / features.block_count
            cost = cost + (compute_noise_features(features, chosen) @ inputs.noise_weights)[..., 0]
        return values.view(received.shape[:3]) - cost[..., None] + inputs.offset

    def evaluate_schedules(self, inputs: CriticInputs, schedules: Tensor) -> Tensor:
        """(B, K): the expected values over packet errors."""
        success = self.compute_success(inputs.features, schedules)[:, :, None]
        if not inputs.features.is_outcome_observed:
            return self.evaluate_outcomes(inputs, schedules, success)[..., 0]
        block_count = schedules.shape[2]
        if 2**block_count > OUTCOME_COUNT:
            received = _create_sobol_points(block_count, success.device) < success
            return self.evaluate_outcomes(inputs, schedules, received).mean(2)
        outcomes = _enumerate_outcomes(block_count, success.device)
        probability = torch.where(outcomes, success, 1 - success).prod(3)
        received = outcomes.expand(*schedules.shape[:2], -1, -1)
        return (probability * self.evaluate_outcomes(inputs, schedules, received)).sum(2)


def _gather_links(links: Tensor, schedules: Tensor) -> Tensor:
    """(B, K, R): the entries of `links` (B, R, U, L) that are chosen, or 0 for an idle block."""
    return functional.pad(links.flatten(2), (0, 1)).gather(2, schedules.mT).mT


@functools.cache
def _enumerate_outcomes(block_count: int, device: torch.device) -> Tensor:
    bits = torch.arange(2**block_count)[:, None] >> torch.arange(block_count)
    return (bits % 2 == 1).to(device)


@functools.cache
def _create_sobol_points(block_count: int, device: torch.device) -> Tensor:
    engine = torch.quasirandom.SobolEngine(block_count, scramble=True, seed=0)
    return engine.draw(OUTCOME_COUNT).to(device)
