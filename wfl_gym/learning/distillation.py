"""Fitting a model to an ensemble's mean logits on unlabelled samples."""

import copy
import math

import numpy as np

from wfl_gym.learning.trainers.base import Trainer
from wfl_gym.utils import stream_ids, streams
from wfl_gym.utils.arrays import BoolArray, DeviceArray, IntArray
from wfl_gym.utils.limits import check_size
from wfl_gym.utils.settings import Count, Positive, Settings

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8  # the defaults of `torch.optim.Adam`


class DistillationOptions(Settings):
    proxy_samples: Count | None = None
    """The unlabelled samples. By default 512, or all that no user holds if those are fewer."""
    epochs: Count = 5
    batch_size: Count = 128
    learning_rate: Positive = 1e-3
    temperature: Positive = 1.0
    cpu_hz: Positive = 1e9
    """The frequency of each of the server's `cores`."""
    cores: Count = 64


def draw_proxy_rows(trainer: Trainer, env_index: int, count: int) -> IntArray:
    """`count` rows of the training set that no user of the env holds, in random order."""
    population, episode = trainer.population, trainer.episode
    is_unused = np.ones(len(population.train.targets), bool)
    is_unused[population.sample_indices[episode.env_indices[env_index]]] = False
    generator = streams.make_generator(episode.keys[env_index], stream_ids.PROXY_SAMPLES)
    return generator.choice(np.flatnonzero(is_unused), count, replace=False)


def distill_models(
    trainer: Trainer,
    students: DeviceArray,
    envs: IntArray,
    teachers: DeviceArray,
    teacher_mask: BoolArray,
    proxy_rows: IntArray,
    options: DistillationOptions,
) -> DeviceArray:
    """(M, P) The change in `students` (M, P) of `envs` (M,), by Adam with cosine annealing.

    `teachers` (N, P) are the models of the users in `teacher_mask` (B, U), and `proxy_rows` is
    (B, n). Each epoch takes the minibatches in the same order.
    """
    backend, xp, teacher_envs = trainer.backend, trainer.backend.xp, teacher_mask.nonzero()[0]
    row_count, class_count = proxy_rows.shape[1], trainer.population.class_count
    check_size("envs × users × proxy outputs", len(teachers) * row_count * class_count)
    logits = trainer.compute_model_outputs(teachers, teacher_envs, proxy_rows[teacher_envs], False)
    weights = teacher_mask / (options.temperature * teacher_mask.sum(axis=1, keepdims=True).clip(1))
    logits = backend.sum_weighted_rows(logits.reshape(len(teachers), -1), teacher_mask, weights)
    logits = logits[backend.to_device(envs)].reshape(len(envs), row_count, class_count)
    probabilities = xp.exp(logits - xp.max(logits, axis=2, keepdims=True))
    probabilities /= xp.sum(probabilities, axis=2, keepdims=True)

    parts = [slice(i, i + options.batch_size) for i in range(0, row_count, options.batch_size)]
    batches = [(proxy_rows[envs, part], probabilities[:, part]) for part in parts] * options.epochs
    # The moments are stored without their factors 1 − β, which saves passes over the parameters.
    change, first_moment, second_moment = backend.create_zeros(3, *students.shape)
    trainer, episode = copy.copy(trainer), trainer.episode
    for step, (rows, targets) in enumerate(batches):
        # A model's random layers draw from the keys, so each step needs its own.
        trainer.episode = episode._replace(keys=episode.keys ^ step)
        gradients = trainer.compute_distillation_gradients(
            students + change, envs, rows, targets, options.temperature
        )
        first_moment *= _BETA1
        first_moment += gradients
        gradients *= gradients
        second_moment *= _BETA2
        second_moment += gradients
        first_scale = (1 - _BETA1) / (1 - _BETA1 ** (step + 1))
        second_scale = math.sqrt((1 - _BETA2) / (1 - _BETA2 ** (step + 1)))
        learning_rate = options.learning_rate * (1 + math.cos(math.pi * step / len(batches))) / 2
        denominator = xp.sqrt(second_moment)
        denominator += _EPSILON / second_scale
        direction = first_moment / denominator
        direction *= learning_rate * first_scale / second_scale
        change -= direction
    return change
