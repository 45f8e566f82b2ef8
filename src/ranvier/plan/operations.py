"""The operations that every executor runs. `backends.reference` is their definition in code."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np

from ranvier.plan.operands import (
    Features,
    GradientOf,
    HostTensor,
    IndexField,
    Operand,
    Parameter,
    Setting,
    Value,
)
from ranvier.plan.rules import Number, Rule


@dataclass(frozen=True, eq=False)
class LoadDense:
    """The batch's dense inputs, times `scale`."""

    out: Value
    scale: float


@dataclass(frozen=True)
class EntryDropout:
    """Dropout of a sparse row's stored values, by the `Noise` of their places in the row."""

    key: int
    rate: int
    first_row: int | None = None


@dataclass(frozen=True, eq=False)
class LoadFeatures:
    """The batch's sparse inputs or, given `indices`, one feature for each of their columns.

    If each column is a view, a `SparseMatmul` of them gathers a table's rows by index.

    `widen` maps the features that the batch uses to those that lazy updates count as used. Both are sorted.
    """

    out: Features
    widen: Callable[[np.ndarray], np.ndarray] | None = None
    dropout: EntryDropout | None = None
    indices: Value | None = None


@dataclass(frozen=True, eq=False)
class LoadIndex:
    """An index field of the batch. Its numbers are below 2**24, so a value holds them exactly."""

    out: Value
    field: IndexField


@dataclass(frozen=True, eq=False)
class LoadTargets:
    """The batch's targets. Where one column stands for several, it is a class number, and made one-hot."""

    out: Value


@dataclass(frozen=True, eq=False)
class LoadShares:
    """One column with each sample's share of the batch's mean: its weight times the setting `LOSS_SCALE`."""

    out: Value


@dataclass(frozen=True, eq=False)
class Matmul:
    """`inputs @ weights + bias`, after their transforms.

    With an index in `groups`, the units are equal runs of `out.width`, and a row gets only the run that its
    index names, as after a `Gather`. Its gradients then take the gradient of that run.
    """

    out: Value
    inputs: Value
    weights: Parameter
    bias: Parameter | None
    groups: Value | None = None


@dataclass(frozen=True, eq=False)
class SparseMatmul:
    """For each view, the bias plus its features' rows of the transformed weights; views side by side."""

    out: Value
    inputs: Features
    weights: Parameter
    bias: Parameter | None


@dataclass(frozen=True, eq=False)
class Map:
    """An element-wise rule with one result, over values of one width.

    Its gradient is derived from the rule. For one input, `gradient` may give it instead, as a function of
    (the result's gradient, the result, the input, *settings).
    """

    out: Value
    rule: Rule
    inputs: tuple[Value, ...]
    settings: tuple[int, ...] = ()
    gradient: Callable[..., Number] | None = None


@dataclass(frozen=True, eq=False)
class Noise:
    """Uniform numbers in [0, 1): a hash of the key, the step, the row's place in the batch and the column.

    Where the batch is a share of a larger one, the setting `first_row` says where it starts.
    """

    out: Value
    key: int
    first_row: int | None = None


@dataclass(frozen=True, eq=False)
class RowDots:
    """The dot products of each row of `inputs` with the rows of a table that its `features` list."""

    out: Value
    inputs: Value
    features: Features
    weights: Parameter


@dataclass(frozen=True, eq=False)
class RowSums:
    """The gradient of the inputs of `RowDots`: the sum of the listed rows, times their `amounts`."""

    out: Value
    amounts: Value
    features: Features
    weights: Parameter


@dataclass(frozen=True, eq=False)
class Sample:
    """Random indices below `count`: a hash of the key, the column, the step and any `indices` of the row.

    Each is uniform, but in `skew` draws of 256 it is then halved a hashed number of times, below `halvings`,
    which comes near to Zipf's law. Unless it goes `by_step`, the step counts as 0.
    """

    out: Value
    indices: Value | None
    count: int
    key: int
    skew: int
    by_step: bool

    @property
    def halvings(self) -> int:
        return max(self.count.bit_length() - 1, 1)

    def measure_chance(self, index: Number) -> Number:
        """The probability that a draw gives this index."""
        sizes = (self.count / 2**halving for halving in range(self.halvings))
        skewed = reduce(operator.add, (np.clip(size - index, 0, 1) * (1 / size) for size in sizes))
        return skewed * (self.skew / 256 / self.halvings) + (1 - self.skew / 256) / self.count


