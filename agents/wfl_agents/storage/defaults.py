"""The defaults that an agent was trained with, which later releases may have changed."""

from typing import Any

from wfl_agents.specs.registry import AGENT_SPECS

Defaults = dict[str, dict[str, Any]]

# Files before 0.3.0 record no defaults, and only `pointer`'s have changed since.
_UNRECORDED_DEFAULTS: dict[str, Defaults] = {
    "pointer": {
        "algorithm": {"n_steps": 130, "batch_size": 260, "n_epochs": 2, "schedule_count": 8}
        | {"gamma": 0.93, "battery_price": 0.0, "idle_price": 0.0, "gae_lambda": 0.8}
        | {"learning_rate": 3e-3, "ent_coef": 0.02, "vf_coef": 1.0},
        "policy_kwargs": {"width": 32, "depth": 2, "beam_width": 16}
        | {"max_power_levels": None, "layer_norm": False, "skips_analog_users": True},
    }
}


def get_current_defaults(agent: Any) -> Defaults:
    """A built-in agent's numeric `algorithm` and `policy_kwargs`. A user's class has its own."""
    spec_class = AGENT_SPECS.get(agent)
    tables = (spec_class.hyperparameters, spec_class.policy_kwargs) if spec_class else ({}, {})
    return {
        name: {key: value for key, value in table.items() if _is_numeric(value)}
        for name, table in zip(("algorithm", "policy_kwargs"), tables, strict=True)
    }


def get_stored_defaults(record: dict[str, Any]) -> Defaults:
    """The result of `get_current_defaults` in the release that started the record's run."""
    stored = record.get("defaults", _UNRECORDED_DEFAULTS.get(record["agent"], {}))
    # Only numbers are taken from a file, since text could name code.
    return {
        name: table | {k: v for k, v in stored.get(name, {}).items() if _is_numeric(v)}
        for name, table in get_current_defaults(record["agent"]).items()
    }


def _is_numeric(value: Any) -> bool:
    return value is None or isinstance(value, int | float)
