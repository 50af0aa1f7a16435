"""The layers that the actor and the critic of `pointer` have in common."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from wfl_agents.pointer.features import USER_FEATURE_COUNT, Features
from wfl_agents.pointer.uplink import UPLINK_CHANNEL_COUNT

HEAD_COUNT = 2


class Encoding(NamedTuple):
    features: Features
    users: Tensor  # (B, U, width)
    cell: Tensor  # (B, width)


class Encoder(nn.Module):
    """Message passing between users, with the inner products of residuals as edge weights."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Linear(USER_FEATURE_COUNT, width)
        self.uplink_embedding = nn.Parameter(torch.zeros(UPLINK_CHANNEL_COUNT, width))
        self.user_layers = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(depth))
        self.cell_layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(depth))
        self.cell_output = nn.Linear(width, width)

    def forward(self, features: Features) -> Encoding:
        users = self.embedding(features.users)
        if features.uplink is not None:
            users = users + features.uplink.amax(1) @ self.uplink_embedding
        users = users.relu()
        fraction = features.sample_fraction[:, None]
        sources = (features.residuals * (3 * fraction[..., None])).mT
        for user_layer, cell_layer in zip(self.user_layers, self.cell_layers, strict=True):
            # Half of the channels use each kind of residual. No U×U matrix is formed.
            halves = users.unflatten(2, (2, -1)).transpose(1, 2)
            messages = (features.residuals @ (sources @ halves)).unbind(1)
            update = user_layer(torch.cat([users, *messages], 2)) + cell_layer(fraction @ users)
            users = users + update.relu()
        return Encoding(features, users, self.cell_output((fraction @ users)[:, 0]).relu())


class UpdateProxy(nn.Module):
    """Vectors in class space that stand for the users' updates, less a target for their average.

    The vectors and the target are learned combinations of the current and the initial residuals.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.coefficients = nn.Linear(width, 4 * HEAD_COUNT)

    def forward(self, encoding: Encoding) -> Tensor:
        """(B, U, HEAD_COUNT·C)"""
        features = encoding.features
        coefficients = self.coefficients(encoding.users).unflatten(2, (-1, 2, 1))
        current, initial = features.residuals[:, :, :, None].unbind(1)
        vectors = coefficients[:, :, :, 0] * current + coefficients[:, :, :, 1] * initial
        updates, targets = vectors.flatten(2).chunk(2, 2)
        return updates - features.sample_fraction[:, None] @ targets


def create_zero_layer(input_size: int, output_size: int) -> nn.Linear:
    layer = nn.Linear(input_size, output_size)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
