"""svmlight and libsvm text. It is parsed once, a block at a time, into arrays on disk.

Index `i` is column `i`, whether a file counts from 0 or from 1. A guess could differ between two files.
"""

import io
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ranvier.data.dataset import BLOCK_BYTES, Dataset, DerivedDataset
from ranvier.data.matrices import DenseMatrix, SparseMatrix, as_finite, check_indices
from ranvier.data.rows import row_of_entry
from ranvier.data.stored import Array, DataFile
from ranvier.data.temporary import TemporaryArray
from ranvier.errors import InputError
from ranvier.plan.samples import Samples
from ranvier.readers.bundles import Bundle
from ranvier.recipe.section import MAX_FEATURES

MAX_LINE_BYTES = 2**26
# Commas, NaN and a missing label pass here, so that the parser can say what is wrong.
_NUMBER = r"[-+]?(\d+(\.\d*|(,\d+)+)?|\.\d+|(?i:nan|inf))([eE][-+]?\d+)?"
_PAIR = rf"(\d+|qid):{_NUMBER}"
_SAMPLE = re.compile(rf"({_NUMBER}|{_PAIR})\s+{_PAIR}(\s+\d+:|$)")


def is_svmlight(head: bytes) -> bool:
    """Whether the text is svmlight, judged by the first line that holds more than a label."""
    lines = (_content(line) for line in head.decode("utf-8-sig", "replace").splitlines())
    return bool(_SAMPLE.match(next((each for each in lines if each and not re.fullmatch(_NUMBER, each)), "")))


def open_svmlight(file: DataFile) -> Bundle:
    starts, lines = TemporaryArray(file.name, np.int64), TemporaryArray(file.name, np.int64)
    indices, values, labels = (
        TemporaryArray(file.name, dtype) for dtype in (np.int32, np.float32, np.float32)
    )
    exact_labels = TemporaryArray(file.name, np.float64)
    starts.extend(np.zeros(1))
    features = 1
    for numbers, texts in _blocks(file):
        matrix, targets = _block(file.name, numbers, texts)
        starts.extend(matrix.indptr[1:].astype(np.int64) + indices.length)
        indices.extend(matrix.indices)
        values.extend(matrix.data)
        labels.extend(targets)
        exact_labels.extend(targets)
        lines.extend(np.array(numbers))
        features = max(features, matrix.shape[1])
    for each in (starts, lines, indices, values, labels, exact_labels):
        each.finish()
    inputs = SparseMatrix(
        file.name, (lines.length, features), starts.array(), indices.array(), values.array()
    )
    inputs.layout = replace(inputs.layout, open_ended=True)
    return {
        "inputs": lambda: _ByLine(inputs, lines.array()),
        "targets": lambda: _Labels(
            DenseMatrix(file.name, labels.array()), lines.array(), exact_labels.array()
        ),
    }


def _content(line: str) -> str:
    return line.partition("#")[0].strip()


def _blocks(file: DataFile) -> Iterator[tuple[list[int], list[str]]]:
    """The lines that hold samples, with their numbers."""
    with file.path.open(encoding="utf-8-sig", errors="replace") as text:
        first = 1
        while block := text.read(BLOCK_BYTES) + text.readline(MAX_LINE_BYTES + 1):
            lines = block.removesuffix("\n").split("\n")
            if len(lines[-1]) > MAX_LINE_BYTES:
                raise InputError(
                    f"{file.name}, line {first + len(lines) - 1}: a line can have at most {MAX_LINE_BYTES:,} "
                    "bytes"
                )
            if kept := {number: each for number, each in enumerate(map(_content, lines), first) if each}:
                yield list(kept), list(kept.values())
            first += len(lines)


def _block(name: str, numbers: list[int], lines: list[str]) -> tuple[Any, np.ndarray]:
    """A CSR matrix and its labels, checked."""

    def place(row: int) -> str:
        return f"{name}, line {numbers[row]}"

    parsed = _parse_lines(lines)
    if parsed is None:
        row = _first_failing(lines, _parse_lines)
        raise InputError(f"{place(row)}: {_fault(lines[row])}")
    matrix, labels = parsed
    check_indices(matrix.indices, MAX_FEATURES, lambda entry: place(row_of_entry(matrix.indptr, entry)))
    as_finite(matrix.data, lambda at: f"{place(row_of_entry(matrix.indptr, at))}, index {matrix.indices[at]}")
    as_finite(labels, lambda row: f"{place(row)}, label")
    return matrix, labels


def _parse_lines(lines: list[str]) -> tuple[Any, np.ndarray] | None:
    from sklearn.datasets import load_svmlight_file

    try:
        return tuple(load_svmlight_file(io.BytesIO("\n".join(lines).encode()), zero_based=True))
    except (ValueError, OverflowError):
        return None


def _first_failing(items: list[str], parse: Callable[[list[str]], object]) -> int:
    """The library does not say where it stopped, so find the shortest start on which it fails."""
    return bisect_left(range(len(items)), True, key=lambda last: parse(items[: last + 1]) is None)


def _fault(line: str) -> str:
    words = line.split()
    position = _first_failing(words, lambda start: _parse_lines([" ".join(start)]))
    if position == len(words):
        return "separate the entries with plain spaces or tabs"
    word, shown = words[position], repr(words[position][:40])
    if "," in word:
        return f"{shown} has a comma; write decimals with a point, and give each line only one label"
    if position == 0:
        return f"{shown} is not a label; begin each line with a number (for prediction, any number works)"
    if _parse_lines([f"0 {word}"]):
        return f"{shown} follows {words[position - 1][:40]!r}; the indices of a line must increase"
    return f"{shown} is not INDEX:VALUE, with an index from 0 to {MAX_FEATURES - 1} and a number"


class _ByLine(DerivedDataset):
    """Tells a row's place by its line."""

    def __init__(self, inner: Dataset, lines: Array) -> None:
        super().__init__(inner)
        self._lines = lines

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        return self.inner.read(start, stop, out)

    def place(self, row: int, *, of_target: bool = False) -> str:
        return f"{self.name}, line {self._lines[row : row + 1][0]}"


class _Labels(_ByLine):
    """The fingerprints of saved runs are of the labels in float32, so the exact ones lie beside those."""

    def __init__(self, inner: Dataset, lines: Array, exact: Array) -> None:
        super().__init__(inner, lines)
        self._exact = exact

    def read_exactly(self, start: int, stop: int) -> np.ndarray:
        return self._exact[start:stop].reshape(-1, 1)
