"""What all data looks like to the rest of Ranvier, wherever it is kept."""

import copy
import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from ranvier.errors import InputError
from ranvier.plan.samples import Samples
from ranvier.recipe import Filter

# A path, a list of paths, a frame, a SciPy sparse matrix, or anything that NumPy can make an array of.
Data: TypeAlias = Any
Kind = Literal["dense", "sparse", "records"]
Place = Callable[[int], str]  # where a user finds a row
Converter = Callable[[np.ndarray, Place], np.ndarray]

# Long enough that a read's fixed costs vanish, and short enough to be checked while still in the cache.
BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class Layout:
    """What each row holds."""

    kind: Kind
    features: int  # for records, their length in bytes
    target_columns: int = 0
    weighted: bool = False
    drawn: bool = False  # training draws rows by their weights, and then does not weight them
    byte_valued: bool = False  # the inputs are stored as uint8, as pixels are
    # The data states no width, so `features` only reaches its highest index.
    open_ended: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        unit = "byte-valued features" if self.byte_valued else "features"
        inputs = f"{self.features} {self.kind} {unit}"
        if self.kind == "records":
            inputs = f"{self.features}-byte records"
        return f"{inputs}, {self.target_columns} target columns{' and weights' if self.weighted else ''}"


@dataclass(frozen=True, eq=False)
class Blocks:
    """Consecutive ranges of a dataset's slots."""

    edges: np.ndarray  # int64 (blocks + 1,)
    sizes: np.ndarray  # (blocks,), about how many bytes each takes once it is read

    @classmethod
    def even(cls, slots: int, step: int, slot_size: float) -> Self:
        edges = np.append(np.arange(0, slots, step), slots)
        return cls(edges, np.diff(edges) * slot_size)

    def __iter__(self) -> Iterator[range]:
        return (range(start, stop) for start, stop in pairwise(map(int, self.edges)))


class Dataset(ABC):
    """Numbered slots, of which any block can be read on its own, from any thread.

    A slot of a `counted` dataset is one row. Where only decoding or filtering tells how many rows there are,
    a slot is a byte or a record, and holds the rows that begin in it, if any.
    """

    name: str
    rows: int  # an estimate, unless it is `counted`
    layout: Layout
    row_bytes: float  # the mean room that a row needs once it is read
    counted: bool = True
    in_memory: bool = False  # reading all rows at once is affordable, whatever their number
    least_block_rows: int = 1  # shorter blocks cost nearly as much, as within a compressed chunk
    mean_weight: float = 1  # an estimate, if its rows are `drawn`

    @property
    def slots(self) -> int:
        return self.rows

    @property
    def size(self) -> float:
        """About how many bytes all rows take once they are read."""
        return self.rows * self.row_bytes

    @property
    def parts(self) -> Sequence["Dataset"]:
        """A dataset for each file."""
        return [self]

    @abstractmethod
    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        """The rows of slots `start` up to `stop`, with every value checked. A bad one raises `InputError`.

        `out` has room for exactly those rows. A dataset may fill and return any of its arrays.
        """

    def read_targets(self, start: int, stop: int) -> np.ndarray | None:
        """The targets, in float64 if stored that way, since small variations around a large mean need it."""
        return self.read(start, stop).targets

    def read_exactly(self, start: int, stop: int) -> np.ndarray:
        """The dense inputs alone, in float64 if stored that way. Targets are read through this."""
        return np.asarray(self.read(start, stop).inputs)

    @abstractmethod
    def place(self, row: int, *, of_target: bool = False) -> str:
        """Where a user finds a row, or its target: the file and, if rows are counted, the position in it."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of shapes and of a sample of the contents. Moving or renaming a file does not change it."""

    def rows_in(self, size: float) -> int:
        """How many rows take about `size` bytes once they are read; at least one."""
        return max(1, int(size / self.row_bytes))

    def blocks(self, size: float = BLOCK_BYTES) -> Blocks:
        """Blocks of about `size` bytes, or more where that is much cheaper."""
        return Blocks.even(self.rows, max(self.rows_in(size), self.least_block_rows), self.row_bytes)

    def group_start(self, slot: int) -> int:
        """The first slot from this one on where a cut does not separate related rows, such as a game's."""
        return slot

    def filtered(self, rules: Filter) -> "Dataset":
        """This dataset without the positions that the rules drop. Its reader does the random skipping."""
        if rules.rules:
            raise InputError(
                f"filter.{next(iter(rules.rules))} is for chess positions; {self.name} holds none"
            )
        return self


