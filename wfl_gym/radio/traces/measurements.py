"""The quantities, units and axes of a channel trace, in any file format."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from wfl_gym.scenario import Scenario
from wfl_gym.utils.arrays import BoolArray, FloatArray
from wfl_gym.utils.errors import make_unknown_name_error


class Measurement(NamedTuple):
    quantity: str
    minimum: float
    maximum: float
    convert_to_si: Callable[[FloatArray], FloatArray]

    def find_invalid(self, values: FloatArray) -> BoolArray:
        if self.quantity == "available":
            return (values != 0) & (values != 1)
        return ~((values >= self.minimum) & (values <= self.maximum))

    def describe_range(self) -> str:
        if self.quantity == "available":
            return "0 or 1"
        return f"a number from {self.minimum:g} to {self.maximum:g}"


MEASUREMENTS = {
    "gain_linear": Measurement("gain", 0, 1, lambda gain: gain),
    "gain_db": Measurement("gain", -math.inf, 0, lambda db: 10 ** (db / 10)),
    "interference_w": Measurement("interference", 0, 1e3, lambda watts: watts),
    "interference_dbm": Measurement(
        "interference", -math.inf, 60, lambda dbm: 10 ** (dbm / 10 - 3)
    ),
    "available": Measurement("available", 0, 1, lambda flags: flags),
}
SAMPLING_HINT = " (trace_sampling=True draws each episode's users from a larger trace)"
# The axes of each quantity. A trace without the block axis applies to all blocks.
AXES = {
    "gain": ("round", "user", "block"),
    "interference": ("round", "block"),
    "available": ("round", "user"),
}


def select_measurements(
    path: Path, names: Iterable[str], scenario: Scenario, index_names: Iterable[str] = ()
) -> list[str]:
    """The measurements among a file's column or array `names`."""
    known_names = [*index_names, *MEASUREMENTS]
    for name in names:
        if name in ("gain", "interference") and not any(
            other in MEASUREMENTS and other.startswith(name) for other in names
        ):
            options = " or ".join(option for option in MEASUREMENTS if option.startswith(name))
            raise ValueError(f"{path}: {name!r} has no unit; name it {options}")
        if name not in known_names and not scenario.trace_ignore_extra_columns:
            raise ValueError(
                f"{path}: {make_unknown_name_error('column', name, known_names)} "
                "(trace_ignore_extra_columns=True skips unknown columns)"
            )
    if not (selected := [name for name in names if name in MEASUREMENTS]):
        raise ValueError(f"{path} holds no measurement ({', '.join(MEASUREMENTS)})")
    return selected


def get_axis_sizes(scenario: Scenario, file_sizes: Mapping[str, int]) -> dict[str, int]:
    """The length of each axis to read from a file that has `file_sizes`."""
    sizes = {"round": scenario.rounds, "user": scenario.users, "block": scenario.blocks}
    if scenario.trace_sampling:
        sizes |= {axis: max(sizes[axis], file_sizes.get(axis, 0)) for axis in ("round", "user")}
    return sizes


def format_index(axes: Iterable[str], index: Iterable[Any]) -> str:
    return ", ".join(f"{axis} {position}" for axis, position in zip(axes, index, strict=False))
