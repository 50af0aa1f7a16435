"""The regression fit, and the loss against each user's sample count."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from wfl_experiments import statistics
from wfl_experiments.paper.claims import Claim, evaluate_range_claim
from wfl_experiments.paper.study import LABELS, Study, build_sweep_line
from wfl_experiments.reporting.charts import LineChart
from wfl_experiments.reporting.legends import shorten_label
from wfl_experiments.reporting.style import COLUMN_WIDTH

SEED_MULTIPLIER = 30
_ENV_ID = "wfl/Regression-v0"
_POLICIES = ("hungarian", "random-rb", "random-fixed")
_SAMPLE_COUNTS = (10, 20, 30, 40, 50)
_MAX_NEGLIGIBLE_GAIN = 0.02


def run_study(study: Study) -> list[Claim]:
    seeds = SEED_MULTIPLIER * study.seeds
    series = study.compare_policies(
        "regression", _ENV_ID, _POLICIES, grid={"samples": _SAMPLE_COUNTS}, seeds=seeds
    )
    lines = []
    for each in series.values():
        training_style = each.style | {"markerfacecolor": each.style["color"], "linestyle": ":"}
        test = each._replace(label=f"{each.label}, test")
        training = each._replace(label=f"{each.label}, training", style=training_style)
        lines += [
            build_sweep_line(test, "samples", "test_loss"),
            build_sweep_line(training, "samples", "final_loss"),
        ]
    title = f"Regression, placement by {study.placement}, {seeds} seeds\nThe noise variance is 0.16"
    chart = LineChart(lines, "samples", "loss", "Samples per user", "Final loss", True, title=title)
    study.save_chart("1-loss-against-samples", chart)
    _save_fit(study)

    losses = {
        point.record["point"]["samples"]: point.metrics[row]["test_loss"]
        for point, row in series["hungarian"].results
    }
    late_gain = statistics.estimate_ratio(losses[30] - losses[50], losses[30])
    early_gain = statistics.estimate_ratio(losses[10] - losses[30], losses[10])
    return [
        Claim(
            "Little is gained beyond about 30 samples a user",
            "no figure",
            "the fall in the Hungarian's test loss from 30 to 50 samples, which must be below 2%",
            f"{late_gain:.2%}",
            evaluate_range_claim(late_gain, high=_MAX_NEGLIGIBLE_GAIN),
            f"From 10 to 30 samples it falls by {early_gain:.2%}.",
        )
    ]


def _save_fit(study: Study) -> None:
    envs = {policy: study.play_episodes(_ENV_ID, policy, 1)[0] for policy in _POLICIES}
    envs |= {name: env for name, env, _ in study.play_user_policies(_ENV_ID)}
    figure, x, numbers = Figure(figsize=(COLUMN_WIDTH, 2.9)), np.linspace(0, 1, 51), []
    axes = figure.subplots()
    for index, (policy, env) in enumerate(envs.items()):
        label, fit = LABELS.get(policy, policy), env.simulator.engine.predict(x)[:, 0]
        marks = (3 * index % 12, 12)
        axes.plot(x, fit, label=shorten_label(label), markevery=marks, **study.get_style(policy))
        numbers.append(pd.DataFrame({"line": label, "x": x, "y": fit}))
    features, targets = (a[:, 0] for a in envs["hungarian"].simulator.population.samples_of(0))
    numbers.append(pd.DataFrame({"line": "samples", "x": features, "y": targets}))
    axes.plot(x, 1 - 2 * x, "k:", label="y = −2x + 1")
    axes.scatter(features, targets, 4, "grey", label="samples")
    title = f"The fit after 130 rounds, placement by {study.placement}, seed 0"
    axes.set(xlabel="x", ylabel="y", title=title)
    figure.legend(loc="outside lower center", ncols=2)
    study.save_figure("1-regression-fit", figure, pd.concat(numbers))
