"""What both parallel strategies add to a plan: stages that talk to the other ranks."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, assert_never

import numpy as np

from ranvier.cluster.codec import Array, BufferPool, Codec
from ranvier.cluster.exchanges import Term, all_reduce, unite
from ranvier.cluster.profiler import Phase, Stopwatch
from ranvier.cluster.ranks import Ranks
from ranvier.errors import InputError
from ranvier.plan import operations as ops
from ranvier.plan.operands import (
    FIRST_PLANNED_SETTING,
    GradientOf,
    Operand,
    Parameter,
    RowsOf,
    Setting,
    Value,
)

Arrays = Mapping[Operand, Array]
Function = Callable[[np.ndarray, Arrays], None]

# A smaller gradient waits for the next, since a stage within the backward pass takes its data out of cache.
BUCKET_FLOATS = 2**17


@dataclass(frozen=True)
class Team:
    """`is_mixed` if the ranks' processors add up a row in different orders."""

    ranks: Ranks
    codec: Codec
    stopwatch: Stopwatch
    is_mixed: bool


class Rewrite:
    """A plan under revision. `counts` tells from a step's settings whether this rank adds to its sums."""

    def __init__(self, plan: ops.Plan, team: Team) -> None:
        self.plan, self.team = plan, team
        self.operations, self._settings = list(plan.operations), list(plan.settings)

    def finished(self, **changes: Any) -> ops.Plan:
        return replace(
            self.plan, operations=tuple(self.operations), settings=tuple(self._settings), **changes
        )

    def setting(self, setting: Setting) -> int:
        self._settings.append(setting)
        return FIRST_PLANNED_SETTING + len(self._settings) - 1

    def replace_each(self, replacements: Callable[[ops.Operation], Iterable[ops.Operation]]) -> None:
        self.operations = [new for old in self.operations for new in replacements(old)]

    def stage(
        self, name: str, function: Function, then: Phase | None = None, **details: Any
    ) -> ops.HostStage:
        """A host stage whose time is counted as waiting."""
        stopwatch, codec = self.team.stopwatch, self.team.codec

        def timed(settings: np.ndarray, arrays: Arrays) -> None:
            before = stopwatch.switch("waiting")
            function(settings, arrays)
            codec.settle()
            stopwatch.switch(then or before)

        return ops.HostStage(name, timed, suits_gpu=True, on_device=True, **details)

    def combine_norms(
        self, is_own: Callable[[Value | GradientOf], bool], counts: Callable[[np.ndarray], bool]
    ) -> None:
        """The squares of the terms that are each rank's own are added up. The others' are the leader's."""

        def combined(op: ops.Operation) -> list[ops.Operation]:
            if not isinstance(op, ops.SumOfSquares) or not (self.team.is_mixed or any(map(is_own, op.terms))):
                return [op]
            common, own = op.setting, self.setting(lambda clock: 0.0)

            def add_up(settings: np.ndarray, arrays: Arrays) -> None:
                given = self.team.ranks.gather(
                    (float(settings[common]), float(settings[own]) * counts(settings))
                )
                settings[common] = given[0][0] + sum(part for _, part in given)

            sums = (
                ops.SumOfSquares(column, tuple(term for term in op.terms if is_own(term) == (column == own)))
                for column in (common, own)
            )
            return [
                *(each for each in sums if each.terms),
                self.stage("a norm", add_up, changes_settings=True),
            ]

        self.replace_each(combined)

    def refuse_drift(self, copied: Collection[Parameter]) -> None:
        """What follows the sum of the gradients must give the same bits on every rank."""
        for op in self.operations if self.team.is_mixed else []:
            if isinstance(op, ops.LimitNorms | ops.HostStage) and any(
                each in copied for each in _needed_by(op)
            ):
                raise InputError(
                    f"{op.name if isinstance(op, ops.HostStage) else '`max_norm`'} may round differently on "
                    "these machines' processors, and their copies of the weights would become different; use "
                    "machines with the same kind of processor"
                )

    def sum_gradients(
        self,
        bits: Mapping[Parameter, int],
        residuals: Mapping[Parameter, Array],
        counts: Callable[[np.ndarray], bool],
    ) -> None:
        """Each sum starts when the gradient is complete, and is waited for where it is first needed."""
        made_at = {each: at for at, op in enumerate(self.operations) for each in _made_by(op) if each in bits}
        last_makers = {each: self.operations[at] for each, at in made_at.items()}
        given, self.operations = _in_order_of_arrival(self.operations, made_at), []
        ready: list[Parameter] = []
        under_way: list[_Bucket] = []

        def send() -> None:
            under_way.append(bucket := _Bucket(self, {each: bits[each] for each in ready}, residuals, counts))
            self.operations.append(bucket.start)
            ready.clear()

        for op in given:
            needed = _needed_by(op)
            if any(each in needed for each in ready):
                send()
            for bucket in [each for each in under_way if any(name in needed for name in each.bits)]:
                self.operations.append(bucket.finish)
                under_way.remove(bucket)
            self.operations.append(op)
            ready += [each for each in _made_by(op) if last_makers.get(each) is op and last_makers.pop(each)]
            if ready and (not last_makers or sum(each.rows * each.units for each in ready) >= BUCKET_FLOATS):
                send()


