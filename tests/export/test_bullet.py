"""bullet's layout, read here as an engine would read it."""

import ast
import struct

import numpy as np
import pytest

import ranvier
from ranvier import InputError
from ranvier.backends.engine import Hardware
from ranvier.export.layout import quantise
from ranvier.recipe import text
from tests.training.problems import DENSE, STREAMED_CHESS, dense_classes

UNITS = 16


def small_network(positions, activation="screlu"):
    changes = {"layers.0.units": UNITS, "layers.0.activation": activation, "batch_size": 100, "epochs": 10}
    return ranvier.train("chess768", positions, changes=changes)


@pytest.fixture(scope="module")
def model(positions):
    return small_network(positions)


def engine_evaluation(network: bytes, record: bytes, qa: int, qb: int, squared: bool) -> int:
    numbers = np.frombuffer(network, "<i2").astype(int)
    table, bias, output, (output_bias, *_) = np.split(numbers, np.cumsum([768 * UNITS, UNITS, 2 * UNITS]))
    table, (occupancy,) = table.reshape(768, UNITS), struct.unpack_from("<Q", record)
    mover, opponent = bias.copy(), bias.copy()
    for index, square in enumerate(square for square in range(64) if occupancy >> square & 1):
        side, piece = divmod(record[8 + index // 2] >> 4 * (index % 2) & 15, 8)
        mover += table[384 * side + 64 * piece + square]
        opponent += table[384 * (1 - side) + 64 * piece + (square ^ 56)]
    clipped = np.concatenate([mover, opponent]).clip(0, qa)
    total = int(clipped**2 @ output / qa) if squared else clipped @ output
    return int((total + output_bias) * 400 / (qa * qb))


@pytest.mark.parametrize(
    ("activation", "qa", "qb"), [("screlu", 255, 64), ("crelu", 255, 64), ("screlu", 181, 256)]
)
def test_an_engine_evaluates_as_reported(positions, tmp_path, activation, qa, qb):
    model = small_network(positions, activation)
    report = model.export(tmp_path / "net.bin", "bullet", data=positions, changes={"QA": qa, "qb": qb})
    network, records = (tmp_path / "net.bin").read_bytes(), positions.read_bytes()
    size = 2 * (771 * UNITS + 1)
    assert network[size:] == (b"bullet" * 11)[: -size % 64]
    scores = [
        engine_evaluation(network, records[at : at + 32], qa, qb, activation == "screlu")
        for at in range(0, len(records), 32)
    ]
    differences = np.abs(scores - model.predict(positions).astype(float))
    assert (report.samples, report.mean_difference, report.max_difference) == pytest.approx(
        (2000, differences.mean(), differences.max())
    )
    assert report.mean_difference < 0.05 * np.std(scores)


def test_the_factoriser_is_folded(positions, tmp_path):
    model = ranvier.train(STREAMED_CHESS, positions)
    model.export(tmp_path / "net.bin", "bullet")
    table = model.weights["layer0.weights"]
    expected = table[:20480] + np.tile(table[20480:], (32, 1))
    assert (
        np.abs(np.fromfile(tmp_path / "net.bin", "<i2", expected.size) - 255 * expected.ravel()).max() < 0.501
    )


def test_halves_round_away_from_zero():
    assert quantise("w", np.array([0.25, -0.25, 1.25, -0.2]), 2, np.int16).tolist() == [1, -1, 3, 0]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("layer0.weights", 200, "layer0.weights times 255 reaches 51,000"),
        ("layer1.bias", -3, "layer1.bias times 16320"),
        ("layer0.weights", 100, "an accumulator of layer0"),
        ("layer1.weights", 500, "the sum of layer1"),
    ],
)
def test_a_value_that_does_not_fit_leaves_no_file(model, tmp_path, name, value, message):
    weights = {
        **model.weights,
        "layer0.bias": np.ones(UNITS),
        name: np.full(model.weights[name].shape, value),
    }
    with pytest.raises(InputError, match=message):
        ranvier.Model(model.recipe, weights, [], Hardware()).export(tmp_path / "net.bin", "bullet")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers.0.activation": "relu"}, "layer0 has the activation relu"),
        ({"layers.1.activation": "tanh"}, "layer1 is not a dense layer with one unit per bucket"),
        (
            {"layers": [ranvier.Sparse(units=UNITS), ranvier.Dense(units=1), ranvier.Dense(units=1)]},
            "has the extra layer layer1",
        ),
    ],
)
def test_another_architecture_is_refused(model, tmp_path, changes, message):
    other = ranvier.Model(text.apply_changes(model.recipe, changes), model.weights, [], Hardware())
    with pytest.raises(InputError, match=message):
        other.export(tmp_path / "net.bin", "bullet")
    assert not list(tmp_path.iterdir())


def test_a_file_that_is_far_from_the_model_is_refused_unless_it_is_tolerated(model, tmp_path):
    with pytest.raises(InputError, match="would differ from the model") as refusal:
        model.export(tmp_path / "net.bin", "bullet", changes={"qb": 1})
    assert not list(tmp_path.iterdir())
    remedy = ast.literal_eval(str(refusal.value).partition("changes=")[2])
    report = model.export(tmp_path / "net.bin", "bullet", changes={"qb": 1} | remedy)
    assert report.mean_difference == pytest.approx(remedy["tolerance"], rel=0.1)


def test_a_network_that_is_not_for_chess_is_refused(tmp_path):
    inputs, target = dense_classes()
    with pytest.raises(InputError, match="layer0 does not read chess positions"):
        ranvier.train(DENSE, inputs, target=target).export(tmp_path / "net.bin", "bullet")
