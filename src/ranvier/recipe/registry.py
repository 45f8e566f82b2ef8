"""The user's own functions and layers, by name. A recipe or a model holds only the name."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ranvier.errors import InputError, spell
from ranvier.plan.derivatives import differentiate
from ranvier.plan.rules import Number, Rule
from ranvier.recipe.section import suggest_word

Own = TypeVar("Own", bound=Callable[..., Any])

_REGISTERED: dict[str, Callable[..., Any]] = {}
# Filled by the module that defines them, which imports this one.
BUILT_IN_ACTIVATIONS: set[str] = set()


def register(own: Own, /) -> Own:
    """A decorator that lets a recipe use a function or a class by its name.

    It can be an activation, a loss, a layer, a gradient transform, or a rule for output buckets or for
    samples to skip.
    """
    if not (callable(own) and getattr(own, "__name__", "").isidentifier()):
        raise InputError(f"`register` takes a function or a class that has a name, not {own!r}")
    if own.__name__ in BUILT_IN_ACTIVATIONS:
        raise InputError(f"{own.__name__!r} is a built-in activation; give your function another name")
    _REGISTERED[own.__name__] = own
    return own


def find_registered(name: str) -> Callable[..., Any] | None:
    return _REGISTERED.get(name)


def get_registered(name: str, role: str, built_in: Iterable[str] = ()) -> Callable[..., Any]:
    if name in _REGISTERED:
        return _REGISTERED[name]
    hint = f"; {suggest_word(name, known)}" if (known := [*built_in, *_REGISTERED]) else ""
    where = spell("in a file given with --plugin", "before it is used")
    raise InputError(f"unknown {role} {name!r} (if it is your own, add @ranvier.register {where}){hint}")


def trace_registered(
    name: str, role: str, arguments: int, built_in: Iterable[str] = ()
) -> Callable[..., tuple[Number, Number]]:
    """A user's element-wise function, which then also returns its derivative in its first argument."""
    function = get_registered(name, role, built_in)
    rule = Rule(lambda *given: (function(*given),), arguments)
    try:
        read = set(rule.arrays_read())
    except (TypeError, AttributeError, ValueError) as error:
        raise InputError(f"the {role} {name} must be element-wise NumPy arithmetic: {error}") from None
    if 0 not in read:
        raise InputError(f"the {role} {name} does not use its first argument")
    return differentiate(rule)


def check_returned(name: str, what: str, given: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Check the shape of an array that a user's code returned, so that it is never broadcast."""
    if (array := np.asarray(given)).shape != shape:
        got = "None" if given is None else f"the shape {array.shape}"
        raise InputError(f"{name} must return {what} with the shape {shape}, but gave {got}")
    return array


@dataclass(frozen=True)
class Registered:
    function: Callable[..., Any]
    cuda_source: str


FUNCTIONS: dict[str, Registered] = {}


def feature_function(function: Callable[..., Any] | None = None, *, cuda_source: str = "") -> Any:
    """A decorator that lets a `RecordsInput` input call `function(record, indices)` by its name.

    `record` is read-only uint8 (record_bytes,). The function writes `indices[entry, view]`, which is uint32
    (max_active, views), and returns the number of entries. Numba compiles it, with bounds checks. For a GPU
    it is translated to CUDA C, unless `cuda_source` defines the same function there, as
    `__device__ int decode(const unsigned char* record, unsigned* indices)`.
    """
    if function is None:
        return partial(feature_function, cuda_source=cuda_source)
    plain = getattr(function, "py_func", function)
    if not inspect.isfunction(plain) or len(inspect.signature(plain).parameters) != 2:
        raise InputError(
            f"a feature function must take the arguments (record, indices), but {function!r} does not"
        )
    FUNCTIONS[plain.__name__] = Registered(plain, cuda_source)
    return function
