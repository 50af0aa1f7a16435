"""`priority`: a network shared over users, which weights them for the matching."""

import math
from typing import ClassVar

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
from wfl_agents.specs.priority_features import (
    BATTERY_INDEX,
    FEASIBLE_INDEX,
    FEATURE_COUNT,
    compute_user_features,
)
from wfl_baselines.planner.plan import Plan, Planner
from wfl_gym.scenario import Scenario
from wfl_gym.utils.arrays import Array, Observation

_WIDTH = 64
_MAX_OUTPUT = 12.0
# A unit of output, as a bonus in mean squared residuals, and as a change of log price
_BONUS_SCALE, _LOG_PRICE_SCALE = 0.1, 0.5
_PLANNER_PARAMETERS = Planner.Parameters()


class PriorityPolicy(AnySizePolicy):
    """Gaussian outputs: each user's bonus, and then each user's price. They start at zero."""

    def build_layers(self) -> None:
        self.embed = nn.Linear(FEATURE_COUNT, _WIDTH)
        self.from_user = nn.Linear(_WIDTH, _WIDTH)
        self.from_cell = nn.Linear(_WIDTH, _WIDTH)
        self.weigh = zero_parameters(nn.Linear(_WIDTH, 2))
        self.shortcut = zero_parameters(nn.Linear(FEATURE_COUNT, 2))
        self.log_std = nn.Parameter(torch.zeros(()))
        self.critic_embed = nn.Linear(FEATURE_COUNT, _WIDTH // 2)
        self.critic = nn.Sequential(nn.Linear(_WIDTH // 2, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, 1))

    def compute_outputs(
        self, inputs: Tensor, actions: Tensor | None, deterministic: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        users, user_weights = self.embed(inputs).relu_(), compute_user_weights(inputs)
        hidden = (self.from_user(users) + self.from_cell(user_weights @ users)).relu_()
        # The factor lets Adam's small steps reach outputs of several units.
        mean = 3 * (self.weigh(hidden) + self.shortcut(inputs)).mT.flatten(1)
        std = self.log_std.exp()
        if actions is None:
            actions = mean if deterministic else mean + std * torch.randn_like(mean)
        # The other outputs do not affect the schedule, and would only add variance.
        is_active = inputs[..., [FEASIBLE_INDEX, BATTERY_INDEX]].mT.flatten(1)
        log_density = (
            -0.5 * ((actions - mean) / std) ** 2 - self.log_std - 0.5 * math.log(2 * math.pi)
        )
        entropy = is_active.sum(1) * (self.log_std + 0.5 * math.log(2 * math.pi * math.e))
        value = self.critic((user_weights @ self.critic_embed(inputs).relu_())[:, 0])
        return actions, value, (log_density * is_active).sum(1), entropy


class PrioritySpec(AnySizeSpec):
    policy = PriorityPolicy
    hyperparameters: ClassVar = {
        "n_steps": 130,
        "batch_size": 1040,
        "n_epochs": 2,
        "gamma": 0.95,
        "gae_lambda": 0.6,
        "learning_rate": 1e-3,
    }

    @classmethod
    def get_weights_name(cls, scenario: Scenario) -> str:
        return f"priority-{scenario.reports}" + "-battery" * (scenario.battery_capacity is not None)

    def get_spaces(self, env_spaces: Spaces) -> Spaces:
        users = self.scenario.users
        return (
            spaces.Box(-5, 5, (users, FEATURE_COUNT)),
            spaces.Box(-_MAX_OUTPUT, _MAX_OUTPUT, (2 * users,)),
        )

    def encode(self, observation: Observation) -> Array:
        self._plan = Plan(observation, self.scenario, _PLANNER_PARAMETERS)
        return compute_user_features(observation, self.scenario, self._plan)

    def decode(self, observation: Observation, output: Array) -> Array:
        # Rounding to float32 hides the last bits, which vary with the size of the batch.
        rounded = np.clip(output, -_MAX_OUTPUT, _MAX_OUTPUT).astype(np.float32)
        bonus, log_price = np.split(rounded, 2, axis=1)
        return self._plan.solve(_BONUS_SCALE * bonus, _LOG_PRICE_SCALE * log_price)

    def unpad_output(self, output: Array) -> Array:
        parts = output.reshape(len(output), 2, -1)
        return parts[:, :, : self.scenario.users].reshape(len(output), -1)
