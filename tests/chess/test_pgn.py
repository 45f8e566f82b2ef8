"""PGN against python-chess, as programs write it and as people save it, and damaged."""

import io
import random
import re
from functools import cache

import chess
import chess.pgn
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ranvier
from ranvier import Filter, InputError
from ranvier.readers.datasets import open_dataset
from tests.chess import games as g
from tests.chess.test_filters import RECIPE
from tests.data.matrices import everything
from tests.tiers import THOROUGH

NO_SCORE, NO_RESULT, MATE = 32002, 3, 32000
RESULTS = ("0-1", "1/2-1/2", "1-0", "*")
ENGINES = re.compile(r"\s*([-+]?)(?:M(\d+)|(\d+\.\d+))/0*[1-9]")
EVERYTHING = Filter(defaults=False)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("pgn") / "games.pgn"


def comments_of(node: chess.pgn.GameNode) -> str:
    return " ".join(node.comments) if hasattr(node, "comments") else node.comment  # by the library's version


def score_of(node: chess.pgn.GameNode) -> int:
    if score := node.eval():
        if (moves := score.relative.mate()) is None:
            return score.relative.score()
        return MATE - (2 * moves - 1) if moves > 0 else -2 * moves - MATE
    if node.next() and (found := ENGINES.match(comments_of(node.next()))):
        size = MATE - int(found[2]) if found[2] else min(round(100 * float(found[3])), MATE)
        return -size if found[1] == "-" else size
    return NO_SCORE


def expected(text: str) -> list[tuple]:
    """Each position's FEN, move, score and result, as python-chess reads them."""
    rows, stream = [], io.StringIO(text)
    while game := chess.pgn.read_game(stream):
        assert not game.errors
        board, whites = game.board(), RESULTS.index(game.headers["Result"])
        for node in (game, *game.mainline()):
            move, score = node.next().move if node.next() else None, score_of(node)
            result = whites if board.turn or whites == NO_RESULT else 2 - whites
            if move is not None or score != NO_SCORE:
                target = move and g._target(g.Entry(board, move, 0, 0))
                played = (move.from_square, target, move.promotion) if move else None
                rows.append((board.shredder_fen(), played, score, result))
            board.push(move or chess.Move.null())
    return rows


def describe(positions: np.ndarray) -> list[tuple]:
    drawn = positions.copy()
    drawn["result"] = 1  # text cannot say that there is none
    boards = (chess.Board(fen, chess960=True).shredder_fen() for fen in g.fens(drawn))
    moves = (
        (move & 63, move >> 6 & 63, (move >> 12 & 3) + 2 if move >> 14 == 3 else None) if move else None
        for move in positions["move"].tolist()
    )
    return list(zip(boards, moves, positions["score"].tolist(), positions["result"].tolist(), strict=True))


def read(path, text: str | bytes, rules: Filter | None = None) -> np.ndarray:
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return g.decoded(open_dataset(path).filtered(rules) if rules else open_dataset(path))


def comment(chance: random.Random, style: str) -> str:
    pawns, sign = chance.randint(0, 900) / 100, chance.choice("+-")
    if style == "lichess":
        score = chance.choice(
            [f"{sign.strip('+')}{pawns}"] * 8
            + [f"#{sign.strip('+')}{chance.randint(1, 9)}", f"{pawns:.2f},20"]
        )
        return chance.choice(
            [f"[%eval {score}] [%clk 0:03:00]", f"(0.1 → 1.5) Mistake. [%eval {score}]", "[%clk 0:01:00]"]
        )
    score = chance.choice([f"{sign}{pawns:.2f}"] * 8 + [f"{sign}M{chance.randint(1, 30)}", "0.00"])
    endings = ["", " 0.31s", ' 1.321s, n=77, sd=9, pv="e2e4 (1-0) ; e7e5"', " 2s, White wins by adjudication"]
    return chance.choice(
        [f"{score}/{chance.randint(1, 40)}{each}" for each in endings * 3] + ["book", "0.5s", "0.00/0 0s", ""]
    )


@cache
def generate(seed: int, count: int = 6) -> str:
    chance, texts = random.Random(seed), []
    for entries in g.games(seed, count, chess960=bool(seed % 2)):
        node = game = chess.pgn.Game.from_board(entries[0].board.copy())
        style, game.headers["Result"] = chance.choice(["lichess", "engine"]), chance.choice(RESULTS)
        for entry in entries:
            parent, node = node, node.add_variation(entry.move, comment=comment(chance, style))
            node.nags.update(chance.sample(range(1, 140), chance.choice([0, 0, 0, 1, 2])))
            board = entry.board.copy()
            while chance.random() < (0.1 if board == entry.board else 0.6) and board.legal_moves:
                move = chance.choice(list(board.legal_moves))
                parent.add_variation(move, comment=comment(chance, style))
                parent = parent.add_variation(move, comment=comment(chance, style))
                board.push(move)
        texts.append(game.accept(chess.pgn.StringExporter(columns=chance.choice([None, 40, 80]))))
    return "\n\n".join(texts) + "\n"


