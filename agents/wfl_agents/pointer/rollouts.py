"""Collecting `pointer`'s rollouts in one scenario, and estimating their advantages."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor
from torch.nn import functional

from wfl_agents.pointer.critic import REWARD_DECAYS
from wfl_agents.pointer.encoder import Encoding
from wfl_agents.pointer.features import Features, map_tensors
from wfl_agents.pointer.policy import PointerPolicy
from wfl_gym.utils.arrays import BoolArray, FloatArray, IntArray, Observation

# From this many envs, their mean advantage in each step is a baseline too.
_MIN_BASELINE_ENVS = 16
# Called with a step's infos and dones. It returns whether to continue.
StepCallback = Callable[[list[dict[str, Any]], BoolArray], bool]


class Rollout(NamedTuple):
    """N steps."""

    features: Features
    actions: Tensor
    log_probabilities: Tensor  # (N,)
    advantages: Tensor  # (N,), normalized
    advantage_std: Tensor  # (N,): the scale of that normalization
    returns: Tensor  # (N,): targets for the value of the state
    reward_sums: Tensor  # (N, len(REWARD_DECAYS)), before each step
    # The others are for the critic of the received set.
    received: Tensor | None  # (N, 1, 1, R)
    outcome_returns: Tensor | None  # (N,): targets for the value of that set
    is_outcome_known: Tensor  # (N,): 0 in an episode's last round, where the env has been reset


class ReturnOptions(NamedTuple):
    gamma: float | None
    horizon: float
    gae_lambda: float
    battery_price: float = 0.0
    idle_price: float = 0.0
    reward_smoothing: float = 0.0
    evaluates_outcomes: bool = False


class RolloutCollector:
    """The envs of one scenario, with the policy for their actions."""

    def __init__(self, env: VecEnv, policy: PointerPolicy, options: ReturnOptions) -> None:
        self.env, self.policy, self.options = env, policy, options
        self._observation: Any = None
        self._deferred_rewards = np.zeros(env.num_envs, np.float32)
        self._reward_sums = np.zeros((env.num_envs, len(REWARD_DECAYS)), np.float32)

    @torch.no_grad()
    def collect_rollout(self, step_count: int, on_step: StepCallback) -> Rollout | None:
        """`step_count` steps of each env, or None if `on_step` stopped them."""
        policy, steps, features = self.policy, [], []
        self._observation = self._observation or self.env.reset()
        for _ in range(step_count):
            observation = self._observation
            encoding = policy.encode_observation(self._to_tensors(observation))
            actions, log_probabilities = policy.select_actions(encoding)
            env_actions = actions.cpu().numpy()
            self._observation, rewards, dones, infos = self.env.step(env_actions)
            if not on_step(infos, dones):
                return None
            step = {"actions": actions, "log_probabilities": log_probabilities}
            step["dones"] = torch.as_tensor(dones, device=actions.device)
            step["reward_sums"] = reward_sums = self._to_tensor(self._reward_sums)
            step["values"] = policy.critic.compute_total_value(encoding, reward_sums)
            self._reward_sums = REWARD_DECAYS * self._reward_sums + rewards[:, None]
            self._reward_sums[dones] = 0
            rewards = rewards - self._compute_costs(observation, env_actions, dones)
            discounts = self._compute_discounts(observation, dones)
            step["rewards"] = self._prepare_rewards(rewards, discounts, dones, infos)
            step["discounts"] = self._to_tensor(discounts * ~dones)
            if self.options.evaluates_outcomes:
                step["received"], step["noise"] = self._evaluate_outcome(encoding, actions)
                step["hidden_values"] = policy.critic.compute_hidden_value(encoding, reward_sums)
            steps.append(step)
            features.append(encoding.features)
        stacked = {key: torch.stack([step[key] for step in steps]) for key in steps[0]}
        return self._create_rollout(map_tensors(lambda *x: torch.cat(x), *features), stacked)

    def _compute_costs(
        self, previous_observation: Observation, actions: IntArray, dones: BoolArray
    ) -> FloatArray:
        user_count, block_count = previous_observation["success"].shape[1:3]
        idle_fraction = (actions[:, :block_count] == user_count).mean(axis=1)
        battery_costs = compute_battery_costs(previous_observation, self._observation) * ~dones
        return self.options.idle_price * idle_fraction + self.options.battery_price * battery_costs

    def _prepare_rewards(
        self,
        rewards: FloatArray,
        discounts: FloatArray,
        dones: BoolArray,
        infos: list[dict[str, Any]],
    ) -> Tensor:
        """Defers a part of each, while keeping an episode's discounted sum."""
        options = self.options
        if options.gamma is None:  # a reward comes at the end of its round
            rewards = rewards * discounts
        total = rewards + self._deferred_rewards
        self._deferred_rewards = options.reward_smoothing * ~dones * total
        rewards = total - discounts * self._deferred_rewards
        for index in np.flatnonzero(dones):
            if infos[index].get("TimeLimit.truncated"):
                inputs = self.policy.obs_to_tensor(infos[index]["terminal_observation"])[0]
                rewards[index] += discounts[index] * self.policy.predict_values(inputs).item()  # type: ignore[arg-type]
        return self._to_tensor(rewards)

    def _compute_discounts(self, previous_observation: Any, dones: BoolArray) -> FloatArray:
        """(B,) `gamma`, or else a discount by the fraction of the budget that the round spent."""
        if self.options.gamma is not None:
            return np.full(len(dones), self.options.gamma)
        key = "budget_progress" if "budget_progress" in self._observation else "progress"
        spending = (self._observation[key] - previous_observation[key])[:, 0] * ~dones
        return np.exp(-spending / self.options.horizon)

    def _evaluate_outcome(self, encoding: Encoding, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The received packets, and the part of the return that their errors explain."""
        policy, critic, features = self.policy, self.policy.critic, encoding.features
        schedules = policy.split_actions(features, actions)[0]
        is_received = torch.as_tensor(self._observation["age"] == 0, device=actions.device)
        users = schedules[:, 0] // policy.level_count
        received = functional.pad(is_received, (0, 1)).gather(1, users)[:, None, None]
        if not features.is_outcome_observed:
            received = critic.compute_success(features, schedules)[:, :, None]
        inputs = critic.prepare_inputs(encoding)
        value = critic.evaluate_outcomes(inputs, schedules, received)[:, 0]
        return received, (value - critic.evaluate_schedules(inputs, schedules))[:, 0]

    def _create_rollout(self, features: Features, steps: dict[str, Tensor]) -> Rollout:
        """`steps` has tensors (T, B, …)."""
        continues = ~steps["dones"]
        noise = steps.get("noise", 0) * continues
        last_values = self.policy.critic.compute_total_value(
            self.policy.encode_observation(self._to_tensors(self._observation)),
            self._to_tensor(self._reward_sums),
        )
        advantages = estimate_advantages(
            steps["rewards"] - noise,
            torch.cat([steps["values"], last_values[None]]),
            steps["discounts"],
            self.options.gae_lambda,
        )
        returns = advantages + steps["values"]
        is_wide = advantages.shape[1] >= _MIN_BASELINE_ENVS
        advantages = advantages - advantages.mean(1 if is_wide else (0, 1), keepdim=True)
        std = advantages.std(correction=0) + 1e-8
        fields = [steps["actions"], steps["log_probabilities"], advantages / std]
        fields += [std.expand_as(returns), returns, steps["reward_sums"]]
        outcomes = (
            [steps["received"], returns + noise - steps["hidden_values"]]
            if "received" in steps
            else [None, None]
        )
        tensors = [*fields, *outcomes, continues]
        return Rollout(features, *(x if x is None else x.flatten(0, 1) for x in tensors))  # type: ignore[arg-type]

    def _to_tensors(self, observation: Observation) -> dict[str, Tensor]:
        return {key: self._to_tensor(array) for key, array in observation.items()}

    def _to_tensor(self, array: FloatArray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.policy.device)


def compute_battery_costs(before: Observation, after: Observation) -> FloatArray:
    """(B,) `rounds` × the rise in the users' mean squared deficit, where a deficit is the fraction
    of the episode that remains less that of the battery, if positive."""
    progress = after["progress"]
    previous, current = ((1 - progress - x["battery"]).clip(0) ** 2 for x in (before, after))
    increase = (after["samples"] * (current - previous)).mean(axis=1)
    return increase / abs(progress - before["progress"])[:, 0].clip(1e-9)


def estimate_advantages(
    rewards: Tensor, values: Tensor, discounts: Tensor, gae_lambda: float
) -> Tensor:
    """(T, B) GAE with a discount for each step, from `values` (T + 1, B)."""
    errors = rewards + discounts * values[1:] - values[:-1]
    for step in reversed(range(len(errors) - 1)):
        errors[step] += gae_lambda * discounts[step] * errors[step + 1]
    return errors
