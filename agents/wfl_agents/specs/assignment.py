"""`assignment`: assigns blocks in order of increasing interference, with no matching solver."""

from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from wfl_agents.specs.any_size import (
    AnySizePolicy,
    AnySizeSpec,
    compute_user_weights,
    zero_parameters,
)
from wfl_agents.specs.base import Spaces
from wfl_gym.scenario import Scenario
from wfl_gym.utils.arrays import Array, IntArray, Observation

_WIDTH = 32
_USER_FEATURE_COUNT = 5  # they precede a user's R success probabilities in the policy's input
_LINK_FEATURE_COUNT = _USER_FEATURE_COUNT + 9
_MASKED_LOGIT = -1e9


class AssignmentPolicy(AnySizePolicy):
    """A categorical choice for each block in turn, among the free users with a feasible link."""

    def build_layers(self) -> None:
        self.embed = nn.Linear(_LINK_FEATURE_COUNT, _WIDTH)
        self.from_link = nn.Linear(_WIDTH, _WIDTH)
        self.from_rivals = nn.Linear(_WIDTH, _WIDTH)
        self.score = zero_parameters(nn.Linear(_WIDTH, 1))
        self.idle = zero_parameters(nn.Linear(_WIDTH, 1))
        self.critic_embed = nn.Linear(_USER_FEATURE_COUNT + 1, _WIDTH)
        self.critic = nn.Linear(_WIDTH, 1)

    def compute_outputs(
        self, inputs: Tensor, actions: Tensor | None, deterministic: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        user_features, success = (
            inputs[..., :_USER_FEATURE_COUNT],
            inputs[..., _USER_FEATURE_COUNT:],
        )
        links, users = self._compute_link_features(user_features, success), inputs.shape[1]
        if actions is None:
            is_assigned = inputs.new_zeros(len(inputs), 1, users + 1, dtype=torch.bool)
            choices, steps = [], []
            for link in links.split(1, dim=1):
                steps.append(self._compute_log_probabilities(link, is_assigned[..., :users]))
                noise = 0 if deterministic else -torch.empty_like(steps[-1]).exponential_().log()
                # Rounding to float32 hides the last bits, which vary with the size of the batch.
                choices.append((steps[-1] + noise).float().argmax(2))
                is_assigned = is_assigned.scatter(2, choices[-1][..., None], True)
            actions, log_probabilities = torch.cat(choices, 1), torch.cat(steps, 1)
        else:
            # With the choices known, all blocks are scored at once. The buffer stores floats.
            actions = actions.long()
            one_hot = nn.functional.one_hot(actions, users + 1)[..., :users]
            log_probabilities = self._compute_log_probabilities(
                links, one_hot.cumsum(1) - one_hot > 0
            )
        log_prob = log_probabilities.gather(2, actions[..., None]).sum((1, 2))
        entropy = -(log_probabilities.exp() * log_probabilities).sum((1, 2))
        summary = torch.cat([user_features, success.mean(2, keepdim=True)], 2)
        pooled = compute_user_weights(inputs) @ self.critic_embed(summary).relu()
        return actions, self.critic(pooled[:, 0]), log_prob, entropy

    @staticmethod
    def _compute_link_features(user_features: Tensor, success: Tensor) -> Tensor:
        """(B, R, U, features): each link's features, and its user's values on the later blocks."""
        probability = success.transpose(1, 2)
        value = probability * user_features[:, None, :, 0]
        remaining_count = torch.arange(
            probability.shape[1], 0, -1, dtype=probability.dtype, device=probability.device
        )[:, None]
        mean_value = value.flip(1).cumsum(1).flip(1) / remaining_count
        next_value = torch.cat([value[:, 1:], torch.zeros_like(value[:, :1])], 1)
        last_value = value[:, -1:].expand_as(value)
        differences = [4 * (value - later) for later in (mean_value, next_value, last_value)]
        columns = [probability, value, mean_value, remaining_count.expand_as(value), *differences]
        return torch.cat(
            [torch.stack(columns, 3), user_features[:, None].expand(*value.shape, -1)], 3
        )

    def _compute_log_probabilities(self, links: Tensor, is_assigned: Tensor) -> Tensor:
        """(B, blocks, U + 1), for some blocks' links and the users assigned before each."""
        allowed = (links[..., 0] > 0) & ~is_assigned
        mean_value, remaining_count = links[..., 2] * ~is_assigned, links[..., 3]
        # The number of unassigned users with a higher mean value. Tied users get equal counts.
        sorted_values = mean_value.sort(2).values
        rank = mean_value.shape[2] - torch.searchsorted(
            sorted_values, mean_value.contiguous(), right=True
        )
        margin = remaining_count - rank
        derived = torch.stack(
            [1 / remaining_count, (margin / 3).tanh(), (margin / remaining_count).clamp(min=-2)], 3
        )
        hidden = self.embed(torch.cat([links[..., :3], links[..., 4:], derived], 3)).relu_()
        mean_weights = allowed.to(hidden.dtype) / allowed.sum(2, keepdim=True).clamp(min=1)
        candidate_mean = mean_weights[:, :, None] @ hidden
        scores = self.score((self.from_link(hidden) + self.from_rivals(candidate_mean)).relu_())[
            ..., 0
        ]
        # The factor lets Adam's small steps reach nearly certain choices.
        logits = [
            (10 * scores).masked_fill(~allowed, _MASKED_LOGIT),
            10 * self.idle(candidate_mean)[..., 0],
        ]
        return torch.cat(logits, 2).log_softmax(2)


class AssignmentSpec(AnySizeSpec):
    policy = AssignmentPolicy
    hyperparameters: ClassVar = {
        "n_steps": 130,
        "batch_size": 260,
        "n_epochs": 2,
        "gamma": 0.85,
        "gae_lambda": 0.6,
        "learning_rate": 1e-3,
    }

    @classmethod
    def get_weights_name(cls, scenario: Scenario) -> str:
        return "assignment"

    def get_spaces(self, env_spaces: Spaces) -> Spaces:
        users, blocks = self.scenario.users, self.scenario.resource_count
        return (
            spaces.Box(-np.inf, np.inf, (users, _USER_FEATURE_COUNT + blocks)),
            spaces.MultiDiscrete([users + 1] * blocks),
        )

    def encode(self, observation: Observation) -> Array:
        samples, scenario = observation["samples"], self.scenario
        loss = observation.get("user_loss", np.ones_like(samples)) + 1e-6
        user_features = [
            samples,
            np.log1p(
                observation["age"] * scenario.rounds * min(scenario.blocks / scenario.users, 1)
            ),
            np.log(loss / (samples * loss).mean(axis=1, keepdims=True)),
            1 - observation["battery"],
            np.broadcast_to(observation["progress"], samples.shape),
        ]
        order = _sort_blocks(observation)[:, None, :]
        success = np.take_along_axis(observation["success"], order, axis=2)
        return np.concatenate([np.stack(user_features, axis=2), success], axis=2, dtype=np.float32)

    def decode(self, observation: Observation, output: Array) -> Array:
        return np.take_along_axis(output, _sort_blocks(observation).argsort(axis=1), axis=1)

    def pad_inputs(self, inputs: Array, space: Any) -> Array:
        # Padding blocks come first, so that a real block's count of remaining blocks is unchanged.
        indices = [_USER_FEATURE_COUNT] * (space.shape[1] - inputs.shape[2])
        return super().pad_inputs(np.insert(inputs, indices, 0, axis=2), space)

    def unpad_output(self, output: Array) -> Array:
        return np.minimum(output[:, -self.scenario.resource_count :], self.scenario.users)


def _sort_blocks(observation: Observation) -> IntArray:
    """(B, R) block indices, by descending mean SINR."""
    return np.argsort(-observation["log_sinr"].sum(axis=1, dtype=np.float64), axis=1, kind="stable")
