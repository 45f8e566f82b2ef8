"""bullet's files: the `quantised.bin` of its examples, and the floats of `raw.bin` and `weights.bin`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta

from ranvier.backends.executor import Tensors
from ranvier.data.preprocessor import Standardized
from ranvier.data.stored import DataFile
from ranvier.errors import InputError, spell_option, spell_setting
from ranvier.export import bullet_checkpoint, checks
from ranvier.export.architecture import engine_layers, shapes_of, without_factorisers
from ranvier.export.checks import ExportReport, Weights, check_difference, divide
from ranvier.export.custom import predict_in_floats
from ranvier.export.layout import Packing, wrong_size
from ranvier.export.permutation import PermutingSettings, permute_weights
from ranvier.export.recognition import holds_weights
from ranvier.export.subject import Subject
from ranvier.plan.operands import FeatureSet
from ranvier.plan.samples import Samples
from ranvier.preprocessing.shapes import feature_set
from ranvier.recipe import Bucket, Dense, Recipe, ScoreResult, Sparse, StoredTensor
from ranvier.recipe.file_layout import FileLayout
from ranvier.recipe.quantization import find_scales

_ALIGNMENT = 64
_FILLING = b"bullet" * _ALIGNMENT


class Settings(PermutingSettings, frozen=True, kw_only=True):
    """The multipliers of the first layer and of the output weights. `checkpoint` writes `weights.bin`."""

    qa: Annotated[int, Meta(ge=1, lt=2**15)] = 255
    qb: Annotated[int, Meta(ge=1, lt=2**15)] = 64
    checkpoint: bool = False


@dataclass(frozen=True)
class _Network:
    features: FeatureSet
    first: str
    last: str
    squared: bool
    bucket: Bucket
    scale: int

    def layout(self, settings: Settings) -> list[StoredTensor]:
        return [
            StoredTensor(name=f"{self.first}.weights", type="int16", scale=settings.qa),
            StoredTensor(name=f"{self.first}.bias", type="int16", scale=settings.qa),
            StoredTensor(name=f"{self.last}.weights", type="int16", scale=settings.qb, transpose=True),
            StoredTensor(name=f"{self.last}.bias", type="int16", scale=settings.qa * settings.qb),
        ]

    def scores(self, stored: Weights, samples: Samples, settings: Settings) -> np.ndarray:
        """The engine's integer evaluations."""
        active = checks.active_features(self.features, samples)
        clipped = checks.accumulators(self.first, stored, active).clip(0, settings.qa)
        buckets = self.bucket.pick(self.features, np.asarray(samples.inputs))
        sums = checks.product(clipped * clipped if self.squared else clipped, stored[f"{self.last}.weights"])
        sums = checks.in_bucket(sums, buckets, self.bucket.buckets)[:, 0]
        unscaled = divide(sums, settings.qa) if self.squared else sums
        scaled = (unscaled + stored[f"{self.last}.bias"][buckets]) * self.scale
        checks.check_fit(f"the sum of {self.last}", np.append(sums, scaled), np.int32)
        return divide(scaled, settings.qa * settings.qb)


def write(path: Path, subject: Subject, settings: Settings) -> ExportReport:
    if settings.checkpoint:
        return _write_floats(path, subject, settings)
    recipe = subject.model.recipe
    network = _network(recipe)
    packing = Packing(network.layout(settings), shapes_of(recipe))
    content = packing.pack(without_factorisers(recipe, permute_weights(subject, settings)))
    samples, outputs = subject.probe()
    path.write_bytes(content + _FILLING[: -len(content) % _ALIGNMENT])
    scores = network.scores(packing.stored(path), samples, settings)
    remedy = "raise `qa` or `qb`, here and in the engine"
    return check_difference(scores, recipe.loss.predictions(outputs), recipe.loss, settings.tolerance, remedy)


def _write_floats(path: Path, subject: Subject, settings: Settings) -> ExportReport:
    recipe, fitted = subject.model.recipe, subject.model.fitted
    if not feature_set(recipe.input) or isinstance(fitted.target, Standardized):
        raise InputError(
            "bullet's weights.bin is for a network that reads positions and does not scale its targets; "
            f"use {spell_option('format', 'custom')}"
        )
    bullet_checkpoint.write(path, recipe, permute_weights(subject, settings))
    samples, outputs = subject.probe()
    exported = predict_in_floats(recipe, bullet_checkpoint.read_tensors(DataFile(path), recipe), samples)
    return checks.report_on(exported, recipe.loss.predictions(outputs))


