"""Local training and evaluation of the built-in models.

Python passes the records of `layout` as plain tuples, which numba dispatches faster.
"""

from typing import Any, NamedTuple

import numpy as np

from wfl_gym.learning.trainers.builtin.layout import (
    CORRECTION,
    DELTA_SUM,
    GIVEN_MODEL,
    GRADIENT,
    LOCAL_MODEL,
    SAMPLE_WEIGHTS,
    VELOCITY,
    Batch,
    Scratch,
    Shape,
    convert_layout,
    view_outputs,
)
from wfl_gym.learning.trainers.builtin.losses import (
    compute_cross_entropy,
    compute_soft_errors,
    compute_squared_error,
)
from wfl_gym.learning.trainers.builtin.network import add_gradient, run_forward
from wfl_gym.learning.trainers.builtin.simd import LANES, load, store, sum_lanes, zeros
from wfl_gym.learning.trainers.minibatches import draw_minibatch
from wfl_gym.utils.arrays import BoolArray, FloatArray, IntArray
from wfl_gym.utils.jit import kernel, subroutine

Fields = tuple[Any, ...]
# As Python literals, these would make numba compile each subroutine again for the one value.
_ZERO: Any = np.int64(0)
_TRUE: Any = np.bool_(True)
_FALSE: Any = np.bool_(False)
# What a row of `deltas` holds: an env's Σ c_i·Δ_i, a user's c_i·Δ_i, or the latter's squared norm
ENV_SUMS, USER_DELTAS, SQUARED_NORMS = range(3)


class LocalOptions(NamedTuple):
    by_epoch: bool
    batch_size: int
    momentum: float
    weight_decay: float
    proximal_coefficient: float
    fixed_step: int
    flips_labels: bool


@subroutine
def _compute_loss(
    shape: Shape, errors: FloatArray, targets: FloatArray, rows: IntArray, start: int, stop: int
) -> float:
    if shape.is_classifier:
        return compute_cross_entropy(errors, shape.outputs, targets, rows, start, stop)
    return compute_squared_error(errors, shape.outputs, targets, rows, start, stop)


@subroutine
def _get_error_scale(shape: Shape) -> float:
    """The derivative of a sample's loss by an output, divided by prediction − target."""
    return 1.0 if shape.is_classifier else 2 / shape.outputs


@subroutine
def _flush_delta(shape: Shape, packed: FloatArray, output: int, delta: FloatArray) -> None:
    if output == SQUARED_NORMS:  # the padding is zero, so the packed layout has the same norm
        squares = zeros(LANES)
        for i in range(0, len(packed), LANES):
            values = load(squares, packed, i)
            squares += values * values
        delta[0] = sum_lanes(squares)
    else:
        convert_layout(shape, delta, packed, _FALSE)
    _clear_weights(packed)


@subroutine
def _clear_weights(packed: FloatArray) -> None:
    for i in range(0, len(packed), LANES):
        store(zeros(LANES), packed, i)


@subroutine
def _average_rows(
    errors: FloatArray, start: int, stop: int, lanes: FloatArray, out: FloatArray
) -> None:
    if errors.shape[1] == 1:  # the scalar network's outputs are not padded
        out[0] = errors[start:stop].sum() / (stop - start)
        return
    for offset in range(0, len(out), LANES):
        total = zeros(LANES)
        for sample in range(start, stop):
            total += load(total, errors, (sample, offset))
        store(total / (stop - start), lanes, (0, 0))
        for lane in range(min(LANES, len(out) - offset)):
            out[np.uint64(offset + lane)] = lanes[0, lane]


