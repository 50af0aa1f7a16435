"""The trainer for any `nn.Module`, on the CPU or on a GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from wfl_gym.learning.aggregation import compute_fedavg_weights
from wfl_gym.learning.partitions.population import Population
from wfl_gym.learning.trainers import dense
from wfl_gym.learning.trainers.base import LazyUpdates, Trainer
from wfl_gym.learning.trainers.loss_samples import count_loss_samples, draw_loss_samples
from wfl_gym.learning.trainers.minibatches import draw_seeds
from wfl_gym.learning.trainers.pytorch import local_training, runtime
from wfl_gym.learning.trainers.pytorch.batching import BatchedNetwork
from wfl_gym.learning.trainers.pytorch.network import Network
from wfl_gym.learning.trainers.pytorch.probing import find_batching, probe_training_step
from wfl_gym.learning.trainers.pytorch.samples import DeviceData, DeviceSamples, gather_rows
from wfl_gym.learning.trainers.pytorch.sequential import SequentialNetwork
from wfl_gym.scenario import Scenario
from wfl_gym.utils import stream_ids, streams
from wfl_gym.utils.arrays import BoolArray, DeviceArray, FloatArray, IntArray
from wfl_gym.utils.backend import Backend
from wfl_gym.utils.limits import check_size

Method = TypeVar("Method", bound=Callable[..., Any])


def _run_isolated(method: Method) -> Method:
    @functools.wraps(method)
    def call_method(trainer: Trainer, *arguments: Any, **keywords: Any) -> Any:
        with trainer.isolate_runtime():
            return method(trainer, *arguments, **keywords)

    return cast(Method, call_method)


def select_backend(dtype: torch.dtype, device: torch.device) -> Backend:
    """On the CPU, components get NumPy arrays, whose memory the trainer's tensors share."""
    return Backend(str(dtype).removeprefix("torch."), None if device.type == "cpu" else str(device))


def _average_segments(values: Tensor, offsets: Tensor) -> Tensor:
    """(B, U, n) The means of `values` (B, K, n) between consecutive `offsets` (B, U + 1)."""
    return torch.segment_reduce(values, "mean", offsets=offsets, axis=1, unsafe=True)


