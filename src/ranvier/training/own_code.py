"""Hashes of the user's functions and layers, by which a resumed run notices that they were edited.

They come from bytecode, so comments, layout and the rest of the user's script do not count.
"""

import dis
import hashlib
import sys
from collections.abc import Iterator
from itertools import groupby
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from ranvier.data.dataset import digest
from ranvier.recipe import Recipe, text
from ranvier.recipe.registry import FUNCTIONS, find_registered

_NOT_BEHAVIOUR = ("__doc__", "__firstlineno__", "__module__")
_MUTATING_METHODS = {"append", "extend", "insert", "remove", "pop", "popitem", "clear", "sort", "reverse"}
_MUTATING_METHODS |= {"update", "setdefault", "add", "discard"}
_MOST_NESTING = 8


def hash_own_code(recipe: Recipe) -> dict[str, str]:
    """The hashes, by name and Python version, since each version has its own bytecode.

    Lists, dicts and sets count only in a second hash, which runs of format 1 do not have.
    """
    hashes = {}
    for name in set(_words(text.to_data(recipe))):
        own = [find_registered(name), FUNCTIONS[name].function if name in FUNCTIONS else None]
        modules = [(each, getattr(each, "__module__", "")) for each in own if each]
        if modules:
            key = f"{name} {sys.implementation.cache_tag}"
            hashes[key] = digest(*(_describe(each, module, set()) for each, module in modules))
            hashes[f"{key} containers"] = digest(*(_describe_containers(*each) for each in modules))
    return dict(sorted(hashes.items()))


def _describe_containers(value: Any, module: str) -> object:
    """The lists, dicts and sets that the code names, except those that it modifies."""
    named: dict[str, Any] = {}
    _describe(value, module, seen := set[int](), named)
    functions = [each for each in named.values() if isinstance(each, FunctionType)] + [value]
    namespaces = [getattr(getattr(each, "py_func", each), "__globals__", {}) for each in functions]
    neighbours = [
        each for names in namespaces for each in list(names.values()) if isinstance(each, FunctionType | type)
    ]
    state = {name for each in [value, *neighbours] for name in _find_state(each, module)}
    constants = [(name, each) for name, each in named.items() if isinstance(each, list | dict | set)]
    return _describe(tuple(_freeze(each) for each in constants if each[0] not in state), module, seen)


def _find_state(value: Any, module: str) -> Iterator[str]:
    if getattr(value, "__module__", None) != module:
        return
    members = vars(value).values() if isinstance(value, type) else [value]
    codes = [each.__code__ for each in members if isinstance(each, FunctionType)]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        for _, line in groupby(
            dis.get_instructions(code), lambda step: step.positions and step.positions.lineno
        ):
            steps = [(step.opname, str(step.argval)) for step in line]
            if any(_mutates(*step) for step in steps):
                yield from (name for _, name in steps)


def _mutates(opname: str, name: str) -> bool:
    if opname in ("LOAD_METHOD", "LOAD_ATTR"):
        return name in _MUTATING_METHODS
    return opname.startswith(("STORE_", "DELETE_")) and "_FAST" not in opname


def _freeze(value: Any, depth: int = _MOST_NESTING) -> Any:
    if not (depth and isinstance(value, list | tuple | dict | set)):
        return value
    parts = (_freeze(part, depth - 1) for part in (value.items() if isinstance(value, dict) else value))
    return frozenset(parts) if isinstance(value, set) else tuple(parts)


def _words(data: Any) -> Iterator[str]:
    if isinstance(data, dict | list):
        for part in data.values() if isinstance(data, dict) else data:
            yield from _words(part)
    elif isinstance(data, str):
        yield data


def _describe(value: Any, module: str, seen: set[int], named: dict[str, Any] | None = None) -> object:
    """Describe code of that module and its constants, except containers. `named` collects what it names."""
    value = getattr(value, "py_func", None) or getattr(value, "__func__", value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, hashlib.blake2b(value.tobytes()).hexdigest()
    if isinstance(value, int | float | str | bytes | np.generic):
        return value
    if isinstance(value, tuple | frozenset):
        if named is not None and isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):
            named[value[0]] = value[1]
        parts = [_describe(part, module, seen, named) for part in value]
        return parts if isinstance(value, tuple) else sorted(map(repr, parts))
    if not isinstance(value, FunctionType | type) or value.__module__ != module or id(value) in seen:
        return None
    seen.add(id(value))
    if isinstance(value, type):
        methods = [each.__code__ for each in vars(value).values() if isinstance(each, FunctionType)]
        skipped = set(_NOT_BEHAVIOUR).union(*(_list_assigned(code, "STORE_ATTR") for code in methods))
        members = [item for item in sorted(vars(value).items()) if item[0] not in skipped]
        return _describe((value.__bases__, *members), module, seen, named)
    captured = tuple(cell.cell_contents for cell in value.__closure__ or ())
    defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
    return _describe((*_steps(value.__code__, value.__globals__), defaults, captured), module, seen, named)


def _list_assigned(code: CodeType, opname: str) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == opname}


def _steps(code: CodeType, names: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    state = _list_assigned(code, "STORE_GLOBAL")
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _steps(step.argval, names)
        elif step.opname == "LOAD_GLOBAL" and step.argval not in state:
            yield step.argval, names.get(step.argval)
        else:
            yield step.opname, step.argval
