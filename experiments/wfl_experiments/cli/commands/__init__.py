"""The subcommands of `wfl`. Each module has a class `Flags`, and `run(flags) -> exit status`."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


def create_console() -> Console:
    """Standard output. User text is not parsed as markup, and redirected lines are not wrapped."""
    return Console(
        markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200
    )


def create_progress_bar() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
    )


@contextlib.contextmanager
def add_interrupt_hint(hint: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"; {hint}")
        raise


@contextlib.contextmanager
def track_episodes(output_directory: Path | None) -> Iterator[Progress]:
    """The progress bar of a command that can resume from `output_directory`."""
    hint = "give --out to store finished episodes"
    with (
        add_interrupt_hint("the same command resumes" if output_directory else hint),
        create_progress_bar() as bar,
    ):
        yield bar


def report_outcome(output_directory: Path | None, failures: Sequence[str]) -> int:
    """Print the report's path and the `failures`, and return the exit status."""
    if output_directory:
        print(f"Report: {output_directory / 'report.html'}")
    for line in failures:
        print(f"wfl: {line}", file=sys.stderr)
    return 1 if failures else 0