@dataclass(frozen=True)
class Piece:
    """`width` columns of `source` from `start`, or zeros where there is no source."""

    source: Value | None
    start: int
    width: int


@dataclass(frozen=True, eq=False)
class Concat:
    """Pieces side by side: slices, concatenations, and the gradients of both."""

    out: Value
    pieces: tuple[Piece, ...]


@dataclass(frozen=True, eq=False)
class Transpose:
    """Each row of `inputs`, read as a matrix of `columns` columns, transposed."""

    out: Value
    inputs: Value
    columns: int


@dataclass(frozen=True, eq=False)
class Reduce:
    """One column with the sum of each row."""

    out: Value
    inputs: Value


@dataclass(frozen=True, eq=False)
class Broadcast:
    """A value of one column in every column, or a parameter of one row in every row."""

    out: Value
    source: Value | Parameter


@dataclass(frozen=True, eq=False)
class Gather:
    """Each view of `inputs` is equal runs of columns. Keeps the run that the row's `index` names."""

    out: Value
    inputs: Value
    index: Value


@dataclass(frozen=True, eq=False)
class Scatter:
    """The gradient of `Gather`: zeros, with each view of `inputs` in the run that the row's `index` names."""

    out: Value
    inputs: Value
    index: Value


@dataclass(frozen=True, eq=False)
class RuleLoss:
    """Adds the weighted loss to the step's total, and gives the gradient of the batch's weighted mean.

    The rule maps an output and its targets to (loss, gradient). With `n` targets for each output, a
    sample's targets are `n` runs of `outputs.width` columns.
    """

    out: Value
    outputs: Value
    rule: Rule
    settings: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class SoftmaxLoss:
    """As `RuleLoss`, for cross-entropy. One target column holds a class number; more hold probabilities."""

    out: Value
    outputs: Value


@dataclass(frozen=True, eq=False)
class InputGradient:
    """`out_grads @ weights.T`, where `out_grads` is the gradient of a matmul's output."""

    out: Value
    out_grads: Value
    weights: Parameter
    groups: Value | None = None


@dataclass(frozen=True, eq=False)
class WeightGradient:
    """The gradient of `parameter` is `inputs.T @ out_grads`."""

    parameter: Parameter
    inputs: Value
    out_grads: Value
    groups: Value | None = None


@dataclass(frozen=True, eq=False)
class TableGradient:
    """The gradient of each row that the batch touches, summed over the views.

    With `amounts`, those are the values of the features.
    """

    parameter: Parameter
    inputs: Features
    out_grads: Value
    amounts: Value | None = None


@dataclass(frozen=True, eq=False)
class BiasGradient:
    """The gradient of `parameter` is the sum of `out_grads` over the rows and the views."""

    parameter: Parameter
    out_grads: Value
    groups: Value | None = None


@dataclass(frozen=True, eq=False)
class SumOfSquares:
    """Puts the sum of the squares of all elements of `terms` in a setting, for later operations."""

    setting: int
    terms: tuple[Value | GradientOf, ...]


@dataclass(frozen=True, eq=False)
class LimitNorms:
    """Scales down each column of a dense layer's weights whose length exceeds the setting `limit`."""

    parameter: Parameter
    limit: int


