"""Kernels that copy values or work on them element by element."""

import numpy as np

from ranvier.backends.cpu.kernels import machine
from ranvier.backends.cpu.kernels.frames import (
    DONE,
    MATRIX,
    Matrix,
    Span,
    Work,
    block,
    given_place,
    items,
    lanes_used,
    setting,
    whole,
)
from ranvier.backends.cpu.kernels.simd import (
    LINE,
    TILE,
    fma,
    keep_lanes,
    load,
    prefetch,
    splat,
    store,
    sum_of_lanes,
)
from ranvier.plan.operands import STEP
from ranvier.system.jit import inlined

MAX_RULE_ARRAYS = 32  # arguments and results together
BLOCK, WHOLE, OWN_PART = range(3)


def load_inputs(work: Work, out: Matrix, inputs: Span, order: Span, scale: Span, non_finite: Span) -> int:
    """Gather and scale the block's dense inputs, in all tiles. Set `non_finite` on a NaN or infinity."""
    source, samples = items(inputs, np.float32), items(order, np.int64)[work.first :]
    result, factor = block(out, work, 0), items(scale, np.float32)[0]
    full_tiles, zeros = out.width // TILE, splat(0.0)
    for row in range(work.start, work.stop):
        at, out_at = samples[row] * out.width, (row - work.start) * TILE
        upcoming = samples[min(row + 2, len(samples) - 1)] * out.width
        prefetch(source, upcoming + out.width - 1)
        for tile in range(full_tiles):
            for line in range(0, TILE, LINE):
                prefetch(source, upcoming + tile * TILE + line)
            values = load(source, at + tile * TILE) * splat(factor)
            store(result, out_at + tile * out.tile_stride, values)
            zeros = fma(values, splat(0.0), zeros)
        if out.width % TILE:
            at, out_at = at + full_tiles * TILE, out_at + full_tiles * out.tile_stride
            store(result, out_at, splat(0.0))
            for lane in range(out.width % TILE):
                result[np.uint64(out_at + lane)] = source[np.uint64(at + lane)] * factor
            zeros = fma(load(result, out_at), splat(0.0), zeros)
    if sum_of_lanes(zeros) != 0:
        items(non_finite, np.uint8)[0] = 1
    return DONE


def load_targets(work: Work, out: Matrix, targets: Span, order: Span, target_columns: Span) -> int:
    """Gather the block's targets. One target for several columns is a class number, and is made one-hot."""
    source, samples = items(targets, np.float32), items(order, np.int64)[work.first :]
    result, columns = block(out, work, work.tile), items(target_columns, np.int64)[0]
    for row in range(work.start, work.stop):
        at, given = (row - work.start) * TILE, source[samples[row] * columns :]
        store(result, at, splat(0.0))
        for lane in range(lanes_used(out, work.tile)):
            column = work.tile * TILE + lane
            result[at + lane] = given[column] if columns == out.width else np.float32(given[0] == column)
    return DONE


def store_outputs(work: Work, outputs: Span, source: Matrix, places: Span, non_finite: Span) -> int:
    """Copy a tile to a row-major array. Set `non_finite` on a NaN or infinity."""
    result, values, zeros = items(outputs, np.float32), block(source, work, work.tile), splat(0.0)
    for row in range(work.stop - work.start):
        zeros = fma(load(values, row * TILE), splat(0.0), zeros)
        at = (work.first + given_place(work, places, work.start + row)) * source.width + work.tile * TILE
        for lane in range(lanes_used(source, work.tile)):
            result[np.uint64(at + lane)] = values[np.uint64(row * TILE + lane)]
    if sum_of_lanes(zeros) != 0:
        items(non_finite, np.uint8)[0] = 1
    return DONE


def apply_rule(work: Work, rule: int, matrices: Span, first_result: int, setting_columns: Span) -> int:
    """Run a compiled rule on its argument matrices, which are followed by its result matrices."""
    operands, addresses = items(matrices, MATRIX), machine.on_stack(MAX_RULE_ARRAYS, np.int64)
    for i in range(len(operands)):
        addresses[i] = machine.address_of(block(operands[i], work, work.tile), 0)
    count = (work.stop - work.start) * TILE
    machine.call(rule, (count, machine.address_of(addresses, 0), work.settings, setting_columns.address))
    lanes = lanes_used(operands[first_result], work.tile)
    if lanes < TILE:
        result = block(operands[first_result], work, work.tile)
        for at in range(0, count, TILE):
            store(result, at, keep_lanes(load(result, at), lanes, 0.0))
    return DONE


def add_shared(work: Work, out: Matrix, own: Matrix, shared: Matrix, rows: Span, columns: Span) -> int:
    """out = own + the cell of `shared` at the row's offset plus the column's. Padding has the offset -1."""
    result, given = block(out, work, work.tile), block(own, work, work.tile)
    cells, offsets = whole(shared, work, 0), items(columns, np.int64)[work.tile * TILE :]
    for row in range(work.start, work.stop):
        at, first = (row - work.start) * TILE, items(rows, np.int64)[row]
        for lane in range(TILE):
            offset = offsets[lane]
            result[at + lane] = given[at + lane] + cells[np.uint64(first + offset)] if offset >= 0 else 0
    return DONE


