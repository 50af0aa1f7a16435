"""The named scenarios, and their Gymnasium ids."""

from typing import Any

import gymnasium

from wfl_gym.learning.partitions.inference import infer_partition_settings
from wfl_gym.scenario import Scenario
from wfl_gym.suite import TASKS
from wfl_gym.utils.errors import make_unknown_name_error

_MNIST: dict[str, Any] = {
    "dataset": "MNIST",
    "hidden": 50,
    "learning_rate": 0.5,
    "samples": tuple(100 * k for k in (1, 2, 3, 4, 5, 4, 3, 2, 1, 2, 3, 4, 5, 6, 1, 2, 3, 4, 5, 1)),
    # The released code counts this model's bits in units of 2²⁰; in SI no link is feasible.
    "cycles_per_bit": 40 / 2**20,
}
_DIGITS = _MNIST | {"dataset": "digits", "total_samples": 1380, "packet_bits": 636_160}
_SKEW: dict[str, Any] = {"dirichlet": 0.1, "blocks": 5, "reports": "polled"}
_DIGITS_SKEW = _DIGITS | _SKEW

# name: (description, the settings that differ from the defaults)
SCENARIOS: dict[str, tuple[str, dict[str, Any]]] = {
    "Regression-v0": ("The paper's noisy line, fitted by a 1-20-1 network", {}),
    "Digits-v0": ("8×8 handwritten digits in the paper's MNIST cell; no download", _DIGITS),
    "DigitsNonIID-v0": ("Digits with skewed labels, five blocks and polled reports", _DIGITS_SKEW),
    "MNIST-v0": ("The paper's MNIST experiment, with a 784-50-10 network", _MNIST),
    "MNISTNonIID-v0": ("MNIST with skewed labels, five blocks and polled reports", _MNIST | _SKEW),
    "MNISTConv-v0": (
        "MNIST with a small convolutional network, in torch",
        _MNIST | {"model": "cnn", "learning_rate": 0.2},
    ),
    "Linear-v0": (
        "Strongly convex regression in a small cell, where the paper's bound applies",
        {
            "dataset": "linear",
            "model": "linear",
            "learning_rate": "1/L",
            "samples": (60, 50, 40, 20, 10),
            "blocks": 18,
            "radius": 20.0,
        },
    ),
    "Popularity-v0": (
        "Predicting the demand for virtual functions from each user's past requests",
        {"dataset": "popularity", "model": "linear", "samples": 24, "learning_rate": 0.5}
        | {"packet_bits": 636_160, "cycles_per_bit": _MNIST["cycles_per_bit"]}
        | {"blocks": 5, "reports": "polled"},
    ),
    "DigitsFading-v0": (
        "DigitsNonIID with correlated Rayleigh fading that the station sees",
        _DIGITS_SKEW | {"fading": "instantaneous"},
    ),
    "DigitsMobility-v0": (
        "DigitsNonIID with walking users, shadowing, changing interference and outages",
        _DIGITS_SKEW | {"speed": 1.4, "shadowing_db": 6.0, "load_db": 3.0, "offline_share": 0.15},
    ),
    "DigitsBattery-v0": (
        "DigitsNonIID with batteries that last part of the run, and unequal CPUs",
        _DIGITS_SKEW | {"battery_capacity": 0.05, "cycles_per_sample": 3000, "cpu_spread": 0.5},
    ),
    "Crowd-v0": (
        "1,000 users and 100 blocks, with fading, on generated classification data",
        _DIGITS_SKEW
        | {"dataset": "clusters", "users": 1000, "blocks": 100, "fading": "instantaneous"}
        # At the digits' learning rate, any fair rule is as good as `all-users` here.
        | {"samples": (3, 7, 10, 13, 17), "total_samples": None, "learning_rate": 3.0},
    ),
    "DigitsCompression-v0": (
        "DigitsFading with outages, where the action also chooses each sender's sparsity",
        _DIGITS_SKEW
        | {"compressor": "top-k", "compression_control": True}
        | {"fading": "instantaneous", "error_model": "outage", "upload_time": 0.03},
    ),
    "DigitsNOMA-v1": (
        "DigitsNonIID with two users a block, and successive interference cancellation",
        _DIGITS_SKEW | {"multiple_access": "noma"},
    ),
    "DigitsAsync-v1": (
        "DigitsNonIID with unequal devices, a clock, and stale updates under FedBuff",
        _DIGITS_SKEW
        | {"timing": "fedbuff:buffer_size=8", "round_period": 0.5}
        | {"delay_limit": None, "energy_limit": None}
        | {"cycles_per_sample": 2e6, "cpu_spread": 0.8},
    ),
    "DigitsMultiCell-v1": (
        "DigitsNonIID in seven cells, whose users interfere with each other",
        _DIGITS_SKEW | {"cells": 7, "users": 28, "blocks": 1, "interference": 1e-8},
    ),
    "DigitsHierarchical-v0": (
        "Three cells with their own labels and models, which a cloud averages every five rounds",
        _DIGITS
        | {"cells": 3, "users": 30, "blocks": 2, "interference": 1e-8, "reports": "polled"}
        | {"shards": 2, "shard_groups": 3}
        | {"edge_rounds": 5, "backhaul_delay": 1.0, "backhaul_energy": 0.005},
    ),
    "DigitsAirComp-v0": (
        "DigitsNonIID with analog aggregation, where the farthest sender sets the noise",
        _DIGITS_SKEW
        | {"multiple_access": "over-the-air", "action": "selection"}
        | {"path_loss_exponent": 3.0, "radius": 400.0},
    ),
    "DigitsUMa-v0": (
        "DigitsNonIID in a 3GPP urban macro cell, with 23 dBm handsets and thermal noise",
        _DIGITS_SKEW
        | {"path_loss": "uma", "placement": "area", "max_power": 0.2, "station_power": 40.0}
        | {"interference": 0.0, "downlink_interference": 0.0, "noise_dbm_per_hz": -169.0}
        | {"energy_limit": 0.1},
    ),
}

