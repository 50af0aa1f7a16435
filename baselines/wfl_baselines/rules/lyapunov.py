"""Scheduling under a long-term energy budget, after Xu and Wang (arXiv:2004.04314)."""

from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from wfl_baselines.assignments import gather_assigned
from wfl_baselines.policy import Decision, Rule
from wfl_baselines.rules.loss import Exponent, compute_loss_values
from wfl_gym.matching import match_weights
from wfl_gym.radio.links.model import expand_envs
from wfl_gym.radio.links.query import LinkQuery
from wfl_gym.scenario.resolved import ResolvedScenario
from wfl_gym.utils.arrays import FloatArray, Observation
from wfl_gym.utils.settings import NonNegative, Settings


class Lyapunov(Rule):
    """A link's value, less a virtual queue of overspent energy times the link's energy."""

    class Parameters(Settings):
        price: NonNegative = 0.3
        """The weight of the queue, which is 1/V in the source. At 0 energy is ignored."""
        p: Exponent = 2.0
        """With reports, values are K·loss^p. Without them they are K."""
        growth: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
        """The last round's weight over the first's. Above 1, energy is saved for later rounds."""
        budget: NonNegative | None = None
        """A user's joules per round. By default its capacity/T plus `harvest`, or else γ_E·R/U."""

    grid: ClassVar = {
        "growth": (0.01, 0.1, 1, 10, 100),
        "price": (0.01, 0.03, 0.1, 0.3, 1, 3, 10),
        "p": (0, 1, 2, 3, 4),
    }

    @classmethod
    def get_grid(cls, scenario: ResolvedScenario) -> dict[str, tuple[float, ...]]:
        return {k: v for k, v in cls.grid.items() if k != "p" or scenario.reports != "none"}

    def choose(self, observation: Observation) -> Decision:
        values = compute_loss_values(observation, self.parameters.p)
        values /= values.mean(axis=1, keepdims=True)
        values *= self.parameters.growth ** (observation["progress"].astype(np.float64) - 0.5)
        # Energies are in units of γ_E.
        queue = self.get_state("queue", 0)
        success, energy = compute_level_links(self.action_layout.scenario, observation)
        net_value = (
            values[:, :, None] * success - self.parameters.price * queue[:, :, None] * energy
        )
        level = net_value.argmax(axis=0)
        assignment = match_weights(net_value.max(axis=0))
        spent = gather_assigned(assignment, np.take_along_axis(energy, level[None], axis=0)[0])
        queue[:] = np.maximum(queue + spent - self._get_budget() / self.scenario.energy_unit, 0)
        return {
            "assignment": assignment,
            "power": (gather_assigned(assignment, level) + 1) / len(success),
        }

    def _get_budget(self) -> FloatArray | float:
        scenario = self.scenario
        if self.parameters.budget is not None:
            return self.parameters.budget
        if scenario.battery_capacity is not None:
            return np.asarray(scenario.battery_capacity) / scenario.rounds + scenario.harvest
        return scenario.energy_unit * scenario.resources.column_count / scenario.users


def compute_level_links(
    scenario: ResolvedScenario, observation: Observation, control_name: str = "power"
) -> tuple[FloatArray, FloatArray]:
    """Each link's success probability and energy at each level of a control: (levels, B, U, R)."""
    observed = observation["success"], observation["energy_share"]
    if (control := scenario.action_controls.get(control_name)) is None:
        return observed[0][None], observed[1][None]
    query = LinkQuery.from_observation(scenario, observation)
    # The margin covers the rounding of the observation.
    max_delay = 0.999 * expand_envs(query.scenario.max_delay, 3)
    energy_unit = expand_envs(query.scenario.energy_unit, 3)

    def compute_links(level: Any) -> tuple[FloatArray, FloatArray]:
        links = query.compute_links(**{control_name: int(level) if control.integer else level})
        return (1 - links.error_rate) * (links.delay <= max_delay), links.energy / energy_unit

    pairs = [
        observed if x == control.default else compute_links(x) for x in control.compute_levels()
    ]
    return np.array([pair[0] for pair in pairs]), np.array([pair[1] for pair in pairs])
