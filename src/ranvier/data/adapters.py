"""Reading a dataset as the network wants it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ranvier.data.dataset import Dataset, DerivedDataset, Kind
from ranvier.data.matrices import MAX_DENSE_COLUMNS, as_finite, check_indices
from ranvier.data.rows import row_of_entry, to_dense, to_sparse
from ranvier.errors import InputError, warn
from ranvier.plan.samples import Samples, SparseRows

# Given a block's targets, float32 (rows, columns), returns the first bad row and what is wrong with it.
TargetCheck = Callable[[np.ndarray], tuple[int, str] | None]

# A sparse matrix in memory whose dense form is larger than this is streamed, as a file would be.
_MOST_BYTES_MADE_DENSE = 2**30


def adapt(
    dataset: Dataset, kind: Kind, features: int | None = None, check_targets: TargetCheck | None = None
) -> Dataset:
    """The dataset with inputs of the given kind and width (by default its own), and with its targets checked.

    Dense rows and records must have exactly that width. Sparse rows need only keep their indices below it.
    """
    layout = dataset.layout
    features = features or layout.features
    if (kind == "records") != (layout.kind == "records"):
        held = {"records": "chess positions or other records"}
        raise InputError(
            f"{dataset.name} holds {held.get(layout.kind, f'{layout.kind} rows of numbers')}, but the "
            f"network reads {held.get(kind, f'{kind} rows of numbers')}; choose a recipe whose input matches "
            "the data"
        )
    if layout.features == 1 < features and kind != "records" and not layout.open_ended:
        raise InputError(
            f"{dataset.name} has 1 feature per row, but the network reads {features}; if it is a single "
            "sample, use reshape(1, -1)"
        )
    if layout.kind != "sparse" and layout.features != features:
        unit = "bytes" if kind == "records" else "features"
        raise InputError(
            f"{dataset.name} has {layout.features} {unit} per row, but the network reads {features}"
        )
    if kind == "dense" and features > MAX_DENSE_COLUMNS:
        raise InputError(
            f"{dataset.name} cannot be read as {features} dense columns, because the limit is "
            f"{MAX_DENSE_COLUMNS}; use a sparse input"
        )
    if layout.open_ended and layout.features > features:
        warn(
            f"{dataset.name} has indices up to {layout.features - 1}; indices above {features - 1}, the "
            "network's last feature, are ignored."
        )
    if (kind, features) != (layout.kind, layout.features):
        dataset = _Converted(dataset, kind, features)
    return _TargetsChecked(dataset, check_targets) if check_targets else dataset


class _Converted(DerivedDataset):
    def __init__(self, inner: Dataset, kind: Kind, features: int) -> None:
        super().__init__(inner)
        self.layout = replace(inner.layout, kind=kind, features=features)
        if kind != inner.layout.kind:
            # How many values are zero is not known before they are read, so allow for none.
            input_bytes = 4 * features if kind == "dense" else 8 + 8 * features
            self.row_bytes = input_bytes + 4 * (self.layout.target_columns + self.layout.weighted)
        if kind == "dense":
            self.in_memory &= self.rows * self.row_bytes <= _MOST_BYTES_MADE_DENSE

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        samples = self.inner.read(start, stop)
        if not isinstance(samples.inputs, SparseRows):
            return replace(samples, inputs=to_sparse(samples.inputs))
        features = self.layout.features
        rows = replace(samples.inputs, features=features)
        if features < self.inner.layout.features and self.inner.layout.open_ended:
            known = np.flatnonzero(rows.indices < features)
            rows = rows.with_entries(np.searchsorted(known, rows.starts), known)
        elif features < self.inner.layout.features:
            check_indices(
                rows.indices, features, lambda at: self.place(start + row_of_entry(rows.starts, at))
            )
        if self.layout.kind == "sparse":
            return replace(samples, inputs=rows)
        dense = as_finite(
            to_dense(rows), lambda at: f"{self.place(start + at // features)}, sum of column {at % features}"
        )
        return replace(samples, inputs=dense)

    def read_targets(self, start: int, stop: int) -> np.ndarray | None:
        return self.inner.read_targets(start, stop)


class _TargetsChecked(DerivedDataset):
    def __init__(self, inner: Dataset, check: TargetCheck) -> None:
        super().__init__(inner)
        self._check = check

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        samples = self.inner.read(start, stop, out)
        self._check_targets(samples.targets, start)
        return samples

    def read_targets(self, start: int, stop: int) -> np.ndarray | None:
        return self._check_targets(self.inner.read_targets(start, stop), start)

    def _check_targets(self, targets: np.ndarray | None, start: int) -> np.ndarray | None:
        if targets is not None and (fault := self._check(targets.astype(np.float32, copy=False))):
            row, cause = fault
            raise InputError(f"{self.place(start + int(row), of_target=True)}: {cause}")
        return targets
