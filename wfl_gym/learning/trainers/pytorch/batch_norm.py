"""Batch norm over several users' minibatches, or over a padded one, in a single pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def find_batch_norm_layers(module: nn.Module) -> list[nn.Module]:
    """The layers that normalize by their minibatch in the module's current mode."""
    layers = (m for m in module.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    return [layer for layer in layers if layer.training]


class GroupedBatchNorm(TorchFunctionMode):
    """Normalizes each of S groups of n samples by the group's own statistics.

    The running statistics become the mean of the groups' results, weighted by their sizes as in
    FedAvg. A group of one sample is normalized by the running statistics, and does not change them.

    Args:
        groups: (S, n) 1 where a sample is in a group, and 0 elsewhere. Padding is in no group.
    """

    def __init__(self, groups: Tensor) -> None:
        super().__init__()
        self._groups, self._sizes = groups, groups.sum(1, keepdim=True)
        self._mean_weights = groups / self._sizes.clamp(min=1)
        self._updated: list[Tensor] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.batch_norm and kwargs.pop("training"):
            return self._normalize_groups(*args, **kwargs)
        return function(*args, **kwargs)

    def _normalize_groups(
        self,
        inputs: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        # torch's fused operator is faster on images. A second use of a layer would read the
        # groups' mean running statistics, and not each group's own.
        if inputs.ndim != 2 or any(running_mean is tensor for tensor in self._updated):
            raise NotImplementedError("expected (samples, features) inputs, and one call per layer")
        sizes, mean = self._sizes, self._mean_weights @ inputs
        if running_mean is not None:
            mean = torch.where(sizes > 1, mean, running_mean)
        centered = inputs - self._expand_to_samples(mean)
        variance = self._mean_weights @ (centered * centered)
        if running_mean is not None:
            variance = torch.where(sizes > 1, variance, running_var)
            unbiased = variance.detach() * (sizes / (sizes - 1).clamp(min=1))
            factors = (sizes * (momentum / sizes.sum()))[:, 0]
            running_mean.add_(factors @ (mean.detach() - running_mean))
            running_var.add_(factors @ (unbiased - running_var))
            self._updated.append(running_mean)
        scale = (variance + eps).rsqrt()
        outputs = centered * self._expand_to_samples(scale if weight is None else scale * weight)
        return outputs if bias is None else outputs + bias

    def _expand_to_samples(self, values: Tensor) -> Tensor:
        return values if len(values) == 1 else self._groups.T @ values
