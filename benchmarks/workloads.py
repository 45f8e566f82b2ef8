"""The six workloads, and the job and result that pass between the benchmark and a contender."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

EPOCHS = 3
LEARNING_RATE = 0.001


@dataclass(frozen=True)
class Workload:
    """A network, its training settings, and the length of an epoch in steps on each kind of device."""

    name: str
    input: Literal["chess768", "halfkp", "images", "text"]
    units: tuple[int, ...]
    activation: Literal["relu", "screlu"]
    batch_size: int
    cpu_steps: int
    cuda_steps: int
    weight_decay: float = 0.0
    clip_weights: float | None = None
    result_weight: float = 0.0
    score_scale: float = 400.0

    @property
    def is_chess(self) -> bool:
        """Whether a sample is a position, which the first layer sees from both sides."""
        return self.input in ("chess768", "halfkp")


def _chess768(width: int, cpu_steps: int, cuda_steps: int) -> Workload:
    return Workload(
        f"chess-{width}",
        "chess768",
        (width, 1),
        "screlu",
        batch_size=16384,
        cpu_steps=cpu_steps,
        cuda_steps=cuda_steps,
        weight_decay=0.01,
        clip_weights=1.98,
        result_weight=0.75,
    )


WORKLOADS = {
    workload.name: workload
    for workload in (
        _chess768(128, cpu_steps=128, cuda_steps=512),
        _chess768(512, cpu_steps=32, cuda_steps=256),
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
        Workload("dense-small", "images", (100, 10), "relu", batch_size=200, cpu_steps=1200, cuda_steps=3000),
        Workload(
            "dense-large", "images", (1024, 1024, 10), "relu", batch_size=128, cpu_steps=128, cuda_steps=1500
        ),
        Workload("text", "text", (128, 24), "relu", batch_size=128, cpu_steps=512, cuda_steps=1500),
    )
}


@dataclass(frozen=True)
class Job:
    """One training run from fresh weights: `EPOCHS` epochs of `steps` batches from reshuffled passes."""

    workload: Workload
    files: tuple[Path, ...]
    device: str
    threads: int
    steps: int

    @property
    def samples(self) -> int:
        """Samples in one epoch."""
        return self.steps * self.workload.batch_size


@dataclass(frozen=True)
class Epoch:
    """What one epoch trained on, how long it took, and its mean loss."""

    samples: int
    seconds: float
    loss: float


@dataclass(frozen=True)
class Result:
    """Samples a second in steady state, and the last epoch's mean loss where the contender gives one."""

    rate: float
    loss: float | None

    @classmethod
    def from_epochs(cls, epochs: Sequence[Epoch]) -> Self:
        """Leave out the first epoch, which pays for compiling and for cold caches."""
        steady = epochs[1:]
        return cls(
            sum(epoch.samples for epoch in steady) / sum(epoch.seconds for epoch in steady), epochs[-1].loss
        )


class UnavailableError(Exception):
    """A contender cannot run on this machine; the message says what it lacks."""
