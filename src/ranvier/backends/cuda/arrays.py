"""A view of an array in device memory."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ranvier.backends.cuda.device import Memory


@dataclass(frozen=True)
class DeviceArray:
    """A contiguous array that can be reshaped, or sliced along its first axis. It keeps `memory` alive."""

    memory: Memory
    shape: tuple[int, ...]
    itemsize: int = 4
    offset: int = 0

    @property
    def address(self) -> int:
        return int(self.memory.ptr) + self.offset

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def reshape(self, *shape: int) -> "DeviceArray":
        return replace(self, shape=np.broadcast_to(0, (self.size,)).reshape(shape).shape)

    def __getitem__(self, rows: int | slice) -> "DeviceArray":
        chosen, others = range(self.shape[0])[rows], self.shape[1:]
        first, shape = (chosen, others) if isinstance(chosen, int) else (chosen.start, (len(chosen), *others))
        return DeviceArray(
            self.memory, shape, self.itemsize, self.offset + first * math.prod(others) * self.itemsize
        )
