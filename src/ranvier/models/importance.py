"""Permutation importance: how much the loss rises when one column's cells are shuffled among the rows."""

from collections.abc import Callable, Iterable, Sequence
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
Inputs = np.ndarray | SparseRows


def draw_rows(dataset: Dataset, count: int, seed: int) -> Samples:
    """At most `count` rows from all over a counted dataset."""
    chosen = np.sort(permute(dataset.rows, derive_key(seed, "importance"), 0, min(count, dataset.rows)))
    pieces, start = [], 0
    for block in read_in_order(dataset):
        first, stop = np.searchsorted(chosen, [start, start + len(block)])
        pieces.append(select_rows(block, chosen[first:stop] - start))
        start += len(block)
    return concatenate_samples(pieces)


def measure_importance(
    columns: Columns, parts: Sequence[Samples], networks: Iterable[SumLosses], seed: int
) -> np.ndarray:
    """A number for each column. Each part has its own network, but cells are shuffled among all rows."""
    edges = np.cumsum([0, *(column.width for column in columns.columns)]).tolist()
    rises, total_weight, whole = np.zeros(len(columns.columns)), 0.0, concatenate_samples(parts)
    # Each row takes the cells of the next one in a random ring, so that none keeps its own.
    ring = permute(len(whole), derive_key(seed, "ring"), 0, len(whole))
    donors = np.split(np.roll(ring, -1)[np.argsort(ring)], np.cumsum(list(map(len, parts)))[:-1])
    for samples, rows, sum_losses in zip(parts, donors, networks, strict=True):
        (loss, weight), given = sum_losses(samples), select_rows(whole, rows).inputs
        for at, (start, stop) in enumerate(pairwise(edges)):
            shuffled = replace(samples, inputs=_swap_features(samples.inputs, given, start, stop))
            rises[at] += sum_losses(shuffled)[0] - loss
        total_weight += weight
    return rises / (total_weight or 1)


def _swap_features(own: Inputs, given: Inputs, start: int, stop: int) -> Inputs:
    """A copy of `own` with the `given` features from `start` up to `stop`."""
    if not (isinstance(own, SparseRows) and isinstance(given, SparseRows)):
        swapped = np.array(own)
        swapped[:, start:stop] = np.asarray(given)[:, start:stop]
        return swapped
    both = concatenate_samples([Samples(own), Samples(given)]).inputs
    assert isinstance(both, SparseRows)
    is_given, rows = np.divmod(np.repeat(np.arange(len(both)), np.diff(both.starts)), len(own))
    kept = np.flatnonzero(((start <= both.indices) & (both.indices < stop)) == is_given)
    starts = np.append(0, np.cumsum(np.bincount(rows[kept], minlength=len(own))))
    return both.with_entries(starts, kept[np.argsort(rows[kept], kind="stable")])


def rank_columns(columns: Columns, importance: Iterable[float]) -> dict[str, float]:
    """Each column's importance by name, with the most important first."""
    named = zip((column.name for column in columns.columns), importance, strict=True)
    return dict(sorted(named, key=lambda pair: -pair[1]))
