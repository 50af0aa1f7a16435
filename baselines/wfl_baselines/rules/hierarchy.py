"""Matching for hierarchical learning, where each station has its own model."""

from typing import ClassVar

import numpy as np

from wfl_baselines.rules.interference import LayeredMatching, ValueUpdate, compute_expected_samples
from wfl_baselines.rules.residual import ResidualCorrection
from wfl_gym.scenario.resolved import ResolvedScenario
from wfl_gym.utils.arrays import FloatArray, IntArray, Observation
from wfl_gym.utils.settings import NonNegative, Positive


class EdgeMatching(LayeredMatching):
    """`layered-matching` that also balances each station's own senders, and values handovers."""

    class Parameters(LayeredMatching.Parameters):
        station_gain: NonNegative = 0.25
        """`gain`, for the bias of one station's mean residual."""
        handover: Positive = 3.0
        """The factor on a user's value at a station whose model it does not hold."""

    grid: ClassVar = {
        "station_gain": (0, 0.125, 0.25, 0.5, 1),
        "handover": (1, 3, 10),
        "gain": (0, 0.25, 0.5, 1),
        "p": (1, 2, 3),
    }

    @classmethod
    def find_missing_setting(cls, scenario: ResolvedScenario) -> str | None:
        return None if scenario.edge_rounds > 1 else "stations' models: set edge_rounds above 1"

    @classmethod
    def get_grid(cls, scenario: ResolvedScenario) -> dict[str, tuple[float, ...]]:
        return {k: v for k, v in cls.grid.items() if "gain" not in k or scenario.reports != "none"}

    def initialize_values(self, observation: Observation) -> tuple[FloatArray, ValueUpdate]:
        scenario, parameters = self.scenario, self.parameters
        values, update_user_values = super().initialize_values(observation)
        entry_stations = np.arange(scenario.resource_count) // scenario.blocks % scenario.cells
        factors = np.where(observation["association"] > 0, 1, parameters.handover)
        corrections = [
            ResidualCorrection(factors[:, :, station], observation, parameters.station_gain)
            for station in range(scenario.cells)
        ]

        def update_values(assignment: IntArray, success: FloatArray) -> FloatArray:
            station_factors = [
                correction.update_values(
                    compute_expected_samples(
                        assignment, success * (entry_stations == s), observation
                    )
                )
                for s, correction in enumerate(corrections)
            ]
            entry_factors = np.stack(station_factors, axis=2)[:, :, entry_stations]
            return update_user_values(assignment, success) * entry_factors

        return values * factors[:, :, entry_stations], update_values
