"""Stores a rounded table as int16, which halves what the forward pass reads and changes none of its sums.

Each 32-bit word holds two columns: one from the tile's second half in the high bits, and one from the first
half, plus `_BIAS`, in the low bits. The kernel sums the whole words and their high halves, and recovers the
low sums by subtraction. So a word costs one shift and two additions, and no sum overflows as it would in
int16.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ranvier.backends.cpu.kernels.frames import (
    DONE,
    Matrix,
    Span,
    Work,
    block,
    items,
    prefetch_streams,
    whole,
)
from ranvier.backends.cpu.kernels.machine import after, array_at, rest_of
from ranvier.backends.cpu.kernels.simd import (
    LINE,
    TILE,
    Block,
    call_math,
    fma,
    join,
    load,
    point_at,
    prefetch,
    repeat,
    shuffle,
    splat,
    split,
    store,
)
from ranvier.backends.cpu.kernels.sparse import ENTRIES_AHEAD, find_pairs, is_far
from ranvier.system.jit import inlined

PAIRS = TILE // 2  # the words in a row of a tile
LARGEST = 2**15 - 1
_BIAS = 2**15
_WORDS, _FLOATS = ir.VectorType(ir.IntType(32), PAIRS), ir.VectorType(ir.FloatType(), PAIRS)


def _halves(builder: Any, vector: Any) -> list[Any]:
    (whole,) = split(builder, vector)
    return [shuffle(builder, whole, whole, range(start, start + PAIRS)) for start in (0, PAIRS)]


@intrinsic
def store_int16(typing: Any, array: Any, at: Any, vector: Any) -> Any:
    """Round a vector down, hold it within ±LARGEST, and write it as PAIRS words."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def convert(half: Any) -> Any:
            for test, limit in ("<", LARGEST), (">", -LARGEST):
                half = builder.select(builder.fcmp_ordered(test, half, _FLOATS(limit)), half, _FLOATS(limit))
            return builder.fptosi(call_math(builder, "floor", half), _WORDS)

        low, high = map(convert, _halves(builder, arguments[2]))
        words = builder.add(builder.shl(high, _WORDS(16)), builder.add(low, _WORDS(_BIAS)))
        builder.store(
            words, point_at(context, builder, array, arguments[0], arguments[1], 0, _WORDS), align=4
        )

    return types.void(array, types.int64, vector), generate


@intrinsic
def _add_words(typing: Any, sums: Any, array: Any) -> Any:
    """Add a table row to `sums`, which holds the integer sums of whole words, then of high halves."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = builder.load(
            point_at(context, builder, array, arguments[1], ir.IntType(64)(0), 0, _WORDS), align=4
        )
        terms = zip(_halves(builder, arguments[0]), (words, builder.ashr(words, _WORDS(16))), strict=True)
        totals = [
            builder.bitcast(builder.add(builder.bitcast(total, _WORDS), term), _FLOATS)
            for total, term in terms
        ]
        return cgutils.pack_array(builder, [join(builder, totals)])

    return sums(sums, array), generate


@intrinsic
def _finish_sums(typing: Any, sums: Any, count: Any) -> Any:
    """Convert the integer sums of `count` table rows to one float for each column."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words, high = (builder.bitcast(half, _WORDS) for half in _halves(builder, arguments[0]))
        biases = builder.mul(repeat(builder, arguments[1], PAIRS), _WORDS(_BIAS))
        low = builder.sub(builder.sub(words, builder.shl(high, _WORDS(16))), biases)
        return cgutils.pack_array(
            builder, [join(builder, [builder.sitofp(each, _FLOATS) for each in (low, high)])]
        )

    return Block(1)(sums, types.int32), generate


def sum_row_pairs(
    work: Work, out: Matrix, table: Matrix, bias: Matrix, bounds: Span, indices: Span, unit: Span
) -> int:
    """Sum the int16 table rows of two views, like `sparse.sum_row_pairs`, and multiply the sums by `unit`."""
    start = load(whole(bias, work, work.tile), 0) if bias.size else splat(0.0)
    pairs, rows = array_at(indices.address, indices.size // 2, np.uint64), whole(table, work, work.tile)
    own, other = block(out, work, work.tile), block(out, work, work.tile + (table.width + TILE - 1) // TILE)
    far, factor = is_far(table), splat(items(unit, np.float32)[0])
    for row in range(work.start, work.stop):
        prefetch_streams(work, row + work.stop - work.start)
        own_sums = other_sums = splat(0.0)
        entry, end = find_pairs(bounds, row)
        count = np.int32(end - entry)
        while entry < end:
            if far:
                own_at, other_at = _places(pairs[entry + np.uint64(ENTRIES_AHEAD // 2)])
                for line in range(0, PAIRS, LINE):
                    prefetch(rows, own_at + line)
                    prefetch(rows, other_at + line)
            own_at, other_at = _places(pairs[entry])
            own_sums = _add_words(own_sums, rest_of(rows, own_at))
            other_sums = _add_words(other_sums, rest_of(rows, other_at))
            entry = after(entry)
        store(own, (row - work.start) * TILE, fma(_finish_sums(own_sums, count), factor, start))
        store(other, (row - work.start) * TILE, fma(_finish_sums(other_sums, count), factor, start))
    return DONE


@inlined
def _places(pair: np.uint64) -> tuple[np.int64, np.int64]:
    return np.int64(np.uint32(pair)) * PAIRS, np.int64(pair >> np.uint64(32)) * PAIRS
