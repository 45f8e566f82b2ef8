"""Splitting a dataset into a training side and a validation side."""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate

import numpy as np

from ranvier.data import holdout
from ranvier.data.blocks import cache_in_memory, read_in_order
from ranvier.data.composite import chain_datasets
from ranvier.data.dataset import BLOCK_BYTES, Dataset, Wrapper, digest
from ranvier.data.game_split import split_games
from ranvier.data.holdout import Hashes, HeldOut
from ranvier.data.permutation import derive_key
from ranvier.data.rows import concatenate_samples, to_sparse
from ranvier.errors import InputError, spell_option
from ranvier.plan.samples import Samples, SparseRows, select_rows

# Decoding scattered games is too slow to repeat every epoch.
_MOST_CACHED_BYTES = 2**25
# A side counts its rows in pages, and finds them in spans of many pages.
_PAGE_ROWS, _SPAN_ROWS = 2**12, 2**20


def split(
    dataset: Dataset, fraction: float, seed: int, *, by_file: bool = False, by_content: bool = True
) -> tuple[Dataset, Dataset]:
    """The training side and the validation side, both in their order.

    The latter has about `fraction` of the rows, in whole groups or games. With `by_file` each file is one of
    the training side's parts. Without `by_content` only a row's place decides, as in runs of format 1.
    """
    holdout.check_share(fraction)
    are_games = dataset.layout.kind == "records"
    if are_games:
        sides = split_games(dataset, fraction, seed, by_content=by_content)
    else:
        sides = _split_rows(dataset, fraction, seed, by_file=by_file, by_content=by_content)
    train, valid = ([side for side in column if side.slots] for column in zip(*sides, strict=True))
    if not (train and valid):
        why = (
            ", because only whole games are held out; give separate validation data as "
            f"{spell_option('valid')}" * are_games
        )
        raise InputError(
            holdout.describe_empty_side(dataset.name, dataset.rows, fraction, to_train=not train) + why
        )
    return chain_datasets(train), cache_in_memory(
        chain_datasets(valid), _MOST_CACHED_BYTES
    ) if are_games else chain_datasets(valid)


def _split_rows(
    dataset: Dataset, fraction: float, seed: int, *, by_file: bool, by_content: bool
) -> list[tuple[Dataset, Dataset]]:
    parts, key = dataset.parts if by_file else [dataset], derive_key(seed, "split")
    if not by_content:
        masks = (holdout.choose_evenly(part.rows, round(fraction * part.rows), key) for part in parts)
        return [_split_by_mask(part, mask, 0, key) for part, mask in zip(parts, masks, strict=True)]
    hashes, combinations = map(_hash_samples, read_in_order(dataset)), _count_combinations(dataset)
    mask = holdout.choose_held_out(dataset.name, hashes, dataset.rows, fraction, seed, combinations)
    offsets = accumulate((part.rows for part in parts), initial=0)
    return [_split_by_mask(part, mask, offset, key) for part, offset in zip(parts, offsets, strict=False)]


def _hash_samples(samples: Samples) -> Hashes:
    inputs = samples.inputs
    targets = holdout.hash_rows(np.empty((len(samples), 0)) if samples.targets is None else samples.targets)
    if isinstance(inputs, SparseRows):
        return holdout.hash_ragged(inputs.starts, inputs.indices, inputs.values), targets
    return holdout.hash_rows(inputs), targets


def _count_combinations(dataset: Dataset) -> float:
    """How many different inputs the columns allow, or infinity as soon as they far outnumber the rows."""
    cells = counts = np.empty(0, np.int64)  # each column and value that is not zero, and its rows
    rows, longest, combinations = 0, 0, math.inf
    for block in dataset.blocks():
        inputs = dataset.read(block.start, block.stop).inputs
        inputs = inputs if isinstance(inputs, SparseRows) else to_sparse(inputs)
        found = inputs.indices.astype(np.int64) << 32
        found |= (np.float32(1) if inputs.values is None else inputs.values).view(np.uint32)
        cells, places = np.unique(np.append(cells, found), return_inverse=True)
        counts = np.bincount(places, np.append(counts, np.ones(len(found))))
        rows, longest = rows + len(inputs), max(longest, int(np.diff(inputs.starts).max()))
        _, columns, values = np.unique(cells >> 32, return_inverse=True, return_counts=True)
        values += np.bincount(columns, counts) < rows  # zero is a value too
        # Rows with one entry each are a single category, whatever the number of columns.
        combinations = len(cells) + 1 if longest == 1 else 2 ** min(float(np.log2(values).sum()), 100)
        if values.max(initial=0) > holdout.MOST_DISCRETE_VALUES or combinations > 3 * dataset.rows:
            return math.inf
        if rows > holdout.MOST_GROUPED_ROWS:
            break
    return combinations


