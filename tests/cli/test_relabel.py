"""`data relabel`, `predict` from standard input, and `evaluate` of several models."""

import io
import json
import os
import sys
from pathlib import Path

import chess
import numpy as np
import pytest

import ranvier
from ranvier.models import relabelling
from tests.chess import games as g
from tests.export.networks import random_model, records_of

ENTRIES = g.entries(g.games(0, 20))


@pytest.fixture
def teacher(command):
    random_model("chess768", spread=0.3).save("teacher")
    Path("in").write_bytes(g.content("binpack"))
    return ranvier.load("teacher")


def relabel(command, *options, source="in"):
    return command("data", "relabel", source, "out", "--model", "teacher", "--overwrite", *options)


def scores_of(path):
    return records_of(path)[:, 24:26].copy().view("<i2")[:, 0]


def test_only_the_scores_change(command, teacher):
    assert "loss.scale=200" in relabel(command, "--factor", 0.5).stderr
    expected = np.frombuffer(g.content("bulletformat"), np.uint8).reshape(-1, 32)
    assert (np.delete(records_of("out") == expected, [24, 25], axis=1)).all()
    assert abs(scores_of("out") - teacher.predict("in") / 2).max() < 0.51
    assert "were clipped" in relabel(command, "--factor", 1e4).stderr and scores_of("out").max() == 31000
    relabel(command, "--set", "filter.min_ply=50")
    assert len(records_of("out")) == sum(entry.board.ply() >= 50 for entry in ENTRIES)


def test_a_teacher_that_reads_the_colour(command, teacher):
    random_model("chess768", {"input": {"type": "halfkp"}, "layers.0.units": 8}).save("teacher")
    relabel(command, "--neighbours", 1, "--to", "marlin")
    assert ranvier.load("teacher").evaluate("out")["rmse"] < 0.3


def test_neighbours_have_the_teachers_scores_and_fair_results(command, teacher, monkeypatch):
    monkeypatch.setattr(relabelling, "_PIECE_POSITIONS", 9999)
    files = []
    for options in (["--seed", 1], ["--threads", 1], []):
        relabel(command, "--neighbours", 20, *options)
        files.append(Path("out").read_bytes())
    assert files[0] != files[1] == files[2]
    records, scores = records_of("out"), scores_of("out")
    assert 20.8 * len(ENTRIES) < len(records) <= 21 * len(ENTRIES)
    assert len(np.unique(records[:, :24], axis=0)) > 0.95 * len(records)
    assert abs(scores - teacher.predict("out")).max() < 0.51
    points, results = 1 / (1 + np.exp(-scores[len(ENTRIES) :] / 400)), records[len(ENTRIES) :, 26] / 2
    assert points.std() > 0.1
    for rows in np.array_split(points.argsort(), 5):
        assert results[rows].mean() == pytest.approx(points[rows].mean(), abs=0.012)


def test_bare_fens_are_labelled(command, teacher):
    Path("fens").write_text(f"{chess.STARTING_FEN}\n7k/5Q2/6K1/8/8/8/8/8 b - - 0 1\n")
    assert relabel(command, "--neighbours", 9, source="fens").status == 0
    assert teacher.evaluate("out")["samples"] == 11  # a stalemate has no neighbours
    assert relabel(command, source="fens").status == 0 and teacher.evaluate("out")["rmse"] < 0.51


@pytest.mark.parametrize("to", ["bullet", "text"])
@pytest.mark.parametrize("score", ["", "{+0.25/9}"])
def test_unfinished_games(command, teacher, to, score):
    """No format can say that a position has no result."""
    Path("pgn").write_text(f'[Event "a"]\n\n1. e4 {score} e5 *\n\n[Event "b"]\n\n1. d4 {score} 1-0')
    assert len(teacher.predict("pgn")) == 3
    assert relabel(command, "--to", to, source="pgn").status == 0 and teacher.evaluate("out")["samples"] == 3
    converted = command("data", "convert", "pgn", "converted", "--to", to)
    assert ("Wrote 1 position" if score else "`data relabel`") in converted.stderr


