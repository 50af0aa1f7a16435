"""The metrics of episodes, and the order in which a metric ranks policies."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from wfl_gym.scenario import Scenario
from wfl_gym.scenario.algorithm import compute_budget_progress
from wfl_gym.utils.arrays import Array, BoolArray, FloatArray, IntArray

Columns = dict[str, Array]  # arrays with a row for each seed

USER_METRICS = ("user_accuracy", "worst_user_accuracy")  # of the personal models
TEST_KEYS = ("test_loss", "accuracy", *USER_METRICS)
ACCURACY_METRICS = ("mean_accuracy", "accuracy", *USER_METRICS)
TARGET_METRICS = ("rounds_to_target", "seconds_to_target", "joules_to_target")
MAXIMIZED_METRICS = (*ACCURACY_METRICS, "fairness", "episode_return", "packets_received")
_UNREACHED_COST = 1e15  # above any rounds, seconds or joules


class Budget(NamedTuple):
    """The limits on an episode's seconds and joules, of which at least one is set."""

    time_limit: float | None
    total_energy_limit: float | None = None


class Target(NamedTuple):
    """An episode reaches the target in the first round that meets all the given parts."""

    loss: float | FloatArray | None = None  # one value, or (seeds, 1)
    accuracy: float | None = None

    @property
    def is_set(self) -> bool:
        return self.loss is not None or self.accuracy is not None


NO_TARGET = Target()


def get_budget(scenario: Scenario) -> Budget | None:
    """None if only `rounds` limits the episode."""
    budget = Budget(scenario.time_limit, scenario.total_energy_limit)
    return budget if any(budget) else None


def average_curve(
    curve: FloatArray, costs: Mapping[str, FloatArray], budget: Budget | None
) -> FloatArray:
    """(B,) The average of `curve` (B, T + 1) over `budget`, or without one over rounds 1 to T.

    Each model's value is held until the round that replaces it ends, and the last one until the
    budget is spent. `costs` has each round's `delay` and `energy` (B, T).
    """
    if budget is None:
        return curve[:, 1:].mean(axis=1)
    clock, energy = (costs[key].cumsum(axis=1) for key in ("delay", "energy"))
    progress = np.asarray(compute_budget_progress(budget, clock, energy))  # type: ignore[arg-type]
    return (curve * np.diff(progress, prepend=0, append=1)).sum(axis=1)


def sample_curve(curve: FloatArray, cost: FloatArray, totals: FloatArray) -> FloatArray:
    """(B, len(totals)) The value of `curve` (B, T + 1) when the sum of `cost` (B, T) is each of
    `totals`: that of the last round that has ended."""
    rounds = [np.searchsorted(ends, totals, side="right") for ends in cost.cumsum(axis=1)]
    return np.take_along_axis(curve, np.array(rounds), axis=1)


