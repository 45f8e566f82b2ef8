"""A file whose tensors the user lists, for an engine whose arithmetic is not known here."""

from contextlib import closing
from pathlib import Path

import numpy as np

from ranvier.backends.engine import Hardware, Predictor
from ranvier.backends.executor import Tensors
from ranvier.chess.features import feature_set
from ranvier.data.stored import DataFile
from ranvier.errors import InputError
from ranvier.export import checking
from ranvier.export.architecture import engine_layers, prediction_plan, without_factorisers
from ranvier.export.checking import ExportReport, Probe, Weights, report_on
from ranvier.export.packing import Packing, wrong_size
from ranvier.files import replacing
from ranvier.recipe import Recipe, Sparse, StoredTensor, text
from ranvier.recipe.file_layout import FileLayout
from ranvier.recipe.table import Table
from ranvier.samples import Samples


class Settings(Table, frozen=True, kw_only=True):
    """`export` takes the place of the recipe's list. `layout` names a TOML file that has such a list."""

    export: FileLayout | None = None
    layout: str | None = None


def write(path: Path, recipe: Recipe, weights: Weights, settings: Settings, probe: Probe) -> ExportReport:
    layout = _layout(recipe, settings)
    packing = packing_for(recipe, layout)
    content = packing.pack(without_factorisers(recipe, weights))
    samples, outputs = probe()
    with replacing(path) as temporary:
        temporary.write_bytes(content)
        _check_accumulators(recipe, layout, packing.stored(temporary), samples)
        return compared_in_floats(recipe, packing.weights(temporary), samples, outputs)


def read(path: Path, recipe: Recipe, settings: Settings) -> Tensors:
    file, packing = DataFile(path), packing_for(recipe, _layout(recipe, settings))
    if file.size != packing.size:
        raise wrong_size(file, f"{packing.size:,}", "the recipe or its `export` list does not describe it")
    return packing.weights(path)


def packing_for(recipe: Recipe, layout: FileLayout) -> Packing:
    """Refuses a layout that does not hold exactly the recipe's tensors."""
    try:
        packing = Packing(layout, {each.name: each.shape for each in prediction_plan(recipe).parameters})
    except InputError as error:
        raise InputError(f"export: {error}") from None
    if missing := list(packing.left_out()):
        raise InputError(f"export: the list leaves out all or part of {', '.join(missing)}")
    return packing


def compared_in_floats(
    recipe: Recipe, weights: Weights, samples: Samples, outputs: np.ndarray
) -> ExportReport:
    """What storing the weights has done to the predictions."""
    with closing(Predictor(prediction_plan(recipe), weights, Hardware("reference"))) as predictor:
        exported = predictor.outputs(samples)
    return report_on(recipe.loss.predictions(exported), recipe.loss.predictions(outputs))


def _check_accumulators(recipe: Recipe, layout: FileLayout, stored: Weights, samples: Samples) -> None:
    """An engine sums a table of int16 or int32 in that type, with the bias if it is stored alike."""
    features = feature_set(recipe.input)
    for name, layer in engine_layers(recipe):
        kinds = {(each.type, each.scale) for each in layout if each.name.rpartition(".")[0] == name}
        if (
            features
            and isinstance(layer, Sparse)
            and len(kinds) == 1
            and kinds.pop()[0] in ("int16", "int32")
        ):
            checking.accumulators(name, stored, checking.active_features(features, samples))


def _layout(recipe: Recipe, settings: Settings) -> tuple[StoredTensor, ...]:
    if settings.layout is not None:
        listed = text.read_table(Path(settings.layout)).get("export")
        if listed is None or settings.export:
            raise InputError(f"--set layout={settings.layout}: that file, and it alone, must give `export`")
        settings = text.convert({"export": listed}, Settings, settings.layout)
    if layout := settings.export or recipe.export:
        return layout
    names = ", ".join(parameter.name for parameter in prediction_plan(recipe).parameters)
    raise InputError(
        "the custom format needs a list of tensors: `export` in the recipe, or --set layout=FILE for a TOML "
        f"file that has one. This network's are {names}"
    )
