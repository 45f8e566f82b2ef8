"""Ethereal's network, and the float checkpoint of its trainer. Only their sizes tell them apart."""

import logging
import math
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta

from ranvier.backends.executor import Tensors
from ranvier.chess.features import feature_set
from ranvier.data.stored import DataFile
from ranvier.errors import InputError
from ranvier.export import checking
from ranvier.export.architecture import engine_layers, shapes_of, without_factorisers
from ranvier.export.checking import ExportReport, Probe, Weights, report_on
from ranvier.export.custom import compared_in_floats
from ranvier.export.packing import Packing, wrong_size
from ranvier.files import replacing
from ranvier.recipe import Dense, MirroredHalfKP, Recipe, Scale, ScoreResult, Sparse, StoredTensor
from ranvier.recipe.table import Table

_TABLE_SHIFT, _HIDDEN_SHIFT = 6, 5
_VIRTUAL_ROWS = 640
_PRODUCTS_IN_16_BITS = 8
_LARGEST_INPUT = 255
_LARGEST_GAIN = 256

log = logging.getLogger("ranvier")


class Settings(Table, frozen=True, kw_only=True):
    """`checkpoint` writes the trainer's floats in place of the engine's file.

    The engine keeps only the integer part of each accumulator. `gain` multiplies the first layer and divides
    the third, which leaves the float network as it was and makes that rounding finer.
    """

    checkpoint: bool = False
    gain: Annotated[float, Meta(ge=1, le=_LARGEST_GAIN)] = 1


def write(path: Path, recipe: Recipe, weights: Weights, settings: Settings, probe: Probe) -> ExportReport:
    names, _ = _network(recipe)
    if settings.checkpoint:
        packing, table = _checkpoint(recipe), weights[f"{names[0]}.weights"]
        missing = packing.shapes[f"{names[0]}.weights"][0] - len(table)
        content = packing.pack({**weights, f"{names[0]}.weights": np.pad(table, [(0, missing), (0, 0)])})
    else:
        packing = _engines(recipe, settings.gain)
        content = packing.pack(without_factorisers(recipe, weights))
    samples, outputs = probe()
    with replacing(path) as temporary:
        temporary.write_bytes(content)
        if settings.checkpoint:
            return compared_in_floats(recipe, packing.weights(temporary), samples, outputs)
        features = feature_set(recipe.input)
        assert features
        active = checking.active_features(features, samples)
        scores = _scores(names, packing.stored(temporary), active, settings.gain)
        return report_on(scores, recipe.loss.predictions(outputs))


def read(path: Path, recipe: Recipe, settings: Settings) -> Tensors:
    file, engines, checkpoint = DataFile(path), _engines(recipe, settings.gain), _checkpoint(recipe)
    for packing in (engines, checkpoint):
        if file.size == packing.size:
            return packing.weights(path)
    raise wrong_size(file, f"{engines.size:,} as an export and {checkpoint.size:,} as a checkpoint")


def _engines(recipe: Recipe, gain: float) -> Packing:
    (table, hidden, floats, output), score_scale = _network(recipe)
    layout = [
        StoredTensor(name=f"{table}.bias", type="int16", scale=gain * 2**_TABLE_SHIFT),
        StoredTensor(name=f"{table}.weights", type="int16", scale=gain * 2**_TABLE_SHIFT),
        StoredTensor(name=f"{hidden}.bias", type="int32", scale=gain * 2**_HIDDEN_SHIFT),
        StoredTensor(name=f"{hidden}.weights", type="int8", scale=2**_HIDDEN_SHIFT),
        StoredTensor(name=f"{floats}.bias"),
        StoredTensor(name=f"{floats}.weights", scale=1 / gain),
        StoredTensor(name=f"{output}.bias", scale=score_scale),
        StoredTensor(name=f"{output}.weights", scale=score_scale),
    ]
    return Packing(layout, shapes_of(recipe))


