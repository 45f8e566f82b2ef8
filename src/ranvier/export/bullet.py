"""The `quantised.bin` of bullet's examples: int16 tensors with no header, filled up to 64 bytes."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from ranvier.chess.features import feature_set
from ranvier.errors import InputError
from ranvier.export.checking import ExportReport, Probe, check_fit, quantised
from ranvier.files import replacing
from ranvier.recipe import Dense, Dropout, Recipe, ScoreResult, Sparse, text
from ranvier.recipe.table import Table

_ALIGNMENT = 64
_FILLING = b"bullet" * _ALIGNMENT


class Settings(Table, frozen=True, kw_only=True):
    """The multipliers of the first layer and of the output weights."""

    qa: Annotated[int, Meta(ge=1, lt=2**15)] = 255
    qb: Annotated[int, Meta(ge=1, lt=2**15)] = 64


def export(
    path: Path, recipe: Recipe, weights: Mapping[str, np.ndarray], changes: Mapping[str, Any], probe: Probe
) -> ExportReport:
    """Write a network whose factoriser is folded into `weights`."""
    settings = text.convert({key.lower(): value for key, value in changes.items()}, Settings, "--set")
    first, last, squared, scale = _architecture(recipe)
    table = weights[f"{first}.weights"]
    qa, qb = settings.qa, settings.qb
    layout = {
        f"{first}.weights": (table.shape, qa),
        f"{first}.bias": (table.shape[1:], qa),
        f"{last}.weights": ((2 * table.shape[1],), qb),
        f"{last}.bias": ((1,), qa * qb),
    }
    content = b"".join(
        quantised(name, weights.get(name, np.zeros(shape)), multiplier, np.int16).astype("<i2").tobytes()
        for name, (shape, multiplier) in layout.items()
    )
    records, predictions = probe()
    with replacing(path) as temporary:
        temporary.write_bytes(content + _FILLING[: -len(content) % _ALIGNMENT])
        table, bias, out_weights, out_bias = _read(temporary, [shape for shape, _ in layout.values()])
        accumulators = _accumulators(recipe, table, bias, records)
        check_fit(f"an accumulator of {first}", accumulators, np.int16)
        clipped = np.clip(accumulators, 0, qa)
        sums = (clipped * clipped if squared else clipped) @ out_weights
        scaled = ((_divided(sums, qa) if squared else sums) + out_bias) * scale
        check_fit(f"the sum of {last}", np.append(sums, scaled), np.int32)
        return ExportReport.comparing(_divided(scaled, qa * qb), predictions)


def _architecture(recipe: Recipe) -> tuple[str, str, bool, int]:
    """The two layers' names, whether the activation is squared, and the score's scale."""

    def refuse(cause: str) -> InputError:
        shape = "a chess input, a sparse layer with screlu or crelu, and a dense output"
        return InputError(f"cannot export: {cause}; bullet's layout holds {shape}")

    named = zip(recipe.layer_names, recipe.layers, strict=True)
    layers = [(name, layer) for name, layer in named if not isinstance(layer, Dropout)]
    (first, table), (last, output) = layers[0], layers[-1]
    if not (feature_set(recipe.input) and isinstance(table, Sparse)):
        raise refuse(f"the layer {first} does not read chess positions")
    if len(layers) > 2:
        raise refuse(f"there is no place for the layer {layers[1][0]}")
    if table.activation not in ("screlu", "crelu"):
        raise refuse(f"the layer {first} has the activation {table.activation}")
    if not (isinstance(output, Dense) and output.units == 1 and output.activation == "identity"):
        raise refuse(f"the layer {last} is not one dense unit without an activation")
    if not isinstance(recipe.loss, ScoreResult):
        raise refuse("the loss is not score-result")
    return first, last, table.activation == "screlu", round(recipe.loss.scale)


def _read(path: Path, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    with path.open("rb") as file:
        tensors = [np.fromfile(file, "<i2", math.prod(shape)).reshape(shape) for shape in shapes]
    return [tensor.astype(np.int64) for tensor in tensors]


def _accumulators(recipe: Recipe, table: np.ndarray, bias: np.ndarray, records: np.ndarray) -> np.ndarray:
    """Both views' sums side by side, the mover's first."""
    # Imported here because it loads SciPy, which would slow the start of every training run.
    from ranvier.backends.reference.executor import decode

    features = feature_set(recipe.input)
    assert features
    return np.array([(table[decode(features, record)].sum(axis=0) + bias).ravel() for record in records])


def _divided(values: np.ndarray, divisor: int) -> np.ndarray:
    """Integer division toward zero, as in C."""
    return np.asarray(np.sign(values) * (np.abs(values) // divisor))
