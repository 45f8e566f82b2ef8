"""What all data looks like to the rest of Ranvier, wherever it is kept."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ranvier.samples import Samples

Kind = Literal["dense", "sparse", "records"]

# Long enough that a read's fixed costs vanish, and short enough to be checked while still in the cache.
BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class Layout:
    """What each row holds."""

    kind: Kind
    features: int  # for records, their length in bytes
    target_columns: int = 0
    weighted: bool = False
    byte_valued: bool = False  # the inputs are stored as uint8, as pixels are

    def __str__(self) -> str:
        unit = "byte-valued features" if self.byte_valued else "features"
        inputs = f"{self.features} {self.kind} {unit}"
        if self.kind == "records":
            inputs = f"{self.features}-byte records"
        return f"{inputs}, {self.target_columns} target columns{' and weights' if self.weighted else ''}"


class Source(ABC):
    """Numbered rows, of which any block can be read on its own, from any thread."""

    name: str
    rows: int
    layout: Layout
    row_bytes: float  # the mean size of a row once it is read
    in_memory: bool = False  # reading all rows at once is affordable, whatever their number
    least_block_rows: int = 1  # shorter blocks cost nearly as much, as within a compressed chunk

    @abstractmethod
    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        """Rows `start` up to `stop`, with every value checked. A bad one raises `InputError`.

        `out` has room for exactly those rows. A source may fill and return any of its arrays.
        """

    def read_targets(self, start: int, stop: int) -> np.ndarray | None:
        return self.read(start, stop).targets

    @abstractmethod
    def place(self, row: int, *, of_target: bool = False) -> str:
        """Where a user finds a row, or its target: the file, and the position in it."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of shapes and of a sample of the contents. Moving or renaming a file does not change it."""

    def rows_in(self, size: float) -> int:
        """How many rows take about `size` bytes once they are read; at least one."""
        return max(1, int(size / self.row_bytes))

    def blocks(self, size: float = BLOCK_BYTES) -> range:
        """The first rows of consecutive blocks of about `size` bytes."""
        return range(0, self.rows, max(self.rows_in(size), self.least_block_rows))


class DerivedSource(Source):
    """The base of sources that wrap another, and are like it unless they say otherwise."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner
        self.name, self.rows, self.layout = inner.name, inner.rows, inner.layout
        self.row_bytes, self.in_memory = inner.row_bytes, inner.in_memory
        self.least_block_rows = inner.least_block_rows

    def place(self, row: int, *, of_target: bool = False) -> str:
        return self.inner.place(row, of_target=of_target)

    @property
    def fingerprint(self) -> str:
        return self.inner.fingerprint


def digest(*parts: object) -> str:
    """A 64-bit hash, in hexadecimal, of values whose `repr` is the same in every process."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()
