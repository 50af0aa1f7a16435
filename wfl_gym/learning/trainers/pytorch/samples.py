"""A population's samples on the device, and their losses."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wfl_gym.learning.datasets.dataset import Samples
from wfl_gym.learning.partitions.population import Population
from wfl_gym.utils.arrays import IntArray


class DeviceSamples(NamedTuple):
    features: Tensor  # (N, inputs)
    targets: Tensor  # (N, outputs), or for classification the (N,) class indices
    temperature: float | None = None  # if set, `targets` are a teacher's (N, classes) probabilities

    def compute_losses(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """(…) The loss of `outputs` (…, outputs) for each of `rows` (…)."""
        targets, outputs = gather_rows(self.targets, rows), _promote_dtype(outputs)
        if self.temperature:
            log_probabilities = (outputs / self.temperature).log_softmax(-1)
            return -(self.temperature**2) * (targets * log_probabilities).sum(-1)
        if targets.is_floating_point():
            return (outputs - targets).square().mean(-1)
        # With the samples on the last axis, the softmax is vectorized however few the classes.
        return -outputs.mT.log_softmax(-2).gather(-2, targets.unsqueeze(-2)).squeeze(-2)

    def compute_mean_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean of `compute_losses` for a minibatch's `targets`, in a single operator."""
        outputs = _promote_dtype(outputs)
        if self.temperature:
            loss = functional.cross_entropy(outputs / self.temperature, targets.to(outputs.dtype))
            return self.temperature**2 * loss
        if targets.is_floating_point():
            return functional.mse_loss(outputs, targets.to(outputs.dtype))
        return functional.cross_entropy(outputs, targets)

    def compute_residuals(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """(…, outputs) Prediction − target, in which a classifier predicts probabilities."""
        targets, outputs = gather_rows(self.targets, rows), _promote_dtype(outputs)
        if targets.is_floating_point():
            return outputs - targets
        classes = torch.arange(outputs.shape[-1], device=outputs.device)[:, None]
        return outputs.mT.softmax(-2).sub_((targets.unsqueeze(-2) == classes).byte()).mT


class DeviceData:
    """The training and test samples. On the CPU, features share the population's memory."""

    def __init__(self, population: Population, device: torch.device) -> None:
        self._population, self._device = population, device
        self.is_generated = population.train is population.test
        self.train = self._upload_samples(population.train)
        self.test = self.train if self.is_generated else self._upload_samples(population.test)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._population, self._device)

    @functools.cached_property
    def flipped(self) -> DeviceSamples:
        """The training samples with `Population.flipped_targets`."""
        return self.train._replace(targets=self._population.class_count - 1 - self.train.targets)

    def refresh_envs(self, env_indices: IntArray) -> None:
        """Copy the samples that a reset has generated for these envs."""
        if self.is_generated:
            num_envs = len(self._population.counts)
            indices = torch.as_tensor(env_indices, device=self._device)
            for tensor, array in zip(self.train[:2], self._population.train, strict=True):
                values = torch.from_numpy(array.reshape(num_envs, -1)[env_indices])
                tensor.view(num_envs, -1)[indices] = values.to(self._device)

    def _upload_samples(self, samples: Samples) -> DeviceSamples:
        features, targets = (torch.from_numpy(array).to(self._device) for array in samples)
        return DeviceSamples(
            features, targets[:, 0].long() if self._population.class_count else targets
        )


def select_probe_samples(population: Population, count: int) -> DeviceSamples:
    """`count` evenly spaced training samples, on the CPU."""
    rows = np.linspace(0, len(population.train.features) - 1, count).astype(int)
    features, targets = (torch.from_numpy(array[rows]) for array in population.train)
    if population.train is population.test:  # generated data is zero until the first reset
        features.uniform_(generator=torch.Generator().manual_seed(0))
    return DeviceSamples(features, targets[:, 0].long() if population.class_count else targets)


def gather_rows(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, which `index_select` computes faster."""
    return table.index_select(0, rows.reshape(-1)).view(*rows.shape, *table.shape[1:])


def _promote_dtype(outputs: Tensor) -> Tensor:
    return outputs if outputs.dtype == torch.float64 else outputs.float()
