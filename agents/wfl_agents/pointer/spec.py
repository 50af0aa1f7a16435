"""`pointer` as a kind of agent: its algorithm, its defaults, and its view of the env."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces

from wfl_agents.pointer.algorithm import PointerPPO
from wfl_agents.pointer.costs import encode_costs, get_cost_shapes
from wfl_agents.pointer.history import ObservationHistory
from wfl_agents.pointer.policy import PointerPolicy, get_link_control, list_head_controls
from wfl_agents.pointer.problem import PROBLEM_FEATURE_COUNT, describe_problem, encode_problem
from wfl_agents.pointer.uplink import encode_uplink, get_uplink_shapes
from wfl_agents.specs.base import AgentSpec, Spaces
from wfl_baselines.rules.lyapunov import compute_level_links
from wfl_gym.mdp.observations import LINK_KEYS
from wfl_gym.scenario import Scenario
from wfl_gym.scenario.resolved import ResolvedScenario
from wfl_gym.utils.arrays import Array, Observation

_USER_KEYS = ("samples", "age", "battery", "progress", "user_loss", "residual")
# After this many rounds without a received update, an empty schedule is overridden.
_MAX_EMPTY_ROUNDS = 2
# Under FDMA, the most senders for each block of the band
_SENDERS_PER_BLOCK = 2


class PointerSpec(AgentSpec):
    """Adds the problem, the episode's history and the links at each level to the inputs."""

    algorithm = PointerPPO
    policy = PointerPolicy
    any_size = True
    trains_envs_separately = True
    hyperparameters: ClassVar = {
        "n_steps": 40,
        "batch_size": 128,
        "n_epochs": 1,
        "gamma": None,
        "horizon": 0.15,
        "battery_price": 0.7,
        "idle_price": 0.2,
        "gae_lambda": 0.6,
        "learning_rate": 5e-3,
        "ent_coef": 0.015,
        "vf_coef": 0.3,
        "max_grad_norm": 1.0,
    }
    policy_kwargs: ClassVar = {
        "width": 32,
        "depth": 1,
        "beam_width": 1,
        "layer_norm": True,
        "max_power_levels": 4,
    }

    def __init__(self, scenario: ResolvedScenario) -> None:
        super().__init__(scenario)
        self._history, self._problem = ObservationHistory(), describe_problem(scenario)

    @classmethod
    def list_controls(cls, scenario: ResolvedScenario) -> list[str]:
        return list(scenario.action_controls)

    @classmethod
    def list_stored_controls(cls, names: list[str], weights: dict[str, Any]) -> list[str]:
        """A file of 0.2.0 may name `compression_level`, and never chose it."""
        return [name for name in names if name == "power" or "actor.cost_weights" in weights]

    @classmethod
    def restrict_scenario(
        cls, scenario: ResolvedScenario, policy_kwargs: dict[str, Any]
    ) -> ResolvedScenario:
        level_count = policy_kwargs.get("max_power_levels")
        if level_count is not None and (type(level_count) is not int or level_count < 1):
            raise ValueError(
                f"policy_kwargs: max_power_levels is {level_count!r}; expected an integer from 1"
            )
        controls, resources = dict(scenario.action_controls), scenario.resources
        if level_count and "power" in controls and level_count < scenario.power_levels:
            numerators = np.unique(np.geomspace(scenario.power_levels, 1, level_count).round())
            levels = tuple(numerators / scenario.power_levels)
            controls["power"] = dataclasses.replace(controls["power"], levels=levels)
        if resources.divides_band:
            count = min(_SENDERS_PER_BLOCK * scenario.blocks, scenario.users)
            resources = resources._replace(entry_count=count, column_count=count, block_count=count)
        return scenario.replace_resolution(action_controls=controls, resources=resources)

    def get_policy_kwargs(self, policy_kwargs: dict[str, Any]) -> dict[str, Any]:
        keywords = {key: value for key, value in policy_kwargs.items() if key != "max_power_levels"}
        controls = list_head_controls(self.scenario)
        return keywords | ({"controls": controls} if controls else {})

    @classmethod
    def get_weights_name(cls, scenario: Scenario) -> str:
        return "pointer"

    def get_spaces(self, env_spaces: Spaces) -> Spaces:
        env_space: Any = env_spaces[0]
        shapes = {key: env_space[key].shape for key in _USER_KEYS if key in env_space.spaces}
        scenario = self.scenario
        control = scenario.action_controls.get(get_link_control(scenario))
        level_count = len(control.compute_levels()) if control else 1
        shapes["success"] = shapes["energy_share"] = (
            scenario.users,
            scenario.resource_count,
            level_count,
        )
        shapes |= ObservationHistory.get_shapes(shapes) | get_uplink_shapes(scenario)
        shapes |= get_cost_shapes(scenario) | {"problem": (PROBLEM_FEATURE_COUNT,)}
        boxes: Any = {key: spaces.Box(-np.inf, np.inf, shape) for key, shape in shapes.items()}
        return spaces.Dict(boxes), env_spaces[1]

    def encode(self, observation: Observation) -> Observation:
        observation = self._select_columns(observation)
        success, energy = (
            np.moveaxis(links, 0, -1).astype(np.float32, order="C")
            for links in compute_level_links(
                self.scenario, observation, get_link_control(self.scenario)
            )
        )
        if self.scenario.resources.is_analog:
            # All entries are equal, so entry n is reserved for the user with the n-th highest SINR.
            rank = (-observation["log_sinr"][:, :, 0]).argsort(kind="stable").argsort()
            success *= (rank[:, :, None] == np.arange(self.scenario.resource_count))[..., None]
        history = self._history.update_history(observation)
        return (
            {key: observation[key] for key in _USER_KEYS if key in observation}
            # A level that misses the delay limit may have an infinite energy.
            | {"success": success, "energy_share": np.where(success > 0, energy, 1)}
            | history
            | {"problem": encode_problem(self._problem, history)}
            | encode_uplink(self.scenario, observation)
            | encode_costs(self.scenario, observation)
        )

    def predict(self, policy: Any, observation: Observation, deterministic: bool) -> Array:
        # SB3's `predict` would add a third to the time for one env.
        inputs = {key: torch.tensor(value) for key, value in self.encode(observation).items()}
        with torch.inference_mode():
            actions = policy._predict(inputs, deterministic).numpy()
        return self._override_stalls(self._select_columns(observation), actions)

    def _select_columns(self, observation: Observation) -> Observation:
        """`observation` with a column of links for each entry. Under FDMA, they are all equal."""
        if not self.scenario.resources.divides_band:
            return observation
        count = self.scenario.resource_count
        return observation | {key: observation[key][:, :, :1].repeat(count, 2) for key in LINK_KEYS}

    def _override_stalls(self, observation: Observation, actions: Array) -> Array:
        """An idle round changes only the time input, so an unseen cell could idle indefinitely."""
        scenario = self.scenario
        if scenario.battery_capacity or scenario.energy_penalty or scenario.delay_penalty:
            return actions  # here an empty schedule can be the best one
        success, block_count = observation["success"], scenario.resource_count
        empty_rounds = np.rint(observation["age"].min(axis=1) * scenario.rounds)
        is_stalled = (actions[:, :block_count] == scenario.users).all(axis=1)
        is_stalled &= (empty_rounds >= _MAX_EMPTY_ROUNDS) & success.any(axis=(1, 2))
        for env_index in np.flatnonzero(is_stalled):
            # Over the air, every `success` is 1, and only the SINR distinguishes the links.
            sinr = np.where(success[env_index] > 0, observation["log_sinr"][env_index], -np.inf)
            user, block = divmod(int(sinr.argmax()), block_count)
            actions[env_index, block] = user
            defaults = self.action_layout.encode_assignments(actions[:1, :block_count], {})
            actions[env_index, block_count:] = defaults[0, block_count:]
        return actions
