"""The interference between senders on a block, as inputs to `pointer`'s actor and critic."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from wfl_agents.pointer.features import Features
from wfl_agents.pointer.uplink import DECADES_PER_UNIT, MIN_LOG_SINR

INTERFERENCE_FEATURE_COUNT = 4


def compute_interference_features(
    features: Features, blocks: slice, users: Tensor, interferer_count: int
) -> Tensor:
    """(B, n, K, U, 4): how a candidate on n `blocks` and the earlier `users` (B, K, R) interfere.

    The features are x and 4x(1 − x), for x the interferers' fraction of the power at the
    candidate's station, and for x the candidate's fraction at each interferer's station. An entry
    shares its block with `interferer_count` others.
    """
    log_sinr, shares_block = _get_interference_inputs(features)
    shares_block = shares_block[:, blocks].tril((blocks.start or 0) - 1)
    sinr = _convert_to_power(log_sinr[:, blocks])
    # Only these earlier entries interfere, and one block has few.
    is_relevant = shares_block.amax(1)
    count = min(sinr.shape[1] * interferer_count, is_relevant.shape[1])
    entries = is_relevant.topk(count).indices[:, None]
    users = users.take_along_dim(entries, 2)
    is_interferer = shares_block.take_along_dim(entries, 2)[:, :, None] * (
        users[:, None] < sinr.shape[2]
    )
    interference = (is_interferer * _gather_powers(sinr, users)).sum(3, keepdim=True)
    suffered = interference / (interference + sinr[:, :, None])
    sinr = _convert_to_power(log_sinr.take_along_dim(entries.mT, 1))
    signal = _gather_powers(sinr, users).diagonal(dim1=1, dim2=3)[..., None]
    caused = sinr[:, None] / (sinr[:, None] + signal)
    columns = [suffered, 4 * suffered * (1 - suffered)]
    for values in (caused, 4 * caused * (1 - caused)):
        columns.append(torch.einsum("bnkr,bkru->bnku", is_interferer, values))
    return torch.stack(columns, 4)


class ReceptionModel(nn.Module):
    """Learns the factor by which the other senders on a block lower a link's `success`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, features: Features, users: Tensor) -> Tensor:
        """(B, K, R), for the `users` (B, K, R) of K schedules."""
        log_sinr, shares_block = _get_interference_inputs(features)
        sinr = _convert_to_power(log_sinr)
        chosen = _gather_powers(sinr, users)
        power = chosen.transpose(1, 2) * shares_block[:, None] * (users < sinr.shape[2])[:, :, None]
        signal = chosen.diagonal(dim1=1, dim2=3)
        # Successive cancellation treats stronger and weaker senders differently.
        stronger = (power * (power > signal[..., None])).sum(3)
        total = power.sum(3)
        columns = [signal / 10**-MIN_LOG_SINR, total / signal, stronger / signal]
        inputs = torch.stack([*((c + 0.01).log() / 2 for c in columns), stronger > 0], 3)
        return torch.where(total > 0, self.layers(inputs)[..., 0].sigmoid(), 1)


def _get_interference_inputs(features: Features) -> tuple[Tensor, Tensor]:
    """The first channel (B, R, U) of `uplink`, and `shares_block`."""
    assert features.uplink is not None
    assert features.shares_block is not None
    return features.uplink[..., 0], features.shares_block


def _convert_to_power(log_sinr: Tensor) -> Tensor:
    """The SINR, in units of the lowest one."""
    return (log_sinr * (DECADES_PER_UNIT * math.log(10))).exp()


def _gather_powers(sinr: Tensor, users: Tensor) -> Tensor:
    """(B, n, K, m): the entries of `sinr` (B, n, U) for the `users` (B, K, m), or 1 for none."""
    powers = functional.pad(sinr, (0, 1), value=1).take_along_dim(users.flatten(1)[:, None], 2)
    return powers.unflatten(2, users.shape[1:])
