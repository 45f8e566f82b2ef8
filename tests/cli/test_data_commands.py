"""`data info` and `data convert`."""

import json
from pathlib import Path

import chess
import numpy as np
import pytest

from ranvier.chess import conversion
from ranvier.data.external_shuffle import interleave_series
from tests.chess import games as g

TARGETS = {"bullet": "bulletformat", "marlin": "marlinformat", "ethereal": "ethereal", "text": "text"}
ENTRIES = g.entries(g.games(0, 20))


def saved(format: str, *arguments) -> Path:
    path = Path(f"{format}.in")
    path.write_bytes(g.content(format, *arguments))
    return path


def records(path) -> list[bytes]:
    return [row.tobytes() for row in np.fromfile(path, np.uint8).reshape(-1, 32)]


def test_info_on_positions(command):
    facts = json.loads(command("data", "info", saved("binpack"), "--json").stdout)
    scores = np.array([entry.score for entry in ENTRIES if entry.score != 32002])
    pieces = np.array([len(entry.board.piece_map()) for entry in ENTRIES])
    kings = [entry.board.king(entry.board.turn) ^ 56 * (not entry.board.turn) for entry in ENTRIES]
    assert (facts["format"], facts["samples"]) == ("binpack", len(ENTRIES))
    assert facts["placeholders"] == len(ENTRIES) - len(scores)
    assert list(facts["results"].values()) == np.bincount([entry.result for entry in ENTRIES]).tolist()
    percentiles = np.percentile(scores, [0, 1, 25, 50, 75, 99, 100], method="inverted_cdf")
    assert list(facts["scores"].values()) == pytest.approx([scores.mean(), scores.std(), *percentiles])
    assert facts["pieces"] == np.bincount(pieces - 1, minlength=32).tolist()
    assert facts["output_buckets"] == np.bincount((pieces - 2) // 4, minlength=8).tolist()
    assert facts["king_squares"] == np.bincount(kings, minlength=64).tolist()
    table = command("data", "info", saved("text"), saved("ethereal")).stdout
    assert table.startswith(f"format          text, ethereal\nsamples         {2 * len(ENTRIES):,}\n")


@pytest.mark.parametrize("scale", [150, 600, None])
def test_info_finds_the_scale(command, scale):
    chance = np.random.default_rng(0)
    scores = chance.integers(-1000, 1000, 50_000).astype("<i2")
    wins = chance.random(len(scores)) < 1 / (1 + np.exp(-scores / scale)) if scale else scores < 0
    content = np.tile(np.frombuffer(g.bullet_record(ENTRIES[0]), np.uint8), (len(scores), 1))
    content[:, 24:26], content[:, 26] = scores[:, None].view(np.uint8), 2 * wins
    content.tofile("data")
    found = json.loads(command("data", "info", "data", "--json").stdout)["scale"]
    assert found == (scale and pytest.approx(scale, rel=0.05))


def test_info_on_numbers(command):
    from scipy import sparse

    inputs = np.array([[0, 2, 0], [4, 0, 6]])
    np.savez("dense.npz", X=inputs, y=[-1, 3])
    sparse.save_npz("sparse.npz", sparse.csr_array(inputs))
    dense, csr = (
        json.loads(command("data", "info", name, "--json").stdout) for name in ("dense.npz", "sparse.npz")
    )
    assert (dense["format"], dense["samples"], dense["features"], csr["kind"]) == ("npz", 2, 3, "sparse")
    assert dense["inputs"] == csr["inputs"] == {"mean": 2, "min": 0, "max": 6, "nonzero": 3}
    assert (dense["targets"], csr["targets"]) == ({"mean": 1, "min": -1, "max": 3, "nonzero": 2}, None)


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("format", g.WRITERS)
def test_convert(command, format, to):
    assert command("data", "convert", saved(format), "out", "--to", to).status == 0
    # The rest lose the colours or the clocks, which the way back does not need.
    if to == "bullet" or format not in ("bulletformat", "ethereal") or format == to:
        assert Path("out").read_bytes() == g.content(TARGETS[to])
    assert command("data", "convert", "out", "back", "--to", "bullet").status == 0
    assert Path("back").read_bytes() == g.content("bulletformat")


def test_chess960_rights_survive_text(command):
    games = g.games(1, 12, chess960=True)
    Path("in").write_bytes(g.WRITERS["viriformat"](games))
    command("data", "convert", "in", "text", "--to", "text")
    command("data", "convert", "text", "out", "--to", "marlin")
    assert Path("out").read_bytes() == g.WRITERS["marlinformat"](games)


def test_convert_filters_only_as_asked(command):
    def count(*options) -> int:
        result = command(
            "data", "convert", saved("binpack"), "out", "--to", "bullet", "--overwrite", *options
        )
        assert f"{len(records('out')) / len(ENTRIES):.1%} of {len(ENTRIES):,}" in result.stderr
        return len(records("out"))

    assert count("--set", "filter.min_ply=50") == sum(entry.board.ply() >= 50 for entry in ENTRIES)
    assert count("--filter") < count("--filter", "--set", "filter.min_ply=0") < len(ENTRIES)
    assert count("--set", "filter.skip=0.5") == pytest.approx(len(ENTRIES) / 2, rel=0.1)


def test_a_shuffle_larger_than_its_buffer(command, monkeypatch):
    monkeypatch.setattr(conversion, "SHUFFLE_BUFFER_BYTES", 9000)
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        command("data", "convert", saved("viriformat"), name, "--to", "bullet", "--shuffle", "--seed", seed)
    stored = records(saved("bulletformat"))
    assert sorted(records("a")) == sorted(stored) and records("a") == records("b") != records("c")
    numbers = {record: number for number, record in enumerate(stored)}
    places = np.array([numbers[record] for record in records("a")])
    assert abs(np.corrcoef(places, np.arange(len(places)))[0, 1]) < 0.1
    assert abs(np.corrcoef(places[1:], places[:-1])[0, 1]) < 0.1
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("format", ["binpack", "text"])
def test_whole_games_are_set_aside(command, monkeypatch, format, streamed):
    if streamed:
        monkeypatch.setattr("ranvier.data.game_split._MOST_BYTES_READ_WHOLE", 0)
    options = ["--to", "bullet", "--shuffle", "--valid-file", "valid", "--valid-fraction", 0.25]
    assert command("data", "convert", saved(format), "train", *options).status == 0
    train, valid = records("train"), records("valid")
    assert sorted(train + valid) == sorted(records(saved("bulletformat")))
    assert len(valid) / len(ENTRIES) == pytest.approx(0.25, abs=0.07)
    for game in g.games(0, 20):
        assert len({g.bullet_record(entry) in valid for entry in game[4:]}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--valid-fraction", 0.1], "needs --valid-file"),
        (["--valid-file", "valid", "--valid-fraction", 5], "below 1"),
        (["--valid-file", "text.in", "--overwrite"], "also the output or an input"),
        (["--valid-file", "valid"], "leaves one of the two files empty"),
    ],
)
def test_a_validation_file_is_refused(command, options, message):
    result = command("data", "convert", saved("text", 2, 1), "out", "--to", "bullet", *options)
    assert result.status == 2 and message in result.stderr
    assert [path.name for path in Path().iterdir()] == ["text.in"]


