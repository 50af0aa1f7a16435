"""The settings of the federated algorithm on the server and on the air."""

from typing import Any, Self

import numpy as np
from pydantic import model_validator

from wfl_gym.utils.arrays import FloatArray
from wfl_gym.utils.settings import Count, NonNegative, OneOrMore, Positive, Settings, UnitInterval


class AlgorithmSettings(Settings):
    """Federated algorithm"""

    aggregator: Any = "fedavg"
    """`"fedavg"`, `"inverse-probability"`, `"fednova"`, `"scaffold"`, `"mifa"`, `"fedstale"`,
    `"median"`, `"trimmed-mean"`, `"feddf"`, or an `Aggregator`."""
    server_optimizer: Any = "sgd"
    """`"sgd"`, `"momentum"`, `"adam"`, `"yogi"`, `"adagrad"`, or a `ServerOptimizer`."""
    compressor: Any = None
    """`"qsgd"`, `"top-k"`, or a `Compressor`. By default, updates are dense."""
    compression_control: bool = False
    """Whether the action also gives each sender's compression level."""
    compression_levels: OneOrMore[Positive] | None = None
    """The `bits` of `qsgd` or the `fraction` of `top-k` at each level, in ascending order."""
    timing: Any = "synchronous"
    """`"synchronous"`, `"asynchronous"`, `"fedbuff"`, `"fedasync"`, or a `Timing`."""
    edge_rounds: Count = 1
    """The rounds between the cloud's aggregations. Above 1, each station has its own model."""
    backhaul_delay: NonNegative = 0.0
    """The time that the stations' exchange with the cloud adds to its round (s)."""
    backhaul_energy: NonNegative = 0.0
    """The energy that each station spends on that exchange (J)."""
    personalization: Any = None
    """`"ditto"`, `"pfedme"`, `"fine-tune"`, `"local"`, or a `Personalization`, which gives each
    user a model and a test set of its own."""
    corrupted_fraction: UnitInterval = 0.0
    """The fraction of the users that are unreliable. The seed picks them."""
    corruption: Any = "label-flip"
    """What those users do: `"label-flip"`, `"sign-flip"`, or a `Corruption`."""
    time_limit: Positive | None = None
    """The simulated time (s) after which an episode ends, if `rounds` has not ended it."""
    total_energy_limit: Positive | None = None
    """The energy (J) that all users together may spend, after which an episode ends."""

    @model_validator(mode="after")
    def _check_algorithm(self) -> Self:
        if self.compression_control and self.compressor is None:
            raise ValueError("compression_control needs a compressor")
        if self.compression_levels is not None and not self.compression_control:
            raise ValueError("compression_levels needs compression_control=True")
        return self


def compute_budget_progress(
    settings: AlgorithmSettings, clock: FloatArray, energy: FloatArray
) -> FloatArray | None:
    """The larger of the fractions of `time_limit` and `total_energy_limit` that `clock` (s) and
    `energy` (J) are, or None if the budget is in rounds."""
    pairs = (clock, settings.time_limit), (energy, settings.total_energy_limit)
    fractions = [spent / limit for spent, limit in pairs if limit is not None]
    return np.max(fractions, axis=0).clip(max=1) if fractions else None
