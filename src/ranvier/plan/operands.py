"""What operations work on. Values, features and parameters are compared by identity."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ranvier.plan.initial import Initial
from ranvier.plan.rules import Number, Rule


@dataclass(frozen=True, eq=False)
class Value:
    """A matrix with one row for each sample of the batch. Its `views` lie side by side."""

    width: int
    views: int = 1


@dataclass(frozen=True, eq=False)
class Factorizer:
    """Adds to each of a table's first features its virtual rows, which are stored after all `features`."""

    features: int
    virtual_of: (
        np.ndarray
    )  # int32 (first features, virtual rows for each), counted from the table's first row

    @cached_property
    def stored_rows(self) -> int:
        return int(self.virtual_of.max()) + 1

    def apply(self, stored: np.ndarray) -> np.ndarray:
        table = stored[: self.features].copy()
        for rows in self.virtual_of.T:
            table[: len(rows)] += stored[rows]
        return table

    def pass_back(self, gradient: np.ndarray) -> np.ndarray:
        """Turn the gradient of the folded table into the gradient of the stored tensor."""
        used = np.flatnonzero(gradient[: len(self.virtual_of)].any(axis=1))
        stored = np.pad(gradient, [(0, self.stored_rows - len(gradient)), (0, 0)])
        np.add.at(stored, self.virtual_of[used], gradient[used, np.newaxis])
        return stored

    def list_rows(self, features: np.ndarray) -> np.ndarray:
        """The stored rows that some features use. Both are in increasing order."""
        return np.append(features, np.unique(self.virtual_of[features[features < len(self.virtual_of)]]))


@dataclass(frozen=True)
class Grid:
    """How an engine holds a tensor: the largest size that fits in each run of rows, and how it is rounded.

    The weights are multiples of `1 / scale`, and their layer's inputs of `1 / input_scale`.
    """

    limits: tuple[tuple[slice, float], ...] = ()
    scale: float | None = None
    input_scale: float | None = None

    def limit_rows(self, rows: int) -> np.ndarray:
        """float32 (rows,). It is infinite where there is no limit."""
        limits = np.full(rows, np.inf, np.float32)
        for run, limit in self.limits:
            limits[run] = np.minimum(limits[run], limit)
        return limits


