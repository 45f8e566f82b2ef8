"""What each column of a table is for, and how its cells are written."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from msgspec import structs

from ranvier.data import Data
from ranvier.data.preprocessor import (
    MISSING,
    MOST_BUCKETS,
    Column,
    Columns,
    DateColumn,
    HashedColumn,
    NumberColumn,
    TermsColumn,
)
from ranvier.errors import InputError, spell_option, spell_setting
from ranvier.preprocessing.columns.dates import fit_century, settle_day_first
from ranvier.preprocessing.columns.keys import are_codes, list_missing, read_answers
from ranvier.preprocessing.columns.label_lists import are_labels, split_labels
from ranvier.preprocessing.columns.numbers import read_numbers, settle_decimal
from ranvier.preprocessing.columns.roles import (
    LEAST_WORDS_OF_TEXT,
    Profile,
    check_guess,
    guess_role,
    may_be_short_text,
    profile_columns,
    spell_role,
)
from ranvier.readers.columns import from_values
from ranvier.readers.datasets import check_row_order, is_frame
from ranvier.readers.frames import list_columns, to_sequence
from ranvier.readers.table import Names, Table
from ranvier.readers.text_lists import Texts
from ranvier.recipe import TableInput
from ranvier.recipe.inputs import Role

_USUAL_TARGETS = ("target", "label", "class")
_MOST_GUESSED_CLASSES = 20
_LEAST_ROWS_A_CLASS = 5
_LETTER_NGRAMS, _MOST_WORDS_OF_SHORT_TEXT = 4, 40


def name_labels(
    settings: TableInput, data: Data, target: Data | None, weight: Data | None, group: Data | None = None
) -> tuple[TableInput, dict[str, Data]]:
    """Name the target, weight and group columns, and return any columns to add.

    Each is given as a column's name or, with a data frame, as its values.
    """
    beside: dict[str, Data] = {}
    own = (
        dict(list_columns(data))
        if is_frame(data) and any(each is not None for each in (target, weight, group))
        else {}
    )

    def name_column(given: Data, kind: str, known: str | None) -> str:
        names = given if isinstance(given, list | tuple) else [given]
        if isinstance(given, tuple) and str(given) in own:
            return str(given)
        is_a_row = names is given and {len(each) for each in own.values()} == {1}
        is_a_name = len(names) == 1 and isinstance(names[0], str | os.PathLike | Integral)
        if is_a_name and (not is_a_row or str(names[0]) in own):
            return str(names[0])
        check_row_order(data, given, kind)
        labels = getattr(given, "column_names", getattr(given, "columns", [getattr(given, "name", None)]))
        label = next(iter(labels), None)
        name = known or (kind if label in (None, "") else str(label))
        while not known and name in beside:
            name = f"{kind}{len(beside) + 1}" if name == kind else f"{name}_"
        while not known and name in own and not _are_equal(own[name], to_sequence(name, given)):
            if label not in (None, ""):
                raise InputError(
                    f"the {kind} is named {name!r}, but a column with different values has the same name. "
                    f"Drop that column if it would leak the {kind}, or else rename one of them"
                )
            name += "_"
        at = Names(list(own)).find(name) if known else None
        beside[name if at is None else list(own)[at]] = given
        return name

    if target is not None:
        given = _split_targets(target, own)
        known: Sequence[str | None] = (
            settings.targets
            if settings.target and len(settings.targets) == len(given)
            else [None] * len(given)
        )
        given = _match_targets(given, known)
        known = ["label"] if isinstance(data, Texts) and known == [None] else known  # as in fastText's lines
        names = [name_column(each, "target", name) for each, name in zip(given, known, strict=True)]
        if [Names(settings.targets).find(name) for name in names] != list(range(len(settings.targets))):
            settings = structs.replace(settings, target=tuple(names) if len(names) > 1 else names[0])
    labels: dict[Role, tuple[str, Data | None]] = {
        "weight": ("sample_weight", weight),
        "group": ("group", group),
    }
    for role, (kind, values) in labels.items():
        if values is not None:
            others = {name: each for name, each in settings.roles.items() if each != role}
            earlier = next((name for name in settings.roles if name not in others), None)
            settings = structs.replace(settings, roles=others | {name_column(values, kind, earlier): role})
    return settings, beside


def _split_targets(target: Any, own: Mapping[str, Any]) -> list[Any]:
    """Several names, or the columns of a frame or a matrix. Anything else is one target."""
    if isinstance(target, list | tuple) and target and all(isinstance(each, str) for each in target):
        is_a_column = len(target) in {len(each) for each in own.values()} and not own.keys() >= set(target)
        return [target] if is_a_column or str(target) in own else list(target)
    if getattr(target, "shape", ())[1:] in ((), (1,)):
        return [target]
    if hasattr(type(target), "column_names"):
        return [target.select([name]) for name in target.column_names]
    return [target[name] for name in target.columns] if is_frame(target) else list(np.asarray(target).T)


def _match_targets(given: list[Any], known: Sequence[str | None]) -> list[Any]:
    """Targets that have a model's names are put in its order."""
    labels = [each if isinstance(each, str) else getattr(each, "name", "") for each in given]
    places = [Names(list(map(str, labels))).find(name) if name else None for name in known]
    return [given[at] for at in places if at is not None] if None not in places else given


