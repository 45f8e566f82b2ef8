"""EPD and bare FENs, tables that hold FENs, and that no line of any text format is lost."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ranvier
from ranvier import InputError
from ranvier.chess.formats.signatures import identify_format
from ranvier.chess.statistics import position_statistics
from ranvier.readers.datasets import open_dataset
from tests.chess import games as g
from tests.data.matrices import everything

ENTRIES = g.entries(g.games(2, 4))
FEN = ENTRIES[5].board.fen()
SHORT = {"epochs": 2, "batch_size": 64, "layers.0.units": 8}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("lines") / "data"


def lines(form: str, entries=ENTRIES) -> list[str]:
    return [
        form.format(
            fen=entry.board.fen(),
            epd=entry.board.epd(),
            score=entry.score % 999,
            number=entry.whites[1] / 2,
            words=("0-1", "1/2-1/2", "1-0")[entry.whites[1]],
        )
        for entry in entries
    ]


@pytest.mark.parametrize(
    "form",
    [
        '{epd} c9 "{words}";',
        '{fen} c0 "a; b | c, d"; bm e4; c9 {words}',
        "{fen} [{number}]",
        "{epd} {number}",
        '{fen} "{words}"',
        "{fen} | {number}",
        "{fen}; {words}",
    ],
)
def test_results_without_scores(path, form):
    path.write_text("\n".join(lines(form)))
    samples = everything(open_dataset(path))
    assert samples.inputs[:, :24].tolist() == [list(g.bullet_record(entry)[:24]) for entry in ENTRIES]
    assert samples.targets[:, 1].tolist() == [entry.result / 2 for entry in ENTRIES]
    facts = position_statistics([samples])
    assert (facts["placeholders"], facts["scores"], facts["scale"]) == (len(ENTRIES), None, None)


def test_an_epd_score_is_the_movers(path):
    path.write_text("\n".join(lines('{epd} ce {score}; c9 "{words}";')))
    assert everything(open_dataset(path)).targets.tolist() == [[e.score % 999, e.result / 2] for e in ENTRIES]


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_without_scores_only_the_result_is_learnt(path, device):
    def weights(form: str, result_weight: float) -> np.ndarray:
        path.write_text("\n".join(lines(form)))
        changes = SHORT | {"loss.result_weight": result_weight}
        return ranvier.train("chess768", path, changes=changes, device=device).weights["layer0.weights"]

    expected = weights("{fen} | {score} | {number}", 1)
    for result_weight in (0, 0.75):
        np.testing.assert_allclose(weights('{epd} c9 "{words}";', result_weight), expected, atol=1e-6)


@pytest.mark.parametrize("form", ["{fen}", '{epd} bm e4; id "one";'])
def test_bare_positions_are_only_predicted_on(path, form):
    path.write_bytes(g.content("text", 2, 4))
    model = ranvier.train("chess768", path, changes=SHORT)
    expected = model.predict(path).tolist()
    path.write_text("\n".join(lines(form)))
    assert model.predict(path).tolist() == expected
    for use in (lambda: ranvier.train(None, path), lambda: model.evaluate(path)):
        with pytest.raises(InputError, match=f"{re.escape(str(path))} holds positions without results"):
            use()


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (" [1.0]", "", "every line has a result or none has"),
        ("", " [1.0]", "every line has a result or none has"),
        (" ce 5; c9 1-0;", " c9 1-0;", "the same applies to scores"),
        (" [1.0]", " [1.0] 35", "a result such as"),
        (" [1.0]", " | 1 | 1", "a result such as"),
        (" [1.0]", ' c9 "*";', "White's"),
        ("", f" {FEN}", "a result such as"),
        ("", ' id "open', "a result such as"),
    ],
)
def test_a_line_unlike_the_first_is_named(path, first, second, cause):
    path.write_text(f"{FEN}{first}\n{FEN}{second}\n")
    with pytest.raises(InputError, match=f"line 2 .*{cause}"):
        open_dataset(path)


@pytest.mark.parametrize("separator", [",", ";", "\t", "|", " | "])
@pytest.mark.parametrize("column", range(3))
@pytest.mark.parametrize("cell", [FEN, f'"{FEN}"', f"fen {FEN}"])
@pytest.mark.parametrize("title", ["", "Puzzles\n\n"])
def test_a_table_with_a_fen_column_is_not_chess(separator, column, cell, title):
    header, row = ["score", "result"], ["12", "1"]
    header.insert(column, "fen")
    row.insert(column, cell)
    assert identify_format(f"{title}{separator.join(header)}\n{separator.join(row)}\n".encode()) is None


FORMS = {
    "text": "{fen} | {score} | {number}",
    "results": '{epd} c9 "{words}";',
    "bare": "{fen}",
    "plain": "fen {fen}\nmove 0000\nscore {score}\nply 0\nresult 0\ne",
}


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=150, derandomize=True)
@given(st.randoms(use_true_random=False), st.integers(0, 255), st.booleans())
def test_every_line_gives_a_sample_or_is_named(path, form, chance, byte, replaces):
    content = [line.encode() for each in lines(FORMS[form], ENTRIES[:8]) for line in each.split("\n")]
    line = chance.randrange(len(content))
    at = chance.randrange(len(content[line]))
    content[line] = content[line][:at] + bytes([byte]) + content[line][at + replaces :]
    content = [each + chance.choice([b"\n", b"\r\n", b"\r", b"\n \t \n"]) for each in content]
    path.write_bytes(whole := b"".join(content))
    try:
        source = open_dataset(path)
        cut = chance.randrange(source.slots)
        count = len(source.read(0, cut)) + len(source.read(cut, source.slots))
    except InputError as error:
        # The first line sets the pattern for the others, and a record is checked at its end.
        first, last = (len(b"".join(content[:end]).splitlines()) for end in (line, line + 7))
        assert first < int(re.search(r", line (\d+) ", str(error))[1]) <= last
        return
    data = [each for each in map(bytes.strip, whole.splitlines()) if each and not each.startswith(b"#")]
    assert count * (6 if form == "plain" else 1) == len(data)
