"""Building an `Agent` from a stored file, without running any code that the file names."""

from typing import Any

from gymnasium import spaces

from wfl_agents.agent import Agent
from wfl_agents.architecture import Architecture, find_unresolved_keywords, resolve_architecture
from wfl_agents.specs.registry import AGENT_SPECS
from wfl_agents.storage.agent_file import AgentFile
from wfl_agents.storage.checkpoints import get_policy_weights
from wfl_agents.storage.compatibility import (
    describe_env,
    get_trained_controls,
    validate_compatibility,
)
from wfl_agents.storage.defaults import get_stored_defaults
from wfl_baselines.policy import get_env_attribute
from wfl_gym.mdp.observations import REPORT_KEYS, make_observation_space
from wfl_gym.utils.errors import make_unknown_name_error


def create_agent(
    file: AgentFile,
    name: str,
    env: Any,
    agent: Any,
    policy_kwargs: dict[str, Any],
    deterministic: bool,
) -> Agent:
    """The agent in `file`, for `env`. `name` identifies it in error messages."""
    architecture = _resolve_stored_architecture(file.record, name, agent, policy_kwargs)
    spec_class, trained = architecture.spec_class, file.record["fit"]
    scenario, output_size = (get_env_attribute(env, key) for key in ("scenario", "output_size"))
    space = getattr(env, "single_observation_space", env.observation_space)
    if not isinstance(space, spaces.Dict):
        space = make_observation_space(scenario, output_size)
    validate_compatibility(name, spec_class, trained, describe_env(scenario, output_size, space))

    overrides = {"action": trained["action"], "min_priority": trained.get("min_priority")}
    keys = list(space)
    if not spec_class.any_size:
        keys = list(trained.get("shapes", [k for k in keys if k not in scenario.extra_spaces]))
    if trained["reports"] == "none":
        overrides["reports"] = "none"
        keys = [key for key in keys if key not in REPORT_KEYS]
    weights = get_policy_weights(file.tensors)
    controls = spec_class.list_stored_controls(get_trained_controls(trained), weights)
    spec = architecture.create_spec(scenario.model_copy(update=overrides).select_controls(controls))
    space = spaces.Dict({key: space[key] for key in keys})
    try:
        policy = architecture.create_frozen_policy(spec, space, weights)
    except RuntimeError as error:
        kind = agent or file.record["agent"]
        raise ValueError(f"{name} does not hold the weights of a {kind} agent") from error
    return Agent(scenario, spec, policy, keys, deterministic)


def _resolve_stored_architecture(
    record: dict[str, Any], name: str, agent: Any, policy_kwargs: dict[str, Any]
) -> Architecture:
    if agent is None:
        agent = record["agent"]
        if ":" in agent:
            raise ValueError(
                f"{name} was trained with the class {agent}, and loading never imports what a "
                'file names: pass agent="file.py:Name" to load, or RUN:agent=file.py:Name to a '
                "command"
            )
        if agent not in AGENT_SPECS:
            error = make_unknown_name_error("kind of agent", agent, AGENT_SPECS)
            raise ValueError(f"{name}: {error}")
    stored = record["config"].get("policy_kwargs", {})
    for key in find_unresolved_keywords(stored):
        if key not in policy_kwargs:
            raise ValueError(
                f"{name} was trained with {key}={stored[key]}, and loading never imports what a "
                f"file names: pass {key}=... to load, or RUN:{key}=file.py:Name to a command"
            )
    defaults = get_stored_defaults(record)["policy_kwargs"]
    return resolve_architecture(agent, defaults | stored | policy_kwargs)
