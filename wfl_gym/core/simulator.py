"""One round for a batch of envs: the only module that couples radio and learning."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from wfl_gym.components.base import is_overridden
from wfl_gym.core.builder import Blueprint
from wfl_gym.core.clock import RoundClock
from wfl_gym.core.recorder import RoundRecorder
from wfl_gym.extra_observations import ExtraObservation
from wfl_gym.learning.aggregation import Aggregator
from wfl_gym.learning.compression import Compressor
from wfl_gym.learning.corruption import Corruption, draw_corrupted_users
from wfl_gym.learning.personal_models import PersonalModels
from wfl_gym.learning.personalization import Personalization
from wfl_gym.learning.server_optimizers import ServerOptimizer
from wfl_gym.learning.staleness import StalenessWeighting
from wfl_gym.learning.trainers.base import count_local_steps, count_samples_processed
from wfl_gym.learning.updates import AnalogUpdates, ClientUpdates
from wfl_gym.mdp.layout import Action
from wfl_gym.mdp.observations import Observer
from wfl_gym.mdp.scheduling import Scheduler
from wfl_gym.radio.channels.base import ChannelEffect
from wfl_gym.radio.multiple_access import MultipleAccess
from wfl_gym.radio.radio import Radio
from wfl_gym.rewards import RewardFunction
from wfl_gym.scenario.randomization import draw_array_settings, draw_scenario
from wfl_gym.scenario.resolved import ResolvedScenario
from wfl_gym.state import State, map_arrays
from wfl_gym.timing import Timing
from wfl_gym.utils.arrays import Array, BoolArray, DeviceArray, FloatArray, IntArray


class Simulator:
    """The stages of a round, bound to the `state` of some envs.

    An episode is a function of its key and its actions alone.

    Attributes:
        engine: The trainer, whose `weights` and `predict` expose the global models.
        population: The samples that each env's users hold.
    """

    def __init__(
        self, blueprint: Blueprint, state: State, scenario: ResolvedScenario | None = None
    ) -> None:
        self.blueprint, self.state, self.population = blueprint, state, blueprint.population
        self.scenario = scenario = scenario or blueprint.scenario
        if state.episode.settings:
            scenario = scenario.model_copy(update=state.episode.settings)
        self.action_layout, binders = blueprint.action_layout, blueprint.binders
        parts: dict[str, Any] = {key: b.bind(scenario, state) for key, b in binders.items()}

        def find_parts(base: type) -> list[Any]:
            return [part for key, part in parts.items() if isinstance(binders[key].prototype, base)]

        self.multiple_access: MultipleAccess = parts["multiple_access"]
        self.personalization: Personalization = parts.get("personalization")  # type: ignore[assignment]
        self.personal_models: PersonalModels = parts.get("personal_models")  # type: ignore[assignment]
        self.corruption: Corruption | None = parts.get("corruption")
        self.compressor: Compressor | None = parts.get("compressor")
        self.timing: Timing = parts["timing"]
        self.aggregator: Aggregator = parts["aggregator"]
        self.staleness_weighting: StalenessWeighting | None = parts.get("staleness_weighting")
        self.server_optimizer: ServerOptimizer = parts["server_optimizer"]
        self.reward_function: RewardFunction = parts["reward"]
        self.extra_observations: list[ExtraObservation] = find_parts(ExtraObservation)
        self.engine = blueprint.trainer.bind(scenario, state.episode, state.model)
        self.radio = Radio(
            *(scenario, state.episode, state.radio, state.model.sample_counts),
            *(parts, find_parts(ChannelEffect), blueprint.needs_error_rates),
        )
        self.scheduler = Scheduler(self.action_layout, state, self.radio, list(parts.values()))
        trains_all_users = any(extra.trains_all_users for extra in self.extra_observations)
        self.clock = RoundClock(
            state, self.radio, self.scheduler, self.aggregator, trains_all_users
        )
        self.recorder = RoundRecorder(state, self.clock, self.population.loss_cap)
        self.observer = Observer(scenario, state, blueprint.observation_space)
        self.engine.compute_gradient_correction = self.aggregator.compute_gradient_correction
        self.engine.get_user_models = self.aggregator.get_user_models
        self._has_user_models = is_overridden(self.aggregator.get_user_models, Aggregator)
        self._corrects_reports = scenario.reports != "none" and (
            self._has_user_models or self.engine.flips_labels
        )
        self._personal_phase = self.personalization and self.personalization.phase
        self._is_analog = scenario.resources.is_analog and not scenario.perfect_uplink
        self._holds_cut_models = self.clock.has_budget and not scenario.is_asynchronous

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.blueprint, self.state, self.scenario)

    def select_envs(self, env_slice: slice) -> "Simulator":
        """A simulator on a view of the state. If envs run one by one, it is for one episode."""
        state = map_arrays(lambda array: array[env_slice], self.state)
        if not self.scenario.randomize or self.blueprint.has_array_settings:
            return Simulator(self.blueprint, state)
        return Simulator(self.blueprint, state, draw_scenario(self.scenario, state.episode.keys[0]))

    def reset(self) -> None:
        """Start the episodes of `state.episode.keys`."""
        state, episode, population = self.state, self.state.episode, copy.copy(self.population)
        self.recorder.clear_episode()
        for key, binder in self.blueprint.binders.items():
            binder.reset_state(state.components[key])
        draw_array_settings(self.scenario, episode.keys, episode.settings)
        population.scenario = self.engine.scenario  # the copy writes to the same arrays
        population.reset(episode.env_indices, episode.keys)
        state.model.sample_counts[:] = population.counts[episode.env_indices]
        state.model.step_counts[:] = count_local_steps(self.scenario, state.model.sample_counts)
        if self.corruption is not None:
            state.model.is_corrupted[:] = draw_corrupted_users(self.scenario, episode.keys)
        self.engine.initialize_model()
        self.recorder.record_initial_loss()
        with self.engine.isolate_runtime():
            if self._corrects_reports:
                self.engine.update_reports()
            if self._personal_phase:
                self.personal_models.initialize_models(self.personalization, self.engine)
                self._record_personal_losses()
        samples_processed = count_samples_processed(self.scenario, state.model.sample_counts)
        self.radio.reset(self.blueprint.round_passes * samples_processed)
        self.observer.observe_reset()
        self._observe_extras()

    def step(self, action: Action) -> int:
        """Run a round. Returns the number of episodes that ended."""
        transition = self.state.transition
        self._transmit_updates(action)
        self.observer.attach_reports()
        with self.engine.isolate_runtime():
            self._update_model()
        terminated_count = self.recorder.record_round()
        if self._personal_phase:
            self._finish_personal_round(terminated_count > 0)
        self._record_reward(self.reward_function.compute_reward(transition))
        is_busy = self.timing.get_busy_users()
        if self.radio.is_dynamic or is_busy is not None:
            block_wait = self.timing.compute_block_wait()
            self.radio.advance(transition.uplink.energy, transition.delay, is_busy, block_wait)
            self.observer.observe_links()
        self.observer.observe_round()
        self._observe_extras()
        return terminated_count

    def evaluate_test_set(self, env_indices: IntArray) -> dict[str, FloatArray]:
        """The trainer's test scores and, for personal classifiers, `user_accuracy` (n, U)."""
        scores = self.engine.evaluate_test_set(env_indices)
        if self._personal_phase and "accuracy" in scores:
            with self.engine.isolate_runtime():
                accuracies = self.personal_models.compute_accuracies(self.engine, env_indices)
            scores["user_accuracy"] = accuracies
        return scores

    def preview_losses(
        self, env_index: int, action: Action, received_sets: Iterable[BoolArray]
    ) -> list[float]:
        """One env's loss after `action`, for each set (U,) of packets that might be decoded.

        The step runs on a copy, so the env is unchanged.
        """
        original, losses = self.select_envs(slice(env_index, env_index + 1)), []
        for received in received_sets:
            state = map_arrays(_copy_array, original.state)
            simulator = Simulator(self.blueprint, state, original.scenario)
            simulator._transmit_updates(action, received)
            with self.engine.isolate_runtime():
                simulator._update_model()
            losses.append(float(np.fmin(state.model.loss[0], self.population.loss_cap)))
        return losses

    def _transmit_updates(self, action: Action, received: BoolArray | None = None) -> None:
        schedule, uplink = self.state.transition.schedule, self.state.transition.uplink
        if self.scenario.perfect_uplink:
            self.scheduler.store_controls(action)
            schedule.block[:], schedule.compression_level[:] = (
                0,
                len(self.scenario.payload_bits) - 1,
            )
            uplink.transmitted[:], uplink.received[:], uplink.error_rate[:] = True, True, 0
            self.clock.finish_perfect_round()
            return
        if self._personal_phase == "isolated":
            self.scheduler.store_controls(action)
            self.clock.finish_isolated_round()
            return
        self.scheduler.plan_round(action)
        if self.scheduler.request.local_steps is not None:
            self.state.model.step_counts[:] = self.scheduler.request.local_steps
        self.multiple_access.transmit_updates(schedule, self.radio, uplink)
        if received is not None:
            uplink.received[:] = received & uplink.transmitted
        self.clock.finish_round()

    def _update_model(self) -> None:
        trainer, uplink = self.engine, self.state.transition.uplink
        if self._personal_phase == "isolated":
            trained = self.clock.find_trained_users()
            self.personal_models.train_models(self.personalization, trainer, trained)
            return
        received = uplink.received.copy()
        correction = self.aggregator.compute_gradient_correction(received)
        local_updates = trainer.train_clients(received, correction)
        updates: ClientUpdates = local_updates
        if self._personal_phase == "round":
            trained = self.clock.find_trained_users()
            updates = self.personal_models.train_senders(
                self.personalization, trainer, trained, updates
            )
        if self.corruption is not None:
            updates = self.corruption.corrupt_updates(updates, trainer.state.is_corrupted)
        if self.compressor is not None:
            updates = self.compressor.compress_updates(updates)
        if self._is_analog:
            updates = AnalogUpdates(updates, self.multiple_access.superpose_signals)  # type: ignore[attr-defined]
        updates = self.timing.collect_updates(updates, uplink)
        if updates is not local_updates:
            uplink.received[:], uplink = updates.mask, updates.origin or uplink
        if self.staleness_weighting is None:
            delta = self.aggregator.aggregate_updates(updates, uplink)
        else:
            delta = self.staleness_weighting.weight_updates(updates, uplink, self.aggregator)  # type: ignore[arg-type]
        parameters = self.server_optimizer.apply_update(updates.parameters, delta)
        if self._holds_cut_models and self.clock.is_cut.any():  # `mifa` moves g in an empty round
            is_cut = trainer.backend.to_device(self.clock.is_cut[:, None])
            parameters = trainer.backend.xp.where(is_cut, updates.parameters, parameters)
        if self._has_user_models or self._corrects_reports:
            self._install_model(parameters, local_updates)
        else:
            trainer.update_model(parameters, local_updates)

    def _install_model(self, parameters: DeviceArray, updates: ClientUpdates) -> None:
        """`update_model`, where users hold other models or labels than those of F."""
        trainer = self.engine
        # A cloud's model is constant between its rounds, and so is F.
        is_constant = self._has_user_models and not trainer.has_mutable_buffers
        if not (is_constant and (parameters == trainer.state.parameters).all()):
            trainer.update_model(parameters, updates)
        if self._corrects_reports:
            trainer.update_reports()

    def _finish_personal_round(self, has_ended: bool) -> None:
        with self.engine.isolate_runtime():
            if has_ended and self._personal_phase == "final":
                mask = self.recorder.record_final_training(self.personalization.pass_count)
                self.personal_models.train_models(self.personalization, self.engine, mask)
            self._record_personal_losses()

    def _record_personal_losses(self) -> None:
        if self.state.transition.personal_loss is not None:
            self.recorder.record_personal_losses(self.personal_models.compute_losses(self.engine))

    def _record_reward(self, reward: Array) -> None:
        scenario, transition = self.scenario, self.state.transition
        if scenario.energy_penalty or scenario.delay_penalty:
            transition.learning_reward[:] = reward
            reward = reward - scenario.energy_penalty * transition.energy
            reward -= scenario.delay_penalty * transition.delay
        transition.reward[:] = reward

    def _observe_extras(self) -> None:
        for extra in self.extra_observations:
            with self.engine.isolate_runtime():
                values = extra.compute_observation(self.state, self.engine)
            self.state.observation[extra.key][:] = values


def _copy_array(array: Any) -> Any:
    return array.clone() if hasattr(array, "clone") else copy.deepcopy(array)
