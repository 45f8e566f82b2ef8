"""Copying positions from files of any format to one file, filtered and mixed on the way."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain

import numpy as np

from ranvier.chess.formats import bulletformat
from ranvier.chess.formats.position_file import PositionFile
from ranvier.chess.formats.writer import Writer
from ranvier.data import Dataset
from ranvier.data.blocks import count_readers, read_ahead
from ranvier.data.cells import Cells
from ranvier.data.external_shuffle import interleave_series, shuffle_on_disk
from ranvier.data.game_split import Holdout, choose_holdouts
from ranvier.data.passes import choose_survivors
from ranvier.data.permutation import derive_key
from ranvier.errors import InputError
from ranvier.recipe import Filter

SHUFFLE_BUFFER_BYTES = 2**28


def convert(
    files: Sequence[Dataset],
    writer: Writer,
    rules: Filter,
    *,
    shuffle: bool,
    interleave: bool,
    seed: int,
    watch: Callable[[Iterator[np.ndarray], int], Iterator[np.ndarray]],
    valid: tuple[Writer, float] | None = None,
) -> int:
    """Returns how many positions were read. Those for `writer` pass through `watch`.

    `valid` is a second writer, and the share that it gets: the games that training would hold out.
    """
    datasets = [_filter_file(file, rules) for file in files]
    holdouts = choose_holdouts(datasets, valid[1], seed) if valid else [Holdout()] * len(datasets)
    interleave &= not shuffle
    counts: list[int] = []

    def records(number: int) -> Iterator[np.ndarray]:
        dataset, holdout = datasets[number], holdouts[number]

        def read(block: range) -> tuple[np.ndarray, np.ndarray, int]:
            pieces, marks, seen = [np.empty((0, 4), np.int64)], [np.empty(0, bool)], 0
            for batch, decoded in dataset.positions(block.start, block.stop, seed):
                pieces.append(writer.records(batch))
                marks.append(_are_held(holdout, block.start, batch))
                seen += decoded
            words, held = np.concatenate(pieces), np.concatenate(marks)
            if rules.skip:
                rows = choose_survivors(len(words), rules.skip, derive_key(seed, "skip", number, block.start))
                words, held = words[rows], held[rows]
            return words.compress(~held, axis=0), words.compress(held, axis=0), seen

        edges = sorted({*dataset.blocks().edges.tolist(), *holdout.cuts})
        blocks = map(range, edges, edges[1:])
        # Files that are interleaved are all open at once, so none of them reads ahead.
        for words, held, seen in (
            map(read, blocks) if interleave else read_ahead(read, blocks, count_readers())
        ):
            counts.append(seen)
            if valid:
                write_valid(held)
            yield words

    series = [records(number) for number in range(len(datasets))]
    pieces = interleave_series(series, [each.rows for each in datasets]) if interleave else chain(*series)
    share = (1 - rules.skip) * (1 - valid[1] if valid else 1)
    pieces = watch(pieces, max(1, round(sum(each.rows * each.mean_weight for each in datasets) * share)))
    if shuffle:
        size, key = sum(each.size for each in datasets), derive_key(seed, "piles")
        piles = shuffle_on_disk(map(Cells, pieces), size, SHUFFLE_BUFFER_BYTES, key, writer.path.parent)
        pieces = (rows for pile in piles for rows in np.array_split(pile.values, len(pile) // 2**16 + 1))
    with ExitStack() as stack:
        if valid:
            write_valid = stack.enter_context(valid[0].opened())
        write = stack.enter_context(writer.opened())
        for piece in pieces:
            write(piece)
        if valid and not (writer.count and valid[0].count):
            raise InputError(
                f"nothing was written, because holding out a fraction of {valid[1]} in whole games leaves "
                "one of the two files empty; give more games, or another fraction"
            )
        if not writer.count:
            raise InputError(f"{writer.path} was not written, because the filter drops every position")
    return sum(counts)


def _are_held(holdout: Holdout, slot: int, positions: np.ndarray) -> np.ndarray:
    """Which of these positions are held out. They must lie between the same two cuts as `slot`."""
    if (in_span := np.searchsorted(holdout.cuts, slot, side="right") % 2) or not holdout.test:
        return np.full(len(positions), in_span, bool)
    words = np.empty((len(positions), 4), np.int64)
    bulletformat.encode(words, positions)
    return holdout.test(words.view(np.uint8))


def _filter_file(dataset: Dataset, rules: Filter) -> PositionFile:
    if not isinstance(dataset, PositionFile):
        raise InputError(f"{dataset.name} holds no chess positions; only chess positions can be converted")
    if not dataset.has_scores:
        raise InputError(
            f"{dataset.name} has no scores, but every output format needs them; use the file as it is, or "
            "add scores with `data relabel`"
        )
    return dataset.filtered(rules)
