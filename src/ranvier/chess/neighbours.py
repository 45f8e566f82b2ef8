"""Positions that lie a few random legal moves from given ones."""

from typing import Any

import numpy as np

from ranvier.chess.board import KING, count_bits, lowest_bit
from ranvier.chess.formats.bitboards import (
    BACK_RANKS,
    EN_PASSANT,
    KING_STEPS,
    NO_MOVE,
    NO_SQUARE,
    PAWN,
    PROMOTION,
    Board,
    attackers,
    destinations,
    in_check,
    kings,
    nth_square,
    piece_on,
    play_move,
    side,
    wide,
)
from ranvier.chess.formats.positions import NO_PLY, NO_RESULT, board_of, set_board
from ranvier.data.permutation import random_bits
from ranvier.system.jit import compiled, inlined

_MOST_TRIES = 200  # for one ply; few random moves get out of a check
_MOST_CAREFUL_TRIES = 12
_QUEEN_PROMOTION = 3
_FREE_PLIES = 2  # the last ones of a walk, which may be as foolish as most moves in a search
_WORTH = np.array([1, 3, 3, 5, 9, 0, 0, 0])  # in pawns, by the type of piece

_random_bits = inlined(random_bits)


@inlined
def _pick(squares: int, bits: int) -> int:
    """One of the squares, by the lowest 16 bits."""
    return nth_square(squares, (bits & 0xFFFF) * count_bits(squares) >> 16)


@inlined
def _encode_move(board: Board, origin: int, target: int, en_passant: int, bits: int) -> int:
    move = origin | target << 6
    if piece_on(board, origin) != PAWN:
        return move
    if BACK_RANKS >> target & 1:
        return move | (_QUEEN_PROMOTION if bits >> 33 & 3 else bits >> 35 & 3) << 12 | PROMOTION << 14
    return move | wide(target == en_passant) * EN_PASSANT << 14


@inlined
def _draw_move(board: Board, black: int, en_passant: int, bits: int) -> int:
    """A random piece's move, which may leave its king in check. It never castles.

    A piece that can capture does so half of the time, because a search tries captures before other moves.
    """
    origin = _pick(side(board, black), bits)
    targets = destinations(board, black, origin, en_passant) & ~kings(board)
    if not targets:
        return NO_MOVE
    captures = targets & board[0] & -(bits >> 32 & 1)
    return _encode_move(board, origin, _pick(captures if captures else targets, bits >> 16), en_passant, bits)


@inlined
def _find_takers(board: Board, square: int, black: int) -> int:
    return attackers(board, square, black) | KING_STEPS[square & 63] & kings(board) & side(board, black)


@inlined
def _count_gain(board: Board, move: int) -> int:
    """The material that a move wins, in pawns."""
    target, kind = move >> 6 & 63, move >> 14
    taken = _WORTH[piece_on(board, target)] * (board[0] >> target & 1) + wide(kind == EN_PASSANT)
    return taken + (_WORTH[1 + (move >> 12 & 3)] - 1) * wide(kind == PROMOTION)


@inlined
def _is_rash(board: Board, black: int, move: int, lead: int, bits: int) -> bool:
    """Whether a move risks a piece, wins more than a pawn or moves the king while the board is still crowded.

    `lead` is the material that the mover has won since the walk began.
    """
    piece, gain = piece_on(board, move & 63), _count_gain(board, move)
    if piece == KING and count_bits(board[0]) > 16 and bits >> 40 & 3:
        return True
    if _find_takers(board, move >> 6 & 63, 1 - black):
        return abs(lead + gain - _WORTH[piece]) > max(abs(lead), 1)
    return lead + gain > max(lead, 1)


@inlined
def _find_en_passant(position: Any) -> int:
    """A file may name a square where no pawn has passed."""
    board, square = board_of(position), wide(position.en_passant)
    pawn = square ^ 8
    has_passed = (
        side(board, 1 - wide(position.black)) >> (pawn & 63) & 1 and piece_on(board, pawn & 63) == PAWN
    )
    return square if square != NO_SQUARE and has_passed and not board[0] >> square & 1 else NO_SQUARE


@inlined
def _walk(position: Any, plies: int, key: Any) -> bool:
    """Move a position on by some plies, and further while it is in check. Returns whether it has moved.

    Random moves would soon leave one side far ahead, where scores teach little. So all but the last plies
    keep the material level. A walk that gets stuck gives its last position that was not in check.
    """
    board, black, castling = board_of(position), wide(position.black), position.castling
    en_passant, clock, played = _find_en_passant(position), wide(position.clock), 0
    kept, lead, last_target, failures = 0, 0, NO_SQUARE, 0
    while failures < _MOST_TRIES:
        bits = wide(_random_bits(key, np.uint64(played * _MOST_TRIES + failures)))
        is_careful = (played < plies - _FREE_PLIES) & (failures < _MOST_CAREFUL_TRIES)
        failures += 1
        takers = _find_takers(board, last_target, black) if is_careful & (lead < 0) & (failures == 1) else 0
        if takers:
            move = _encode_move(board, _pick(takers, bits), last_target, en_passant, bits)
        else:
            move = _draw_move(board, black, en_passant, bits)
            if move == NO_MOVE or (is_careful and _is_rash(board, black, move, lead, bits)):
                continue
        after = play_move(board, black, castling, clock, move)
        if _find_takers(after[0], lowest_bit(kings(after[0]) & side(after[0], black)), 1 - black):
            continue
        lead, last_target = -lead - _count_gain(board, move), move >> 6 & 63
        board, castling, en_passant, clock = after
        black, played, failures = 1 - black, played + 1, 0
        if not in_check(board, black):
            set_board(position, board, black, castling, en_passant, clock)
            kept = played
            if played >= plies:
                break
    position.ply += kept * (position.ply != NO_PLY)
    position.move, position.result = NO_MOVE, NO_RESULT
    return kept > 0


@compiled
def multiply(out: np.ndarray, positions: np.ndarray, start: int, most_plies: int, key: Any) -> int:
    """Fill `out` from place `start` of an endless series: the positions, then a neighbour of each, and so on.

    Returns how many it gave, which is fewer where walks have ended in mate or stalemate.
    """
    count, source = 0, start % len(positions)
    for place in range(start, start + len(out)):
        out[count] = positions[source]
        source = source + 1 if source + 1 < len(positions) else 0
        bits = _random_bits(key, np.uint64(place))
        plies = 1 + ((wide(bits) & 0xFFFF) * most_plies >> 16)
        count += place < len(positions) or _walk(out[count], plies, bits)
    return count
