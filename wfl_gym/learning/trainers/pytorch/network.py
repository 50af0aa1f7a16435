"""A scenario's module, as a function of a flat parameter vector and of buffers."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from wfl_gym.learning.partitions.population import Population
from wfl_gym.learning.trainers import dense
from wfl_gym.learning.trainers.pytorch import ownership
from wfl_gym.learning.trainers.pytorch.models import build_model
from wfl_gym.learning.trainers.pytorch.ownership import get_named_tensors
from wfl_gym.learning.trainers.pytorch.runtime import isolate_runtime, seed_generators
from wfl_gym.learning.trainers.pytorch.samples import select_probe_samples
from wfl_gym.scenario import Scenario


class Network:
    """One module instance, into which each user's and each env's tensors are loaded.

    Attributes:
        parameters: The module's trainable parameters by name, in the flat vector's order.
        buffer_names: Its other tensors: frozen parameters and buffers.
        dtype: The flat vector's, which is at least float32.
    """

    def __init__(self, scenario: Scenario, population: Population, device: torch.device) -> None:
        self._scenario, self.population, self.device = scenario, population, device
        is_dense = scenario.model in dense.MODEL_NAMES
        self._input_shape = (population.input_size,) if is_dense else population.sample_shape
        with seed_generators(device, 0):
            module = self._build_module()
            ownership.validate_tensors(module)
            # Training overwrites the module, so layers that the function reuses are copied.
            self._is_shared = is_shared = ownership.share_state(module, self._build_module())
            self.module = (ownership.copy_module(module) if is_shared else module).eval().to(device)
            dtypes = (p.dtype for p in self.module.parameters() if p.is_floating_point())
            dtype = next(dtypes, torch.float32)
            with ownership.ForbidTensors(get_named_tensors(module).values() if is_shared else ()):
                self._select_input_dtype([dtype] + [torch.int64] * population.has_integer_inputs)
        self.parameters = {n: p for n, p in self.module.named_parameters() if p.requires_grad}
        if not self.parameters:
            raise ValueError("model has no parameter to train")
        tensors = get_named_tensors(self.module)
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self.buffer_names = [name for name in tensors if name not in self.parameters]
        ordered = [tensors[name] for name in (*self.parameters, *self.buffer_names)]
        self._bindings = [_find_bindings(self.module, tensor) for tensor in ordered]
        self.sizes = [parameter.numel() for parameter in self.parameters.values()]
        self.input_bytes = population.train.features[0].nbytes
        self.dtype = torch.promote_types(dtype, torch.float32)

    def __reduce__(self) -> tuple[Any, ...]:
        # A forward pass may leave tensors in the module's attributes that cannot be copied.
        return _rebuild_network, (self._scenario, self.population, self.device)

    def get_buffers(self) -> list[Tensor]:
        # A forward pass may replace a buffer, so no reference to one is kept.
        return [table[key] for (table, key), *_ in self._bindings[len(self.parameters) :]]

    def get_tensors(self) -> list[Tensor]:
        return [*self.parameters.values(), *self.get_buffers()]

    def draw_model(self, seed: int) -> tuple[Tensor, list[Tensor]]:
        """A new module's flat parameters (P,) and buffers, which do not depend on the device."""
        with seed_generators(self.device, seed):
            module = self._build_module()
            if any(map(nn.parameter.is_lazy, get_named_tensors(module).values())):
                module = ownership.copy_module(module) if self._is_shared else module
                module.eval()(self._create_probe_inputs(torch.device("cpu")))
        tensors = get_named_tensors(module)
        if {name: tensor.shape for name, tensor in tensors.items()} != self._shapes:
            raise ValueError("model must return the same architecture each time")
        flat = torch.cat([tensors[name].reshape(-1).to(self.dtype) for name in self.parameters])
        return flat, [tensors[name] for name in self.buffer_names]

    def split_parameters(self, flat: Tensor) -> list[Tensor]:
        """Views of `flat` (…, P), with the shape (…, *shape) of each parameter."""
        parts = zip(flat.split(self.sizes, -1), self.parameters.values(), strict=True)
        return [part.view((*flat.shape[:-1], *parameter.shape)) for part, parameter in parts]

    def load_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite the tensors of `get_tensors`."""
        targets = self.get_tensors()
        torch._foreach_copy_(targets, list(map(_cast_like, tensors, targets)))

    def cast_buffers(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        """`buffers` in the module's dtypes. Those that already have them are not copied."""
        return list(map(_cast_like, buffers, self.get_buffers()))

    def set_mode(self, is_training: bool) -> None:
        if self.module.training != is_training:
            self.module.train(is_training)

    def compute_outputs(self, features: Tensor) -> Tensor:
        """(n, outputs) for `features` (n, inputs)."""
        inputs = features.to(self._input_dtype).view(-1, *self._input_shape)
        with _SingleValueBatchNorm() if len(inputs) == 1 else contextlib.nullcontext():
            return _get_main_output(self.module(inputs)).reshape(len(inputs), -1)

    def compute_outputs_with(self, tensors: Sequence[Tensor], features: Tensor) -> Tensor:
        """`compute_outputs` with `tensors` in place of the module's parameters and buffers."""
        # `torch.func.functional_call` does not restore a layer that occurs twice in a module.
        originals = self.get_tensors()
        try:
            self._set_tensors(map(_cast_like, tensors, originals))
            return self.compute_outputs(features)
        finally:
            self._set_tensors(originals)

    def _set_tensors(self, tensors: Iterable[Tensor]) -> None:
        for bindings, tensor in zip(self._bindings, tensors, strict=True):
            for table, key in bindings:
                table[key] = tensor

    def _build_module(self) -> nn.Module:
        population = self.population
        with torch.device("cpu"):  # overrides the caller's default device
            return build_model(self._scenario, population.sample_shape, population.output_size)

    def _create_probe_inputs(self, device: torch.device) -> Tensor:
        features = select_probe_samples(self.population, 2).features
        return features.to(device, self._input_dtype).view(2, *self._input_shape)

    def _select_input_dtype(self, dtypes: list[torch.dtype]) -> None:
        """Use the first of `dtypes` that the module accepts, and check the outputs' size."""
        self._input_dtype, population = dtypes[0], self.population
        try:
            size = _get_main_output(self.module(self._create_probe_inputs(self.device))).numel() / 2
        except (RuntimeError, AttributeError, ValueError, IndexError, TypeError) as error:
            if dtypes[1:]:
                return self._select_input_dtype(dtypes[1:])
            raise ValueError(
                f"model fails on samples of shape {self._input_shape}: {error}"
            ) from error
        population.expand_classes(int(size))
        if size != (expected_size := population.output_size):
            raise ValueError(f"model gives {size:g} outputs; the data needs {expected_size}")


