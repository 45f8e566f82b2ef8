"""Hashes of the user's functions and layers, by which a resumed run notices that they were edited.

They come from bytecode, so comments, layout and the rest of the user's script do not count.
"""

import dis
import hashlib
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from ranvier.data.source import digest
from ranvier.recipe import Recipe, text
from ranvier.recipe.registry import registered
from ranvier.records.registry import FUNCTIONS

_NOT_BEHAVIOUR = ("__doc__", "__firstlineno__", "__module__")


def hashes_of_own_code(recipe: Recipe) -> dict[str, str]:
    """By the name and the Python version, since each version has its own bytecode."""
    hashes = {}
    for name in set(_words(text.to_data(recipe))):
        own = [registered(name), FUNCTIONS[name].function if name in FUNCTIONS else None]
        if parts := [_described(each, getattr(each, "__module__", ""), set()) for each in own if each]:
            hashes[f"{name} {sys.implementation.cache_tag}"] = digest(*parts)
    return dict(sorted(hashes.items()))


def _words(data: Any) -> Iterator[str]:
    if isinstance(data, dict | list):
        for part in data.values() if isinstance(data, dict) else data:
            yield from _words(part)
    elif isinstance(data, str):
        yield data


def _described(value: Any, module: str, seen: set[int]) -> object:
    """Code of that module, with its constants. Lists, dicts and what it assigns to are taken for state."""
    value = getattr(value, "py_func", None) or getattr(value, "__func__", value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, hashlib.blake2b(value.tobytes()).hexdigest()
    if isinstance(value, int | float | str | bytes | np.generic):
        return value
    if isinstance(value, tuple | frozenset):
        parts = [_described(part, module, seen) for part in value]
        return parts if isinstance(value, tuple) else sorted(map(repr, parts))
    if not isinstance(value, FunctionType | type) or value.__module__ != module or id(value) in seen:
        return None
    seen.add(id(value))
    if isinstance(value, type):
        methods = [each.__code__ for each in vars(value).values() if isinstance(each, FunctionType)]
        skipped = set(_NOT_BEHAVIOUR).union(*(_assigned(code, "STORE_ATTR") for code in methods))
        members = [item for item in sorted(vars(value).items()) if item[0] not in skipped]
        return _described((value.__bases__, *members), module, seen)
    captured = tuple(cell.cell_contents for cell in value.__closure__ or ())
    defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
    return _described((*_steps(value.__code__, value.__globals__), defaults, captured), module, seen)


def _assigned(code: CodeType, opname: str) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == opname}


def _steps(code: CodeType, names: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    state = _assigned(code, "STORE_GLOBAL")
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _steps(step.argval, names)
        elif step.opname == "LOAD_GLOBAL" and step.argval not in state:
            yield step.argval, names.get(step.argval)
        else:
            yield step.opname, step.argval
