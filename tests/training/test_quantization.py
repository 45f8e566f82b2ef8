"""Training within an export's layout: limits, shared layers and rounding."""

import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import ranvier
from ranvier.backends.cpu import codegen
from ranvier.backends.engine import Hardware, Learner, transform_weights
from ranvier.backends.reference.executor import decode
from ranvier.export.limits import quantisation_limits
from ranvier.export.stockfish import NETWORKS
from ranvier.models import tensor_file
from ranvier.preprocessing.shapes import feature_set
from ranvier.recipe import builtin, text
from ranvier.recipe.quantization import find_grids
from ranvier.report.weights import weight_ranges
from tests.backends.cases import assert_same_bytes, network, plan_of, predicted, random_samples, trained
from tests.backends.quantized import QUANTIZED, rounded, stacks, stored
from tests.export.networks import random_model
from tests.surface.saved_runs import KEPT

DEMO = "demo/positions.bf"
SHORT = {"layers.0.units": 8, "epochs": 1, "batch_size": 500, "samples_per_epoch": 2000}
REFERENCE = Hardware("reference")


def straight_through(result, value):
    return value + (result - value).detach()


def test_gradients_pass_straight_through_the_rounding_to_both_parts_of_a_layer():
    recipe = replace(QUANTIZED["rounded-stacks"], optimizer=ranvier.SGD(learning_rate=1))
    samples = random_samples(recipe, recipe.batch_size)
    with closing(Learner(plan_of(recipe), 0, REFERENCE)) as learner:
        generator = np.random.default_rng(0)
        before = {name: generator.normal(0, 0.3, each.shape) for name, each in learner.weights().items()}
        learner.set_weights(before)
        learner.train(samples, np.arange(len(samples)), np.zeros(1), 1)
        after = learner.weights()

    given = {name: torch.tensor(each, requires_grad=True) for name, each in before.items()}

    def nearest(tensor, scale):
        return straight_through((tensor * scale).round() / scale, tensor)

    lists = [decode(feature_set(recipe.input), record) for record in samples.inputs]
    table, bias = nearest(given["table.weights"], 8), nearest(given["table.bias"], 8)
    # A rounded sum often lies on an end of the range, where Ranvier's gradient is zero.
    sums = torch.stack([table[torch.tensor(each)].sum(0) + bias for each in lists])
    clipped = torch.nn.functional.hardtanh(sums, 0, 1)
    products = (clipped[..., :2] * clipped[..., 2:]).flatten(1)
    products = straight_through((products * 8).floor() / 8, products)
    weights = nearest(given["first.weights"] + given["first.shared_weights"].tile(8), 8)
    wide = products @ weights + nearest(given["first.bias"] + given["first.shared_bias"].tile(8), 64)
    hidden = wide.reshape(-1, 8, 5)[range(len(lists)), [(len(each) - 2) // 4 for each in lists]].tanh()
    outputs = hidden @ given["output.weights"] + given["output.bias"]
    score, result = torch.tensor(samples.targets, dtype=torch.float64).T
    (outputs[:, 0].sigmoid() - 0.75 * result - 0.25 * (score / 400).sigmoid()).square().mean().backward()

    np.testing.assert_allclose(predicted(recipe, before, samples, REFERENCE), outputs.detach(), atol=1e-12)
    for name, tensor in given.items():
        assert tensor.grad.any(), name
        np.testing.assert_allclose(before[name] - after[name], tensor.grad, atol=1e-12, err_msg=name)


def test_stacks_start_alike_and_their_shared_layer_at_zero():
    with closing(Learner(plan_of(stacks(8, 5, 5)), 0, REFERENCE)) as learner:
        weights = learner.weights()
    assert not weights["first.shared_weights"].any()
    assert np.ptp(weights["first.weights"]) > 0
    np.testing.assert_array_equal(weights["first.weights"], np.tile(weights["first.weights"][:, :5], 8))


def test_the_sum_of_a_shared_layer_fits_its_type_and_uses_all_of_its_range():
    recipe = QUANTIZED["shared-limited"]
    weights = trained(recipe, random_samples(recipe, 900), Hardware())[2]
    folded = transform_weights(plan_of(recipe, training=False), weights)
    assert "first.shared_weights" not in folded
    assert np.abs(weights["first.shared_weights"]).max() > 1 / 4096
    assert np.abs(folded["first.weights"] * 4096).max() == pytest.approx(127, abs=1e-3)


def test_weights_start_within_their_types():
    with closing(Learner(plan_of(QUANTIZED["limits-by-row"]), 0, Hardware())) as learner:
        table = learner.state()["table.weights"]
    assert np.abs(table[40:] * 512).max() == 127 < np.abs(table[:40] * 512).max()


def test_token_passing_gives_weights_that_fit():
    recipe = rounded(QUANTIZED["limits-by-row"], stored("output", 1024), quantize=False)
    recipe = replace(recipe, workers=ranvier.Workers(mode="token-passing"))
    with closing(Learner(plan_of(recipe), 0, Hardware())) as learner:
        learner.set_weights({name: np.ones_like(each) for name, each in learner.weights().items()})
        assert learner.weights()["output.weights"].max() == 127 / 1024


def test_factorised_rows_of_a_narrower_type_are_refused():
    parts = stored("table", 8, stop_input=768), stored("table", 8, type="int16", start_input=768)[:1]
    with pytest.raises(ranvier.InputError, match=r"factorised rows of table\.weights in a narrower type"):
        plan_of(rounded(QUANTIZED["rounded-factorized"], *parts))


def test_each_run_of_rows_has_the_limit_of_its_own_type():
    recipe = QUANTIZED["limits-by-row"]
    table = trained(recipe, random_samples(recipe, 900), Hardware())[2]["table.weights"]
    assert np.abs(table[40:] * 512).max() == 127
    assert np.abs(table[:40] * 512).max() > 200


@pytest.mark.parametrize(
    ("units", "factorize", "reach"), [(64, False, 0.3), (77, True, 100), (200, True, 0.3)]
)
def test_a_table_that_is_read_as_int16_gives_the_bytes_of_float32(units, factorize, reach, monkeypatch):
    """With the larger reach, the sums pass the range of int16."""
    table = ranvier.Sparse(name="table", units=units, factorize=factorize, initial_range=reach)
    layers = table, ranvier.Scale(factor=0.2 / reach, activation="tanh"), ranvier.Dense(units=1)
    recipe = network(ranvier.chess.KingBuckets(buckets=(0, 1) * 32), *layers, loss=ranvier.ScoreResult())
    recipe = rounded(recipe, stored("table", 256, type="int16"))
    samples = random_samples(recipe, 100)
    plan = plan_of(recipe)
    assert codegen.find_int16_scale(plan.parameters[0], plan) == 256
    as_int16 = trained(recipe, samples, Hardware())
    monkeypatch.setattr(codegen, "find_int16_scale", lambda table, plan: None)
    assert_same_bytes(as_int16, trained(recipe, samples, Hardware()))


@pytest.mark.parametrize(
    ("recipe", "format", "changes"),
    [("chess-buckets", "bullet", {"layers.0.units": 16}), ("ethereal", "ethereal", {"layers.0.units": 32})],
)
def test_one_setting_makes_predictions_those_of_the_engine(recipe, format, changes, tmp_path):
    changes |= {"epochs": 1, "batch_size": 500, "samples_per_epoch": 20_000}
    plain = ranvier.train(recipe, DEMO, changes=changes)
    ranvier.train(recipe, DEMO, changes=changes | {"quantize": True}, out=tmp_path / "run")
    rounding = ranvier.load(tmp_path / "run")
    # The engine's last division drops less than one unit, and bullet's first one less than 400 / 255 / 64.
    assert rounding.export(tmp_path / "rounding", format).max_difference < 1.025
    assert plain.export(tmp_path / "plain", format).max_difference > 1.5


def test_a_rounding_run_resumes_to_the_same_bytes(tmp_path):
    changes = {"layers.0.units": 8, "batch_size": 500, "samples_per_epoch": 2000, "quantize": True}
    changes["optimizer.learning_rate"] = 0.01
    whole = ranvier.train("chess768", DEMO, changes=changes | {"epochs": 2})
    ranvier.train("chess768", DEMO, changes=changes | {"epochs": 1}, out=tmp_path)
    resumed = ranvier.train("chess768", DEMO, changes=changes | {"epochs": 2}, out=tmp_path, resume=True)
    for name, tensor in whole.weights.items():
        assert tensor.tobytes() == resumed.weights[name].tobytes()


def test_rounding_that_the_export_could_not_follow_is_refused():
    X = np.random.default_rng(0).normal(1000, 1, (64, 3))
    changes = {"layers": [{"type": "dense", "name": "only"}], "quantize": True, "epochs": 1}
    with pytest.raises(ranvier.InputError, match="no built-in format supports this network"):
        ranvier.train("regressor", X, X[:, 0] - 1000, changes=changes)
    with pytest.raises(ranvier.InputError, match="the inputs are standardised"):
        ranvier.train("regressor", X, X[:, 0] - 1000, changes=changes | {"export": stored("only", 64)})
    parts = *stored("only", 64, stop_input=1), stored("only", 32, start_input=1)[0]
    with pytest.raises(ranvier.InputError, match="its parts differ in `scale`"):
        ranvier.train("regressor", X - 1000, X[:, 0] - 1000, changes=changes | {"export": parts})


def test_stockfish_18_keeps_its_threats_within_int8_without_rounding():
    recipe = builtin.find("stockfish-18")
    stored = [slot.entry for slot in NETWORKS["stockfish-18"].make_packing(recipe, b"").slots]
    rows = plan_of(recipe, training=False).parameters[0].rows
    for name, grid in find_grids(replace(recipe, export=tuple(stored))).items():
        own, plain = find_grids(recipe)[name], find_grids(replace(recipe, quantize=False))[name]
        assert (own.scale, own.input_scale) == (grid.scale, grid.input_scale)
        np.testing.assert_array_equal(plain.limit_rows(rows), grid.limit_rows(rows))


def test_a_rounded_model_is_exported_and_imported_with_its_own_multipliers(tmp_path, caplog):
    settings = {"export": "bullet", "export_settings": {"qa": 181, "qb": 32}}
    changes = SHORT | {"quantize": True, "checkpoints": settings}
    first = ranvier.train("chess768", DEMO, changes=changes)
    first.save(tmp_path / "first")
    model = ranvier.train("chess768", DEMO, changes=SHORT | {"quantize": True}, init=tmp_path / "first")
    assert model.recipe.export == first.recipe.export
    reset = ranvier.train(None, DEMO, changes={"export": None, "checkpoints": None}, init=tmp_path / "first")
    assert reset.recipe.export[0].scale == 255
    assert model.export(tmp_path / "own", "bullet").max_difference < 1.1
    model.export(tmp_path / "given", "bullet", changes={"qa": 181, "qb": 32})
    assert (tmp_path / "own").read_bytes() == (tmp_path / "given").read_bytes()
    imported = ranvier.import_model(tmp_path / "own", "bullet", model.recipe)
    np.testing.assert_allclose(imported.predict(DEMO), model.predict(DEMO), atol=1e-3)
    assert "warning" not in caplog.text

    model.export(tmp_path / "other", "bullet", changes={"qa": 255})
    assert "rounds layer0.weights at the scale 181, but this file uses the scale 255" in caplog.text
    other = ranvier.import_model(tmp_path / "other", "bullet", model.recipe, changes={"qa": 255})
    other.export(tmp_path / "again", "bullet")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "other").read_bytes()


def test_an_ethereal_import_rounds_at_its_gain(tmp_path):
    changes = {"layers.0.units": 32, "gain": 8}
    model = ranvier.train("ethereal", DEMO, changes=SHORT | {"layers.0.units": 32})
    model.export(tmp_path / "first", "ethereal", changes={"gain": 8})
    imported = ranvier.import_model(tmp_path / "first", "ethereal", changes=changes | {"quantize": True})
    assert imported.export(tmp_path / "second", "ethereal").max_difference < 1.025
    assert (tmp_path / "second").read_bytes() == (tmp_path / "first").read_bytes()


@pytest.mark.parametrize(
    ("changes", "format"),
    [({}, "chess-layers"), ({"input.threats": True}, "chess-layers"), ({"export.2.type": "int16"}, "custom")],
)
def test_a_list_has_the_name_of_the_format_that_writes_it(changes, format):
    assert quantisation_limits(text.apply_changes(builtin.find("chess-layers"), changes))[0] == format


def test_a_list_that_differs_from_the_built_in_formats_is_custom():
    layout = *stored("layer0", 64), *stored("layer1", 64)
    assert quantisation_limits(replace(builtin.find("chess768"), export=layout))[0] == "custom"


def test_another_width_is_named_as_the_cause_when_layers_are_shared(tmp_path):
    ranvier.train("chess-layers", DEMO, changes=SHORT).save(tmp_path / "model")
    with pytest.raises(ranvier.InputError, match=r"table\.weights"):
        ranvier.train(None, DEMO, changes={"layers.0.units": 16}, init=tmp_path / "model")


def test_the_factoriser_has_the_limit_of_the_pieces_and_not_of_the_threats():
    recipe = text.apply_changes(builtin.find("stockfish-19"), {"layers.0.units": 8})
    table = plan_of(recipe).parameters[0]
    limits = np.rint(256 * table.grid.limit_rows(table.rows))
    assert limits[[0, 22527, 22528, -table.virtual_rows - 1]].tolist() == [32767, 32767, 127, 127]
    assert (limits[-table.virtual_rows :] == 32767).all()


@pytest.mark.parametrize("optimizer", [{}, {"optimizer.averaging": 0.1}, {"optimizer.lookahead": 0.5}])
@pytest.mark.parametrize("has_init", [False, True])
def test_weights_that_start_beyond_their_type_fit_even_if_they_are_never_used(has_init, optimizer, tmp_path):
    wide = SHORT | {"layers.0.initial_range": 0.3}
    ranvier.train("chess768", DEMO, changes=wide).save(tmp_path / "wide")
    changes = wide | optimizer | {"export": (*stored("layer0", 1000), *stored("layer1", 64))}
    model = ranvier.train("chess768", DEMO, changes=changes, init=tmp_path / "wide" if has_init else None)
    assert np.abs(model.weights["layer0.weights"]).max() == pytest.approx(0.127, abs=1e-6)


@pytest.mark.parametrize("changes", [{}, {"layers.2.units": 64}, {"layers.3.buckets": 4}])
def test_shared_units_that_are_not_those_of_one_bucket_get_a_warning(changes, caplog):
    ranvier.train(
        "chess-layers", DEMO, changes=SHORT | changes | {"samples_per_epoch": 8}, device="reference"
    )
    assert ("first has `shared_units` = 16, but each of its" in caplog.text) == bool(changes)


def test_a_run_of_the_first_release_is_told_that_its_list_now_limits_it(tmp_path, caplog, monkeypatch):
    run = shutil.copytree(KEPT / "1-chess", tmp_path / "run")
    (path,) = (run / "checkpoints").iterdir()
    header, tensors = tensor_file.read(path)
    header.recipe["export"] = text.plain((*stored("layer0", 12700), *stored("layer1", 64)))
    tensor_file.write(path, header, tensors)
    monkeypatch.setattr(tensor_file, "check_checksum", lambda *_: None)  # format 1 has one in its header too
    model = ranvier.train(None, run / "data", out=run, resume=True, changes={"max_samples": None})
    assert "values of layer0.weights do not fit their type" in caplog.text
    assert np.abs(model.weights["layer0.weights"]).max() == pytest.approx(0.01, abs=1e-6)


@pytest.mark.parametrize("name", ["stockfish-18", "stockfish-19"])
def test_the_report_holds_only_the_threats_to_their_limit(name):
    model = random_model(name, {"layers.0.units": 4})
    weights = {name: np.zeros_like(each) for name, each in model.weights.items()}
    weights["table.weights"][[0, 22528]] = [[3], [0.25]]
    page = weight_ranges(ranvier.Model(model.recipe, weights, [], Hardware()))
    assert "over the limit" not in page and "50.4%" in page and f"--format {name}" in page


def test_a_misspelt_export_setting_is_named_when_the_run_rounds(tmp_path):
    changes = SHORT | {"quantize": True, "checkpoints": {"export": "bullet", "export_settings": {"qq": 1}}}
    with pytest.raises(ranvier.InputError, match=r"checkpoints\.export_settings"):
        ranvier.train("chess768", DEMO, changes=changes, out=tmp_path)


def test_the_check_of_a_custom_file_does_not_round_it_back_to_the_models_scale(tmp_path):
    model = ranvier.train("chess768", DEMO, changes=SHORT | {"quantize": True})
    assert model.export(tmp_path / "own", "custom").max_difference < 0.001
    layout = *stored("layer0", 256, type="int16"), *model.recipe.export[2:]
    assert model.export(tmp_path / "other", "custom", changes={"export": layout}).max_difference > 0.01
