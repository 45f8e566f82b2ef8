"""Compiles a traced rule to a SIMD loop. It uses LLVM directly and takes milliseconds, so needs no cache.

The function is `rule(count, float** arrays, double* settings, int64* setting_columns)`. The arrays are the
arguments and then the results, and may be the same. `count` may be rounded up to a whole tile. A formula's
loop finds its operands at `Place`s, and also takes the number of the tile's columns that are not padding. A
loop over selected rows of a table reads their row numbers from the first array.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cache, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock

from ranvier.backends.cpu.arithmetic import Arithmetic
from ranvier.backends.cpu.kernels.simd import (
    CPU_FEATURES,
    CPU_NAME,
    LANES,
    LINE,
    TILE,
    prefetch_address,
    repeat,
)
from ranvier.plan.rules import Rule, Trace

_EXPONENTIAL = Rule(lambda x: (np.exp(x),), arrays=1)
_WIDTH = 2 * LANES  # any wider, and an optimiser's values no longer fit in registers
_INT64 = ir.IntType(64)
_FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)
_SUM_REGISTERS = 8
UPDATES_AHEAD = 4  # the prefetch distance; a list of rows needs this many spare entries at its end


class Access(Enum):
    """How a formula's operand is indexed by row and column."""

    CELLS = auto()
    ROWS = auto()  # a number for each row
    COLUMNS = auto()  # a number for each column
    USED = auto()  # 1 for a real column and 0 for padding
    COLUMN_SUMS = auto()
    ROW_SUMS = auto()  # a SIMD register for each row, whose lanes are added up later
    LISTED_CELLS = auto()  # the cells of the table row that the list names
    LISTED_ROWS = auto()  # a number for each of the table's rows
    SLOTS = auto()  # a number for each place in the list


class Place(NamedTuple):
    access: Access
    array: int
    offset: int


def formula_address(trace: Trace, places: tuple[Place, ...]) -> int:
    """Compile a trace and return its address. `places` locates the arguments and then the results."""
    with global_compiler_lock:  # LLVM's context is shared with Numba
        return int(_engine(trace, places).get_function_address("rule"))


def rule_address(trace: Trace) -> int:
    return formula_address(trace, ())


def exponential_address() -> int:
    return rule_address(_EXPONENTIAL.trace)


@cache
def _engine(trace: Trace, places: tuple[Place, ...]) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(CPU_NAME, CPU_FEATURES, opt=2, jit=True)
    engine = binding.create_mcjit_compiler(
        binding.parse_assembly(str(_Function(trace, places).module)), machine
    )
    engine.finalize_object()
    return engine


