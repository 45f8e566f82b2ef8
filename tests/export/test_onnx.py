import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import ranvier
from ranvier.backends.engine import Hardware
from ranvier.data.preprocessor import NOTHING_FITTED, Classes, Names, Preprocessor, Standardized
from ranvier.export.onnx import graph
from ranvier.plan.rules import PRIMITIVES
from ranvier.recipe import (
    Clamp,
    CustomLayer,
    Dense,
    DenseInput,
    Dropout,
    Maxout,
    SelfAdjusting,
    Sparse,
    SparseInput,
)
from tests.backends.cases import CASES, dense_network, network, plan_of, sparse_network
from tests.backends.quantized import QUANTIZED


@ranvier.register
def onnx_swish(z):
    return z / (1 + np.exp(-z))


@ranvier.register
def onnx_leaky(z):
    return z * (z > 0) + 0.1 * np.where(np.minimum(z, 0), z**3, 0)


@ranvier.register
class OnnxSorted:
    def __init__(self, width):
        pass

    def forward(self, x):
        return np.sort(x)

    def backward(self, gradient, x):
        return np.take_along_axis(gradient, x.argsort().argsort(), 1)


DENSE, SPARSE = DenseInput(features=11), SparseInput(features=50)
NETWORKS = {
    name: recipe
    for name, recipe in CASES.items()
    # The optimisers' cases repeat two networks.
    if isinstance(recipe.input, DenseInput | SparseInput) and isinstance(recipe.optimizer, ranvier.SGD)
} | {
    **{name: QUANTIZED[name] for name in ("rounded-dense", "shared-without-buckets")},
    "hardtanh": dense_network(19, 45, 3, activation="hardtanh"),
    "users-swish": dense_network(19, 45, 3, activation="onnx_swish"),
    "users-leaky": dense_network(19, 45, 3, activation="onnx_leaky"),
    "maxout": network(DENSE, Dense(units=21), Maxout(pieces=3), Dense(units=4), Maxout()),
    "sparse-maxout": network(SPARSE, Dropout(), Sparse(units=10), Maxout(pieces=5), Dense(units=1)),
    "clamp": network(DENSE, Dense(units=3), Clamp(low=-0.5, high=0.25)),
    "self-adjusting": network(DENSE, SelfAdjusting(units=9, mean=0.5, deviation=0.7), Dense(units=2)),
}


def model_of(recipe, fitted=NOTHING_FITTED):
    rng = np.random.default_rng(0)
    parameters = plan_of(recipe).parameters
    weights = {each.name: rng.normal(size=each.shape) / min(each.shape[0], 100) ** 0.5 for each in parameters}
    weights |= {name: abs(each) + 0.1 for name, each in weights.items() if name.endswith(".variance")}
    return ranvier.Model(recipe, weights, [], Hardware("reference"), fitted)


def rows_for(recipe):
    """For the model, and for the graph."""
    rng, features = np.random.default_rng(1), recipe.input.features
    if isinstance(recipe.input, DenseInput):
        inputs = np.float32(rng.normal(size=(41, features)))
        return inputs, {"inputs": inputs}
    indices, values = rng.integers(0, features, (41, 6)), np.float32(rng.integers(0, 3, (41, 6)) / 2)
    matrix = sparse.csr_array((values.ravel(), indices.ravel(), np.arange(42) * 6), (41, features))
    return matrix, {"indices": indices, "values": values}


def outputs_of(path, feed):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, feed), strict=True))


@pytest.mark.parametrize("name", NETWORKS)
def test_onnxruntime_reproduces_predict(name, tmp_path):
    model, (data, feed) = model_of(NETWORKS[name]), rows_for(NETWORKS[name])
    assert model.export(tmp_path / "m.onnx", "onnx").max_difference < 1e-4
    outputs = outputs_of(tmp_path / "m.onnx", feed)
    assert_allclose(outputs.pop("prediction"), model.predict(data), atol=1e-4, rtol=0)
    if isinstance(model.recipe.loss, ranvier.SoftmaxCrossEntropy | ranvier.BinaryCrossEntropy):
        assert_allclose(outputs.pop("probabilities"), model.predict_proba(data), atol=1e-5)
    assert not outputs


@pytest.mark.parametrize("labels", [("no", "sí", "<b>"), (-1, 1), (False, True), (0.5, 2.5, 7.0)])
def test_labels(labels, tmp_path):
    loss, units = (ranvier.SoftmaxCrossEntropy(), 3) if len(labels) > 2 else (ranvier.BinaryCrossEntropy(), 1)
    model = model_of(dense_network(5, units, loss=loss), Preprocessor(target=Classes(labels=labels)))
    data, feed = rows_for(model.recipe)
    assert model.export(tmp_path / "m.onnx", "onnx", data=data).samples == 41
    outputs = outputs_of(tmp_path / "m.onnx", feed)
    assert_array_equal(outputs["prediction"], model.predict(data))
    assert_allclose(outputs["probabilities"], model.predict_proba(data), atol=1e-6)


@pytest.mark.parametrize(("units", "mean", "deviation"), [(1, 1e9, 3), (2, (1e9, -4), (3, 0.5))])
def test_a_standardized_target(units, mean, deviation, tmp_path):
    target = Standardized(mean=mean, deviation=deviation)
    model = model_of(dense_network(5, units), Preprocessor(inputs=Names(names=tuple("abcde")), target=target))
    data, feed = rows_for(model.recipe)
    model.export(tmp_path / "m.onnx", "onnx")
    prediction = outputs_of(tmp_path / "m.onnx", feed)["prediction"]
    assert_allclose(prediction, model.predict(data), atol=1e-4, rtol=0)


