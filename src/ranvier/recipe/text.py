"""Recipes as TOML and as plain data, and changes to single values."""

import re
import tomllib
from collections.abc import Hashable, Iterator, Mapping
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, cast

import msgspec
import numpy as np
import tomli_w
from msgspec import inspect

from ranvier.errors import InputError
from ranvier.recipe.hints import hint_for_key, tables_in
from ranvier.recipe.recipe import Recipe
from ranvier.recipe.section import Section, suggest_word

T = TypeVar("T")

MAX_RECIPE_BYTES = 2**20
MAX_NESTING = 32
# The parser's time and memory grow with the square of a key's parts.
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*){{{MAX_NESTING}}}""")


def read(path: Path) -> Recipe:
    return convert(read_table(path), Recipe, str(path))


def read_table(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise InputError(
                f"{path}: a recipe can have at most {MAX_RECIPE_BYTES:,} bytes; is this a data file?"
            )
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not UTF-8; save the recipe as UTF-8 text") from None
    return _parse_toml(text, str(path))


def from_toml(text: str, origin: str = "recipe") -> Recipe:
    return convert(_parse_toml(text, origin), Recipe, origin)


def _parse_toml(text: str, origin: str) -> dict[str, Any]:
    if _DEEP_KEY.search(text):
        raise _too_deep(origin)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin}: not valid TOML: {error}{_quote(text, error)}") from None


def _quote(text: str, error: Exception) -> str:
    """What stands where the parser stopped, escaped so that a curly quote or a no-break space shows."""
    place = re.search(r"at line (\d+), column (\d+)", str(error))
    if not place:
        return ""
    rest = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :]
    return f": {rest[:30]!a}" if rest else ""


def to_toml(recipe: Recipe) -> str:
    return tomli_w.dumps(to_data(recipe))


def to_data(recipe: Recipe) -> dict[str, Any]:
    """The recipe as dictionaries and lists, without the values that are None."""
    return dict(plain(recipe))


def by_dotted_key(recipe: Recipe) -> dict[str, Any]:
    """Every value, under the key that `apply_changes` takes for it."""

    def values(data: Any, key: str) -> Iterator[tuple[str, Any]]:
        if isinstance(data, list) and any(isinstance(each, dict) for each in data):
            data = dict(enumerate(data))
        if isinstance(data, dict):
            for part, value in data.items():
                yield from values(value, f"{key}.{part}" if key else part)
        else:
            yield key, data

    return dict(values(to_data(recipe), ""))


def plain(value: Any) -> Any:
    def prune(data: Any) -> Any:
        if isinstance(data, dict):
            return {key: prune(item) for key, item in data.items() if item is not None}
        return [prune(item) for item in data] if isinstance(data, list | tuple) else data

    return prune(msgspec.to_builtins(value, enc_hook=_plain_number, str_keys=True))


def _plain_number(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise InputError(f"recipe: a {type(value).__name__} cannot be part of a recipe: {value!r}")


def check_recipe(recipe: Recipe) -> Recipe:
    """Check a recipe made in Python, where constructors take any value, as a file's is checked."""
    return convert(to_data(recipe), Recipe, "recipe")


