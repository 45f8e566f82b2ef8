"""Books, random openings, the end of a game, and neighbouring positions, all against python-chess."""

import random

import chess
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranvier.chess import self_play
from ranvier.chess.formats.writer import encode_game
from ranvier.chess.neighbours import multiply
from ranvier.chess.openings import Book, Openings
from ranvier.chess.referee import Game
from ranvier.errors import InputError
from tests.chess import games as g

AFTER_E4 = "rnbqkbnr/pppppppp/8/8/4P3/8/PPPP1PPP/RNBQKBNR b KQkq -"
CHESS960 = "bqnbrkrn/pppppppp/8/8/8/8/PPPPPPPP/BQNBRKRN w GEge -"
EPD = f'# two\n{AFTER_E4} 0 1\n\n  {CHESS960} id "a; b";'
PGN = f'[Event "Caf\xe9"]\n\n1. e4 {{book}} (1. d4) *\n\n[Variant "Chess960"]\n[FEN "{CHESS960} 0 1"]\n\n*\n'


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", [EPD, PGN])
def test_books(text, ending, encoding):
    book = Book("book", text.replace("\n", ending).encode(encoding))
    first, second = map(book.read, range(len(book)))
    assert (first.epd(), first.chess960) == (AFTER_E4, False)
    assert (second.epd(shredder=True), second.chess960) == (CHESS960, True)


@pytest.mark.parametrize(
    "text",
    [
        '[Event "a; *"]\n1. e4 e5 *\n[Event "b"]\n1. d4 d5 1/2-1/2\n',
        '[Event "a"]\n\n1. e4 {1-0\n\n1. a3} (\n1. c4 (1. b3))\n\n1... e5!?\n\ufeff[Event "b"]\n1.d4 $1 d5',
        "1. e4 e5 * 1. d4 d5 *\n\n; the end",
        "1. e4 e5\n1. d4 d5\n",
    ],
)
def test_the_games_of_a_book_stay_apart(text):
    book = Book("book", text.encode())
    lines = [" ".join(map(str, book.read(number).move_stack)) for number in range(len(book))]
    assert lines == ["e2e4 e7e5", "d2d4 d7d5"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# none\n", "holds no openings"),
        (f"{AFTER_E4}\n\n8/8 w", "line 3: not an opening"),
        ("8/8/8/8/8/8/8/K7 w", "not legal"),
        ("7k/5Q2/6K1/8/8/8/8/8 b", "already over"),
        (PGN + '\n[Event "?"]\n\n1. e5 *', "line 10: not an opening: illegal san"),
        ("1. e4 e5 2. Sf3 *", "Sf3"),
        ("1. e4 (1. d4 e5 *", "invalid san"),
        (f'[FEN "{AFTER_E4}"]\n\n' * 2, "a tag appears twice"),
        ("1. e4 -- *", "null move"),
        ('[Variant "Atomic"]\n\n1. e4 *', "not chess"),
        (EPD.encode("utf-16").decode("latin-1"), "not UTF-8"),
    ],
)
def test_bad_books(text, message):
    with pytest.raises(InputError, match=message):
        Book("book", text.encode("latin-1"))


@given(st.sampled_from([EPD, PGN]), st.integers(0, 140), st.binary(max_size=3), st.integers(0, 3))
def test_a_damaged_book_is_refused_or_playable(text, at, new, lost):
    try:
        book = Book("book", text.encode()[:at] + new + text.encode()[at + lost :])
    except InputError:
        return
    assert all(board.is_valid() and not board.is_game_over() for board in map(book.read, range(len(book))))


def test_random_openings():
    for number in range(6):
        board = Openings(0).choose(number, calm=True)
        assert board.ply() == 8 + number % 2 and len(board.piece_map()) == 32
        assert not any(board.generate_legal_captures())
        for variant, alike in {"chess960": True, "double-chess960": False}.items():
            start = Openings(0, variant=variant).choose(number).root()
            black, *_, white = start.board_fen().split("/")
            assert (black == white.lower()) == alike and start.castling_rights == start.rooks


@pytest.mark.parametrize(
    "fen", ["4k3/8/8/8/8/8/8/R3K3 w Q - 60 1", "k7/2K5/8/1Q6/8/8/8/8 w", "k7/p7/P7/8/8/8/8/K7 w"]
)
def test_a_game_ends_as_python_chess_says(fen):
    for seed in range(15):
        game, chance = Game(chess.Board(fen)), random.Random(seed)
        while not (game.board.outcome() or game.board.is_repetition() or game.board.is_fifty_moves()):
            assert game.result is None
            game.push(chance.choice(list(game.board.legal_moves)))
        assert game.result == {"1-0": 2, "0-1": 0}.get(game.board.result(), 1)


def list_neighbours(board, count, plies):
    source = self_play._as_positions([self_play._describe(board, chess.Move.null(), 0)], 1)
    out = np.empty(count, source.dtype)
    out = out[: multiply(out, source, 1, plies, np.uint64(7))]
    out["result"] = 1
    return {line.split(" | ")[0] for line in encode_game("text", out).decode().splitlines()}


def walk(board):
    """Where one ply leads, with those that then get out of check."""
    for move in list(board.legal_moves):
        is_castling = board.is_castling(move)
        board.push(move)
        if not is_castling:
            yield from walk(board) if board.is_check() else [board.fen()]
        board.pop()


def test_one_ply_reaches_exactly_the_legal_neighbours():
    entries = g.entries(g.games(0, 20))
    rare = [each for each in entries if each.move.promotion or each.board.has_legal_en_passant()]
    boards = [each.board.copy() for each in entries[::70] + rare[:12]]
    boards += map(chess.Board, ["8/8/8/K2pP2r/8/8/8/7k w - d6 0 9", "8/8/3k4/8/3K4/8/8/8 w - - 0 9"])
    for board in boards:
        found, legal = list_neighbours(board, 3000, 1), set(walk(board))
        direct = {fen for fen in legal if chess.Board(fen).ply() == board.ply() + 1}
        assert found <= legal and len(direct - found) <= len(direct) // 20


def test_long_walks_end_in_legal_positions():
    for entry in g.entries(g.games(0, 20))[::100]:
        for board in map(chess.Board, list_neighbours(entry.board, 30, 40)):
            assert board.is_valid() and not board.is_check()


def test_long_walks_keep_the_material_nearly_level():
    def count_lead(board):
        worth = [0, 1, 3, 3, 5, 9, 0]
        return sum(worth[each.piece_type] * (1 if each.color else -1) for each in board.piece_map().values())

    leads = [count_lead(chess.Board(fen)) for fen in list_neighbours(chess.Board(), 400, 40)]
    assert sum(abs(lead) <= 3 for lead in leads) > 0.85 * len(leads) > 300
