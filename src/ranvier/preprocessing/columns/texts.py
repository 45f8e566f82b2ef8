"""A column of text: from cells to their terms, the choice of a vocabulary, and from terms to TF-IDF rows."""

from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from ranvier.data.blocks import count_readers, read_ahead
from ranvier.data.preprocessor import TERM_COUNT_BITS, TermsColumn
from ranvier.data.stored import error_context
from ranvier.errors import warn
from ranvier.plan.samples import SparseRows
from ranvier.preprocessing.terms import are_runs, list_terms
from ranvier.readers.columns import Column, is_text, list_cells, view_bytes
from ranvier.readers.spellings import SPACES, spell_cell
from ranvier.system.jit import compiled

_BYTES_AT_ONCE = 2**20
_LONGEST_MISSING = 100
# Past so many different terms, the rarest so far are forgotten.
_MOST_COUNTED = 2**22
# A term of one text teaches little. It is kept only if there are no more terms than this in all.
_FEW_TERMS = 2**16
_RARITY_POWER, _WEIGHT_OF_A_RUN, _STEPS_OF_A_WEIGHT = 1.25, 0.6, 6
_BY_COUNT = np.log(np.maximum(np.arange(2**TERM_COUNT_BITS), 1), dtype=np.float64).round(6) + 1


