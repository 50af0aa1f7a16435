"""The description of the problem that `pointer` is in, as one vector for each env."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from wfl_gym.learning.aggregation import AGGREGATORS
from wfl_gym.learning.server_optimizers import SERVER_OPTIMIZERS
from wfl_gym.scenario.resolved import ResolvedScenario
from wfl_gym.utils.arrays import FloatArray, Observation
from wfl_gym.utils.specs import parse_spec

PROBLEM_FEATURE_COUNT = 26
ANALOG_INDEX = 0
# A setting far outside the training range counts as the nearest one within it.
_MAX_LOG_RATIO = 1.5


def describe_problem(scenario: ResolvedScenario) -> FloatArray:
    """(PROBLEM_FEATURE_COUNT − 1,) The settings. A user's own component counts as the default."""
    resources = scenario.resources
    aggregator, _ = _find_builtin(scenario.aggregator, AGGREGATORS)
    optimizer, options = _find_builtin(scenario.server_optimizer, SERVER_OPTIMIZERS)
    is_adaptive = optimizer in ("adam", "yogi", "adagrad")
    server_rate = SERVER_OPTIMIZERS[optimizer](**options).options.learning_rate if optimizer else 1
    flags = [
        resources.is_analog,  # at ANALOG_INDEX
        scenario.reports == "none",
        scenario.reports == "received",
        aggregator in ("mifa", "fedstale"),
        aggregator == "scaffold",
        aggregator == "inverse-probability",
        optimizer in ("momentum", "adam", "yogi"),
        is_adaptive,
        scenario.battery_capacity is not None,
        scenario.time_limit is not None,
        scenario.total_energy_limit is not None,
        scenario.is_asynchronous,
        resources.divides_band,
        resources.layer_count > 1,
        scenario.cells > 1,
        scenario.compression_control,
        "power" in scenario.action_controls,
        "station_velocity" in scenario.action_controls,
        scenario.fading == "instantaneous" or scenario.speed > 0,
    ]
    ratios = [
        server_rate / (0.05 if is_adaptive else 1),
        1 if isinstance(scenario.learning_rate, str) else scenario.learning_rate / 0.5,
        scenario.local_epochs or scenario.local_steps,
        scenario.users / 30,
        8 * scenario.blocks * scenario.cells / scenario.users,
        scenario.rounds / 70,
    ]
    logs = np.clip([math.log(ratio) for ratio in ratios], -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return np.array([*flags, *logs], np.float32)


def encode_problem(description: FloatArray, history: Observation) -> FloatArray:
    """(B, PROBLEM_FEATURE_COUNT) `description`, and whether the reports are a regression's."""
    problem = np.zeros((len(history["participation"]), PROBLEM_FEATURE_COUNT), np.float32)
    problem[:, :-1] = description
    if "initial_residual" in history:  # a classifier's residuals sum to 0 over the classes
        problem[:, -1] = abs(history["initial_residual"][:, :4].sum(axis=2)).max(axis=1) > 1e-4
    return problem


def _find_builtin(setting: Any, builtins: Mapping[str, type]) -> tuple[str | None, dict[str, Any]]:
    """The name and the options of the built-in component that `setting` gives, if any."""
    if isinstance(setting, str):
        name, options = parse_spec(setting)
        return (name, options) if name in builtins else (None, {})
    for name, builtin in builtins.items():
        if builtin in (setting, type(setting)):
            return name, {} if setting is builtin else dict(setting.options)
    return None, {}