@kernel
def evaluate_models(
    shape_fields: Fields,
    batch_fields: Fields,
    lanes: FloatArray,
    parameters: FloatArray,
    has_reports: bool,
    loss: FloatArray,
    user_loss: FloatArray,
    residual: FloatArray,
) -> None:
    """Pack `parameters`, run all K samples forward, and fill the last three arguments."""
    shape, batch = Shape(*shape_fields), Batch(*batch_fields)
    for env, index in enumerate(batch.env_indices):
        rows, offsets = batch.sample_indices[index], batch.offsets[index]
        convert_layout(shape, parameters[env], batch.weights[env], _TRUE)
        run_forward(shape, batch.weights[env], batch.features, rows, batch.activations[env], lanes)
        errors, total_loss = view_outputs(shape, batch.activations[env]), 0.0
        for user in range(len(offsets) - 1):
            start, stop = offsets[user], offsets[user + 1]
            loss_sum = _compute_loss(shape, errors, batch.targets, rows, start, stop)
            total_loss += loss_sum
            if has_reports:
                user_loss[env, user] = loss_sum / (stop - start)
                _average_rows(errors, start, stop, lanes, residual[env, user])
        loss[env] = total_loss / len(rows)


@kernel
def evaluate_test_rows(
    shape: Shape,
    weights: FloatArray,
    features: FloatArray,
    targets: FloatArray,
    rows: IntArray,
    activations: FloatArray,
    lanes: FloatArray,
    totals: FloatArray,
) -> None:
    """Add each model's total loss and its correct predictions on its `rows` to `totals` (2, n)."""
    outputs = view_outputs(shape, activations)
    for model in range(len(weights)):
        for start in range(0, rows.shape[1], len(outputs)):
            chunk = rows[model, start : start + len(outputs)]
            run_forward(shape, weights[model], features, chunk, activations, lanes)
            for sample in range(len(chunk) * shape.is_classifier):
                best, highest = 0, outputs[sample, 0]
                for output in range(1, shape.outputs):
                    value = outputs[sample, output]
                    best, highest = output if value > highest else best, max(highest, value)
                totals[1, model] += best == targets[chunk[sample], 0]
            totals[0, model] += _compute_loss(shape, outputs, targets, chunk, _ZERO, len(chunk))


@kernel
def compute_outputs(
    shape: Shape,
    weights: FloatArray,
    features: FloatArray,
    rows: IntArray,
    activations: FloatArray,
    lanes: FloatArray,
    out: FloatArray,
) -> None:
    """Fill `out` (N, outputs) with one model's outputs for its N `rows` of `features`."""
    outputs = view_outputs(shape, activations)
    for start in range(0, len(rows), len(outputs)):
        chunk = rows[start : start + len(outputs)]
        run_forward(shape, weights, features, chunk, activations, lanes)
        for sample in range(len(chunk)):
            for output in range(shape.outputs):
                out[start + sample, output] = outputs[sample, output]


@kernel
def compute_model_outputs(
    shape_fields: Fields,
    scratch_fields: Fields,
    models: FloatArray,
    features: FloatArray,
    rows: IntArray,
    out: FloatArray,
) -> None:
    """`compute_outputs` for each of `models` (M, P), which are not packed."""
    shape, scratch = Shape(*shape_fields), Scratch(*scratch_fields)
    weights = scratch.models[GIVEN_MODEL]
    for i in range(len(models)):
        convert_layout(shape, models[i], weights, _TRUE)
        compute_outputs(
            shape, weights, features, rows[i], scratch.activations, scratch.lanes, out[i]
        )


@kernel
def evaluate_users(
    shape_fields: Fields,
    batch_fields: Fields,
    scratch_fields: Fields,
    models: FloatArray,
    model_indices: IntArray,
    envs: IntArray,
    users: IntArray,
    is_flipped: BoolArray,
    flipped_targets: FloatArray,
    loss: FloatArray,
    residual: FloatArray,
) -> None:
    """Add the results of `Trainer.evaluate_users` to the last two arguments.

    `residual` has a further row, as working memory.
    """
    shape, batch, scratch = Shape(*shape_fields), Batch(*batch_fields), Scratch(*scratch_fields)
    weights, errors = scratch.models[GIVEN_MODEL], view_outputs(shape, scratch.activations)
    chunk_mean = residual[len(users)]
    for i, user in enumerate(users):
        if i == 0 or model_indices[i] != model_indices[i - 1]:
            convert_layout(shape, models[model_indices[i]], weights, _TRUE)
        index, targets = (
            batch.env_indices[envs[i]],
            flipped_targets if is_flipped[i] else batch.targets,
        )
        rows = batch.sample_indices[
            index, batch.offsets[index, user] : batch.offsets[index, user + 1]
        ]
        for start in range(0, len(rows), len(errors)):
            chunk = rows[start : start + len(errors)]
            run_forward(shape, weights, batch.features, chunk, scratch.activations, scratch.lanes)
            loss[i] += _compute_loss(shape, errors, targets, chunk, _ZERO, len(chunk)) / len(rows)
            _average_rows(errors, _ZERO, len(chunk), scratch.lanes, chunk_mean)
            for output in range(shape.outputs):
                residual[i, output] += chunk_mean[output] * (len(chunk) / len(rows))


