"""Merge layers, which select and combine columns."""

import operator
from functools import reduce
from typing import Annotated

import numpy as np
from msgspec import Meta

from ranvier.errors import InputError
from ranvier.plan.builder import Builder
from ranvier.plan.operands import Value
from ranvier.plan.operations import Piece
from ranvier.recipe.layers.base import BaseLayer, Inputs, dense_values, one_value, run_width, two_values
from ranvier.recipe.section import Units


class Slice(BaseLayer, frozen=True, kw_only=True, tag="slice"):
    """The columns from `start` up to, and not including, `stop`."""

    start: Annotated[int, Meta(ge=0)] = 0
    stop: Units

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        value = one_value(inputs)
        if not self.start < self.stop <= value.width:
            raise InputError(
                f"columns {self.start} to {self.stop} are not a valid range within the {value.width} columns "
                "of its input"
            )
        return builder.concat(Piece(value, self.start, self.stop - self.start))


class Concat(BaseLayer, frozen=True, kw_only=True, tag="concat"):
    """Joins its inputs side by side."""

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        return builder.concat(*dense_values(inputs))


class Add(BaseLayer, frozen=True, kw_only=True, tag="add"):
    """The sum of two inputs of the same width."""

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        return builder.map(operator.add, *two_values(inputs))


class Multiply(BaseLayer, frozen=True, kw_only=True, tag="multiply"):
    """The element-wise product of two inputs of the same width."""

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        return builder.map(operator.mul, *two_values(inputs))


class Pairwise(BaseLayer, frozen=True, kw_only=True, tag="pairwise"):
    """In each view, the first half of the columns times the second half."""

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        value = one_value(inputs)
        half = run_width(value, 2, "halves")
        starts = range(0, value.width, 2 * half)
        left, right = (
            builder.concat(*(Piece(value, start + shift, half) for start in starts), views=value.views)
            for shift in (0, half)
        )
        return builder.map(operator.mul, left, right)


class Maxout(BaseLayer, frozen=True, kw_only=True, tag="maxout"):
    """The largest of each group of `pieces` adjacent columns. In a tie, the first gets the gradient."""

    pieces: Annotated[int, Meta(ge=2, le=64)] = 2

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        value = one_value(inputs)
        width = value.views * run_width(value, self.pieces, "pieces")
        sorted_by_piece = builder.transpose(value, self.pieces)
        pieces = [
            builder.concat(Piece(sorted_by_piece, start, width), views=value.views)
            for start in range(0, value.width, width)
        ]
        # In a tie, `maximum` passes the gradient to its second operand.
        return reduce(lambda leader, piece: builder.map(np.maximum, piece, leader), pieces)
