"""Running one episode for each of a batch of seeds."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from wfl_gym.envs.base import SimulatorAdapter
from wfl_gym.metrics import (
    NO_TARGET,
    TEST_KEYS,
    Budget,
    Columns,
    Target,
    average_curve,
    compute_jain_index,
    compute_metrics,
    get_budget,
    summarize_user_accuracy,
)
from wfl_gym.utils.arrays import BoolArray, FloatArray, IntArray
from wfl_gym.utils.limits import check_size

# Disjoint, so that no policy is evaluated on its training seeds
SEED_RANGES = {
    "test": range(1_000_000),
    "validation": range(1_000_000, 2_000_000),
    "training": range(2_000_000, 2**40),
}


@dataclass
class Episodes:
    """B episodes of T rounds. After an early end, the last loss repeats at no cost."""

    loss: FloatArray
    """(B, T + 1) The training loss, from before the first round."""
    energy: FloatArray
    """(B, T) Each round's energy (J)."""
    delay: FloatArray
    """(B, T) Each round's duration (s)."""
    received: BoolArray
    """(B, T, U) Whose update was received."""
    episode_return: FloatArray
    """(B,) The sum of the rewards."""
    diverged: BoolArray
    """(B,) Whether the loss reached its cap."""
    feasible_fraction: FloatArray
    """(B,) The fraction of users with a feasible link, averaged over the rounds played."""
    test: dict[str, FloatArray]
    """`test_loss`; for classes, `accuracy`; and with personalization, `user_accuracy` and
    `worst_user_accuracy`. Each is (B, len(test_rounds))."""
    test_rounds: IntArray
    """The rounds, counted from 1, after which the test set was evaluated."""
    decision_seconds: float
    """The policy's time for one env and round."""
    budget: Budget | None = None
    """What `mean_loss` and `mean_accuracy` average over, if not the rounds."""
    accuracy_curve: FloatArray | None = None
    """(B, T + 1) The test accuracy, from before the first round, if `play` tracked it."""

    @property
    def mean_loss(self) -> FloatArray:
        return average_curve(self.loss, vars(self), self.budget)

    @property
    def final_loss(self) -> FloatArray:
        return self.loss[:, -1]

    @property
    def mean_accuracy(self) -> FloatArray:
        if self.accuracy_curve is None:
            raise ValueError("mean_accuracy needs classes, and play(..., track_accuracy=True)")
        return average_curve(self.accuracy_curve, vars(self), self.budget)

    def compute_metrics(self, seeds: Sequence[int], target: Target = NO_TARGET) -> Columns:
        """Each metric of `compare`, with an entry for each of the episodes' `seeds`."""
        return compute_metrics(self.to_columns(seeds), target, self.budget)

    def to_columns(self, seeds: Sequence[int]) -> Columns:
        """The arrays that a comparison stores."""
        return {
            "seed": np.array(seeds),
            "loss": self.loss,
            "energy": self.energy,
            "delay": self.delay,
            "received": np.packbits(self.received, axis=2),
            "fairness": compute_jain_index(self.received.sum(axis=1)),
            "episode_return": self.episode_return,
            "diverged": self.diverged,
            "decision_seconds": np.full(len(seeds), self.decision_seconds),
            "feasible_fraction": self.feasible_fraction,
            "test_rounds": np.tile(self.test_rounds, (len(seeds), 1)),
            **self.test,
            **({} if self.accuracy_curve is None else {"accuracy_curve": self.accuracy_curve}),
        }


def get_adapters(env: VectorEnv[Any, Any, Any]) -> list[SimulatorAdapter]:
    """The unwrapped envs of wfl-gym inside `env`: the native one, or a `SyncVectorEnv`'s."""
    inner: Any = env.unwrapped
    envs: list[Any] = (
        [each.unwrapped for each in inner.envs] if isinstance(inner, SyncVectorEnv) else [inner]
    )
    if not all(isinstance(each, SimulatorAdapter) for each in envs):
        raise ValueError(f"expected a native or synchronous vector env of wfl-gym (got {env})")
    return envs


def list_test_rounds(round_count: int, test_every: int | None) -> IntArray:
    """The rounds, counted from 1, after which `play` evaluates the test set."""
    interval = test_every or round_count
    return np.unique([*range(interval, round_count, interval), round_count])


