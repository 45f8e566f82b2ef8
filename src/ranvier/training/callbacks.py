"""What a run tells its caller while it trains."""

from dataclasses import dataclass

import msgspec

from ranvier.recipe import Recipe


class Epoch(msgspec.Struct, frozen=True, omit_defaults=True):
    """A line of a run's history. `seconds` covers training and its data loading, and not validation."""

    epoch: int
    samples: int
    seconds: float
    loss: float
    valid_loss: float | None = None


@dataclass(frozen=True)
class Progress:
    """A run within an epoch. `samples`, `seconds` and the mean `loss` are of this epoch so far.

    `samples_per_epoch` is an estimate until the end of a pass whose length only decoding tells.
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


class Callback:
    """Override the hooks that you need. They run on the thread that called `train`."""

    def on_start(self, recipe: Recipe, history: list[Epoch]) -> None:
        """Before the first step, with the resolved recipe and the epochs of a run that is resumed."""

    def on_progress(self, progress: Progress) -> None:
        """About ten times a second, and at least once an epoch."""

    def on_epoch(self, epoch: Epoch) -> None:
        """After an epoch has been validated and recorded."""
