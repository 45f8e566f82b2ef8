"""Predictions on a run's held-out rows, each by a network that has not trained on that row."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from ranvier.backends.engine import Hardware
from ranvier.cluster.strategy import Strategy
from ranvier.data import Dataset
from ranvier.models.inference import Inference
from ranvier.recipe import Recipe
from ranvier.recipe.members import select_member


@dataclass(frozen=True)
class HeldOutRows:
    """If an ensemble's members each hold out their own rows, `folds` has the parts of `whole` by member."""

    whole: Dataset
    folds: Mapping[int, Dataset] = field(default_factory=dict)


class HeldOutInference(Inference):
    def __init__(
        self,
        recipe: Recipe,
        weights: Mapping[str, np.ndarray],
        hardware: Hardware,
        strategy: Strategy,
        rows: HeldOutRows,
    ) -> None:
        super().__init__(recipe, weights, hardware, strategy, first_member=bool(rows.folds))
        self._rows, self._members = rows, recipe.members

    def take_parts(self, weights: Mapping[str, np.ndarray], shift: int = 0) -> Iterator[Dataset]:
        """Yield each part of the rows, with its member's weights loaded (another member's with `shift`)."""
        if not self._rows.folds:
            self.predictor.set_weights(weights)
            yield self._rows.whole
        for member, dataset in self._rows.folds.items():
            self.predictor.set_weights(select_member(weights, (member + shift) % self._members))
            yield dataset
