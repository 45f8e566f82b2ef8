"""Holding out chess positions and other records, so that a game and equal records stay on one side.

Small data is read whole and divided exactly. Of large data, stretches of games are held out by their places,
or if it is shuffled, positions by something that they share with their neighbours in a game.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, takewhile
from typing import Protocol

import numpy as np

from ranvier.data.blocks import cache_in_memory, read_in_order
from ranvier.data.dataset import BLOCK_BYTES, Blocks, Dataset, DerivedDataset, Wrapper, digest
from ranvier.data.permutation import derive_key, random_bits
from ranvier.data.rows import concatenate_samples
from ranvier.plan.samples import Samples, select_rows
from ranvier.system.jit import compiled, inlined

# Saved runs depend on these numbers: a change here changes the data that a checkpoint resumes on.
# Neighbouring records come from one game, so their runs are few and long.
_MOST_RECORD_RUNS = 32
_LEAST_RECORD_RUN_ROWS = 2**10
_MOST_BYTES_READ_WHOLE = 40 * 2**20  # a million positions
_MOST_REMEMBERED_ROWS = 2**22
_PROBED_BLOCKS, _PROBED_BYTES = 8, 2**16
# So few records that come so often are all that there is to learn, and training must see every one.
_MOST_NATURAL_RECORDS, _LEAST_NATURAL_REPEATS = 2**10, 8

_random_bits = inlined(random_bits)

# Given uint8 (rows, record bytes), tells which rows pass.
Test = Callable[[np.ndarray], np.ndarray]


class Games(Protocol):
    """What records reveal about their games. Records are given as uint8 (rows, record bytes)."""

    BOARD_BYTES: int  # two records with the same first bytes are the same position

    def number_games(self, files: Sequence[np.ndarray]) -> np.ndarray:
        """A game number for each record of all files. Records from one game have the same number."""

    def is_shuffled(self, records: np.ndarray) -> bool: ...

    def hash_structures(self, records: np.ndarray) -> np.ndarray:
        """For each record, a uint64 that stays the same for many moves."""


class GameFile(Dataset):
    games: Games


@dataclass(frozen=True)
class Holdout:
    """A file's rows in every other range between the `cuts`, and the others that pass the `test`."""

    cuts: Sequence[int] = ()
    test: Test | None = None
    rows: int | None = None  # how many pass the test, and how many do not, if they were counted
    other_rows: int | None = None


def split_games(
    dataset: Dataset, fraction: float, seed: int, *, by_content: bool
) -> list[tuple[Dataset, Dataset]]:
    """The training side and the validation side of each file. Not `by_content`, only places decide."""
    parts = dataset.parts
    holdouts = (choose_holdouts if by_content else _hold_places)(parts, fraction, seed)
    return [_sides(*each, fraction, seed) for each in zip(parts, holdouts, strict=True)]


