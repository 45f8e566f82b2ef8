"""Loss kernels. Outputs are often much narrower than a tile, so rows are packed together for a rule."""

import math
from typing import Any

import numpy as np

from ranvier.backends.cpu.kernels import machine
from ranvier.backends.cpu.kernels.frames import (
    DONE,
    MAX_BLOCK_ROWS,
    Matrix,
    Span,
    Work,
    block,
    cell_at,
    items,
    lanes_used,
    setting,
)
from ranvier.backends.cpu.kernels.simd import (
    LINE,
    TILE,
    keep_lanes,
    largest_lane,
    load,
    prefetch,
    splat,
    store,
    sum_of_lanes,
)
from ranvier.plan.operands import LOSS_SCALE
from ranvier.system.jit import inlined

MAX_TARGETS_PER_OUTPUT = 3
PACKED_ROWS = 32
PLANE = PACKED_ROWS * TILE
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
    total, scale, columns = 0.0, setting(work, LOSS_SCALE), out.width * targets_per_output
    _prefetch_next_block(work, order, targets, weights, columns)
    for first in range(0, work.stop - work.start, PACKED_ROWS):
        rows, own = min(PACKED_ROWS, work.stop - work.start - first), samples[first:]
        for tile in range((out.width + TILE - 1) // TILE):
            values, result = (
                block(outputs, work, tile)[first * TILE :],
                block(out, work, tile)[first * TILE :],
            )
            lanes = lanes_used(out, tile)
            for row in range(rows):
                at = own[row] * columns + tile * TILE
                _copy(packed, row * lanes, values, row * TILE, lanes)
                for group in range(targets_per_output):
                    _copy(packed, (1 + group) * PLANE + row * lanes, wanted, at + group * out.width, lanes)
            arguments = rows * lanes, machine.address_of(addresses, 0), work.settings, setting_columns.address
            machine.call(rule, arguments)
            for row in range(rows):
                weight = _weight(weights, own[row])
                if lanes == 1:  # the padding is zero already; writing it would touch three more cache lines
                    result[np.uint64(row * TILE)] = packed[np.uint64(PLANE + row)] * np.float32(
                        weight * scale
                    )
                    total += weight * packed[np.uint64(row)]
                    continue
                derivatives = load(packed, PLANE + row * lanes) * splat(weight * scale)
                store(result, row * TILE, keep_lanes(derivatives, lanes, 0.0))
                total += weight * sum_of_lanes(keep_lanes(load(packed, row * lanes), lanes, 0.0))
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
    """Add the block's softmax cross-entropy to losses[step, part], and write the gradient of all tiles.

    `exponential` is the address of the compiled rule for exp(x).
    """
    samples, wanted = items(order, np.int64)[work.first + work.start :], items(targets, np.float32)
    columns, rows = items(target_columns, np.int64)[0], work.stop - work.start
    tiles, values, result = (out.width + TILE - 1) // TILE, block(outputs, work, 0), block(out, work, 0)
    peaks, addresses = machine.on_stack(MAX_BLOCK_ROWS, np.float32), machine.on_stack(2, np.int64)
    _prefetch_next_block(work, order, targets, weights, columns)
    for row in range(rows):
        peak = np.float32(-np.inf)
        for tile in range(tiles):
            peak = max(peak, largest_lane(_logits(outputs, values, row, tile)))
        for tile in range(tiles):
            store(
                result,
                tile * out.tile_stride + row * TILE,
                _logits(outputs, values, row, tile) + splat(-peak),
            )
        peaks[row] = peak
    for tile in range(tiles):
        addresses[0] = addresses[1] = machine.address_of(result, tile * out.tile_stride)
        machine.call(exponential, (rows * TILE, machine.address_of(addresses, 0), 0, 0))
    total = 0.0
    for row in range(rows):
        at, weight, norm = samples[row] * columns, _weight(weights, samples[row]), 0.0
        for tile in range(tiles):
            norm += sum_of_lanes(load(result, tile * out.tile_stride + row * TILE))
        log_norm, scale = math.log(norm) + peaks[row], weight * setting(work, LOSS_SCALE)
        mass = 1.0 if columns == 1 else _sum(wanted[at : at + columns])
        for place in range(row * TILE, tiles * out.tile_stride, out.tile_stride):
            store(result, place, load(result, place) * splat(scale * mass / norm))
        # A class number is clamped, so that even a wrong one stays in bounds.
        first = int(min(wanted[at], out.width - 1)) if columns == 1 and wanted[at] > 0 else 0
        for unit in range(first, first + columns):
            share = np.float32(wanted[at] == unit) if columns == 1 else wanted[at + unit]
            total += weight * share * (log_norm - values[cell_at(outputs, row, unit)])
            result[cell_at(out, row, unit)] -= scale * share
    items(losses, np.float64)[work.step * parts + work.part] += total
    return DONE


def load_shares(work: Work, out: Matrix, order: Span, weights: Span) -> int:
    samples, result = items(order, np.int64)[work.first + work.start :], block(out, work, 0)
    for row in range(work.stop - work.start):
        share = splat(_weight(weights, samples[row]) * setting(work, LOSS_SCALE))
        store(result, row * TILE, keep_lanes(share, 1, 0.0))
    return DONE


@inlined
def _logits(outputs: Matrix, values: Any, row: int, tile: int) -> Any:
    """A row of one tile. Its unused lanes hold minus infinity, whose exponential is zero."""
    return keep_lanes(
        load(values, tile * outputs.tile_stride + row * TILE), lanes_used(outputs, tile), -np.inf
    )


@inlined
def _prefetch_next_block(work: Work, order: Span, targets: Span, weights: Span, columns: int) -> None:
    samples, wanted = items(order, np.int64)[work.first :], items(targets, np.float32)
    for row in range(work.stop, min(2 * work.stop - work.start, len(samples))):
        prefetch(wanted, samples[row] * columns)
        prefetch(wanted, samples[row] * columns + min(columns - 1, LINE))
        if weights.size:
            prefetch(items(weights, np.float32), samples[row])


@inlined
def _weight(weights: Span, sample: int) -> float:
    return float(items(weights, np.float32)[sample]) if weights.size else 1.0


@inlined
def _copy(out: Any, out_at: int, source: Any, source_at: int, count: int) -> None:
    if count == 1:  # as in chess, where setting up the loop would be most of the work
        out[np.uint64(out_at)] = source[np.uint64(source_at)]
        return
    for i in range(count):
        out[np.uint64(out_at + i)] = source[np.uint64(source_at + i)]


@inlined
def _sum(values: Any) -> float:
    total = 0.0
    for i in range(len(values)):
        total += values[i]
    return total
