"""What a solver is given."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec import structs

from ranvier.backends.executor import Tensors
from ranvier.errors import InputError
from ranvier.estimators.examples import narrowed, used_columns
from ranvier.recipe import Recipe, SparseInput
from ranvier.samples import Samples

TABLE = "layer0.weights"


@dataclass(frozen=True)
class Problem:
    """A network, the estimator's own arrays of `weights`, and the samples to fit them to.

    The engine holds only the rows of the first layer that `rows` picks. The loss that scikit-learn reports is
    the engine's times `loss_factor`, plus the penalty.
    """

    recipe: Recipe
    weights: Tensors
    samples: Samples
    validation: Samples | None
    loss_factor: float
    rows: np.ndarray | slice

    def narrowed(self) -> "Problem":
        """Without the rows that a lazy update never touches. Of a hashed table, that is most."""
        rows = used_columns([each for each in (self.samples, self.validation) if each])
        return replace(
            self,
            recipe=structs.replace(self.recipe, input=SparseInput(features=len(rows))),
            samples=narrowed(self.samples, rows),
            validation=narrowed(self.validation, rows) if self.validation else None,
            rows=rows,
        )

    def taken(self, tensors: Mapping[str, np.ndarray]) -> Tensors:
        """The engine's part of some weights, or of an optimiser's state."""
        return {name: each[self._index(name, each)] for name, each in tensors.items()}

    def put(self, whole: Tensors, parts: Mapping[str, np.ndarray]) -> None:
        """The reverse of `taken`, in place. A tensor that `whole` lacks starts at zero."""
        for name, part in parts.items():
            if name not in whole:
                shape = list(part.shape)
                if _by_rows(name, part):
                    shape[-2] = len(self.weights[TABLE])
                whole[name] = np.zeros(shape, part.dtype)
            whole[name][self._index(name, part)] = part

    def _index(self, name: str, tensor: np.ndarray) -> Any:
        return np.s_[..., self.rows, :] if _by_rows(name, tensor) else ...

    def finish(self, weights: Tensors) -> None:
        if not all(np.isfinite(each).all() for each in weights.values()):
            raise InputError(
                "training diverged to non-finite parameter weights; "
                "scale X and y, or lower learning_rate_init"
            )
        self.put(self.weights, weights)


def _by_rows(name: str, tensor: np.ndarray) -> bool:
    """The table and its moments. Deeper names, as of a covariance of its deltas, have other axes."""
    return TABLE in (name, name.rpartition(".")[0]) and tensor.ndim >= 2


def squared_norm(weights: Mapping[str, np.ndarray]) -> float:
    """Without the biases. It avoids BLAS, whose threads would go on spinning on the engine's cores."""
    matrices = (each for each in weights.values() if each.ndim == 2)
    return sum(float(np.einsum("ij,ij->i", each, each).sum(dtype=np.float64)) for each in matrices)
