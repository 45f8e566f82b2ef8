"""Dense and sparse matrices as datasets without targets. This is where their numbers are checked."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from ranvier.data.dataset import Dataset, Layout, digest
from ranvier.data.rows import row_of_entry, unless_binary
from ranvier.data.stored import Array, StoredArray, digest_sample, error_context
from ranvier.errors import InputError
from ranvier.plan.samples import Samples, SparseRows
from ranvier.recipe.section import MAX_FEATURES
from ranvier.system.resources import check_room

MAX_DENSE_COLUMNS = 2**24


class _Matrix(Dataset):
    def __init__(self, name: str, rows: int, layout: Layout, arrays: list[Array]) -> None:
        most = MAX_DENSE_COLUMNS if layout.kind == "dense" else MAX_FEATURES
        if rows < 1:
            raise InputError(f"{name} has no rows")
        if not 1 <= layout.features <= most:
            raise InputError(
                f"{name} has {layout.features} columns; a {layout.kind} matrix may have 1 to {most}"
            )
        for array in arrays:
            if array.dtype.kind not in "biuf":
                hint = (
                    ". Encode words as numbers, or give a table with named columns and use a `table-` recipe"
                    * (array.dtype.kind in "OSUV")
                )
                raise InputError(
                    f"{name} holds values of type {array.dtype}; only real numbers can be read{hint}"
                )
        self.name, self.rows, self.layout, self._arrays = name, rows, layout, arrays
        self.in_memory = all(type(array) is np.ndarray for array in arrays)

    def place(self, row: int, *, of_target: bool = False) -> str:
        return f"{self.name}, row {row}"

    @cached_property
    def fingerprint(self) -> str:
        with error_context(self.name):
            return digest(self.layout.features, *map(digest_sample, self._arrays))


class DenseMatrix(_Matrix):
    """An array of any number of dimensions. The first counts the rows, and the rest are flattened."""

    def __init__(self, name: str, array: Array) -> None:
        if not array.shape:
            raise InputError(f"{name} is a single value, not an array of rows")
        layout = Layout("dense", math.prod(array.shape[1:]), byte_valued=array.dtype == np.uint8)
        super().__init__(name, array.shape[0], layout, [array])
        self._array = array
        self.row_bytes = 4 * layout.features
        by_columns = isinstance(array, StoredArray) and array.by_columns
        chunks = getattr(array, "chunks", None)
        wanted_rows = 1024 if by_columns else chunks[0] if chunks else 1
        self.least_block_rows = min(wanted_rows, self.rows_in(2**24))

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        array = self._array
        ready = isinstance(array, StoredArray) and array.dtype == np.float32 and not array.by_columns
        with error_context(self.name):
            if ready and isinstance(array, StoredArray) and out and isinstance(out.inputs, np.ndarray):
                stored = array.read_into(out.inputs, start)
            else:
                stored = array[start:stop]
        return Samples(self._check(stored, start))

    def read_exactly(self, start: int, stop: int) -> np.ndarray:
        with error_context(self.name):
            stored = self._array[start:stop]
        values = self._check(stored, start)
        return (
            values
            if np.can_cast(stored.dtype, np.float32)
            else _plain(stored, np.float64).reshape(values.shape)
        )

    def _check(self, stored: np.ndarray, start: int) -> np.ndarray:
        columns = self.layout.features
        values = as_finite(stored, lambda at: f"{self.place(start + at // columns)}, column {at % columns}")
        return values if values.ndim == 2 else values.reshape(len(values), columns)


class SparseMatrix(_Matrix):
    """Compressed sparse rows, in SciPy's three arrays."""

    def __init__(self, name: str, shape: tuple[int, ...], indptr: Array, indices: Array, data: Array) -> None:
        rows, columns = shape
        super().__init__(name, rows, Layout("sparse", columns), [indptr, indices, data])
        if indptr.dtype.kind not in "iu" or indices.dtype.kind not in "iu":
            raise InputError(
                f"{name}: indptr and indices must be integers, not {indptr.dtype} and {indices.dtype}"
            )
        if indptr.shape != (rows + 1,):
            raise InputError(f"{name}: indptr has the shape {indptr.shape}, but {rows} rows need {rows + 1}")
        with error_context(name):
            first, self._entries = int(indptr[:1][0]), int(indptr[rows:][0])
        if first != 0 or not indices.shape == data.shape == (self._entries,):
            raise InputError(
                f"{name}: indptr runs from {first} to {self._entries}, but should run from 0 to the length "
                f"of both indices, {indices.shape}, and data, {data.shape}"
            )
        self.row_bytes = 8 + 8 * self._entries / rows

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        indptr, indices, data = self._arrays
        with error_context(self.name):
            starts = self._check_starts(indptr[start : stop + 1], start)
            entries = slice(int(starts[0]), int(starts[-1]))
            need = f"{self.place(start)}: the entries from here to row {stop - 1} take {{}}"
            check_room(8 * (entries.stop - entries.start), need, "use fewer features per row")
            columns, stored = indices[entries], data[entries]
        starts = starts - starts[0]

        def place(entry: int) -> str:
            return self.place(start + row_of_entry(starts, entry))

        check_indices(columns, self.layout.features, place)
        values = as_finite(stored, lambda entry: f"{place(entry)}, column {columns[entry]}")
        return Samples(
            SparseRows(starts, _plain(columns, np.int32), unless_binary(values), self.layout.features)
        )

    def _check_starts(self, starts: np.ndarray, first_row: int) -> np.ndarray:
        wrong = (starts[:-1] < 0) | (starts[1:] < starts[:-1]) | (starts[1:] > self._entries)
        if wrong.any():
            row = int(wrong.argmax())
            raise InputError(
                f"{self.place(first_row + row)}: indptr goes from {starts[row]} to {starts[row + 1]}; it "
                f"must never decrease, and must stay within 0 to {self._entries}"
            )
        return _plain(starts, np.int64)


