"""`wfl benchmark`"""

from wfl_experiments.benchmark import BenchmarkConfig, run_benchmark, tables
from wfl_experiments.cli.commands import create_console, report_outcome, track_episodes
from wfl_experiments.reporting.formats import format_terminal

Flags = BenchmarkConfig


def run(flags: Flags) -> int:
    with track_episodes(flags.out) as bar:
        task = bar.add_task("", total=None)
        scores = run_benchmark(
            flags,
            lambda activity, finished, total: bar.update(
                task, description=activity, completed=finished, total=total
            ),
        )
    for group in scores.groups:
        table = tables.build_score_table(scores, group, compact=True)
        create_console().print(table.caption, format_terminal(table, text_column_count=2))
    return report_outcome(flags.out, scores.describe_failures())
