"""What Windows and macOS do otherwise than Linux, as far as Linux can imitate it."""

import errno
import gzip
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import ranvier
from ranvier.data import rows, temporary
from ranvier.plan.samples import Samples
from ranvier.readers.datasets import open_dataset
from ranvier.system import files


@pytest.fixture
def refuse(monkeypatch):
    """Gives a function after which a name cannot be replaced, the next so many times."""
    left, replace = {}, Path.replace

    def replace_unless_in_use(source, target):
        if left.get(Path(target).name):
            left[Path(target).name] -= 1
            raise PermissionError(errno.EACCES, "Access is denied", str(source))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_in_use)
    monkeypatch.setattr(files, "_PAUSES", (0, 0))
    return left.__setitem__


def test_a_file_that_is_in_use_does_not_end_a_run(refuse, positions, tmp_path, caplog):
    def train(out, **given):
        changes = {"epochs": 3, "layers.0.units": 8, "checkpoints.every_epochs": 1}
        ranvier.train("chess768", positions, changes=changes, out=tmp_path / out, **given)
        return (tmp_path / out / "model.safetensors").read_bytes()

    expected = train("free")
    refuse("recipe.toml", 2)
    refuse("model.safetensors", 4)
    assert train("scanned") == expected and caplog.text.count("model.safetensors is in use") == 1
    refuse("model.safetensors", 99)
    with pytest.raises(ranvier.TrainingError, match=r"cannot save .*model\.safetensors.*resume=True goes on"):
        train("held")
    refuse("model.safetensors", 0)
    assert train("held", resume=True) == expected


def test_an_old_run_that_is_in_use_is_replaced_on_resuming(refuse, positions, tmp_path):
    changes = {"epochs": 3, "layers.0.units": 8, "checkpoints.every_epochs": 1}
    train = partial(ranvier.train, "chess768", positions, changes=changes, out=tmp_path)
    train()
    expected, replace = (tmp_path / "model.safetensors").read_bytes(), Path.replace

    def spare_the_old_model(source, target):
        if target == tmp_path / "model.safetensors":
            raise PermissionError(errno.EACCES, "Access is denied", str(target))
        return replace(source, target)

    with (
        mock.patch.object(Path, "replace", spare_the_old_model),
        pytest.raises(ranvier.TrainingError, match="resume=True puts it in place"),
    ):
        train(overwrite=True)
    train(resume=True)
    assert (tmp_path / "model.safetensors").read_bytes() == expected


def test_a_history_that_is_in_use_is_waited_for(positions, tmp_path, monkeypatch):
    refusals, open_path = [PermissionError(errno.EACCES, "Access is denied")], Path.open

    def open_unless_in_use(path, mode="r", *rest, **options):
        if mode == "ab" and refusals:
            raise refusals.pop()
        return open_path(path, mode, *rest, **options)

    monkeypatch.setattr(Path, "open", open_unless_in_use)
    ranvier.train("chess768", positions, changes={"epochs": 2, "layers.0.units": 8}, out=tmp_path)
    assert not refusals and len((tmp_path / "history.jsonl").read_bytes().splitlines()) == 2


@pytest.mark.parametrize("first_rows", [0, 1])
def test_a_small_first_piece_maps_no_more_than_the_room(monkeypatch, first_rows):
    mapped, own_pages = [], rows.own_pages
    monkeypatch.setattr(rows, "own_pages", lambda size: mapped.append(size) or own_pages(size))
    pieces = [np.ones((first_rows, 10), np.float32), np.full((999, 10), 2, np.float32)]
    joined = rows.concatenate_samples([Samples(rows.to_sparse(each)) for each in pieces], 2**20)
    assert_array_equal(rows.to_dense(joined.inputs), np.vstack(pieces))
    assert max(mapped) <= 2**20


def test_a_model_that_is_open_can_be_replaced(positions, tmp_path):
    ranvier.train("chess768", positions, changes={"epochs": 1, "layers.0.units": 8}).save(
        path := tmp_path / "m"
    )
    model = ranvier.load(path)
    expected = model.predict(positions)
    model.save(path)
    assert_array_equal([model.predict(positions), ranvier.load(path).predict(positions)], [expected] * 2)


@pytest.mark.parametrize("share", [1, 0.3])
def test_joined_rows_map_little_more_than_they_need(monkeypatch, share):
    mapped, own_pages = [], rows.own_pages
    monkeypatch.setattr(rows, "own_pages", lambda size: mapped.append(size) or own_pages(size))
    dense = np.float32(sparse.random(100, 500, 0.1, random_state=0).toarray())
    piece = Samples(rows.to_sparse(dense), np.ones((100, 1), np.float32), np.ones(100, np.float32))
    size = 20 * rows._count_bytes(piece)
    assert_array_equal(
        rows.to_dense(rows.concatenate_samples([piece] * 20, int(share * size)).inputs),
        np.tile(dense, (20, 1)),
    )
    assert sum(mapped) < (1.05 if share == 1 else 3) * size


def write_shard(path, kind, number, positions):
    X, y = np.float32([[number, 1]]), np.float32([number])
    if kind == "svmlight":
        path.write_text(f"{number} 0:{number} 1:1\n", encoding="utf-8")
    elif kind == "npz":
        with path.open("wb") as file:
            np.savez_compressed(file, X=X, y=y)
    elif kind == "hdf5":
        with pytest.importorskip("h5py").File(path, "w") as root:
            for name, array in {"X": X, "y": y}.items():
                root.create_dataset(name, data=array, compression="gzip")
    else:
        path.write_bytes(gzip.compress(positions.read_bytes()[320 * (number % 100) :][:320]))


@pytest.mark.parametrize("kind", ["svmlight", "npz", "hdf5", "positions"])
def test_there_may_be_more_shards_than_open_files(kind, positions, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(temporary, "_MOST_BYTES_IN_MEMORY", 1)
    for number, path in enumerate(paths := [tmp_path / f"{number}.shard" for number in range(200)]):
        write_shard(path, kind, number, positions)
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/dev/fd").iterdir())) + 60, usual[1]))
    try:
        dataset = open_dataset(paths)
        found = dataset.read(0, dataset.slots)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
    if kind == "positions":
        assert found.inputs.tobytes() == 2 * open_dataset(positions).read(0, 1000).inputs.tobytes()
    else:
        inputs = rows.to_dense(found.inputs) if kind == "svmlight" else found.inputs
        assert_array_equal([inputs[:, 0], found.targets[:, 0]], [range(200)] * 2)


def test_kernels_run_without_a_home_folder():
    script = """if True:
        import platformdirs
        def fail(name): raise RuntimeError("could not determine the home directory")
        platformdirs.user_cache_path = fail
        import numpy as np
        from ranvier.data.holdout import hash_rows
        print(len(set(hash_rows(np.eye(3)))))"""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert done.stdout == "3\n" and done.stderr.count("no home folder") == 1, done.stderr
