"""Which rows of an array or a table are held out for validation.

Rows with equal inputs are a group and stay on one side, since a copy in the training data would make
validation too optimistic. The exception is data with so few possible inputs that new data will repeat them
too.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ranvier.data.permutation import derive_key, random_bits
from ranvier.data.preprocessor import Cuts
from ranvier.errors import InputError
from ranvier.plan.samples import ranges
from ranvier.system.jit import compiled, inlined

# Given a range of rows, returns True for each that is held out.
HeldOut = Callable[[range], np.ndarray]
# Given a range of rows, returns the number of each one's fold.
Folds = Callable[[range], np.ndarray]
# The hashes of some rows' inputs, and those of their targets.
Hashes = tuple[np.ndarray, np.ndarray]

# A column of numbers with more values than this is continuous.
MOST_DISCRETE_VALUES = 32
# Beyond this many rows, the first ones decide what a group is, and its hash decides its side.
MOST_GROUPED_ROWS = 2**21

_MANY_REPEATS = 10
_MOST_ACCIDENTAL_COPIES = 4
_LARGEST_GROUP_SHARE, _LARGEST_VARIED_SHARE = 0.02, 0.1
_ROOM_OF_VARIED_INPUTS = 1000

_random_bits = inlined(random_bits)


@inlined
def _hash_cell(column: int, value: Any) -> Any:
    """A row's hash is the sum of these. Zeros add nothing, so dense and sparse rows agree."""
    bits = np.float64(value).view(np.uint64) if value == value else np.uint64(1)
    return _random_bits(bits, np.uint64(column)) if value != 0 else np.uint64(0)


@compiled
def hash_rows(values: np.ndarray) -> np.ndarray:
    """A uint64 for each row of a matrix of floats. Zeros of either sign are equal, and so are all NaNs."""
    hashes = np.empty(len(values), np.uint64)
    for row in range(len(values)):
        total = np.uint64(0)
        for column in range(values.shape[1]):
            total += _hash_cell(column, values[row, column])
        hashes[row] = total
    return hashes


@compiled
def hash_ragged(starts: np.ndarray, indices: np.ndarray, values: np.ndarray | None) -> np.ndarray:
    """`hash_rows` for compressed sparse rows, whose entries may come in any order."""
    hashes = np.zeros(len(starts) - 1, np.uint64)
    for row in range(len(hashes)):
        for entry in range(starts[row], starts[row + 1]):
            hashes[row] += _hash_cell(indices[entry], 1.0 if values is None else values[entry])
    return hashes


def count_held_out(name: str, rows: int, share: float) -> int:
    check_share(share)
    if not 0 < (held_out := round(share * rows)) < rows:
        raise InputError(describe_empty_side(name, rows, share, to_train=bool(held_out)))
    return held_out


def check_share(share: float) -> None:
    if not 0 < share < 1:
        raise InputError(f"the validation fraction must be above 0 and below 1, not {share}")


def describe_empty_side(name: str, rows: int, share: float, *, to_train: bool) -> str:
    side = "train" if to_train else "validate"
    return f"a validation fraction of {share} of the {rows} rows of {name} leaves no rows to {side} on"


def choose_held_out(
    name: str,
    hashes: Iterable[Hashes],
    rows: int,
    share: float,
    seed: int,
    combinations: float | None = math.inf,
) -> HeldOut:
    """Hold out about `share` of the rows, in whole groups. `hashes` covers all rows, a block at a time.

    `combinations` is how many different inputs the columns allow: the product of their numbers of values,
    or infinity if one is continuous. With None the hashes are of the user's groups, which stay whole.
    """
    count_held_out(name, rows, share)
    key, blocks = derive_key(seed, "split"), iter(hashes)
    first = _take_first_rows(blocks)
    repeats = _study_repeats(*first, combinations)
    if rows > MOST_GROUPED_ROWS:
        masks = (lots < np.uint64(share * 2**64) for lots in _draw_lots(chain([first], blocks), repeats, key))
    else:
        numbers = _number_groups(first, repeats)
        count = int(numbers.max()) + 1
        held_out = min(max(round(share * count), 1), count - 1)
        masks = (mask for mask in [choose_evenly(count, held_out, key)(range(count))[numbers]])
    return partial(_unpack, _pack(masks, rows))


