"""Threats and pawn pairs: the features that two pieces make together, numbered as Stockfish numbers them.

Both views have the same entries, each in its own numbering. A view's board is mirrored to put its king on the
files a to d. A pawn on the first or last rank, which no game has, blocks other pieces but is in no feature.
"""

from typing import Any

import numpy as np

from ranvier.chess.board import (
    FLIP_FILES,
    FLIP_RANKS,
    KING,
    MAX_PIECES,
    MOVERS_KING,
    OPPONENTS,
    OPPONENTS_KING,
    count_bits,
    highest_bit,
    lowest_bit,
    piece_code,
    word_at,
)
from ranvier.chess.formats.bitboards import BACK_RANKS, BISHOP, KNIGHT, PAWN, QUEEN, ROOK, wide
from ranvier.system.jit import inlined

PAWN_PAIRS = 96 * 95 // 2

# For each value of `threats`, the types that each type of piece has features for attacking.
_TARGETS: dict[bool | str, tuple[str, ...]] = {
    False: ("",) * 6,
    True: ("NR", "PNBRQ", "PNBR", "PNBR", "PNBRQ", ""),
    "stockfish-18": ("PNR", "PNBRQK", "PNBRK", "PNBRK", "PNBRQK", "PNBR"),
}

# The way from one square to another, as (from, to).
_RANKS, _FILES = np.divmod(np.arange(64), 8)
_UP, _RIGHT = _RANKS - _RANKS[:, np.newaxis], _FILES - _FILES[:, np.newaxis]
_STRAIGHT, _DIAGONAL = (_UP == 0) ^ (_RIGHT == 0), (abs(_UP) == abs(_RIGHT)) & (_UP != 0)


def _pack_squares(chosen: np.ndarray) -> np.ndarray:
    """The last axis of (..., 64) as a set of squares."""
    return np.packbits(chosen, axis=-1, bitorder="little").view(np.int64)[..., 0].copy()


def _tabulate_reach() -> np.ndarray:
    """Whether a piece code on one square attacks another on an empty board, as (16, 64, 64)."""
    reach = np.zeros((2, OPPONENTS, 64, 64), bool)
    for side, forward in enumerate((1, -1)):
        reach[side, PAWN, 8:56] = (_DIAGONAL & (forward == _UP))[8:56]
    reach[:, KNIGHT] = abs(_UP * _RIGHT) == 2
    reach[:, BISHOP], reach[:, ROOK], reach[:, QUEEN] = _DIAGONAL, _STRAIGHT, _DIAGONAL | _STRAIGHT
    reach[:, KING] = np.maximum(abs(_UP), abs(_RIGHT)) == 1
    return reach.reshape(16, 64, 64)


# These two are indexed by a placed piece, which is 64 × code + square.
_REACH = _pack_squares(_tabulate_reach()).ravel()
_ATTACKS = _tabulate_reach().sum(axis=2)
_ATTACKS_BEFORE = (_ATTACKS.cumsum(axis=1) - _ATTACKS).astype(np.int16).ravel()
_OTHER_SIDE = 64 * OPPONENTS

# A square's rank and file, and then its two diagonals.
_LINES = np.column_stack([_pack_squares(each == 0) for each in (_UP, _RIGHT, _UP - _RIGHT, _UP + _RIGHT)])
_NEAR_FILES = _pack_squares(abs(_RIGHT) <= 1)


def number_threats(threats: bool | str, first: int) -> tuple[np.ndarray, int]:
    """The first feature for each (attacker's code, target's code), or -1; and the one after all of them."""
    firsts = np.full((16, 16), -1, np.int32)
    for side in (0, OPPONENTS):
        for kind, targets in enumerate(_TARGETS[threats]):
            for targets_side in (0, OPPONENTS):
                for letter in targets:
                    firsts[side + kind, targets_side + "PNBRQK".index(letter)] = first
                    first += int(_ATTACKS[kind].sum())
    return firsts, first


def bound_entries(threats: bool | str, pawn_pairs: bool) -> int:
    """An upper bound on the entries of any board with two kings and 30 other pieces.

    A pawn attacks up to 2 squares, and another piece 8 that are occupied. A pawn has up to 17 partners,
    and shares each pair with one of them.
    """
    attacks = [most * bool(each) for most, each in zip((2, 8, 8, 8, 8, 8), _TARGETS[threats], strict=True)]
    return (
        int((MAX_PIECES - 2) * max(attacks[PAWN] + 17 / 2 * pawn_pairs, attacks[QUEEN])) + 2 * attacks[KING]
    )


@inlined
def _find_blockers(square: int, line: int) -> int:
    """The nearest of a line's pieces on either side of a square."""
    above, below = line & -2 << square, line & ~(-1 << square)
    return above & -above | below & 1 << highest_bit(below | 1)