@pytest.mark.parametrize("seed", range(100 if THOROUGH else 2))
def test_games_are_read_as_python_chess_reads_them(path, seed):
    assert describe(read(path, generate(seed))) == expected(generate(seed))


@pytest.mark.parametrize("chess960", [False, True])
@pytest.mark.parametrize("notation", ["lan", "uci"])
def test_other_notations(path, notation, chess960):
    games, text = g.games(1, 6, chess960=chess960), ""
    for game in games:
        moves = " ".join(getattr(entry.board, notation)(entry.move) for entry in game)
        text += f'[FEN "{game[0].board.shredder_fen()}"]\n{moves} *\n'
    assert [row[0] for row in describe(read(path, text))] == [
        e.board.shredder_fen() for e in g.entries(games)
    ]


def test_a_move_is_accepted_only_if_it_is_legal(path):
    """Every castling, and every move that the piece could make but for its king."""
    entries = g.entries(g.games(1, 100 if THOROUGH else 6, chess960=True))
    boards = [entry.board for entry in entries if entry.board.has_castling_rights(entry.board.turn)][::3]
    boards += [
        chess.Board(fen, chess960=True)
        for fen in ("4k3/8/8/8/8/8/8/rRK5 w B - 0 1", "4k3/8/8/8/8/8/8/1K3R1r w F - 0 1")
    ]
    cases = [(board, word) for board in boards for word in ("O-O", "O-O-O")]
    for board in (entry.board for entry in entries[::3]):
        cases += [(board, move.uci()) for move in board.pseudo_legal_moves if not board.is_legal(move)][:2]
    outcomes = set()
    for board, word in cases:
        text = f'[FEN "{board.shredder_fen()}"]\n{word} *'
        try:
            board.parse_san(word)
        except ValueError:
            outcomes.add(False)
            with pytest.raises(InputError, match="not legal"):
                read(path, text)
        else:
            outcomes.add(True)
            assert len(read(path, text)) == 1
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    ("moves", "scores"),
    [
        ("1. e4 {+0.30/9 0.1s} e5 {-0.25/9 0.1s} 2. Nf3 {+M3/5} Nc6 {-M2/5}", [30, -25, 31997, -31998]),
        ("1. e4 { [%eval 0.3] } 1... e5 { [%eval 0.25] } 2. Nf3 { [%eval #-2] }", [NO_SCORE, -30, 25, 31997]),
        ("e4 {book} e5 {unknown} Nf3 {+0.30/9, line=a} Nc6 {+320.02/1}", [NO_SCORE, NO_SCORE, 30, 32000]),
        (
            "1.e4!? {3/4 play so} {[%eval 25,18]} (1.d4 {[%eval 9]}) e5 $1 ; 1-0 {\n% x\n2.Nf3",
            [NO_SCORE, -25, NO_SCORE],
        ),
        ("1. f3 e5 2. g4 {[%eval #-1]} Qh4# {[%eval #0]}", [NO_SCORE] * 3 + [31999, -32000]),
        ("e4 {+0.30} e5 {0.00} Nf3 {+M3} Nc6 { -M2 } Bb5 {-1.25}", [30, 0, 31997, -31998, -125]),
        ("e4 {+0.30 9/12 80 5000} e5 {-M2 5/7 1 90, Draw} Nf3 {0.00 0/0 0 0}", [30, -31998, NO_SCORE]),
        ("e4 {1.5} e5 {+1} Nf3 {+0.30 or so} Nc6 {+0.30 12}", [NO_SCORE] * 4),
        ("1. e4 -- 2. d4 Z0", [NO_SCORE] * 4),
    ],
)
def test_whose_score_and_of_which_position(path, moves, scores):
    assert read(path, f'[Result "1-0"]\n\n{moves} 1-0')["score"].tolist() == scores


def test_only_positions_with_targets_are_trained_on(path):
    moves = "1. e4 {book} e5 {-0.10/9} 2. Nf3 {+0.20/9}"
    tags = ['Result "1-0"', 'Result "*"', 'Termination "Time forfeit"', 'Variant "Crazyhouse"']
    ends = ["1-0", "*", "0-1", "N@e4 1-0"]
    text = "".join(f"[{tag}]\n\n{moves} {end}\n\n" for tag, end in zip(tags, ends, strict=True))
    assert len(read(path, text)) == 9
    assert read(path, text, EVERYTHING)[["score", "result"]].tolist() == [
        (-10, 0),
        (20, 2),
        (-10, 2),
        (20, 0),
    ]
    assert read(path, text, Filter(min_ply=0))["score"].tolist() == [-10, 20]
    with pytest.raises(InputError, match="holds no positions from finished chess games with scores"):
        read(path, f'[Event "?"]\n\n{moves} *', EVERYTHING)


def test_games_without_scores_are_trained_on_by_their_results(path):
    path.write_text('[Event "a"]\n[FEN "8/8/8/8/8/8/8/K1k5 w - -"]\n\n[Event "b"]\n\n1. e4 e5 2. Nf3 0-1')
    samples = everything(open_dataset(path).filtered(Filter(min_ply=0)))
    assert samples.targets.tolist() == [[-1e9, 0], [1e9, 1], [-1e9, 0]]


