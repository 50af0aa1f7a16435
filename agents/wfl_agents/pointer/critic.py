"""The critic of `pointer`: the value of a state, and of the set of users received in it.

The next model depends on a schedule only through that set. The value of any schedule is therefore
an expectation over packet errors, whose probabilities are observed, or learned where links
interfere. An asynchronous or analog round has no such set, and its critic values the schedule.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from wfl_agents.pointer.encoder import (
    CONTEXT_SIZE,
    HEAD_COUNT,
    Encoding,
    UpdateProxy,
    create_zero_layer,
)
from wfl_agents.pointer.features import Features, gather_links, gather_users
from wfl_agents.pointer.interference import ReceptionModel
from wfl_agents.pointer.uplink import (
    NOISE_FEATURE_COUNT,
    UPLINK_CHANNEL_COUNT,
    compute_noise_features,
)

# An expectation is exact if the blocks have at most this many outcomes, and estimated otherwise.
OUTCOME_COUNT = 32
# Of the sums of rewards that the critic gets in training
REWARD_DECAYS = np.array([0.3, 0.7, 0.9, 0.97], np.float32)
_STATISTIC_COUNT = 2 * HEAD_COUNT + 5


class CriticInputs(NamedTuple):
    """The terms that are independent of the schedule."""

    features: Features
    users: Tensor  # (B, U, width)
    target: Tensor  # of `UpdateProxy`
    context: Tensor  # (B, 1, 1, width / 2)
    output_weights: Tensor  # (B, width / 2 + _STATISTIC_COUNT, 1)
    offset: Tensor  # (B, 1, 1)
    noise_weights: Tensor | None  # (B, NOISE_FEATURE_COUNT, 1), unless the outcome is observed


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
        self.context_value = nn.Sequential(
            nn.Linear(CONTEXT_SIZE, CONTEXT_SIZE),
            nn.LayerNorm(CONTEXT_SIZE),
            nn.ReLU(),
            create_zero_layer(CONTEXT_SIZE, 1),
        )
        self.reward_weights = create_zero_layer(CONTEXT_SIZE, len(REWARD_DECAYS))

    def compute_value(self, encoding: Encoding) -> Tensor:
        """(B, 1): the state's value. The first of its two terms is the offset of every outcome."""
        return self._compute_value_terms(encoding).sum(1, keepdim=True)

    def compute_total_value(self, encoding: Encoding, reward_sums: Tensor) -> Tensor:
        """(B,) The state's value plus the hidden one."""
        return self.compute_value(encoding)[:, 0] + self.compute_hidden_value(encoding, reward_sums)

    def compute_hidden_value(self, encoding: Encoding, reward_sums: Tensor) -> Tensor:
        """(B,) The further value that sums of the latest rewards predict, one for each of
        `REWARD_DECAYS`. They reveal what no observation does, such as server momentum."""
        if encoding.context is None:
            return reward_sums.new_zeros(len(reward_sums))
        return (self.reward_weights(encoding.context) * reward_sums).sum(1)

    def _compute_value_terms(self, encoding: Encoding) -> Tensor:
        terms = self.values(encoding.cell)
        if encoding.context is None:
            return terms
        return terms + nn.functional.pad(self.context_value(encoding.context), (0, 1))

    def prepare_inputs(self, encoding: Encoding) -> CriticInputs:
        is_observed = encoding.features.is_outcome_observed
        return CriticInputs(
            encoding.features,
            encoding.users,
            self.updates.compute_target(encoding),
            self.context(encoding.cell)[:, None, None],
            self.output_weights(encoding.cell)[..., None] / 4,
            self._compute_value_terms(encoding)[:, :1, None],
            None if is_observed else self.noise_weights(encoding.cell)[..., None],
        )

    def compute_success(self, features: Features, schedules: Tensor) -> Tensor:
        """(B, K, R): the probability that each packet of a schedule is received."""
        success = gather_links(features.success, schedules)
        if features.shares_block is None:
            return success
        return success * self.reception(features, schedules // features.success.shape[3])

    def evaluate_outcomes(
        self, inputs: CriticInputs, schedules: Tensor, received: Tensor
    ) -> Tensor:
        """(B, K, M): the values of M outcomes (B, K, M, R) that mark the received packets."""
        features = inputs.features
        # An idle block has no energy and no packet, so its user is arbitrary.
        users = schedules // features.success.shape[3]
        embeddings = gather_users(inputs.users, users)
        rows = users.clamp(max=features.success.shape[2] - 1).flatten(1)[:, None, :, None]
        residuals = features.residuals.gather(
            2, rows.expand(-1, 2, -1, features.residuals.shape[3])
        )
        updates = self.updates(embeddings.flatten(1, 2), residuals, inputs.target)
        user_hidden = self.hidden(embeddings).relu()
        price, variance, averaged = self.user_outputs(user_hidden).tensor_split([2, 4], 3)
        averaged = torch.cat([averaged, updates.mT.unflatten(1, users.shape[1:])], 3)
        mass = received * gather_users(features.samples, users)[:, :, None]
        total = mass.sum(3, keepdim=True)
        weights = mass / total.clamp(min=1e-6)
        gain, hidden, update = (weights @ averaged).tensor_split([1, self.hidden_size + 1], 3)
        square = (update * update).unflatten(3, (HEAD_COUNT, -1)).sum(4)
        columns = [square, (square + 1e-3).sqrt(), gain, (weights * weights) @ variance]
        columns += [total / features.block_count[..., None, None], (total == 0).to(total.dtype)]
        statistics = torch.cat(columns, 3)
        hidden = (hidden + self.statistics(statistics) + inputs.context).relu()
        values = torch.cat([hidden, statistics], 3).flatten(1, 2) @ inputs.output_weights
        values = values.view(received.shape[:3])
        energy = gather_links(features.energy, schedules)
        cost = (energy * (price[..., 0] + energy * price[..., 1])).sum(2) / features.block_count
        if features.uplink is not None and inputs.noise_weights is not None:
            uplink = torch.stack([gather_links(x, users) for x in features.uplink.split(1, 3)], 3)
            cost = (
                cost - (self.link_weights(user_hidden) * uplink).sum((2, 3)) / features.block_count
            )
            cost = cost + (compute_noise_features(features, users) @ inputs.noise_weights)[..., 0]
        return values - cost[..., None] + inputs.offset

    def evaluate_schedules(
        self, inputs: CriticInputs, schedules: Tensor, outcome_count: int = OUTCOME_COUNT
    ) -> Tensor:
        """(B, K): the expected values over packet errors, from at most `outcome_count` outcomes."""
        success = self.compute_success(inputs.features, schedules)[:, :, None]
        if not inputs.features.is_outcome_observed:
            return self.evaluate_outcomes(inputs, schedules, success)[..., 0]
        block_count = schedules.shape[2]
        if 2**block_count > outcome_count:
            received = _create_sobol_points(block_count, success.device)[:outcome_count] < success
            return self.evaluate_outcomes(inputs, schedules, received).mean(2)
        outcomes = _enumerate_outcomes(block_count, success.device)
        probability = torch.where(outcomes, success, 1 - success).prod(3)
        received = outcomes.expand(*schedules.shape[:2], -1, -1)
        return (probability * self.evaluate_outcomes(inputs, schedules, received)).sum(2)


@functools.cache
def _enumerate_outcomes(block_count: int, device: torch.device) -> Tensor:
    bits = torch.arange(2**block_count)[:, None] >> torch.arange(block_count)
    return (bits % 2 == 1).to(device)


@functools.cache
def _create_sobol_points(block_count: int, device: torch.device) -> Tensor:
    engine = torch.quasirandom.SobolEngine(block_count, scramble=True, seed=0)
    return engine.draw(OUTCOME_COUNT).to(device)
