"""The results of one sweep point."""

import functools
from dataclasses import dataclass

import numpy as np

from wfl_experiments import statistics
from wfl_experiments.comparison.columns import concatenate_parts
from wfl_experiments.comparison.store import Parts, Record
from wfl_experiments.policies.base import ALL_USERS, LOOK_AHEAD, Role
from wfl_experiments.statistics import Estimate
from wfl_gym.metrics import (
    TARGET_METRICS,
    USER_METRICS,
    Budget,
    Columns,
    Target,
    compute_default_target,
    compute_metrics,
    compute_ranking_cost,
)
from wfl_gym.utils.arrays import Array

AVERAGED_METRICS = (
    "final_loss",
    "mean_loss",
    "test_loss",
    "accuracy",
    "mean_accuracy",
    *USER_METRICS,
    "energy",
    "seconds",
    "fairness",
    "episode_return",
    "decision_seconds",
    "feasible_fraction",
    "packets_received",
)
PAIRED_METRICS = ("mean_loss", "final_loss", "accuracy", "mean_accuracy", *USER_METRICS)
# Release 0.1.0 recorded no roles.
_DEFAULT_ROLES = {ALL_USERS: "oracle", LOOK_AHEAD: "privileged"}


@dataclass
class Summary:
    """One policy's statistics at one sweep point.

    Attributes:
        policy: The name of the policy, or of the group of training runs.
        run_count: The number of training runs.
        means: The mean of each metric.
        differences: The paired difference from the reference, in the losses, the accuracies and
            the ranking's metric: its mean, or its median for a cost to the target.
        gap_closed: The fraction of the mean-loss gap from the reference to `all-users`.
        interquartile_mean: Of the mean loss, if any policy here has several training runs.
        to_target: The median rounds, seconds and joules to the target, or infinity.
        target_estimates: The same medians with their intervals.
        reached_target: The number of episodes that reached the target.
        diverged: The number of episodes that diverged.
    """

    policy: str
    run_count: int
    means: dict[str, Estimate]
    differences: dict[str, Estimate]
    gap_closed: Estimate | None
    interquartile_mean: Estimate | None
    to_target: dict[str, float]
    target_estimates: dict[str, Estimate]
    reached_target: int
    diverged: int


class PointResults:
    """One env at one combination of the grid's values. `point[policy]` is a `Summary`.

    Attributes:
        record: The point's entry in `run.json`.
        rank_by: The metric that orders `ranking`.
        budget: What `mean_loss` averages over. Releases before 0.3.0 always used the rounds.
        curves: By policy or training run, `loss` (seeds, T + 1), `energy` in joules and `delay` in
            seconds (seeds, T), and `accuracy` (seeds, tests) after the rounds `test_rounds`.
        rows: The keys of `curves` in each row of the tables.
        series: The row that each line of a sweep has at this point.
    """

    def __init__(self, run: Record, index: int, parts: Parts) -> None:
        self.record = record = run["cells"][index]
        self.env: str = record["env"]
        self.title = f"{self.env} {record['variant']}".strip()
        self.reference: str = record["reference"]
        self.seeds: int = run["seeds"]
        self.sample_actions: bool = run.get("sample_actions", False)
        self.target = Target(run["target_loss"], run.get("target_accuracy"))
        self.rank_by: str = record["settings"].get("rank_by", "mean_loss")
        self.budget = Budget(*record["budget"]) if record.get("budget") else None
        self.curves: dict[str, Columns] = {
            name: concatenate_parts(parts[index, name])
            for name in record["policies"]
            if parts.get((index, name))
        }
        groups = record.get("groups", {})
        self.series: dict[str, str] = record.get("series", {n: n for n in record["policies"]})
        self.rows: dict[str, list[str]] = {r: groups.get(r, [r]) for r in self.series.values()}
        finished = {name for name, c in self.curves.items() if len(c["seed"]) == self.seeds}
        self.complete_rows = [row for row, runs in self.rows.items() if finished.issuperset(runs)]

    def __getitem__(self, policy: str) -> Summary:
        summaries = {summary.policy: summary for summary in self.ranking}
        return summaries[self.series.get(policy, policy)]

    def get_role(self, row: str) -> Role | None:
        """The row's role: "oracle" if it uses no radio, "privileged" if it read the simulator."""
        runs, roles = self.rows.get(row, [row]), self.record.get("roles", _DEFAULT_ROLES)
        if any(self.curves[run]["privileged"].any() for run in runs if run in self.curves):
            return "privileged"
        return next((roles[run] for run in runs if run in roles), None)

    @functools.cached_property
    def metrics(self) -> dict[str, Columns]:
        """By policy or training run, each metric with an entry for each seed."""
        return {
            name: compute_metrics(
                c, self._get_target(c), self.budget, self.get_role(name) == "oracle"
            )
            for name, c in self.curves.items()
        }

    @functools.cached_property
    def ranking(self) -> list[Summary]:
        """The rows that finished every seed, best first by `rank_by`."""
        return [*map(self._summarize_row, sorted(self.complete_rows, key=self.compute_cost))]

    def compute_cost(self, row: str) -> float:
        """Lower for a better row, and infinite for an oracle that lacks the metric `rank_by`."""
        metrics = self.stack_metrics(row)
        return compute_ranking_cost(metrics, self.rank_by) if self.rank_by in metrics else np.inf

    def stack_metrics(self, row: str) -> dict[str, Array]:
        """Each metric of a complete row, with shape (runs, seeds)."""
        runs = [self.metrics[run] for run in self.rows[row]]
        keys = [key for key in runs[0] if all(key in run for run in runs)]
        return {key: np.stack([run[key] for run in runs]) for key in keys}

    def _get_target(self, columns: Columns) -> Target:
        if self.target.is_set or ALL_USERS not in self.complete_rows:
            return self.target
        oracle = self.curves[ALL_USERS]
        rows = np.searchsorted(oracle["seed"], columns["seed"])
        return compute_default_target(oracle["loss"][rows], oracle["delay"][rows], self.budget)

    def _summarize_row(self, row: str) -> Summary:
        metrics, gap_closed, interquartile_mean = self.stack_metrics(row), None, None
        differences: dict[str, Estimate] = {}
        if self.reference in self.complete_rows and row != self.reference:
            reference = self.stack_metrics(self.reference)
            differences = {
                key: (
                    statistics.estimate_median_difference
                    if key in TARGET_METRICS
                    else statistics.estimate_difference
                )(metrics[key], reference[key])
                for key in (*PAIRED_METRICS, self.rank_by, *TARGET_METRICS)
                if key in metrics and key in reference
            }
            if ALL_USERS in self.complete_rows and self.get_role(row) != "oracle":
                losses = (m["mean_loss"] for m in (metrics, reference, self.metrics[ALL_USERS]))
                gap_closed = statistics.estimate_gap_closed(*losses)
        if self.record.get("groups"):
            interquartile_mean = statistics.estimate_interquartile_mean(metrics["mean_loss"])
        known = [k for k in AVERAGED_METRICS if k in metrics and not np.isnan(metrics[k]).any()]
        medians = {
            k: statistics.estimate_median_cost(metrics[k]) for k in TARGET_METRICS if k in metrics
        }
        return Summary(
            policy=row,
            run_count=len(self.rows[row]),
            means={key: statistics.mean(metrics[key]) for key in known},
            differences=differences,
            gap_closed=gap_closed,
            interquartile_mean=interquartile_mean,
            to_target={key: median.value for key, median in medians.items()},
            target_estimates=medians,
            reached_target=int(np.sum(metrics.get("reached_target", 0))),
            diverged=int(metrics["diverged"].sum()),
        )
