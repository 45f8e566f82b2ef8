"""`data generate`."""

import json
import shutil
from pathlib import Path

import chess
import filelock
import numpy as np
import pytest

from ranvier.chess import self_play
from ranvier.chess.formats.writer import encode_game
from tests.chess import games as g
from tests.cli.conftest import with_signal

WORTH = {"P": 100, "N": 300, "B": 300, "R": 500, "Q": 900}


@pytest.fixture
def generate(command, engine):
    def run(file, samples, *options):
        usual = ["--engine", engine, "--threads", 1, "--adjudicate-win", 500, 1]
        return command("data", "generate", file, "--samples", samples, *usual, *options)

    return run


def read_text(path):
    lines = (line.split(" | ") for line in Path(path).read_text().splitlines())
    return [(chess.Board(fen, chess960=True), int(score), float(result)) for fen, score, result in lines]


def material(board):
    pieces = board.board_fen()
    return sum(worth * (pieces.count(each) - pieces.count(each.lower())) for each, worth in WORTH.items())


@pytest.mark.parametrize("fault", ["none", "gaps"])
def test_quiet_positions_with_exact_scores(generate, fault):
    """With gaps, every search ends on a bound, and some have no other score."""
    for threads in (1, 2):
        options = ["--to", "text", "--threads", threads, "--option", f"Fault={fault}"]
        assert generate(threads, 80, *options).status == 0
    assert Path("1").read_text() == Path("2").read_text() and len(read_text("1")) == 80
    for board, score, _ in read_text("1"):
        assert score == material(board) and abs(score) <= 500
        assert not board.is_check() and board.ply() >= 8 and (fault == "none" or board.ply() % 3)


@pytest.mark.parametrize("chess960", [False, True])
def test_games_are_encoded_as_an_independent_writer_does(chess960):
    for game in g.games(1, 12, chess960=chess960):
        rows = [self_play._describe(each.board, each.move, each.score) for each in game]
        positions = self_play._as_positions(rows, game[0].whites[1])
        for short, name in {"viri": "viriformat", "marlin": "marlinformat"}.items():
            assert encode_game(short, positions) == g.WRITERS[name]([game])


@pytest.mark.parametrize("variant", ["chess960", "double-chess960"])
def test_viriformat_holds_whole_games_of_chess960(generate, command, variant):
    assert generate("games", 90, "--to", "viri", "--variant", variant, "--opening-plies", 2).status == 0
    command("data", "convert", "games", "text", "--to", "text")
    entries = read_text("text")
    starts = [board for board, _, _ in entries if board.ply() == 2]
    assert len(entries) == 90 and all(score == material(board) for board, score, _ in entries)
    assert starts and all(board.has_chess960_castling_rights() for board in starts)


def test_adjudication():
    def end(scores, win=(100, 2), draw=(5, 3)):
        rules = self_play.Adjudication(0, win, draw)
        results = (self_play._adjudicate(rules, scores[:count]) for count in range(1, len(scores) + 1))
        return next(((ply, result) for ply, result in enumerate(results) if result is not None), None)

    assert end([101, 100, 101, -101, 101, 101]) == (5, 2) and end([-101, -200]) == (1, 0)
    assert end([0, 0, 6, -5, 5, 0]) == (5, 1)
    assert end([0] * 9, draw=(5, 0)) is end([999] * 9, win=(100, 0)) is None


def test_a_book_and_the_results(generate):
    """The mover wins a queen at once, and the game with it."""
    Path("book").write_text("7k/8/8/2q5/2Q5/8/8/K7 w - - 0 1\n7k/8/8/4q3/4Q3/8/8/1K6 b - - 0 30\n")
    assert generate("games", 2, "--book", "book", "--to", "viri").status == 0
    records = np.fromfile("games", np.uint8).reshape(2, 40)
    assert sorted((row[24] >> 7, row[30]) for row in records.tolist()) == [(0, 2), (1, 0)]


