"""Encodes, decodes and adds an exchange's numbers on the host. `on_gpu` does the same on a GPU."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ranvier.backends.cpu.memory import aligned_zeros
from ranvier.cluster import codes
from ranvier.cluster.ranks import Round, Rounds

# Contiguous, and either NumPy's or a GPU's. Both have `size`, `shape`, `reshape` and slices of rows.
Array = Any

NONE_SKIPPED = -1
_NO_RESIDUAL = np.empty(0, np.float32)


@dataclass(frozen=True)
class Slot:
    """Flat values, cut into segments of `length`. Each has the same place, `offset`, in its own message."""

    values: Array
    bits: int
    length: int
    offset: int = 0
    residual: Array | None = None

    @property
    def end(self) -> int:
        return self.offset + codes.message_bytes(self.bits, self.length)

    def segment(self, number: int) -> "Slot":
        own = slice(number * self.length, (number + 1) * self.length)
        residual = None if self.residual is None else self.residual[own]
        return Slot(self.values[own], self.bits, self.length, self.offset, residual)


class Codec:
    """Messages are uint8 (segments, bytes)."""

    works_in_background = True

    def zeros(self, shape: tuple[int, ...], dtype: type = np.float32) -> Array:
        size = math.prod(shape)
        return aligned_zeros(-(-size * np.dtype(dtype).itemsize // 4)).view(dtype)[:size].reshape(shape)

    def read(self, array: Array) -> np.ndarray:
        return np.array(array)

    def write(self, array: Array, values: np.ndarray) -> None:
        array[...] = values

    def clear(self, array: Array) -> None:
        array.fill(0)

    def encode(self, messages: Array, slot: Slot, skipped: int = NONE_SKIPPED) -> None:
        residual = _NO_RESIDUAL if slot.residual is None else slot.residual
        codes.encode_segments(slot.bits, messages, slot.offset, slot.length, slot.values, residual, skipped)

    def decode(self, slot: Slot, messages: Array) -> None:
        codes.decode_segments(slot.bits, slot.values, messages, slot.offset, slot.length)

    def add(self, segment: Slot, messages: Array, skipped: int) -> None:
        """Add the messages to one segment, in order."""
        codes.add_messages(segment.bits, segment.values, messages, segment.offset, segment.length, skipped)

    def put_columns(self, matrix: Array, first: int, columns: Array) -> None:
        matrix[:, first : first + columns.shape[1]] = columns

    def take_rows(self, out: Array, table: Array, rows: np.ndarray) -> None:
        np.take(table, rows, axis=0, out=out, mode="clip")  # the usual mode makes a copy

    def put_rows(self, table: Array, rows: np.ndarray, values: Array) -> None:
        table[rows] = values

    def rows_in_use(self, table: Array) -> np.ndarray:
        return np.flatnonzero(table.any(axis=1))

    def travel(
        self, sends: Mapping[int, Array], receives: Mapping[int, Array], room: "BufferPool"
    ) -> Rounds[None]:
        """One round of messages, all of one length."""
        yield Round(sends, receives)

    def settle(self) -> None:
        """Wait until all that was asked for has been done."""


class BufferPool:
    """Memory that one exchange uses again at every step."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self._kept: dict[object, Array] = {}

    def __call__(self, purpose: object, shape: tuple[int, ...], dtype: type = np.float32) -> Array:
        flat = self.kept((purpose, dtype), math.prod(shape), lambda size: self.codec.zeros((size,), dtype))
        return flat.reshape(*shape)

    def kept(self, purpose: object, size: int, make: Callable[[int], Array]) -> Array:
        if purpose not in self._kept or self._kept[purpose].size < size:
            self.codec.settle()  # what is replaced may still be in use
            self._kept[purpose] = make(size + size // 2 * (purpose in self._kept))
        return self._kept[purpose][:size]
