"""From an engine's file to a second stage of training."""

import json
import re
from pathlib import Path

import pytest

from ranvier.models import tensor_file
from tests.export.networks import random_model


def test_an_imported_network_trains_on_from_its_loss(command, positions):
    model = random_model("chess768", {"layers.0.units": 16})
    model.export("net.bin", "bullet", changes={"qa": 181})
    refused = command("import", "net.bin", "model", "--format", "bullet")
    assert (refused.status, "try --set layers.0.units=16, which matches" in refused.stderr) == (2, True)
    assert not Path("model").exists()

    changes = "--set", "layers.0.units=16", "--set", "qa=181"
    assert command("import", "net.bin", "model", "--format", "bullet", *changes).status == 0
    assert command("train", positions, "--init", "model", "--epochs", "1", "--out", "run").status == 0
    loss = json.loads(Path("run/history.jsonl").read_text())["loss"]
    assert loss == pytest.approx(model.evaluate(positions)["loss"], rel=1e-2)


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("stockfish15", "did you mean 'stockfish-15'"),
        ("custom", "give its --recipe"),
        ("ethereal", "missing.bin"),
    ],
)
def test_bad_usage(command, format, message):
    result = command("import", "missing.bin", "model", "--format", format)
    assert (result.status, message in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("line", "refusal"),
    [
        ("export model positions.bf", "replace it with --overwrite"),
        ("export model positions.bf --overwrite", None),
        ("export model model --overwrite", "holds a model"),
        ("export model later", "holds a model"),
        ("export model cut", "holds a model"),
        ("export model positions.bf --data ./positions.bf --overwrite", "holds the data"),
        ("export model net.bin", None),
        ("import net.bin later", "replace it with --overwrite"),
        ("import net.bin checkpoint", "is a checkpoint"),
        ("import net.bin net.bin", "not a model"),
        ("import net.bin positions.bf", "not a model"),
        ("import net.bin positions.bf --overwrite", None),
        ("import net.bin model", None),
    ],
)
def test_only_a_file_of_the_same_kind_is_replaced(command, positions, line, refusal):
    model = random_model("chess768", {})
    model.save("model")
    model.export("net.bin", "bullet", changes={"qa": 181})
    Path("later").write_bytes(re.sub(rb'(version\\":)\d', rb"\g<1>9", Path("model").read_bytes(), count=1))
    Path("cut").write_bytes(Path("model").read_bytes()[:-1])
    tensor_file.write(Path("checkpoint"), tensor_file.Header(1, {}, run={}), {})
    Path("positions.bf").write_bytes(positions.read_bytes())
    file = Path(line.split()[2])
    before = file.read_bytes()
    result = command(*line.split(), "--format", "bullet")
    assert (result.status, file.read_bytes() == before) == ((2, True) if refusal else (0, False))
    assert refusal is None or refusal in result.stderr
