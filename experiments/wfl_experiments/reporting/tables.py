"""The statistics of a comparison as tables of text."""

import math
from collections.abc import Sequence

import pandas as pd

from wfl_experiments.analysis.point_results import PointResults, Summary
from wfl_experiments.reporting.formats import MISSING, Table
from wfl_experiments.reporting.selection import PolicySelection
from wfl_experiments.statistics import Estimate
from wfl_gym.metrics import ACCURACY_METRICS, get_test_rounds

MAX_SUMMARY_COLUMNS = 8


def build_ranking_table(
    point: PointResults, selection: PolicySelection, compact: bool = False
) -> Table:
    """`compact` keeps only the ranking metric's paired difference and its interval, to fit a
    terminal."""
    loss_spec, with_intervals = f".{_count_decimals(point)}f", not compact

    def format_metric(summary: Summary, metric: str) -> dict[str, str | None]:
        name, spec = _get_column_name(metric), _get_format_spec(point, metric)
        estimate = (summary.means | summary.target_estimates).get(metric)
        is_paired = metric == point.rank_by or not compact
        difference = summary.differences.get(metric) if is_paired else None
        return {
            name: format_estimate(estimate, spec, with_intervals),
            f"Δ {name}": format_estimate(difference, "+" + spec),
        }

    def build_row(summary: Summary) -> dict[str, str | None]:
        means, is_loss_shown = summary.means, point.rank_by == "mean_loss" or not compact
        gap_closed = summary.gap_closed if is_loss_shown else None
        interquartile_mean = summary.interquartile_mean if is_loss_shown else None
        return {
            "policy": selection.get_label(point, summary.policy),
            "runs": str(summary.run_count) if summary.run_count > 1 else None,
            **format_metric(summary, point.rank_by),
            **format_metric(summary, "mean_loss"),
            "IQM": format_estimate(interquartile_mean, loss_spec, with_intervals),
            "gap closed": format_estimate(gap_closed, ".0%", with_intervals),
            **format_metric(summary, "final_loss"),
            **format_metric(summary, "accuracy"),
            **format_metric(summary, "user_accuracy"),
            **format_metric(summary, "worst_user_accuracy"),
            "energy (J)": format_estimate(means.get("energy"), "#.3g", with_intervals),
            "feasible": format_estimate(means.get("feasible_fraction"), ".0%", False),
            "packets": format_estimate(means.get("packets_received"), ",.0f", False),
            "diverged": str(summary.diverged) if summary.diverged else None,
        }

    settings = point.record["settings"]
    conditions = [point.title, f"reports {settings['reports']}"]
    if extra_observations := settings.get("extra_observations"):
        conditions.append(f"extra observations {' and '.join(extra_observations)}")
    if wrappers := point.record.get("wrappers"):
        conditions.append(f"wrappers {' and '.join(wrappers)}")
    conditions += ["sampled actions"] * point.sample_actions + [f"{point.seeds} seeds"]
    caption = (
        f"{', '.join(conditions)}. Δ is paired, from {selection.get_label(point, point.reference)};"
        " brackets are 95% intervals. Feasible: users with a feasible link. Packets: received in "
        "an episode."
    )
    if any("user_accuracy" in summary.means for summary in point.ranking):
        caption += " User accuracy: the personal models' mean, over all users or the worst tenth."
    if point.rank_by != "mean_loss":
        caption += f" Ranked by {_get_column_name(point.rank_by)}."
    if point.budget:
        names = [
            name for name, limit in zip(("time", "energy"), point.budget, strict=True) if limit
        ]
        caption += f" Means are over the budget of {' and '.join(names)}."
    elif settings.get("time_limit"):
        caption += " Mean loss is over rounds, as before 0.3.0."
    caption = " ".join([caption, *point.record.get("notes", ())])
    return build_table(caption, [build_row(s) for s in selection.select_ranking(point)])


