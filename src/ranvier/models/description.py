"""Descriptions of a model and its history, for display."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ranvier.data.preprocessor import (
    Classes,
    Columns,
    DateColumn,
    NumberColumn,
    Preprocessor,
    TermsColumn,
    TextColumn,
)
from ranvier.models.epoch import Epoch
from ranvier.recipe import Recipe, TableInput

_LABELS_SHOWN = 5
_ROLES = {NumberColumn: "number", DateColumn: "date", TermsColumn: "text", TextColumn: "text"}


def list_roles(recipe: Recipe, fitted: Preprocessor) -> dict[str, str]:
    if not (isinstance(recipe.input, TableInput) and isinstance(columns := fitted.inputs, Columns)):
        return {}
    asked = {name.casefold(): role for name, role in recipe.input.roles.items() if role in ("group", "id")}
    roles = {name: asked.get(name.casefold(), "ignore") for name in columns.names}
    return {
        **roles,
        **dict.fromkeys(columns.ids, "id"),
        **({columns.weight: "weight"} if columns.weight else {}),
        **{column.name: _ROLES.get(type(column), "category") for column in columns.columns},
        **dict.fromkeys(recipe.input.targets, "target"),
    }


def describe_model(recipe: Recipe, fitted: Preprocessor, weights: Mapping[str, np.ndarray]) -> str:
    if isinstance(recipe.input, TableInput) and isinstance(fitted.inputs, Columns):
        facts = [f"{recipe.input.target!r} from {len(fitted.inputs.columns):,} column(s)"]
    else:
        facts = [f"{recipe.input.__struct_config__.tag} input"]
    if isinstance(fitted.target, Classes):
        labels = fitted.target.labels
        shown = ", ".join(map(repr, labels[:_LABELS_SHOWN]))
        facts.append(
            f"classes {shown}" + f" and {len(labels) - _LABELS_SHOWN:,} more" * (len(labels) > _LABELS_SHOWN)
        )
    facts.append(f"loss {recipe.loss.__struct_config__.tag}")
    size = f"{sum(each.size for each in weights.values()):,} weights"
    return "; ".join([*facts, size + f" in {recipe.members} members" * (recipe.members > 1)])


def tabulate_history(history: Sequence[Epoch]) -> list[dict[str, Any]]:
    """A flat row for each epoch. A metric is one of the validation data."""
    return [
        {key: getattr(epoch, key) for key in ("epoch", "samples", "seconds", "loss", "valid_loss")}
        | {f"valid_{name}": value for name, value in epoch.metrics.items()}
        for epoch in history
    ]
