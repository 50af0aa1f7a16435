"""PPO for `pointer`, on several scenarios of any sizes and controls."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor
from torch.nn import functional

from wfl_agents.pointer.critic import OUTCOME_COUNT
from wfl_agents.pointer.encoder import Encoding
from wfl_agents.pointer.features import map_tensors
from wfl_agents.pointer.policy import PointerPolicy, list_head_controls
from wfl_agents.pointer.rollouts import ReturnOptions, Rollout, RolloutCollector
from wfl_gym.scenario.resolved import ResolvedScenario
from wfl_gym.utils.arrays import BoolArray

# The entropy coefficient falls linearly to this fraction of `ent_coef`.
_FINAL_ENTROPY_FRACTION = 0.2
# The clipped objective's advantages are normalized, and so are far larger than the critic's.
_CLIPPED_WEIGHT = 0.1
# An untrained critic would collapse the entropy, so its weight in the actor's loss rises gradually.
_WARMUP_ROLLOUTS = 3
# With more, the last minibatches of an update would be far off policy.
_MAX_TASKS_PER_ROLLOUT = 6


class PointerPPO(PPO):
    """SB3's PPO for a `PointerPolicy`, with each scenario in its own batches, without padding.

    Args:
        tasks: The envs to train on, each with its scenario. By default, `env` alone.
        horizon: With `gamma=None`, the fraction of the budget over which the discount is 1/e. Under
            a limit on seconds or joules, a round's discount is thus the price of what it spends.
        battery_price: The weight of a cost on batteries that fall faster than the episode passes.
            It stands for the value of their charge beyond the horizon.
        idle_price: The cost of leaving every block idle, with orthogonal blocks, no penalty, and a
            budget of time or energy. Without it, such a run drifts to idle blocks and low returns.
        reward_smoothing: Defers that fraction of each reward to the next step. The optimal policy
            stays the same, and a return depends less on unobserved fluctuations of the loss.
        schedule_count: If above 0, the critic of the received set is trained wherever no control
            but power is chosen. The part of each return that it explains by packet errors is
            subtracted, which adds no bias. In each state, the actor also learns from this many
            schedules that were not played, with the critic's values as their returns.
        outcome_count: The most outcomes of the packet errors in each of those values.
    """

    policy: PointerPolicy  # type: ignore[assignment]

    def __init__(
        self,
        *args: Any,
        tasks: Sequence[tuple[VecEnv, ResolvedScenario | None]] = (),
        horizon: float = 0.15,
        battery_price: float = 0.0,
        idle_price: float = 0.0,
        reward_smoothing: float = 0.0,
        schedule_count: int = 0,
        outcome_count: int = OUTCOME_COUNT,
        **kwargs: Any,
    ) -> None:
        if not (0 <= reward_smoothing < 1 and min(battery_price, idle_price) >= 0 and horizon > 0):
            raise ValueError(
                f"got {reward_smoothing=}, {battery_price=}, {idle_price=} and {horizon=}; "
                "expected 0 <= reward_smoothing < 1, prices >= 0 and horizon > 0"
            )
        if schedule_count < 0 or not 1 <= outcome_count <= OUTCOME_COUNT:
            raise ValueError(
                f"got schedule_count={schedule_count} and outcome_count={outcome_count}; expected "
                f"schedule_count >= 0 and 1 <= outcome_count <= {OUTCOME_COUNT}"
            )
        self.schedule_count, self.outcome_count = schedule_count, outcome_count
        with warnings.catch_warnings():  # `train` splits each rollout evenly
            warnings.filterwarnings("ignore", "You have specified a mini-batch size")
            super().__init__(*args, **kwargs)
        self._collectors = []
        for env, scenario in tasks or [(cast(VecEnv, self.env), None)]:
            controls = list_head_controls(scenario) if scenario else {}
            policy = self.policy.bind_spaces(env.observation_space, env.action_space, controls)
            options = ReturnOptions(
                *(self.gamma, horizon, self.gae_lambda, battery_price),
                idle_price if scenario and _needs_idle_price(scenario) else 0,
                reward_smoothing,
                evaluates_outcomes=bool(schedule_count) and not controls,
            )
            self._collectors.append(RolloutCollector(env, policy, options))
        self._rollouts: list[tuple[PointerPolicy, Rollout]] = []

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, _: Any, n_rollout_steps: int
    ) -> bool:
        def record_step(infos: list[dict[str, Any]], dones: BoolArray) -> bool:
            self.num_timesteps += len(dones)
            if dones.any():
                self._update_info_buffer(infos, dones)
            return callback.on_step()

        callback.on_rollout_start()
        self._rollouts = []
        for index in torch.randperm(len(self._collectors))[:_MAX_TASKS_PER_ROLLOUT]:
            collector = self._collectors[index]
            if (rollout := collector.collect_rollout(n_rollout_steps, record_step)) is None:
                return False
            self._rollouts.append((collector.policy, rollout))
        callback.on_rollout_end()
        return True

    def train(self) -> None:
        optimizer = self.policy.optimizer
        self._update_learning_rate(optimizer)
        parameters = list(self.policy.parameters())
        for _ in range(self.n_epochs):
            minibatches = [
                (policy, rollout, indices)
                for policy, rollout in self._rollouts
                for indices in torch.randperm(
                    len(rollout.actions), device=self.device
                ).tensor_split(max(round(len(rollout.actions) / self.batch_size), 1))
            ]
            for index in torch.randperm(len(minibatches)):
                policy, rollout, indices = minibatches[index]
                select = functools.partial(torch.index_select, dim=0, index=indices)
                loss, metrics = self._compute_loss(policy, map_tensors(select, rollout))
                optimizer.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(parameters, self.max_grad_norm, foreach=True)
                optimizer.step()
        self._n_updates += self.n_epochs
        for name, value in metrics.items():
            self.logger.record(f"train/{name}", value.item())

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_collectors", "_rollouts"]

    def _compute_loss(
        self, policy: PointerPolicy, batch: Rollout
    ) -> tuple[Tensor, dict[str, Tensor]]:
        remaining = max(self._current_progress_remaining, 0)
        temperature = self.ent_coef * np.interp(remaining, (0, 1), (_FINAL_ENTROPY_FRACTION, 1))
        encoding = policy.encoder(batch.features)
        values = policy.critic.compute_total_value(encoding, batch.reward_sums)
        if batch.received is None:
            log_probabilities, entropies = policy.score_actions(encoding, batch.actions)
            errors, entropy = (values - batch.returns) / batch.advantage_std, entropies.mean()
            clipped_weight, other_loss = 1.0, -temperature * entropy
        else:
            log_probabilities, entropy, other_loss = self._compute_outcome_loss(
                policy, encoding, batch
            )
            errors = values - batch.returns
            clipped_weight, other_loss = _CLIPPED_WEIGHT, other_loss - 2 * temperature * entropy
        value_loss = functional.huber_loss(errors, torch.zeros_like(errors), delta=2.0)
        clip_range = self.clip_range(remaining)  # type: ignore[operator]
        ratio = (log_probabilities - batch.log_probabilities).clamp(max=3).exp()
        clipped = ratio.clamp(1 - clip_range, 1 + clip_range)
        clipped_loss = -torch.min(ratio * batch.advantages, clipped * batch.advantages).mean()
        loss = clipped_weight * clipped_loss + self.vf_coef * value_loss + other_loss
        return loss, {"value_loss": value_loss, "entropy": entropy}

    def _compute_outcome_loss(
        self, policy: PointerPolicy, encoding: Encoding, batch: Rollout
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The actions' log-probabilities, the mean entropy, and the terms of `schedule_count`."""
        assert batch.received is not None
        assert batch.outcome_returns is not None
        actor, critic, features = policy.actor, policy.critic, batch.features
        played, inputs = (
            policy.split_actions(features, batch.actions)[0],
            critic.prepare_inputs(encoding),
        )
        values = critic.evaluate_outcomes(inputs, played, batch.received).flatten()
        errors = functional.huber_loss(values, batch.outcome_returns, reduction="none", delta=2.0)
        if features.shares_block is not None:
            success = critic.compute_success(features, played)[:, :, None]
            errors = errors + (success - batch.received.to(success.dtype)).square().sum((1, 2, 3))

        actor_inputs = actor.prepare_inputs(encoding)
        with torch.no_grad():
            sampled, _ = actor.sample_schedules(actor_inputs, self.schedule_count)
            values = critic.evaluate_schedules(inputs, sampled, self.outcome_count)
        scores, entropies = actor.evaluate_schedules(actor_inputs, torch.cat([played, sampled], 1))
        sampled_loss = -((values - values.mean(1, keepdim=True)) * scores[:, 1:]).mean()
        rollout_index = (
            self.num_timesteps / sum(len(each.actions) for _, each in self._rollouts) - 1
        )
        loss = min(rollout_index / _WARMUP_ROLLOUTS, 1) * sampled_loss
        loss = loss + self.vf_coef * (errors * batch.is_outcome_known).mean()
        return scores[:, 0], entropies[:, 1:].mean(), 2 * loss


def _needs_idle_price(scenario: ResolvedScenario) -> bool:
    resources, has_penalty = scenario.resources, scenario.energy_penalty or scenario.delay_penalty
    has_budget = any((scenario.time_limit, scenario.total_energy_limit, scenario.battery_capacity))
    return has_budget and not (resources.has_shared_blocks or resources.is_pooled or has_penalty)