@dataclass(frozen=True, eq=False)
class HostStage:
    """Calls Python with the step's row of settings and an array for each operand.

    What it `writes` and does not `read` holds what an earlier stage left there, and an operand's array stays
    in place through a step, so work can go on between two stages. Stages run in order, on any one thread,
    while other threads do what does not depend on them. At most one value is written, and it is a new one.
    With the setting `when`, it runs only in steps where that is not zero, and writes no value or gradient.
    A GPU refuses a stage unless it `suits_gpu`: it is seldom due, or the trip to the host is its purpose.
    With `on_device` there is no trip: it gets the places of its values and gradients in the GPU's memory.
    Given the gradient of its value, `gradient` makes the stage that writes the gradient of the one it reads.
    """

    name: str
    function: Callable[[np.ndarray, Mapping[Operand, np.ndarray]], None]
    reads: tuple[Operand, ...] = ()
    writes: tuple[Operand, ...] = ()
    changes_settings: bool = False
    when: int | None = None
    suits_gpu: bool = False
    on_device: bool = False
    gradient: Callable[[Value], "HostStage"] | None = None

    @property
    def operands(self) -> list[Operand]:
        return list(dict.fromkeys(self.reads + self.writes))

    @property
    def out(self) -> Value | None:
        return next((each for each in self.writes if isinstance(each, Value)), None)


@dataclass(frozen=True)
class LazyDecay:
    """Makes an update lazy: only the rows of a table that the batch touches are stepped.

    On a zero gradient the weights and each moment would only shrink, by a factor a step. Each has a clock:
    the sum of the logarithms of those factors so far. A row remembers the clocks at its last update in the
    tensor `seen`, float64 (rows, 1 + moments), so `exp(clock - seen)` is what it has missed. It gets that
    before it is used. `before` and `after` are the settings that hold the clocks around this step.

    If a tensor is `shown`, the factor that it missed is the last array that the update's rule gets.

    The clock of a `released` moment is that of the weights, but for steps with a factor of zero. A row that
    has missed one of those first adds `released_share` times the moment to its weights.
    """

    seen: str
    before: tuple[int, ...]
    after: tuple[int, ...]
    shown: int = 0  # the number of a moment, from 1
    released: int = 0  # likewise
    released_share: float = 0


@dataclass(frozen=True, eq=False)
class Factors:
    """A constant for each element of a parameter: its row's number times its column's. Both are float32."""

    rows: np.ndarray
    columns: np.ndarray


@dataclass(frozen=True, eq=False)
class Update:
    """Steps a parameter with a rule from (gradient, weights, *moments) to (weights, *moments).

    The gradient is the sum of those that earlier operations gave. Any `factors` follow the moments, and
    then any `limits`, which are a float32 number for each row of a table.
    The moment named `offset` is added to the weights wherever they leave training, as for an average.
    """

    parameter: Parameter
    moments: tuple[str, ...]
    rule: Rule
    settings: tuple[int, ...]
    catch_up: LazyDecay | None = None
    factors: Factors | None = None
    offset: str | None = None
    limits: np.ndarray | None = None


# These have no weights, and make each row from its own sample alone, so any rank can run them as they are.
RowWise = (
    LoadDense
    | LoadTargets
    | LoadShares
    | LoadIndex
    | Map
    | Sample
    | Concat
    | Transpose
    | Reduce
    | Gather
    | Scatter
    | RuleLoss
    | SoftmaxLoss
)
Gradient = WeightGradient | TableGradient | BiasGradient
Operation = (
    RowWise
    | LoadFeatures
    | Noise
    | Broadcast
    | Matmul
    | SparseMatmul
    | RowDots
    | RowSums
    | InputGradient
    | Gradient
    | SumOfSquares
    | LimitNorms
    | HostStage
    | Update
)
Groupable = Matmul | InputGradient | WeightGradient | BiasGradient
Source = LoadDense | LoadFeatures | LoadIndex | Sample
TrainingOnly = (
    LoadTargets
    | LoadShares
    | Noise
    | RuleLoss
    | SoftmaxLoss
    | Scatter
    | RowSums
    | InputGradient
    | Gradient
    | SumOfSquares
    | LimitNorms
    | Update
)


