"""The settings of a training run."""

from typing import Annotated, Any, Literal

from pydantic import Field

from wfl_gym.scenario.agent import MetricName
from wfl_gym.utils.settings import Accuracy, Count, OneOrMore, OptionalList, Positive, Settings

Seed = Annotated[int, Field(ge=0, lt=2**16)]


class TrainingConfig(Settings):
    """The keys of a training TOML file, and the flags of `wfl train`."""

    agent: Any = "pointer"
    """`pointer`, `priority`, `assignment`, `favor`, `favor2`; `ppo`, `maskable-ppo`,
    `recurrent-ppo`, `sac` or `dqn`, each also with the prefix `shared-`; or your own class, as
    `file.py:Name`."""
    initial_weights: str | None = None
    """The agent to fine-tune: a shipped name, a checkpoint or a run's directory. By default, the
    weights start at random."""
    env: OneOrMore[str | dict[str, Any]] = ("wfl/DigitsNonIID-v0",)
    """The ids to train on together. In a file, each may be a table of `id` and its settings."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """Settings for all of them. The reward is `log_ratio` unless one is given here."""
    wrappers: OptionalList = None
    """Gymnasium wrappers for all of them, innermost first, as `file.py:Name:key=value`."""
    objective: Literal["reward", "expected_samples"] = "reward"
    """What to maximize: the env's reward, or the paper's Σ K(1 − q)."""
    steps: Count = 1_000_000
    """The total number of env steps. The learning rate decays to zero over them."""
    minutes: Positive | None = None
    """Stop and save after this many minutes."""
    seed: Seed = 0
    """The seed of the initial weights, the exploration and the training episodes."""
    num_envs: Annotated[Count, Field(le=16_384)] = 32
    """The number of parallel envs, divided evenly among the ids."""
    evaluate_every: Count = 100_000
    """The number of steps between evaluations and checkpoints."""
    validation_env: OneOrMore[str | dict[str, Any]] | None = None
    """The ids to evaluate on, in the form of `env`. By default, those of `env`."""
    validation_seeds: Annotated[Count, Field(le=4096)] = 32
    """The number of episodes in an evaluation, for each id."""
    rank_by: MetricName | None = None
    """The validation metric that chooses the best checkpoint. By default, each id's."""
    target_loss: Positive | None = None
    """The training loss that a metric such as `joules_to_target` measures to. Without any target,
    that of `all-users` halfway through the same seed's episode."""
    target_accuracy: Accuracy | None = None
    """The test accuracy, from 0 to 1, that such a metric measures to."""
    algorithm: dict[str, Any] = Field(default_factory=dict)
    """Keywords of the SB3 algorithm, such as `gamma`."""
    policy_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keywords of the SB3 policy, such as `net_arch`."""
    device: str = "cpu"
    """The torch device of the policy and of the envs' models, such as `cuda`."""
