"""Kernel calls, and what the scheduler needs to know: the rows they cover and the memory they access."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from ranvier.backends.cpu.kernels.elementwise import MAX_RULE_ARRAYS
from ranvier.backends.cpu.kernels.simd import TILE


def tiles_for(width: int) -> int:
    return -(-width // TILE)


class Array:
    """A plain array that kernels get as a `Span`. It can be pointed at other memory between runs of steps."""

    def __init__(self, data: np.ndarray | None = None) -> None:
        self.span = np.zeros(2, np.int64)
        self.point_at(data)

    def point_at(self, data: np.ndarray | None) -> None:
        self.data = data
        self.span[0], self.span[1] = (0, 0) if data is None else (data.ctypes.data, data.size)


def integers(*numbers: int) -> Array:
    return Array(np.array(numbers, np.int64))


@dataclass(eq=False)
class Extent:
    """A range of at most `limit` rows: of the batch, of a parameter, or the table rows that a batch uses."""

    limit: int
    block_rows: int
    alignment: int
    count: np.ndarray | None  # one int64 that holds the current number; None for the batch
    counted_in: Array | None = None  # the array that `count` lies in, if a kernel writes it
    sweep_blocks: int = 1

    @property
    def sweep_rows(self) -> int:
        return self.sweep_blocks * self.block_rows

    @classmethod
    def fixed(cls, rows: int, block_rows: int) -> "Extent":
        return cls(rows, block_rows, TILE, np.array([rows], np.int64))


@dataclass(eq=False)
class Buffer:
    """A matrix in column tiles. Without `storage`, the scheduler gives it as little memory as possible."""

    extent: Extent
    width: int
    storage: np.ndarray | None = None  # (tiles, rows, TILE)
    group_step: tuple[int, int] = (0, 0)  # the distance between groups of weights, as (tiles, rows)
    row_floats: int = TILE  # the size of one row of a tile; half as much in bf16 or int16

    @property
    def tiles(self) -> int:
        return tiles_for(self.width)


@dataclass(frozen=True)
class Use:
    """How a call accesses an argument. With `own_tile`, it accesses only its own tile of each view."""

    target: Buffer | Array
    writes: bool
    own_tile: bool
    sums: bool = False  # every block of rows adds to the same place

    def clashes(self, other: "Use") -> bool:
        return self.target is other.target and (self.writes or other.writes)


def reads(target: Buffer | None) -> Use | None:
    return Use(target, writes=False, own_tile=True) if target else None


def reads_all(target: Buffer | Array) -> Use:
    return Use(target, writes=False, own_tile=False)


def writes(target: Buffer) -> Use:
    return Use(target, writes=True, own_tile=True)


def writes_all(target: Buffer | Array) -> Use:
    return Use(target, writes=True, own_tile=False)


def sums_into(target: Buffer) -> Use:
    return Use(target, writes=True, own_tile=True, sums=True)


def rule_operands(given: Sequence[Buffer], results: Sequence[Buffer]) -> list[Use]:
    assert len(given) + len(results) <= MAX_RULE_ARRAYS
    return [*(Use(each, writes=False, own_tile=True) for each in given), *map(writes, results)]


class Split(Enum):
    """How a call's work is shared among threads."""

    ROWS = auto()
    COLUMNS = auto()


# An `Array` without a `Use` is one that no kernel writes. A list is passed as a `Span` of matrices.
# None is an omitted argument.
Argument = Use | Array | int | list[Use] | None


@dataclass(eq=False)
class Call:
    kernel: Callable[..., int]
    arguments: list[Argument]
    extent: Extent
    tiles: int = 1
    split: Split | None = None  # None takes the split of its chain, which is by rows by default
    runs: Array | None = None  # if set, it is called per run of equal indices, with that group's weights
    in_place: bool = False  # its result may overwrite an argument that nothing needs afterwards
    also: Sequence[Use] = ()  # what it accesses other than through its arguments
    gathers: Sequence[Sequence[tuple[Buffer, int]]] = ()  # per tile, the concatenated tiles that it reads
    sweeps: bool = False  # every block reads the same tile of a table, so it should stay on that tile
    runs_python: bool = False
    uses: list[Use] = field(init=False)

    def __post_init__(self) -> None:
        self.uses = [*self._uses(), *self.also]
        if self.runs:
            self.uses = [reads_all(self.runs), *map(_in_any_group, self.uses)]

    def _uses(self) -> Iterator[Use]:
        if self.extent.counted_in:
            yield reads_all(self.extent.counted_in)
        for argument in self.arguments:
            if isinstance(argument, Use):
                yield argument
            elif isinstance(argument, list):
                yield from argument


def _in_any_group(use: Use) -> Use:
    has_other_tiles = isinstance(use.target, Buffer) and use.target.group_step[0]
    return replace(use, own_tile=False) if has_other_tiles else use