@kernel
def compute_distillation_gradients(
    shape_fields: Fields,
    scratch_fields: Fields,
    models: FloatArray,
    features: FloatArray,
    rows: IntArray,
    probabilities: FloatArray,
    temperature: float,
    gradients: FloatArray,
) -> None:
    """Fill `gradients` with the result of `Trainer.compute_distillation_gradients`."""
    shape, scratch = Shape(*shape_fields), Scratch(*scratch_fields)
    weights, activations = scratch.models[GIVEN_MODEL], scratch.activations
    errors, chunk_size = (
        view_outputs(shape, activations),
        min(len(activations), scratch.indices.shape[1]),
    )
    for i in range(len(models)):
        convert_layout(shape, models[i], weights, _TRUE)
        for start in range(0, rows.shape[1], chunk_size):
            chunk = rows[i, start : start + chunk_size]
            run_forward(shape, weights, features, chunk, activations, scratch.lanes)
            compute_soft_errors(errors, probabilities[i, start : start + chunk_size], temperature)
            for sample in range(len(chunk)):
                scratch.lanes[SAMPLE_WEIGHTS, sample] = temperature / rows.shape[1]
            selected = scratch.indices[1, : len(chunk)]
            add_gradient(shape, weights, features, chunk, selected, activations, scratch)
        convert_layout(shape, gradients[i], scratch.models[GRADIENT], _FALSE)
        _clear_weights(scratch.models[GRADIENT])


@kernel
def run_full_batch_steps(
    shape_fields: Fields,
    batch_fields: Fields,
    scratch_fields: Fields,
    learning_rates: FloatArray,
    mask: BoolArray,
    coefficients: FloatArray,
    output: int,
    deltas: FloatArray,
) -> None:
    """Fill the rows of `deltas` with `output` for the users in `mask`.

    The sum is one backward pass with sample weights c_i/K_i, on the activations that the last
    evaluation cached.
    """
    shape, batch, scratch = Shape(*shape_fields), Batch(*batch_fields), Scratch(*scratch_fields)
    row, user_count = 0, mask.shape[1]
    for env, index in enumerate(batch.env_indices):
        rows, offsets = batch.sample_indices[index], batch.offsets[index]
        activations = batch.activations[env]
        step_size, count = -learning_rates[env] * _get_error_scale(shape), 0
        for user in range(user_count):
            if mask[env, user]:
                weight = step_size * coefficients[env, user] / (offsets[user + 1] - offsets[user])
                for sample in range(offsets[user], offsets[user + 1]):
                    scratch.indices[0, count], scratch.lanes[SAMPLE_WEIGHTS, count] = sample, weight
                    count += 1
            if user == user_count - 1 if output == ENV_SUMS else mask[env, user]:
                if count:
                    selected, weights = scratch.indices[0, :count], batch.weights[env]
                    add_gradient(
                        shape, weights, batch.features, rows, selected, activations, scratch
                    )
                _flush_delta(shape, scratch.models[GRADIENT], output, deltas[row])
                row, count = row + 1, 0


