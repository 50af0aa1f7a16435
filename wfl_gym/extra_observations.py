"""Optional keys of the observation."""

import re
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from wfl_gym.components.base import Component, require_finite, validate_array
from wfl_gym.learning.trainers.base import Trainer
from wfl_gym.radio.links.observed import OVERHEAD_FIELDS
from wfl_gym.radio.radio import find_users_able_to_train
from wfl_gym.scenario.randomization import draw_observed_quantiles, list_observed_settings
from wfl_gym.state import State
from wfl_gym.utils.arrays import Array, FloatArray

_MAX_NORM, _MAX_SHARE = 1e6, 1e9


class ExtraObservation(Component):
    """Adds a key to the observation. It runs at the reset and after each round."""

    method_name = "compute_observation"
    trains_all_users: ClassVar[bool] = False
    """Whether users that are not scheduled train too, and so spend time and energy."""
    is_per_user: ClassVar[bool] = True
    """Whether a first axis of length U indexes the users, so that PettingZoo splits it."""

    @property
    def key(self) -> str:
        """The observation's key. By default, the class's name in snake case."""
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    def get_space(self) -> spaces.Box:
        """One env's values, which are clipped to it. By default, any number for each user."""
        return spaces.Box(-np.inf, np.inf, (self.scenario.users,))

    def compute_observation(self, state: State, trainer: Trainer) -> FloatArray:
        """(B, …) The values for the next round. It must not change `state`."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_observation")

    def validate_result(self, result: Any, *arguments: Any) -> FloatArray:
        space = self.scenario.extra_spaces[self.key]
        values = validate_array(result, space.shape, self.num_envs)
        require_finite(np.isfinite(values) | arguments[0].transition.diverged.any())
        return np.clip(np.nan_to_num(values), space.low, space.high)


class UpdateNorm(ExtraObservation):
    """‖Δ_i‖ of each user's next update before compression, or 0 if the user cannot train."""

    key, trains_all_users = "update_norm", True

    def check_scenario(self) -> None:
        if names := self.scenario.action_controls.keys() & {"cpu_frequency", "local_steps"}:
            raise ValueError(
                f"update_norm cannot be combined with the control {min(names)}: every user trains "
                "before the action is chosen"
            )

    def get_space(self) -> spaces.Box:
        return spaces.Box(0, _MAX_NORM, (self.scenario.users,))

    def compute_observation(self, state: State, trainer: Trainer) -> FloatArray:
        can_train = find_users_able_to_train(self.scenario, state.radio)
        norms = np.zeros(can_train.shape)
        # fmin also replaces a diverged model's NaN.
        norms[can_train] = np.fmin(trainer.compute_delta_norms(can_train), _MAX_NORM)
        return norms


class LabelCounts(ExtraObservation):
    """Each user's number of samples of each class, over the mean K_i."""

    key = "label_counts"

    def check_scenario(self) -> None:
        if not self.model_info.class_count:
            raise ValueError("extra_observations: label_counts needs a classification dataset")

    def get_space(self) -> spaces.Box:
        users = self.scenario.users
        return spaces.Box(0, users, (users, self.model_info.class_count))

    def compute_observation(self, state: State, trainer: Trainer) -> FloatArray:
        observed, population = state.observation[self.key], trainer.population
        if self.episode.round_index.any():
            return observed
        counts = state.model.sample_counts
        labels = population.train.targets[population.sample_indices[self.episode.env_indices], 0]
        bins = np.arange(counts.size).repeat(counts.ravel()) * observed.shape[2]
        histogram = np.bincount(bins + labels.ravel().astype(np.int64), minlength=observed.size)
        histogram = histogram.reshape(observed.shape)
        is_flipped = state.model.is_corrupted & trainer.flips_labels
        histogram[is_flipped] = histogram[is_flipped, ::-1]
        return histogram / counts.mean()


class Association(ExtraObservation):
    """1 for the station whose model the user holds."""

    def get_space(self) -> spaces.Box:
        return spaces.Box(0, 1, (self.scenario.users, self.scenario.cells))

    def compute_observation(self, state: State, trainer: Trainer) -> Array:
        stations = state.components["aggregator"]["stations"]
        return stations[:, :, None] == np.arange(self.scenario.cells)


