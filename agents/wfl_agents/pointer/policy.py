"""`PointerPolicy`: the networks of `pointer` behind SB3's actor-critic interface."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor

from wfl_agents.pointer.actor import Actor
from wfl_agents.pointer.critic import OUTCOME_COUNT, Critic
from wfl_agents.pointer.encoder import Encoder, Encoding
from wfl_agents.pointer.features import Features, extract_features

# A decision scores at most this many links over its beam, unless the beam's width is already 1.
_MAX_BEAM_LINKS = 2**17
# Bounds the memory of a prediction, in links or their equivalent
_PREDICTION_CHUNK_SIZE = 2**19


class PointerPolicy(BasePolicy):
    """An SB3 policy for the `Dict` observation and `action="assignment"`, with or without power.

    It chooses a user for each block in turn, and never an infeasible link or a user twice. Its
    weights do not depend on the numbers of users, blocks, power levels or classes.

    Args:
        width: The size of the hidden layers, a multiple of 4 from 8.
        depth: The number of message-passing layers.
        beam_width: The number of schedules that the critic ranks in a deterministic prediction.
            SB3's own `PPO` does not train that part of the critic, so it needs the default.
    """

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        lr_schedule: Schedule,
        use_sde: bool = False,
        width: int = 32,
        depth: int = 2,
        beam_width: int = 1,
    ) -> None:
        super().__init__(observation_space, action_space)
        if use_sde:
            raise ValueError("use_sde=True needs continuous actions; PointerPolicy's are discrete")
        if width < 8 or width % 4 or depth < 0 or beam_width < 1:
            raise ValueError(
                f"got width={width}, depth={depth} and beam_width={beam_width}; expected a width "
                "of at least 8 that is a multiple of 4, depth >= 0 and beam_width >= 1"
            )
        self.width, self.depth, self.beam_width = width, depth, beam_width
        power_levels = _get_power_levels(observation_space, action_space)
        self.has_power_control, self.level_count = power_levels is not None, power_levels or 1
        self.encoder, self.actor, self.critic = Encoder(width, depth), Actor(width), Critic(width)
        self.optimizer = torch.optim.Adam(
            self.parameters(), lr_schedule(1), betas=(0.9, 0.99), fused=True
        )

    def forward(
        self, observation: dict[str, Tensor], deterministic: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The actions, values and log-probabilities."""
        encoding = self.encode_observation(observation)
        decode = self.actor.search_schedules if deterministic else self.actor.sample_schedules
        schedules, log_probabilities = decode(self.actor.prepare_inputs(encoding), 1)
        actions = self.convert_to_actions(encoding.features, schedules)
        return actions, self.critic.compute_value(encoding), log_probabilities[:, 0]

    def evaluate_actions(
        self, observation: dict[str, Tensor], actions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The values, log-probabilities and entropies."""
        encoding = self.encode_observation(observation)
        log_probabilities, entropies = self.actor.evaluate_schedules(
            self.actor.prepare_inputs(encoding),
            self.convert_to_schedules(encoding.features, actions),
        )
        return self.critic.compute_value(encoding), log_probabilities[:, 0], entropies[:, 0]

    def predict_values(self, observation: dict[str, Tensor]) -> Tensor:
        return self.critic.compute_value(self.encode_observation(observation))

    def encode_observation(self, observation: dict[str, Tensor]) -> Encoding:
        dtype = self.encoder.embedding.weight.dtype
        inputs = {key: value.to(dtype) for key, value in observation.items()}
        return self.encoder(extract_features(inputs, self.level_count))

    def convert_to_actions(self, features: Features, schedules: Tensor) -> Tensor:
        """The env's actions for the actor's schedules (B, 1, R)."""
        choices = schedules[:, 0].scatter(1, features.block_order, schedules[:, 0])
        if not self.has_power_control:
            return choices
        return torch.cat([choices // self.level_count, choices % self.level_count], 1)

    def convert_to_schedules(self, features: Features, actions: Tensor) -> Tensor:
        """The inverse of `convert_to_actions`. SB3's buffers store actions as floats."""
        choices = actions.long()
        if self.has_power_control:
            users, levels = choices.chunk(2, 1)
            choices = users * self.level_count + levels
        return choices.gather(1, features.block_order)[:, None]

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        env_count, user_count, block_count = observation["success"].shape[:3]
        link_count = user_count * block_count * self.level_count
        count = max(min(self.beam_width, _MAX_BEAM_LINKS // link_count), 1) if deterministic else 1
        size = max(_PREDICTION_CHUNK_SIZE // max(link_count, 8 * OUTCOME_COUNT * count), 1)
        actions = []
        for start in range(0, env_count, size):
            chunk = {key: value[start : start + size] for key, value in observation.items()}
            actions.append(
                self._select_best_action(chunk, count)
                if count > 1
                else self(chunk, deterministic)[0]
            )
        return torch.cat(actions)

    def _select_best_action(self, observation: dict[str, Tensor], count: int) -> Tensor:
        """The critic's choice among the actor's `count` most likely schedules."""
        encoding = self.encode_observation(observation)
        schedules, _ = self.actor.search_schedules(self.actor.prepare_inputs(encoding), count)
        values = self.critic.evaluate_schedules(self.critic.prepare_inputs(encoding), schedules)
        best = schedules.take_along_dim(values.float().argmax(1)[:, None, None], 1)
        return self.convert_to_actions(encoding.features, best)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "lr_schedule": self._dummy_schedule,
            "width": self.width,
            "depth": self.depth,
            "beam_width": self.beam_width,
        }


def _get_power_levels(
    observation_space: spaces.Space[Any], action_space: spaces.Space[Any]
) -> int | None:
    """The number of power levels, or None without power control. Other spaces are refused."""
    if not isinstance(observation_space, spaces.Dict) or "success" not in observation_space.spaces:
        raise ValueError('PointerPolicy needs a wfl env with observation="dict"')
    user_count, block_count = (observation_space["success"].shape or ())[:2]
    if isinstance(action_space, spaces.MultiDiscrete):
        users, levels = np.split(action_space.nvec, [block_count])
        if users.tolist() == [user_count + 1] * block_count and len(levels) in (0, block_count):
            return int(levels[0]) if len(levels) else None
    raise ValueError(
        f'PointerPolicy needs action="assignment" without compression_control; got {action_space}'
    )
