"""Trial passes that check a module's gradients, and select a batching that reproduces them."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wfl_gym.learning.trainers.pytorch.batch_norm import GroupedBatchNorm, find_batch_norm_layers
from wfl_gym.learning.trainers.pytorch.batching import BatchedNetwork, count_model_bytes
from wfl_gym.learning.trainers.pytorch.network import Network
from wfl_gym.learning.trainers.pytorch.runtime import seed_generators
from wfl_gym.learning.trainers.pytorch.samples import DeviceSamples, select_probe_samples

_USER_SIZES = (2, 3)  # the samples of the probe's two users
_PERTURBATION = 0.02  # on the parameters, since a zero initialization can hide a layer
_TOLERANCE = 1e-3


class _Reference(NamedTuple):
    """The results of the module itself, which ran on each user's samples separately."""

    parameters: list[Tensor]
    buffers: list[Tensor]
    outputs: Tensor
    gradients: list[Tensor]  # of the sum of the users' mean losses; none in eval mode
    sample_bytes: int
    has_batch_norm: bool
    mean_buffers: list[Tensor]  # FedAvg of the users' buffers after the pass


def probe_training_step(network: Network) -> bool:
    """Whether a training step changes a buffer. If the step fails, raise a `ValueError`."""
    samples, original = _select_samples(network), [t.clone() for t in network.get_tensors()]
    network.load_tensors(original)
    network.set_mode(True)
    try:
        with seed_generators(network.device, 0), torch.enable_grad(), warnings.catch_warnings():
            # A reentrant checkpoint of the first layer would leave that layer without gradients.
            warnings.filterwarnings("error", "None of the inputs have requires_grad")
            loss = samples.compute_mean_loss(
                network.compute_outputs(samples.features), samples.targets
            )
            torch.autograd.grad(loss, list(network.parameters.values()), allow_unused=True)
    except Exception as error:
        raise ValueError(
            f"model fails in a training step on {len(samples.features)} samples (activation "
            f"checkpointing requires use_reentrant=False): {error}"
        ) from error
    is_unchanged = _are_equal(network.get_buffers(), original[len(network.parameters) :])
    network.load_tensors(original)
    return not is_unchanged


def find_batching(network: Network, is_training: bool) -> BatchedNetwork | None:
    """The fastest batching that reproduces the module in this mode, if there is one."""
    original = [p.clone() for p in network.parameters.values()]
    buffers = [buffer.clone() for buffer in network.get_buffers()]
    with seed_generators(network.device, 0) as generators, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*batching rule")  # `vmap` would loop over the models
        samples = _select_samples(network)
        parameters = [p + _PERTURBATION * torch.randn_like(p) for p in original]
        states = [generator.get_state() for generator in generators]
        reference = None
        with contextlib.suppress(Exception):  # an operator may not support the probe
            reference = _run_reference(network, samples, parameters, buffers, is_training)
        if not _are_equal(states, [generator.get_state() for generator in generators]):
            reference = None
        # A batched pass substitutes the parameters. NaN exposes any use of the module's own, by an
        # alias or by a checkpoint's recomputation in the backward pass.
        network.load_tensors([*(torch.full_like(p, torch.nan) for p in original), *buffers])
        batched = reference and _select_batching(network, samples, reference, is_training)
        network.load_tensors([*original, *buffers])
    return batched


def _select_batching(
    network: Network, samples: DeviceSamples, reference: _Reference, is_training: bool
) -> BatchedNetwork | None:
    for options in _list_options(network):
        batched = BatchedNetwork(
            *(network, is_training, reference.sample_bytes, count_model_bytes(network)),
            reference.has_batch_norm,
            *options,
        )
        with contextlib.suppress(Exception):
            if _matches_reference(batched, samples, reference):
                return batched
    return None


def _list_options(network: Network) -> list[tuple[bool, bool]]:
    """(is_vectorized, is_channels_last), the fastest first."""
    has_convolution = any(parameter.ndim == 4 for parameter in network.parameters.values())
    if has_convolution and network.device.type == "cpu":
        return [(False, True), (False, False)]
    return [(True, False), (False, False)]


def _select_samples(network: Network) -> DeviceSamples:
    samples = select_probe_samples(network.population, sum(_USER_SIZES))
    return DeviceSamples(samples.features.to(network.device), samples.targets.to(network.device))


