"""Reading measured channels from CSV and `.npz` files."""

from pathlib import Path

import numpy as np

from wfl_gym.radio.traces.measurements import (
    AXES,
    MEASUREMENTS,
    SAMPLING_HINT,
    format_index,
    get_axis_sizes,
    select_measurements,
)
from wfl_gym.scenario import Scenario
from wfl_gym.utils.arrays import FloatArray
from wfl_gym.utils.files import read_npz


def read_traces(scenario: Scenario) -> dict[str, FloatArray]:
    """Each measured quantity in SI units, with the axes in `AXES`; a block axis may have length 1.

    With `trace_sampling` the arrays have all the files' users, and all the rounds that the files
    have in common. Otherwise they have the scenario's.
    """
    traces: dict[str, FloatArray] = {}
    for source in scenario.traces or ():
        if not isinstance(source, str | Path):
            raise ValueError(f"traces: expected the path of a file (got {source!r:.60})")
        path = Path(source)
        if path.suffix.lower() == ".npz":
            arrays = _read_npz(path, scenario)
        else:
            from wfl_gym.radio.traces.tables import read_trace_table  # imports pandas

            arrays = read_trace_table(path, scenario)
        for name, values in arrays.items():
            measurement = MEASUREMENTS[name]
            if measurement.quantity in traces:
                raise ValueError(f"{path}: {measurement.quantity} is given twice")
            traces[measurement.quantity] = measurement.convert_to_si(values)
    user_counts = {name: traces[name].shape[1] for name in traces if "user" in AXES[name]}
    if len(set(user_counts.values())) > 1:
        raise ValueError(f"traces: the quantities differ in their number of users: {user_counts}")
    round_count = min(map(len, traces.values()), default=0)
    return {quantity: values[:round_count] for quantity, values in traces.items()}


def _read_npz(path: Path, scenario: Scenario) -> dict[str, FloatArray]:
    arrays = read_npz(path)
    traces: dict[str, FloatArray] = {}
    for name in select_measurements(path, arrays, scenario):
        array, measurement = arrays[name], MEASUREMENTS[name]
        axes = AXES[measurement.quantity]
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{path}: {name} has dtype {array.dtype}, not real numbers")
        sizes = get_axis_sizes(scenario, dict(zip(axes, array.shape, strict=False)))
        expected_shape = tuple(sizes[axis] for axis in axes)
        lacks_blocks = axes[-1] == "block" and array.ndim == len(axes) - 1
        if array.ndim == 0 or array.shape[1:] != expected_shape[1 : len(axes) - lacks_blocks]:
            has_more_users = "user" in axes and array.ndim > 1 and array.shape[1] > sizes["user"]
            raise ValueError(
                f"{path}: {name} has shape {array.shape}, not {' × '.join(axes)} = {expected_shape}"
                + SAMPLING_HINT * has_more_users
            )
        if len(array) < scenario.rounds:
            raise ValueError(
                f"{path}: {name} has no round {len(array)}; rounds is {scenario.rounds}"
            )
        values = array[: sizes["round"]].astype(np.float64)
        if (is_invalid := measurement.find_invalid(values)).any():
            index = tuple(np.argwhere(is_invalid)[0])
            raise ValueError(
                f"{path}, {format_index(axes, index)}: {name} is {values[index]:g}, "
                f"not {measurement.describe_range()}"
            )
        traces[name] = values[..., None] if lacks_blocks else values
    return traces
