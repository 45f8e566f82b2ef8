"""Words as categories and as classes: which cells are the same value."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import cached_property

import numpy as np

from ranvier.data.preprocessor import MISSING, KeyedColumn
from ranvier.readers.columns import Column, factorize
from ranvier.readers.spellings import TRUTHS, Cell, make_key, parse_date, parse_number
from ranvier.recipe import TableInput

UNSEEN, ABSENT = -1, -2
WHOLE_WITH_A_COMMA = re.compile(r"(-?[0-9]{1,18}),00?")  # three zeros may be thousands
_ANSWERS = ("yes", "no", "y", "n", *TRUTHS)


def list_missing(settings: TableInput) -> frozenset[str]:
    """The keys that the user has named as missing."""
    return frozenset(make_key(word.strip()) for word in settings.missing or ())


def read_key(cell: Cell, column: KeyedColumn, missing: Collection[str]) -> str:
    folded = make_key(cell)
    if folded in column.missing or folded in missing:
        return ""
    return folded if column.fold_case else make_key(cell, fold_case=False)


class Lookup:
    """Numbers each of `values`, and the other spellings that can mean only one of them."""

    def __init__(
        self, values: Sequence[str], *, fold_case: bool, missing: Collection[str], absent: int | None = None
    ) -> None:
        """A `missing` cell that is none of the values gets the number `absent`, or else the empty one's."""
        self._fold_case, self._missing = fold_case, missing
        self._numbers = {make_key(value, fold_case): number for number, value in enumerate(values)}
        self._absent = self._numbers.get("", UNSEEN) if absent is None else absent

    def read(self, column: Column) -> np.ndarray:
        cells, codes = factorize(column)
        return np.array([self.find(cell) for cell in cells], np.int32)[codes]

    def find(self, cell: Cell) -> int:
        if (key := make_key(cell, self._fold_case)) in self._numbers:
            return self._numbers[key]
        if make_key(cell) in self._missing:
            return self._absent
        return self._by_meaning.get(_interpret(key), UNSEEN)

    @cached_property
    def _by_meaning(self) -> dict[Hashable, int]:
        numbers: dict[Hashable, int] = {}
        for key, number in self._numbers.items():
            meaning = _interpret(key)
            numbers[meaning] = UNSEEN if meaning in numbers else number
        return numbers


def read_answers(column: Column, missing: Collection[str]) -> np.ndarray:
    """1 for yes or true, 0 for no or false, NaN for a missing cell, and infinity for any other."""
    lookup = Lookup(
        ("0", "1", "no", "yes", "n", "y"), fold_case=True, missing={*MISSING, *missing}, absent=ABSENT
    )
    numbers = lookup.read(column)
    return np.where(numbers == ABSENT, np.nan, np.where(numbers == UNSEEN, np.inf, numbers % 2))


def _interpret(key: str) -> Hashable:
    """The same for 01234 and 1234, true and 1, or a date with and without its midnight."""
    if key.lower() in TRUTHS:
        return TRUTHS[key.lower()]
    if key.removeprefix("-").isdecimal() and len(key) < 100:
        return int(key)
    if whole := WHOLE_WITH_A_COMMA.fullmatch(key):
        return int(whole[1])
    if key[-1:].isdecimal() and key[0] in "-.0123456789" and (number := parse_number(key, ".")) is not None:
        is_exact = number.is_integer() or abs(number) > 1e30
        return number if is_exact else float(np.float32(number))  # a frame may hold 0.1 in either width
    return date if (date := parse_date(key)) and not date.mark else key


def find_case_clashes(spellings: Iterable[str]) -> list[list[str]]:
    """The groups of spellings that differ only in case."""
    groups = defaultdict(set)
    for spelling in spellings:
        groups[make_key(spelling)].add(spelling)
    return [sorted(group) for group in groups.values() if len(group) > 1]


def are_answers(clash: Sequence[str]) -> bool:
    return clash[0].lower() in _ANSWERS


def are_codes(clash: Sequence[str]) -> bool:
    """Whether these are codes in which case matters, such as mW and MW. In ordinary words it does not."""
    is_short = sum(map(str.isalpha, clash[0])) <= 2
    is_mixed = any(
        each not in (each.lower(), each.upper(), each.title(), each.capitalize()) for each in clash
    )
    return (is_short or is_mixed) and not are_answers(clash)
