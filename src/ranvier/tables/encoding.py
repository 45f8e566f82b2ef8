"""From cells to the network's inputs, by the formulas in `ranvier.fitted`."""

import numpy as np

from ranvier.fitted import CLIP, CategoryColumn, Columns, DateColumn, HashedColumn, NumberColumn
from ranvier.samples import SparseRows, ranges
from ranvier.tables.cells import Cells


def dense_rows(cells: Cells, fitted: Columns) -> np.ndarray:
    out, start = np.zeros((len(cells), fitted.width), np.float32), 0
    for column, values in zip(fitted.columns, cells.values.T, strict=False):
        if isinstance(column, NumberColumn | DateColumn):
            out[:, start : start + column.width] = _measured(column, values).T
        else:
            assert isinstance(column, CategoryColumn)
            known = np.flatnonzero(values >= 0)
            out[known, start + values[known].astype(np.int64)] = 1
        start += column.width
    return out


def sparse_rows(cells: Cells, fitted: Columns) -> SparseRows:
    """Each row has the entries of its other columns, and then those of each text."""
    rows, fixed = len(cells), fixed_entries(fitted)
    indices, values = np.empty((fixed, rows), np.int32), np.empty((fixed, rows), np.float32)
    firsts, entry = np.cumsum([0, *(column.width for column in fitted.columns)]), 0
    for column, first, cell in zip(fitted.columns, firsts, cells.values.T, strict=False):
        if isinstance(column, NumberColumn | DateColumn):
            indices[entry : entry + column.width] = first + np.arange(column.width)[:, None]
            values[entry : entry + column.width] = _measured(column, cell)
            entry += column.width
        elif isinstance(column, CategoryColumn | HashedColumn):
            indices[entry], values[entry] = first + np.maximum(cell, 0), cell >= 0
            entry += 1
    if not cells.words:
        return SparseRows(np.arange(rows + 1) * fixed, indices.T.ravel(), values.T.ravel(), fitted.width)
    counts = cells.values[:, list(cells.words)].astype(np.int64)
    starts = np.append(0, np.cumsum(fixed + counts.sum(axis=1)))
    all_indices, all_values = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32)
    places = starts[:-1] + np.arange(fixed)[:, None]
    all_indices[places], all_values[places] = indices, values
    begins = starts[:-1] + fixed
    for (position, features), count in zip(cells.words.items(), counts.T, strict=True):
        places = ranges(begins, begins + count)
        all_indices[places], all_values[places] = firsts[position] + features, np.repeat(count, count) ** -0.5
        begins = begins + count
    return SparseRows(starts, all_indices, all_values, fitted.width)


def fixed_entries(fitted: Columns) -> int:
    """The entries of a sparse row, but for its words."""
    return sum(
        column.width if isinstance(column, NumberColumn | DateColumn) else 1
        for column in fitted.columns
        if isinstance(column, NumberColumn | DateColumn | CategoryColumn | HashedColumn)
    )


def _measured(column: NumberColumn | DateColumn, values: np.ndarray) -> np.ndarray:
    """(width, rows)"""
    missing = np.isnan(values)
    values = np.where(missing, column.center, values)
    z, knots = (values - column.center) * column.scale, np.array(column.knots)[:, None]
    features = [
        z / np.sqrt(1 + (z / CLIP) ** 2),
        np.clip((values - knots[:-1]) / np.diff(knots, axis=0), 0, 1) - 0.5,
    ]
    features += [missing] * column.flag_missing
    for period in column.periods if isinstance(column, DateColumn) else ():
        angles = 2 * np.pi / period * values
        features += [np.sin(angles) * ~missing, np.cos(angles) * ~missing]
    return np.vstack(features)
