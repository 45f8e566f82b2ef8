"""Where a run starts: from its own checkpoint, from another run's model, or from nothing."""

import logging
from pathlib import Path

import numpy as np

from ranvier.backends.engine import Hardware, Learner, clip_to_types, weights_of
from ranvier.cluster.ranks import Ranks
from ranvier.cluster.strategy import Strategy
from ranvier.data.preprocessor import NOTHING_FITTED, Preprocessor
from ranvier.errors import spell_option
from ranvier.export import find_export_format
from ranvier.export.bullet_checkpoint import find_weights
from ranvier.models.checkpoint import RunState
from ranvier.models.engine_import import read_network
from ranvier.models.model import Model, Saved, model_error_context
from ranvier.models.run_folder import MODEL_FILE, RunFolder
from ranvier.plan.operations import Plan
from ranvier.recipe import DenseInput, Recipe, TableInput
from ranvier.training.resume import (
    changes_objective,
    check_resumable,
    find_checkpoint_of,
    start_from,
    take_imported_moments,
    warn_of_limits,
)
from ranvier.training.run import find_end_reason

log = logging.getLogger("ranvier")


class Origin:
    """A checkpoint in the run's folder takes priority over the model at `init`."""

    def __init__(self, ranks: Ranks, folder: RunFolder | None, init: Path | None) -> None:
        self._ranks, self._init, self._model = ranks, init, None
        lazily = ranks.size > 1
        self._checkpoint = ranks.on_leader(lambda: folder.claim_if_present(lazily, init) if folder else None)
        # A checkpoint of bullet's does not describe its network, so it waits for the run's recipe.
        self._imports = ranks.on_leader(lambda: bool(init and _is_bullets(init)))
        if not (self._checkpoint or self._imports):
            self._model = ranks.on_leader(lambda: Saved.at(init, lazily) if init else None)
        earlier = self._checkpoint or self._model
        self.recipe: Recipe | None = earlier.recipe if earlier else None
        self.fitted = earlier.fitted if earlier else NOTHING_FITTED
        self.resumes, self.has_another_objective = bool(self._checkpoint), False
        self.splits_by_content = self._checkpoint.run.splits_by_content if self._checkpoint else True

    def has_older_version_of(self, name: object) -> bool:
        """Whether it resumes a run of format 1 on a table, whose built-in recipe has changed since."""
        if not (self._checkpoint and self._checkpoint.format_version == 1 and self.recipe):
            return False
        is_dense_table = isinstance(self.recipe.input, TableInput) and isinstance(
            self.recipe.network_input, DenseInput
        )
        return is_dense_table and name in ("table-classifier", "table-regressor")

    def continue_run(self, recipe: Recipe, fresh: RunState, strategy: Strategy, plan: Plan) -> RunState:
        """The checkpoint's state, which must belong to the same run as `fresh`.

        With no checkpoint, `fresh`.
        """
        run = fresh
        if self._checkpoint:
            self.has_another_objective = changes_objective(self._checkpoint, recipe)
            check_resumable(self._checkpoint, recipe, fresh)
            self._checkpoint, run = self._checkpoint.own(strategy, plan), self._checkpoint.run
            if run.ranks != self._ranks.size:
                run.partials = fresh.partials
        run.ranks = self._ranks.size
        return run

    def find_finished_model(
        self, recipe: Recipe, fitted: Preprocessor, hardware: Hardware, strategy: Strategy, plan: Plan
    ) -> Model | None:
        """The model of a run that has already finished, or None if there is training left to do."""
        if not (checkpoint := self._checkpoint):
            return None
        history = checkpoint.run.history
        if not (reason := find_end_reason(recipe, checkpoint.run)):
            log.info("Resuming in epoch %d, after step %d.", len(history) + 1, checkpoint.steps)
            return None
        log.info("The run has %s.", reason)
        weights = checkpoint.best or weights_of(strategy.part_of(plan), checkpoint.tensors)
        return Model(recipe, weights, history, hardware, fitted, strategy)

    def restore(
        self, learner: Learner, recipe: Recipe, hardware: Hardware, strategy: Strategy
    ) -> dict[str, np.ndarray]:
        """Gives the best weights so far, and frees the rest, which is as large as the learner's own state."""
        checkpoint, saved, self._checkpoint, self._model = self._checkpoint, self._model, None, None
        if checkpoint:
            tensors = checkpoint.tensors
            if checkpoint.format_version == 1:  # whose training did not follow the `export` list
                warn_of_limits(learner.plan, tensors)
                tensors = tensors | clip_to_types(learner.plan, tensors)
            learner.set_state(tensors)
            return checkpoint.best
        if self._imports and (init := self._init):
            bullet = find_export_format("bullet")
            saved = self._ranks.on_leader(lambda: read_network(init, bullet, recipe, {})[0])
        if saved and self._init:
            model, its_checkpoint = saved.opened(hardware, strategy)
            its_checkpoint = its_checkpoint or find_checkpoint_of(model, self._init, strategy)
            with model_error_context(spell_option("init", str(self._init))):
                start_from(learner, recipe, model, its_checkpoint)
                if saved.moments:
                    take_imported_moments(learner, strategy.own(saved.plan, saved.moments))
        return {}


def _is_bullets(folder: Path) -> bool:
    return bool(find_weights(folder)) and not (folder / MODEL_FILE).exists()
