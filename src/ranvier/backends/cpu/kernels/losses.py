"""Losses. Outputs are often far narrower than a tile, so they are packed together before a rule sees them."""

import math
from typing import Any

import numpy as np

from ranvier.backends.cpu.kernels import machine
from ranvier.backends.cpu.kernels.frames import DONE, Matrix, Span, Work, block, items, lanes_used, setting
from ranvier.backends.cpu.kernels.simd import TILE, splat, store
from ranvier.jit import inlined
from ranvier.plan.operands import LOSS_SCALE

MAX_BLOCK_ROWS = 256
MAX_TARGETS_PER_OUTPUT = 3
PLANE = MAX_BLOCK_ROWS * TILE
PLANES = PLANE * (1 + MAX_TARGETS_PER_OUTPUT)
ADDRESSES = MAX_TARGETS_PER_OUTPUT + 3


def rule_loss(
    work: Work,
    out: Matrix,
    outputs: Matrix,
    rule: int,
    targets_per_output: int,
    setting_columns: Span,
    order: Span,
    targets: Span,
    weights: Span,
    losses: Span,
    parts: int,
) -> int:
    """Add the block's loss to losses[step, part], and write the gradient of all tiles."""
    samples, wanted = items(order, np.int64)[work.first + work.start :], items(targets, np.float32)
    packed, addresses = machine.on_stack(PLANES, np.float32), machine.on_stack(ADDRESSES, np.int64)
    # The loss and the gradient take the places of the output and the first target.
    for plane in range(targets_per_output + 3):
        addresses[plane] = machine.address_of(packed, plane % (targets_per_output + 1) * PLANE)
    rows, total = work.stop - work.start, 0.0
    for tile in range((out.width + TILE - 1) // TILE):
        values, result, lanes = block(outputs, work, tile), block(out, work, tile), lanes_used(out, tile)
        for row in range(rows):
            at = samples[row] * out.width * targets_per_output + tile * TILE
            _copy(packed, row * lanes, values, row * TILE, lanes)
            for group in range(targets_per_output):
                _copy(packed, (1 + group) * PLANE + row * lanes, wanted, at + group * out.width, lanes)
        machine.call(
            rule, (rows * lanes, machine.address_of(addresses, 0), work.settings, setting_columns.address)
        )
        for row in range(rows):
            weight = _weight(weights, samples[row])
            scale, loss = np.float32(weight * setting(work, LOSS_SCALE)), np.float32(0)
            store(result, row * TILE, splat(0.0))
            for lane in range(lanes):
                loss += packed[np.uint64(row * lanes + lane)]
                result[np.uint64(row * TILE + lane)] = scale * packed[np.uint64(PLANE + row * lanes + lane)]
            total += weight * float(loss)
    items(losses, np.float64)[work.step * parts + work.part] += total
    return DONE


def softmax_loss(
    work: Work,
    out: Matrix,
    outputs: Matrix,
    exponential: int,
    target_columns: Span,
    order: Span,
    targets: Span,
    weights: Span,
    losses: Span,
    parts: int,
) -> int:
    """As `rule_loss`. `exponential` is the compiled rule for exp(x)."""
    samples, wanted = items(order, np.int64)[work.first + work.start :], items(targets, np.float32)
    columns, rows, tiles = (
        items(target_columns, np.int64)[0],
        work.stop - work.start,
        (out.width + TILE - 1) // TILE,
    )
    values, result = block(outputs, work, 0), block(out, work, 0)
    peaks, addresses = machine.on_stack(MAX_BLOCK_ROWS, np.float32), machine.on_stack(2, np.int64)
    for row in range(rows):
        peak = values[row * TILE]
        for unit in range(out.width):
            peak = max(peak, values[_place(outputs, row, unit)])
        peaks[row] = peak
        store(result, (tiles - 1) * out.tile_stride + row * TILE, splat(-np.inf))  # its exponential is zero
        for unit in range(out.width):
            result[_place(out, row, unit)] = values[_place(outputs, row, unit)] - peak
    for tile in range(tiles):
        addresses[0] = addresses[1] = machine.address_of(result, tile * out.tile_stride)
        machine.call(exponential, (rows * TILE, machine.address_of(addresses, 0), 0, 0))
    total = 0.0
    for row in range(rows):
        at, weight, norm = samples[row] * columns, _weight(weights, samples[row]), 0.0
        for unit in range(out.width):
            norm += result[_place(out, row, unit)]
        log_norm, scale = math.log(norm) + peaks[row], weight * setting(work, LOSS_SCALE)
        mass = 1.0 if columns == 1 else _sum(wanted[at : at + columns])
        for unit in range(out.width):
            # A class number is only compared, never used as an index.
            share = np.float32(wanted[at] == unit) if columns == 1 else wanted[at + unit]
            total += weight * share * (log_norm - values[_place(outputs, row, unit)])
            result[_place(out, row, unit)] = scale * (result[_place(out, row, unit)] * (mass / norm) - share)
    items(losses, np.float64)[work.step * parts + work.part] += total
    return DONE


@inlined
def _place(matrix: Matrix, row: int, column: int) -> np.uint64:
    return np.uint64(column // TILE * matrix.tile_stride + row * TILE + column % TILE)


@inlined
def _weight(weights: Span, sample: int) -> float:
    return float(items(weights, np.float32)[sample]) if weights.size else 1.0


@inlined
def _copy(out: Any, out_at: int, source: Any, source_at: int, count: int) -> None:
    for i in range(count):
        out[np.uint64(out_at + i)] = source[np.uint64(source_at + i)]


@inlined
def _sum(values: Any) -> float:
    total = 0.0
    for i in range(len(values)):
        total += values[i]
    return total
