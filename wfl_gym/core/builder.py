"""Building a simulator's parts from its settings, and allocating its state."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from wfl_gym import extra_observations as extras
from wfl_gym.components.base import Component, ModelInfo, is_overridden
from wfl_gym.components.binding import Binder
from wfl_gym.components.control import Control
from wfl_gym.components.specs import create_component
from wfl_gym.core.clock import has_server_cost
from wfl_gym.core.recorder import allocate_transition
from wfl_gym.hierarchy import EdgeAveraging
from wfl_gym.learning.aggregation import AGGREGATORS, Aggregator
from wfl_gym.learning.compression import COMPRESSORS, Compressor
from wfl_gym.learning.corruption import CORRUPTIONS, Corruption
from wfl_gym.learning.datasets.loading import load_dataset
from wfl_gym.learning.partitions.population import Population
from wfl_gym.learning.partitions.splits import sample_counts
from wfl_gym.learning.personal_models import PersonalModels
from wfl_gym.learning.personalization import PERSONALIZATIONS, Personalization
from wfl_gym.learning.server_optimizers import SERVER_OPTIMIZERS, ServerOptimizer
from wfl_gym.learning.trainers.base import count_samples_processed
from wfl_gym.learning.trainers.factory import create_trainer
from wfl_gym.mdp.controls import CONTROLS, CompressionLevel, Power
from wfl_gym.mdp.layout import ActionLayout
from wfl_gym.mdp.observations import (
    REPORT_KEYS,
    STANDARD_KEYS,
    get_observation_shapes,
    make_observation_space,
)
from wfl_gym.radio.channels import large_scale
from wfl_gym.radio.channels.base import ChannelEffect
from wfl_gym.radio.channels.fading import Fading
from wfl_gym.radio.channels.mobility import Mobility
from wfl_gym.radio.channels.path_loss import PATH_LOSSES, PathLoss
from wfl_gym.radio.channels.traces import MeasuredChannel
from wfl_gym.radio.links.feasibility import validate_link_feasibility
from wfl_gym.radio.multiple_access import MULTIPLE_ACCESS_SCHEMES, MultipleAccess
from wfl_gym.radio.multiple_access.allocators import BANDWIDTH_ALLOCATORS, BandwidthAllocator
from wfl_gym.radio.radio import allocate_radio_state
from wfl_gym.radio.retransmission import RETRANSMISSIONS, Retransmission
from wfl_gym.radio.traces.files import read_traces
from wfl_gym.rewards import REWARDS, LossReward, RewardFunction
from wfl_gym.scenario import BITS_PER_PARAMETER, Scenario
from wfl_gym.scenario.randomization import (
    center_scenario,
    get_range_scenario,
    list_observed_settings,
    supports_array_settings,
)
from wfl_gym.scenario.resolved import Resolution, ResolvedScenario
from wfl_gym.state import EpisodeState, State
from wfl_gym.timing import TIMINGS, Timing
from wfl_gym.utils import stream_ids
from wfl_gym.utils.arrays import FloatArray
from wfl_gym.utils.limits import check_size
from wfl_gym.utils.memory import raise_allocator_thresholds

# setting: (base class, built-in components)
COMPONENT_SETTINGS: dict[str, tuple[Any, Any]] = {
    "path_loss": (PathLoss, PATH_LOSSES),
    "channel_effects": (ChannelEffect, large_scale.CHANNEL_EFFECTS),
    "multiple_access": (MultipleAccess, MULTIPLE_ACCESS_SCHEMES),
    "bandwidth_allocator": (BandwidthAllocator, BANDWIDTH_ALLOCATORS),
    "retransmission": (Retransmission, RETRANSMISSIONS),
    "personalization": (Personalization, PERSONALIZATIONS),
    "corruption": (Corruption, CORRUPTIONS),
    "compressor": (Compressor, COMPRESSORS),
    "timing": (Timing, TIMINGS),
    "aggregator": (Aggregator, AGGREGATORS),
    "server_optimizer": (ServerOptimizer, SERVER_OPTIMIZERS),
    "reward": (RewardFunction, REWARDS),
    "extra_observations": (extras.ExtraObservation, extras.EXTRA_OBSERVATIONS),
    "controls": (Component, CONTROLS),
}
_LIST_SETTINGS = ("channel_effects", "extra_observations", "controls")
_LINK_COMPONENTS = ("multiple_access", "bandwidth_allocator", "retransmission")


class Blueprint:
    """The parts of a simulator that no episode changes.

    Attributes:
        scenario: The settings, with the sizes that the model and the components resolve.
        binders: The components, by their keys in `State.components`.
        round_passes: A user's work in a round, as a multiple of its local training.
    """

    def __init__(self, settings: Scenario, num_envs: int) -> None:
        raise_allocator_thresholds()
        settings = center_scenario(settings)
        check_size("envs", num_envs)
        traces = read_traces(settings)
        components: dict[str, Any] = _create_components(settings, traces)
        resources = components["multiple_access"].declare_resources(settings)
        check_size(
            "envs × users × links of a user", num_envs * settings.users * resources.column_count
        )
        check_size("envs × samples", num_envs * int(sample_counts(settings).sum()))
        self.population = population = Population(settings, load_dataset(settings), num_envs)
        check_size("envs × users × outputs", num_envs * settings.users * population.output_size)
        self.trainer = trainer = create_trainer(settings, population)
        model_info = ModelInfo(
            *(trainer.parameter_count, population.output_size, population.class_count),
            *(trainer.backend, trainer.has_mutable_buffers, population.unused_sample_count),
        )
        trainer.flips_labels = "corruption" in components and components["corruption"].flips_labels
        self.binders: dict[str, Binder[Any]] = {}
        for key, part in components.items():
            is_builtin = _is_builtin(key.partition("[")[0], part)
            stream_id = stream_ids.COMPONENTS ^ zlib.crc32(key.encode())
            self.binders[key] = Binder(key, stream_id, part, is_builtin, model_info)
        link_components = {key: components[key] for key in _LINK_COMPONENTS if key in components}
        resolution = Resolution(resources, components["timing"].has_fixed_period, link_components)
        packet_bits = settings.packet_bits or float(BITS_PER_PARAMETER * trainer.model_size)
        settings = settings.model_copy(update={"packet_bits": packet_bits})
        self.scenario = scenario = self._resolve_sizes(
            ResolvedScenario.from_settings(settings, resolution)
        )
        self.action_layout = ActionLayout(scenario)
        min_count = np.array(1 if scenario.quantity_skew else population.counts.min())
        method = components.get("personalization")
        self.round_passes: int = method.count_round_passes() if method else 1
        min_samples = self.round_passes * int(count_samples_processed(scenario, min_count))
        path_loss = self.binders["path_loss"].configure(scenario)
        validate_link_feasibility(scenario, path_loss, traces, min_samples)
        self.observation_space = make_observation_space(
            scenario, population.output_size, population.class_count > 0, population.loss_cap
        )
        # A user's component expects each setting as a number.
        is_builtin = all(binder.is_builtin for binder in self.binders.values())
        self.has_array_settings = num_envs > 1 and is_builtin and supports_array_settings(scenario)
        self.runs_per_env = any(binder.runs_per_env for binder in self.binders.values()) or (
            bool(scenario.randomize) and not self.has_array_settings
        )
        self.needs_error_rates = any(
            binder.prototype.reads_error_rates or not binder.is_builtin
            for binder in self.binders.values()
        )
        reward = components["reward"]
        self._needs_personal_losses = method is not None and (
            not is_builtin or (isinstance(reward, LossReward) and reward.options.personal)
        )

    def allocate_state(self) -> State:
        scenario, num_envs = self.scenario, len(self.population.counts)
        shapes = get_observation_shapes(scenario, self.population.output_size)
        observation = {
            key: np.ones((num_envs, *shape), np.float32) for key, shape in shapes.items()
        }
        with self.trainer.isolate_runtime():
            components = {k: b.allocate_state(scenario, num_envs) for k, b in self.binders.items()}
        return State(
            EpisodeState(
                env_indices=np.arange(num_envs),
                keys=np.zeros(num_envs, np.int64),
                round_index=np.zeros(num_envs, np.int64),
                clock=np.zeros(num_envs),
                energy_spent=np.zeros(num_envs),
                last_received_round=np.zeros((num_envs, scenario.users), np.int64),
                settings={
                    name: np.ones((num_envs, 1))
                    for name in scenario.randomize
                    if self.has_array_settings
                },
            ),
            allocate_radio_state(scenario, num_envs),
            self.trainer.allocate_state(num_envs),
            allocate_transition(scenario, num_envs, self._needs_personal_losses),
            observation,
            {key: observation[key].copy() for key in REPORT_KEYS if scenario.reports == "received"},
            components,
        )

    def _resolve_sizes(self, scenario: ResolvedScenario) -> ResolvedScenario:
        """`scenario` with its controls, payloads and extra keys, once the components accept it."""
        controls = self._collect_controls(scenario)
        for name in scenario.randomize:
            if self._collect_controls(get_range_scenario(scenario, [name], 0)) != controls:
                raise ValueError(f"randomize: {name} cannot change, since it bounds a control")
        scenario = scenario.replace_resolution(action_controls=controls)
        parts = {key: binder.configure(scenario) for key, binder in self.binders.items()}
        for part in parts.values():
            part.check_scenario()
        _check_combinations(scenario, parts)
        downlink_bits = scenario.packet_bits * parts["aggregator"].payload_factor
        ratios = _compute_compression_ratios(scenario, parts.get("compressor"))
        spaces, shared_keys = {}, ["progress"]
        for extra in parts.values():
            if isinstance(extra, extras.ExtraObservation):
                if extra.key in spaces or extra.key in STANDARD_KEYS:
                    raise ValueError(f"extra_observations: the key {extra.key!r} occurs twice")
                spaces[extra.key] = extra.get_space()
                if not (extra.is_per_user and spaces[extra.key].shape[:1] == (scenario.users,)):
                    shared_keys.append(extra.key)
        return scenario.replace_resolution(
            downlink_bits=downlink_bits,
            payload_bits=tuple((downlink_bits * ratios).tolist()),
            extra_spaces=spaces,
            shared_keys=tuple(shared_keys),
        )

    def _collect_controls(self, scenario: ResolvedScenario) -> dict[str, Control]:
        controls: dict[str, Control] = {}
        for key, binder in self.binders.items():
            declared = binder.configure(scenario).declare_controls()
            if not isinstance(declared, Mapping) or not all(
                isinstance(control, Control) for control in declared.values()
            ):
                raise ValueError(f"{key}: controls must be a dict from names to wfl_gym.Control")
            if names := declared.keys() & {scenario.action, *controls}:
                raise ValueError(f"{key}: the action already has the key {min(names)!r}")
            controls |= declared
        return controls


def _create_components(scenario: Scenario, traces: dict[str, FloatArray]) -> dict[str, Component]:
    """The components by key. Channel effects apply in this order, and controls have it too."""
    candidates: dict[str, Any] = {
        "speed": scenario.speed and Mobility(),
        "traces": traces and MeasuredChannel(traces),
        "shadowing_db": scenario.shadowing_db and large_scale.Shadowing(),
        "load_db": scenario.load_db and large_scale.NeighborLoad(),
        "offline_share": scenario.offline_share and large_scale.Outages(),
    }
    components: dict[str, Any] = {key: part for key, part in candidates.items() if part}
    for setting, (base, builtins) in COMPONENT_SETTINGS.items():
        specs = {setting: getattr(scenario, setting)}
        if setting in _LIST_SETTINGS:
            specs = {f"{setting}[{i}]": spec for i, spec in enumerate(specs[setting] or ())}
        for key, spec in specs.items():
            if spec is not None or Scenario.model_fields[setting].default is not None:
                components[key] = create_component(setting, spec, base, builtins)
    if scenario.edge_rounds > 1:
        components["aggregator"] = EdgeAveraging()
    if scenario.personalization is not None:
        components["personal_models"] = PersonalModels()
    if not scenario.corrupted_fraction or scenario.perfect_uplink:  # `all-users` stays clean
        del components["corruption"]
    if scenario.compression_control:
        components = {
            "compression_control": CompressionLevel(components["compressor"])
        } | components
    if scenario.power_control:
        components = {"power_control": Power()} | components
    if scenario.fading == "instantaneous":  # last, so that a late estimate has the other factors
        components["fading"] = Fading()
    if components["timing"].weighting is not None:
        components["staleness_weighting"] = components["timing"].weighting
    is_observed = {
        "time_progress": scenario.time_limit,
        "energy_progress": scenario.total_energy_limit,
        "overhead": scenario.report_bits,
        "settings": list_observed_settings(scenario),
    }
    keys = [key for key, value in is_observed.items() if value]
    keys += [key for part in components.values() for key in part.builtin_observations]
    return components | {key: extras.IMPLIED_OBSERVATIONS[key]() for key in keys}


def _check_combinations(scenario: ResolvedScenario, parts: dict[str, Any]) -> None:
    """The checks that concern more than one component."""
    aggregator, method = parts["aggregator"], parts.get("personalization")
    aggregator.check_compressor(parts.get("compressor"))
    if not scenario.resources.divides_band and scenario.bandwidth_allocator != "equal":
        raise ValueError('bandwidth_allocator needs multiple_access="fdma"')
    if scenario.is_asynchronous and has_server_cost(scenario, aggregator):
        raise ValueError(
            "backhaul_delay, backhaul_energy and an aggregator's compute_server_cost need "
            "synchronous timing: an asynchronous step lasts round_period"
        )
    corrects_gradients = is_overridden(aggregator.compute_gradient_correction, Aggregator)
    if corrects_gradients and method is not None and method.replaces_updates:
        raise ValueError(
            f"personalization={scenario.personalization!r} replaces local SGD, whose gradients "
            f"aggregator={scenario.aggregator!r} corrects"
        )


def _is_builtin(setting: str, component: Component) -> bool:
    return setting not in COMPONENT_SETTINGS or type(component) in (
        *COMPONENT_SETTINGS[setting][1].values(),
        EdgeAveraging,
    )


def _compute_compression_ratios(scenario: Scenario, compressor: Compressor | None) -> FloatArray:
    """The payload over a dense packet's, for each compression level."""
    if compressor is None:
        return np.ones(1)
    name = f"compressor: {type(compressor).__name__}.compute_payload_bits"
    bits = np.array(compressor.compute_payload_bits(), float, ndmin=1)
    if bits.ndim > 1 or not ((bits > 0) & (bits < np.inf)).all() or (np.diff(bits) < 0).any():
        raise ValueError(f"{name} gave {bits.tolist()}; expected positive sizes in ascending order")
    if (len(bits) > 1) != scenario.compression_control:
        raise ValueError(
            f"{name} gave {len(bits)} sizes; expected several with compression_control, "
            "and one without"
        )
    return bits / (BITS_PER_PARAMETER * compressor.parameter_count)
