"""How a kernel is called. Each argument is an integer, or the address of one of these records.

A kernel returns DONE. Anything else, such as the 0 that an exception leaves, stops the run.
"""

import inspect
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from ranvier.backends.cpu.kernels.machine import array_at, build_array
from ranvier.backends.cpu.kernels.simd import LINE, TILE, prefetch
from ranvier.system.jit import inlined, native

DONE = 1
MAX_ARGUMENTS = 11  # after the `Work`
MAX_BLOCK_ROWS = 256
CACHED_FLOATS = 2**18  # about what a core's L2 holds
PERIOD_BITS = 40
_INT64 = ir.IntType(64)


class Work:
    """A kernel's current task: rows `start` to `stop` of one tile, in part `part` of the step's batch."""

    start: int
    stop: int
    sweep_start: int
    tile: int
    part: int
    worker: int
    step: int  # within this call from Python
    first: int  # the batch's place in the order of samples
    batch_rows: int
    settings: int  # the address of this step's row of the settings table
    streams: int  # the address of a list of `Stream`
    stream_count: int
    group: int  # in a grouped call, the index that the current run of rows shares
    run_offset: int  # in a grouped call, the floats from the block's first row to the run's


class Matrix:
    """Floats in column tiles, `[tile][row][TILE]`, with zeros after column `width`.

    A buffer that is needed only for one block, sweep or tile holds no more than that, once for each worker.
    A gradient is held once for each part of the batch.
    """

    address: int
    size: int
    width: int
    tile_stride: int
    per_period: int  # tiles share storage in runs of `period`; this is 2**PERIOD_BITS / period, rounded up
    row_stride: int  # 0 if the buffer holds only the current block
    sweep_stride: int  # as `row_stride` if it holds only the current sweep, and otherwise 0
    worker_stride: int
    part_stride: int
    parts: int
    group_stride: int  # from the weights of one group to those of the next


class Span:
    """A plain array. Its size is 0 where it is left out."""

    address: int
    size: int


class Stream:
    """The start of a tile to prefetch, in a buffer too big to stay cached. Strides are the buffer's."""

    address: int
    lanes: int
    worker_stride: int
    sweep_stride: int


def dtype_of(record: type) -> np.dtype:
    return np.dtype([(name, np.int64) for name in inspect.get_annotations(record)], align=True)


MATRIX, STREAM = dtype_of(Matrix), dtype_of(Stream)


@cache
def kernel_address(kernel: Callable[..., int]) -> int:
    """Compile a kernel for the types in its annotations, or load it from the cache."""
    *kinds, _ = inspect.get_annotations(kernel).values()
    assert kinds[0] is Work and len(kinds) <= 1 + MAX_ARGUMENTS
    arguments = [numba.int64 if kind is int else numba.from_dtype(dtype_of(kind)) for kind in kinds]
    return int(native(kernel, numba.int64(*arguments)).address)


# These are intrinsics because a helper compiled without reference counting cannot return an array.


def _fields(builder: Any, record: type, address: Any) -> Any:
    words = builder.bitcast(address, _INT64.as_pointer())
    names = enumerate(inspect.get_annotations(record))
    return SimpleNamespace(**{name: builder.load(builder.gep(words, [_INT64(i)])) for i, name in names})


@intrinsic
def items(typing: Any, span: Any, dtype: Any) -> Any:
    """A `Span` as an array."""
    kind = numba.types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fields = _fields(builder, Span, arguments[0])
        return build_array(context, builder, kind, fields.address, fields.size)

    return kind(span, dtype), generate


def _tile_getter(work_field: str | None, matrix_field: str | None) -> Any:
    """Make a function from (matrix, work, tile) to the tile's floats, offset by the two fields' product."""

    @intrinsic
    def tile_of(typing: Any, matrix: Any, work: Any, tile: Any) -> Any:
        kind = numba.float32[::1]

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            m, w = _fields(builder, Matrix, arguments[0]), _fields(builder, Work, arguments[1])
            slot = builder.lshr(builder.mul(arguments[2], m.per_period), _INT64(PERIOD_BITS))
            offset = builder.add(builder.mul(slot, m.tile_stride), builder.mul(w.worker, m.worker_stride))
            offset = builder.sub(offset, builder.mul(w.sweep_start, m.sweep_stride))
            offset = builder.add(offset, builder.mul(w.group, m.group_stride))
            if work_field == "start":
                offset = builder.add(offset, w.run_offset)
            if work_field and matrix_field:
                offset = builder.add(offset, builder.mul(getattr(w, work_field), getattr(m, matrix_field)))
            address = builder.add(m.address, builder.mul(offset, _INT64(4)))
            return build_array(context, builder, kind, address, builder.sub(m.size, offset))

        return kind(matrix, work, numba.int64), generate

    return tile_of


whole = _tile_getter(None, None)  # from the first row on
block = _tile_getter("start", "row_stride")  # from the current block's first row on
own_part = _tile_getter("part", "part_stride")  # this part's copy of a gradient, from the first row on


@inlined
def given_place(work: Work, places: Span, row: int) -> int:
    """Return a row's position in its batch before sorting. Without `places`, the batch was not sorted."""
    return items(places, np.int64)[work.first + row] - work.first if places.size else row


@inlined
def cell_at(matrix: Matrix, row: int, column: int) -> np.uint64:
    """Return the offset of an element from the start of the block's first tile."""
    return np.uint64(column // TILE * matrix.tile_stride + row * TILE + column % TILE)


@inlined
def lanes_used(matrix: Matrix, tile: int) -> int:
    return min(TILE, matrix.width - tile * TILE)


@inlined
def half_used(matrix: Matrix, tile: int) -> bool:
    return 2 * lanes_used(matrix, tile) <= TILE


@inlined
def prefetch_row(array: Any, at: int | np.int64) -> None:
    for line in range(0, TILE, LINE):
        prefetch(array, at + line)


@inlined
def prefetch_streams(work: Work, row: int) -> None:
    """Prefetch a row of each `Stream`. Kernels with memory bandwidth to spare do this for nearby calls."""
    streams = array_at(work.streams, work.stream_count, STREAM)
    for i in range(len(streams)):
        skipped = work.worker * streams[i].worker_stride - work.sweep_start * streams[i].sweep_stride
        floats = array_at(streams[i].address, 0, np.float32)
        if streams[i].lanes > LINE:
            prefetch_row(floats, skipped + row * TILE)
        else:
            prefetch(floats, skipped + row * TILE)


@inlined
def setting(work: Work, column: int) -> float:
    return array_at(work.settings, column + 1, np.float64)[column]
