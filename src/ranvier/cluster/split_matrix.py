"""A matrix that is split by columns among the ranks."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ranvier.cluster.codec import BufferPool, Codec
from ranvier.cluster.compressed import floats
from ranvier.cluster.exchanges import Term, all_gather, all_reduce, share_of
from ranvier.cluster.ranks import world
from ranvier.errors import InputError


class SplitMatrix:
    """A float32 matrix `W` that is split by columns among the ranks. It starts at zero.

    This rank holds `W[:, columns]` as `local`, which you can fill and update.

    Every rank must make the same calls with the same arguments. Results are sent in 32, 16 or 8 `bits`, and
    are the same on every rank. `inputs` may be a SciPy sparse matrix.
    """

    shape: tuple[int, int]
    columns: slice
    local: np.ndarray

    def __init__(self, rows: int, units: int, *, bits: int = 32) -> None:
        self._ranks, self._room, self._bits = world(), BufferPool(Codec()), bits
        if bits not in (32, 16, 8):
            raise InputError(f"bits must be 32, 16 or 8, not {bits}")
        if rows < 1 or units < self._ranks.size:
            raise InputError(
                f"a matrix of {rows} by {units} is too small to split among {self._ranks.size} ranks; it "
                "needs at least one row, and one column per rank"
            )
        self.shape, self.columns = (rows, units), share_of(units, self._ranks)
        self.local = np.zeros((rows, self.columns.stop - self.columns.start), np.float32)

    @classmethod
    def of(cls, whole: ArrayLike, *, bits: int = 32) -> Self:
        """Split an existing matrix. Only this rank's columns are copied, so `whole` may be memory-mapped."""
        whole = np.asarray(whole)
        if whole.ndim != 2:
            raise InputError(f"expected a matrix, not an array of the shape {whole.shape}")
        matrix = cls(*whole.shape, bits=bits)
        matrix.local[...] = floats(whole[:, matrix.columns], "the matrix")
        return matrix

    def product(self, inputs: Any) -> np.ndarray:
        """`inputs @ W`."""
        with self._ranks.together():
            own = floats(self._check_matrix(inputs, "inputs", 0) @ self.local, "the inputs")
            self._compare(len(own))
            out = np.empty((len(own), self.shape[1]), np.float32)
            self._ranks.start(all_gather(self._ranks, self._room, self._bits, out, own))()
        return out

    def input_gradient(self, deltas: ArrayLike) -> np.ndarray:
        """`deltas @ W.T`."""
        with self._ranks.together():
            out = self._own_deltas(deltas) @ self.local.T
            self._compare(len(out))
            self._ranks.start(all_reduce(self._ranks, self._room, [Term(out, self._bits)]))()
        return np.asarray(out)

    def weight_gradient(self, inputs: Any, deltas: ArrayLike) -> np.ndarray:
        """This rank's columns of `inputs.T @ deltas`, in the shape of `local`. Nothing is sent."""
        inputs, own = self._check_matrix(inputs, "inputs", 0), self._own_deltas(deltas)
        if inputs.shape[0] != len(own):
            raise InputError(f"the inputs have {inputs.shape[0]} rows, but the deltas have {len(own)}")
        return floats(inputs.T @ own, "the inputs")

    def _own_deltas(self, deltas: ArrayLike) -> np.ndarray:
        return floats(self._check_matrix(np.asarray(deltas), "deltas", 1)[:, self.columns], "the deltas")

    def _check_matrix(self, matrix: Any, what: str, axis: int) -> Any:
        matrix = matrix if hasattr(matrix, "tocsr") else floats(matrix, f"the {what}")
        if matrix.ndim != 2 or matrix.shape[1] != self.shape[axis]:
            raise InputError(
                f"expected {what} with {self.shape[axis]} columns, but got the shape {matrix.shape}"
            )
        return matrix

    def _compare(self, batch: int) -> None:
        if len(calls := set(self._ranks.gather((batch, self.shape, self._bits)))) > 1:
            raise InputError(
                f"every rank must use the same batch size, shape and bits, but they use {sorted(calls)}"
            )
