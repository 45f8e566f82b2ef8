"""Kernels that hand matrices to Python, and take them back, as plain arrays."""

import numpy as np

from ranvier.backends.cpu.kernels import machine
from ranvier.backends.cpu.kernels.frames import (
    DONE,
    Matrix,
    Span,
    Work,
    block,
    items,
    lanes_used,
    prefetch_row,
    setting,
)
from ranvier.backends.cpu.kernels.simd import TILE, load, splat, store

ALWAYS = -1  # in place of the column of a setting that says when
AHEAD = 6  # rows. A tile's lie too far apart in a plain array for the processor to see them coming


def store_plain(
    work: Work, plain: Span, source: Matrix, row_stride: int, column_stride: int, when: int
) -> int:
    if when != ALWAYS and not setting(work, when):
        return DONE
    result, values, lanes = (
        items(plain, np.float32),
        block(source, work, work.tile),
        lanes_used(source, work.tile),
    )
    for row in range(work.stop - work.start):
        at = (work.start + row) * row_stride + work.tile * TILE * column_stride
        if lanes == TILE and column_stride == 1:
            prefetch_row(result, at + AHEAD * row_stride)
            store(result, at, load(values, row * TILE))
        else:
            for lane in range(lanes):
                result[np.uint64(at + lane * column_stride)] = values[np.uint64(row * TILE + lane)]
    return DONE


def load_plain(work: Work, out: Matrix, plain: Span, row_stride: int, column_stride: int) -> int:
    result, values, lanes = block(out, work, work.tile), items(plain, np.float32), lanes_used(out, work.tile)
    for row in range(work.stop - work.start):
        at = (work.start + row) * row_stride + work.tile * TILE * column_stride
        if lanes == TILE and column_stride == 1:
            prefetch_row(values, at + AHEAD * row_stride)
            store(result, row * TILE, load(values, at))
        else:
            store(result, row * TILE, splat(0.0))
            for lane in range(lanes):
                result[np.uint64(row * TILE + lane)] = values[np.uint64(at + lane * column_stride)]
    return DONE


def call_host(work: Work, function: int, when: int) -> int:
    if when != ALWAYS and not setting(work, when):
        return DONE
    return machine.call(function, (work.settings, work.batch_rows))
