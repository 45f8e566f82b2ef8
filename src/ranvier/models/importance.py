"""Permutation importance: how much the loss rises when one column's cells are shuffled among the rows."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ranvier.data import Dataset, read_in_order
from ranvier.data.permutation import derive_key, permute
from ranvier.data.preprocessor import Columns
from ranvier.data.rows import concatenate_samples
from ranvier.plan.samples import Samples, SparseRows, select_rows

# Gives the sum of some samples' weighted losses, and the sum of their weights.
SumLosses = Callable[[Samples], tuple[float, float]]


def draw_rows(dataset: Dataset, count: int, seed: int) -> Samples:
    """At most `count` rows from all over a counted dataset."""
    chosen = np.sort(permute(dataset.rows, derive_key(seed, "importance"), 0, min(count, dataset.rows)))
    pieces, start = [], 0
    for block in read_in_order(dataset):
        first, stop = np.searchsorted(chosen, [start, start + len(block)])
        pieces.append(select_rows(block, chosen[first:stop] - start))
        start += len(block)
    return concatenate_samples(pieces)


def measure_importance(columns: Columns, parts: Iterable[tuple[Samples, SumLosses]], seed: int) -> np.ndarray:
    """A number for each column. Rows are shuffled within their part, which has its own network."""
    edges = np.cumsum([0, *(column.width for column in columns.columns)]).tolist()
    rises, total_weight = np.zeros(len(columns.columns)), 0.0
    for samples, sum_losses in parts:
        # Each row takes the cells of the next one in a random ring, so that none keeps its own.
        ring = permute(len(samples), derive_key(seed, "ring"), 0, len(samples))
        donors = np.roll(ring, -1)[np.argsort(ring)]
        loss, weight = sum_losses(samples)
        for at, (start, stop) in enumerate(pairwise(edges)):
            shuffled = replace(samples, inputs=_swap_features(samples.inputs, start, stop, donors))
            rises[at] += sum_losses(shuffled)[0] - loss
        total_weight += weight
    return rises / (total_weight or 1)


def _swap_features(
    inputs: np.ndarray | SparseRows, start: int, stop: int, donors: np.ndarray
) -> np.ndarray | SparseRows:
    """A copy in which each row has its donor's features from `start` up to `stop`."""
    if not isinstance(inputs, SparseRows):
        swapped = inputs.copy()
        swapped[:, start:stop] = inputs[donors, start:stop]
        return swapped
    rows = np.repeat(np.arange(len(inputs)), np.diff(inputs.starts))
    rows = np.where((start <= inputs.indices) & (inputs.indices < stop), np.argsort(donors)[rows], rows)
    starts = np.append(0, np.cumsum(np.bincount(rows, minlength=len(inputs))))
    return inputs.with_entries(starts, np.argsort(rows, kind="stable"))


def rank_columns(columns: Columns, importance: Iterable[float]) -> dict[str, float]:
    """By name, with the most important first."""
    named = zip((column.name for column in columns.columns), importance, strict=True)
    return dict(sorted(named, key=lambda pair: -pair[1]))
