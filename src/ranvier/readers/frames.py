"""Tables in memory: data frames, dicts of columns, lists of dicts, and a dict or a Series that is one row."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ranvier.data.preprocessor import Columns
from ranvier.data.stored import error_context
from ranvier.errors import InputError
from ranvier.readers.columns import Column, check_dates, from_arrow, from_values, to_cell
from ranvier.readers.table import Part, count_block_rows
from ranvier.readers.text_lists import Texts
from ranvier.recipe.inputs import Role

_NAME = "the data frame"
_FEW_ROWS = 16


def read_frame(data: Any, fitted: Columns | None, beside: Mapping[str, Any]) -> Part:
    """The columns `beside` it are added, or take the place of those with their names."""
    with error_context(_NAME):
        columns = list_columns(data, fitted)
        if beside:
            columns = [each for each in columns if each[0] not in beside]
            columns += [(name, to_sequence(name, values)) for name, values in beside.items()]
        rows = len(columns[0][1]) if columns else 0
        for name, values in columns:
            if len(values) != rows:
                raise InputError(
                    f"the column {name!r} has {len(values)} rows, but {columns[0][0]!r} has {rows}; every "
                    "column needs one value per row, and so does a target or weight that is not given as a "
                    "column name"
                )
        names, sequences = [name for name, _ in columns], [values for _, values in columns]
        if fitted and rows <= _FEW_ROWS:
            cells = [list(map(to_cell, _to_list(values))) for values in sequences]
            return Part(_NAME, "frame", names, [cells])
        arrays = list(map(_to_arrow, sequences))
        for name, array in zip(names, arrays, strict=True):
            if not isinstance(array, list):
                check_dates(_NAME, name, array, 0)
        blocks = list(_cut(arrays, rows))
        declared: dict[int, Role] = {
            at: "category" for at, each in enumerate(sequences) if _is_categorical(each)
        }
        declared |= {0: "text"} if isinstance(data, Texts) else {}
        return Part(_NAME, "frame", names, blocks, declared=declared)


@error_context(_NAME)
def list_columns(data: Any, fitted: Columns | None = None) -> list[tuple[str, Any]]:
    """Each column's name, and its values in any sequence."""
    if getattr(data, "ndim", 0) == 1 and hasattr(data, "to_dict"):  # a Series, as `frame.iloc[row]` gives
        is_column = fitted and len(fitted.columns) == 1 and data.name == fitted.columns[0].name
        data = {data.name: data} if is_column else data.to_dict()
    if isinstance(data, dict) and data and all(isinstance(each, dict) for each in data.values()):
        rows = dict.fromkeys(row for each in data.values() for row in each)  # as `frame.to_dict()` gives
        return [(str(name), list(map(each.get, rows))) for name, each in data.items()]
    if isinstance(data, list | tuple):
        if not all(isinstance(row, Mapping) for row in data):
            raise InputError("a list of rows must hold only dicts")
        names = dict.fromkeys(name for row in data for name in row)
        return [(str(name), [row.get(name) for row in data]) for name in names]
    if hasattr(data, "iloc"):
        if fitted and len(data) <= _FEW_ROWS:  # pandas takes 20 microseconds to hand out each column
            return list(zip(map(str, data.columns.tolist()), data.to_numpy(object).T.tolist(), strict=True))
        return [(str(name), values) for name, values in data.items()]
    # Arrow's `columns` are the values.
    labels = data.column_names if hasattr(type(data), "column_names") else getattr(data, "columns", data)
    return [(str(name), to_sequence(str(name), data[name])) for name in labels]


def to_sequence(name: str, values: Any) -> Any:
    """A lone value is a column of one row."""
    if isinstance(values, str | bytes | float | int | Mapping | None):
        return [values]
    if len(shape := getattr(values, "shape", (0,))) > 1:
        if np.prod(shape[1:]) != 1:
            raise InputError(f"the column {name!r} has the shape {shape}; it needs one value per row")
        return list_columns(values)[0][1] if hasattr(values, "columns") else np.asanyarray(values).ravel()
    if not (shape and hasattr(values, "__len__")):
        return [values]
    if isinstance(values, list | tuple) and all(
        isinstance(each, list | tuple) and len(each) == 1 for each in values
    ):
        return [each[0] for each in values]
    return values


def _to_list(values: Any) -> Sequence[Any]:
    return values.to_pylist() if hasattr(values, "to_pylist") else list(values)


def _to_arrow(values: Any) -> Any:
    """An Arrow array of any type, or else a list, for values that have no one type."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if str(getattr(values, "dtype", "object")).lower() != "object":
        try:
            array = values.to_arrow() if hasattr(values, "to_arrow") else pa.array(values)
        except (TypeError, pa.ArrowException):  # such as complex numbers, or pandas's sparse columns
            return _to_list(values)
        if not isinstance(getattr(array.type, "value_type", array.type), pa.ExtensionType):
            return array
    return _to_list(values)


def _is_categorical(values: Any) -> bool:
    """Whether the values have a categorical type of pandas, Polars or Arrow."""
    kind = getattr(values, "dtype", None) if hasattr(values, "dtype") else getattr(values, "type", None)
    return str(kind).startswith(("category", "Categorical", "Enum", "dictionary"))


def _cut(arrays: Sequence[Any], rows: int) -> Iterator[list[Column]]:
    step = count_block_rows(len(arrays) or 1)
    for start in range(0, rows, step):
        pieces = (array[start : start + step] for array in arrays)
        yield [from_values(each) if isinstance(each, list) else from_arrow(each) for each in pieces]
