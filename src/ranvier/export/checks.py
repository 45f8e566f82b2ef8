"""What exports check: a recipe's layers, an engine's integer arithmetic, and its distance from the floats."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from decimal import ROUND_UP, Context
from itertools import zip_longest
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from ranvier.errors import InputError, spell_setting
from ranvier.plan.operands import FeatureSet
from ranvier.plan.samples import Samples
from ranvier.recipe import Recipe, ScoreResult
from ranvier.recipe.layers import WeightedLayer
from ranvier.recipe.losses import Loss
from ranvier.recipe.section import NonNegative, Section

# Self-play positions in bulletformat, for an export that is given no data.
PROBE_POSITIONS = Path(__file__).with_name("probe_positions.bf")

Weights = Mapping[str, np.ndarray]
# The keys of a layer that change nothing in what an engine computes.
_TRAINING_KEYS = (
    "name",
    "frozen",
    "initializer",
    "initial_range",
    "piece_values",
    "optimizer",
    "factorize",
    "shared_units",
    "activation_penalty",
)


class RoundingSettings(Section, frozen=True, kw_only=True):
    """`tolerance` is the largest mean difference from the model's predictions that a file may have."""

    tolerance: NonNegative | None = None


@dataclass(frozen=True)
class ExportReport:
    """How much the exported file's outputs differ from the model's, in the units of its predictions."""

    samples: int
    mean_difference: float
    max_difference: float


def report_on(exported: np.ndarray, predicted: np.ndarray) -> ExportReport:
    differences = np.abs(exported.reshape(predicted.shape) - predicted.astype(np.float64))
    return ExportReport(len(differences), float(differences.mean()), float(differences.max()))


def check_difference(
    exported: np.ndarray, predicted: np.ndarray, loss: Loss, tolerance: float | None, remedy: str
) -> ExportReport:
    """Refuse a file whose outputs differ too much from the model's because of rounding."""
    report = report_on(exported, predicted)
    spread = float(np.abs(predicted - predicted.mean(axis=0)).mean())
    if tolerance is None:
        # The second term is for a network that has learnt little, and predicts nearly the same everywhere.
        unit = loss.scale if isinstance(loss, ScoreResult) else float(np.abs(predicted).mean())
        tolerance = max(spread / 4, unit / 20)
    if report.mean_difference > tolerance:
        enough = float(Context(2, ROUND_UP).create_decimal(report.mean_difference))
        raise InputError(
            f"cannot export: the file would differ from the model by {report.mean_difference:.3g} on "
            f"average, while the predictions themselves vary by {spread:.3g}; {remedy}, or accept the "
            f"difference with {spell_setting('tolerance', enough)}"
        )
    return report


def match_layers(recipe: Recipe, wanted: Recipe, free_keys: Collection[str] = ()) -> list[str]:
    """The names of the layers with weights. Refuses layers that differ from `wanted` beyond `free_keys`."""
    ours, theirs = (_describe_layers(each, {*_TRAINING_KEYS, *free_keys}) for each in (recipe, wanted))
    for position, (one, other) in enumerate(zip_longest(ours, theirs)):
        if one != other:
            raise InputError(f"layers.{position} differs from the format's architecture")
    if not isinstance(recipe.loss, ScoreResult):
        raise InputError("the loss is not score-result")
    named = zip(recipe.layer_names, recipe.layers, strict=True)
    return [name for name, layer in named if isinstance(layer, WeightedLayer)]


def _describe_layers(recipe: Recipe, left_out: Collection[str]) -> list[dict[str, Any]]:
    """What each layer computes, and from which. The last one's factor only sets the unit of the score."""
    names, layers = ["input", *recipe.layer_names], []
    for position, layer in enumerate(recipe.layers):
        keys = {key: value for key, value in msgspec.to_builtins(layer).items() if key not in left_out}
        layers.append(keys | {"inputs": [names.index(name) for name in layer.inputs or [names[position]]]})
    layers[-1].pop("factor", None)
    return layers


def range_of(dtype: str) -> tuple[float, float]:
    limits = np.finfo(dtype) if dtype.startswith("float") else np.iinfo(dtype)
    return float(limits.min), float(limits.max)


def check_fit(what: str, values: np.ndarray, dtype: DTypeLike) -> None:
    name = np.dtype(dtype).name
    least, most = range_of(name)
    for extreme in (float(values.min()), float(values.max())):
        if not least <= extreme <= most:
            raise InputError(
                f"cannot export: {what} reaches {extreme:,.0f}, which does not fit {name}; "
                "use a smaller multiplier, or train with optimizer.clip_weights"
            )


def active_features(feature_set: FeatureSet, samples: Samples) -> list[np.ndarray]:
    """Each record's features, (entries, views)."""
    # Imported here because it loads SciPy, which would slow the start of every training run.
    from ranvier.backends.reference.executor import decode

    return [decode(feature_set, record) for record in np.asarray(samples.inputs)]


def accumulators(name: str, stored: Weights, active: list[np.ndarray]) -> np.ndarray:
    """A sparse layer's sums, int64 (samples, views, units), which must fit the type of its table."""
    table = stored[f"{name}.weights"]
    sums = np.array([table[features].sum(axis=0, dtype=np.int64) for features in active])
    sums += stored.get(f"{name}.bias", 0)
    check_fit(f"an accumulator of {name}", sums, table.dtype)
    return sums


def integer_layer(name: str, stored: Weights, inputs: np.ndarray) -> np.ndarray:
    """A dense layer's sums, which must fit int32."""
    sums = product(inputs, stored[f"{name}.weights"]) + stored[f"{name}.bias"]
    check_fit(f"the sum of {name}", sums, np.int32)
    return np.asarray(sums)


def product(inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """An integer matrix product, computed in float64, which is fast and exact far beyond int32."""
    return (inputs.reshape(len(inputs), -1).astype(np.float64) @ weights).astype(np.int64)


def in_bucket(values: np.ndarray, buckets: np.ndarray, count: int) -> np.ndarray:
    """Split each row into `count` equal runs of columns, and keep the run of the row's bucket."""
    return np.asarray(values.reshape(len(values), count, -1)[np.arange(len(values)), buckets])


def divide(values: np.ndarray, divisor: int) -> np.ndarray:
    """Integer division toward zero, as in C."""
    return np.asarray(np.sign(values) * (np.abs(values) // divisor))
