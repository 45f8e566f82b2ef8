"""Prepares a run on a table: picks the recipe, fits the columns and holds out rows."""

import logging
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ranvier.chess.formats import FORMATS
from ranvier.data import Source
from ranvier.data.permutation import key_for, random_bits
from ranvier.data.splitting import held_out_rows
from ranvier.errors import InputError
from ranvier.fitted import Classes, Columns, Fitted, Standardized
from ranvier.preparation.feeding import examples_for
from ranvier.preparation.preparing import Prepared, Request
from ranvier.preparation.suiting import announced, as_examples, filtered, fitting_batch_size, plan_of
from ranvier.recipe import (
    BinaryCrossEntropy,
    DenseInput,
    Poisson,
    Recipe,
    SoftmaxCrossEntropy,
    SquaredError,
    TableInput,
    builtin,
    text,
)
from ranvier.recipe.layers import WeightedLayer
from ranvier.tables.describing import description
from ranvier.tables.fitting import Study
from ranvier.tables.opening import holds_a_table, opened, with_labels
from ranvier.tables.source import examples_in

# A picked recipe takes larger batches and fewer epochs of a large table, to keep within these.
_MOST_STEPS_AN_EPOCH, _MOST_PICKED_BATCH = 2048, 4096
_MOST_PICKED_SAMPLES, _LEAST_PICKED_EPOCHS = 3 * 10**7, 2

log = logging.getLogger("ranvier")


def is_for_a_table(request: Request) -> bool:
    if known := request.known:
        return isinstance(known.input, TableInput)
    if any(key.partition(".")[2] in ("separator", "header") for key in request.changes):
        return True  # however its cells are parted
    # A frame of numbers may have several targets beside it, which a table cannot.
    return holds_a_table(request.data, FORMATS) and math.prod(getattr(request.target, "shape", ())[1:]) == 1


def prepare_table(request: Request) -> Prepared:
    settings, beside = with_labels(_settings(request), request.target, request.sample_weight)
    fitted = request.fitted
    columns = fitted.inputs if isinstance(fitted.inputs, Columns) else None
    with opened(request.data, settings, columns, beside) as table:
        if request.known and columns:
            recipe = _completed(request.known, settings, fitted)
        else:
            recipe, fitted = _fitted(Study(table, settings), request)
        share = request.valid_fraction(recipe)
        held_out = None if share is None else _held_out(table.name, table.rows, share, recipe)
        training, *others = examples_in(table, recipe, fitted, held_out)
    outputs = plan_of(recipe, training=True).outputs.width
    source = filtered(as_examples(training.shuffled(recipe), recipe, outputs), recipe)
    valid: Source | None = as_examples(others[0], recipe, outputs) if others else None
    if request.valid_data is not None:
        valid = examples_for(recipe, fitted, outputs, request.valid_data, request.valid_target)
    return Prepared(recipe, fitted, source, valid)


def _settings(request: Request) -> TableInput:
    """Every recipe that a table can pick reads it in the same way."""
    changes = {key: value for key, value in request.changes.items() if key.partition(".")[0] == "input"}
    recipe = request.known or text.changed(builtin.find("table-classifier"), changes)
    if not isinstance(recipe.input, TableInput):
        raise InputError('the data is a table, which needs an input of type = "table"')
    if recipe.input.target is None and request.earlier and isinstance(request.earlier.input, TableInput):
        recipe = text.changed(recipe, {"input.target": request.earlier.input.target})
    assert isinstance(recipe.input, TableInput)
    return recipe.input


def _fitted(study: Study, request: Request) -> tuple[Recipe, Fitted]:
    recipe = request.known or text.changed(_picked(study), request.changes)
    assert isinstance(recipe.input, TableInput)
    if study.hashed and isinstance(recipe.network_input, DenseInput):
        raise study.too_wide_for_dense_rows()
    fitted = Fitted(inputs=study.columns(recipe.input), target=_target(study, recipe))
    log.info("%s", description(study, fitted))
    return _completed(recipe, study.settings, fitted), fitted


def _picked(study: Study) -> Recipe:
    task = "classifier" if study.target_is_a_class() else "regressor"
    name, rows = f"{'sparse-' if study.hashed else ''}table-{task}", study.table.rows
    recipe = builtin.find(name)
    batch_size = fitting_batch_size(recipe.batch_size, rows)
    while batch_size < _MOST_PICKED_BATCH and batch_size * _MOST_STEPS_AN_EPOCH < rows:
        batch_size *= 2
    epochs = min(recipe.epochs, max(_MOST_PICKED_SAMPLES // rows, _LEAST_PICKED_EPOCHS))
    patience = min(recipe.patience or epochs, max(epochs // 2, 1))
    changes: dict[str, object] = {"batch_size": batch_size, "epochs": epochs, "patience": patience}
    if study.has_several_labels():
        changes["loss.type"] = "binary-cross-entropy"
    return announced(name, changes)


def _target(study: Study, recipe: Recipe) -> Classes | Standardized | None:
    match recipe.loss:
        case SoftmaxCrossEntropy():
            return study.classes()
        case BinaryCrossEntropy():  # its target may be a share
            return study.classes(several=study.has_several_labels()) if study.target_is_a_class() else None
        case SquaredError():
            return study.standardized()
        case Poisson():
            return None
    raise InputError(f"recipe: the loss {recipe.loss.__struct_config__.tag} cannot be used with a table")


def _completed(recipe: Recipe, settings: TableInput, fitted: Fitted) -> Recipe:
    assert isinstance(fitted.inputs, Columns)
    changes = {
        "input.target": settings.target,
        "input.roles": settings.roles,
        "input.features": fitted.inputs.width,
    }
    classes = len(fitted.target.labels) if isinstance(fitted.target, Classes) else 1
    several = isinstance(fitted.target, Classes) and fitted.target.several
    is_binary = isinstance(recipe.loss, BinaryCrossEntropy) and not several
    if is_binary and classes > 2:
        raise InputError(f"the target {settings.target!r} has {classes} classes; use softmax-cross-entropy")
    needed, last = 1 if is_binary else classes, recipe.layers[-1]
    if isinstance(last, WeightedLayer) and last.units is None:
        changes[f"layers.{len(recipe.layers) - 1}.units"] = needed
    recipe = text.changed(recipe, changes)
    if (outputs := plan_of(recipe, training=True).outputs.width) != needed:
        raise InputError(
            f"recipe: the last layer has {outputs} output(s), but the target {settings.target!r} "
            f"needs {needed}; leave its `units` out"
        )
    return recipe


def _held_out(name: str, rows: int, share: float, recipe: Recipe) -> Callable[[range], np.ndarray]:
    count = held_out_rows(name, rows, share)
    if recipe.valid_last:
        return lambda page: np.arange(page.start, page.stop) >= rows - count
    return partial(_one_of_each_stretch, rows, count, key_for(recipe.seed, "split"))


def _one_of_each_stretch(rows: int, stretches: int, key: int, page: range) -> np.ndarray:
    """So that a table which is sorted by its target is covered evenly."""
    row = np.arange(page.start, page.stop)
    stretch = row * stretches // rows
    first, end = (-(-each * rows // stretches) for each in (stretch, stretch + 1))
    lots = (random_bits(np.uint64(key), stretch.astype(np.uint64)) >> np.uint64(1)).astype(np.int64)
    return np.asarray(row == first + lots % (end - first))