def play(
    env: VectorEnv[Any, Any, Any],
    policy: Callable[[Any], Any],
    seeds: Sequence[int],
    test_every: int | None = None,
    track_accuracy: bool = False,
) -> Episodes:
    """Play env i of `env` from `seeds[i]` to its end, through any wrappers.

    `policy` maps a batch of observations to a batch of actions. The test set is evaluated after
    the last round, and after every `test_every` rounds. Every model's accuracy is recorded, for
    `mean_accuracy`, with `track_accuracy`, if the env ranks by it, or if every round is tested.
    """
    adapters, num_envs = get_adapters(env), env.num_envs
    scenario = adapters[0].scenario
    horizon, user_count = scenario.rounds, scenario.users
    check_size(
        "parallel episodes × rounds × (users + 160)", num_envs * horizon * (user_count + 160)
    )
    autoreset_mode = env.metadata["autoreset_mode"]
    if autoreset_mode == AutoresetMode.SAME_STEP:
        raise ValueError(
            "play needs each episode's final model, which SAME_STEP autoreset discards"
        )
    test_rounds = list_test_rounds(horizon, 1 if scenario.test_every_round else test_every)
    tested_rounds = set(test_rounds.tolist())
    test: dict[str, FloatArray] = {}
    transitions = [adapter.simulator.state.transition for adapter in adapters]
    feasible = [adapter.simulator.state.radio.links.feasible for adapter in adapters]

    observation, _ = env.reset(seed=list(map(int, seeds)))  # type: ignore[arg-type]
    loss = np.zeros((horizon + 1, num_envs))
    energy, delay, rewards, feasible_counts = np.zeros((4, horizon, num_envs))
    received = np.zeros((horizon, num_envs, user_count), bool)
    loss[0] = np.concatenate([transition.loss for transition in transitions])
    track_accuracy |= scenario.rank_by == "mean_accuracy" or len(test_rounds) == horizon
    track_accuracy &= bool(adapters[0].simulator.population.class_count)
    accuracy = np.zeros_like(loss)
    if track_accuracy:
        accuracy[0] = _evaluate_accuracy(adapters, {}, np.ones(num_envs, bool))
    lengths, diverged = np.full(num_envs, horizon), np.zeros(num_envs, bool)
    is_running, decision_times = np.ones(num_envs, bool), []
    is_static = not (adapters[0].simulator.radio.is_dynamic or scenario.is_asynchronous)
    for index in range(horizon):
        if index == 0 or not is_static:
            feasible_count = np.concatenate(feasible).any(axis=2).sum(axis=1)
        start = time.perf_counter()
        actions = policy(observation)
        decision_times.append(time.perf_counter() - start)
        _forward_selection_probabilities(policy, adapters)
        observation, rewards[index], terminated, truncated, infos = env.step(actions)
        loss[index + 1], energy[index], delay[index] = (
            infos["loss"],
            infos["energy"],
            infos["delay"],
        )
        received[index], feasible_counts[index] = infos["received"], feasible_count
        is_done = terminated | truncated
        is_ending = is_done & is_running
        is_tested = is_running if index + 1 in tested_rounds else is_ending
        if track_accuracy and (is_untested := is_running & ~is_tested).any():
            accuracy[index + 1, is_untested] = _evaluate_accuracy(adapters, infos, is_untested)
        if is_tested.any():
            first_column = np.searchsorted(test_rounds, index + 1)
            for key, values in _evaluate_test_set(adapters, infos, is_tested).items():
                scores = test.setdefault(key, np.zeros((num_envs, len(test_rounds))))
                scores[is_tested, first_column:] = values[:, None]
            if track_accuracy:
                accuracy[index + 1, is_tested] = test["accuracy"][is_tested, first_column]
            lengths[is_ending], diverged[is_ending] = index + 1, infos["diverged"][is_ending]
            is_running &= ~is_done
            if not is_running.any():
                break
        if autoreset_mode == AutoresetMode.DISABLED and is_done.any():
            observation, _ = env.reset(options={"reset_mask": is_done})

    # An env that ended early has since begun another episode, which is discarded.
    is_played = np.arange(horizon) < lengths[:, None]
    model_indices = np.minimum(np.arange(horizon + 1), lengths[:, None])
    return Episodes(
        loss=np.take_along_axis(loss.T, model_indices, 1),
        energy=np.ascontiguousarray(energy.T * is_played),
        delay=np.ascontiguousarray(delay.T * is_played),
        received=np.ascontiguousarray(received.swapaxes(0, 1) & is_played[:, :, None]),
        episode_return=np.ascontiguousarray(rewards.T * is_played).sum(axis=1),
        diverged=diverged,
        feasible_fraction=(feasible_counts.T * is_played).sum(axis=1) / (lengths * user_count),
        test=test,
        test_rounds=test_rounds,
        # The first decision may load or compile code, so it counts only if it is the only one.
        decision_seconds=float(np.mean(decision_times[1:] or decision_times)) / num_envs,
        budget=get_budget(scenario),
        accuracy_curve=np.take_along_axis(accuracy.T, model_indices, 1) if track_accuracy else None,
    )


def _forward_selection_probabilities(policy: Any, adapters: list[SimulatorAdapter]) -> None:
    probabilities = getattr(policy, "selection_probabilities", None)
    if probabilities is not None:
        parts = np.split(np.atleast_2d(probabilities), len(adapters))
        for adapter, part in zip(adapters, parts, strict=True):
            adapter.set_selection_probabilities(part)


def _evaluate_accuracy(
    adapters: list[SimulatorAdapter], infos: dict[str, Any], mask: BoolArray
) -> FloatArray:
    trainers = [adapter.simulator.engine for adapter in adapters]
    return _collect_scores(trainers, infos, mask)["accuracy"]


def _evaluate_test_set(
    adapters: list[SimulatorAdapter], infos: dict[str, Any], mask: BoolArray
) -> dict[str, FloatArray]:
    scores = _collect_scores([adapter.simulator for adapter in adapters], infos, mask)
    if "user_accuracy" in scores:
        scores |= summarize_user_accuracy(scores["user_accuracy"])
    return scores


def _collect_scores(
    evaluators: list[Any], infos: dict[str, Any], mask: BoolArray
) -> dict[str, FloatArray]:
    """The test scores of the envs in `mask`: those in `infos`, or else from `evaluators`."""
    if infos.get("_test_loss", ~mask)[mask].all():
        return {key: infos[key][mask] for key in TEST_KEYS if key in infos}
    scores = [
        evaluator.evaluate_test_set(np.flatnonzero(part))
        for evaluator, part in zip(evaluators, np.split(mask, len(evaluators)), strict=True)
        if part.any()
    ]
    return {key: np.concatenate([each[key] for each in scores]) for key in scores[0]}
