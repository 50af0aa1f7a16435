"""Faster CPU versions of a small CNN's operators, for channels-last tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from wfl_gym.learning.trainers.pytorch.max_pooling import try_max_pool
from wfl_gym.learning.trainers.pytorch.sparse_convolution import try_sparse_convolution

_RELU_FUNCTIONS = (functional.relu, torch.relu, Tensor.relu)


class ImageOperators(TorchFunctionMode):
    """Replaces `conv2d` and `max_pool2d` where their arguments allow it."""

    # The last ReLU's input and output, and the sum of their counts of in-place operations
    _last_relu: tuple[Tensor, Tensor, int] | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, result = kwargs or {}, None
        if function is functional.conv2d:
            result = try_sparse_convolution(*args, **kwargs)
        elif function is functional.max_pool2d:
            result = self._pool_before_relu(*args, **kwargs)
        if result is None:
            result = function(*args, **kwargs)
        if function in _RELU_FUNCTIONS and args and result.requires_grad and result is not args[0]:
            self._last_relu = args[0], result, args[0]._version + result._version
        return result

    def _pool_before_relu(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        """The two commute, and in this order ReLU's backward pass has a quarter of the values."""
        if self._last_relu is not None:
            relu_inputs, outputs, version = self._last_relu
            if inputs is outputs and relu_inputs._version + outputs._version == version:
                result = try_max_pool(relu_inputs, *args, **kwargs)
                return None if result is None else result.relu()
        return try_max_pool(inputs, *args, **kwargs)
