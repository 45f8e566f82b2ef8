"""A new run that begins from a model or a checkpoint."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ranvier
from ranvier import InputError
from tests.export.networks import random_model
from tests.training.problems import DENSE, SPARSE, STREAMED_CHESS, dense_classes, sparse_numbers

X, Y = dense_classes()


def test_a_checkpoint_hands_on_lazy_moments_and_bias_correction(tmp_path):
    inputs, target = sparse_numbers()
    steady = {"shuffle": False, "layers.1": None, "optimizer.learning_rate": 0.01, "epochs": 1}
    steady["compensate_momentum"] = False  # a new run does not know how long each row has been idle
    whole = ranvier.train(SPARSE, inputs, target=target, changes=steady | {"epochs": 2})
    ranvier.train(SPARSE, inputs, target=target, changes=steady, out=tmp_path)
    second = ranvier.train(None, inputs, target=target, init=next((tmp_path / "checkpoints").iterdir()))
    for name, weights in whole.weights.items():
        assert_allclose(second.weights[name], weights, atol=1e-4)
    from_folder = ranvier.train(None, inputs, target=target, init=tmp_path)
    np.testing.assert_equal(dict(from_folder.weights), dict(second.weights))
    from_model = ranvier.train(None, inputs, target=target, init=tmp_path / "model.safetensors")
    assert not np.allclose(from_model.weights["layer0.bias"], whole.weights["layer0.bias"], atol=1e-4)


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        ({"checkpoints.every_epochs": 1}, {}, "come from the checkpoint of step 10"),
        ({}, {}, "has the same weights as the model, so the optimiser's moments start at zero"),
        (
            {"patience": None, "optimizer": ranvier.SGD(momentum=0)},
            {"optimizer": ranvier.Adam()},
            "no moments",
        ),
    ],
)
def test_a_folder_gives_only_the_moments_of_its_models_epoch(tmp_path, caplog, first, second, said):
    caplog.set_level("INFO")
    worsening = {"valid": X, "valid_target": (Y + 1) % 3}
    ranvier.train(DENSE, X, target=Y, **worsening, changes={"patience": 9} | first, out=tmp_path)
    ranvier.train(None, X, target=Y, init=tmp_path, changes=second)
    assert said in caplog.text


@pytest.mark.parametrize("flag", [{}, {"overwrite": True}, {"resume": True}])
def test_a_new_run_never_replaces_the_one_it_begins_from(tmp_path, flag):
    ranvier.train(DENSE, X, target=Y, out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.safetensors")}
    for init in (tmp_path / "checkpoints/..", *before):
        with pytest.raises(InputError, match="would delete it; choose another `out`"):
            ranvier.train(None, X, target=Y, init=init, out=tmp_path, **flag)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.safetensors")} == before


def test_warm_up_starts_again(tmp_path):
    first = ranvier.train(DENSE, X, target=Y, out=tmp_path)
    rate = ranvier.ConstantSchedule(start=1, warmup_steps=100)
    one_step = {"optimizer": ranvier.Adam(learning_rate=rate), "epochs": 1, "batch_size": len(X)}
    second = ranvier.train(
        None, X, target=Y, init=next((tmp_path / "checkpoints").iterdir()), changes=one_step
    )
    assert 0 < np.abs(second.weights["layer0.weights"] - first.weights["layer0.weights"]).max() < 0.02


def test_a_frozen_layer_stays(tmp_path):
    first = ranvier.train(DENSE, X, target=Y, out=tmp_path)
    second = ranvier.train(None, X, target=Y, init=tmp_path, changes={"layers.0.frozen": True})
    assert (second.weights["layer0.weights"] == first.weights["layer0.weights"]).all()
    assert second.history[0].loss < first.history[0].loss / 2


@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_the_factoriser_may_come_or_go(tmp_path, positions, before, after):
    first = ranvier.train(STREAMED_CHESS, positions, changes={"layers.0.factorize": before}, out=tmp_path)
    still = {"layers.0.factorize": after, "optimizer.learning_rate": 0, "epochs": 1}
    second = ranvier.train(None, positions, init=tmp_path, changes=still)
    assert len(second.weights["layer0.weights"]) == 20480 + 640 * after
    assert_allclose(second.predict(positions), first.predict(positions), atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer.clip_weights": 0.1}, "layer0.weights reaches .* beyond clip_weights"),
        ({"layers.0.units": 7}, r"layer0.weights has the shape \(10, 24\)"),
        ({"layers.0.bias": False}, "no tensor that matches layer0.bias"),
        ({"input.scale": 2}, "input.scale was 1.0"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(tmp_path, changes, message):
    ranvier.train(DENSE, X, target=Y, out=tmp_path)
    with pytest.raises(InputError, match=message):
        ranvier.train(None, X, target=Y, init=tmp_path, changes=changes)


def test_weights_that_lie_on_the_clip_are_accepted(tmp_path):
    ranvier.train(DENSE, X, target=Y, changes={"optimizer.clip_weights": 0.1}, out=tmp_path)
    ranvier.train(None, X, target=Y, init=tmp_path)


def test_a_resumed_run_keeps_its_precision_under_a_built_in_name(tmp_path):
    inputs = np.random.default_rng(0).normal(size=(50, 40))
    train = partial(ranvier.train, "regressor", inputs, inputs[:, 0], out=tmp_path)
    train(changes={"epochs": 1, "precision": "float32"})
    assert train(changes={"epochs": 2}, resume=True).recipe.precision == "float32"
    assert train(changes={"epochs": 3, "precision": "bf16"}, resume=True).recipe.precision == "bf16"


@pytest.mark.parametrize(("before", "now"), [(None, 1), (1, None), (1, 2), (1, 1)])
def test_shared_units_may_be_added_or_dropped(before, now, positions, tmp_path):
    model = random_model("chess-buckets", {"layers.0.units": 4, "layers.1.shared_units": before})
    model.save(tmp_path / "model")
    still = {"layers.1.shared_units": now, "optimizer.learning_rate": 0, "epochs": 1}
    tuned = ranvier.train(None, positions, init=tmp_path / "model", changes=still, device="reference")
    assert ("layer1.shared_bias" in tuned.weights) == bool(now)
    assert_allclose(tuned.predict(positions), model.predict(positions), atol=1e-3)


def test_weights_that_the_export_list_will_clip_are_told(positions, tmp_path, caplog):
    (model := random_model("chess768", {"layers.0.units": 4}, layer1=1.9)).save(tmp_path / "model")
    layout = [{"name": name, "type": "int8", "scale": 127} for name in model.weights]
    ranvier.train(
        None, positions, init=tmp_path / "model", changes={"export": layout, "epochs": 1}, device="reference"
    )
    beyond = np.count_nonzero(np.abs(model.weights["layer1.weights"]) > 1.01)
    assert f"{beyond} values of layer1.weights do not fit" in caplog.text and "layer0" not in caplog.text
