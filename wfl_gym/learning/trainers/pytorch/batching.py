"""Forward and backward passes of many models at once, in chunks under a memory budget."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wfl_gym.learning.trainers.pytorch.batch_norm import GroupedBatchNorm
from wfl_gym.learning.trainers.pytorch.image_operators import ImageOperators
from wfl_gym.learning.trainers.pytorch.network import Network
from wfl_gym.learning.trainers.pytorch.samples import DeviceSamples, gather_rows
from wfl_gym.utils.arrays import IntArray

# The bytes that a chunk may hold. On a CPU, larger chunks exceed the cache and run slower.
MEMORY_BUDGETS = {"cpu": 2**24, "cuda": 2**32}
_MIN_CHUNK_ROWS = 16
_MAX_GROUP_COUNT = 32  # the work of `GroupedBatchNorm` grows with groups × samples
_MODEL_COPIES = 3  # the parameters, their gradient and their update


def count_model_bytes(network: Network) -> int:
    """The memory that each model in a chunk needs, besides its activations."""
    parameter_bytes = sum(network.sizes) * network.dtype.itemsize
    return _MODEL_COPIES * parameter_bytes + sum(b.nbytes for b in network.get_buffers())


class BatchedNetwork(NamedTuple):
    """G copies of a network in one mode, whose samples interact at most through batch norm.

    `parameters` and `buffers` are lists of tensors with a leading axis of length G, and `rows`
    (G, n) are each model's samples.
    """

    network: Network
    is_training: bool
    sample_bytes: int  # of one sample's activations
    model_bytes: int
    has_batch_norm: bool  # whether it normalizes by the minibatch, which must then stay whole
    is_vectorized: bool  # whether `vmap` runs several models in one call
    is_channels_last: bool  # whether convolutions use that memory format, and `ImageOperators`

    def split_models(self, row_counts: IntArray) -> Iterator[slice]:
        """Chunks of models with `row_counts` samples each, which are in descending order."""
        start = 0
        while start < len(row_counts):
            chunk_bytes = self.model_bytes + int(row_counts[start]) * self.sample_bytes
            size = max(self._budget // chunk_bytes, 1) if self.is_vectorized else 1
            stop = min(start + size, len(row_counts))
            yield slice(start, stop)
            start = stop

    def compute_outputs(
        self,
        parameters: Sequence[Tensor],
        buffers: Sequence[Tensor],
        features: Tensor,
        rows: Tensor,
    ) -> Tensor:
        """(G, n, outputs)"""
        tensors = [*parameters, *buffers]
        parts = self._split_rows(rows)
        return torch.cat([self._run_forward(tensors, features, part) for part in parts], 1)

    def compute_gradients(
        self,
        parameters: Sequence[Tensor],
        buffers: Sequence[Tensor],
        samples: DeviceSamples,
        rows: Tensor,
        weights: Tensor,
        groups: Tensor | None = None,
    ) -> Sequence[Tensor]:
        """Each model's gradient of the sum of its samples' losses times `weights` (G, n).

        Batch norm updates `buffers` in place. Its minibatches are the `groups` (G, S, n) of
        `GroupedBatchNorm`, or by default each model's samples of nonzero weight.
        """
        leaves = [parameter.detach().requires_grad_() for parameter in parameters]
        cast_buffers = self.network.cast_buffers(buffers)
        if self.has_batch_norm and groups is None:
            groups = (weights != 0).to(self.network.dtype)[:, None]
        totals: tuple[Tensor, ...] = ()
        for part, part_weights in zip(*map(self._split_rows, (rows, weights)), strict=True):
            with torch.enable_grad():
                outputs = self._run_forward(
                    [*leaves, *cast_buffers], samples.features, part, groups
                )
                losses = samples.compute_losses(outputs, part)
            gradients = torch.autograd.grad(losses, leaves, part_weights, materialize_grads=True)
            totals = torch._foreach_add(totals, gradients) if totals else gradients
        if self.has_batch_norm and buffers:
            torch._foreach_copy_(list(buffers), cast_buffers)
        return totals

    def can_group_users(self, row_counts: IntArray) -> bool:
        """Whether `compute_gradients` can take the `row_counts` (G, U) of each model's users."""
        return not self.has_batch_norm or (
            np.count_nonzero(row_counts, axis=1).max() <= _MAX_GROUP_COUNT
            and row_counts.sum(axis=1).max() * self.sample_bytes <= self._budget
        )

    @property
    def _budget(self) -> int:
        return MEMORY_BUDGETS[self.network.device.type]

    def _split_rows(self, rows: Tensor) -> Sequence[Tensor]:
        if self.has_batch_norm:
            return [rows]
        budget = max(self._budget, self.model_bytes)
        max_rows = max(budget // (len(rows) * self.sample_bytes), _MIN_CHUNK_ROWS)
        return rows.tensor_split(-(-rows.shape[1] // max_rows), 1)

    def _run_forward(
        self, tensors: list[Tensor], features: Tensor, rows: Tensor, groups: Tensor | None = None
    ) -> Tensor:
        arguments = [gather_rows(features, rows), *([] if groups is None else [groups])]
        self.network.set_mode(self.is_training)
        if len(rows) > 1:
            return torch.vmap(self._run_model)(tensors, *arguments)
        tensors = [tensor.squeeze(0) for tensor in tensors]
        if self.is_channels_last:
            tensors = [
                t.to(memory_format=torch.channels_last) if t.ndim == 4 else t for t in tensors
            ]
        with ImageOperators() if self.is_channels_last else contextlib.nullcontext():
            return self._run_model(tensors, *(argument[0] for argument in arguments))[None]

    def _run_model(
        self, tensors: list[Tensor], inputs: Tensor, groups: Tensor | None = None
    ) -> Tensor:
        # `Network` itself handles batch norm on a single sample.
        is_grouped = groups is not None and len(inputs) > 1
        with GroupedBatchNorm(groups) if is_grouped else contextlib.nullcontext():  # type: ignore[arg-type]
            return self.network.compute_outputs_with(tensors, inputs)
