"""The position that every decoder gives and every writer takes, and the fields that formats share."""

from typing import Any

import numpy as np

from ranvier.chess.board import MAX_PIECES, count_bits, lowest_bit
from ranvier.chess.formats import faults
from ranvier.chess.formats.bitboards import Board, wide
from ranvier.system.jit import inlined

POSITION = np.dtype(
    [
        *((name, np.int64) for name in ("occupied", "blacks", "low", "middle", "high")),  # a `Board`
        ("castling", np.int64),  # the rooks that may
        ("offset", np.int64),  # the byte at which its record, or else its game, begins
        ("score", np.int32),  # the mover's
        ("ply", np.int32),
        ("move", np.uint16),  # the one played from here
        ("clock", np.uint16),  # halfmoves
        ("result", np.uint8),  # the mover's loss 0, draw 1 or win 2
        ("black", np.uint8),  # 1 if Black is to move
        ("en_passant", np.uint8),
    ],
    align=True,
)
NO_PLY = -1
NO_RESULT = 3
PLACEHOLDER_SCORE = 32002

# A decoder stops at the first end of a game after `BATCH` positions, so that they stay in the cache.
BATCH = 2**13
MAX_GAME_POSITIONS = 2**16


@inlined
def board_of(position: Any) -> Board:
    return position.occupied, position.blacks, position.low, position.middle, position.high


@inlined
def set_board(position: Any, board: Board, black: int, castling: int, en_passant: int, clock: int) -> None:
    position.occupied, position.blacks, position.low, position.middle, position.high = board
    position.black, position.castling, position.en_passant = black, castling, en_passant
    position.clock = min(clock, 2**16 - 1)


@inlined
def set_labels(position: Any, score: int, result: int, move: int, ply: int, offset: int) -> None:
    position.score, position.result, position.move = score, result, move
    position.ply, position.offset = ply, offset


@inlined
def other_view(black: int, score: int, result: int) -> tuple[int, int]:
    """White's score and result from the mover's, or the mover's from White's."""
    return (-score, 2 - result) if black else (score, result)


@inlined
def ply_of(fullmove: int, black: int) -> int:
    return 2 * (max(fullmove, 1) - 1) + black


@inlined
def word(data: np.ndarray, at: int) -> int:
    """Eight bytes, little-endian. LLVM makes this one load, and Numba can still check its bounds."""
    value = 0
    for place in range(8):
        value |= wide(data[np.uint64(at) + np.uint64(place)]) << 8 * place
    return value


@inlined
def signed(bits: int) -> int:
    """The lowest 16 bits as an int16."""
    return bits << 48 >> 48


@inlined
def score_bits(score: int) -> int:
    """A score as 16 bits. Only 32768, the negative of -32768, does not fit and is clipped."""
    return min(score, 2**15 - 1) & 0xFFFF


@inlined
def unpack(occupied: int, first_codes: int, last_codes: int) -> tuple[Board, int]:
    """A piece list of four-bit codes as a board of those bits, and whether it has too many pieces."""
    blacks = low = middle = high = 0
    squares = occupied
    for place in range(min(count_bits(occupied), MAX_PIECES)):
        code, square = (first_codes if place < 16 else last_codes) >> 4 * (place & 15), lowest_bit(squares)
        low |= (code & 1) << square
        middle |= (code >> 1 & 1) << square
        high |= (code >> 2 & 1) << square
        blacks |= (code >> 3 & 1) << square
        squares &= squares - 1
    return (occupied, blacks, low, middle, high), faults.PIECE_COUNT if squares else faults.SOUND


@inlined
def _sixteen_codes(board: Board, squares: int) -> tuple[int, int]:
    codes = 0
    for place in range(min(count_bits(squares), 16)):
        square = lowest_bit(squares)
        code = (board[2] >> square & 1) + 2 * (board[3] >> square & 1)
        code += 4 * (board[4] >> square & 1) + 8 * (board[1] >> square & 1)
        codes |= code << 4 * place
        squares &= squares - 1
    return codes, squares


@inlined
def pack(board: Board) -> tuple[int, int]:
    """The two words of a piece list, in which Black's codes are 8 higher."""
    first_codes, rest = _sixteen_codes(board, board[0])
    return first_codes, _sixteen_codes(board, rest)[0]
