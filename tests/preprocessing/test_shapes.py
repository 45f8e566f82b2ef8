"""Recipes against data: the pick, the widths, and the checks that the kernels rely on."""

import numpy as np
import pytest
from scipy import sparse

import ranvier
from ranvier import InputError
from ranvier.errors import speaking_in_flags
from ranvier.preprocessing.shapes import infer_shapes, pick_recipe
from ranvier.readers.datasets import open_dataset
from ranvier.recipe import builtin, text
from tests.training.problems import DENSE, dense_classes

X, Y = dense_classes()


@pytest.mark.parametrize("prefix", ["", "sparse-"])
@pytest.mark.parametrize(
    ("target", "name", "units"),
    [
        (Y, "classifier", 3),
        (X[:, :4] > 0, "multilabel", 4),
        (X[:, :2], "regressor", 2),
        (Y * 5000, "regressor", 1),
        (1e-6 * np.abs(X[:, :2]), "regressor", 2),
        (1 / (1 + np.exp(X[:, :2])), "multilabel", 2),
        (Y - 1, "regressor", 1),
    ],
)
def test_the_data_picks_the_recipe(prefix, target, name, units):
    source = open_dataset(sparse.csr_array(X) if prefix else X, target)
    recipe = pick_recipe(source)
    assert recipe == text.apply_changes(builtin.find(prefix + name), {"batch_size": 8})
    assert infer_shapes(recipe, source).layers[-1].units == units


@pytest.mark.parametrize(("brightest", "scale"), [(255, 1 / 255), (1, 1)])
def test_pixels_are_scaled_and_flags_are_not(brightest, scale):
    assert pick_recipe(open_dataset(((X > 0) * brightest).astype(np.uint8), Y)).input.scale == scale


def spoiled(target, value):
    target = target.astype(np.float32)
    target[7] = value
    return target


@pytest.mark.parametrize(
    ("target", "changes", "message"),
    [
        (None, {}, "has no targets"),
        (spoiled(Y, 1.5), {}, "1.5 is not a class number"),
        (spoiled(Y, -1), {}, "-1 is not a class number"),
        (spoiled(Y, 1e9), {}, "is not a class number"),
        (spoiled(Y, 3), {"layers.2.units": 3}, "3 is not a class number from 0 to 2"),
        (spoiled(np.eye(3)[Y], 2), {}, "2 is not a probability"),
        (Y, {"loss.type": "binary-cross-entropy"}, "2 is not a probability"),
        (X[:, :2], {"loss.type": "score-result"}, "is not a game's result"),
        (X[:, :2], {"layers.2.units": 3}, "2 target column.* needs 1 or 3"),
        (Y, {"input.features": 11}, "has 10 features"),
        (Y, {"layers.0.units": 2**20, "layers.2.units": 2**20}, "needs at least [0-9,.]+ GB"),
    ],
)
def test_data_that_does_not_suit_is_refused(tmp_path, target, changes, message):
    with pytest.raises(InputError, match=message):
        ranvier.train(DENSE, X, target=target, changes=changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_validation_targets_are_checked_too():
    with pytest.raises(InputError, match="-1 is not a class number"):
        ranvier.train(DENSE, X, target=Y, valid=X, valid_target=spoiled(Y, -1))


def test_the_pick_is_spelt_for_its_reader_and_leaves_out_what_the_user_set(caplog):
    caplog.set_level("INFO", "ranvier")
    source = open_dataset(X, Y)
    pick_recipe(source)
    pick_recipe(source, given={"batch_size": 64})
    with speaking_in_flags():
        pick_recipe(source, given={"epochs": 1})
    assert caplog.messages == [
        "Chosen from the data: recipe='classifier', changes={'batch_size': 8}",
        "Chosen from the data: recipe='classifier'; you set batch_size",
        "Chosen from the data: --recipe classifier --set batch_size=8; you set epochs",
    ]


def test_remedies_name_arguments_in_python():
    with pytest.raises(InputError, match="give them with `valid_target`"):
        ranvier.train(DENSE, X, Y, valid=X)


@pytest.mark.parametrize(
    ("changes", "batch_size"),
    [
        ({}, 1024),
        ({"filter.skip": 0.9}, 128),
        ({"filter.file_weights": [0.25]}, 256),
        ({"filter": {"file_weights": [4]}}, 4096),
    ],
)
def test_the_picked_batch_suits_the_samples_that_a_pass_draws(changes, batch_size):
    assert pick_recipe(open_dataset("demo/positions.bf"), given=changes).batch_size == batch_size