def choose_folds(
    hashes: Iterable[Hashes],
    rows: int,
    shares: Sequence[float],
    earlier: Cuts,
    combinations: float | None,
) -> tuple[Folds, Cuts]:
    """Assign whole groups to at most 256 folds, which get about these `shares` of them.

    A group's fold follows from its content and the cuts alone. So with `earlier` cuts, a row lies in the
    same fold whatever other rows there are now. The other arguments are those of `choose_held_out`.
    """
    key, blocks = derive_key(earlier.seed, "folds"), iter(hashes)
    first = _take_first_rows(blocks)
    repeats, places = _study_repeats(*first, combinations), np.cumsum(shares[:-1])
    if rows > MOST_GROUPED_ROWS:
        lots = map(_to_share, _draw_lots(chain([first], blocks), repeats, key))
    else:
        groups, pieces = _find_pieces(first, repeats)
        if (groups == groups[0]).all() and not pieces.any():
            pieces = np.arange(rows)  # all rows are the same, and yet each side needs one
        own = _to_share(random_bits(random_bits(np.uint64(key), groups), pieces.astype(np.uint64)))
        lots, places = map(np.asarray, [own]), _place_cuts(np.unique(own), places)
    cuts = Cuts(seed=earlier.seed, shares=tuple(shares), places=earlier.places or tuple(places.tolist()))
    folds = np.concatenate([np.searchsorted(cuts.places, each, "right").astype(np.uint8) for each in lots])
    return lambda part: folds[part.start : part.stop], cuts


def _to_share(bits: np.ndarray) -> np.ndarray:
    return np.asarray((bits >> np.uint64(11)) / 2**53)


