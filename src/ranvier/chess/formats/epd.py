"""Lines of a FEN and what may follow it: White's result, or EPD's operations.

Of those, `c9` is White's result and `ce` the mover's score. The others say nothing that a network learns.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ranvier.chess.formats import faults, fen
from ranvier.chess.formats.bitboards import NO_MOVE, wide
from ranvier.chess.formats.filters import RULES_OF_SCORES
from ranvier.chess.formats.positions import BATCH, NO_RESULT, PLACEHOLDER_SCORE
from ranvier.chess.formats.text import read_result
from ranvier.data.stored import HEAD_BYTES, Bytes
from ranvier.system.jit import compiled, inlined

_SCORE, _RESULT = fen.spelt("ce"), fen.spelt("c9")
_SEMICOLON, _BAR, _QUOTE, _SLASH, _ZERO, _NINE, _SMALL_A, _SMALL_Z = b';|"/09az'


@inlined
def _fen_end(data: np.ndarray, at: int, stop: int) -> int:
    """Where the FEN ends: after four fields and any clocks, or at a bar or a semicolon."""
    end = at
    while end < stop and data[end] != _SEMICOLON and data[end] != _BAR:
        end += 1
    for field in range(6):
        first, last = fen.next_word(data, at, end)
        for place in range(first, last):
            if field >= 4 and not _ZERO <= data[place] <= _NINE:
                return at
        at = last
    return at


@inlined
def _operation_end(data: np.ndarray, at: int, stop: int) -> int:
    """Where an EPD operation ends, or -1 if a quote is left open."""
    quoted = False
    while at < stop and (quoted or (data[at] != _SEMICOLON and data[at] != _BAR)):
        quoted ^= data[at] == _QUOTE
        at += 1
    return -1 if quoted else at


@inlined
def _holds_a_board(data: np.ndarray, start: int, stop: int) -> bool:
    """Whether the text has a board outside quotes, as when two lines have been joined."""
    slashes, quoted = 0, False
    for at in range(start, stop):
        quoted ^= data[at] == _QUOTE
        slashes += data[at] == _SLASH and not quoted
    return slashes >= 7


@inlined
def _read_line(position: Any, data: np.ndarray, start: int, stop: int) -> int:
    at = _fen_end(data, start, stop)
    fault = fen.read_fen(position, data, start, at)
    if fault or _holds_a_board(data, at, stop):
        return fault or faults.EPD_LABELS
    score, result = wide(PLACEHOLDER_SCORE), wide(NO_RESULT)
    while at < stop:
        end = _operation_end(data, at, stop)
        if end < 0:
            return faults.EPD_LABELS
        (first, last), at = fen.trim(data, at, end), end + 1
        middle = fen.next_word(data, first, last)[1]
        opcode, operand = fen.spelling(data, first, middle), fen.trim(data, middle, last)
        if opcode == _SCORE:
            score = fen.whole_number(data, *operand)
            if not -(2**15) <= score < 2**15:
                return faults.SCORE_TEXT
        elif first < last and (opcode == _RESULT or not _SMALL_A <= data[first] | 32 <= _SMALL_Z):
            whites = read_result(data, operand[0] if opcode == _RESULT else first, last)
            if whites < 0 or result != NO_RESULT:
                return faults.RESULT_TEXT if opcode == _RESULT else faults.EPD_LABELS
            result = 2 - whites if position.black else whites
    position.score, position.result = score, result
    return faults.SOUND


@compiled
def _decode(out: np.ndarray, data: np.ndarray, at: int, end: int) -> tuple[int, int, int]:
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


class Epd(fen.LineReader):
    """The first line tells whether the file has scores, and whether it has results."""

    decode = staticmethod(_decode)

    def __init__(self, file: Bytes) -> None:
        super().__init__(file)
        first = next(super().positions(0, min(HEAD_BYTES, self.slots)))[0]
        self.has_scores = bool(first["score"] != PLACEHOLDER_SCORE)
        self.has_results = bool(first["result"] != NO_RESULT)
        self.unknown = ("drop_moves", *(() if self.has_scores else RULES_OF_SCORES))

    def positions(self, start: int, stop: int) -> Iterator[np.ndarray]:
        for batch in super().positions(start, stop):
            unlike = (batch["result"] != NO_RESULT) != self.has_results
            # Test suites score only some of their positions, but without results no score is used.
            unlike |= self.has_results & ((batch["score"] != PLACEHOLDER_SCORE) != self.has_scores)
            if unlike.any():
                raise self.error(int(batch["offset"][unlike.argmax()]), faults.EPD_UNLIKE)
            yield batch


READER = Epd
