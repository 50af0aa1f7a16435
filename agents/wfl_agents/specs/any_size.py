"""The base classes of `priority` and `assignment`, whose weights are shared over users."""

from abc import abstractmethod
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from wfl_agents.specs.base import AgentSpec
from wfl_gym.utils.arrays import Observation


class AnySizeSpec(AgentSpec):
    """A spec whose policy is an `AnySizePolicy`."""

    any_size = True
    chooses_power = False

    def predict(self, policy: Any, observation: Observation, deterministic: bool) -> Any:
        inputs = torch.as_tensor(self.encode(observation), dtype=next(policy.parameters()).dtype)
        with torch.inference_mode():
            return self.decode(observation, policy._predict(inputs, deterministic).numpy())


class AnySizePolicy(BasePolicy):
    """An actor and critic for PPO, with one input row (B, U, features) for each user."""

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        lr_schedule: Schedule,
        use_sde: bool = False,
    ) -> None:
        super().__init__(observation_space, action_space)
        self.build_layers()
        self.optimizer = torch.optim.Adam(self.parameters(), lr_schedule(1), eps=1e-5)

    @abstractmethod
    def build_layers(self) -> None:
        """Create the layers. Their attribute names are tensor names in stored agents."""

    @abstractmethod
    def compute_outputs(
        self, inputs: Tensor, actions: Tensor | None, deterministic: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The actions (sampled, unless given), values, log-probabilities and entropies."""

    def forward(self, inputs: Tensor, deterministic: bool = False) -> tuple[Tensor, ...]:
        return self.compute_outputs(inputs, None, deterministic)[:3]

    def evaluate_actions(self, inputs: Tensor, actions: Tensor) -> tuple[Tensor, ...]:
        return self.compute_outputs(inputs, actions)[1:]

    def predict_values(self, inputs: Tensor) -> Tensor:
        return self.compute_outputs(inputs, None, deterministic=True)[1]

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        return self.compute_outputs(observation, None, deterministic)[0]


def compute_user_weights(inputs: Tensor) -> Tensor:
    """(B, 1, U) weights of a mean over users. An input row of zeros is padding, with weight 0."""
    is_user = inputs.any(2)[:, None].to(inputs.dtype)
    return is_user / is_user.sum(2, keepdim=True)


def zero_parameters(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
