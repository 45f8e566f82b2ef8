"""What the text formats share: lines, words, numbers and FENs, in a file's bytes."""

import re
from typing import Any, ClassVar

import numpy as np

from ranvier.chess.board import lowest_bit
from ranvier.chess.formats import bitboards, faults
from ranvier.chess.formats.bitboards import NO_SQUARE, Board, bit_length, wide
from ranvier.chess.formats.positions import NO_PLY, ply_of, set_board, word
from ranvier.chess.formats.reader import PADDING, SeekingReader
from ranvier.chess.formats.signatures import UTF16_MARKS
from ranvier.data.stored import Bytes
from ranvier.errors import InputError
from ranvier.system.jit import inlined

LETTERS = b"PNBRQK  pnbrqk"  # by piece code
NO_NUMBER = -(2**40)

_CODES = np.full(256, -1, np.int8)
_CODES[list(LETTERS.replace(b" ", b""))] = [code for code, letter in enumerate(LETTERS) if letter != ord(" ")]
_BYTE_ORDER_MARK = 0xBFBBEF
_SPACE, _TAB, _LINE_FEED, _RETURN, _HASH, _PLUS, _MINUS, _POINT, _SLASH, _ZERO = b" \t\n\r#+-./0"
_SMALL_A, _SMALL_B, _SMALL_K, _SMALL_Q, _SMALL_W = b"abkqw"
_SMALL = 32  # the bit that makes a letter lower case
_MOST_COUNTED_BYTES = 2**28


def spelt(text: str) -> int:
    """A word of up to eight bytes as the number that `spelling` gives for it."""
    return int.from_bytes(text.encode(), "little", signed=len(text.encode()) == 8)


@inlined
def spelling(data: np.ndarray, start: int, stop: int) -> int:
    """A word's bytes packed into one number.

    It is 0 if the word has over eight bytes, or ends in a zero byte and so would look like a shorter word.
    """
    if stop - start > 8 or not data[max(stop - 1, start)]:
        return 0
    if stop - start == 8:
        return word(data, start)
    return word(data, start) & (1 << 8 * (stop - start)) - 1


@inlined
def is_among(word: int, spellings: np.ndarray) -> bool:
    found = False
    for index in range(len(spellings)):
        found |= word == spellings[index]
    return found


@inlined
def is_blank(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB)


