"""The layers that the actor and the critic of `pointer` have in common."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from wfl_agents.pointer.costs import COST_FEATURE_COUNT
from wfl_agents.pointer.features import USER_FEATURE_COUNT, Features
from wfl_agents.pointer.problem import PROBLEM_FEATURE_COUNT
from wfl_agents.pointer.uplink import UPLINK_CHANNEL_COUNT

HEAD_COUNT = 2
CONTEXT_SIZE = 96
Activation = Callable[[Tensor], Tensor]


class Encoding(NamedTuple):
    features: Features
    users: Tensor  # (B, U, width)
    cell: Tensor  # (B, width)
    context: Tensor | None  # (B, CONTEXT_SIZE): the cell in its problem, if that is known


class Encoder(nn.Module):
    """Message passing between users, with the inner products of residuals as edge weights."""

    def __init__(self, width: int, depth: int, activation: Activation) -> None:
        super().__init__()
        self.activation = activation
        self.embedding = nn.Linear(USER_FEATURE_COUNT, width)
        self.uplink_embedding = nn.Parameter(torch.zeros(UPLINK_CHANNEL_COUNT, width))
        self.user_layers = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(depth))
        self.cell_layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(depth))
        self.cell_output = nn.Linear(width, width)
        self.cost_embedding = nn.Parameter(torch.zeros(COST_FEATURE_COUNT, width))
        self.problem_embedding = nn.Parameter(torch.zeros(PROBLEM_FEATURE_COUNT, width))
        self.problem_weights = nn.Parameter(
            torch.zeros(PROBLEM_FEATURE_COUNT, USER_FEATURE_COUNT * width)
        )
        self.problem_context = nn.Linear(width + PROBLEM_FEATURE_COUNT, CONTEXT_SIZE)

    def forward(self, features: Features) -> Encoding:
        if (problem := features.problem) is None:
            users = self.embedding(features.users)
        else:
            # Each problem has its own weights, since an input's meaning depends on it.
            weights = self.embedding.weight.T
            weights = torch.addmm(weights.flatten(), problem, self.problem_weights, alpha=0.5)
            bias = torch.addmm(self.embedding.bias, problem, self.problem_embedding)[:, None]
            users = torch.baddbmm(bias, features.users, weights.unflatten(1, (-1, bias.shape[2])))
        if features.costs is not None:
            users += features.costs.users @ self.cost_embedding
        if features.uplink is not None:
            users += features.uplink.amax(1) @ self.uplink_embedding
        users = self.activation(users)
        fraction = features.sample_fraction[:, None]
        sources = (features.residuals * (3 * fraction[..., None])).mT
        for user_layer, cell_layer in zip(self.user_layers, self.cell_layers, strict=True):
            # Half of the channels use each kind of residual. No U×U matrix is formed.
            halves = users.unflatten(2, (2, -1)).transpose(1, 2)
            messages = (features.residuals @ (sources @ halves)).unbind(1)
            update = user_layer(torch.cat([users, *messages], 2)) + cell_layer(fraction @ users)
            users = users + self.activation(update)
        mean, context = (fraction @ users)[:, 0], None
        if problem is not None:
            context = self.activation(self.problem_context(torch.cat([mean, problem], 1)))
        return Encoding(features, users, self.activation(self.cell_output(mean)), context)


class UpdateProxy(nn.Module):
    """Vectors in class space that represent the users' updates, less a target for their average.

    The vectors and the target are learned combinations of the current and the initial residuals.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.coefficients = nn.Linear(width, 4 * HEAD_COUNT)

    def forward(self, users: Tensor, residuals: Tensor, target: Tensor) -> Tensor:
        """(B, HEAD_COUNT·C, N), for the embeddings (B, N, width) and `residuals` (B, 2, N, C)."""
        coefficients = self._compute_coefficients(users, 0)[:, :, :, None]
        current, initial = residuals.mT.contiguous()[:, :, None].unbind(1)
        first, second = coefficients.unbind(2)
        return torch.addcmul(first * current, second, initial).flatten(1, 2) - target

    def compute_target(self, encoding: Encoding) -> Tensor:
        """(B, HEAD_COUNT·C, 1)"""
        features = encoding.features
        weights = (
            self._compute_coefficients(encoding.users, 1) * features.sample_fraction[:, None, None]
        )
        return (weights.flatten(2) @ features.residuals.flatten(1, 2)).flatten(1)[..., None]

    def _compute_coefficients(self, users: Tensor, half: int) -> Tensor:
        """(B, HEAD_COUNT, 2, N). Half 0 of the layer is for updates, and half 1 for targets."""
        weight, bias = (each.chunk(2)[half] for each in self.coefficients.parameters())
        return functional.linear(users, weight, bias).mT.contiguous().unflatten(1, (-1, 2))


def apply_normalized_relu(inputs: Tensor) -> Tensor:
    """Without the layer normalization, most units become inactive in a long run."""
    scale = inputs.new_full(inputs.shape[-1:], 0.5)
    return functional.layer_norm(inputs, scale.shape, scale).relu_()


def create_zero_layer(input_size: int, output_size: int) -> nn.Linear:
    layer = nn.Linear(input_size, output_size)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
