"""What `train` asks of preprocessing, and what it gets back."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from ranvier.data import Data, Dataset
from ranvier.data.preprocessor import Preprocessor
from ranvier.errors import InputError, spell_option
from ranvier.readers.datasets import holds_a_table
from ranvier.recipe import Recipe, TableInput, text


@dataclass(frozen=True)
class Request:
    """The arguments of `train`. `earlier` and `fitted` are those of the run or model that it continues."""

    data: Data
    target: Data | None
    sample_weight: Data | None
    valid: Data | float | None
    valid_target: Data | None
    asked: Recipe | None
    changes: Mapping[str, Any]
    earlier: Recipe | None
    fitted: Preprocessor
    splits_by_content: bool = True
    group: Data | None = None
    vectors: Path | None = None

    def __post_init__(self) -> None:
        if self.valid_target is not None and self.valid_data is None:
            raise InputError(
                f"{spell_option('valid_target')} can be used only together with validation data in "
                f"{spell_option('valid')}"
            )

    @property
    def known(self) -> Recipe | None:
        """The recipe with its changes, unless the data has to pick it."""
        recipe = self.asked or self.earlier
        recipe = recipe and text.apply_changes(recipe, self.changes)
        if recipe and self.earlier and recipe.compensate_momentum is None:
            return structs.replace(recipe, compensate_momentum=self.earlier.compensate_momentum)
        return recipe

    @property
    def is_for_a_table(self) -> bool:
        if known := self.known:
            return isinstance(known.input, TableInput)
        if any(key.partition(".")[2] in ("separator", "header", "encoding", "sheet") for key in self.changes):
            return True  # however its cells are separated
        # A frame of numbers with a matrix of targets beside it is read as two arrays.
        is_matrix = math.prod(getattr(self.target, "shape", ())[1:]) != 1
        return holds_a_table(self.data) and not (is_matrix and _holds_numbers(self.data))

    @property
    def valid_data(self) -> Data | None:
        return None if isinstance(self.valid, numbers.Real) else self.valid

    def valid_fraction(self, recipe: Recipe) -> float | None:
        """How much of the training data to hold out."""
        if isinstance(self.valid, numbers.Real):
            return float(self.valid)
        return (recipe.valid_fraction or None) if self.valid is None else None


def _holds_numbers(frame: Any) -> bool:
    try:
        values = np.asarray(frame)
        return values.dtype.kind not in "Mm" and not np.isnan(values.astype(np.float64, copy=False)).any()
    except (TypeError, ValueError):
        return False


@dataclass(frozen=True)
class Prepared:
    recipe: Recipe
    fitted: Preprocessor
    outputs: int  # the network's
    training: Dataset
    valid: Dataset | None
    own_data: Sequence[Dataset]  # all rows of the run's data, as a model reads them
    # If an ensemble's members each hold out their own rows: the parts of `valid`, by member.
    folds: Mapping[int, Dataset] = field(default_factory=dict)
    class_weights: np.ndarray | None = None
    start: Mapping[str, np.ndarray] = field(default_factory=dict)  # some of the first weights
