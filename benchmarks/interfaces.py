"""Every id and feature through every interface, and the policies' decisions."""

import tempfile
import time
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

from tables import Row, format_rate
from timing import create_episode_runner, create_timed_runner, make_env, measure_rates
from wfl_agents import SHIPPED
from wfl_agents.config import TrainingConfig
from wfl_agents.training import UntrainedAgentWarning, train
from wfl_baselines import make_policy
from wfl_experiments import compare
from wfl_experiments.policies.resolution import resolve_policy
from wfl_gym.episodes import play
from wfl_gym.registration import SCENARIOS

# (envs, rounds), where not (8, 26)
_ID_SIZES = {"MNIST-v0": (2, 13), "MNISTNonIID-v0": (2, 13), "MNISTConv-v0": (2, 2)}
_ID_SIZES |= {"Crowd-v0": (2, 8), "Regression-v0": (32, 65)}
_NO_LIMITS = {"delay_limit": None, "energy_limit": None}
_FDMA = {"multiple_access": "fdma"}
_AIR_TO_GROUND = {"path_loss": "air-to-ground", "interference": 4e-13, "downlink_interference": 0.0}
FEATURES: dict[str, dict[str, Any]] = {
    "none": {},
    "a user's stateless aggregator": {
        "aggregator": "examples/unbiased_aggregator.py:UnbiasedAverage"
    },
    "a user's reward with attributes": {"reward": "examples/fairness_reward.py:FairReward"},
    "a user's channel effect": {"channel_effects": "examples/blockage_channel.py:Blockage"},
    "a user's dense compressor": {"compressor": "examples/sign_compressor.py:SignCompressor"},
    "`randomize`": {"randomize": {"radius": (300, 600)}},
    "`time_limit`": {"time_limit": 100},
    "`adam`": {"server_optimizer": "adam"},
    "`scaffold`": {"aggregator": "scaffold"},
    "`top-k`": {"compressor": "top-k"},
    "`update_norm`, `label_counts`": {"extra_observations": ["update_norm", "label_counts"]},
    "`local_epochs`, `momentum`": {"local_epochs": 1, "batch_size": 32, "momentum": 0.5},
    "`hidden=(64, 32)`": {"hidden": (64, 32)},
    "`fedbuff`": {"timing": "fedbuff"} | _NO_LIMITS,
    "`noma`": {"multiple_access": "noma"},
    "`over-the-air`": {"multiple_access": "over-the-air"},
    "`cells=3`": {"cells": 3},
    "`harq`": {"retransmission": "harq", "fading": "instantaneous"},
    "instantaneous Nakagami": {"fading_model": "nakagami", "fading": "instantaneous"},
    "`fdma`": _FDMA,
    "`min-delay`": _FDMA | {"bandwidth_allocator": "min-delay"},
    "`min-energy`": _FDMA | {"bandwidth_allocator": "min-energy"},
    "`bandwidth`": _FDMA | {"controls": ("bandwidth",)},
    "`cpu_frequency`, `local_steps`": {
        "controls": ("cpu_frequency", "local_steps"),
        "local_steps": 2,
        "cycles_per_sample": 1e3,
    },
    "`deadline`": {"controls": ("deadline",)},
    "`station_velocity`": _AIR_TO_GROUND | {"controls": ("station_velocity",)},
    '`action_format="dict"`': {"action_format": "dict", "power_control": True},
    "`report_bits`": {"report_bits": 176},
    "`total_energy_limit`": {"total_energy_limit": 100.0},
    "`asynchronous`": {"timing": "asynchronous"} | _NO_LIMITS,
    "`edge_rounds`": {"cells": 3, "edge_rounds": 2},
    "`ditto`": {"personalization": "ditto"},
    "`feddf`": {"aggregator": "feddf"},
    "`median`, `sign-flip`": {
        "aggregator": "median",
        "corruption": "sign-flip",
        "corrupted_fraction": 0.2,
    },
}


