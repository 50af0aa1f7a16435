"""A network of one input and one output. It is too narrow for tiles, so samples fill the lanes."""

from wfl_gym.learning.trainers.builtin.functions import (
    TANH,
    apply_activation,
    multiply_by_derivative,
)
from wfl_gym.learning.trainers.builtin.layout import (
    GRADIENT,
    SAMPLE_WEIGHTS,
    Scratch,
    Shape,
    get_layer,
    view_outputs,
)
from wfl_gym.learning.trainers.builtin.simd import LANES, load, repeat, store, sum_lanes, zeros
from wfl_gym.utils.arrays import FloatArray, IntArray
from wfl_gym.utils.jit import subroutine


@subroutine
def _gather_inputs(features: FloatArray, rows: IntArray, lanes: FloatArray) -> None:
    """Put the inputs in lanes[0], and clear lanes[1], both padded to a multiple of `LANES`."""
    for start in range(0, len(rows), LANES):
        store(zeros(LANES), lanes, (0, start))
        store(zeros(LANES), lanes, (1, start))
    for sample in range(len(rows)):
        lanes[0, sample] = features[rows[sample], 0]


@subroutine
def run_forward(
    shape: Shape,
    weights: FloatArray,
    features: FloatArray,
    rows: IntArray,
    activations: FloatArray,
    lanes: FloatArray,
) -> None:
    hidden_layer = get_layer(shape, len(shape.layers) - 2)
    unit_count, width = hidden_layer.outputs, hidden_layer.width
    like, second, outputs = zeros(LANES), 2 * width, view_outputs(shape, activations)
    _gather_inputs(features, rows, lanes)
    for start in range(0, len(rows), LANES):
        x = load(like, lanes, (0, start))
        y = repeat(like, weights, second + unit_count)
        for unit in range(unit_count):
            z = x * repeat(like, weights, unit) + repeat(like, weights, width + unit)
            h = apply_activation(shape.activation, z)
            # The first layer's matrix is a flat buffer here, with one vector per unit.
            store(h, activations, (0, start * unit_count + unit * LANES))
            y += h * repeat(like, weights, second + unit)
        store(y, outputs, (start, 0))


@subroutine
def add_gradient(
    shape: Shape,
    weights: FloatArray,
    features: FloatArray,
    rows: IntArray,
    selected: IntArray,
    activations: FloatArray,
    scratch: Scratch,
) -> None:
    lanes, gradient = scratch.lanes, scratch.models[GRADIENT]
    hidden_layer = get_layer(shape, len(shape.layers) - 2)
    unit_count, width = hidden_layer.outputs, hidden_layer.width
    like, second, outputs = zeros(LANES), 2 * width, view_outputs(shape, activations)
    _gather_inputs(features, rows, lanes)
    error_sum = 0.0
    for index, sample in enumerate(selected):
        lanes[1, sample] = lanes[SAMPLE_WEIGHTS, index] * outputs[sample, 0]
        error_sum += lanes[1, sample]
    gradient[second + unit_count] += error_sum
    for unit in range(unit_count):
        input_gradient = bias_gradient = output_gradient = like
        for start in range(0, len(rows), LANES):
            h = load(like, activations, (0, start * unit_count + unit * LANES))
            error = load(like, lanes, (1, start))
            product = error * h
            if shape.activation == TANH:  # this order of operations is the released ids' rounding
                delta = error - product * h
            else:
                delta = multiply_by_derivative(shape.activation, error, h)
            input_gradient += delta * load(like, lanes, (0, start))
            bias_gradient += delta
            output_gradient += product
        gradient[unit] += weights[second + unit] * sum_lanes(input_gradient)
        gradient[width + unit] += weights[second + unit] * sum_lanes(bias_gradient)
        gradient[second + unit] += sum_lanes(output_gradient)
