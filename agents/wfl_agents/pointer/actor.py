"""The actor of `pointer`: a pointer network that fills the sorted blocks one at a time.

Schedules are an integer tensor (B, K, R): K alternatives for each env, each with one choice per
sorted block. A choice is `user * L + level`, or `U * L` for an idle block.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from wfl_agents.pointer.encoder import (
    CONTEXT_SIZE,
    Activation,
    Encoding,
    UpdateProxy,
    create_zero_layer,
)
from wfl_agents.pointer.features import (
    LINK_FEATURE_COUNT,
    Features,
    compute_log_cost,
    gather_links,
    weight_link_features,
)
from wfl_agents.pointer.interference import (
    INTERFERENCE_FEATURE_COUNT,
    compute_interference_features,
)
from wfl_agents.pointer.problem import ANALOG_INDEX, PROBLEM_FEATURE_COUNT
from wfl_agents.pointer.uplink import UPLINK_CHANNEL_COUNT

_MASKED_LOGIT = -1e6


class ActorInputs(NamedTuple):
    """The terms that are independent of earlier choices, computed once for all schedules."""

    features: Features
    keys: Tensor  # (B, D, U)
    bias: Tensor  # (B, R, 1, U, L): a link's logit before any user is chosen
    gate: Tensor  # (B, R, 1, U, L): the weight of its user's interaction with the chosen users
    context: Tensor  # (B, R, 1, width)
    mass: Tensor  # (B, R, U·L + 1): a choice's expected samples, over the number of blocks
    interference_weights: Tensor | None  # (B, 1, 1, U, INTERFERENCE_FEATURE_COUNT)
    interferer_count: int
    delay_weights: Tensor | None  # (B, 1, 1, U): of the log factor by which a link delays the round
    ends_if_idle: Tensor | None  # (B, 1, R): whether leaving a block idle ends the schedule


class Actor(nn.Module):
    """A link's logit is its bias plus its gate times the product of its user's key and a query.

    The query summarizes the users chosen so far. One block thus costs O(U·L) for a schedule.
    """

    def __init__(self, width: int, activation: Activation, skips_analog_users: bool) -> None:
        super().__init__()
        self.activation = activation
        self.key_size, self.skips_analog_users = width // 4, skips_analog_users
        self.updates = UpdateProxy(width)
        self.hidden = nn.Linear(width, width)
        self.key = nn.Linear(width, self.key_size - 1)
        self.link_weights = create_zero_layer(width, 2 * LINK_FEATURE_COUNT)
        uplink_weight_count = UPLINK_CHANNEL_COUNT + INTERFERENCE_FEATURE_COUNT
        self.uplink_weights = nn.Parameter(torch.zeros(width, uplink_weight_count))
        self.context = nn.Linear(width, width)
        self.position = nn.Linear(1, width, bias=False)
        self.chosen = nn.Linear(self.key_size, width, bias=False)
        self.query = create_zero_layer(width, self.key_size + 1)
        nn.init.ones_(self.query.bias[-1:])  # an idle block starts about as likely as a link
        self.cost_weights = nn.Parameter(torch.zeros(width, 5))
        self.idle_weights = nn.Parameter(torch.zeros(PROBLEM_FEATURE_COUNT, 1))
        self.modulation = create_zero_layer(CONTEXT_SIZE, 3 * width)

    def prepare_inputs(self, encoding: Encoding) -> ActorInputs:
        features = encoding.features
        block_count = features.success.shape[1]
        hidden, context = self.hidden(encoding.users), self.context(encoding.cell)[:, None]
        if encoding.context is not None:
            gain, offset, context_offset = self.modulation(encoding.context)[:, None].chunk(3, 2)
            hidden, context = torch.addcmul(offset, hidden, gain + 1), context + context_offset
        hidden = self.activation(hidden)
        updates = self.updates(
            encoding.users, features.residuals, self.updates.compute_target(encoding)
        )
        keys = torch.cat([self.key(hidden).mT, torch.ones_like(updates[:, :1]), updates], 1)
        weights = self.link_weights(hidden).mT.contiguous().unflatten(1, (2, -1))
        bias, gate = weight_link_features(features, weights).mT.unbind(1)
        interference_weights = delay_weights = ends_if_idle = None
        interferer_count = 0
        if features.costs is not None:
            weights = (hidden @ self.cost_weights)[:, None]
            delay, log_sinr = features.costs.links.split(1, 3)
            levels = torch.linspace(0, 1, bias.shape[3] + 1, device=keys.device)[1:].log().to(bias)
            links = (
                compute_log_cost(delay),
                log_sinr,
                compute_log_cost(features.costs.energy),
                levels,
            )
            for weight, link in zip(weights.split(1, 3), links, strict=False):
                bias = torch.addcmul(bias, weight, link)
            delay_weights = 3 * weights[:, None, :, :, 4]
        if features.uplink is not None:
            link_weights, weights = (hidden @ self.uplink_weights).tensor_split(
                [UPLINK_CHANNEL_COUNT], 2
            )
            bias = bias + (features.uplink * link_weights[:, None]).sum(3, keepdim=True)
            if features.shares_block is not None:
                interference_weights = 3 * weights[:, None, None]
                interferer_count = int(features.shares_block[0].sum(1).max())
            elif features.problem is not None and not self.skips_analog_users:
                is_analog = features.problem[:, ANALOG_INDEX, None] > 0
                ends_if_idle = (is_analog & features.success.flatten(2).any(2))[:, None]
        samples, scale = features.samples[:, None, :, None], 1 / features.block_count[:, :, None]
        mass = features.success * samples
        gate = 8 * mass * functional.softplus(gate)
        # With the interaction, this term is the growth of the squared norm of the summed updates.
        own_square = (updates * updates).sum(1)[:, None, :, None] * samples * (scale[..., None] / 2)
        if features.problem is not None:  # how readily this problem leaves a block idle
            bias = bias - 3 * (features.problem @ self.idle_weights)[..., None, None]
        bias = torch.where(mass > 0, 3 * bias - gate * own_square + 4, _MASKED_LOGIT)
        later_count = torch.arange(block_count - 1, -1, -1, device=keys.device)[:, None]
        position = self.position((later_count * scale).clamp(max=1))
        context = context + position
        mass = functional.pad(mass.flatten(2) * scale, (0, 1))
        bias, gate, context = bias[:, :, None], gate[:, :, None], context[:, :, None]
        return ActorInputs(
            features,
            keys,
            bias,
            gate,
            context,
            mass,
            interference_weights,
            interferer_count,
            delay_weights,
            ends_if_idle,
        )

    def evaluate_schedules(self, inputs: ActorInputs, schedules: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities (B, K), and the sums of the entropies of the R choices."""
        choices = schedules.mT
        user_count, level_count = inputs.bias.shape[3:]
        users = torch.arange(user_count, device=choices.device)
        is_chosen = (choices // level_count)[..., None] == users
        mass = is_chosen * inputs.mass.gather(2, choices)[..., None]
        earlier_mass = functional.pad(mass[:, :-1].cumsum(1), (0, 0, 0, 0, 1, 0))
        scores = self._score_choices(inputs, slice(None), earlier_mass, schedules)
        return scores.gather(3, choices[..., None]).sum((1, 3)), compute_entropy(scores).sum(1)

    def sample_schedules(self, inputs: ActorInputs, count: int) -> tuple[Tensor, Tensor]:
        """`count` independent schedules, and their log-probabilities (B, K)."""
        env_count, block_count, _, user_count, _ = inputs.bias.shape
        mass = inputs.mass.new_zeros(env_count, count, user_count + 1)
        schedules = mass.new_zeros((env_count, count, block_count), dtype=torch.long)
        totals = mass.new_zeros(env_count, count)
        for block in range(block_count):
            scores = self._score_block(inputs, block, mass, schedules)
            schedules[:, :, block] = choices = sample_categorical(scores)
            totals = totals + scores.gather(2, choices[..., None])[..., 0]
            mass = _add_mass(inputs, block, mass, choices)
        return schedules, totals

    def search_schedules(self, inputs: ActorInputs, count: int) -> tuple[Tensor, Tensor]:
        """Up to `count` likely schedules from a beam search, and their log-probabilities (B, K)."""
        env_count, block_count, _, user_count, _ = inputs.bias.shape
        mass = inputs.mass.new_zeros(env_count, 1, user_count + 1)
        schedules = mass.new_zeros((env_count, 1, block_count), dtype=torch.long)
        totals = mass.new_zeros(env_count, 1)
        envs = torch.arange(env_count, device=mass.device)[:, None]
        for block in range(block_count):
            scores = totals[..., None] + self._score_block(inputs, block, mass, schedules)
            if inputs.ends_if_idle is not None:
                # The median length. No single step need be more likely to stop than to continue.
                is_end, idle = inputs.ends_if_idle[..., block], scores[..., -1]
                scores[..., -1] = torch.where(is_end, idle.clamp(min=math.log(0.5)), idle)
            # Rounding to float32 hides the last bits, which vary with the size of the batch.
            totals, choices = scores.flatten(1).float().topk(min(count, scores[0].numel()))
            if count > 1:
                parents, choices = choices // scores.shape[2], choices % scores.shape[2]
                schedules, mass = schedules[envs, parents], mass[envs, parents]
            schedules[:, :, block] = choices
            mass = _add_mass(inputs, block, mass, choices)
        # Where there are fewer than `count` valid schedules, the most likely one is repeated.
        is_valid = totals > _MASKED_LOGIT / 2
        schedules = torch.where(is_valid[..., None], schedules, schedules[:, :1])
        return schedules, torch.where(is_valid, totals, totals[:, :1])

    def _score_block(
        self, inputs: ActorInputs, block: int, mass: Tensor, schedules: Tensor
    ) -> Tensor:
        blocks = slice(block, block + 1)
        return self._score_choices(inputs, blocks, mass[:, None, :, :-1], schedules)[:, 0]

    def _score_choices(
        self, inputs: ActorInputs, blocks: slice, mass: Tensor, schedules: Tensor
    ) -> Tensor:
        """Log-probabilities (B, n, K, U·L + 1), given the mass (B, n, K, U) of earlier choices.

        Only a block's earlier choices in `schedules` affect it.
        """
        pooled = (mass.flatten(1, 2) @ inputs.keys.mT).unflatten(1, mass.shape[1:3])
        pooled_keys, pooled_updates = pooled.tensor_split([self.key_size], 3)
        outputs = self.query(self.activation(self.chosen(pooled_keys) + inputs.context[:, blocks]))
        query, idle = outputs.split(self.key_size, 3)
        query = torch.cat([query / 4, -pooled_updates], 3).flatten(1, 2)
        interaction = (query @ inputs.keys).view_as(mass)[..., None]
        logits = torch.addcmul(inputs.bias[:, blocks], inputs.gate[:, blocks], interaction)
        if inputs.interference_weights is not None:
            users = schedules // inputs.bias.shape[4]
            interference = compute_interference_features(
                inputs.features, blocks, users, inputs.interferer_count
            )
            logits = logits + (interference * inputs.interference_weights).sum(4, keepdim=True)
        if inputs.delay_weights is not None:
            excess = _compute_excess_delays(inputs.features, blocks, schedules)
            logits = logits + (excess * inputs.delay_weights)[..., None]
        is_masked = mass[..., None] > 0
        if inputs.ends_if_idle is not None:
            is_end = inputs.ends_if_idle & (schedules == inputs.mass.shape[2] - 1)
            has_ended = functional.pad(is_end[..., :-1], (1, 0)).cummax(2).values
            is_masked = is_masked | has_ended.mT[:, blocks, :, None, None]
        logits = logits.masked_fill(is_masked, _MASKED_LOGIT)
        return torch.cat([logits.flatten(3), 3 * idle], 3).log_softmax(3)


def sample_categorical(scores: Tensor) -> Tensor:
    """An index along the last axis of the log-probabilities `scores`, from one uniform draw."""
    cumulative = scores.detach().softmax(-1).cumsum(-1)
    thresholds = torch.rand_like(cumulative[..., -1:]) * cumulative[..., -1:]
    return torch.searchsorted(cumulative, thresholds, right=True)[..., 0].clamp(
        max=scores.shape[-1] - 1
    )


def compute_entropy(scores: Tensor) -> Tensor:
    """The entropy along the last axis of the log-probabilities `scores`."""
    bounded = scores.clamp(min=-30)  # exp is slow where it underflows
    return -(bounded.exp() * bounded).sum(-1)


def _compute_excess_delays(features: Features, blocks: slice, schedules: Tensor) -> Tensor:
    """(B, n, K, U): the log of a link's delay over the longest of the earlier choices, from 0."""
    assert features.costs is not None
    delay = features.costs.links[..., :1]
    chosen = gather_links(delay, schedules // features.success.shape[3])
    longest = functional.pad(chosen[..., :-1], (1, 0)).cummax(2).values.mT[:, blocks, :, None]
    return (compute_log_cost(delay[:, blocks].mT) - compute_log_cost(longest)).relu() * (
        longest > 0
    )


def _add_mass(inputs: ActorInputs, block: int, mass: Tensor, choices: Tensor) -> Tensor:
    """`mass` (B, K, U + 1) after the `choices` (B, K). Its last column absorbs idle blocks."""
    users = choices // inputs.bias.shape[4]
    return mass.scatter(2, users[..., None], inputs.mass[:, block].gather(1, choices)[..., None])