def _split_by_mask(dataset: Dataset, mask: HeldOut, offset: int, key: int) -> tuple[Dataset, Dataset]:
    """The dataset's first row is row `offset` of the mask."""

    def held_out(start: int, stop: int) -> np.ndarray:
        return mask(range(offset + start, offset + min(stop, dataset.rows)))

    spans = (held_out(start, start + _SPAN_ROWS) for start in range(0, dataset.rows, _SPAN_ROWS))
    counts = [np.add.reduceat(span, np.arange(0, len(span), _PAGE_ROWS), dtype=np.int64) for span in spans]
    valid_before = np.concatenate([[0], *counts]).cumsum()
    train_before = np.minimum(np.arange(len(valid_before)) * _PAGE_ROWS, dataset.rows) - valid_before
    is_smaller = bool(valid_before[-1] <= train_before[-1])
    return (
        _Side(dataset, lambda start, stop: ~held_out(start, stop), train_before, (key, not is_smaller)),
        _Side(dataset, held_out, valid_before, (key, is_smaller)),
    )


class _Side(Wrapper):
    """The rows that a mask marks, which are too many to list. `before` counts those before each page."""

    def __init__(
        self,
        inner: Dataset,
        mask: Callable[[int, int], np.ndarray],
        before: np.ndarray,
        mark: tuple[int, bool],
    ) -> None:
        super().__init__(inner)
        self.rows, self._mask, self._before, self._mark = int(before[-1]), mask, before, mark

    def _covers(self, start: int, stop: int) -> Iterator[tuple[int, int, np.ndarray]]:
        """Rows that lie close together are read at once. Yields each range to read, and its rows to keep."""
        block_rows = max(self.rows_in(BLOCK_BYTES), self.least_block_rows)
        end = int(np.searchsorted(self._before, stop)) * _PAGE_ROWS
        while start < stop:
            page = int(np.searchsorted(self._before, start, side="right")) - 1
            first, before = page * _PAGE_ROWS, self._before[page]
            rows = first + np.flatnonzero(self._mask(first, min(first + _SPAN_ROWS, end)))
            rows = rows[start - before : stop - before]
            for near in np.split(rows, np.flatnonzero(np.diff(rows // block_rows)) + 1):
                yield int(near[0]), int(near[-1]) + 1, near - near[0]
            start += len(rows)

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        covers = self._covers(start, stop)
        return concatenate_samples(
            select_rows(self.inner.read(first, end), rows) for first, end, rows in covers
        )

    def read_targets(self, start: int, stop: int) -> np.ndarray | None:
        pieces = []
        for first, end, rows in self._covers(start, stop):
            if (targets := self.inner.read_targets(first, end)) is None:
                return None
            pieces.append(targets[rows])
        return np.concatenate(pieces)

    def place(self, row: int, *, of_target: bool = False) -> str:
        return self.inner.place(next(self._covers(row, row + 1))[0], of_target=of_target)

    @property
    def fingerprint(self) -> str:
        return digest(self.inner.fingerprint, self.rows, *self._mark)


def split_off_last(dataset: Dataset, fraction: float) -> tuple[Dataset, Dataset]:
    """Hold out the last rows, for data that is in time order."""
    if not dataset.counted:
        raise InputError(
            f"{dataset.name}: valid_last needs a known number of rows, so it cannot be used with a packed "
            f"format or a filter; give the last file as {spell_option('valid')}"
        )
    cut = dataset.rows - holdout.count_held_out(dataset.name, dataset.rows, fraction)
    return _Rows(dataset, 0, cut), _Rows(dataset, cut, dataset.rows)


class _Rows(Wrapper):
    def __init__(self, inner: Dataset, start: int, stop: int) -> None:
        super().__init__(inner)
        self._start, self.rows = start, stop - start

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        return self.inner.read(self._start + start, self._start + stop, out)

    def read_targets(self, start: int, stop: int) -> np.ndarray | None:
        return self.inner.read_targets(self._start + start, self._start + stop)

    def place(self, row: int, *, of_target: bool = False) -> str:
        return self.inner.place(self._start + row, of_target=of_target)

    @property
    def fingerprint(self) -> str:
        return digest(self.inner.fingerprint, self._start, self.rows)
