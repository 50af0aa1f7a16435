"""Hierarchical federated learning: a model at each station, and a cloud that averages them."""

import numpy as np

from wfl_gym.learning.aggregation import Aggregator
from wfl_gym.learning.compression import Compressor
from wfl_gym.learning.updates import ClientUpdates, UserModels, allow_divergence
from wfl_gym.radio.layout import get_home_stations
from wfl_gym.scenario import Scenario
from wfl_gym.state import UplinkResult
from wfl_gym.utils.arrays import BoolArray, DeviceArray, IntArray


def is_cloud_round(scenario: Scenario, round_index: IntArray) -> BoolArray:
    """(B,) Whether the round that follows `round_index` completed ones ends at the cloud."""
    return (round_index + 1) % scenario.edge_rounds == 0


class EdgeAveraging(Aggregator):
    """The aggregator under `edge_rounds`. The global model is the cloud's.

    A user holds the model of the station that last received it, and at first its home station's.
    A station's model is stored as its offset from the cloud's, so that it follows the server
    optimizer's step.
    """

    builtin_observations = ("association",)

    def check_scenario(self) -> None:
        scenario = self.scenario
        self.check_constant_buffers("edge_rounds")
        requirements = {
            "cells above 1": scenario.cells > 1,
            'aggregator="fedavg", by which the stations average': scenario.aggregator == "fedavg",
            "synchronous timing": not scenario.is_asynchronous,
        }
        for requirement, is_met in requirements.items():
            if not is_met:
                raise ValueError(f"edge_rounds={scenario.edge_rounds} needs {requirement}")

    def check_compressor(self, compressor: Compressor | None) -> None:
        if compressor is not None:
            raise ValueError(
                "edge_rounds cannot be combined with a compressor: a station cannot decode an "
                "update that is relative to another station's model"
            )

    def create_state(self) -> dict[str, DeviceArray]:
        scenario = self.scenario
        return {
            "offsets": self.create_zeros(scenario.cells, self.parameter_count),
            "sample_counts": np.zeros(scenario.cells),  # received since the last cloud round
            "stations": get_home_stations(scenario),
        }

    @allow_divergence
    def get_user_models(self, parameters: DeviceArray) -> UserModels:
        return UserModels(parameters[:, None] + self.state.offsets, self.state.stations)

    @allow_divergence
    def aggregate_updates(self, updates: ClientUpdates, uplink: UplinkResult) -> DeviceArray:
        scenario, state, backend = self.scenario, self.state, self.model_info.backend
        envs, users = updates.mask.nonzero()
        held_stations = self.to_device(state.stations[envs, users])
        offsets = state.offsets[self.to_device(envs), held_stations]
        offsets += updates.compute_packed_deltas()
        if not scenario.perfect_uplink:
            entries = self.schedule.block[envs, users]
            state.stations[envs, users] = entries // scenario.blocks % scenario.cells

        # Each station of each env is a row of `is_member` (B·S, U).
        stations = np.arange(scenario.cells)[:, None]
        is_member = (state.stations[:, None] == stations) & updates.mask[:, None]
        counts = is_member * updates.sample_counts[:, None]
        totals = counts.sum(axis=2)
        order = np.argsort(envs * scenario.cells + state.stations[envs, users], kind="stable")
        has_members = totals > 0
        state.offsets[tuple(map(self.to_device, has_members.nonzero()))] = (
            backend.sum_weighted_rows(
                offsets[self.to_device(order)],
                is_member[has_members],
                counts[has_members] / totals[has_members, None],
            )
        )
        state.sample_counts += totals

        is_due = is_cloud_round(scenario, self.episode.round_index)
        delta = self.create_zeros(len(is_due), self.parameter_count)
        if is_due.any():
            counts, indices = state.sample_counts[is_due], self.to_device(np.flatnonzero(is_due))
            weights = counts / counts.sum(axis=1, keepdims=True).clip(1)
            delta[indices] = self._sum_user_rows(weights, state.offsets[indices])
            state.offsets[indices], state.sample_counts[is_due] = 0, 0
        return delta
