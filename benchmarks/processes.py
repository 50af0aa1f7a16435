"""Whole processes: start-up, commands and memory."""

import os
import tempfile
from collections.abc import Iterator

from tables import Row, format_rate
from timing import run_python

# It prints the seconds from before the imports to the end of the first step, the rate, and the
# peak memory in KiB (Linux only) after a tenth of the steps and at the end.
_RUN = """
import pathlib, sys, time
start = time.perf_counter()
import gymnasium
env, steps = gymnasium.make("wfl_gym:wfl/" + sys.argv[1]), int(sys.argv[2])
env.reset(seed=0)
observation = env.step(env.action_space.sample())[0]
first_step_seconds = time.perf_counter() - start
import wfl_baselines
policy, peaks = wfl_baselines.make_policy("hungarian", env), []
observation = env.step(policy(observation))[0]
start = time.perf_counter()
for step in range(1, steps + 1):
    observation, _, terminated, _, _ = env.step(policy(observation))
    if terminated:
        observation = env.reset()[0]
    if step in (steps // 10, steps):
        peaks.append(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
print(first_step_seconds, steps / (time.perf_counter() - start), *peaks)
"""


def measure_processes() -> Iterator[Row]:
    """A new process

    One env in its id's own cell, with a warm kernel cache. The first step is timed from before the
    imports, and the rate includes the Hungarian's decisions.
    """
    for name, steps in (("Regression-v0", 10_000), ("Digits-v0", 520), ("Crowd-v0", 130)):
        seconds, rate, early, late = map(float, run_python("-c", _RUN, name, str(steps))[1].split())
        yield {
            "id": name,
            "seconds to the first step": f"{seconds:.1f}",
            "steps": f"{steps:,}",
            "steps a second": format_rate(rate),
            "peak MB after a tenth": f"{early * 1024 / 1e6:.0f}",
            "at the end": f"{late * 1024 / 1e6:.0f}",
        }


def measure_first_run() -> Iterator[Row]:
    """Seconds for `wfl compare` with and without the kernel cache"""
    with tempfile.TemporaryDirectory() as directory:
        cold_environment = os.environ | {"NUMBA_CACHE_DIR": directory, "XDG_CACHE_HOME": directory}
        for label, environment in (("cold", cold_environment), ("warm", None)):
            seconds = run_python("-m", "wfl_experiments.cli", "compare", env=environment)[0]
            yield {"cache": label, "seconds": f"{seconds:.1f}"}
