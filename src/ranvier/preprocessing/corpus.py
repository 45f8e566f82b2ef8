"""Plain text as a vocabulary, and as every window of its words."""

import re
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ranvier.data import Dataset, Layout
from ranvier.data.composite import chain_datasets
from ranvier.data.dataset import digest
from ranvier.data.preprocessor import UNKNOWN_WORD, Vocabulary
from ranvier.data.stored import StoredArray, error_context
from ranvier.data.temporary import TemporaryArray
from ranvier.errors import InputError
from ranvier.plan.samples import Samples
from ranvier.preprocessing.tokenizer import CORPUS_TOKENIZER
from ranvier.preprocessing.windows import NUMBER, as_records
from ranvier.recipe.inputs import WordsInput

MOST_WORD_LETTERS = 2**16
_CHUNK_LETTERS = 2**20
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the latter stand for bytes that are not UTF-8


class Corpus:
    """The files are read once. Their words wait in temporary files, numbered in order of appearance."""

    def __init__(self, paths: Sequence[Path], input: WordsInput) -> None:
        self._input = input
        self._numbers: defaultdict[str, int] = defaultdict()
        self._numbers.default_factory = self._numbers.__len__
        self._counts = np.zeros(0, np.int64)
        self._texts = [(path, *self._number_words(path)) for path in paths]

    def _number_words(self, path: Path) -> tuple[StoredArray, int]:
        """A file's words, and their checksum."""
        stored, checksum = TemporaryArray(str(path), NUMBER.type), 0
        for words in _read_words(path, self._input.lowercase):
            numbers = np.fromiter(map(self._numbers.__getitem__, words), NUMBER, len(words))
            counts = np.bincount(numbers, minlength=len(self._numbers))
            counts[: len(self._counts)] += self._counts
            self._counts, checksum = counts, zlib.crc32(" ".join([*words, ""]).encode(), checksum)
            stored.extend(numbers)
        if stored.length < self._input.window:
            raise InputError(
                f"{path} has {stored.length} words, too few for a window of {self._input.window}"
            )
        return stored.finish().array(), checksum

    def vocabulary(self) -> Vocabulary:
        words, ranking = list(self._numbers), np.argsort(-self._counts, kind="stable")
        common = ranking[self._counts[ranking] >= self._input.min_count][: self._input.vocabulary - 1]
        if not len(common):
            raise InputError(f"no word occurs at least {self._input.min_count} times; lower input.min_count")
        return Vocabulary(words=(UNKNOWN_WORD, *(words[number] for number in common)))

    def windows(self, vocabulary: Vocabulary) -> Dataset:
        known = {word: number for number, word in enumerate(vocabulary.words)}
        renumbering = np.array([known.get(word, 0) for word in self._numbers], NUMBER)
        return chain_datasets([_Windows(*text, renumbering, self._input.window) for text in self._texts])


def _read_words(path: Path, lowercase: bool) -> Iterator[list[str]]:
    def tokenize(text: str) -> list[str]:
        text = unicodedata.normalize("NFC", text.lower() if lowercase else text)
        return CORPUS_TOKENIZER.find(text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")).list_words()

    def refuse(text: str, at: int, cause: str) -> InputError:
        line = lines_before + text.count("\n", 0, at) + 1
        return InputError(f"{path}, line {line}: {cause}")

    lines_before, unfinished = 0, ""
    with error_context(str(path)), path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        while chunk := file.read(_CHUNK_LETTERS):
            text = unfinished + chunk
            if found := _NOT_TEXT.search(text):
                byte, kind = ord(found[0]) & 255, "plain text" if found[0] == "\0" else "UTF-8"
                cause = f"the byte {byte:#04x} is not {kind}; unpack the file, or save it as UTF-8"
                raise refuse(text, found.start(), cause)
            cut = max(map(text.rfind, " \n\t")) + 1
            if len(unfinished := text[cut:]) > MOST_WORD_LETTERS:
                cause = (
                    f"it has over {MOST_WORD_LETTERS:,} letters with no space between them; separate the "
                    "words"
                )
                raise refuse(text, cut, cause)
            lines_before += text.count("\n")
            yield tokenize(text[:cut])
        yield tokenize(unfinished)


class _Windows(Dataset):
    def __init__(
        self, path: Path, words: StoredArray, checksum: int, renumbering: np.ndarray, window: int
    ) -> None:
        self.name, self.rows = str(path), words.shape[0] - window + 1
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
