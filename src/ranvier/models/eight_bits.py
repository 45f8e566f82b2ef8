"""A matrix in 8 bits: each row is whole numbers up to ±127, times a power of two of its own."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_EXPONENTS = "/exponents"  # no layer's name has a slash


def round_rows(matrix: np.ndarray) -> np.ndarray:
    return _unpack(*_pack(matrix))


def pack_tensors(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Pack into 8 bits those matrices that lose no precision by it."""
    packed = dict(tensors)
    for name, tensor in tensors.items():
        is_matrix = isinstance(tensor, np.ndarray) and tensor.ndim == 2
        if is_matrix and np.array_equal(_unpack(*(parts := _pack(tensor))), tensor):
            packed[name], packed[name + _EXPONENTS] = parts
    return packed


def unpack_tensors(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors that do not fit each other stay as they are, and the model's recipe then refuses them."""
    unpacked = dict(tensors)
    for name, tensor in tensors.items():
        exponents = tensors.get(name + _EXPONENTS)
        if exponents is not None and tensor.dtype == exponents.dtype == np.int8:  # noqa: SIM102
            if tensor.ndim == 2 and exponents.shape == tensor.shape[:1]:
                unpacked[name] = _unpack(tensor, unpacked.pop(name + _EXPONENTS))
    return unpacked


def _pack(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    largest = np.maximum.reduce(np.abs(matrix, order="F"), axis=1)  # in this order short rows are quick
    exponents = np.frexp(largest / np.float32(127.25))[1].clip(-100, 120).astype(np.int8)
    return np.rint(matrix * _raise_two(-exponents)).astype(np.int8), exponents


def _unpack(numbers: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(numbers * _raise_two(exponents))


def _raise_two(exponents: np.ndarray) -> np.ndarray:
    return np.asarray(np.ldexp(np.float32(1), exponents)[:, np.newaxis])
