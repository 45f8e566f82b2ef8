"""Early stopping. All of it follows from a run's history, so a resumed run decides as the whole one would."""

from collections.abc import Sequence

from ranvier.recipe import Recipe
from ranvier.training.callbacks import Epoch


def best_epoch(recipe: Recipe, history: Sequence[Epoch]) -> Epoch | None:
    """The first with the lowest validation loss, if the run keeps its best weights."""
    validated = [epoch for epoch in history if epoch.valid_loss is not None] if recipe.patience else []
    return min(validated, key=lambda epoch: epoch.valid_loss or 0, default=None)


def is_finished(recipe: Recipe, history: Sequence[Epoch]) -> bool:
    best = best_epoch(recipe, history)
    return len(history) >= min(recipe.epochs, best.epoch + (recipe.patience or 0) if best else recipe.epochs)