def _checkpoint(recipe: Recipe) -> Packing:
    (names, score_scale), shapes = _network(recipe), shapes_of(recipe)
    rows, units = shapes[f"{names[0]}.weights"]
    layout = [
        StoredTensor(name=f"{name}.{part}", scale=score_scale if name == names[-1] else 1)
        for name in names
        for part in ("bias", "weights")
    ]
    return Packing(layout, shapes | {f"{names[0]}.weights": (rows + _VIRTUAL_ROWS, units)})


def _scores(names: list[str], stored: Weights, active: list[np.ndarray], gain: float) -> np.ndarray:
    """The engine's evaluations, before it weighs them by the game's phase."""
    table, hidden, floats, output = names
    sums = checking.accumulators(table, stored, active).reshape(len(active), -1)
    _advise(names, sums, stored[f"{hidden}.weights"], gain)
    inputs = (sums >> _TABLE_SHIFT).clip(0, _LARGEST_INPUT)
    values = checking.integer_layer(hidden, stored, inputs).astype(np.float32)
    for name in (floats, output):
        values = np.maximum(values, 0) @ stored[f"{name}.weights"] + 2**_HIDDEN_SHIFT * stored[f"{name}.bias"]
    checking.check_fit(f"the sum of {output}", values, np.int32)
    return np.asarray(values.astype(np.int64) >> _HIDDEN_SHIFT)


def _advise(names: list[str], sums: np.ndarray, weights: np.ndarray, gain: float) -> None:
    """Which products the engine adds in 16 bits depends on its build, so this takes the largest."""
    activations = (sums / 2**_TABLE_SHIFT).astype(np.float32).clip(0, _LARGEST_INPUT)
    count, largest_sum = min(_PRODUCTS_IN_16_BITS, len(weights)), 1.0
    for column in weights.T:
        products = np.sort(activations * column, axis=1)
        extremes = -products[:, :count].sum(axis=1).min(), products[:, -count:].sum(axis=1).max()
        largest_sum = max(largest_sum, *extremes)
    if largest_sum >= 2**15:
        log.warning(f"warning: eight products in {names[1]} can pass the 16 bits that Ethereal adds them in.")
    # Half of the range is left for positions that were not checked.
    room = int(min(_LARGEST_INPUT / max(activations.max(), 1), 2**15 / largest_sum) / 2)
    if room >= 2 and gain * room <= _LARGEST_GAIN:
        log.warning(
            f"warning: the activations of {names[0]} reach only {activations.max():.3g}, and Ethereal drops "
            f"their fractions; --set gain={gain * room:g} would bring it nearer to the model."
        )


def _network(recipe: Recipe) -> tuple[list[str], float]:
    """The four layers' names, and the score that the last one's output of 1 stands for."""

    def refuse(cause: str) -> InputError:
        return InputError(
            f"{cause}; Ethereal's layout holds the input mirrored-halfkp, a sparse and two dense layers with "
            "relu, and a dense output, as the recipe ethereal has"
        )

    layers, factor = engine_layers(recipe), 1.0
    if isinstance(last := layers[-1][1], Scale) and last.activation == "identity" and last.factor > 0:
        layers, factor = layers[:-1], last.factor
    if not isinstance(recipe.input, MirroredHalfKP):
        raise refuse(f"the input is {recipe.input.__struct_config__.tag}")
    if len(layers) != 4:
        raise refuse(f"the network has {len(layers)} layers")
    for position, (name, layer) in enumerate(layers):
        activation = "identity" if position == 3 else "relu"
        if not isinstance(layer, Sparse | Dense) or layer.activation != activation:
            raise refuse(f"the layer {name} is not a layer of weights with the activation {activation}")
    if not isinstance(recipe.loss, ScoreResult):
        raise refuse("the loss is not score-result")
    # The recipe's two numbers cancel but for their last digits, which must not change the file's floats.
    score_scale = factor * recipe.loss.scale
    return [name for name, _ in layers], 1 if math.isclose(score_scale, 1, rel_tol=1e-6) else score_scale
