"""Hashes categories, and the words of a text of format 1. Saved models depend on exactly these numbers."""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ranvier.data.preprocessor import Hash, HashedColumn, TextColumn
from ranvier.preprocessing.columns.keys import read_key
from ranvier.preprocessing.tokenizer import FORMAT_1_TOKENIZER
from ranvier.readers.columns import Column, factorize, is_text, list_cells, view_bytes
from ranvier.system.jit import compiled, inlined

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_FNV_START, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_SPACE, _POINT, _ZERO, _UPPER_A, _UPPER_Z = b" .0AZ"
_TEXTS_AT_ONCE = 2**11


@inlined
def _finish(bits: Any) -> Any:
    """FNV's low bits are weak, and a remainder takes just those."""
    bits = (bits ^ bits >> np.uint64(32)) * _MIXER
    return bits ^ bits >> np.uint64(29)


@compiled
def _hash_bytes(
    hashes: np.ndarray, are_keys: np.ndarray, data: np.ndarray, offsets: np.ndarray, lower: bool
) -> None:
    """Also says of each cell whether lower case is all that `make_key` would have changed."""
    for row in range(len(hashes)):
        cell, bits, highest = data[offsets[row] : offsets[row + 1]], _FNV_START, 0
        for byte in cell:
            highest |= byte
            bits = (bits ^ np.uint64(byte + 32 * (lower and _UPPER_A <= byte <= _UPPER_Z))) * _FNV_PRIME
        last = len(cell) - 1
        while last > 0 and cell[last] == _ZERO:
            last -= 1
        is_trimmed = last < 0 or (cell[0] != _SPACE and cell[-1] != _SPACE and cell[last] != _POINT)
        hashes[row], are_keys[row] = _finish(bits), highest < 128 and is_trimmed


def _hash_cells(column: Column, lower: bool) -> tuple[np.ndarray, np.ndarray]:
    hashes, are_keys = np.empty(len(column), np.uint64), np.empty(len(column), bool)
    _hash_bytes(hashes, are_keys, *view_bytes(column), lower)
    return hashes, are_keys


def hash_keys(keys: Sequence[str], hash: Hash) -> np.ndarray:
    if hash == "fnv":
        return _hash_cells(pa.array(keys, pa.string()), lower=False)[0]
    digests = {key: hashlib.md5(key.encode(), usedforsecurity=False).digest()[8:] for key in set(keys)}
    return np.frombuffer(b"".join(map(digests.__getitem__, keys)), "<u8")


def hash_categories(column: Column, fitted: HashedColumn, missing: Collection[str]) -> np.ndarray:
    """The uint64 hash of each cell's key."""

    def hash_each(column: Column) -> np.ndarray:
        cells, codes = factorize(column)
        keys = [read_key(cell, fitted, missing) for cell in cells]
        if fitted.trims_zeros:
            keys = [key.lstrip("0") or key[:1] for key in keys]
        return hash_keys(keys, fitted.hash)[codes]

    if not isinstance(column, list) and column.type == pa.int64():
        column = column.cast(pa.string())
    if not is_text(column) or fitted.hash == "md5":
        return hash_each(column)
    trimmed = pc.ascii_ltrim(column, "0") if fitted.trims_zeros else column
    folded, are_keys = _hash_cells(trimmed, lower=True)
    hashes = folded if fitted.fold_case else _hash_cells(trimmed, lower=False)[0]
    absent = ["", *fitted.missing, *missing, *(key.lstrip("0") for key in missing)]
    others = ~are_keys | np.isin(folded, hash_keys(absent, "fnv"))
    if others.any():
        hashes[others] = hash_each(column.filter(others))
    return hashes


def _hash_words(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Which text each word is in, and its hash."""
    tokens = FORMAT_1_TOKENIZER.find(" ".join(texts))
    ends = np.cumsum([len(text) + 1 for text in texts])
    return np.searchsorted(ends, tokens.starts, side="right"), hash_keys(tokens.list_words(), "md5")


def hash_text(column: Column, fitted: TextColumn, missing: Collection[str]) -> tuple[np.ndarray, np.ndarray]:
    """How many features each row has, and those features as int32."""
    counts, features = [], []
    for start in range(0, len(column), _TEXTS_AT_ONCE):
        cells = column[start : start + _TEXTS_AT_ONCE]
        texts = [read_key(cell, fitted, missing) for cell in list_cells(cells)]
        rows, hashes = _hash_words(texts)
        runs, found = hashes, np.full((len(hashes), fitted.ngrams), -1, np.int32)
        for extra in range(min(fitted.ngrams, len(hashes))):
            if extra:
                runs = runs[:-1] * _MIXER + hashes[extra:]
            buckets = ((runs ^ runs >> np.uint64(32)) % np.uint64(fitted.buckets)).astype(np.int32)
            found[: len(runs), extra] = np.where(rows[: len(runs)] == rows[extra:], buckets, -1)
        counts.append(np.bincount(rows, (found >= 0).sum(axis=1), len(texts)))
        features.append(found[found >= 0])
    return np.concatenate(counts), np.concatenate(features)