class TorchTrainer(Trainer):
    """Users train in train mode, their buffers are averaged by FedAvg, and losses are measured in
    eval mode. Data and models stay on the device.

    Attributes:
        training: The runner of users' models in train mode.
        evaluation: The runner of the global models in eval mode.
        is_batched: Whether `training` may batch users and samples.
        averages_buffers: Whether there are buffers that `training` may change.
    """

    def __init__(self, scenario: Scenario, population: Population) -> None:
        super().__init__(scenario, population)
        self.device = runtime.find_device(scenario.device)
        self._loss_sample_count = count_loss_samples(scenario, population.sample_count)
        self._widths = dense.get_widths(scenario, population.input_size, population.output_size)
        self._check_model_size(dense.count_parameters(self._widths))
        with self.isolate_runtime():
            self.network = network = Network(scenario, population, self.device)
            self.parameter_count = sum(network.sizes)
            self.model_size = sum(parameter.numel() for parameter in network.module.parameters())
            buffer_size = sum(buffer.numel() for buffer in network.get_buffers())
            self._check_model_size(self.parameter_count + buffer_size)
            self.data = DeviceData(population, self.device)
            self.has_mutable_buffers = probe_training_step(network)
            self.training, self.evaluation = (
                find_batching(network, is_training) or SequentialNetwork(network)
                for is_training in (True, False)
            )
        self.is_batched = isinstance(self.training, BatchedNetwork)
        self._has_batch_norm = (
            isinstance(self.training, BatchedNetwork) and self.training.has_batch_norm
        )
        self.averages_buffers = bool(network.buffer_names) and (
            self._has_batch_norm or not self.is_batched
        )
        self.backend = select_backend(network.dtype, self.device)

    def isolate_runtime(self) -> contextlib.AbstractContextManager[None]:
        return runtime.isolate_runtime(self.device)

    def get_parameters(self) -> Tensor:
        """(B, P) The global models, without a copy."""
        return torch.as_tensor(self.state.parameters, device=self.device)

    def get_buffers(self) -> list[Tensor]:
        """The global models' buffers, each with a leading env axis."""
        return [self.state.trainer_arrays[f"buffer:{name}"] for name in self.network.buffer_names]

    @_run_isolated
    def initialize_model(self) -> None:
        self._initialize_learning_rates()
        self._upload_partition()
        parameters, keys = self.get_parameters(), self.episode.keys
        if self._widths:
            parameters.copy_(torch.from_numpy(dense.draw_parameters(self._widths, keys)))
        else:
            for env_index, key in enumerate(keys):
                seed = streams.draw_key(streams.make_generator(key, stream_ids.INITIAL_MODEL))
                flat, buffers = self.network.draw_model(seed)
                for array, values in zip(
                    [parameters, *self.get_buffers()], [flat, *buffers], strict=True
                ):
                    array[env_index].copy_(values)
        self._evaluate_models()

    @_run_isolated
    def update_model(self, parameters: DeviceArray, updates: Any) -> None:
        if self.averages_buffers:
            if updates.buffer_deltas is None:
                self.sum_deltas(
                    updates, compute_fedavg_weights(updates.sample_counts, updates.mask)
                )
            torch._foreach_add_(self.get_buffers(), updates.buffer_deltas)
        self.state.parameters[...] = parameters
        self._evaluate_models()

    @_run_isolated
    def sum_deltas(self, updates: LazyUpdates, coefficients: FloatArray) -> DeviceArray:
        if self._is_one_gradient(updates):
            scales = -self.get_learning_rates()[:, None] * coefficients / updates.sample_counts
            return self._to_backend(self._sum_gradients(updates, np.where(updates.mask, scales, 0)))
        return self._to_backend(local_training.train_users(self, updates, coefficients))

    @_run_isolated
    def compute_packed_deltas(self, updates: LazyUpdates) -> DeviceArray:
        return self._to_backend(local_training.train_users(self, updates, None))

    @_run_isolated
    def evaluate_users(
        self,
        models: DeviceArray,
        model_indices: IntArray,
        envs: IntArray,
        users: IntArray,
        is_flipped: BoolArray,
    ) -> tuple[FloatArray, FloatArray]:
        arrays, runner = self.state.trainer_arrays, self.evaluation
        counts = self.state.sample_counts[envs, users]
        if self._loss_sample_count < self.population.sample_count:
            counts = np.diff(arrays["loss_offsets"].numpy(force=True))[envs, users]
        means = torch.zeros(
            len(users), 1 + self.population.output_size, dtype=torch.float64, device=self.device
        )
        models = torch.as_tensor(models, device=self.device)
        for samples, part in local_training.split_users(self, runner, counts, counts, is_flipped):
            indices, rows, part_envs, part_users, sizes = runtime.upload_arrays(
                self.device, part, model_indices[part], envs[part], users[part], counts[part]
            )
            tensors = self._split_models(models[rows], part_envs)
            positions = torch.arange(counts[part].max(), device=self.device)
            is_sample = positions < sizes[:, None]  # padding repeats the first sample
            positions = arrays["loss_offsets"][part_envs, part_users, None] + positions * is_sample
            rows = arrays["loss_rows"][part_envs[:, None], positions]
            outputs = runner.compute_outputs(*tensors, samples.features, rows)
            losses = samples.compute_losses(outputs, rows)[:, :, None]
            values = torch.cat([losses, samples.compute_residuals(outputs, rows)], 2).double()
            means[indices] = values.where(is_sample[:, :, None], 0).sum(1) / sizes[:, None]
        result = means.numpy(force=True)
        return result[:, 0], result[:, 1:]

    @_run_isolated
    def compute_model_outputs(
        self, models: DeviceArray, envs: IntArray, rows: IntArray, is_test: bool
    ) -> DeviceArray:
        features = (self.data.test if is_test else self.data.train).features
        models, runner = torch.as_tensor(models, device=self.device), self.evaluation
        env_tensor, row_tensor = runtime.upload_arrays(self.device, envs, rows)
        outputs = [
            runner.compute_outputs(
                *self._split_models(models[part], env_tensor[part]), features, row_tensor[part]
            )
            for part in runner.split_models(np.full(len(rows), rows.shape[1]))
        ]
        return self._to_backend(torch.cat(outputs).to(self.network.dtype))

    @_run_isolated
    def compute_distillation_gradients(
        self,
        models: DeviceArray,
        envs: IntArray,
        rows: IntArray,
        probabilities: DeviceArray,
        temperature: float,
    ) -> DeviceArray:
        models, targets = (torch.as_tensor(a, device=self.device) for a in (models, probabilities))
        env_tensor, row_tensor = runtime.upload_arrays(self.device, envs, rows)
        runner, sizes, chunks = self.training, np.full(len(rows), rows.shape[1]), []
        for part in runner.split_models(sizes):
            features = gather_rows(self.data.train.features, row_tensor[part])
            samples = DeviceSamples(
                features.flatten(0, 1), targets[part].flatten(0, 1), temperature
            )
            positions = torch.arange(len(samples.features), device=self.device)
            positions = positions.view(features.shape[:2])
            arguments = *self._split_models(models[part], env_tensor[part]), samples, positions
            if isinstance(runner, SequentialNetwork):
                server_indices = np.full(len(features), self.scenario.users)
                seeds = draw_seeds(self, envs[part], server_indices)
                gradients = runner.compute_gradients(*arguments, sizes, [*seeds])
            else:
                weights = models.new_full(positions.shape, 1 / rows.shape[1])
                gradients = runner.compute_gradients(*arguments, weights)
            chunks.append(torch.cat([g.reshape(len(g), -1) for g in gradients], 1))
        return self._to_backend(torch.cat(chunks))

    @_run_isolated
    def weights(self, env_index: int = 0) -> dict[str, FloatArray]:
        parameters, buffers = self._select_models(env_index)
        self.network.load_tensors([*parameters, *buffers])
        tensors = self.network.module.state_dict()
        return {
            name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor)
            .numpy(force=True)
            .copy()
            for name, tensor in tensors.items()
        }

    @_run_isolated
    def evaluate_test_set(self, env_indices: IntArray) -> dict[str, FloatArray]:
        population, samples = self.population, self.data.test
        env_indices = np.arange(len(self.state.loss))[env_indices]
        first_rows = population.test_indices[self.episode.env_indices[env_indices], 0]
        # Each env's test samples are consecutive rows.
        envs, starts = runtime.upload_arrays(self.device, env_indices, first_rows)
        rows = starts[:, None] + torch.arange(population.test_indices.shape[1], device=self.device)
        chunks = []
        for part, outputs in self._iterate_outputs(envs, samples.features, rows):
            columns = [samples.compute_losses(outputs.double(), rows[part])]
            if population.class_count:
                columns.append(outputs.argmax(2) == gather_rows(samples.targets, rows[part]))
            chunks.append(torch.stack([column.double().sum(1) for column in columns]))
        loss, *accuracy = torch.cat(chunks, 1).numpy(force=True) / rows.shape[1]
        values = np.fmin(loss, population.loss_cap), *accuracy
        return dict(zip(("test_loss", "accuracy"), values, strict=False))

    @_run_isolated
    def _compute_outputs(
        self, env_indices: IntArray, features: FloatArray, rows: IntArray
    ) -> FloatArray:
        tensors = (torch.as_tensor(a, device=self.device) for a in (env_indices, features, rows))
        outputs = [outputs for _, outputs in self._iterate_outputs(*tensors)]
        return torch.cat(outputs).float().numpy(force=True)

    @_run_isolated
    def _allocate_arrays(self, num_envs: int) -> dict[str, Tensor]:
        bound_count = self.scenario.users + 1
        lengths = {"rows": self.population.sample_count, "offsets": bound_count}
        lengths |= {"loss_rows": self._loss_sample_count, "loss_offsets": bound_count}
        arrays = {
            name: torch.zeros(num_envs, length, dtype=torch.int64, device=self.device)
            for name, length in lengths.items()
        }
        for name, buffer in zip(self.network.buffer_names, self.network.get_buffers(), strict=True):
            # Integers are averaged in float64, which holds them exactly.
            is_integer = not (buffer.is_floating_point() or buffer.is_complex())
            dtype = torch.promote_types(
                buffer.dtype, torch.float64 if is_integer else torch.float32
            )
            arrays[f"buffer:{name}"] = buffer.new_zeros((num_envs, *buffer.shape), dtype=dtype)
        return arrays

    def _check_model_size(self, size: int) -> None:
        check_size("envs × (samples × widths + weights)", len(self.population.counts) * size)

    def _is_one_gradient(self, updates: LazyUpdates) -> bool:
        """Whether each Δ_i is a weighted sum of per-sample gradients at the global model."""
        return (
            self.takes_one_full_step
            and updates.is_standard
            and isinstance(self.training, BatchedNetwork)
            and self.training.can_group_users(updates.sample_counts * updates.mask)
        )

    def _to_backend(self, tensor: Tensor) -> DeviceArray:
        return tensor if self.backend.torch_device else tensor.numpy()

    def _upload_partition(self) -> None:
        population, env_indices = self.population, self.episode.env_indices
        self.data.refresh_envs(env_indices)
        arrays = self.state.trainer_arrays
        rows, offsets = population.sample_indices[env_indices], population.offsets[env_indices]
        partition = loss_partition = runtime.upload_arrays(self.device, rows, offsets)
        if self._loss_sample_count < population.sample_count:
            subsample = draw_loss_samples(self.episode.keys, rows, offsets, self._loss_sample_count)
            loss_partition = runtime.upload_arrays(self.device, *subsample)
        arrays["rows"][:], arrays["offsets"][:] = partition
        arrays["loss_rows"][:], arrays["loss_offsets"][:] = loss_partition

    def _select_models(self, envs: Tensor | slice | int) -> tuple[list[Tensor], list[Tensor]]:
        return self._split_models(self.get_parameters()[envs], envs)

    def _split_models(
        self, models: Tensor, envs: Tensor | slice | int
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters of `models` (…, P), and the buffers of their `envs`."""
        return self.network.split_parameters(models), [b[envs] for b in self.get_buffers()]

    def _sum_gradients(self, updates: LazyUpdates, user_weights: FloatArray) -> Tensor:
        """(B, P) The gradients of the sum of the losses of all samples, each times its user's entry
        of `user_weights` (B, U). Under batch norm, this also sets `updates.buffer_deltas`."""
        batched, arrays = cast(BatchedNetwork, self.training), self.state.trainer_arrays
        is_trained = updates.mask if self.averages_buffers else user_weights != 0
        counts, user_ranks = self.state.sample_counts * is_trained, is_trained.cumsum(axis=1)
        totals = counts.sum(axis=1)
        order = np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)]
        envs, ends, weights, ranks = runtime.upload_arrays(
            self.device, order, counts[order].cumsum(axis=1), user_weights[order], user_ranks[order]
        )
        # Position j among an env's selected samples belongs to the first user whose end exceeds j.
        positions = torch.arange(totals.max(), device=self.device)
        is_sample = positions < ends[:, -1:]
        positions = positions * is_sample  # padding repeats the first sample
        users = torch.searchsorted(ends, positions, right=True)
        shifts = arrays["offsets"][envs, 1:] - ends
        rows = arrays["rows"][envs[:, None], positions + shifts.gather(1, users)]
        weights = weights.to(self.network.dtype).gather(1, users) * is_sample
        sums, groups = torch.zeros_like(self.get_parameters()), None
        updates.buffer_deltas = [
            torch.zeros_like(b) for b in self.get_buffers() if self.averages_buffers
        ]
        for part in batched.split_models(totals[order]):
            window = part, slice(totals[order[part.start]])
            if self._has_batch_norm:
                sample_ranks = ranks[part].gather(1, users[window]) * is_sample[window]
                group_ranks = torch.arange(1, user_ranks[order[part]].max() + 1, device=self.device)
                groups = (sample_ranks[:, None] == group_ranks[:, None]).to(self.network.dtype)
            parameters, buffers = self._select_models(envs[part])
            gradients = batched.compute_gradients(
                parameters, buffers, self.data.train, rows[window], weights[window], groups
            )
            sums[envs[part]] = torch.cat([g.reshape(len(g), -1) for g in gradients], 1)
            for delta, new, old in zip(
                updates.buffer_deltas, buffers, self.get_buffers(), strict=False
            ):
                delta[envs[part]] = local_training.subtract_buffers(new, old[envs[part]])
        return sums

    def _iterate_outputs(
        self, envs: Tensor | None, features: Tensor, rows: Tensor
    ) -> Iterator[tuple[slice, Tensor]]:
        """For chunks of `envs`, or of all envs: the chunk, and its outputs for `rows`."""
        for part in self.evaluation.split_models(np.full(len(rows), rows.shape[1])):
            models = self._select_models(part if envs is None else envs[part])
            yield part, self.evaluation.compute_outputs(*models, features, rows[part])

    def _evaluate_models(self) -> None:
        means = self._compute_user_means().numpy(force=True)  # the step's only device-to-host copy
        state, counts = self.state, self.state.sample_counts
        with np.errstate(all="ignore"):  # a diverged model's losses need not be finite
            state.loss[:] = np.einsum("bu,bu->b", means[:, :, 0], counts) / counts[0].sum()
            if self.scenario.reports != "none":
                state.user_loss[:], state.residual[:] = means[:, :, 0], means[:, :, 1:]

    def _compute_user_means(self) -> Tensor:
        """(B, U, 1) Each user's mean loss; with reports, followed by its mean residuals."""
        arrays, samples, chunks = self.state.trainer_arrays, self.data.train, []
        rows, offsets = arrays["loss_rows"], arrays["loss_offsets"]
        for part, outputs in self._iterate_outputs(None, samples.features, rows):
            values = samples.compute_losses(outputs, rows[part])[:, :, None]
            if self.scenario.reports != "none":
                values = torch.cat([values, samples.compute_residuals(outputs, rows[part])], 2)
            chunks.append(_average_segments(values.double(), offsets[part]))
        return torch.cat(chunks)
