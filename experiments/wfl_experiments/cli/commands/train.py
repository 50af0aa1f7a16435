"""`wfl train`"""

import itertools
import math
import shlex
import warnings
from pathlib import Path
from typing import Any

from pydantic import Field

from wfl_agents.config import Seed, TrainingConfig
from wfl_agents.storage.code_references import find_code_references
from wfl_experiments.cli.commands import add_interrupt_hint, create_progress_bar
from wfl_experiments.comparison.config import MAX_SWEEP_POINTS, ComparisonConfig
from wfl_gym.scenario import Scenario
from wfl_gym.utils.errors import require_extra
from wfl_gym.utils.settings import OneOrMore

# In a study, these are the forms that its own policies use. An agent has its own.
_INTERFACE_SETTINGS = {"action", "action_format", "observation"}


class Flags(TrainingConfig):
    seeds: OneOrMore[Seed] | None = None
    """Several training seeds, in place of `seed`. Each run goes to OUT/seed-N."""
    out: Path | None = None
    """The output directory. By default runs/AGENT-SEED, or runs/AGENT with `seeds`."""
    resume: bool = False
    """Resume from the directory's last checkpoint, with its settings unless others are given."""
    grid: dict[str, OneOrMore[Any]] = Field(default_factory=dict)
    """Settings to train on together, as `blocks=3,6,9`. Each combination is an env."""

    @classmethod
    def select_file_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        """All of a training file, or what describes the envs in a file of `wfl compare`."""
        comparison_keys = ComparisonConfig.model_fields.keys()
        training_keys = TrainingConfig.model_fields.keys() - Scenario.model_fields.keys()
        is_study = isinstance(values.get("seeds"), int) or any(
            key not in cls.model_fields or key == "grid" for key in values.keys() & comparison_keys
        )
        if not is_study or values.keys() & training_keys - comparison_keys:
            return values
        ignored_keys = comparison_keys - training_keys - {"grid"} | _INTERFACE_SETTINGS
        selected = {k: v for k, v in values.items() if k not in ignored_keys}
        if isinstance(settings := values.get("settings"), dict):
            selected["settings"] = {
                k: settings[k] for k in settings if k not in _INTERFACE_SETTINGS
            }
        if isinstance(grid := values.get("grid"), dict):  # other keys are the policies' parameters
            names = Scenario.model_fields.keys() - _INTERFACE_SETTINGS
            selected["grid"] = {k: v for k, v in grid.items() if k in names}
        return selected

    def list_envs(self) -> list[dict[str, Any]]:
        """Each entry of `env` at each combination of the grid's values."""
        Scenario.check_names(self.grid)
        if duplicates := sorted(self.grid.keys() & self.settings.keys()):
            raise ValueError(f"{duplicates[0]} is given both as a setting and in the grid")
        if (count := len(self.env) * math.prod(map(len, self.grid.values()))) > MAX_SWEEP_POINTS:
            raise ValueError(
                f"the grid has {count:,} envs, above the limit of {MAX_SWEEP_POINTS:,}"
            )
        return [
            ({"id": env} if isinstance(env, str) else env) | dict(zip(self.grid, row, strict=True))
            for env, *row in itertools.product(self.env, *self.grid.values())
        ]


def run(flags: Flags) -> int:
    require_extra("agents", "wfl train")
    from wfl_agents.storage.run_directory import LAST, merge_stored_config, validate_new_run

    given = {
        k: v for k, v in flags if k in flags.model_fields_set and k in TrainingConfig.model_fields
    }
    if flags.grid:
        given["env"] = envs = flags.list_envs()
        if flags.num_envs % len(envs):  # the default is rounded up, and a given value is rejected
            given.setdefault("num_envs", math.ceil(flags.num_envs / len(envs)) * len(envs))
    name = str(flags.agent).rpartition(":")[2]
    out = flags.out or Path("runs", name if flags.seeds else f"{name}-{flags.seed}")
    out, seeds = out.expanduser(), flags.seeds or ()
    if seeds and ("seed" in given or len(set(seeds)) < len(seeds)):
        raise ValueError("--seeds takes distinct seeds, and excludes --seed")
    runs = {out / f"seed-{seed}": {"seed": seed} for seed in seeds} or {out: {}}

    resumed = [directory for directory in runs if flags.resume and (directory / LAST).exists()]
    if flags.resume and not resumed:
        raise FileNotFoundError(f"{next(iter(runs)) / LAST}: no such file, so nothing to resume")
    configs = {}
    for directory, overrides in runs.items():
        if directory not in resumed:
            validate_new_run(directory)
        if resumed:  # a seed that has not started takes the settings of one that has
            source = directory if directory in resumed else resumed[0]
            configs[directory] = merge_stored_config(source, given | overrides)
        else:
            configs[directory] = TrainingConfig(**given | overrides)

    command = ["wfl", "train", "--resume", "--out", str(out), *["--seeds"] * bool(seeds)]
    hint = f"to resume, run: {shlex.join([*command, *map(str, seeds)])}"
    if find_code_references(given):
        hint = "to resume, repeat the command with --resume"
    with add_interrupt_hint(hint):
        for directory, config in configs.items():
            _train_with_progress(config, directory, directory in resumed)
    print(f"Curves: tensorboard --logdir {shlex.quote(str(out))}")
    return 0


def _train_with_progress(config: TrainingConfig, directory: Path, resume: bool) -> None:
    from wfl_agents.storage.run_directory import is_best_untrained
    from wfl_agents.training import UntrainedAgentWarning, train

    last_printed = None
    with (
        create_progress_bar() as bar,
        warnings.catch_warnings(action="ignore", category=UntrainedAgentWarning),
    ):
        task = bar.add_task(f"{config.agent}, seed {config.seed}", total=config.steps)

        def report_progress(steps: int, evaluation: dict[str, Any] | None) -> None:
            nonlocal last_printed
            bar.update(task, completed=steps)
            if evaluation is not None and evaluation is not last_printed:
                last_printed = evaluation
                text = _format_evaluation(evaluation)
                bar.console.print(text, markup=False, highlight=False, soft_wrap=True)

        best_path = train(config, directory, resume=resume, progress=report_progress)
    print(f"Best agent: {best_path}")
    if is_best_untrained(directory):
        print(
            "Note: that is the untrained network, with its initial weights. None validated better."
        )


def _format_evaluation(evaluation: dict[str, Any]) -> str:
    return "\n".join(
        f"{evaluation['steps']:>10,} steps {evaluation['seconds']:6.0f} s  {tag}: "
        + ", ".join(f"{name} {value:.4f}" for name, value in values.items())
        for tag, values in evaluation["curves"].items()
        if not tag.endswith("final_loss")
    )
