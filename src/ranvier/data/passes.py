"""What each pass over a dataset reads: which blocks go to each window."""

import math
import threading
from dataclasses import replace

import numpy as np

from ranvier.data.blocks import read_blocks
from ranvier.data.dataset import BLOCK_BYTES, Dataset, DerivedDataset
from ranvier.data.permutation import derive_key, permute, random_bits
from ranvier.plan.samples import Samples, select_rows

# A window should sample many places of a file that is sorted, unless that makes the reads tiny.
_BLOCKS_A_WINDOW = 256
_LEAST_BLOCK_BYTES = 2**14


class Pass:
    """Assigns a dataset's blocks to windows of about `buffer_bytes`: at random, or in order if no `seed`."""

    def __init__(self, dataset: Dataset, number: int, seed: int | None, buffer_bytes: float) -> None:
        self.dataset, self.number = dataset, number
        block_bytes = max(buffer_bytes / _BLOCKS_A_WINDOW, min(_LEAST_BLOCK_BYTES, buffer_bytes / 8))
        self._blocks = dataset.blocks(min(block_bytes, BLOCK_BYTES))
        count = len(self._blocks.sizes)
        self._order = np.arange(count)
        if seed is not None:
            self._order = permute(count, derive_key(seed, "blocks", number), 0, count)
        ends = np.cumsum(self._blocks.sizes[self._order])
        windows = min(math.ceil(dataset.size / buffer_bytes), count)
        cuts = np.searchsorted(ends, np.arange(1, windows) * ends[-1] / windows, side="right")
        self._cuts = np.union1d(cuts, [0, count])
        self.windows = len(self._cuts) - 1

    def read(self, window: int, stopping: threading.Event, part: int = 0, parts: int = 1) -> Samples:
        """The parts of a window, one after another, are the window."""
        # Sorted, because disks prefer to go forwards and the rows are shuffled anyway.
        chosen, edges = np.sort(self._order[self._cuts[window] : self._cuts[window + 1]]), self._blocks.edges
        chosen = np.array_split(chosen, parts)[part]
        if not len(chosen):
            return Samples(np.empty((0, 0)))
        blocks = list(map(range, edges[chosen].tolist(), edges[chosen + 1].tolist()))
        return read_blocks(self.dataset, blocks, self._blocks.sizes[chosen].sum(), stopping)


def subsample(dataset: Dataset, skip: float, seed: int, turn: int = 0) -> Dataset:
    """The dataset without a random share `skip` of its rows. Each `turn` drops different rows."""
    return _Subsample(dataset, skip, derive_key(seed, "skip", turn), draws=False) if skip else dataset


def draw_pass(dataset: Dataset, skip: float, seed: int, number: int = 0) -> Dataset:
    """The rows that one pass trains on: a subsample, in which rows that are `drawn` stay by their weights."""
    if not dataset.layout.drawn:
        return subsample(dataset, skip, seed, number)
    return _Subsample(dataset, skip, derive_key(seed, "skip", number), draws=True)


def choose_survivors(count: int, skip: float, key: int, chances: np.ndarray | None = None) -> np.ndarray:
    """Choose which rows to keep. Each row may also have its own chance of being kept."""
    bits = random_bits(np.uint64(key), np.arange(count, dtype=np.uint64))
    rows = np.flatnonzero(bits >= np.uint64(skip * 2**64))
    if chances is None:
        return rows
    return np.asarray(
        rows[bits[rows].astype(np.uint32) * 2.0**-32 < chances[rows]]
    )  # bits that skip leaves free


class _Subsample(DerivedDataset):
    def __init__(self, inner: Dataset, skip: float, key: int, *, draws: bool) -> None:
        super().__init__(inner)
        self._skip, self._key, self._draws = skip, key, draws
        self.counted = self.in_memory = False
        self.rows = max(1, round(inner.rows * (1 - skip) * (inner.mean_weight if draws else 1)))
        if draws:
            self.layout = replace(inner.layout, weighted=False, drawn=False)
        # Sized as the inner dataset, or a window would take ever longer to fill as `skip` nears 1.
        self.row_bytes = inner.size / self.rows

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        samples, chances = self.inner.read(start, stop), None
        if self._draws:
            samples, chances = replace(samples, weights=None), samples.weights
        key = derive_key(self._key, "block", start)
        return select_rows(samples, choose_survivors(len(samples), self._skip, key, chances))
