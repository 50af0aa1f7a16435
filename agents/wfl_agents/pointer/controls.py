"""The heads with which `pointer` sets the controls that follow, once the users are chosen.

Levels are indices into each control's levels, by its name: (B, R) by sorted block for a `per_user`
control, and (B, size) for any other.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from wfl_agents.pointer.actor import compute_entropy, sample_categorical
from wfl_agents.pointer.encoder import Encoding, apply_normalized_relu, create_zero_layer
from wfl_agents.pointer.features import compute_log_cost, gather_links, gather_users
from wfl_gym.components.control import Control

Levels = dict[str, Tensor]

_ENTRY_FEATURE_COUNT = 13
_MAX_LEVEL_DISTANCE = 1.5
# These come first, in this order, so that each later head sees their effects on the costs.
_COST_CONTROLS = ("local_steps", "bandwidth", "cpu_frequency")


class _Entries(NamedTuple):
    """The transmissions of a schedule, at the controls' defaults. Tensors are (B, R, …)."""

    is_sent: Tensor
    users: Tensor  # the chosen users' embeddings
    delay: Tensor
    energy: Tensor
    overhead: Tensor
    band_blocks: Tensor  # (B, 1)
    columns: list[Tensor]  # the features that no control changes


class ControlActor(nn.Module):
    """Each control is a Gaussian restricted to its levels, whose mean starts at the default.

    A `per_user` control depends on its user and on the other senders; any other, on them all. No
    weight depends on the levels.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.entry = nn.Linear(width + _ENTRY_FEATURE_COUNT, width)
        self.context = nn.Linear(3 * width, width)
        self.direction = create_zero_layer(width, 2)
        self.heads = nn.ModuleDict()

    def add_heads(self, controls: Mapping[str, Control]) -> None:
        for name, control in controls.items():
            if (key := _get_head_key(name)) not in self.heads:
                head = create_zero_layer(self.entry.in_features, 2 * control.size)
                self.heads[key] = head.to(self.entry.weight)

    def select_levels(
        self,
        encoding: Encoding,
        schedules: Tensor,
        controls: Mapping[str, Control],
        given_levels: Levels | None = None,
        deterministic: bool = False,
    ) -> tuple[Levels, Tensor, Tensor]:
        """The levels for `schedules` (B, 1, R), their log-probabilities and the entropies (B,)."""
        entries = _gather_entries(encoding, schedules)
        levels: Levels = {}
        fractions: dict[str, Tensor] = {}
        total, entropy = entries.is_sent.new_zeros(2, len(schedules))
        inputs = None
        for name in sorted(controls, key=lambda name: [*_COST_CONTROLS, name].index(name)):
            control = controls[name]
            inputs = inputs or self._compute_inputs(encoding, entries, fractions)
            outputs = self.heads[_get_head_key(name)](inputs[0] if control.per_user else inputs[1])
            mean, log_std = (each.flatten(1) for each in outputs.chunk(2, 2))
            if name == "station_velocity":
                mean = mean + self._compute_direction(encoding)
            positions, level_fractions = _compute_positions(control, mean.dtype, mean.device)
            distances = (positions - 2 * mean[..., None]) / log_std.clamp(-3, 2).exp()[..., None]
            scores = (-0.5 * distances.square()).log_softmax(2)
            if given_levels:
                levels[name] = given_levels[name]
            elif deterministic:  # float32 hides the last bits, which vary with the batch's size
                levels[name] = scores.float().argmax(2)
            else:
                levels[name] = sample_categorical(scores)
            is_active = entries.is_sent if control.per_user else 1  # an idle block's has no effect
            total = total + (scores.gather(2, levels[name][..., None])[..., 0] * is_active).sum(1)
            entropy = entropy + (compute_entropy(scores) * is_active).sum(1)
            if name in _COST_CONTROLS:
                fractions[name], inputs = level_fractions[levels[name]], None
        return levels, total, entropy

    def _compute_inputs(
        self, encoding: Encoding, entries: _Entries, fractions: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The inputs of a `per_user` head (B, R, …), and those of any other (B, 1, …)."""
        is_sent = entries.is_sent[..., None]
        costs = compute_log_cost(_estimate_costs(entries, fractions) * is_sent)
        highest = costs.amax(1, keepdim=True)
        others = torch.stack(entries.columns, 2) * is_sent
        features = torch.cat([costs, costs - highest, others], 2) * is_sent
        hidden = (
            apply_normalized_relu(self.entry(torch.cat([entries.users, features], 2))) * is_sent
        )
        context = self.context(torch.cat([hidden.mean(1), hidden.amax(1), encoding.cell], 1))
        means = features.sum(1, keepdim=True) / is_sent.sum(1, keepdim=True).clamp(min=1)
        return (
            torch.cat([apply_normalized_relu(hidden + context[:, None]), features], 2),
            torch.cat(
                [apply_normalized_relu(context[:, None]), highest, means[:, :, costs.shape[2] :]], 2
            ),
        )

    def _compute_direction(self, encoding: Encoding) -> Tensor:
        """(B, 2): a learned mean of the directions to the users, of a length below 1.5."""
        assert encoding.features.costs is not None
        position = encoding.features.costs.position
        distance = position.norm(dim=2, keepdim=True) + 1e-6
        score, decay = (3 * self.direction(encoding.users)).split(1, 2)
        weights = (score - (3 + decay) * distance).softmax(1)
        mean = 10 * (weights * position / distance).sum(1)
        return 1.5 * mean * (1 + mean.square().sum(1, keepdim=True)).rsqrt()


