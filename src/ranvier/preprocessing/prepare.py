"""From a user's data to a resolved recipe, what was fitted, and the samples to train and validate on."""

import logging
from dataclasses import replace

from msgspec import structs

from ranvier.chess.sampling import find_file_weights, repeat_files, weigh_positions
from ranvier.data import Dataset, list_paths, split
from ranvier.data.preprocessor import Classes, Preprocessor, Vocabulary
from ranvier.data.splits import split_off_last
from ranvier.errors import InputError, spell_option
from ranvier.preprocessing.corpus import Corpus
from ranvier.preprocessing.frames import find_names, find_target_names
from ranvier.preprocessing.labels import (
    ClassWeighted,
    find_classes,
    open_labelled,
    outputs_suit_classes,
    read_signs_as_classes,
)
from ranvier.preprocessing.request import Prepared, Request
from ranvier.preprocessing.scaling import (
    fit_scaling,
    scale_samples,
    warn_of_unusual_values,
)
from ranvier.preprocessing.shapes import (
    adapt_examples,
    apply_filter,
    count_outputs,
    infer_shapes,
    pick_recipe,
)
from ranvier.preprocessing.transform import check_sparse_width, refuse_labels_of_text, transform_examples
from ranvier.readers.text_lists import name_text_column, wrap_texts
from ranvier.recipe import DenseInput, Recipe, SparseInput, TableInput, WordsInput, text

log = logging.getLogger("ranvier")


def prepare(request: Request) -> Prepared:
    """Reads the data, holds out rows, fits the preprocessing to the others, and resolves the recipe."""
    if request.target is not None and (not request.known or isinstance(request.known.input, TableInput)):
        name = name_text_column(request.fitted.inputs) or "text"
        request = replace(request, data=wrap_texts(request.data, name, to_train=True))
    if request.is_for_a_table:
        from ranvier.preprocessing.columns.prepare import prepare_table  # only tables wait for Arrow's import

        prepared = prepare_table(request)
    elif request.group is not None:
        raise InputError(
            f"{spell_option('group')} names a table's column, but the data is not read as a table"
        )
    elif request.vectors:
        raise InputError(
            f"{spell_option('vectors')} is for labelled text, but the data is not read as labelled text"
        )
    else:
        prepared = _prepare_numbers(request)
    if request.valid_data is None:
        return prepared
    valid = transform_examples(
        prepared.recipe,
        prepared.fitted,
        prepared.outputs,
        request.valid_data,
        request.valid_target,
        option="valid_target",
        any_width=not request.splits_by_content,
    )
    if prepared.class_weights is not None:
        valid = ClassWeighted(valid, prepared.class_weights)
    return replace(prepared, valid=valid)


def _prepare_numbers(request: Request) -> Prepared:
    """Arrays and records, which the network reads as they are, and text, whose words it reads by number."""
    known = request.known
    if known and isinstance(known.input, WordsInput) and list_paths(request.data):
        dataset, words = _read_corpus(request, known.input)
        known, fitted = (
            text.apply_changes(known, {"input.vocabulary": len(words.words)}),
            Preprocessor(inputs=words),
        )
    else:
        dataset, fitted = _read_arrays(request, known)
    recipe, outputs = _resolve_recipe(request, known, dataset, fitted)
    if request.splits_by_content:  # runs of format 1 took sparse matrices of any width, and must resume
        check_sparse_width(dataset, recipe)
    dataset = apply_filter(adapt_examples(dataset, recipe, outputs), recipe)
    file_weights = find_file_weights(dataset, recipe.filter)
    dataset = weigh_positions(dataset, recipe.filter, file_weights)
    if dataset.layout.drawn:
        log.info("Sampling draws a position %.3g times per pass on average.", dataset.mean_weight)
    training, valid = _hold_out(dataset, request, recipe)
    training = repeat_files(training, file_weights)
    if not request.earlier:
        fitted = fit_scaling(training, recipe, fitted)
    training = scale_samples(training, recipe, fitted)
    warn_of_unusual_values(training, recipe)
    valid = valid and scale_samples(valid, recipe, fitted)
    return Prepared(recipe, fitted, outputs, training, valid, own_data=[training, *filter(None, [valid])])


def _read_corpus(request: Request, input: WordsInput) -> tuple[Dataset, Vocabulary]:
    refuse_labels_of_text(request.target, request.sample_weight)
    corpus, earlier = Corpus(list_paths(request.data), input), request.fitted.inputs
    words = earlier if isinstance(earlier, Vocabulary) else corpus.vocabulary()
    log.info("%s", f"The vocabulary has {len(words.words) - 1:,} words.")
    return corpus.windows(words), words


def _read_arrays(request: Request, known: Recipe | None) -> tuple[Dataset, Preprocessor]:
    input, loss = (known.input, known.loss) if known else (None, None)
    fitted = request.fitted
    if not request.earlier:
        has_columns = input is None or isinstance(input, DenseInput | SparseInput)
        fitted = Preprocessor(
            inputs=find_names(request.data) if has_columns else None,
            target=find_classes(request.data, request.target, loss),
            target_names=find_target_names(request.target),
        )
    dataset = open_labelled(request.data, request.target, request.sample_weight, input, fitted)
    if fitted.target is None:
        dataset, signs = read_signs_as_classes(dataset, loss)
        fitted = structs.replace(fitted, target=signs)
    return dataset, fitted


def _resolve_recipe(
    request: Request, known: Recipe | None, dataset: Dataset, fitted: Preprocessor
) -> tuple[Recipe, int]:
    """The resolved recipe, and the number of its outputs."""
    classes = fitted.target if isinstance(fitted.target, Classes) else None
    known = known or text.apply_changes(pick_recipe(dataset, bool(classes), request.changes), request.changes)
    recipe = infer_shapes(known, dataset, request.earlier)
    outputs = count_outputs(recipe)
    if classes and not outputs_suit_classes(classes, recipe.loss, outputs):
        raise InputError(
            f"{dataset.name}: its targets name {len(classes.labels)} class(es), but the recipe's last layer "
            f"has {outputs} output(s); a softmax needs at least two classes, and one output per class"
        )
    return recipe, outputs


def _hold_out(dataset: Dataset, request: Request, recipe: Recipe) -> tuple[Dataset, Dataset | None]:
    if (share := request.valid_fraction(recipe)) is None:
        return dataset, None
    if recipe.valid_last:
        return split_off_last(dataset, share)
    return split(
        dataset, share, recipe.seed, by_file=not recipe.interleave, by_content=request.splits_by_content
    )
