"""The mean, the standard deviation and the range of each column of a dataset."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ranvier.data.dataset import Dataset


@dataclass(frozen=True, eq=False)
class Moments:
    mean: np.ndarray  # float64 (columns,)
    deviation: np.ndarray
    least: np.ndarray
    most: np.ndarray


def measure_targets(dataset: Dataset) -> Moments:
    """The weighted moments of the targets, so that rows which the loss ignores do not count."""
    blocks = [(block.start, block.stop) for block in dataset.blocks()]
    return measure_columns(
        (
            np.asarray(dataset.read_targets(*block)),
            dataset.read(*block).weights if dataset.layout.weighted else None,
        )
        for block in blocks
    )


def measure_columns(blocks: Iterable[tuple[np.ndarray, np.ndarray | None]]) -> Moments:
    """The moments of blocks of (values, row weights). They are taken relative to one row, for precision."""
    total, origin, sums = 0.0, np.zeros(1), np.zeros((2, 1))
    least, most = np.full(1, np.inf), np.full(1, -np.inf)
    for values, given in blocks:
        least, most = np.minimum(least, values.min(axis=0)), np.maximum(most, values.max(axis=0))
        weights = np.ones(len(values)) if given is None else given.astype(np.float64)
        if not total:
            origin = values[weights.argmax()].astype(np.float64)
        offsets = values - origin
        # Not by BLAS, whose order of summation follows its number of threads.
        terms = offsets * weights[:, np.newaxis]
        sums = sums + np.stack([terms.sum(axis=0), (terms * offsets).sum(axis=0)])
        total += float(weights.sum())
    shift, square = sums / (total or 1)
    return Moments(origin + shift, np.sqrt(np.maximum(square - shift * shift, 0)), least, most)
