"""The rules of chess that decoders need, on sets of squares held in int64.

A board is five sets: the occupied squares, Black's, and those whose piece type has bit 0, 1 or 2 set.
A move is 16 bits: from, to << 6, promotion type - 1 << 12, and kind << 14. Castling goes to the rook.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ranvier.chess.board import KING, MAX_PIECES, count_bits, lowest_bit
from ranvier.chess.formats import faults
from ranvier.system.jit import inlined

Board = tuple[int, int, int, int, int]

# Numba would make a narrow field unsigned, and compile a helper anew for each constant that it is given.
wide: Any = np.int64

PAWN, KNIGHT, BISHOP, ROOK, QUEEN = range(5)
EN_PASSANT, CASTLING, PROMOTION = range(1, 4)  # an ordinary move's kind is 0
NO_SQUARE = 64
NO_MOVE = 0
BACK_RANKS = 0xFF - (1 << 56)


def _reach(steps: list[tuple[int, int]], distance: int = 1) -> np.ndarray:
    """For each square, those within some steps of (files, ranks) on an empty board."""
    sets = np.zeros(64, np.uint64)
    ranks, files = np.divmod(np.arange(64), 8)
    for right, up in steps:
        for count in range(1, distance + 1):
            file, rank = files + count * right, ranks + count * up
            inside = (file >= 0) & (file < 8) & (rank >= 0) & (rank < 8)
            sets[inside] |= np.uint64(1) << (8 * rank + file)[inside].astype(np.uint64)
    return sets.view(np.int64)


# The lines through a square towards higher squares, and then their opposites.
_DIRECTIONS = [(1, 0), (0, 1), (1, 1), (-1, 1), (-1, 0), (0, -1), (-1, -1), (1, -1)]
_RAYS = np.stack([_reach([step], 7) for step in _DIRECTIONS], axis=1)
KING_STEPS = _reach(_DIRECTIONS)
_KNIGHT_JUMPS = _reach([(a, b) for a in (-2, -1, 1, 2) for b in (-2, -1, 1, 2) if abs(a) != abs(b)])
_PAWN_CAPTURES = np.stack([_reach([(-1, up), (1, up)]) for up in (1, -1)])


@intrinsic
def swap_bytes(typing: Any, bits: Any) -> Any:
    """Also flips the ranks of a set of squares."""
    return types.int64(types.int64), lambda _, builder, __, arguments: builder.bswap(arguments[0])


@intrinsic
def bit_length(typing: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sub(ir.IntType(64)(64), builder.ctlz(arguments[0], ir.IntType(1)(0)))

    return types.int64(types.int64), generate


@inlined
def nth_square(squares: int, n: int) -> int:
    """Counts from the lowest. A search by halves has no branch to mispredict."""
    square = 0
    for width in (32, 16, 8, 4, 2, 1):
        below = count_bits(squares >> square & (1 << width) - 1)
        beyond = -wide(n >= below)
        square += width & beyond
        n -= below & beyond
    return square


@inlined
def empty_board() -> Board:
    none = wide(0)
    return none, none, none, none, none


@inlined
def without(board: Board, squares: int) -> Board:
    rest = ~squares
    return board[0] & rest, board[1] & rest, board[2] & rest, board[3] & rest, board[4] & rest


@inlined
def with_piece(board: Board, square: int, black: int, piece: int) -> Board:
    occupied, blacks, low, middle, high = without(board, 1 << square)
    return (
        occupied | 1 << square,
        blacks | black << square,
        low | (piece & 1) << square,
        middle | (piece >> 1 & 1) << square,
        high | (piece >> 2 & 1) << square,
    )


@inlined
def flip(board: Board) -> Board:
    """The board with its ranks flipped and its colours exchanged."""
    occupied, blacks, low, middle, high = board
    return (
        swap_bytes(occupied),
        swap_bytes(occupied ^ blacks),
        swap_bytes(low),
        swap_bytes(middle),
        swap_bytes(high),
    )


@inlined
def piece_on(board: Board, square: int) -> int:
    return (board[2] >> square & 1) | (board[3] >> square & 1) << 1 | (board[4] >> square & 1) << 2


@inlined
def side(board: Board, black: int) -> int:
    return board[1] ^ board[0] & black - 1


@inlined
def pawns(board: Board) -> int:
    return board[0] & ~(board[2] | board[3] | board[4])


@inlined
def rooks(board: Board) -> int:
    return board[2] & board[3]


@inlined
def kings(board: Board) -> int:
    return board[2] & board[4]


@inlined
def board_fault(board: Board) -> int:
    """Check the properties of a board that the feature sets rely on, and return any fault."""
    if not 2 <= count_bits(board[0]) <= MAX_PIECES:
        return faults.PIECE_COUNT
    if count_bits(kings(board)) != 2 or count_bits(kings(board) & board[1]) != 1:
        return faults.KINGS
    return faults.SOUND


@inlined
def _slides(square: int, occupied: int, first_line: int) -> int:
    """The squares attacked along the rank and file (from line 0), or along the diagonals (from line 2)."""
    attacked = 0
    for line in range(first_line, first_line + 2):
        up, down = _RAYS[square & 63, line], _RAYS[square & 63, line + 4]
        blockers = up & occupied
        attacked |= up & (blockers ^ blockers - 1) | down & -1 << bit_length(down & occupied | 1) - 1
    return attacked


@inlined
def _sliding_attackers(board: Board, square: int) -> int:
    occupied, _, low, middle, high = board
    queens = high & ~low
    straight = _slides(square, occupied, wide(0)) & (rooks(board) | queens)
    return straight | _slides(square, occupied, wide(2)) & (middle & ~low | queens)


@inlined
def attackers(board: Board, square: int, black: int) -> int:
    """The pieces of this colour that attack a square, except its king."""
    knights = board[2] & ~(board[3] | board[4])
    steppers = _KNIGHT_JUMPS[square & 63] & knights | _PAWN_CAPTURES[~black & 1, square & 63] & pawns(board)
    return (steppers | _sliding_attackers(board, square)) & side(board, black)


@inlined
def in_check(board: Board, black: int) -> bool:
    return attackers(board, lowest_bit(kings(board) & side(board, black)), 1 - black) != 0


@inlined
def destinations(board: Board, black: int, square: int, en_passant: int) -> int:
    """Where the piece on a square may go, if pins, checks and castling are ignored."""
    occupied, own, piece = board[0], side(board, black), piece_on(board, square)
    if piece == PAWN:
        targets = occupied ^ own | wide(en_passant != NO_SQUARE) << (en_passant & 63)
        forward = 8 - 16 * black
        one = 1 << (square + forward & 63) & ~occupied
        at_home = (square >> 3 == 1 + 5 * black) & (one != 0)
        two = wide(at_home) << (square + 2 * forward & 63) & ~occupied
        return (_PAWN_CAPTURES[black & 1, square & 63] & targets | one | two) & ~own
    # Every kind is worked out and then masked, which is cheaper than guessing the kind wrongly.
    reach = _KNIGHT_JUMPS[square & 63] & -wide(piece == KNIGHT)
    reach |= KING_STEPS[square & 63] & -wide(piece == KING)
    reach |= _slides(square, occupied, wide(0)) & -wide((piece == ROOK) | (piece == QUEEN))
    reach |= _slides(square, occupied, wide(2)) & -wide((piece == BISHOP) | (piece == QUEEN))
    return reach & ~own


@inlined
def is_playable(board: Board, black: int, move: int) -> bool:
    """Whether the piece moves as its kind does. It may leave its king in check."""
    origin, target, kind = move & 63, move >> 6 & 63, move >> 14
    own, piece = side(board, black), piece_on(board, origin)
    if not own >> origin & 1:
        return False
    if kind == CASTLING:
        return piece == KING and (rooks(board) & own) >> target & 1 != 0 and origin >> 3 == target >> 3
    if (kind == PROMOTION) != (piece == PAWN and BACK_RANKS >> target & 1 != 0):
        return False
    if kind == EN_PASSANT and not (piece == PAWN and (pawns(board) & ~own) >> (target ^ 8) & 1):
        return False
    return destinations(board, black, origin, target if kind == EN_PASSANT else NO_SQUARE) >> target & 1 != 0


@inlined
def _en_passant_square(board: Board, black: int, pawn: int) -> int:
    """After a double step of this colour's pawn: the square behind it, if it can legally be taken."""
    target, enemies = pawn ^ 8, side(board, 1 - black)
    king = lowest_bit(kings(board) & enemies)
    takers = _PAWN_CAPTURES[black & 1, target & 63] & pawns(board) & enemies
    while takers:
        after = with_piece(without(board, takers & -takers | 1 << pawn), target, 1 - black, wide(PAWN))
        if not _sliding_attackers(after, king) & side(after, black):
            return target
        takers &= takers - 1
    return NO_SQUARE


