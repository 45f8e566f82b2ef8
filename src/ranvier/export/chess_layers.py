"""The recipe `chess-layers` at any size: its `export` list as a file, checked in the engine's arithmetic."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ranvier.backends.executor import Tensors
from ranvier.data.stored import DataFile
from ranvier.errors import InputError, spell_option
from ranvier.export import checks, custom
from ranvier.export.architecture import without_factorisers
from ranvier.export.checks import ExportReport, Weights, check_difference
from ranvier.export.permutation import PermutingSettings, permute_weights
from ranvier.export.subject import Subject
from ranvier.plan.samples import Samples
from ranvier.preprocessing.shapes import feature_set
from ranvier.recipe import Bucket, Dense, Recipe, ScoreResult, Sparse, builtin
from ranvier.recipe.activations import apply_activation
from ranvier.recipe.file_layout import FileLayout, list_tensors

Settings = PermutingSettings
_LARGEST_PRODUCT = 255  # engines hold the products in bytes


@dataclass(frozen=True)
class _Network:
    """`qa` is the table's scale and `qb` the first dense layer's. Products are shifted by `shift` bits."""

    recipe: Recipe
    layout: FileLayout
    qa: int
    qb: float
    shift: int

    def evaluate(self, stored: Weights, samples: Samples) -> np.ndarray:
        """Integers up to the first dense layer's sums, and float32 from there on."""
        names, layers, features = self.recipe.layer_names, self.recipe.layers, feature_set(self.recipe.input)
        assert features and isinstance(self.recipe.loss, ScoreResult)
        sums = checks.accumulators(names[0], stored, checks.active_features(features, samples))
        left, right = np.split(sums.clip(0, self.qa), 2, axis=2)
        sums = checks.product(left * right >> self.shift, stored[f"{names[2]}.weights"])
        checks.check_fit(f"the sum of {names[2]}", sums, np.int32)
        values = sums.astype(np.float32) * np.float32(2**self.shift / (self.qa**2 * self.qb))
        for name, layer in zip(names[2:], layers[2:], strict=True):
            if isinstance(layer, Dense):
                values = values if name == names[2] else values @ stored[f"{name}.weights"]
                values = apply_activation(layer.activation, values + stored[f"{name}.bias"])
            elif isinstance(layer, Bucket):
                buckets = layer.pick(features, np.asarray(samples.inputs))
                values = checks.in_bucket(values, buckets, layer.buckets)
        return self.recipe.loss.predictions(values)[:, 0]


def write(path: Path, subject: Subject, settings: Settings) -> ExportReport:
    recipe = subject.model.recipe
    packing = custom.check_layout(recipe, layout := _find_network(recipe).layout)
    path.write_bytes(packing.pack(without_factorisers(recipe, permute_weights(subject, settings, layout))))
    samples, outputs = subject.probe()
    scores, remedy = evaluate(path, recipe, samples), "train with `quantize = true`"
    return check_difference(scores, recipe.loss.predictions(outputs), recipe.loss, settings.tolerance, remedy)


def is_export(file: DataFile, subject: Subject, settings: Settings) -> bool:
    return custom.is_export(file, subject, custom.Settings(export=_find_network(subject.model.recipe).layout))


def read(path: Path, recipe: Recipe, settings: Settings) -> Tensors:
    return custom.read(path, recipe, custom.Settings(export=_find_network(recipe).layout))


def find_layout(recipe: Recipe, settings: Settings) -> FileLayout:
    return _find_network(recipe).layout


def evaluate(path: Path, recipe: Recipe, samples: Samples) -> np.ndarray:
    """What the engine computes from a file, for the side to move."""
    network = _find_network(recipe)
    return network.evaluate(custom.check_layout(recipe, network.layout).stored(path), samples)


def _find_network(recipe: Recipe) -> _Network:
    def refuse(cause: str) -> InputError:
        return InputError(
            f"{cause}; the format chess-layers needs the layers of the recipe chess-layers; the sizes, "
            "inputs, buckets and dense activations may differ. For other networks, use "
            f"{spell_option('format', 'custom')}"
        )

    try:
        free_keys = "units", "activation", "buckets", "rule"
        table, first, *_ = checks.match_layers(recipe, builtin.find("chess-layers"), free_keys)
    except InputError as error:
        raise refuse(str(error)) from None
    layer = recipe.layers[0]
    if not (feature_set(recipe.input) and isinstance(layer, Sparse) and layer.activation == "crelu"):
        raise refuse(f"the layer {table} does not read positions, or its activation is not crelu")
    entries = list_tensors(recipe.export or ())
    listed = {each.name: each for each in entries}
    bias, weights = listed.get(f"{table}.bias"), listed.get(f"{first}.weights")
    if not (recipe.export and bias and weights and weights.input_scale):
        raise refuse(f"the `export` list lacks {table}.bias, or {first}.weights with an `input_scale`")
    for each in entries:
        if each.name.startswith(f"{table}."):
            is_right = each.type in ("int8", "int16") and each.scale == round(bias.scale)
        elif each.name == weights.name:
            is_right = (each.type, each.scale, each.input_scale) == (
                "int8",
                weights.scale,
                weights.input_scale,
            )
        else:
            is_right = (each.type, each.scale, each.input_scale) == ("float32", 1, None)
        if not is_right:
            raise refuse(
                f"the engine cannot compute with {each.name} as {each.type} at the scale {each.scale:g}"
            )
    shift = math.log2(bias.scale**2 / weights.input_scale)
    if not (shift.is_integer() and shift >= 0 and weights.input_scale < _LARGEST_PRODUCT + 1):
        raise refuse(
            f"the `input_scale` of {weights.name} must be {bias.scale:g} × {bias.scale:g} divided by a power "
            f"of two, and must be below {_LARGEST_PRODUCT + 1}"
        )
    return _Network(recipe, recipe.export, round(bias.scale), weights.scale, round(shift))
