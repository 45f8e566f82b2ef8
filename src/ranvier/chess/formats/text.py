"""Lines of `FEN | score | result`, with White's score and result."""

from typing import Any

import numpy as np

from ranvier.chess.board import lowest_bit
from ranvier.chess.formats import bitboards, faults, fen
from ranvier.chess.formats.bitboards import NO_MOVE, NO_SQUARE, Board, wide
from ranvier.chess.formats.positions import BATCH, board_of, other_view
from ranvier.system.jit import compiled, inlined

MAX_LINE_BYTES = 160  # of those written

_DECIMALS = [f"{result / 2:.{digits}f}" for digits in range(1, 7) for result in range(3)]
_RESULTS = [*_DECIMALS, "0", "1/2", "1", "0-1", "1/2-1/2", "1-0", "0.", ".5", "1.", "0,0", "0,5", "1,0"]
_SPELLINGS = np.array([fen.spelt(result) for result in _RESULTS])  # a loss, a draw and a win in turn
_LETTERS = np.frombuffer(fen.LETTERS, np.uint8).copy()
_BAR, _QUOTE, _OPEN, _CLOSE, _SPACE, _SLASH, _MINUS, _ZERO, _SMALL_A, _A, _K, _Q = b'|"[] /-0aAKQ'
_MOVERS = np.array([fen.spelt(" w "), fen.spelt(" b ")])
_ENDINGS = np.array([fen.spelt(f" | {result / 2}\n") for result in range(3)])
_SEPARATOR = fen.spelt(" | ")


@inlined
def _next_bar(data: np.ndarray, at: int, stop: int) -> int:
    while at < stop and data[at] != _BAR:
        at += 1
    return at


@inlined
def read_result(data: np.ndarray, start: int, stop: int) -> int:
    """The result that the text names, or -1 if the text is not a result."""
    first, last = data[start], data[max(stop - 1, start)]
    if stop - start > 2 and ((first == _OPEN and last == _CLOSE) or first == last == _QUOTE):
        start, stop = start + 1, stop - 1
    spelling = fen.spelling(data, start, stop)
    for index in range(len(_SPELLINGS)):
        if spelling == _SPELLINGS[index]:
            return index % 3
    return -1


@inlined
def _read_line(position: Any, data: np.ndarray, start: int, stop: int) -> int:
    first_bar = _next_bar(data, start, stop)
    second_bar = _next_bar(data, first_bar + 1, stop)
    if second_bar >= stop or _next_bar(data, second_bar + 1, stop) < stop:
        return faults.BARS
    fault = fen.read_fen(position, data, start, first_bar)
    if fault:
        return fault
    score = fen.whole_number(data, *fen.trim(data, first_bar + 1, second_bar))
    if not -(2**15) <= score < 2**15:
        return faults.SCORE_TEXT
    result = read_result(data, *fen.trim(data, second_bar + 1, stop))
    if result < 0:
        return faults.RESULT_TEXT
    position.score, position.result = other_view(wide(position.black), score, result)
    return faults.SOUND


@compiled
def decode(out: np.ndarray, data: np.ndarray, at: int, end: int) -> tuple[int, int, int]:
    count = 0
    while count < BATCH and at < end:
        start, stop, after = fen.next_line(data, at, end)
        if start < stop:
            fault = _read_line(out[count], data, start, stop)
            if fault:
                return count, at, fault
            out[count].move, out[count].offset = NO_MOVE, at
            count += 1
        at = after
    return count, at, faults.SOUND


@inlined
def _put(text: np.ndarray, at: int, spelling: int) -> int:
    while spelling:
        text[at] = spelling & 255
        at, spelling = at + 1, spelling >> 8
    return at


@inlined
def _digits(number: int) -> int:
    """The spelling of a number of up to six digits."""
    rest = abs(number)
    spelling = _ZERO + rest % 10
    while rest >= 10:
        rest //= 10
        spelling = spelling << 8 | _ZERO + rest % 10
    return spelling << 8 | _MINUS if number < 0 else spelling


@inlined
def _rank(board: Board, rank: int) -> int:
    spelling = gap = 0
    for square in range(8 * rank + 7, 8 * rank - 1, -1):
        if board[0] >> square & 1:
            code = bitboards.piece_on(board, square) + 8 * (board[1] >> square & 1)
            spelling, gap = spelling << 8 | wide(_LETTERS[code]), 0
        else:
            spelling, gap = spelling + 1 if gap else spelling << 8 | _ZERO + 1, 1
    return spelling


@inlined
def _rights(board: Board, castling: int, black: int) -> int:
    """One side's castling rights: KQ, or in Chess960 the files of the rooks."""
    home = bitboards.side(board, black) >> 56 * black & 255
    rooks, king = castling >> 56 * black & home, bitboards.kings(board) >> 56 * black & home
    usual, spelling = king == 1 << 4 and not rooks & ~0x81, 0
    while rooks:
        letter = (_Q if rooks & 1 else _K) if usual else _A + lowest_bit(rooks)
        spelling = spelling << 8 | letter + (_SMALL_A - _A) * black
        rooks &= rooks - 1
    return spelling


@compiled
def write(text: np.ndarray, positions: np.ndarray) -> int:
    """Fill uint8 with room for `MAX_LINE_BYTES` a position, and return the length."""
    at = wide(0)
    for row in range(len(positions)):
        position = positions[row]
        board, black, square = board_of(position), wide(position.black), wide(position.en_passant)
        for rank in range(7, -1, -1):
            at = _put(text, _put(text, at, _rank(board, rank)), _SLASH if rank else _MOVERS[black])
        whites, blacks = (
            _rights(board, position.castling, wide(0)),
            _rights(board, position.castling, wide(1)),
        )
        score, result = other_view(black, wide(position.score), wide(position.result))
        for spelling in (
            whites if whites | blacks else _MINUS,
            blacks,
            (_MINUS if square == NO_SQUARE else _SMALL_A + (square & 7) | _ZERO + 1 + (square >> 3) << 8) << 8
            | _SPACE,
            _digits(wide(position.clock)) << 8 | _SPACE,
            _digits(max(position.ply, 0) // 2 + 1) << 8 | _SPACE,
            wide(_SEPARATOR),
            _digits(min(score, 2**15 - 1)),
            _ENDINGS[result],
        ):
            at = _put(text, at, spelling)
    return at


class Text(fen.LineReader):
    decode = staticmethod(decode)
    unknown = ("drop_moves",)


READER = Text
