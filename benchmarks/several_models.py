"""Print the step rates of docs/several-models.md."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from tables import Row, format_rate, print_tables
from timing import Runner, create_episode_runner, make_env, measure_rates

VECTOR_SIZE, SENDER_COUNT, USER_SAMPLES, ROUNDS = 8, 5, 80, 60
CELLS = {"cells": 3, "blocks": 2, "interference": 1e-8}
CORRUPTED = {"corrupted_fraction": 0.2}
# label: (the method's settings, those of FedAvg with the same samples trained)
TIMED_METHODS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "edge_rounds=5": (CELLS | {"edge_rounds": 5, "backhaul_delay": 1.0}, CELLS),
    "ditto": ({"personalization": "ditto"}, {"local_steps": 2}),
    "pfedme": ({"personalization": "pfedme"}, {"local_steps": 5}),
    "fine-tune": ({"personalization": "fine-tune"}, {}),
    "local": ({"personalization": "local"}, {"local_steps": 3}),
    # The users train 320 samples and the server 1,920. The teachers' forward passes are extra.
    "feddf": (
        {"aggregator": "feddf:proxy_samples=384", "samples": 64},
        {"samples": 64, "local_steps": 7},
    ),
    "median": ({"aggregator": "median"}, {}),
    "trimmed-mean": ({"aggregator": "trimmed-mean"}, {}),
    "label-flip": (CORRUPTED | {"corruption": "label-flip"}, {}),
    "sign-flip": (CORRUPTED | {"corruption": "sign-flip"}, {}),
}


def create_runner(interface: str, settings: dict[str, Any]) -> Runner:
    """Episodes in which five of 15 equal users in turn send on lossless links."""
    links = {"delay_limit": None, "energy_limit": None, "waterfall_db": -100.0}
    settings = {"samples": USER_SAMPLES, "rounds": ROUNDS} | links | settings
    env = make_env(interface, "wfl/DigitsNonIID-v0", VECTOR_SIZE, **settings)
    scenario = env.unwrapped.scenario
    groups = np.full((3, scenario.resource_count), scenario.users)
    groups[:, :SENDER_COUNT] = np.arange(scenario.users).reshape(3, SENDER_COUNT)
    shape = env.action_space.shape
    actions = itertools.cycle([np.broadcast_to(group, shape).copy() for group in groups])
    return create_episode_runner(env, lambda _: next(actions))


def compare_step_rates() -> Iterator[Row]:
    """Rounds a second on one core, and their fraction of FedAvg's for the same samples trained."""
    for label, pair in TIMED_METHODS.items():
        row = {"method": f"`{label}`", "FedAvg's `local_steps`": str(pair[1].get("local_steps", 1))}
        for interface in ("make", "make_vec"):
            runners = {i: create_runner(interface, settings) for i, settings in enumerate(pair)}
            rate, fedavg_rate = measure_rates(runners, 0.4).values()
            row[f"`{interface}`"] = f"{format_rate(rate)} ({rate / fedavg_rate:.0%})"
        yield row


if __name__ == "__main__":
    print_tables([compare_step_rates], sys.argv[1:])