class _Function:
    def __init__(self, trace: Trace, places: Sequence[Place]) -> None:
        self.module, self._trace = ir.Module(), trace
        self.module.triple = binding.get_process_triple()
        pointers = [_FLOAT.as_pointer().as_pointer(), ir.DoubleType().as_pointer(), _INT64.as_pointer()]
        function = ir.Function(self.module, ir.FunctionType(_INT64, [_INT64, *pointers, _INT64]), "rule")
        self._count, table, settings, columns, self._lanes_used = function.args
        self._ir = builder = ir.IRBuilder(function.append_basic_block())
        arrays = max(place.array for place in places) + 1 if places else trace.arrays + len(trace.results)
        self._arrays = [self._item(table, _INT64(i)) for i in range(arrays)]
        scalars = [self._item(settings, self._item(columns, _INT64(i))) for i in range(trace.settings)]
        self._settings = [builder.fptrunc(scalar, _FLOAT) for scalar in scalars]
        if any(place.access is Access.LISTED_CELLS for place in places):
            self._over_listed_rows(places, builder.bitcast(self._arrays[0], _INT32.as_pointer()))
        elif places:
            self._over_rows(places)
        else:
            self._over_floats()
        builder.ret(_INT64(1))

    def _over_floats(self) -> None:
        builder, given = self._ir, self._trace.arrays
        settings = [repeat(builder, each, _WIDTH) for each in self._settings]
        with cgutils.for_range_slice(builder, _INT64(0), self._count, _INT64(_WIDTH)) as (at, _):
            vectors = [self._vector(array, at, _WIDTH) for array in self._arrays]
            results = self._results(lambda i: builder.load(vectors[i], align=4), settings, _WIDTH)
            for result, vector in zip(results, vectors[given:], strict=True):
                builder.store(result, vector, align=4)

    def _over_rows(self, places: Sequence[Place]) -> None:
        """Emit a loop over the rows for each strip of columns. A strip's sums must fit in registers."""
        builder, outputs = self._ir, places[self._trace.arrays :]
        summed = [place for place in outputs if place.access is Access.COLUMN_SUMS]
        width = TILE
        while width > LANES and len(summed) * width > _SUM_REGISTERS * LANES:
            width //= 2
        settings = [repeat(builder, each, width) for each in self._settings]
        with cgutils.for_range_slice(builder, _INT64(0), _INT64(TILE), _INT64(width)) as (column, _):
            before = builder.block
            with cgutils.for_range_slice(builder, _INT64(0), self._count, _INT64(TILE)) as (row, _):
                with builder.goto_block(row.parent):
                    builder.position_at_start(row.parent)
                    sums = {place: builder.phi(ir.VectorType(_FLOAT, width)) for place in summed}
                results = self._results(lambda i: self._read(places[i], row, column, width), settings, width)
                for place, result in zip(outputs, results, strict=True):
                    if place in sums:
                        sums[place].add_incoming(result.type(None), before)
                        sums[place].add_incoming(self._add(sums[place], result), builder.block)
                    else:
                        self._write(place, row, column, result)
            for place, total in sums.items():
                self._add_to(self._start(place), column, total)

    def _over_listed_rows(self, places: Sequence[Place], rows: Any) -> None:
        """Emit a loop over the listed table rows, one at a time, so that prefetching overlaps arithmetic."""
        builder, given = self._ir, self._trace.arrays
        settings = [repeat(builder, each, _WIDTH) for each in self._settings]
        listed = dict.fromkeys(place for place in places if place.access is Access.LISTED_CELLS)
        with cgutils.for_range(builder, builder.udiv(self._count, _INT64(TILE))) as loop:
            slot = loop.index
            row, upcoming = (
                builder.zext(self._item(rows, builder.add(slot, _INT64(ahead))), _INT64)
                for ahead in (0, UPDATES_AHEAD)
            )
            for place, line in product(listed, range(0, TILE, LINE)):
                at = builder.add(builder.mul(upcoming, _INT64(TILE)), _INT64(line))
                prefetch_address(builder, builder.gep(self._start(place), [at]))
            cells = {
                Access.CELLS: builder.mul(slot, _INT64(TILE)),
                Access.LISTED_CELLS: builder.mul(row, _INT64(TILE)),
            }
            starts = cells | {Access.SLOTS: slot, Access.LISTED_ROWS: row}
            for column in map(_INT64, range(0, TILE, _WIDTH)):
                arguments = [
                    self._read(each, starts.get(each.access), column, _WIDTH) for each in places[:given]
                ]
                results = self._results(arguments.__getitem__, settings, _WIDTH)
                for place, result in zip(places[given:], results, strict=True):
                    self._write(place, cells[place.access], column, result)

    def _read(self, place: Place, row: Any, column: Any, width: int) -> Any:
        builder = self._ir
        if place.access is Access.USED:
            left = repeat(builder, builder.trunc(builder.sub(self._lanes_used, column), _INT32), width)
            used = builder.icmp_signed("<", ir.VectorType(_INT32, width)(list(range(width))), left)
            return builder.uitofp(used, ir.VectorType(_FLOAT, width))
        if place.access in (Access.ROWS, Access.SLOTS, Access.LISTED_ROWS):
            return repeat(builder, self._item(self._start(place), row), width)
        at = column if place.access is Access.COLUMNS else builder.add(row, column)
        return builder.load(self._vector(self._start(place), at, width), align=4)

    def _write(self, place: Place, row: Any, column: Any, result: Any) -> None:
        builder, width = self._ir, result.type.count
        if place.access in (Access.CELLS, Access.LISTED_CELLS):
            builder.store(result, self._vector(self._start(place), builder.add(row, column), width), align=4)
            return
        runs = (ir.VectorType(_INT32, LANES)(list(range(i, i + LANES))) for i in range(0, width, LANES))
        registers = [builder.shuffle_vector(result, result, run) for run in runs]
        self._add_to(self._start(place), row, reduce(self._add, registers))

    def _results(self, argument: Callable[[int], Any], settings: list[Any], width: int) -> list[Any]:
        arithmetic, lines = Arithmetic(self._ir, width), list[Any]()
        for step in self._trace.steps:
            if step.kind == "array":
                lines.append(argument(int(step.leaf)))
            elif step.kind == "setting":
                lines.append(settings[int(step.leaf)])
            elif step.kind == "constant":
                lines.append(arithmetic.floats(step.leaf))
            else:
                lines.append(arithmetic.apply(step.kind, *(lines[operand] for operand in step.operands)))
        return [lines[result] for result in self._trace.results]

    def _start(self, place: Place) -> Any:
        return self._ir.gep(self._arrays[place.array], [_INT64(place.offset)])

    def _item(self, array: Any, at: Any) -> Any:
        return self._ir.load(self._ir.gep(array, [at]))

    def _vector(self, array: Any, at: Any, width: int) -> Any:
        return self._ir.bitcast(self._ir.gep(array, [at]), ir.VectorType(_FLOAT, width).as_pointer())

    def _add(self, left: Any, right: Any) -> Any:
        return self._ir.fadd(left, right, flags=("contract",))

    def _add_to(self, array: Any, at: Any, addend: Any) -> None:
        vector = self._vector(array, at, addend.type.count)
        self._ir.store(self._add(self._ir.load(vector, align=4), addend), vector, align=4)
