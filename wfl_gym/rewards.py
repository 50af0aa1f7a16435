"""Reward functions."""

from typing import Any

import numpy as np

from wfl_gym.components.base import Component, require_finite, validate_array
from wfl_gym.scenario.algorithm import compute_budget_progress
from wfl_gym.state import Transition
from wfl_gym.utils.arrays import FloatArray
from wfl_gym.utils.settings import Settings

_MIN_LOSS = 1e-12  # keeps the log ratio finite at a perfect fit


class RewardFunction(Component):
    """Scores a round. `energy_penalty` and `delay_penalty` are subtracted from its result."""

    method_name = "compute_reward"

    def compute_reward(self, transition: Transition) -> FloatArray:
        """(B,) Each env's reward."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_reward")

    def validate_result(self, result: Any, *arguments: Any) -> FloatArray:
        reward = validate_array(result, (), self.num_envs)
        require_finite(np.isfinite(reward))
        return reward


class LossReward(RewardFunction):
    """A reward that is a function of F, or of the users' mean personal loss."""

    class Options(Settings):
        personal: bool = False

    def check_scenario(self) -> None:
        if self.options.personal and self.scenario.personalization is None:
            raise ValueError(f"reward={self.scenario.reward!r} needs personalization")

    def get_losses(self, transition: Any) -> tuple[FloatArray, FloatArray]:
        """(B,) The loss before the round, and after it."""
        if self.options.personal:
            return transition.previous_personal_loss.mean(1), transition.personal_loss.mean(1)
        return transition.previous_loss, transition.loss


class LossDecrease(LossReward):
    """F before − F after."""

    def compute_reward(self, transition: Transition) -> FloatArray:
        previous_loss, loss = self.get_losses(transition)
        return previous_loss - loss


class NegativeLoss(LossReward):
    """Minus F's contribution to its mean over the budget: the rounds, or the seconds or joules
    under a limit on those. The last loss also counts for any budget that is left."""

    def create_state(self) -> dict[str, FloatArray]:
        return {"progress": np.zeros(())}

    def compute_reward(self, transition: Transition) -> FloatArray:
        episode, horizon = self.episode, self.scenario.rounds
        previous_loss, loss = self.get_losses(transition)
        progress = compute_budget_progress(
            self.scenario, episode.clock[:, None], episode.energy_spent[:, None]
        )
        if progress is None:
            remaining_rounds = transition.terminated * (horizon - episode.round_index)
            return -loss / horizon * (1 + remaining_rounds)
        # The previous model is in use until the round ends.
        reward = -previous_loss * (progress[:, 0] - self.state.progress)
        self.state.progress = progress[:, 0]
        return reward - loss * transition.terminated * (1 - progress[:, 0])


class WeightedLossDecrease(LossReward):
    """(F before − F after) × the fraction of the budget for which the new model counts."""

    def compute_reward(self, transition: Transition) -> FloatArray:
        episode, decrease = self.episode, np.subtract(*self.get_losses(transition))
        progress = compute_budget_progress(
            self.scenario, episode.clock[:, None], episode.energy_spent[:, None]
        )
        if progress is None:
            return decrease * (1 - (episode.round_index - 1) / self.scenario.rounds)
        return decrease * (1 - progress[:, 0])


class LogRatio(LossReward):
    """log(F before / F after)."""

    def compute_reward(self, transition: Transition) -> FloatArray:
        previous_loss, loss = self.get_losses(transition)
        return np.log(np.maximum(previous_loss, _MIN_LOSS) / np.maximum(loss, _MIN_LOSS))


REWARDS: dict[str, type[RewardFunction]] = {
    "loss_decrease": LossDecrease,
    "weighted_loss_decrease": WeightedLossDecrease,
    "negative_loss": NegativeLoss,
    "log_ratio": LogRatio,
}
