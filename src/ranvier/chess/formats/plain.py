"""Stockfish's plain text: lines of `fen`, `move`, `score`, `ply` and `result` in any order, and then `e`."""

import re
from typing import Any

import numpy as np

from ranvier.chess.board import KING
from ranvier.chess.formats import bitboards, faults, fen
from ranvier.chess.formats.bitboards import CASTLING, EN_PASSANT, NO_MOVE, NO_SQUARE, PAWN, PROMOTION, wide
from ranvier.chess.formats.filters import STOCKFISH_FILTER
from ranvier.chess.formats.positions import BATCH, board_of, set_labels
from ranvier.system.jit import compiled, inlined

_KEYS = np.array([fen.spelt(key) for key in ("fen", "move", "score", "ply", "result", "e")])
_FEN, _MOVE, _SCORE, _PLY, _RESULT, _END, _UNKNOWN = range(7)
_EVERY_KEY = (1 << _END) - 1
_NULL_MOVES = np.array([fen.spelt(move) for move in ("0000", "a1a1", "(none)")])
_PROMOTIONS = np.frombuffer(b"nbrq", np.uint8).astype(np.int64)


@inlined
def _index(table: np.ndarray, value: int) -> int:
    """The index of the value in the table, or the table's length if it is not there."""
    index = 0
    while index < len(table) and table[index] != value:
        index += 1
    return index


@inlined
def _move(position: Any, data: np.ndarray, start: int, stop: int) -> int:
    """The move that the text names, or -1 if the text is not a valid move."""
    if _index(_NULL_MOVES, fen.spelling(data, start, stop)) < len(_NULL_MOVES):
        return NO_MOVE
    origin, target = fen.square_named(data, start), fen.square_named(data, start + 2)
    if not 4 <= stop - start <= 5 or origin == NO_SQUARE or target == NO_SQUARE:
        return -1
    board = board_of(position)
    own, piece, flags = bitboards.side(board, wide(position.black)), bitboards.piece_on(board, origin), 0
    if stop - start == 5:
        promotion = _index(_PROMOTIONS, wide(data[start + 4]))
        flags = promotion | PROMOTION << 2 if promotion < len(_PROMOTIONS) else -1
    elif piece == KING and (abs(target - origin) == 2 or own >> target & 1):
        flags = CASTLING << 2
    elif piece == PAWN and (origin ^ target) & 7 and not board[0] >> target & 1:
        flags = EN_PASSANT << 2
    return origin | target << 6 | flags << 12 if own >> origin & 1 and flags >= 0 else -1


@compiled
def _decode(out: np.ndarray, data: np.ndarray, at: int, end: int) -> tuple[int, int, int]:
    count = seen = record = score = ply = result = move_line = move_start = move_stop = wide(0)
    while count < BATCH and at < end:
        line = at
        start, stop, at = fen.next_line(data, at, end)
        if start == stop:
            continue
        start, middle = fen.next_word(data, start, stop)
        key = _index(_KEYS, fen.spelling(data, start, middle))
        start, stop = fen.trim(data, middle, stop)
        if key == _UNKNOWN or (key == _END and start < stop):
            return count, line, faults.PLAIN_KEY
        if seen >> key & 1 or (key == _END and seen != _EVERY_KEY):
            return count, line, faults.PLAIN_KEYS
        record, seen = record if seen else line, seen | 1 << key
        number, fault = fen.whole_number(data, start, stop), faults.SOUND
        if key == _FEN:
            fault = fen.read_fen(out[count], data, start, stop)
        elif key == _MOVE:
            move_line, move_start, move_stop = line, start, stop
        elif key == _SCORE:
            score, fault = number, faults.SOUND if -(2**15) <= number < 2**15 else faults.SCORE_TEXT
        elif key == _PLY:
            ply, fault = number, faults.SOUND if 0 <= number < 2**16 else faults.PLAIN_PLY
        elif key == _RESULT:
            result, fault = number + 1, faults.SOUND if -1 <= number <= 1 else faults.PLAIN_RESULT
        else:
            move = _move(out[count], data, move_start, move_stop)
            if move < 0:
                return count, move_line, faults.PLAIN_MOVE
            set_labels(out[count], score, result, move, ply, record)
            count, seen = count + 1, 0
        if fault:
            return count, line, fault
    return (count, record, faults.UNFINISHED_RECORD) if seen else (count, at, faults.SOUND)


class Plain(fen.LineReader):
    decode = staticmethod(_decode)
    usual_filter = STOCKFISH_FILTER
    unit, ending, lead = "record", re.compile(rb"[\r\n][ \t]{0,64}e[ \t]{0,64}[\r\n]"), 131


READER = Plain
