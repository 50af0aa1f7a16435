"""The CNN's predictions on 36 digits."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from wfl_experiments import statistics
from wfl_experiments.paper.claims import Claim, evaluate_lead_claim
from wfl_experiments.paper.study import LABELS, Study
from wfl_experiments.reporting.legends import shorten_label
from wfl_experiments.reporting.style import COLUMN_WIDTH
from wfl_gym.episodes import Episodes
from wfl_gym.utils.arrays import Array, FloatArray, IntArray

_POLICIES = ("hungarian", "random-fixed")
_GRID_SIZE = 6
_REPORTED_LEAD = 3


class Predictions(NamedTuple):
    """The final models' results on the same evenly spaced test images."""

    sample_indices: IntArray  # (36,)
    images: FloatArray  # (36, height, width)
    labels: IntArray  # (36,)
    predicted: IntArray  # (seeds, 36)
    test_accuracy: FloatArray  # (seeds,), on the whole test set

    def count_correct(self) -> Array:
        return (self.predicted == self.labels).sum(axis=1)


def run_study(study: Study) -> list[Claim]:
    # The quick mode uses the built-in network instead of the CNN, and so needs no torch.
    env_id = "wfl/Digits-v0" if study.is_quick else "wfl/MNISTConv-v0"
    seeds, results = study.figure_seeds, {}
    for policy in _POLICIES:
        results[policy] = _predict_digits(*study.play_episodes(env_id, policy, seeds))
        study.on_progress(len(results), len(_POLICIES))
    for name, env, episodes in study.play_user_policies(env_id):
        results.setdefault(name, _predict_digits(env, episodes))
    numbers = pd.DataFrame(
        {"policy": policy, "seed": seed, "image": index, "label": label, "prediction": predicted}
        | {"test_accuracy": result.test_accuracy[seed]}
        for policy, result in results.items()
        for seed, row in enumerate(result.predicted)
        for index, label, predicted in zip(result.sample_indices, result.labels, row, strict=True)
    )
    study.save_figure("5-predictions", _draw_predictions(results), numbers)

    lead = statistics.mean(np.subtract(*(results[p].count_correct() for p in _POLICIES)))
    hungarian, baseline = (statistics.mean(results[p].test_accuracy) for p in _POLICIES)
    return [
        Claim(
            "With a CNN, the Hungarian gets more of 36 digits right than (b)",
            "30 against 27",
            f"the paired lead in digits, over {seeds} seeds (Student's t interval)",
            f"{lead:.1f}",
            "can't be compared" if study.is_quick else evaluate_lead_claim(lead, _REPORTED_LEAD),
            "Measured on Digits with no CNN. " * study.is_quick
            + f"On the test set, the Hungarian reaches {hungarian:.1%} and (b) {baseline:.1%}.",
        )
    ]


def _predict_digits(env: Any, episodes: Episodes) -> Predictions:
    population, engine = env.simulator.population, env.simulator.engine
    features, targets = population.test_samples_of(0)
    indices = np.linspace(0, len(features) - 1, _GRID_SIZE**2).astype(int)
    logits = np.array([engine.predict(features[indices], index) for index in range(env.num_envs)])
    return Predictions(
        indices,
        features[indices].reshape(len(indices), *population.sample_shape[1:]),
        targets[indices, 0].astype(int),
        logits.argmax(axis=2),
        episodes.test["accuracy"][:, -1],
    )


def _draw_predictions(results: dict[str, Predictions]) -> Figure:
    """Seed 0's prediction above each image. A wrong one is red and boxed."""
    row_count = math.ceil(len(results) / 2)
    figure = Figure(figsize=(COLUMN_WIDTH, 2.9 * row_count))
    for panel_index, (policy, result) in enumerate(results.items()):
        axes = figure.add_subplot(row_count, 2, panel_index + 1)
        for index, (image, label) in enumerate(zip(result.images, result.labels, strict=True)):
            x, y = index % _GRID_SIZE, 1.5 * (index // _GRID_SIZE)
            predicted = result.predicted[0, index]
            axes.imshow(image, cmap="Greys", extent=(x, x + 0.9, y + 1.4, y + 0.5))
            box = {"boxstyle": "square,pad=0.1", "fill": False, "color": "red", "linewidth": 0.5}
            marking: dict[str, Any] = {} if predicted == label else {"color": "red", "bbox": box}
            axes.text(x + 0.45, y + 0.27, str(predicted), ha="center", va="center", **marking)
        title = (
            f"{shorten_label(LABELS.get(policy, policy), 28)}\nseed 0: {result.count_correct()[0]} "
            f"of {len(result.labels)} correct"
        )
        axes.set(xlim=(0, _GRID_SIZE), ylim=(1.5 * _GRID_SIZE, 0), title=title)
        axes.set_axis_off()
    return figure
