"""Fits scales and categories to a table's training rows."""

import math
from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import structs

from ranvier.data.holdout import HeldOut
from ranvier.data.preprocessor import (
    PERIODS,
    CategoryColumn,
    Column,
    Columns,
    DateColumn,
    HashedColumn,
    NumberColumn,
    Preprocessor,
    TermsColumn,
)
from ranvier.errors import InputError
from ranvier.preprocessing.columns.keys import (
    list_missing,
    read_key,
)
from ranvier.preprocessing.columns.schema import Schema
from ranvier.preprocessing.columns.statistics import MOST_PLAIN_VALUES
from ranvier.preprocessing.columns.transform import Transform
from ranvier.readers.columns import count_cells
from ranvier.readers.spellings import Cell
from ranvier.readers.table import Block
from ranvier.recipe import DenseInput, Recipe, TableInput

_BUCKETS_A_VALUE = 4
_LEAST_SPREAD = 1e-30
_ROOM_FOR_RARE_VALUES = 4
# From a rare value's own feature the network could learn the sum of its targets. With the statistics of the
# other folds, that gives away the target of a held-out row.
_LEAST_ROWS_OF_A_FEATURE = 8


class Fitter:
    def __init__(self, schema: Schema, held_out: HeldOut | None, recipe: Recipe) -> None:
        assert isinstance(recipe.input, TableInput)
        self._settings, self._is_dense = recipe.input, isinstance(recipe.network_input, DenseInput)
        self._schema, self._table, self._held_out = schema, schema.table, held_out
        self._unfitted = dict(zip(schema.inputs, schema.unfitted.columns, strict=True))
        self._sample = schema.table.sample
        if held_out:
            rows = np.asarray(self._sample.rows)
            sides = [
                held_out(span)[rows[(rows >= span.start) & (rows < span.stop)] - span.start]
                for span in self._table.spans
            ]
            self._sample = self._sample.take(np.flatnonzero(~np.concatenate(sides)))
        self._categories = self._list_values()

    def _list_values(self) -> dict[int, Counter[str]]:
        """The training rows' categories, unless they are too many."""
        schema = self._schema
        most, missing = self._settings.max_categories, list_missing(schema.settings)
        hashed = schema.find_hashed(most)
        keys = {at: Counter[str]() for at in schema.find("category") if at not in hashed}
        positions, room = list(keys), most * (_ROOM_FOR_RARE_VALUES if self._is_dense else 1) + 1

        def count_block(block: Block) -> list[dict[Cell, int]]:
            training = ~self._held_out(block.rows) if self._held_out else np.ones(len(block.rows), bool)
            return [count_cells(block.columns[at].filter(training)) for at in positions]

        for cells in self._table.map_blocks(count_block) if keys else ():
            for at, own in zip(positions, cells, strict=True):
                column = self._unfitted[at]
                assert isinstance(column, HashedColumn)
                for cell, count in own.items() if len(keys[at]) <= room else ():
                    keys[at][read_key(cell, column, missing)] += count
        return {at: own for at, own in keys.items() if self._is_dense or len(own.keys() - {""}) <= most}

    def _order_values(self, counts: Counter[str]) -> tuple[tuple[str, ...], int | None]:
        """The values, and how many have a feature of their own. If not all do, the commonest come first."""
        most, one_hot = self._settings.max_categories + ("" in counts), self._settings.max_one_hot
        if self._settings.target_statistics and len(counts) > MOST_PLAIN_VALUES:
            common = sum(count >= _LEAST_ROWS_OF_A_FEATURE for count in counts.values())
            one_hot = max(min(common, one_hot or common), 1)
        if len(counts) <= min(most, one_hot or most):
            return tuple(sorted(counts)), one_hot
        return tuple(sorted(sorted(counts), key=lambda value: -counts[value])[:most]), one_hot

    @property
    def hashed(self) -> list[int]:
        return [at for at in self._schema.find("category") if at not in self._categories]

    def read_targets(self) -> list[np.ndarray]:
        """The numbers that the training rows have in each target."""
        targets = [self._transform.read_number(self._sample, at) for at in self._schema.targets]
        for at, values in zip(self._schema.targets, targets, strict=True):
            if np.isnan(values).all():
                raise InputError(
                    f"{self._table.name}: none of the training rows has a value for the target "
                    f"{self._table.names[at]!r}"
                )
        return [values[~np.isnan(values)] for values in targets]

    @cached_property
    def _transform(self) -> Transform:
        return Transform(
            self._table, self._schema.settings, Preprocessor(inputs=self._schema.unfitted), labelled=False
        )

    def fit_columns(self) -> Columns:
        """Fit everything except the texts' vocabularies and the statistics, which need the rows' cells."""
        settings = self._settings
        buckets, columns = self._share_buckets(settings), list[Column]()
        for at, column in self._unfitted.items():
            match column:
                case NumberColumn():
                    column = structs.replace(
                        column, **_measure(self._transform.read_number(self._sample, at), settings.bins)
                    )
                case DateColumn():
                    days = self._transform.read_days(self._sample, at)
                    column = structs.replace(
                        column, **_measure(days, settings.bins), periods=_find_periods(days)
                    )
                case HashedColumn() if at in self._categories:
                    values, one_hot = self._order_values(self._categories[at])
                    keys = self._schema.describe_keys(at)
                    column = CategoryColumn(name=column.name, values=values, one_hot=one_hot, **keys)
                case HashedColumn():
                    trims_zeros = self._schema.profiles[at].are_zeros_padding
                    column = structs.replace(column, buckets=buckets[at], trims_zeros=trims_zeros)
                case TermsColumn() if self._is_dense:
                    column = structs.replace(column, one_hot=settings.max_one_hot or settings.max_categories)
            columns.append(column)
        return structs.replace(self._schema.unfitted, columns=tuple(columns))

    def _share_buckets(self, settings: TableInput) -> dict[int, int]:
        """Columns with few values get all that they need, and the others share the rest evenly."""
        wanted, growth = {}, self._table.rows / len(self._table.sample.rows)
        for at in self.hashed:
            profile = self._schema.profiles[at]
            # Each value that the sample has once stands for those that it missed.
            values = profile.repeated + (profile.distinct - profile.repeated) * math.sqrt(growth)
            wanted[at] = math.ceil(_BUCKETS_A_VALUE * values)
        sharing = len(wanted) + len(self._schema.find("text"))
        given: dict[int, int] = {}
        for at in sorted(wanted, key=wanted.__getitem__):
            share = (settings.max_hashed - sum(given.values())) // (sharing - len(given))
            given[at] = max(1, min(max(wanted[at], settings.max_categories), share))
        return given


