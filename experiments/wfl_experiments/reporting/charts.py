"""Line charts with intervals, and their numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from wfl_experiments.reporting import style
from wfl_experiments.reporting.formats import encode_csv
from wfl_experiments.reporting.legends import count_columns, shorten_label, shorten_labels
from wfl_gym.utils.files import write_atomically

MARKERS_PER_CURVE = 6
_MAX_UNCROWDED_LINES = 6
_LEADER_COUNT = 5
_MAX_DETAIL_FRACTION = 0.4  # of the y range: a larger detail would magnify too little
_PLOT_HEIGHT, _LEGEND_ROW_HEIGHT = 2.35, 0.14  # inches

Limits = tuple[float, float]


class Line(NamedTuple):
    """`values` has the columns `x`, `y`, `low` and `high`. An `x` of NaN draws a level."""

    label: str
    style: dict[str, Any]
    values: pd.DataFrame


@dataclass
class LineChart:
    """`x_name` and `y_name` head the CSV's columns. A sweep's `x` may be numbers or names."""

    lines: list[Line]
    x_name: str
    y_name: str
    x_label: str
    y_label: str
    is_sweep: bool = False
    is_logarithmic: bool = False
    title: str = ""

    def to_frame(self) -> pd.DataFrame:
        columns = ["policy", "x", "y", "low", "high"]
        frame = pd.concat([line.values.assign(policy=line.label)[columns] for line in self.lines])
        return frame.rename(columns={"x": self.x_name, "y": self.y_name})

    def draw_figure(self) -> Figure:
        labels = shorten_labels([line.label for line in self.lines])
        column_count = count_columns(labels)
        text_rows = math.ceil(len(labels) / column_count) + len(self.title.splitlines())
        figure = Figure(figsize=(style.COLUMN_WIDTH, _PLOT_HEIGHT + _LEGEND_ROW_HEIGHT * text_rows))
        if detail := self.find_detail():
            axes, detail_axes = figure.subplots(1, 2, width_ratios=(4, 3))
            self._draw_detail(detail_axes, detail)
            (left, right), (bottom, top) = detail
            box = Rectangle((left, bottom), right - left, top - bottom, fill=False, zorder=3)
            axes.add_artist(box).set_linewidth(0.5)
        else:
            axes = figure.subplots()
        band_alpha = 0.13 if len(self.lines) <= _MAX_UNCROWDED_LINES else 0.06
        handles = [self._draw_line(axes, index, band_alpha) for index in range(len(self.lines))]
        axes.set(xlabel=self.x_label, ylabel=self.y_label, title=self.title)
        self._set_x_ticks(axes)
        self._set_y_ticks(axes)
        figure.legend(handles, labels, loc="outside lower center", ncols=column_count)
        return figure

    def find_detail(self) -> tuple[Limits, Limits] | None:
        """The x and y limits around the leading learning curves' last quarter, if a chart has many
        curves and those are close together."""
        if self.is_sweep or self.y_name not in ("loss", "accuracy"):
            return None
        curves = [line.values.dropna(subset=["x", "y"]) for line in self.lines]
        policies = [
            curve
            for curve, line in zip(curves, self.lines, strict=True)
            if len(curve) > 1 and line.style != style.ORACLE_STYLE
        ]
        if len(policies) < _MAX_UNCROWDED_LINES:
            return None
        policies.sort(key=lambda curve: curve["y"].iloc[-1], reverse=self.y_name == "accuracy")
        leaders = pd.concat(policies[:_LEADER_COUNT])
        x_limits = leaders["x"].max() * 3 / 4, leaders["x"].max()
        tail, whole = leaders["y"][leaders["x"].to_numpy() >= x_limits[0]], pd.concat(curves)["y"]
        scale = np.log if self.is_logarithmic and whole.min() > 0 else np.asarray
        if not 0 < np.ptp(scale(tail)) < _MAX_DETAIL_FRACTION * np.ptp(scale(whole)):
            return None
        margin = 0.05 * np.ptp(tail)
        return x_limits, (max(tail.min() - margin, tail.min() / 2), tail.max() + margin)

    def _draw_detail(self, axes: Any, limits: tuple[Limits, Limits]) -> None:
        for index in range(len(self.lines)):
            self._draw_line(axes, index, band_alpha=0, marker_count=2 * MARKERS_PER_CURVE)
        axes.set(xlim=limits[0], ylim=limits[1], xlabel=self.x_label)
        axes.locator_params(axis="x", nbins=3, integer=self.x_name == "round")
        self._set_y_ticks(axes, max_linear_ratio=3)

    def _set_y_ticks(self, axes: Any, max_linear_ratio: float = 1.5) -> None:
        if self.y_name.endswith("accuracy"):
            axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:.4g}")
        if self.is_logarithmic:
            _set_log_scale(axes, max_linear_ratio)

    def _draw_line(
        self, axes: Any, index: int, band_alpha: float, marker_count: int = MARKERS_PER_CURVE
    ) -> Any:
        line = self.lines[index]
        x, y, low, high = (line.values[key].to_numpy() for key in ("x", "y", "low", "high"))
        if pd.isna(x).all():
            return axes.axhline(y[-1], **line.style)
        if self.y_name.endswith("accuracy"):  # a t interval over few seeds may leave [0, 1]
            low, high = low.clip(0, 1), high.clip(0, 1)
        color = line.style["color"]
        if self.is_sweep and x.dtype.kind not in "if":
            # Names have no order, so their points are not joined.
            errors = np.maximum([y - low, high - y], 0)
            return axes.errorbar(
                x,
                y,
                errors,
                capsize=2,
                **line.style | {"linestyle": "", "marker": line.style["marker"] or "_"},
            )
        if band_alpha:
            axes.fill_between(x, low, high, color=color, alpha=band_alpha, linewidth=0)
        step = 1 if self.is_sweep else math.ceil(len(x) / marker_count)
        # Staggering keeps the markers of overlapping curves visible.
        first = index * step // len(self.lines)
        return axes.plot(x, y, markevery=(first, step), **line.style)[0]

    def _set_x_ticks(self, axes: Any) -> None:
        values = pd.concat([line.values["x"] for line in self.lines]).dropna().unique()
        if not self.is_sweep:
            axes.margins(x=0.02)
            axes.locator_params(axis="x", integer=self.x_name == "round")
        elif values.dtype.kind not in "if":
            ticks = [shorten_label(str(value), 24) for value in values]
            is_crowded = sum(map(len, ticks)) > 45
            axes.set_xticks(values, ticks, **{"rotation": 25, "ha": "right"} if is_crowded else {})
            axes.margins(x=0.15)
        else:
            if values.min() > 0 and values.max() >= 30 * values.min():
                axes.set_xscale("log")
            if len(values) <= 10:
                axes.set_xticks(values, [f"{value:g}" for value in values])
                axes.set_xticks([], minor=True)


def save_figure(
    path: Path, figure: Figure, numbers: pd.DataFrame | None, formats: Sequence[str]
) -> None:
    """Write `path` with each format's suffix, and the `numbers` as CSV."""
    if numbers is not None:
        write_atomically(Path(f"{path}.csv"), encode_csv(numbers))
    for file_format in formats:
        write_atomically(Path(f"{path}.{file_format}"), style.encode_figure(figure, file_format))
        figure.set_layout_engine("none")  # the layout, which is slow, is already computed


def _set_log_scale(axes: Any, max_linear_ratio: float) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    if high < max_linear_ratio * low:
        axes.set_yscale("linear")
        return
    subs: Any = (1,) if high > 300 * low else (1, 2, 5) if high > 5 * low else (1, 1.5, 2, 3, 5, 7)
    axes.yaxis.set_major_locator(LogLocator(subs=subs))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:.4g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
