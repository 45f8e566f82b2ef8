"""Callbacks: what a run reports while it trains, and how a caller can control it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from ranvier.models.epoch import Epoch

if TYPE_CHECKING:  # `ranvier --help` loads this file, and should not wait for NumPy
    from ranvier.models.model import Model
    from ranvier.recipe import Recipe


@dataclass(frozen=True)
class Progress:
    """The progress within an epoch. `samples`, `seconds` and the mean `loss` cover this epoch so far.

    `samples_per_epoch` is an estimate until the end of the pass, if the data's length is known only after
    decoding it.
    """

    epoch: int
    epochs: int
    samples: int
    samples_per_epoch: int
    seconds: float
    loss: float

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds

    @property
    def seconds_left(self) -> float:
        """The training time left in the whole run, at this epoch's speed."""
        samples_left = (self.epochs - self.epoch + 1) * self.samples_per_epoch - self.samples
        return samples_left / self.samples_per_second


class Run(Protocol):
    """A run that is in progress."""

    @property
    def model(self) -> "Model":
        """A copy of the network as it is now."""

    def stop(self) -> None:
        """Save and return from `train`, before the next step. The run can be resumed."""

    def change(self, changes: Mapping[str, Any]) -> None:
        """Change optimiser keys, dropout rates or the loss from the next step on.

        A resume keeps the changes.
        """


class Callback:
    """Override the hooks that you need. They run on the thread that called `train`, which sets `run`."""

    run: Run

    def on_start(self, recipe: "Recipe", history: list[Epoch]) -> None:
        """Called before the first step, with the resolved recipe and, if resuming, the earlier epochs."""

    def on_epoch_start(self, number: int) -> None:
        """Called before an epoch's first step."""

    def on_progress(self, progress: Progress) -> None:
        """Called about ten times a second, and at least once an epoch."""

    def on_epoch_end(self, epoch: Epoch) -> None:
        """Called after an epoch has been validated and recorded."""

    def on_end(self, model: "Model") -> None:
        """Called after the last save, even if the run was stopped early."""