def _measure(values: np.ndarray, bins: int) -> dict[str, Any]:
    """The median and the interquartile range, or half of the whole range if most values are equal."""
    present = np.sort(values[~np.isnan(values)])
    if not len(present):
        return {"center": 0.0, "scale": 0.0, "flag_missing": True}
    places = np.linspace(0, len(present) - 1, 5)
    least, lower, median, upper, most = np.interp(places, np.arange(len(present)), present).tolist()
    spread = next((each for each in (upper - lower, (most - least) / 2) if each > _LEAST_SPREAD), math.inf)
    knots = present[np.rint(np.linspace(0, len(present) - 1, bins + 1)).astype(np.intp)]
    knots = knots[np.diff(knots, prepend=-np.inf) > _LEAST_SPREAD]
    return {
        "center": median,
        "scale": 1 / spread,
        "knots": tuple(knots.tolist()) if len(knots) > 2 else (),
        "ramp_height": min(2 / math.sqrt(max(len(knots) - 1, 1)), 1),  # many ramps weigh no more than four
        "flag_missing": len(present) < len(values),
    }


def _find_periods(days: np.ndarray) -> tuple[float, ...]:
    """The cycles that the dates go through more than once, and do not always meet at the same point."""
    days = days[~np.isnan(days)]
    return tuple(
        float(period)
        for period in PERIODS.values()
        if len(days) and np.ptp(days) > period and np.ptp(days % period)
    )
