"""Two engines play each opening from both sides."""

from collections.abc import Callable, Generator, Sequence
from functools import partial

import chess

from ranvier.chess.openings import PLIES_AFTER_A_USED_OPENING, Openings
from ranvier.chess.referee import WIN, Game
from ranvier.chess.uci import Engine, Player, play_in_order
from ranvier.errors import warn


def play_pairs(
    players: Sequence[Player], openings: Openings, pairs: int, threads: int, is_stopped: Callable[[], bool]
) -> Generator[tuple[int, int], None, None]:
    """The first player's half points with White and with Black, for one opening after another."""
    if (book := openings.book) and len(book) < pairs:
        warn(
            f"{book.name} has {len(book):,} opening(s) for {pairs:,} pairs of games. When an opening is "
            f"reused, it gets {PLIES_AFTER_A_USED_OPENING} or more random plies, so that its games differ."
        )
    return play_in_order(
        players, partial(_play_pair, openings), range(pairs), min(threads, pairs), is_stopped
    )


def _play_pair(openings: Openings, engines: Sequence[Engine], number: int) -> tuple[int, int]:
    opening, (first, second) = openings.choose(number, calm=True), engines
    return _play_game(opening, first, second), WIN - _play_game(opening, second, first)


def _play_game(opening: chess.Board, white: Engine, black: Engine) -> int:
    """Play a game to its end. Adjudication by score would trust the networks that are being tested."""
    game = Game(opening)
    for engine in (white, black):
        engine.begin_game(opening.chess960)
    while game.result is None:
        game.push(game.ask(white if game.board.turn else black)[0])
    return game.result
