"""A layout that the user lists."""

import struct

import numpy as np
import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

import ranvier
from ranvier import InputError, StoredTensor
from ranvier.backends.engine import Hardware
from ranvier.data.preprocessor import Preprocessor, Standardized
from ranvier.export.custom import check_layout
from ranvier.export.layout import Packing
from ranvier.recipe import builtin, text
from tests.export.networks import random_model, with_weights
from tests.training.problems import SPARSE, sparse_numbers

LAYOUT = [
    {"name": "layer0.weights", "type": "int16", "scale": 255},
    {"name": "layer0.bias", "type": "int16", "scale": 255},
    {"name": "layer1.weights", "type": "int16", "scale": 64, "transpose": True},
    {"name": "layer1.bias", "type": "int16", "scale": 255 * 64, "align": 64},
]


@pytest.fixture(scope="module")
def model():
    return random_model("chess-buckets", {"layers.0.units": 8}, layer1=1.9)


def test_the_list_may_come_from_the_recipe_a_setting_or_a_file(model, tmp_path):
    expected = model.export(tmp_path / "bullet", "bullet")
    (tmp_path / "layout.toml").write_text(tomli_w.dumps({"export": LAYOUT}))
    listed = random_model("chess-buckets", {"layers.0.units": 8, "export": LAYOUT}, layer1=1.9)
    for each, given_settings in [
        (listed, {}),
        (model, {"export": [StoredTensor(**entry) for entry in LAYOUT]}),
        (model, {"layout": tmp_path / "layout.toml"}),
    ]:
        report = each.export(tmp_path / "custom", "custom", changes=given_settings)
        content = (tmp_path / "custom").read_bytes()
        assert content == (tmp_path / "bullet").read_bytes()[:123_168] + bytes(32)
        assert report.mean_difference == pytest.approx(expected.mean_difference, abs=0.5)
    imported = ranvier.import_model(tmp_path / "custom", "custom", listed.recipe, device="reference")
    assert imported.export(tmp_path / "again", "custom").max_difference < 1e-3
    assert (tmp_path / "again").read_bytes() == content


def test_every_key(tmp_path):
    layout = [
        StoredTensor(name="a.weights", type="int8", scale=2, transpose=True, start=1, pad_rows=3, align=8),
        StoredTensor(name="a.weights", type="float16", stop=1),
        StoredTensor(name="a.bias", type="int32", transpose=True, pad_rows=4),
    ]
    weights = {"a.weights": np.array([[1.5, 2, 3], [4, 5, -6.25]]), "a.bias": np.array([7, 8, 9])}
    content = Packing(layout, {"a.weights": (2, 3), "a.bias": (3,)}).pack(weights)
    assert content == struct.pack("<2bx2b3x2e4i", 4, 10, 6, -13, 1.5, 4, 7, 8, 9, 0)


KEYS = st.fixed_dictionaries(
    {
        "type": st.sampled_from(["int8", "int16", "int32", "float16", "float32"]),
        "scale": st.sampled_from([1, 2, 3]),
        "transpose": st.booleans(),
        "pad_rows": st.integers(1, 9),
        "align": st.integers(1, 9),
    }
)


@settings(max_examples=60)
@given(
    st.integers(1, 5), st.integers(2, 6), st.lists(KEYS, min_size=3, max_size=3), st.permutations(range(3))
)
def test_any_layout_reads_back(tmp_path_factory, inputs, units, keys, order):
    parts = [{"name": "a.weights", "stop": 1}, {"name": "a.weights", "start": 1}, {"name": "a.bias"}]
    weights = {"a.weights": np.arange(inputs * units).reshape(inputs, -1) - 9, "a.bias": np.arange(units)}
    layout = [StoredTensor(**parts[at], **keys[at]) for at in order]
    packing = Packing(layout, {name: each.shape for name, each in weights.items()})
    path = tmp_path_factory.getbasetemp() / "packed"
    path.write_bytes(packing.pack(weights))
    np.testing.assert_equal(packing.weights(path), weights)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (None, "needs a list of tensors.*layer0.weights, layer0.bias"),
        ([*LAYOUT[:2], {"name": "layer1.weights", "type": "int8", "scale": 0.1}, LAYOUT[3]], "would differ"),
        (LAYOUT[:3], "leaves out all or part of layer1.bias"),
        ([*LAYOUT, {"name": "layer1.weight"}], "did you mean 'layer1.weights'"),
        (
            [*LAYOUT, {"name": "layer1.bias", "stop": 9}],
            "units 0 to 9 are not a valid range within the 8 units",
        ),
        (
            [*LAYOUT, {"name": "layer1.weights", "stop_input": 17}],
            "inputs 0 to 17 are not a valid range within the 16 inputs",
        ),
        ([{"text": "a", "hex": "61"}, *LAYOUT], "entry 0 of the list must have either"),
        ([{"value": 1}, *LAYOUT], "a `value` with a `type`"),
        ([{"value": 256, "type": "uint8"}, *LAYOUT], "256 does not fit uint8"),
        ([{"value": 1.5, "type": "uint8"}, *LAYOUT], "export.0.value: expected"),
        ([{"hex": "0x1"}, *LAYOUT], "two digits for each byte"),
        ([{"text": "a", "aling": 4}, *LAYOUT], "in export.0; did you mean 'align'"),
        (["layer0.weights"], "export.0: expected `table`"),
        ([*LAYOUT, {"name": "layer1.bias", "typ": "int8"}], "did you mean 'type'"),
        ([*LAYOUT, {"name": "layer1.weights", "type": "int8", "scale": 100}], "does not fit int8"),
        ([*LAYOUT, {"name": "layer1.bias", "type": "float16", "scale": 1e9}], "does not fit float16"),
    ],
)
def test_a_bad_list_leaves_no_file(model, tmp_path, layout, message):
    with pytest.raises(InputError, match=message):
        model.export(tmp_path / "net", "custom", changes={"export": layout})
    assert not list(tmp_path.iterdir())


