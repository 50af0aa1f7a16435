"""The PettingZoo `ParallelEnv`, with an agent for each base station or for each user."""

import copy
from typing import Any, ClassVar, Literal

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from wfl_gym.envs.base import METADATA
from wfl_gym.envs.factory import make_env_scenario, make_single_env
from wfl_gym.mdp.observations import LINK_KEYS, unflatten_observation
from wfl_gym.utils.arrays import Array, IntArray
from wfl_gym.utils.errors import make_unknown_name_error


class WirelessFLParallelEnv(ParallelEnv[str, Any, Any]):
    """A cooperative game: all agents get the single env's reward and info.

    `station_s` assigns its own blocks, and observes every user and its own links. `user_i` gives
    its own entries of a selection or priority action, and observes its own values. The first agent
    also sets the controls that are not `per_user`. `state()` is the single env's flat observation.
    """

    metadata: ClassVar[dict[str, Any]] = METADATA | {"name": "wfl_v0"}

    def __init__(
        self,
        env_id: str,
        agents: Literal["stations", "users"] = "stations",
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        if agents not in ("stations", "users"):
            raise make_unknown_name_error("agents", agents, ("stations", "users"))
        self._per_user = agents == "users"
        allowed_actions = ("selection", "priority") if self._per_user else ("assignment",)
        if "action" not in settings and make_env_scenario(env_id).action not in allowed_actions:
            settings["action"] = allowed_actions[0]
        self.env = env = make_single_env(env_id, (), {"render_mode": render_mode} | settings)
        self.scenario, self.render_mode = env.unwrapped.scenario, render_mode
        scenario, layout = self.scenario, env.unwrapped.action_layout
        if scenario.action not in allowed_actions or layout.is_dict:
            raise ValueError(
                f'agents="{agents}" needs action_format="flat" and action="{allowed_actions[0]}"'
            )
        owners, count = np.arange(layout.choice_length), scenario.users
        if not self._per_user:
            owners = owners // scenario.resources.block_count % scenario.cells
            count = scenario.cells
        owners = layout.find_entry_owners(owners)
        self.possible_agents = [f"{agents[:-1]}_{index}" for index in range(count)]
        self.agents: list[str] = []
        self._entries = {
            name: np.flatnonzero(owners == i) for i, name in enumerate(self.possible_agents)
        }
        self.action_spaces = {name: self._make_action_space(name) for name in self._entries}
        self.observation_spaces = {a: self._make_observation_space(a) for a in self._entries}
        self.state_space = spaces.flatten_space(env.observation_space)

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self.agents = self.possible_agents.copy()
        self._test_scores: dict[str, float] = {}
        return self._split_observation(observation), self._copy_to_agents(self._complete_info(info))

    def step(self, actions: dict[str, Any]) -> Any:
        joint_action = np.zeros(self.env.action_space.shape or ())
        if unknown_agents := actions.keys() - self._entries.keys():
            raise make_unknown_name_error("agent", min(unknown_agents), self._entries)
        for agent in self.agents:
            if agent not in actions or np.size(actions[agent]) != len(self._entries[agent]):
                raise ValueError(f"{agent} needs an action in {self.action_spaces[agent]}")
            joint_action[self._entries[agent]] = actions[agent]
        observation, *outcome, info = self.env.step(joint_action)
        outcome.append(self._complete_info(info))
        results = self._split_observation(observation), *map(self._copy_to_agents, outcome)
        if outcome[1] or outcome[2]:
            self.agents = []
        return results

    def state(self) -> Array:
        return np.asarray(spaces.flatten(self.env.observation_space, self._observation))

    def render(self) -> Any:
        return self.env.render()

    def _complete_info(self, info: dict[str, Any]) -> dict[str, Any]:
        """Libraries require constant info keys, so the initial test scores are the defaults."""
        if not self._test_scores:
            scores = self.env.unwrapped.simulator.evaluate_test_set(np.arange(1))
            self._test_scores = {k: v.item() if v.ndim == 1 else v[0] for k, v in scores.items()}
        return self._test_scores | info

    def _copy_to_agents(self, value: Any) -> dict[str, Any]:
        return {agent: copy.deepcopy(value) for agent in self.agents}

    def _split_observation(self, observation: Any) -> dict[str, Any]:
        self._observation = observation
        return {agent: self._select_values(agent, observation) for agent in self.agents}

    def _select_values(self, agent: str, arrays: Any) -> Any:
        if not isinstance(arrays, dict):
            values = self._select_values(agent, unflatten_observation(self.scenario, arrays))
            return np.concatenate(list(values.values()), axis=None)
        entries, shared_keys = self._entries[agent], self.scenario.resolution.shared_keys
        if self._per_user:
            return {
                k: np.array(a if k in shared_keys else a[entries[0]], ndmin=1)
                for k, a in arrays.items()
            }
        columns: IntArray = entries[entries < self.scenario.resources.column_count]
        return {k: a[:, columns] if k in LINK_KEYS else a.copy() for k, a in arrays.items()}

    def _make_observation_space(self, agent: str) -> spaces.Space[Any]:
        space: Any = self.env.observation_space
        if isinstance(space, spaces.Box):
            return spaces.Box(
                *(self._select_values(agent, bound) for bound in (space.low, space.high))
            )
        low = self._select_values(agent, {key: box.low for key, box in space.items()})
        high = self._select_values(agent, {key: box.high for key, box in space.items()})
        return spaces.Dict({key: spaces.Box(low[key], high[key]) for key in space})

    def _make_action_space(self, agent: str) -> spaces.Space[Any]:
        space, entries = self.env.action_space, self._entries[agent]
        if isinstance(space, spaces.MultiDiscrete):
            return spaces.MultiDiscrete(space.nvec[entries])
        if isinstance(space, spaces.Box):
            return spaces.Box(-1, 1, entries.shape)
        return spaces.Discrete(2)
