"""The `VecEnv` of a training run: several scenarios, the agent's encoding, and scaled rewards."""

import copy
import logging
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv

from wfl_agents.agent import Agent
from wfl_agents.architecture import Architecture, get_policy_spaces
from wfl_agents.config import TrainingConfig
from wfl_agents.padding import get_shapes, merge_action_spaces, merge_observation_spaces
from wfl_agents.sb3.vec_env import EpisodeStatistics
from wfl_agents.training.env_definitions import EnvDefinition
from wfl_agents.training.objectives import compute_expected_samples
from wfl_baselines.policy import get_env_attribute
from wfl_gym.envs.autoreset import reset_done_envs
from wfl_gym.envs.vector import WirelessFLVectorEnv
from wfl_gym.episodes import SEED_RANGES
from wfl_gym.utils.arrays import Array, BoolArray, FloatArray, Observation

# Under the objective Σ K(1 − q), this many envs share a seed, and their mean is the baseline.
ENVS_PER_SEED = 8
# The rules are tuned on the first training seeds, so each run's seeds start after those.
_SEEDS_PER_RUN = 2**23
_MAX_SCALED_REWARD = 10


class _EnvGroup:
    """The envs of one scenario."""

    def __init__(
        self, env: Any, architecture: Architecture, objective: str, first_seed: int
    ) -> None:
        self.env, self.objective, self.first_seed = env, objective, first_seed
        self.scenario = get_env_attribute(env, "scenario")
        self.spec = architecture.create_spec(self.scenario)
        self.spaces = get_policy_spaces(self.spec, env.single_observation_space)
        self.padded_space: Any = None  # set if another group's inputs are larger
        self._encode_actions = Agent(self.scenario, self.spec, None, ()).encode_decision
        if names := self.scenario.action_controls.keys() - self.spec.scenario.action_controls:
            message = "This agent does not choose %s, which stay at their defaults; ppo does."
            logging.getLogger(__name__).warning(message, ", ".join(sorted(names)))
        self.reward_statistics = RunningMeanStd()
        self._episode_statistics = EpisodeStatistics(env.num_envs)
        # The native env can step without building infos.
        self._step_env = env.step_envs if isinstance(env, WirelessFLVectorEnv) else env.step

    def reset(self) -> Any:
        repeats = ENVS_PER_SEED if self.objective == "expected_samples" else 1
        seeds = [self.first_seed + index // repeats for index in range(self.env.num_envs)]
        self.observation = self.env.reset(seed=seeds)[0]
        return self._encode_inputs(self.spec, self.observation)

    def step(self, output: Array) -> tuple[Any, FloatArray, BoolArray, list[dict[str, Any]]]:
        infos: list[dict[str, Any]] = [{} for _ in range(len(output))]
        if self.padded_space is not None:
            output = self.spec.unpad_output(output)
        previous_observation = self.observation
        actions = self.spec.decode(previous_observation, output)
        if actions is None:
            inputs = self._encode_inputs(self.spec, previous_observation)
            return inputs, np.zeros(len(output), np.float32), np.zeros(len(output), bool), infos
        self.observation, rewards, terminated, truncated, _ = self._step_env(
            self._encode_actions(actions, previous_observation)
        )
        dones = terminated | truncated
        self._episode_statistics.record_step(rewards, dones, infos)
        if dones.any():
            self._add_terminal_inputs(np.flatnonzero(truncated & ~terminated), infos)
            self.observation = reset_done_envs(self.env, self.observation, dones)[1]
        if self.objective == "expected_samples":
            values = compute_expected_samples(previous_observation, actions)
            values = values.reshape(-1, ENVS_PER_SEED)
            rewards = (values - values.mean(axis=1, keepdims=True)).ravel()
        inputs = self._encode_inputs(self.spec, self.observation)
        return inputs, self._scale_rewards(rewards), dones, infos

    def _encode_inputs(self, spec: Any, observation: Observation) -> Any:
        inputs = spec.encode(observation)
        return inputs if self.padded_space is None else spec.pad_inputs(inputs, self.padded_space)

    def _add_terminal_inputs(self, env_indices: Array, infos: list[dict[str, Any]]) -> None:
        """SB3 bootstraps a truncated episode from the value of its last input."""
        if len(env_indices):
            # The other envs' observations are encoded again later, and `encode` may be stateful.
            spec = copy.deepcopy(self.spec, {id(self.spec.scenario): self.spec.scenario})
            inputs = self._encode_inputs(spec, self.observation)
            for index in env_indices:
                is_dict = isinstance(inputs, dict)
                row = {k: v[index] for k, v in inputs.items()} if is_dict else inputs[index]
                infos[index] |= {"TimeLimit.truncated": True, "terminal_observation": row}

    def _scale_rewards(self, rewards: FloatArray) -> FloatArray:
        """Unit standard deviation in each scenario, so that none dominates the gradient."""
        self.reward_statistics.update(rewards)
        scaled = rewards / np.sqrt(self.reward_statistics.var + 1e-12)
        return np.clip(scaled, -_MAX_SCALED_REWARD, _MAX_SCALED_REWARD).astype(np.float32)


def create_training_envs(
    config: TrainingConfig,
    architecture: Architecture,
    definitions: list[EnvDefinition],
    completed_steps: int = 0,
) -> list["TrainingEnv"]:
    """One env for all `definitions`, or one each. A resumed run's `completed_steps` shift seeds."""
    multiple = len(definitions) * (ENVS_PER_SEED if config.objective == "expected_samples" else 1)
    if config.num_envs % multiple:
        raise ValueError(f"num_envs is {config.num_envs}; it must be a multiple of {multiple}")
    size = config.num_envs // len(definitions)
    start = (config.seed + 1) * _SEEDS_PER_RUN + completed_steps % (_SEEDS_PER_RUN // 2)
    first_seeds = SEED_RANGES["training"][start : start + config.num_envs : size]
    groups = [
        _EnvGroup(definition.make_env(size), architecture, config.objective, first_seed)
        for definition, first_seed in zip(definitions, first_seeds, strict=True)
    ]
    if architecture.spec_class.shares_reward_scale:
        for group in groups:
            group.reward_statistics = groups[0].reward_statistics
    if architecture.spec_class.trains_envs_separately:
        return [TrainingEnv(config, [group]) for group in groups]
    return [TrainingEnv(config, groups)]


class TrainingEnv(VecEnv):
    """Several scenarios in one batch, padded to the same size."""

    def __init__(self, config: TrainingConfig, groups: list[_EnvGroup]) -> None:
        self.groups = groups
        self._validate_groups(config)
        input_spaces, output_spaces = zip(*(group.spaces for group in self.groups), strict=True)
        input_space = merge_observation_spaces(input_spaces)
        output_space = merge_action_spaces(
            output_spaces, [group.spec.action_layout for group in self.groups]
        )
        for group in self.groups:
            if get_shapes(group.spaces[0]) != get_shapes(input_space):
                group.padded_space = input_space
        super().__init__(sum(group.env.num_envs for group in groups), input_space, output_space)

    def _validate_groups(self, config: TrainingConfig) -> None:
        first = self.groups[0]
        any_size = first.spec.any_size
        for group in self.groups:
            scenario = group.spec.scenario
            if scenario.action != "assignment" and (any_size or config.objective != "reward"):
                raise ValueError(f'{config.agent} trains on action="assignment" here')
            if scenario.action_controls and config.objective != "reward":
                raise ValueError("the objective expected_samples does not depend on controls")
            for key in ("action", "action_controls"):
                if getattr(scenario, key) != getattr(first.spec.scenario, key):
                    raise ValueError(f"{config.agent} can't train on envs that differ in {key}")
            if not any_size and (
                get_shapes(group.spaces[0]) != get_shapes(first.spaces[0])
                or group.spaces[1] != first.spaces[1]
            ):
                raise ValueError(f"{config.agent} can't train on envs of different sizes together")

    def reset(self) -> Any:
        return _concatenate_batches([group.reset() for group in self.groups])

    def step_async(self, actions: Array) -> None:
        self._outputs = np.split(actions, len(self.groups))

    def step_wait(self) -> Any:
        pairs = zip(self.groups, self._outputs, strict=True)
        *arrays, info_lists = zip(*(group.step(output) for group, output in pairs), strict=True)
        infos = [info for group_infos in info_lists for info in group_infos]
        return *map(_concatenate_batches, arrays), infos

    def action_masks(self) -> BoolArray:
        masks = [group.spec.compute_masks(group.observation) for group in self.groups]
        return _concatenate_batches(masks)

    def close(self) -> None:
        for group in self.groups:
            group.env.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        value = None if attr_name == "render_mode" else getattr(self, attr_name)
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        raise AttributeError(f"{attr_name} can't be set on the envs of a training run")

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> Any:
        return list(getattr(self, method_name)(*args, **kwargs)[list(self._get_indices(indices))])

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


def _concatenate_batches(batches: Any) -> Any:
    if len(batches) == 1:
        return batches[0]
    if isinstance(batches[0], dict):
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)
