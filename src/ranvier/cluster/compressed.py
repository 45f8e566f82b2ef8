"""Arrays that are compressed to 8 bits per number."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ranvier.cluster.codes import BLOCK, decode_tree, encode_tree
from ranvier.errors import InputError

_PANEL_FLOATS = 2**20


@dataclass(frozen=True, eq=False)
class Compressed:
    """Dynamic-tree `codes`, uint8 in the array's shape, and float32 `scales`.

    There is one scale for each block of 256 numbers, in C order.
    """

    codes: np.ndarray
    scales: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes


def compress(values: ArrayLike) -> Compressed:
    """Compress an array to 8 bits per number.

    Zeros and each block's largest magnitude are kept exactly. A value below 1e-7 times that magnitude becomes
    zero.
    """
    values = floats(values, "the values")
    if not np.isfinite(values).all():
        raise InputError("only numbers that are finite in float32 can be compressed")
    result = Compressed(
        np.empty(values.shape, np.uint8), np.empty(math.ceil(values.size / BLOCK), np.float32)
    )
    encode_tree(result.scales, result.codes.reshape(-1), values.reshape(-1), np.empty(0, np.float32))
    return result


def decompress(compressed: Compressed) -> np.ndarray:
    """Convert the result of `compress` back to a float32 array."""
    return _between(_check_type(compressed), 0, compressed.codes.size).reshape(compressed.shape)


def matmul(left: Compressed, right: Compressed) -> np.ndarray:
    """`decompress(left) @ decompress(right)`, a few rows at a time. It saves memory, not arithmetic."""
    left, right = _check_type(left), _check_type(right)
    if not (len(left.shape) == len(right.shape) == 2 and left.shape[1] == right.shape[0]):
        raise InputError(f"cannot multiply matrices of the shapes {left.shape} and {right.shape}")
    out = np.zeros((left.shape[0], right.shape[1]), np.float32)
    for rows in _panels(left):
        panel = _rows(left, rows)
        for inner in _panels(right):
            out[rows] += panel[:, inner] @ _rows(right, inner)
    return out


def floats(values: ArrayLike, what: str) -> np.ndarray:
    values = np.asarray(values)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{what} must be an array of real numbers, not of {values.dtype}")
    with np.errstate(over="ignore"):
        return np.require(values, np.float32, ["C", "A"])


def _check_type(compressed: Compressed) -> Compressed:
    if not isinstance(compressed, Compressed):
        raise InputError(f"expected what `compress` returns, not {type(compressed).__name__}")
    codes, scales, blocks = compressed.codes, compressed.scales, math.ceil(compressed.codes.size / BLOCK)
    if codes.dtype != np.uint8 or scales.shape != (blocks,):
        raise InputError(f"expected uint8 codes with {blocks} scales, not {codes.dtype} with {scales.shape}")
    return Compressed(np.require(codes, requirements="C"), floats(scales, "the scales"))


def _panels(matrix: Compressed) -> list[slice]:
    rows, step = matrix.shape[0], max(1, _PANEL_FLOATS // max(matrix.shape[1], 1))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def _rows(matrix: Compressed, rows: slice) -> np.ndarray:
    width = matrix.shape[1]
    return _between(matrix, rows.start * width, rows.stop * width).reshape(rows.stop - rows.start, width)


def _between(compressed: Compressed, start: int, stop: int) -> np.ndarray:
    first, skipped = divmod(start, BLOCK)
    codes = compressed.codes.reshape(-1)[start - skipped : stop]
    values = np.empty(len(codes), np.float32)
    decode_tree(values, compressed.scales[first : math.ceil(stop / BLOCK)], codes, False)
    return values[skipped:]
