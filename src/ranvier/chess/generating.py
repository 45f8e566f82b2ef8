"""Positions from a UCI engine's games against itself. Only this module needs python-chess."""

import itertools
import random
import shutil
import threading
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from queue import SimpleQueue

import chess
import chess.engine
import numpy as np

from ranvier.chess.formats import faults, text
from ranvier.chess.formats.positions import POSITION
from ranvier.chess.formats.reader import PADDING
from ranvier.data.permutation import key_for
from ranvier.data.reading import ahead
from ranvier.errors import InputError

_MAX_OPENING_SCORE = 400
_DECISIVE_SCORE = 2000
_MATE_SCORE = 32000
_DRAWN_SCORE, _DRAWN_PLIES = 10, 20
_MAX_PLIES = 400
_MOST_FRUITLESS_GAMES = 500
_RESULTS = {chess.WHITE: "1", chess.BLACK: "0", None: "0.5"}


@dataclass(frozen=True)
class SelfPlay:
    program: str
    options: Mapping[str, str]
    nodes: int | None
    depth: int | None
    opening_plies: int
    seed: int


def positions(play: SelfPlay, count: int, engines: int) -> Generator[np.ndarray, None, None]:
    """The quiet positions of one game after another. They do not depend on the number of engines."""
    if shutil.which(play.program) is None:
        raise InputError(f"--engine {play.program}: there is no such program, or it is not executable")
    with _blaming(play), ExitStack() as stack:
        idle: SimpleQueue[chess.engine.SimpleEngine] = SimpleQueue()
        for _ in range(engines):
            engine = stack.enter_context(closing(chess.engine.SimpleEngine.popen_uci(play.program)))
            engine.configure(play.options)
            idle.put(engine)
        stopping = threading.Event()

        def game(number: int) -> list[str]:
            engine = idle.get()
            try:
                return _game(engine, play, number, stopping)
            finally:
                idle.put(engine)

        games = stack.enter_context(closing(ahead(game, itertools.count(), engines)))
        stack.callback(stopping.set)
        fruitless = 0
        for lines in games:
            fruitless = 0 if lines else fruitless + 1
            if fruitless == _MOST_FRUITLESS_GAMES:
                raise InputError(
                    f"--engine {play.program}: {fruitless} games in a row gave no position, for it finds "
                    f"every opening lopsided; try fewer --opening-plies"
                )
            yield _parsed(lines[:count])
            count -= len(lines)
            if count <= 0:
                return


@contextmanager
def _blaming(play: SelfPlay) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise InputError(f"--engine {play.program}: it does not answer as a UCI engine should") from None
    except (chess.engine.EngineError, OSError) as error:
        raise InputError(f"--engine {play.program}: {error}") from None


def _opening(play: SelfPlay, number: int) -> chess.Board:
    """Every other one has a ply more, so that either colour makes the first searched move."""
    chance, board = random.Random(key_for(play.seed, "opening", number)), chess.Board()
    while board.ply() < play.opening_plies + number % 2:
        board.push(chance.choice(sorted(board.legal_moves, key=chess.Move.uci)))
        if board.is_game_over():
            board.reset()
    return board


def _game(
    engine: chess.engine.SimpleEngine, play: SelfPlay, number: int, stopping: threading.Event
) -> list[str]:
    """A line of text for each quiet position; none if the opening is lopsided."""
    board, limit = _opening(play, number), chess.engine.Limit(nodes=play.nodes, depth=play.depth)
    first_ply, level_plies, winner, quiet = board.ply(), 0, None, []
    while board.ply() < _MAX_PLIES and level_plies < _DRAWN_PLIES and not stopping.is_set():
        if outcome := board.outcome():
            winner = outcome.winner
            break
        if board.is_repetition() or board.is_fifty_moves():
            break
        # A new `game` clears the engine's tables, so that its earlier games do not matter.
        found = engine.play(board, limit, game=number, info=chess.engine.INFO_SCORE)
        if not found.move or "score" not in found.info:
            raise chess.engine.EngineError(
                f"it gave no {'score' if found.move else 'move'} for {board.fen()}"
            )
        score = found.info["score"].white().score(mate_score=_MATE_SCORE)
        if board.ply() == first_ply and abs(score) > _MAX_OPENING_SCORE:
            return []
        if abs(score) > _DECISIVE_SCORE:
            winner = score > 0
            break
        if not (board.is_check() or board.is_capture(found.move) or found.move.promotion):
            quiet.append(f"{board.fen()} | {score}")
        level_plies = level_plies + 1 if abs(score) <= _DRAWN_SCORE else 0
        board.push(found.move)
    return [f"{start} | {_RESULTS[winner]}\n" for start in quiet]


def _parsed(lines: list[str]) -> np.ndarray:
    data = np.frombuffer(bytearray("".join(lines).encode() + bytes(PADDING)), np.uint8)
    out = np.empty(len(lines), POSITION)
    _, _, fault = text.decode(out, data, 0, len(data) - PADDING)
    assert fault == faults.SOUND
    return out
