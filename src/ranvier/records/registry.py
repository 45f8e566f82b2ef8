"""The user's feature functions, by name. A recipe or a model holds only the name."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ranvier.errors import InputError


@dataclass(frozen=True)
class Registered:
    function: Callable[..., Any]
    cuda_source: str


FUNCTIONS: dict[str, Registered] = {}


def feature_function(function: Callable[..., Any] | None = None, *, cuda_source: str = "") -> Any:
    """A decorator that lets a `RecordsInput` input call `function(record, indices)` by its name.

    `record` is read-only uint8 (record_bytes,). The function writes `indices[entry, view]`, which is uint32
    (max_active, views), and returns the number of entries. Numba compiles it, with bounds checks. For a GPU,
    `cuda_source` defines the same as `__device__ int decode(const unsigned char* record, unsigned* indices)`.
    """
    if function is None:
        return partial(feature_function, cuda_source=cuda_source)
    plain = getattr(function, "py_func", function)
    if not inspect.isfunction(plain) or len(inspect.signature(plain).parameters) != 2:
        raise InputError(f"a feature function takes (record, indices), which {function!r} does not")
    FUNCTIONS[plain.__name__] = Registered(plain, cuda_source)
    return function
