"""Prepares a run on a table: picks the recipe, splits the rows, and fits the columns to those that train."""

import logging

import numpy as np
import pyarrow as pa
from msgspec import structs

from ranvier.data.composite import chain_datasets
from ranvier.data.preprocessor import (
    MOST_TERMS,
    NOTHING_FITTED,
    Classes,
    Columns,
    HashedColumn,
    Preprocessor,
    Standardized,
    TermsColumn,
)
from ranvier.errors import InputError, spell_option, spell_setting
from ranvier.preprocessing.columns.classes import Labels
from ranvier.preprocessing.columns.dataset import Examples, store_examples
from ranvier.preprocessing.columns.effort import pick_recipe
from ranvier.preprocessing.columns.fit import Fitter
from ranvier.preprocessing.columns.roles import spell_role
from ranvier.preprocessing.columns.schema import Schema, name_labels
from ranvier.preprocessing.columns.split import Split, split_rows
from ranvier.preprocessing.columns.statistics import OutOfFold, fit_statistics
from ranvier.preprocessing.columns.summary import describe_run
from ranvier.preprocessing.columns.texts import fit_vocabulary
from ranvier.preprocessing.columns.vectors import WordVectors, read_vectors
from ranvier.preprocessing.labels import find_class
from ranvier.preprocessing.request import Prepared, Request
from ranvier.preprocessing.scaling import scale_counts
from ranvier.preprocessing.shapes import (
    adapt_examples,
    announce_recipe,
    apply_filter,
    check_targets,
    count_outputs,
)
from ranvier.readers.datasets import read_table
from ranvier.recipe import (
    AbsoluteError,
    BinaryCrossEntropy,
    CustomLoss,
    DenseInput,
    Poisson,
    Quantile,
    Recipe,
    Sampled,
    SoftmaxCrossEntropy,
    SquaredError,
    TableInput,
    builtin,
    text,
)
from ranvier.recipe.layers import WeightedLayer

log = logging.getLogger("ranvier")


def prepare_table(request: Request) -> Prepared:
    vectors = read_vectors(request.vectors) if request.vectors else None
    recipe, fitted, split, examples = _read_and_fit(request, vectors)
    pa.default_memory_pool().release_unused()
    assert isinstance(recipe.input, TableInput)
    sizes, fitted = examples.count_classes(), _fit_vocabularies(recipe.input, fitted, examples, vectors)
    fitted, out_of_fold = _fit_statistics(recipe.input, fitted, split, examples, sizes)
    class_weights = _weigh_classes(recipe.input, fitted, sizes)
    recipe = _complete(recipe, fitted, examples.target_columns)
    outputs, datasets = count_outputs(recipe), examples.open(recipe, fitted, out_of_fold, class_weights)
    training = datasets.training.shuffle(recipe)
    as_predicted = adapt_examples(training.as_predicted(), recipe, outputs)
    valid = datasets.valid and adapt_examples(datasets.valid, recipe, outputs)
    assert isinstance(fitted.inputs, Columns)
    return Prepared(
        recipe,
        fitted,
        outputs,
        apply_filter(check_targets(training, recipe, outputs), recipe),
        chain_datasets(list(datasets.folds.values())) if datasets.folds else valid,
        own_data=[as_predicted, *filter(None, [valid])],
        folds=datasets.folds,
        class_weights=class_weights,
        start=vectors.fill_table(recipe, fitted.inputs) if vectors else {},
    )


def _read_and_fit(
    request: Request, vectors: WordVectors | None
) -> tuple[Recipe, Preprocessor, Split, Examples]:
    """The table and its temporary file are freed on return."""
    # A file omits only the default object itself, so an equal one would change a resumed run's bytes.
    known, fitted = request.known, structs.replace(request.fitted, held_out=NOTHING_FITTED.held_out)
    settings, beside = name_labels(
        _find_settings(request), request.data, request.target, request.sample_weight, request.group
    )
    columns = fitted.inputs if known and isinstance(fitted.inputs, Columns) else None
    table = read_table(request.data, settings, columns, beside)
    if known and columns:
        recipe = _name_columns(known, settings)
        if isinstance(recipe.loss, Poisson) and np.any(getattr(fitted.target, "mean", 0)):
            raise InputError(
                "the model was not trained on counts, so training cannot continue with the loss poisson"
            )
        split = split_rows(table, request, recipe, columns)
    else:
        recipe, fitted, split = _fit(Schema(table, settings), request, vectors)
    fitted = structs.replace(fitted, cuts=split.cuts)
    return recipe, fitted, split, store_examples(table, recipe, fitted, split, is_new=bool(columns))


