"""Recipes as TOML, and changes to single values."""

import contextlib
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ranvier
from ranvier import InputError
from ranvier.recipe import builtin, text
from ranvier.recipe.section import suggest_word

CHESS = builtin.find("chess768")

shares = st.floats(0, 0.99)
schedules = st.one_of(
    shares,
    st.builds(ranvier.CosineSchedule, start=shares, end=shares, epochs=st.none() | st.floats(0.1, 100)),
    st.builds(ranvier.StepSchedule, start=shares, every_epochs=st.floats(0.1, 100), factor=shares),
)
layers = st.one_of(
    st.builds(ranvier.Dense, units=st.none() | st.integers(1, 2**20), bias=st.booleans()),
    st.builds(ranvier.Sparse, activation=st.sampled_from(["relu", "screlu"]), name=st.none() | st.just("a")),
    st.builds(ranvier.Dropout, rate=schedules),
)
recipes = st.builds(
    ranvier.Recipe,
    input=st.sampled_from(
        [ranvier.chess.Chess768(), ranvier.DenseInput(scale=1 / 255), ranvier.SparseInput()]
    ),
    layers=st.lists(layers, min_size=1, max_size=4).map(tuple),
    loss=st.builds(ranvier.ScoreResult, result_weight=schedules),
    optimizer=st.builds(ranvier.Adam, learning_rate=schedules) | st.builds(ranvier.SGD, momentum=shares),
    seed=st.integers(0, 2**32 - 1),
)
words = ["layers", "0", "1", "-1", "²", "units", "optimizer", "type", "loss", "input", "activation", ""]
keys = st.lists(st.sampled_from(words), min_size=1, max_size=4).map(".".join)
values = st.text(max_size=8) | st.sampled_from(
    [
        "none",
        "true",
        "1",
        "nan",
        "1e999",
        "[]",
        "{}",
        "[[1]]",
        "{type=[]}",
        "{type='sgd'}",
        "2026-01-01",
        "12:00:00",
    ]
)


@given(recipes)
def test_a_recipe_survives_toml(recipe):
    assert text.from_toml(text.to_toml(recipe)) == recipe


@given(keys, values)
def test_any_assignment_gives_a_sound_recipe_or_an_input_error(key, value):
    with contextlib.suppress(InputError):
        apply_changes = text.apply_changes(CHESS, dict([text.parse_assignment(f"{key}={value}")]))
        assert text.from_toml(text.to_toml(apply_changes)) == apply_changes


def test_a_number_may_begin_with_its_point():
    values = [text.parse_assignment(f"key={each}")[1] for each in (".001", "-.5e1", ".", ".5.toml")]
    assert values == [0.001, -5, ".", ".5.toml"]


@given(st.integers(0, len(builtin.toml("chess768"))), st.integers(0, 20), st.text(max_size=4))
def test_any_edit_gives_a_recipe_or_an_input_error(start, removed, inserted):
    toml = builtin.toml("chess768")
    with contextlib.suppress(InputError):
        text.from_toml(toml[:start] + inserted + toml[start + removed :])


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("epoch=3", "unknown key 'epoch'; did you mean 'epochs'?"),
        ("layers.0.unit=3", "unknown key 'unit' in layers.0; did you mean 'units'?"),
        ("learning_rate=0.1", "unknown key 'learning_rate'; did you mean 'optimizer.learning_rate'?"),
        ("scale=300", "did you mean 'loss.scale'?"),
        ("optimizer.epochs=3", "unknown key 'epochs' in optimizer; 'epochs' belongs to the top level"),
        ("lr=0.1", "did you mean 'optimizer.learning_rate'?"),
        ("layers.0.lr=0.1", "did you mean 'layers.0.optimizer.learning_rate'?"),
        ("n_epochs=3", "did you mean 'epochs'?"),
        ("validation_fraction=0.1", "did you mean 'valid_fraction'?"),
        ("units=3", "did you mean 'layers.0.units' or 'layers.1.units'?"),
        ("dropout=0.1", "dropout is a layer of its own"),
        ("threads=1", "pass it as `threads`"),
        ("momentum=0.9", "optimizer has 'momentum' only if its type is sgd, rmsprop"),
        ("optimizer.momentum=0.9", "'momentum' needs the type sgd, rmsprop"),
        ("input.target=price", "'target' needs the type table, but the type here is chess768"),
        ("target=price", "input has 'target' only if its type is table"),
        ('input={type="chess768", colour=1}', "the choices are pawn_pairs, threats"),
        ('loss={type="squared-error", colour=1}', "it has no keys to set"),
        ("min_samples=3", "the choices are batch_size,"),
        ("warmup_steps=3", "the choices are batch_size,"),
        ("optimizer.rate=3", "the choices are average_every,"),
        ("layers.1.input=layer0", "did you mean 'inputs'?"),
        ("optimizer.type=adamw", "did you mean 'adam'?"),
        ("layers.2.units=3", "expected a position from 0 to 1"),
        ("layers.².units=3", "expected a position from 0 to 1"),
        ("batch_size=0", "batch_size: expected `int` >= 1"),
        ("optimizer.learning_rate=nan", "optimizer.learning_rate"),
        ("loss=none", "`loss` is missing"),
        ("epochs", "expected KEY=VALUE"),
        ("epochs=3\nseed=4", "one value"),
    ],
)
def test_a_mistake_is_named(assignment, message):
    with pytest.raises(InputError, match=re.escape(message)):
        text.apply_changes(CHESS, dict([text.parse_assignment(assignment)]))


