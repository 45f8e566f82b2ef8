"""The training loop: runs of steps, and the end of each epoch."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from msgspec import structs

from ranvier.cluster.profiler import Profiler
from ranvier.errors import spell_option, warn
from ranvier.models.checkpoint import EpochTotals
from ranvier.models.epoch import Epoch
from ranvier.models.history import list_watched_losses
from ranvier.models.model import Model
from ranvier.system.jit.progress import seconds_compiling
from ranvier.training.callbacks import Callback, Progress
from ranvier.training.checkpointer import Checkpointer
from ranvier.training.epochs import Epochs
from ranvier.training.run import ActiveRun, find_best_epoch, find_end_reason
from ranvier.training.signals import deferring_stop_signals
from ranvier.training.validation import Validation

# Long enough that Python's share is negligible, short enough for a live display and a prompt stop.
BURST_SECONDS = 0.1
_LEAST_SECONDS = 1e-6

log = logging.getLogger("ranvier")


class Loop:
    """Trains from wherever `run` stands. Nothing that it saves depends on the timing, except times.

    Every rank runs it. Whatever a clock or a signal decides is agreed first, so that they keep in step.
    """

    def __init__(
        self,
        run: ActiveRun,
        epochs: Epochs,
        validation: Validation | None,
        checkpointer: Checkpointer,
        callbacks: Sequence[Callback],
    ) -> None:
        self._run, self._epochs, self._validation = run, epochs, validation
        self._checkpointer, self._callbacks = checkpointer, callbacks
        self._ranks, self._profiler = run.strategy.ranks, Profiler(run.strategy.splits_batch)
        self._burst_steps, self._announced = 1, 0
        self._signalled: Callable[[], bool] = lambda: False

    def measure_baseline(self) -> None:
        """Validate again, for a resumed run whose earlier epochs used a different objective."""
        run, history = self._run, self._run.state.history
        if not (self._validation and history):
            return
        measured = self._validation.measure(run.best or run.learner.weights(), stopping=lambda: False)
        assert measured
        loss = self._ranks.leaders(measured.scores["loss"])
        history[-1], run.state.best_checkpoint = structs.replace(history[-1], baseline=loss), None
        log.info(
            "From now on, valid_loss measures a different objective. By that objective, the model so far "
            "has a loss of %.6g.",
            loss,
        )

    def finish(self) -> Model:
        run, history, folder = self._run, self._run.state.history, self._checkpointer.folder
        run.learner.scheduler.losses = list_watched_losses(history)
        if run.state.changes:
            run.change({})
        for callback in self._callbacks:
            callback.run = run
            callback.on_start(run.recipe, list(history))
        # The first burst may compile and has nothing to lose, so a signal ends it at once. If it fails,
        # the folder is as it was.
        if not self._epochs.at_end:
            self._run_burst()
        with deferring_stop_signals(self._ranks.gather) as self._signalled:
            if folder:
                folder.begin(run.recipe, history)
            reason = self._run_epochs()
            self._advise(is_last_chance=True)
            model = self._checkpointer.save(is_over=bool(reason))
            if not reason and folder:
                number, resume = len(run.state.history) + 1, spell_option("resume", True)
                log.warning("Stopped in epoch %d and saved; use %s to continue from there.", number, resume)
            if run.error:
                raise run.error
            if reason and len(history) < run.recipe.epochs:
                log.info("The run has %s.", reason)
            if reason and (best := find_best_epoch(run.recipe, history)):
                lowest = min(list_watched_losses(history))
                log.info("Keeping epoch %d of %d: valid_loss %.6g.", best.epoch, len(history), lowest)
            for callback in self._callbacks:
                callback.on_end(model)
        return model

    def _is_stopping(self) -> bool:
        return any(self._ranks.gather(self._run.stop_asked or self._signalled()))

    def _run_epochs(self) -> str | None:
        """Returns why the run is over, or None if it was stopped before that."""
        while not self._is_stopping():
            self._report_progress()
            ended = self._epochs.at_end and self._end_epoch()
            if not self._epochs.at_end and (reason := find_end_reason(self._run.recipe, self._run.state)):
                return reason
            if not self._is_stopping():
                self._checkpointer.save_if_due(ended)
                self._checkpointer.take_snapshot()
                self._run_burst()
        return None

    def _run_burst(self) -> None:
        run, stream, steps = self._run, self._epochs.stream, self._burst_steps
        totals, number = run.state.totals, len(run.state.history) + 1
        if not totals.samples and self._announced != number and not self._is_stopping():
            self._announced = number
            self._call_hooks(lambda callback: callback.on_epoch_start(number))
        started, compiled = time.perf_counter(), seconds_compiling(on_any_thread=True)
        while not self._is_stopping() and not all(self._ranks.gather(stream.ready(within=BURST_SECONDS))):
            pass  # a slow disk must not hold up a stop
        if limit := run.recipe.max_samples:
            steps = min(steps, math.ceil((limit - run.state.samples) / run.recipe.step_size))
        if self._is_stopping() or not (taken := run.attempt(lambda: self._epochs.take(steps))):
            return
        (samples, order, epochs_done), run.state.cursor = taken, stream.cursor
        if not order:
            return
        waited = time.perf_counter() - started
        loading = max(waited - (seconds_compiling(on_any_thread=True) - compiled), 0)
        compiled = seconds_compiling()
        run.strategy.stopwatch.restart()
        train = partial(run.learner.train, samples, order, epochs_done, run.recipe.epochs)
        if trained := run.attempt(train) if self._checkpointer.snapshot else train():
            totals.epochs_done = float(epochs_done[-1])
            self._record_burst(*trained, len(order), loading, seconds_compiling() - compiled)
        else:
            self._checkpointer.restore_snapshot()

    def _record_burst(
        self, losses: np.ndarray, weights: np.ndarray, rows: int, loading: float, compiling: float
    ) -> None:
        """Add the leader's losses and times to the epoch's totals, and size the next burst by them."""
        totals, own = self._run.state.totals, (losses, loading, compiling)
        bursts, times = zip(*self._ranks.gather((own, self._run.strategy.stopwatch.read())), strict=True)
        (losses, loading, _), compiling = bursts[0], max(each[2] for each in bursts)
        stepping = max(sum(times[0].values()) - compiling, _LEAST_SECONDS)
        waiting = min(times[0]["waiting"], stepping)
        totals.loss, totals.weight = _sum_in_order(totals.loss, losses), _sum_in_order(totals.weight, weights)
        self._checkpointer.check_finite("the loss", totals.loss)
        totals.samples += rows
        totals.seconds += loading + stepping
        totals.spend("loading", loading)
        totals.spend("steps", stepping - waiting)
        if self._ranks.size > 1:
            totals.spend("waiting", waiting)
            self._profiler.add(times, len(losses), rows)
            self._advise(is_last_chance=False)
        fitting_steps = int(BURST_SECONDS * len(losses) / stepping)
        self._burst_steps = max(1, min(fitting_steps, 16 * self._burst_steps, 2**16))

    def _end_epoch(self) -> bool:
        """Validate and record the epoch. If that is cut short, a resumed run does it again."""
        run, totals, history = self._run, self._run.state.totals, self._run.state.history
        number, valid_loss, weights, metrics = len(history) + 1, None, {}, {}
        if self._validation:
            started, weights = time.perf_counter(), run.learner.weights()
            if not (measured := run.attempt(partial(self._validation.measure, weights, self._is_stopping))):
                return False
            self._checkpointer.check_finite("the validation loss", valid_loss := measured.scores["loss"])
            with run.defer_errors():
                metrics = self._validation.compute_metrics(measured)
            if any(self._ranks.gather(run.error is not None)):
                return False
            totals.spend("validation", time.perf_counter() - started)
        if not totals.weight:
            warn(
                f"every sample of epoch {number} has a weight of zero, so the model learned nothing from it."
            )
        phases = {phase: round(seconds, 6) for phase, seconds in totals.phases.items()}
        losses = totals.mean_loss, valid_loss
        epoch = Epoch(number, totals.samples, totals.seconds, *losses, metrics, phases, run.state.changes)
        history.append(epoch := self._ranks.leaders(epoch))
        run.state.totals = EpochTotals()
        run.learner.scheduler.losses = list_watched_losses(history)
        if find_best_epoch(run.recipe, history) is epoch:
            run.best = weights
        if folder := self._checkpointer.folder:
            with run.defer_errors():
                folder.record(epoch)
        self._call_hooks(lambda callback: callback.on_epoch_end(epoch))
        return True

    def _advise(self, is_last_chance: bool) -> None:
        if advice := self._profiler.advice(is_last_chance):
            log.warning("%s", advice)

    def _report_progress(self) -> None:
        totals, epoch = self._run.state.totals, len(self._run.state.history) + 1
        if totals.samples:  # a filter may have left none so far, and there is no speed to report
            epochs, length = self._run.recipe.epochs, self._epochs.length
            progress = Progress(epoch, epochs, totals.samples, length, totals.seconds, totals.mean_loss)
            self._call_hooks(lambda callback: callback.on_progress(progress))

    def _call_hooks(self, call: Callable[[Callback], None]) -> None:
        with self._run.defer_errors():
            for callback in () if self._run.error else self._callbacks:
                call(callback)


def _sum_in_order(total: float, values: np.ndarray) -> float:
    """Adds one value at a time, so that the result does not depend on where bursts were cut."""
    with np.errstate(all="ignore"):
        return float(np.cumsum(np.append(total, values))[-1])
