"""Ending a round: its totals, the capped loss, the clock and the end of the episode."""

from typing import Any

import numpy as np

from wfl_gym.core.clock import RoundClock
from wfl_gym.radio.links.model import read_broadcast, to_matrix
from wfl_gym.scenario.resolved import ResolvedScenario
from wfl_gym.state import UNASSIGNED, Schedule, State, Transition, UplinkResult, iterate_arrays
from wfl_gym.utils.arrays import BoolArray, FloatArray, IntArray
from wfl_gym.utils.jit import kernel


def allocate_transition(
    scenario: ResolvedScenario, num_envs: int, has_personal_losses: bool
) -> Transition:
    users = (num_envs, scenario.users)
    schedule = Schedule(
        block=np.full(users, UNASSIGNED),
        power=np.zeros(users),
        error_rate=np.ones(users),
        delay=np.zeros(users),
        energy=np.zeros(users),
        compression_level=np.zeros(users, np.int64),
        bandwidth=np.ones(users),
        duplicate_count=np.zeros(num_envs, np.int64),
        infeasible_count=np.zeros(num_envs, np.int64),
    )
    controls = {
        name: np.zeros(users if c.per_user else (num_envs, c.size), int if c.integer else float)
        for name, c in scenario.action_controls.items()
    }
    uplink = UplinkResult(
        transmitted=np.zeros(users, bool),
        received=np.zeros(users, bool),
        error_rate=np.ones(users),
        delay=np.zeros(users),
        energy=np.zeros(users),
    )
    return Transition(
        schedule,
        controls,
        uplink,
        previous_loss=np.zeros(num_envs),
        loss=np.zeros(num_envs),
        energy=np.zeros(num_envs),
        delay=np.zeros(num_envs),
        diverged=np.zeros(num_envs, bool),
        terminated=np.ones(num_envs, bool),  # until the first reset
        learning_reward=np.zeros(num_envs),
        reward=np.zeros(num_envs),
        previous_personal_loss=np.zeros(users) if has_personal_losses else None,
        personal_loss=np.zeros(users) if has_personal_losses else None,
    )


class RoundRecorder:
    """Writes each round's outcome to `state.transition`, and advances `state.episode`."""

    def __init__(self, state: State, clock: RoundClock, loss_cap: float) -> None:
        self.scenario, self.state, self.loss_cap = clock.scenario, state, loss_cap
        episode, transition, uplink = state.episode, state.transition, state.transition.uplink
        limits = self.scenario.time_limit, self.scenario.total_energy_limit
        self._arguments: tuple[Any, ...] = (
            *(
                self.scenario.rounds,
                loss_cap,
                *(to_matrix(np.inf if x is None else x) for x in limits),
            ),
            *(clock.duration, clock.is_cut, clock.server_energy, state.model.loss),
            *(uplink.received, uplink.delay, uplink.energy),
            *(
                episode.round_index,
                episode.clock,
                episode.energy_spent,
                episode.last_received_round,
            ),
            *(transition.previous_loss, transition.loss, transition.energy, transition.delay),
            *(transition.diverged, transition.terminated),
        )

    def clear_episode(self) -> None:
        episode, transition = self.state.episode, self.state.transition
        counters = (
            episode.round_index,
            episode.clock,
            episode.energy_spent,
            episode.last_received_round,
        )
        for array in iterate_arrays((counters, transition)):
            array[:] = 0
        transition.schedule.block[:], transition.schedule.bandwidth[:] = UNASSIGNED, 1
        for name, control in self.scenario.action_controls.items():
            transition.controls[name][:] = control.default

    def record_initial_loss(self) -> None:
        self.state.transition.loss[:] = np.fmin(self.state.model.loss, self.loss_cap)

    def record_personal_losses(self, losses: FloatArray) -> None:
        transition: Any = self.state.transition
        transition.previous_personal_loss[:] = transition.personal_loss
        transition.personal_loss[:] = losses

    def record_final_training(self, pass_count: int) -> BoolArray:
        """Add a download and `pass_count` local trainings to the rounds that ended an episode.

        Returns the users (B, U) that train: those that are online and whose battery suffices.
        """
        episode, radio, transition = self.state.episode, self.state.radio, self.state.transition
        has_ended = (transition.terminated & ~transition.diverged)[:, None]
        if self.scenario.perfect_uplink:
            return has_ended.repeat(self.scenario.users, axis=1)
        energy = pass_count * (radio.compute_energy - radio.packet_energy)
        mask = has_ended & radio.available & (radio.charge - transition.uplink.energy >= energy)
        energy *= mask
        delay = np.where(mask, radio.download_delay + pass_count * radio.compute_delay, 0)
        transition.uplink.energy[:] += energy
        transition.uplink.delay[:] += delay
        for total in (transition.energy, episode.energy_spent):
            total += energy.sum(axis=1)
        for total in (transition.delay, episode.clock):
            total += delay.max(axis=1)
        return mask

    def record_round(self) -> int:
        """Returns the number of episodes that ended."""
        return _record_round(*self._arguments)


@kernel
def _record_round(
    horizon: int,
    loss_cap: float,
    time_limit: FloatArray,
    energy_limit: FloatArray,
    duration: FloatArray,
    is_cut: BoolArray,
    server_energy: FloatArray,
    new_loss: FloatArray,
    received: BoolArray,
    user_delay: FloatArray,
    user_energy: FloatArray,
    round_index: IntArray,
    clock: FloatArray,
    energy_spent: FloatArray,
    last_received_round: IntArray,
    previous_loss: FloatArray,
    loss: FloatArray,
    energy: FloatArray,
    delay: FloatArray,
    diverged: BoolArray,
    terminated: BoolArray,
) -> int:
    terminated_count = 0
    for env in range(len(loss)):
        round_index[env] += 1
        total_energy, longest_delay = server_energy[env], 0.0
        for user in range(received.shape[1]):
            total_energy += user_energy[env, user]
            longest_delay = max(longest_delay, user_delay[env, user])
            if received[env, user]:
                last_received_round[env, user] = round_index[env]
        energy[env], delay[env] = (
            total_energy,
            longest_delay if duration[env] < 0 else duration[env],
        )
        clock[env] += delay[env]
        energy_spent[env] += total_energy
        spent_fraction = max(
            clock[env] / read_broadcast(time_limit, env, env),
            energy_spent[env] / read_broadcast(energy_limit, env, env),
        )
        is_exhausted = is_cut[env] or spent_fraction >= 1 - 1e-9
        diverged[env] = not new_loss[env] < loss_cap
        previous_loss[env] = loss[env]
        loss[env] = loss_cap if diverged[env] else max(new_loss[env], 0.0)
        terminated[env] = diverged[env] or round_index[env] == horizon or is_exhausted
        terminated_count += terminated[env]
    return terminated_count
