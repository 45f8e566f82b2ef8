"""Finds the rows of a spreadsheet that sum the others, which would train as huge samples."""

import re
from collections.abc import Collection
from itertools import pairwise

import numpy as np
import pyarrow.compute as pc

from ranvier.errors import InputError
from ranvier.preprocessing.columns.transform import Transform
from ranvier.readers.columns import factorize, is_text, list_cells
from ranvier.readers.spellings import make_key
from ranvier.readers.table import Block, Table

_TOTAL = r"(sub|grand)?[ -]?totals?|sum|(zwischen|gesamt)?summe|gesamt"
_NAME = re.compile(rf"({_TOTAL}|all|average|mean):?")
_PHRASE = re.compile(rf"({_TOTAL})\b.*|.*\b({_TOTAL}):?")
# Spreadsheets end at 2**20 rows, and a larger table is not made by hand.
_MOST_ROWS, _MOST_COLUMNS = 2**20, 12
_ROWS_AT_AN_END = 1000
_LEAST_TERMS, _LEAST_TERMS_IF_NAMED = 5, 3


def refuse_totals(table: Table, transform: Transform, known: Collection[str]) -> None:
    """Refuse a row of totals. A word that is `known` from training always marks an ordinary sample."""
    if table.is_lines or not transform.numbers:
        return
    for start, stop in pairwise([*table.part_starts, table.rows]):
        if not 2 < stop - start <= _MOST_ROWS:
            continue
        labels = dict[int, str]()
        for block in table.read_rows(range(start, stop)):
            labels |= {row - start: key for row, key in _find_labels(block).items() if key not in known}
        if stop - start > 2 * _ROWS_AT_AN_END and not labels:  # spare the reading of all numbers
            first, last = (
                _read_numbers(table, transform, at, at + _ROWS_AT_AN_END)
                for at in (start, stop - _ROWS_AT_AN_END)
            )
            end = _find_last_row(last)
            if not (_stands_out(first[0], first[1:], 2).any() or _stands_out(last[end], last[:end], 2).any()):
                continue
        values = _read_numbers(table, transform, start, stop)
        values = values[: _find_last_row(values) + 1]
        bare = [row for row in (len(values) - 1, 0) if _is_bare(table, transform, start + row, row in labels)]
        if (found := _find_totals(values, labels, bare)) is not None:
            raise InputError(f"{table.place(start + found)} is a row of totals; delete it")


def _find_last_row(values: np.ndarray) -> int:
    """The last row with numbers. Rows of notes may follow it."""
    return len(values) - 1 - int(np.isfinite(values).any(axis=1)[::-1].argmax())


def _read_numbers(table: Table, transform: Transform, start: int, stop: int) -> np.ndarray:
    positions, blocks = transform.numbers[-_MOST_COLUMNS:], table.read_rows(range(start, stop))
    return np.hstack([[transform.read_number(block, at) for at in positions] for block in blocks]).T


def _stands_out(row: np.ndarray, others: np.ndarray, factor: float) -> np.ndarray:
    return np.asarray(np.abs(row) > factor * np.abs(np.nan_to_num(others)).max(axis=0, initial=0))


def _find_labels(block: Block) -> dict[int, str]:
    """The rows with a word such as Total in one of their first cells."""
    labels: dict[int, str] = {}
    for column in block.columns[:3]:
        rows = np.arange(len(column) if isinstance(column, list) else 0)
        if is_text(column):
            may_be = pc.match_substring_regex(column, "(?i)total|sum|gesamt|average|mean|^ *all:? *$")
            rows = np.flatnonzero(may_be.fill_null(False))
        cells, codes = factorize(column if isinstance(column, list) else column.take(rows))
        keys = [
            key if _NAME.fullmatch(key) or _PHRASE.fullmatch(key) else None for key in map(make_key, cells)
        ]
        labels |= {block.rows[row]: key for row, code in zip(rows, codes, strict=True) if (key := keys[code])}
    return labels


def _is_bare(table: Table, transform: Transform, row: int, is_labelled: bool) -> bool:
    """Whether it leaves the columns of words and dates empty, apart from the one with its label."""
    (block,), numbers = table.read_rows(range(row, row + 1)), set(transform.numbers)
    others = [list_cells(column)[0] for at, column in enumerate(block.columns) if at not in numbers]
    return len(others) > is_labelled >= sum(bool(make_key(cell)) for cell in others)


def _find_totals(values: np.ndarray, labels: dict[int, str], bare: Collection[int]) -> int | None:
    """A label alone is not enough, because Total is also a company, and Average is also a grade."""
    last, label = len(values) - 1, labels.get(len(values) - 1, "")
    if _NAME.fullmatch(label) and list(labels.values()).count(label) == 1:
        means = np.nansum(values[:last], axis=0) / np.isfinite(values[:last]).sum(axis=0).clip(1)
        are_means = np.isclose(values[last], means, rtol=0.01)
        if last in bare or (are_means | np.isnan(values[last])).all():
            return last
    for row, others in (last, values[:last]), (0, values[1:]):
        # Rows may have been added or deleted since a sheet's totals were typed.
        is_marked = row in bare or _NAME.fullmatch(labels.get(row, ""))
        if _is_sum(values[row], others, 0.5 if is_marked else 1e-3, is_labelled=row in labels):
            return row
    for before, row in pairwise([-1, *sorted(labels)]):
        if row <= last and _is_sum(values[row], values[before + 1 : row], 1e-3, is_labelled=True):
            return row
    return None


def _is_sum(row: np.ndarray, others: np.ndarray, tolerance: float, *, is_labelled: bool) -> bool:
    """Under a label one column is enough. Otherwise half of those in which it has a number are needed."""
    others, least_terms = np.nan_to_num(others), _LEAST_TERMS_IF_NAMED if is_labelled else _LEAST_TERMS
    fits = np.isclose(row, others.sum(axis=0), rtol=tolerance, atol=0)
    fits &= ((others != 0).sum(axis=0) >= least_terms) & _stands_out(row, others, (least_terms + 1) / 3)
    return bool(fits.any() and (is_labelled or 2 * fits.sum() >= np.isfinite(row).sum()))