class Wrapper(Dataset):
    """The base of datasets that take their rows from another, and are like it unless they say otherwise."""

    def __init__(self, inner: Dataset) -> None:
        self.inner = inner
        self.name, self.rows, self.layout = inner.name, inner.rows, inner.layout
        self.row_bytes, self.in_memory, self.counted = inner.row_bytes, inner.in_memory, inner.counted
        self.least_block_rows, self.mean_weight = inner.least_block_rows, inner.mean_weight

    def place(self, row: int, *, of_target: bool = False) -> str:
        return self.inner.place(row, of_target=of_target)

    @property
    def fingerprint(self) -> str:
        return self.inner.fingerprint


class DerivedDataset(Wrapper):
    """A wrapper that has the slots of its inner dataset."""

    @property
    def slots(self) -> int:
        return self.inner.slots

    @property
    def parts(self) -> Sequence[Dataset]:
        return [self._over(part) for part in self.inner.parts]

    def blocks(self, size: float = BLOCK_BYTES) -> Blocks:
        growth = self.size / self.inner.size
        blocks = self.inner.blocks(size / growth)
        return Blocks(blocks.edges, blocks.sizes * growth)

    def group_start(self, slot: int) -> int:
        return self.inner.group_start(slot)

    def filtered(self, rules: Filter) -> Dataset:
        return self._over(self.inner.filtered(rules))

    def _over(self, inner: Dataset) -> Dataset:
        """The same treatment of some of the inner dataset's rows."""
        if inner is self.inner:
            return self
        other = copy.copy(self)
        Wrapper.__init__(other, inner)
        other.layout, other.in_memory = self.layout, self.in_memory and inner.in_memory
        if inner.layout.drawn:
            other.layout = replace(self.layout, weighted=True, drawn=True)
        other.row_bytes *= self.row_bytes / self.inner.row_bytes
        return other


class MappedTargets(DerivedDataset):
    """`convert` gets a block's targets, and a function that says where a user finds each of its rows."""

    def __init__(self, inner: Dataset, convert: Converter) -> None:
        super().__init__(inner)
        self._convert = convert

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        return replace(self.inner.read(start, stop, out), targets=self.read_targets(start, stop))

    def read_targets(self, start: int, stop: int) -> np.ndarray:
        targets = np.asarray(self.inner.read_targets(start, stop))
        return self._convert(targets, lambda row: self.place(start + row, of_target=True))


class MappedInputs(DerivedDataset):
    """As `MappedTargets`, for dense inputs."""

    def __init__(self, inner: Dataset, convert: Converter, layout: Layout | None = None) -> None:
        super().__init__(inner)
        self._convert, self.layout = convert, layout or inner.layout

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        samples = self.inner.read(start, stop)
        inputs = self._convert(np.asarray(samples.inputs), lambda row: self.place(start + row))
        return replace(samples, inputs=inputs)

    def read_targets(self, start: int, stop: int) -> np.ndarray | None:
        return self.inner.read_targets(start, stop)


def digest(*parts: object) -> str:
    """A 64-bit hash, in hexadecimal, of values whose `repr` is the same in every process."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def is_path(data: Data) -> bool:
    return isinstance(data, str | os.PathLike)


def list_parts(data: Data) -> list[Data]:
    return list(data) if isinstance(data, list | tuple) and data and all(map(is_path, data)) else [data]


def list_paths(data: Data) -> list[Path]:
    """The paths of the data's files. It is empty if the data is in memory."""
    return [Path(each) for each in list_parts(data) if is_path(each)]
