"""Positions from a UCI engine's games against itself."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import chess
import numpy as np

from ranvier.chess.formats.bitboards import CASTLING, EN_PASSANT, NO_SQUARE, PROMOTION
from ranvier.chess.formats.positions import PLACEHOLDER_SCORE, POSITION
from ranvier.chess.openings import Openings
from ranvier.chess.referee import DRAW, LOSS, WIN, Game
from ranvier.chess.uci import MATE_SCORE, Engine, EngineError, Player, play_in_order

_MAX_PLIES = 400
_MOST_FRUITLESS_GAMES = 500
_LEAST_MATE_SCORE = MATE_SCORE - 1000
_SETS = ["occupied", "blacks", "low", "middle", "high", "castling"]
_FIELDS = [*_SETS, "score", "ply", "move", "clock", "black", "en_passant"]
# python-chess's sets of squares have no sign.
_ROW = np.dtype([(name, np.uint64 if name in _SETS else POSITION[name]) for name in _FIELDS])


@dataclass(frozen=True)
class Adjudication:
    """`win` and `draw` are (score, plies). With 0 plies, that rule is off.

    A game ends after that many plies in a row beyond the score of `win`, or within the score of `draw`.
    """

    max_opening_score: int
    win: tuple[int, int]
    draw: tuple[int, int]


@dataclass(frozen=True)
class SelfPlay:
    player: Player
    openings: Openings
    adjudication: Adjudication
    whole_games: bool  # and not only their quiet positions


def play_games(
    play: SelfPlay, first: int, threads: int, is_stopped: Callable[[], bool]
) -> Generator[np.ndarray, None, None]:
    """The positions of each game from number `first` on, without end. They do not depend on `threads`."""
    games, fruitless = (
        play_in_order([play.player], partial(_play, play), count(first), threads, is_stopped),
        0,
    )
    with closing(games):
        for positions in games:
            fruitless = 0 if len(positions) else fruitless + 1
            if fruitless == _MOST_FRUITLESS_GAMES:
                raise EngineError(
                    f"{play.player.name}: {fruitless} games in a row gave no position, because the engine "
                    "scored every opening as too unbalanced; try fewer --opening-plies, or a higher "
                    "--max-opening-score"
                )
            yield positions


def _play(play: SelfPlay, engines: Sequence[Engine], number: int) -> np.ndarray:
    """Play one game and return its positions. There are none if the opening is too unbalanced."""
    game, (engine,), rules = Game(play.openings.choose(number)), engines, play.adjudication
    board, rows, scores, plies = game.board, [], list[int](), 0
    engine.begin_game(board.chess960)
    while (result := game.result) is None and plies < _MAX_PLIES:
        move, score = game.ask(engine)
        if score is not None:
            if not scores and abs(score) > rules.max_opening_score:
                return np.empty(0, POSITION)
            scores.append(score if board.turn else -score)
            if (result := _adjudicate(rules, scores)) is not None:
                break
        if play.whole_games or _is_quiet(board, move, score):
            rows.append(_describe(board, move, PLACEHOLDER_SCORE if score is None else score))
        game.push(move)
        plies += 1
    if not scores and plies > 1:
        raise engine.fail("it gave no exact score for any move of a game")
    return _as_positions(rows, DRAW if result is None else result)


def _adjudicate(rules: Adjudication, scores: list[int]) -> int | None:
    """The scores and the result are White's."""
    score, plies = rules.win
    if 0 < plies <= len(scores) and abs(scores[-1]) > score:
        last = scores[-plies:]
        return WIN if min(last) > score else LOSS if max(last) < -score else None
    score, plies = rules.draw
    is_level = 0 < plies <= len(scores) and all(abs(each) <= score for each in reversed(scores[-plies:]))
    return DRAW if is_level else None


def _is_quiet(board: chess.Board, move: chess.Move, score: int | None) -> bool:
    """Whether an evaluation without a search could know the score."""
    is_estimate = score is not None and abs(score) < _LEAST_MATE_SCORE
    return is_estimate and not (move.promotion or board.is_capture(move) or board.is_check())


def _describe(board: chess.Board, move: chess.Move, score: int) -> tuple[Any, ...]:
    return (
        board.occupied,
        board.occupied_co[chess.BLACK],
        board.knights | board.rooks | board.kings,
        board.bishops | board.rooks,
        board.queens | board.kings,
        board.castling_rights,
        score,
        board.ply(),
        _encode_move(board, move),
        board.halfmove_clock,
        not board.turn,
        board.ep_square if board.has_legal_en_passant() else NO_SQUARE,
    )


def _encode_move(board: chess.Board, move: chess.Move) -> int:
    origin, target = move.from_square, move.to_square
    if move.promotion:
        return origin | target << 6 | move.promotion - chess.KNIGHT << 12 | PROMOTION << 14
    if board.is_castling(move):
        rook = target if board.chess960 else origin & 56 | 7 * (target > origin)
        return origin | rook << 6 | CASTLING << 14
    return origin | target << 6 | EN_PASSANT * board.is_en_passant(move) << 14


def _as_positions(rows: list[tuple[Any, ...]], result: int) -> np.ndarray:
    positions = np.zeros(len(rows), POSITION)
    positions[_FIELDS] = np.array(rows, _ROW)
    positions["result"] = np.where(positions["black"], WIN - result, result)
    return positions
