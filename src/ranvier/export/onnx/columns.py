"""A table's preprocessing, by the formulas in `data.preprocessor`. Each column is an input of its own."""

import re
import unicodedata
from collections.abc import Iterator
from functools import partial, reduce

import numpy as np

from ranvier.data.preprocessor import CLIP, CategoryColumn, Column, Columns, DateColumn, NumberColumn
from ranvier.export.onnx.graph import Graph, integers, no_form
from ranvier.plan.rules import Number
from ranvier.preprocessing.columns.keys import Lookup, list_missing
from ranvier.preprocessing.columns.numbers import list_numbers
from ranvier.recipe import TableInput

_MOST_PATTERN_LETTERS = 4000  # a longer pattern exhausts the memory of ONNX Runtime's matcher
_INPUTS = {
    NumberColumn: (np.float64, "A number as in training, or a duration in seconds. NaN is missing."),
    DateColumn: (np.float64, "Days since 1970-01-01 00:00 UTC. NaN is missing."),
    CategoryColumn: (str, "A category as it is written. The empty string is missing."),
}


def features_of(graph: Graph, table: Columns, settings: TableInput) -> str:
    """float32 (samples, width)."""
    parts: list[str] = []
    absent = sorted(list_numbers(list_missing(settings), table.decimal))  # such as -999
    for column in table.columns:
        if not isinstance(column, NumberColumn | DateColumn | CategoryColumn):
            raise no_form(
                f"the hashing of the column {column.name!r}",
                "train with that column's role set to ignore, or predict with Ranvier",
            )
        dtype, meaning = _INPUTS[type(column)]
        cells = graph.add("Unsqueeze", graph.input(column.name, dtype, doc=meaning), integers(1))
        if isinstance(column, CategoryColumn):
            own = _look_up(graph, column, cells, [*column.missing, *sorted(list_missing(settings))])
        else:
            own = _measure(graph, column, cells, absent if isinstance(column, NumberColumn) else [])
        parts += (graph.cast(each, np.float32) for each in own)
    return graph.add("Concat", *parts, axis=1)


def name_unit(column: Column) -> str:
    """The column's unit, if the training data showed one."""
    if isinstance(column, DateColumn):
        return "days since 1970-01-01 00:00 UTC"
    return column.currency if isinstance(column, NumberColumn) else ""


def _look_up(graph: Graph, column: CategoryColumn, cells: str, missing: list[str]) -> list[str]:
    """Each pattern finds one bit of the value's number, so thousands of values need few.

    The numbers begin at 1. ONNX cannot trim text, so the patterns allow for spaces.
    """
    patterns, bits = list(_make_patterns(column, missing)), []
    for bit in range(len(patterns).bit_length()):
        chosen = np.array([each for number, each in enumerate(patterns, 1) if number >> bit & 1], object)
        parts = np.array_split(chosen, min(1 + sum(map(len, chosen)) // _MOST_PATTERN_LETTERS, len(chosen)))
        matches = (
            graph.add("RegexFullMatch", cells, pattern=rf"\p{{Zs}}*(?:{'|'.join(each)})\p{{Zs}}*")
            for each in parts
        )
        found = reduce(partial(graph.add, "Or"), matches)
        bits.append(graph.add("Mul", graph.cast(found, np.int64), integers(1 << bit)))
    numbers = reduce(partial(graph.add, "Add"), bits)
    features = [graph.add("Equal", numbers, np.arange(1, column.one_hot_width + 1, dtype=np.int64))]
    if column.statistics:
        table = np.pad(
            np.array(column.statistics, np.float32).T, [(1, 2 ** len(bits) - 1 - len(patterns)), (0, 0)]
        )
        features.append(graph.add("Gather", table, graph.add("Squeeze", numbers, integers(1))))
    return features


def _make_patterns(column: CategoryColumn, missing: list[str]) -> Iterator[str]:
    """One for each value. ONNX's change of case needs a locale, so a pattern allows for case itself."""
    lookup = Lookup(column.values, fold_case=column.fold_case, missing=missing)
    for number, value in enumerate(column.values):
        truths = [word for word in ("true", "false", "1", "0") if lookup.find(word) == number]
        words = [value, *truths] if value else [each for each in missing if lookup.find(each) == number]
        choices = [re.escape(unicodedata.normalize(form, word)) for word in words for form in ("NFC", "NFD")]
        for word in filter(re.compile("-?[0-9]{1,30}").fullmatch, words):
            is_alone = value and lookup.find(re.sub("(?=[0-9])", "0" * 40, word, count=1)) == number
            choices.append((re.sub("^(-?)0*(?=.)", r"\g<1>0*", word) if is_alone else word) + r"(?:\.0+)?")
        flags = "i" * (column.fold_case or not value)
        yield f"(?{flags}:{'|'.join(dict.fromkeys(choices))})"


def _measure(graph: Graph, column: NumberColumn | DateColumn, cells: str, absent: list[float]) -> list[str]:
    """A number column's features, computed in float64 so that a large center loses no precision."""

    def squash(value: Number) -> Number:
        z = (value - column.center) * column.scale
        return z / np.sqrt(1 + (z / CLIP) * (z / CLIP))

    def between(value: Number, low: Number, high: Number) -> Number:
        return column.ramp_height * (np.clip((value - low) / (high - low), 0, 1) - 0.5)

    missing = graph.add("IsNaN", cells)
    for number in absent:
        missing = graph.add("Or", missing, graph.add("Equal", cells, np.array(number, np.float64)))
    values = graph.add("Where", missing, np.array(column.center, np.float64), cells)
    parts = [graph.map(squash, values, dtype=np.float64)]
    if len(knots := np.array(column.knots, np.float64)) > 1:
        parts.append(graph.map(between, values, knots[:-1], knots[1:], dtype=np.float64))
    if column.flag_missing:
        parts.append(missing)
    for period in column.periods if isinstance(column, DateColumn) else ():
        within = graph.add("Mod", values, np.array(period, np.float64), fmod=1)
        angles = graph.cast(graph.add("Mul", within, np.array(2 * np.pi / period)), np.float32)
        zero = np.array(0, np.float32)
        parts += (graph.add("Where", missing, zero, graph.add(wave, angles)) for wave in ("Sin", "Cos"))
    return parts
