"""The calls that add up the terms of a parameter's gradient and then update the parameter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from ranvier.backends.cpu.calls import (
    Argument,
    Array,
    Buffer,
    Call,
    Extent,
    Split,
    integers,
    reads,
    reads_all,
    rule_operands,
    writes,
    writes_all,
)
from ranvier.backends.cpu.delay import Delay
from ranvier.backends.cpu.formulas import Formula
from ranvier.backends.cpu.kernels import elementwise, exchange, norms, sparse_int16
from ranvier.backends.cpu.kernels.simd import TILE
from ranvier.backends.cpu.memory import TiledTensor, aligned_zeros
from ranvier.backends.cpu.rules import rule_address
from ranvier.backends.cpu.sparse import FeatureLists
from ranvier.backends.cpu.touched_rows import TouchedRows
from ranvier.plan.operands import Parameter
from ranvier.plan.operations import Factors, Update
from ranvier.plan.rules import Number, Rule

PARAMETER_BLOCK_ROWS = TILE
_SUM = Rule(lambda left, right: (left + right,), arrays=2)


class Calls(list[Call | Formula]):
    """A step's calls so far."""

    def __init__(self) -> None:
        self.settings = Array()  # stands for the step's settings, which some calls change

    def apply(
        self,
        rule: Rule,
        settings: Sequence[int],
        given: list[Buffer],
        results: list[Buffer],
    ) -> None:
        """Append a call that applies a rule to a parameter's tensors."""
        operands = rule_operands(given, results)
        arguments: list[Argument] = [rule_address(rule.trace), operands, len(given), integers(*settings)]
        first, in_place = results[0], len(results) == 1
        also = [reads_all(self.settings)] if settings else []
        self.append(
            Call(
                elementwise.apply_rule,
                arguments,
                first.extent,
                first.tiles,
                Split.COLUMNS,
                in_place=in_place,
                also=also,
            )
        )


@dataclass(frozen=True)
class _Parts:
    """A gradient term that is accumulated block by block, with one sum for each part of the batch."""

    sums: Buffer


@dataclass(frozen=True)
class _Factored:
    """A gradient term that is computed as `left.T @ right` just before it is needed."""

    kernel: Callable[..., int]
    left: Buffer
    right: Buffer


