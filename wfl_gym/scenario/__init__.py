"""Every setting of an env, validated and frozen."""

from typing import Any, Self

from pydantic import PrivateAttr

from wfl_gym.scenario.agent import AgentSettings
from wfl_gym.scenario.algorithm import AlgorithmSettings
from wfl_gym.scenario.data import DataSettings
from wfl_gym.scenario.radio import RadioSettings
from wfl_gym.scenario.training import TrainingSettings

BITS_PER_PARAMETER = 16
LOSS_CAP = 100.0


# pydantic orders fields from the last base to the first.
class Scenario(RadioSettings, AlgorithmSettings, TrainingSettings, DataSettings, AgentSettings):
    """The keywords of `gymnasium.make` and `make_vec`. Units are SI unless the name has one."""

    _downlink_bits: float | None = PrivateAttr(None)
    _payload_bits: tuple[float, ...] | None = PrivateAttr(None)
    _extra_spaces: dict[str, Any] = PrivateAttr(default_factory=dict)

    def resolve_sizes(
        self,
        packet_bits: float,
        downlink_bits: float,
        payload_bits: tuple[float, ...],
        extra_spaces: dict[str, Any],
    ) -> Self:
        """A copy with the sizes that depend on the model and the components, as an env has it."""
        resolved = self.model_copy(update={"packet_bits": packet_bits})
        resolved._downlink_bits, resolved._payload_bits = downlink_bits, payload_bits
        resolved._extra_spaces = extra_spaces
        return resolved

    @property
    def downlink_bits(self) -> float:
        """The size of the model that the station broadcasts."""
        return self._downlink_bits or self.packet_bits or 0.0

    @property
    def payload_bits(self) -> tuple[float, ...]:
        """The size of an uplink packet at each compression level, in rising order."""
        return self._payload_bits or (self.downlink_bits,)

    @property
    def extra_spaces(self) -> dict[str, Any]:
        """The `Box` of each observation key that components add."""
        return self._extra_spaces

    @property
    def is_asynchronous(self) -> bool:
        """Whether an update can land in a later step, so that the observation has `busy`."""
        return "busy" in self.extra_spaces
