"""A user's data as a resolved recipe's network reads it, through what was fitted."""

import numpy as np
from msgspec import structs

from ranvier.chess.sampling import weigh_positions
from ranvier.data import Data, Dataset, list_paths
from ranvier.data.preprocessor import Classes, Columns, Names, Preprocessor, Standardized, Vocabulary
from ranvier.errors import InputError
from ranvier.preprocessing.corpus import Corpus
from ranvier.preprocessing.frames import match_columns
from ranvier.preprocessing.labels import mark_unknown_classes, open_labelled, outputs_suit_classes
from ranvier.preprocessing.scaling import scale_samples
from ranvier.preprocessing.shapes import adapt_examples, adapt_inputs, apply_filter
from ranvier.readers.datasets import open_inputs, read_table
from ranvier.readers.text_lists import name_text_column, wrap_texts
from ranvier.recipe import Recipe, SoftmaxCrossEntropy, TableInput, WordsInput
from ranvier.recipe.section import MAX_UNITS


def transform_inputs(recipe: Recipe, fitted: Preprocessor, data: Data) -> Dataset:
    """Data to predict on."""
    dataset: Dataset
    if isinstance(recipe.input, TableInput) and isinstance(fitted.inputs, Columns):
        dataset = read_table_inputs(recipe, fitted, data)
    elif windows := _read_windows(recipe, fitted, data):
        dataset = windows
    else:
        dataset = open_inputs(match_columns(data, fitted.inputs), recipe.input)
        check_sparse_width(dataset, recipe)
    return scale_samples(
        adapt_inputs(dataset, recipe), recipe, Preprocessor(input_scaling=fitted.input_scaling)
    )


def transform_examples(
    recipe: Recipe,
    fitted: Preprocessor,
    outputs: int,
    data: Data,
    target: Data | None,
    sample_weight: Data | None = None,
    option: str = "target",
    *,
    any_width: bool = False,
) -> Dataset:
    """Data to evaluate or validate on. A user gives its targets by the argument `option`."""
    dataset: Dataset
    if isinstance(recipe.input, TableInput) and isinstance(fitted.inputs, Columns):
        dataset = read_table_examples(recipe, fitted, data, target, sample_weight)
    elif windows := _read_windows(recipe, fitted, data):
        refuse_labels_of_text(target, sample_weight)
        dataset = windows
    else:
        dataset = open_labelled(data, target, sample_weight, recipe.input, fitted, allow_unknown=True)
        if not any_width:
            check_sparse_width(dataset, recipe)
    has_labels = isinstance(fitted.target, Classes) and dataset.layout.target_columns == 1
    if isinstance(recipe.loss, SoftmaxCrossEntropy) and dataset.layout.target_columns == 1 and not has_labels:
        dataset = mark_unknown_classes(adapt_examples(dataset, recipe, MAX_UNITS, option), outputs)
    else:
        dataset = adapt_examples(dataset, recipe, outputs, option, allow_unknown=has_labels)
    dataset = apply_filter(scale_samples(dataset, recipe, fitted), recipe)
    return weigh_positions(dataset, recipe.filter, {})  # the weights of files are for those of training


def check_sparse_width(dataset: Dataset, recipe: Recipe) -> None:
    """Refuse a matrix of another width: usually its columns were renumbered, as by a refitted vectoriser."""
    layout, features = dataset.layout, getattr(recipe.input, "features", None)
    if layout.kind == "sparse" and not layout.open_ended and features and 1 < layout.features != features:
        raise InputError(
            f"{dataset.name} has {layout.features} columns, but the network reads {features}; number the "
            f"columns as in training or, if they already are, use SciPy's resize({dataset.rows}, {features})"
        )


def _read_windows(recipe: Recipe, fitted: Preprocessor, data: Data) -> Dataset | None:
    if isinstance(recipe.input, WordsInput) and isinstance(fitted.inputs, Vocabulary) and list_paths(data):
        return Corpus(list_paths(data), recipe.input).windows(fitted.inputs)
    return None


def refuse_labels_of_text(target: Data | None, sample_weight: Data | None) -> None:
    if target is not None or sample_weight is not None:
        raise InputError("training on plain text takes no targets and no sample weights")


def check_fitted(recipe: Recipe, fitted: Preprocessor, outputs: int) -> None:
    """Check that the preprocessing matches the recipe, since a model file's header may have been edited."""
    inputs, target = fitted.inputs, fitted.target
    if isinstance(recipe.input, TableInput):
        agrees = isinstance(inputs, Columns) and inputs.width == recipe.input.features
        agrees &= len(recipe.input.targets) in (1, outputs)
    elif isinstance(inputs, Vocabulary):
        agrees = isinstance(recipe.input, WordsInput) and len(inputs.words) == recipe.input.vocabulary
    elif isinstance(inputs, Names):
        agrees = len(inputs.names) == getattr(recipe.input, "features", None)
    else:
        agrees = inputs is None
    if isinstance(target, Standardized):
        agrees &= all(np.shape(each) in ((), (outputs,)) for each in (target.mean, target.deviation))
    if scaling := fitted.input_scaling:
        shapes = (), (getattr(recipe.input, "features", None),)
        agrees &= all(np.shape(each) in shapes for each in (scaling.mean, scaling.deviation))
    if errors := fitted.held_out.errors:
        agrees &= len(errors) == outputs
    if importance := fitted.held_out.importance:
        agrees &= isinstance(inputs, Columns) and len(importance) == len(inputs.columns)
    if not agrees or (isinstance(target, Classes) and not outputs_suit_classes(target, recipe.loss, outputs)):
        raise InputError("its columns, words or classes do not match its recipe")


def _wrap_texts(data: Data, fitted: Preprocessor) -> Data:
    return wrap_texts(data, name, to_train=False) if (name := name_text_column(fitted.inputs)) else data


def read_table_inputs(recipe: Recipe, fitted: Preprocessor, data: Data) -> Dataset:
    from ranvier.preprocessing.columns.dataset import read_inputs

    assert isinstance(recipe.input, TableInput) and isinstance(fitted.inputs, Columns)
    return read_inputs(read_table(_wrap_texts(data, fitted), recipe.input, fitted.inputs), recipe, fitted)


def read_table_examples(
    recipe: Recipe, fitted: Preprocessor, data: Data, target: Data | None, sample_weight: Data | None
) -> Dataset:
    from ranvier.preprocessing.columns.dataset import read_examples
    from ranvier.preprocessing.columns.schema import name_labels

    assert isinstance(recipe.input, TableInput) and isinstance(fitted.inputs, Columns)
    data = _wrap_texts(data, fitted)
    settings, beside = name_labels(recipe.input, data, target, sample_weight)
    if len(settings.targets) != len(recipe.input.targets):
        raise InputError(f"the model has {len(recipe.input.targets)} target(s), not {len(settings.targets)}")
    table = read_table(data, settings, fitted.inputs, beside)
    if sample_weight is not None:
        weight = next(name for name, role in settings.roles.items() if role == "weight")
        table.position(weight, " to be the weight")
        fitted = structs.replace(fitted, inputs=structs.replace(fitted.inputs, weight=weight))
    return read_examples(table, structs.replace(recipe, input=settings), fitted)