@dataclass(frozen=True, eq=False)
class Transform:
    """What a stored tensor passes through before it is used. The gradient passes straight back.

    First it is folded: a table's `factorizer` is applied, or the parameter `shared` is added to each run of
    as many units as that has. The sum is then held within ±`limit`, and rounded to multiples of `1 / scale`.
    """

    factorizer: Factorizer | None = None
    shared: "Parameter | None" = None
    limit: float | None = None
    scale: float | None = None

    @cached_property
    def rule(self) -> Rule | None:
        """What follows the folding."""
        return Rule(lambda folded: (self._round(folded),), 1) if self.limit or self.scale else None

    def fold(self, stored: np.ndarray, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        """A tensor that is folded already, or whose shared part `tensors` lacks, stays as it is."""
        if self.factorizer and len(stored) == self.factorizer.stored_rows:
            return self.factorizer.apply(stored)
        if self.shared and self.shared.name in tensors:
            return np.asarray(
                stored + np.tile(tensors[self.shared.name], stored.shape[-1] // self.shared.units)
            )
        return stored

    def apply(self, stored: np.ndarray, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.asarray(self._round(self.fold(stored, tensors)))

    def _round(self, weights: Number) -> Number:
        if self.limit:
            weights = np.clip(weights, -self.limit, self.limit)
        return np.floor(weights * self.scale + 0.5) * (1 / self.scale) if self.scale else weights


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """How a fixed-size record becomes binary features, once for each of its views.

    `compile` returns a C function (see `system.jit.native`) with the signature `DECODER`. Given a checked
    record, it writes `indices[entry * views + view]` and returns the number of entries.
    `translate` returns the same as CUDA C: `__device__ int decode(const unsigned char*, unsigned*)`.
    `virtual_rows[i]` lists the factoriser's rows that feature `i` also switches on, counted from 0.
    The features after its last row have none.
    """

    DECODER = "int64(CPointer(uint8), CPointer(uint32))"

    name: str
    record_bytes: int
    features: int
    views: int
    max_active: int
    compile: Callable[[], Any]
    translate: Callable[[], str]
    virtual_rows: np.ndarray | None = None  # int32 (features, rows for each)
    grouping_bytes: tuple[int, int] | None = None  # records that agree in these use much the same features
    is_chess: bool = False  # whether its records can be chess positions
    # int8 (first features,): 1 to 5 for the viewer's pawn to queen, negative for the enemy's, and else 0.
    pieces: np.ndarray | None = None

    @cached_property
    def cuda_source(self) -> str:
        return self.translate()

    @property
    def virtual_features(self) -> int:
        return 0 if self.virtual_rows is None else int(self.virtual_rows.max()) + 1

    @cached_property
    def factorizer(self) -> Factorizer | None:
        return (
            None
            if self.virtual_rows is None
            else Factorizer(self.features, self.features + self.virtual_rows)
        )


@dataclass(frozen=True, eq=False)
class Features:
    """A sparse field of the batch: rows with values, or binary features in one or more `views`.

    A view of binary features has up to `max_active`. They come from a `feature_set`, or from indices.
    """

    count: int
    views: int = 1
    max_active: int | None = None
    feature_set: FeatureSet | None = None


@dataclass(frozen=True)
class IndexField:
    """A field of the batch with `width` whole numbers below `count` for each sample, such as its bucket.

    `read` gives them for some records, as int32 (rows, width). Fields of one name are the same field.
    """

    name: str
    count: int
    width: int
    read: Callable[[np.ndarray], np.ndarray] = field(compare=False)


@dataclass(frozen=True, eq=False)
class Parameter:
    """A tensor of weights, (inputs, units), or of biases, (units,).

    In training it passes through its `transform` before each use. A parameter that is the `result_of` a
    transform has passed through it once, when it was set, so prediction and export see what training used.
    An `auxiliary` one serves training alone: checkpoints hold it, and models do not.
    A prediction's may be the `transpose_of` the model's tensor of that name.
    Training keeps it, once folded, within the limits of its `grid`.
    """

    name: str
    shape: tuple[int, ...]
    initial: Initial
    transform: Transform | None = None
    result_of: Transform | None = None
    auxiliary: bool = False
    grid: Grid = Grid()
    decays: bool = True  # under an optimiser's weight decay
    transpose_of: str | None = None

    @property
    def factorizer(self) -> Factorizer | None:
        return self.transform.factorizer if self.transform else None

    @property
    def shared(self) -> "Parameter | None":
        return self.transform.shared if self.transform else None

    @property
    def layer(self) -> str:
        return self.name.partition(".")[0]

    @property
    def rows(self) -> int:
        return self.shape[0] if len(self.shape) == 2 else 1

    @property
    def virtual_rows(self) -> int:
        """The last rows, which only a factoriser reads. They start at zero."""
        return self.rows - self.factorizer.features if self.factorizer else 0

    @property
    def units(self) -> int:
        return self.shape[-1]


@dataclass(frozen=True)
class GradientOf:
    """The sum of a parameter's gradients so far, in its shape. A lazy table's has only its `RowsOf`."""

    parameter: Parameter


@dataclass(frozen=True)
class RowsOf:
    """The rows of a table that its update will step, in ascending order."""

    parameter: Parameter


@dataclass(frozen=True)
class HostTensor:
    """State that only host stages use. It is float64, starts at zero, and is kept in checkpoints."""

    name: str
    shape: tuple[int, ...]


Operand = Value | Parameter | GradientOf | RowsOf | HostTensor


@dataclass(frozen=True)
class Clock:
    """Consecutive steps: their numbers from 1, and the epochs finished before each (2.5 is mid-third).

    `earlier_steps` were taken by the run whose optimiser state this one took over. Each step has `rows`
    samples of a total `weight`, after `samples` others. `losses` has the watched loss of each finished epoch.
    """

    step: np.ndarray
    epoch: np.ndarray
    total_epochs: float
    earlier_steps: int = 0
    samples: np.ndarray | float = 0
    rows: np.ndarray | float = 1
    losses: tuple[float, ...] = ()
    weight: np.ndarray | float = 1


# A number that may differ from step to step. Operations refer to one by its column in the settings table.
Setting = Callable[[Clock], np.ndarray | float]

# The columns that every settings table starts with.
STEP = 0
LOSS_SCALE = 1  # one over the total sample weight of the batch, or of an average worker's share
FIRST_PLANNED_SETTING = 2
