"""`import_model`: an engine's network as a model that predicts, exports, and can be trained further."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from ranvier.backends.engine import Hardware
from ranvier.backends.executor import Tensors
from ranvier.data.preprocessor import NOTHING_FITTED
from ranvier.errors import InputError, spell_option
from ranvier.export import NetworkFormat, find_export_format
from ranvier.export.architecture import add_factorisers
from ranvier.export.limits import add_layout
from ranvier.models.model import Model, PathLike, Saved
from ranvier.preprocessing.shapes import make_plan
from ranvier.recipe import Recipe, ScoreResult, Sparse, builtin, text
from ranvier.recipe.layers import WeightedLayer
from ranvier.recipe.lowering import layer_optimizer
from ranvier.recipe.schedules import highest

_LARGEST_WEIGHT = 1e20

log = logging.getLogger("ranvier")


def import_model(
    path: PathLike,
    format: str,
    recipe: Recipe | PathLike | None = None,
    *,
    changes: Mapping[str, Any] | None = None,
    threads: int | None = None,
    device: str = "cpu",
) -> Model:
    """Read another program's network. `recipe` describes it, and defaults to the format's usual recipe.

    `changes` holds the format's own settings, such as `qa`, and values of the recipe by dotted key.
    If `path` is a checkpoint folder, the optimiser's moments are read too, and `save` keeps them for `init`.
    """
    known, changes = find_export_format(format), changes or {}
    if known.read is None:
        raise InputError(f"the format {format} can be exported, but not imported")
    own = {key: value for key, value in changes.items() if key.lower() in known.settings.__struct_fields__}
    if not (named := recipe or known.usual_recipe):
        raise InputError(
            f"the format {format} does not say what network it holds; give its {spell_option('recipe')}"
        )
    recipe = text.apply_changes(builtin.find(named), {key: changes[key] for key in changes if key not in own})
    last = recipe.layers[-1]
    if isinstance(recipe.loss, ScoreResult) and isinstance(last, WeightedLayer) and last.units is None:
        recipe = text.apply_changes(recipe, {f"layers.{len(recipe.layers) - 1}.units": 1})
    saved, adjusted = read_network(Path(path), known, recipe, own)
    for key, value in adjusted.items():
        log.info("To fit these weights, the model's recipe was changed to %s=%s.", key, str(value).lower())
    model = Model(saved.recipe, saved.tensors, [], Hardware(device, threads))
    model._moments = saved.moments
    return model


def read_network(
    path: Path, format: NetworkFormat, recipe: Recipe, settings: Mapping[str, Any]
) -> tuple[Saved, dict[str, Any]]:
    """The network, and the changes that were made to its recipe so that training can start from it."""
    assert format.read
    tensors = format.read(path, recipe, own := format.settings_from(settings, recipe))
    # The model rounds as the file does, so a list stays only if the settings have not changed that.
    layout = format.find_layout(recipe, own) if recipe.quantize else ()
    if layout and not (
        recipe.export and layout == format.find_layout(recipe, format.settings_from({}, recipe))
    ):
        recipe = structs.replace(recipe, export=layout)
    for name, tensor in tensors.items():
        if not (np.abs(tensor) < _LARGEST_WEIGHT).all():
            raise InputError(f"{path}: {name} holds a value that is not finite, or too large to be a weight")
    adjusted = {
        f"layers.{position}.{key}": value
        for position, layer in enumerate(recipe.layers)
        if isinstance(layer, WeightedLayer)
        for key, value in _adjust_layer(recipe, position, tensors).items()
    }
    recipe = add_layout(text.apply_changes(recipe, adjusted))
    plan = make_plan(recipe, training=True)
    by_moment: dict[str, Tensors] = defaultdict(dict)
    for name in [name for name in tensors if name.count(".") == 2]:  # such as layer0.weights.mean
        owner, _, moment = name.rpartition(".")
        by_moment[moment][owner] = tensors.pop(name)
    moments = {
        f"{owner}.{moment}": tensor
        for moment, owners in by_moment.items()
        for owner, tensor in add_factorisers(plan, owners).items()
    }
    tensors = add_factorisers(plan, tensors)
    weights = {parameter.name: tensors.pop(parameter.name) for parameter in plan.model_parameters}
    if unplaced := [name for name, tensor in tensors.items() if tensor.any()]:
        raise InputError(f"{path} has values for {', '.join(unplaced)}, which the recipe leaves out")
    return Saved(path, recipe, NOTHING_FITTED, weights, None, moments), adjusted


def _adjust_layer(recipe: Recipe, position: int, tensors: Tensors) -> dict[str, Any]:
    """The keys of one layer that must change for training to start from these weights."""
    layer, name = recipe.layers[position], recipe.layer_names[position]
    table, clip = tensors[f"{name}.weights"], highest(layer_optimizer(recipe, position).clip_weights or 0)
    largest = float(max(np.abs(each).max() for each in (table, tensors.get(f"{name}.bias", table[0]))))
    changes: dict[str, Any] = {}
    if isinstance(layer, Sparse):
        inputs = make_plan(recipe, training=False).inputs
        has_factoriser = len(table) > getattr(inputs, "count", 0)
        if has_factoriser and not layer.factorize:
            changes["factorize"] = True
        elif layer.factorize and not has_factoriser and clip and largest > np.float32(clip):
            # A folded table has the range of both of its parts.
            changes["factorize"], changes["optimizer.clip_weights"] = False, (clip := 2 * clip)
    if clip and largest > np.float32(clip):
        changes["optimizer.clip_weights"] = float(np.ceil(largest * 1e4) / 1e4)
    return changes
