"""Pretrained word vectors, from which the rows of a text's words start."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from ranvier.data.preprocessor import TERM_COUNT_BITS, Columns, TermsColumn
from ranvier.data.stored import DataFile
from ranvier.errors import InputError, spell_setting
from ranvier.preprocessing.columns.texts import read_terms
from ranvier.readers.text import read_lines
from ranvier.recipe import Recipe, Sparse
from ranvier.recipe.members import name_member_layer

MOST_WORDS = 100_000
_LENGTH = 0.5


@dataclass(frozen=True)
class WordVectors:
    name: str
    words: list[str]
    vectors: np.ndarray

    def find_keys(self, column: TermsColumn) -> tuple[np.ndarray, np.ndarray]:
        """The keys of the entries that are one word, in order, and the first entry of each."""
        words = [word.lower() for word in self.words] if column.fold_case else self.words
        plain = TermsColumn(name="", ngrams=1, fold_case=column.fold_case, missing=())
        counts, terms = read_terms(pa.array(words, pa.string()), plain, ())
        entries = np.flatnonzero(counts == 2)  # after the empty word
        found = terms.view(np.uint32)[np.cumsum(counts)[entries] - 1]
        is_single = found % 2**TERM_COUNT_BITS == 1
        keys, firsts = np.unique(found[is_single] >> TERM_COUNT_BITS, return_index=True)
        return keys, entries[is_single][firsts]

    def fill_table(self, recipe: Recipe, fitted: Columns) -> dict[str, np.ndarray]:
        """The first weights of the sparse layer. Features without a vector start at zero."""
        layers = zip(recipe.layer_names, recipe.layers, strict=True)
        name, layer = next(((name, each) for name, each in layers if isinstance(each, Sparse)), ("", None))
        texts = [each for each in fitted.columns if isinstance(each, TermsColumn)]
        if not (texts and layer and layer.units == self.vectors.shape[1]):
            raise InputError(
                f"{self.name}: its vectors need a column of text, and a sparse layer of "
                f"{self.vectors.shape[1]} units, as with "
                f"{spell_setting('layers.0.units', self.vectors.shape[1])}"
            )
        centered = self.vectors - self.vectors.mean(axis=0)
        scaled = centered * np.float32(_LENGTH / (np.linalg.norm(centered, axis=1).mean() or 1))
        table, first = np.zeros((fitted.width, scaled.shape[1]), np.float32), 0
        for column in fitted.columns:
            if isinstance(column, TermsColumn):
                keys, entries = self.find_keys(column)
                _, places, found = np.intersect1d(
                    np.frombuffer(column.keys, "<u4"), keys, return_indices=True
                )
                table[first + places] = scaled[entries[found]]
            first += column.width
        return {
            f"{name_member_layer(name, at, recipe.members)}.weights": table for at in range(recipe.members)
        }


def read_vectors(path: Path) -> WordVectors:
    """The first `MOST_WORDS` lines, each a word and its numbers, as word2vec, fastText and GloVe write."""
    file, words, blocks = DataFile(path), list[str](), list[np.ndarray]()
    for first, lines in read_lines(file, "utf-8", "\n"):
        rows = {
            at: row for at, line in enumerate(lines, first) if (row := line.replace("\t", " ").strip(" \r"))
        }
        if (
            not words
            and rows
            and all(map(str.isdecimal, sizes := rows[min(rows)].split()))
            and len(sizes) == 2
        ):
            del rows[min(rows)]
        if rows:
            width = blocks[0].shape[1] if blocks else rows[min(rows)].count(" ")
            parts = {at: row.rsplit(" ", width) for at, row in rows.items()}
            words += (each[0] for each in parts.values())
            blocks.append(np.array([_read_numbers(file, at, each[1:], width) for at, each in parts.items()]))
        if len(words) >= MOST_WORDS:
            break
    if not words:
        raise InputError(f"{file.name} has no word vectors")
    return WordVectors(file.name, words[:MOST_WORDS], np.concatenate(blocks)[:MOST_WORDS])


def _read_numbers(file: DataFile, line: int, cells: list[str], width: int) -> np.ndarray:
    try:
        numbers = np.array(cells, np.float64)
    except ValueError:
        numbers = np.empty(0)
    if not (len(numbers) == width > 0 and (np.abs(numbers) < 1e15).all()):
        raise InputError(f"{file.name}, line {line}: expected a word and then {width or 'its'} numbers")
    return numbers.astype(np.float32)
