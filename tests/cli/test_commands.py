"""Each command's main job."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ranvier
from tests.training.problems import dense_classes, sparse_numbers


def table(csv: str) -> tuple[str, np.ndarray]:
    return csv.partition("\n")[0], np.loadtxt(io.StringIO(csv), np.float32, delimiter=",", skiprows=1)


def test_chess_from_one_file_to_an_engines_network(command, positions):
    trained = command("train", positions, "--epochs", 2, "--valid", 0.1)
    assert (trained.status, trained.stdout) == (0, "")
    assert "--recipe chess768" in trained.stderr
    assert all(part in trained.stderr for part in ("epoch 2/2", "valid_loss", "samples/s", "left"))

    header, scores = table(command("predict", "runs/positions", positions).stdout)
    assert header == "prediction"
    assert_array_equal(scores, ranvier.load("runs/positions").predict(positions))

    exported = command("export", "runs/positions", "net.bin", "--format", "bullet", "--set", "qb=128")
    assert "On 256 samples" in exported.stderr
    assert Path("net.bin").stat().st_size == 197_440


def test_a_classifier_from_an_edited_recipe(command):
    inputs, target = dense_classes(9000)
    np.save("x.npy", inputs)
    np.save("y.npy", target)
    assert "sparse-table-classifier" in command("recipes").stdout.split()
    Path("mine.toml").write_text(command("recipes", "classifier").stdout.replace("256", "12"))
    options = ["--recipe", "mine.toml", "--set", "layers.0.activation=tanh", "--seed", 3, "--out", "run"]
    labels = ["--target", "y.npy", "--valid", "x.npy", "--valid-target", "y.npy"]
    assert command("train", "x.npy", *labels, *options).status == 0
    model = ranvier.load("run")
    assert (model.recipe.layers[0], model.recipe.seed) == (ranvier.Dense(units=12, activation="tanh"), 3)

    header, rows = table(command("predict", "run", "x.npy").stdout)
    assert header == "prediction,probability_0,probability_1,probability_2"
    assert_array_equal(rows, np.column_stack([model.predict(inputs), model.predict_proba(inputs)]))

    checkpoint = max(Path("run/checkpoints").iterdir())
    metrics = json.loads(command("evaluate", checkpoint, "x.npy", "--target", "y.npy", "--json").stdout)
    assert metrics == pytest.approx(model.evaluate(inputs, target))
    assert metrics["accuracy"] > 0.95
    assert "accuracy" in command("evaluate", "run", "x.npy", "--target", "y.npy").stdout


def test_several_files_and_several_outputs(command):
    inputs, target = sparse_numbers()
    np.savez("a.npz", X=inputs[:200].toarray(), y=target[:200])
    np.savez("b.npz", X=inputs[200:].toarray(), y=target[200:])
    assert "on 500 samples" in command("train", "a.npz", "b.npz", "--epochs", 1).stderr
    header, rows = table(command("predict", "runs/a", "b.npz").stdout)
    assert (header, rows.shape) == ("prediction_0,prediction_1", (300, 2))


def test_every_validation_file_is_used(command):
    inputs, target = dense_classes()
    options = []
    for name, rows in {"a": slice(200), "b": slice(200, 270), "c": slice(270, None)}.items():
        np.save(f"{name}.npy", inputs[rows])
        np.save(f"{name}-y.npy", target[rows])
        options += ["--valid", f"{name}.npy", "--valid-target", f"{name}-y.npy"] * (name != "a")
    train = "train", "a.npy", "--target", "a-y.npy", "--epochs", 1
    assert "validating on 100" in command(*train, *options).stderr
    assert "--valid 0.1: no such file; give either" in command(*train, *options, "--valid", 0.1).stderr


def test_the_positive_class_is_named(command):
    inputs, _ = dense_classes()
    Path("t.csv").write_text("x,y\n" + "".join(f"{x},{'bad' if x > 1 else 'good'}\n" for x in inputs[:, 0]))
    assert command("train", "t.csv", "--epochs", 1).status == 0
    assert command("evaluate", "runs/t", "t.csv").stdout.split()[-2:] == ["positive", "bad"]
    asked = command("evaluate", "runs/t", "t.csv", "--json", "--positive", "good")
    assert json.loads(asked.stdout)["positive"] == "good"
    assert command("report", "runs/t", "--data", "t.csv").status == 0
    assert "the positive class is bad" in Path("report.html").read_text(encoding="utf-8")


def test_predict_ignores_the_labels_in_a_file(command):
    inputs, target = dense_classes()
    np.savez("known.npz", X=inputs, y=target)
    np.savez("unknown.npz", X=inputs, y=np.full(len(inputs), np.nan))
    np.save("none.npy", inputs)
    assert command("train", "known.npz", "--epochs", 1).status == 0
    _, rows = table(command("predict", "runs/known", "known.npz", "unknown.npz", "none.npy").stdout)
    assert_array_equal(rows[:, 0], np.tile(ranvier.load("runs/known").predict(inputs), 3))


def test_divergence_is_status_1(command):
    inputs, target = dense_classes()
    np.savez("data.npz", X=inputs, y=target + 0.5)
    result = command("train", "data.npz", "--set", "optimizer={type='sgd', learning_rate=1000}")
    assert result.status == 1
    assert "diverged" in result.stderr


def test_one_game_cannot_be_split(command, positions):
    Path("game.bf").write_bytes(positions.read_bytes()[: 20 * 32])
    result = command("train", "game.bf", "--valid", 0.5)
    assert (result.status, "only whole games are held out" in result.stderr) == (2, True)
