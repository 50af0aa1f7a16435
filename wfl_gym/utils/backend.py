"""Where parameters live: in NumPy arrays, or in torch tensors on a GPU."""

import importlib
from typing import Any, NamedTuple

import numpy as np

from wfl_gym.utils import streams
from wfl_gym.utils.arrays import Array, BoolArray, DeviceArray, FloatArray, IntArray
from wfl_gym.utils.jit import kernel, subroutine

_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 2**16, 2**24  # array entries
_SORT_BLOCK_SIZE = 256  # columns


class Backend(NamedTuple):
    """The array library of a trainer's parameters."""

    dtype_name: str = "float32"
    torch_device: str | None = None  # None selects NumPy

    @property
    def xp(self) -> Any:
        """The array API namespace."""
        if self.torch_device is None:
            return np
        return importlib.import_module("array_api_compat.torch")

    def to_device(self, values: Any) -> DeviceArray:
        """`values` as an array of this backend. Floats take the parameters' dtype."""
        if self.torch_device is None:
            array = np.asarray(values)
            return array.astype(self.dtype_name, copy=False) if array.dtype.kind == "f" else array
        xp = self.xp
        tensor = xp.asarray(values)
        dtype = getattr(xp, self.dtype_name) if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self.torch_device, dtype, non_blocking=self.torch_device != "cpu")

    def create_zeros(self, *shape: int) -> DeviceArray:
        xp = self.xp
        return xp.zeros(shape, dtype=getattr(xp, self.dtype_name), device=self.torch_device)

    def sum_segments(self, rows: DeviceArray, row_counts: IntArray) -> DeviceArray:
        """(B, P) The sums of consecutive groups of `rows` (N, P), of sizes `row_counts` (B,)."""
        is_filled = np.arange(row_counts.max(initial=0)) < row_counts[:, None]
        # Padding keeps the order of the additions fixed, which a scatter on a GPU would not.
        padded = self.create_zeros(*is_filled.shape, rows.shape[1])
        padded[tuple(self.to_device(np.array(is_filled.nonzero())))] = rows
        return self.xp.sum(padded, axis=1)

    def split_rows(self, row_count: int, width: int) -> list[slice]:
        """Slices of the rows whose temporary arrays fit a CPU's cache, or a GPU's memory."""
        step = max((_GPU_CHUNK_SIZE if self.torch_device else _CPU_CHUNK_SIZE) // width, 1)
        return [slice(start, start + step) for start in range(0, row_count, step)]

    def sum_weighted_rows(
        self, rows: DeviceArray, mask: BoolArray, coefficients: FloatArray
    ) -> DeviceArray:
        """(B, P) Each env's sum of `coefficients` (B, U) times the `rows` (N, P) of `mask`."""
        if self.torch_device is not None:
            weights = self.to_device(coefficients[mask, None])
            return self.sum_segments(rows * weights, mask.sum(axis=1))
        sums = np.zeros((len(mask), rows.shape[1]), rows.dtype)
        _add_weighted_rows(np.ascontiguousarray(rows), mask, coefficients, sums)
        return sums

    def average_middle_ranks(
        self, rows: DeviceArray, row_counts: IntArray, cut_counts: IntArray
    ) -> DeviceArray:
        """(B, P) For consecutive groups of `rows` (N, P), each column's mean without its
        `cut_counts` (B,) lowest and highest values. NaN ranks highest. An empty group gives 0."""
        means = self.create_zeros(len(row_counts), rows.shape[1])
        if self.torch_device is None:
            scratch = np.empty((row_counts.max(), _SORT_BLOCK_SIZE), rows.dtype)
            _average_middle_ranks(
                np.ascontiguousarray(rows), row_counts, cut_counts, scratch, means
            )
            return means
        ranks, xp = np.arange(row_counts.max()), self.xp
        padded = self.create_zeros(len(row_counts), len(ranks), rows.shape[1]) + xp.inf
        indices = self.to_device(np.array((ranks < row_counts[:, None]).nonzero()))
        padded[tuple(indices)] = xp.where(xp.isnan(rows), xp.inf, rows)
        is_kept = (ranks >= cut_counts[:, None]) & (ranks < (row_counts - cut_counts)[:, None])
        kept = xp.where(self.to_device(is_kept[:, :, None]), xp.sort(padded, axis=1), 0.0)
        return xp.sum(kept, axis=1) / self.to_device(is_kept.sum(axis=1, keepdims=True).clip(1.0))

    def draw_uniform(
        self, keys: IntArray, stream_id: int, size: int, rounds: IntArray
    ) -> DeviceArray:
        """(len(keys), size) Uniform numbers of 23 bits, which are the same on every backend."""
        if self.torch_device is None:
            draws = np.empty((len(keys), size), self.dtype_name)
            streams.fill_coarse_uniform(draws, keys, stream_id, rounds)
            return draws
        states = streams.fold_keys(streams.fold_keys(keys, stream_id), rounds)
        indices = self.xp.arange(size, device=self.torch_device)
        draws = streams.draw_coarse_uniform_tensor(self.to_device(states)[:, None], indices)
        return self.to_device(draws)


@kernel
def _add_weighted_rows(
    rows: FloatArray, mask: BoolArray, coefficients: FloatArray, sums: FloatArray
) -> None:
    row = 0
    for env in range(len(mask)):
        for user in range(mask.shape[1]):
            if mask[env, user]:
                weight = sums.dtype.type(coefficients[env, user])
                for i in range(sums.shape[1]):
                    sums[env, i] += weight * rows[row, i]
                row += 1


@kernel
def _average_middle_ranks(
    rows: FloatArray,
    row_counts: IntArray,
    cut_counts: IntArray,
    scratch: FloatArray,
    means: FloatArray,
) -> None:
    first_row = 0
    for env, count in enumerate(row_counts):
        for start in range(0, rows.shape[1] * (count > 0), scratch.shape[1]):
            block = means[env, start : start + scratch.shape[1]]
            for rank in range(count):
                source, target = rows[first_row + rank, start:], scratch[rank]
                for i in range(len(block)):
                    target[i] = source[i] if source[i] == source[i] else np.inf
            _sort_columns(scratch, count, len(block))
            for rank in range(cut_counts[env], count - cut_counts[env]):
                for i in range(len(block)):
                    block[i] += scratch[rank, i]
            for i in range(len(block)):
                block[i] /= block.dtype.type(count - 2 * cut_counts[env])
        first_row += count


@subroutine
def _sort_columns(values: FloatArray, row_count: int, column_count: int) -> None:
    """Batcher's odd-even merge sort, whose fixed comparisons vectorize over the columns."""
    run_length = 1
    while run_length < row_count:
        distance = run_length
        while distance:
            for first in range(distance % run_length, row_count - distance, 2 * distance):
                for row in range(first, min(first + distance, row_count - distance)):
                    if row // (2 * run_length) == (row + distance) // (2 * run_length):
                        low, high = values[row], values[row + distance]
                        for i in range(column_count):
                            low[i], high[i] = min(low[i], high[i]), max(low[i], high[i])
            distance //= 2
        run_length *= 2


def to_numpy(array: DeviceArray) -> Array:
    return array.numpy(force=True) if hasattr(array, "numpy") else np.asarray(array)
