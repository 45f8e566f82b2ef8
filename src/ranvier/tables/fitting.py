"""Fits scales, categories and classes to a table."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import structs

from ranvier.errors import InputError
from ranvier.fitted import (
    PERIODS,
    CategoryColumn,
    Classes,
    Column,
    Columns,
    DateColumn,
    HashedColumn,
    Label,
    NumberColumn,
    Standardized,
    TextColumn,
)
from ranvier.recipe import TableInput
from ranvier.recipe.inputs import Role
from ranvier.tables import parsing
from ranvier.tables.cells import days_in, numbers_in, refuse_totals, role_option
from ranvier.tables.parsing import Notation
from ranvier.tables.roles import Survey, distinct_values, guessed_role, surveys
from ranvier.tables.spellings import NO_CLASS
from ranvier.tables.table import Table, find

MAX_CLASSES = 100_000
_USUAL_TARGETS = ("target", "label", "class")
_MOST_GUESSED_CLASSES = 20
_LEAST_ROWS_A_CLASS = 5
_BUCKETS_A_VALUE = 4
_LEAST_SPREAD = 1e-30


class Study:
    """A table's target and the role of every other column, and what can be fitted from those."""

    def __init__(self, table: Table, settings: TableInput) -> None:
        self.table, self.surveys = table, surveys(table, settings)
        self.target = _target(table, settings.target, self.surveys)
        refuse_totals(table)
        self.settings = structs.replace(settings, target=table.names[self.target])
        asked = {table.position(name, " for input.roles"): role for name, role in settings.roles.items()}
        self._target_role = asked.pop(self.target, None)
        self._check_target()
        self.roles: dict[int, Role] = {
            at: asked.get(at) or guessed_role(table, settings, at, survey)
            for at, survey in enumerate(self.surveys)
            if at != self.target
        }
        if not self._with("number", "date", "category", "text"):
            raise InputError(
                f"{table.name} has no column to learn from, for all but the target are constant, ids or "
                "ignored. Give one a role in input.roles, or if the table is misread, use "
                "--set input.separator=CHARACTER"
            )
        if len(self._with("weight")) > 1:
            raise InputError("recipe: input.roles has more than one weight")
        numeric_target = [self.target] * self.surveys[self.target].is_mostly_numeric
        self.notation = Notation.of(
            table, settings, self._with("number", "weight") + numeric_target, self._with("date")
        )
        self._categories = {at: self._listed(at) for at in self._with("category")}

    def _check_target(self) -> None:
        name = self.table.names[self.target]
        if self._target_role not in (None, "number", "category"):
            raise InputError(
                f"{self.table.name}: {name!r} is the target, so it cannot have the role {self._target_role}; "
                "name another column, or another --target"
            )
        if not self._target_role and self.surveys[self.target].is_dates:
            raise InputError(
                f"{self.table.name}: the target {name!r} holds dates; choose another --target, or make each "
                f"date a class with {role_option(name, 'category')}"
            )

    def _with(self, *roles: Role) -> list[int]:
        return [at for at, role in self.roles.items() if role in roles]

    def _listed(self, position: int) -> tuple[str, ...] | None:
        """None if there are too many."""
        most = self.settings.max_categories
        if self.surveys[position].distinct > most:
            return None
        category = parsing.category(position, self.settings)
        query = f"SELECT DISTINCT {category} FROM (SELECT DISTINCT c{position} FROM cells)"
        values = sorted(value for (value,) in self.table.fetch(f"{query} LIMIT {most + 2}"))
        return tuple(values) if len(values) - ("" in values) <= most else None

    @property
    def hashed(self) -> list[int]:
        return sorted(self._with("text") + [at for at, values in self._categories.items() if values is None])

    @property
    def measured(self) -> list[int]:
        return self._with("number", "date")

    def target_is_a_class(self) -> bool:
        survey = self.surveys[self.target]
        if self._target_role or self.table.is_lines:
            return self._target_role != "number"
        if not survey.is_mostly_numeric:
            return True
        values = np.unique(self._target_numbers())
        most = min(_MOST_GUESSED_CLASSES, max(2, survey.present // _LEAST_ROWS_A_CLASS))
        return len(values) <= most and bool((values == np.rint(values)).all())

    def _target_numbers(self) -> np.ndarray:
        (values,) = numbers_in(self.notation, "sample", [self.target])
        if np.isnan(values).all():
            raise InputError(f"{self.table.name}: the target {self.table.names[self.target]!r} has no values")
        return values[~np.isnan(values)]

    def standardized(self) -> Standardized:
        values = self._target_numbers()
        deviation = float(values.std())
        return Standardized(
            mean=float(values.mean()), deviation=deviation if deviation > _LEAST_SPREAD else 1
        )

    def has_several_labels(self) -> bool:
        query = f"SELECT bool_or(contains(c{self.target}, ' ')) FROM cells"
        return self.table.is_lines and bool(self.table.fetch(query)[0][0])

    def classes(self, *, several: bool = False) -> Classes:
        """Labels that differ only in case are one, under their commonest spelling."""
        if not several and self.has_several_labels():
            raise InputError(
                f"{self.table.name}: a line has several labels; use --set loss.type=binary-cross-entropy"
            )
        name, cell = self.table.names[self.target], f"c{self.target}"
        key = parsing.category(self.target, self.settings, NO_CLASS)
        labelled = parsing.each_label(self.target, self.table.rows_in(range(self.table.rows)))
        counted = f"SELECT {cell}, count(*) AS n FROM {labelled if several else 'cells'} GROUP BY 1"
        spellings = self.table.fetch(
            f"SELECT {key}, first(trim({cell}::VARCHAR) ORDER BY n DESC, {cell}) FROM ({counted}) "
            f"WHERE {key} != '' GROUP BY {key} LIMIT {MAX_CLASSES + 1}"
        )
        labels = _typed(dict(spellings))
        if not 2 <= len(labels) <= MAX_CLASSES:
            found = f"over {MAX_CLASSES:,}" if len(labels) > 2 else len(labels)
            raise InputError(
                f"{self.table.name}: the target {name!r} has {found} different value(s), and a classifier "
                f"takes 2 to {MAX_CLASSES:,}; choose another --target"
            )
        return Classes(labels=tuple(labels), several=several)

    def columns(self, settings: TableInput) -> Columns:
        """`settings` are those of the recipe that was picked."""
        names, numbers = self.table.names, self._with("number")
        samples = dict(zip(numbers, numbers_in(self.notation, "sample", numbers), strict=True))
        buckets = self._buckets(settings)
        columns: list[Column] = []
        for at, role in self.roles.items():
            if role == "number":
                columns.append(NumberColumn(name=names[at], **_measures(samples[at], settings.bins)))
            elif role == "date":
                days = days_in(self.notation, "sample", at)
                columns.append(
                    DateColumn(name=names[at], **_measures(days, settings.bins), periods=_periods(days))
                )
            elif role == "text":
                columns.append(TextColumn(name=names[at], buckets=buckets[at], ngrams=settings.ngrams))
            elif role == "category" and (values := self._categories[at]):
                columns.append(CategoryColumn(name=names[at], values=values))
            elif role == "category":
                columns.append(HashedColumn(name=names[at], buckets=buckets[at]))
        weight = next((names[at] for at in self._with("weight")), None)
        return Columns(
            columns=tuple(columns),
            names=names,
            weight=weight,
            decimal=self.notation.decimal,
            day_first=self.notation.day_first,
            lines=self.table.is_lines,
        )

    def _buckets(self, settings: TableInput) -> dict[int, int]:
        """Columns with few values get all that they need, and the others share the rest evenly."""
        wanted = {}
        for at in self.hashed:
            survey = self.surveys[at]
            if self.roles[at] == "text":  # most words are repeats
                wanted[at] = math.ceil(self.table.rows * survey.words * settings.ngrams)
            else:
                wanted[at] = _BUCKETS_A_VALUE * distinct_values(self.table, at, survey)[0]
        given: dict[int, int] = {}
        for at in sorted(wanted, key=wanted.__getitem__):
            share = (settings.max_hashed - sum(given.values())) // (len(wanted) - len(given))
            given[at] = max(1, min(max(wanted[at], settings.max_categories), share))
        return given

    def too_wide_for_dense_rows(self) -> InputError:
        name = self.table.names[self.hashed[0]]
        return InputError(
            f"{self.table.name}: the column {name!r} is hashed, which needs a sparse first layer; use a "
            f"recipe such as sparse-table-classifier, or {role_option(name, 'ignore')}"
        )


def _target(table: Table, name: str | None, columns: Sequence[Survey]) -> int:
    if name is None:
        usual = (find(table.names, each) for each in _USUAL_TARGETS)
        last = max((at for at, survey in enumerate(columns) if survey.present), default=0)
        return next((at for at in usual if at is not None), last)
    if find(table.names, name) is None and name.isdecimal() and 0 < int(name) <= len(table.names):
        return int(name) - 1
    return table.position(name, " to be the target")


def _typed(spellings: Mapping[str, str]) -> list[Label]:
    """Sorted by their keys, and as numbers or truth values if that is how all would be written again."""
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", key, re.ASCII) for key in spellings):
        return [*sorted(map(int, spellings))]
    if sorted(spellings.values()) == ["False", "True"]:
        return [False, True]
    return [spellings[key] for key in sorted(spellings)]


def _measures(values: np.ndarray, bins: int) -> dict:
    """The median and the interquartile range, or half of the whole range if most values are equal."""
    present = values[~np.isnan(values)]
    if not len(present):
        return {"center": 0.0, "scale": 0.0, "flag_missing": True}
    least, lower, median, upper, most = np.quantile(present, [0, 0.25, 0.5, 0.75, 1]).tolist()
    spread = next((each for each in (upper - lower, (most - least) / 2) if each > _LEAST_SPREAD), math.inf)
    knots = np.unique(np.quantile(present, np.linspace(0, 1, bins + 1), method="nearest"))
    knots = knots[np.diff(knots, prepend=-np.inf) > _LEAST_SPREAD]
    return {
        "center": median,
        "scale": 1 / spread,
        "knots": tuple(knots.tolist()) if len(knots) > 2 else (),
        "flag_missing": len(present) < len(values),
    }


def _periods(days: np.ndarray) -> tuple[float, ...]:
    """The cycles that the dates go through more than once, and do not always meet at the same point."""
    days = days[~np.isnan(days)]
    return tuple(
        float(period)
        for period in PERIODS.values()
        if len(days) and np.ptp(days) > period and np.ptp(days % period)
    )