def _find_settings(request: Request) -> TableInput:
    """How to read the table. Every recipe that a table can pick reads it in the same way."""
    changes = {key: value for key, value in request.changes.items() if key.partition(".")[0] == "input"}
    settings = (request.known or text.apply_changes(builtin.find("table-classifier"), changes)).input
    if not isinstance(settings, TableInput):
        raise InputError('the data is a table, which needs an input of type = "table"')
    if settings.target is None and request.earlier and isinstance(request.earlier.input, TableInput):
        return structs.replace(settings, target=request.earlier.input.target)
    return settings


def _name_columns(recipe: Recipe, settings: TableInput) -> Recipe:
    return text.apply_changes(recipe, {"input.target": settings.target, "input.roles": settings.roles})


def _fit(schema: Schema, request: Request, vectors: WordVectors | None) -> tuple[Recipe, Preprocessor, Split]:
    labels = Labels(schema)
    if not (recipe := request.known):
        name, changes = pick_recipe(
            schema, labels, request.changes, vectors.vectors.shape[1] if vectors else 0
        )
        recipe = text.apply_changes(announce_recipe(name, changes, request.changes), request.changes)
    recipe = _name_columns(recipe, schema.settings)
    split = split_rows(schema.table, request, recipe, schema.unfitted)
    fitter = Fitter(schema, split.held_out, recipe)
    if fitter.hashed and isinstance(recipe.network_input, DenseInput):
        column = schema.table.names[fitter.hashed[0]]
        sparse = f"sparse-table-{'classifier' if schema.has_classes else 'regressor'}"
        raise InputError(
            f"{schema.table.name}: the column {column!r} is hashed, which needs a sparse first layer; use "
            f"{spell_option('recipe', sparse)}, or {spell_role(column, 'ignore')}"
        )
    fitted = Preprocessor(inputs=fitter.fit_columns(), target=_fit_target(schema, labels, fitter, recipe))
    log.info("%s", describe_run(schema, fitted))
    return recipe, fitted, split


def _fit_target(
    schema: Schema, labels: Labels, fitter: Fitter, recipe: Recipe
) -> Classes | Standardized | None:
    if isinstance(recipe.layers[-1], Sampled):
        if len(schema.targets) > 1 or recipe.lists_labels != labels.are_several:
            raise InputError(
                f"{schema.table.name}: a sampled layer needs one target: lists of labels with the loss "
                "binary-cross-entropy, or else classes with softmax-cross-entropy. For lists, use "
                f"{spell_setting('loss.type', 'binary-cross-entropy')} and "
                f"{spell_setting('fit_temperature', False)}"
            )
        return labels.order_by_frequency()
    match loss := recipe.loss:
        case SoftmaxCrossEntropy():
            if labels.are_several or len(schema.targets) > 1:
                remedy = spell_setting("loss.type", "binary-cross-entropy")
                raise InputError(f"{schema.table.name}: a row has several labels; use {remedy}")
            return labels.classes
        case BinaryCrossEntropy():  # its target may be a share
            return labels.classes if schema.has_classes else None
        case SquaredError() | AbsoluteError() | Quantile():
            targets = fitter.read_targets()
            means, deviations = zip(*((float(y.mean()), float(y.std()) or 1) for y in targets), strict=True)
            if len(targets) == 1:
                return Standardized(mean=means[0], deviation=deviations[0])
            return Standardized(mean=means, deviation=deviations)
        case CustomLoss():  # one rule serves all outputs, so they share a scale
            values = np.concatenate(fitter.read_targets())
            mean = float(values.mean()) if loss.mean is None else loss.mean
            return Standardized(mean=mean, deviation=loss.deviation or float(values.std()) or 1)
        case Poisson():
            return scale_counts(np.array([each.mean() for each in fitter.read_targets()]))
    raise InputError(f"recipe: the loss {recipe.loss.__struct_config__.tag} cannot be used with a table")


