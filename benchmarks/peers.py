"""The env beside other ways to run the same rounds."""

import importlib.util
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import frameworks
import models
from loops import Task, create_numpy_loop, create_torch_loop
from tables import Row, format_rate
from timing import (
    ADAPTERS,
    Runner,
    create_episode_runner,
    create_timed_runner,
    make_env,
    measure_rates,
)

# In a cell this small every packet arrives, so the env trains as many users as the peers do.
CELL: dict[str, Any] = {"radius": 1, "interference": 0}
_USER_MLP = {"model": models.build_mlp, "learning_rate": 0.1}
# name: (id, envs, settings)
WORKLOADS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "Regression": ("Regression", 256, {}),
    "Digits": ("Digits", 64, {}),
    "MNIST": ("MNIST", 2, {}),
}
OTHER_WORKLOADS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "MNIST, five steps of 32": ("MNIST", 16, {"local_steps": 5, "batch_size": 32}),
    "Fashion-MNIST": ("MNIST", 3, {"dataset": "FashionMNIST"}),
    "Digits, width 37": ("Digits", 3, {"hidden": 37}),
    "Digits, 7 users, 11 blocks": ("Digits", 3, {"users": 7, "blocks": 11}),
    "Regression, 150 users, 90 blocks": ("Regression", 26, {"users": 150, "blocks": 90}),
    "Fashion-MNIST, 46,000 samples, 26 rounds": (
        "MNIST",
        2,
        {"dataset": "FashionMNIST", "total_samples": 46_000, "rounds": 26},
    ),
}
TORCH_WORKLOADS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "A user's MLP on Digits": ("Digits", 16, _USER_MLP),
    "The same, five steps of 16": ("Digits", 16, _USER_MLP | {"local_steps": 5, "batch_size": 16}),
    "A batch-norm MLP on Digits": ("Digits", 4, _USER_MLP | {"model": models.build_batch_norm_mlp}),
    "A user's CNN on MNIST": ("MNISTConv", 1, {"model": models.build_cnn, "learning_rate": 0.1}),
    "MNISTConv": ("MNISTConv", 1, {}),
}
PEERS = {"NumPy": create_numpy_loop, "PyTorch": create_torch_loop} | {
    name: create_round
    for name, create_round in [
        ("pfl", frameworks.create_pfl_round),
        ("FedLab", frameworks.create_fedlab_round),
    ]
    if importlib.util.find_spec(name.lower())
}
TORCH_PEERS = [name for name in PEERS if name != "NumPy"]


def measure_peers() -> Iterator[Row]:
    """Built-in models beside other runners

    Rounds a second in a 1 m cell. In brackets is the env's rate over the fastest other runner's.
    """
    for name, workload in WORKLOADS.items():
        yield {"workload": name} | compare_rates(*workload, list(PEERS), ["make", "make_vec"])


def measure_other_shapes() -> Iterator[Row]:
    """Other shapes beside other runners"""
    for name, workload in OTHER_WORKLOADS.items():
        yield {"workload": name} | compare_rates(*workload, list(PEERS), ADAPTERS)


def measure_torch_models() -> Iterator[Row]:
    """Your own torch model

    The same for the models of `benchmarks/models.py`, in episodes of 26 rounds.
    """
    for name, (env_name, num_envs, settings) in TORCH_WORKLOADS.items():
        if "model" in settings:
            settings = settings | {"rounds": 26}
            row = compare_rates(env_name, num_envs, settings, TORCH_PEERS, ["make_vec"])
            yield {"workload": name} | row


def compare_rates(
    env_name: str,
    num_envs: int,
    settings: dict[str, Any],
    peers: Sequence[str],
    adapters: Sequence[str],
) -> Row:
    env_id, settings = f"wfl/{env_name}-v0", CELL | settings
    single_env = make_env("make", env_id, 1, **settings)
    scenario = single_env.unwrapped.scenario
    actions = draw_actions(scenario, num_envs)
    cohorts = [action[action < scenario.users] for action in actions[:, 0]]
    runners = {}
    for peer in peers:
        run_round, cycle = PEERS[peer](Task.from_env(single_env)), itertools.cycle(cohorts)
        _check_first_round(single_env, actions[0, 0], run_round(cohorts[0]), peer)
        runners[peer] = create_timed_runner(
            lambda run_round=run_round, cycle=cycle: run_round(next(cycle))
        )
    for adapter in adapters:
        env = make_env(adapter, env_id, num_envs, **settings)
        runners[adapter] = create_env_runner(env, actions[:, 0] if adapter == "make" else actions)
    measured = measure_rates(runners)
    fastest = max(measured[peer] for peer in peers)
    return (
        {"envs": str(num_envs)}
        | {peer: format_rate(measured[peer]) for peer in peers}
        | {
            name: f"{format_rate(measured[name])} ({measured[name] / fastest:.1f}×)"
            for name in adapters
        }
    )


def draw_actions(scenario: Any, num_envs: int) -> np.ndarray:
    """(64, num_envs, blocks) Assignments of distinct users."""
    draws = np.random.default_rng(0).random((64, num_envs, max(scenario.users, scenario.blocks)))
    return np.minimum(draws.argsort(axis=2)[:, :, : scenario.blocks], scenario.users)


def create_env_runner(env: Any, actions: np.ndarray) -> Runner:
    cycle = itertools.cycle(actions)
    return create_episode_runner(env, lambda _: next(cycle))


def _check_first_round(env: Any, action: np.ndarray, peer_loss: float, peer: str) -> None:
    """A peer's first round ends at the env's loss, up to the draw of minibatches."""
    info = env.step(action)[4]
    assert info["received"].sum() == (action < len(info["received"])).sum()
    # pfl and FedLab do not average batch-norm statistics.
    has_statistics = any("running" in name for name in env.unwrapped.simulator.engine.weights())
    is_approximate = env.unwrapped.scenario.batch_size or (has_statistics and peer != "PyTorch")
    np.testing.assert_allclose(peer_loss, info["loss"], rtol=0.05 if is_approximate else 1e-4)