def test_an_accumulator_must_fit(model, tmp_path):
    with pytest.raises(InputError, match="an accumulator of layer0"):
        with_weights(model, {"layer0.weights": 9}).export(
            tmp_path / "x", "custom", changes={"export": LAYOUT}
        )


def test_a_recipes_list_is_checked_before_training(positions):
    with pytest.raises(InputError, match="export: the list leaves out"):
        ranvier.train("chess768", positions, changes={"export": LAYOUT[1:]})


HEADER = [{"text": "né", "align": 4}, {"type": "uint16", "value": [1, 768]}, {"hex": "0a FF"}]


def test_constants_may_lie_anywhere_and_are_checked_on_import(model, tmp_path):
    tensors = [*LAYOUT[:3], LAYOUT[3] | {"align": 1}]
    listed = random_model(
        "chess-buckets",
        {"layers.0.units": 8, "export": [*HEADER, *tensors, {"type": "int64", "value": -2}]},
        layer1=1.9,
    )
    assert text.from_toml(text.to_toml(listed.recipe)) == listed.recipe
    model.export(tmp_path / "plain", "custom", changes={"export": tensors})
    for _ in range(2):  # the second replaces the first
        listed.export(path := tmp_path / "net", "custom")
    content = b"n\xc3\xa9\0\1\0\0\3\n\xff" + (tmp_path / "plain").read_bytes() + struct.pack("<q", -2)
    assert path.read_bytes() == content
    ranvier.import_model(path, "custom", listed.recipe).export(tmp_path / "again", "custom")
    assert (tmp_path / "again").read_bytes() == content
    for at, message in (4, "byte 4: .* export.1 is 07000003, not 01000003"), (len(content) - 1, "export.7"):
        path.write_bytes(content[:at] + b"\7" + content[at + 1 :])
        with pytest.raises(InputError, match=message):
            ranvier.import_model(path, "custom", listed.recipe)


def test_runs_of_inputs_may_have_their_own_types():
    layout = [
        StoredTensor(name="a.weights", type="int8", start_input=1, transpose=True, input_scale=127),
        StoredTensor(name="a.weights", type="int16", stop_input=1),
    ]
    shapes, weights = {"a.weights": (3, 2)}, {"a.weights": np.array([[300, 2], [3, 4], [5, 6]])}
    assert Packing(layout, shapes).pack(weights) == struct.pack("<4b2h", 3, 5, 4, 6, 300, 2)
    assert (list(Packing(layout, shapes).left_out()), list(Packing(layout[:1], shapes).left_out())) == (
        [],
        ["a.weights"],
    )


STACKS = [
    {"name": "table", "type": "sparse", "units": 8, "activation": "crelu"},
    {"name": "stacks", "type": "dense", "units": 24},
    {"name": "own", "type": "bucket"},
    {"name": "shared", "type": "dense", "units": 3, "inputs": ["table"]},
    {"type": "add", "inputs": ["own", "shared"]},
    {"name": "output", "type": "dense", "units": 1},
]
FLOATS = [
    {"name": f"{layer}.{kind}"} for layer in ("table", "stacks", "output") for kind in ("weights", "bias")
]
FOLDED = {"layers": STACKS, "export": [*FLOATS, {"fold": "shared", "into": "stacks"}]}
SHARED = {"layers": [*STACKS[:3], STACKS[5]], "layers.1.shared_units": 3, "export": FLOATS}
INT8 = {"export.2.type": "int8", "export.2.scale": 64}


