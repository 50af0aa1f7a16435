"""The built-in trainer: its memory, and its calls into the kernels."""

import math
import threading
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from wfl_gym.learning.partitions.population import Population
from wfl_gym.learning.trainers import dense
from wfl_gym.learning.trainers.base import LazyUpdates, Trainer
from wfl_gym.learning.trainers.builtin import rounds
from wfl_gym.learning.trainers.builtin.functions import ACTIVATIONS
from wfl_gym.learning.trainers.builtin.layout import (
    Batch,
    Scratch,
    Shape,
    Sizes,
    compute_layout,
    is_scalar_network,
)
from wfl_gym.learning.trainers.builtin.network import BLOCK_SIZE
from wfl_gym.learning.trainers.builtin.simd import allocate_aligned, pad_width
from wfl_gym.learning.updates import ClientUpdates
from wfl_gym.scenario import Scenario
from wfl_gym.state import EpisodeState, ModelState
from wfl_gym.utils.arrays import BoolArray, FloatArray, IntArray
from wfl_gym.utils.limits import check_size

_PREDICTION_CHUNK_SIZE = 512
MEMORY_LIMIT_NAME = "envs × (samples × widths + weights)"


def count_stored_values(widths: Sequence[int], population: Population) -> int:
    """The activations and weights that a `BuiltinTrainer` stores, with its working memory."""
    sizes = compute_layout(widths)[1]
    values_per_env = pad_width(population.sample_count) * sizes.width + sizes.packed
    return (len(population.counts) + 2) * values_per_env