def _run_reference(
    network: Network,
    samples: DeviceSamples,
    parameters: list[Tensor],
    buffers: list[Tensor],
    is_training: bool,
) -> _Reference | None:
    """None if samples affect each other or a pass changes a tensor, other than by batch norm."""
    network.set_mode(is_training)
    leaves, features = list(network.parameters.values()), samples.features
    layers = find_batch_norm_layers(network.module)
    outputs, user_gradients, mean_buffers = (
        [],
        [],
        [torch.zeros_like(b, dtype=torch.float64) for b in buffers if layers],
    )
    for rows in torch.arange(len(features), device=network.device).split(_USER_SIZES):
        network.load_tensors([*parameters, *buffers])
        with torch.set_grad_enabled(is_training):
            outputs.append(network.compute_outputs(features[rows]))
            if is_training:
                loss = samples.compute_losses(outputs[-1], rows).mean()
                user_gradients.append(torch.autograd.grad(loss, leaves, materialize_grads=True))
        statistics = {id(buffer) for layer in layers for buffer in layer.buffers(recurse=False)}
        pairs = zip(network.get_tensors(), [*parameters, *buffers], strict=True)
        if not all(id(new) in statistics or torch.equal(new, old) for new, old in pairs):
            return None
        for mean, buffer in zip(mean_buffers, network.get_buffers(), strict=False):
            mean += buffer.double() * (len(rows) / len(features))
    has_hooks = any(leaf._backward_hooks for leaf in leaves)
    if has_hooks or not _are_samples_independent(network, features, bool(layers)):
        return None
    gradients = list(map(torch.add, *user_gradients)) if is_training else []
    sample_bytes = _count_saved_bytes(network, features[:3]) - _count_saved_bytes(
        network, features[:2]
    )
    sample_bytes = max(sample_bytes, network.input_bytes) + 4 * outputs[0][0].nbytes
    return _Reference(
        parameters, buffers, torch.cat(outputs), gradients, sample_bytes, bool(layers), mean_buffers
    )


def _are_samples_independent(network: Network, features: Tensor, has_batch_norm: bool) -> bool:
    """Whether three samples' outputs are bitwise independent of a fourth, which is padding."""
    groups = torch.tensor([[1, 1, 1, 0]], dtype=network.dtype, device=network.device)
    outputs = []
    for last_row in (3, 4):
        with (
            torch.set_grad_enabled(network.module.training),
            GroupedBatchNorm(groups) if has_batch_norm else contextlib.nullcontext(),
        ):
            outputs.append(network.compute_outputs(features[[0, 1, 2, last_row]])[:3])
    return torch.equal(*outputs)


def _count_saved_bytes(network: Network, features: Tensor) -> int:
    """The size of the activations that a backward pass would need, with no layer frozen."""
    saved: dict[int, Tensor] = {}

    def record_tensor(tensor: Tensor) -> None:
        saved[tensor.data_ptr()] = tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda _: _):
        network.compute_outputs(features.clone().requires_grad_().clone())
    return sum(tensor.nbytes for tensor in saved.values())


def _matches_reference(
    batched: BatchedNetwork, samples: DeviceSamples, reference: _Reference
) -> bool:
    """Whether one pass over both users' samples gives the reference's results."""
    device = batched.network.device
    sample_weights = [1 / size for size in _USER_SIZES for _ in range(size)]
    for model_count in range(1, 2 + batched.is_vectorized):
        parameters, buffers = (
            [torch.stack([tensor] * model_count) for tensor in tensors]
            for tensors in (reference.parameters, reference.buffers)
        )
        rows = torch.arange(sum(_USER_SIZES), device=device).expand(model_count, -1)
        groups = None
        if batched.has_batch_norm:
            groups = torch.block_diag(*map(torch.ones, _USER_SIZES))
            groups = groups.to(device, batched.network.dtype).expand(model_count, -1, -1)
        else:
            outputs = batched.compute_outputs(parameters, buffers, samples.features, rows)
            if not _are_close([outputs[-1]], [reference.outputs]):
                return False
        if batched.is_training:
            weights = torch.tensor([sample_weights] * model_count, device=device)
            gradients = batched.compute_gradients(
                parameters, buffers, samples, rows, weights, groups
            )
            if not _are_close([gradient[-1] for gradient in gradients], reference.gradients):
                return False
        pairs = zip(buffers, reference.mean_buffers, strict=False)
        if not all(_are_close([buffer[-1]], [mean]) for buffer, mean in pairs):
            return False
    return True


def _are_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return all(map(torch.equal, first, second))


def _are_close(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    first, second = (torch.cat([t.reshape(-1).double() for t in ts]) for ts in (actual, expected))
    error = torch.where(first == second, 0, first - second)  # a masked logit may be −inf
    return bool(error.norm() <= _TOLERANCE * second.nan_to_num(0, 0, 0).norm())