@inlined
def trim(data: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    while start < stop and is_blank(data[start]):
        start += 1
    while start < stop and is_blank(data[stop - 1]):
        stop -= 1
    return start, stop


@inlined
def next_line(data: np.ndarray, at: int, end: int) -> tuple[int, int, int]:
    """The range of a line's text, which is empty for a comment, and where the line after it begins."""
    stop = at
    while stop < end and data[stop] != _LINE_FEED and data[stop] != _RETURN:
        stop += 1
    marked = stop - at >= 3 and word(data, at) & 0xFFFFFF == _BYTE_ORDER_MARK
    first, last = trim(data, at + 3 * marked, stop)
    return first, first if data[first] == _HASH else last, min(stop + 1, end)


@inlined
def next_word(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    while at < end and is_blank(data[at]):
        at += 1
    stop = at
    while stop < end and not is_blank(data[stop]):
        stop += 1
    return at, stop


@inlined
def whole_number(data: np.ndarray, at: int, stop: int) -> int:
    """Parse an integer, which may have a sign, and zeros after a point. Anything else is `NO_NUMBER`."""
    sign = -1 if data[at] == _MINUS else 1
    at += (data[at] == _MINUS) | (data[at] == _PLUS)
    first, value = at, 0
    while at < stop and 0 <= wide(data[at]) - _ZERO <= 9 and value < 2**32:
        value = 10 * value + wide(data[at]) - _ZERO
        at += 1
    if first < at < stop and data[at] == _POINT:
        at += 1
        while at < stop and data[at] == _ZERO:
            at += 1
    return sign * value if first < at == stop else NO_NUMBER


@inlined
def square_named(data: np.ndarray, at: int) -> int:
    file, rank = wide(data[at]) - _SMALL_A, wide(data[at + 1]) - _ZERO - 1
    return 8 * rank + file if 0 <= file < 8 and 0 <= rank < 8 else NO_SQUARE


@inlined
def _board(data: np.ndarray, start: int, stop: int) -> tuple[Board, int]:
    board, rank, file = bitboards.empty_board(), 7, 0
    for at in range(start, stop):
        code, gap = wide(_CODES[data[at]]), wide(data[at]) - _ZERO
        if code >= 0 and file < 8:
            board = bitboards.with_piece(board, 8 * rank + file, code >> 3, code & 7)
            file += 1
        elif 1 <= gap <= 8:
            file += gap
        elif data[at] == _SLASH and file == 8 and rank:
            rank, file = rank - 1, 0
        else:
            return board, faults.FEN_BOARD
    return board, bitboards.board_fault(board) if rank == 0 and file == 8 else faults.FEN_BOARD


@inlined
def _castling(board: Board, data: np.ndarray, start: int, stop: int) -> tuple[int, bool]:
    """K and Q are the outermost rooks, and other letters their files. A right with no rook is ignored."""
    castling = 0
    for at in range(start, stop):
        letter, black = wide(data[at]) | _SMALL, wide(data[at] & _SMALL != 0)
        home = bitboards.side(board, black) & 0xFF << 56 * black
        rooks, king = bitboards.rooks(board) & home, bitboards.kings(board) & home
        if letter == _SMALL_K:
            rooks &= -king & 1 << (bit_length(rooks) - 1 & 63)
        elif letter == _SMALL_Q:
            rooks &= king - 1 & 1 << (lowest_bit(rooks) & 63)
        elif 0 <= letter - _SMALL_A < 8:
            rooks &= 1 << 56 * black + letter - _SMALL_A
        else:
            return castling, data[at] == _MINUS and stop - start == 1
        castling |= rooks if king else 0
    return castling, True


@inlined
def read_fen(position: Any, data: np.ndarray, at: int, end: int) -> int:
    """Fill a position's board and ply, and return any fault. The last four fields may be missing."""
    start, at = next_word(data, at, end)
    board, fault = _board(data, start, at)
    if fault:
        return fault
    start, at = next_word(data, at, end)
    mover = spelling(data, start, at) | _SMALL
    if mover != _SMALL_W and mover != _SMALL_B:
        return faults.FEN_MOVER
    black = wide(mover == _SMALL_B)
    start, at = next_word(data, at, end)
    castling, sound = _castling(board, data, start, at)
    start, at = next_word(data, at, end)
    en_passant = square_named(data, start) if at - start == 2 else NO_SQUARE
    sound &= en_passant >> 3 == 5 - 3 * black or start == at or spelling(data, start, at) == _MINUS
    start, at = next_word(data, at, end)
    clock = whole_number(data, start, at) if start < at else 0
    start, at = next_word(data, at, end)
    fullmove = whole_number(data, start, at) if start < at else 0
    if not sound or clock < 0 or not 0 <= fullmove < 2**16 or next_word(data, at, end)[0] < end:
        return faults.FEN_FIELDS
    set_board(position, board, black, castling, en_passant, clock)
    position.ply = ply_of(fullmove, black) if start < at else NO_PLY
    return faults.SOUND


class LineReader(SeekingReader):
    ending: ClassVar[re.Pattern[bytes]] = re.compile(rb"[\r\n]")  # what comes before a unit
    unit, lead, longest_unit = "line", 1, 2**16

    def __init__(self, file: Bytes) -> None:
        if file.head(2) in UTF16_MARKS:
            raise InputError(f"{file.name} holds chess positions in UTF-16; save the file as UTF-8")
        super().__init__(file)

    def _find(self, data: np.ndarray, offset: int, first: int) -> int | None:
        ends = (match.end() for match in self.ending.finditer(data[:-PADDING].tobytes()))
        return next((end for end in ends if end >= first), None)

    def place(self, offset: int) -> str:
        name, start = self.file.locate(offset)
        if offset - start > _MOST_COUNTED_BYTES:
            return super().place(offset)
        before = self._bytes(start, offset).tobytes()
        line = 1 + before.count(b"\n") + before.count(b"\r") - before.count(b"\r\n")
        return f"{name}, line {line} at byte {offset - start}"

    def error(self, offset: int, fault: int) -> InputError:
        rest = self._bytes(offset, min(offset + 120, self.file.size))[:-PADDING].tobytes()
        line = rest.splitlines()[0].decode(errors="replace")
        return InputError(f"{super().error(offset, fault)}: {line!a}")
