"""The base class of the simulator's pluggable stages."""

import copy
import inspect
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from wfl_gym.components.control import Control
from wfl_gym.components.rng import BatchGenerator
from wfl_gym.scenario.resolved import ResolvedScenario
from wfl_gym.state import EpisodeState, Schedule
from wfl_gym.utils.arrays import Array, BoolArray, DeviceArray
from wfl_gym.utils.backend import Backend, to_numpy
from wfl_gym.utils.errors import make_unknown_name_error
from wfl_gym.utils.limits import check_size
from wfl_gym.utils.settings import Settings

if TYPE_CHECKING:
    from wfl_gym.radio.links.request import LinkRequest

T = TypeVar("T")


class ModelInfo(NamedTuple):
    """The model's parameter count, output size, class count, and array library."""

    parameter_count: int = 0
    output_size: int = 0
    class_count: int = 0
    backend: Backend = Backend()
    has_mutable_buffers: bool = False  # whether training changes a tensor besides the parameters
    unused_sample_count: int = 0  # the training samples that no user holds


class ComponentState:
    """A component's arrays as attributes. Assigning to one writes it in place."""

    def __init__(self, arrays: Mapping[str, DeviceArray]) -> None:
        vars(self).update(arrays)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"state has no array {name!r}: declare it in create_state")

    def __setattr__(self, name: str, value: Any) -> None:
        getattr(self, name)[...] = value


@dataclass(slots=True)
class Context:
    """A component's simulator context. Only the first two fields are set outside an episode."""

    scenario: ResolvedScenario
    model_info: ModelInfo = field(default_factory=ModelInfo)
    episode: EpisodeState = field(init=False)
    schedule: Schedule = field(init=False)
    state: ComponentState = field(init=False)
    rng: BatchGenerator = field(init=False)
    control_values: dict[str, Array] = field(init=False)
    is_batched: bool = False


class ContextAttribute(Generic[T]):
    """Reads from the context. It has no `__set__`, so an instance's own attribute has priority."""

    def __init__(self, path: str) -> None:
        self._get_value = operator.attrgetter(f"_wfl_context.{path}")

    def __get__(self, component: Any, owner: type | None = None) -> T:
        return self if component is None else self._get_value(component)  # type: ignore[return-value]


class Component:
    """A stage of the simulator. Its arrays have a leading axis of length `num_envs`.

    By default each env and episode gets its own copy, which is called with `num_envs` = 1. A class
    that defines `create_state` is called for many envs at once, which is faster.
    """

    __slots__ = ("__dict__", "_wfl_context")
    _wfl_context: Context

    scenario = ContextAttribute[ResolvedScenario]("scenario")
    """The env's settings."""
    state = ContextAttribute[ComponentState]("state")
    """The arrays of `create_state`, each with a leading env axis."""
    rng = ContextAttribute[BatchGenerator]("rng")
    """Random numbers that are fixed by the seed and the round."""
    episode = ContextAttribute[EpisodeState]("episode")
    """Each env's `round_index` and `clock` (s)."""
    schedule = ContextAttribute[Schedule]("schedule")
    """The latest round's transmissions."""
    num_envs = ContextAttribute[int]("episode.keys.size")
    """The number of envs in this call, which may be a part of a vector env."""
    model_info = ContextAttribute[ModelInfo]("model_info")
    parameter_count = ContextAttribute[int]("model_info.parameter_count")
    """P, the number of trainable parameters."""
    xp = ContextAttribute[Any]("model_info.backend.xp")
    """The array API namespace of parameters and updates: NumPy, or torch on a GPU."""

    controls: ClassVar[Mapping[str, Control]] = {}
    """The decision variables that this component adds to the action, by name."""
    method_name: ClassVar[str] = "apply_controls"  # the method whose result is validated
    builtin_observations: ClassVar[tuple[str, ...]] = ()  # the keys that it adds
    reads_error_rates: ClassVar[bool] = False  # always true of a user's component

    class Options(Settings):
        """The validated `key=value` parameters of a built-in component."""

    def __init__(self, **options: Any) -> None:
        self.options: Any = self.Options(**options)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(self, "_wfl_context") and self._wfl_context.is_batched:
            raise AttributeError(
                f"{type(self).__name__} sets self.{name} during an episode, but serves several "
                f"envs: declare the array in create_state, and use self.state.{name}"
            )
        object.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def copy_with_context(self, context: Context) -> Self:
        component = copy.copy(self)
        component._wfl_context = context
        return component

    def to_device(self, values: ArrayLike) -> DeviceArray:
        """`values` as an array that can be combined with parameters and updates."""
        return self._wfl_context.model_info.backend.to_device(values)

    def create_zeros(self, *shape: int) -> DeviceArray:
        """Zeros of the parameters' dtype, on their device."""
        check_size("envs × a component's state", math.prod(shape))
        return self._wfl_context.model_info.backend.create_zeros(*shape)

    def create_state(self) -> Mapping[str, ArrayLike]:
        """The arrays of one env at the start of each episode, without an env axis."""
        return {}

    def declare_controls(self) -> Mapping[str, Control]:
        """`controls`. Override it for bounds that depend on `self.scenario` or on parameters."""
        return type(self).controls

    def get_control(self, name: str) -> Any:
        """This round's values of a control: (B, `size`), or (B, U) if it is `per_user`."""
        values = self._wfl_context.control_values
        if name not in values:
            raise make_unknown_name_error("control", name, values)
        return values[name]

    def apply_controls(self, request: "LinkRequest") -> None:
        """Set the fields of `request` that this component's controls decide.

        It runs before the links are computed, so every delay and energy limit still holds.
        """

    def check_scenario(self) -> None:
        """Raise a `ValueError` if the component cannot work with `self.scenario`."""

    def check_constant_buffers(self, setting: str) -> None:
        """Raise a `ValueError` if several models of an env would have to share a buffer."""
        if self.model_info.has_mutable_buffers:
            raise ValueError(
                f"{setting} keeps several models, which share their buffers, and training changes "
                "a buffer of this model: replace batch norm by group norm, or give it "
                "track_running_stats=False"
            )

    def validate_result(self, result: Any, *arguments: Any) -> Any:
        """The result of a user's `method_name` for `arguments`, checked and converted."""
        return result


def is_overridden(method: Callable[..., Any], base: type) -> bool:
    """Whether a component's `method`, which may be decorated, is not that of its `base` class."""
    function = inspect.unwrap(method)
    function = getattr(function, "__func__", function)
    return function is not getattr(base, function.__name__, None)


def validate_array(result: Any, env_shape: tuple[int, ...], num_envs: int) -> Any:
    """`result` as an array of shape (num_envs, *env_shape), or else a `ValueError`."""
    if result is None:
        raise ValueError("returned None; expected an array")
    array = result if hasattr(result, "shape") else np.asarray(result)
    if tuple(array.shape) != (num_envs, *env_shape):
        expected = ", ".join(["num_envs", *map(str, env_shape)]) + "," * (not env_shape)
        raise ValueError(
            f"gave shape {tuple(array.shape)}; expected ({expected}) with num_envs={num_envs}"
        )
    return array


def find_finite_rows(array: DeviceArray) -> BoolArray:
    """Whether each entry of the first axis is free of NaN and infinity."""
    is_finite = abs(array) < np.inf
    return to_numpy(is_finite.all(tuple(range(1, array.ndim))) if array.ndim > 1 else is_finite)


def require_finite(is_finite: BoolArray) -> None:
    if not is_finite.all():
        raise ValueError("gave NaN or infinity")
