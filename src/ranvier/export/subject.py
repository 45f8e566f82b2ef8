"""What an export is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ranvier.backends.engine import Hardware
from ranvier.data import Data
from ranvier.data.preprocessor import Preprocessor
from ranvier.errors import InputError, spell_option
from ranvier.export.checks import PROBE_POSITIONS, Weights
from ranvier.plan.samples import Samples
from ranvier.recipe import Recipe
from ranvier.recipe.inputs import ChessInput


class Trained(Protocol):
    """A `Model`, which is defined above this level."""

    @property
    def recipe(self) -> Recipe: ...

    @property
    def fitted(self) -> Preprocessor: ...

    @property
    def weights(self) -> Weights: ...

    def predict(self, data: Data) -> np.ndarray: ...

    def predict_proba(self, data: Data) -> np.ndarray: ...


@dataclass(frozen=True)
class Subject:
    """A model, and the user's data to check its export on. `first_block` gives samples and raw outputs."""

    model: Trained
    data: Data | None
    first_block: Callable[[Data], tuple[Samples, np.ndarray]]
    hardware: Hardware

    def probe(self) -> tuple[Samples, np.ndarray]:
        if self.data is None and not isinstance(self.model.recipe.input, ChessInput):
            raise InputError(
                "the export must be checked on samples, and only chess networks have built-in ones; give "
                f"some with {spell_option('data')}"
            )
        return self.first_block(PROBE_POSITIONS if self.data is None else self.data)