class Busy(ExtraObservation):
    """1 for a user whose update is still in flight."""

    def get_space(self) -> spaces.Box:
        return spaces.Box(0, 1, (self.scenario.users,))

    def compute_observation(self, state: State, trainer: Trainer) -> Array:
        return state.components["timing"]["is_busy"]


class Staleness(ExtraObservation):
    """The versions of the global model since a busy user's download, and 0 for other users."""

    def get_space(self) -> spaces.Box:
        return spaces.Box(0, self.scenario.users * self.scenario.rounds, (self.scenario.users,))

    def compute_observation(self, state: State, trainer: Trainer) -> Array:
        timing = state.components["timing"]
        return timing["is_busy"] * (timing["version"] - timing["download_version"])


class BlockWait(ExtraObservation):
    """The time until earlier uploads have left each entry's block, in units of `delay_share`."""

    is_per_user = False

    def get_space(self) -> spaces.Box:
        return spaces.Box(0, _MAX_SHARE, (self.scenario.resources.column_count,))

    def compute_observation(self, state: State, trainer: Trainer) -> Array:
        return np.minimum(state.radio.block_wait / self.scenario.delay_unit, _MAX_SHARE)


class Overhead(ExtraObservation):
    """Each user's `OVERHEAD_FIELDS`, in the units of `delay_share` and `energy_share`."""

    def get_space(self) -> spaces.Box:
        return spaces.Box(0, _MAX_SHARE, (self.scenario.users, len(OVERHEAD_FIELDS)))

    def compute_observation(self, state: State, trainer: Trainer) -> Array:
        values = np.array([getattr(state.radio, name) for name in OVERHEAD_FIELDS])
        values[:2] /= self.scenario.delay_unit
        values[2:] /= self.scenario.energy_unit
        return np.minimum(values, _MAX_SHARE).transpose(1, 2, 0)


class Position(ExtraObservation):
    """Each user's offset from the station, over `radius`."""

    def get_space(self) -> spaces.Box:
        return spaces.Box(-_MAX_SHARE, _MAX_SHARE, (self.scenario.users, 2))

    def compute_observation(self, state: State, trainer: Trainer) -> Array:
        offset = state.radio.position - state.radio.station_position
        return offset / np.reshape(self.scenario.radius, (-1, 1, 1))


class TimeProgress(ExtraObservation):
    """The fraction of `time_limit` that has passed."""

    is_per_user = False

    def get_space(self) -> spaces.Box:
        return spaces.Box(0, 1, (1,))

    def compute_observation(self, state: State, trainer: Trainer) -> FloatArray:
        return np.minimum(self.episode.clock[:, None] / self.scenario.time_limit, 1)  # type: ignore[operator]


class EnergyProgress(TimeProgress):
    """The fraction of `total_energy_limit` that has been spent."""

    def compute_observation(self, state: State, trainer: Trainer) -> FloatArray:
        return np.minimum(self.episode.energy_spent[:, None] / self.scenario.total_energy_limit, 1)  # type: ignore[operator]


class Settings(ExtraObservation):
    """The quantile that `randomize` drew for each setting that decides the links or budgets."""

    is_per_user = False

    def get_space(self) -> spaces.Box:
        return spaces.Box(0, 1, (len(list_observed_settings(self.scenario)),))

    def compute_observation(self, state: State, trainer: Trainer) -> FloatArray:
        if self.episode.round_index.any():
            return state.observation["settings"]
        return draw_observed_quantiles(self.scenario, self.episode.keys)


# The keys that other settings and components imply
IMPLIED_OBSERVATIONS: dict[str, type[ExtraObservation]] = {
    cls().key: cls
    for cls in (
        Association,
        Busy,
        Staleness,
        BlockWait,
        Overhead,
        Position,
        TimeProgress,
        EnergyProgress,
        Settings,
    )
}
EXTRA_OBSERVATIONS: dict[str, type[ExtraObservation]] = {
    "update_norm": UpdateNorm,
    "label_counts": LabelCounts,
}