def test_changes_take_objects_numpy_numbers_and_none():
    changes = {"layers.0.units": np.int64(8), "optimizer": ranvier.SGD(), "batch_size": None}
    recipe = text.apply_changes(
        CHESS, changes | {"optimizer.learning_rate": ranvier.CosineSchedule(start=0.1)}
    )
    assert (recipe.layers[0].units, recipe.batch_size) == (8, 200)
    assert recipe.optimizer == ranvier.SGD(learning_rate=ranvier.CosineSchedule(start=0.1))


def test_a_change_reaches_into_a_table_just_given_without_altering_it():
    layers = (ranvier.Sparse(units=4), ranvier.Dense())
    assert text.apply_changes(CHESS, {"layers": layers, "layers.0.units": 6}).layers[0].units == 6


def test_a_recipe_made_in_python_is_checked():
    with pytest.raises(InputError, match=r"layers\.0\.units"):
        builtin.find(ranvier.Recipe(input=CHESS.input, layers=[ranvier.Sparse(units=-1)], loss=CHESS.loss))


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text(builtin.toml("chess768"), encoding="utf-8-sig", newline="\r\n")
    assert builtin.find(path) == builtin.find(str(path)) == CHESS


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean 'chess768'"):
        builtin.find("chess")


@pytest.mark.parametrize(
    ("word", "known", "expected"),
    [
        ("Sale Price", ["sale_price", "sale_prices"], "did you mean 'sale_price'?"),
        ("pirce", ["price", "prince"], "did you mean 'price'?"),
        ("gelu", ["relu", "tanh"], "the choices are relu, tanh"),
        ("layer3", ["layer1", "layer2"], "the choices are layer1, layer2"),
        ("any", [], "there are none to choose from"),
        ("other", [f"x{number}" for number in range(1000)], "and 990 more"),
    ],
)
def test_only_a_slip_is_corrected(word, known, expected):
    assert suggest_word(word, iter(known)).endswith(expected)


def test_a_key_finds_a_table_that_the_file_leaves_out():
    toml = builtin.toml("chess768").partition("optimizer =")[0] + "learning_rate = 0.1"
    with pytest.raises(InputError, match=r"did you mean 'optimizer\.learning_rate'"):
        text.from_toml(toml)


def test_another_type_keeps_the_keys_that_it_shares():
    expected = ranvier.SGD(learning_rate=0.001, weight_decay=0.01, clip_weights=1.98)
    assert text.apply_changes(CHESS, {"optimizer.type": "sgd"}).optimizer == expected


def test_a_character_that_cannot_be_seen_is_shown():
    with pytest.raises(InputError, match=r"line 2.*\\xa03"):
        text.from_toml("seed = 1\nepochs =\N{NO-BREAK SPACE}3")