def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "serial": 1e9 + rng.normal(size=300),
            "prediction": np.where(rng.random(300) < 0.2, np.nan, rng.lognormal(size=300)),
            "town (now)": rng.choice(["Ayr", "a.b", "Écija", "7", None], 300),
            "sold": pd.Timestamp("2001-02-03") + pd.to_timedelta(rng.integers(0, 40000, 300), "h"),
        }
    )
    frame.loc[:20, "sold"] = pd.NaT
    return frame, frame.serial - 1e9 + (frame["town (now)"] == "Ayr")


@pytest.mark.parametrize("recipe", ["table-classifier", "table-regressor"])
def test_a_table_with_its_preprocessing(recipe, tmp_path):
    frame, y = table()
    y = np.where(y > 0, "dear", "cheap") if recipe == "table-classifier" else y
    model = ranvier.train(recipe, frame.assign(y=y), target="y", changes={"epochs": 3})
    assert len(model.fitted.inputs.columns) == 4
    for data in (None, frame):
        assert model.export(tmp_path / "m.onnx", "onnx", data=data).max_difference < 1e-4
    towns = [" AYR ", "éCIJA", "a.b", "axb", "e\u0301CIJA", "7.0", "70", "", "N/A", "Perth"]
    rows = frame[15:25].assign(**{"town (now)": towns})
    days = (rows.sold - pd.Timestamp(0)) / pd.Timedelta(days=1)
    feed = {name: column.to_numpy() for name, column in rows.assign(sold=days).items()}
    outputs = outputs_of(tmp_path / "m.onnx", feed)
    if recipe == "table-classifier":
        assert_array_equal(outputs["prediction_"], model.predict(rows))
        assert_allclose(outputs["probabilities"], model.predict_proba(rows), atol=1e-5)
    else:
        assert_allclose(outputs["prediction_"], model.predict(rows), atol=1e-5)


def test_a_number_that_means_missing(tmp_path):
    frame = pd.DataFrame({"x": [-999.0, *range(39)], "y": np.arange(40) / 3})
    model = ranvier.train("table-regressor", frame, changes={"epochs": 1, "input.missing": ["-999"]})
    model.export(tmp_path / "m.onnx", "onnx")
    (found,) = outputs_of(tmp_path / "m.onnx", {"x": frame.x.to_numpy()}).values()
    assert_allclose(found, model.predict(frame), atol=1e-4)


def test_a_text_column_is_refused_by_name(tmp_path):
    frame, y = table()
    changes = {"epochs": 1, "input.roles": {"town (now)": "text"}}
    model = ranvier.train("sparse-table-regressor", frame.assign(y=y), target="y", changes=changes)
    with pytest.raises(
        ranvier.InputError, match=r"hashing of the column 'town \(now\)' has no ONNX equivalent"
    ):
        model.export(tmp_path / "m.onnx", "onnx")


def test_rows_without_entries(tmp_path):
    model, empty = model_of(sparse_network(SparseInput(features=9), 4)), sparse.csr_array((3, 9))
    assert model.export(tmp_path / "m.onnx", "onnx", data=empty).samples == 3
    feed = {"indices": np.zeros((3, 0), np.int64), "values": np.zeros((3, 0), np.float32)}
    assert_allclose(outputs_of(tmp_path / "m.onnx", feed)["prediction"], model.predict(empty), atol=1e-6)


def test_every_primitive_of_a_rule(tmp_path):
    def rule(x):
        inside = (x < 1) & (x >= -1) | (x > 2) & (x <= 3)
        rough = np.sqrt(abs(x)) + np.log1p(np.exp(-x)) - np.log(2 + np.tanh(x)) / 3
        return np.where(inside, rough, np.clip(x * 2, -3, 3))

    assert {*graph.OPERATORS, "log1p"} == PRIMITIVES
    built, x = graph.Graph(), np.arange(-4, 4, 0.25, dtype=np.float32)
    built.output("y", built.map(rule, built.input("x", np.float32)), np.float32)
    (tmp_path / "m.onnx").write_bytes(built.serialize())
    assert_allclose(outputs_of(tmp_path / "m.onnx", {"x": x})["y"], rule(x), atol=1e-5)


def test_refusals_leave_no_file(tmp_path, monkeypatch):
    model, path = model_of(dense_network(50, 20, 1)), tmp_path / "m.onnx"
    with pytest.raises(ranvier.InputError, match="the input chess768 has no ONNX equivalent"):
        model_of(sparse_network(ranvier.chess.Chess768(), 4)).export(path, "onnx")
    with pytest.raises(ranvier.InputError, match="the layer OnnxSorted, which is Python code, has no ONNX"):
        model_of(network(DENSE, Dense(units=4), CustomLayer(layer="OnnxSorted"))).export(path, "onnx")
    with pytest.raises(ranvier.InputError, match="not imported"):
        ranvier.import_model(path, "onnx")
    monkeypatch.setitem(graph.OPERATORS, "tanh", "Sigmoid")
    with pytest.raises(ranvier.RanvierError, match="onnxruntime differs"):
        model.export(path, "onnx")
    monkeypatch.setattr(graph, "MOST_BYTES", 1000)
    with pytest.raises(ranvier.InputError, match="2 GB"):
        model.export(path, "onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ranvier.InputError, match="pip install onnx onnxruntime"):
        model.export(path, "onnx")
    assert not list(tmp_path.iterdir())