@inlined
def _number_threat(firsts: Any, attacker: int, target: int, mutual: int) -> int:
    """A threat's feature. If two pieces attack each other equally, the one on the higher square attacks."""
    swap = (attacker ^ target) & -(mutual & wide(attacker & 63 < target & 63))
    attacker, target = attacker ^ swap, target ^ swap
    place = _ATTACKS_BEFORE[attacker & 1023] + count_bits(_REACH[attacker & 1023] & ~(-1 << (target & 63)))
    return firsts[attacker >> 6 & 15, target >> 6 & 15] + place


@inlined
def _number_pair(pawn: int, partner: int) -> int:
    """The feature number of a pair of pawns, each given with its square."""
    one, other = 48 * (pawn >> 9) + (pawn & 63) - 8, 48 * (partner >> 9) + (partner & 63) - 8
    higher = max(one, other)
    return (higher * (higher - 1) >> 1) + min(one, other)


@inlined
def _select_kind(pieces: int, low: int, middle: int, high: int, kind: int) -> int:
    """The pieces of one type, given the sets of squares whose type has bit 0, 1 or 2."""
    return pieces & (low ^ (kind & 1) - 1) & (middle ^ (kind >> 1 & 1) - 1) & (high ^ (kind >> 2) - 1)


@inlined
def list_threats_and_pairs(record: Any, indices: Any, entry: int, firsts: Any, first_pair: int) -> int:
    """Append to a list of `entry` entries, and return its new length. A `first_pair` of 0 means no pairs."""
    occupancy = squares = word_at(record, 0)
    low = middle = high = opponents = 0
    for place in range(min(count_bits(occupancy), MAX_PIECES)):
        bit, code = squares & -squares, wide(piece_code(record, place))
        squares ^= bit
        low, middle = low | bit & -(code & 1), middle | bit & -(code >> 1 & 1)
        high, opponents = high | bit & -(code >> 2 & 1), opponents | bit & -(code >> 3)
    pieces = (occupancy ^ squares) & (low | middle | high | ~BACK_RANKS)
    # What turns a placed piece into the one that each view sees.
    movers_flip = FLIP_FILES * (record[MOVERS_KING] >> 2 & 1)
    opponents_flip = FLIP_FILES * (record[OPPONENTS_KING] >> 2 & 1) | FLIP_RANKS | _OTHER_SIDE

    for kind in range(KING + 1):
        alike, listed = _select_kind(pieces, low, middle, high, kind), 0
        for other in range(KING + 1):
            listed |= _select_kind(pieces, low, middle, high, other) & ~wide(firsts[kind, other] >> 31)
        attackers = alike if listed else 0
        if kind == PAWN:  # most attack nothing, and each would cost a mispredicted branch
            attackers &= listed << 7 | listed << 9 | listed >> 7 | listed >> 9
        while attackers:
            square = lowest_bit(attackers) & 63
            attackers &= attackers - 1
            side = opponents >> square & 1
            attacker = _OTHER_SIDE * side + 64 * kind + square
            targets = _REACH[attacker & 1023] & listed
            if BISHOP <= kind <= QUEEN:
                blockers = 0
                for line in range(4):
                    blockers |= _find_blockers(square, _LINES[square, line] & occupancy)
                targets &= blockers
            # Two pieces of a type attack each other, unless they are pawns of one side. That is listed once.
            mutual = alike & (opponents ^ -side) if kind == PAWN else alike
            targets &= ~(mutual & -1 << square)
            while targets:
                to = lowest_bit(targets) & 63
                targets &= targets - 1
                target = 64 * wide(piece_code(record, count_bits(occupancy & ~(-1 << to)))) + to
                both = mutual >> to & 1
                for view in range(2):
                    flip = opponents_flip if view else movers_flip
                    indices[2 * entry + view] = _number_threat(firsts, attacker ^ flip, target ^ flip, both)
                entry += 1

    pawns = _select_kind(pieces, low, middle, high, PAWN) if first_pair else 0
    while pawns:
        square = lowest_bit(pawns) & 63
        pawns &= pawns - 1
        pawn, partners = _OTHER_SIDE * (opponents >> square & 1) + square, pawns & _NEAR_FILES[square]
        while partners:
            to = lowest_bit(partners) & 63
            partners &= partners - 1
            partner = _OTHER_SIDE * (opponents >> to & 1) + to
            for view in range(2):
                flip = opponents_flip if view else movers_flip
                indices[2 * entry + view] = first_pair + _number_pair(pawn ^ flip, partner ^ flip)
            entry += 1
    return entry
