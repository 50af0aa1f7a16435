import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from comparison_support import run_policies
from support import collect_episode, make
from wfl_baselines import make_policy
from wfl_experiments import Results, compare
from wfl_experiments.analysis.frames import compute_curves
from wfl_experiments.cli import main
from wfl_experiments.reporting import figures, style
from wfl_experiments.reporting.charts import Line, LineChart
from wfl_experiments.reporting.selection import PolicySelection

NAME = "=<script>alert(1)</script>$x_{1}$|&"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    options = {"seeds": 3, "rounds": 8, "grid": {"blocks": [5, 3]}, "out": directory}
    policies = [{NAME: "random"}, "age:p=2"]
    results = compare("wfl/DigitsNonIID-v0", policies, extra_observations="label_counts", **options)
    return results, directory


def test_files_hold_the_results_and_names_stay_text(sweep):
    results, directory = sweep
    episodes = pd.read_csv(directory / "episodes.csv")
    assert episodes["mean_loss"].tolist() == pytest.approx(
        results.get_episodes()["mean_loss"].tolist()
    )
    assert "'" + NAME in set(episodes["policy"])
    assert set(episodes["extra_observations"]) == {"label_counts"}
    page = (directory / "report.html").read_text()
    assert "<script" not in page
    assert page.count("<img") == page.count('src="data:image/png') == 2 + 2 * 6
    assert page.index("Summary of the sweep") < page.index("Ranking")
    assert "reports polled, extra observations label_counts" in page
    assert r"\$x\_\{1\}\$\textbar{}\&" in (directory / "tables.tex").read_text()
    assert r"\<script\>" in (directory / "tables.md").read_text()
    assert_frame_equal(Results.load(directory).get_episodes(), results.get_episodes())


def test_figures_fit_an_ieee_column_and_have_their_numbers(sweep):
    results, directory = sweep
    pdfs = list((directory / "plots").glob("*.pdf"))
    assert len(pdfs) == 14
    assert all(re.search(rb"/MediaBox \[ 0 0 250\.56 ", file.read_bytes()) for file in pdfs)
    numbers = pd.read_csv(directory / "plots" / "accuracy-vs-blocks.csv").query(
        "policy == 'age:p=2'"
    )
    expected = [point["age:p=2"].means["accuracy"] for point in results.cells[::-1]]
    assert numbers["blocks"].tolist() == [3, 5]
    assert numbers[["accuracy", "low", "high"]].to_numpy() == pytest.approx(
        pd.DataFrame(expected).to_numpy()
    )


def test_accuracy_curve_equals_that_of_a_plain_loop(sweep):
    env, rows = make("DigitsNonIID", rounds=8, test_every_round=True), []
    for seed in range(3):
        infos = pd.DataFrame(
            info for *_, info in collect_episode(env, make_policy("hungarian", env), seed)[1:]
        )
        rows.append(
            pd.DataFrame({"seconds": infos["delay"].cumsum(), "accuracy": infos["accuracy"]})
        )
    (file,) = (sweep[1] / "plots").glob("0-*accuracy-vs-time.csv")
    actual = pd.read_csv(file).query("policy == 'hungarian'")
    for row in rows:  # the model is tested after every second round
        row["accuracy"] = row["accuracy"].where(row.index % 2 == 1).interpolate()
    expected = [
        sum(row["accuracy"][row["seconds"] <= seconds + 1e-12].iloc[-1] for row in rows) / 3
        for seconds in actual["seconds"]
    ]
    assert len(expected) > 100
    assert actual["accuracy"].tolist() == pytest.approx(expected)


def test_policy_keeps_its_style_across_figures_and_selections(sweep):
    points, styles = sweep[0].cells, set()
    for selection in (PolicySelection(points), PolicySelection(points, ["age:p=2"])):
        charts = [
            figures.build_sweep_chart(next(figures.slice_sweep(points)), selection, "accuracy")
        ]
        charts += [
            figures.build_curve_chart(p, compute_curves(p), selection, "round", "loss")
            for p in points
        ]
        styles |= {(line.label, str(line.style)) for chart in charts for line in chart.lines}
    assert len(styles) == len({style for _, style in styles}) == 4


def test_report_command_selects_labels_and_formats():
    run_policies(["age:p=2", "random"], out="out", add_baselines=True)
    flags = ["--policies", "age:p=2", "--labels", "age:p=2=Age (p=2)", "--formats", "svg"]
    assert main(["report", "out", *flags, "--reference", "random", "--target-loss", "0.7"]) == 0
    assert {file.suffix for file in Path("out/plots").iterdir()} == {".svg", ".csv"}
    tables = Path("out/tables.md").read_text()
    assert re.findall(r"^\| (?!policy|---)(.*?) \|", tables, re.M) == ["Age (p=2)"] * 2
    assert "from random" in tables
    assert "a training loss of 0.7" in tables
    assert pd.read_csv("out/episodes.csv")["policy"].nunique() == 4
    assert main(["report", "out", "--policies", "age"]) == 2


def test_chart_of_ten_policies_has_a_small_legend_and_magnifies_the_leaders():
    names = ["residual-matching:gain=0.25,p=2,repeats=16", "age:p=1", "age:p=2", "hungarian"]
    names += ["pointer", "priority", "planner", "round-robin", "random-priority", "oort"]
    rounds = np.arange(1, 91)
    curves = [(0.95 - 0.002 * rank**2) * (1 - np.exp(-rounds / 9)) for rank in range(10)]
    lines = [
        Line(
            name, style.get_line_style(i), pd.DataFrame({"x": rounds, "y": y, "low": -y, "high": y})
        )
        for i, (name, y) in enumerate(zip(names, curves, strict=True))
    ]
    with style.apply_style():
        figure = LineChart(lines, "round", "accuracy", "Round", "Accuracy").draw_figure()
        figure.draw_without_rendering()
    (legend,), (axes, detail) = figure.legends, figure.axes
    assert [text.get_text() for text in legend.get_texts()] == ["residual-matching", *names[1:]]
    assert legend.get_window_extent().height < figure.bbox.height / 5
    assert legend.get_window_extent().width < figure.bbox.width
    assert len({line.style["color"] for line in lines}) == 10
    assert axes.get_ylim()[0] > -0.06
    low, high = detail.get_ylim()
    assert [low < y[-1] < high for y in curves] == [True] * 5 + [False] * 5
