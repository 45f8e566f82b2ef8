"""How a parameter starts. Each gives float32 values of a shape, from a generator that is the parameter's."""

from dataclasses import dataclass

import numpy as np

Shape = tuple[int, ...]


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


Initial = Uniform | Normal | FewNormal | Given
