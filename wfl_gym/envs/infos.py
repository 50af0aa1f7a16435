"""A round's `info`, as a column for each key or as a dict for each env."""

from typing import Any

import numpy as np

from wfl_gym.core.simulator import Simulator
from wfl_gym.scenario.randomization import draw_scenario
from wfl_gym.utils.arrays import Array, BoolArray, IntArray


class InfoBuilder:
    """Copies the simulator's last transition into new info dicts."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        scenario, state = simulator.scenario, simulator.state
        transition = state.transition
        self._columns: dict[str, Array] = {
            "loss": transition.loss,
            "transmitted": transition.uplink.transmitted,
            "received": transition.uplink.received,
            "energy": transition.energy,
            "delay": transition.delay,
            "user_energy": transition.uplink.energy,
            "user_delay": transition.uplink.delay,
            "duplicates": transition.schedule.duplicate_count,
            "infeasible": transition.schedule.infeasible_count,
            "diverged": transition.diverged,
        }
        if scenario.has_clock:
            self._columns["clock"] = state.episode.clock
        if scenario.corrupted_fraction:
            self._columns["corrupted"] = state.model.is_corrupted
        self._first_env_getters = [
            (key, column.item if column.ndim == 1 else column[0].copy)
            for key, column in self._columns.items()
        ]
        self._has_extra_keys = bool(
            scenario.energy_penalty or scenario.delay_penalty or scenario.test_every_round
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.simulator,)  # copying detaches the cached views

    def build_columns(
        self, mask: BoolArray | None, may_have_ended: bool = True
    ) -> dict[str, Array]:
        """Gymnasium's vector infos of the envs in `mask` (by default all), with zeros elsewhere."""
        infos = {key: column.copy() for key, column in self._get_columns().items()}
        masks = np.ones((len(infos), len(infos["loss"])), bool)
        if mask is not None:
            masks &= mask
            for column in infos.values():
                column[~mask] = 0
        infos |= {f"_{key}": row for key, row in zip(infos, masks, strict=True)}
        if may_have_ended or self._has_extra_keys:
            env_indices, scores = self._evaluate_test_set(masks[0])
            for key, values in scores.items():
                infos[key] = np.zeros((masks.shape[1], *values.shape[1:]))
                infos[f"_{key}"] = np.zeros_like(masks[0])
                infos[key][env_indices], infos[f"_{key}"][env_indices] = values, True
        return infos

    def build_dicts(self, may_have_ended: bool, constants: dict[str, Any]) -> list[dict[str, Any]]:
        """Each env's info in plain Python types, with `constants` added."""
        columns = self._get_columns()
        # Copying a dict that has the keys is much faster than building one from pairs.
        template = dict.fromkeys(columns) | constants
        infos = [template.copy() for _ in range(len(columns["loss"]))]
        for key, column in columns.items():
            for info, value in zip(infos, column.tolist() if column.ndim == 1 else column.copy()):  # noqa: B905
                info[key] = value
        if may_have_ended or self._has_extra_keys:
            env_indices, scores = self._evaluate_test_set(np.ones(len(infos), bool))
            for key, values in scores.items():
                rows = values.tolist() if values.ndim == 1 else values
                for env_index, value in zip(env_indices.tolist(), rows, strict=True):
                    infos[env_index][key] = value
        return infos

    def build_dict(self, may_have_ended: bool) -> dict[str, Any]:
        """`build_dicts` for a simulator of one env."""
        if may_have_ended or self._has_extra_keys:
            return self.build_dicts(may_have_ended, {})[0]
        return {key: get_value() for key, get_value in self._first_env_getters}

    def _get_columns(self) -> dict[str, Array]:
        scenario, transition = self.simulator.scenario, self.simulator.state.transition
        if not (scenario.energy_penalty or scenario.delay_penalty):
            return self._columns
        penalties: Any = scenario.energy_penalty, scenario.delay_penalty
        if scenario.randomize.keys() & {"energy_penalty", "delay_penalty"}:
            drawn = [draw_scenario(scenario, key) for key in self.simulator.state.episode.keys]
            penalties = np.array([(each.energy_penalty, each.delay_penalty) for each in drawn]).T
        return self._columns | {
            "reward_learning": transition.learning_reward,
            "reward_energy": -penalties[0] * transition.energy,
            "reward_delay": -penalties[1] * transition.delay,
        }

    def _evaluate_test_set(self, mask: BoolArray) -> tuple[IntArray, dict[str, Array]]:
        """The envs of `mask` whose info has test scores now, and those scores."""
        simulator = self.simulator
        if not simulator.scenario.test_every_round:
            mask = mask & simulator.state.transition.terminated
        env_indices = np.flatnonzero(mask)
        return env_indices, simulator.evaluate_test_set(env_indices) if mask.any() else {}
