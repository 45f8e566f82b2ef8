"""bulletformat: a file of the 32-byte records that `board` describes, with no header."""

from typing import Any

import numpy as np

from ranvier.chess.board import (
    BLACK_MOVES,
    FLIP_RANKS,
    KING,
    MAX_PIECES,
    MOVERS_KING,
    OPPONENTS,
    OPPONENTS_KING,
    PIECES,
    RECORD_BYTES,
    RESULT,
    SCORE,
    SPARE,
    count_bits,
    lowest_bit,
    piece_code,
    row_pointer,
    word_at,
)
from ranvier.chess.formats import bitboards, faults
from ranvier.chess.formats.bitboards import NO_MOVE, NO_SQUARE, wide
from ranvier.chess.formats.filters import RULES_OF_PLIES
from ranvier.chess.formats.positions import (
    BATCH,
    NO_PLY,
    board_of,
    pack,
    score_bits,
    set_board,
    set_labels,
    signed,
    unpack,
    word,
)
from ranvier.chess.formats.reader import RecordReader
from ranvier.plan.samples import Samples
from ranvier.system.jit import compiled, inlined

_LOW_BIT_OF_EACH_CODE = 0x1111_1111_1111_1111


@inlined
def _codes_in_use(pieces: int) -> int:
    """The low bit of each of a word's first codes. The shift is halved because one of 64 is undefined."""
    half = 2 * min(max(pieces, 0), 16)
    return _LOW_BIT_OF_EACH_CODE & ~(-1 << half << half)


@inlined
def _stands_on(record: Any, square: Any, code: int) -> bool:
    occupancy = word_at(record, 0)
    if square >= 64 or not occupancy >> square & 1:
        return False
    return piece_code(record, count_bits(occupancy & ~(-1 << square))) == code


@inlined
def _fault(record: Any) -> int:
    pieces = count_bits(word_at(record, 0))
    if not 2 <= pieces <= MAX_PIECES:
        return faults.PIECE_COUNT
    # Sixteen codes at once: types 6 and 7 have bits 1 and 2 set, and of the rest only a king has 0 and 2.
    unknown = kings = 0
    for half in range(2):
        codes, in_use = word_at(record, PIECES + 8 * half), _codes_in_use(pieces - 16 * half)
        unknown |= codes >> 2 & codes >> 1 & in_use
        kings += count_bits(codes >> 2 & codes & in_use)
    if unknown:
        return faults.PIECE_CODE
    if kings != 2:
        return faults.KINGS
    if not _stands_on(record, wide(record[MOVERS_KING]), KING):
        return faults.MOVERS_KING_SQUARE
    if not _stands_on(record, wide(record[OPPONENTS_KING]) ^ FLIP_RANKS, OPPONENTS + KING):
        return faults.OPPONENTS_KING_SQUARE
    return faults.RESULT_CODE if record[RESULT] > 2 else faults.SOUND


@compiled
def _check_and_label(targets: np.ndarray, records: np.ndarray) -> tuple[int, int]:
    """Fill float32 (rows, 2) from uint8 (rows, 32). Stops at a bad record, and returns its row and fault."""
    for row in range(len(records)):
        record = row_pointer(records, row)
        fault = _fault(record)
        if fault:
            return row, fault
        targets[row, 0] = np.int16(word_at(record, SCORE))
        targets[row, 1] = np.float32(0.5) * np.float32(record[RESULT])
    return len(records), faults.SOUND


@compiled
def _decode(out: np.ndarray, data: np.ndarray, at: int, end: int) -> tuple[int, int, int]:
    """The mover is given as White."""
    count = min(BATCH, (end - at) // RECORD_BYTES)
    for row in range(count):
        fault = _fault(row_pointer(data, at // RECORD_BYTES))
        if fault:
            return row, at, fault
        board, _ = unpack(word(data, at), word(data, at + 8), word(data, at + 16))
        labels = word(data, at + SCORE)
        set_board(out[row], board, 0, 0, NO_SQUARE, 0)
        set_labels(out[row], signed(labels), labels >> 16 & 255, NO_MOVE, NO_PLY, at)
        at += RECORD_BYTES
    return count, at, faults.SOUND


@compiled
def encode(words: np.ndarray, positions: np.ndarray) -> None:
    """Fill int64 (rows, 4)."""
    for row in range(len(positions)):
        position = positions[row]
        board = bitboards.flip(board_of(position)) if position.black else board_of(position)
        kings = bitboards.kings(board)
        squares = lowest_bit(kings & ~board[1]) | (lowest_bit(kings & board[1]) ^ FLIP_RANKS) << 8
        words[row, 0] = board[0]
        words[row, 1], words[row, 2] = pack(board)
        words[row, 3] = score_bits(position.score) | wide(position.result) << 16 | squares << 24


@compiled
def encode_with_colour(words: np.ndarray, positions: np.ndarray) -> None:
    """Encode for a network, with the colour to move. Files follow the format, which has no colour."""
    encode(words, positions)
    for row in range(len(positions)):
        words[row, 3] |= wide(positions[row].black) * BLACK_MOVES << 8 * (SPARE - SCORE)


def add_labels(records: np.ndarray) -> Samples:
    """Encoded records, with their targets."""
    targets = np.empty((len(records), 2), np.float32)
    targets[:, 0] = records.view(np.int16)[:, SCORE // 2]
    np.multiply(records[:, RESULT], np.float32(0.5), out=targets[:, 1])
    return Samples(records, targets)


class Bulletformat(RecordReader):
    decode = staticmethod(_decode)
    unknown = ("drop_moves", *RULES_OF_PLIES)

    def samples(self, start: int, stop: int, out: Samples | None) -> Samples:
        """The records as they are, which are what the engines take."""
        if out and isinstance(out.inputs, np.ndarray) and out.targets is not None:
            records, targets = out.inputs, out.targets
        else:
            records = np.empty((stop - start, RECORD_BYTES), np.uint8)
            targets = np.empty((stop - start, 2), np.float32)
        self.file.read_into(records, start * RECORD_BYTES)
        row, fault = _check_and_label(targets, records)
        if fault:
            raise self.error((start + row) * RECORD_BYTES, fault)
        return Samples(records, targets)


READER = Bulletformat
