"""Ensembles: each member learns as a lone network would, and never from the rows that it holds out."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ranvier
from ranvier.backends.engine import Hardware, Learner
from ranvier.plan.members import split_members
from ranvier.plan.samples import Samples
from ranvier.recipe import text
from ranvier.recipe.members import select_member
from tests.backends.cases import (
    ENSEMBLES,
    assert_matches_reference,
    assert_same_bytes,
    plan_of,
    predicted,
    random_samples,
    trained,
)
from tests.tables import houses, prepared, samples

REFERENCE = Hardware("reference")
SMALL = {"members": 3, "epochs": 4, "layers.0.units": 16, "layers.2.units": 16}


def alone(weights, member):
    return {name.replace("@0", ""): each for name, each in select_member(weights, member).items()}


@pytest.mark.parametrize("name", ENSEMBLES)
def test_the_cpu_agrees_with_the_reference_at_any_thread_count(name):
    recipe = ENSEMBLES[name]
    assert len(split_members(plan_of(recipe))) == (1 if name == "tied" else recipe.members)
    for seed in (0, 1):
        assert_matches_reference(recipe, Hardware("cpu", 2, 8), seed)
    rows = random_samples(recipe, 500, 1)
    assert_same_bytes(*(trained(recipe, rows, Hardware("cpu", threads, 8)) for threads in (1, 7)))


def test_a_member_steps_as_a_lone_network_on_the_other_folds():
    recipe = ENSEMBLES["folds"]
    lone, rows = text.apply_changes(recipe, {"members": 1}), random_samples(recipe, recipe.batch_size)
    features, folds = Samples(rows.inputs[:, :-1].copy()), rows.inputs[:, -1]

    def step(recipe, rows, start=None):
        learner = Learner(plan_of(recipe), 0, REFERENCE, start)
        before = learner.weights()
        (loss,), _ = learner.train(rows, np.arange(len(rows)), np.zeros(1), 1)
        return before, {name: each - before[name] for name, each in learner.weights().items()}, loss

    start, moves, loss = step(recipe, rows)
    outputs, losses = [], []
    for member in range(recipe.members):
        kept, own = np.float32(folds != member), alone(start, member)
        assert 0 < kept.mean() < 1
        for name, move in step(lone, Samples(features.inputs, rows.targets, kept), own)[1].items():
            assert_allclose(alone(moves, member)[name], move * kept.mean(dtype=float), atol=1e-12)
        losses.append(step(lone, Samples(features.inputs, rows.targets), own)[2])
        outputs.append(predicted(lone, own, features, REFERENCE))
    assert len({each.tobytes() for each in outputs}) == recipe.members
    assert loss == pytest.approx(np.mean(losses))
    assert_allclose(predicted(recipe, start, features, REFERENCE), np.mean(outputs, axis=0), atol=1e-6)


def test_the_folds_that_validate_are_those_that_training_masks():
    preparation = prepared([row | {"price": at} for at, row in enumerate(houses(200))])
    training = samples(preparation.training)
    assert sorted(preparation.folds) == list(range(preparation.recipe.members))
    for member, fold in preparation.folds.items():
        assert fold.rows == 20
        assert_array_equal(samples(fold).inputs, training.inputs[training.inputs[:, -1] == member, :-1])
    shared = prepared(houses(200), valid=0.25)
    assert (shared.training.rows, shared.valid.rows, shared.folds) == (150, 50, {})
    assert (samples(shared.training).inputs[:, -1] == -1).all()


def noise(rows=600):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 6))).add_prefix("x")
    return frame.assign(
        shop=[f"s{each}" for each in random.integers(200, size=rows)], y=random.normal(size=rows)
    )


def test_memorised_noise_does_not_lower_the_validation_loss():
    history = ranvier.train(
        None, noise(), "y", changes={"members": 3, "epochs": 25, "patience": None}
    ).history
    assert history[-1].loss < 0.4 and min(each.valid_loss for each in history) > 0.85


def test_a_run_resumes_to_the_same_bytes_on_other_threads(tmp_path):
    kept = SMALL | {"checkpoints.keep_models": True, "checkpoints.every_epochs": 1}
    whole = ranvier.train(None, noise(), "y", changes=kept, out=tmp_path / "whole", threads=2)
    ranvier.train(None, noise(), "y", changes=kept | {"max_samples": 1000}, out=tmp_path / "cut", threads=1)
    resumed = ranvier.train(None, noise(), out=tmp_path / "cut", resume=True, changes={"max_samples": None})
    assert len(resumed.history) == 4 and resumed.importance() == whole.importance()
    for file in ("model.safetensors", "models/epoch-0004.safetensors"):
        assert (tmp_path / "whole" / file).read_bytes() == (tmp_path / "cut" / file).read_bytes()


def test_a_new_run_starts_from_an_ensemble(tmp_path):
    first = ranvier.train(None, noise(), "y", changes=SMALL, out=tmp_path)
    frozen = {"optimizer.learning_rate": 0, "epochs": 1}
    for rows in (600, 50):  # so few keep the statistics of the shops
        second = ranvier.train(None, noise()[:rows], init=tmp_path, changes=frozen)
        assert_allclose(second.predict(noise()), first.predict(noise()), atol=1e-6)
    with pytest.raises(ranvier.InputError, match="has 3 member"):
        ranvier.train(None, noise(), init=tmp_path, changes={"members": 2})


def test_arrays_can_have_members_and_chess_cannot(positions):
    X = np.random.default_rng(0).normal(size=(400, 3))
    model = ranvier.train("classifier", X, X[:, 0] > 0, valid=0.2, changes={"members": 2, "epochs": 20})
    assert (model.predict(X) == (X[:, 0] > 0)).mean() > 0.9 and "layer0@1.weights" in model.weights
    with pytest.raises(ranvier.InputError, match="`members` is for tables"):
        ranvier.train("chess768", positions, changes={"members": 2})


@pytest.mark.parametrize(
    ("rows", "members", "batch_size"), [(3000, 6, 64), (150_000, 4, 512), (700_000, 1, 2048)]
)
def test_effort_follows_the_size(rows, members, batch_size):
    recipe = prepared({"x": np.arange(rows) % 1001, "price": np.arange(rows) % 333}).recipe
    assert (recipe.members, recipe.batch_size) == (members, batch_size)


def test_a_wide_table_gets_fewer_ramps():
    columns = {f"x{at}": each for at, each in enumerate(np.random.default_rng(0).normal(size=(400, 500)))}
    assert prepared(columns | {"price": np.arange(500.0)}).recipe.input.bins == 4


@pytest.mark.parametrize("members", [1, 3])
def test_a_new_run_holds_out_the_rows_that_the_model_has_not_seen(tmp_path, caplog, members):
    rows, long = noise(), SMALL | {"members": members, "epochs": 40, "patience": None, "layers.0.units": 128}
    assert ranvier.train(None, rows, "y", changes=long, out=tmp_path).history[-1].loss < 0.7
    again = ranvier.train(None, rows[:0:-1], init=tmp_path, changes={"epochs": 1, "seed": 1})
    assert again.history[0].valid_loss > 0.9 and "are not chosen as" not in caplog.text
    ranvier.train(None, rows, init=tmp_path, valid=0.3, changes={"epochs": 1})
    assert "are not chosen as in the run that trained the model" in caplog.text
