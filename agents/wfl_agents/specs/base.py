"""The definition of a kind of agent: an SB3 algorithm, a policy, and its view of the env."""

import functools
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3 import PPO

from wfl_gym.mdp.layout import ActionLayout
from wfl_gym.scenario import Scenario
from wfl_gym.scenario.resolved import ResolvedScenario
from wfl_gym.utils.arrays import Array, BoolArray, Observation

Spaces = tuple[spaces.Space[Any], spaces.Space[Any]]


class AgentSpec:
    """A kind of agent. By default, PPO sees the env's observation and gives the env's action.

    An instance serves one batch of B envs, so it may keep state between rounds. An env's episode
    starts where the observation's `progress` is 0.
    """

    algorithm: ClassVar[Any] = PPO
    """The SB3 algorithm."""
    policy: ClassVar[Any] = "MultiInputPolicy"
    """The SB3 policy: a class, or one of the algorithm's aliases."""
    hyperparameters: ClassVar[dict[str, Any]] = {}
    """Keywords of the algorithm, which `TrainingConfig.algorithm` overrides."""
    policy_kwargs: ClassVar[dict[str, Any]] = {}
    """Keywords of the policy, which `TrainingConfig.policy_kwargs` overrides."""
    benchmark_config: ClassVar[dict[str, Any]] = {}
    """Keywords of `TrainingConfig` with which `wfl benchmark --agent` trains on every task."""
    action: ClassVar[str] = "assignment"
    """The env's `action` setting in training, unless the config gives another."""
    any_size: ClassVar[bool] = False
    """Whether one set of weights serves any numbers of users, blocks and classes."""
    is_resizable: ClassVar[bool] = False
    """Whether stored weights run on other such numbers, although a run trains on one size."""
    chooses_power: ClassVar[bool] = True
    """Whether `decode` gives the controls of `list_controls`. If not, all take their defaults."""
    shares_reward_scale: ClassVar[bool] = False
    """Whether the rewards of all training envs get one scale, and not one for each scenario."""
    trains_envs_separately: ClassVar[bool] = False
    """Whether the algorithm takes `tasks`, a `VecEnv` and a scenario for each training env."""

    def __init__(self, scenario: ResolvedScenario) -> None:
        self.scenario = scenario

    @functools.cached_property
    def action_layout(self) -> ActionLayout:
        """The layout of the actions that `decode` returns."""
        return ActionLayout(self.scenario)

    @classmethod
    def list_controls(cls, scenario: ResolvedScenario) -> list[str]:
        """The controls that `decode` gives. The env's others take their defaults."""
        names = list(scenario.action_controls) if cls.chooses_power else []
        return [name for name in names if name == "power" or not cls.any_size]

    @classmethod
    def list_stored_controls(cls, names: list[str], weights: dict[str, Any]) -> list[str]:
        """Those of the training env's controls, `names`, that the stored `weights` can set."""
        return names

    @classmethod
    def restrict_scenario(
        cls, scenario: ResolvedScenario, policy_kwargs: dict[str, Any]
    ) -> ResolvedScenario:
        """The scenario whose actions `decode` gives."""
        return scenario

    def get_policy_kwargs(self, policy_kwargs: dict[str, Any]) -> dict[str, Any]:
        """The policy's keywords on this scenario, from the configured `policy_kwargs`."""
        return policy_kwargs

    @classmethod
    def get_weights_name(cls, scenario: Scenario) -> str:
        """The stem of the shipped weights file for `scenario`."""
        raise ValueError(f"{cls.__name__} has no shipped weights")

    def get_spaces(self, env_spaces: Spaces) -> Spaces:
        """The policy's observation and action spaces, from those of one env."""
        return env_spaces

    def encode(self, observation: Observation) -> Observation | Array:
        """The policy's input (B, …), from a batch of observations."""
        return observation

    def decode(self, observation: Observation, output: Array) -> Array | None:
        """The env's actions (B, …) from the policy's, or None if the round needs another step."""
        return output

    def predict(self, policy: Any, observation: Observation, deterministic: bool) -> Array:
        """The env's actions (B, …) for a batch of observations."""
        actions = None
        while actions is None:
            output = policy.predict(self.encode(observation), deterministic=deterministic)[0]
            actions = self.decode(observation, output)
        return actions

    def compute_masks(self, observation: Observation) -> BoolArray:
        """MaskablePPO's flat masks (B, …) of the policy's actions."""
        return self.action_layout.compute_masks(observation["success"] > 0)

    def pad_inputs(self, inputs: Any, space: Any) -> Any:
        """`inputs` in the `space` of a larger cell: zeros are appended along each axis."""
        if isinstance(inputs, dict):
            return {key: self.pad_inputs(array, space[key]) for key, array in inputs.items()}
        padded = np.zeros((len(inputs), *space.shape), inputs.dtype)
        padded[tuple(map(slice, inputs.shape))] = inputs
        return padded

    def unpad_output(self, output: Array) -> Array:
        """The policy's output for this cell, from its output for padded inputs."""
        return self.action_layout.crop_actions(output)