def apply_formula(
    work: Work,
    loop: int,
    matrices: Span,
    places: Span,
    count: int,
    width: int,
    views: int,
    setting_columns: Span,
) -> int:
    """Run a compiled formula on this tile of each of one or two views.

    For each tile, `places` lists `count` addresses, each as a matrix, its tile, and BLOCK, WHOLE or OWN_PART.
    """
    operands, addresses = items(matrices, MATRIX), machine.on_stack(MAX_RULE_ARRAYS, np.int64)
    listed, tile = items(places, np.uint64), work.tile
    for _ in range(views):
        for i in range(count):
            at = np.uint64(3 * (tile * count + i))
            matrix, own, getter = operands[listed[at]], listed[at + np.uint64(1)], listed[at + np.uint64(2)]
            skipped = work.start * matrix.row_stride + work.run_offset if getter == BLOCK else 0
            skipped += work.part * matrix.part_stride if getter == OWN_PART else 0
            addresses[i] = machine.address_of(whole(matrix, work, own), skipped)
        table, lanes = machine.address_of(addresses, 0), width - tile * TILE
        machine.call(
            loop, ((work.stop - work.start) * TILE, table, work.settings, setting_columns.address, lanes)
        )
        tile += width // (2 * TILE)  # the same tile of the second view
    return DONE


def fill_noise(work: Work, out: Matrix, key: int, first_row: int, places: Span) -> int:
    result = block(out, work, work.tile)
    for row in range(work.start, work.stop):
        own_key = row_key(work, key, first_row, given_place(work, places, row))
        for lane in range(TILE):
            result[np.uint64((row - work.start) * TILE + lane)] = noise(own_key, work.tile * TILE + lane)
    return DONE


@inlined
def row_key(work: Work, key: int, first_row: int, row: int) -> np.uint32:
    """Hash the key, the step and the row. Unless negative, `first_row` is the setting with a row offset."""
    first = np.int64(setting(work, first_row)) if first_row >= 0 else 0
    return mix(np.uint32(mix(np.uint32(key + np.int64(setting(work, STEP)))) ^ (first + row)))


@inlined
def noise(key: np.uint32, column: int) -> np.float32:
    return np.float32(np.int32(mix(np.uint32(key + column * 0x9E3779B9)) >> 8)) * np.float32(2**-24)


@inlined
def mix(bits: np.uint32) -> np.uint32:
    bits = np.uint32((bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32((bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ (bits >> np.uint32(16)))


def clear(work: Work, out: Matrix) -> int:
    result = block(out, work, work.tile)
    for row in range(work.stop - work.start):
        store(result, row * TILE, splat(0.0))
    return DONE


def copy_columns(
    work: Work, out: Matrix, out_start: int, source: Matrix, source_start: int, width: int
) -> int:
    """Copy `width` columns from `source_start` to `out_start`, but only those in this tile of `out`."""
    result, rows = block(out, work, work.tile), work.stop - work.start
    column, end = max(out_start, work.tile * TILE), min(out_start + width, (work.tile + 1) * TILE)
    while column < end:
        origin = column - out_start + source_start
        values, count = block(source, work, origin // TILE), min(end - column, TILE - origin % TILE)
        for at in range(0, rows * TILE, TILE):
            if count == TILE:
                store(result, at, load(values, at))
            else:
                for lane in range(count):
                    result[np.uint64(at + column % TILE + lane)] = values[
                        np.uint64(at + origin % TILE + lane)
                    ]
        column += count
    return DONE


def transpose_rows(work: Work, out: Matrix, source: Matrix, columns: int) -> int:
    """Read each row of `source` as a matrix with `columns` columns, and write its transpose."""
    result, end = block(out, work, work.tile), (work.stop - work.start) * TILE
    for at in range(0, end if lanes_used(out, work.tile) < TILE else 0, TILE):
        store(result, at, splat(0.0))
    for lane in range(lanes_used(out, work.tile)):
        column, row = divmod(work.tile * TILE + lane, out.width // columns)
        origin = row * columns + column
        values = block(source, work, origin // TILE)
        for at in range(0, end, TILE):
            result[np.uint64(at + lane)] = values[np.uint64(at + origin % TILE)]
    return DONE


def drain_gradient(work: Work, out: Matrix, gradient: Matrix) -> int:
    """Sum a gradient's parts in a fixed order, and leave them zero for the next step."""
    result, parts = block(out, work, work.tile), block(gradient, work, work.tile)
    for at in range(0, (work.stop - work.start) * TILE, TILE):
        total = splat(0.0)
        for part in range(gradient.parts):
            total += load(parts, part * gradient.part_stride + at)
            store(parts, part * gradient.part_stride + at, splat(0.0))
        store(result, at, total)
    return DONE


def fill_factors(work: Work, out: Matrix, rows: Span, columns: Span, touched: Span) -> int:
    """out[slot] = rows[touched[slot]] * columns. `columns` fills whole tiles. `touched` may be left out."""
    result, by_row, row_of = block(out, work, work.tile), items(rows, np.float32), items(touched, np.uint32)
    by_column = load(items(columns, np.float32), work.tile * TILE)
    for slot in range(work.start, work.stop):
        row = np.int64(row_of[slot]) if touched.size else slot
        store(result, (slot - work.start) * TILE, by_column * splat(by_row[row]))
    return DONE
