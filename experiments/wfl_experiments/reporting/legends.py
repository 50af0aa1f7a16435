"""Fitting a chart's legend into the width of a column."""

import re
from collections import Counter

import matplotlib
import numpy as np
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from wfl_experiments.reporting.style import COLUMN_WIDTH

MAX_LABEL_LENGTH = 52
_MAX_SPEC_LENGTH = 20
_MAX_COLUMN_COUNT = 3
_PARAMETERS = re.compile(r":\w+=\S*")


def shorten_label(label: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    half = max_length // 2
    return label if len(label) <= max_length else f"{label[: half - 1]}…{label[-half:]}"


def shorten_labels(labels: list[str]) -> list[str]:
    """A long spec loses its parameters, unless they distinguish it from another label."""
    names = [_PARAMETERS.sub("", label) for label in labels]
    counts = Counter(names)
    return [
        shorten_label(name if len(label) > _MAX_SPEC_LENGTH and counts[name] == 1 else label)
        for label, name in zip(labels, names, strict=True)
    ]


def count_columns(labels: list[str]) -> int:
    """The most columns that fit, in the current matplotlib style."""
    font = FontProperties()
    text_widths = [
        text_to_path.get_text_width_height_descent(label, font, ismath=False)[0] for label in labels
    ]
    handle_width, padding, spacing = (
        matplotlib.rcParams[key] * font.get_size()
        for key in ("legend.handlelength", "legend.handletextpad", "legend.columnspacing")
    )
    for count in range(min(len(labels), _MAX_COLUMN_COUNT), 1, -1):
        columns = np.array_split(text_widths, count)  # as matplotlib divides them
        width = sum(column.max() + handle_width + padding + spacing for column in columns)
        if width - spacing <= 72 * COLUMN_WIDTH:
            return count
    return 1
