"""The recipe and the format `chess-layers`, and the C example that reads its files."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ranvier
from ranvier import InputError
from ranvier.export import chess_layers
from ranvier.plan.samples import Samples
from ranvier.recipe import builtin, text
from tests.export.networks import fen, random_model, records_of

NARROW = {"layers.0.units": 24}
THREATS = {"input.threats": True}
TABLE, *OTHERS = text.to_data(builtin.find("chess-layers"))["export"]
INT8_THREATS = THREATS | {
    "export": [TABLE | {"stop_input": 7680}, TABLE | {"start_input": 7680, "type": "int8"}, *OTHERS]
}


def make_model(changes):
    return random_model("chess-layers", NARROW | changes, table=0.12, first=0.9, second=0.5, output=1)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("changes", "options"), [({}, []), (THREATS, ["-DTHREATS=int16_t"]), (INT8_THREATS, ["-DTHREATS=int8_t"])]
)
def test_the_c_example_gives_our_numbers(changes, options, positions, tmp_path):
    model, records = make_model(changes), records_of(positions)[::4]
    model.export(path := tmp_path / "net.bin", "chess-layers")
    source = Path(__file__).parents[2] / "examples/evaluate_layers.c"
    options = [*options, "-DUNITS=24", "-std=c99", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", *options, "-o", tmp_path / "evaluate", source], check=True)
    fens = "".join(fen(record, row % 2) + "\n" for row, record in enumerate(records))
    scores = np.array(
        subprocess.check_output([tmp_path / "evaluate", path], input=fens, text=True).split(), float
    )
    assert scores.std() > 100
    np.testing.assert_allclose(scores, chess_layers.evaluate(path, model.recipe, Samples(records)), atol=0.01)


@pytest.mark.parametrize(
    "changes",
    [
        INT8_THREATS,
        {"input": {"type": "chess768", "pawn_pairs": True}, "layers.0.factorize": False},
        {"layers.2.units": 64, "layers.2.shared_units": 8, "layers.4.activation": "crelu"},
    ],
)
def test_a_trained_network_fits_and_comes_back_byte_for_byte(changes, positions, tmp_path):
    # These steps would soon take weights beyond int8.
    changes = NARROW | changes | {"epochs": 3, "batch_size": 250, "optimizer.learning_rate": 0.1}
    model = ranvier.train("chess-layers", positions, changes=changes)
    assert model.export(tmp_path / "net", "chess-layers").max_difference < 0.01
    imported = ranvier.import_model(tmp_path / "net", "chess-layers", changes=changes)
    np.testing.assert_allclose(imported.predict(positions), model.predict(positions), atol=0.01)
    content = (tmp_path / "net").read_bytes()
    imported.export(tmp_path / "net", "chess-layers")
    is_same = (tmp_path / "net").read_bytes() == content
    assert is_same


def test_the_check_sees_the_rounding_that_training_did_not(tmp_path):
    model = make_model({"quantize": False})
    assert 0.1 < model.export(tmp_path / "net", "chess-layers").mean_difference < 20
    with pytest.raises(InputError, match="quantize = true"):
        model.export(tmp_path / "net", "chess-layers", changes={"tolerance": 0.1})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers.1": {"type": "maxout"}}, "layers.1 differs"),
        ({"layers.0.activation": "screlu"}, "its activation is not crelu"),
        ({"export": None, "quantize": False}, "the `export` list lacks"),
        ({"export.1.scale": 256}, "table.weights as int16 at the scale 255"),
        ({"export.4.type": "float16"}, "second.weights as float16"),
        ({"export.2.input_scale": 127}, "must be 255 × 255 divided by a power of two"),
    ],
)
def test_what_the_engine_cannot_compute_is_refused(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        make_model(changes).export(tmp_path / "net", "chess-layers")
    assert not list(tmp_path.iterdir())