@inlined
def play_move(board: Board, black: int, castling: int, clock: int, move: int) -> tuple[Board, int, int, int]:
    """The board, the rooks that may castle, the en passant square and the halfmove clock after a move."""
    origin, target, kind = move & 63, move >> 6 & 63, move >> 14
    piece = piece_on(board, origin)
    castling &= ~(1 << origin | 1 << target | side(board, black) & -wide(piece == KING))
    if kind == CASTLING:
        # In Chess960 the four squares can coincide, so both pieces are lifted first.
        board = without(board, 1 << origin | 1 << target)
        rank, short = origin & 56, wide(target > origin)
        board = with_piece(board, rank + 2 + 4 * short, black, piece)
        return with_piece(board, rank + 3 + 2 * short, black, wide(ROOK)), castling, NO_SQUARE, clock + 1
    clock = (clock + 1) * ((piece != PAWN) & (board[0] >> target & 1 == 0))
    board = without(board, 1 << origin | wide(kind == EN_PASSANT) << (target ^ 8))
    board = with_piece(board, target, black, KNIGHT + (move >> 12 & 3) if kind == PROMOTION else piece)
    if (piece == PAWN) & (origin ^ target == 16):
        return board, castling, _en_passant_square(board, black, target), clock
    return board, castling, NO_SQUARE, clock
