"""The step rates of the benchmark's tasks, of controls, and of other built-in models."""

from collections.abc import Iterator
from typing import Any

from tables import Row, format_rate
from timing import Runner, create_episode_runner, make_env, measure_rates
from wfl_baselines import make_policy
from wfl_gym.suite import TASKS

_SCARCE = "wfl-bench/Scarce-v0"
_CELL = {"multiple_access": "fdma", "path_loss": "air-to-ground", "compressor": "top-k"}
_CELL |= {"retransmission": "arq", "local_steps": 2, "cycles_per_sample": 1e5}
_CELL |= {"interference": 4e-13, "downlink_interference": 0.0}
_CELL |= {"delay_limit": 1.0, "energy_limit": None}
_CONTROLS = ("bandwidth", "cpu_frequency", "local_steps", "deadline", "station_velocity")
_ALL_CONTROLS = {"controls": _CONTROLS, "power_control": True, "compression_control": True}


def _create_runner(env_id: str, num_envs: int, rule: str = "hungarian", **settings: Any) -> Runner:
    env = make_env("make_vec", env_id, num_envs, **settings)
    return create_episode_runner(env, make_policy(rule, env))


def measure_relative_rates() -> Iterator[Row]:
    """Tasks and models

    Rounds a second of `make_vec`: 256 envs of Scarce and of DigitsNonIID, 128 of another task and
    16 of Digits. Episodes have 40 rounds, unless a clock ends them. Each task plays its best rule,
    and the other rows the Hungarian.
    """
    non_iid, digits, no_controls = "DigitsNonIID", "Digits", "the same cell without them"
    runners = {non_iid: _create_runner("wfl/DigitsNonIID-v0", 256, rounds=40)}
    for name in TASKS:
        num_envs = 256 if name == "Scarce" else 128
        runners[name] = _create_runner(f"wfl-bench/{name}-v0", num_envs, "best-rule")
    references = dict.fromkeys(TASKS, "Scarce") | {"Scarce": non_iid}
    runners[no_controls] = _create_runner(_SCARCE, 256, **_CELL)
    runners[digits] = _create_runner("wfl/Digits-v0", 16, rounds=40)
    for name, reference, env_id, num_envs, settings in [
        ("Scarce, `randomize`", non_iid, _SCARCE, 256, {"randomize": {"radius": (300, 600)}}),
        ("all seven controls", no_controls, _SCARCE, 256, _CELL | _ALL_CONTROLS),
        ('Digits, `activation="relu"`', digits, "wfl/Digits-v0", 16, {"activation": "relu"}),
        ("Digits, `hidden=(64, 32)`", digits, "wfl/Digits-v0", 16, {"hidden": (64, 32)}),
    ]:
        runners[name] = _create_runner(env_id, num_envs, rounds=40, **settings)
        references[name] = reference
    rates = measure_rates(runners)
    for name, reference in references.items():
        ratio = f"{rates[name] / rates[reference]:.2f}×"
        yield {
            "workload": name,
            "rate": format_rate(rates[name]),
            "beside": reference,
            "ratio": ratio,
        }
