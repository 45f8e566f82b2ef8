"""Changes to how a table is read, for commands that read a table without training on it."""

from collections.abc import Mapping
from typing import Any

from msgspec import structs

from ranvier.errors import InputError, spell
from ranvier.recipe import Recipe, TableInput, text

_KEYS = ("separator", "header", "skip_rows", "decimal", "day_first", "missing", "encoding", "sheet", "quoted")
_KEYS_OF_TARGETS = ("label_separator",)


def change_table_input(settings: TableInput, changes: Mapping[str, Any]) -> TableInput:
    """More words for a missing value are added to those that the settings have. None restores a default."""
    origin, allowed = spell("--set", "`changes`"), [f"input.{key}" for key in _KEYS + _KEYS_OF_TARGETS]
    if others := [key for key in changes if key not in allowed]:
        raise InputError(f"{origin} {others[0]}: only {', '.join(allowed)} can be changed here")
    values = structs.asdict(settings) | {key.removeprefix("input."): value for key, value in changes.items()}
    changed = text.convert(text.plain(values) | {"type": "table"}, TableInput, origin, "input")
    if not settings.missing:
        return changed
    return structs.replace(changed, missing=tuple(dict.fromkeys(settings.missing + (changed.missing or ()))))


def change_reading(recipe: Recipe, changes: Mapping[str, Any] | None) -> Recipe:
    if not changes:
        return recipe
    if not isinstance(recipe.input, TableInput):
        raise InputError(
            f"{spell('--set', '`changes`')} says how to read a table, but this model does not read tables"
        )
    return structs.replace(recipe, input=change_table_input(recipe.input, changes))
