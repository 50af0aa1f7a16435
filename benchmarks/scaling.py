"""How time and memory grow with size, and how time falls with cores."""

import tracemalloc
from collections.abc import Iterator
from typing import Any

from tables import Row
from timing import Runner, create_episode_runner, make_env, measure_rates
from wfl_baselines import make_policy

_CLUSTERS = {"num_envs": 4, "dataset": "clusters", "samples": 92, "rounds": 13}
_DIGITS = {"num_envs": 16, "rounds": 13}
# name: (id, the usual size, the settings that make it ten times as large)
_TENFOLD: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "Regression, users": ("Regression", {"num_envs": 64}, {"users": 150}),
    "Regression, samples": ("Regression", {"num_envs": 64}, {"samples": (120, 100, 80, 40, 20)}),
    "Regression, envs": ("Regression", {"num_envs": 256, "rounds": 40}, {"num_envs": 2560}),
    "Digits, envs": ("Digits", _DIGITS, {"num_envs": 160}),
    "DigitsFading, users": ("DigitsFading", _DIGITS, {"users": 150}),
    "generated classes, users": ("DigitsNonIID", _CLUSTERS, {"users": 150}),
    "generated classes, samples": ("DigitsNonIID", _CLUSTERS, {"samples": 920}),
}


def _create_hungarian_runner(name: str, **settings: Any) -> Runner:
    env = make_env("make_vec", f"wfl/{name}-v0", **settings)
    return create_episode_runner(env, make_policy("hungarian", env))


def measure_tenfold() -> Iterator[Row]:
    """Ten times the size

    The cost of a step of `make_vec`, in each id's own cell. Memory is what the env holds, without
    a dataset that all envs share. Digits has the same samples, however many users hold them.
    """
    for label, (name, usual, larger) in _TENFOLD.items():
        sizes, runners, memory = {"usual": usual, "larger": usual | larger}, {}, {}
        _create_hungarian_runner(name, **usual)  # loads the dataset
        for key, settings in sizes.items():
            tracemalloc.start()
            runners[key] = _create_hungarian_runner(name, **settings)
            memory[key] = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
        rates = measure_rates(runners)
        seconds = {key: sizes[key]["num_envs"] / rate for key, rate in rates.items()}
        yield {
            "ten times the": label,
            "time": f"{seconds['larger'] / seconds['usual']:.1f}×",
            "memory": f"{memory['larger'] / memory['usual']:.1f}×",
        }


def measure_two_threads() -> Iterator[Row]:
    """Two threads

    The rate with `threads=2` over that on one thread, in each id's own cell.
    """
    cases = [("Regression", 1024, 130), ("Regression", 4096, 26), ("DigitsFading", 64, 26)]
    for name, num_envs, rounds in cases:
        settings = {"num_envs": num_envs, "rounds": rounds}
        runners = {n: _create_hungarian_runner(name, threads=n, **settings) for n in (1, 2)}
        rates = measure_rates(runners, min_seconds=1)
        yield {"workload": f"{name}, {num_envs:,} envs", "gain": f"{rates[2] / rates[1]:.2f}×"}