class _ThreadScratch(threading.local):
    """Working memory that each thread allocates on first use. A copy starts without it."""

    def __init__(self, sizes: Sizes, sample_count: int, batch_size: int) -> None:
        self.arguments = sizes, sample_count, batch_size
        row_count = pad_width(max(_PREDICTION_CHUNK_SIZE, batch_size))
        self.arrays = Scratch(
            models=allocate_aligned(6, sizes.packed),
            transposed=allocate_aligned(sizes.transposed),
            deltas=allocate_aligned(BLOCK_SIZE, sizes.width),
            lanes=allocate_aligned(3, pad_width(max(sample_count, row_count))),
            indices=np.tile(np.arange(sample_count), (2, 1)),
            activations=allocate_aligned(row_count, sizes.width),
        )
        self.fields = tuple(self.arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.arguments


class BuiltinTrainer(Trainer):
    """Trains `"mlp"` and `"linear"` in float32. An env's results do not depend on its batch."""

    supports_threads = True
    _fields: tuple[rounds.Fields, rounds.Fields]
    _is_single_step: bool

    def __init__(self, scenario: Scenario, population: Population) -> None:
        super().__init__(scenario, population)
        inputs, outputs = population.input_size, population.output_size
        self._widths = dense.get_widths(scenario, inputs, outputs)
        self.parameter_count = self.model_size = dense.count_parameters(self._widths)
        layers, self._sizes = compute_layout(self._widths)
        activation = ACTIVATIONS.index(scenario.activation) if len(layers) > 1 else 0
        is_classifier, is_scalar = population.class_count > 0, is_scalar_network(self._widths)
        self._shape = Shape(layers, outputs, activation, int(is_classifier), int(is_scalar))
        check_size(MEMORY_LIMIT_NAME, count_stored_values(self._widths, population))
        self._scratch = _ThreadScratch(self._sizes, population.sample_count, self.max_batch_size)

    def _allocate_arrays(self, num_envs: int) -> dict[str, FloatArray]:
        row_count = pad_width(self.population.sample_count)
        return {
            "weights": allocate_aligned(num_envs, self._sizes.packed),
            "activations": allocate_aligned(num_envs, row_count, self._sizes.width),
        }

    def bind(self, scenario: Scenario, episode: EpisodeState, state: ModelState) -> Self:
        trainer, population = super().bind(scenario, episode, state), self.population
        batch = Batch(
            *(*population.train, population.sample_indices, population.offsets),
            env_indices=episode.env_indices,
            **state.trainer_arrays,
        )
        trainer._fields = tuple(self._shape), tuple(batch)
        trainer._is_single_step = trainer.takes_one_full_step
        return trainer

    def initialize_model(self) -> None:
        self._initialize_learning_rates()
        self.update_model(dense.draw_parameters(self._widths, self.episode.keys), None)

    def update_model(self, parameters: FloatArray, updates: ClientUpdates | None) -> None:
        state = self.state
        state.parameters[...] = parameters
        rounds.evaluate_models(
            *self._fields,
            self._scratch.arrays.lanes,
            state.parameters,
            self.scenario.reports != "none",
            state.loss,
            state.user_loss,
            state.residual,
        )

    def sum_deltas(self, updates: LazyUpdates, coefficients: FloatArray) -> FloatArray:
        return self._train_users(updates, coefficients, rounds.ENV_SUMS)

    def compute_packed_deltas(self, updates: LazyUpdates) -> FloatArray:
        return self._train_users(updates, np.ones(updates.mask.shape), rounds.USER_DELTAS)

    def _compute_squared_norms(self, updates: LazyUpdates) -> FloatArray:
        return self._train_users(updates, np.ones(updates.mask.shape), rounds.SQUARED_NORMS)[:, 0]

    def _train_users(
        self, updates: LazyUpdates, coefficients: FloatArray, output: int
    ) -> FloatArray:
        mask = updates.mask
        row_count = len(mask) if output == rounds.ENV_SUMS else np.count_nonzero(mask)
        width = 1 if output == rounds.SQUARED_NORMS else self.parameter_count
        deltas = np.empty((row_count, width), np.float32)
        arguments: Any = (
            *self._fields,
            self._scratch.fields,
            self.get_learning_rates() if updates.plan is None else updates.plan.learning_rates,
            mask,
            coefficients,
            output,
            deltas,
        )
        if self._is_single_step and updates.is_standard:
            rounds.run_full_batch_steps(*arguments)
            return deltas
        scenario, episode, plan = (
            self.scenario,
            self.episode,
            updates.plan or self.get_default_plan(),
        )
        options = (
            scenario.local_epochs is not None,
            self.max_batch_size,
            *map(float, (scenario.momentum, scenario.weight_decay, plan.proximal)),
            plan.fixed_step,
            self.flips_labels,
        )
        arguments += options, plan.step_counts, episode.keys, episode.round_index
        for rows in (updates.gradient_correction, plan.start):
            arguments += (deltas[:0] if rows is None else np.ascontiguousarray(rows, np.float32),)
        arguments += self.state.is_corrupted, self._get_flipped_targets()
        rounds.run_local_training(*arguments)
        return deltas

    def evaluate_users(
        self,
        models: FloatArray,
        model_indices: IntArray,
        envs: IntArray,
        users: IntArray,
        is_flipped: BoolArray,
    ) -> tuple[FloatArray, FloatArray]:
        loss = np.zeros(len(users))
        residual = np.zeros((len(users) + 1, self._shape.outputs), np.float32)
        arguments: Any = (
            *(*self._fields, self._scratch.fields, np.ascontiguousarray(models, np.float32)),
            *map(np.ascontiguousarray, (model_indices, envs, users, is_flipped)),
        )
        arguments += self._get_flipped_targets(), loss, residual
        rounds.evaluate_users(*arguments)
        return loss, residual[:-1]

    def compute_model_outputs(
        self, models: FloatArray, envs: IntArray, rows: IntArray, is_test: bool
    ) -> FloatArray:
        features = (self.population.test if is_test else self.population.train).features
        outputs = np.empty((*rows.shape, self._shape.outputs), np.float32)
        models, rows = np.ascontiguousarray(models, np.float32), np.ascontiguousarray(rows)
        rounds.compute_model_outputs(
            self._fields[0], self._scratch.fields, models, features, rows, outputs
        )
        return outputs

    def compute_distillation_gradients(
        self,
        models: FloatArray,
        envs: IntArray,
        rows: IntArray,
        probabilities: FloatArray,
        temperature: float,
    ) -> FloatArray:
        gradients = np.empty(models.shape, np.float32)
        rounds.compute_distillation_gradients(
            self._fields[0],
            self._scratch.fields,
            np.ascontiguousarray(models, np.float32),
            self.population.train.features,
            np.ascontiguousarray(rows),
            np.ascontiguousarray(probabilities, np.float32),
            temperature,
            gradients,
        )
        return gradients

    def _get_flipped_targets(self) -> FloatArray:
        population = self.population
        return population.flipped_targets if self.flips_labels else population.train.targets

    def weights(self, env_index: int = 0) -> dict[str, FloatArray]:
        shapes = dense.get_parameter_shapes(self._widths)
        stops = np.cumsum([math.prod(shape) for shape in shapes.values()])
        parts = np.split(self.state.parameters[env_index].copy(), stops[:-1])
        return {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}

    def _evaluate_test_chunk(self, env_indices: IntArray) -> dict[str, FloatArray]:
        population, scratch = self.population, self._scratch.arrays
        totals = np.zeros((2, len(env_indices)))
        rows = np.ascontiguousarray(population.test_indices[self.episode.env_indices[env_indices]])
        weights = allocate_aligned(len(env_indices), self._sizes.packed)
        np.take(self.state.trainer_arrays["weights"], env_indices, axis=0, out=weights)
        rounds.evaluate_test_rows(
            self._shape, weights, *population.test, rows, scratch.activations, scratch.lanes, totals
        )
        loss, accuracy = totals / rows.shape[1]
        scores = {"test_loss": np.fmin(loss.clip(0), population.loss_cap)}
        return scores | {"accuracy": accuracy} if population.class_count else scores

    def _compute_outputs(
        self, env_indices: IntArray, features: FloatArray, rows: IntArray
    ) -> FloatArray:
        shape, scratch = self._shape, self._scratch.arrays
        weights = self.state.trainer_arrays["weights"]
        rows = np.ascontiguousarray(rows)
        outputs = np.empty((*rows.shape, shape.outputs), np.float32)
        for env_index, env_rows, out in zip(env_indices, rows, outputs, strict=True):
            rounds.compute_outputs(
                shape,
                weights[env_index],
                features,
                env_rows,
                scratch.activations,
                scratch.lanes,
                out,
            )
        return outputs
