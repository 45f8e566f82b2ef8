"""From cells to the network's inputs, by the formulas in `ranvier.data.preprocessor`."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from ranvier.data.cells import Cells
from ranvier.data.preprocessor import (
    CLIP,
    CategoryColumn,
    Column,
    Columns,
    DateColumn,
    HashedColumn,
    NumberColumn,
    TextColumn,
)
from ranvier.plan.samples import SparseRows, ranges
from ranvier.system.jit import compiled

_MEASURE = np.dtype(
    [(name, np.int64) for name in ("cell", "place", "flag", "knots", "periods", "end")]
    + [(name, np.float64) for name in ("center", "scale", "height")]
)
_KEYED = np.dtype(
    [(name, np.int64) for name in ("cell", "place", "one_hot", "values", "start", "statistics")]
)


class Features:
    """Fitted columns as flat arrays. A sparse row has the entries of the other columns, then each text's.

    With `out_of_fold` statistics, the last of a row's cells is its fold. A dense row ends in `spare` zeros.
    """

    def __init__(
        self,
        fitted: Columns,
        sparse: bool,
        out_of_fold: Mapping[int, np.ndarray] | None = None,
        spare: int = 0,
    ) -> None:
        self._sparse, self._width = sparse, fitted.width + spare
        self._firsts = np.cumsum([0, *(column.width for column in fitted.columns)])
        sizes = list(map(_count_entries, fitted.columns))
        self.entries = sum(sizes)  # of a sparse row, but for its words
        places = np.cumsum([0, *sizes]) if sparse else self._firsts
        self._indices = ranges(self._firsts[:-1], self._firsts[:-1] + sizes).astype(np.int32)
        measures, constants = [], list[float]()
        for at, column in enumerate(fitted.columns):
            if isinstance(column, NumberColumn | DateColumn):
                periods = column.periods if isinstance(column, DateColumn) else ()
                bounds = len(constants) + np.cumsum([0, len(column.knots), len(periods)])
                scales = column.center, column.scale, column.ramp_height
                measures.append((at, places[at], column.flag_missing, *bounds, *scales))
                constants += [*column.knots, *periods]
        self._measures, self._constants = np.array(measures, _MEASURE), np.array(constants, np.float64)
        folds = max(map(len, out_of_fold.values())) if out_of_fold else 1
        keyed, tables, start = [], [np.empty((folds, 0), np.float32)], 0
        for at, column in enumerate(fitted.columns):
            if isinstance(column, HashedColumn):
                keyed.append((at, places[at], column.buckets, 0, 0, 0))
            elif isinstance(column, CategoryColumn):
                count, one_hot = len(column.statistics), column.one_hot_width
                keyed.append((at, places[at], one_hot, len(column.values), start, count))
                own = (out_of_fold or {}).get(at, np.array([column.statistics] * folds, np.float32))
                tables.append(own.reshape(folds, -1))
                start += count * len(column.values)
                if sparse:
                    self._indices[places[at] + 1 : places[at + 1]] += one_hot - 1
        self._keyed, self._statistics = np.array(keyed, _KEYED), np.hstack(tables)

    def widen(self, cells: Cells) -> np.ndarray | SparseRows:
        rows = len(cells)
        values = np.zeros((rows, self.entries if self._sparse else self._width), np.float32)
        indices = np.tile(self._indices, (rows, 1)) if self._sparse else np.empty((0, 0), np.int32)
        _widen(values, indices, cells.values, self._measures, self._constants, self._keyed, self._statistics)
        if not self._sparse:
            return values
        if not cells.words:
            return SparseRows(
                np.arange(rows + 1) * self.entries, indices.ravel(), values.ravel(), self._width
            )
        counts = cells.values[:, list(cells.words)].astype(np.int64)
        starts = np.append(0, np.cumsum(self.entries + counts.sum(axis=1)))
        all_indices, all_values = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32)
        places = starts[:-1, None] + np.arange(self.entries)
        all_indices[places], all_values[places] = indices, values
        begins = starts[:-1] + self.entries
        for (position, features), count in zip(cells.words.items(), counts.T, strict=True):
            places = ranges(begins, begins + count)
            all_indices[places], all_values[places] = (
                self._firsts[position] + features,
                np.repeat(count, count) ** -0.5,
            )
            begins = begins + count
        return SparseRows(starts, all_indices, all_values, self._width)


def _count_entries(column: Column) -> int:
    match column:
        case TextColumn():
            return 0
        case HashedColumn():
            return 1
        case CategoryColumn():
            return 1 + len(column.statistics)
    return column.width


make_features = lru_cache(maxsize=16)(Features)


@compiled
def _widen(
    values: np.ndarray,
    indices: np.ndarray,
    cells: np.ndarray,
    measures: np.ndarray,
    constants: np.ndarray,
    keyed: np.ndarray,
    statistics: np.ndarray,
) -> None:
    """`values` is zeroed float32 (rows, places). If sparse, `indices` has each column's first feature."""
    for row in range(len(cells)):
        out = values[row]
        for measure in measures:
            is_missing = np.isnan(cells[row, measure.cell])
            value = measure.center if is_missing else cells[row, measure.cell]
            z, at = (value - measure.center) * measure.scale, measure.place + 1
            out[measure.place] = z / np.sqrt(1 + (z / CLIP) ** 2)
            for knot in range(measure.knots, measure.periods - 1):
                share = (value - constants[knot]) / (constants[knot + 1] - constants[knot])
                out[at], at = measure.height * (min(max(share, 0), 1) - 0.5), at + 1
            if measure.flag:
                out[at], at = is_missing, at + 1
            for period in range(measure.periods, measure.periods if is_missing else measure.end):
                angle = 2 * np.pi / constants[period] * value
                out[at], out[at + 1], at = np.sin(angle), np.cos(angle), at + 2
        own = statistics[np.int64(cells[row, -1]) if len(statistics) > 1 else 0]
        for key in keyed:
            number, after = np.int64(cells[row, key.cell]), key.place + (1 if len(indices) else key.one_hot)
            if 0 <= number < key.one_hot and len(indices):
                out[key.place], indices[row, key.place] = 1, indices[row, key.place] + number
            elif 0 <= number < key.one_hot:
                out[key.place + number] = 1
            for each in range(key.statistics if number >= 0 else 0):
                out[after + each] = own[key.start + each * key.values + number]
