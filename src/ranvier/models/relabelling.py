"""Scoring chess positions, and their neighbours, with a model as the teacher."""

from collections.abc import Iterator, Sequence

import numpy as np

from ranvier.chess.board import RECORD_BYTES, RESULT, SCORE, SPARE
from ranvier.chess.formats import bulletformat
from ranvier.chess.formats.position_file import PositionFile
from ranvier.chess.formats.positions import NO_RESULT, POSITION
from ranvier.chess.formats.writer import Writer
from ranvier.chess.neighbours import multiply
from ranvier.data.blocks import prefetch, read_in_order
from ranvier.data.passes import choose_survivors
from ranvier.data.permutation import derive_key, random_bits
from ranvier.errors import InputError
from ranvier.models.model import Model
from ranvier.plan.samples import Samples
from ranvier.preprocessing.shapes import feature_set
from ranvier.readers.feature_functions import function_of
from ranvier.recipe import Filter, RecordsInput, ScoreResult, WinDrawLoss
from ranvier.system.jit import compiled, inlined

MOST_SCORE = 31000  # beyond it lie the scores of mates, and the one that means "none"

# A position's neighbours lie this far apart in the output, so that a window of the shuffle has many games.
_GROUP_POSITIONS = 2**19
_PIECE_POSITIONS = 2**15

_random_bits = inlined(random_bits)


class Teacher:
    def __init__(self, model: Model, name: str, factor: float) -> None:
        input, loss = model.recipe.input, model.recipe.loss
        if (
            not isinstance(loss, ScoreResult | WinDrawLoss)
            or getattr(feature_set(input), "record_bytes", 0) != RECORD_BYTES
        ):
            raise InputError(f"{name} is not a chess model: it must read positions, and predict their scores")
        self._model, self._name, self._factor = model, name, factor
        self._function = function_of(input) if isinstance(input, RecordsInput) else None
        self.scale = loss.scale * factor  # of the scores that it gives
        self.clipped = 0

    def label(self, records: np.ndarray, key: int) -> None:
        """Prepare records for a file: set new scores, add any missing results, and drop the colour."""
        if self._function and (fault := self._function.first_fault(records)):
            raise InputError(f"{self._name}: {fault[1]}")
        predictor, loss = self._model._inference.predictor, self._model.recipe.loss
        starts = range(0, len(records), rows := predictor.plan.batch_size)
        outputs = np.concatenate([predictor.outputs(Samples(records[at : at + rows])) for at in starts])
        scores = loss.predictions(outputs)[:, 0] * self._factor
        if not np.isfinite(scores).all():
            raise InputError(f"{self._name}: the network's output overflows")
        self.clipped += int(np.count_nonzero(np.abs(scores) > MOST_SCORE))
        if isinstance(loss, WinDrawLoss):
            leads = loss.probabilities(outputs) @ np.array([1, 0, -1], np.float32)
        else:
            leads = np.tanh(outputs[:, 0] / 2)
        _set_labels(records, scores, leads, np.uint64(key))


@compiled
def _set_labels(records: np.ndarray, scores: np.ndarray, leads: np.ndarray, key: np.uint64) -> None:
    """A lead is twice the expected points minus 1. The result is drawn so that its mean is those points."""
    for row in range(len(records)):
        score, lead = np.int64(np.rint(min(max(scores[row], -MOST_SCORE), MOST_SCORE))), leads[row]
        records[row, SCORE], records[row, SCORE + 1] = score & 255, score >> 8 & 255
        if records[row, RESULT] == NO_RESULT:
            is_decided = (_random_bits(key, np.uint64(row)) >> np.uint64(40)) < abs(lead) * 2**24
            records[row, RESULT] = 1 + is_decided * (2 * (lead > 0) - 1)
        for place in range(SPARE, RECORD_BYTES):
            records[row, place] = 0


def relabel(
    files: Sequence[PositionFile],
    teacher: Teacher,
    writer: Writer,
    rules: Filter,
    *,
    neighbours: int,
    plies: int,
    seed: int,
) -> Iterator[np.ndarray]:
    """Pieces of the writer's records. The next piece is made while the teacher scores this one.

    The `files` are filtered by the `rules` already, except for what those leave to chance.
    """
    is_bullet, skip = writer.format == "bullet", rules.skip

    def make_pieces() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for number, group in enumerate(_read_groups(files, _GROUP_POSITIONS if neighbours else 1, seed)):
            if skip:
                group = group[choose_survivors(len(group), skip, derive_key(seed, "skip", number))]
            total, key = len(group) * (1 + neighbours), np.uint64(derive_key(seed, "neighbours", number))
            for start in range(0, total, _PIECE_POSITIONS):
                piece = np.empty(min(_PIECE_POSITIONS, total - start), POSITION)
                if count := multiply(piece, group, start, plies, key):
                    words = np.empty((count, RECORD_BYTES // 8), np.int64)
                    bulletformat.encode_with_colour(words, piece[:count])
                    yield piece[:count], words.view(np.uint8)

    # A small teacher scores a record in less time than it takes to unpack it and to pack it again.
    as_read = ((np.empty(0), np.asarray(each.inputs)) for file in files for each in read_in_order(file))
    needs_boards = neighbours or skip or rules.rules or not is_bullet
    for number, (positions, records) in enumerate(prefetch(make_pieces()) if needs_boards else as_read):
        teacher.label(records, derive_key(seed, "results", number))
        if is_bullet:
            yield records.view(np.int64)
        else:
            positions["score"], positions["result"] = (
                records.view(np.int16)[:, SCORE // 2],
                records[:, RESULT],
            )
            yield writer.records(positions)


def _read_groups(files: Sequence[PositionFile], size: int, seed: int) -> Iterator[np.ndarray]:
    """Yield at least `size` positions at a time. The last group may be smaller."""
    batches, count = [], 0
    for file in files:
        for block in file.blocks():
            for batch, _ in file.positions(block.start, block.stop, seed):
                batches.append(batch.view(np.uint8).copy())  # as bytes, for NumPy copies fields one by one
                if (count := count + len(batch)) >= size:
                    yield np.concatenate(batches).view(POSITION)
                    batches, count = [], 0
    if count:
        yield np.concatenate(batches).view(POSITION)
