"""Ethereal's network, and the float checkpoint of its trainer. Only their sizes tell them apart."""

import logging
import math
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta

from ranvier.backends.executor import Tensors
from ranvier.data.stored import DataFile
from ranvier.errors import InputError, warn
from ranvier.export import checks
from ranvier.export.architecture import engine_layers, shapes_of, without_factorisers
from ranvier.export.checks import PROBE_POSITIONS, ExportReport, RoundingSettings, Weights, check_difference
from ranvier.export.custom import predict_in_floats
from ranvier.export.layout import Packing, wrong_size
from ranvier.export.recognition import holds_network
from ranvier.export.subject import Subject
from ranvier.preprocessing.shapes import feature_set
from ranvier.recipe import Dense, MirroredHalfKP, Recipe, Scale, ScoreResult, Sparse, StoredTensor
from ranvier.recipe.file_layout import FileLayout
from ranvier.recipe.quantization import find_scales

_TABLE_SHIFT, _HIDDEN_SHIFT = 6, 5
_VIRTUAL_ROWS = 640
_PRODUCTS_IN_16_BITS = 8
_LARGEST_INPUT = 255
_LARGEST_GAIN = 256

log = logging.getLogger("ranvier")


class Settings(RoundingSettings, frozen=True, kw_only=True):
    """`checkpoint` writes the trainer's floats in place of the engine's file.

    The engine keeps only the integer part of each accumulator. `gain` multiplies the first layer and divides
    the third, which leaves the float network as it was and makes that rounding finer. Left out, it is chosen.
    """

    checkpoint: bool = False
    gain: Annotated[float, Meta(ge=1 / _LARGEST_GAIN, le=_LARGEST_GAIN)] | None = None


def write(path: Path, subject: Subject, settings: Settings) -> ExportReport:
    recipe, weights = subject.model.recipe, subject.model.weights
    (names, _), features, tolerance = _network(recipe), feature_set(recipe.input), settings.tolerance
    assert features
    samples, outputs = subject.probe()
    if settings.checkpoint:
        packing, table = _checkpoint(recipe), weights[f"{names[0]}.weights"]
        table = np.pad(table, [(0, packing.shapes[f"{names[0]}.weights"][0] - len(table)), (0, 0)])
        path.write_bytes(packing.pack({**weights, f"{names[0]}.weights": table}))
        scores = predict_in_floats(recipe, packing.weights(path), samples)
    else:
        weights, active = without_factorisers(recipe, weights), checks.active_features(features, samples)
        gain = settings.gain or (1 if _is_rounded(weights[f"{names[0]}.weights"]) else None)
        if gain is None:
            usual = checks.active_features(features, subject.first_block(PROBE_POSITIONS)[0])
            gain = _choose_gain(names, weights, active + usual)
            log.info(
                "The gain is %g, so that the first layer keeps its precision in Ethereal's integers.", gain
            )
        elif tolerance is None:
            tolerance = math.inf  # the user, or an imported file, has settled the rounding
        packing = _engines(recipe, gain)
        path.write_bytes(packing.pack(weights))
        scores = _scores(names, packing.stored(path), active)
    remedy = "train for longer, because small weights lose most when they are rounded"
    return check_difference(scores, recipe.loss.predictions(outputs), recipe.loss, tolerance, remedy)


def is_export(file: DataFile, subject: Subject, settings: Settings) -> bool:
    packing_of = _checkpoint if settings.checkpoint else partial(_engines, gain=1)
    return holds_network(file, subject.model.recipe, packing_of)


def read(path: Path, recipe: Recipe, settings: Settings) -> Tensors:
    file, engines, checkpoint = DataFile(path), _engines(recipe, settings.gain or 1), _checkpoint(recipe)
    for packing in (engines, checkpoint):
        if file.size == packing.size:
            return packing.weights(path)
    raise wrong_size(file, f"{engines.size:,} as an export and {checkpoint.size:,} as a checkpoint")


def find_layout(recipe: Recipe, settings: Settings) -> FileLayout:
    return () if settings.checkpoint else _list_entries(recipe, settings.gain or 1)


def infer_settings(recipe: Recipe) -> dict[str, float]:
    """The gain with which the recipe rounds."""
    scale = find_scales(recipe).get(f"{_network(recipe)[0][0]}.weights")
    return {"gain": scale / 2**_TABLE_SHIFT} if scale else {}


def _engines(recipe: Recipe, gain: float) -> Packing:
    return Packing(_list_entries(recipe, gain), shapes_of(recipe))


def _list_entries(recipe: Recipe, gain: float) -> FileLayout:
    (table, hidden, floats, output), score_scale = _network(recipe)
    return (
        StoredTensor(name=f"{table}.bias", type="int16", scale=gain * 2**_TABLE_SHIFT),
        StoredTensor(name=f"{table}.weights", type="int16", scale=gain * 2**_TABLE_SHIFT),
        StoredTensor(name=f"{hidden}.bias", type="int32", scale=gain * 2**_HIDDEN_SHIFT),
        StoredTensor(name=f"{hidden}.weights", type="int8", scale=2**_HIDDEN_SHIFT, input_scale=gain),
        StoredTensor(name=f"{floats}.bias"),
        StoredTensor(name=f"{floats}.weights", scale=1 / gain),
        StoredTensor(name=f"{output}.bias", scale=score_scale),
        StoredTensor(name=f"{output}.weights", scale=score_scale),
    )


