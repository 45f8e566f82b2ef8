"""Kernels that turn float32 into 32, 16 or 8 bits and back.

In 8 bits, a block's largest value is its scale.
"""

from typing import Any

import numpy as np

from ranvier.backends.cpu.kernels import machine
from ranvier.backends.cpu.kernels.simd import LINE, prefetch
from ranvier.cluster.tree import LAST_MIDPOINT, WIDTH, store_codes, store_values
from ranvier.system.jit import compiled, inlined

BLOCK = 256
_MAGNITUDE, _INFINITY = np.int32(0x7FFFFFFF), np.int32(0x7F800000)
_FLUSH = machine.FLUSH_DENORMALS


def message_bytes(bits: int, count: int) -> int:
    """In 8 bits, the scales come first. A message fills whole words."""
    return 4 * (-(-count * bits // 32) + (-(-count // BLOCK) if bits == 8 else 0))


@inlined
def _keep_denormals() -> Any:
    """A step's threads flush them and others do not, and a result must not depend on which thread ran."""
    mode = machine.float_mode()
    machine.set_float_mode(mode & ~_FLUSH)
    return mode


@inlined
def _prefetch_next_block(values: Any, at: int) -> None:
    """Prefetch, so that memory is busy during the arithmetic and the core does not wait for a block."""
    for line in range(0, WIDTH, LINE):
        prefetch(values, at + BLOCK + line)


@inlined
def _encode_block(codes: Any, values: Any, given: Any) -> Any:
    words, largest = machine.array_at(machine.address_of(values, 0), len(values), np.int32), np.int32(0)
    for i in range(len(words)):  # as integers, so that a NaN becomes the scale and is not lost
        largest = max(largest, np.int32(words[i] & _MAGNITUDE))
    scale, whole = np.int32(largest).view(np.float32), len(values) // WIDTH * WIDTH
    shift = np.float32(2.0**-32 if scale > 1 else 2.0**32)  # or an extreme scale has no reciprocal
    factor = np.float32(LAST_MIDPOINT) / (scale * shift) if largest else np.float32(0)
    for at in range(0, whole, WIDTH):
        _prefetch_next_block(values, at)
        _prefetch_next_block(given, at)
        store_codes(codes, values, at, WIDTH, shift, factor)
    for at in range(whole, len(values)):
        store_codes(codes, values, at, 1, shift, factor)
    return scale


@inlined
def _decode_block(values: Any, codes: Any, scale: Any, adding: bool) -> None:
    whole = len(values) // WIDTH * WIDTH
    for at in range(0, whole, WIDTH):
        _prefetch_next_block(values, at + BLOCK)
        store_values(values, codes, at, WIDTH, scale, adding)
    for at in range(whole, len(values)):
        store_values(values, codes, at, 1, scale, adding)


@compiled
def encode_tree(scales: np.ndarray, codes: np.ndarray, values: np.ndarray, residual: np.ndarray) -> None:
    for block in range(len(scales)):
        start, stop = block * BLOCK, (block + 1) * BLOCK
        given, owed, own = values[start:stop], residual[start:stop], codes[start:stop]
        for i in range(len(owed)):
            owed[i] += given[i]
        scales[block] = _encode_block(own, owed if len(owed) else given, given)
        _decode_block(owed, own, -scales[block], len(owed) > 0)


@compiled
def decode_tree(values: np.ndarray, scales: np.ndarray, codes: np.ndarray, adding: bool) -> None:
    for block in range(len(scales)):
        start, stop = block * BLOCK, (block + 1) * BLOCK
        _decode_block(values[start:stop], codes[start:stop], scales[block], adding)


@compiled
def encode(bits: int, message: np.ndarray, room: int, values: np.ndarray, residual: np.ndarray) -> None:
    """Write up to `room` values. In 8 bits a `residual` that is not empty is added, and gets the error."""
    mode, count = _keep_denormals(), len(values)
    if bits == 8:
        scales = message[: 4 * ((count + BLOCK - 1) // BLOCK)].view(np.float32)
        encode_tree(scales, message[4 * ((room + BLOCK - 1) // BLOCK) :], values, residual)
    elif bits == 16:
        halves, words = message[: 2 * count].view(np.uint16), values.view(np.uint32)
        for i in range(count):  # to the nearest, with ties to even
            rounded = np.uint32(words[i] + np.uint32(0x7FFF) + (words[i] >> np.uint32(16) & np.uint32(1)))
            halves[i] = np.uint32(0x7FC0) if words[i] & _MAGNITUDE > _INFINITY else rounded >> np.uint32(16)
    else:
        floats = message[: 4 * count].view(np.float32)
        for i in range(count):
            floats[i] = values[i]
    machine.set_float_mode(mode)


@compiled
def decode(bits: int, values: np.ndarray, message: np.ndarray, room: int, adding: bool) -> None:
    mode, count = _keep_denormals(), len(values)
    if bits == 8:
        scales = message[: 4 * ((count + BLOCK - 1) // BLOCK)].view(np.float32)
        decode_tree(values, scales, message[4 * ((room + BLOCK - 1) // BLOCK) :], adding)
    elif bits == 16:
        halves = message[: 2 * count].view(np.uint16)
        for i in range(count):
            value = np.uint32(np.uint32(halves[i]) << np.uint32(16)).view(np.float32)
            values[i] = values[i] + value if adding else value
    else:
        floats = message[: 4 * count].view(np.float32)
        for i in range(count):
            values[i] = values[i] + floats[i] if adding else floats[i]
    machine.set_float_mode(mode)


@compiled
def encode_segments(
    bits: int,
    messages: np.ndarray,
    offset: int,
    length: int,
    values: np.ndarray,
    residual: np.ndarray,
    skipped: int,
) -> None:
    """Segment `i`, of `length` values or what is left, goes to `messages[i, offset:]`."""
    for i in range(len(messages)):
        if i != skipped:
            start, stop = i * length, (i + 1) * length
            encode(bits, messages[i, offset:], length, values[start:stop], residual[start:stop])


@compiled
def decode_segments(bits: int, values: np.ndarray, messages: np.ndarray, offset: int, length: int) -> None:
    for i in range(len(messages)):
        decode(bits, values[i * length : (i + 1) * length], messages[i, offset:], length, bits < 0)


@compiled
def add_messages(
    bits: int, values: np.ndarray, messages: np.ndarray, offset: int, length: int, skipped: int
) -> None:
    """Add all but one of the messages to one segment, in order."""
    for i in range(len(messages)):
        if i != skipped:
            decode(bits, values, messages[i, offset:], length, bits > 0)
