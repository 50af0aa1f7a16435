"""Forward and backward passes of one model after another, for modules that cannot be batched."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wfl_gym.learning.trainers.pytorch.batching import MEMORY_BUDGETS, count_model_bytes
from wfl_gym.learning.trainers.pytorch.network import Network
from wfl_gym.learning.trainers.pytorch.runtime import seed_generators
from wfl_gym.learning.trainers.pytorch.samples import DeviceSamples, gather_rows
from wfl_gym.utils.arrays import IntArray

_CHUNK_SIZE = 256  # samples in an evaluation pass; such a module's outputs may depend on it

RandomState = int | list[Tensor]  # a seed, or the global generators' states


class SequentialNetwork(NamedTuple):
    """Loads each of G models into the module itself. The arguments are `BatchedNetwork`'s."""

    network: Network

    def split_models(self, row_counts: IntArray) -> Iterator[slice]:
        network = self.network
        model_bytes = (
            count_model_bytes(network) + int(row_counts.max(initial=0)) * network.input_bytes
        )
        size = max(MEMORY_BUDGETS[network.device.type] // model_bytes, 1)
        return (slice(start, start + size) for start in range(0, len(row_counts), size))

    def compute_outputs(
        self,
        parameters: Sequence[Tensor],
        buffers: Sequence[Tensor],
        features: Tensor,
        rows: Tensor,
    ) -> Tensor:
        """(G, n, outputs) in eval mode."""
        network, outputs = self.network, []
        network.set_mode(False)
        for model_rows, *tensors in zip(rows, *parameters, *buffers, strict=True):
            network.load_tensors(tensors)
            with seed_generators(network.device, 0):  # some modules are random in eval mode too
                parts = model_rows.split(_CHUNK_SIZE)
                outputs.append(torch.cat([network.compute_outputs(features[p]) for p in parts]))
        return torch.stack(outputs)

    def compute_gradients(
        self,
        parameters: Sequence[Tensor],
        buffers: Sequence[Tensor],
        samples: DeviceSamples,
        rows: Tensor,
        sizes: IntArray,
        random_states: list[RandomState],
    ) -> Sequence[Tensor]:
        """Each model's gradient of its mean loss on its first `sizes` (G,) `rows`, in train mode.

        Tensors that a forward pass modifies, and `random_states`, are updated in place.
        """
        network, gradients = self.network, []
        leaves = list(network.parameters.values())
        network.set_mode(True)
        models = zip(
            *(gather_rows(table, rows) for table in samples[:2]), *parameters, *buffers, strict=True
        )
        with seed_generators(network.device, 0) as generators:
            for index, (features, targets, *tensors) in enumerate(models):
                size, state = sizes[index], random_states[index]
                for position, generator in enumerate(generators):
                    if isinstance(state, int):
                        generator.manual_seed(state)
                    else:
                        generator.set_state(state[position])
                network.load_tensors(tensors)
                with torch.enable_grad():
                    loss = samples.compute_mean_loss(
                        network.compute_outputs(features[:size]), targets[:size]
                    )
                gradients.append(torch.autograd.grad(loss, leaves, materialize_grads=True))
                torch._foreach_copy_(tensors, network.get_tensors())
                random_states[index] = [generator.get_state() for generator in generators]
        return [
            torch.stack([g.to_dense() for g in group]) for group in zip(*gradients, strict=True)
        ]
