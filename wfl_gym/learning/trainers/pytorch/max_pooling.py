"""2×2 max pooling without the indices of the maxima, on which torch spends most of its time."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.modules.utils import _pair

from wfl_gym.learning.trainers.builtin.simd import (
    clamp_below,
    load,
    store,
    zero_where_nonpositive,
    zeros,
)
from wfl_gym.learning.trainers.pytorch.images import CHANNEL_LANES, allocate_images, to_pixel_rows
from wfl_gym.utils.arrays import FloatArray
from wfl_gym.utils.jit import kernel


def try_max_pool(
    inputs: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    return_indices: bool,
) -> Tensor | None:
    """`max_pool2d`, or None if these arguments are not supported."""
    options = tuple(map(_pair, (kernel_size, stride or kernel_size, padding, dilation)))
    if options != ((2, 2), (2, 2), (0, 0), (1, 1)) or ceil_mode or inputs.ndim != 4:
        return None
    if not inputs.requires_grad:
        return _compute_maxima(inputs)
    _, channel_count, height, width = inputs.shape
    if channel_count % CHANNEL_LANES or height % 2 or width % 2 or inputs.dtype != torch.float32:
        return None
    return _MaxPool.apply(inputs)


def _compute_maxima(inputs: Tensor) -> Tensor:
    for axis in (2, 3):
        inputs = torch.maximum(*inputs.unfold(axis, 2, 2).unbind(-1))
    return inputs


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor) -> Tensor:
        context.save_for_backward(inputs)
        return _compute_maxima(inputs)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (inputs,) = context.saved_tensors
        input_gradient = allocate_images(*inputs.shape)
        _route_gradient(inputs.shape[1], *map(to_pixel_rows, (inputs, gradient, input_gradient)))
        return input_gradient


@kernel
def _route_gradient(
    channel_count: int, inputs: FloatArray, gradient: FloatArray, input_gradient: FloatArray
) -> None:
    """As in torch, a window's gradient goes to the first of its maxima."""
    like = zeros(CHANNEL_LANES)
    for sample in range(len(gradient)):
        for y in range(gradient.shape[1]):
            for x in range(0, gradient.shape[2], channel_count):
                for channel in range(0, channel_count, CHANNEL_LANES):
                    left, right = 2 * x + channel, 2 * x + channel_count + channel
                    a, b = (sample, 2 * y, left), (sample, 2 * y, right)
                    c, d = (sample, 2 * y + 1, left), (sample, 2 * y + 1, right)
                    first, second = load(like, inputs, a), load(like, inputs, b)
                    third, fourth = load(like, inputs, c), load(like, inputs, d)
                    total = load(like, gradient, (sample, y, x + channel))
                    excess = clamp_below(third, fourth) - clamp_below(first, second)
                    lower = zero_where_nonpositive(total, excess)
                    upper_right = zero_where_nonpositive(total - lower, second - first)
                    lower_right = zero_where_nonpositive(lower, fourth - third)
                    store(total - lower - upper_right, input_gradient, a)
                    store(upper_right, input_gradient, b)
                    store(lower - lower_right, input_gradient, c)
                    store(lower_right, input_gradient, d)
