"""The description of a stored agent's training env, and its compatibility with another env."""

import dataclasses
from typing import Any

from gymnasium import spaces

from wfl_agents.specs.base import AgentSpec
from wfl_gym.scenario.resolved import ResolvedScenario
from wfl_gym.utils.provenance import to_json_value

_SHAPE_SETTINGS = (
    *("users", "blocks", "reports", "action", "power_control", "power_levels"),
    *("compression_control", "min_priority"),
)


def describe_env(
    scenario: ResolvedScenario, output_size: int, space: spaces.Dict
) -> dict[str, Any]:
    """The record's `fit`. That of 0.2.0 lacks `controls`, and that of 0.1.0 `shapes` too."""
    shapes = {key: list(box.shape or ()) for key, box in space.items()}
    settings = {name: getattr(scenario, name) for name in _SHAPE_SETTINGS}
    controls = {name: dataclasses.asdict(c) for name, c in scenario.action_controls.items()}
    return settings | {
        "outputs": output_size,
        "shapes": shapes,
        "controls": to_json_value(controls),
    }


def merge_descriptions(descriptions: list[dict[str, Any]]) -> dict[str, Any]:
    """The first `describe_env` with reports, if any, with what the others add."""
    first = max(descriptions, key=lambda each: each["reports"] != "none")
    return first | {
        "controls": {k: v for each in descriptions for k, v in each["controls"].items()},
        "needs_reports": all(each["reports"] != "none" for each in descriptions),
    }


def get_trained_controls(trained: dict[str, Any]) -> list[str]:
    """The names of the controls in a result of `describe_env` of any release."""
    released = {"power": "power_control", "compression_level": "compression_control"}
    return list(trained.get("controls", [k for k, v in released.items() if trained.get(v)]))


def validate_compatibility(
    name: str, spec_class: type[AgentSpec], trained: dict[str, Any], current: dict[str, Any]
) -> None:
    """Raise a `ValueError` unless an agent `trained` on one `describe_env` runs on `current`."""
    if trained.get("needs_reports", trained["reports"] != "none") and current["reports"] == "none":
        raise ValueError(f'{name} needs the users\' reports: set reports="{trained["reports"]}"')
    if spec_class.any_size:
        return
    fixed = ["users", "blocks"] + ["outputs"] * (trained["reports"] != "none")
    if spec_class.chooses_power:
        fixed += ["power_control", "compression_control"]
        fixed += ["power_levels", "action"] * trained["power_control"]
        fixed += ["action"] * trained.get("compression_control", False)
        fixed += ["controls", "action"] * bool(trained.get("controls"))
    if spec_class.is_resizable:  # `Agent` converts its actions to the env's kind
        fixed = [key for key in fixed if key not in ("users", "blocks", "outputs", "action")]
    for key in fixed:
        if (value := trained.get(key, False)) != current[key]:
            raise ValueError(f"{name} was trained with {key}={value}, not {current[key]}")
    for key, shape in trained.get("shapes", {}).items():
        current_shape = current["shapes"].get(key)
        if current_shape is None or (current_shape != shape and not spec_class.is_resizable):
            raise ValueError(
                f"{name} was trained on an observation with {key} of shape {shape}, and this "
                f"env has {current_shape or 'no such key'}: use the same settings and wrappers"
            )
