"""When and what a run saves: checkpoints and models in its folder, and snapshots in memory."""

import copy
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from ranvier.backends.engine import weights_of
from ranvier.backends.executor import Tensors
from ranvier.data import Data
from ranvier.data.preprocessor import Preprocessor
from ranvier.errors import TrainingError, spell_option, warn
from ranvier.models.checkpoint import Checkpoint
from ranvier.models.model import Model
from ranvier.models.run_folder import RunFolder
from ranvier.training.epoch_exports import EpochExports
from ranvier.training.run import ActiveRun, find_end_reason

_SNAPSHOTS_SHARE_OF_TIME = 0.02


class Checkpointer:
    """Only the leader has the `folder`, but every rank makes the same calls."""

    def __init__(
        self, run: ActiveRun, folder: RunFolder | None, calibrate: Callable[[Model], Model], data: Data
    ) -> None:
        self._run, self.folder, self._calibrate = run, folder, calibrate
        self._ranks, self._settings = run.strategy.ranks, run.recipe.checkpoints
        self._folder_exists = self._ranks.leaders(folder is not None)
        self._saved_at = self._snapshot_due = time.monotonic()
        self.snapshot: Checkpoint | None = None
        self._exports = EpochExports(run, folder, data) if folder and self._settings.export else None
        if self._exports:
            self._exports.rehearse()

    def save_if_due(self, epoch_ended: bool) -> None:
        by_epochs = epoch_ended and len(self._run.state.history) % self._settings.every_epochs == 0
        by_time = time.monotonic() - self._saved_at >= 60 * self._settings.every_minutes
        if self._folder_exists and self._ranks.leaders(by_epochs or by_time):
            self.save(is_last=False)

    def save(self, is_over: bool = False, *, is_last: bool = True) -> Model:
        run, plan, keeps_epoch = self._run, self._run.learner.plan, self._keeps_epochs_model()
        self.snapshot = None  # which is older than this checkpoint, and as large
        started, tensors = time.perf_counter(), run.learner.state()
        for name, tensor in tensors.items():
            self.check_finite(name, tensor)
        run.strategy.check_replicas(plan, tensors)
        latest = weights_of(plan, tensors) if keeps_epoch or not run.best else {}
        model = run.build_model(run.best or latest)
        if is_over:
            with run.defer_errors():
                model = self._calibrate(model)
        run.state.note_checkpoint(run.learner.steps)
        of_epoch = run.build_model(latest).weights if keeps_epoch else {}
        write = partial(self._write, model.fitted, is_last)
        run.strategy.with_whole(plan, write, tensors, run.best, model.weights, of_epoch)
        if keeps_epoch and self._exports:  # last, so that the run is safe by now
            self._exports.write(len(run.state.history))
        self._saved_at = time.monotonic()
        run.state.totals.spend("saving", time.perf_counter() - started)
        return model

    def check_finite(self, subject: str, values: float | np.ndarray) -> None:
        """A run that has diverged is not saved, so its last checkpoint stays good."""
        if not np.isfinite(values).all():
            kept = self.folder and self.folder.find_last_checkpoint()
            raise TrainingError(
                f"training diverged in epoch {len(self._run.state.history) + 1}: {subject} is no longer "
                "finite. Try a lower optimizer.learning_rate, a warm-up, optimizer.clip_weights, or inputs "
                "and targets scaled to about 1." + (f" The last good checkpoint is {kept}." if kept else "")
            )

    def take_snapshot(self) -> None:
        """A checkpoint in memory, since an error in a user's layer or transform leaves a step half taken."""
        run = self._run
        if not (self._folder_exists and run.state.own_code and run.learner.plan.host_stages):
            return
        if self._ranks.leaders(not self.snapshot or time.monotonic() >= self._snapshot_due):
            self.snapshot, started = None, time.monotonic()
            state = copy.deepcopy(run.state)
            self.snapshot = Checkpoint(run.recipe, state, run.learner.state(), best=run.best)
            self._snapshot_due = started + (time.monotonic() - started) / _SNAPSHOTS_SHARE_OF_TIME

    def restore_snapshot(self) -> None:
        assert self.snapshot
        self._run.state, self._run.best = self.snapshot.run, self.snapshot.best
        self._run.learner.set_state(self.snapshot.tensors)

    def _keeps_epochs_model(self) -> bool:
        """Which epochs those are must not depend on when the run was saved or stopped."""
        settings, state = self._settings, self._run.state
        is_due = len(state.history) % settings.every_epochs == 0 or find_end_reason(self._run.recipe, state)
        return bool((settings.keep_models or settings.export) and state.is_between_epochs and is_due)

    def _write(
        self,
        fitted: Preprocessor,
        is_last: bool,
        tensors: Tensors,
        best: Tensors,
        weights: Tensors,
        of_epoch: Tensors,
    ) -> None:
        run, folder = self._run, self.folder
        if not folder:
            return
        try:
            if of_epoch:  # first, since a run that resumes from this checkpoint will not come here again
                folder.save_model(run.recipe, run.fitted, of_epoch, len(run.state.history))
            folder.add(Checkpoint(run.recipe, run.state, tensors, run.fitted, best))
            try:
                folder.save_model(run.recipe, fitted, weights)
            except PermissionError as error:
                if is_last:
                    raise
                warn(f"{error.filename} is in use, so it was not updated; a later save will try again.")
        except OSError as error:
            kept, resume = folder.find_last_checkpoint(), spell_option("resume", True)
            raise TrainingError(
                f"cannot save {error.filename or folder.path}: {error.strerror}."
                + (f" After you fix that, {resume} goes on from {kept}." if kept else "")
            ) from run.error
