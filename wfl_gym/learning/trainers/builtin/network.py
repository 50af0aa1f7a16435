"""The forward and backward passes of a stack of dense layers.

Both take a block of samples through one layer at a time, so that the processor overlaps the
independent tiles of a block.
"""

from numpy import uint64

from wfl_gym.learning.trainers.builtin import scalar_network
from wfl_gym.learning.trainers.builtin.functions import apply_activation, multiply_by_derivative
from wfl_gym.learning.trainers.builtin.layout import (
    GRADIENT,
    SAMPLE_WEIGHTS,
    Scratch,
    Shape,
    get_layer,
    view_layer,
    view_outputs,
)
from wfl_gym.learning.trainers.builtin.products import (
    TILE,
    Rows,
    Tile,
    add_outer_product,
    apply_affine,
)
from wfl_gym.learning.trainers.builtin.simd import LANES, load, prefetch, store, zeros
from wfl_gym.utils.arrays import FloatArray, IntArray
from wfl_gym.utils.jit import subroutine

BLOCK_SIZE = 8 * TILE  # in samples
_PREFETCH_DISTANCE = 2 * TILE


@subroutine
def _make_tile(start: int, count: int) -> Tile:
    """Four positions from `start`. Past the end, the last one repeats."""
    last = count - 1
    return min(start, last), min(start + 1, last), min(start + 2, last), min(start + 3, last)


@subroutine
def _make_rows(start: int, count: int) -> Rows:
    return _make_tile(start, count) + _make_tile(start + _PREFETCH_DISTANCE, count)


@subroutine
def _gather_tile(table: IntArray, tile: Rows) -> Tile:
    a, b, c, d = uint64(tile[0]), uint64(tile[1]), uint64(tile[2]), uint64(tile[3])
    return table[a], table[b], table[c], table[d]


@subroutine
def _gather_rows(table: IntArray, rows: Rows) -> Rows:
    return _gather_tile(table, rows[:TILE]) + _gather_tile(table, rows[TILE:])


@subroutine
def run_forward(
    shape: Shape,
    weights: FloatArray,
    features: FloatArray,
    rows: IntArray,
    activations: FloatArray,
    lanes: FloatArray,
) -> None:
    """Put each layer's outputs for features[rows] in `activations`."""
    if shape.is_scalar:
        scalar_network.run_forward(shape, weights, features, rows, activations, lanes)
        return
    like = zeros(LANES)
    for block_start in range(0, len(rows), BLOCK_SIZE):
        block_stop, x = min(block_start + BLOCK_SIZE, len(rows)), features
        for index in range(len(shape.layers)):
            layer = get_layer(shape, index)
            out, layer_weights = view_layer(activations, layer), weights[layer.offset :]
            for start in range(block_start, block_stop, TILE):
                positions, tile = _make_rows(start, len(rows)), _make_tile(start, len(rows))
                x_rows = positions if index else _gather_rows(rows, positions)
                apply_affine(x, x_rows, layer.inputs, layer_weights, out, tile)
            if index < len(shape.layers) - 1:
                for i in range(block_start * layer.width, block_stop * layer.width, LANES):
                    store(apply_activation(shape.activation, load(like, out, (0, i))), out, (0, i))
            x = out


@subroutine
def _transpose_layers(shape: Shape, weights: FloatArray, transposed: FloatArray) -> None:
    for index in range(1, len(shape.layers)):
        layer, input_width = get_layer(shape, index), get_layer(shape, index - 1).width
        for output in range(layer.outputs):
            source, target = layer.offset + output, layer.transposed_offset + output * input_width
            for i in range(layer.inputs):
                transposed[uint64(target + i)] = weights[uint64(source + i * layer.width)]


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
    """Add the gradient of the `selected` samples of `activations`, each times its sample weight."""
    if shape.is_scalar:
        scalar_network.add_gradient(shape, weights, features, rows, selected, activations, scratch)
        return
    like, count = zeros(LANES), len(selected)
    errors, output_deltas = view_outputs(shape, activations), view_outputs(shape, scratch.deltas)
    _transpose_layers(shape, weights, scratch.transposed)
    for block_start in range(0, count, BLOCK_SIZE):
        # The last tile is padded with zero deltas.
        size = min(BLOCK_SIZE, (count - block_start + TILE - 1) // TILE * TILE)
        for i in range(size):
            sample = uint64(min(block_start + i, count - 1))
            upcoming = uint64(min(block_start + i + BLOCK_SIZE, count - 1))
            prefetch(like, errors, (selected[upcoming], 0))
            sample_weight = scratch.lanes[SAMPLE_WEIGHTS, sample]
            for output in range(0, errors.shape[1], LANES):
                error = sample_weight * load(like, errors, (selected[sample], output))
                store(error if block_start + i < count else like, output_deltas, (i, output))
        for index in range(len(shape.layers) - 1, -1, -1):
            layer, previous = get_layer(shape, index), get_layer(shape, max(index - 1, 0))
            x = view_layer(activations, previous) if index else features
            deltas, gradient = view_layer(scratch.deltas, layer), scratch.models[GRADIENT]
            gradient = gradient[layer.offset :]
            for start in range(0, size, TILE):
                positions = _gather_rows(selected, _make_rows(block_start + start, count))
                x_rows = positions if index else _gather_rows(rows, positions)
                add_outer_product(x, x_rows, layer.inputs, deltas[start:], gradient)
            if not index:
                break
            x_deltas = view_layer(scratch.deltas, previous)
            transposed = scratch.transposed[layer.transposed_offset :]
            for start in range(0, size, TILE):
                tile = start, start + 1, start + 2, start + 3
                apply_affine(deltas, tile + tile, layer.outputs, transposed, x_deltas, tile)
            for i in range(size):
                position = selected[uint64(min(block_start + i, count - 1))]
                for unit in range(0, previous.width, LANES):
                    delta, h = load(like, x_deltas, (i, unit)), load(like, x, (position, unit))
                    store(multiply_by_derivative(shape.activation, delta, h), x_deltas, (i, unit))
