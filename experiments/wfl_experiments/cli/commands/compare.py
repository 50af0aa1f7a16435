"""`wfl compare`"""

from wfl_experiments.cli.commands import create_console, report_outcome, track_episodes
from wfl_experiments.comparison.config import ComparisonConfig
from wfl_experiments.comparison.runner import run_comparison
from wfl_experiments.reporting.formats import format_terminal
from wfl_experiments.reporting.selection import PolicySelection
from wfl_experiments.reporting.tables import build_ranking_table

Flags = ComparisonConfig


def run(flags: Flags) -> int:
    with track_episodes(flags.out) as bar:
        task = bar.add_task("checking the policies, and tuning best-rule if needed", total=None)
        results = run_comparison(
            flags,
            lambda finished, total: bar.update(
                task, description="episodes", completed=finished, total=total
            ),
        )
    selection = PolicySelection(results.cells)
    for point in results.cells:
        table = build_ranking_table(point, selection, compact=True)
        create_console().print(table.caption, format_terminal(table))
    return report_outcome(flags.out, results.describe_failures())
