"""Applies a filter's rules to decoded positions."""

from typing import get_args

import numpy as np

from ranvier.chess.board import MAX_PIECES, count_bits
from ranvier.chess.formats.bitboards import NO_MOVE, Board, in_check, pawns, rooks, side, wide
from ranvier.chess.formats.positions import NO_PLY, PLACEHOLDER_SCORE, board_of
from ranvier.chess.sampling import tabulate_curve
from ranvier.errors import InputError
from ranvier.recipe import Filter
from ranvier.recipe.filters import MoveKind
from ranvier.system.jit import compiled, inlined

# In the order of a move's kinds, with captures in the place of ordinary moves.
_MOVE_KINDS = get_args(MoveKind)
_DECISIVE_SCORE = 100
RULES_OF_SCORES = ("max_score", "drop_placeholders", "drop_suspect_zeros", "keep_by_result")
RULES_OF_PLIES = ("min_ply", "max_ply", "keep_by_ply", "drop_suspect_zeros")

# The models of a game's result. A win has the chance sigmoid((score - a) / b), where a and b are cubics in
# the game's phase: the ply for one model, and the material for the other.
_CUBICS = {
    "nnue-pytorch": (
        (-3.68389304, 30.07065921, -60.52878723, 149.53378557),
        (-2.0181857, 15.85685038, -29.83452023, 47.59078827),
    ),
    "viriformat": (
        (6.87155862, -39.65226391, 90.68460352, 170.66996364),
        (-7.1989071, 56.13947185, -139.91091183, 182.81007427),
    ),
}
_PHASES = {"nnue-pytorch": np.arange(241) / 64, "viriformat": np.arange(79).clip(17) / 58}
_WIDENING = 1.5  # of b, in both
_USUAL_PLY = 64  # for a position whose own is not recorded

STOCKFISH_FILTER = Filter(
    drop_checks=True, drop_moves=_MOVE_KINDS, drop_placeholders=True, min_ply=16, max_score=10_000
)


def is_active(rules: Filter) -> bool:
    """Whether any rule is on that drops the same positions in every pass."""
    limits = rules.max_score is not None or rules.max_ply is not None
    drops = rules.drop_checks or rules.drop_moves or rules.drop_placeholders or rules.drop_suspect_zeros
    return bool(limits or drops or rules.min_ply or rules.min_pieces)


def has_chances(rules: Filter) -> bool:
    return bool(rules.keep_by_result or rules.keep_by_ply or rules.keep_by_pieces)


def keep_positions(positions: np.ndarray, rules: Filter) -> np.ndarray:
    """The positions that pass, moved to the front of the array."""
    if not is_active(rules):
        return positions
    count = _compact(
        positions,
        bool(rules.drop_checks),
        sum(1 << _MOVE_KINDS.index(kind) for kind in set(rules.drop_moves or ())),
        bool(rules.drop_placeholders),
        bool(rules.drop_suspect_zeros),
        rules.min_ply or 0,
        2**31 if rules.max_ply is None else rules.max_ply,
        rules.min_pieces or 0,
        2**15 if rules.max_score is None else rules.max_score,
    )
    return positions[:count]


@compiled
def _compact(
    positions: np.ndarray,
    checks: bool,
    moves: int,
    placeholders: bool,
    zeros: bool,
    min_ply: int,
    max_ply: int,
    min_pieces: int,
    max_score: int,
) -> int:
    count = last_ply = last_score = 0
    for row in range(len(positions)):
        position = positions[row]
        board, black, move = board_of(position), wide(position.black), wide(position.move)
        score, ply = wide(position.score), wide(position.ply)
        # `&` and `|` in place of `and` and `or`: no processor can guess which positions pass.
        last_score *= ply > last_ply
        suspect = (score == 0) & (position.result != 1) & (abs(last_score) > _DECISIVE_SCORE)
        placeholder = score == PLACEHOLDER_SCORE
        last_ply, last_score = ply, last_score if suspect | placeholder else score
        kinds = side(board, 1 - black) >> (move >> 6 & 63) & 1 | 1 << (move >> 14) & ~1
        drop = (move != NO_MOVE) & (kinds & moves != 0) | (ply != NO_PLY) & (ply < min_ply)
        drop |= (ply > max_ply) | (abs(score) > max_score) | (count_bits(board[0]) < min_pieces)
        drop |= placeholders & placeholder | zeros & suspect | checks & in_check(board, black)
        positions[count] = position
        count += not drop
    return count


class Chances:
    """Each position's chance to be drawn, by the rules that need nothing but the position."""

    def __init__(self, rules: Filter) -> None:
        self._by_ply = tabulate_curve(
            rules.keep_by_ply, rules.keep_by_ply[-1][0] + 1 if rules.keep_by_ply else 1
        )
        self._by_pieces = tabulate_curve(rules.keep_by_pieces, MAX_PIECES + 1)
        self._model, self._by_material = np.empty((0, 2)), rules.keep_by_result == "viriformat"
        if name := rules.keep_by_result:
            a, b = (np.polyval(cubic, _PHASES[name]) for cubic in rules.result_cubics or _CUBICS[name])
            if min(a.min(), b.min()) <= 0:
                raise InputError("filter.result_cubics: a and b must be above 0 in every phase of the game")
            self._model = np.column_stack([a, _WIDENING * b])

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        chances = np.empty(len(positions), np.float32)
        _find_chances(chances, positions, self._by_ply, self._by_pieces, self._model, self._by_material)
        return chances


@inlined
def _count_material(board: Board) -> int:
    _, _, low, middle, high = board
    minors, queens = (low ^ middle) & ~high, high & ~low
    return (
        count_bits(pawns(board))
        + 3 * count_bits(minors)
        + 5 * count_bits(rooks(board))
        + 9 * count_bits(queens)
    )


@compiled
def _find_chances(
    chances: np.ndarray,
    positions: np.ndarray,
    by_ply: np.ndarray,
    by_pieces: np.ndarray,
    model: np.ndarray,
    by_material: bool,
) -> None:
    """`model` has a and b for each phase, or no rows."""
    for row in range(len(positions)):
        position = positions[row]
        ply, chance = wide(position.ply), by_pieces[count_bits(position.occupied)]
        if ply != NO_PLY:
            chance *= by_ply[min(ply, len(by_ply) - 1)]
        if len(model):
            if by_material:
                phase, score = _count_material(board_of(position)), float(position.score)
            else:
                phase = _USUAL_PLY if ply == NO_PLY else ply
                score = min(max(position.score * (100 / 208), -2000), 2000)
            phase = min(phase, len(model) - 1)
            a, b = model[phase, 0], model[phase, 1]
            win, loss = 1 / (1 + np.exp((a - score) / b)), 1 / (1 + np.exp((a + score) / b))
            chance *= (
                win if position.result == 2 else loss if position.result == 0 else max(1 - win - loss, 0)
            )
        chances[row] = chance
