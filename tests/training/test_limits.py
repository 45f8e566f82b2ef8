"""The manual's limits are the code's, and what needs too much memory is refused with the estimate."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from msgspec import inspect
from scipy import sparse

import ranvier
from ranvier import InputError
from ranvier.backends import engine
from ranvier.backends.cuda import sparse as gpu
from ranvier.chess.formats import binpack, pgn, positions, text
from ranvier.cli import engine_options
from ranvier.data import matrices
from ranvier.models import tensor_file
from ranvier.preprocessing import corpus
from ranvier.preprocessing.columns import classes
from ranvier.readers import archives, svmlight, table
from ranvier.readers.datasets import open_dataset
from ranvier.readers.text import MAX_LINE_BYTES
from ranvier.recipe import text as recipes
from ranvier.recipe.filters import FileWeight
from ranvier.system import resources
from tests.data.matrices import csr_parts, save_hdf5
from tests.training.problems import DENSE, SPARSE, dense_classes

X, Y = dense_classes()


def most(kind, key):
    (field,) = (each.type for each in inspect.type_info(kind).fields if each.name == key)
    field = getattr(field, "types", [field])[0]
    return getattr(field, "le", None) or field.max_length


def test_the_manual_states_the_limits_of_the_code():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text(encoding="utf-8")
    stated = {of: int(limit.replace(",", "")) for of, limit in re.findall(r"\| (.*) \| ([\d,]+) \|", page)}
    assert stated == {
        "sparse features": most(ranvier.SparseInput, "features"),
        "dense features": matrices.MAX_DENSE_COLUMNS,
        "units of a layer, and columns of a target": most(ranvier.Dense, "units"),
        "layers": most(ranvier.Recipe, "layers"),
        "samples in a batch": most(ranvier.Recipe, "batch_size"),
        "threads": engine.MAX_THREADS,
        "active features in a batch on a GPU": gpu.MOST_ENTRIES,
        "words in a vocabulary": most(ranvier.WordsInput, "vocabulary"),
        "words in a window": most(ranvier.WordsInput, "window"),
        "features of your own records": most(ranvier.RecordsInput, "features"),
        "active features in a view of such a record": most(ranvier.RecordsInput, "max_active"),
        "bytes of such a record": most(ranvier.RecordsInput, "record_bytes"),
        "bytes of a recipe": recipes.MAX_RECIPE_BYTES,
        "levels of tables and lists in a recipe": recipes.MAX_NESTING,
        "bytes of a model's recipe, labels, vocabulary and history": tensor_file.MAX_HEADER_BYTES,
        "columns of a table": table.MAX_COLUMNS,
        "classes in a table's target": classes.MAX_CLASSES,
        "labels in a row, with a sampled layer": ranvier.recipe.layers.sampled.MAX_ROW_LABELS,
        "targets of a table": ranvier.recipe.inputs.MAX_TARGETS,
        "members of an ensemble": most(ranvier.Recipe, "members"),
        "bytes in a line of a table": MAX_LINE_BYTES,
        "bytes in a line of svmlight": svmlight.MAX_LINE_BYTES,
        "letters of plain text with no space between": corpus.MOST_WORD_LETTERS,
        "bytes in a line of chess text": text.Text.longest_unit,
        "bytes in a binpack's chunk": binpack.MAX_CHUNK_BYTES,
        "positions in a game of viriformat or PGN": positions.MAX_GAME_POSITIONS,
        "bytes in a game of PGN": pgn.Pgn.longest_unit,
        "bytes of an opening book, which is unpacked and held in memory": engine_options._MOST_BOOK_BYTES,
        "layers of compression and archives around chess positions": archives._MOST_LAYERS,
        "the weight of a file of chess positions": inspect.type_info(FileWeight).le,
    }


@pytest.mark.parametrize(
    "line", ["a." * 200_000 + "a = 1", "a = " + "[" * 33 + "]" * 33], ids=["key", "list"]
)
def test_a_recipe_that_is_too_deep(line):
    with pytest.raises(InputError, match="at most 32 levels deep"):
        recipes.from_toml(line)


def test_a_line_that_is_too_long(tmp_path, monkeypatch):
    monkeypatch.setattr(svmlight, "MAX_LINE_BYTES", 2**21)
    (path := tmp_path / "data").write_text("1 1:1 2:1\n\n0 1:1 #" + "x" * 2**21)
    with pytest.raises(InputError, match="line 3: a line can have at most 2,097,152 bytes"):
        ranvier.train(None, path)


def test_a_line_of_a_table_that_is_too_long(tmp_path):
    (path := tmp_path / "data").write_text("a,y\n" + "1,2\n3,4\n" * 9 + "x" * MAX_LINE_BYTES + "x,1\n")
    with pytest.raises(InputError, match="a line can have at most 2,097,152 bytes"):
        ranvier.train(None, path, target="y")


def a_model(path):
    ranvier.train(DENSE, X, target=Y, changes={"max_samples": 1}).save(path)
    with path.open("r+b") as file:
        file.truncate(2 * 10**8)
    ranvier.load(path)


def a_buffer(path):
    np.lib.format.open_memmap(path, "w+", np.uint8, (10**7, 10))
    ranvier.train(DENSE, path, target=np.zeros(10**7, np.uint8), changes={"layers.2.units": 2})


def a_chunk(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("X", (10**7, 5), "f4", chunks=(10**7, 5), compression="gzip")
        file["X"].id.write_direct_chunk((0, 0), b"never read")
    ranvier.train(DENSE, path)


def a_row(path):
    save_hdf5(path, csr_parts(np.eye(1)) | {"indptr": [0, 10**8], "y": [0]})
    with h5py.File(path, "r+") as file:
        for name in ("indices", "data"):
            del file[name]
            file.create_dataset(name, (10**8,), "i4", chunks=(16,))[0] = 0
    open_dataset(path).read(0, 1)


def rows_that_are_not_csr(path):
    sparse.save_npz(path, sparse.coo_array(([1.0], ([0], [0])), shape=(10**9, 5)))
    ranvier.train(SPARSE, path)


def a_recipe(path):
    ranvier.train(DENSE, X, target=Y, changes={"layers.0.units": 10**6})


def an_import(path):
    with path.open("wb") as file:
        file.truncate(2 * (771 * 2**15 + 1))
    ranvier.import_model(path, "bullet", changes={"layers.0.units": 2**15})


@pytest.mark.parametrize(
    "ask", [an_import, a_model, a_buffer, a_chunk, a_row, rows_that_are_not_csr, a_recipe]
)
def test_more_memory_than_there_is(tmp_path, monkeypatch, ask):
    monkeypatch.setattr(resources, "memory_limit", lambda: 10**8)
    with pytest.raises(InputError, match=r"\d\.\d GB.*, but this process may use 0\.1 GB; \w"):
        ask(tmp_path / "file.npz")


def test_a_jobs_limit_counts(tmp_path, monkeypatch):
    for group, limit in [("slurm/job/step", "max"), ("slurm/job", "12345")]:
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "own").write_text("0::/slurm/job/step\n")
    monkeypatch.setattr(resources, "_GROUPS", tmp_path)
    monkeypatch.setattr(resources, "_OWN_GROUPS", tmp_path / "own")
    assert resources.memory_limit.__wrapped__() == 12345


@pytest.mark.parametrize(
    ("quota", "expected"), [("150000 100000", 2), ("max 100000", 64), ("9000000 100000", 64)]
)
def test_threads_keep_to_a_containers_quota(tmp_path, monkeypatch, quota, expected):
    (tmp_path / "cpu.max").write_text(f"{quota}\n")
    monkeypatch.setattr(resources, "_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(resources, "_cores_in_quota", resources._cores_in_quota.__wrapped__)
    monkeypatch.setattr(resources, "own_cores", lambda: set(range(64)))
    assert resources.available_cores() == expected
