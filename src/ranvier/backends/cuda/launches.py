"""Describes a step's buffers, kernels and matrix products, and their dependencies. It needs no GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources

import numpy as np

from ranvier.plan.operands import LOSS_SCALE, STEP

WARP = 32
THREADS = 256
TILE_THREADS = 1024
# Enough blocks to fill the largest GPUs. It is fixed, so that the order of sums does not depend on the GPU.
MANY_BLOCKS = 1024

_HEADERS = ("pack", "feed", "dense", "losses", "features", "tables")
_ITEM_BYTES = {
    "Bfloat16": 2,
    "float": 4,
    "unsigned": 4,
    "BinaryEntry": 4,
    "ValuedEntry": 8,
    "Span": 8,
    "double": 8,
    "Feed": 88,
}


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array in device memory. It starts as `initial`, as zeros if `zeroed`, or else uninitialised."""

    ctype: str
    count: int
    zeroed: bool = False
    initial: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return max(self.count, 1) * _ITEM_BYTES[self.ctype]


@dataclass(eq=False)
class Kernel:
    """A generated kernel. Its parameters are the buffers that its body names, and the batch's `rows`."""

    name: str
    blocks: int = 1
    threads: int = THREADS
    body: str = ""
    buffers: list[Buffer] = field(default_factory=list)
    written: set[Buffer] = field(default_factory=set)

    def reads(self, buffer: Buffer | None) -> str:
        """Make the buffer a parameter of the kernel, and return its name in the source."""
        if buffer is None:
            return "nullptr"
        if buffer not in self.buffers:
            self.buffers.append(buffer)
        return f"b{self.buffers.index(buffer)}"

    def writes(self, buffer: Buffer) -> str:
        self.written.add(buffer)
        return self.reads(buffer)

    def call(self, function: str, constants: Sequence[object], *arguments: object) -> None:
        """Add a call of a template from the headers to the body."""
        self.body += f"{instance(function, *constants)}({join_arguments(*arguments)});\n"

    @property
    def source(self) -> str:
        parameters = (
            f"{'' if buffer in self.written else 'const '}{buffer.ctype}* __restrict__ b{position}"
            for position, buffer in enumerate(self.buffers)
        )
        heading = f'extern "C" __global__ void __launch_bounds__({self.threads}) {self.name}'
        return f"{heading}({join_arguments(*parameters, 'int rows')}) {{\n{self.body}}}\n"


@dataclass(frozen=True, eq=False)
class Matrix:
    """A row-major matrix. `rows` and `columns` are as stored, and `rows=None` means the batch's rows."""

    buffer: Buffer
    columns: int
    rows: int | None = None
    transposed: bool = False

    def shape(self, batch_rows: int) -> tuple[int, int]:
        rows = self.rows or batch_rows
        return (self.columns, rows) if self.transposed else (rows, self.columns)


@dataclass(frozen=True, eq=False)
class Gemm:
    """`out = left @ right`, for cuBLAS."""

    out: Buffer
    left: Matrix
    right: Matrix
    tf32: bool
    workspace: Buffer

    @property
    def buffers(self) -> list[Buffer]:
        return [self.out, self.left.buffer, self.right.buffer, self.workspace]

    @property
    def written(self) -> set[Buffer]:
        return {self.out, self.workspace}


Launch = Kernel | Gemm


def prerequisites(launches: Sequence[Launch]) -> list[list[int]]:
    """Return, for each launch, the earlier launches that it must wait for directly. Others may overlap it."""
    direct: list[list[int]] = []
    ancestors: list[set[int]] = []
    for position, launch in enumerate(launches):
        direct.append([])
        ancestors.append(set())
        for earlier in reversed(range(position)):
            other = launches[earlier]
            conflict = launch.written.intersection(other.buffers) or other.written.intersection(
                launch.buffers
            )
            if conflict and earlier not in ancestors[-1]:
                direct[-1].append(earlier)
                ancestors[-1] |= {earlier, *ancestors[earlier]}
    return direct


def module_source(launches: Sequence[Launch], definitions: str) -> str:
    """Return the launches' CUDA C++, with headers inlined. `definitions` is code that the kernels call."""
    constants = {"THREADS": THREADS, "TILE_THREADS": TILE_THREADS, "STEP": STEP, "LOSS_SCALE": LOSS_SCALE}
    folder = resources.files(__package__) / "kernels"
    return "\n".join(
        [
            *(f"const int {name} = {value};" for name, value in constants.items()),
            *((folder / f"{name}.cuh").read_text("utf-8") for name in _HEADERS),
            definitions,
            *(launch.source for launch in launches if isinstance(launch, Kernel)),
        ]
    )


def join_arguments(*items: object) -> str:
    return ", ".join(map(str, items))


def instance(template: str, *constants: object) -> str:
    return f"{template}<{join_arguments(*constants)}>" if constants else template


def brace(*items: object) -> str:
    return f"{{{join_arguments(*items)}}}"


def pack_size(width: int) -> int:
    return 1 if width % 4 else 4


def lanes_for(items: int, most: int = WARP) -> int:
    """Return how many threads share `items` items: that number rounded up to a power of two, up to `most`."""
    return min(1 << (items - 1).bit_length(), most)


def blocks_for(threads: int, block: int = THREADS) -> int:
    return max(-(-threads // block), 1)
