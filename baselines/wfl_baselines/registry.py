"""The built-in rules by name."""

from typing import Any

from wfl_baselines.planner.plan import Planner
from wfl_baselines.policy import Rule, Seeds, get_env_attribute
from wfl_baselines.rules import (
    budgets,
    compression,
    computation,
    correlation,
    fairness,
    labels,
    loss,
    lyapunov,
    over_the_air,
    paper,
    residual,
    round_duration,
    staleness,
    update_norm,
)
from wfl_baselines.rules.hierarchy import EdgeMatching
from wfl_baselines.rules.interference import LayeredMatching
from wfl_gym.scenario.resolved import ResolvedScenario

POLICIES: dict[str, type[Rule]] = {
    "hungarian": paper.Hungarian,
    "random-rb": paper.RandomBlocks,
    "random-fixed": paper.RandomFixed,
    "min-per": paper.MinErrorRate,
    "min-per-released": paper.MinErrorRateReleased,
    "random": paper.Random,
    "random-priority": fairness.RandomPriority,
    "round-robin": fairness.RoundRobin,
    "proportional-fair": fairness.ProportionalFair,
    "age": fairness.Age,
    "fedcs": fairness.FedCS,
    "lyapunov": lyapunov.Lyapunov,
    "power-of-choice": loss.PowerOfChoice,
    "oort": loss.Oort,
    "ucb": loss.UpperConfidenceBound,
    "loss-weighted": loss.LossWeighted,
    "divfl": residual.DivFL,
    "residual-matching": residual.ResidualMatching,
    "importance-channel": update_norm.ImportanceChannel,
    "update-aware": update_norm.UpdateAware,
    "fed-cbs": labels.FedCBS,
    "fedcor": correlation.FedCor,
    "convergence-time": round_duration.ConvergenceTime,
    "fast-convergence": round_duration.FastConvergence,
    "fedl": computation.FEDL,
    "adaptive-steps": computation.AdaptiveSteps,
    "adaptive-compression": compression.AdaptiveCompression,
    "staleness-aware": staleness.StalenessAware,
    "cell-interior": over_the_air.CellInterior,
    "layered-matching": LayeredMatching,
    "edge-matching": EdgeMatching,
    "label-balance": labels.LabelBalance,
    "value-per-second": budgets.ValuePerSecond,
    "value-per-joule": budgets.ValuePerJoule,
}
# The planner is a part of the agent `priority`, so `best-rule` and `rules` exclude it.
RULES: dict[str, type[Rule]] = POLICIES | {"planner": Planner}


def list_usable_rules(scenario: ResolvedScenario) -> list[str]:
    """The names in `POLICIES` whose requirements `scenario` meets."""
    return [name for name, rule in POLICIES.items() if not rule.find_missing_setting(scenario)]


def make_rule(
    name: str, rule: type[Rule], env: Any, seed: Seeds, parameters: dict[str, Any]
) -> Rule:
    """An instance of any rule class, with `name` in the error if it cannot be created."""
    scenario = get_env_attribute(env, "scenario")
    if missing_setting := rule.find_missing_setting(scenario):
        raise ValueError(f"{name} needs {missing_setting}")
    try:
        return rule(scenario, seed, **parameters)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