class _Bucket:
    """Gradients that travel in the same messages."""

    def __init__(
        self,
        rewrite: Rewrite,
        bits: Mapping[Parameter, int],
        residuals: Mapping[Parameter, Array],
        counts: Callable[[np.ndarray], bool],
    ) -> None:
        self.bits, self._residuals, self._counts = bits, residuals, counts
        self._team, self._room = rewrite.team, BufferPool(rewrite.team.codec)
        self._lazy = [
            each.parameter for each in rewrite.plan.updates if each.catch_up and each.parameter in bits
        ]
        self._tables = {op.parameter for op in rewrite.plan.operations if isinstance(op, ops.TableGradient)}
        # Compact copies of some rows, each with the table that it goes back to.
        self._borrowed: list[tuple[Array, np.ndarray, Array]] = []
        self._wait: Callable[[], None]
        gradients = tuple(map(GradientOf, bits))
        reads = (*gradients, *(RowsOf(each) for each in self._lazy if each in residuals))
        self.start = rewrite.stage("sending gradients", self._start, reads=reads, writes=gradients)
        self.finish = rewrite.stage("receiving gradients", self._finish, "updates", writes=gradients)

    def _start(self, settings: np.ndarray, arrays: Arrays) -> None:
        ranks, codec, terms = self._team.ranks, self._team.codec, []
        for parameter, bits in self.bits.items():
            values, residual = arrays[GradientOf(parameter)], self._residuals.get(parameter)
            if not self._counts(settings):
                codec.clear(values)
            rows = arrays.get(RowsOf(parameter))
            if parameter in self._tables and parameter not in self._lazy:
                rows = unite(ranks, codec.rows_in_use(values), parameter.rows)
                values = self._borrow(values, rows)
            if rows is not None and residual is not None:
                residual = self._borrow(residual, rows)
            terms.append(Term(values, bits, residual))
        self._wait = ranks.start(all_reduce(ranks, self._room, terms), codec.works_in_background)

    def _borrow(self, table: Array, rows: np.ndarray) -> Array:
        compact = self._room(len(self._borrowed), (len(rows), table.shape[1]))
        self._team.codec.take_rows(compact, table, rows)
        self._borrowed.append((table, rows, compact))
        return compact

    def _finish(self, settings: np.ndarray, arrays: Arrays) -> None:
        self._wait()
        while self._borrowed:
            self._team.codec.put_rows(*self._borrowed.pop())


def _gradients_in(operands: Iterable[object]) -> list[Parameter]:
    return [each.parameter for each in operands if isinstance(each, GradientOf)]


def _made_by(op: ops.Operation) -> list[Parameter]:
    """The gradients to which an operation adds a sum over the batch's rows."""
    if isinstance(op, ops.Gradient):
        return [op.parameter]
    return _gradients_in(op.writes) if isinstance(op, ops.HostStage) and ops.values_read(op) else []


def _needed_by(op: ops.Operation) -> list[Parameter]:
    """The gradients that must be complete before an operation."""
    if isinstance(op, ops.RowWise | ops.LoadFeatures | ops.Noise | ops.RowDots | ops.RowSums | ops.Gradient):
        return []
    match op:
        case ops.Update() | ops.LimitNorms():
            return [op.parameter]
        case ops.SumOfSquares():
            return _gradients_in(op.terms)
        case ops.HostStage():
            return [] if ops.values_read(op) else _gradients_in(op.operands)
        case ops.Broadcast() | ops.Matmul() | ops.SparseMatmul() | ops.InputGradient():
            return []
        case _:
            assert_never(op)


def _in_order_of_arrival(
    operations: list[ops.Operation], made_at: Mapping[Parameter, int]
) -> list[ops.Operation]:
    """The last layers are updated while the first one's gradient is still on its way."""
    ordered: list[ops.Operation] = []
    for are_steps, run in groupby(operations, lambda op: isinstance(op, ops.Update | ops.LimitNorms)):
        arrivals = [(made_at.get(_needed_by(op)[0], -1) if are_steps else 0, op) for op in run]
        ordered += [op for _, op in sorted(arrivals, key=lambda pair: pair[0])]
    return ordered
