"""A file whose tensors the user lists, for an engine whose arithmetic is not known here."""

import math
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np
from msgspec import structs

from ranvier.backends.engine import Hardware, Predictor
from ranvier.backends.executor import Tensors
from ranvier.data.preprocessor import Standardized
from ranvier.data.stored import DataFile
from ranvier.errors import InputError, spell_option, spell_setting
from ranvier.export import checks
from ranvier.export.architecture import engine_layers, prediction_plan, without_factorisers
from ranvier.export.checks import ExportReport, Weights, check_difference, range_of
from ranvier.export.layout import Packing, wrong_size
from ranvier.export.permutation import PermutingSettings, permute_weights
from ranvier.export.recognition import holds_network
from ranvier.export.subject import Subject, Trained
from ranvier.plan.samples import Samples
from ranvier.preprocessing.shapes import feature_set
from ranvier.recipe import Add, Bucket, Dense, Poisson, Recipe, Sparse, SquaredError, text
from ranvier.recipe.file_layout import FileLayout, FoldedLayer, list_tensors
from ranvier.recipe.lowering import layer_optimizer
from ranvier.recipe.schedules import highest
from ranvier.recipe.section import suggest_word


class Settings(PermutingSettings, frozen=True, kw_only=True):
    """`export` takes the place of the recipe's list. `layout` names a TOML file that has such a list."""

    export: FileLayout | None = None
    layout: str | None = None


def write(path: Path, subject: Subject, settings: Settings) -> ExportReport:
    recipe, target = subject.model.recipe, subject.model.fitted.target
    layout = find_layout(recipe, settings)
    packing = _make_packing(recipe, layout)
    weights = _fold_layers(layout, without_factorisers(recipe, permute_weights(subject, settings, layout)))
    path.write_bytes(
        packing.pack(_fold_input_scale(subject.model, _fold_target_scale(subject.model, weights)))
    )
    samples, outputs = subject.probe()
    if scaling := subject.model.fitted.input_scaling:
        samples = Samples((samples.inputs * np.array(scaling.deviation) + scaling.mean).astype(np.float32))
    _check_accumulators(recipe, layout, packing.stored(path), samples)
    exported, predicted = (
        predict_in_floats(_keep_weights(recipe), _read_weights(path, recipe, packing), samples),
        recipe.loss.predictions(outputs),
    )
    if isinstance(target, Standardized):
        predicted = predicted * np.array(target.deviation) + target.mean
    remedy = "give the integer tensors a larger `scale` or a wider `type`"
    return check_difference(exported, predicted, recipe.loss, settings.tolerance, remedy)


def is_export(file: DataFile, subject: Subject, settings: Settings) -> bool:
    layout = find_layout(subject.model.recipe, settings)
    return holds_network(file, subject.model.recipe, lambda recipe: _make_packing(recipe, layout))


def read(path: Path, recipe: Recipe, settings: Settings) -> Tensors:
    file, packing = DataFile(path), _make_packing(recipe, find_layout(recipe, settings))
    if file.size != packing.size:
        raise wrong_size(file, f"{packing.size:,}", "the recipe or its `export` list does not match the file")
    return _read_weights(path, recipe, packing)


def check_layout(recipe: Recipe, layout: FileLayout) -> Packing:
    """Check a layout before training. The limits and the rounding of training know nothing of its folds."""
    packing = _make_packing(recipe, layout)
    for fold in _list_folds(layout):
        positions = [recipe.layer_names.index(name) for name in (fold.into, fold.fold)]
        reach = sum(highest(layer_optimizer(recipe, each).clip_weights or math.inf) for each in positions)
        own = [each for each in list_tensors(layout) if each.name == f"{fold.into}.weights"]
        # Weights that have no clip soon pass the range of int8, but seldom that of a wider type.
        limit = min(
            (range_of("int8")[1] / each.scale for each in own if each.type == "int8"), default=math.inf
        )
        better = f"give {fold.into} `shared_units` in place of {fold.fold}"
        if recipe.quantize:
            raise InputError(f"export: `quantize` cannot round the sum of two layers; {better}")
        if reach > limit:
            raise InputError(
                f"export: the sum of {fold.into} and {fold.fold} fits int8 only within ±{limit:.4g}; "
                f"{better}, or give the two layers values of `clip_weights` that add up to at most that limit"
            )
    return packing


