"""Training an agent with SB3, into a directory from which the run can be resumed."""

import contextlib
import copy
import errno
import inspect
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import configure
from stable_baselines3.common.utils import LinearSchedule, set_random_seed

from wfl_agents import get_agent_path
from wfl_agents.architecture import Architecture, resolve_architecture
from wfl_agents.config import TrainingConfig
from wfl_agents.storage.agent_file import AgentFile, read_agent
from wfl_agents.storage.checkpoints import get_policy_weights, restore_model
from wfl_agents.storage.compatibility import describe_env, merge_descriptions
from wfl_agents.storage.defaults import get_current_defaults, get_stored_defaults
from wfl_agents.storage.run_directory import (
    BEST,
    is_best_untrained,
    read_last_checkpoint,
    serialize_config,
    validate_current_ids,
    validate_fingerprints,
    validate_new_run,
)
from wfl_agents.training.callback import CheckpointCallback, ProgressCallback
from wfl_agents.training.env import TrainingEnv, create_training_envs
from wfl_agents.training.env_definitions import EnvDefinition, resolve_env_definitions
from wfl_agents.training.fingerprints import compute_run_fingerprints
from wfl_agents.training.process_state import defer_interrupt, isolate_global_state
from wfl_agents.training.validation import Validator
from wfl_baselines.policy import get_env_attribute
from wfl_gym.envs.factory import make_env_scenario
from wfl_gym.learning.trainers.pytorch.runtime import find_device
from wfl_gym.utils.errors import make_unknown_name_error
from wfl_gym.utils.files import lock_directory
from wfl_gym.utils.provenance import get_command_line, get_versions

# Either the run sets these itself, or the agent's file could not rebuild what they create.
_RESERVED_KEYWORDS = {
    *("policy", "env", "seed", "device", "tensorboard_log", "policy_kwargs", "use_sde"),
    *("args", "kwargs", "tasks"),
}


class UntrainedAgentWarning(UserWarning):
    """No trained checkpoint scored better on the validation seeds than the initial weights."""


def train(
    config: TrainingConfig,
    out: str | os.PathLike[str],
    *,
    resume: bool = False,
    progress: ProgressCallback | None = None,
) -> Path:
    """Train into the directory `out`, and return the path of the best checkpoint.

    Ctrl-C saves a checkpoint before it is raised. The caller's global generators and torch modes
    neither affect the run nor are changed by it.

    Args:
        config: The agent, the envs and the hyperparameters.
        out: The output directory, which the run locks.
        resume: Whether to resume from the last checkpoint in `out`, whose data and code must be
            unchanged.
        progress: Called at each step with the number of steps done and the latest evaluation.
    """
    directory = Path(out).expanduser()
    if resume:
        validate_current_ids(directory)
    with isolate_global_state(find_device(config.device)):
        set_random_seed(config.seed)  # for a user's wrappers and spec, before SB3 seeds its model
        architecture = resolve_architecture(config.agent, config.policy_kwargs)
        definitions = resolve_env_definitions(config, architecture.spec_class.action)
        with _add_directory_to_disk_errors(directory), lock_directory(directory):
            _run_training(config, architecture, definitions, directory, resume, progress)
        if is_best_untrained(directory):
            warnings.warn(
                f"{directory / BEST} is the untrained network, with its initial weights: no later "
                "checkpoint scored better on the validation seeds",
                UntrainedAgentWarning,
                stacklevel=2,
            )
    return directory / BEST