def build_cost_table(point: PointResults, selection: PolicySelection) -> Table:
    def build_row(summary: Summary) -> dict[str, str | None]:
        reached = f"{summary.reached_target}/{point.seeds * summary.run_count}"
        row = {
            "policy": selection.get_label(point, summary.policy),
            "reached": reached if summary.to_target else None,
        }
        for unit in ("rounds", "seconds", "joules"):
            metric = f"{unit}_to_target"
            row[unit] = format_estimate(summary.target_estimates.get(metric), ".4g")
            row[f"Δ {unit}"] = format_estimate(summary.differences.get(metric), "+.4g")
        decision = summary.means.get("decision_seconds")
        return row | {
            "fairness": format_estimate(summary.means["fairness"], ".2f"),
            "return": format_estimate(summary.means["episode_return"], return_spec),
            "decision (µs)": f"{1e6 * decision.value:,.1f}" if decision else None,
        }

    return_spec, (loss, accuracy) = f".{_count_decimals(point)}f", point.target
    targets = [f"a training loss of {loss}"] if loss else []
    targets += [f"a test accuracy of {100 * accuracy:g}%"] if accuracy else []
    caption = (
        f"{point.title}: medians to {' and '.join(targets) or 'the halfway loss of all-users'}, "
        "where an episode that never reaches it counts as infinite. Δ is the median of the paired "
        f"differences from {selection.get_label(point, point.reference)}. Fairness is Jain's index "
        "of the packets received from each user."
    )
    intervals = [get_test_rounds(c)[0] for c in point.curves.values() if "accuracy_curve" not in c]
    if accuracy and max(intervals, default=1) > 1:
        caption += f" Accuracy was tested only every {max(intervals)} rounds."
    return build_table(caption, [build_row(s) for s in selection.select_ranking(point)])


def build_sweep_table(points: Sequence[PointResults], selection: PolicySelection) -> Table:
    """Each policy's rank, and the metric that it is ranked by, across the sweep."""
    is_one_env = len({point.env for point in points}) == 1
    costs = {}
    is_ranked: dict[str, bool] = {}
    for point in points:
        series = selection.select_series(point)
        title = point.record["variant"] if is_one_env else point.title
        costs[title] = {key: point.compute_cost(row) for key, row in series.items()}
        is_ranked |= {key: point.get_role(row) is None for key, row in series.items()}
    frame = pd.DataFrame(costs)
    ranks = frame[[is_ranked[key] for key in frame.index]].rank(method="min")
    rows = []
    for key in [*ranks.mean(axis=1).sort_values().index, *frame.index.difference(ranks.index)]:
        row: dict[str, str | None] = {"policy": selection.get_series_label(points, key)}
        if is_ranked[key]:
            row["mean rank"] = f"{ranks.loc[key].mean():.1f}"
            row["first at"] = f"{(ranks.loc[key] == 1).sum()}/{ranks.loc[key].count()}"
        if len(points) <= MAX_SUMMARY_COLUMNS:
            for point, (title, cost) in zip(points, frame.loc[key].items(), strict=True):
                row[title] = None
                if math.isfinite(cost):
                    estimate = (point[key].means | point[key].target_estimates)[point.rank_by]
                    spec = _get_format_spec(point, point.rank_by)
                    row[title] = format_estimate(estimate, spec, False)
        rows.append(row)
    metrics = " or ".join(dict.fromkeys(_get_column_name(point.rank_by) for point in points))
    caption = (
        f"The {metrics} across the {len(points)} sweep points, over {points[0].seeds} seeds. "
        "Oracle and privileged policies are not ranked."
    )
    return build_table(caption, rows)


def format_estimate(estimate: Estimate | None, spec: str, with_interval: bool = True) -> str | None:
    if not estimate:
        return None
    text = format(estimate if with_interval else estimate.value, spec)
    return text if spec[0] == "+" else text.replace("inf", "never")


def _get_column_name(metric: str) -> str:
    names = {
        "energy": "energy (J)",
        "packets_received": "packets",
        "worst_user_accuracy": "worst tenth",
    }
    return names.get(metric, metric.replace("_", " "))


def _get_format_spec(point: PointResults, metric: str) -> str:
    if metric.endswith("loss"):
        return f".{_count_decimals(point)}f"
    return ".1%" if metric in ACCURACY_METRICS else ".4g"


def build_table(caption: str, rows: list[dict[str, str | None]]) -> Table:
    """Omits the columns that are empty in every row."""
    return Table(caption, pd.DataFrame(rows).dropna(axis=1, how="all").fillna(MISSING))


def _count_decimals(point: PointResults) -> int:
    """The number of decimals that distinguishes the policies' losses."""
    losses = [summary.means["mean_loss"].value for summary in point.ranking] or [1.0]
    return max(3, 1 - math.floor(math.log10(max(max(losses) - min(losses), 1e-5))))