def _make_packing(recipe: Recipe, layout: FileLayout) -> Packing:
    """Refuses a layout that does not hold exactly the recipe's tensors."""
    plan, folds = prediction_plan(recipe), _list_folds(layout)
    folded = [each.fold for each in folds]
    try:
        for fold in folds:
            _check_fold(recipe, fold)
        if len(set(folded)) < len(folded):
            raise InputError("the list folds a layer twice")
        if stored := [each.name for each in list_tensors(layout) if each.name.partition(".")[0] in folded]:
            raise InputError(f"{stored[0]} is folded into another layer, so it cannot be listed too")
        packing = Packing(
            layout, {each.name: each.shape for each in plan.parameters if each.layer not in folded}
        )
    except InputError as error:
        raise InputError(f"export: {error}") from None
    if missing := list(packing.left_out()):
        raise InputError(f"export: the list leaves out all or part of {', '.join(missing)}")
    return packing


def _list_folds(layout: FileLayout) -> list[FoldedLayer]:
    return [each for each in layout if isinstance(each, FoldedLayer)]


def _check_fold(recipe: Recipe, fold: FoldedLayer) -> None:
    """Nothing but the sum of the two layers may be used, or folding would change the network."""
    names = recipe.layer_names
    layers = dict(zip(names, recipe.layers, strict=True))
    sources = {name: layers[name].inputs or (before,) for before, name in pairwise(["input", *names])}

    def find_only_reader(name: str) -> str:
        readers = [reader for reader, read in sources.items() for each in read if each == name]
        return readers[0] if len(readers) == 1 else ""

    for name in fold.fold, fold.into:
        if name not in layers:
            raise InputError(f"the network has no layer {name!r}; {suggest_word(name, names)}")
    shared, stack, adder = layers[fold.fold], layers[fold.into], find_only_reader(fold.into)
    if isinstance(layers.get(adder), Bucket):
        adder = find_only_reader(adder)
    if not (
        isinstance(shared, Dense)
        and isinstance(stack, Dense)
        and shared.activation == stack.activation == "identity"
        and sources[fold.fold] == sources[fold.into]
        and isinstance(layers.get(adder), Add)
        and adder == find_only_reader(fold.fold)
        and fold.fold != fold.into
    ):
        raise InputError(
            f"cannot fold {fold.fold} into {fold.into}: they must be two dense layers with one input and no "
            f"activation, which only one `add` layer reads, with at most a `bucket` layer after {fold.into}"
        )
    if shared.bias and not stack.bias:
        raise InputError(
            f"cannot fold {fold.fold} into {fold.into}, which has no bias to hold the bias of the folded "
            "layer"
        )


