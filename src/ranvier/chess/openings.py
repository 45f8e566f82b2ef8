"""Where games begin: in a book, or in a starting position, and after random moves."""

import io
import random
import re
import zlib
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

import chess
import chess.pgn

from ranvier.chess.referee import Game
from ranvier.data.permutation import derive_key, permute
from ranvier.errors import InputError

Variant = Literal["standard", "chess960", "double-chess960"]

RANDOM_PLIES = 8
# At a fixed number of nodes, an opening that came again as it is would give the same game again.
PLIES_AFTER_A_USED_OPENING = 4

_CHECKED_AT_ONCE = 100  # python-chess would take minutes for a large book
_MOST_TRIES = 1000
_PGN = re.compile(r"^\s*(\[\w+\s+\"|1\s*\.)", re.MULTILINE)
_FIRST_WORD = re.compile(r"^[ \t]*[^\s#]", re.MULTILINE)
# python-chess would join games that no blank line parts, and take a word such as Sf3 for the pawn's move f3.
_TAG, _COMMENT, _RESULT = r'\[\s*(\w+)\s+"(.*?)"\s*\]', r"\{[^}]*+\}|;.*+|^%.*+", r"1-0|0-1|1/2-1/2|\*"
_FIRST_MOVE = r"(?<!\()\n1\.(?!\s*\.)"
_GAME = re.compile(
    rf"(?:\s|{_COMMENT})*+(?P<game>(?:{_TAG}|\s|{_COMMENT})*+"
    rf"(?:[a-zA-Z ]++|{_COMMENT}|(?!{_RESULT}|{_TAG}|{_FIRST_MOVE})[\s\S])*+(?:{_RESULT})?)",
    re.MULTILINE,
)
_NO_MOVE = re.compile(rf"{_TAG}|{_COMMENT}|{_RESULT}|\$\d+|\b[1-9]\d*\b|[.!?]", re.MULTILINE)


class Book:
    """Lines of FENs or EPD, or games in PGN. An opening is parsed when it is asked for."""

    def __init__(self, name: str, content: bytes) -> None:
        self.name, self.checksum = name, zlib.crc32(content)
        # Only names and comments can be in another encoding, and those are not used.
        with io.TextIOWrapper(io.BytesIO(content), "utf-8", "replace") as file:
            self._text = file.read().replace("\ufeff", "")  # files that were joined have several
        if "\0" in self._text:
            raise InputError(f"{name} is not UTF-8 text; a book has lines of FEN or EPD, or games in PGN")
        self._is_pgn = bool(_PGN.search(self._text, 0, 2**14))
        starts = (
            self._find_games() if self._is_pgn else [at.start() for at in _FIRST_WORD.finditer(self._text)]
        )
        self._starts = [*starts, len(self._text)]
        if not len(self):
            raise InputError(f"{name} holds no openings")
        for number in range(min(len(self), _CHECKED_AT_ONCE)):
            self.read(number)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def read(self, number: int) -> chess.Board:
        start = self._starts[number]
        entry = self._text[start : self._starts[number + 1]]
        try:
            board = _parse_game(entry) if self._is_pgn else _parse_fen(entry.partition("\n")[0])
            if not all(board.move_stack):
                raise ValueError("it has a null move")
            if status := board.root().status():
                raise ValueError(f"the position is not legal ({str(status.name).lower().replace('_', ' ')})")
            if Game(board).result is not None:
                raise ValueError("the game is already over")
        except ValueError as error:
            line = 1 + self._text.count("\n", 0, start)
            raise InputError(f"{self.name}, line {line}: not an opening: {str(error)[:200]}") from None
        return board

    def _find_games(self) -> list[int]:
        return [each.start("game") for each in _GAME.finditer(self._text) if each["game"]]


def _parse_game(entry: str) -> chess.Board:
    tags = [each for each in _NO_MOVE.findall(entry) if each[0]]
    if any(sum(name == each for name, _ in tags) > 1 for each in ("Event", "FEN")):
        raise ValueError("a tag appears twice; end each game with its result, or with *")
    board = chess.pgn.Headers(dict(tags)).board()
    if type(board) is not chess.Board:
        raise ValueError("its variant is not chess")
    moves, variations = _NO_MOVE.sub(" ", entry), 1
    while variations:
        moves, variations = re.subn(r"\([^()]*\)", " ", moves)
    for word in moves.split():
        board.push_san(word)
    return board


def _parse_fen(line: str) -> chess.Board:
    """What follows the FEN, such as EPD's operations, is left out."""
    fields = re.split(r"[;|,]", line)[0].split()
    if len(fields) < 2:
        raise ValueError(f"expected a FEN, but found {line!r}")
    board = chess.Board(" ".join([*fields[:4], *takewhile(str.isdigit, fields[4:6])]), chess960=True)
    board.castling_rights = board.clean_castling_rights()
    board.chess960 = board.has_chess960_castling_rights()
    return board


@dataclass(frozen=True)
class Openings:
    """Each opening depends only on the seed and its number. A book is repeated, in a random order."""

    seed: int
    book: Book | None = None
    variant: Variant = "standard"
    plies: int | None = None  # random ones; by default none after a book's opening

    def choose(self, number: int, *, calm: bool = False) -> chess.Board:
        """If `calm`, the random plies capture nothing and leave nothing to capture, if possible."""
        chance = random.Random(derive_key(self.seed, "opening", number))
        start, plies = self._choose_start(number, chance), self._count_plies(number)
        for attempt in range(_MOST_TRIES):
            board = _play_at_random(start, plies, chance)
            is_calm = board.occupied.bit_count() == start.occupied.bit_count() and not (
                board.is_check() or any(board.generate_legal_captures())
            )
            if not board.is_game_over() and (is_calm or not (calm and plies) or attempt > _MOST_TRIES // 2):
                return board
        return start

    def _count_plies(self, number: int) -> int:
        """Every other opening has one more, so that either colour makes the first searched move."""
        plies = (0 if self.book else RANDOM_PLIES) if self.plies is None else self.plies
        if self.book and number >= len(self.book):
            plies = max(plies, PLIES_AFTER_A_USED_OPENING)
        return plies and plies + number % 2

    def _choose_start(self, number: int, chance: random.Random) -> chess.Board:
        if self.book:
            place = permute(len(self.book), derive_key(self.seed, "book"), number, number + 1)[0]
            return self.book.read(int(place))
        if self.variant == "standard":
            return chess.Board()
        white = black = chess.Board.from_chess960_pos(chance.randrange(960)).board_fen()
        if self.variant == "double-chess960":
            black = chess.Board.from_chess960_pos(chance.randrange(960)).board_fen()
        return chess.Board(f"{black[:8]}{white[8:]} w KQkq - 0 1", chess960=True)


def _play_at_random(start: chess.Board, plies: int, chance: random.Random) -> chess.Board:
    board = start.copy()
    for _ in range(plies):
        if moves := sorted(board.legal_moves, key=chess.Move.uci):
            board.push(chance.choice(moves))
    return board
