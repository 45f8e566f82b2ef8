"""Stockfish's `.bin`: 40-byte records, with the mover's score and result.

32 bytes of bits, lowest first: the colour to move; the two kings' squares; each other square from a8 along
the ranks, as 0 or as 1, three bits of type and one of colour; four rights to castle; 0, or 1 and the en
passant square; and the clocks. Then come the score, the move and the ply, of 16 bits each, and the result.
"""

from typing import Any

import numpy as np

from ranvier.chess.board import lowest_bit
from ranvier.chess.formats import bitboards, faults
from ranvier.chess.formats.bitboards import CASTLING, EN_PASSANT, NO_MOVE, NO_SQUARE, PROMOTION, Board, wide
from ranvier.chess.formats.filters import STOCKFISH_FILTER
from ranvier.chess.formats.positions import BATCH, set_board, set_labels, signed, word
from ranvier.chess.formats.reader import RecordReader
from ranvier.chess.formats.signatures import SFEN_BYTES
from ranvier.system.jit import compiled, inlined

_KINDS = np.array([0, PROMOTION, EN_PASSANT, CASTLING])
_CORNERS = np.array([7, 0, 63, 56])  # in the order of the rights
_LISTED_SQUARES = 62
_LAST_BOARD_BIT = 13 + 32 + 5 * 30  # with 32 pieces


@inlined
def _bits(data: np.ndarray, at: int, bit: int) -> int:
    """The bits from position `bit` on. At least 56 of them are valid."""
    return word(data, at + (bit >> 3)) >> (bit & 7)


@inlined
def _to_squares(places: int, first: int, second: int) -> int:
    """A set of places in the list, which leaves out those two places of the kings."""
    places += places & -1 << first
    return bitboards.swap_bytes(places + (places & -1 << second))


@inlined
def _read_board(data: np.ndarray, at: int) -> tuple[Board, int, int]:
    """The board, the position of the bit after it, and any fault."""
    white_king, black_king = word(data, at) >> 1 & 63, word(data, at) >> 7 & 63
    occupied = blacks = low = middle = high = place = 0
    bit = 13
    while place < _LISTED_SQUARES and bit <= _LAST_BOARD_BIT:
        bits = _bits(data, at, bit)
        gap = min(lowest_bit(bits), 48, _LISTED_SQUARES - place)
        place += gap
        taken = bits >> gap & (place < _LISTED_SQUARES)
        code = bits >> gap + 1 & -taken
        occupied, blacks = occupied | taken << place, blacks | (code >> 3 & 1) << place
        low, middle = low | (code & 1) << place, middle | (code >> 1 & 1) << place
        high |= (code >> 2 & 1) << place
        place, bit = place + taken, bit + gap + 5 * taken
    first, second = min(white_king ^ 56, black_king ^ 56), max(white_king ^ 56, black_king ^ 56)
    kings = 1 << white_king | 1 << black_king
    board = (
        _to_squares(occupied, first, second) | kings,
        _to_squares(blacks, first, second) | 1 << black_king,
        _to_squares(low, first, second) | kings,
        _to_squares(middle, first, second),
        _to_squares(high, first, second) | kings,
    )
    if white_king == black_king:
        return board, bit, faults.KING_SQUARES
    if bit > _LAST_BOARD_BIT or place < _LISTED_SQUARES:
        return board, bit, faults.PIECE_COUNT
    return board, bit, faults.PIECE_CODE if high & (low | middle) else faults.SOUND


@inlined
def _read_record(position: Any, data: np.ndarray, at: int) -> int:
    board, bit, fault = _read_board(data, at)
    if fault:
        return fault
    black = word(data, at) & 1
    state, castling = _bits(data, at, bit), 0
    for right in range(4):
        castling |= (state >> right & 1) << _CORNERS[right] & bitboards.side(board, wide(right >> 1))
    en_passant, clocks = (state >> 5 & 63, state >> 11) if state & 16 else (NO_SQUARE, state >> 5)
    if en_passant != NO_SQUARE and en_passant >> 3 != 5 - 3 * black:
        return faults.EN_PASSANT_SQUARE
    labels = word(data, at + 32)
    result = (labels >> 48) + 1 & 255
    if result > 2:
        return faults.SIGNED_RESULT
    move = (
        labels >> 22 & 63 | (labels >> 16 & 63) << 6 | labels >> 16 & 0x3000 | _KINDS[labels >> 30 & 3] << 14
    )
    if not bitboards.is_playable(board, black, move):
        move = NO_MOVE  # not every converter writes one
    clock = clocks & 63 | clocks >> 16 & 64
    set_board(position, board, black, castling & bitboards.rooks(board), en_passant, clock)
    set_labels(position, signed(labels), result, move, labels >> 32 & 0xFFFF, at)
    return faults.SOUND


@compiled
def _decode(out: np.ndarray, data: np.ndarray, at: int, end: int) -> tuple[int, int, int]:
    count = min(BATCH, (end - at) // SFEN_BYTES)
    for row in range(count):
        fault = _read_record(out[row], data, at)
        if fault:
            return row, at, fault
        at += SFEN_BYTES
    return count, at, faults.SOUND


class PackedSfen(RecordReader):
    decode = staticmethod(_decode)
    slot_bytes, usual_filter = SFEN_BYTES, STOCKFISH_FILTER


READER = PackedSfen
