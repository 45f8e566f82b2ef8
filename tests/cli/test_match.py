"""`match`, with engines that keep the rules and engines that do not."""

import gzip
import json
import os
import time
from pathlib import Path

import chess
import pytest

from ranvier.chess.uci import Engine, Player
from ranvier.cli import engine_options
from tests.cli.conftest import with_signal

# Few plies are left before the fifty-move rule ends these games.
SHORT = [f"4k3/8/8/8/8/8/{rank}/4K3 w - - 94 60" for rank in ("R7", "1R6", "2R5")]


@pytest.fixture
def match(command, engine):
    Path("short.epd").write_text("\n".join(SHORT))
    return lambda *options: command("match", engine, engine, "--nodes", 1, "--threads", 1, *options)


def test_the_stronger_engine_wins_on_any_number_of_threads(match):
    options = ["--games", 4, "--option-b", "fault=weak", "--json"]
    Path("book").write_text("rr2k3/pp6/8/8/8/8/PP6/RR2K3 w - - 60 1\n6k1/8/8/2q5/2Q5/8/P6p/K7 b - - 90 1")
    one, two = (json.loads(match(*options, "--book", "book", "--threads", n).stdout) for n in (1, 2))
    assert one == two and list(one) == ["games", "score", "elo", "elo_interval"] and one["games"] == 4
    # The mover mates with its only capture, which the weak engine passes over.
    Path("book").write_text("r5k1/5ppp/8/8/8/8/8/R5K1 w - - 98 1\nr5k1/8/8/8/8/8/5PPP/R5K1 b - - 98 1")
    result = json.loads(match(*options, "--book", "book").stdout)
    assert result["score"] == 0.75 and result["elo"] == pytest.approx(190.85, abs=0.01)
    assert (
        "A won 0, drew 2 and lost 2"
        in match("--games", 4, "--option-a", "Fault=weak", "--book", "book").stdout
    )


def test_each_opening_is_played_from_both_sides_and_never_again(match):
    result = match("--games", 10, "--book", "short.epd", "--option-a", "Log=a", "--option-b", "Log=b")
    a, b = (Path(name).read_text().splitlines() for name in "ab")
    assert sorted(a[:6:2]) == sorted(SHORT) and a[:6:2] == b[1:6:2]
    assert not set(a[6:]) & set(a[:6]) and set(a) == set(b) and "3 opening(s) for 5 pairs" in result.stderr


def test_the_sprt_stops_the_match(match):
    result = json.loads(match("--games", 1000, "--book", "short.epd", "--sprt", 0, 300, "--json").stdout)
    assert result["sprt"]["accepted"] == "H0" and result["games"] < 40 and result["sprt"]["llr"] < -2.94
    assert "undecided" in match("--games", 2, "--book", "short.epd", "--sprt", -5, 5).stdout


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("crash", 2, "info string out of cheese"),
        ("hang", 2, "no `bestmove` within 0.3 seconds at: position fen"),
        ("chatter", 2, "it hangs"),
        ("illegal", 2, "the illegal move 'a1a1' in 4k3/"),
        ("null", 2, "the illegal move '0000'"),
        with_signal("SIGINT", 130, ""),
        with_signal("SIGTERM", 143, ""),
    ],
)
def test_a_failure_gives_the_results_so_far(match, monkeypatch, fault, status, message):
    tick = Engine.tick  # time passes only in the hang, for a busy machine starts an engine slowly
    monkeypatch.setattr(Engine, "tick", lambda engine: Path("hanging").exists() and tick(engine))
    options = ["--option-b", f"Fault={fault}", "--option-b", "Game=5", "--book", "short.epd"]
    result = match("--games", 6, "--json", "--timeout", 0.3, *options)
    assert (result.status, json.loads(result.stdout)["games"]) == (status, 4)
    assert message in result.stderr and ("engine B" in result.stderr) == (status == 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--games", 3], "give an even number"),
        (["--sprt", 5, 0], "ELO0 below ELO1"),
        (["--sprt", 0, "nan"], "ELO0 below ELO1"),
        (["--option-a", "Fault"], "NAME=VALUE"),
        (["--option-a", "Faul=1"], "has no option Faul; did you mean 'Fault'"),
        (["--option-b", "Game=100"], "from 1 to 99, not '100'"),
        (["--option-b", "Ponder=yes"], "true or false"),
        (["--option-b", "uci_chess960=true"], "leave out the option UCI_Chess960"),
        (["--book", "missing"], "missing cannot be read"),
    ],
)
def test_mistakes(match, options, message):
    result = match("--games", 2, *options)
    assert result.status == 2 and message in result.stderr


def test_a_script_that_is_killed_while_it_starts_leaves_no_process(engine):
    """A process that is left keeps the pipe open."""
    (sleeper := engine.with_name("sleep.py")).write_text("import time; time.sleep(60)")
    mock = str(Path(__file__).with_name("mock_engine.py"))
    engine.write_text(engine.read_text().replace(mock, str(sleeper)))
    for milliseconds in range(60):
        started = Engine(Player("A", str(engine), {}, "nodes 1", 1))
        time.sleep(milliseconds / 2000)
        started.kill()
        assert started._process.communicate(timeout=20)[0] == b""


def test_programs_that_are_no_engines(command, engine, monkeypatch):
    def refusal(program):
        result = command("match", program, program, "--nodes", 1, "--games", 2, "--timeout", 0.2)
        assert result.status == 2
        return result.stderr

    assert "there is no such program" in refusal("absent")
    if os.name == "posix":
        assert "write ./engine" in refusal("engine")
        assert "no `uciok` within 0.2 seconds" in refusal("cat")
        assert "after `uci`" in refusal("true")
    monkeypatch.setattr(engine_options, "find_spec", lambda name: None)
    assert "pip install chess" in refusal(engine)


def test_a_compressed_book_of_games(match):
    Path("book.gz").write_bytes(gzip.compress(f'[FEN "{SHORT[0]}"]\n\n60. Ra3 Kf7 *\n'.encode()))
    match("--games", 2, "--book", "book.gz", "--option-a", "Log=a")
    assert chess.Board(Path("a").read_text().splitlines()[0]).board_fen() == "8/5k2/8/8/8/R7/8/4K3"


def test_stockfish_against_itself_covers_zero(command, stockfish):
    options = ["--nodes", 50, "--games", 4, "--option-a", "Hash=1", "--option-b", "Hash=1", "--threads", 1]
    result = json.loads(command("match", stockfish, stockfish, *options, "--json").stdout)
    assert result["elo_interval"][0] < result["elo"] == 0 < result["elo_interval"][1]
