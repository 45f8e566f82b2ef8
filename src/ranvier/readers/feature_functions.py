"""Compiles a user's feature function, behind checks that keep its mistakes from the kernels."""

from functools import cache, cached_property
from typing import Any

import numba
import numpy as np
from numba import types

from ranvier.errors import InputError, spell, spell_option
from ranvier.plan.operands import FeatureSet
from ranvier.recipe.inputs import RecordsInput
from ranvier.recipe.registry import FUNCTIONS, Registered
from ranvier.system.jit.cuda_source import UntranslatableError, translate_decoder

# No table has this row, so every backend stops at it.
_NO_FEATURE = np.uint32(2**32 - 1)
_SIGNATURE = types.int64(types.Array(types.uint8, 1, "C", readonly=True), types.uint32[:, ::1])


class FeatureFunction:
    """Nothing is compiled, and a missing function is not an error, until records are to be read."""

    def __init__(self, input: RecordsInput, registered: Registered | None) -> None:
        self._input, self._registered = input, registered
        rows = np.arange(input.features if input.factorize_every else 0, dtype=np.int32).reshape(-1, 1)
        self.feature_set = FeatureSet(
            name=input.function,
            record_bytes=input.record_bytes,
            features=input.features,
            views=input.views,
            max_active=input.max_active,
            compile=lambda: self._decoder,
            translate=self._translate,
            virtual_rows=rows % input.factorize_every if input.factorize_every else None,
            is_chess=input.may_be_chess,
        )

    def first_fault(self, records: np.ndarray) -> tuple[int, str] | None:
        """The first row of uint8 (rows, record bytes) that the function fails on, and how."""
        indices = np.empty((self._input.max_active, self._input.views), np.uint32)
        row = self._sound_rows(records, indices)
        if row == len(records):
            return None
        return row, f"the feature function {self._input.function} {self._cause(records[row], indices)}"

    def _cause(self, record: np.ndarray, indices: np.ndarray) -> str:
        indices[:] = _NO_FEATURE
        try:
            count = self._function(record, indices)
        except IndexError:
            return (
                f"indexes past the end of an array; `record` is {record.shape} and `indices` is "
                f"{indices.shape}"
            )
        except Exception as error:
            return f"raises {error!r}"
        if not 0 <= count <= len(indices):
            return f"returns {count} entries, but max_active is {len(indices)}"
        for entry, view in np.argwhere(indices[:count] >= self._input.features):
            index = indices.view(np.int32)[entry, view]
            found = "nothing, or -1," if index == -1 else index
            return f"leaves {found} in indices[{entry}, {view}]; features are 0 to {self._input.features - 1}"
        return "gives a different result each time it is called"

    def _require_registered(self) -> Registered:
        if not self._registered:
            remedy = spell("give its file with --plugin", "define it under @ranvier.feature_function")
            raise InputError(f"the network needs the feature function {self._input.function!r}; {remedy}")
        return self._registered

    def _translate(self) -> str:
        """The translation checks no bounds. It needs none, since `first_fault` has seen every record."""
        input, registered = self._input, self._require_registered()
        if registered.cuda_source:
            return registered.cuda_source
        try:
            return translate_decoder(
                self._function.py_func, ((input.record_bytes,), (input.max_active, input.views))
            )
        except UntranslatableError as error:
            raise InputError(
                f"a GPU cannot run the feature function {input.function}: {error}. "
                f"Change that, give it `cuda_source`, or use {spell_option('device', 'cpu')}"
            ) from None

    @cached_property
    def _function(self) -> Any:
        name, registered = self._input.function, self._require_registered()
        try:
            return numba.njit(_SIGNATURE, boundscheck=True, nogil=True)(registered.function)
        except Exception as error:
            raise InputError(f"Numba cannot compile the feature function {name}: {error}".strip()) from None

    @cached_property
    def _guarded(self) -> Any:
        """The user's function, wrapped so that it returns -1 on any failure."""
        function, features = self._function, self._input.features

        def guarded(record: np.ndarray, indices: np.ndarray) -> int:
            indices.fill(_NO_FEATURE)
            try:
                count = function(record, indices)
            except Exception:
                return -1
            if not 0 <= count <= len(indices):
                return -1
            highest = np.uint32(0)
            for index in indices.reshape(-1)[: count * indices.shape[1]]:
                highest = max(highest, index)
            return count if highest < features else -1

        return numba.njit(_SIGNATURE)(guarded)

    @cached_property
    def _sound_rows(self) -> Any:
        guarded = self._guarded

        def sound_rows(records: np.ndarray, indices: np.ndarray) -> int:
            for row in range(len(records)):
                if guarded(records[row], indices) < 0:
                    return row
            return len(records)

        return numba.njit(nogil=True)(sound_rows)

    @cached_property
    def _decoder(self) -> Any:
        guarded, input = self._guarded, self._input
        record_bytes, most, views = input.record_bytes, input.max_active, input.views

        def decode(record: Any, indices: Any) -> int:
            entries = numba.carray(indices, (most, views))
            count = guarded(numba.carray(record, (record_bytes,)), entries)
            if count < 0:
                entries.fill(_NO_FEATURE)
                return 1
            return count

        return numba.cfunc(FeatureSet.DECODER)(decode)


_of_registered = cache(FeatureFunction)


def function_of(input: RecordsInput) -> FeatureFunction:
    """Equal inputs give the same object, until the function is redefined."""
    return _of_registered(input, FUNCTIONS.get(input.function))