def _sides(file: Dataset, holdout: Holdout, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
    spans = np.array([[0, *holdout.cuts], [*holdout.cuts, file.slots]]).T
    rest, held = _Spans(file, spans[::2]), _Spans(file, spans[1::2])
    if not (test := holdout.test) or not rest.slots:
        return rest, held

    def side(passes: bool, share: float, rows: int | None) -> Dataset:
        tested = _Tested(rest, test, passes, share, digest(fraction, seed, rows))
        return (
            tested if rows is None else cache_in_memory(tested, np.inf) if rows else _Spans(file, spans[:0])
        )

    if holdout.cuts:  # finding the copies of held-out rows would take a pass, so they are on neither side
        return side(False, 1, None), held
    return side(False, 1 - fraction, holdout.other_rows), side(True, fraction, holdout.rows)


def choose_holdouts(files: Sequence[Dataset], fraction: float, seed: int) -> list[Holdout]:
    origins = list(map(_origin, files))
    games = origins[0].games if isinstance(origins[0], GameFile) else None
    games = games if all(isinstance(origin, GameFile) for origin in origins) else None
    key = np.uint64(derive_key(seed, "split"))
    hash_rows = partial(_hash_rows, games.BOARD_BYTES if games else files[0].layout.features)
    if sum(file.size for file in files) > _MOST_BYTES_READ_WHOLE:
        return _hold_streamed(files, fraction, seed, games, hash_rows)
    contents = [np.concatenate(list(_records(file))) for file in files]
    hashes = np.concatenate(list(map(hash_rows, contents)))
    distinct, which = np.unique(hashes, return_inverse=True)
    if len(distinct) <= min(_MOST_NATURAL_RECORDS, len(hashes) // _LEAST_NATURAL_REPEATS):
        return _hold_places(files, fraction, seed)
    if games:
        # A game's turn follows from its contents, so that its copies have the same one.
        numbers, sums = games.number_games(contents), np.zeros(len(hashes), np.uint64)
        np.add.at(sums, numbers, hashes)
        turns = random_bits(key, sums[numbers])
    else:
        length = np.clip(round(fraction * len(hashes)), 1, _LEAST_RECORD_RUN_ROWS)
        runs, places = np.divmod(np.arange(len(hashes), dtype=np.uint64), np.uint64(length))
        turns = random_bits(key, runs) >> np.uint64(32) << np.uint64(32) | places
    # Rows are held out in turn, and equal ones at the last of theirs. So common openings are trained on.
    last_turns = np.zeros(len(distinct), np.uint64)
    np.maximum.at(last_turns, which, turns)
    steps, counts = np.unique(last_turns[which], return_counts=True)
    misses = np.abs(counts.cumsum() - fraction * len(hashes))[: max(len(steps) - 1, 1)]
    is_held = last_turns <= steps[misses.argmin()]
    test = _test_for(distinct[is_held], hash_rows)
    each_file = np.split(is_held[which], list(accumulate(map(len, contents)))[:-1])
    return [Holdout((), test, int(marks.sum()), int((~marks).sum())) for marks in each_file]


def _hold_streamed(
    files: Sequence[Dataset], fraction: float, seed: int, games: Games | None, hash_rows: Test
) -> list[Holdout]:
    by_place = _hold_places(files, fraction, seed)
    shuffled = [bool(games and games.is_shuffled(np.asarray(probe_samples(file).inputs))) for file in files]
    pieces, rows = [np.empty(0, np.uint64)], 0
    for file, holdout, is_shuffled in zip(files, by_place, shuffled, strict=True):
        if not is_shuffled and (held := _sides(file, holdout, fraction, seed)[1]).slots:
            for records in takewhile(lambda _: rows < _MOST_REMEMBERED_ROWS, _records(held)):  # noqa: B023
                pieces.append(hash_rows(records))
                rows += len(records)
    # A record that comes often even in the held-out share is a common one, which training needs.
    distinct, counts = np.unique(np.concatenate(pieces), return_counts=True)
    is_copy = _test_for(distinct[counts <= 2], hash_rows)

    def has_held_structure(records: np.ndarray) -> np.ndarray:
        assert games
        bits = random_bits(np.uint64(derive_key(seed, "split")), games.hash_structures(records))
        return np.asarray(bits < np.uint64(fraction * 2**64))

    return [
        Holdout((), has_held_structure) if is_shuffled else Holdout(holdout.cuts, is_copy)
        for holdout, is_shuffled in zip(by_place, shuffled, strict=True)
    ]


def _origin(dataset: Dataset) -> Dataset:
    return _origin(dataset.inner) if isinstance(dataset, Wrapper) else dataset


def _records(dataset: Dataset) -> Iterator[np.ndarray]:
    yield np.empty((0, dataset.layout.features), np.uint8)
    yield from (np.asarray(piece.inputs) for piece in read_in_order(dataset))


def probe_samples(dataset: Dataset, places: int = _PROBED_BLOCKS) -> Samples:
    """The rows of a few blocks from all over a dataset."""
    edges = dataset.blocks(max(_PROBED_BYTES, dataset.size / 2**20)).edges.tolist()
    blocks = sorted({place * (len(edges) - 1) // places for place in range(places)})
    return concatenate_samples(dataset.read(edges[block], edges[block + 1]) for block in blocks)


@compiled
def _hash_rows(length: int, records: np.ndarray) -> np.ndarray:
    """A uint64 for the first bytes of each record."""
    hashes = np.zeros(len(records), np.uint64)
    for row in range(len(records)):
        for start in range(0, length, 8):
            word = np.uint64(0)
            for at in range(start, min(start + 8, length)):
                word = word << np.uint64(8) | np.uint64(records[row, np.uint64(at)])
            hashes[row] = _random_bits(hashes[row], word)
    return hashes


def _test_for(hashes: np.ndarray, hash_rows: Test) -> Test:
    """Tells which records have one of some sorted hashes. Their first bits rule most out without a search."""
    bits = len(hashes).bit_length() + 3
    shift, in_use = np.uint64(64 - bits), np.zeros(2**bits, bool)
    in_use[hashes >> shift] = True

    def test(records: np.ndarray) -> np.ndarray:
        own = hash_rows(records)
        found = in_use[(own >> shift).view(np.int64)]
        found[found] = hashes.take(np.searchsorted(hashes, own[found]), mode="clip") == own[found]
        return np.asarray(found)

    return test


def _hold_places(files: Sequence[Dataset], fraction: float, seed: int) -> list[Holdout]:
    runs = max(1, _MOST_RECORD_RUNS // len(files))
    return [
        Holdout(_cuts(file, fraction, derive_key(seed, "split", number), runs))
        for number, file in enumerate(files)
    ]


def _cuts(dataset: Dataset, fraction: float, key: int, most_runs: int) -> list[int]:
    runs = int(np.clip(fraction * dataset.rows // _LEAST_RECORD_RUN_ROWS, 1, most_runs))
    held = round(fraction * dataset.slots)
    held_before, rest_before = (np.arange(runs + 1) * total // runs for total in (held, dataset.slots - held))
    chances = (random_bits(np.uint64(key), np.arange(runs, dtype=np.uint64)) >> np.uint64(1)).astype(np.int64)
    starts = held_before[:-1] + rest_before[:-1] + chances % (np.diff(rest_before) + 1)
    cuts = [0]
    for wanted, length in zip(starts.tolist(), np.diff(held_before).tolist(), strict=True):
        start = max(dataset.group_start(wanted), cuts[-1])
        if start == dataset.slots and len(cuts) == 1:
            start = 0  # the only run fell within the last game
        cuts += [start, dataset.group_start(min(start + length, dataset.slots)) if length else start]
    return cuts[1:]


class _Tested(DerivedDataset):
    """The rows that pass a test, or those that fail it. They are about a `share` of all."""

    def __init__(self, inner: Dataset, test: Test, passes: bool, share: float, label: str) -> None:
        super().__init__(inner)
        self._test, self._passes, self._label = test, passes, label
        self.rows, self.counted, self.in_memory = max(1, round(inner.rows * share)), False, False

    def blocks(self, size: float = BLOCK_BYTES) -> Blocks:
        """The inner dataset's, for each is read whole however little of it is kept."""
        blocks = self.inner.blocks(size)
        return Blocks(blocks.edges, blocks.sizes * (self.rows / self.inner.rows))

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        samples = self.inner.read(start, stop)
        return select_rows(samples, np.flatnonzero(self._test(np.asarray(samples.inputs)) == self._passes))

    def place(self, row: int, *, of_target: bool = False) -> str:
        return self.name

    @property
    def fingerprint(self) -> str:
        return digest(self.inner.fingerprint, self._label, self._passes)


class _Spans(Wrapper):
    """Some ranges of a dataset's slots, given as (ranges, 2)."""

    def __init__(self, inner: Dataset, spans: np.ndarray) -> None:
        super().__init__(inner)
        self._starts, self._stops = spans[spans[:, 0] < spans[:, 1]].T
        self._before = np.append(0, np.cumsum(self._stops - self._starts))
        self.rows = -(-inner.rows * self.slots // inner.slots)

    @property
    def slots(self) -> int:
        return int(self._before[-1])

    def blocks(self, size: float = BLOCK_BYTES) -> Blocks:
        """The inner dataset's, less what is left out, for those are the cheapest to read."""
        edges = self.inner.blocks(size).edges
        span = np.maximum(np.searchsorted(self._starts, edges, side="right") - 1, 0)
        starts = self._starts[span]
        edges = np.union1d(self._before[span] + edges.clip(starts, self._stops[span]) - starts, self._before)
        return Blocks(edges, np.diff(edges) * (self.size / self.slots))

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        while start < stop:
            span = int(np.searchsorted(self._before, start, side="right")) - 1
            distance, end = (
                int(self._starts[span] - self._before[span]),
                min(stop, int(self._before[span + 1])),
            )
            yield start + distance, end + distance
            start = end

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        overlaps = list(self._overlaps(start, stop))
        if len(overlaps) == 1:
            return self.inner.read(*overlaps[0], out)
        return concatenate_samples(self.inner.read(*overlap) for overlap in overlaps)

    def place(self, row: int, *, of_target: bool = False) -> str:
        slot, _ = next(self._overlaps(min(row, self.slots - 1), self.slots))
        return self.inner.place(slot, of_target=of_target)

    @property
    def fingerprint(self) -> str:
        return digest(self.inner.fingerprint, self._starts.tolist(), self._stops.tolist())
