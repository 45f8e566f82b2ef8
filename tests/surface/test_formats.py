"""The files of every released format version still load, predict and resume."""

import json
import pickle
import shutil

import pytest
from numpy.testing import assert_allclose
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import ranvier
from ranvier.models import tensor_file
from ranvier.models.tensor_file import FORMAT_VERSION
from tests.surface.saved_runs import FIRST_VERSIONS, KEPT, RUNS, outputs, use_tabular, uses


@pytest.fixture(
    params=[
        f"{version}-{name}" for name in RUNS for version in range(FIRST_VERSIONS[name], FORMAT_VERSION + 1)
    ]
)
def run(request, tmp_path):
    return shutil.copytree(KEPT / request.param, tmp_path / "run")


def assert_as_saved(found, run, key):
    expected = json.loads((run / "expected.json").read_text(encoding="utf-8"))[key]
    assert_allclose(found, expected, atol=1e-4 * max(map(abs, expected)))


def resumed(run):
    return ranvier.train(None, run / "data", out=run, resume=True, changes={"max_samples": None})


def test_a_model_predicts(run):
    assert_as_saved(outputs(ranvier.load(run / "model.safetensors"), run / "data"), run, "stopped")


def test_a_checkpoint_resumes(run):
    (checkpoint,) = (run / "checkpoints").iterdir()
    (first,) = ranvier.load(checkpoint).history
    model = resumed(run)
    assert model.history[0] == first, "with its time, so it was not trained anew"
    assert_as_saved([epoch.loss for epoch in model.history], run, "losses")
    assert_as_saved(outputs(model, run / "data"), run, "whole")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize(
    ("name", "use"),
    [(f"{version}-pickles", uses) for version in range(1, FORMAT_VERSION + 1)]
    + [(f"{version}-tabular-pickles", use_tabular) for version in range(2, FORMAT_VERSION + 1)],
)
def test_pickled_models_and_estimators_work_as_they_did(name, use):
    folder = KEPT / name
    for key, found in use(*pickle.loads((folder / "kept.pickle").read_bytes())).items():
        assert_as_saved(found, folder, key)


def test_a_later_version_is_refused_and_left_alone(run):
    paths = list(run.rglob("*.safetensors"))
    for path in paths:
        with safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()["ranvier"])
        header |= {"format_version": FORMAT_VERSION + 1, "recipe": "of a new kind"}
        save_file(load_file(path), path, {"ranvier": json.dumps(header)})
    before = [path.read_bytes() for path in paths]
    message = f"safetensors: its format version is {FORMAT_VERSION + 1}, .* upgrade Ranvier"
    for path in paths:
        with pytest.raises(ranvier.InputError, match=message):
            ranvier.load(path)
    with pytest.raises(ranvier.InputError, match=message):
        resumed(run)
    assert [path.read_bytes() for path in paths] == before


def test_a_header_that_could_not_be_read_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "MAX_HEADER_BYTES", 100)
    with pytest.raises(ranvier.InputError, match="safetensors reads at most 100;"):
        ranvier.load(KEPT / "1-table").save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