def _run_training(
    config: TrainingConfig,
    architecture: Architecture,
    definitions: list[EnvDefinition],
    directory: Path,
    resume: bool,
    progress: ProgressCallback | None,
) -> None:
    checkpoint = read_last_checkpoint(directory, config) if resume else None
    if checkpoint is None:
        validate_new_run(directory)
    previous: dict[str, Any] = (
        checkpoint.record if checkpoint else {"commands": [], "steps": 0, "history": []}
    )
    source = checkpoint or _read_initial_weights(config, definitions[0])
    defaults = get_current_defaults(config.agent)
    if source and source.record["agent"] == config.agent:
        defaults = get_stored_defaults(source.record)
    stored_kwargs = {
        k: v for k, v in defaults["policy_kwargs"].items() if k not in config.policy_kwargs
    }
    architecture = architecture._replace(policy_kwargs=architecture.policy_kwargs | stored_kwargs)
    with contextlib.ExitStack() as stack:
        envs = create_training_envs(config, architecture, definitions, previous["steps"])
        for env in envs:
            stack.callback(env.close)
        vector_envs = [group.env for env in envs for group in env.groups]
        fingerprints = compute_run_fingerprints(config, architecture, definitions, vector_envs)
        validate_fingerprints(directory, previous, fingerprints)
        model = _create_model(config, architecture, envs, defaults["algorithm"])
        if checkpoint:
            restore_model(model, checkpoint.tensors)
            model.num_timesteps = previous["steps"]
        elif source:
            _load_initial_weights(config, model, source)
        if model.num_timesteps >= config.steps:
            return
        stored_config = serialize_config(config)
        record = {
            "agent": stored_config["agent"],
            "fit": merge_descriptions([_describe_env(env) for env in vector_envs]),
            "defaults": defaults,
            "config": stored_config,
            "fingerprints": fingerprints,
            "commands": [*previous["commands"], get_command_line()],
            "versions": get_versions(),
            "steps": previous["steps"],
            "history": previous["history"],
        }
        if config.validation_env:
            validation_config = config.model_copy(update={"env": config.validation_env})
            definitions = resolve_env_definitions(validation_config, architecture.spec_class.action)
        validator = Validator(config, architecture, definitions)
        stack.callback(validator.close)
        callback = CheckpointCallback(config, validator, directory, record, progress)
        stack.callback(callback.close)
        model.set_logger(configure(str(directory / "tensorboard" / "agent"), ["tensorboard"]))
        stack.callback(model.logger.close)
        with defer_interrupt(callback.stop_event):
            model.learn(config.steps - model.num_timesteps, callback, reset_num_timesteps=False)


def _create_model(
    config: TrainingConfig,
    architecture: Architecture,
    envs: list[TrainingEnv],
    defaults: dict[str, Any],
) -> Any:
    spec_class, env = architecture.spec_class, envs[0]
    signature = dict(inspect.signature(spec_class.algorithm).parameters)
    if "kwargs" in signature:  # a subclass that forwards to its parent
        signature = {**inspect.signature(spec_class.algorithm.__base__).parameters, **signature}
    known = [name for name in signature if name not in _RESERVED_KEYWORDS and name[0] != "_"]
    for name in config.algorithm:
        if name not in known:
            raise make_unknown_name_error("algorithm keyword", name, known)
    keywords = spec_class.hyperparameters | defaults | config.algorithm
    if spec_class.trains_envs_separately:
        keywords["tasks"] = [(each, each.groups[0].spec.scenario) for each in envs]
    # SB3 edits its policy's keywords in place.
    policy_kwargs = env.groups[0].spec.get_policy_kwargs(architecture.policy_kwargs)
    keywords |= {"policy_kwargs": copy.deepcopy(policy_kwargs), "seed": config.seed}
    try:
        learning_rate = float(keywords.get("learning_rate", signature["learning_rate"].default))
        keywords["learning_rate"] = LinearSchedule(learning_rate, 0.0, 1.0)
        return spec_class.algorithm(spec_class.policy, env, device=config.device, **keywords)
    except (AssertionError, TypeError) as error:
        raise ValueError(f"algorithm or policy_kwargs: {error}") from error


def _describe_env(env: Any) -> dict[str, Any]:
    scenario, output_size = (get_env_attribute(env, key) for key in ("scenario", "output_size"))
    return describe_env(scenario, output_size, env.single_observation_space)


def _read_initial_weights(config: TrainingConfig, definition: EnvDefinition) -> AgentFile | None:
    if not config.initial_weights:
        return None
    scenario = make_env_scenario(definition.spec, **definition.settings)
    return read_agent(get_agent_path(config.initial_weights, scenario))


def _load_initial_weights(config: TrainingConfig, model: Any, file: AgentFile) -> None:
    try:
        model.policy.load_state_dict(get_policy_weights(file.tensors))
    except RuntimeError as error:
        raise ValueError(
            f"initial_weights={config.initial_weights} holds a {file.record['agent']} agent whose "
            f"layers do not fit agent={config.agent} with these policy_kwargs and envs"
        ) from error


@contextlib.contextmanager
def _add_directory_to_disk_errors(directory: Path) -> Iterator[None]:
    """TensorBoard's write errors have no file name."""
    try:
        yield
    except OSError as error:
        if error.filename or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(error.errno, error.strerror, str(directory)) from error
