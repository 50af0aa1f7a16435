"""Printing the benchmarks' tables as Markdown."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from wfl_gym.utils.provenance import get_versions

Row = dict[str, str]
Table = Callable[[], Iterator[Row]]


def print_tables(tables: Sequence[Table], names: list[str], optional: Sequence[Table] = ()) -> None:
    """Print the tables that are named, or else all but the `optional` ones.

    A table's docstring is its heading, and then its caption.
    """
    by_name = {table.__name__: table for table in (*tables, *optional)}
    if not by_name.keys() >= set(names):
        sys.exit(f"the tables are: {', '.join(by_name)}")
    print(f"Versions: {', '.join(map(' '.join, get_versions().items()))}.")
    for table in [by_name[name] for name in names] or tables:
        print(f"\n### {inspect.getdoc(table)}\n")
        print_rows(table())


def print_rows(rows: Iterable[Row]) -> None:
    for index, row in enumerate(rows):
        header = [] if index else [row, ["---"] * len(row)]
        for cells in (*header, row.values()):
            print(f"| {' | '.join(cells)} |", flush=True)


def format_rate(value: float) -> str:
    """Three significant digits."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:#.3g}"
