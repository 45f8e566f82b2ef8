"""Bad data raises `InputError` with the file, the place and the cause, and never reaches a kernel."""

import gzip
import os
import re

import h5py
import numpy as np
import pytest
from scipy import sparse

from ranvier import InputError
from ranvier.data import adapt, split
from ranvier.readers.datasets import open_dataset, open_inputs
from tests.data.matrices import (
    WRITERS,
    csr_parts,
    everything,
    idx_bytes,
    numbered,
    save_hdf5,
    saved,
)

pytestmark = pytest.mark.filterwarnings("error")


def refused(*parts):
    """Expects a message with these parts, in this order."""
    return pytest.raises(InputError, match=".*".join(re.escape(str(part)) for part in parts))


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "NaN"), (-np.inf, "infinite"), (1e39, "too large for float32")]
)
def test_a_value_that_is_not_finite(tmp_path, form, value, cause):
    array = numbered(20).astype(np.float64)
    array[13, 2] = value
    path = saved(tmp_path / "data", form, array)
    with refused(path, "row 13, column 2", cause):
        open_dataset(path).read(7, 20)


@pytest.mark.parametrize("form", WRITERS)
def test_a_file_cut_anywhere(tmp_path, form):
    content = saved(tmp_path / "whole", form, numbered(6)).read_bytes()
    for size in {*range(12), *np.linspace(0, len(content) - 1, 30, dtype=int)}:
        path = tmp_path / f"cut-{size}"
        path.write_bytes(content[:size])
        with refused(path):
            everything(open_dataset(path))


@pytest.mark.parametrize(
    ("part", "values", "message"),
    [
        ("indices", [0, 1, 3], "row 2: the feature index 3 is out of the range 0 to 2"),
        ("indices", [0, -1, 2], "row 1: the feature index -1"),
        ("indices", [0, 2**32 + 1, 2], "row 1: the feature index 4294967297"),
        ("indices", [0.0, 1, 2], "must be integers"),
        ("indptr", [0, 2, 1, 3], "row 1: indptr goes from 2 to 1"),
        ("indptr", [0, 9, 2, 3], "row 0: indptr goes from 0 to 9"),
        ("indptr", [1, 1, 2, 3], "should run from 0"),
        ("indptr", [0, 1, 3], "3 rows need 4"),
        ("data", [1, 1], "should run from 0 to the length"),
        ("shape", [3], "two integers"),
        ("shape", [3, 2**31], "2147483648 columns"),
        ("shape", None, "no array named shape"),
    ],
)
def test_an_unsound_sparse_matrix(tmp_path, part, values, message):
    parts = csr_parts(np.eye(3)) | {part: values}
    save_hdf5(tmp_path / "data", {name: array for name, array in parts.items() if array is not None})
    with refused(tmp_path / "data", message):
        everything(open_dataset(tmp_path / "data"))


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_array, sparse.coo_array])
def test_a_scipy_matrix_with_an_index_out_of_range(kind):
    matrix = kind(np.eye(3))
    (matrix.row if matrix.format == "coo" else matrix.indices)[1] = 10**9
    with refused("X"):
        everything(open_dataset(matrix))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((0, 3)),), "X has no rows"),
        ((np.ones((3, 0)),), "X has 0 columns"),
        ((3.0,), "X is a single value"),
        (([[1, 2], [3]],), "X cannot be read"),
        (((np.ones((3, 2)), np.ones(3)),), "X is a pair"),
        ((np.array([1, "a"], object),), "Encode words as numbers"),
        ((np.array([True, 0.5, None]),), "X, row 2, column 0: the value is NaN"),
        ((np.ones(3, complex),), "only real numbers"),
        ((np.ma.masked_equal([1, 2], 2),), "X has masked values"),
        ((np.ones(3), np.array(["a", "b", "c"])), "y holds values of type <U1"),
        ((np.ones(3), np.ones(2)), "y has 2 rows but X has 3"),
        ((np.ones(3), [0, np.nan, 0]), "y, row 1, column 0: the value is NaN"),
        ((np.ones(3), np.ones(3), [1, 1, -2]), "sample_weight, row 2: the weight -2 is negative"),
        ((np.ones(3), np.ones(3), np.ones((3, 2))), "sample_weight has 2 columns"),
    ],
)
def test_unsound_arrays(arguments, message):
    with refused(message):
        everything(open_dataset(*arguments))


