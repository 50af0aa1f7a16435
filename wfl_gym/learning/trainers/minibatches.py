"""Minibatch sampling, which both trainers share so that their results agree."""

from collections.abc import Iterator

import numpy as np

from wfl_gym.learning.trainers.base import LocalPlan, Trainer
from wfl_gym.utils import stream_ids, streams
from wfl_gym.utils.arrays import IntArray
from wfl_gym.utils.jit import kernel
from wfl_gym.utils.streams import derive_state, draw_uniform_at, fold_in

_BLOCK_SIZE = 2**24  # sample indices


@kernel
def draw_minibatch(
    rows: IntArray,
    batch_size: int,
    by_epoch: bool,
    key: int,
    round_index: int,
    user: int,
    step: int,
) -> tuple[int, int]:
    """Shuffle `rows` in place, and return the start and stop of this step's minibatch in it.

    With `by_epoch`, the steps pass through all rows before the next shuffle. Without it, each
    step is a fresh draw without replacement. Call it for each step in order.
    """
    count = len(rows)
    if batch_size >= count:
        return 0, count
    start = step % -(-count // batch_size) * batch_size if by_epoch else 0
    if start == 0:
        state = fold_in(fold_in(derive_state(key, stream_ids.MINIBATCH, round_index), user), step)
        for index in range(count if by_epoch else batch_size):  # Fisher-Yates
            other = index + int(draw_uniform_at(state, index) * (count - index))
            rows[index], rows[other] = rows[other], rows[index]
    return start, min(start + batch_size, count)


def draw_seeds(trainer: Trainer, envs: IntArray, users: IntArray, step: int = 0) -> Iterator[int]:
    """For N users, the seed of a model's random layers, such as dropout, from `step` onwards."""
    keys, round_indices = trainer.episode.keys[envs], trainer.episode.round_index[envs]
    for key, *indices in zip(keys, round_indices, users, strict=True):
        indices += [step] * (step > 0)
        yield streams.draw_key(streams.make_generator(key, stream_ids.LOCAL_TRAINING, *indices))


def draw_minibatch_blocks(
    trainer: Trainer, plan: LocalPlan, envs: IntArray, users: IntArray
) -> Iterator[tuple[IntArray, IntArray]]:
    """The minibatches of N users' local steps, in blocks of S consecutive steps.

    Yields:
        rows: (S, N, batch size) rows of the training set, padded by repetition.
        sizes: (S, N) the minibatches' sizes, which are 0 for a user that has finished.
    """
    step_counts = plan.step_counts[envs, users]
    if plan.fixed_step < 0:
        yield from _draw_blocks(trainer, envs, users, step_counts)
        return
    for block in _draw_blocks(trainer, envs, users, np.full(len(users), plan.fixed_step + 1)):
        rows, sizes = block[0][-1:], block[1][-1:]
    for step in range(step_counts.max()):
        yield rows, sizes * (step < step_counts)


def _draw_blocks(
    trainer: Trainer, envs: IntArray, users: IntArray, step_counts: IntArray
) -> Iterator[tuple[IntArray, IntArray]]:
    scenario, episode, population = trainer.scenario, trainer.episode, trainer.population
    counts = trainer.state.sample_counts[envs, users]
    batch_size = min(trainer.max_batch_size, int(counts.max()))
    env_rows = population.sample_indices[episode.env_indices]
    starts = population.offsets[episode.env_indices[envs], users]
    block_length = max(_BLOCK_SIZE // (len(users) * batch_size), 1)
    for first_step in range(0, step_counts.max(), block_length):
        shape = min(block_length, step_counts.max() - first_step), len(users)
        rows, sizes = np.empty((*shape, batch_size), np.int64), np.zeros(shape, np.int64)
        _fill_block(
            *(env_rows, envs, users, starts, counts, step_counts),
            *(scenario.local_epochs is not None, episode.keys, episode.round_index),
            *(first_step, rows, sizes),
        )
        yield rows, sizes


@kernel
def _fill_block(
    env_rows: IntArray,
    envs: IntArray,
    users: IntArray,
    starts: IntArray,
    counts: IntArray,
    step_counts: IntArray,
    by_epoch: bool,
    keys: IntArray,
    round_index: IntArray,
    first_step: int,
    rows: IntArray,
    sizes: IntArray,
) -> None:
    batch_size = rows.shape[2]
    for i, env in enumerate(envs):
        own_rows = env_rows[env][starts[i] : starts[i] + counts[i]]
        for step in range(first_step, min(first_step + len(rows), step_counts[i])):
            start, stop = draw_minibatch(
                own_rows, batch_size, by_epoch, keys[env], round_index[env], users[i], step
            )
            sizes[step - first_step, i] = stop - start
            for position in range(batch_size):
                rows[step - first_step, i, position] = own_rows[min(start + position, stop - 1)]