def _fit_vocabularies(
    settings: TableInput, fitted: Preprocessor, examples: Examples, vectors: WordVectors | None
) -> Preprocessor:
    """The texts share the features that the hashed categories leave. A continued model keeps its own."""
    assert isinstance(fitted.inputs, Columns)
    columns = list(fitted.inputs.columns)
    texts = {at: each for at, each in enumerate(columns) if isinstance(each, TermsColumn) and not each.keys}
    room = min(
        settings.max_hashed - sum(each.width for each in columns if isinstance(each, HashedColumn)),
        MOST_TERMS // 2,
    )
    for at, column in texts.items():
        blocks = (cells.words[at] for cells, *_ in examples.read_training())
        given = vectors.find_keys(column)[0] if vectors else None
        columns[at] = fit_vocabulary(
            column, blocks, examples.training.rows, max(room // len(texts), 1), given
        )
    return structs.replace(fitted, inputs=structs.replace(fitted.inputs, columns=tuple(columns)))


def _fit_statistics(
    settings: TableInput, fitted: Preprocessor, split: Split, examples: Examples, sizes: np.ndarray
) -> tuple[Preprocessor, OutOfFold]:
    """A model that continues on far fewer rows keeps its statistics, since new ones would be worse."""
    assert isinstance(fitted.inputs, Columns)
    if (
        examples.lists_labels
        or not settings.target_statistics
        or 2 * examples.training.rows < fitted.inputs.statistics_rows
    ):
        return fitted, {}
    return fit_statistics(fitted, examples.read_training(), split.fold_count, sizes, examples.training.words)


def _weigh_classes(settings: TableInput, fitted: Preprocessor, sizes: np.ndarray) -> np.ndarray | None:
    if not (asked := settings.class_weights):
        return None
    if not isinstance(fitted.target, Classes) or fitted.target.several:
        raise InputError("recipe: input.class_weights needs a target with one class in each row")
    if asked == "balanced":
        return np.asarray(sizes.sum() / (np.count_nonzero(sizes) * np.maximum(sizes, 1)), np.float32)
    weights = np.ones(len(sizes), np.float32)
    for label, weight in asked.items():
        weights[find_class(fitted.target.labels, label, f"input.class_weights, {label!r}")] = weight
    return weights


def _complete(recipe: Recipe, fitted: Preprocessor, target_columns: int) -> Recipe:
    settings = recipe.input
    assert isinstance(fitted.inputs, Columns) and isinstance(settings, TableInput)
    changes: dict[str, object] = {"input.features": fitted.inputs.width}
    if isinstance(recipe.loss, CustomLoss) and isinstance(fitted.target, Standardized):
        changes |= {"loss.mean": fitted.target.mean, "loss.deviation": fitted.target.deviation}
    needed, last = len(settings.targets), recipe.layers[-1]
    if isinstance(fitted.target, Classes):
        needed = len(fitted.target.labels)
        if isinstance(recipe.loss, BinaryCrossEntropy) and not fitted.target.several:
            if needed > 2:
                raise InputError(
                    f"the target {settings.target!r} has {needed} classes; use softmax-cross-entropy"
                )
            needed = 1
    if isinstance(last, Sampled):
        changes[f"layers.{len(recipe.layers) - 1}.most_labels"] = target_columns
    if isinstance(last, WeightedLayer | Sampled) and last.units is None:
        changes[f"layers.{len(recipe.layers) - 1}.units"] = needed
    recipe = text.apply_changes(recipe, changes)
    if (outputs := count_outputs(recipe)) != needed:
        raise InputError(
            f"recipe: the last layer has {outputs} output(s), but the target {settings.target!r} needs "
            f"{needed}; remove `units` from that layer"
        )
    return recipe