def _fold_layers(layout: FileLayout, weights: Tensors) -> Tensors:
    for fold in _list_folds(layout):
        for kind in "weights", "bias":
            if (shared := weights.get(f"{fold.fold}.{kind}")) is not None:
                stack = weights[f"{fold.into}.{kind}"]
                weights[f"{fold.into}.{kind}"] = stack + np.tile(shared, stack.shape[-1] // shared.shape[-1])
    return weights


def _read_weights(path: Path, recipe: Recipe, packing: Packing) -> Tensors:
    """A layer that is folded into another is zero."""
    folded = (each for each in prediction_plan(recipe).parameters if each.name not in packing.shapes)
    return packing.weights(path) | {each.name: np.zeros(each.shape, np.float32) for each in folded}


def _fold_input_scale(model: Trained, weights: Tensors) -> Tensors:
    """The weights of a network that reads the inputs in their own units."""
    if not (scaling := model.fitted.input_scaling):
        return weights
    name, first = engine_layers(model.recipe)[0]
    if not (isinstance(first, Dense) and first.bias):
        raise InputError(
            "cannot export: the model standardises its inputs, and only a first dense layer with a bias can "
            f"include that scaling; use {spell_option('format', 'onnx')}"
        )
    matrix = weights[f"{name}.weights"] / np.reshape(scaling.deviation, (-1, 1))
    bias = weights[f"{name}.bias"] - (np.reshape(scaling.mean, (-1, 1)) * matrix).sum(axis=0)
    return weights | {f"{name}.weights": matrix, f"{name}.bias": bias}


def _fold_target_scale(model: Trained, weights: Tensors) -> Tensors:
    """The weights of a network whose outputs are in the targets' own units."""
    target = model.fitted.target
    if not isinstance(target, Standardized):
        return weights
    name, last = engine_layers(model.recipe)[-1]
    is_linear = isinstance(last, Dense | Sparse) and last.activation == "identity" and last.bias
    is_count = isinstance(model.recipe.loss, Poisson) and not np.any(target.mean)  # outputs are logarithms
    if not (is_linear and (is_count or isinstance(model.recipe.loss, SquaredError))):
        raise InputError(
            "cannot export: the model scales its outputs to the targets' units, and only a last layer with a "
            f"bias and no activation can include that scaling; use {spell_option('format', 'onnx')}"
        )
    deviation = np.array(target.deviation)
    factor, shift = (1, np.log(deviation)) if is_count else (deviation, np.array(target.mean))
    weights[f"{name}.weights"] = weights[f"{name}.weights"] * factor
    weights[f"{name}.bias"] = weights[f"{name}.bias"] * factor + shift
    return weights


def _keep_weights(recipe: Recipe) -> Recipe:
    """A recipe that rounds only activations. Rounding a file's weights again would hide their errors."""
    floats = tuple(structs.replace(each, type="float32") for each in list_tensors(recipe.export or ()))
    return structs.replace(recipe, export=floats or None)


def predict_in_floats(recipe: Recipe, weights: Weights, samples: Samples) -> np.ndarray:
    with closing(Predictor(prediction_plan(recipe), weights, Hardware("reference"))) as predictor:
        return recipe.loss.predictions(predictor.outputs(samples))


def _check_accumulators(recipe: Recipe, layout: FileLayout, stored: Weights, samples: Samples) -> None:
    """An engine sums a table of int16 or int32 in that type, with the bias if it is stored alike."""
    features = feature_set(recipe.input)
    for name, layer in engine_layers(recipe):
        kinds = {
            (each.type, each.scale) for each in list_tensors(layout) if each.name.rpartition(".")[0] == name
        }
        if (
            features
            and isinstance(layer, Sparse)
            and len(kinds) == 1
            and kinds.pop()[0] in ("int16", "int32")
        ):
            checks.accumulators(name, stored, checks.active_features(features, samples))


def find_layout(recipe: Recipe, settings: Settings) -> FileLayout:
    if settings.layout is not None:
        listed = text.read_table(Path(settings.layout)).get("export")
        if listed is None or settings.export:
            raise InputError(
                f"{settings.layout}: a `layout` file must contain an `export` list, and the setting `export` "
                "must not be given as well"
            )
        settings = text.convert({"export": listed}, Settings, settings.layout)
    if layout := settings.export or recipe.export:
        return layout
    names = ", ".join(parameter.name for parameter in prediction_plan(recipe).parameters)
    raise InputError(
        "the custom format needs a list of tensors: `export` in the recipe, or "
        f"{spell_setting('layout', 'FILE')} for a TOML file that has one. This network's tensors are {names}"
    )
