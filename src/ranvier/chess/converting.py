"""Copying positions from files of any format to one file, filtered and mixed on the way."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from ranvier.chess.formats import FORMATS
from ranvier.chess.formats.source import PositionFile
from ranvier.chess.formats.writing import Writer
from ranvier.data import open_inputs
from ranvier.data.mixing import interleaved, shuffled_on_disk
from ranvier.data.permutation import key_for
from ranvier.data.reading import ahead, reader_count
from ranvier.data.skipping import survivors
from ranvier.errors import InputError
from ranvier.recipe import Filter

SHUFFLE_BUFFER_BYTES = 2**28


def convert(
    paths: Sequence[Path],
    writer: Writer,
    rules: Filter,
    *,
    shuffle: bool,
    interleave: bool,
    seed: int,
    watch: Callable[[Iterator[np.ndarray], int], Iterator[np.ndarray]],
) -> tuple[int, int]:
    """Returns how many positions were written, and how many read. They pass through `watch`."""
    sources = [_opened(path, rules) for path in paths]
    interleave &= not shuffle
    counts: list[int] = []

    def records(number: int) -> Iterator[np.ndarray]:
        def read(block: range) -> tuple[np.ndarray, int]:
            pieces, seen = [np.empty((0, 4), np.int64)], 0
            for batch, decoded in sources[number].positions(block.start, block.stop):
                pieces.append(writer.records(batch))
                seen += decoded
            words = np.concatenate(pieces)
            if rules.skip:
                words = words[survivors(len(words), rules.skip, key_for(seed, "skip", number, block.start))]
            return words, seen

        # Files that are interleaved are all open at once, so none of them reads ahead.
        blocks = sources[number].blocks()
        for words, seen in map(read, blocks) if interleave else ahead(read, blocks, reader_count()):
            counts.append(seen)
            yield words

    series = [records(number) for number in range(len(sources))]
    pieces = interleaved(series, [each.rows for each in sources]) if interleave else chain(*series)
    pieces = watch(pieces, max(1, round(sum(each.rows for each in sources) * (1 - rules.skip))))
    if shuffle:
        size = sum(each.size for each in sources)
        pieces = shuffled_on_disk(pieces, size, SHUFFLE_BUFFER_BYTES, seed, writer.path.parent)
    return writer.write(pieces), sum(counts)


def _opened(path: Path, rules: Filter) -> PositionFile:
    source = open_inputs(path, FORMATS)
    if not isinstance(source, PositionFile):
        raise InputError(f"{path} holds no chess positions, and only those can be converted")
    return source.filtered(rules)
