"""Keeps track of a step's values while its code is generated: which are formulas, and which are in memory."""

from collections.abc import Callable
from dataclasses import dataclass

from ranvier.backends.cuda.formulas import Formula, Scope, cell
from ranvier.backends.cuda.launches import (
    MANY_BLOCKS,
    THREADS,
    Buffer,
    Kernel,
    Launch,
    blocks_for,
    lanes_for,
    pack_size,
)
from ranvier.plan.operands import Value

# Each strip of rows gives one partial sum. The update adds them serially, so more would only slow it.
_MOST_SUMMED_STRIPS = 128
_LEAST_SUMMED_ROWS = 2


@dataclass(frozen=True)
class _ColumnSums:
    value: Value
    factors: Buffer | None
    count: int
    parts: Buffer


class Values:
    def __init__(self, batch_size: int, feed: Buffer) -> None:
        self.batch_size, self.feed = batch_size, feed
        self.launches: list[Launch] = []
        self._formulas: dict[Value, Formula] = {}
        self._stored: dict[tuple[Value, str], Buffer] = {}
        self._waiting: dict[int, list[_ColumnSums]] = {}

    def launch(self, kernel: Kernel) -> None:
        """Append a finished kernel. The launches that store its inputs have already been appended."""
        kernel.name += f"_{len(self.launches)}"
        self.launches.append(kernel)

    def scope(self, kernel: Kernel, size: int) -> Scope:
        return Scope(kernel, size, self._formulas, self.feed)

    def define(self, value: Value, formula: Formula) -> None:
        self._formulas[value] = formula

    def allocate(self, value: Value, ctype: str = "float") -> Buffer:
        """Return a new buffer for a value. The caller must add the launch that fills it."""
        buffer = self._stored[value, ctype] = Buffer(ctype, self.batch_size * value.width)
        if ctype == "float":
            self.define(value, lambda scope: scope.load(buffer, cell(value)))
        return buffer

    def stored(self, value: Value, ctype: str = "float") -> Buffer:
        """Return a buffer that holds the value, and add a launch to fill it if there is none yet."""
        if (value, ctype) not in self._stored:

            def store(scope: Scope) -> None:
                pack = scope.value(value)
                scope.store(self.allocate(value, ctype), cell(value), pack)

            self._walk_columns(value.width, store)
        return self._stored[value, ctype]

    def column_sums(self, value: Value, factors: Value | None = None) -> Buffer:
        """Return a buffer of partial sums of the value's columns or, given factors, of `factors.T @ value`.

        The work is fused into the next pass over a value of this width, or launched by `finish_sums`.
        """
        count, buffer = (factors.width, self.stored(factors)) if factors else (1, None)
        parts = Buffer("float", self._strips(value.width, summing=True) * count * value.width)
        self._waiting.setdefault(value.width, []).append(_ColumnSums(value, buffer, count, parts))
        return parts

    def finish_sums(self) -> None:
        for width in list(self._waiting):
            self._walk_columns(width)

    def _strips(self, width: int, summing: bool) -> int:
        packs = width // pack_size(width)
        lanes = lanes_for(packs)
        strips = blocks_for(self.batch_size, THREADS // lanes * (_LEAST_SUMMED_ROWS if summing else 1))
        return min(
            strips, blocks_for(MANY_BLOCKS, blocks_for(packs, lanes)), *[_MOST_SUMMED_STRIPS] * summing
        )

    def _walk_columns(self, width: int, also: Callable[[Scope], None] | None = None) -> None:
        waiting, size = self._waiting.pop(width, []), pack_size(width)
        lanes, strips = lanes_for(width // size), self._strips(width, bool(waiting))
        kernel = Kernel("columns", strips * blocks_for(width // size, lanes))
        visit, finish = self.scope(kernel, size), self.scope(kernel, size)
        sums = [(job, unit) for job in waiting for unit in range(job.count)]
        for i, (job, unit) in enumerate(sums):
            factor = f"{kernel.reads(job.factors)}[row * {job.count} + {unit}]" if job.factors else "1"
            visit.add(f"sums[{i}] = add_scaled(sums[{i}], {visit.value(job.value)}, {factor});")
            finish.store(job.parts, f"(strip * {job.count} + {unit}) * {width} + column", f"sums[{i}]")
        if also:
            also(visit)
        kernel.call(
            "walk_columns",
            [size, width, lanes, strips, len(sums)],
            "rows",
            visit.function(f"Index row, int column, Pack<{size}>* sums"),
            finish.function(f"Index strip, int column, Pack<{size}>* sums"),
        )
        self.launch(kernel)