def compute_default_target(loss: FloatArray, delay: FloatArray, budget: Budget | None) -> Target:
    """The `loss` of `all-users`, which spends no energy, halfway through its time or rounds."""
    if budget is None or budget.time_limit is None:
        return Target(loss[:, loss.shape[1] // 2, None])
    return Target(sample_curve(loss, delay, np.array([budget.time_limit / 2])))


def compute_jain_index(counts: Array) -> FloatArray:
    """(Σx)² / (U·Σx²) along the last axis: 1 if all are equal, 1/U if one is nonzero, 0 if none."""
    counts = counts.astype(float)
    return counts.sum(axis=-1) ** 2 / np.maximum(counts.shape[-1] * (counts**2).sum(axis=-1), 1)


def summarize_user_accuracy(accuracy: FloatArray) -> Columns:
    """The `USER_METRICS` of `accuracy` (B, U): the mean of all users, and of the worst ⌈U/10⌉."""
    worst = np.sort(accuracy, axis=1)[:, : -(-accuracy.shape[1] // 10)]
    return dict(zip(USER_METRICS, (accuracy.mean(axis=1), worst.mean(axis=1)), strict=True))


def get_test_rounds(columns: Columns) -> IntArray:
    """The round, from 1, after which each column of `test_loss` and `accuracy` was measured."""
    if "test_rounds" in columns:
        return columns["test_rounds"][0]
    # Release 0.1.0 tested after every round, or only after the last.
    return np.arange(columns["loss"].shape[1])[-columns["test_loss"].shape[1] :]


def get_costs(columns: Columns, is_oracle: bool, budget: Budget | None) -> Columns:
    """Each round's `seconds` and `energy`. An oracle has only seconds, under a time limit."""
    if not is_oracle:
        return {"energy": columns["energy"], "seconds": columns["delay"]}
    return {"seconds": columns["delay"]} if budget and budget.time_limit else {}


def compute_metrics(
    columns: Columns, target: Target, budget: Budget | None, is_oracle: bool = False
) -> Columns:
    """Each metric, with an entry for each seed. An oracle has no links and no decisions."""
    loss, costs = columns["loss"], get_costs(columns, is_oracle, budget)
    metrics = {"seed": columns["seed"], "final_loss": loss[:, -1]}
    metrics["mean_loss"] = average_curve(loss, columns, budget)
    metrics |= {key: columns[key][:, -1] for key in TEST_KEYS if key in columns}
    if "accuracy_curve" in columns:
        metrics["mean_accuracy"] = average_curve(columns["accuracy_curve"], columns, budget)
    metrics |= {name: cost.sum(axis=1) for name, cost in costs.items()}
    if not is_oracle:
        metrics |= {key: columns[key] for key in ("decision_seconds", "feasible_fraction")}
        metrics["packets_received"] = np.bitwise_count(columns["received"]).sum((1, 2), dtype=int)
    metrics |= {key: columns[key] for key in ("fairness", "episode_return", "diverged")}
    if target.is_set:
        is_met = _find_rounds_at_target(columns, target)
        metrics["reached_target"] = reached = np.asarray(is_met.any(axis=1))
        is_needed = np.arange(loss.shape[1] - 1) < is_met.argmax(axis=1)[:, None]
        units = {"rounds": 1, "seconds": costs.get("seconds"), "joules": costs.get("energy")}
        for unit, cost in units.items():
            if cost is not None:
                total = (cost * is_needed).sum(axis=1)
                metrics[f"{unit}_to_target"] = np.where(reached, total, np.inf)
    return metrics


def validate_metric(rank_by: str, target: Target, class_count: int | None) -> None:
    """Raise a `ValueError` if `rank_by` or `target` needs classes that the dataset lacks."""
    if not class_count and (target.accuracy or rank_by in ACCURACY_METRICS):
        name = "target_accuracy" if target.accuracy else f"rank_by={rank_by}"
        raise ValueError(f"{name} needs a classification task")


def aggregate_metric(metrics: Columns, name: str) -> float:
    """The mean over the episodes, or the median of a cost to the target, which may be infinite."""
    return float(np.median(metrics[name]) if name in TARGET_METRICS else metrics[name].mean())


def compute_ranking_cost(metrics: Columns, rank_by: str) -> float:
    """A finite number that is lower for a better policy.

    Policies whose median never reaches the target come last: in the order of the number of
    episodes that do, and then of the mean loss.
    """
    value = aggregate_metric(metrics, rank_by)
    if np.isinf(value):
        is_unreached, loss = ~metrics["reached_target"], metrics["mean_loss"].mean()
        return float(_UNREACHED_COST * (is_unreached.sum() + loss / (1 + loss)))
    return -value if rank_by in MAXIMIZED_METRICS else value


def subtract_costs(costs: FloatArray, other_costs: FloatArray) -> FloatArray:
    """`costs` − `other_costs`, which is 0 where neither episode reaches the target."""
    with np.errstate(invalid="ignore"):
        return np.where(costs == other_costs, 0.0, costs - other_costs)


def _find_rounds_at_target(columns: Columns, target: Target) -> BoolArray:
    """(seeds, T + 1). An episode that diverged meets no target, whatever happened before."""
    is_met = np.tile(~columns["diverged"][:, None], columns["loss"].shape[1])
    if target.loss is not None:
        is_met &= columns["loss"] <= target.loss
    if target.accuracy is not None:
        is_accurate = np.zeros_like(is_met)
        if "accuracy_curve" in columns:
            is_accurate[:, 1:] = columns["accuracy_curve"][:, 1:] >= target.accuracy
        else:
            is_accurate[:, get_test_rounds(columns)] = columns["accuracy"] >= target.accuracy
        is_met &= is_accurate
    return is_met