def parse_assignment(text: str) -> tuple[str, Any]:
    """Split `KEY=VALUE`. The value is TOML, a bare word, or `none` to go back to the default."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals and value):
        raise InputError(f"--set {text}: expected KEY=VALUE, such as layers.0.units=512")
    if "\n" in value and value[0] not in "[{":
        raise InputError(f"--set {text!r}: expected one value; repeat --set for another")
    if value.lower() in ("none", "true", "false"):
        return key, {"none": None, "true": True, "false": False}[value.lower()]
    value = re.sub(r"^([-+]?)(?=\.\d+([eE][-+]?\d+)?$)", r"\g<1>0", value)  # TOML has no .001
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except (ValueError, RecursionError) as error:
        if value[0] in "[{\"'":
            raise InputError(f"--set {text}: not a valid TOML value: {error}") from None
        return key, value


def apply_changes(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """A copy with values replaced by dotted key, such as `layers.0.units`. None restores the default.

    A table that is given another `type` keeps the keys which that type has too.
    """
    data = to_data(recipe)
    for key, value in changes.items():
        *path, last = key.split(".")
        table: Any = data
        for part in path:
            place = _place(table, part, key)
            table = table.setdefault(place, {}) if isinstance(table, dict) else table[place]
        place = _place(table, last, key)
        if place == "type" and (kept := _keys_of_type(value, Section)):
            for stale in table.keys() - kept:
                del table[stale]
        if value is not None:
            table[place] = plain(value)
        elif isinstance(table, list) or place in table:
            del table[place]
        else:
            table[place] = None  # so that a misspelt key is still reported
    return convert(data, Recipe, "recipe")


def _keys_of_type(tag: Any, base: type[Section]) -> set[str]:
    own = {"type", *base.__struct_fields__} if tag and base.__struct_config__.tag == tag else set()
    return own.union(*(_keys_of_type(tag, kind) for kind in base.__subclasses__()))


def _place(table: Any, part: str, key: str) -> Any:
    if isinstance(table, dict):
        return part
    if not isinstance(table, list):
        raise InputError(f"recipe: cannot set {key}: {table!r} has no {part!r}; set a whole table there")
    if not (part.isdecimal() and int(part) < len(table)):
        raise InputError(f"recipe: cannot set {key}: expected a position from 0 to {len(table) - 1}")
    return int(part)


@cache
def _type_info(kind: Any) -> inspect.Type:
    """The type's description, cached: a recipe's takes tens of milliseconds, and is needed several times."""
    return inspect.type_info(kind)


def convert(data: Any, kind: type[T] | UnionType, origin: str, place: str = "") -> T:
    """Check plain data against a table's type. `place` is the table's dotted key within a recipe."""
    level = [data]
    for _ in range(MAX_NESTING):
        lists = (each.values() if isinstance(each, dict) else each for each in level if _is_nested(each))
        level = [part for parts in lists for part in parts]
    if any(map(_is_nested, level)):
        raise _too_deep(origin)
    _check_words(data, _type_info(cast(Hashable, kind)), origin, place)
    try:
        return cast(T, msgspec.convert(data, kind, dec_hook=_convert_untagged))
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$")
        key = (place + re.sub(r"\[(\d+)\]", r".\1", path.rstrip("`"))).strip(".")
        cause = re.sub(r"Object missing required field (.*)", r"\1 is missing", cause)
        cause = cause.replace("Expected", "expected").replace("object", "table").replace(" | null", "")
        raise InputError(f"{origin}: {key + ': ' if key else ''}{cause}") from None


def _convert_untagged(base: Any, data: Any) -> Any:
    """msgspec has no union of tables without a tag, so their base class chooses."""
    return msgspec.convert(data, base.choose_kind(data))


def _is_nested(data: Any) -> bool:
    return isinstance(data, dict | list | tuple)


def _too_deep(origin: str) -> InputError:
    return InputError(f"{origin}: tables and lists can be nested at most {MAX_NESTING} levels deep")


def _check_words(data: Any, kind: inspect.Type, origin: str, place: str) -> None:
    """Report an unknown key, type or choice with the nearest known one, which msgspec does not offer."""

    def refuse(what: str, word: Any, known: Any, hint: str | None = None) -> InputError:
        where = f" in {place}" if place else ""
        return InputError(
            f"{origin}: unknown {what} {word!r}{where}; {hint or suggest_word(str(word), known)}"
        )

    tables, first = tables_in(kind), kind.types[0] if isinstance(kind, inspect.UnionType) else kind
    if isinstance(data, dict) and tables:
        tag = None if None in tables else data.get("type")
        if tag is None and None not in tables:
            raise InputError(f"{origin}: {place} needs a `type`; {suggest_word('', map(str, tables))}")
        if not isinstance(tag, str | None) or tag not in tables:
            raise refuse("type", tag, tables)
        fields = {field.encode_name: field.type for field in tables[tag].fields}
        for key, value in data.items():
            if key in fields:
                _check_words(value, fields[key], origin, f"{place}.{key}".strip("."))
            elif key != "type" or tag is None:
                raise refuse("key", key, fields, hint_for_key(str(key), data, tables, place))
    elif isinstance(data, list | tuple) and isinstance(first, inspect.VarTupleType):
        for position, item in enumerate(data):
            _check_words(item, first.item_type, origin, f"{place}.{position}")
    elif isinstance(kind, inspect.CustomType):
        convert(data, cast(Any, kind.cls).choose_kind(data), origin, place)
    elif isinstance(kind, inspect.LiteralType) and data not in kind.values:
        raise refuse("value", data, map(str, kind.values))
