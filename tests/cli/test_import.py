"""From an engine's file to a second stage of training."""

import gzip
import json
import pickle
import zipfile
from pathlib import Path

import pytest

from ranvier.storage import tensor_file
from tests.export.networks import random_model


def test_an_imported_network_trains_on_from_its_loss(command, positions):
    model = random_model("chess768", {"layers.0.units": 16})
    model.export("net.bin", "bullet", changes={"qa": 181})
    refused = command("import", "net.bin", "model", "--format", "bullet")
    assert (refused.status, "--set layers.0.units=16 would fit" in refused.stderr) == (2, True)
    assert not Path("model").exists()

    changes = "--set", "layers.0.units=16", "--set", "qa=181"
    assert command("import", "net.bin", "model", "--format", "bullet", *changes).status == 0
    assert command("train", positions, "--init", "model", "--epochs", "1", "--out", "run").status == 0
    loss = json.loads(Path("run/history.jsonl").read_text())["loss"]
    assert loss == pytest.approx(model.evaluate(positions)["loss"], rel=1e-2)


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("stockfish", "did you mean 'stockfish-15'"),
        ("custom", "give its --recipe"),
        ("ethereal", "No such file"),
    ],
)
def test_bad_usage(command, format, message):
    result = command("import", "missing.bin", "model", "--format", format)
    assert (result.status, message in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("line", "refusal"),
    [
        ("export model positions.bf", "holds data"),
        ("export model model", "holds a model"),
        ("export model later", "holds a model"),
        ("export model cut", "holds a model"),
        ("import net.bin later", "format version is 9"),
        ("import net.bin checkpoint", "is a checkpoint"),
        ("export model table.csv --data ./table.csv", "holds data"),
        ("export model table.csv", "holds data"),
        ("export model positions.gz", "holds data"),
        ("export model estimator.pkl", "holds data"),
        ("export model sheet.xlsx", "holds data"),
        ("export model engine", "a program"),
        ("export model vectors.txt", None),
        ("import net.bin net.bin", "not a model"),
        ("import net.bin positions.bf", "not a model"),
        ("export model net.bin", None),
        ("import net.bin model", None),
    ],
)
def test_only_a_file_of_the_same_kind_is_replaced(command, positions, line, refusal):
    model = random_model("chess768", {})
    model.save("model")
    model.export("net.bin", "bullet", changes={"qa": 181})
    Path("later").write_bytes(Path("model").read_bytes().replace(rb"version\":1", rb"version\":9"))
    Path("cut").write_bytes(Path("model").read_bytes()[:-1])
    tensor_file.write(Path("checkpoint"), tensor_file.Header(1, {}, run={}), {})
    Path("positions.bf").write_bytes(positions.read_bytes())
    Path("positions.gz").write_bytes(gzip.compress(positions.read_bytes()[:320]))
    Path("engine").write_bytes(b"\x7fELF\2\1\1\0")
    Path("estimator.pkl").write_bytes(pickle.dumps({"weights": [0.5]}))
    with zipfile.ZipFile("sheet.xlsx", "w") as sheet:
        sheet.writestr("workbook.xml", "<workbook/>")
    Path("table.csv").write_text("a,b\n1,2\n")
    Path("vectors.txt").write_text("1 2\ncat 0.5 0.25\n")
    file = Path(line.split()[2])
    before = file.read_bytes()
    result = command(*line.split(), "--format", "bullet")
    assert (result.status, file.read_bytes() == before) == ((2, True) if refusal else (0, False))
    assert refusal is None or refusal in result.stderr