@pytest.mark.parametrize("changes", [FOLDED, SHARED])
def test_a_shared_layer_is_folded(changes, positions, tmp_path):
    model = random_model("chess768", changes)
    assert (
        model.export(tmp_path / "net", "custom", data=positions, changes={"permute": True}).max_difference
        < 1e-3
    )
    for recipe in (
        model.recipe,
        text.apply_changes(builtin.find("chess768"), SHARED | {"layers.1.shared_units": None}),
    ):
        imported = ranvier.import_model(tmp_path / "net", "custom", recipe)
        np.testing.assert_allclose(imported.predict(positions), model.predict(positions), atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers.3.activation": "relu"}, "cannot fold shared into stacks"),
        ({"layers.4.type": "multiply"}, "cannot fold shared into stacks"),
        ({"layers.3.inputs": ["own"]}, "cannot fold shared into stacks"),
        ({"export.6.fold": "stacks", "export.6.into": "shared"}, "cannot fold stacks into shared"),
        ({"export.6.fold": "shard"}, "did you mean 'shared'"),
        ({"layers.1.bias": False}, "no bias to hold"),
        ({"export.0.name": "shared.bias"}, "cannot be listed too"),
        ({"export.0": {"fold": "shared", "into": "stacks"}}, "folds a layer twice"),
        ({"quantize": True}, "give stacks `shared_units`"),
        (INT8, "fits int8 only within ±1.984"),
    ],
)
def test_a_fold_that_could_go_wrong_is_refused_before_training(changes, message):
    recipe = text.apply_changes(builtin.find("chess768"), FOLDED | changes)
    with pytest.raises(InputError, match=message):
        check_layout(recipe, recipe.export)


def test_a_fold_into_int8_passes_with_clips_that_fit():
    recipe = text.apply_changes(builtin.find("chess768"), FOLDED | INT8 | {"optimizer.clip_weights": 0.99})
    assert check_layout(recipe, recipe.export).size == 4 * (769 * 8 + 24 + 4) + 16 * 24


@pytest.mark.parametrize(
    ("format", "own"), [("bullet", {}), ("bullet", {"qa": 181}), ("custom", {"export": LAYOUT})]
)
def test_an_import_rounds_as_its_file_does(model, tmp_path, format, own):
    model.export(tmp_path / "net", format, changes=own)
    changes = {"layers.0.units": 8, "quantize": True, **own}
    imported = ranvier.import_model(tmp_path / "net", format, "chess-buckets", changes=changes)
    assert imported.recipe.quantize and imported.recipe.export[0].scale == own.get("qa", 255)
    imported.export(tmp_path / "again", format, changes=own)
    assert (tmp_path / "again").read_bytes() == (tmp_path / "net").read_bytes()


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        ("squared-error", Standardized(mean=3e5, deviation=1e4)),
        ("poisson", Standardized(mean=0, deviation=200)),
    ],
)
def test_the_file_predicts_in_the_targets_units(loss, target, tmp_path):
    layers = [ranvier.Dense(units=4, activation="relu"), ranvier.Dense(units=1)]
    plain = random_model("regressor", {"input.features": 3, "layers": layers, "loss.type": loss}, spread=1)
    model = ranvier.Model(plain.recipe, plain.weights, [], Hardware("reference"), Preprocessor(target=target))
    inputs, layout = np.random.default_rng(0).normal(size=(20, 3)), [{"name": name} for name in model.weights]
    report = model.export(tmp_path / "net", "custom", data=inputs, changes={"export": layout})
    imported = ranvier.import_model(
        tmp_path / "net", "custom", model.recipe, changes={"export": layout}, device="reference"
    )
    np.testing.assert_allclose(imported.predict(inputs), model.predict(inputs), rtol=1e-5)
    assert report.max_difference < 0.1


def test_a_network_that_is_not_for_chess(tmp_path):
    inputs, target = sparse_numbers()
    model = ranvier.train(SPARSE, inputs, target=target, device="reference")
    halves = {"export": [{"name": name, "type": "float16"} for name in model.weights]}
    with pytest.raises(InputError, match="give some with `data`"):
        model.export(tmp_path / "net", "custom", changes=halves)
    assert 0 < model.export(tmp_path / "net", "custom", data=inputs, changes=halves).max_difference < 0.01
