"""Local training that forms each user's update, for a chunk of users at a time."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wfl_gym.learning.aggregation import compute_fedavg_weights
from wfl_gym.learning.trainers.base import LazyUpdates, LocalPlan
from wfl_gym.learning.trainers.minibatches import draw_minibatch_blocks, draw_seeds
from wfl_gym.learning.trainers.pytorch.batching import BatchedNetwork
from wfl_gym.learning.trainers.pytorch.local_sgd import LocalSGD
from wfl_gym.learning.trainers.pytorch.runtime import upload_arrays
from wfl_gym.learning.trainers.pytorch.samples import DeviceSamples
from wfl_gym.learning.trainers.pytorch.sequential import RandomState, SequentialNetwork
from wfl_gym.utils.arrays import Array, BoolArray, FloatArray, IntArray

if TYPE_CHECKING:
    from wfl_gym.learning.trainers.pytorch.trainer import TorchTrainer


class _UserChunk(NamedTuple):
    """G users. Each tensor is (G,)."""

    indices: Tensor  # among the N users in the mask
    envs: Tensor
    learning_rates: Tensor
    coefficients: Tensor
    fedavg_weights: Tensor


def train_users(
    trainer: "TorchTrainer", updates: LazyUpdates, coefficients: FloatArray | None
) -> Tensor:
    """(B, P) Σ c_i·Δ_i, or without `coefficients` (B, U) the N updates (N, P).

    If training can change the model's buffers, this also sets `updates.buffer_deltas`.
    """
    mask, global_buffers = updates.mask, trainer.get_buffers()
    (envs, users), counts = mask.nonzero(), updates.sample_counts[mask]
    plan = updates.plan or trainer.get_default_plan()
    fedavg_weights = compute_fedavg_weights(updates.sample_counts, mask)
    columns = (
        *(np.arange(len(envs)), envs, plan.learning_rates[envs]),
        *((fedavg_weights if coefficients is None else coefficients)[mask], fedavg_weights[mask]),
    )
    row_count = len(envs) if coefficients is None else len(mask)
    result = trainer.get_parameters().new_zeros(row_count, trainer.parameter_count)
    buffer_deltas = [torch.zeros_like(b) for b in global_buffers if trainer.averages_buffers]
    batch_sizes, step_counts = np.minimum(counts, trainer.max_batch_size), plan.step_counts[mask]
    is_flipped = trainer.state.is_corrupted[mask] & trainer.flips_labels
    for samples, members in split_users(trainer, trainer.training, counts, batch_sizes, is_flipped):
        # Users that finish first come last.
        selected = members[np.argsort(-step_counts[members], kind="stable")]
        chunk, deltas, buffers = _train_chunk(
            *(trainer, updates, plan, samples, envs[selected], users[selected]),
            columns=[column[selected] for column in columns],
        )
        if coefficients is None:
            result[chunk.indices] = deltas
        else:
            _add_weighted_rows(trainer, result, chunk.envs, deltas, chunk.coefficients)
        for total, new, old in zip(buffer_deltas, buffers, global_buffers, strict=False):
            changes = subtract_buffers(new, old[chunk.envs])
            _add_weighted_rows(trainer, total, chunk.envs, changes, chunk.fedavg_weights)
    updates.buffer_deltas = buffer_deltas
    return result


def subtract_buffers(new: Tensor, old: Tensor) -> Tensor:
    return torch.where(new == old, 0, new - old)  # a constant may be infinite


def split_users(
    trainer: "TorchTrainer",
    runner: BatchedNetwork | SequentialNetwork,
    sample_counts: IntArray,
    row_counts: IntArray,
    is_flipped: BoolArray,
) -> Iterator[tuple[DeviceSamples, IntArray]]:
    """Chunks of N users that fit `runner` with `row_counts` each: their samples and indices.

    A chunk's users are of similar size, so that they need little padding.
    """
    order = np.argsort(-sample_counts, kind="stable")
    for has_flipped_labels in np.unique(is_flipped):
        members = order[is_flipped[order] == has_flipped_labels]
        samples = trainer.data.flipped if has_flipped_labels else trainer.data.train
        for part in runner.split_models(row_counts[members]):
            yield samples, members[part]


def _train_chunk(
    trainer: "TorchTrainer",
    updates: LazyUpdates,
    plan: LocalPlan,
    samples: DeviceSamples,
    envs: IntArray,
    users: IntArray,
    columns: list[Array],
) -> tuple[_UserChunk, Tensor, list[Tensor]]:
    """The users' `columns` on the device, their updates (G, P), and their buffers."""
    network, runner, device = trainer.network, trainer.training, trainer.device
    blocks = draw_minibatch_blocks(trainer, plan, envs, users)
    first_block = next(blocks)  # the only one, unless a round has millions of samples
    tensors = upload_arrays(device, *first_block, *columns)
    chunk, corrections = _UserChunk(*tensors[2:]), None
    if plan.start is None:
        start = trainer.get_parameters().index_select(0, chunk.envs)
    else:
        start = torch.as_tensor(plan.start, device=device)[chunk.indices].to(network.dtype)
    local = start.clone()
    parameters, buffers = (
        network.split_parameters(local),
        [b[chunk.envs] for b in trainer.get_buffers()],
    )
    if updates.gradient_correction is not None:
        correction = torch.as_tensor(updates.gradient_correction, device=device)[chunk.indices]
        corrections = network.split_parameters(correction.to(network.dtype))
    optimizer = LocalSGD(
        *(trainer.scenario, parameters, network.split_parameters(start), corrections),
        learning_rates=chunk.learning_rates.to(network.dtype),
        proximal=plan.proximal,
    )
    random_states: list[RandomState] = (
        [] if trainer.is_batched else [*draw_seeds(trainer, envs, users, plan.fixed_step)]
    )
    for block in itertools.chain([first_block], blocks):
        rows, limits = tensors[:2] if block is first_block else upload_arrays(device, *block)
        for step, sizes in enumerate(block[1]):
            count = int(np.count_nonzero(sizes))
            models = [p[:count] for p in parameters], [b[:count] for b in buffers]
            arguments = *models, samples, rows[step, :count]
            if isinstance(runner, SequentialNetwork):
                gradients = runner.compute_gradients(*arguments, sizes, random_states)
            else:
                limit = limits[step, :count, None]
                is_sample = torch.arange(rows.shape[2], device=device) < limit
                gradients = runner.compute_gradients(
                    *arguments, is_sample.to(network.dtype) / limit
                )
            optimizer.step(gradients)
    return chunk, local.sub_(start), buffers


def _add_weighted_rows(
    trainer: "TorchTrainer", totals: Tensor, envs: Tensor, rows: Tensor, weights: Tensor
) -> None:
    rows.mul_(weights.to(rows.dtype).view(-1, *[1] * (rows.ndim - 1)))
    if trainer.backend.torch_device:  # on a GPU, `index_add_` adds in a varying order
        totals.index_put_((envs,), rows, accumulate=True)
    else:
        totals.index_add_(0, envs, rows)