def test_relabelling_is_refused(command, teacher):
    def refusal(*arguments):
        result = command("data", "relabel", *arguments)
        assert result.status == 2 and not Path("out").exists()
        return result.stderr

    np.savez("numbers.npz", X=np.eye(3), y=[0.5, 1, 2])
    ranvier.train("regressor", "numbers.npz", changes={"epochs": 1}).save("regressor")
    assert "regressor is not a chess model" in refusal("in", "out", "--model", "regressor")
    assert "holds no chess positions" in refusal("numbers.npz", "out", "--model", "teacher")
    assert "teacher is a model" in refusal("in", "teacher", "--model", "teacher", "--overwrite")
    assert "above 0" in refusal("in", "out", "--model", "teacher", "--factor", "nan")
    assert "only `data generate`" in refusal("in", "out", "--model", "teacher", "--to", "viri")


def test_predict_reads_standard_input(command, teacher, monkeypatch):
    def predict(text, *paths):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return command("predict", "teacher", *paths)

    fens = "\n".join(entry.board.fen() for entry in ENTRIES[:50])
    for paths in ([], ["-"], ["/dev/stdin" if os.name == "posix" else "-"]):
        result = predict(fens, *paths)
        assert result.status == 0, result.stderr
        scores = np.float32(result.stdout.split()[1:])
        np.testing.assert_allclose(scores, teacher.predict("in")[:50], atol=1e-2)
    assert "error: standard input, line 51" in predict(f"{fens}\n8/8 w").stderr
    assert "standard input is empty" in predict("").stderr


def test_chess_models_are_compared_under_the_first_ones_loss(command, teacher):
    changes = {"loss.scale": 100, "loss.result_weight": 0, "filter.min_ply": 90, "filter.skip": 0.5}
    random_model("chess768", changes).save("other")
    first, second = json.loads(command("evaluate", "teacher", "other", "in", "--json").stdout)
    assert first == {"model": "teacher", **teacher.evaluate("in")} and second["samples"] == first["samples"]
    command("data", "convert", "in", "kept", "--to", "bullet", "--filter")
    predicted, scores = ranvier.load("other").predict("kept").astype(float), scores_of("kept")
    ours, theirs = (1 / (1 + np.exp(-each / 400)) for each in (predicted, scores))
    weight = teacher.recipe.loss.result_weight
    targets = weight * records_of("kept")[:, 26] / 2 + (1 - weight) * theirs
    assert second["loss"] == pytest.approx(((ours - targets) ** 2).mean(), rel=1e-5)
    assert second["rmse"] == pytest.approx(np.sqrt(((predicted - scores) ** 2).mean()), rel=1e-5)
    assert command("evaluate", "teacher", "other", "in").stdout.split()[:3] == ["model", "teacher", "other"]
    assert "name the data" in command("evaluate", "teacher", "other").stderr


def test_regressors_are_compared_in_the_first_ones_units(command):
    inputs = np.random.default_rng(0).normal(size=(200, 3))
    np.savez("data.npz", X=inputs, y=(targets := 1000 + 50 * inputs[:, 0]))
    for name, each in {"a": targets, "b": 3 * targets}.items():
        model = ranvier.train("regressor", inputs, target=each, out=name, changes={"epochs": 1})
    first, second = json.loads(command("evaluate", "a", "b", "data.npz", "--json").stdout)
    assert second["rmse"] == pytest.approx(model.evaluate("data.npz")["rmse"], rel=1e-5)
    assert second["loss"] / first["loss"] == pytest.approx((second["rmse"] / first["rmse"]) ** 2, rel=1e-4)
    ranvier.train("classifier", inputs, target=inputs[:, 0] > 0, out="c", changes={"epochs": 1})
    assert "c: its loss is" in command("evaluate", "a", "c", "data.npz").stderr


def test_a_win_draw_loss_teacher(command, teacher):
    random_model("chess768", {"layers.1.units": 3, "loss": {"type": "win-draw-loss"}}, 0.3).save("three")
    command("data", "relabel", "in", "out", "--model", "three", "--neighbours", 5)
    model, results = ranvier.load("three"), records_of("out")[len(ENTRIES) :, 26] / 2
    assert abs(scores_of("out") - model.predict("out")).max() < 0.51
    points = model.predict_proba("out")[len(ENTRIES) :] @ [1, 0.5, 0]
    assert (
        results.mean() == pytest.approx(points.mean(), abs=0.01) and np.corrcoef(results, points)[0, 1] > 0.2
    )
    assert json.loads(command("evaluate", "teacher", "three", "out", "--json").stdout)[1]["rmse"] < 0.3
