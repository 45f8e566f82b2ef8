"""What goes wrong around a run: its disk, its data and its user's code. No such fault may lose the run."""

import os
import shutil
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
from numba.core.compiler_lock import global_compiler_lock

import ranvier
from ranvier import InputError, TrainingError
from ranvier.backends.engine import Learner
from ranvier.data import Loader
from ranvier.recipe import registry
from ranvier.training import checkpointer
from tests.platforms import deletes_open_files
from tests.training.problems import DENSE, dense_classes, losses, model_bytes

X, Y = dense_classes()


@pytest.fixture
def train(tmp_path):
    return partial(ranvier.train, DENSE, X, target=Y, out=tmp_path / "run")


class AfterEpoch2(ranvier.Callback):
    def __init__(self, action):
        self.action = action

    def on_epoch_end(self, epoch):
        if epoch.epoch == 2:
            self.action()


def assert_resumes_to_the_whole_run(train, tmp_path, saved_epochs):
    assert len(ranvier.load(max((tmp_path / "run/checkpoints").glob("step*"))).history) in saved_epochs
    assert losses(train(resume=True).history) == losses(train(out=tmp_path / "whole").history)
    assert model_bytes(tmp_path / "run") == model_bytes(tmp_path / "whole")


@contextmanager
def disk():
    """Gives a function after which no file can grow past some bytes."""
    resource = pytest.importorskip("resource", reason="needs POSIX's limit on the size of files")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # or an import would leave a cut file in its cache
            yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_full_disk_leaves_the_last_checkpoint(train, tmp_path):
    train = partial(train, changes={"checkpoints.every_epochs": 1})
    message = r"cannot save .*step-0+20\.safetensors: .*resume=True goes on from .*step-0+10\."
    with pytest.raises(TrainingError, match=message), disk() as fill:
        train(callbacks=[AfterEpoch2(partial(fill, 100))])
    assert not list(tmp_path.rglob("*.partial"))
    assert_resumes_to_the_whole_run(train, tmp_path, [1])


@pytest.mark.parametrize("format", ["svmlight", "npz", "words"])
def test_no_room_for_temporary_files_is_not_blamed_on_the_data(tmp_path, monkeypatch, format):
    monkeypatch.setattr("ranvier.data.temporary._MOST_BYTES_IN_MEMORY", 1)
    path = tmp_path / "data.npz"
    if format == "npz":
        np.savez_compressed(path, X=X, y=Y)
    else:
        path.write_text("1 1:1 2:1\n" * 1000)
    with pytest.raises(OSError, match="set TMPDIR") as raised, disk() as fill:
        fill(100)
        ranvier.train("word-vectors" if format == "words" else None, path)
    assert raised.value.filename == tempfile.gettempdir()


@pytest.mark.parametrize("exists", [False, True])
def test_a_read_only_folder_is_refused_before_the_data_is_opened(tmp_path, monkeypatch, exists):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # no mode keeps root from writing
    with pytest.raises(InputError, match="cannot be the run's folder"):
        ranvier.train(DENSE, tmp_path / "missing", out=tmp_path if exists else tmp_path / "runs/new")


@deletes_open_files
def test_a_run_whose_folder_was_deleted_leaves_the_next_one_alone(train, tmp_path):
    def start_again():
        shutil.rmtree(tmp_path / "run")
        train(changes={"epochs": 1})

    with pytest.raises(TrainingError, match="another run's folder"):
        train(callbacks=[AfterEpoch2(start_again)])
    assert len((tmp_path / "run/history.jsonl").read_text().splitlines()) == 1
    assert_resumes_to_the_whole_run(train, tmp_path, [1])


@pytest.mark.parametrize("role", [pytest.param("data", marks=deletes_open_files), "valid"])
@pytest.mark.parametrize("fault", ["cannot be read", "has been rewritten", "has been truncated"])
def test_data_that_fails_during_a_run(tmp_path, role, fault):
    paths = {name: tmp_path / f"{name}.npz" for name in ("data", "valid")}
    for path in paths.values():
        np.savez(path, X=X, y=Y)
    path, content = paths[role], paths[role].read_bytes()
    changes = {"shuffle_buffer_mb": 1 / 512}
    train = partial(ranvier.train, DENSE, **paths, changes=changes, out=tmp_path / "run")

    def spoil():
        np.savez(other := tmp_path / "other.npz", X=X + 1 if "rewritten" in fault else X[:9], y=Y)
        path.unlink() if fault == "cannot be read" else other.replace(path)

    with pytest.raises(InputError, match=f"{path.name}.*{fault}"):
        train(callbacks=[AfterEpoch2(spoil)])
    path.write_bytes(content)
    assert_resumes_to_the_whole_run(train, tmp_path, [2])


def test_data_may_be_added_to_during_a_run(tmp_path, positions):
    (path := tmp_path / "growing").write_bytes(content := positions.read_bytes())
    changes = {"epochs": 3, "shuffle_buffer_mb": 1 / 64, "batch_size": 500}
    grow = AfterEpoch2(lambda: path.open("ab", buffering=0).write(content))
    model = ranvier.train("chess768", path, changes=changes, callbacks=[grow])
    assert [epoch.samples for epoch in model.history] == [2000] * 3


