"""What the readers of all formats share: driving a decoder, and starting to read in the middle of a file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Self

import numpy as np

from ranvier.chess.board import RECORD_BYTES
from ranvier.chess.formats import faults
from ranvier.chess.formats.positions import BATCH, MAX_GAME_POSITIONS, POSITION
from ranvier.data.stored import Bytes
from ranvier.errors import InputError
from ranvier.recipe import Filter

PADDING = 8

_LONGEST_GAME_BYTES = 2**17
_FIRST_SEARCH_BYTES = 2**14


class Reader(ABC):
    """A file of positions. Its slots are its records, or else its bytes."""

    usual_filter: ClassVar[Filter] = Filter()
    unknown: tuple[str, ...] = ()  # the filter's rules that need something which is not recorded
    has_scores = has_results = True
    wanted = "positions"  # what it gives, in words
    slot_bytes: ClassVar[int] = 1
    grain: ClassVar[int] = 1  # a read is cheapest from one multiple of this many slots to another

    def __init__(self, file: Bytes) -> None:
        self.check_length(file)
        self.file, self.slots = file, file.size // self.slot_bytes

    @classmethod
    def check_length(cls, file: Bytes) -> None:
        if extra := file.size % cls.slot_bytes:
            name, start = file.locate(file.size - 1)
            offset = file.size - extra - start
            raise InputError(
                f"{name}, record {offset // cls.slot_bytes} at byte {offset}: the file is truncated; it has "
                f"only {extra} of this record's {cls.slot_bytes} bytes"
            )

    @abstractmethod
    def decode(self, out: np.ndarray, data: np.ndarray, at: int, end: int, /) -> tuple[int, int, int]:
        """Fill `out` with a batch from `data[at:end]`, which `PADDING` bytes follow.

        Returns how many positions it gave, where it stopped, and a fault, which is then at that place.
        """

    def labelled(self, rules: Filter) -> Self:
        """A reader of only those positions that have targets, and whose games the rules keep."""
        return self

    @abstractmethod
    def positions(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Batches of the positions of some slots. The next batch overwrites this one."""

    def place(self, offset: int) -> str:
        name, start = self.file.locate(offset)
        return f"{name}, byte {offset - start}"

    def error(self, offset: int, fault: int) -> InputError:
        return InputError(f"{self.place(offset)}: {faults.CAUSES[fault]}")

    def game_start(self, slot: int) -> int:
        """A game never gains a piece, so a new one has begun where the count rises."""
        stop = min(slot + _LONGEST_GAME_BYTES // self.slot_bytes, self.slots)
        for batch in self.positions(slot, stop):
            pieces = np.bitwise_count(batch["occupied"].view(np.uint64))
            if len(rises := np.flatnonzero(pieces[1:] > pieces[:-1])):
                return int(batch["offset"][rises[0] + 1]) // self.slot_bytes
        return stop if stop == self.slots else slot

    def _bytes(self, start: int, stop: int) -> np.ndarray:
        data = np.empty(stop - start + PADDING, np.uint8)
        self.file.read_into(data[:-PADDING], start)
        data[-PADDING:] = 0
        return data

    def _decode_range(self, data: np.ndarray, offset: int, at: int, end: int) -> Iterator[np.ndarray]:
        """The batches in `data[at:end]`, where `data` is the file's from `offset` on."""
        out = np.empty(BATCH + MAX_GAME_POSITIONS, POSITION)
        while at < end:
            count, at, fault = self.decode(out, data, at, end)
            if fault:
                raise self.error(offset + at, fault)
            out["offset"][:count] += offset
            yield out[:count]


class RecordReader(Reader):
    """For a file of records of one size."""

    slot_bytes = RECORD_BYTES

    def positions(self, start: int, stop: int) -> Iterator[np.ndarray]:
        start, stop = start * self.slot_bytes, stop * self.slot_bytes
        return self._decode_range(self._bytes(start, stop), start, 0, stop - start)

    def place(self, offset: int) -> str:
        name, start = self.file.locate(offset)
        return f"{name}, record {(offset - start) // self.slot_bytes} at byte {offset - start}"


class SeekingReader(Reader):
    """For a file of units (lines, games or chunks) of any length. A unit belongs to its first byte.

    Units are found by their byte patterns, so no index is needed. A read decodes every byte from one unit
    that it finds to another, so damage that hides a unit is still found, by the previous read.
    """

    unit: ClassVar[str]
    longest_unit: ClassVar[int]
    lead: ClassVar[int] = 0  # how many bytes before a unit help to recognise it

    @abstractmethod
    def _find(self, data: np.ndarray, offset: int, first: int) -> int | None:
        """Where in `data`, from `first` on, the first unit begins. None if that takes more data to tell."""

    def _unit_start(self, offset: int) -> int:
        """The first at or after a byte, or the end of the file."""
        if not 0 < offset < self.file.size:
            return offset
        start, length = max(offset - self.lead, 0), _FIRST_SEARCH_BYTES
        while True:
            stop = min(offset + length, self.file.size)
            if (found := self._find(self._bytes(start, stop), start, offset - start)) is not None:
                return start + found
            if stop == self.file.size:
                return stop
            if length > self.longest_unit:
                raise InputError(
                    f"{self.place(offset)}: the file is corrupt: no {self.unit} begins in the next "
                    f"{self.longest_unit:,} bytes"
                )
            length *= 4

    def positions(self, start: int, stop: int) -> Iterator[np.ndarray]:
        start = self._unit_start(start)
        stop = max(start, self._unit_start(stop))
        return self._decode_range(self._bytes(start, stop), start, 0, stop - start)
