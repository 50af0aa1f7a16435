"""The loss functions. The first two overwrite the outputs of samples `start` to `stop` with
prediction − target, and return the sum of those samples' losses."""

import math

from numpy import float32, uint64

from wfl_gym.learning.trainers.builtin.functions import exp_nonpositive
from wfl_gym.learning.trainers.builtin.simd import (
    LANES,
    clamp_below,
    keep_first_lanes,
    load,
    max_lanes,
    store,
    sum_lanes,
    zeros,
)
from wfl_gym.utils.arrays import FloatArray, IntArray
from wfl_gym.utils.jit import subroutine


@subroutine
def compute_squared_error(
    errors: FloatArray, outputs: int, targets: FloatArray, rows: IntArray, start: int, stop: int
) -> float:
    loss_sum = 0.0
    for output in range(outputs):
        for sample in range(start, stop):
            error = errors[sample, output] - targets[rows[sample], output]
            errors[sample, output] = error
            loss_sum += error * error
    return loss_sum / outputs


@subroutine
def compute_cross_entropy(
    errors: FloatArray, classes: int, targets: FloatArray, rows: IntArray, start: int, stop: int
) -> float:
    like = zeros(LANES)
    # The log of a product replaces one logarithm per sample.
    loss_sum, product = 0.0, 1.0
    # Each pass has a short chain of dependent operations, so the processor overlaps its samples.
    for sample in range(start, stop):
        maxima = keep_first_lanes(load(like, errors, (sample, 0)), classes, -math.inf)
        for offset in range(LANES, classes, LANES):
            logits = load(like, errors, (sample, offset))
            maxima = clamp_below(maxima, keep_first_lanes(logits, classes - offset, -math.inf))
        maximum = max_lanes(maxima)
        loss_sum += maximum - errors[uint64(sample), uint64(targets[uint64(rows[sample]), 0])]
        for offset in range(0, classes, LANES):
            store(load(like, errors, (sample, offset)) - maximum, errors, (sample, offset))
    for offset in range(0, classes, LANES):
        for sample in range(start, stop):
            exponentials = exp_nonpositive(load(like, errors, (sample, offset)))
            store(keep_first_lanes(exponentials, classes - offset, 0.0), errors, (sample, offset))
    for sample in range(start, stop):
        sums = load(like, errors, (sample, 0))
        for offset in range(LANES, classes, LANES):
            sums += load(like, errors, (sample, offset))
        normalizer = sum_lanes(sums)
        scale = float32(1) / normalizer
        for offset in range(0, classes, LANES):
            store(load(like, errors, (sample, offset)) * scale, errors, (sample, offset))
        product *= normalizer
        if product > 1e200:
            loss_sum, product = loss_sum + math.log(product), 1.0
    for sample in range(start, stop):
        errors[uint64(sample), uint64(targets[uint64(rows[sample]), 0])] -= float32(1)
    return loss_sum + math.log(product)


@subroutine
def compute_soft_errors(errors: FloatArray, probabilities: FloatArray, temperature: float) -> None:
    """Overwrite the first samples' logits z with softmax(z/`temperature`) − `probabilities`."""
    like, classes = zeros(LANES), probabilities.shape[1]
    for sample in range(len(probabilities)):
        maximum, sums = errors[sample, 0], like
        for output in range(1, classes):
            maximum = max(maximum, errors[sample, output])
        for offset in range(0, classes, LANES):
            logits = keep_first_lanes(
                load(like, errors, (sample, offset)), classes - offset, maximum
            )
            exponentials = exp_nonpositive((logits - maximum) * (1 / temperature))
            exponentials = keep_first_lanes(exponentials, classes - offset, 0.0)
            store(exponentials, errors, (sample, offset))
            sums += exponentials
        scale = float32(1) / sum_lanes(sums)
        for output in range(classes):
            errors[sample, output] = errors[sample, output] * scale - probabilities[sample, output]
