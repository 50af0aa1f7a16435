"""`pointer`'s inputs for controls, budgets and a moving station: delays, energies and positions."""

import numpy as np

from wfl_gym.radio.links.observed import OVERHEAD_FIELDS
from wfl_gym.scenario.resolved import ResolvedScenario
from wfl_gym.utils.arrays import Observation

COST_FEATURE_COUNT = 16
_BUDGET_KEYS = ("time_progress", "energy_progress")
# The limit that is behind by 1 / this much of the budget has 1 / e of the other's weight.
_BUDGET_SHARPNESS = 20
COST_KEYS = {"overhead", "position", *_BUDGET_KEYS}


def get_cost_shapes(scenario: ResolvedScenario) -> dict[str, tuple[int, ...]]:
    """The shapes of the keys that `encode_costs` adds. There are none for the paper's problem."""
    has_costs = scenario.extra_spaces.keys() & COST_KEYS or scenario.resources.is_analog
    if not (has_costs or scenario.action_controls.keys() - {"power"}):
        return {}
    return {
        "cost_features": (scenario.users, COST_FEATURE_COUNT),
        "link_costs": (scenario.users, scenario.resource_count, 2),
        "overhead": (scenario.users, len(OVERHEAD_FIELDS)),
        "position": (scenario.users, 2),
        "band_blocks": (1,),
        "budget_progress": (1,),
    }


def encode_costs(scenario: ResolvedScenario, observation: Observation) -> Observation:
    """These keys, with zeros for what the env does not observe:

    - `cost_features` (B, U, COST_FEATURE_COUNT): inputs of the encoder.
    - `link_costs` (B, U, R, 2): `delay_share`, or an analog sum's noise, and `log_sinr`, scaled.
    - `overhead` and `position`, as in the observation.
    - `band_blocks` (B, 1): the blocks in a band that the senders divide.
    - `budget_progress` (B, 1): a smooth maximum of the fractions of the limits that are spent.
    """
    if not (shapes := get_cost_shapes(scenario)):
        return {}
    progress, delay = observation["progress"], observation["delay_share"]
    if scenario.resources.is_analog:  # the weakest sender sets the noise
        delay = 10 ** -(observation["log_sinr"] + 1).clip(-4)
    inputs = {key: np.zeros((len(delay), *shape), np.float32) for key, shape in shapes.items()}
    inputs |= {key: observation[key] for key in ("overhead", "position") if key in observation}
    inputs["link_costs"][..., 0] = delay
    inputs["link_costs"][..., 1] = log_sinr = observation["log_sinr"].clip(-2, 6) / 2 - 1

    inputs["band_blocks"][:] = scenario.blocks * scenario.resources.divides_band
    fractions = [observation[key] for key in _BUDGET_KEYS if key in observation] or [progress]
    inputs["budget_progress"][:] = (
        np.logaddexp.reduce(_BUDGET_SHARPNESS * np.array(fractions)) / _BUDGET_SHARPNESS
    )
    time_fraction, energy_fraction = (observation.get(key, 0 * progress) for key in _BUDGET_KEYS)
    spent = np.maximum(np.maximum(time_fraction, energy_fraction), progress)
    overhead, position = inputs["overhead"], inputs["position"]
    log_costs = [np.log(costs.min(axis=2) + 0.01) for costs in (delay, observation["energy_share"])]
    columns = [
        *(values + 1 for values in log_costs),
        *(2 * (values - values.mean(axis=1, keepdims=True)) for values in log_costs),
        log_sinr.max(axis=2),
        *(np.log1p(10 * overhead[:, :, index]) for index in range(3)),
        2 * np.hypot(position[:, :, 0], position[:, :, 1]),
        2 * position[:, :, 0],
        2 * position[:, :, 1],
        4 * (position @ position.mean(axis=1)[..., None])[..., 0],
        2 * spent - 1,
        np.exp(-10 * spent),
        np.tanh(_BUDGET_SHARPNESS / 2 * (time_fraction - energy_fraction)),
        2 * (spent - progress),
    ]
    for index, column in enumerate(columns):
        inputs["cost_features"][:, :, index] = column.clip(-5, 5)
    return inputs
