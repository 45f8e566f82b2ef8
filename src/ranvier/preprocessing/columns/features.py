"""From cells to the network's inputs, by the formulas in `ranvier.data.preprocessor`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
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
    TermsColumn,
    TextColumn,
)
from ranvier.data.rows import to_dense, to_sparse
from ranvier.plan.samples import SparseRows, ranges
from ranvier.preprocessing.columns.text_statistics import deal_texts, summarize_terms
from ranvier.preprocessing.columns.texts import weigh_terms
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
        self._sparse, self._width, self._columns = sparse, fitted.width + spare, fitted.columns
        self._regressions = {
            at: (out_of_fold or {}).get(at, _read_statistics(each)).swapaxes(0, 1)
            for at, each in enumerate(fitted.columns)
            if isinstance(each, TermsColumn) and each.one_hot
        }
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
        texts = {at: self._read_text(cells, at) for at in cells.words}
        if not self._sparse:
            for at, text in texts.items():
                values[:, self._firsts[at] : self._firsts[at + 1]] = to_dense(text)
            return values
        starts = np.arange(rows + 1) * self.entries
        parts = [(0, SparseRows(starts, indices.ravel(), values.ravel(), self._width))] * bool(self.entries)
        return _put_side_by_side(
            parts + [(self._firsts[at], each) for at, each in texts.items()], self._width
        )

    def _read_text(self, cells: Cells, at: int) -> SparseRows:
        column, counts, words = self._columns[at], cells.values[:, at].astype(np.int64), cells.words[at]
        if not isinstance(column, TermsColumn):
            values = (np.repeat(counts, counts) ** -0.5).astype(np.float32)
            return SparseRows(np.append(0, np.cumsum(counts)), words, values, column.width)
        rows = weigh_terms(column, counts, words)
        if (weights := self._regressions.get(at)) is None:
            return rows
        folds = deal_texts(counts, words, weights.shape[1])
        return to_sparse(summarize_terms(rows, column.one_hot_width, weights, folds))


def _read_statistics(column: TermsColumn) -> np.ndarray:
    """(1, terms, statistics)."""
    shape = 1, len(column.weights), column.width - column.one_hot_width
    return np.frombuffer(column.statistics, "<f2").astype(np.float32).reshape(shape)


def _put_side_by_side(parts: Sequence[tuple[int, SparseRows]], width: int) -> SparseRows:
    """Join sparse parts side by side. Each part comes with the number of its first feature."""
    if len(parts) == 1 and not parts[0][0]:
        return replace(parts[0][1], features=width)
    starts = np.sum([rows.starts for _, rows in parts], axis=0)
    indices, values, begins = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32), starts[:-1]
    for first, rows in parts:
        places = ranges(begins, begins := begins + np.diff(rows.starts))
        indices[places], values[places] = first + rows.indices, 1 if rows.values is None else rows.values
    return SparseRows(starts, indices, values, width)


def _count_entries(column: Column) -> int:
    match column:
        case TextColumn() | TermsColumn():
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
