from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import ranvier

RNG = np.random.default_rng(0)
X = np.uint8(RNG.integers(0, 256, (500, 7)) * (RNG.random((500, 7)) < 0.4))
ROWS = np.arange(500)


@pytest.mark.parametrize("shuffle", [[], ["--shuffle"]])
@pytest.mark.parametrize(
    "inputs", [X, X / 2, sparse.csr_array(X), sparse.csr_array(X > 0), sparse.csr_array(0 * X)]
)
def test_round_trip(inputs, shuffle, command):
    (sparse.save_npz if sparse.issparse(inputs) else np.savez)("x.npz", inputs)
    np.save("y.npy", np.column_stack([ROWS, ROWS]))
    np.save("w.npy", ROWS / 4)
    labels = 2 * ["--target", "y.npy", "--sample-weight", "w.npy"]
    result = command("data", "convert", "x.npz", "x.npz", "out.h5", "--to", "hdf5", *labels, *shuffle)
    assert result.status == 0 and "1,000 samples" in result.stderr
    dense = sparse.csr_array(inputs).toarray()
    with h5py.File("out.h5") as root:
        rows = root["y"][:, 0].astype(int)
        assert_array_equal(np.sort(rows), ROWS.repeat(2))
        assert (rows[:500] == ROWS).all() != bool(shuffle)
        assert_array_equal(root["sample_weight"], rows / 4)
        if sparse.issparse(inputs):
            parts = tuple(root[name][:] for name in ("data", "indices", "indptr"))
            assert_array_equal(sparse.csr_array(parts, tuple(root["shape"])).toarray(), dense[rows])
        else:
            assert root["X"].dtype == (np.uint8 if inputs is X else np.float32)
    (batch,) = ranvier.batches("out.h5", batch_size=1000, shuffle=False)
    assert_array_equal(sparse.csr_array(batch.inputs).toarray(), dense[rows])


def test_mistakes_leave_no_file(command):
    np.save("x.npy", X)
    np.save("bad.npy", np.where(ROWS == 499, np.nan, 0))
    positions = Path(__file__).parents[2] / "demo/positions.bf"
    for arguments, message in [
        (["x.npy", "bad.npy"], "bad.npy exists"),
        (["bad.npy", "out.h5"], "row 499"),
        (["x.npy", "out.h5", "--filter"], "for chess positions"),
        ([positions, "out.h5"], "holds chess positions"),
    ]:
        result = command("data", "convert", *arguments, "--to", "hdf5")
        assert result.status == 2 and message in result.stderr
    assert {path.name for path in Path().iterdir()} == {"x.npy", "bad.npy"}
