"""Users' channels, devices and links, updated round by round."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wfl_gym.radio import layout
from wfl_gym.radio.channels.base import Channel, ChannelEffect
from wfl_gym.radio.channels.fading import compute_fading_gain
from wfl_gym.radio.links.model import LinkModel, allocate_links, to_matrix
from wfl_gym.radio.links.observed import LinkState
from wfl_gym.radio.links.query import LinkQuery
from wfl_gym.radio.links.request import LinkRequest
from wfl_gym.radio.links.transmissions import Transmissions
from wfl_gym.scenario import FORWARD_PASS_FRACTION
from wfl_gym.scenario.resolved import ResolvedScenario
from wfl_gym.state import EpisodeState, RadioState
from wfl_gym.utils import stream_ids, streams
from wfl_gym.utils.arrays import BoolArray, FloatArray, IntArray

_DEFAULT_REQUEST = LinkRequest()


def allocate_radio_state(scenario: ResolvedScenario, num_envs: int) -> RadioState:
    users = (num_envs, scenario.users)
    links = (*users, scenario.resources.column_count)
    arrays: dict[str, Any] = {name: np.zeros(users) for name in RadioState._fields}
    return RadioState(**arrays)._replace(
        initial_position=np.zeros((*users, 2)),
        position=np.zeros((*users, 2)),
        station_position=np.zeros((num_envs, scenario.cells, 2)),
        path_gain=np.zeros((*users, scenario.cells)),
        available=np.ones(users, bool),
        sinr=np.zeros(links),
        true_sinr=np.zeros(links) if scenario.late_channel else None,
        block_wait=np.zeros((num_envs, links[2])),
        links=allocate_links(*links),
    )


def find_users_able_to_train(scenario: ResolvedScenario, state: RadioState) -> BoolArray:
    """(B, U) The users that can download the model and train on it within their limits."""
    has_energy = state.energy_budget > state.compute_energy
    return has_energy & (state.overhead_delay < scenario.max_delay)


class Radio:
    """Maintains the `RadioState` of some envs.

    Attributes:
        scenario: The settings.
        state: The channels and devices of the current round.
        query: The `LinkQuery` on that state.
        transmissions: The current schedule's uploads by entry, unless they are independent.
    """

    transmissions: Transmissions

    def __init__(
        self,
        scenario: ResolvedScenario,
        episode: EpisodeState,
        state: RadioState,
        sample_counts: IntArray,
        components: dict[str, Any],
        effects: Sequence[ChannelEffect],
        needs_error_rates: bool,
    ) -> None:
        self.scenario, self.episode, self.state = scenario, episode, state
        self._sample_counts, self._path_loss = sample_counts, components["path_loss"]
        self._motions = [effect for effect in effects if effect.moves_nodes]
        self._effects = [effect for effect in effects if not effect.moves_nodes]
        link_state = LinkState(*(getattr(state, name) for name in LinkState._fields))
        self.query = LinkQuery(LinkModel(scenario), link_state, components)
        self.sample_true_power = (
            components["fading"].sample_true_power if scenario.late_channel else None
        )
        self.has_dependent_losses = bool(
            scenario.resources.has_shared_blocks or scenario.late_channel or scenario.retransmission
        )
        # The quadrature over unknown fading is slow, so it runs only if a component reads it.
        self.predicts_error_rates = needs_error_rates or not self.has_dependent_losses
        self.is_dynamic = bool(effects) or scenario.battery_capacity is not None
        self._stations = layout.get_station_positions(scenario)
        self._home_positions = self._stations[layout.get_home_stations(scenario)]
        self._interference = np.tile(layout.get_block_interference(scenario), scenario.cells)

    def reset(self, samples_processed: IntArray) -> None:
        """Draw new cells, whose users train on `samples_processed` (B, U) in each round."""
        scenario, state, keys, model = (
            self.scenario,
            self.state,
            self.episode.keys,
            self.query.model,
        )
        state.initial_position[:] = layout.draw_positions(scenario, keys)
        offset = 2 * streams.draw_uniform(keys, stream_ids.CPU_FREQUENCY, scenario.users) - 1
        state.cpu_hz[:] = np.array(scenario.cpu_hz) * (1 + scenario.cpu_spread * offset)
        cycles = scenario.cycles_per_sample * samples_processed
        state.compute_delay[:] = cycles / state.cpu_hz
        state.compute_energy[:] = model.compute_cpu_energy(cycles, state.cpu_hz)
        state.packet_energy[:] = model.compute_cpu_energy(0, state.cpu_hz)
        state.charge[:] = np.inf if scenario.battery_capacity is None else scenario.battery_capacity
        state.block_wait[:] = 0
        self._update_channel(np.zeros(len(keys)), is_reset=True)
        self._update_links(None)

    def advance(
        self,
        energy_spent: FloatArray,
        duration: FloatArray,
        is_busy: BoolArray | None,
        block_wait: FloatArray | None,
    ) -> None:
        """Move to the next round, in which the users of `is_busy` (B, U) cannot send."""
        scenario, episode, charge = self.scenario, self.episode, self.state.charge
        if scenario.battery_capacity is not None:
            np.maximum(charge - energy_spent, 0, out=charge)
            if np.any(scenario.harvest):
                draws = streams.draw_uniform(
                    episode.keys, stream_ids.HARVEST, scenario.users, rounds=episode.round_index
                )
                if scenario.time_limit is not None:
                    draws *= duration[:, None] / scenario.round_period
                capacity = to_matrix(scenario.battery_capacity)
                np.minimum(charge + 2 * scenario.harvest * draws, capacity, out=charge)
        if self._motions or self._effects:
            self._update_channel(duration, is_reset=False)
        if block_wait is not None:
            self._fill_columns(self.state.block_wait[:, None], block_wait[:, None])
        self._update_links(is_busy)

    def draw_received_power(self) -> FloatArray:
        """(B, 1, C, S) The realized power of `transmissions` at each station."""
        scenario, sent, episode = self.scenario, self.transmissions, self.episode
        if self.state.true_sinr is not None:
            return sent.compute_received_power(self.state.true_sinr)
        if not (self.query.model.has_unknown_fading and scenario.resources.has_shared_blocks):
            return sent.mean_power
        shape = 2, scenario.users, scenario.cells
        amplitude = streams.draw_normal(
            episode.keys, stream_ids.INTERFERER_FADING, *shape, rounds=episode.round_index
        )
        gain = compute_fading_gain(amplitude, self.query.model.uplink_laws[0])
        return sent.mean_power * gain[sent.envs, sent.users]

    def _update_channel(self, duration: FloatArray, is_reset: bool) -> None:
        state, model = self.state, self.query.model
        num_envs, user_count = state.available.shape
        channel = Channel(
            round_index=self.episode.round_index.copy(),
            position=state.initial_position.copy(),
            station_position=self._stations[None].repeat(num_envs, axis=0),
            duration=duration.copy(),
            gain=np.empty(0),
            block_gain=np.ones((num_envs, user_count, len(self._interference))),
            interference=self._interference[None].repeat(num_envs, axis=0),
            available=np.ones((num_envs, user_count), bool),
        )
        for motion in self._motions:
            motion.update_channel(channel, motion._wfl_context.rng)
        if is_reset or self._motions:
            self._update_path_gain(channel)
        channel.position, channel.gain = state.position.copy(), state.path_gain[:, :, 0].copy()
        if self.scenario.cells > 1:  # the strongest station serves the downlink
            channel.gain = state.path_gain.max(axis=2)
            relative_gain = state.path_gain / channel.gain[:, :, None]
            channel.block_gain = relative_gain.repeat(self.scenario.blocks, axis=2)
        for effect in self._effects:
            effect.update_channel(channel, effect._wfl_context.rng)

        noise = model.compute_noise(channel.interference)[:, None]
        # NumPy is slow to broadcast along a short last axis.
        power = (channel.gain * model.max_power)[:, :, None].repeat(noise.shape[2], axis=2)
        sinr = np.divide(power, noise.repeat(user_count, axis=1), out=power)
        combine_blocks = self.query.multiple_access.combine_blocks
        known_gain = channel.block_gain
        if state.true_sinr is not None and channel.estimated_block_gain is not None:
            known_gain = channel.estimated_block_gain
            self._fill_columns(state.true_sinr, combine_blocks(sinr * channel.block_gain, noise))
        self._fill_columns(state.sinr, combine_blocks(sinr * known_gain, noise))
        if is_reset or not np.array_equal(state.gain, channel.gain):  # fading does not change it
            state.download_delay[:] = model.compute_download_delay(channel.gain)
        state.available[:], state.gain[:] = channel.available, channel.gain

    def _update_path_gain(self, channel: Channel) -> None:
        state = self.state
        state.station_position[:] = channel.station_position
        position = np.add(channel.position, self._home_positions, out=state.position)
        offset = position[:, :, None] - state.station_position[:, None]
        distance = np.maximum(np.sqrt(offset[..., 0] ** 2 + offset[..., 1] ** 2), 1)
        state.path_gain[:] = self._path_loss.compute_gain(distance, offset[:, :, 0].copy())

    @staticmethod
    def _fill_columns(target: FloatArray, values: FloatArray) -> None:
        """Repeat the last axis of `values` to fill that of `target`."""
        target.reshape(*values.shape[:2], -1, values.shape[2])[:] = values[:, :, None]

    def _update_links(self, is_busy: BoolArray | None) -> None:
        state, query = self.state, self.query
        budget = np.minimum(state.charge, self.scenario.max_energy, out=state.energy_budget)
        budget[~state.available if is_busy is None else is_busy | ~state.available] = 0
        np.add(state.compute_delay, state.download_delay, out=state.overhead_delay)
        if self.scenario.report_bits is not None:
            self._poll_users(self.scenario.report_bits)
        workload = query.compute_workload(_DEFAULT_REQUEST)
        if not self.scenario.resources.is_pooled:
            query.fill_links(workload, _DEFAULT_REQUEST, out=state.links)
            return
        for target, column in zip(
            state.links, query.fill_links(workload, _DEFAULT_REQUEST, 1), strict=True
        ):
            target[:] = column

    def _poll_users(self, report_bits: float) -> None:
        """Users within budget download and evaluate the model, and report on 1/U of the band.

        Training starts after the last report, and a user that reported needs no second download.
        """
        scenario, state, model = self.scenario, self.state, self.query.model
        width = scenario.cells * scenario.blocks / scenario.users
        noise = width * model.compute_noise(self._interference.mean())
        capacity = model.compute_capacity(state.gain * model.max_power / noise, model.downlink_laws)
        upload_time = report_bits * np.log(2) / (width * scenario.uplink_bandwidth * capacity)
        cycles = FORWARD_PASS_FRACTION * scenario.cycles_per_sample * self._sample_counts
        delay = state.download_delay + cycles / state.cpu_hz + upload_time
        energy = scenario.capacitance * state.cpu_hz**2 * cycles + model.max_power * upload_time
        can_report = (energy <= state.energy_budget) & (delay <= scenario.max_delay)
        state.report_delay[:], state.report_energy[:] = delay * can_report, energy * can_report
        state.energy_budget[:] -= state.report_energy
        state.overhead_delay[:] -= state.download_delay * can_report
        state.overhead_delay[:] += state.report_delay.max(axis=1, keepdims=True)