def _get_head_key(control_name: str) -> str:
    """A part of a tensor's name in a stored agent. Torch reserves dots and some names."""
    return f"control_{control_name.replace('.', '%2E')}"


def _gather_entries(encoding: Encoding, schedules: Tensor) -> _Entries:
    features = encoding.features
    assert features.costs is not None
    user_count, level_count = features.success.shape[2:]
    users, links = schedules // level_count, features.costs.links
    is_sent = (users[:, 0] < user_count).to(links.dtype)
    success, energy = (
        gather_links(each, schedules)[:, 0] for each in (features.success, features.costs.energy)
    )
    delay, log_sinr = (gather_links(each, users)[:, 0] for each in links.split(1, 3))
    embeddings, overhead, samples = (
        gather_users(each, users)[:, 0]
        for each in (encoding.users, features.costs.overhead, features.samples)
    )
    columns = [
        log_sinr,
        ((schedules[:, 0] % level_count + 1).to(links.dtype) / level_count).log(),
        success.logit(0.02) / 2,
        is_sent.mean(1, keepdim=True).expand_as(is_sent) - 1,
        (samples + 0.05).log(),
    ]
    band_blocks = features.costs.band_blocks
    return _Entries(is_sent, embeddings, delay, energy, overhead, band_blocks, columns)


def _estimate_costs(entries: _Entries, fractions: dict[str, Tensor]) -> Tensor:
    """(B, R, 4): the delay, the energy, and the times to train and to upload, to first order in
    the `fractions` of the controls' highest values."""
    start, compute_delay, compute_energy = entries.overhead.unbind(2)[:3]
    weights = fractions.get("bandwidth", 1) * entries.is_sent + 1e-6
    width = entries.band_blocks * weights / weights.sum(1, keepdim=True)
    width = torch.where(entries.band_blocks > 0, width.clamp(min=0.01), 1)
    steps, frequency = fractions.get("local_steps", 1), fractions.get("cpu_frequency", 1)
    training, upload = compute_delay * (steps / frequency), (entries.delay - start).relu() / width
    energy = (
        compute_energy * steps * frequency**2 + (entries.energy - compute_energy).relu() / width
    )
    return torch.stack([start - compute_delay + training + upload, energy, training, upload], 2)


@functools.cache
@torch.inference_mode(False)  # training may use what a prediction has cached
def _compute_positions(
    control: Control, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Each level's offset from the default, in initial standard deviations, and its fraction of
    the highest value. Positive controls act as factors, so their offsets are logarithms.
    """
    levels = control.compute_levels()
    if control.low > 0:
        offsets = np.log(levels / control.default) / min(np.log(control.high / control.low) / 2, 1)
    else:
        offsets = 2 * (levels - control.default) / (control.high - control.low)
    # The range spans at least 4 deviations, unless the nearest level would then not be explored.
    offsets *= min(2, _MAX_LEVEL_DISTANCE / min(abs(offsets[offsets != 0]), default=1))
    positions, fractions = torch.tensor(np.array([offsets, levels / (control.high or 1)]))
    return positions.to(device, dtype), fractions.to(device, dtype)
