"""Resolving the entries of `policies` to specs."""

import glob
import inspect
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import wfl_agents
from wfl_baselines import RULES, Rule, find_best_rule, list_tuned_rules
from wfl_experiments.policies.base import ALL_USERS, LOOK_AHEAD, RULE_SETTINGS, PolicySpec
from wfl_experiments.policies.builtin import (
    AgentWeights,
    LookAheadSpec,
    RuleSpec,
    SavedAgentSpec,
)
from wfl_experiments.policies.isolation import load_source
from wfl_experiments.policies.sb3 import Sb3Model, Sb3Spec, is_sb3_model
from wfl_experiments.policies.user_code import CallableSpec, UserRuleSpec
from wfl_gym.metrics import NO_TARGET, Target
from wfl_gym.scenario.resolved import ResolvedScenario
from wfl_gym.utils.errors import make_unknown_name_error
from wfl_gym.utils.specs import Spec, parse_spec

BEST_RULE, ALL_RULES = "best-rule", "rules"


class ResolvedPolicies(NamedTuple):
    """The policies of one sweep point.

    Attributes:
        specs: Each policy that runs, once.
        series: The row that each line of a sweep has here. `best-rule` is one line, though its
            row is named after a rule that may differ between points.
    """

    specs: list[PolicySpec]
    series: dict[str, str]


def resolve_policies(
    entries: Sequence[Any], scenario: ResolvedScenario, target: Target = NO_TARGET
) -> ResolvedPolicies:
    """The specs of all `entries`, without duplicates."""
    specs: dict[str, PolicySpec] = {}
    series: dict[str, str] = {}
    for entry in entries:
        keyword = entry if isinstance(entry, str) else None
        for spec in resolve_policy(entry, scenario, target):
            if scenario.controls and isinstance(spec, RuleSpec | UserRuleSpec):
                # A flat action would round the rule's controls to their levels.
                spec = replace(spec, env_settings=spec.env_settings | {"action_format": "dict"})
            row = spec.group or spec.name
            is_conflict = any(row == (s.name if spec.group else s.group) for s in specs.values())
            if is_conflict or specs.setdefault(spec.name, spec) != spec:
                raise ValueError(f"two policies are called {row!r}: name them in a dict")
            if keyword == ALL_RULES:
                series[f"{spec.source} (tuned)" if spec.parameters else row] = row
            else:
                series[BEST_RULE if keyword == BEST_RULE else row] = row
    return ResolvedPolicies(list(specs.values()), series)


def resolve_policy(
    entry: Any, scenario: ResolvedScenario, target: Target = NO_TARGET
) -> list[PolicySpec]:
    """The specs of one entry. A dict names its values, and a list in it is a group."""
    if isinstance(entry, dict):
        named = (_resolve_named(str(key), value, scenario, target) for key, value in entry.items())
        return [spec for specs in named for spec in specs]
    text = os.fspath(entry) if isinstance(entry, os.PathLike) else entry
    if not isinstance(text, str):
        return [_resolve_object(getattr(entry, "__name__", type(entry).__name__), entry, {})]
    if text == BEST_RULE:
        return resolve_policy(find_best_rule(scenario, target=target), scenario)
    if text == ALL_RULES:
        rules = list_tuned_rules(scenario, target=target)
        return [s for rule in rules for s in resolve_policy(rule, scenario)]
    # A path may contain the characters of a spec.
    is_path = not text.endswith(".py") and Path(text).expanduser().exists()
    spec = Spec(text, {}) if is_path else parse_spec(text)
    if spec.is_code and not is_path:
        return [_resolve_object(text, spec.source, spec.parameters)]
    if spec.source in RULES:
        return [RuleSpec(text, spec.source, spec.parameters)]
    if text == ALL_USERS:
        settings: dict[str, Any] = RULE_SETTINGS | {"perfect_uplink": True}
        return [RuleSpec(text, "random-fixed", env_settings=settings, role="oracle")]
    if text == LOOK_AHEAD:
        settings = RULE_SETTINGS | {"reports": "polled"}
        return [LookAheadSpec(text, text, env_settings=settings, role="privileged")]
    return _resolve_agents(text, spec, scenario)


def _resolve_named(
    name: str, value: Any, scenario: ResolvedScenario, target: Target
) -> Iterator[PolicySpec]:
    is_list = isinstance(value, list | tuple)
    if is_list and not value:
        raise ValueError(f"policies: the list of {name!r} is empty")
    for index, entry in enumerate(value if is_list else [value]):
        for spec in resolve_policy(entry, scenario, target):
            if spec.group:
                yield replace(spec, name=name + spec.name.removeprefix(spec.group), group=name)
            elif is_list:
                run = spec.name if isinstance(entry, str | os.PathLike) else index
                yield replace(spec, name=f"{name}[{run}]", group=name)
            else:
                yield replace(spec, name=name)


def _resolve_object(name: str, source: Any, parameters: dict[str, Any]) -> PolicySpec:
    policy = load_source(source)
    if inspect.isclass(policy) and issubclass(policy, Rule):
        return UserRuleSpec(name, source, parameters)
    if is_sb3_model(policy):
        if parameters:
            raise ValueError(f"{name}: an SB3 model takes no parameters")
        model = Sb3Model.extract(policy)
        source = source if isinstance(source, str) else model
        return Sb3Spec(name, source, {}, model.get_env_settings(), needs_native_spaces=False)
    if not callable(policy):
        raise ValueError(f"{name} is not a policy: expected a function, a class or an SB3 model")
    return CallableSpec(name, source, parameters, env_settings={}, needs_native_spaces=False)


def _resolve_agents(text: str, spec: Spec, scenario: ResolvedScenario) -> list[PolicySpec]:
    """A shipped agent, a file, a training run's directory, or a group of training runs."""

    def read_agent(name: str, source: str, group: str | None = None) -> PolicySpec:
        path = wfl_agents.get_agent_path(source, scenario)
        weights = AgentWeights.read(path)
        is_native = source in wfl_agents.SHIPPED or not weights.has_own_env
        return SavedAgentSpec(
            name, weights, spec.parameters, group=group, needs_native_spaces=is_native
        )

    source = spec.source
    path = Path(source).expanduser()
    if source in wfl_agents.SHIPPED or path.is_file() or _is_training_run(path):
        return [read_agent(text, source)]
    if path.is_dir() or set("*?[") & set(source):
        matches = path.iterdir() if path.is_dir() else map(Path, glob.glob(str(path)))  # noqa: PTH207
        runs = sorted(str(m) for m in matches if _is_training_run(m) or _is_agent_file(m, path))
        if not runs:
            raise ValueError(f"{source} matches no training run with a best.safetensors")
        return [read_agent(f"{text}[{run}]", run, text) for run in runs]
    if set(source) & set("/\\") or path.suffix in (".safetensors", ".zip"):
        raise FileNotFoundError(f"{path}: no such file")
    known = [*RULES, *wfl_agents.SHIPPED, ALL_USERS, LOOK_AHEAD, BEST_RULE, ALL_RULES]
    raise make_unknown_name_error("policy", source, known)


def _is_training_run(path: Path) -> bool:
    return (path / "best.safetensors").is_file()


def _is_agent_file(match: Path, pattern: Path) -> bool:
    # A directory's own files are checkpoints of one run, not several runs.
    return match.suffix == ".safetensors" and not pattern.is_dir()
