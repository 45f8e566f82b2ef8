"""IDX, the format of MNIST: two zero bytes, a type, a count of dimensions, their sizes, and the values."""

import gzip
import io
import math
import struct
from contextlib import suppress
from io import BufferedIOBase

import numpy as np

from ranvier.data.matrices import DenseMatrix
from ranvier.data.stored import DataFile, StoredArray
from ranvier.data.temporary import unpack_to_disk
from ranvier.errors import InputError
from ranvier.readers.bundles import Bundle
from ranvier.readers.text import open_bytes

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(head: bytes) -> bool:
    return head.startswith(tuple(bytes([0, 0, code]) for code in _TYPES))


def has_idx_length(file: DataFile) -> bool:
    """Whether it is IDX, and as long as its header says. A gzip file ends with its length modulo 2**32."""
    with suppress(InputError):
        with open_bytes(file) as stream:
            head = stream.read(4 + 4 * 255)
        size = np.array([file.size % 2**32], "<u4")
        if not is_idx(file.head(3)):
            file.read_into(size, file.size - size.nbytes)
        if is_idx(head):
            shape, dtype = _read_header(file.name, header := io.BytesIO(head))
            return (header.tell() + math.prod(shape) * dtype.itemsize) % 2**32 == int(size[0])
    return False


def open_idx(file: DataFile) -> Bundle:
    is_packed = not is_idx(file.head(3))
    with gzip.open(file.path) if is_packed else file.opened() as stream:
        shape, dtype = _read_header(file.name, stream)
        if is_packed:
            array = StoredArray(
                unpack_to_disk(file.name, stream, math.prod(shape) * dtype.itemsize), 0, shape, dtype
            )
        else:
            array = StoredArray(file, stream.tell(), shape, dtype)
    if array.end < array.file.size:
        raise InputError(
            f"{file.name} has extra bytes after its IDX array of shape {shape}, which ends at byte "
            f"{array.end}"
        )
    return {"inputs": lambda: DenseMatrix(file.name, array)}


def _read_header(name: str, stream: BufferedIOBase) -> tuple[tuple[int, ...], np.dtype]:
    try:
        code, dimensions = struct.unpack("2xBB", stream.read(4))
        return struct.unpack(f">{dimensions}I", stream.read(4 * dimensions)), np.dtype(_TYPES[code])
    except struct.error:
        raise InputError(f"{name} is truncated: it ends in the middle of its IDX header") from None
