"""Activation functions and exp of a vector. libm's are scalar.

tanh and exp are accurate to a few float32 ULPs.
"""

from typing import Any

from wfl_gym.learning.trainers.builtin.simd import (
    clamp_above,
    clamp_below,
    round_to_integer,
    scale_by_power_of_two,
    zero_where_nonpositive,
)
from wfl_gym.utils.jit import subroutine

# The backward pass has only their outputs, which do not determine GELU's derivative.
ACTIVATIONS = ("tanh", "relu", "sigmoid")
TANH, RELU, SIGMOID = range(len(ACTIVATIONS))


@subroutine
def apply_activation(activation: int, x: Any) -> Any:
    if activation == TANH:
        return _tanh(x)
    if activation == RELU:
        return clamp_below(x, 0.0)
    return 0.5 * _tanh(0.5 * x) + 0.5


@subroutine
def multiply_by_derivative(activation: int, delta: Any, output: Any) -> Any:
    """`delta` times the derivative of `activation` at the point where its value is `output`."""
    if activation == TANH:
        return delta * (1.0 - output * output)
    if activation == RELU:
        return zero_where_nonpositive(delta, output)
    return delta * (output - output * output)


@subroutine
def _tanh(x: Any) -> Any:
    # A minimax rational fit x(p + 1)/(q + 1) on [−9, 9], with relative error 2e-8.
    # Outside that interval, tanh rounds to ±1.
    x = clamp_above(clamp_below(x, -9.0), 9.0)
    z = x * x
    p = (((1.341981976e-8 * z + 2.066126066e-5) * z + 3.498995946e-3) * z + 0.1338398016) * z
    q = (((7.804728387e-7 * z + 3.291038169e-4) * z + 2.589020586e-2) * z + 0.4671730164) * z
    return (p * x + x) / (q + 1.0)


@subroutine
def exp_nonpositive(x: Any) -> Any:
    """e^x for x ≤ 0. It saturates at e^−40, so that later products are not slow subnormals."""
    x = clamp_below(x, -40.0)
    exponent = round_to_integer(x * 1.4426950408889634)
    r = x - exponent * 0.6931471805599453
    series = (((r * (1 / 720) + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 1 / 2
    return scale_by_power_of_two((series * r + 1.0) * r + 1.0, exponent)
