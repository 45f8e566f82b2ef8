"""Shuffled batches for a training loop of the user's own."""

import numbers
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from ranvier.data.blocks import read_ahead
from ranvier.data.dataset import BLOCK_BYTES, Data, Dataset
from ranvier.data.loader import Loader
from ranvier.data.rows import slice_rows
from ranvier.errors import InputError
from ranvier.plan.samples import Order, Samples, SparseRows, select_rows
from ranvier.readers.datasets import open_dataset


class Batch(NamedTuple):
    inputs: Any
    targets: np.ndarray | None
    sample_weight: np.ndarray | None


def batches(
    data: Data,
    target: Data | None = None,
    *,
    sample_weight: Data | None = None,
    batch_size: int = 200,
    epochs: int = 1,
    shuffle: bool = True,
    seed: int = 0,
    shuffle_buffer_mb: float = 256,
) -> Generator[Batch, None, None]:
    """Yield `(inputs, targets, sample_weight)` from arrays or files of any size, read in the background.

    All are float32, and you may keep or change them. Inputs are an array or a SciPy CSR array. A single
    column of targets is flattened. Missing targets or weights are None. An epoch gives each sample once, so
    its last batch may be short. The order is the same as in `train` with the same settings.
    """
    for name, value, least in (("batch_size", batch_size, 1), ("epochs", epochs, 1), ("seed", seed, 0)):
        if not (isinstance(value, numbers.Integral) and least <= value < 2**32):
            raise InputError(f"{name} is {value!r}; it must be a whole number from {least} to {2**32 - 1}")
    if not (isinstance(shuffle_buffer_mb, numbers.Real) and 0 < shuffle_buffer_mb <= 2**24):
        raise InputError(
            f"shuffle_buffer_mb is {shuffle_buffer_mb!r}; it must be above 0 and at most {2**24}"
        )
    dataset, size = open_dataset(data, target, sample_weight), int(batch_size)
    if dataset.layout.kind == "records":
        raise InputError(f"{dataset.name} holds chess positions, but `batches` is for rows of numbers")
    pieces = in_passes(dataset, size, int(epochs), int(seed) if shuffle else None, shuffle_buffer_mb * 2**20)
    return (
        _batch(slice_rows(piece, start, min(start + size, len(piece))))
        for piece in pieces
        for start in range(0, len(piece), size)
    )


def in_passes(
    dataset: Dataset, batch_size: int, passes: int, seed: int | None, buffer_bytes: float
) -> Iterator[Samples]:
    """Copies of some batches at a time, in the dataset's own order if there is no `seed`."""
    stream = Loader(
        dataset,
        batch_size=batch_size,
        seed=seed or 0,
        shuffle=seed is not None,
        buffer_bytes=buffer_bytes,
        whole_passes=True,
    )
    rows = batch_size * max(1, dataset.rows_in(BLOCK_BYTES) // batch_size)

    def takes() -> Iterator[tuple[Samples, Order]]:
        while stream.cursor.passes < passes:
            yield stream.take(rows)

    with closing(stream):
        yield from read_ahead(lambda taken: select_rows(taken[0], taken[1][:]), takes(), threads=1)


def _batch(samples: Samples) -> Batch:
    inputs, targets = samples.inputs, samples.targets
    if isinstance(inputs, SparseRows):
        from scipy import sparse

        values = np.ones(len(inputs.indices), np.float32) if inputs.values is None else inputs.values
        # scikit-learn refuses 64-bit indices.
        starts = inputs.starts.astype(np.int32) if len(values) < 2**31 else inputs.starts
        inputs = sparse.csr_array((values, inputs.indices, starts), (len(inputs), inputs.features))
    if targets is not None and targets.shape[1] == 1:
        targets = targets[:, 0]
    return Batch(inputs, targets, samples.weights)