def measure_interfaces(env_id: str, num_envs: int, settings: dict[str, Any]) -> dict[str, float]:
    """Rounds a second under the Hungarian, and of `pointer`'s training."""
    runners = {}
    for adapter in ("make", "make_vec"):
        env = make_env(adapter, env_id, num_envs, **settings)
        runners[adapter] = create_episode_runner(env, make_policy("hungarian", env))
    options = {"seeds": num_envs, "workers": 1} | settings
    round_count = 2 * num_envs * settings["rounds"]  # `all-users` runs too
    runners["compare"] = create_timed_runner(
        lambda: compare(env_id, "hungarian", **options), round_count
    )
    rates = measure_rates(runners, min_seconds=0.06)
    return rates | {"train": _measure_training_rate(env_id, num_envs, settings)}


def _measure_training_rate(env_id: str, num_envs: int, settings: dict[str, Any]) -> float:
    """One rollout and one update, between the same points of two iterations."""
    step_count, times = num_envs * settings["rounds"], {}
    config = TrainingConfig(
        agent="pointer",
        env=env_id,
        steps=2 * step_count,
        num_envs=num_envs,
        validation_seeds=1,
        settings=settings,
        algorithm={"n_steps": settings["rounds"], "batch_size": step_count},
    )
    # Validation is not timed, so its search for the best rule is skipped.
    search = mock.patch("wfl_agents.training.validation.find_best_rule", return_value="age")
    quiet = warnings.catch_warnings(action="ignore", category=UntrainedAgentWarning)
    with search, quiet, tempfile.TemporaryDirectory() as directory:
        train(
            config,
            directory,
            progress=lambda steps, _: times.setdefault(steps, time.perf_counter()),
        )
    return step_count / (times[2 * step_count] - times[step_count])


def measure_ids() -> Iterator[Row]:
    """Rounds a second in each id's own cell"""
    for name in SCENARIOS:
        num_envs, rounds = _ID_SIZES.get(name, (8, 26))
        rates = measure_interfaces(f"wfl/{name}", num_envs, {"rounds": rounds})
        sizes = {"id": name, "envs × rounds": f"{num_envs} × {rounds}"}
        yield sizes | {key: format_rate(rate) for key, rate in rates.items()}


def measure_features() -> Iterator[Row]:
    """Rounds a second with 15 users and 5 blocks, and with ten times both"""
    base = {"dataset": "clusters", "samples": 92}
    sizes = [(4, {"rounds": 16}), (2, {"rounds": 4, "users": 150, "blocks": 50})]
    for name, settings in FEATURES.items():
        usual, large = (
            measure_interfaces("wfl/DigitsNonIID-v0", num_envs, base | size | settings)
            for num_envs, size in sizes
        )
        yield {"feature": name} | {
            k: f"{format_rate(usual[k])} / {format_rate(large[k])}" for k in usual
        }


def measure_decisions() -> Iterator[Row]:
    """Microseconds a decision, for each env"""
    cases = {
        "DigitsFading, one env": ("wfl/DigitsFading-v0", 1, 40),
        "DigitsFading, 64 envs": ("wfl/DigitsFading-v0", 64, 4),
        "Crowd": ("wfl/Crowd-v0", 1, 3),
    }
    rules = ("hungarian", "age", "lyapunov", "oort", "divfl", "residual-matching", "planner")
    for name in (*rules, *SHIPPED):
        row = {"policy": f"`{name}`"}
        for label, (env_id, num_envs, rounds) in cases.items():
            env, seeds, times = (
                make_env("make_vec", env_id, num_envs, rounds=rounds),
                range(num_envs),
                [],
            )
            (spec,) = resolve_policy(name, env.scenario)
            for _ in range(2):
                with spec.create_policy(env, seeds) as policy:
                    times.append(play(env, policy, seeds).decision_seconds)
            row[label] = format_rate(1e6 * min(times))
        yield row
