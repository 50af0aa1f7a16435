"""Timing runners side by side."""

import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

import wfl_agents

# A runner does some work, and returns the rounds that it played and the seconds that count.
Runner = Callable[[], tuple[int, float]]
ADAPTERS = ("make", "make_vec", "SB3")
_SLICE_COUNT = 8  # the calls in which an episode runner plays one episode


def measure_rates(runners: Mapping[Any, Runner], min_seconds: float = 0.6) -> dict[Any, float]:
    """Each runner's rounds a second, over whole episodes that take about `min_seconds` or more.

    The runners alternate in short slices, so all meet the same background load.
    """
    call_counts = dict.fromkeys(runners, 0)
    for name, runner in runners.items():  # a warm-up, which sets the calls in a slice
        seconds = 0.0
        while seconds < min_seconds / _SLICE_COUNT:
            seconds += runner()[1]
            call_counts[name] += 1
    totals = {name: np.zeros(2) for name in runners}
    for _ in range(_SLICE_COUNT):
        for name, runner in runners.items():
            totals[name] += np.sum([runner() for _ in range(call_counts[name])], axis=0)
    return {name: float(rounds / seconds) for name, (rounds, seconds) in totals.items()}


def create_timed_runner(function: Callable[[], Any], rounds: int = 1) -> Runner:
    def run_function() -> tuple[int, float]:
        start = time.perf_counter()
        function()
        return rounds, time.perf_counter() - start

    return run_function


def make_env(adapter: str, env_id: str, num_envs: int, threads: int = 1, **settings: Any) -> Any:
    if adapter == "make":
        return gymnasium.make(env_id, **settings)
    if adapter == "make_vec":
        return gymnasium.make_vec(env_id, num_envs, threads=threads, **settings)
    return wfl_agents.make_vec_env(env_id, num_envs, threads=threads, **settings)


def create_episode_runner(env: Any, policy: Callable[[Any], Any]) -> Runner:
    """Each call plays a slice of an episode, with any resets and final tests that fall in it.

    The slices span `rounds` rounds and a reset, so episodes that a clock ends earlier are reset
    within them too. The policy's time is excluded.
    """
    inner, clock = env.unwrapped, time.perf_counter
    is_sb3, is_single = hasattr(env, "step_wait"), isinstance(env, gymnasium.Env)
    num_envs = 1 if is_single else inner.num_envs
    # A vector env's step after the end of an episode is that env's reset.
    resets_next_step = not (is_sb3 or is_single)
    bounds = np.linspace(0, inner.scenario.rounds + resets_next_step, _SLICE_COUNT + 1).round()
    step_counts, reset_count = itertools.cycle(np.diff(bounds).astype(int)), 0
    observation = env.reset() if is_sb3 else env.reset(seed=0)[0]
    env.step(policy(observation))  # loads the compiled code
    observation = env.reset() if is_sb3 else env.reset(seed=0)[0]

    def run_slice() -> tuple[int, float]:
        nonlocal observation, reset_count
        round_count, seconds = 0, 0.0
        for _ in range(next(step_counts)):
            action = policy(observation)
            start = clock()
            result = env.step(action)
            observation = env.reset()[0] if is_single and result[2] else result[0]
            seconds += clock() - start
            round_count += num_envs - reset_count
            reset_count = np.count_nonzero(result[2]) if resets_next_step else 0
        return round_count, seconds

    return run_slice


def run_python(*arguments: str, **options: Any) -> tuple[float, str]:
    """The seconds that a new process takes, and its output."""
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, *arguments], check=True, capture_output=True, text=True, **options
    )
    return time.perf_counter() - start, process.stdout