def operands_read(operation: Operation) -> list[Operand]:
    if isinstance(operation, HostStage):
        return list(operation.reads)
    fields = (each for name, each in vars(operation).items() if name != "out")
    items = (item for each in fields for item in (each if isinstance(each, tuple) else [each]))
    sources = (item.source if isinstance(item, Piece) else item for item in items)
    return [source for source in sources if isinstance(source, Operand)]


def values_read(operation: Operation) -> list[Value]:
    return [each for each in operands_read(operation) if isinstance(each, Value)]


def value_written(operation: Operation) -> Value | None:
    out = getattr(operation, "out", None)
    return out if isinstance(out, Value) else None


def drop_unused(operations: Sequence[Operation], outputs: Value) -> tuple[Operation, ...]:
    """The operations, without those that only write a value which nothing reads."""
    kept, needed = [], {outputs}
    for op in reversed(operations):
        out = value_written(op)
        if not out or out in needed or isinstance(op, HostStage | RuleLoss | SoftmaxLoss):
            kept.append(op)
            needed.update(values_read(op))
    return tuple(reversed(kept))


@dataclass(frozen=True)
class RunningLog:
    """A setting that holds one of a `LazyDecay`'s clocks: the sum of `log(factor)` over the steps so far."""

    name: str
    factor: Setting
    includes_this_step: bool


# What an executor may round the operands of dense products to. Sums and weights stay float32.
Precision = Literal["float32", "tf32", "bf16"]


SharingMode = Literal["hogwild", "token-passing", "synchronized"]


@dataclass(frozen=True)
class Sharing:
    """Several workers, each with a minibatch of its own. A synchronised plan's batch is all of them."""

    mode: SharingMode
    workers: int
    final_wait: bool = True

    @property
    def is_independent(self) -> bool:
        return self.mode != "synchronized"


@dataclass(frozen=True, eq=False)
class Plan:
    """One training step or one prediction, for batches of up to `batch_size` rows.

    Each value is written once, and only `LimitNorms` and host stages use a parameter after its `Update`.
    """

    operations: tuple[Operation, ...]
    parameters: tuple[Parameter, ...]
    settings: tuple[Setting | RunningLog, ...]
    inputs: Value | Features
    outputs: Value
    batch_size: int
    precision: Precision = "float32"
    sharing: Sharing | None = None

    @property
    def updates(self) -> list[Update]:
        return [operation for operation in self.operations if isinstance(operation, Update)]

    @property
    def losses(self) -> list[RuleLoss | SoftmaxLoss]:
        """One for each member of an ensemble. They read the same targets, and an executor adds them up."""
        return [each for each in self.operations if isinstance(each, RuleLoss | SoftmaxLoss)]

    @property
    def features(self) -> Features | None:
        """What the sparse layers read."""
        return next((each.inputs for each in self.operations if isinstance(each, SparseMatmul)), None)

    def list_tables(self, features: Features) -> list[Parameter]:
        """The tables whose rows these features select."""
        readers = (each for each in self.operations if isinstance(each, SparseMatmul | RowDots))
        return [each.weights for each in readers if features in vars(each).values()]

    @property
    def transformed(self) -> list[Parameter]:
        """The parameters that have a transform, except tables, since a step needs only some of their rows."""
        tables = {each.weights for each in self.operations if isinstance(each, SparseMatmul)}
        return [each for each in self.parameters if each.transform and each not in tables]

    @property
    def index_fields(self) -> list[IndexField]:
        return [operation.field for operation in self.operations if isinstance(operation, LoadIndex)]

    def locate(self, field: IndexField) -> tuple[int, int]:
        """The field's first column and the total number of columns, with all index fields side by side."""
        widths = [each.width for each in self.index_fields]
        return sum(widths[: self.index_fields.index(field)]), sum(widths)

    @property
    def model_parameters(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if not parameter.auxiliary]

    @property
    def host_stages(self) -> list[HostStage]:
        return [operation for operation in self.operations if isinstance(operation, HostStage)]

    @property
    def host_tensors(self) -> list[HostTensor]:
        operands = (each for stage in self.host_stages for each in stage.operands)
        return list(dict.fromkeys(each for each in operands if isinstance(each, HostTensor)))
