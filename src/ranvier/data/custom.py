"""Data that the user's own code reads."""

import copy
import threading
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ranvier.data.dataset import Dataset, digest
from ranvier.errors import InputError
from ranvier.plan.samples import Samples

_PROBED_ROWS = 64
_KEPT_BLOCKS = 8


class DataSource:
    """Subclass this to train on rows that your own code reads. It is accepted wherever arrays are."""

    def __len__(self) -> int:
        """The number of rows."""
        raise NotImplementedError

    def read(self, start: int, stop: int) -> tuple[Any, ...]:
        """Return the rows from `start` up to, and not including, `stop`.

        The result is (inputs,), (inputs, targets) or (inputs, targets, weights).

        Inputs are an array or a SciPy sparse matrix. Calls come one at a time, from any thread and in any
        order, and a row must be the same every time it is read.
        """
        raise NotImplementedError


class CustomDataset(Dataset):
    def __init__(self, given: DataSource, open_arrays: Callable[..., Dataset]) -> None:
        self._given, self._open_arrays, self._lock = given, open_arrays, threading.Lock()
        self.name, self.rows = type(given).__name__, len(given)
        if not self.rows:
            raise InputError(f"{self.name} has no rows")
        # Scaled targets are read again after their rows, which should not cost the user's code a call.
        self._read = lru_cache(_KEPT_BLOCKS)(self._read_anew)
        self._first = self._block(0, min(self.rows, _PROBED_ROWS))
        self.layout, self.row_bytes = self._first.layout, self._first.row_bytes

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        return self._read(start, stop)[1]

    def read_targets(self, start: int, stop: int) -> np.ndarray | None:
        return self._read(start, stop)[0].read_targets(0, stop - start)

    def _read_anew(self, start: int, stop: int) -> tuple[Dataset, Samples]:
        block = self._block(start, stop)
        try:
            if block.layout != self.layout:
                raise InputError(f"it gave {block.layout}, but the first rows have {self.layout}")
            return block, block.read(0, block.rows)
        except InputError as error:
            raise InputError(f"{self.name}.read({start}, {stop}): {error}") from None

    def place(self, row: int, *, of_target: bool = False) -> str:
        return f"{self.name}, row {row}"

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.rows, self._first.fingerprint)

    def _block(self, start: int, stop: int) -> Dataset:
        with self._lock:
            # Copied, since its owner may fill the same arrays again.
            arrays = copy.deepcopy(self._given.read(start, stop))
        try:
            if not (isinstance(arrays, tuple) and 1 <= len(arrays) <= 3):
                raise InputError("it must return (inputs,), (inputs, targets) or (inputs, targets, weights)")
            block = self._open_arrays(*arrays)
            if block.rows != stop - start:
                raise InputError(f"it gave {block.rows} rows")
        except InputError as error:
            raise InputError(f"{self.name}.read({start}, {stop}): {error}") from None
        return block
