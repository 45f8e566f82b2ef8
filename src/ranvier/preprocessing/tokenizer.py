"""Cuts text into words. Saved models depend on exactly these rules."""

import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ranvier.system.jit import compiled, inlined

# A symbol is a word by itself, and so is a letter of a script without spaces, with its marks.
# A mark only continues a word, and an apostrophe only lies within one.
_UNKNOWN, _GAP, _LETTER, _MARK, SYMBOL, _APOSTROPHE, UNSPACED = range(7)
_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"
_PLAIN_APOSTROPHE = ord("'")
_CODE_POINTS, _PAGE = 0x110000, 256
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and the Chinese characters.
UNSPACED_LETTER = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)


class Tokens(NamedTuple):
    text: str
    starts: np.ndarray
    stops: np.ndarray

    def list_words(self) -> list[str]:
        spans = zip(self.starts.tolist(), self.stops.tolist(), strict=True)
        return [self.text[start:stop] for start, stop in spans]


class Tokenizer:
    """Its tables give each code point's kind and its lower case. They are filled in as letters are met."""

    def __init__(self, classify: Callable[[str], int]) -> None:
        self._classify = classify
        self.kinds, self.folded = np.zeros(_CODE_POINTS, np.uint8), np.zeros(_CODE_POINTS, np.uint32)

    def learn(self, letter: int) -> None:
        """Fill the tables for a letter and its neighbours.

        The kind is written last, because other threads take it to mean that both tables are ready.
        """
        for code in range(first := letter - letter % _PAGE, first + _PAGE):
            folded = (each := chr(code)).casefold()
            self.folded[code] = ord(folded) if len(folded) == 1 else code
            self.kinds[code] = _APOSTROPHE if each in _APOSTROPHES else self._classify(each)

    def find(self, text: str) -> Tokens:
        letters = np.frombuffer(f"{text} ".encode("utf-32-le", "surrogatepass"), "<u4")
        for page in np.unique(letters[self.kinds[letters] == _UNKNOWN] // _PAGE).tolist():
            self.learn(page * _PAGE)
        starts, stops = np.empty((2, len(letters)), np.int64)
        count = _find_words_of_text(starts, stops, self.kinds[letters])
        return Tokens(text, starts[:count], stops[:count])


@inlined
def read_letters(
    letters: np.ndarray, kinds: np.ndarray, utf8: np.ndarray, all_kinds: np.ndarray
) -> tuple[int, int]:
    """Decodes a text, and adds a gap. Gives its length, and a letter that `all_kinds` lacks or else -1."""
    at = length = 0
    while at < len(utf8):
        letter, at = int(utf8[np.uint64(at)]), at + 1
        if letter >= 0xC0:
            more = 1 + (letter >= 0xE0) + (letter >= 0xF0)
            letter &= 0x3F >> more
            for place in range(at, min(at + more, len(utf8))):
                letter = letter << 6 | utf8[place] & 0x3F
            letter, at = min(letter, _CODE_POINTS - 1), at + more
        kind = all_kinds[np.uint64(letter)]
        if kind == _UNKNOWN:
            return length, letter
        letter = _PLAIN_APOSTROPHE if kind == _APOSTROPHE else letter
        letters[np.uint64(length)], kinds[np.uint64(length)], length = letter, kind, length + 1
    kinds[length] = _GAP
    return length, -1


@inlined
def find_words(starts: np.ndarray, stops: np.ndarray, kinds: np.ndarray) -> int:
    """Gives the number of words. The outputs are as long as `kinds`, which must end with a gap."""
    at = count = 0
    while at < len(kinds):
        start, at = at, at + 1
        if kinds[start] == _LETTER:
            while _LETTER <= kinds[at] <= _MARK or (kinds[at] == _APOSTROPHE and kinds[at + 1] == _LETTER):
                at += 1
        elif kinds[start] == UNSPACED:
            while kinds[at] == _MARK:
                at += 1
        elif kinds[start] != SYMBOL:
            continue
        starts[count], stops[count] = start, at
        count += 1
    return count


@compiled
def _find_words_of_text(starts: np.ndarray, stops: np.ndarray, kinds: np.ndarray) -> int:
    return find_words(starts, stops, kinds)


def _classify_in_text(letter: str) -> int:
    """Punctuation and emoji say much about a text's tone and its author."""
    category = unicodedata.category(letter)[0]
    if category in "LN":
        return UNSPACED if UNSPACED_LETTER.match(letter) else _LETTER
    return _MARK if category == "M" else SYMBOL if category in "PS" else _GAP


def _classify_in_format_1(letter: str) -> int:
    category = unicodedata.category(letter)
    return _LETTER if category[0] in "LNM" else SYMBOL if category == "So" or letter in "!?" else _GAP


def _classify_in_corpus(letter: str) -> int:
    """An underscore joins the words of a phrase, as in new_york."""
    if letter.isalnum() or letter == "_":
        return _LETTER
    return _MARK if unicodedata.category(letter)[0] == "M" else _GAP


TEXT_TOKENIZER, CORPUS_TOKENIZER = Tokenizer(_classify_in_text), Tokenizer(_classify_in_corpus)
FORMAT_1_TOKENIZER = Tokenizer(_classify_in_format_1)
