"""Unreliable users: which they are, and what they do to their labels or updates."""

from typing import Any, ClassVar

import numpy as np

from wfl_gym.components.base import Component
from wfl_gym.learning.updates import ClientUpdates, ScaledUpdates
from wfl_gym.scenario import Scenario
from wfl_gym.utils import stream_ids, streams
from wfl_gym.utils.arrays import BoolArray, IntArray
from wfl_gym.utils.settings import Positive, Settings


class Corruption(Component):
    """What the users that `corrupted_fraction` picks do. F and the test set stay clean."""

    method_name = "corrupt_updates"
    flips_labels: ClassVar[bool] = False
    """Whether they train and report on the label `class_count` − 1 − c in place of c."""

    def corrupt_updates(self, updates: ClientUpdates, is_corrupted: BoolArray) -> ClientUpdates:
        """The updates that the users send, before compression. `is_corrupted` is (B, U)."""
        return updates

    def check_scenario(self) -> None:
        if self.flips_labels and not self.model_info.class_count:
            raise ValueError(
                'corruption="label-flip" needs a classification dataset: use "sign-flip"'
            )

    def validate_result(self, result: Any, *arguments: Any) -> ClientUpdates:
        if not isinstance(result, ClientUpdates):
            raise ValueError(
                f"returned {type(result).__name__}; expected updates.replace_deltas(deltas)"
            )
        return result


class LabelFlip(Corruption):
    """The users hold wrong labels, and otherwise follow the protocol."""

    flips_labels = True


class SignFlip(Corruption):
    """The users send −`scale`·Δ_i, and report truthfully."""

    class Options(Settings):
        scale: Positive = 1.0

    def corrupt_updates(self, updates: ClientUpdates, is_corrupted: BoolArray) -> ClientUpdates:
        return ScaledUpdates(updates, np.where(is_corrupted, -self.options.scale, 1.0))


def draw_corrupted_users(scenario: Scenario, keys: IntArray) -> BoolArray:
    """(B, U) The nearest integer to `corrupted_fraction`·U users, who include those of any
    smaller fraction."""
    draws = streams.draw_uniform(keys, stream_ids.CORRUPTION, scenario.users)
    return draws.argsort(axis=1).argsort(axis=1) < round(
        scenario.corrupted_fraction * scenario.users
    )


CORRUPTIONS: dict[str, type[Corruption]] = {"label-flip": LabelFlip, "sign-flip": SignFlip}
