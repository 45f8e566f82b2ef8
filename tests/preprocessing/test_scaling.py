"""Arrays whose numbers are far from ±1."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import r2_score

import ranvier
from ranvier.readers.datasets import open_dataset
from ranvier.readers.hdf5_writer import write_hdf5

X = np.random.default_rng(0).normal(size=(1000, 3))
QUICK = {"epochs": 8, "batch_size": 16, "layers.0.units": 32, "optimizer.learning_rate": 0.003}
FAR = 1e9 + 0.01 * X[:, 0]


@pytest.mark.parametrize("recipe", [None, "regressor"])
@pytest.mark.parametrize("y", [1e-6 * X[:, 0], FAR, X * [1e-6, 1, 1e5] + [0, 1e9, 0], 1e-6 * (5 + X)])
def test_targets_of_any_size_are_learnt(recipe, y):
    model = ranvier.train(recipe, X, y, valid=0.1, changes=QUICK)
    assert r2_score(y, model.predict(X), multioutput="raw_values").min() > 0.9
    assert model.evaluate(X, y)["r2"] == pytest.approx(r2_score(y, model.predict(X)), abs=1e-4)
    assert model.history[-1].valid_loss < 0.2


class Rows(ranvier.DataSource):
    def __len__(self):
        return len(X)

    def read(self, start, stop):
        return X[start:stop], FAR[start:stop]


@pytest.mark.parametrize("form", ["files", "svmlight", "own"])
def test_every_container_keeps_the_digits_of_its_targets(form, tmp_path):
    data = Rows()
    if form == "files":
        data = [tmp_path / "a.npz", tmp_path / "b.npz"]
        for path, rows in zip(data, np.split(np.arange(len(X)), [300]), strict=True):
            np.savez(path, X=X[rows], y=FAR[rows])
    elif form == "svmlight":
        data = tmp_path / "a.svm"
        data.write_text("".join(f"{y} 0:{a} 1:{b} 2:{c}\n" for y, (a, b, c) in zip(FAR, X, strict=True)))
    model = ranvier.train("regressor", data, valid=0.1, changes=QUICK | {"shuffle_buffer_mb": 0.01})
    assert r2_score(FAR, model.predict(sparse.csr_array(X))) > 0.9


def test_a_conversion_does_not_round_the_targets_away(tmp_path):
    with pytest.raises(ranvier.InputError, match="vary too little around 1e"):
        write_hdf5(tmp_path / "a.h5", open_dataset(X, FAR), None, lambda pieces, rows: pieces)


def test_only_rows_that_are_trained_on_are_measured():
    y, weights = np.repeat([1e3, 3e3, 1e20, -1e9], 250), np.repeat([1, 1, 0, 1], 250)
    changes = {"epochs": 1, "valid_last": True}
    model = ranvier.train("regressor", X, y, sample_weight=weights, valid=0.25, changes=changes)
    assert_allclose([model.fitted.target.mean, model.fitted.target.deviation], [2e3, 1e3])


def test_the_scaling_stays_with_a_run_and_a_model(tmp_path):
    whole = ranvier.train("regressor", X, FAR, valid=0.1, changes={"epochs": 2})
    ranvier.train("regressor", X, FAR, valid=0.1, changes={"epochs": 1}, out=tmp_path)
    resumed = ranvier.train(None, X, FAR, valid=0.1, changes={"epochs": 2}, out=tmp_path, resume=True)
    assert_array_equal(resumed.predict(X), whole.predict(X))
    assert ranvier.train(None, X[:50], FAR[:50], init=tmp_path).fitted == whole.fitted
    with pytest.raises(ranvier.InputError, match="keep the loss"):
        ranvier.train(None, X, FAR, init=tmp_path, changes={"loss.type": "poisson"})


@pytest.mark.parametrize(
    ("y", "changes"),
    [
        (X[:, 0], {}),
        (0.1 * X[:, 0], {"layers.2.activation": "tanh"}),
        (10 * X[:, 0], {"layers.2.bias": False}),
    ],
)
def test_usual_targets_and_recipes_in_their_units_are_left_alone(y, changes):
    assert ranvier.train("regressor", X, y, changes={"epochs": 1, **changes}).fitted.target is None


@pytest.mark.parametrize("mean", [0.1, 200, 1e6])
def test_a_count_model_keeps_the_mean(mean):
    y = np.random.default_rng(0).poisson(mean * np.exp(0.3 * X[:, 0]))
    model = ranvier.train("regressor", X, y, changes={"loss.type": "poisson"})
    assert model.predict(X).mean() == pytest.approx(y.mean(), rel=1e-4)


@pytest.mark.parametrize("recipe", [None, "regressor"])
def test_inputs_of_any_size_are_learnt_from(recipe, tmp_path):
    inputs, y = X * [1e-5, 1, 1e5] + [0, 2000, 0], X.sum(axis=1)
    ranvier.train(recipe, inputs, y, valid=inputs, valid_target=y, changes=QUICK, out=tmp_path)
    model = ranvier.load(tmp_path)
    assert r2_score(y, model.predict(inputs)) > 0.9
    assert model.evaluate(inputs, y)["r2"] > 0.9


def test_exports_hold_the_scaling(tmp_path):
    y = X * [1, 100, 1e4] + 500
    model = ranvier.train("regressor", 1e3 + 50 * X, y, changes={"epochs": 1})
    assert model.export(tmp_path / "a.onnx", "onnx", data=1e3 + 50 * X).max_difference < 1
    inputs = 1e3 + 50 * X
    changes = {"export": [{"name": name, "type": "float32"} for name in model.weights]}
    model.export(tmp_path / "a.bin", "custom", data=inputs, changes=changes)
    imported = ranvier.import_model(tmp_path / "a.bin", "custom", model.recipe, changes=changes)
    assert_allclose(imported.predict(inputs), model.predict(inputs), rtol=1e-4, atol=0.1)


@pytest.mark.parametrize(("scale", "warned"), [(1, True), (1 / 255, False)])
def test_a_scale_that_leaves_inputs_large_gets_a_warning(caplog, scale, warned):
    ranvier.train(
        "regressor", 255 * X, X[:, 0], changes={"epochs": 1, "input.scale": scale, "input.standardize": False}
    )
    assert ("the inputs of X reach" in caplog.text) == warned


def test_a_runs_own_recipe_repeats_it():
    first = ranvier.train(None, 1e-3 * X + 5, X[:, 0], changes={"epochs": 1})
    again = ranvier.train(first.recipe, 1e-3 * X + 5, X[:, 0])
    assert first.fitted.input_scaling and again.history[0].loss == first.history[0].loss


def test_one_small_column_among_many():
    inputs = np.hstack([1e-3 * X[:, :1], np.random.default_rng(1).normal(size=(len(X), 40))])
    assert ranvier.train(None, inputs, X[:, 0], changes=QUICK).evaluate(inputs, X[:, 0])["r2"] > 0.9


def test_a_target_loss_is_in_the_targets_units():
    y = 1e-4 * X[:, 0]
    model = ranvier.train(None, X, y, changes={"target_loss": 1e-9})
    assert len(model.history) < model.recipe.epochs and model.evaluate(X, y)["rmse"] ** 2 < 1e-9


def test_named_columns_are_matched_in_targets_and_by_a_trainer():
    frame = pd.DataFrame(X, columns=list("abc"))
    trainer = ranvier.Trainer("regressor")
    trainer.step(frame, frame[["a", "b"]])
    for model in (trainer.model, ranvier.train("regressor", frame, frame[["a", "b"]], changes={"epochs": 1})):
        assert model.evaluate(frame[list("cba")], frame[["b", "a"]]) == model.evaluate(
            frame, frame[["a", "b"]]
        )


def test_classes_that_number_the_outputs():
    y = 1 + (X[:, 0] < 1.5)
    model = ranvier.train("classifier", X, y, changes={"epochs": 1})
    assert model.evaluate(X, y).positive == 1
    assert model.evaluate(X, np.append(y[:-1], 7))["accuracy"] == pytest.approx(
        np.mean(model.predict(X) == np.append(y[:-1], 7))
    )
