"""Plain text as a vocabulary, and as every window of its words."""

import re
import sys
import tempfile
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from ranvier.data import Layout, Source
from ranvier.data.combining import chained
from ranvier.data.source import digest
from ranvier.errors import InputError
from ranvier.files import writing_scratch
from ranvier.fitted import UNKNOWN_WORD, Vocabulary
from ranvier.recipe.inputs import WordsInput
from ranvier.records.windows import NUMBER, as_records
from ranvier.samples import Samples

MOST_WORD_LETTERS = 2**16
_CHUNK_LETTERS = 2**20


class Corpus:
    """The files are read once. Their words wait in temporary files, numbered in order of appearance."""

    def __init__(self, paths: Sequence[Path], input: WordsInput) -> None:
        self._input = input
        self._numbers: defaultdict[str, int] = defaultdict()
        self._numbers.default_factory = self._numbers.__len__
        self._counts = np.zeros(0, np.int64)
        self._texts = [(path, *self._numbered(path)) for path in paths]

    def _numbered(self, path: Path) -> tuple[np.ndarray, int]:
        """A file's words, and their checksum."""
        checksum = 0
        with writing_scratch(), tempfile.TemporaryFile() as spill:
            for words in _word_lists(path, self._input.lowercase):
                numbers = np.fromiter(map(self._numbers.__getitem__, words), NUMBER, len(words))
                counts = np.bincount(numbers, minlength=len(self._numbers))
                counts[: len(self._counts)] += self._counts
                self._counts, checksum = counts, zlib.crc32(" ".join([*words, ""]).encode(), checksum)
                spill.write(numbers.data)
            if (length := spill.tell() // NUMBER.itemsize) < self._input.window:
                raise InputError(f"{path} has {length} words, too few for a window of {self._input.window}")
            spill.flush()
            return np.memmap(spill, NUMBER, "r"), checksum

    def vocabulary(self) -> Vocabulary:
        words, ranking = list(self._numbers), np.argsort(-self._counts, kind="stable")
        common = ranking[self._counts[ranking] >= self._input.min_count][: self._input.vocabulary - 1]
        if not len(common):
            raise InputError(f"no word occurs {self._input.min_count} times; lower input.min_count")
        return Vocabulary(words=(UNKNOWN_WORD, *(words[number] for number in common)))

    def windows(self, vocabulary: Vocabulary) -> Source:
        known = {word: number for number, word in enumerate(vocabulary.words)}
        renumbering = np.array([known.get(word, 0) for word in self._numbers], NUMBER)
        return chained([_Windows(*text, renumbering, self._input.window) for text in self._texts])


@cache
def _word() -> re.Pattern[str]:
    """Python's word characters lack the marks, such as the vowels of Hindi."""
    marks = "".join(each for each in map(chr, range(sys.maxunicode)) if unicodedata.category(each)[0] == "M")
    # Beyond the first plane a set is searched one by one, so the ends of most words are ruled out first.
    run = rf"\w+(?:(?=[^\0-\u02ff])[{marks}]\w*)*"
    return re.compile(f"{run}(?:'{run})*")


def _word_lists(path: Path, lowercase: bool) -> Iterator[list[str]]:
    def words(text: str) -> list[str]:
        text = unicodedata.normalize("NFC", text.lower() if lowercase else text)
        return _word().findall(text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))

    try:
        with path.open(encoding="utf-8-sig") as file:
            unfinished = ""
            while chunk := file.read(_CHUNK_LETTERS):
                if "\0" in chunk:
                    raise InputError(f"{path} is not plain text; unpack it, or save it as UTF-8")
                text = unfinished + chunk
                cut = max(map(text.rfind, " \n\t")) + 1
                unfinished = text[cut:]
                if len(unfinished) > MOST_WORD_LETTERS:
                    raise InputError(f"{path} has over {MOST_WORD_LETTERS:,} letters with no space between")
                yield words(text[:cut])
            yield words(unfinished)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 30, 0) : error.end]
        raise InputError(
            f"{path}: the last byte of {near!r} is not UTF-8; unpack it, or save it as UTF-8"
        ) from None


class _Windows(Source):
    def __init__(
        self, path: Path, words: np.ndarray, checksum: int, renumbering: np.ndarray, window: int
    ) -> None:
        self.name, self.rows = str(path), len(words) - window + 1
        self.layout = Layout("records", NUMBER.itemsize * window)
        self.row_bytes = self.layout.features
        self._words, self._checksum, self._renumbering, self._window = words, checksum, renumbering, window

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        words = self._renumbering[self._words[start : stop + self._window - 1]]
        return Samples(as_records(np.lib.stride_tricks.sliding_window_view(words, self._window)))

    def place(self, row: int, *, of_target: bool = False) -> str:
        return f"{self.name}, from word {row + 1}"

    @property
    def fingerprint(self) -> str:
        return digest(self._checksum, self.rows)
