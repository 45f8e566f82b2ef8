"""The workloads, and the job and result that pass between the benchmark and a contender."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

LEARNING_RATE = 0.001


@dataclass(frozen=True)
class Workload:
    """A network, its training settings, and the length of an epoch in steps on each kind of device.

    One that `predicts` is not trained on the clock: its step is a call that predicts a batch. With
    `fit_passes`, Ranvier's epoch is a whole `fit` of an estimator, which passes over the data so many times.
    """

    name: str
    input: Literal["chess768", "halfkp", "halfka", "threats", "king-buckets", "images", "text", "words"]
    units: tuple[int, ...]
    activation: Literal["relu", "screlu", "crelu"]
    batch_size: int
    cpu_steps: int
    cuda_steps: int = 0
    weight_decay: float = 0.0
    clip_weights: float | None = None
    result_weight: float = 0.0
    score_scale: float = 400.0
    predicts: bool = False
    precision: Literal["float32", "bf16"] = "float32"
    fit_passes: int = 0

    @property
    def is_chess(self) -> bool:
        """Whether a sample is a position, which the first layer sees from both sides."""
        return self.input in ("chess768", "halfkp") or self.has_stacks

    @property
    def has_stacks(self) -> bool:
        """Whether it is the built-in recipe of its name, with pairwise products and layer stacks."""
        return self.input in ("halfka", "threats", "king-buckets")

    def reshaped(self, name: str, width: int, batch_size: int, cpu_steps: int) -> "Workload":
        """The same with hidden layers of another width, on the CPU only."""
        units = (*[width] * (len(self.units) - 1), self.units[-1])
        return replace(self, name=name, units=units, batch_size=batch_size, cpu_steps=cpu_steps, cuda_steps=0)

    def predicting(self, name: str, batch_size: int, cpu_steps: int) -> "Workload":
        """Prediction with the same network, on the CPU only."""
        return replace(self.reshaped(name, self.units[0], batch_size, cpu_steps), predicts=True)


_CHESS = Workload(
    "chess-128",
    "chess768",
    (128, 1),
    "screlu",
    batch_size=16384,
    cpu_steps=128,
    cuda_steps=512,
    weight_decay=0.01,
    clip_weights=1.98,
    result_weight=0.75,
)
_SMALL = Workload("dense-small", "images", (100, 10), "relu", batch_size=200, cpu_steps=1200, cuda_steps=3000)
_LARGE = replace(
    _SMALL, name="dense-large", units=(1024, 1024, 10), batch_size=128, cpu_steps=128, cuda_steps=1500
)
_BF16 = Workload("bf16-by-240", "images", (960, 768, 10), "relu", 240, cpu_steps=128, precision="bf16")
_TEXT = Workload("text", "text", (128, 24), "relu", batch_size=128, cpu_steps=512, cuda_steps=1500)

_MAIN = (
    _CHESS,
    replace(_CHESS, name="chess-512", units=(512, 1), cpu_steps=32, cuda_steps=256),
    _CHESS.reshaped("chess-1024", 1024, 16384, cpu_steps=16),
    Workload(
        "halfkp",
        "halfkp",
        (768, 8, 32, 1),
        "relu",
        batch_size=16384,
        cpu_steps=8,
        cuda_steps=96,
        result_weight=0.5,
        score_scale=400 / 2.315,
    ),
    Workload("stockfish-15", "halfka", (1024, 16, 32, 1), "crelu", batch_size=16384, cpu_steps=4),
    Workload("stockfish-19", "threats", (1024, 32, 32, 1), "crelu", batch_size=16384, cpu_steps=4),
    Workload(
        "chess-layers", "king-buckets", (1024, 16, 32, 1), "crelu", 16384, cpu_steps=4, result_weight=0.75
    ),
    _SMALL,
    _LARGE,
    _BF16,
    replace(_BF16, name="bf16-by-960", batch_size=960, cpu_steps=32),
    _TEXT,
    replace(_SMALL.reshaped("fit-dense", 120, 200, cpu_steps=1200), fit_passes=4),
    replace(_TEXT.reshaped("fit-text", 128, 128, cpu_steps=312), fit_passes=4),
    Workload("word-vectors", "words", (64, 128, 1), "relu", batch_size=512, cpu_steps=256),
    _SMALL.predicting("predict-small-row", 1, cpu_steps=4000),
    _LARGE.predicting("predict-large-row", 1, cpu_steps=1000),
    _SMALL.predicting("predict-small-batch", 10_000, cpu_steps=24),
    _LARGE.predicting("predict-large-batch", 10_000, cpu_steps=2),
)
# Shapes that nothing is tuned to.
_SHAPES = (
    _CHESS.reshaped("chess-96-by-32", 96, 32, cpu_steps=4000),
    _CHESS.reshaped("chess-200-by-1000", 200, 1000, cpu_steps=500),
    _CHESS.reshaped("chess-1536", 1536, 16384, cpu_steps=6),
    _SMALL.reshaped("dense-96-by-32", 96, 32, cpu_steps=3000),
    _SMALL.reshaped("dense-200-by-1000", 200, 1000, cpu_steps=100),
    _SMALL.reshaped("dense-1536", 1536, 128, cpu_steps=128),
    _BF16.reshaped("bf16-200-by-1000", 200, 1000, cpu_steps=100),
    _BF16.reshaped("bf16-1536-by-100", 1536, 100, cpu_steps=64),
    _TEXT.reshaped("text-96-by-32", 96, 32, cpu_steps=1000),
    _TEXT.reshaped("text-200-by-1000", 200, 1000, cpu_steps=64),
    _TEXT.reshaped("text-1536", 1536, 128, cpu_steps=48),
    _LARGE.reshaped("", 400, 1, 0).predicting("predict-400-row", 1, cpu_steps=2000),
    _SMALL.reshaped("", 300, 1, 0).predicting("predict-300-by-100", 100, cpu_steps=400),
)
WORKLOADS = {workload.name: workload for workload in (*_MAIN, *_SHAPES)}
GROUPS = {"main": _MAIN, "shapes": _SHAPES}


@dataclass(frozen=True)
class Job:
    """One training run from fresh weights: `epochs` of `steps` batches from reshuffled passes.

    One that `validates` holds out the last tenth of the data, and gives its loss after each epoch.
    """

    workload: Workload
    files: tuple[Path, ...]
    device: str
    threads: int
    steps: int
    epochs: int = 3
    validates: bool = False

    @property
    def samples(self) -> int:
        """Samples in one epoch."""
        return self.steps * self.workload.batch_size

    def training_rows(self, rows: int) -> int:
        """How many of the data's first rows are trained on."""
        return rows - rows // 10 * self.validates


@dataclass(frozen=True)
class Epoch:
    """How long an epoch's training took, its mean loss, and the validation loss after it."""

    seconds: float
    loss: float
    valid_loss: float | None = None


@dataclass(frozen=True)
class Result:
    """A run's epochs, and the most memory that its process has held."""

    job: Job
    epochs: Sequence[Epoch]
    peak_bytes: int

    @classmethod
    def of(cls, job: Job, epochs: Sequence[Epoch], of_children: bool = False) -> "Result":
        """With the memory of this process, or of its children."""
        import resource  # which Windows lacks, where the tests import this module

        process = resource.RUSAGE_CHILDREN if of_children else resource.RUSAGE_SELF
        return cls(
            job, epochs, resource.getrusage(process).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        )

    @property
    def rate(self) -> float:
        """Samples a second without the first epoch, which pays for compiling and for cold caches."""
        return self.job.samples * len(self.epochs[1:]) / sum(epoch.seconds for epoch in self.epochs[1:])

    @property
    def loss(self) -> float:
        """The last epoch's mean loss."""
        return self.epochs[-1].loss


class UnavailableError(Exception):
    """A contender cannot run on this machine; the message says what it lacks."""