class _SingleValueBatchNorm(TorchFunctionMode):
    """Batch norm with one value per channel has no variance, so it uses the running statistics."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.batch_norm and args[0].numel() == args[0].shape[1]:
            inputs, running_mean, *rest = args
            if running_mean is None:
                return function(torch.cat([inputs, inputs]), None, *rest, **kwargs)[:1]
            kwargs |= {"training": False}
        return function(*args, **kwargs)


def _rebuild_network(scenario: Scenario, population: Population, device: torch.device) -> Network:
    with isolate_runtime(device):
        return Network(scenario, population, device)


def _find_bindings(module: nn.Module, tensor: Tensor) -> list[tuple[dict[str, Any], str]]:
    """Each (dict, key) under which a layer holds `tensor`. A tied weight has several."""
    tables = [table for layer in module.modules() for table in (layer._parameters, layer._buffers)]
    return [(table, key) for table in tables for key, value in table.items() if value is tensor]


def _cast_like(values: Tensor, target: Tensor) -> Tensor:
    if values.dtype == target.dtype:
        return values
    return (values if target.is_floating_point() else values.round()).to(target.dtype)


def _get_main_output(outputs: Any) -> Tensor:
    """The tensor that the loss applies to, without any auxiliary outputs."""
    if isinstance(outputs, Mapping):
        outputs = outputs.get("logits", outputs.get("out"))
    elif isinstance(outputs, tuple | list):
        outputs = outputs[0]
    if not isinstance(outputs, Tensor):
        raise ValueError(
            'expected a tensor, a tuple that starts with one, or a dict with the key "logits" or '
            '"out" as the output'
        )
    return outputs
