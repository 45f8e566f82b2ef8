"""The whole description of a training run."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from ranvier.plan.operations import Precision
from ranvier.recipe.cluster import Cluster
from ranvier.recipe.file_layout import FileLayout
from ranvier.recipe.filters import Filter
from ranvier.recipe.historical.classic_natural import ClassicNaturalGradient
from ranvier.recipe.historical.sign_confidence import SignConfidence
from ranvier.recipe.historical.workers import Workers
from ranvier.recipe.inputs import DenseInput, Input, SparseInput, TableInput
from ranvier.recipe.layers import Layer, Sampled, Sparse
from ranvier.recipe.losses import BinaryCrossEntropy, Loss
from ranvier.recipe.members import MAX_MEMBERS
from ranvier.recipe.optimizers.first_order import SGD, Adam, RMSProp
from ranvier.recipe.optimizers.natural import NaturalGradient
from ranvier.recipe.schedules import Schedule
from ranvier.recipe.section import (
    MAX_BATCH_SIZE,
    MAX_LAYERS,
    Count,
    Name,
    NonNegative,
    Positive,
    Section,
    ShareBelowOne,
)

Optimizer = SGD | Adam | RMSProp | NaturalGradient | ClassicNaturalGradient | SignConfidence


class Checkpoints(Section, frozen=True, kw_only=True):
    """A checkpoint is saved when either interval has passed, and at the end.

    The newest `keep` checkpoints are kept, and so is the one with the lowest validation loss. With
    `keep_models`, the model is also kept after every `every_epochs` epochs. With `export`, those models are
    kept and also exported in that format, using `export_settings`.
    """

    every_epochs: Count = 10
    every_minutes: Positive = 5
    keep: Count = 2
    keep_models: bool = False
    export: str | None = None
    export_settings: dict[str, Any] | None = None


class Recipe(Section, frozen=True, kw_only=True):
    """A network and how to train it.

    It trains `members` copies of the layers from different random weights, and predicts their mean output.
    A classifier predicts the class `positive` if its probability is at least `threshold`.

    An epoch is one pass over the data or, with `samples_per_epoch`, that many samples of reshuffled passes.
    Without `interleave`, each pass reads one file, and the files take turns.
    Files larger than `shuffle_buffer_mb` are streamed, and shuffled in windows of that size.
    `valid_fraction` of the data is held out, unless the run has other validation data. With `valid_last`, the
    last rows are held out.

    With `patience`, a run stops after that many epochs with no better validation loss, and keeps its best
    weights. It also stops at `target_loss`, after `max_samples` or after `max_minutes`, whichever is first.

    `skip_backward` leaves samples out of the backward pass: those that are predicted correctly ("right"),
    those with a loss below a given number, or those that your own registered rule selects.
    A lower `precision` lets the device round the operands of dense matmuls in training.
    Unless `compensate_momentum` is false, a lazily updated row makes up for its missed momentum steps.

    Weights stay within the range of the types that `export` lists. With `quantize`, weights and activations
    are also rounded as in the engine.
    With `fit_temperature`, a finished classifier's last layer is scaled to the lowest loss on held-out rows.
    With `model_bits` of 8, a finished model's tables are rounded to 8 bits and stored that way.
    """

    input: Input
    layers: Annotated[tuple[Layer, ...], Meta(min_length=1, max_length=MAX_LAYERS)]
    loss: Loss
    optimizer: Optimizer = Adam()
    members: Annotated[int, Meta(ge=1, le=MAX_MEMBERS)] = 1
    positive: str | bool | int | float | None = None
    threshold: Annotated[float, Meta(gt=0, lt=1)] | None = None
    batch_size: Annotated[int, Meta(ge=1, le=MAX_BATCH_SIZE)] = 200
    workers: Workers | None = None
    skip_backward: NonNegative | Schedule | Name | None = None
    epochs: Count = 10
    target_loss: NonNegative | None = None
    max_samples: Count | None = None
    max_minutes: Positive | None = None
    samples_per_epoch: Count | None = None
    valid_fraction: ShareBelowOne = 0
    valid_last: bool = False
    patience: Count | None = None
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    filter: Filter = Filter()
    interleave: bool = True
    shuffle: bool = True
    shuffle_buffer_mb: Annotated[float, Meta(gt=0, le=2**24)] = 256
    precision: Precision = "float32"
    compensate_momentum: bool | None = None
    checkpoints: Checkpoints = Checkpoints()
    cluster: Cluster = field(default_factory=Cluster)
    export: FileLayout | None = None
    quantize: bool = False
    fit_temperature: bool = False
    model_bits: Literal[8, 32] = 32

    @property
    def step_size(self) -> int:
        """The samples of one step, in which synchronised workers each take a batch."""
        together = self.workers.count if self.workers and self.workers.mode == "synchronized" else 1
        return self.batch_size * together

    @property
    def network_input(self) -> Input:
        """What the first layers read.

        A table's rows are sparse if any layer is sparse, and otherwise dense.
        """
        if not isinstance(self.input, TableInput):
            return self.input
        is_sparse = any(isinstance(layer, Sparse) for layer in self.layers)
        return (SparseInput if is_sparse else DenseInput)(features=self.input.features)

    @property
    def reads_folds(self) -> bool:
        """Whether training has one more input column: the number of the member that holds the row out."""
        is_a_table = isinstance(self.input, TableInput) and isinstance(self.network_input, DenseInput)
        return self.members > 1 and is_a_table

    @property
    def lists_labels(self) -> bool:
        """Whether a row's targets are the numbers of its labels, and not a column for each label."""
        return isinstance(self.layers[-1], Sampled) and isinstance(self.loss, BinaryCrossEntropy)

    @property
    def layer_names(self) -> list[str]:
        """The names under which tensors are saved. A layer with no name is `layer0`, `layer1` and so on."""
        return [layer.name or f"layer{position}" for position, layer in enumerate(self.layers)]
