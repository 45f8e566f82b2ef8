"""Tensors in tiled layout, and the allocation of memory for a schedule's buffers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ranvier.backends.cpu.calls import Buffer, Call, Use, tiles_for
from ranvier.backends.cpu.kernels.frames import CACHED_FLOATS, MATRIX, PERIOD_BITS, STREAM
from ranvier.backends.cpu.kernels.simd import LINE, ROWS, TILE
from ranvier.backends.cpu.stages import Chain, Job

HUGE_PAGE_FLOATS = 2**19


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def aligned_zeros(floats: int) -> np.ndarray:
    """Allocate aligned float32 zeros.

    NumPy asks for huge pages from 4 MB up, so an array big enough to strain the TLB gets at least that much.
    """
    large = floats >= HUGE_PAGE_FLOATS // 4
    alignment = HUGE_PAGE_FLOATS if large else TILE
    memory = np.zeros(round_up(floats, alignment) + alignment, np.float32)
    return memory[-memory.ctypes.data // 4 % alignment :][:floats]


def _pad_rows(rows: int, unit: int) -> int:
    # An odd number, so that one row's tiles fall in different cache sets.
    return round_up(rows, unit) + 1


class TiledTensor:
    """A parameter or an optimiser's moment, stored in column tiles.

    A narrow layer's tensor is `transposed`, so that SIMD vectors run along the inputs. Each of the `groups`
    of units is laid out like a separate layer.
    """

    def __init__(self, shape: tuple[int, ...], transposed: bool = False, groups: int = 1) -> None:
        self._shape, self.transposed = shape, transposed
        plain = shape if len(shape) == 2 else (1, *shape)
        self.rows, columns = plain[::-1] if transposed else plain
        self.group_width = columns if transposed else columns // groups
        self.width = (columns // self.group_width - 1) * round_up(self.group_width, TILE) + self.group_width
        step = (0, self.rows // groups) if transposed else (tiles_for(self.group_width), 0)
        self.group_step = step if groups > 1 else (0, 0)
        padded = (tiles_for(self.width), _pad_rows(self.rows, TILE), TILE)
        self.storage = aligned_zeros(padded[0] * padded[1] * TILE).reshape(padded)

    def write(self, tensor: np.ndarray) -> None:
        for tile, columns in self._pairs(tensor):
            tile[...] = columns

    def read(self) -> np.ndarray:
        tensor = np.empty(self._shape, np.float32)
        for tile, columns in self._pairs(tensor):
            columns[...] = tile
        return tensor

    def find_offsets_in(self, shared: "TiledTensor") -> tuple[np.ndarray, np.ndarray]:
        """Return offsets into `shared`, a narrower tensor that repeats along the units.

        There is one offset for each stored row and one for each stored column. Their sum locates an element.
        """
        group, place = np.divmod(np.arange(len(self.storage) * TILE), round_up(self.group_width, TILE))
        rows, columns = np.arange(self.rows), group * self.group_width + place
        inputs, units = (columns, rows) if self.transposed else (rows, columns)
        units = units % shared._shape[-1]
        down, across = (units, inputs) if shared.transposed else (inputs, units)
        offsets = down * TILE, across // TILE * shared.storage[0].size + across % TILE
        rows, columns = offsets if shared.transposed == self.transposed else offsets[::-1]
        return rows, np.where(place < self.group_width, columns, -1)

    def _pairs(self, tensor: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        plain = np.atleast_2d(tensor.T if self.transposed else tensor)
        groups = np.hsplit(plain, plain.shape[1] // self.group_width)
        runs = [group[:, at : at + TILE] for group in groups for at in range(0, self.group_width, TILE)]
        return [
            (tile[: self.rows, : run.shape[1]], run) for tile, run in zip(self.storage, runs, strict=True)
        ]


@dataclass(frozen=True)
class _Shape:
    """How much of a buffer is held at once."""

    rows: int
    tiles: int
    period: int
    held: Literal["block", "sweep", "all"]
    workers: int
    parts: int
    row_floats: int = TILE

    @property
    def floats(self) -> int:
        return self.rows * self.tiles * self.row_floats


@dataclass(frozen=True)
class _Visit:
    stage: int
    job: Job
    chain: Chain
    call: Call
    use: Use


class Placement:
    """Gives every buffer of a schedule its memory, and the `Matrix` record that kernels know it by."""

    def __init__(self, stages: list[list[Job]], workers: int, partials: int) -> None:
        visits: dict[Buffer, list[_Visit]] = defaultdict(list)
        for stage, job in ((number, job) for number, jobs in enumerate(stages) for job in jobs):
            for chain in job.chains:
                for call in chain.calls:
                    for use in call.uses:
                        if isinstance(use.target, Buffer):
                            visits[use.target].append(_Visit(stage, job, chain, call, use))
        shapes = {
            each: _shape(each, visits[each], workers, partials) for each in visits if each.storage is None
        }
        offsets: dict[Buffer, int] = {}
        end = 0
        for buffer, shape in shapes.items():
            spent = [
                other for other in _spent_arguments(visits[buffer][0], visits) if shapes.get(other) == shape
            ]
            offsets[buffer] = offsets[spent[0]] if spent else end
            end += 0 if spent else round_up(shape.floats * shape.workers * shape.parts, 2 * LINE)
        self._memory = aligned_zeros(end)
        self.matrices = {buffer: _get_storage(buffer) for buffer in visits if buffer.storage is not None}
        for buffer, shape in shapes.items():
            self.matrices[buffer] = _place_matrix(
                buffer, shape, self._memory.ctypes.data + 4 * offsets[buffer]
            )

    def streams(self, turns: list[tuple[Call, int]]) -> np.ndarray:
        """List the tiles to prefetch: those that the calls visit row by row, in buffers too big to cache."""
        streams = set()
        for call, turn in turns:
            for buffer, tile in _tiles_visited(call, turn):
                matrix = self.matrices[buffer][0]
                is_large = (matrix["worker_stride"] or matrix["size"]) >= CACHED_FLOATS
                if (
                    buffer.extent is call.extent
                    and matrix["row_stride"] == TILE
                    and matrix["parts"] == 1
                    and is_large
                ):
                    streams.add(_stream(matrix, tile))
        return np.array(sorted(streams), STREAM)


def _tiles_visited(call: Call, turn: int) -> Iterator[tuple[Buffer, int]]:
    yield from call.gathers[turn] if call.gathers else ()
    for use in call.uses:
        if isinstance(buffer := use.target, Buffer) and (use.own_tile or buffer.tiles == 1):
            yield from ((buffer, tile) for tile in range(turn % buffer.tiles, buffer.tiles, call.tiles))


def _stream(matrix: np.void, tile: int) -> tuple[int, ...]:
    skipped = (tile * matrix["per_period"] >> PERIOD_BITS) * matrix["tile_stride"]
    lanes = min(matrix["width"] - tile * TILE, TILE)
    return matrix["address"] + 4 * skipped, lanes, matrix["worker_stride"], matrix["sweep_stride"]


def _shape(buffer: Buffer, visits: list[_Visit], workers: int, partials: int) -> _Shape:
    job, chain = visits[0].job, visits[0].chain
    one_job, one_chain = all(each.job is job for each in visits), all(each.chain is chain for each in visits)
    by_blocks = all(each.call.extent is buffer.extent for each in visits)
    one_leg = any(all(each.chain in leg for each in visits) for leg in job.legs)
    held: Literal["block", "sweep", "all"] = "all"
    if by_blocks and one_job and (one_leg or not job.by_columns):
        held = "block" if one_leg else "sweep"
    one_tile = all(each.use.own_tile for each in visits) and (one_job if job.by_columns else one_chain)
    period = job.period(chain) if one_tile else 1
    extent = buffer.extent
    rows = min(
        extent.limit, {"block": extent.block_rows, "sweep": extent.sweep_rows, "all": extent.limit}[held]
    )
    parts = len(job.parts(partials)) if visits[0].use.sums else 1
    copies = workers if held != "all" or one_tile else 1
    tiles = -(-buffer.tiles // period)
    return _Shape(_pad_rows(rows, ROWS), tiles, period, held, copies, parts, buffer.row_floats)


def _spent_arguments(birth: _Visit, visits: dict[Buffer, list[_Visit]]) -> list[Buffer]:
    """Return the arguments whose memory a new buffer may reuse. `birth` is the first write to it."""

    def in_flight(visit: _Visit) -> bool:
        return visit.job is birth.job if birth.job.by_columns else visit.chain is birth.chain

    arguments = [use.target for use in birth.call.uses if isinstance(use.target, Buffer) and not use.writes]
    return [
        buffer
        for buffer in arguments
        if birth.call.in_place
        and visits[buffer][-1].call is birth.call
        and all(visit.use.own_tile for visit in visits[buffer] if in_flight(visit))
        # There is no barrier between the jobs of a stage, so another job may still be reading.
        and all(visit.job is birth.job for visit in visits[buffer] if visit.stage == birth.stage)
    ]


def _get_storage(buffer: Buffer) -> np.ndarray:
    assert buffer.storage is not None
    tiles, rows, _ = buffer.storage.shape
    return _place_matrix(buffer, _Shape(rows, tiles, 1, "all", 1, 1), buffer.storage.ctypes.data)


def _place_matrix(buffer: Buffer, shape: _Shape, address: int) -> np.ndarray:
    matrix = np.zeros(1, MATRIX)
    matrix["address"], matrix["size"] = address, shape.floats * shape.workers * shape.parts
    matrix["width"], matrix["parts"] = buffer.width, shape.parts
    matrix["tile_stride"] = shape.rows * shape.row_floats
    matrix["per_period"] = -(-(2**PERIOD_BITS) // shape.period)
    matrix["row_stride"] = 0 if shape.held == "block" else shape.row_floats
    matrix["sweep_stride"] = shape.row_floats if shape.held == "sweep" else 0
    matrix["worker_stride"] = shape.floats if shape.workers > 1 else 0
    matrix["part_stride"] = shape.floats if shape.parts > 1 else 0
    matrix["group_stride"] = (buffer.group_step[0] * shape.rows + buffer.group_step[1]) * TILE
    return matrix
