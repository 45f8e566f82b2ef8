"""Lists the classes or the labels in a table's target."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

from ranvier.data.preprocessor import MISSING, Classes, Label
from ranvier.errors import InputError, spell_option, spell_setting
from ranvier.preprocessing.columns.keys import (
    WHOLE_WITH_A_COMMA,
    are_answers,
    are_codes,
    find_case_clashes,
    list_missing,
)
from ranvier.preprocessing.columns.label_lists import split_labels
from ranvier.preprocessing.columns.schema import Schema
from ranvier.readers.columns import count_cells
from ranvier.readers.spellings import Cell, is_number, make_key, spell_cell

MAX_CLASSES = 2**20
# As programs write a missing label. "None", "-" and "Na" may be answers.
_NO_CLASS = ("NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NULL", "null", "?")


class Labels:
    """The target is read when something is first asked of it."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._table = schema, schema.table

    @cached_property
    def _counted(self) -> tuple[Counter[Cell], int]:
        """How many rows have each label as it is written, and the most labels that a row has."""
        schema, counts, longest = self._schema, Counter[Cell](), 1
        for cells in self._table.map_blocks(lambda block: count_cells(block.columns[schema.target])):
            if len(counts) > 2 * MAX_CLASSES:
                break
            if not (schema.has_label_lists or self._table.is_lines):
                counts.update(cells)
                continue
            for cell, count in cells.items():
                if self._table.is_lines:
                    labels = spell_cell(cell).split()
                else:
                    labels = (
                        []
                        if make_key(cell) in MISSING
                        else split_labels(cell, schema.settings.label_separator)
                    )
                longest = max(longest, len(labels))
                for label in set(labels):
                    counts[label] += count
        return counts, longest

    @property
    def are_several(self) -> bool:
        if self._schema.has_label_lists or len(self._schema.targets) > 1:
            return self._schema.has_classes
        return self._table.is_lines and self._counted[1] > 1

    @property
    def classes(self) -> Classes:
        if len(self._schema.targets) > 1:
            return Classes(labels=self._schema.settings.targets, several=True)
        return Classes(labels=tuple(self._sizes), several=self.are_several)

    def order_by_frequency(self) -> Classes:
        return Classes(
            labels=tuple(label for label, _ in self._sizes.most_common()), several=self.are_several
        )

    @cached_property
    def _sizes(self) -> Counter[Label]:
        """About how many rows each class has, in the order of the classes."""
        schema, counts = self._schema, Counter[str]()
        for label, count in self._counted[0].items():
            key = make_key(label, fold_case=False)
            whole = WHOLE_WITH_A_COMMA.fullmatch(key) if schema.decimal == "," else None
            counts[whole[1] if whole else key] += count
        counts = Counter({label: counts[label] for label in self._drop_missing(list(counts))})
        fold_case = self._folds_case(list(counts))
        # Each class is known by its commonest spelling.
        spellings = {
            make_key(label, fold_case): label
            for label in sorted(sorted(counts, reverse=True), key=counts.__getitem__)
        }
        if not 2 <= len(spellings) <= MAX_CLASSES:
            found = f"over {MAX_CLASSES:,}" if len(spellings) > 2 else len(spellings)
            raise InputError(
                f"{self._table.name}: the target {schema.settings.target!r} has {found} different value(s), "
                f"but a classifier needs 2 to {MAX_CLASSES:,}; choose another {spell_option('target')}"
            )
        return Counter({label: counts[str(label)] for label in _type_labels(spellings)})

    def _drop_missing(self, labels: Sequence[str]) -> list[str]:
        settings, missing = self._schema.settings, {"", *list_missing(self._schema.settings)}
        labels = [label for label in labels if make_key(label) not in missing]
        are_listed = self._table.is_lines or self._schema.has_label_lists
        if settings.missing == () or are_listed or self._schema.target in self._table.declared:
            return labels
        others = [label for label in labels if label not in _NO_CLASS]
        if all(is_number(label) or label.lower() in MISSING for label in others):
            return [label for label in others if label.lower() not in MISSING]
        # Beside EU and APAC, NA is a code too.
        is_a_code = all(len(label) > 1 and label.isupper() and not are_answers([label]) for label in others)
        return others + ["NA"] * (is_a_code and "NA" in labels)

    def _folds_case(self, labels: Sequence[str]) -> bool:
        if (match_case := self._schema.settings.match_case) is not None:
            return not match_case
        clashes = [clash for clash in find_case_clashes(labels) if not are_answers(clash)]
        if clashes and not any(map(are_codes, clashes)):
            raise InputError(
                f"{self._table.name}: the target {self._schema.settings.target!r} has {clashes[0][0]!r} and "
                f"{clashes[0][1]!r}. Make them one class with {spell_setting('input.match_case', False)}, or "
                f"two classes with {spell_setting('input.match_case', True)}"
            )
        return not clashes


def _type_labels(spellings: Mapping[str, str]) -> list[Label]:
    """Sorted by their keys, and as numbers or truth values if that is how all would be written again."""
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", key, re.ASCII) for key in spellings):
        return [*sorted(map(int, spellings))]
    if sorted(spellings.values()) == ["False", "True"]:
        return [False, True]
    return [spellings[key] for key in sorted(spellings)]