def from_scipy(name: str, matrix: Any) -> SparseMatrix:
    """A SciPy matrix or array of any format. One that is not CSR is converted."""
    with error_context(name):
        # SciPy's conversions trust the indices, and write out of bounds if they are wrong.
        if matrix.format == "coo":
            matrix = type(matrix)((matrix.data, matrix.coords), matrix.shape)  # which checks them
        elif matrix.format in ("csc", "bsr"):
            matrix.check_format(full_check=True)
            if (np.diff(matrix.indptr) < 0).any():
                raise InputError(f"{name}: indptr must never decrease")
        if matrix.ndim != 2:
            matrix = matrix.reshape((matrix.shape[0], math.prod(matrix.shape[1:])))
        if matrix.format != "csr":
            check_room(
                4 * matrix.shape[0], f"{name}: its {matrix.shape[0]:,} rows take {{}}", "use fewer rows"
            )
        matrix = matrix.tocsr()
    shape = tuple(map(int, matrix.shape))
    return SparseMatrix(name, shape, matrix.indptr, matrix.indices, matrix.data)


def as_finite(stored: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
    """The values as C-contiguous float32, copied only if necessary. `place` is given a flat index."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = _plain(stored, np.float32)
        # A NaN or an infinity shows in the extremes, which take no memory to find.
        if stored.dtype.kind != "f" or np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
            return values
        at = int(np.isfinite(values).argmin())
        value = stored.flat[at]
        if np.isfinite(value):
            raise InputError(f"{place(at)}: {value} is too large for float32; scale the data down")
        cause = "NaN" if np.isnan(value) else "infinite"
    raise InputError(f"{place(at)}: the value is {cause}; replace it or drop the row")


def check_indices(indices: np.ndarray, features: int, place: Callable[[int], str]) -> None:
    if indices.min(initial=0) < 0 or indices.max(initial=0) >= features:
        entry = int(((indices < 0) | (indices >= features)).argmax())
        raise InputError(
            f"{place(entry)}: the feature index {indices[entry]} is out of the range 0 to {features - 1}"
        )


def _plain(array: np.ndarray, dtype: type) -> np.ndarray:
    return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])