_FLAT: dict[str, Any] = {"observation": "flat", "action": "priority"}
PRESETS: dict[str, dict[str, Any]] = {
    **{f"wfl/{name}": settings for name, (_, settings) in SCENARIOS.items()},
    **{f"wfl-flat/{name}": settings | _FLAT for name, (_, settings) in SCENARIOS.items()},
    **{f"wfl-bench/{name}-v0": settings for name, (_, settings) in TASKS.items()},
    **{
        f"wfl-bench-flat/{name}-v0": settings | _FLAT | {"min_priority": 0.0}
        for name, (_, settings) in TASKS.items()
    },
}
IDS = tuple(PRESETS)
BENCHMARK_IDS = tuple(f"wfl-bench/{name}-v0" for name in TASKS)

# A setting that the caller gives clears the id's conflicting settings.
_CONFLICTS = {
    "samples": ("total_samples",),
    "shards": ("dirichlet",),
    "dirichlet": ("shards", "shard_groups"),
    "split": ("total_samples", "dirichlet", "shards", "shard_groups"),
}


def make_scenario(env_id: str, /, **settings: Any) -> Scenario:
    """The settings of `env_id`, overridden by `settings`."""
    env_id = env_id.removeprefix("wfl_gym:")
    if env_id not in IDS:
        raise make_unknown_name_error("env", env_id, IDS)
    settings = infer_partition_settings(settings)
    preset = PRESETS[env_id].copy()
    for given, conflicts in _CONFLICTS.items():
        if settings.get(given) is not None:
            preset |= dict.fromkeys(conflicts)
    return Scenario(**preset | settings)


def register_envs() -> None:
    for env_id in IDS:
        gymnasium.register(
            env_id,
            entry_point="wfl_gym.envs.single:WirelessFLEnv",
            vector_entry_point="wfl_gym.envs.vector:WirelessFLVectorEnv",
            kwargs={"preset": env_id},
        )