class ParameterCalls:
    def __init__(
        self,
        calls: Calls,
        parameter: Parameter,
        update: Update | None,
        tensors: Mapping[str, TiledTensor],
        delay: Delay | None,
    ) -> None:
        self._calls, self._parameter, self._update, self._delay = calls, parameter, update, delay
        self.tensor = tensors[parameter.name]
        extent = Extent.fixed(self.tensor.rows, PARAMETER_BLOCK_ROWS)
        names = parameter.name, *(update.moments if update else ())
        self._state = [
            Buffer(extent, self.tensor.width, tensors[name].storage, self.tensor.group_step) for name in names
        ]
        self.stored = self.used = self._state[0]
        self._terms: list[_Parts | _Factored | Buffer | Array] = []
        self.lists: FeatureLists
        self._touched: TouchedRows | None = None

    def compact_copy(
        self, lists: FeatureLists, seen: Mapping[str, np.ndarray], int16_scale: float | None
    ) -> None:
        """Copy the table rows that the batch touches to `used`, with missed decay and virtual rows applied.

        The gradient and the update then cover only those rows.
        """
        catch_up = self._update.catch_up if self._update else None
        self.lists, self._touched = lists, TouchedRows(lists, self._parameter, catch_up)
        compact = Buffer(
            lists.real, self.stored.width, row_floats=sparse_int16.PAIRS if int16_scale else TILE
        )
        if catch_up:
            self._calls.append(self._touched.catch_up_call(seen[catch_up.seen]))
        if catch_up and catch_up.released:
            self._calls.append(self._touched.release_call(self._state))
        self._calls.append(self._touched.fetch_call(compact, self.stored, int16_scale))
        if (rule := self._parameter.transform and self._parameter.transform.rule) and not int16_scale:
            self._calls.apply(rule, (), [compact], [compact])
        self.used = compact

    def transform(self, shared: "ParameterCalls | None") -> None:
        """At the start of a step, make the tensor that a dense layer uses."""
        assert self._parameter.transform
        storage = aligned_zeros(self.tensor.storage.size).reshape(self.tensor.storage.shape)
        self.used = out = replace(self.stored, storage=storage)
        if shared:
            offsets = map(Array, self.tensor.find_offsets_in(shared.tensor))
            self._by_columns(
                elementwise.add_shared,
                out,
                writes(out),
                reads(self.stored),
                reads_all(shared.stored),
                *offsets,
            )
        if rule := self._parameter.transform.rule:
            self._calls.apply(rule, (), [out if shared else self.stored], [out])

    def add_summed_term(self) -> Buffer:
        self._terms.append(term := _Parts(self._room()))
        return term.sums

    def add_factored_term(self, kernel: Callable[..., int], left: Buffer, right: Buffer) -> None:
        self._terms.append(_Factored(kernel, left, right))

    def gradient(self) -> Buffer:
        if not self._terms:
            self._terms.append(zeros := self._room())
            self._by_columns(elementwise.clear, zeros, writes(zeros))
        total, *others = map(self._finish_gradient, self._terms)
        for term in others:
            self._calls.apply(_SUM, (), [total, term], [total])
        self._terms = [total]
        return total

    @cached_property
    def plain_gradient(self) -> Array:
        return Array(
            aligned_zeros(self._parameter.rows * self._parameter.units).reshape(self._parameter.shape)
        )

    def rows(self) -> np.ndarray:
        """Return the rows that the gradient covers. Valid only during a step."""
        return self.lists.rows_in(self._touched.slots) if self._touched else np.arange(self._parameter.rows)

    def send_gradient(self) -> None:
        """Move the gradient to `plain_gradient`, where it stays until it is needed."""
        if self._terms != [self.plain_gradient]:
            gradient = self.gradient()
            self._by_columns(
                exchange.store_plain,
                gradient,
                writes_all(self.plain_gradient),
                reads(gradient),
                *self._layout,
                exchange.ALWAYS,
            )
        self._terms = [self.plain_gradient]

    def step(self) -> None:
        assert self._update
        # A table's update reads the partial sums in place, which saves a pass over them.
        clears = bool(self._touched) and len(self._terms) == 1 and isinstance(self._terms[0], _Parts)
        gradient = self._finish_sums(cast(_Parts, self._terms[0])) if clears else self.gradient()
        factors = [self._factors(self._update.factors)] if self._update.factors else []
        arguments = [gradient, *self._state, *factors]
        rule, change = (
            (_as_change(self._update.rule), self._room()) if self._delay else (self._update.rule, None)
        )
        if self._touched:
            settings = reads_all(self._calls.settings)
            self._calls.append(
                self._touched.update_call(rule, self._update, arguments, change, clears, settings)
            )
        else:
            self._calls.apply(
                rule, self._update.settings, arguments, [change or self.stored, *self._state[1:]]
            )
        if self._delay and change:
            self._calls.append(self._delay.hold_back(self.stored, change, self._touched))

    def limit_norms(self, limit: int) -> None:
        stored = self.stored
        if self.tensor.transposed:
            self._calls.append(
                Call(norms.limit_rows, [writes_all(stored), limit], stored.extent, 1, Split.ROWS)
            )
        else:
            arguments: list[Argument] = [writes(stored), self.tensor.rows, limit]
            self._calls.append(
                Call(norms.limit_columns, arguments, Extent.fixed(1, 1), stored.tiles, Split.COLUMNS)
            )

    @property
    def _layout(self) -> tuple[Argument, ...]:
        """The layout arguments of the `exchange` kernels: row stride, column stride, group width, places."""
        strides = (1, self._parameter.units) if self.tensor.transposed else (self._parameter.units, 1)
        return *strides, self.tensor.group_width, None

    def _room(self) -> Buffer:
        extent = self._touched.slots if self._touched else self.stored.extent
        return Buffer(extent, self.stored.width, group_step=self.stored.group_step)

    def _finish_gradient(self, term: _Parts | _Factored | Buffer | Array) -> Buffer:
        if isinstance(term, Buffer):
            return term
        out = self._room()
        if isinstance(term, Array):
            self._by_columns(exchange.load_plain, out, writes(out), reads_all(term), *self._layout)
        elif isinstance(term, _Factored):
            self._by_columns(term.kernel, out, writes(out), reads_all(term.left), reads(term.right))
        else:
            self._by_columns(elementwise.drain_gradient, out, writes(out), writes(self._finish_sums(term)))
        return out

    def _finish_sums(self, term: _Parts) -> Buffer:
        if self._parameter.factorizer:
            self._calls.append(self.lists.virtual_gradient_call(term.sums, self._parameter))
        return term.sums

    def _factors(self, factors: Factors) -> Buffer:
        rows, columns = (
            (factors.columns, factors.rows) if self.tensor.transposed else (factors.rows, factors.columns)
        )
        out, width = self._room(), self.tensor.group_width
        padded = np.pad(columns.reshape(-1, width), [(0, 0), (0, -width % TILE)]).ravel()
        slots = reads_all(self._touched.rows) if self._touched else None
        self._by_columns(elementwise.fill_factors, out, writes(out), Array(rows), Array(padded), slots)
        return out

    def _by_columns(self, kernel: Callable[..., int], over: Buffer, *arguments: Argument) -> None:
        self._calls.append(Call(kernel, list(arguments), over.extent, over.tiles, Split.COLUMNS))


def _as_change(update: Rule) -> Rule:
    """Wrap an update rule so that it returns the change in the weights instead of the new weights."""

    def change(gradient: Number, weights: Number, *others: Number) -> tuple[Number, ...]:
        new, *moments = update.function(gradient, weights, *others)
        return new - weights, *moments

    return Rule(change, update.arrays, update.settings)
