"""Holding out a share of a source for validation, without a table of which rows went where.

The source is cut into equal stretches. Each gives the smaller side one run of rows, from a random place.
So both sides cover the whole source evenly, even when it is sorted by class.
"""

from collections.abc import Iterator

import numpy as np

from ranvier.data.permutation import key_for, random_bits
from ranvier.data.reading import cached
from ranvier.data.rows import joined
from ranvier.data.source import BLOCK_BYTES, DerivedSource, Source, digest
from ranvier.errors import InputError
from ranvier.samples import Samples, ranges, selected

# Neighbouring records come from one game, so a run must be many games long to keep most games on one side.
_RECORD_RUN_ROWS = (2**10, 2**16)
# Collecting scattered rows means reading the whole source, which is too slow to repeat every epoch.
_MOST_CACHED_BYTES = 2**25


def split(source: Source, fraction: float, seed: int) -> tuple[Source, Source]:
    """The training side, and a validation side of `round(fraction * rows)` rows. Both keep their order."""
    if not 0 < fraction < 1:
        raise InputError(f"the validation fraction must be above 0 and below 1, not {fraction}")
    valid_rows = round(fraction * source.rows)
    if not 0 < valid_rows < source.rows:
        raise InputError(
            f"a validation fraction of {fraction} of the {source.rows} rows of {source.name} leaves "
            f"none to {'train' if valid_rows else 'validate'} on"
        )
    smaller = min(valid_rows, source.rows - valid_rows)
    run_rows = int(np.clip(smaller // 64, *_RECORD_RUN_ROWS)) if source.layout.kind == "records" else 1
    stretches = min(-(-smaller // run_rows), 2**62 // source.rows)  # the second keeps products within int64
    key = key_for(seed, "split")
    runs, rest = (_Side(source, smaller, stretches, key, in_runs=in_runs) for in_runs in (True, False))
    train, valid = (rest, runs) if valid_rows == smaller else (runs, rest)
    return train, cached(valid, _MOST_CACHED_BYTES)


class _Side(DerivedSource):
    """The runs, which have `run_total` rows in all, or the rest."""

    def __init__(self, inner: Source, run_total: int, stretches: int, key: int, *, in_runs: bool) -> None:
        super().__init__(inner)
        self.rows = run_total if in_runs else inner.rows - run_total
        self._run_total, self._stretches, self._key, self._in_runs = run_total, stretches, key, in_runs

    def _spans(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The starts and stops of the ranges of the inner source that hold these rows."""
        first, last = (((row + 1) * self._stretches - 1) // self.rows for row in (start, stop - 1))
        stretch = np.arange(first, last + 2)
        runs_before = stretch * self._run_total // self._stretches
        rest_before = stretch * (self.inner.rows - self._run_total) // self._stretches
        bits = random_bits(np.uint64(self._key), stretch[:-1].astype(np.uint64))
        rest_before_run = rest_before[:-1] + (bits >> np.uint64(1)).astype(np.int64) % (
            np.diff(rest_before) + 1
        )
        # Between two edges, this side's rows lie a fixed distance further on in the inner source.
        if self._in_runs:
            edges, distances = runs_before, rest_before_run
        else:
            edges, distances = np.concatenate([[start], rest_before_run, [stop]]), runs_before
        edges = edges.clip(start, stop)
        filled = edges[1:] > edges[:-1]
        return (edges[:-1] + distances)[filled], (edges[1:] + distances)[filled]

    def _covers(self, starts: np.ndarray, stops: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
        """Spans that lie close together are read at once. Yields each range to read, and its rows to keep."""
        block_rows = max(self.rows_in(BLOCK_BYTES), self.least_block_rows)
        cuts = np.flatnonzero(np.diff(starts // block_rows)) + 1
        for firsts, ends in zip(np.split(starts, cuts), np.split(stops, cuts), strict=True):
            yield int(firsts[0]), int(ends[-1]), ranges(firsts, ends) - firsts[0]

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        starts, stops = self._spans(start, stop)
        if len(starts) == 1:
            return self.inner.read(int(starts[0]), int(stops[0]), out)
        return joined(
            selected(self.inner.read(first, end), rows) for first, end, rows in self._covers(starts, stops)
        )

    def read_targets(self, start: int, stop: int) -> np.ndarray | None:
        pieces = []
        for first, end, rows in self._covers(*self._spans(start, stop)):
            if (targets := self.inner.read_targets(first, end)) is None:
                return None
            pieces.append(targets[rows])
        return np.concatenate(pieces)

    def place(self, row: int, *, of_target: bool = False) -> str:
        starts, _ = self._spans(row, row + 1)
        return self.inner.place(int(starts[0]), of_target=of_target)

    @property
    def fingerprint(self) -> str:
        return digest(self.inner.fingerprint, self.rows, self._key, self._in_runs)
