"""A run in progress: its parts, what callbacks may do to it, and when it ends."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from ranvier.backends.engine import Hardware, Learner
from ranvier.backends.executor import Tensors
from ranvier.cluster.strategy import Strategy
from ranvier.data.preprocessor import Preprocessor
from ranvier.errors import InputError, is_shared
from ranvier.models.checkpoint import RunState
from ranvier.models.epoch import Epoch
from ranvier.models.history import list_watched_losses
from ranvier.models.model import Model
from ranvier.preprocessing.shapes import make_plan
from ranvier.recipe import Recipe, text

T = TypeVar("T")

# These keys leave the model's meaning as it is.
_CHANGEABLE = re.compile(
    r"(layers\.\d+\.)?optimizer(\..+)?|layers\.\d+\.(rate|activation_penalty).*|skip_backward.*"
    r"|loss\.(result_weight|exponent|margin).*"
)


@dataclass
class ActiveRun:
    """`best` holds the weights of the best epoch, if the run stops early. `error` waits for the last save."""

    recipe: Recipe
    fitted: Preprocessor
    state: RunState
    best: Tensors
    learner: Learner
    hardware: Hardware
    strategy: Strategy
    stop_asked: bool = False
    error: BaseException | None = None

    @property
    def model(self) -> Model:
        return self.build_model(self.learner.weights())

    def build_model(self, weights: Tensors) -> Model:
        return Model(self.recipe, weights, self.state.history, self.hardware, self.fitted, self.strategy)

    def stop(self) -> None:
        self.stop_asked = True

    def change(self, changes: Mapping[str, Any]) -> None:
        if fixed := [key for key in changes if not _CHANGEABLE.fullmatch(key)]:
            raise InputError(
                f"{fixed[0]} cannot change during a run; you can change only the optimiser's keys, dropout "
                "rates, activation_penalty, skip_backward, and the loss's result_weight, exponent and margin"
            )
        merged = dict(self.state.changes)
        for key, value in changes.items():
            # It replaces earlier changes to its parts, and is applied after those to what it is part of.
            merged = {old: each for old, each in merged.items() if not f"{old}.".startswith(f"{key}.")}
            merged[key] = text.plain(value)
        recipe = text.apply_changes(self.recipe, merged)
        self.learner.switch_to(self.strategy.step(make_plan(recipe, training=True)))
        self.state.changes = merged

    @contextmanager
    def defer_errors(self) -> Iterator[None]:
        """An error within stops the run, and is raised once the work so far has been saved."""
        try:
            yield
        except BaseException as error:
            if not self.state.samples:
                raise
            self.error, self.stop_asked = self.error or error, True

    def attempt(self, work: Callable[[], T]) -> T | None:
        """`defer_errors` for work in which ranks exchange messages, so that all must leave it together."""
        try:
            with self.strategy.ranks.attempt():
                return work()
        except BaseException as error:
            if self.strategy.ranks.size > 1 and not is_shared(error):
                raise
            with self.defer_errors():
                raise
        return None


def find_best_epoch(recipe: Recipe, history: Sequence[Epoch]) -> Epoch | None:
    """The first with the lowest validation loss, if the run keeps its best weights."""
    if not (recipe.patience and history and history[-1].valid_loss is not None):
        return None
    losses = list_watched_losses(history)
    return history[losses.index(min(losses))]


def find_end_reason(recipe: Recipe, state: RunState) -> str | None:
    """Why the run has ended, in words that follow "The run has", or None. Resuming does not change it."""
    history, best = state.history, find_best_epoch(recipe, state.history)
    if len(history) >= recipe.epochs:
        return f"finished all of its {len(history)} epochs"
    if best and recipe.patience and len(history) >= best.epoch + recipe.patience:
        return f"had no better validation loss for {recipe.patience} epochs"
    if (
        history
        and recipe.target_loss is not None
        and history[-1].watched_loss * state.loss_unit <= recipe.target_loss
    ):
        return f"reached its target_loss of {recipe.target_loss:g}"
    if recipe.max_samples and state.samples >= recipe.max_samples:
        return f"reached its max_samples of {recipe.max_samples:,}"
    if recipe.max_minutes and state.seconds >= 60 * recipe.max_minutes:
        return f"trained for its max_minutes of {recipe.max_minutes:g}"
    return None
