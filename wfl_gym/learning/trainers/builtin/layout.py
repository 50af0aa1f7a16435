"""The memory layout of a model and of its working arrays.

A model's packed weights are one flat array. Each layer in it has a row of padded width for each
input, and then a row of biases. An array of activations or deltas has the shape (samples, total
padded width), but its memory holds one contiguous matrix per layer: see `view_layer`.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
from numpy import uint64

from wfl_gym.learning.trainers.builtin.simd import pad_width, view_submatrix
from wfl_gym.utils.arrays import FloatArray, IntArray
from wfl_gym.utils.jit import subroutine


class Layer(NamedTuple):
    inputs: int
    outputs: int
    width: int  # `outputs` with padding
    preceding_width: int  # the total `width` of the earlier layers
    offset: int  # in the packed weights
    transposed_offset: int  # in `Scratch.transposed`


class Shape(NamedTuple):
    """A model's architecture."""

    layers: IntArray  # a row of `Layer` fields for each layer
    outputs: int
    activation: int  # an index into `functions.ACTIVATIONS`
    is_classifier: int  # 1 for cross-entropy, 0 for squared error
    is_scalar: int  # 1 for one input, one hidden layer and one output, which have their own kernels


class Sizes(NamedTuple):
    """The totals over a model's layers."""

    width: int
    packed: int
    transposed: int


class Batch(NamedTuple):
    """The data and models of B envs."""

    features: FloatArray
    targets: FloatArray
    sample_indices: IntArray  # (all envs, K)
    offsets: IntArray  # (all envs, U + 1)
    env_indices: IntArray  # (B,) into the two above
    weights: FloatArray  # (B, packed weights)
    # (B, padded K, total width) under the global model. The loss overwrites the last layer's
    # outputs with errors.
    activations: FloatArray


class Scratch(NamedTuple):
    """One thread's working memory."""

    models: FloatArray  # (6, packed weights), with the rows below
    transposed: FloatArray  # each layer but the first, with a row for each output and zero biases
    deltas: FloatArray  # (BLOCK_SIZE, total width)
    lanes: FloatArray  # (3, padded samples): inputs, errors and sample weights
    indices: IntArray  # (2, samples): a working row, and 0, 1, 2, …
    activations: FloatArray  # of a minibatch


# The first two are zero between uses.
GRADIENT, DELTA_SUM, LOCAL_MODEL, VELOCITY, CORRECTION, GIVEN_MODEL = range(6)
SAMPLE_WEIGHTS = 2


def is_scalar_network(widths: Sequence[int]) -> bool:
    return len(widths) == 3 and widths[0] == widths[2] == 1


def compute_layout(widths: Sequence[int]) -> tuple[IntArray, Sizes]:
    """`Shape.layers` and the total sizes of a model with these layer `widths`."""
    layers: list[Layer] = []
    total_width = packed_size = transposed_size = 0
    for inputs, outputs in itertools.pairwise(widths):
        width = 1 if layers and is_scalar_network(widths) else pad_width(outputs)
        layer = Layer(inputs, outputs, width, total_width, packed_size, transposed_size)
        total_width += width
        packed_size += (inputs + 1) * width
        transposed_size += (outputs + 1) * layers[-1].width if layers else 0
        layers.append(layer)
    return np.array(layers, np.int64), Sizes(total_width, pad_width(packed_size), transposed_size)


@subroutine
def get_layer(shape: Shape, index: int) -> Layer:
    row = shape.layers[uint64(index)]
    return Layer(row[0], row[1], row[2], row[3], row[4], row[5])


# Without reference counts, only an inlined function may return a new array.
@numba.njit(inline="always")
def view_layer(activations: FloatArray, layer: Layer) -> FloatArray:
    """(samples, `layer.width`) One layer's part of an array of activations or deltas."""
    return view_submatrix(activations, layer.preceding_width, layer.width)


@numba.njit(inline="always")
def view_outputs(shape: Shape, activations: FloatArray) -> FloatArray:
    return view_layer(activations, get_layer(shape, len(shape.layers) - 1))


@subroutine
def convert_layout(
    shape: Shape, parameters: FloatArray, packed: FloatArray, to_packed: bool
) -> None:
    """Copy between flat `parameters` in `state_dict` order and `packed` weights."""
    start = 0
    for index in range(len(shape.layers)):
        layer = get_layer(shape, index)
        fan_in, fan_out = layer.inputs, layer.outputs
        for i in range(fan_in + 1):
            first, stride = (start + i, fan_in) if i < fan_in else (start + fan_in * fan_out, 1)
            row, column = packed[layer.offset + i * layer.width :], parameters[first:]
            for j in range(fan_out):
                # An unsigned index omits the check for a negative one.
                if to_packed:
                    row[j] = column[uint64(j * stride)]
                else:
                    column[uint64(j * stride)] = row[j]
        start += (fan_in + 1) * fan_out
