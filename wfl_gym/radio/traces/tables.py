"""Converting the rows of a CSV trace to arrays."""

import math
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
from wfl_gym.utils.arrays import FloatArray, IntArray
from wfl_gym.utils.tables import (
    Column,
    Table,
    locate_row,
    normalize_name,
    parse_numbers,
    read_table,
    reject_cells,
)

MAX_TRACE_VALUES = 100_000_000
_INDEX_NAMES = ("round", "user", "block")
_FLAG_VALUES = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def read_trace_table(path: Path, scenario: Scenario) -> dict[str, FloatArray]:
    """Each measurement column as an array in the file's unit."""
    table = read_table(path, "round").rename(columns=normalize_name)
    names = select_measurements(path, list(table.columns), scenario, _INDEX_NAMES)
    for name in table.columns[table.columns.duplicated()]:
        if name in (*names, *_INDEX_NAMES):
            raise ValueError(f"{path}: the column {name!r} appears twice")
    if table.empty:
        raise ValueError(f"{path} has no rows below its header")
    indices = {axis: _parse_indices(table[axis]) for axis in _INDEX_NAMES if axis in table}
    sizes = get_axis_sizes(scenario, {axis: int(indices[axis].max()) + 1 for axis in indices})
    for axis in [axis for axis in indices if axis != "round"]:
        if (is_unknown := indices[axis] >= sizes[axis]).any():
            row_index = int(is_unknown.argmax())
            raise ValueError(
                f"{locate_row(table, row_index)}: unknown {axis} {indices[axis][row_index]}; "
                f"{axis}s are 0 to {sizes[axis] - 1}" + SAMPLING_HINT * (axis == "user")
            )
    return {name: _pivot_column(path, table, name, indices, sizes) for name in names}


def _parse_indices(cells: Column) -> IntArray:
    numbers = parse_numbers(cells)
    is_index = (numbers >= 0) & (numbers < 2**53) & (numbers == numbers.round())
    # In an index, unlike a measurement, "1,000" and "1.000" may mean 1000.
    is_index &= ~cells.str.contains(r",|[1-9]\d*\.\d{3}\s*$").to_numpy(bool)
    reject_cells(cells, ~is_index, "not an index from 0 without separators")
    return numbers.astype(np.int64)


def _pivot_column(
    path: Path, table: Table, name: str, indices: dict[str, IntArray], sizes: dict[str, int]
) -> FloatArray:
    measurement = MEASUREMENTS[name]
    if "user" in AXES[measurement.quantity] and "user" not in indices:
        raise ValueError(f"{path}: {name} needs a 'user' column")
    axes = [axis for axis in AXES[measurement.quantity] if axis in indices]
    shape = tuple(sizes[axis] for axis in axes)
    if math.prod(shape) > MAX_TRACE_VALUES:
        raise ValueError(f"{path}: {name} would need more than {MAX_TRACE_VALUES:,} values")

    is_used = indices["round"] < sizes["round"]
    cells = table[name][is_used]
    is_flag = name == "available"
    values = parse_numbers(
        cells.str.strip().str.lower().replace(_FLAG_VALUES) if is_flag else cells
    )
    reason = f"not {measurement.describe_range()}"
    unparsed = cells[np.isnan(values)]
    reject_cells(unparsed, unparsed.str.lower() != "nan", reason)
    reject_cells(Column(values, cells.index, name=name), measurement.find_invalid(values), reason)
    positions = np.ravel_multi_index([indices[axis][is_used] for axis in axes], shape)
    _, first_rows, inverse = np.unique(positions, return_index=True, return_inverse=True)
    if (is_conflict := values != values[first_rows[inverse]]).any():
        row_index = int(is_conflict.argmax())
        first_row = first_rows[inverse[row_index]]
        index = format_index(axes, np.unravel_index(positions[row_index], shape))
        raise ValueError(
            f"{locate_row(cells, row_index)} repeats {index} with {name}={values[row_index]:g}; "
            f"row {cells.index[first_row][1]} has {values[first_row]:g}"
        )
    array = np.full(math.prod(shape), np.nan)
    array[positions] = values
    if len(first_rows) < len(array):
        missing_index = np.unravel_index(np.isnan(array).argmax(), shape)
        nearest_row = int(np.abs(indices["round"] - missing_index[0]).argmin())
        raise ValueError(
            f"{locate_row(table, nearest_row)}: no {name} for {format_index(axes, missing_index)}; "
            f"rounds 0 to {sizes['round'] - 1} are required"
        )
    return array.reshape(shape if len(axes) == len(AXES[measurement.quantity]) else (*shape, 1))
