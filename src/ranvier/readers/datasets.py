"""From what a user passes to a dataset, or to a table."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ranvier.data.composite import Labelled, chain_datasets
from ranvier.data.custom import CustomDataset, DataSource
from ranvier.data.dataset import Data, Dataset, is_path, list_parts, list_paths
from ranvier.data.matrices import DenseMatrix, from_scipy
from ranvier.data.preprocessor import Columns
from ranvier.data.stored import DataFile, error_context
from ranvier.errors import InputError, spell_option
from ranvier.readers.bundles import Bundle, Role
from ranvier.readers.formats import FORMATS, TEXT, Content, find_format
from ranvier.readers.records import CheckedRecords
from ranvier.readers.signatures import name_compression
from ranvier.recipe.inputs import Input, RecordsInput, TableInput, WordsInput

if TYPE_CHECKING:
    from ranvier.readers.table import Table


def open_dataset(
    data: Data, target: Data | None = None, sample_weight: Data | None = None, input: Input | None = None
) -> Dataset:
    """Open inputs with their targets and weights. Shapes are checked now, and values as they are read.

    With several files of inputs, `target` and `sample_weight` list one file for each, in the same order.
    They take the place of the arrays `y` and `sample_weight` in an .npz or HDF5 file. Only the recipe's
    `input` can tell what a file of a user's own records holds.
    """
    inputs = list_parts(data)
    targets = _one_each(target, len(inputs), "targets")
    weights = _one_each(sample_weight, len(inputs), "weights")
    return _join([_open_labelled(*each, input) for each in zip(inputs, targets, weights, strict=True)], input)


def open_inputs(data: Data, input: Input | None = None) -> Dataset:
    """Open only the inputs, for prediction. Any labels in the file may be missing or unknown."""
    return _join([_open_bundle(part, input)[0] for part in list_parts(data)], input)


def _join(parts: list[Dataset], input: Input | None) -> Dataset:
    return (
        CheckedRecords(chain_datasets(parts), input)
        if isinstance(input, RecordsInput)
        else chain_datasets(parts)
    )


def _one_each(labels: Data | None, files: int, role: Role) -> list[Data]:
    listed = [None] * files if labels is None else list_parts(labels)
    if len(listed) != files:
        raise InputError(
            f"the inputs come in {files} part(s) and the {role} in {len(listed)}; "
            f"give one file of {role} for each file of inputs"
        )
    return listed


def _name(data: Data, array_name: str) -> str:
    return str(data) if is_path(data) else array_name


def _open_bundle(data: Data, input: Input | None) -> tuple[Dataset, Bundle]:
    """The inputs, and all that lies beside them."""
    with error_context(_name(data, "X")):
        bundle = _bundle(data, "X", input)
        return bundle["inputs"](), bundle


def _open_labelled(data: Data, target: Data | None, weight: Data | None, input: Input | None) -> Dataset:
    inputs, bundle = _open_bundle(data, input)
    with error_context(_name(data, "X")):
        targets = _labels(target, "targets", "y", bundle)
        weights = _labels(weight, "weights", "sample_weight", bundle)
    return Labelled(inputs, targets, weights) if targets or weights else inputs


def _labels(given: Data | None, role: Role, array_name: str, beside_inputs: Bundle) -> Dataset | None:
    if given is None:
        return beside_inputs[role]() if role in beside_inputs else None
    name = _name(given, array_name)
    with error_context(name):
        bundle = _bundle(given, array_name, None)
        if role not in bundle and len(bundle) > 1:
            raise InputError(f"{name} holds several arrays, and none is named {array_name}")
        return bundle.get(role, bundle["inputs"])()


def _bundle(data: Data, array_name: str, input: Input | None) -> Bundle:
    if is_path(data):
        return _open_file(DataFile(Path(data)), input, for_labels=array_name != "X")
    if isinstance(data, DataSource):
        return {"inputs": lambda: CustomDataset(data, open_dataset)}
    # Whoever holds a sparse matrix has imported SciPy already, and nobody else should wait for that.
    if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(data):
        return {"inputs": lambda: from_scipy(array_name, data)}
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise InputError(f"{array_name} has masked values; fill them in or drop their rows")
    if isinstance(data, tuple) and len(data) == 2 and np.shape(data[0]) != np.shape(data[1]):
        raise InputError(
            f"{array_name} is a pair; give the targets separately, as `target` or `valid_target`"
        )
    array = data if isinstance(data, np.memmap) else np.asarray(data)
    if array.dtype == object and array.ndim:  # as a frame of numbers and truth values gives
        with suppress(ValueError, TypeError, OverflowError):
            array = array.astype(np.float64)
    return {"inputs": lambda: DenseMatrix(array_name, array)}


def _open_file(file: DataFile, input: Input | None, *, for_labels: bool) -> Bundle:
    wanted = ("arrays",) if for_labels else _list_contents(input)
    if found := find_format(file, wanted):
        size = [input.record_bytes] if isinstance(input, RecordsInput) and found.holds == "records" else []
        return found.open(file) if found.holds == "arrays" else {"inputs": lambda: found.open(file, *size)}
    if compression := name_compression(file.head(16)):
        raise InputError(
            f"{file.name} is compressed with {compression}. Only tables and chess positions can be read from "
            "compressed files; unpack any other data"
        )
    known = ", ".join(dict.fromkeys(each.name for each in FORMATS if each.holds in wanted))
    remedy = (
        "A table needs a recipe or model whose input is `table`, and input.separator if its cells are "
        f"separated by spaces. Plain text needs {spell_option('recipe', 'word-vectors')}"
    )
    if for_labels:
        remedy = "A separate file of targets or weights must hold an array, as written by numpy.save"
    raise InputError(f"{file.name} is not in any of the formats that can be read here: {known}. {remedy}")


def _list_contents(input: Input | None) -> tuple[Content, ...]:
    """What a file may hold for an input. A user's function reads chess too, if its records could be that."""
    if not isinstance(input, RecordsInput):
        return ("arrays",) if isinstance(input, WordsInput) else ("arrays", "positions")
    return ("arrays", "positions", "records") if input.may_be_chess else ("arrays", "records")


