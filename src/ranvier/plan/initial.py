"""Initialisers. Each gives float32 values of a shape, from the parameter's own random generator."""

from dataclasses import dataclass

import numpy as np

Shape = tuple[int, ...]

_BLOCK_FLOATS = 2**20


@dataclass(frozen=True)
class Uniform:
    limit: float

    def __call__(self, generator: np.random.Generator, shape: Shape) -> np.ndarray:
        values = generator.random(shape, np.float32)
        values -= 0.5
        values *= 2 * self.limit
        return values


@dataclass(frozen=True)
class Normal:
    deviation: float

    def __call__(self, generator: np.random.Generator, shape: Shape) -> np.ndarray:
        values = generator.standard_normal(shape, np.float32)
        values *= self.deviation
        return values


@dataclass(frozen=True)
class FewNormal:
    """Each column has `count` standard normal values in distinct places among its first `rows`."""

    count: int
    rows: int

    def __call__(self, generator: np.random.Generator, shape: Shape) -> np.ndarray:
        values, count = np.zeros(shape, np.float32), min(self.count, self.rows)
        for column in values.T:
            column[generator.choice(self.rows, count, replace=False)] = generator.standard_normal(count)
        return values


@dataclass(frozen=True, eq=False)
class Given:
    values: np.ndarray | float

    def __call__(self, generator: np.random.Generator, shape: Shape) -> np.ndarray:
        return np.full(shape, self.values, np.float32)


@dataclass(frozen=True)
class SomeColumns:
    """Those from `first` on, of the `units` that `whole` would give. No more of it is held than a block."""

    whole: "Initial"
    units: int
    first: int

    def __call__(self, generator: np.random.Generator, shape: Shape) -> np.ndarray:
        values = np.empty(shape, np.float32)
        rows, width = np.atleast_2d(values), shape[-1]
        if isinstance(self.whole, Given):  # its columns are alike
            return self.whole(generator, shape)
        if isinstance(self.whole, FewNormal):  # it draws column by column, and the others row by row
            for column in range(self.first + width):
                rows[:, max(column - self.first, 0)] = self.whole(generator, (len(rows), 1))[:, 0]
            return values
        for block in np.array_split(rows, 1 + len(rows) * self.units // _BLOCK_FLOATS):
            block[...] = self.whole(generator, (len(block), self.units))[:, self.first : self.first + width]
        return values


@dataclass(frozen=True)
class Repeated:
    """Every run of `units` columns has the values that `run` gives."""

    run: "Initial"
    units: int

    def __call__(self, generator: np.random.Generator, shape: Shape) -> np.ndarray:
        return np.tile(self.run(generator, (*shape[:-1], self.units)), shape[-1] // self.units)


Initial = Uniform | Normal | FewNormal | Given | SomeColumns | Repeated
