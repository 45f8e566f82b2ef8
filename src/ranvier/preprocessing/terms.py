"""The terms of a text: its words, and runs of words and of letters. Saved models depend on these numbers.

A term is stored in 32 bits: a hash of 28 bits, which is its key, and then how often the text has it.
"""

from typing import Any

import numpy as np

from ranvier.data.preprocessor import TERM_COUNT_BITS
from ranvier.preprocessing.tokenizer import SYMBOL, TEXT_TOKENIZER, UNSPACED, find_words, read_letters
from ranvier.system.jit import compiled, inlined

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_FNV_START, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_START_OF_A_PART = np.uint64(0x2545F4914F6CDD1D)
_MOST_COUNT = 2**TERM_COUNT_BITS - 1
_SHORTEST_PART, _EDGE = 3, 32
# A key's last bit says which of these it is.
_WORD, _RUN = 0, 1


def list_terms(
    data: np.ndarray, offsets: np.ndarray, ngrams: int, letter_ngrams: int, fold_case: bool
) -> tuple[np.ndarray, np.ndarray]:
    """How many different terms each text has, and those terms as int32. The texts are UTF-8."""
    rows, size = len(offsets) - 1, int(offsets[-1] - offsets[0])
    a_byte = ngrams + 2 + max(letter_ngrams - _SHORTEST_PART + 1, 0)
    counts, terms = np.empty(rows, np.int64), np.empty(rows + size * a_byte, np.uint32)
    longest, row, used = int(np.diff(offsets).max(initial=0)), 0, 0
    rules = TEXT_TOKENIZER.kinds, TEXT_TOKENIZER.folded, ngrams, letter_ngrams, fold_case
    while True:
        row, used, unknown = _list_terms(counts, terms, row, used, data, offsets, longest, *rules)
        if row == rows:
            return counts, terms[:used].view(np.int32).copy()
        TEXT_TOKENIZER.learn(unknown)


@compiled
def _list_terms(
    counts: np.ndarray,
    terms: np.ndarray,
    first: int,
    used: int,
    data: np.ndarray,
    offsets: np.ndarray,
    longest: int,
    all_kinds: np.ndarray,
    folded: np.ndarray,
    ngrams: int,
    letter_ngrams: int,
    fold_case: bool,
) -> tuple[int, int, int]:
    """From the row `first` on. It stops at a row with a letter that the tables lack, which it gives."""
    letters, kinds = np.empty(longest + 1, np.uint32), np.empty(longest + 1, np.uint8)
    starts, stops = np.empty(longest + 1, np.int64), np.empty(longest + 1, np.int64)
    words, padded = np.empty(longest + 1, np.uint64), np.empty(longest + 2, np.uint32)
    slots = np.empty(0, np.int32)
    for row in range(first, len(counts)):
        length, unknown = read_letters(letters, kinds, data[offsets[row] : offsets[row + 1]], all_kinds)
        if unknown >= 0:
            return row, used, unknown
        own, found, unspaced = terms[used:], 1, 0
        own[0] = _make_key(_FNV_START, _WORD)  # every text has the empty word, which serves as a bias
        for word in range(find_words(starts, stops, kinds[: length + 1])):
            spelt, kind = letters[starts[word] : stops[word]], kinds[starts[word]]
            plain = cased = _FNV_START
            for at in range(len(spelt)):
                padded[at + 1] = folded[spelt[at]] if fold_case else spelt[at]
                plain, cased = _add_letter(plain, padded[at + 1]), _add_letter(cased, spelt[at])
            own[found], own[found + 1] = _make_key(plain, _WORD), _make_key(cased, _WORD)
            found += 1 + (cased != plain)
            run = words[word] = _finish(plain)
            unspaced = unspaced + 1 if kind == UNSPACED else 0
            for before in range(1, min(ngrams + (unspaced > ngrams > 1), word + 1)):
                run = run * _MIXER + words[word - before]
                own[found], found = _make_key(run, _RUN), found + 1
            if letter_ngrams and kind != UNSPACED and kind != SYMBOL:
                padded[0] = padded[len(spelt) + 1] = _EDGE
                found = _list_parts(own, found, padded[: len(spelt) + 2], letter_ngrams)
        if len(slots) < 4 * found:
            slots = np.empty(8 * found, np.int32)
        counts[row] = _merge_repeats(own[:found], slots)
        used += counts[row]
    return len(counts), used, -1


@inlined
def _add_letter(bits: Any, letter: Any) -> Any:
    return (bits ^ np.uint64(letter)) * _FNV_PRIME


@inlined
def _finish(bits: Any) -> Any:
    return (bits ^ bits >> np.uint64(32)) * _MIXER


@inlined
def _make_key(bits: Any, kind: int) -> Any:
    return np.uint32(_finish(bits) >> np.uint64(33 + TERM_COUNT_BITS) << np.uint64(1) | np.uint64(kind))


@inlined
def _list_parts(keys: np.ndarray, found: int, word: np.ndarray, longest: int) -> int:
    for start in range(len(word) - _SHORTEST_PART + 1):
        bits = _add_letter(_add_letter(_START_OF_A_PART, word[start]), word[start + 1])
        for at in range(start + 2, min(start + longest, len(word))):
            bits = _add_letter(bits, word[at])
            keys[found], found = _make_key(bits, _RUN), found + 1
    return found


@inlined
def _merge_repeats(keys: np.ndarray, slots: np.ndarray) -> int:
    """Turns keys into terms, in place, and gives their number. `slots` has room for four times the keys."""
    size = 2
    while size < 2 * len(keys):
        size *= 2
    for slot in range(size):
        slots[slot] = -1
    count = 0
    for at in range(len(keys)):
        key = np.int64(keys[at])
        slot = int(key >> 1 & size - 1)
        while slots[slot] >= 0 and keys[slots[slot]] >> TERM_COUNT_BITS != key:
            slot = slot + 1 & size - 1
        place = slots[slot]
        if place < 0:
            slots[slot], keys[count], count = count, key << TERM_COUNT_BITS | 1, count + 1
        else:
            keys[place] += keys[place] & _MOST_COUNT < _MOST_COUNT
    return count


def are_runs(keys: np.ndarray) -> np.ndarray:
    """Whether each is a run of words or of letters, and not a word."""
    return np.asarray(keys & 1 == _RUN)
