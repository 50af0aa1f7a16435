"""The settings of actions, observations and rewards."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from wfl_gym.utils.settings import Count, NonNegative, OptionalList, Positive, Settings

MetricName = Literal[
    "mean_loss",
    "final_loss",
    "test_loss",
    "mean_accuracy",
    "accuracy",
    "user_accuracy",
    "worst_user_accuracy",
    "energy",
    "seconds",
    "fairness",
    "episode_return",
    "packets_received",
    "rounds_to_target",
    "seconds_to_target",
    "joules_to_target",
]


class SettingRange(NamedTuple):
    low: float
    high: float
    scale: Literal["linear", "log"] = "linear"


def _check_range(bounds: SettingRange) -> SettingRange:
    if bounds.low > bounds.high or (bounds.scale == "log" and bounds.low <= 0):
        raise ValueError("a range needs low ≤ high, and low > 0 on a log scale")
    return bounds


class AgentSettings(Settings):
    """Actions, observations and rewards"""

    action: Literal["assignment", "selection", "priority"] = "assignment"
    """The form of the action."""
    min_priority: Annotated[float, Field(ge=-1, le=1)] | None = None
    """A user of a lower priority is not scheduled, so that a block can stay idle. By default there
    is no minimum on blocks, and it is 0 under FDMA and over the air."""
    action_format: Literal["flat", "dict"] = "flat"
    """One array with the controls appended, or a `Dict` with each control in its own units."""
    controls: OptionalList = None
    """Further decision variables: `"bandwidth"`, `"cpu_frequency"`, `"local_steps"`, `"deadline"`,
    `"station_velocity"`, or `Component`s that declare some."""
    power_control: bool = False
    """Whether the action also gives each sender's fraction of P*."""
    power_levels: Annotated[Count, Field(le=1000)] = 10
    """The evenly spaced fractions of P* that a discrete action chooses from."""
    observation: Literal["dict", "flat"] = "dict"
    """A `Dict` of boxes, or the same numbers in one `Box`."""
    reports: Literal["none", "polled", "received"] = "none"
    """When a user's loss and residual reach the station: never, each round, or with its packet."""
    report_bits: Positive | None = None
    """The size of a polled report, which then also costs a download and a forward pass. By
    default, reports are free."""
    extra_observations: OptionalList = None
    """Further keys: `"update_norm"`, `"label_counts"`, or `ExtraObservation`s."""
    reward: Any = "loss_decrease"
    """`"loss_decrease"`, `"weighted_loss_decrease"`, `"negative_loss"`, `"log_ratio"`, or a
    `RewardFunction`. With `:personal=true`, a built-in one uses the personal models' losses."""
    energy_penalty: NonNegative = 0.0
    """Reward lost for each joule spent in a round."""
    delay_penalty: NonNegative = 0.0
    """Reward lost for each second that a round's slowest sender takes."""
    rank_by: MetricName = "mean_loss"
    """The metric by which `compare`, `tune`, `best-rule` and training's validation rank policies,
    such as `"mean_accuracy"` or `"joules_to_target"`. It changes no episode."""
    test_every_round: bool = False
    """Whether `info` has `test_loss` and `accuracy` in every round, not only the last."""
    perfect_uplink: bool = False
    """Whether every user is received in every round, at no cost: the `all-users` baseline."""
    randomize: dict[str, Annotated[SettingRange, AfterValidator(_check_range)]] = Field(
        default_factory=dict
    )
    """Settings to draw in each episode, as `{"radius": (200, 800)}`, or as
    `(low, high, "log")` for a log-uniform draw."""

    @model_validator(mode="after")
    def _check_reports(self) -> Self:
        if self.report_bits is not None and self.reports != "polled":
            raise ValueError(
                'report_bits needs reports="polled": other reports are part of a packet'
            )
        return self
