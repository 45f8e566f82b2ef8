"""Class labels given by name, beside arrays."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import ranvier
from ranvier.plan.samples import UNKNOWN_CLASS
from ranvier.preprocessing.transform import transform_examples

X = np.random.default_rng(0).normal(size=(300, 4))
NUMBERS = X[:, :3].argmax(axis=1)
NAMES = np.array(["ash", "birch", "cedar"])
SHORT = {"epochs": 2, "batch_size": 32}


@pytest.mark.parametrize("recipe", [None, "classifier"])
@pytest.mark.parametrize("kind", [np.array, list, pd.Series, pd.Categorical])
def test_names_train_as_their_numbers_do(recipe, kind):
    y = kind(NAMES[NUMBERS].tolist())
    named = ranvier.train(recipe, X, y, valid=X, valid_target=y, changes=SHORT)
    numbered = ranvier.train(recipe, X, NUMBERS, valid=X, valid_target=NUMBERS, changes=SHORT)
    assert named.classes == tuple(NAMES)
    assert_array_equal(named.predict(X), NAMES[numbered.predict(X)])
    assert named.evaluate(X, y) == numbered.evaluate(X, NUMBERS)


def test_a_run_on_names_resumes(tmp_path):
    ranvier.train("classifier", X, NAMES[NUMBERS], changes=SHORT, out=tmp_path)
    model = ranvier.train(None, X, NAMES[NUMBERS], changes={"epochs": 3}, out=tmp_path, resume=True)
    assert (len(model.history), model.classes) == (3, tuple(NAMES))


@pytest.mark.parametrize("missing", [None, np.nan])
def test_a_missing_name_is_refused_with_its_row(missing):
    y = NAMES[NUMBERS].tolist()
    y[7] = missing
    with pytest.raises(ranvier.InputError, match="y, row 7"):
        ranvier.train("classifier", X, y)


def test_a_regressor_refuses_names():
    with pytest.raises(ranvier.InputError, match="only real numbers"):
        ranvier.train("regressor", X, NAMES[NUMBERS])


@pytest.mark.parametrize("labels", [NAMES[NUMBERS], np.sign(X[:, 0]), np.repeat("ash", 300)])
def test_outputs_that_the_classes_do_not_fill_are_refused(labels):
    """Such a model could be saved, and never loaded."""
    with pytest.raises(ranvier.InputError, match="last layer has 5 output"):
        ranvier.train("classifier", X, labels, changes={"layers": [ranvier.Dense(units=5)]})


def test_names_pick_a_classifier_however_many_they_are():
    model = ranvier.train(None, X, [f"kind {each}" for each in range(300)], changes=SHORT)
    assert model.recipe.loss == ranvier.SoftmaxCrossEntropy()


def test_measurements_held_as_text_are_not_taken_for_classes():
    with pytest.raises(ranvier.InputError, match="numbers as text"):
        ranvier.train(None, X, X[:, 0].astype(str))
    assert ranvier.train(None, X, NUMBERS.astype(str), changes=SHORT).classes == ("0", "1", "2")


@pytest.mark.parametrize("kind", [list, pd.Series])
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["1", 1, "2"], "y, row 1: 1 is not the same kind of label as '1'"),
        (["nan", np.nan, "ash"], "y, row 1: nan is not the same kind of label"),
        ([["ash"], ["ash", "birch"], []], "y, row 0: the target is a list of labels"),
        (["ash", ["ash", "birch"], "birch"], "y, row 1: the target is a list of labels"),
    ],
)
def test_labels_of_other_types_are_not_turned_into_names(kind, labels, message):
    with pytest.raises(ranvier.InputError, match=message):
        ranvier.train("classifier", X, kind(labels * 100))


@pytest.mark.parametrize(
    ("recipe", "kind"), [("classifier", list), ("classifier", np.array), (None, pd.Categorical)]
)
def test_large_codes_stay_apart(recipe, kind):
    codes = 2**60 + NUMBERS
    model = ranvier.train(recipe, X, kind(codes.tolist()), changes={"epochs": 10, "batch_size": 16})
    assert model.classes == (2**60, 2**60 + 1, 2**60 + 2)
    assert (model.predict(X) == codes).mean() > 0.8


def test_only_data_to_measure_on_may_have_a_class_that_the_model_lacks(tmp_path):
    model = ranvier.train("classifier", X, NAMES[NUMBERS], changes=SHORT, out=tmp_path)
    source = transform_examples(model.recipe, model.fitted, 3, X[:2], ["birch", "oak"])
    assert source.read(0, 2).targets.ravel().tolist() == [1, UNKNOWN_CLASS]
    with pytest.raises(ranvier.InputError, match="the model has no class 'oak'"):
        ranvier.train(None, X[:2], ["birch", "oak"], init=tmp_path)
    with pytest.raises(ranvier.InputError, match="is not the same kind of label as 'ash'"):
        model.evaluate(X, NUMBERS)