def test_scores_from_whites_view_are_noticed(path, caplog):
    moves = "Nf3 {+2.00/9} Nf6 {+2.00/9} Ng1 {+2.00/9} Ng8 {+2.00/9} " * 10
    read(path, generate(0), EVERYTHING)
    assert not caplog.text
    read(path, f'[Event "?"]\n\n{moves}1-0', EVERYTHING)
    assert "may be from White's point of view" in caplog.text


@settings(max_examples=25)
@given(
    mark=st.sampled_from([b"", b"\xef\xbb\xbf", b"\n", b"% from a match\n"]),
    newline=st.sampled_from([b"\n", b"\r\n", b"\r", b" \t\r\n"]),
    between=st.sampled_from([b"\n\n", b"\n", b"", b"\n\n\xef\xbb\xbf"]),
    step=st.integers(300, 9000),
)
def test_any_blocks_of_a_file_however_it_is_saved(path, mark, newline, between, step):
    clean = read(path, generate(0))
    content = generate(0).encode().replace(b"\n\n[Event", between + b"[Event").replace(b"?", b'\xe9 "?"')
    path.write_bytes(mark + content.replace(b"\n", newline))
    source = open_dataset(path)
    blocks = (source.positions(at, min(at + step, source.slots)) for at in range(0, source.slots, step))
    found = np.concatenate([batch.copy() for block in blocks for batch, _ in block])
    found["offset"] = clean["offset"]
    assert (found == clean).all()


@pytest.mark.parametrize(
    ("moves", "message"),
    [
        ("1. e4 e5\n2. Ke3 1-0", "line 8 at byte 50: this move is not legal in its position: 'Ke3 1-0'"),
        ("1. Nf3 e5 2. d4 e4 3. Nd2 1-0", "more than one piece"),
        ("1. Sf3 1-0", "with English piece letters"),
        ("1. e4 ) 1-0", "expected a move"),
        ('1. e4 {+0.1/2 1-0\n\n[Event "b"]\n\n1. d4 {book} 1-0', "line 7 .*comment that begins here"),
        ("1. e4 (1. d4 (1. c4) 1-0", r"variation that begins here.*'\(1. d4"),
        ("1. e4 {[%eval 0.2x]} 1-0", "expected a score"),
        ("1. e4 0-1", "line 5 .*a result that differs"),
        ("1. e4 e5", "line 5 .*truncated"),
        ('[White "a\n1. e4 1-0', "line 7 .*expected a tag"),
        ('[FEN "8/8/8/8/8/8/8/8 w - - 0 1"]\n1-0', "2 to 32 pieces"),
        pytest.param("Nf3 Nf6 Ng1 Ng8 " * 2**14 + "1-0", "more than 65,536 positions", id="endless"),
    ],
)
def test_each_fault_is_named(path, moves, message):
    with pytest.raises(InputError, match=f"^{re.escape(str(path))}, .*{message}"):
        read(path, f'[Event "a"]\n\n1. d4 *\n\n[Result "1-0"]\n\n{moves}')


def test_damage_gives_an_error_with_its_place_or_possible_positions(path):
    content, chance, refused = generate(1, 2).encode(), random.Random(0), 0
    for _ in range(trials := 5000 if THOROUGH else 150):
        at = chance.randrange(20, len(content))
        junk = bytes(chance.choices(b'\0\xff\n[]{}()"%;$*-=/.#18ahxKQO', k=chance.randrange(3)))
        try:
            found = read(path, content[:at] + junk + content[at + chance.choice([0, 1, 9, 300, 10**6]) :])
        except InputError as error:
            refused += 1
            assert re.match(
                rf"{re.escape(str(path))}(, line \d+ at byte \d+: | holds no positions)", str(error)
            )
        else:
            assert (np.bitwise_count(found["low"] & found["high"] & 2**63 - 1) <= 2).all()
            assert (np.abs(found["score"]) <= NO_SCORE).all() and (found["result"] <= NO_RESULT).all()
    assert refused > trials / 3


def test_training_equals_that_on_the_same_positions_in_another_format(path, tmp_path):
    rows = [row for row in expected(generate(0)) if row[2] != NO_SCORE and row[3] != NO_RESULT]
    entries = [g.Entry(chess.Board(fen), None, score, result) for fen, _, score, result in rows]
    (tmp_path / "text").write_bytes(b"".join(map(g.text_line, entries)))
    path.write_text(generate(0), encoding="utf-8")
    changes = {"filter.defaults": False, "shuffle_buffer_mb": 9, "shuffle": False}
    ours, theirs = (ranvier.train(RECIPE, each, changes=changes) for each in (path, tmp_path / "text"))
    assert [epoch.samples for epoch in ours.history] == [len(rows)] * 3
    assert ours.predict(path).tolist() == theirs.predict(path).tolist()
    assert len(ours.predict(path)) == len(expected(generate(0))) > len(rows)
