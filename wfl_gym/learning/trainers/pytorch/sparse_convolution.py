"""A convolution whose passes skip zeros.

Most of a handwritten image is zero, and so are three quarters or more of the gradient that 2×2
max pooling returns. The kernel here skips those zeros, which oneDNN's convolutions do not.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.nn.modules.utils import _pair

from wfl_gym.learning.trainers.builtin.simd import WIDE_REGISTERS, load, repeat, store, zeros
from wfl_gym.learning.trainers.pytorch.images import CHANNEL_LANES, allocate_images, to_pixel_rows
from wfl_gym.utils.arrays import FloatArray, IntArray
from wfl_gym.utils.jit import kernel

# oneDNN is faster on denser tensors, and on weights that exceed the cache. AVX-512 doubles its
# peak rate, but not that of this kernel.
_MAX_DENSITY = 0.125 if WIDE_REGISTERS else 0.25
_MAX_WEIGHT_COUNT = 2**16
_DENSITY_SAMPLE_COUNT = 16

Pair = tuple[int, int]


def try_sparse_convolution(
    input: Tensor,  # the parameters have `conv2d`'s names
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """`conv2d`, or None if these arguments are not supported."""
    if isinstance(padding, str) or (_pair(stride), _pair(dilation), groups) != ((1, 1), (1, 1), 1):
        return None
    is_supported = input.ndim == 4 and input.dtype == weight.dtype == torch.float32
    if not is_supported or len(_pair(padding)) != 2 or weight.numel() > _MAX_WEIGHT_COUNT:
        return None
    if input.shape[1] != weight.shape[1] or (bias is not None and len(bias) != len(weight)):
        return None  # `conv2d` reports the error; the kernel checks no bounds
    return _SparseConvolution.apply(input, weight, bias, _pair(padding))


class _SparseConvolution(torch.autograd.Function):
    """A convolution of stride 1. Each pass uses the kernel if the tensor that it gets is sparse."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, padding: Pair
    ) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.padding = padding
        if len(weight) % CHANNEL_LANES or not _is_sparse(inputs):
            return functional.conv2d(inputs, weight, bias, padding=padding)
        offsets = [size - 1 - pad for size, pad in zip(weight.shape[2:], padding, strict=True)]
        sizes = [
            size + pad - offset
            for size, pad, offset in zip(inputs.shape[2:], padding, offsets, strict=True)
        ]
        if min(sizes) < 1:
            raise RuntimeError(f"filters of {weight.shape} exceed the padded inputs {inputs.shape}")
        outputs = allocate_images(len(inputs), len(weight), *sizes)
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        _apply_kernel(inputs, weight.transpose(0, 1).flip(2, 3), outputs, offsets, bias)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), padding = context.saved_tensors, context.padding
        needs_inputs, _, needs_bias, _ = context.needs_input_grad
        if weight.shape[1] % CHANNEL_LANES or not _is_sparse(gradient):
            gradients = torch.ops.aten.convolution_backward(
                *(gradient, inputs, weight, [len(weight)], (1, 1), padding, (1, 1)),
                *(False, (0, 0), 1, context.needs_input_grad[:3]),
            )
            return *gradients, None
        input_gradient, weight_gradient = None, allocate_images(*weight.shape).zero_()
        _apply_kernel(gradient, weight_gradient, inputs, padding, None)
        if needs_inputs:
            input_gradient = allocate_images(*inputs.shape)
            _apply_kernel(
                gradient, weight, input_gradient, padding, weight.new_zeros(weight.shape[1])
            )
        bias_gradient = gradient.sum(0).sum((1, 2)) if needs_bias else None
        return input_gradient, weight_gradient, bias_gradient, None


def _is_sparse(images: Tensor) -> bool:
    """Whether the kernel, which runs on one thread, is faster than oneDNN on all of torch's."""
    first = images[:_DENSITY_SAMPLE_COUNT].detach().numpy()
    return bool(np.count_nonzero(first != 0) * torch.get_num_threads() <= _MAX_DENSITY * first.size)


def _apply_kernel(
    sparse: Tensor, filters: Tensor, dense: Tensor, offsets: Any, bias: Tensor | None
) -> None:
    bias_row = np.empty(0, np.float32) if bias is None else np.tile(bias.detach(), dense.shape[3])
    indices = np.empty(sparse.shape[1] * sparse.shape[3], np.int64)
    arrays: Any = map(to_pixel_rows, (sparse, filters, dense))
    _accumulate_patches(dense.shape[1], offsets[0], offsets[1], bias_row, indices, *arrays)


@kernel
def _accumulate_patches(
    dense_channels: int,
    row_offset: int,
    column_offset: int,
    bias_row: FloatArray,
    indices: IntArray,
    sparse: FloatArray,
    filters: FloatArray,
    dense: FloatArray,
) -> None:
    """Set `dense` to `bias_row`, plus v·filters[c] on a patch for each nonzero v in channel c.

    If `bias_row` is empty, add v times the patch to filters[c] instead. The patch starts at v's
    position in `sparse` minus the offsets, and is clipped to the image.
    """
    like, channel_count = zeros(CHANNEL_LANES), np.uint32(len(filters))
    for sample in range(len(sparse)):
        for y in range(dense.shape[1]):
            for j in range(0, len(bias_row), CHANNEL_LANES):
                store(load(like, bias_row, j), dense, (sample, y, j))
        for y in range(sparse.shape[1]):
            values, count = sparse[sample, y], 0
            for i in range(len(values)):  # without a branch, which would be mispredicted
                indices[np.uint64(count)] = i
                count += values[i] != 0
            top = y - row_offset
            first_row, stop_row = max(0, -top), min(filters.shape[1], dense.shape[1] - top)
            for i in indices[:count]:
                x = np.int64(np.uint32(i) // channel_count)
                channel, value = i - x * len(filters), repeat(like, values, i)
                left = int(x - column_offset) * dense_channels
                start, stop = max(0, -left), min(filters.shape[2], dense.shape[2] - left)
                for j in range(start, stop, CHANNEL_LANES):
                    for row in range(first_row, stop_row):
                        tap, pixel = (channel, row, j), (sample, top + row, left + j)
                        weight, patch = load(like, filters, tap), load(like, dense, pixel)
                        if len(bias_row):
                            store(patch + value * weight, dense, pixel)
                        else:
                            store(weight + value * patch, filters, tap)
