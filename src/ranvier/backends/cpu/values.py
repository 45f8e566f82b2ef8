"""The values of a step's batch: their buffers, and the work that rearranges them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ranvier.backends.cpu import formulas
from ranvier.backends.cpu.calls import (
    Argument,
    Array,
    Buffer,
    Call,
    Extent,
    Split,
    reads,
    reads_all,
    writes,
    writes_all,
)
from ranvier.backends.cpu.kernels import dense, elementwise, indexing
from ranvier.backends.cpu.kernels.frames import CACHED_FLOATS
from ranvier.backends.cpu.kernels.simd import LANES, ROWS, TILE
from ranvier.backends.cpu.parameters import Calls
from ranvier.backends.cpu.rules import Access
from ranvier.plan import operations as ops
from ranvier.plan.operands import Features, Parameter, Value

BLOCK_ROWS = 64
# A large layer's weights are fetched again for each block, so longer blocks save time.
LONG_BLOCK_ROWS, LARGE_LAYER = 128, 2**15
# A tile of a sweep's sums and a tile of a small table fit in L2 together.
SWEEP_ROWS = 1024
LEAST_INVERTED_UNITS = 256
MOST_SUMMED_FEATURES = CACHED_FLOATS // (2 * TILE)


class Values(dict[Value, Buffer]):
    def __init__(self, plan: ops.Plan, partials: int) -> None:
        self.plan, self.partials, self.work = plan, partials, Calls()
        self._concatenated: dict[Value, formulas.Concatenated] = {}
        self._broadcasts: dict[Value, formulas.Operand] = {}
        self._apart: dict[tuple[Value, int], Buffer] = {}
        self.runs: dict[Value | None, Array] = {}  # the runs of equal indices in each index value
        sizes = [op.inputs.width * op.out.width for op in plan.operations if isinstance(op, ops.Matmul)]
        block_rows = LONG_BLOCK_ROWS if max(sizes, default=0) >= LARGE_LAYER else BLOCK_ROWS
        self.batch = Extent(plan.batch_size, block_rows, ROWS, None)
        self.has_tables_by_rows = bool(plan.features and self._table_worth_summing(plan.features))
        tables = [op.weights for op in plan.operations if isinstance(op, ops.SparseMatmul)]
        self.inverts_lists = bool(plan.updates) and self._is_worth_inverting(tables)
        if self.inverts_lists:
            # A large table's rows miss the cache, and a longer block reuses each one more often.
            rows = LONG_BLOCK_ROWS if self.has_tables_by_rows else 2 * LONG_BLOCK_ROWS
            self.batch.block_rows = self.batch.alignment = rows
        with_gradients = sum(each.rows * each.units for each in tables) * (2 if plan.updates else 1)
        if self.has_tables_by_rows and with_gradients > CACHED_FLOATS:
            self.batch.sweep_blocks = SWEEP_ROWS // self.batch.block_rows

    def worth_summing(self, gradient_size: int, factors_size: int) -> bool:
        """Whether one gradient per part is clearly smaller than its two factors for the whole batch."""
        return max(self.partials, 4) * gradient_size <= self.batch.limit * factors_size

    def _is_worth_inverting(self, tables: list[Parameter]) -> bool:
        """Whether inverted lists save time: they do if a block reuses table rows and the table is wide."""
        features = self.plan.features
        return bool(
            features
            and features.feature_set
            and features.views == 2
            and sum(each.units for each in tables) >= LEAST_INVERTED_UNITS
            and self.batch.limit >= 2 * LONG_BLOCK_ROWS * self.partials
        )

    def _table_worth_summing(self, features: Features) -> bool:
        """Whether each part of the batch should have its own copy of the table's gradient.

        A row has many entries, so with many cores a table can afford more copies than a dense layer.
        """
        entries = features.views * min(max(self.partials // 8, 1), 4)
        return features.count <= MOST_SUMMED_FEATURES and self.worth_summing(features.count, entries)

    def call(
        self,
        kernel: Callable[..., int],
        arguments: Sequence[Argument],
        tiles: int = 1,
        split: Split | None = None,
        runs: Array | None = None,
    ) -> None:
        self.work.append(Call(kernel, list(arguments), self.batch, tiles, split, runs))

    def add(self, formula: formulas.Formula, runs: Array | None) -> None:
        self.work.append(replace(formula, runs=runs))

    def find_runs(self, index: Value) -> None:
        self.runs[index] = runs = Array(np.zeros(2 * self.batch.limit, np.int32))
        self.call(indexing.find_runs, [writes_all(runs), reads(self[index])], 1, Split.ROWS)

    def cells(self, value: Value) -> formulas.Operand:
        """Return the value as a formula's operand. A concatenation of whole tiles is read without a copy."""
        return formulas.Operand(self._concatenated.get(value) or self[value])

    def map(self, op: ops.Map, out: Buffer) -> None:
        inputs = [self._broadcasts.get(value) or self.cells(value) for value in op.inputs]
        self.work.append(formulas.Formula(op.rule, inputs, [formulas.Operand(out)], out.width, op.settings))

    def reduce(self, op: ops.Reduce) -> None:
        sums = Buffer(self.batch, LANES)
        self.work.append(formulas.row_sums(sums, self.cells(op.inputs), op.inputs.width))
        self.call(dense.finish_narrow, [writes(self[op.out]), writes_all(sums), None])

    def broadcast(self, op: ops.Broadcast, source: Buffer) -> None:
        """Broadcast a row or column. Rules read the source directly; other readers get a zero-padded copy."""
        access = Access.ROWS if isinstance(op.source, Value) else Access.COLUMNS
        self._broadcasts[op.out] = operand = formulas.Operand(source, access)
        self.work.append(formulas.copy_formula(self[op.out], operand))

    def concat(self, op: ops.Concat) -> None:
        if any(piece.start % TILE or piece.width % TILE for piece in op.pieces):
            pieces = [
                (self[each.source] if each.source else None, each.start, each.width) for each in op.pieces
            ]
            self.copy_pieces(self[op.out], pieces)
        else:
            self._concatenated[op.out] = tuple(tile for piece in op.pieces for tile in self._tiles_of(piece))
            self.work.append(formulas.copy_formula(self[op.out], self.cells(op.out)))

    def copy_pieces(self, out: Buffer, pieces: Sequence[tuple[Buffer | None, int, int]]) -> None:
        """Copy pieces side by side into `out`. Each is (source or None for zeros, first column, width)."""
        if out.width % TILE or not all(source for source, _, _ in pieces):
            self.call(elementwise.clear, [writes(out)], out.tiles)
        column = 0
        for source, start, width in pieces:
            if source:
                self.call(
                    elementwise.copy_columns,
                    [writes(out), column, reads_all(source), start, width],
                    out.tiles,
                )
            column += width

    def views_apart(self, value: Value, units: int) -> Buffer:
        """The value with each view starting on a tile, as the sparse kernels need it."""
        if value.width == units or units % TILE == 0:
            return self[value]
        if (value, units) not in self._apart:
            gap, starts = -units % TILE, range(0, value.width, units)
            self._apart[value, units] = apart = Buffer(self.batch, len(starts) * (units + gap) - gap)
            pieces = [each for start in starts for each in ((self[value], start, units), (None, 0, gap))]
            self.copy_pieces(apart, pieces)
        return self._apart[value, units]

    def _tiles_of(self, piece: ops.Piece) -> formulas.Concatenated:
        tiles = range(piece.start // TILE, (piece.start + piece.width) // TILE)
        if piece.source in self._concatenated:
            return self._concatenated[piece.source][tiles.start : tiles.stop]
        return tuple((self[piece.source], tile) if piece.source else None for tile in tiles)