def test_resume_notices_one_changed_value_among_millions(tmp_path):
    inputs, target = np.zeros((200_000, 10), np.float32), np.arange(200_000) % 3
    train = partial(ranvier.train, DENSE, inputs, target=target, changes={"max_samples": 1}, out=tmp_path)
    train()
    inputs[123_456, 7] = 1
    with pytest.raises(InputError, match="training data differs from the data"):
        train(resume=True)


@pytest.mark.parametrize("fault", [lambda: 1 / 0, sys.exit, lambda: [1, 2]], ids=["error", "exit", "result"])
def test_a_failing_metric_saves_the_run(train, tmp_path, fault):
    results = iter([float, float, fault])
    train = partial(train, valid=0.2)
    with pytest.raises((ZeroDivisionError, SystemExit, InputError)):
        train(metrics=[lambda targets, predictions: next(results)()])
    assert ranvier.load(max((tmp_path / "run/checkpoints").iterdir())).history
    assert_resumes_to_the_whole_run(train, tmp_path, [2])


def test_a_callback_that_exits_saves_the_run(train, tmp_path):
    with pytest.raises(SystemExit):
        train(callbacks=[AfterEpoch2(sys.exit)])
    assert_resumes_to_the_whole_run(train, tmp_path, [2])


def test_an_error_in_a_users_layer_saves_the_run(train, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", {})
    monkeypatch.setattr(checkpointer, "_SNAPSHOTS_SHARE_OF_TIME", np.inf)
    steps = iter(range(25, -999, -1))

    @ranvier.register
    class Brittle:
        def __init__(self, width):
            pass

        def forward(self, x):
            return x

        def backward(self, gradient, x):
            return gradient + 0 // next(steps)

    train = partial(train, changes={"layers.1": ranvier.CustomLayer(layer="Brittle")})
    with pytest.raises(ZeroDivisionError):
        train()
    assert_resumes_to_the_whole_run(train, tmp_path, [2])


def test_a_run_that_cannot_be_saved_leaves_the_one_it_would_replace(train, tmp_path):
    train()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(TrainingError, match=r"cannot save [^ ]*: File too large\.$"), disk() as fill:
        fill(3000)
        train(overwrite=True, changes={"seed": 1})
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


PLUGIN = '''
import numpy as np, ranvier
SLOPE, EPOCHS, calls = 0.1, 2, []
GAINS, counts = {"leak": [1, 1]}, {"leak": 0}
def leak(z):
    counts["leak"] += 1
    return SLOPE * z * GAINS["leak"][0]
@ranvier.register
def leaky(z):
    """Leaks."""
    calls.append(1)
    return np.maximum(z, leak(z))
@ranvier.register
class Twice:
    made, factors = 0, [2]
    def __init__(self, width): Twice.made += 1
    def forward(self, x): return self.factors[0] * x
    def backward(self, gradient, x): return 2 * gradient
'''


@pytest.mark.parametrize(
    ("old", "new", "edited"),
    [
        ("np.maximum", "np.minimum", "leaky"),
        ("SLOPE * z", "SLOPE * z * z", "leaky"),
        ("0.1, 2", "0.2, 2", "leaky"),
        ("2 * gradient", "gradient", "Twice"),
        ("[1, 1]", "[3, 1]", "leaky"),
        ("0, [2]", "0, [3]", "Twice"),
        ("0.1, 2", "0.1, 9", None),
        ('"""Leaks."""', '"""Reworded."""\n\n    # and a comment', None),
    ],
)
def test_resume_notices_edited_code(train, monkeypatch, old, new, edited):
    monkeypatch.setattr(registry, "_REGISTERED", {})
    changes = {"layers.0.activation": "leaky", "layers.1": ranvier.CustomLayer(layer="Twice"), "epochs": 1}
    exec(PLUGIN, {"__name__": "plugin"})
    train(changes=changes)
    train(changes=changes, resume=True)  # its counters have moved on
    exec(PLUGIN.replace(old, new), {"__name__": "plugin"})
    if edited:
        with pytest.raises(InputError, match=f"cannot resume: {edited}.* edited"):
            train(changes=changes, resume=True)
    else:
        assert len(train(changes=changes | {"epochs": 2}, resume=True).history) == 2


@pytest.mark.parametrize(("owner", "method"), [(Learner, "train"), (Loader, "_load")])
def test_compiling_is_not_training_time(train, monkeypatch, owner, method):
    """The clock jumps by an hour within the compiler, on the thread of steps or on that of loading."""
    clock, usual, hours = time.perf_counter, getattr(owner, method), []

    def compiling(*arguments):
        with global_compiler_lock:
            if not hours:
                time.sleep(0.1)
                hours.append(3600)
        return usual(*arguments)

    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(hours))
    monkeypatch.setattr(owner, method, compiling)
    history = train(changes={"max_minutes": 50}).history
    assert hours and len(history) == 4 and 0 < history[0].seconds < 3000


def test_a_model_is_not_written_over_data(train, tmp_path, positions):
    model = ranvier.train("chess768", positions, changes={"epochs": 1})
    np.save(array := tmp_path / "inputs.npy", X)
    (table := tmp_path / "table.csv").write_text("a,b\n1,2\n")
    for write, own in [(model.save, "model"), (partial(model.export, format="bullet"), "network")]:
        for path in (array, table, positions):
            before = path.read_bytes()
            with pytest.raises(InputError, match="name another file"):
                write(path)
            assert path.read_bytes() == before
        for _ in range(2):
            write(tmp_path / own)
