"""What a table can predict: several targets, lists of labels, weighted classes, and other losses."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import ranvier
from ranvier import InputError
from ranvier.preprocessing.columns.label_lists import split_labels
from tests.tables import prepared, samples

QUICK = {"members": 2, "layers.0.units": 32, "layers.2.units": 32}
RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame({"x": RANDOM.uniform(-1, 1, 1500), "kind": RANDOM.choice(["a", "b"], 1500)})
ANSWERS = pd.DataFrame({"high": FRAME.x > 0.3, "second": FRAME.kind == "b"})
LISTS = [list(ANSWERS.columns[row]) for row in ANSWERS.to_numpy()]


def test_several_numbers_by_name_or_beside_the_frame():
    targets = pd.DataFrame(
        {"price": 1e6 + 1e5 * FRAME.x, "rate": 0.01 * FRAME.x**2 + (FRAME.kind == "a") / 50}
    )
    model = ranvier.train(None, FRAME.join(targets), ["price", "rate"], changes=QUICK)
    assert ((model.predict(FRAME) - targets).std() < 0.1 * targets.std()).all()
    assert_array_equal(
        ranvier.train(None, FRAME, targets, changes=QUICK).predict(FRAME), model.predict(FRAME)
    )
    assert model.evaluate(FRAME, targets[["rate", "price"]]) == model.evaluate(FRAME.join(targets))
    assert model.predict_interval(FRAME).shape == (1500, 2, 2)
    with pytest.raises(InputError, match="has 2 target"):
        model.evaluate(FRAME, targets.price)
    with pytest.raises(InputError, match="'kind' holds classes"):
        prepared(FRAME.join(targets), ["price", "kind"])


def test_labels_in_every_form_are_the_same_targets(tmp_path):
    FRAME.assign(tags=list(map(json.dumps, LISTS))).to_csv(tmp_path / "json.csv", index=False)
    FRAME.assign(tags=LISTS).to_parquet(tmp_path / "lists.parquet")
    for data, target, changes in [
        (FRAME.join(ANSWERS), ["high", "second"], {}),
        (FRAME.join(ANSWERS.map({True: "Yes", False: "no"}.get)), ["high", "second"], {}),
        (FRAME, LISTS, {}),
        (tmp_path / "json.csv", "tags", {}),
        (tmp_path / "lists.parquet", "tags", {}),
        (
            FRAME.assign(tags=["; ".join(each) or "[]" for each in LISTS]),
            "tags",
            {"input.label_separator": ";"},
        ),
    ]:
        preparation = prepared(data, target, changes)
        assert preparation.fitted.target.labels == ("high", "second")
        assert_array_equal(samples(preparation.training).targets, ANSWERS)


def test_lists_are_predicted_and_a_missing_one_is_left_out(caplog):
    model = ranvier.train(None, FRAME.assign(tags=[None, *LISTS[1:]]), "tags", changes=QUICK)
    assert "leaving out 1 row" in caplog.text
    assert np.mean([found == own for found, own in zip(model.predict(FRAME), LISTS, strict=True)]) > 0.97
    assert model.evaluate(FRAME, LISTS)["f1"] > 0.97


@given(st.lists(st.text(min_size=1).map(str.strip).filter(bool), max_size=4))
def test_a_list_reads_as_python_and_json_write_it(labels):
    assert split_labels(str(labels), None) == split_labels(json.dumps(labels), None) == labels


def test_class_weights_multiply_the_weights_of_training_and_validation():
    frame = FRAME.assign(y=np.where(FRAME.x > 0.8, "rare", "usual"), w=2)
    changes = {"input.roles.w": "weight", "input.class_weights": {"RARE": 5}}
    for valid in (None, frame):
        preparation = prepared(frame, "y", changes, valid)
        for rows in map(samples, (preparation.training, preparation.valid)):
            assert_array_equal(rows.weights, np.where(rows.targets[:, 0], 2, 10))
    rows = samples(prepared(frame, "y", {"input.class_weights": "balanced"}).training)
    assert_allclose(np.bincount(rows.targets[:, 0].astype(int), rows.weights), 750, rtol=1e-5)
    with pytest.raises(InputError, match="'rear': the model has no such class"):
        prepared(frame, "y", {"input.class_weights": {"rear": 5}})
    with pytest.raises(InputError, match="one class in each row"):
        prepared(frame, "x", {"input.class_weights": "balanced"})


def overshoot_costs_more(output, target):
    return np.maximum(4 * (output - target), target - output)


@pytest.mark.parametrize(
    ("loss", "share"),
    [
        ({"type": "absolute-error"}, 0.5),
        ({"type": "quantile", "quantile": 0.9}, 0.9),
        ({"type": "custom", "function": "overshoot_costs_more"}, 0.2),
    ],
)
def test_a_loss_finds_its_quantile(loss, share):
    ranvier.register(overshoot_costs_more)
    y = 5e4 + 1e3 * (FRAME.x + np.random.default_rng(1).exponential(size=1500))
    model = ranvier.train(None, FRAME, y.rename("y"), changes=QUICK | {"loss": loss})
    errors = model.predict(FRAME) - y
    assert (errors > 0).mean() == pytest.approx(share, abs=0.04)
    if loss["type"] == "custom":  # in the target's own units
        assert model.evaluate(FRAME, y)["loss"] == pytest.approx(np.maximum(4 * errors, -errors).mean(), 1e-4)


def test_a_loss_for_numbers_makes_few_whole_numbers_a_quantity():
    preparation = prepared(FRAME.assign(stars=np.arange(1500) % 5), "stars", {"loss.type": "absolute-error"})
    assert preparation.outputs == 1 and preparation.fitted.target.mean == 2


@pytest.mark.parametrize(
    ("cells", "classes", "several"),
    [
        (["[1 2 3]", "[2]", "[1 3]"], (1, 2, 3), True),
        (["[18-25]", "[26-35]"], ("[18-25]", "[26-35]"), False),
        ([["NA", "eu"], ["eu"], None], ("eu", "NA"), True),
    ],
)
def test_what_only_looks_like_a_list_or_a_gap(cells, classes, several):
    target = prepared({"x": range(30 * len(cells)), "y": cells * 30}, target="y").fitted.target
    assert (target.labels, target.several) == (classes, several)


def test_one_hot_vectors_are_no_labels():
    with pytest.raises(InputError, match="lists of numbers"):
        prepared({"x": range(60), "y": [[0, 1], [1, 0]] * 30}, target="y")


def test_an_unknown_label_in_a_list_is_reported(tmp_path, caplog):
    rows = {"x": range(60), "y": [["a", "b"], ["b"]] * 30}
    model = ranvier.train(None, rows, "y", out=tmp_path, changes={"epochs": 1, "members": 1})
    joined = model.evaluate(rows | {"y": ["a;b", "b"] * 30}, changes={"input.label_separator": ";"})
    assert "label that" not in caplog.text
    other = rows | {"y": [["a", "b"], ["b", "z"]] * 30}
    assert model.evaluate(other) == joined
    assert "30 of 60 rows have a label that the model was not trained on" in caplog.text
    with pytest.raises(InputError, match=r"data row 2.*has a label that"):
        ranvier.train(None, other, init=tmp_path)


def squared_by_hand(output, target):
    return (output - target) ** 2


def test_the_units_of_the_target_change_no_step_of_a_users_loss():
    ranvier.register(squared_by_hand)
    x, changes = np.linspace(0, 1, 200), {"loss": ranvier.CustomLoss(function="squared_by_hand"), "epochs": 5}
    small, usual, large = (
        ranvier.train(None, {"x": x, "y": x * unit}, "y", changes=changes).predict({"x": x}) / unit
        for unit in (1e-6, 1, 1e10)
    )
    assert_allclose([small, large], [usual, usual], atol=0.02)
