"""Datasets made of several: inputs beside their targets and weights, and files one after another."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from ranvier.data.adapters import adapt
from ranvier.data.dataset import BLOCK_BYTES, Blocks, Dataset, DerivedDataset, digest
from ranvier.data.rows import concatenate_samples
from ranvier.errors import InputError, spell
from ranvier.plan.samples import Samples
from ranvier.recipe import Filter
from ranvier.recipe.section import MAX_UNITS


class Labelled(DerivedDataset):
    """A dataset with targets, weights or both taken from matrices of their own."""

    def __init__(self, inputs: Dataset, targets: Dataset | None, weights: Dataset | None) -> None:
        super().__init__(inputs)
        if targets and inputs.layout.target_columns:
            raise InputError(f"{inputs.name} holds its own targets, so {targets.name} cannot be used with it")
        if not inputs.counted:
            raise self._cannot_be_matched()
        self._targets = targets and self._beside(targets, "target", MAX_UNITS)
        self._weights = weights and self._beside(weights, "weight", 1)
        columns = targets.layout.features if targets else inputs.layout.target_columns
        self.layout = replace(inputs.layout, target_columns=columns, weighted=weights is not None)

    def _cannot_be_matched(self) -> InputError:
        return InputError(
            f"{self.name}: weights need a file of fixed-size records and no filter; "
            f"make one with {spell('', 'the command ')}`ranvier data convert`"
        )

    def filtered(self, rules: Filter) -> Dataset:
        if not self.inner.filtered(rules).counted:
            raise self._cannot_be_matched()
        return self

    def _beside(self, matrix: Dataset, role: str, most_columns: int) -> Dataset:
        if matrix.rows != self.rows:
            raise InputError(
                f"{matrix.name} has {matrix.rows} rows but {self.name} has {self.rows}; "
                f"give one {role} for each row"
            )
        if matrix.layout.features > most_columns:
            raise InputError(
                f"{matrix.name} has {matrix.layout.features} columns; a {role} can have at most "
                f"{most_columns}"
            )
        dense = adapt(matrix, "dense")
        self.row_bytes += dense.row_bytes
        # Inputs in memory are worth using where they are, unless the labels would dwarf them.
        self.in_memory &= dense.in_memory or dense.row_bytes <= self.inner.row_bytes
        return dense

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        samples = self.inner.read(start, stop, out)
        targets = _values(self._targets, start, stop) if self._targets else samples.targets
        if not self._weights:
            return Samples(samples.inputs, targets)
        weights = _values(self._weights, start, stop).reshape(-1)
        if weights.min() < 0:
            row = int((weights < 0).argmax())
            raise InputError(f"{self._weights.place(start + row)}: the weight {weights[row]:g} is negative")
        return Samples(samples.inputs, targets, weights)

    def read_targets(self, start: int, stop: int) -> np.ndarray | None:
        return (
            self._targets.read_exactly(start, stop) if self._targets else self.inner.read_targets(start, stop)
        )

    def place(self, row: int, *, of_target: bool = False) -> str:
        return (self._targets if of_target and self._targets else self.inner).place(row)

    @property
    def fingerprint(self) -> str:
        return digest(*(part and part.fingerprint for part in (self.inner, self._targets, self._weights)))


def _values(dense: Dataset, start: int, stop: int) -> np.ndarray:
    return np.asarray(dense.read(start, stop).inputs)


def chain_datasets(parts: Sequence[Dataset]) -> Dataset:
    widest = max(part.layout.features for part in parts)
    parts = [adapt(part, part.layout.kind, widest) if part.layout.open_ended else part for part in parts]
    return parts[0] if len(parts) == 1 else _Chained(parts)


class _Chained(Dataset):
    """The rows of several datasets with one layout."""

    def __init__(self, parts: Sequence[Dataset]) -> None:
        first = parts[0]
        for part in parts:
            if part.layout != first.layout:
                raise InputError(
                    f"{part.name} has {part.layout}, but {first.name} has {first.layout}; files that are "
                    "read together must have the same layout"
                )
        self._parts = parts
        self._starts = [0, *accumulate(part.slots for part in parts)]
        self.name = f"{first.name} and {len(parts) - 1} more"
        self.rows, self.layout = sum(part.rows for part in parts), first.layout
        self.row_bytes = sum(part.size for part in parts) / self.rows
        self.counted = all(part.counted for part in parts)
        self.least_block_rows = max(part.least_block_rows for part in parts)
        self.mean_weight = sum(part.rows * part.mean_weight for part in parts) / self.rows

    @property
    def slots(self) -> int:
        return self._starts[-1]

    @property
    def parts(self) -> Sequence[Dataset]:
        return self._parts

    def blocks(self, size: float = BLOCK_BYTES) -> Blocks:
        each = [part.blocks(size) for part in self._parts]
        firsts = [start + blocks.edges[:-1] for start, blocks in zip(self._starts, each, strict=False)]
        return Blocks(
            np.concatenate([*firsts, [self.slots]]), np.concatenate([blocks.sizes for blocks in each])
        )

    def filtered(self, rules: Filter) -> Dataset:
        return _Chained([part.filtered(rules) for part in self._parts])

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[Dataset, int, int]]:
        """Each part that holds some of these slots, with their range in it."""
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            first, end = self._starts[index], min(stop, self._starts[index + 1])
            yield self._parts[index], start - first, end - first
            start = end

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        overlaps = list(self._overlaps(start, stop))
        if len(overlaps) > 1:
            return concatenate_samples(part.read(first, end) for part, first, end in overlaps)
        part, first, end = overlaps[0]
        return part.read(first, end, out)

    def read_targets(self, start: int, stop: int) -> np.ndarray | None:
        pieces = [part.read_targets(first, end) for part, first, end in self._overlaps(start, stop)]
        present = [piece for piece in pieces if piece is not None]
        return np.concatenate(present) if present else None

    def place(self, row: int, *, of_target: bool = False) -> str:
        part, row_in_part, _ = next(self._overlaps(min(row, self.slots - 1), self.slots))
        return part.place(row_in_part, of_target=of_target)

    @property
    def fingerprint(self) -> str:
        return digest(*(part.fingerprint for part in self._parts))
