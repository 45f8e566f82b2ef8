"""Says how a table was read."""

from typing import Any

from ranvier.data.preprocessor import (
    MISSING,
    CategoryColumn,
    Classes,
    Column,
    Columns,
    DateColumn,
    HashedColumn,
    NumberColumn,
    Preprocessor,
    TermsColumn,
)
from ranvier.preprocessing.columns.roles import Profile, guess_role, profile_columns
from ranvier.preprocessing.columns.schema import Schema
from ranvier.readers.spellings import make_key
from ranvier.readers.table import Table
from ranvier.recipe import TableInput

_MOST_LINES = 60
_LABELS_SHOWN = 6
_NOTABLE_SHARE = 0.05


def describe_run(schema: Schema, fitted: Preprocessor) -> str:
    """A line for the table and for each column. Of many columns, those of plain numbers are only counted."""
    assert isinstance(fitted.inputs, Columns)
    table, columns = schema.table, {column.name: column for column in fitted.inputs.columns}
    remarks = [*dict.fromkeys(part.remark for part in table.parts if part.remark)]
    remarks += ["with decimal commas"] * (schema.decimal == ",")
    if schema.day_first is not None:
        remarks.append(f"with the {'day' if schema.day_first else 'month'} first in dates")
    lines = [", ".join([f"Read {table.rows:,} rows of {table.name}", *remarks]) + ":"]
    shown = [
        at
        for at in range(len(table.names))
        if len(table.names) <= _MOST_LINES or schema.roles.get(at) != "number"
    ]
    names = {at: show_name(table.names[at]) for at in shown}
    width = max(map(len, names.values()))
    for at, name in names.items():
        profile, role = schema.profiles[at], schema.roles.get(at, "target")
        details = [
            _describe_target(schema, fitted)
            if role == "target"
            else _describe_column(columns.get(table.names[at]))
        ]
        if role in ("category", "id", "text") and _NOTABLE_SHARE <= profile.numbers < 1:
            details.append(f"though {profile.numbers:.0%} of its cells are numbers")
        details += _describe_merging(
            profile, columns.get(table.names[at]), fitted if role == "target" else None
        )
        lines.append(f"  {name:<{width}}  {role:<8}  {', '.join(details)}")
    if others := len(table.names) - len(shown):
        lines.append(f"  and {others:,} columns of numbers")
    return "\n".join(lines)


def _describe_merging(profile: Profile, column: Column | None, as_target: Preprocessor | None) -> list[str]:
    """What is read as missing, and which spellings as one."""
    labels = as_target.target.labels if as_target and isinstance(as_target.target, Classes) else ()
    kept = {make_key(label) for label in labels} | set(MISSING).difference(
        getattr(column, "missing", MISSING)
    )
    details = []
    if profile.missing and kept.isdisjoint(profile.missing_words):
        words = " or ".join(repr(word) for word in profile.missing_words if word)
        details.append(f"{profile.missing:.1%} missing" + f" (as {words})" * bool(words))
    folds_case = isinstance(column, CategoryColumn | HashedColumn) and column.fold_case
    if profile.case_clashes and (folds_case or (labels and not set(profile.case_clashes[0]) <= set(labels))):
        details.append(
            f"{' and '.join(map(repr, profile.case_clashes[0][:2]))} as one (see input.match_case)"
        )
    return details


def show_name(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _describe_target(schema: Schema, fitted: Preprocessor) -> str:
    if not isinstance(fitted.target, Classes):
        return "a number to predict"
    if len(schema.targets) > 1:
        return "yes or no"
    labels = fitted.target.labels
    more = ", …" if len(labels) > _LABELS_SHOWN else ""
    kind = "labels in lists" if schema.has_label_lists else "classes"
    return f"{len(labels):,} {kind}: {', '.join(map(repr, labels[:_LABELS_SHOWN]))}{more}"


def _describe_column(column: Column | None) -> str:
    match column:
        case NumberColumn():
            return f"median {column.center:.6g}"
        case DateColumn():
            return f"its time and {len(column.periods)} cycle(s)"
        case CategoryColumn():
            return f"{len(column.values) - ('' in column.values):,} values"
        case HashedColumn():
            return f"hashed to {column.buckets:,} features"
        case TermsColumn():
            letters = f", and of up to {column.letter_ngrams} letters" * bool(column.letter_ngrams)
            return f"n-grams of up to {column.ngrams} words{letters}"
    return "not an input"


def list_facts(table: Table, settings: TableInput) -> dict[str, Any]:
    """What `data info` prints. In a large table, the columns' figures are those of its sample."""
    columns = {
        name: {
            "role": guess_role(table, settings, at, profile),
            "missing": profile.missing,
            "distinct": profile.distinct,
        }
        for at, (name, profile) in enumerate(zip(table.names, profile_columns(table, settings), strict=True))
    }
    formats = ", ".join(dict.fromkeys(part.format for part in table.parts))
    return {"format": formats, "samples": table.rows, "columns": columns}


def format_facts(facts: dict[str, Any]) -> str:
    """The columns of `list_facts`, for reading."""
    columns = {show_name(name): column for name, column in facts["columns"].items()}
    width = max(map(len, columns))
    lines = [
        f"  {name:<{width}}  {each['role']:<8}  {each['distinct']:,} values, {each['missing']:.1%} missing"
        for name, each in columns.items()
    ]
    return "\n".join([f"{len(columns):,}", *lines])
