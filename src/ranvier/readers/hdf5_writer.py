"""Writes samples as HDF5. Datasets are contiguous and not compressed, which is the fastest to read."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ranvier.data.blocks import read_in_order
from ranvier.data.dataset import BLOCK_BYTES, Dataset
from ranvier.data.moments import measure_targets
from ranvier.data.temporary import TemporaryArray
from ranvier.errors import InputError
from ranvier.plan.samples import Samples, SparseRows
from ranvier.readers.batches import in_passes
from ranvier.readers.hdf5 import import_h5py
from ranvier.system.files import replacing

_SHUFFLE_BUFFER_BYTES = 2**28
# Of the targets' mean. It is about a hundred of float32's steps.
_LEAST_VARIATION = 1e-5


def write_hdf5(
    path: Path,
    dataset: Dataset,
    seed: int | None,
    watch: Callable[[Iterator[Samples], int], Iterator[Samples]],
) -> None:
    """With a `seed` the rows are shuffled. They pass through `watch`."""
    h5py = import_h5py(str(path))
    if dataset.layout.kind == "records":
        raise InputError(f"{dataset.name} holds chess positions, but --to hdf5 is for rows of numbers")
    if dataset.layout.target_columns:
        _check_precision(dataset)
    pieces = read_in_order(dataset) if seed is None else in_passes(dataset, 1, 1, seed, _SHUFFLE_BUFFER_BYTES)
    layout, rows = dataset.layout, dataset.rows
    with replacing(path) as temporary, h5py.File(temporary, "w") as root:
        if layout.kind == "dense":
            root.create_dataset("X", (rows, layout.features), np.uint8 if layout.byte_valued else np.float32)
        else:
            root["shape"] = np.array([rows, layout.features], np.int64)
            root.create_dataset("indptr", (rows + 1,), np.int64)[0] = 0
        if columns := layout.target_columns:
            root.create_dataset("y", (rows, columns) if columns > 1 else (rows,), np.float32)
        if layout.weighted:
            root.create_dataset("sample_weight", (rows,), np.float32)
        # How many entries there are is known only at the end.
        indices, values = TemporaryArray(str(path), np.int32), TemporaryArray(str(path), np.float32)
        start = 0
        for piece in watch(pieces, rows):
            if isinstance(inputs := piece.inputs, SparseRows):
                _put(root["indptr"], start + 1, inputs.starts[1:] + indices.length)
                indices.extend(inputs.indices)
                values.extend(np.ones(len(inputs.indices)) if inputs.values is None else inputs.values)
            else:
                _put(root["X"], start, inputs)
            for name, labels in (("y", piece.targets), ("sample_weight", piece.weights)):
                if labels is not None:
                    _put(root[name], start, labels)
            start += len(piece)
        if layout.kind == "sparse":
            for name, array in (("indices", indices.array()), ("data", values.array())):
                dataset = root.create_dataset(name, array.shape, array.dtype)
                for start in range(0, array.shape[0], BLOCK_BYTES):
                    _put(dataset, start, array[start : start + BLOCK_BYTES])


def _check_precision(dataset: Dataset) -> None:
    moments = measure_targets(dataset)
    blurred = (moments.deviation > 0) & (moments.deviation < _LEAST_VARIATION * np.abs(moments.mean))
    if blurred.any():
        raise InputError(
            f"{dataset.name}: the targets vary too little around {moments.mean[blurred][0]:.7g} to be stored "
            "in float32; subtract their mean, or train on the file as it is"
        )


def _put(dataset: Any, start: int, rows: np.ndarray) -> None:
    dataset[start : start + len(rows)] = rows.astype(dataset.dtype, copy=False).reshape(
        -1, *dataset.shape[1:]
    )
