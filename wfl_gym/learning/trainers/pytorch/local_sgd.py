"""The local optimizer, for one user's model or for a batch of users' models."""

from collections.abc import Sequence

import torch
from torch import Tensor

from wfl_gym.scenario import Scenario


class LocalSGD:
    """`torch.optim.SGD` with a proximal term and a gradient correction, for G users.

    Each tensor has a leading axis of length G, as `learning_rates` does. `step` updates
    `parameters` in place.
    """

    def __init__(
        self,
        scenario: Scenario,
        parameters: Sequence[Tensor],
        start_parameters: Sequence[Tensor],
        corrections: Sequence[Tensor] | None,
        learning_rates: Tensor,
        proximal: float,
    ) -> None:
        self._scenario, self._parameters, self._proximal = scenario, parameters, proximal
        self._start_parameters, self._corrections = start_parameters, corrections
        self._learning_rates = [learning_rates.view(-1, *[1] * (p.ndim - 1)) for p in parameters]
        self._velocities = [torch.zeros_like(p) for p in parameters if scenario.momentum]

    def step(self, gradients: Sequence[Tensor]) -> None:
        """Update the first `len(gradients[0])` users, since the others have finished."""
        scenario, count = self._scenario, len(gradients[0])
        for index, gradient in enumerate(gradients):
            parameter, learning_rate = self._parameters[index], self._learning_rates[index]
            if count < len(parameter):
                parameter, learning_rate = parameter[:count], learning_rate[:count]
            if self._corrections is not None:
                gradient = gradient + self._corrections[index][:count]
            if scenario.weight_decay:
                gradient = gradient.add(parameter, alpha=scenario.weight_decay)
            if self._proximal:
                delta = parameter - self._start_parameters[index][:count]
                gradient = gradient.add(delta, alpha=self._proximal)
            if scenario.momentum:
                gradient = self._velocities[index][:count].mul_(scenario.momentum).add_(gradient)
            parameter.addcmul_(gradient, learning_rate, value=-1)
