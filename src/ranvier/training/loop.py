"""The training loop: bursts of steps, epochs, validation and checkpoints."""

import logging
import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from ranvier.backends.engine import Hardware, Learner, weights_of
from ranvier.backends.executor import Tensors
from ranvier.errors import TrainingError
from ranvier.fitted import Fitted
from ranvier.plan.operands import Clock
from ranvier.recipe import Recipe
from ranvier.training.callbacks import Callback, Epoch, Progress
from ranvier.training.checkpoint import Checkpoint, EpochTotals, RunState
from ranvier.training.early_stopping import best_epoch, is_finished
from ranvier.training.epochs import Epochs
from ranvier.training.folder import RunFolder
from ranvier.training.inference import Validation
from ranvier.training.model import Model
from ranvier.training.signals import deferring_stop_signals

# Long enough that Python's share is negligible, short enough for a live display and a prompt stop.
BURST_SECONDS = 0.1

log = logging.getLogger("ranvier")


class Loop:
    """Trains from wherever `run` stands. Nothing that it saves depends on the timing, except `seconds`."""

    def __init__(
        self,
        recipe: Recipe,
        fitted: Fitted,
        run: RunState,
        best: Tensors,
        learner: Learner,
        hardware: Hardware,
        epochs: Epochs,
        validation: Validation | None,
        folder: RunFolder | None,
        callbacks: Sequence[Callback],
    ) -> None:
        self._recipe, self._run, self._learner = recipe, run, learner
        self._fitted, self._best = fitted, best
        self._epochs, self._validation = epochs, validation
        self._hardware, self._folder, self._callbacks = hardware, folder, callbacks
        self._burst_steps = 1
        self._finished = False
        self._saved_at = time.monotonic()

    def finish(self) -> Model:
        history = self._run.history
        for callback in self._callbacks:
            callback.on_start(self._recipe, list(history))
        # The first burst may compile and has nothing to lose, so a signal ends it at once. If it fails,
        # the folder is as it was.
        if not self._epochs.at_end:
            self._burst(stopping=lambda: False)
        with deferring_stop_signals() as stopping:
            if self._folder:
                self._folder.begin(self._recipe, history)
            while not self._finished and not stopping():
                self._report_progress()
                ended = self._epochs.at_end and self._end_epoch(stopping)
                if not self._finished and not stopping():
                    if self._checkpoint_is_due(ended):
                        self._save()
                    self._burst(stopping)
            model = self._save()
            if not self._finished and self._folder:
                log.warning("Stopped in epoch %d and saved; --resume goes on from there.", len(history) + 1)
            elif best := best_epoch(self._recipe, history):
                log.info(
                    "Keeping epoch %d of %d: valid_loss %.6g.", best.epoch, len(history), best.valid_loss
                )
        return model

    def _burst(self, stopping: Callable[[], bool]) -> None:
        started = time.perf_counter()
        while not self._epochs.stream.ready(within=BURST_SECONDS):  # a slow disk must not hold up a stop
            if stopping():
                return
        totals = self._run.totals
        samples, order, epochs_done = self._epochs.take(self._burst_steps)
        if not order:
            return
        taken = time.perf_counter()
        losses, weights = self._learner.train(samples, order, epochs_done, self._recipe.epochs)
        totals.loss, totals.weight = _sum_in_order(totals.loss, losses), _sum_in_order(totals.weight, weights)
        if not math.isfinite(totals.loss):
            raise self._diverged("the loss is")
        totals.samples += len(order)
        totals.epochs_done = float(epochs_done[-1])
        ended = time.perf_counter()
        totals.seconds += ended - started
        fitting_steps = int(BURST_SECONDS * len(losses) / max(ended - taken, 1e-6))
        self._burst_steps = max(1, min(fitting_steps, 16 * self._burst_steps, 2**16))

    def _report_progress(self) -> None:
        totals, epoch = self._run.totals, len(self._run.history) + 1
        progress = Progress(
            epoch, self._recipe.epochs, totals.samples, self._epochs.length, totals.seconds, totals.mean_loss
        )
        for callback in self._callbacks:
            callback.on_progress(progress)

    def _end_epoch(self, stopping: Callable[[], bool]) -> bool:
        """Validate and record the epoch. If a signal cuts that short, a resumed run does it again."""
        totals, number = self._run.totals, len(self._run.history) + 1
        valid_loss, weights = None, {}
        if self._validation:
            clock = Clock(
                np.array([self._learner.steps]), np.array([totals.epochs_done]), self._recipe.epochs
            )
            weights = self._learner.weights()
            valid_loss = self._validation.loss(weights, clock, stopping)
            if valid_loss is None:
                return False
            if not math.isfinite(valid_loss):
                raise self._diverged("the validation loss is")
        epoch = Epoch(number, totals.samples, totals.seconds, totals.mean_loss, valid_loss)
        self._run.history.append(epoch)
        self._run.totals = EpochTotals()
        self._finished = is_finished(self._recipe, self._run.history)
        if best_epoch(self._recipe, self._run.history) is epoch:
            self._best = weights
        if self._folder:
            self._folder.record(epoch)
        for callback in self._callbacks:
            callback.on_epoch(epoch)
        return True

    def _checkpoint_is_due(self, epoch_ended: bool) -> bool:
        intervals = self._recipe.checkpoints
        by_epochs = epoch_ended and len(self._run.history) % intervals.every_epochs == 0
        by_time = time.monotonic() - self._saved_at >= 60 * intervals.every_minutes
        return self._folder is not None and (by_epochs or by_time)

    def _save(self) -> Model:
        state = self._learner.state()
        for name, tensor in state.items():
            if not np.isfinite(tensor).all():
                raise self._diverged(f"{name} is")
        weights = self._best or weights_of(self._learner.plan, state)
        model = Model(self._recipe, weights, self._run.history, self._hardware, self._fitted)
        if self._folder:
            self._run.cursor = self._epochs.stream.cursor
            self._folder.add(Checkpoint(self._recipe, self._run, state, self._fitted, self._best))
            model.save(self._folder.model_path)
        self._saved_at = time.monotonic()
        return model

    def _diverged(self, subject: str) -> TrainingError:
        kept = self._folder.checkpoint_paths() if self._folder else []
        return TrainingError(
            f"training diverged in epoch {len(self._run.history) + 1}: {subject} no longer finite. "
            "Try a lower optimizer.learning_rate, a warm-up, optimizer.clip_weights, or inputs and targets "
            "scaled to about 1." + (f" The last good checkpoint is {kept[-1]}." if kept else "")
        )


def _sum_in_order(total: float, values: np.ndarray) -> float:
    """Adds one value at a time, so that the result does not depend on where bursts were cut."""
    with np.errstate(all="ignore"):
        return float(np.cumsum(np.append(total, values))[-1])