@kernel
def run_local_training(
    shape_fields: Fields,
    batch_fields: Fields,
    scratch_fields: Fields,
    learning_rates: FloatArray,
    mask: BoolArray,
    coefficients: FloatArray,
    output: int,
    deltas: FloatArray,
    option_fields: Fields,
    step_counts: IntArray,
    keys: IntArray,
    round_index: IntArray,
    corrections: FloatArray,
    starts: FloatArray,
    is_corrupted: BoolArray,
    flipped_targets: FloatArray,
) -> None:
    """As `run_full_batch_steps`, for any local training.

    `corrections` and `starts` have a row for each user in `mask`, or no rows.
    """
    options = LocalOptions(*option_fields)
    shape, batch, scratch = Shape(*shape_fields), Batch(*batch_fields), Scratch(*scratch_fields)
    local_model, delta_sum = scratch.models[LOCAL_MODEL], scratch.models[DELTA_SUM]
    like = zeros(LANES)
    activations, errors = scratch.activations, view_outputs(shape, scratch.activations)
    row, trained_count, user_count = 0, 0, mask.shape[1]
    is_plain_sgd = not (
        options.momentum or options.weight_decay or options.proximal_coefficient or len(corrections)
    )
    _clear_weights(scratch.models[CORRECTION])
    for env, index in enumerate(batch.env_indices):
        offsets = batch.offsets[index]
        first_model = scratch.models[GIVEN_MODEL] if len(starts) else batch.weights[env]
        for user in range(user_count):
            if mask[env, user]:
                if len(corrections):
                    convert_layout(
                        shape, corrections[trained_count], scratch.models[CORRECTION], _TRUE
                    )
                if len(starts):
                    convert_layout(shape, starts[trained_count], first_model, _TRUE)
                trained_count += 1
                is_flipped = options.flips_labels and is_corrupted[env, user]
                targets = flipped_targets if is_flipped else batch.targets
                order = scratch.indices[0, : offsets[user + 1] - offsets[user]]
                for sample in range(len(order)):
                    order[sample] = batch.sample_indices[index, offsets[user] + sample]
                for i in range(0, len(first_model), LANES):
                    store(load(like, first_model, i), local_model, i)
                if not is_plain_sgd:
                    _clear_weights(scratch.models[VELOCITY])
                # A fixed minibatch needs the draws of all earlier steps.
                skipped_count, start, stop = max(options.fixed_step, 0), _ZERO, _ZERO
                for step in range(skipped_count + step_counts[env, user]):
                    if options.fixed_step < 0 or step <= options.fixed_step:
                        start, stop = draw_minibatch(
                            order,
                            options.batch_size,
                            options.by_epoch,
                            keys[env],
                            round_index[env],
                            user,
                            step,
                        )
                    if step < skipped_count:
                        continue
                    rows, selected = order[start:stop], scratch.indices[1, : stop - start]
                    run_forward(
                        shape, local_model, batch.features, rows, activations, scratch.lanes
                    )
                    _compute_loss(shape, errors, targets, rows, _ZERO, len(rows))
                    for sample in range(len(rows)):
                        scratch.lanes[SAMPLE_WEIGHTS, sample] = _get_error_scale(shape) / len(rows)
                    add_gradient(
                        shape, local_model, batch.features, rows, selected, activations, scratch
                    )
                    _apply_gradient(
                        scratch.models, first_model, learning_rates[env], options, is_plain_sgd
                    )
                for i in range(0, len(first_model), LANES):
                    delta = load(like, local_model, i) - load(like, first_model, i)
                    store(load(like, delta_sum, i) + coefficients[env, user] * delta, delta_sum, i)
            if user == user_count - 1 if output == ENV_SUMS else mask[env, user]:
                _flush_delta(shape, delta_sum, output, deltas[row])
                row += 1


@subroutine
def _apply_gradient(
    models: FloatArray,
    first_model: FloatArray,
    learning_rate: float,
    options: LocalOptions,
    is_plain_sgd: bool,
) -> None:
    """One step of `torch.optim.SGD` on the local model, which clears the gradient."""
    like = zeros(LANES)
    for i in range(0, len(first_model), LANES):
        weight, direction = load(like, models, (LOCAL_MODEL, i)), load(like, models, (GRADIENT, i))
        if not is_plain_sgd:
            direction += options.weight_decay * weight + load(like, models, (CORRECTION, i))
            direction += options.proximal_coefficient * (weight - load(like, first_model, i))
            direction += options.momentum * load(like, models, (VELOCITY, i))
            store(direction, models, (VELOCITY, i))
        store(weight - learning_rate * direction, models, (LOCAL_MODEL, i))
        store(like, models, (GRADIENT, i))
