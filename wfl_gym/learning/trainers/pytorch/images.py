"""The memory layout in which kernels read and write a batch of images."""

import torch
from torch import Tensor

from wfl_gym.utils.arrays import FloatArray

CHANNEL_LANES = 8  # a kernel's vector holds this many of a pixel's channels


def allocate_images(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, memory_format=torch.channels_last)


def to_pixel_rows(images: Tensor) -> FloatArray:
    """(n, height, width × channels), which is a view if `images` is channels-last."""
    return images.detach().permute(0, 2, 3, 1).contiguous().flatten(2).numpy()
