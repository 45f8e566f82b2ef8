"""The report's parts for a chess network: its loss in each bucket, and how many units are active."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ranvier.chess.features import find_chess_features
from ranvier.data import Data, Dataset
from ranvier.export.activations import compute_activations, find_dense_inputs, sample_evenly
from ranvier.export.checks import PROBE_POSITIONS
from ranvier.export.permutation import measure_zero_groups
from ranvier.models.history import objective_of
from ranvier.models.metrics import Metrics
from ranvier.models.model import Model
from ranvier.plan.samples import select_rows
from ranvier.preprocessing.shapes import feature_set, make_plan
from ranvier.preprocessing.transform import transform_inputs
from ranvier.recipe import Bucket
from ranvier.report.markup import Html, join_html, number, table, tag

_SAMPLED_POSITIONS = 2**14
_USUAL_BUCKETS = Bucket(buckets=8, rule="bullet")


def is_chess(model: Model) -> bool:
    """A user's own function may read another game's records."""
    return find_chess_features(model.recipe.input) is not None


def loss_by_bucket(model: Model, dataset: Dataset) -> Html:
    own = next((layer for layer in model.recipe.layers if isinstance(layer, Bucket)), None)
    features, width = feature_set(model.recipe.input), model._inference.predictor.plan.outputs.width
    assert features
    metrics = defaultdict[int, Metrics](lambda: Metrics(objective_of(model.recipe), width, model.fitted))
    pieces = defaultdict[int, set[int]](set)
    for samples, outputs in model._inference.blocks(dataset):
        records = np.asarray(samples.inputs)
        buckets = (own or _USUAL_BUCKETS).pick(features, records)
        for bucket in np.unique(buckets).tolist():
            rows = np.flatnonzero(buckets == bucket)
            metrics[bucket].add(select_rows(samples, rows), outputs[rows])
            pieces[bucket].update(np.bitwise_count(records[rows, :8]).sum(axis=1).tolist())
    results = {bucket: each.result(dataset.name) for bucket, each in metrics.items()}
    total, worst = (
        sum(each["samples"] for each in results.values()),
        max(each["loss"] for each in results.values()),
    )

    def describe(bucket: int) -> list[object]:
        if not (scores := results.get(bucket)):
            return [bucket, "–", "0", "0.0%", "–", "", "–"]
        bar = tag("span", class_="bar", style=f"width: {8 * scores['loss'] / (worst or 1):.2f}rem")
        counts = [number(scores["samples"]), f"{scores['samples'] / total:.1%}"]
        span = f"{min(pieces[bucket])} to {max(pieces[bucket])}"
        return [bucket, span, *counts, number(scores["loss"]), bar, number(scores.get("rmse"))]

    header = ["Bucket", "Pieces", "Positions", "Share", "Loss", "", "rmse"]
    note = (
        "These are the network's own buckets."
        if own
        else "The network has no buckets, so bullet's bucket rule is used here."
    )
    return join_html(
        tag("h3", "Loss by bucket"),
        table(header, map(describe, range((own or _USUAL_BUCKETS).buckets))),
        tag("p", note, class_="note"),
    )


def describe_units(model: Model, data: Data | None) -> Html:
    """Describe dead units and sparsity. Without data, it uses the positions that exports are checked on."""
    dataset = transform_inputs(model.recipe, model.fitted, data or PROBE_POSITIONS)
    samples, plan = sample_evenly(dataset, _SAMPLED_POSITIONS), make_plan(model.recipe, training=False)
    rows = [
        [name, *_measure(compute_activations(plan, value, model.weights, samples, model._hardware))]
        for name, value in find_dense_inputs(plan).items()
    ]
    note = (
        f"The inputs of each dense layer, measured on {len(samples):,} "
        f"{'' if data else 'built-in '}positions. A dead input is zero in all of them, and a stuck input has "
        "a constant value other than zero. An engine can skip a group of four inputs that are all zero."
    ) + ("" if data else " Give --data for more reliable counts, and for the loss by bucket.")
    header = ["Layer", "Inputs", "Dead", "Stuck", "Zero", "Zero groups of 4"]
    return join_html(tag("h3", "Dead units and sparsity"), table(header, rows), tag("p", note, class_="note"))


def _measure(batches: Iterator[np.ndarray]) -> list[str]:
    lows, highs, counts, zeros, groups = [], [], [], [], []
    for batch in batches:
        lows.append(batch.min(axis=0))
        highs.append(batch.max(axis=0))
        counts.append(len(batch))
        zeros.append(np.mean(batch == 0))
        groups.append(
            measure_zero_groups(batch[:, : batch.shape[1] // 4 * 4] == 0) if batch.shape[1] >= 4 else 0
        )
    low, high = np.min(lows, axis=0), np.max(highs, axis=0)
    dead, stuck = (int(np.sum((low == high) & each)) for each in (low == 0, low != 0))
    shares = (f"{np.average(each, weights=counts):.1%}" for each in (zeros, groups))
    return [number(len(low)), *(f"{each:,} ({each / len(low):.1%})" for each in (dead, stuck)), *shares]
