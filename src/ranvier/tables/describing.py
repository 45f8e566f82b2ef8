"""Says how a table was read."""

from typing import Any

from ranvier.fitted import (
    CategoryColumn,
    Classes,
    Column,
    Columns,
    DateColumn,
    Fitted,
    HashedColumn,
    NumberColumn,
    TextColumn,
)
from ranvier.recipe import TableInput
from ranvier.tables.fitting import Study
from ranvier.tables.roles import guessed_role, surveys
from ranvier.tables.table import Table

_MOST_LINES = 60
_LABELS_SHOWN = 6
_NOTABLE_SHARE = 0.05


def description(study: Study, fitted: Fitted) -> str:
    """A line for the table and for each column. Of many columns, those of plain numbers are only counted."""
    assert isinstance(fitted.inputs, Columns)
    table, columns = study.table, {column.name: column for column in fitted.inputs.columns}
    remarks = [*dict.fromkeys(part.remark for part in table.parts if part.remark)]
    remarks += ["with decimal commas"] * (study.notation.decimal == ",")
    if study.notation.day_first is not None:
        remarks.append(f"with the {'day' if study.notation.day_first else 'month'} first in dates")
    lines = [", ".join([f"Read {table.rows:,} rows of {table.name}", *remarks]) + ":"]
    shown = [
        at
        for at in range(len(table.names))
        if len(table.names) <= _MOST_LINES or study.roles.get(at) != "number"
    ]
    names = {at: shown_name(table.names[at]) for at in shown}
    width = max(map(len, names.values()))
    for at, name in names.items():
        survey, role = study.surveys[at], study.roles.get(at, "target")
        details = [_target(fitted) if role == "target" else _encoding(columns.get(table.names[at]))]
        if role in ("category", "id", "text") and _NOTABLE_SHARE <= survey.numbers < 1:
            details.append(f"though {survey.numbers:.0%} of its cells are numbers")
        details += [f"{survey.missing:.1%} missing"] * bool(survey.missing)
        lines.append(f"  {name:<{width}}  {role:<8}  {', '.join(details)}")
    if others := len(table.names) - len(shown):
        lines.append(f"  and {others:,} columns of numbers")
    return "\n".join(lines)


def shown_name(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _target(fitted: Fitted) -> str:
    if not isinstance(fitted.target, Classes):
        return "a number to predict"
    labels = fitted.target.labels
    more = ", …" if len(labels) > _LABELS_SHOWN else ""
    return f"{len(labels):,} classes: {', '.join(map(repr, labels[:_LABELS_SHOWN]))}{more}"


def _encoding(column: Column | None) -> str:
    match column:
        case NumberColumn():
            return f"median {column.center:.6g}"
        case DateColumn():
            return f"its time and {len(column.periods)} cycle(s)"
        case CategoryColumn():
            return f"{len(column.values) - ('' in column.values):,} values"
        case HashedColumn():
            return f"hashed to {column.buckets:,} features"
        case TextColumn():
            return f"runs of up to {column.ngrams} words, hashed to {column.buckets:,} features"
    return "not an input"


def facts_of(table: Table, settings: TableInput) -> dict[str, Any]:
    """What `data info` prints. In a large table, the columns' figures are those of its sample."""
    columns = {
        name: {
            "role": guessed_role(table, settings, at, survey),
            "missing": survey.missing,
            "distinct": survey.distinct,
        }
        for at, (name, survey) in enumerate(zip(table.names, surveys(table, settings), strict=True))
    }
    formats = ", ".join(dict.fromkeys(part.format for part in table.parts))
    return {"format": formats, "samples": table.rows, "columns": columns}


def lines_of(facts: dict[str, Any]) -> str:
    """The columns of `facts_of`, for reading."""
    columns = {shown_name(name): column for name, column in facts["columns"].items()}
    width = max(map(len, columns))
    lines = [
        f"  {name:<{width}}  {each['role']:<8}  {each['distinct']:,} values, {each['missing']:.1%} missing"
        for name, each in columns.items()
    ]
    return "\n".join([f"{len(columns):,}", *lines])