@pytest.mark.parametrize(
    ("fault", "status"), [("crash", 2), with_signal("SIGINT", 130), with_signal("SIGTERM", 143)]
)
def test_a_stopped_generation_keeps_its_games(generate, fault, status):
    result = generate("part", 10**6, "--option", f"Fault={fault}", "--option", "Game=4")
    count = Path("part").stat().st_size // 32
    assert result.status == status and f"Wrote {count:,} positions" in result.stderr
    generate("whole", count)
    assert Path("part").read_bytes() == Path("whole").read_bytes() != b""


@pytest.mark.parametrize("to", ["bullet", "viri"])
def test_a_continued_generation_is_the_uninterrupted_one(generate, to):
    generate("whole", 70, "--to", to)
    generate("part", 40, "--to", to, "--resume")
    short = Path("part").read_bytes()
    assert generate("part", 10, "--to", to, "--resume").status == 0 and Path("part").read_bytes() == short
    shutil.copy(".part.progress", ".killed.progress")
    Path("killed").write_bytes(short[:-5])
    for name in ("part", "killed"):
        assert generate(name, 70, "--to", to, "--resume").status == 0
        assert Path(name).read_bytes() == Path("whole").read_bytes()


def test_only_the_same_generation_is_continued(generate):
    def refusal(*options):
        before, result = Path("out").read_bytes(), generate("out", 99, *options)
        assert result.status == 2 and Path("out").read_bytes() == before
        return result.stderr

    generate("out", 9)
    content = Path("out").read_bytes()
    assert "--resume" in refusal() and "not both" in refusal("--resume", "--overwrite")
    assert "started with --seed 0, not 1" in refusal("--resume", "--seed", 1)
    assert "crashed" in refusal("--overwrite", "--option", "Fault=crash")
    with filelock.FileLock(".out.lock"):
        assert "another command" in refusal("--resume")
    for changed in (content + content, content[::-1]):
        Path("out").write_bytes(changed)
        assert "has changed" in refusal("--resume")
    Path(".out.progress").unlink()
    assert "cannot be continued" in refusal("--resume")
    assert generate("out", 9, "--overwrite").status == 0 and Path("out").read_bytes() == content


def test_the_rate_and_the_time_left_are_shown(generate, monkeypatch):
    monkeypatch.setattr("ranvier.cli.display._SECONDS_BETWEEN_LINES", 0)
    line = generate("out", 60).stderr.splitlines()[0]
    assert " positions/s  0:0" in line and line.endswith(" left")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--option", "Fault=silent"], "gave no exact score"),
        (["--option", "Fault=lopsided"], "every opening as too unbalanced"),
        (["--option", "Fault=none-left"], "illegal move '(none)'"),
        (["--engine", "./missing"], "no such program"),
        (["--opening-plies", 0], "the games would repeat"),
        (["--book", "book", "--variant", "chess960"], "not both"),
        (["--adjudicate-draw", 5, -1], "0 or more"),
        (["--to", "binpack"], "unknown format"),
    ],
)
def test_a_refusal_leaves_nothing(generate, monkeypatch, options, message):
    monkeypatch.setattr(self_play, "_MOST_FRUITLESS_GAMES", 3)
    monkeypatch.setattr(self_play, "_MAX_PLIES", 6)
    result = generate("out", 500, *options)
    assert result.status == 2 and message in result.stderr and not list(Path().glob("*out*"))


def test_stockfish_plays_double_chess960(command, stockfish):
    options = [
        "--samples",
        300,
        "--nodes",
        100,
        "--threads",
        1,
        "--variant",
        "double-chess960",
        "--to",
        "viri",
    ]
    assert command("data", "generate", "out", "--engine", stockfish, *options).status == 0
    facts = json.loads(command("data", "info", "out", "--json").stdout)
    assert (facts["format"], facts["samples"]) == ("viriformat", 300)
    assert -2000 <= facts["scores"]["min"] < 0 < facts["scores"]["max"] <= 2000
