"""Checkpoints: everything that a run needs to continue as if it had never stopped."""

import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from ranvier.backends.executor import Tensors
from ranvier.cluster.strategy import Strategy
from ranvier.cluster.tensors import blocks_of
from ranvier.data import Cursor
from ranvier.data.preprocessor import NOTHING_FITTED, Preprocessor
from ranvier.models import tensor_file
from ranvier.models.epoch import Epoch
from ranvier.models.tensor_file import DamagedFileError, Header
from ranvier.plan.operations import Plan
from ranvier.recipe import Recipe, text

_BEST = "best/"  # no layer's name has a slash


class EpochTotals(msgspec.Struct):
    """Sums over the steps taken so far in the epoch under way."""

    samples: int = 0
    seconds: float = 0
    loss: float = 0
    weight: float = 0
    epochs_done: float = 0  # no sum: the time that schedules had at the last step
    phases: dict[str, float] = {}

    @property
    def mean_loss(self) -> float:
        return self.loss / self.weight if self.weight else 0.0

    def spend(self, phase: str, seconds: float) -> None:
        self.phases[phase] = self.phases.get(phase, 0) + seconds


class RunState(msgspec.Struct):
    """What the loop keeps beside the engine's tensors."""

    data_fingerprint: str
    valid_fingerprint: str | None
    partials: int
    cursor: Cursor = msgspec.field(default_factory=Cursor)
    totals: EpochTotals = msgspec.field(default_factory=EpochTotals)
    history: list[Epoch] = []
    changes: dict[str, Any] = {}  # to the recipe, by callbacks
    ranks: int = 1
    own_code: dict[str, str] = {}  # a hash of each of the user's functions that the recipe names
    best_checkpoint: tuple[float, int] | None = None  # its validation loss and its step
    loss_unit: float = 1  # what a loss of 1 is in the units of the recipe's target_loss
    splits_by_content: bool = False  # runs of format 1 held rows out by their places alone

    @property
    def is_between_epochs(self) -> bool:
        return bool(self.history) and not self.totals.samples

    def note_checkpoint(self, steps: int) -> None:
        """Track the best checkpoint. Only a checkpoint at the end of an epoch has a validation loss."""
        last = self.history[-1] if self.is_between_epochs else None
        if last and last.baseline is None and (loss := last.valid_loss) is not None:
            self.best_checkpoint = min((loss, steps), self.best_checkpoint or (loss, steps))

    @property
    def samples(self) -> int:
        return self.totals.samples + sum(epoch.samples for epoch in self.history)

    @property
    def seconds(self) -> float:
        return self.totals.seconds + sum(epoch.seconds for epoch in self.history)


@dataclass(frozen=True)
class Checkpoint:
    """Among several ranks, its matrices stay where they are until `own` or `save` goes through their rows."""

    recipe: Recipe
    run: RunState
    tensors: Tensors  # a `Learner.state()`
    fitted: Preprocessor = NOTHING_FITTED
    best: Tensors = field(default_factory=dict)  # with early stopping, the weights of the best epoch
    format_version: int = tensor_file.FORMAT_VERSION

    @property
    def steps(self) -> int:
        return int(self.tensors["steps"][0])

    def own(self, strategy: Strategy, plan: Plan) -> "Checkpoint":
        return replace(self, tensors=strategy.own(plan, self.tensors), best=strategy.own(plan, self.best))

    def save(self, path: Path) -> None:
        header = Header.of(self.recipe, self.fitted)
        header.run = msgspec.to_builtins(self.run)
        tensors = self.tensors | {_BEST + name: tensor for name, tensor in self.best.items()}
        tensor_file.write(path, header, tensors)

    @classmethod
    def from_content(cls, path: Path, header: Header, tensors: Tensors) -> "Checkpoint":
        if header.format_version == 1:
            tensor_file.check_checksum(path, header.checksum, _checksum_of_format_1(header, tensors))
        recipe, run = header.decode_recipe(path), text.convert(header.run, RunState, str(path))
        state = {name: tensor for name, tensor in tensors.items() if not name.startswith(_BEST)}
        best = {name.removeprefix(_BEST): tensor for name, tensor in tensors.items() if name not in state}
        checkpoint = cls(recipe, run, state, header.fitted, best, header.format_version)
        if not checkpoint._adds_up():
            raise DamagedFileError(f"{path}: the checkpoint's counts of steps and samples are inconsistent")
        return checkpoint

    def _adds_up(self) -> bool:
        """Whether the counts are consistent.

        A file that another program rewrote may have a valid checksum.
        """
        run, steps = self.run, self.tensors.get("steps")
        if steps is None or steps.shape != (1,) or steps.dtype.kind != "i":
            return False
        counts = [self.steps, run.totals.samples, *vars(run.cursor).values()]
        if not all(0 <= count < 2**53 for count in counts + [epoch.samples for epoch in run.history]):
            return False
        if length := self.recipe.samples_per_epoch:
            return run.totals.samples <= length
        return 0 <= run.cursor.passes - len(run.history) <= 1


def _checksum_of_format_1(header: Header, tensors: Tensors) -> int:
    layouts = {name: (tensor.dtype.name, tensor.shape) for name, tensor in tensors.items()}
    described = [header.recipe, header.run, layouts, *[header.fitted] * (header.fitted != NOTHING_FITTED)]
    checksum = zlib.crc32(msgspec.json.encode(described, order="sorted"))
    for block in (block for name in sorted(tensors) for block in blocks_of(tensors[name])):
        checksum = zlib.crc32(block.data, checksum)
    return checksum