def test_positions_without_scores_are_not_converted(command):
    Path("in").write_text(f"{chess.STARTING_FEN} [0.5]")
    assert "in has no scores" in command("data", "convert", "in", "out", "--to", "bullet").stderr


def test_interleaving(command):
    first, second = records(saved("bulletformat")), records(saved("bulletformat", 3, 10))
    command("data", "convert", saved("binpack"), "bulletformat.in", "out", "--to", "bullet", "--interleave")
    mixed, others = records("out"), set(second)
    assert [each for each in mixed if each in others] == second
    assert [each for each in mixed if each not in others] == first
    assert sum(each in others for each in mixed[:300]) == pytest.approx(300 * len(second) / len(mixed), abs=3)


@pytest.mark.parametrize("guesses", [(200_000, 70_000), (1000, 90_000), (10**6, 50_000)])
def test_interleaving_survives_wrong_lengths(guesses):
    series = np.arange(200_000), -1 - np.arange(70_000)
    mixed = np.concatenate(list(interleave_series([np.array_split(each, 7) for each in series], guesses)))
    assert (mixed[mixed >= 0] == series[0]).all() and (mixed[mixed < 0] == series[1]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["text.in", "out", "--to", "bulet"], "did you mean 'bullet'"),
        (["numbers.npy", "out", "--to", "text"], "holds no chess positions"),
        (["numbers.npy", "text.in", "--to", "text"], "text.in exists"),
        (["text.in", "no/out", "--to", "text"], "folder does not exist"),
        (["text.in", "out", "--to", "text", "--set", "filter.min_play=3"], "did you mean 'min_ply'"),
        (["text.in", "out", "--to", "text", "--set", "filter.min_ply=999"], "keeps none"),
        (
            ["text.in", "out", "--to", "text", "--shuffle", "--set", "filter.skip=0.999999999"],
            "drops every position",
        ),
        (["text.in", "bad.in", "out", "--to", "text", "--shuffle"], "bad.in, record 9 at byte 288"),
    ],
)
def test_a_refused_conversion_leaves_nothing(command, arguments, message):
    saved("text")
    np.save("numbers.npy", np.eye(2))
    Path("bad.in").write_bytes(g.content("marlinformat")[:288] + bytes(32))
    result = command("data", "convert", *arguments)
    assert result.status == 2 and message in result.stderr
    assert {path.name for path in Path().iterdir()} == {"text.in", "numbers.npy", "bad.in"}
    assert Path("text.in").read_bytes() == g.content("text")
