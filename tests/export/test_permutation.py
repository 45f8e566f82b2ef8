"""The order of units that makes zeros fall in groups of four."""

import itertools
import logging
import re

import numpy as np
import pytest

import ranvier
from ranvier import InputError
from ranvier.backends.engine import Hardware
from ranvier.data.preprocessor import NOTHING_FITTED
from ranvier.export.activations import compute_activations, find_dense_inputs, sample_evenly
from ranvier.export.architecture import prediction_plan
from ranvier.export.permutation import choose_order, measure_zero_groups, trace_wiring
from ranvier.plan.samples import Samples
from ranvier.preprocessing.transform import transform_inputs
from tests.export.networks import random_model, records_of

TABLE = {"name": "table", "type": "sparse", "units": 32, "activation": "crelu", "factorize": True}
PAIRS, OUTPUT = {"name": "pairs", "type": "pairwise"}, {"name": "output", "type": "dense", "units": 1}
STACKS = [
    {"name": "stacks", "type": "dense", "units": 24},
    {"name": "own", "type": "bucket"},
    {"name": "shared", "type": "dense", "units": 3, "inputs": ["pairs"]},
    {"type": "add", "inputs": ["own", "shared"]},
    {"type": "scale", "activation": "crelu"},
    OUTPUT,
]
SECOND_TABLE = [TABLE | {"name": "more", "inputs": ["input"]}, {"type": "add", "inputs": ["table", "more"]}]
TWO_ACTIVATIONS = [{"name": "squares", "type": "scale", "activation": "square"}]
TWO_ACTIVATIONS += [{"type": "concat", "inputs": ["table", "squares"]}]


def network(*layers, **changes):
    return random_model("chess-buckets", {"layers": list(layers), **changes})


@pytest.mark.parametrize(
    ("layers", "period"),
    [
        ([TABLE, OUTPUT], 32),
        ([TABLE, PAIRS, {"type": "dropout"}, {"type": "clamp", "high": 0.1}, OUTPUT], 16),
        ([TABLE, PAIRS, *STACKS], 16),
        ([TABLE, *SECOND_TABLE, PAIRS, OUTPUT], 16),
        ([TABLE, *TWO_ACTIVATIONS, OUTPUT], 32),
    ],
)
def test_any_order_leaves_the_scores_as_they_were(layers, period, positions):
    model = network(*layers)
    wiring = trace_wiring(prediction_plan(model.recipe))
    weights = wiring.permute(model.weights, np.random.default_rng(0).permutation(period))
    assert (wiring.period, np.array_equal(weights["table.bias"], model.weights["table.bias"])) == (
        period,
        False,
    )
    permuted, records = (
        ranvier.Model(model.recipe, weights, [], Hardware("reference")),
        Samples(records_of(positions)[:50]),
    )
    np.testing.assert_allclose(
        *(each._inference.predictor.outputs(records) for each in (permuted, model)), atol=1e-6
    )


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([TABLE, {"type": "maxout"}, OUTPUT], "a layer of another kind"),
        ([TABLE, {"type": "layer-norm"}, OUTPUT], "a layer of another kind"),
        ([TABLE, {"type": "bucket", "buckets": 2}, OUTPUT], "a layer of another kind"),
        ([TABLE, {"type": "slice", "stop": 30}, OUTPUT], "only within blocks of 2"),
        ([TABLE, {"type": "slice", "stop": 1}], "no dense layer"),
    ],
)
def test_a_network_that_does_not_allow_it_is_refused(layers, message):
    with pytest.raises(InputError, match=message):
        trace_wiring(prediction_plan(network(*layers).recipe))


def test_planted_groups_are_found():
    rng = np.random.default_rng(0)
    planted = np.repeat(rng.random((1001, 10)) < 0.4, 4, axis=1) | (rng.random((1001, 40)) < 0.2)
    zeros = planted[:, rng.permutation(40)]
    order = choose_order(zeros)
    assert sorted(order) == list(range(40))
    assert (
        measure_zero_groups(zeros[:, order]) == measure_zero_groups(planted) > 2 * measure_zero_groups(zeros)
    )


def test_no_swap_improves_the_order():
    rng = np.random.default_rng(0)
    zeros = rng.normal(size=(333, 4)) @ rng.normal(size=(4, 16)) < 0.5
    zeros = zeros[:, choose_order(zeros)]
    for pair in map(list, itertools.combinations(range(16), 2)):
        swapped = zeros.copy()
        swapped[:, pair] = zeros[:, pair[::-1]]
        assert measure_zero_groups(swapped) <= measure_zero_groups(zeros)


def test_the_integer_scores_stay_and_the_file_repeats(positions, tmp_path):
    model = random_model("chess-buckets", {"layers.0.units": 16}, layer1=1.9)
    reports = [
        model.export(tmp_path / name, "bullet", data=positions, changes={"permute": name != "plain"})
        for name in ("plain", "once", "again")
    ]
    assert reports[0] == reports[1]
    assert (
        (tmp_path / "plain").read_bytes()
        != (tmp_path / "once").read_bytes()
        == (tmp_path / "again").read_bytes()
    )


@pytest.mark.parametrize("input_scale", [None, 20])
def test_the_reported_shares_are_those_of_the_files(input_scale, positions, tmp_path, caplog):
    layout = [{"name": name} for name in ("table.weights", "table.bias", "output.bias")]
    plain = network(
        TABLE, PAIRS, OUTPUT, export=[*layout, {"name": "output.weights", "input_scale": input_scale}]
    )
    model = ranvier.Model(plain.recipe, plain.weights, [], Hardware("cpu"))
    with caplog.at_level(logging.INFO, "ranvier"):
        model.export(tmp_path / "net", "custom", data=positions, changes={"permute": True})
    plan, held_out = prediction_plan(model.recipe), Samples(records_of(positions)[1600:])
    shares = []
    for each in model, ranvier.import_model(tmp_path / "net", "custom", model.recipe):
        (values,) = compute_activations(
            plan, find_dense_inputs(plan)["output"], each.weights, held_out, Hardware("reference")
        )
        shares.append(100 * measure_zero_groups(np.floor(values * (input_scale or 1e30)) == 0))
    reported = re.search(r"On 400 samples.* from (.*)% to (.*)%", caplog.text)
    assert list(map(float, reported.groups())) == pytest.approx(shares, abs=0.1)
    assert shares[1] > shares[0] + 1


def test_it_needs_enough_positions(positions, tmp_path):
    model = random_model("chess768", {"layers.0.units": 8})
    (tmp_path / "few.bf").write_bytes(positions.read_bytes()[:3200])
    for data, message in (
        (None, "give some with `data`"),
        (tmp_path / "few.bf", "few.bf: .* 1,000 samples, not 100"),
    ):
        with pytest.raises(InputError, match=message):
            model.export(tmp_path / "net", "bullet", data=data, changes={"permute": True})


def test_samples_come_from_all_over_the_data():
    recipe = ranvier.Recipe(
        input=ranvier.DenseInput(features=1), layers=(ranvier.Dense(units=1),), loss=ranvier.SquaredError()
    )
    dataset = transform_inputs(recipe, NOTHING_FITTED, np.arange(100_000.0).reshape(-1, 1))
    rows = sample_evenly(dataset, 640).inputs[:, 0]
    assert len(set(rows)) == 640 and np.histogram(rows, 4, (0, 100_000))[0].min() > 140