def unwritten_dataset(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("X", (5, 3), "f4")


def only_groups(path):
    with h5py.File(path, "w") as file:
        file["train/X"] = np.ones(3)


FILES = {
    "only groups, such as train": only_groups,
    "line 1, index 2: the value is NaN": lambda path: path.write_text("1 2:nan\n"),
    "cannot be read: ": lambda path: None,
    "is a folder": lambda path: path.mkdir(),
    "is empty": lambda path: path.touch(),
    "not in any of the formats": lambda path: path.write_text("a,b\n1,2\n"),
    "pickled Python objects": lambda path: np.savez(path, X=np.array([{}])),
    "holds the arrays a, b": lambda path: np.savez(path, a=[1], b=[2]),
    "holds no arrays": lambda path: np.savez(path),
    "save it as CSR": lambda path: sparse.save_npz(path, sparse.dia_array(np.eye(2))),
    "has extra bytes after its array": lambda path: path.write_bytes(
        saved(path, "npy", np.ones(2)).read_bytes() * 2
    ),
    "has extra bytes after its IDX array": lambda path: path.write_bytes(idx_bytes(np.ones(2)) + b"\0"),
    "compressed with gzip": lambda path: path.write_bytes(gzip.compress(b"a,b\n1,2\n")),
    "claims to unpack": lambda path: path.write_bytes(gzip.compress(b"\0\0\x08\x02" + b"\x7f" * 8)),
    "nothing was ever written": unwritten_dataset,
    **({"is a pipe": os.mkfifo} if hasattr(os, "mkfifo") else {}),
}


@pytest.mark.parametrize("message", FILES)
def test_unsound_files(tmp_path, message):
    path = tmp_path / "data.npz"
    FILES[message](path)
    with refused(path, message):
        everything(open_dataset(path))


@pytest.mark.parametrize("name", ["sample_weights", "Sample-Weight", "y "])
def test_a_misspelt_array(tmp_path, name):
    np.savez(path := tmp_path / "data.npz", **{"X": numbered(3), name: np.ones(3)})
    with refused(path, repr(name), "did you mean"):
        open_dataset(path)
    assert open_inputs(path).rows == 3


def test_arrays_that_are_not_read_are_named(tmp_path, caplog):
    open_dataset(saved(tmp_path / "sparse", "csr npz", numbered(3)))
    assert not caplog.text
    np.savez(path := tmp_path / "data.npz", X=numbered(3), labels=np.ones(3), X_test=numbered(3))
    open_dataset(path)
    assert "ignoring X_test, labels" in caplog.text


def test_a_file_that_shrinks_once_it_is_open(tmp_path):
    path = saved(tmp_path / "data", "npy", numbered(100))
    source = open_dataset(path)
    os.truncate(path, 200)
    with refused(path, "truncated"):
        everything(source)


def test_files_that_do_not_go_together(tmp_path):
    narrow, wide = (saved(tmp_path / str(columns), "npy", numbered(5, columns)) for columns in (2, 3))
    with refused(wide, "3 dense features", narrow, "2 dense features"):
        open_dataset([narrow, wide])
    with refused("one file of targets for each"):
        open_dataset([narrow, narrow], wide)


def test_data_that_does_not_suit_the_network():
    with refused("X has 4 features per row, but the network reads 5"):
        adapt(open_dataset(numbered(3)), "dense", 5)
    with refused("X, row 2: the feature index 2 is out of the range 0 to 1"):
        everything(adapt(open_dataset(sparse.csr_array(np.eye(3))), "sparse", 2))


@pytest.mark.parametrize("kind", [np.array, sparse.coo_array])
def test_a_single_sample_needs_reshaping(kind):
    with refused("use reshape"):
        adapt(open_dataset(kind(np.ones(5))), "sparse", 5)


def test_targets_as_text(tmp_path):
    (tmp_path / "y.txt").write_text("1\n2\n")
    with refused("as written by numpy.save"):
        open_dataset(numbered(2), tmp_path / "y.txt")


def test_a_fault_behind_a_split_is_placed_in_its_own_file(tmp_path):
    bad = numbered(50)
    bad[31, 1] = np.nan
    paths = [saved(tmp_path / "good", "npy", numbered(50)), saved(tmp_path / "bad", "npy", bad)]
    with refused(paths[1], "row 31, column 1"):
        for side in split(open_dataset(paths), 0.3, seed=0):
            everything(side)