def read_terms(
    column: Column, fitted: TermsColumn, missing: Collection[str]
) -> tuple[np.ndarray, np.ndarray]:
    """How many terms each cell has, and those terms."""
    if not is_text(column):
        with error_context(f"the column {fitted.name!r}"):
            column = pa.array(
                ["" if cell != cell else spell_cell(cell) for cell in list_cells(column)], pa.string()
            )
    absent = pa.array([*fitted.missing, *missing], pa.string())

    def read(span: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        cells = _blank_missing(column[span[0] : span[1]], absent)
        if not pc.all(pc.string_is_ascii(cells)).as_py():
            cells = pc.utf8_normalize(cells, "NFKD")
        return list_terms(*view_bytes(cells), fitted.ngrams, fitted.letter_ngrams, fitted.fold_case)

    offsets = view_bytes(column := column.fill_null(""))[1]
    edges = np.searchsorted(offsets, np.arange(offsets[0] + _BYTES_AT_ONCE, offsets[-1], _BYTES_AT_ONCE))
    spans = list(pairwise([0, *edges.tolist(), len(column)]))
    pieces = read_ahead(read, spans, count_readers()) if spans[1:] else map(read, spans)
    counts, terms = map(np.concatenate, zip(*pieces, strict=True))
    return counts, terms


def _blank_missing(cells: Column, absent: Column) -> Column:
    short = pc.if_else(pc.less(pc.binary_length(cells), _LONGEST_MISSING), cells, None)
    is_absent = pc.is_in(pc.utf8_lower(pc.utf8_trim(short, SPACES)), absent)
    return pc.if_else(is_absent, "", cells) if is_absent.true_count else cells


def fit_vocabulary(
    column: TermsColumn, blocks: Iterable[np.ndarray], rows: int, most: int, given: np.ndarray | None = None
) -> TermsColumn:
    """Keeps the `most` terms that the most rows have, the commonest first, and the keys that are `given`."""
    keys, counts = _count_keys(blocks)
    order = np.argsort(-counts, kind="stable")
    order = order[: min(most, len(keys) if len(keys) <= _FEW_TERMS else max(np.count_nonzero(counts > 1), 1))]
    keys, counts = keys[order], counts[order]
    if given is not None:
        others = np.setdiff1d(given, keys)
        if len(others) == len(given):
            warn(f"no word of the column {column.name!r} has a pretrained vector.")
        keys, counts = np.append(keys, others), np.append(counts, np.ones(len(others), np.int64))
    weights = (1 + np.log((1 + rows) / (1 + counts))) ** _RARITY_POWER
    steps = np.rint(_STEPS_OF_A_WEIGHT * weights * np.where(are_runs(keys), _WEIGHT_OF_A_RUN, 1))
    return structs.replace(
        column, keys=keys.astype("<u4").tobytes(), weights=steps.clip(1, 255).astype(np.uint8).tobytes()
    )


def _count_keys(blocks: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The keys in order, and how many rows have each. Memory is bounded, so rare ones may count too low."""
    keys, counts = np.empty(0, np.uint32), np.empty(0, np.int64)
    for terms in _join_blocks(blocks):
        new, repeats = np.unique(terms.view(np.uint32) >> TERM_COUNT_BITS, return_counts=True)
        places = np.searchsorted(keys, new)
        is_known = np.append(keys, np.uint32(2**32 - 1))[places] == new
        counts[places[is_known]] += repeats[is_known]
        keys = np.insert(keys, places[~is_known], new[~is_known])
        counts = np.insert(counts, places[~is_known], repeats[~is_known])
        if len(keys) > _MOST_COUNTED:
            kept = np.sort(np.argsort(-counts, kind="stable")[: _MOST_COUNTED * 3 // 4])
            keys, counts = keys[kept], counts[kept]
    return keys, counts


def _join_blocks(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    waiting: list[np.ndarray] = []
    for block in blocks:
        waiting.append(block)
        if sum(map(len, waiting)) >= 2 * _MOST_COUNTED:
            yield np.concatenate(waiting)
            waiting = []
    if waiting:
        yield np.concatenate(waiting)


def weigh_terms(column: TermsColumn, counts: np.ndarray, terms: np.ndarray) -> SparseRows:
    """Rows of length 1, with a feature for each term of the vocabulary."""
    starts = np.zeros(len(counts) + 1, np.int64)
    indices, values = np.empty(len(terms), np.int32), np.empty(len(terms), np.float32)
    given = counts.astype(np.int64), np.require(terms.view(np.uint32), requirements=["C", "A", "W"])
    _weigh(starts, indices, values, *given, _make_index(column.keys, column.weights), _BY_COUNT)
    return SparseRows(starts, indices[: starts[-1]], values[: starts[-1]], len(column.weights))


@lru_cache(maxsize=8)
def _make_index(keys: bytes, weights: bytes) -> np.ndarray:
    """A hash table, at most half full. A slot has a key in 28 bits, its place in 28, and its weight."""
    slots = np.zeros(2 ** (2 * len(weights)).bit_length(), np.uint64)
    _fill_slots(slots, np.frombuffer(keys, "<u4").astype(np.int64), np.frombuffer(weights, np.uint8))
    return slots


@compiled
def _fill_slots(slots: np.ndarray, keys: np.ndarray, weights: np.ndarray) -> None:
    last = len(slots) - 1
    for place in range(len(keys)):
        slot = keys[place] >> 1 & last
        while slots[slot]:
            slot = slot + 1 & last
        slots[slot] = keys[place] << 36 | place << 8 | max(weights[place], 1)


@compiled
def _weigh(
    starts: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    counts: np.ndarray,
    terms: np.ndarray,
    slots: np.ndarray,
    by_count: np.ndarray,
) -> None:
    last, read, used = len(slots) - 1, 0, 0
    for row in range(len(counts)):
        squares = 0.0
        for term in terms[read : read + counts[row]]:
            key = np.int64(term >> TERM_COUNT_BITS)
            slot = key >> 1 & last
            while slots[slot] and np.int64(slots[slot] >> np.uint64(36)) != key:
                slot = slot + 1 & last
            found = slots[slot]
            value = by_count[term & len(by_count) - 1] * (np.int64(found) & 255)
            indices[used], values[used] = np.int64(found) >> 8 & 2**28 - 1, value
            squares, used = squares + value * value, used + (found != 0)
        scale = np.float32(1 / np.sqrt(squares))
        for entry in range(starts[row], used):
            values[entry] *= scale
        starts[row + 1], read = used, read + counts[row]
