"""Print `pointer`'s table of docs/speed.md: its defaults beside those of 0.2.0, on one thread."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

import gymnasium

import wfl_agents
from tables import Row, format_rate, print_rows
from timing import create_timed_runner, measure_rates
from wfl_agents.config import TrainingConfig
from wfl_agents.storage.defaults import get_stored_defaults
from wfl_agents.training import train

STORED_AGENT = Path(__file__).parents[1] / "tests/release/data/0.2.0/run-pointer/seed-20"
NON_IID, SCARCE = "wfl/DigitsNonIID-v0", "wfl-bench/Scarce-v0"


def measure_training(env_id: str, step_count: int, **options: Any) -> float:
    """Steps a second over `step_count` steps, which are whole rollouts, after as many others."""
    config = TrainingConfig(env=env_id, steps=2 * step_count, validation_seeds=1, **options)
    times: dict[int, float] = {}
    with tempfile.TemporaryDirectory() as directory:
        train(config, directory, progress=lambda n, _: times.setdefault(n, time.perf_counter()))
    return step_count / (times[2 * step_count] - times[step_count])


def measure_decisions(env_id: str) -> list[float]:
    """Decisions a second for one env, of the stored agent and of the shipped one."""
    env, runners = gymnasium.make(env_id), {}
    observation = env.reset(seed=0)[0]
    for name in (STORED_AGENT, "pointer"):
        agent = wfl_agents.load(name, env)
        runners[name] = create_timed_runner(lambda agent=agent: agent(observation))
    return list(measure_rates(runners).values())


def measure_pointer() -> Iterator[Row]:
    released = get_stored_defaults({"agent": "pointer"})
    for env_id in (NON_IID, SCARCE):
        rates = {
            "training steps": (
                measure_training(env_id, 4160, **released),
                measure_training(env_id, 3840),
            ),
            "decisions for one env": measure_decisions(env_id),
        }
        for name, (old, new) in rates.items():
            row = {"a second": name, "id": env_id, "0.2.0's defaults": format_rate(old)}
            yield row | {"today's": format_rate(new), "ratio": f"{new / old:.1f}×"}


if __name__ == "__main__":
    print_rows(measure_pointer())
