"""Stockfish's compressed blocks: a signature, a count of bytes, and integers in signed LEB128."""

import numpy as np

from ranvier.data.stored import DataFile
from ranvier.errors import InputError
from ranvier.system.jit import compiled

SIGNATURE = b"COMPRESSED_LEB128"
_HEAD_BYTES = len(SIGNATURE) + 4
_LONGEST = 5  # bytes of an int32


def encode_block(values: np.ndarray) -> bytes:
    """Encode a flat array of int16 or int32 as one block."""
    data = np.empty((values.itemsize + 1) * len(values), np.uint8)
    length = _encode(data, values)
    return b"".join((SIGNATURE, length.to_bytes(4, "little"), data[:length].data))


def decode_block(values: np.ndarray, file: DataFile, offset: int) -> int:
    """Fills a flat array from the block at `offset`, and gives the block's length."""
    file.read_into(head := np.empty(_HEAD_BYTES, np.uint8), offset)
    length, start = int.from_bytes(head[-4:].tobytes(), "little"), offset + _HEAD_BYTES
    if not head.tobytes().startswith(SIGNATURE) or length > _LONGEST * len(values):
        raise InputError(
            f"{file.name}, byte {offset}: expected a compressed block of {len(values):,} numbers"
        )
    file.read_into(data := np.empty(length, np.uint8), start)
    count, used = _decode(values, data)
    if (count, used) != (len(values), length):
        raise InputError(
            f"{file.name}, byte {start + used}: the compressed block does not hold exactly "
            f"{len(values):,} numbers that fit {values.dtype.name}; the file is corrupt"
        )
    return _HEAD_BYTES + length


@compiled
def _encode(data: np.ndarray, values: np.ndarray) -> int:
    at = 0
    for each in values:
        value = np.int64(each)
        while not -64 <= value < 64:
            data[at], at, value = value & 127 | 128, at + 1, value >> 7
        data[at], at = value & 127, at + 1
    return at


@compiled
def _decode(values: np.ndarray, data: np.ndarray) -> tuple[int, int]:
    """Returns how many numbers were valid, and how many bytes they took."""
    count = used = shift = 0
    value = np.int64(0)
    for at in range(len(data)):
        value, shift = value | (np.int64(data[at]) & 127) << shift, shift + 7
        if count == len(values) or shift > 7 * _LONGEST:
            break
        if data[at] < 128:
            values[count] = value = value - ((np.int64(data[at]) >> 6) << shift)
            if values[count] != value:
                break
            count, used, value, shift = count + 1, at + 1, np.int64(0), 0
    return count, used
