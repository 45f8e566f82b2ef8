"""From an engine's file to a second stage of training."""

import json
from pathlib import Path

import pytest

from tests.export.networks import random_model


def test_an_imported_network_trains_on_from_its_loss(command, positions):
    model = random_model("chess768", {"layers.0.units": 16})
    model.export("net.bin", "bullet", settings={"qa": 181})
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
