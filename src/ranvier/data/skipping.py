"""Dropping a share of the samples at random."""

import numpy as np

from ranvier.data.permutation import key_for, random_bits
from ranvier.data.source import DerivedSource, Source
from ranvier.samples import Samples, selected


def thinned(source: Source, skip: float, seed: int, turn: int = 0) -> Source:
    """Each `turn` drops other rows."""
    return _Thinned(source, skip, key_for(seed, "skip", turn)) if skip else source


def survivors(count: int, skip: float, key: int) -> np.ndarray:
    """Which of some rows stay."""
    bits = random_bits(np.uint64(key), np.arange(count, dtype=np.uint64))
    return np.flatnonzero(bits >= np.uint64(skip * 2**64))


class _Thinned(DerivedSource):
    def __init__(self, inner: Source, skip: float, key: int) -> None:
        super().__init__(inner)
        self._skip, self._key = skip, key
        self.counted = self.in_memory = False
        self.rows = max(1, round(inner.rows * (1 - skip)))
        # Sized as the inner source, or a window would take ever longer to fill as `skip` nears 1.
        self.row_bytes = inner.size / self.rows

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        samples = self.inner.read(start, stop)
        return selected(samples, survivors(len(samples), self._skip, key_for(self._key, "block", start)))