def is_export(file: DataFile, subject: Subject, settings: Settings) -> bool:
    """The padding identifies a network of any shape. A file without padding must have this model's size."""
    if settings.checkpoint:
        return bullet_checkpoint.is_export(file)
    recipe = subject.model.recipe
    size = Packing(_network(recipe).layout(settings), shapes_of(recipe)).size
    if file.size % _ALIGNMENT:
        return False
    file.read_into(end := np.empty(_ALIGNMENT, np.uint8), file.size - _ALIGNMENT)
    is_filled = any(end.tobytes().endswith(_FILLING[:length]) for length in range(2, _ALIGNMENT, 2))
    return (is_filled or file.size == size) and holds_weights(file, np.dtype("<i2"), 0, file.size)


def read(path: Path, recipe: Recipe, settings: Settings) -> Tensors:
    if path.is_dir():
        return bullet_checkpoint.read_folder(path, recipe)
    file, shapes = DataFile(path), shapes_of(recipe)
    if bullet_checkpoint.has_names(file):
        return bullet_checkpoint.read_weights(file, recipe)
    raw = Packing([StoredTensor(name=name) for name in shapes], shapes)
    if file.size == raw.size:
        _check_no_factoriser(path, recipe)
        return raw.weights(path)
    network = _network(recipe)
    packing = Packing(network.layout(settings), shapes)
    if file.size in (packing.size, packing.size + -packing.size % _ALIGNMENT):
        return packing.weights(path)
    sizes = f"{packing.size:,} as quantised.bin and {raw.size:,} as raw.bin"
    buckets = network.bucket.buckets
    unit_bytes = 2 * (network.features.features + 1 + network.features.views * buckets)
    units, filling = divmod(file.size - 2 * buckets, unit_bytes)
    if units > 0 and (not filling or (filling < _ALIGNMENT and not file.size % _ALIGNMENT)):
        raise wrong_size(file, sizes, f"try {spell_setting('layers.0.units', units)}, which matches its size")
    raise wrong_size(file, sizes)


def find_layout(recipe: Recipe, settings: Settings) -> FileLayout:
    return () if settings.checkpoint else tuple(_network(recipe).layout(settings))


def infer_settings(recipe: Recipe) -> dict[str, float]:
    """The multipliers with which the recipe rounds."""
    network, scales = _network(recipe), find_scales(recipe)
    found = {"qa": scales.get(f"{network.first}.weights"), "qb": scales.get(f"{network.last}.weights")}
    return {key: round(scale) for key, scale in found.items() if scale and scale == round(scale)}


def _check_no_factoriser(path: Path, recipe: Recipe) -> None:
    cause = f"{path} has the size of bullet's raw.bin, which leaves out the factoriser"
    whole = path.parent / bullet_checkpoint.WEIGHTS
    if whole.is_file() and "l0f" in bullet_checkpoint.read_named(DataFile(whole)):
        raise InputError(f"{cause}; import {whole}, which includes the factoriser")
    for position, layer in enumerate(recipe.layers):
        if isinstance(layer, Sparse) and layer.factorize:
            raise InputError(
                f"{cause}; import {bullet_checkpoint.WEIGHTS} from the same checkpoint, or use "
                f"{spell_setting(f'layers.{position}.factorize', False)} if it was trained without one"
            )


def _network(recipe: Recipe) -> _Network:
    def refuse(cause: str) -> InputError:
        return InputError(
            f"{cause}; bullet's quantised layout holds a chess input, a sparse layer with screlu or crelu, "
            "and a dense output, with or without buckets. For other networks, use "
            f"{spell_option('format', 'custom')}"
        )

    layers, features = engine_layers(recipe), feature_set(recipe.input)
    bucket = Bucket(buckets=1, rule="features")
    if len(layers) > 2 and isinstance(layers[-1][1], Bucket):
        bucket, layers = layers[-1][1], layers[:-1]
    (first, table), (last, output) = layers[0], layers[-1]
    if not (features and isinstance(table, Sparse)):
        raise refuse(f"the layer {first} does not read chess positions")
    if len(layers) > 2:
        raise refuse(f"the network has the extra layer {layers[1][0]}")
    if table.activation not in ("screlu", "crelu"):
        raise refuse(f"the layer {first} has the activation {table.activation}")
    if not (isinstance(output, Dense) and output.units == bucket.buckets and output.activation == "identity"):
        raise refuse(f"the layer {last} is not a dense layer with one unit per bucket and no activation")
    if not isinstance(recipe.loss, ScoreResult):
        raise refuse("the loss is not score-result")
    return _Network(features, first, last, table.activation == "screlu", bucket, round(recipe.loss.scale))