def _are_equal(first: Any, second: Any) -> bool:
    first, second = (each.to_pylist() if hasattr(each, "to_pylist") else each for each in (first, second))
    return bool(from_values(first).to_pylist() == from_values(second).to_pylist())


class Schema:
    def __init__(self, table: Table, settings: TableInput) -> None:
        self.table, self.profiles = table, profile_columns(table, settings)
        asked = {table.position(name, " for input.roles"): role for name, role in settings.roles.items()}
        names = settings.targets if settings.target else [None]
        self.targets = [_find_target(table, name, self.profiles, asked) for name in names]
        if len(set(self.targets)) < len(self.targets):
            raise InputError(f"{table.name}: a column is named twice as the target")
        self.target = self.targets[0]
        self._target_roles = {at: asked.pop(at, None) for at in self.targets}
        self._asked = set(asked)
        example = self.profiles[self.target].list_example
        self.has_label_lists = len(self.targets) == 1 and bool(
            settings.label_separator
            or (example and not self._target_roles[self.target] and are_labels(split_labels(example, None)))
        )
        for at in self.targets:
            self._check_target(settings, at)
        targets = tuple(table.names[at] for at in self.targets)
        self.settings = structs.replace(settings, target=targets if len(targets) > 1 else targets[0])
        self.roles: dict[int, Role] = {}
        for at, profile in enumerate(self.profiles):
            if at not in self._target_roles:
                self.roles[at] = asked.get(at) or guess_role(table, settings, at, profile)
                if at not in asked:
                    check_guess(table, at, profile, self.roles[at])
        words = [
            at
            for at in self.find("category", "id")
            if at not in asked | table.declared and may_be_short_text(table.names[at], self.profiles[at])
        ]
        if len(words) == 1 and {*self.find("number", "date", "category", "text")} <= {*words}:
            self.roles[words[0]] = "text"  # it is all that there is to learn from
        self.inputs = self.find("number", "date", "category", "text")
        if not self.inputs:
            raise InputError(
                f"{table.name} has no column to learn from: every column except the target is constant, an "
                "id or ignored. Give a column a role in input.roles"
                + f", or if the table was read wrongly, use {spell_setting('input.separator', 'CHARACTER')}"
                * bool(table.parts[0].separator)
            )
        if len(self.find("weight")) > 1:
            raise InputError("recipe: input.roles has more than one weight")
        numeric_target = [
            at for at in self.targets if self.profiles[at].is_mostly_numeric and not self.has_label_lists
        ]
        self.decimal = settle_decimal(
            table, self.find("number", "weight") + numeric_target, settings.decimal, None
        )
        self.day_first = settle_day_first(table, self.find("date"), settings.day_first, None)

    def _check_target(self, settings: TableInput, at: int) -> None:
        table, name, profile, asked = (
            self.table,
            self.table.names[at],
            self.profiles[at],
            self._target_roles[at],
        )
        other = f"choose another {spell_option('target')}"
        if asked not in (None, "number", "category"):
            raise InputError(
                f"{table.name}: {name!r} is the target, so it cannot have the role {asked}; "
                f"name another column, or {other}"
            )
        if asked or table.is_lines or self.has_label_lists or table.declared.get(at) == "category":
            return
        role = guess_role(table, settings, at, profile)
        is_prose = not table.parts[0].has_header and profile.words >= LEAST_WORDS_OF_TEXT
        is_unlikely = not (settings.target or profile.is_mostly_numeric) and (
            role in ("text", "id") or is_prose
        )
        if profile.is_dates or profile.list_example or is_unlikely:
            held = (
                "dates"
                if profile.is_dates
                else "lists of numbers"
                if profile.list_example
                else "texts or names"
            )
            raise InputError(
                f"{table.name}: the target {name!r} holds {held}; {other}, or treat each value as a class "
                "with " + spell_role(name, "category")
            )
        check_guess(table, at, profile, role)

    def find(self, *roles: Role) -> list[int]:
        return [at for at, role in self.roles.items() if role in roles]

    @cached_property
    def has_classes(self) -> bool:
        if len(self.targets) > 1:
            return False not in set(map(self._holds_answers, self.targets))  # each is checked
        profile = self.profiles[self.target]
        role = self._target_roles[self.target] or self.table.declared.get(self.target)
        if role in ("number", "category") or self.table.is_lines or self.has_label_lists:
            return role != "number"
        if not profile.is_mostly_numeric:
            return True
        values = read_numbers(
            self.table.sample.columns[self.target], self.decimal, list_missing(self.settings)
        )
        if not len(values := np.unique(values[~np.isnan(values)])):
            raise InputError(f"{self.table.name}: the target {self.settings.target!r} has no values")
        most = min(_MOST_GUESSED_CLASSES, max(2, profile.present // _LEAST_ROWS_A_CLASS))
        return len(values) <= most and bool((values == np.rint(values)).all() and np.isfinite(values).all())

    def _holds_answers(self, at: int) -> bool:
        """Whether one of several targets says yes or no."""
        answers = read_answers(self.table.sample.columns[at], list_missing(self.settings))
        is_answer = self._target_roles[at] != "number" and not np.isinf(answers).any()
        if not (is_answer or self._target_roles[at] == "number" or self.profiles[at].is_mostly_numeric):
            raise InputError(
                f"{self.table.name}: the target {self.table.names[at]!r} holds classes, but several targets "
                "must all be numbers, or all be yes or no; train a separate model for this target"
            )
        return is_answer

    def find_hashed(self, most_categories: int) -> list[int]:
        """The categories that have too many values to list, as far as the sample shows."""
        return [at for at in self.find("category") if self.profiles[at].distinct > most_categories]

    @property
    def _is_list_of_texts(self) -> bool:
        inputs = [(self.table.names[at], self.roles[at]) for at in self.inputs]
        return self.table.parts[0].format == "frame" and inputs == [("text", "text")]

    def _describe_text(self, at: int) -> TermsColumn:
        """Runs of letters multiply the work, and a long text has enough words without them."""
        asked, is_short = self.settings.letter_ngrams, self.profiles[at].words <= _MOST_WORDS_OF_SHORT_TEXT
        return TermsColumn(
            name=self.table.names[at],
            ngrams=self.settings.ngrams,
            letter_ngrams=_LETTER_NGRAMS * is_short if asked is None else asked,
            fold_case=not self.settings.match_case,
        )

    def describe_keys(self, position: int) -> dict[str, Any]:
        """The fields of a `KeyedColumn`. Several words for a missing value stay apart."""
        profile, match_case = self.profiles[position], self.settings.match_case
        if match_case is None:
            match_case = self.roles.get(position) == "category" and any(map(are_codes, profile.case_clashes))
        words = profile.missing_words if len(profile.missing_words) > 1 or self.settings.missing == () else ()
        return {
            "fold_case": not match_case,
            "missing": tuple(each for each in MISSING if each not in words or not each),
        }

    @cached_property
    def unfitted(self) -> Columns:
        """Columns that read every cell as itself: numbers unscaled, and words hashed with room to spare."""
        names, columns = self.table.names, list[Column]()
        for at in self.inputs:
            match self.roles[at]:
                case "number":
                    currency = "" if at in self._asked else self.profiles[at].currencies
                    columns.append(NumberColumn(name=names[at], center=0, scale=1, currency=currency))
                case "date":
                    century = fit_century(self.table.sample.columns[at])
                    columns.append(
                        DateColumn(name=names[at], center=0, scale=1, reads_zone_names=True, **century)
                    )
                case "category":
                    columns.append(
                        HashedColumn(
                            name=names[at], buckets=MOST_BUCKETS, hash="fnv", **self.describe_keys(at)
                        )
                    )
                case _:
                    columns.append(self._describe_text(at))
        return Columns(
            columns=tuple(columns),
            names=names,
            ids=tuple(names[at] for at in self.find("id")),
            weight=next((names[at] for at in self.find("weight")), None),
            decimal=self.decimal,
            day_first=self.day_first,
            lines=self.table.is_lines or self._is_list_of_texts,
            durations_in_seconds=True,
        )


def _find_target(
    table: Table, name: str | None, profiles: Sequence[Profile], asked: Mapping[int, Role]
) -> int:
    if name is None:
        roles = table.declared | dict(asked)
        possible = [
            at
            for at, each in enumerate(profiles)
            if each.present and roles.get(at, "number") in ("number", "category")
        ]
        usual = (table.find(each) for each in _USUAL_TARGETS)
        return next((at for at in usual if at is not None), max(possible, default=0))
    if table.find(name) is None and name.isdecimal() and 0 < int(name) <= len(table.names):
        return int(name) - 1
    return table.position(name, " to be the target")
