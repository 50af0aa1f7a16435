"""A reward for training towards accuracy."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorWrapper

from wfl_gym.utils.arrays import FloatArray, Observation


class LikelihoodReward(VectorWrapper):
    """Rewards the increase in the mean of exp(−`user_loss`) over the samples, from polled reports.

    Like the accuracy, and unlike the loss, it is bounded on the classes that a model gets wrong.
    """

    def reset(self, **keywords: Any) -> Any:
        observation, info = self.env.reset(**keywords)
        self._likelihood = _compute_likelihood(observation)
        return observation, info

    def step(self, actions: Any) -> Any:
        observation, _, *others = self.env.step(actions)
        previous, self._likelihood = self._likelihood, _compute_likelihood(observation)
        return observation, self._likelihood - previous, *others


def _compute_likelihood(observation: Observation) -> FloatArray:
    if "user_loss" not in observation:
        raise ValueError('LikelihoodReward needs reports="polled"')
    return (observation["samples"] * np.exp(-observation["user_loss"])).mean(axis=1)
