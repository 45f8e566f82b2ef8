"""What to say about a key that a table of a recipe does not have."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import inspect

from ranvier.errors import spell_option
from ranvier.recipe.optimizers.base import BaseOptimizer
from ranvier.recipe.recipe import Recipe
from ranvier.recipe.section import ask_if_meant, find_misspelt, join_with_or, list_choices

Tables = Mapping[Any, inspect.StructType]

# Other libraries' names for keys that do the same.
_OTHER_NAMES = {
    "learning_rate": "lr learning_rate_init",
    "epochs": "n_epochs num_epochs nb_epoch max_epochs max_iter",
    "batch_size": "batch bs",
    "valid_fraction": "valid validation_fraction validation_split val_fraction val_split valid_split",
    "patience": "early_stopping early_stopping_rounds n_iter_no_change",
    "seed": "random_state random_seed",
    "units": "width neurons hidden_size hidden_units out_features",
    "epsilon": "eps",
    "weight_decay": "wd",
    "l1_penalty": "l1",
    "l2_penalty": "l2",
    "clip_gradients": "clipnorm clip_grad_norm max_grad_norm grad_clip",
    "result_weight": "wdl",
    "optimizer": "solver",
    "warmup_steps": "warmup",
    "separator": "sep delimiter",
}
_OWN_NAME = {other: own for own, others in _OTHER_NAMES.items() for other in others.split()}


def hint_for_key(key: str, data: Mapping[str, Any], tables: Tables, place: str) -> str:
    """`data` is the table at the dotted key `place`, and `tables` are the types that it may have."""
    table = tables.get(None) or tables[data["type"]]
    fields, key = _fields_of(table), _OWN_NAME.get(key, key)
    if meant := [key] if key in fields else find_misspelt(key, fields):
        return ask_if_meant(meant)
    if types := _types_with(key, tables):
        return f"{key!r} needs the type {join_with_or(types)}, but the type here is {table.tag}"
    if key in ("dropout", "dropout_rate"):
        return 'dropout is a layer of its own, such as { type = "dropout", rate = 0.1 } in `layers`'
    if key in ("threads", "device") and table.cls is Recipe:
        return f"it is not part of a recipe, so pass it as {spell_option(key)}"
    inner = list(_inner_tables(data, fields, f"{place}." if place else ""))
    homes = [f"{at}.{key}" for at, present, _ in inner if all(key in _fields_of(each) for each in present)]
    if place and "optimizer" in fields and key in BaseOptimizer.__struct_fields__:
        homes.append(f"{place}.optimizer.{key}")
    if homes:
        return ask_if_meant(homes)
    if place and key in Recipe.__struct_fields__:
        return f"{key!r} belongs to the top level; in a file, put it before the first [heading]"
    # Many numbers may be schedules, but a stray key of a schedule is meant for the rate's.
    for at, _, kinds in inner:
        if (types := _types_with(key, kinds)) and ("cosine" not in kinds or at.endswith("learning_rate")):
            return f"{at} has {key!r} only if its type is {join_with_or(types)}"
    return list_choices(key, fields) if fields else "it has no keys to set"


def tables_in(kind: inspect.Type) -> Tables:
    """The tables that a value of this type may be, by their tags."""
    options = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    return {option.tag: option for option in options if isinstance(option, inspect.StructType)}


def _fields_of(table: inspect.StructType) -> dict[str, inspect.Type]:
    return {field.encode_name: field.type for field in table.fields}


def _types_with(key: str, tables: Tables) -> list[str]:
    return [tag for tag, table in tables.items() if key in _fields_of(table)]


def _inner_tables(
    data: Mapping[str, Any], fields: Mapping[str, inspect.Type], prefix: str
) -> Iterator[tuple[str, list[inspect.StructType], Tables]]:
    """Each table one level down: its dotted key, its type (all, if it names none), and the possible ones."""
    for name, kind in fields.items():
        value = data.get(name)
        if isinstance(kind, inspect.VarTupleType) and isinstance(value, list):
            parts = [(f"{name}.{position}", item, kind.item_type) for position, item in enumerate(value)]
        else:
            parts = [(name, value, kind)]
        for at, part, part_kind in parts:
            if kinds := tables_in(part_kind):
                tag = part.get("type") if isinstance(part, dict) else None
                present = [table for table in kinds.values() if table.tag == tag]
                yield prefix + at, present or list(kinds.values()), kinds
