"""`PointerPolicy`: the networks of `pointer` behind SB3's actor-critic interface."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor

from wfl_agents.pointer.actor import Actor
from wfl_agents.pointer.controls import ControlActor, Levels
from wfl_agents.pointer.critic import OUTCOME_COUNT, Critic
from wfl_agents.pointer.encoder import Encoder, Encoding, apply_normalized_relu
from wfl_agents.pointer.features import Features, extract_features
from wfl_gym.components.control import Control
from wfl_gym.scenario.resolved import ResolvedScenario

# A decision scores at most this many links over its beam, unless the beam's width is already 1.
_MAX_BEAM_LINKS = 2**17
# Bounds the memory of a prediction, in links or their equivalent
_PREDICTION_CHUNK_SIZE = 2**19
# The layers that a stored agent may lack: those added since 0.2.0, and the heads of other controls.
# Their initial weights have no effect on the schedules or the values.
_OPTIONAL_LAYERS = (
    *("encoder.cost_", "encoder.problem_", "actor.cost_", "actor.modulation."),
    *("actor.idle_", "critic.context_value.", "critic.reward_", "control_actor."),
)


class PointerPolicy(BasePolicy):
    """An SB3 policy for the `Dict` observation and `action="assignment"`, with or without power.

    It chooses a user for each block in turn, and never an infeasible link or a user twice. Its
    weights do not depend on the numbers of users, blocks, power levels or classes.

    Args:
        width: The size of the hidden layers, a multiple of 4 from 8.
        depth: The number of message-passing layers.
        beam_width: The number of schedules that the critic ranks in a deterministic prediction.
            Only `PointerPPO` with a `schedule_count` trains that part of the critic.
        layer_norm: Whether the hidden layers are normalized.
        skips_analog_users: Over the air, the users are considered from the strongest. If this is
            False, the first that is rejected ends the schedule, which is far easier to learn.
        controls: The action's controls from `list_head_controls`. `PointerSpec` gives them, with
            the inputs that their heads need.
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
        layer_norm: bool = False,
        skips_analog_users: bool = False,
        controls: Mapping[str, Control] | None = None,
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
        self.layer_norm = layer_norm
        activation = apply_normalized_relu if layer_norm else torch.relu_
        self.encoder = Encoder(width, depth, activation)
        self.actor, self.critic = Actor(width, activation, skips_analog_users), Critic(width)
        self.control_actor = ControlActor(width)
        self._set_spaces(observation_space, action_space, controls or {})
        # A stored optimizer state refers to parameters by index, so the optional ones come last.
        # Only the inputs of `PointerSpec` reach them.
        groups: dict[bool, list[Tensor]] = {False: [], True: []}
        for name, parameter in self.named_parameters():
            groups[name.startswith(_OPTIONAL_LAYERS)].append(parameter)
        parameters = groups[False] + groups[True] * ("problem" in observation_space.keys())  # type: ignore[attr-defined]  # noqa: SIM118
        self.optimizer = torch.optim.Adam(parameters, lr_schedule(1), betas=(0.9, 0.99), fused=True)

    def bind_spaces(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        controls: Mapping[str, Control],
    ) -> Self:
        """A policy for another env. It shares these layers, which gain heads for `controls`."""
        policy, known = copy.copy(self), set(self.parameters())
        policy._set_spaces(observation_space, action_space, controls)
        if added := [parameter for parameter in self.parameters() if parameter not in known]:
            self.optimizer.add_param_group({"params": added})
        return policy

    def _set_spaces(
        self,
        observation_space: Any,
        action_space: spaces.Space[Any],
        controls: Mapping[str, Control],
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.controls = dict(controls)
        level_count = _count_link_levels(observation_space, action_space, self.controls)
        self.has_link_control, self.level_count = level_count is not None, level_count or 1
        if controls and "link_costs" not in observation_space.spaces:
            raise ValueError(f"controls={list(controls)} need the observation of PointerSpec")
        self.control_actor.add_heads(controls)

    def forward(
        self, observation: dict[str, Tensor], deterministic: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The actions, values and log-probabilities."""
        encoding = self.encode_observation(observation)
        actions, log_probabilities = self.select_actions(encoding, deterministic)
        return actions, self.critic.compute_value(encoding), log_probabilities

    def evaluate_actions(
        self, observation: dict[str, Tensor], actions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The values, log-probabilities and entropies."""
        encoding = self.encode_observation(observation)
        return self.critic.compute_value(encoding), *self.score_actions(encoding, actions)

    def predict_values(self, observation: dict[str, Tensor]) -> Tensor:
        return self.critic.compute_value(self.encode_observation(observation))

    def encode_observation(self, observation: dict[str, Tensor]) -> Encoding:
        dtype = self.encoder.embedding.weight.dtype
        inputs = {key: value.to(dtype) for key, value in observation.items()}
        return self.encoder(extract_features(inputs, self.level_count))

    def select_actions(
        self, encoding: Encoding, deterministic: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The actions and their log-probabilities."""
        decode = self.actor.search_schedules if deterministic else self.actor.sample_schedules
        schedules, scores = decode(self.actor.prepare_inputs(encoding), 1)
        levels: Levels = {}
        if self.controls:
            levels, level_scores, _ = self.control_actor.select_levels(
                encoding, schedules, self.controls, deterministic=deterministic
            )
            scores = scores + level_scores[:, None]
        actions = self.join_actions(encoding.features, schedules, levels)
        return actions, scores[:, 0]

    def score_actions(self, encoding: Encoding, actions: Tensor) -> tuple[Tensor, Tensor]:
        """(B,) The log-probabilities and the entropies."""
        schedules, levels = self.split_actions(encoding.features, actions)
        inputs = self.actor.prepare_inputs(encoding)
        scores, entropies = (x[:, 0] for x in self.actor.evaluate_schedules(inputs, schedules))
        if not self.controls:
            return scores, entropies
        _, level_scores, level_entropies = self.control_actor.select_levels(
            encoding, schedules, self.controls, levels
        )
        return scores + level_scores, entropies + level_entropies

    def join_actions(self, features: Features, schedules: Tensor, levels: Levels) -> Tensor:
        """The env's actions for the actor's schedules (B, 1, R) and the controls' levels."""

        def restore_order(entries: Tensor) -> Tensor:
            return entries.scatter(1, features.block_order, entries)

        choices = restore_order(schedules[:, 0])
        parts = [choices // self.level_count, choices % self.level_count]
        parts = parts[: 1 + self.has_link_control]
        parts += [
            restore_order(levels[name]) if control.per_user else levels[name]
            for name, control in self.controls.items()
        ]
        return torch.cat(parts, 1)

    def split_actions(self, features: Features, actions: Tensor) -> tuple[Tensor, Levels]:
        """The inverse of `join_actions`. SB3's buffers store actions as floats."""
        order, block_count = features.block_order, features.block_order.shape[1]
        lengths = [block_count] * (1 + self.has_link_control)
        lengths += [block_count if each.per_user else each.size for each in self.controls.values()]
        choices, *parts = actions.long().split(lengths, 1)
        if self.has_link_control:
            choices = choices * self.level_count + parts.pop(0)
        return choices.gather(1, order)[:, None], {
            name: part.gather(1, order) if control.per_user else part
            for (name, control), part in zip(self.controls.items(), parts, strict=True)
        }

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """An optional layer that `state_dict` lacks keeps its weights. Other heads are ignored."""
        own = self.state_dict()
        optional = {k: state_dict.get(k, own[k]) for k in own if k.startswith(_OPTIONAL_LAYERS)}
        required = {k: v for k, v in state_dict.items() if not k.startswith(_OPTIONAL_LAYERS)}
        return super().load_state_dict(required | optional, *args, **kwargs)

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        env_count, user_count, block_count = observation["success"].shape[:3]
        link_count = user_count * block_count * self.level_count
        count = 1
        if deterministic and not self.controls:  # the critic does not value the heads' controls
            count = max(min(self.beam_width, _MAX_BEAM_LINKS // link_count), 1)
        size = max(_PREDICTION_CHUNK_SIZE // max(link_count, 8 * OUTCOME_COUNT * count), 1)
        actions = []
        for start in range(0, env_count, size):
            chunk = {key: value[start : start + size] for key, value in observation.items()}
            encoding = self.encode_observation(chunk)
            actions.append(
                self._select_best_action(encoding, count)
                if count > 1
                else self.select_actions(encoding, deterministic)[0]
            )
        return torch.cat(actions)

    def _select_best_action(self, encoding: Encoding, count: int) -> Tensor:
        """The critic's choice among the actor's `count` most likely schedules."""
        schedules, _ = self.actor.search_schedules(self.actor.prepare_inputs(encoding), count)
        values = self.critic.evaluate_schedules(self.critic.prepare_inputs(encoding), schedules)
        best = values.float().argmax(1)[:, None, None]
        return self.join_actions(encoding.features, schedules.take_along_dim(best, 1), {})

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "lr_schedule": self._dummy_schedule,
            "width": self.width,
            "depth": self.depth,
            "beam_width": self.beam_width,
            "layer_norm": self.layer_norm,
            "skips_analog_users": self.actor.skips_analog_users,
            "controls": self.controls,
        }


def get_link_control(scenario: ResolvedScenario) -> str:
    """The control whose level is chosen together with the user, if the scenario has it."""
    return "power" if "power" in scenario.action_controls else "compression_level"


def list_head_controls(scenario: ResolvedScenario) -> dict[str, Control]:
    """The other controls."""
    return {k: v for k, v in scenario.action_controls.items() if k != get_link_control(scenario)}


def _count_link_levels(
    observation_space: spaces.Space[Any],
    action_space: spaces.Space[Any],
    controls: dict[str, Control],
) -> int | None:
    """The number of the link control's levels, or None without one. Other spaces raise."""
    if not isinstance(observation_space, spaces.Dict) or "success" not in observation_space.spaces:
        raise ValueError('PointerPolicy needs a wfl env with observation="dict"')
    user_count, block_count = (observation_space["success"].shape or ())[:2]
    if isinstance(action_space, spaces.MultiDiscrete):
        entry_count = sum(block_count if each.per_user else each.size for each in controls.values())
        users, levels, _ = np.split(
            action_space.nvec, [block_count, len(action_space.nvec) - entry_count]
        )
        if users.tolist() == [user_count + 1] * block_count and len(levels) in (0, block_count):
            return int(levels[0]) if len(levels) else None
    raise ValueError(
        f'PointerPolicy needs action="assignment" with no control but power; got {action_space}. '
        'The agent "pointer" of wfl train sets any control.'
    )
