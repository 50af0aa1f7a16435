"""A control, a bandwidth allocator and a scheduler of your own, for fedscale.toml."""

import numpy as np

from wfl_baselines import Rule
from wfl_gym import BandwidthAllocator, Component, Control


class Cutoff(Component):
    """The action sets the time at which a round ends at the latest."""

    controls = {"cutoff": Control(low=0.05, high=1.0, default=1.0)}

    def create_state(self):  # so that the envs step together
        return {}

    def apply_controls(self, request):
        request.deadline = self.get_control("cutoff")


class InverseRate(BandwidthAllocator):
    """A weaker link gets more of the band."""

    def create_state(self):
        return {}

    def allocate_bandwidth(self, query, is_selected, request):
        return 1 / np.log2(1 + query.state.sinr[:, :, 0])


class HighLoss(Rule):
    """Selects by loss, success probability and age, and allows only the time that they need."""

    class Parameters(Rule.Parameters):
        count: int = 3

    def choose(self, observation):
        success = observation["success"][:, :, 0]  # 0 for a user that is offline
        values = observation["user_loss"] * success * (observation["age"] + 0.01)
        assignment = np.argsort(-values, axis=1)[:, : self.parameters.count]
        delay = self.query_links(observation).evaluate_assignments(assignment).delay
        cutoff = np.clip(1.01 * delay.max(axis=1, keepdims=True), 0.05, 1)
        return {"assignment": assignment, "cutoff": cutoff}
