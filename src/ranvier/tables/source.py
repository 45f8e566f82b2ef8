"""A table that has been read, as a source of samples."""

import logging
from collections.abc import Callable

import numpy as np

from ranvier.data import Layout, Source
from ranvier.data.source import digest
from ranvier.errors import InputError
from ranvier.fitted import Classes, Columns, Fitted
from ranvier.recipe import Recipe, SparseInput, TableInput
from ranvier.samples import Samples
from ranvier.tables import encoding
from ranvier.tables.cells import Reader
from ranvier.tables.spilling import Spill, reshuffled
from ranvier.tables.table import Table

# Shuffling a pile takes a few copies of it.
_PILES_A_BUFFER = 4

log = logging.getLogger("ranvier")


class TableSource(Source):
    """It holds cells, and widens them to features as they are read. It outlives its `Table`."""

    def __init__(self, name: str, spill: Spill, columns: Columns, layout: Layout) -> None:
        self.name, self.rows, self.layout = name, spill.rows, layout
        self._spill, self._columns = spill, columns
        entries = encoding.fixed_entries(columns) + spill.words / spill.rows
        self.row_bytes = 4 * layout.features if layout.kind == "dense" else 8 + 8 * entries
        self.row_bytes += 4 * (layout.target_columns + layout.weighted)

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        cells = self._spill.read(start, stop)
        target = len(self._columns.columns)
        listed = cells.words.pop(target, None)
        widen = encoding.dense_rows if self.layout.kind == "dense" else encoding.sparse_rows
        labels = cells.values[:, target:].astype(np.float32)
        targets = labels[:, :1].copy()
        if listed is not None:
            targets = np.zeros((len(cells), self.layout.target_columns), np.float32)
            targets[np.repeat(np.arange(len(cells)), labels[:, 0].astype(np.int64)), listed] = 1
        return Samples(
            widen(cells, self._columns),
            targets if self.layout.target_columns else None,
            labels[:, 1].copy() if self.layout.weighted else None,
        )

    def place(self, row: int, *, of_target: bool = False) -> str:
        return self.name  # rows have been dropped and moved since

    @property
    def fingerprint(self) -> str:
        return digest(self.rows, self._spill.checksum)

    def shuffled(self, recipe: Recipe) -> "TableSource":
        """A stream mixes only blocks of rows that exceed its buffer, so those are mixed row by row first."""
        buffer_bytes = recipe.shuffle_buffer_mb * 2**20
        if not recipe.shuffle or self.size <= buffer_bytes:
            return self
        spill = reshuffled(self._spill, recipe.seed, buffer_bytes / _PILES_A_BUFFER)
        return TableSource(self.name, spill, self._columns, self.layout)


def inputs_in(table: Table, recipe: Recipe, fitted: Fitted) -> TableSource:
    """Every row, in order."""
    assert isinstance(recipe.input, TableInput)
    spill = Spill()
    for cells in Reader(table, recipe.input, fitted, labelled=False):
        spill.append(cells)
    return _source(table, spill, recipe, fitted, targets=0, weighted=False)


def examples_in(
    table: Table, recipe: Recipe, fitted: Fitted, held_out: Callable[[range], np.ndarray] | None = None
) -> list[TableSource]:
    """The rows that have a target, and then apart from them any that are `held_out`, given their numbers."""
    assert isinstance(recipe.input, TableInput)
    assert isinstance(fitted.inputs, Columns)
    reader, spills = (
        Reader(table, recipe.input, fitted, labelled=True),
        [Spill() for _ in range(1 + bool(held_out))],
    )
    listed = len(fitted.target.labels) if isinstance(fitted.target, Classes) and fitted.target.several else 0
    for page, cells in zip(table.pages(), reader, strict=True):
        targets = cells.values[:, len(fitted.inputs.columns)]
        labelled = targets > 0 if listed else ~np.isnan(targets)
        sides = held_out(page) if held_out else 0
        for side, spill in enumerate(spills):
            spill.append(cells.take(np.flatnonzero(labelled & (sides == side))))
    if not all(spill.rows for spill in spills):
        rows = "the training rows or the validation rows" if held_out else "its rows"
        raise InputError(f"{table.name}: none of {rows} has a value for the target {recipe.input.target!r}")
    if dropped := table.rows - sum(spill.rows for spill in spills):
        log.warning(
            "%s", f"warning: {table.name}: leaving out {dropped:,} row(s) with no {recipe.input.target!r}."
        )
    return [
        _source(table, spill, recipe, fitted, targets=listed or 1, weighted=reader.weighted)
        for spill in spills
    ]


def _source(
    table: Table, spill: Spill, recipe: Recipe, fitted: Fitted, *, targets: int, weighted: bool
) -> TableSource:
    assert isinstance(fitted.inputs, Columns)
    is_sparse = isinstance(recipe.network_input, SparseInput)
    layout = Layout("sparse" if is_sparse else "dense", fitted.inputs.width, targets, weighted)
    return TableSource(table.name, spill, fitted.inputs, layout)
