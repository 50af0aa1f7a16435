"""Every setting of an env, validated and frozen."""

from typing import Self

from pydantic import model_validator

from wfl_gym.scenario.agent import AgentSettings
from wfl_gym.scenario.algorithm import AlgorithmSettings
from wfl_gym.scenario.data import DataSettings
from wfl_gym.scenario.radio import RadioSettings
from wfl_gym.scenario.training import TrainingSettings

BITS_PER_PARAMETER = 16
FORWARD_PASS_FRACTION = 1 / 3  # of a training step's cycles
LOSS_CAP = 100.0


# pydantic orders fields from the last base to the first.
class Scenario(RadioSettings, AlgorithmSettings, TrainingSettings, DataSettings, AgentSettings):
    """The keywords of `gymnasium.make` and `make_vec`. Units are SI unless the name has one."""

    @model_validator(mode="after")
    def _check_ranking(self) -> Self:
        if self.rank_by.endswith("user_accuracy") and self.personalization is None:
            raise ValueError(f"rank_by={self.rank_by} needs personalization")
        return self