def is_frame(data: Any) -> bool:
    is_rows = isinstance(data, list | tuple) and bool(data) and isinstance(data[0], Mapping)
    # SciPy's dictionary of keys is a mapping too.
    return is_rows or hasattr(data, "columns") or (isinstance(data, Mapping) and not hasattr(data, "shape"))


def check_row_order(data: Any, beside: Any, role: str) -> None:
    """Rows are paired by position. Refuse data that pandas would pair differently, as that is ambiguous."""
    if isinstance(data, dict):
        data = next((each for each in data.values() if hasattr(each, "iloc")), None)
    if not (hasattr(data, "iloc") and hasattr(beside, "iloc")):
        return
    ours, theirs = data.index, beside.index
    if len(ours) == len(theirs) and not ours.equals(theirs) and set(ours) == set(theirs):
        raise InputError(
            f"the {role}'s index has the rows of the data frame in a different order; pair them by label "
            "with .loc[frame.index], or by position with .to_numpy()"
        )


def holds_a_table(data: Data) -> bool:
    """A frame, or a file that no other format claims and that has columns."""
    if not (paths := list_paths(data)):
        return is_frame(data)
    found = find_format(DataFile(paths[0]))
    return bool(found and found.holds == "table")


def read_table(
    data: Data, settings: TableInput, fitted: Columns | None = None, beside: Mapping[str, Data] | None = None
) -> "Table":
    """A model's `fitted` columns help to find a header, or stand in for one. A frame gains those `beside`."""
    from ranvier.readers.frames import read_frame
    from ranvier.readers.table import Table

    if paths := list_paths(data):
        if beside:
            raise InputError(
                f"{paths[0]} is a table, so its target and its weight must each be given as the name of one "
                "column"
            )
        files = list(map(DataFile, paths))
        return Table((find_format(file, ["table"]) or TEXT).open(file, settings, fitted) for file in files)
    if not (is_frame(data) or (getattr(data, "ndim", 0) == 1 and hasattr(data, "to_dict"))):
        raise InputError(
            "the model reads named columns; give a table file, a data frame or a dict, not "
            f"{type(data).__name__}"
        )
    for name, values in data.items() if isinstance(data, dict) else ():
        if hasattr(values, "iloc"):
            check_row_order(data, values, f"column {name!r}")
    return Table([read_frame(data, fitted, beside or {})])
