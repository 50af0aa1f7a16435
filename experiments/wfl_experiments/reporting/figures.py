"""The figures of a comparison."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from wfl_experiments.analysis.frames import compute_cost_curve
from wfl_experiments.analysis.point_results import PointResults
from wfl_experiments.policies.base import ALL_USERS
from wfl_experiments.reporting import style
from wfl_experiments.reporting.charts import Line, LineChart
from wfl_experiments.reporting.legends import shorten_label
from wfl_experiments.reporting.selection import PolicySelection

AXIS_LABELS = {
    "round": "Round",
    "seconds": "Time (s)",
    "energy": "Energy (J)",
    "loss": "Training loss",
    "mean_loss": "Mean training loss",
    "test_loss": "Test loss",
    "accuracy": "Test accuracy (%)",
    "mean_accuracy": "Mean test accuracy (%)",
    "blocks": "Resource blocks",
}


class SweepSlice(NamedTuple):
    """The points along `key`, with the env and the other grid values that `title` names."""

    key: str
    title: str
    points: list[PointResults]


def get_series_style(selection: PolicySelection, series: str) -> dict[str, Any]:
    """A policy's colour, marker and dashes, whichever others are selected."""
    if series == ALL_USERS:
        return style.ORACLE_STYLE
    return style.get_line_style([s for s in selection.all_series if s != ALL_USERS].index(series))


def build_curve_chart(
    point: PointResults,
    curves: dict[str, pd.DataFrame],
    selection: PolicySelection,
    x_name: str,
    y_name: str,
) -> LineChart | None:
    """`loss` or `accuracy` against `round`, `seconds` or `energy`."""
    interval = ["low", "high"] if y_name == "loss" else [f"{y_name}_low", f"{y_name}_high"]
    lines: dict[str, Line] = {}
    for series, row in selection.select_series(point).items():
        if y_name in curves[row] and row not in lines:
            if x_name == "round":
                values = curves[row][[x_name, y_name, *interval]].dropna(subset=y_name)
                values.columns = ["x", "y", "low", "high"]
            else:
                values = compute_cost_curve(point, row, x_name, y_name)
            label = selection.get_label(point, row)
            lines[row] = Line(label, get_series_style(selection, series), values)
    if not lines:
        return None
    labels = AXIS_LABELS[x_name], AXIS_LABELS[y_name]
    return LineChart([*lines.values()], x_name, y_name, *labels, is_logarithmic=y_name == "loss")


def slice_sweep(points: Sequence[PointResults]) -> Iterator[SweepSlice]:
    is_one_env = len({point.env for point in points}) == 1
    keys = [
        k for k in points[0].record["point"] if len({str(p.record["point"][k]) for p in points}) > 1
    ]
    for key in keys:
        slices: dict[str, list[PointResults]] = {}
        for point in points:
            fixed = [f"{k}={point.record['point'][k]}" for k in keys if k != key]
            slices.setdefault(" ".join([point.env] * (not is_one_env) + fixed), []).append(point)
        yield from (SweepSlice(key, title, members) for title, members in slices.items())


def build_sweep_chart(
    sweep: SweepSlice, selection: PolicySelection, metric: str
) -> LineChart | None:
    """The mean of `metric` against the swept value."""
    x_values = [point.record["point"][sweep.key] for point in sweep.points]
    is_numeric = all(type(value) in (int, float) for value in x_values)
    rows: dict[str, list[tuple[Any, ...]]] = {}
    for x, point in zip(x_values, sweep.points, strict=True):
        for series, row in selection.select_series(point).items():
            if estimate := point[row].means.get(metric):
                rows.setdefault(series, []).append((x if is_numeric else str(x), *estimate))
    lines = [
        Line(
            selection.get_series_label(sweep.points, series),
            get_series_style(selection, series),
            pd.DataFrame(sorted(values) if is_numeric else values, None, ["x", "y", "low", "high"]),
        )
        for series, values in rows.items()
    ]
    if not lines:
        return None
    x_label = (
        AXIS_LABELS["blocks"] if sweep.key == "blocks" else sweep.key.replace("_", " ").capitalize()
    )
    is_logarithmic = metric == "mean_loss"
    return LineChart(lines, sweep.key, metric, x_label, AXIS_LABELS[metric], True, is_logarithmic)


def draw_received_packets(point: PointResults, selection: PolicySelection) -> Figure:
    """A mark for each packet that was received on the first seed."""
    rows = dict.fromkeys(selection.select_series(point).values())
    shown = [row for row in rows if point.get_role(row) != "oracle"]
    row_count = max(math.ceil(len(shown) / 2), 1)
    figure = Figure(figsize=(style.COLUMN_WIDTH, 0.3 + 0.95 * row_count))
    for index, row in enumerate(shown):
        axes = figure.add_subplot(row_count, 2, index + 1)
        bits = point.curves[point.rows[row][0]]["received"][0]
        received = np.unpackbits(bits, axis=1, count=point.record["settings"]["users"])
        axes.imshow(
            received.T,
            "Greys",
            aspect="auto",
            interpolation="nearest" if max(received.shape) <= 300 else "auto",
            vmin=0,
            vmax=1.25,
            origin="lower",
        )
        axes.set_title(shorten_label(selection.get_label(point, row), 28), pad=2)
        axes.locator_params(integer=True, nbins=3)
        axes.grid(False)
    figure.supxlabel("Round")
    figure.supylabel("User")
    return figure
