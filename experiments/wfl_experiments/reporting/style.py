"""The appearance of figures, which fit one column of an IEEE journal."""

import io
from typing import Any

import matplotlib
from matplotlib.figure import Figure

COLUMN_WIDTH = 3.48  # inches: IEEEtran's column is 21 picas, or 3.487
FIGURE_FORMATS = ("pdf", "png", "svg")
ORACLE_STYLE = {"color": "black", "linestyle": ":", "marker": ""}
_RC_PARAMS: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.linewidth": 0.6,
    "axes.titlesize": 8,
    "figure.constrained_layout.use": True,
    "figure.labelsize": 8,
    "font.family": ["STIXGeneral", "DejaVu Sans"],  # like Times; both come with matplotlib
    "font.size": 8,
    "grid.color": "0.9",
    "grid.linewidth": 0.4,
    "legend.borderaxespad": 0,
    "legend.borderpad": 0.1,
    "legend.columnspacing": 0.6,
    "legend.frameon": False,
    "legend.handlelength": 2.2,
    "legend.handletextpad": 0.4,
    "legend.labelspacing": 0.25,
    "lines.linewidth": 1.0,
    "lines.markeredgewidth": 0.8,
    "lines.markerfacecolor": "white",
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "svg.hashsalt": "wfl",
    "text.parse_math": False,  # a policy's name may hold dollar signs
}
# The lengths are coprime, so each of many lines differs from the others without colour.
_COLORS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#7B3294",
    "#8C564B",
    "#707070",
    "#999933",
    "#332288",
    "#882255",
)
_MARKERS = "os^vDP<>X*h"
_DASHES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (7, 2)))


def apply_style() -> Any:
    """The context in which figures are drawn and encoded."""
    return matplotlib.rc_context(_RC_PARAMS)


def get_line_style(index: int) -> dict[str, Any]:
    return {
        "color": _COLORS[index % len(_COLORS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": _DASHES[index % len(_DASHES)],
    }


def encode_figure(figure: Figure, file_format: str) -> bytes:
    """The file's content, without a date, so that equal figures give equal files."""
    content = io.BytesIO()
    metadata = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}.get(file_format)
    figure.savefig(content, format=file_format, dpi=200, metadata=metadata)
    return content.getvalue()
