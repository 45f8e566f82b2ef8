"""A user's mistake gives one message and status 2."""

from pathlib import Path

import numpy as np
import pytest

import ranvier
from tests.training.problems import DENSE, dense_classes

CASES = {
    "train missing.bf": "missing.bf",
    "train empty": "empty",
    "train cut.bf": "cut.bf",
    "train corrupt.bf": "corrupt.bf",
    "train cut.npy --target y.npy": "cut.npy",
    "train noise": "not in any of the formats",
    "train nan.npy --target y.npy": "row 17",
    "train x.npy --target y.npy --valid nan.npy --valid-target y.npy": "nan.npy",
    "train far.npz --target y.npy": "99",
    "train x.npy --target short.npy": "299",
    "train x.npy": "give them with --target",
    "train x.npy --target y.npy --valid x.npy": "give them with --valid-target",
    "train x.npy --target y.npy --recipe chess768": "matches the data",
    "train good.bf --recipe bad.toml": "did you mean 'epochs'",
    "train good.bf --recipe x.npy": "not UTF-8",
    "train good.bf --recipe chess": "did you mean 'chess768'",
    "train good.bf --set layers.0.units=0": "layers.0.units",
    "train good.bf --set layers.0.type=dense": "layers.0",
    "train good.bf --valid 1.5": "below 1",
    "train good.bf --valid absent.bf": "an existing file, or a fraction",
    "train good.bf --threads 0": "threads",
    "train good.bf --device tpu": "cpu and cuda",
    "train good.bf --out x.npy": "cannot be the run's folder",
    "train good.bf --resume --overwrite": "cannot be used together",
    "train good.bf --init x.npy": "not a model",
    "predict nowhere x.npy": "No such file",
    "predict empty x.npy": "not a model",
    "predict model good.bf": "matches the data",
    "predict model nan.npy": "row 17",
    "evaluate model x.npy": "has no targets",
    "export model out.bin --format onyx": "unknown format",
    "export model no/out.bin --format bullet": "folder does not exist",
    "export model out.bin --format bullet --set qc=1": "unknown key 'qc'",
    "recipes chess": "did you mean",
}


@pytest.fixture(scope="module")
def files(tmp_path_factory, positions):
    folder = tmp_path_factory.mktemp("bad")
    inputs, target = dense_classes()
    ranvier.train(DENSE, inputs, target=target).save(folder / "model")
    with_nan = np.where(np.arange(300)[:, np.newaxis] == 17, np.nan, inputs)
    for name, array in {"x": inputs, "y": target, "short": target[1:], "nan": with_nan}.items():
        np.save(folder / name, array)
    far = {"indptr": np.arange(301), "indices": np.full(300, 99), "data": np.ones(300), "shape": [300, 10]}
    np.savez(folder / "far", format="csr", **far)
    records = positions.read_bytes()
    contents = {
        "empty": b"",
        "good.bf": records,
        "cut.bf": records[:-5],
        "corrupt.bf": records[:-32] + b"\xff" * 32,
        "cut.npy": (folder / "x.npy").read_bytes()[:-100],
        "noise": np.random.default_rng(0).bytes(3200),
        "bad.toml": b"epoch = 3",
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("line", CASES)
def test_one_message_and_status_2(command, files, monkeypatch, line):
    monkeypatch.chdir(files)
    result = command(*line.split())
    *_, message = result.stderr.splitlines()
    assert (result.status, result.stdout, result.stderr.count("error:")) == (2, "", 1)
    assert message.startswith("error: ")
    assert CASES[line] in message
    assert not Path("runs").exists()
