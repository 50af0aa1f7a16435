"""Learned schedulers: shipped weights, training, and an SB3 `VecEnv`."""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wfl_gym.scenario import Scenario
from wfl_gym.utils.errors import make_unknown_name_error, require_extra

if TYPE_CHECKING:
    from wfl_agents.agent import Agent
    from wfl_agents.sb3.vec_env import WirelessFLVecEnv

__all__ = ["SHIPPED", "get_agent_path", "load", "make_vec_env"]

SHIPPED = ("pointer", "priority", "assignment")
# Public classes, by module. They are imported on first use, because most need torch.
_LAZY_MODULES = {
    "AgentSpec": "specs.base",
    "OneBlockPerStep": "wrappers",
    "PointerPolicy": "pointer.policy",
    "SharedUserExtractor": "shared_network.extractor",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name != "OneBlockPerStep":
        require_extra("agents", f"wfl_agents.{name}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)


def get_agent_path(name_or_path: str | os.PathLike[str], scenario: Scenario) -> Path:
    """The file of a shipped agent for `scenario`, of a run's best checkpoint, or as given."""
    if name_or_path in SHIPPED:
        require_extra("agents", "an agent")
        from wfl_agents.specs.registry import AGENT_SPECS

        name = AGENT_SPECS[str(name_or_path)].get_weights_name(scenario)
        return Path(__file__).parent / "weights" / f"{name}.safetensors"
    path = Path(name_or_path).expanduser()
    if not path.exists() and path.name == str(name_or_path) and not path.suffix:
        raise make_unknown_name_error("agent", path.name, SHIPPED)
    return path / "best.safetensors" if path.is_dir() else path


def load(
    name_or_path: str | os.PathLike[str],
    env: Any,
    *,
    agent: Any = None,
    deterministic: bool = True,
    **policy_kwargs: Any,
) -> "Agent":
    """A shipped agent, or a file or directory from `wfl train`, for a single or a vector env.

    Loading never imports code that the file names.

    Args:
        name_or_path: A name in `SHIPPED`, a checkpoint, or a run's directory.
        env: The env whose observations the agent will get.
        agent: The class that the agent was trained with, or its `file.py:Name`, if it is your own.
        deterministic: If False, actions are sampled, with torch's global generator.
        **policy_kwargs: Overrides of the stored `policy_kwargs`. Give each class of your own here.
    """
    require_extra("agents", "an agent")
    from wfl_agents.storage.agent_file import read_agent
    from wfl_agents.storage.loading import create_agent
    from wfl_baselines.policy import get_env_attribute

    file = read_agent(get_agent_path(name_or_path, get_env_attribute(env, "scenario")))
    return create_agent(file, str(name_or_path), env, agent, policy_kwargs, deterministic)


def make_vec_env(
    env_id: str,
    num_envs: int = 1,
    *,
    seed: int | None = None,
    wrappers: Any = None,
    **settings: Any,
) -> "WirelessFLVecEnv":
    """An SB3 `VecEnv` whose infos carry episode returns. It uses one simulator where it can.

    Args:
        env_id: An id of wfl-gym, or one that you registered.
        num_envs: The number of parallel envs.
        seed: Env i's first reset uses `seed` + i.
        wrappers: Gymnasium wrappers, innermost first: callables, or `file.py:Name:key=value`.
        **settings: Any fields of `ResolvedScenario`.
    """
    require_extra("agents", "the SB3 adapter", "stable_baselines3")
    from wfl_agents.sb3.vec_env import WirelessFLVecEnv

    env = WirelessFLVecEnv(env_id, num_envs, wrappers, **settings)
    if seed is not None:
        env.seed(seed)
        env.action_space.seed(seed)
    return env