def _place_cuts(lots: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Place each cut so that about its share of the sorted random keys (`lots`) comes before it.

    If there are few keys, they fill the first folds and the last.
    """
    counts = np.maximum(np.rint(shares * len(lots)).astype(np.intp), 1 + np.arange(len(shares)))
    return np.asarray(lots[np.minimum(counts, len(lots) - 1)])


def choose_evenly(rows: int, held_out: int, key: int) -> HeldOut:
    """Cut the rows into equal stretches, and give one side a run of rows from a random place in each.

    So both sides cover data that is sorted by class. Saved runs depend on exactly these rows.
    """
    in_runs = min(held_out, rows - held_out)
    stretches = max(1, min(in_runs, 2**62 // rows))  # the last keeps products within int64

    def mask(part: range) -> np.ndarray:
        first, last = part.start * stretches // rows, min(part.stop * stretches // rows + 2, stretches)
        stretch = np.arange(first, last + 1)
        runs_before, rest_before = stretch * in_runs // stretches, stretch * (rows - in_runs) // stretches
        lots = (random_bits(np.uint64(key), stretch[:-1].astype(np.uint64)) >> np.uint64(1)).astype(np.int64)
        offsets = rest_before[:-1] + lots % (np.diff(rest_before) + 1) - part.start
        starts, stops = ((offsets + each).clip(0, len(part)) for each in (runs_before[:-1], runs_before[1:]))
        chosen = np.full(len(part), in_runs != held_out)
        chosen[ranges(starts, stops)] = in_runs == held_out
        return chosen

    return mask


@dataclass(frozen=True)
class _Repeats:
    """What equal rows mean in some data."""

    by_target: bool  # only rows with equal targets too are a group
    natural: np.ndarray | None  # the hashes of the inputs whose groups are split up, or None for all
    copies: int  # how many times the data holds each of its rows, beyond what is natural

    def group(self, inputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A hash of each row's group, and whether that is split up."""
        loose = np.ones(len(inputs), bool) if self.natural is None else np.isin(inputs, self.natural)
        return np.where(loose | self.by_target, random_bits(inputs, targets), inputs), loose


def _take_first_rows(blocks: Iterator[Hashes]) -> Hashes:
    taken, rows = [], 0
    for block in blocks:
        taken.append(block)
        if (rows := rows + len(block[0])) > MOST_GROUPED_ROWS:
            break
    inputs, targets = map(np.concatenate, zip(*taken, strict=True))
    return inputs, targets


def _count(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.unique(hashes, return_counts=True)


def _study_repeats(inputs: np.ndarray, targets: np.ndarray, combinations: float | None) -> _Repeats:
    rows, (distinct, counts) = len(inputs), _count(inputs)
    if len(distinct) == rows or combinations is None:
        return _Repeats(False, distinct[:0], 1)
    pair_counts = _count(random_bits(inputs, targets))[1]
    pairs, copies = len(pair_counts), int(np.gcd.reduce(pair_counts))
    # Many inputs, among far more that are possible, are no truth table and no common cases.
    are_varied = len(distinct) > MOST_DISCRETE_VALUES and combinations > _ROOM_OF_VARIED_INPUTS * len(
        distinct
    )
    if pairs == len(distinct) and copies > _MOST_ACCIDENTAL_COPIES and not are_varied:
        copies = 1  # a truth table, say, that was tiled to make it long enough
    # Where equal inputs have many targets, and other inputs seldom share one, equal rows are no chance.
    is_continuous = pairs >= 1.5 * len(distinct) and len(_count(targets)[0]) > max(
        pairs / 2, MOST_DISCRETE_VALUES
    )
    are_repeated = rows >= _MANY_REPEATS * copies * len(distinct) and pairs >= 1.1 * len(distinct)
    if not (
        (are_repeated and (is_continuous or combinations < math.inf)) or 3 * len(distinct) >= combinations
    ):
        largest = (_LARGEST_VARIED_SHARE if are_varied else _LARGEST_GROUP_SHARE) * rows
        return _Repeats(False, distinct[counts > max(largest, _MANY_REPEATS)], copies)
    if is_continuous:
        is_large = pair_counts.max() > max(_LARGEST_GROUP_SHARE * rows, _MANY_REPEATS * copies)
        return _Repeats(True, None if is_large else distinct[:0], copies)
    return _Repeats(True, None, copies)


def _find_pieces(hashes: Hashes, repeats: _Repeats) -> tuple[np.ndarray, np.ndarray]:
    """The hash of each row's group, and the number of its piece if that group is split up."""
    groups, loose = repeats.group(*hashes)
    order = np.argsort(groups, kind="stable")
    sizes = _count(groups)[1]
    places = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    pieces = np.empty_like(order)
    pieces[order] = places % np.where(loose[order], np.repeat(sizes, sizes) // repeats.copies, 1)
    return groups, pieces


def _number_groups(hashes: Hashes, repeats: _Repeats) -> np.ndarray:
    """Each row's group. They are numbered in the order of their first rows, so that copies change nothing."""
    groups, pieces = _find_pieces(hashes, repeats)
    _, firsts, numbers = np.unique(
        random_bits(groups, pieces.astype(np.uint64)), return_index=True, return_inverse=True
    )
    if len(firsts) == 1:
        return np.arange(len(groups))  # all rows are the same, and yet each side needs one
    return np.asarray(np.argsort(np.argsort(firsts))[numbers])


def _draw_lots(blocks: Iterable[Hashes], repeats: _Repeats, key: int) -> Iterator[np.ndarray]:
    """A random uint64 for each row, which is the same within a group."""
    start = 0
    for block in blocks:
        groups, loose = repeats.group(*block)
        groups[loose] = start + np.flatnonzero(loose)
        start += len(groups)
        yield random_bits(np.uint64(key), groups)


def _pack(masks: Iterable[np.ndarray], rows: int) -> np.ndarray:
    bits, start = np.zeros(-(-rows // 8), np.uint8), 0
    for mask in masks:
        packed = np.packbits(np.append(np.zeros(start % 8, bool), mask))
        bits[start // 8 : start // 8 + len(packed)] |= packed
        start += len(mask)
    return bits


def _unpack(bits: np.ndarray, part: range) -> np.ndarray:
    unpacked = np.unpackbits(bits[part.start // 8 : -(-part.stop // 8)]).view(bool)
    return unpacked[part.start % 8 :][: len(part)]