def _checkpoint(recipe: Recipe) -> Packing:
    (names, score_scale), shapes = _network(recipe), shapes_of(recipe)
    rows, units = shapes[f"{names[0]}.weights"]
    layout = [
        StoredTensor(name=f"{name}.{part}", scale=score_scale if name == names[-1] else 1)
        for name in names
        for part in ("bias", "weights")
    ]
    return Packing(layout, shapes | {f"{names[0]}.weights": (rows + _VIRTUAL_ROWS, units)})


def _scores(names: list[str], stored: Weights, active: list[np.ndarray]) -> np.ndarray:
    """The engine's evaluations, before it weighs them by the game's phase."""
    table, hidden, floats, output = names
    sums = checks.accumulators(table, stored, active).reshape(len(active), -1)
    inputs = (sums >> _TABLE_SHIFT).clip(0, _LARGEST_INPUT)
    if _largest_partial_sum(inputs, stored[f"{hidden}.weights"]) >= 2**15:
        warn(f"a sum of eight products in {hidden} can overflow the 16 bits that Ethereal uses for it.")
    values = checks.integer_layer(hidden, stored, inputs).astype(np.float32)
    for name in (floats, output):
        values = np.maximum(values, 0) @ stored[f"{name}.weights"] + 2**_HIDDEN_SHIFT * stored[f"{name}.bias"]
    checks.check_fit(f"the sum of {output}", values, np.int32)
    return np.asarray(values.astype(np.int64) >> _HIDDEN_SHIFT)


def _is_rounded(table: np.ndarray) -> bool:
    """Whether it was imported from an engine's file, whose bytes an export then gives again."""
    return not np.modf(table * 2**_TABLE_SHIFT)[0].any()


def _choose_gain(names: list[str], weights: Weights, active: list[np.ndarray]) -> float:
    """The largest gain that leaves half of every range free for positions that were not checked."""
    table, bias = weights[f"{names[0]}.weights"], weights.get(f"{names[0]}.bias", 0)
    sums = np.array([table[features].sum(axis=0) + bias for features in active]).reshape(len(active), -1)
    used = max(
        sums.max() / _LARGEST_INPUT,
        max(np.abs(each).max() for each in (sums, table, bias)) * 2**_TABLE_SHIFT / 2**15,
        _largest_partial_sum(sums.clip(0), weights[f"{names[1]}.weights"] * 2**_HIDDEN_SHIFT) / 2**15,
    )
    gain = 1 / float(np.clip(2 * used, 1 / _LARGEST_GAIN, _LARGEST_GAIN))
    return math.floor(gain) or 2.0 ** math.floor(math.log2(gain))


def _largest_partial_sum(inputs: np.ndarray, weights: np.ndarray) -> float:
    """Which products the engine adds in 16 bits depends on its build, so this takes the largest."""
    count, largest = min(_PRODUCTS_IN_16_BITS, len(weights)), 0.0
    for column in weights.T:
        products = np.sort(np.multiply(inputs, column, dtype=np.float32), axis=1)
        largest = max(largest, -products[:, :count].sum(axis=1).min(), products[:, -count:].sum(axis=1).max())
    return largest


def _network(recipe: Recipe) -> tuple[list[str], float]:
    """The four layers' names, and the score that the last one's output of 1 stands for."""

    def refuse(cause: str) -> InputError:
        return InputError(
            f"{cause}; Ethereal's layout holds the input mirrored-halfkp, a sparse and two dense layers with "
            "relu, and a dense output, as in the recipe ethereal"
        )

    layers, factor = engine_layers(recipe), 1.0
    if isinstance(last := layers[-1][1], Scale) and last.activation == "identity" and last.factor > 0:
        layers, factor = layers[:-1], last.factor
    if not isinstance(recipe.input, MirroredHalfKP):
        raise refuse(f"the input is {recipe.input.__struct_config__.tag}")
    if recipe.input != MirroredHalfKP():
        raise refuse("the input has threats or pawn pairs")
    if len(layers) != 4:
        raise refuse(f"the network has {len(layers)} layers")
    for position, (name, layer) in enumerate(layers):
        activation = "identity" if position == 3 else "relu"
        if not isinstance(layer, Sparse | Dense) or layer.activation != activation:
            raise refuse(f"the layer {name} is not a sparse or dense layer with the activation {activation}")
    if not isinstance(recipe.loss, ScoreResult):
        raise refuse("the loss is not score-result")
    # The recipe's two numbers cancel but for their last digits, which must not change the file's floats.
    score_scale = factor * recipe.loss.scale
    return [name for name, _ in layers], 1 if math.isclose(score_scale, 1, rel_tol=1e-6) else score_scale
