"""Every rank takes the whole batch, and holds some columns of each layer with their optimiser state."""

from collections.abc import Mapping
from dataclasses import replace
from typing import assert_never

import numpy as np

from ranvier.backends.engine import Hardware, Predictor
from ranvier.backends.executor import Tensors
from ranvier.cluster.codec import BufferPool
from ranvier.cluster.exchanges import Term, all_gather, all_reduce, share_of
from ranvier.cluster.rewrite import Arrays, Rewrite, Team
from ranvier.cluster.strategy import Strategy
from ranvier.cluster.tensors import Tensor
from ranvier.plan import operations as ops
from ranvier.plan.grouping import ungroup
from ranvier.plan.initial import SomeColumns
from ranvier.plan.operands import GradientOf, Parameter, RowsOf, Value
from ranvier.plan.samples import Samples
from ranvier.recipe import Cluster

# A dense layer of no more units is as cheap to compute everywhere as to exchange.
NARROW_UNITS = 16


class ModelParallel(Strategy):
    """The training `plan` decides which parameters are split, for prediction too."""

    def __init__(self, team: Team, settings: Cluster, plan: ops.Plan) -> None:
        super().__init__(team.ranks)
        self._team, self.stopwatch, self._settings = team, team.stopwatch, settings
        self.split = _splittable(plan, team.ranks.size)

    @property
    def of_models(self) -> Strategy:
        return self

    def part_of(self, plan: ops.Plan) -> ops.Plan:
        return _Splitting(plan, self._team, self._settings, self.split).part()

    def step(self, plan: ops.Plan) -> ops.Plan:
        rewrite = Rewrite(self.part_of(plan), self._team)
        copied = [each.parameter for each in plan.updates if each.parameter.name not in self.split]
        rewrite.refuse_drift(copied)
        rewrite.combine_norms(
            lambda term: isinstance(term, GradientOf) and term.parameter.name in self.split,
            lambda settings: True,
        )
        if self._team.is_mixed:
            rewrite.sum_gradients(dict.fromkeys(copied, 32), {}, lambda settings: self.ranks.rank == 0)
        return rewrite.finished()

    def predictor(self, plan: ops.Plan, weights: Mapping[str, np.ndarray], hardware: Hardware) -> Predictor:
        """Predictions travel in 32 bits, so that they are those of the saved model."""
        return _SplitPredictor(
            self, _Splitting(plan, self._team, Cluster(), self.split).part(), weights, hardware
        )

    def split_tensors(self, plan: ops.Plan) -> set[str]:
        return self.split.union(*(each.moments for each in plan.updates if each.parameter.name in self.split))

    def own(self, plan: ops.Plan, tensors: Mapping[str, Tensor]) -> Tensors:
        return super().own(
            plan, {name: each for name, each in tensors.items() if not name.endswith(".residual")}
        )


class _SplitPredictor(Predictor):
    def __init__(
        self, strategy: Strategy, plan: ops.Plan, weights: Mapping[str, np.ndarray], hardware: Hardware
    ) -> None:
        super().__init__(plan, weights, hardware)
        self._ranks = strategy.ranks

    def outputs(self, samples: Samples) -> np.ndarray:
        with self._ranks.together():
            return super().outputs(samples)


def _parameters_of(op: ops.Operation) -> set[Parameter]:
    """The parameters whose weights or gradient the operation uses."""
    operands = op.operands if isinstance(op, ops.HostStage) else ops.operands_read(op)
    owners = (each.parameter if isinstance(each, GradientOf | RowsOf) else each for each in operands)
    return {each for each in owners if isinstance(each, Parameter)}


def _splittable(plan: ops.Plan, ranks: int) -> set[str]:
    """A layer stays whole if it is narrow or has shared units, or if Python reads its tensors."""
    seen = {each for stage in plan.host_stages for each in _parameters_of(stage)}
    names = set()
    for op in plan.operations:
        if isinstance(op, ops.Matmul | ops.SparseMatmul):
            is_narrow = isinstance(op, ops.Matmul) and op.out.width <= NARROW_UNITS
            tensors = [op.weights, *filter(None, [op.bias])]
            if (
                op.weights.units >= ranks
                and not (is_narrow or op.weights.auxiliary or op.weights.shared)
                and seen.isdisjoint(tensors)
            ):
                names |= {each.name for each in tensors}
    return names


class _Splitting(Rewrite):
    def __init__(self, plan: ops.Plan, team: Team, settings: Cluster, split: set[str]) -> None:
        super().__init__(plan, team)
        self._bits_of, self._room = settings.bits_of, BufferPool(team.codec)
        self._own = {each: self._columns_of(each) for each in plan.parameters if each.name in split}
        self._slices: dict[tuple[Value, int], Value] = {}

    def part(self) -> ops.Plan:
        self.operations = list(ungroup(self.operations, self._own))  # a rank's columns cut across groups
        self.replace_each(self._on_own_columns)
        return self.finished(parameters=tuple(self._own.get(each, each) for each in self.plan.parameters))

    def _columns_of(self, whole: Parameter) -> Parameter:
        own = share_of(whole.units, self.team.ranks)
        shape = (*whole.shape[:-1], own.stop - own.start)
        return replace(whole, shape=shape, initial=SomeColumns(whole.initial, whole.units, own.start))

    def _on_own_columns(self, op: ops.Operation) -> list[ops.Operation]:
        own = self._own
        if isinstance(op, ops.RowWise) or own.keys().isdisjoint(_parameters_of(op)):
            return [op]
        match op:
            case ops.Matmul() | ops.SparseMatmul():
                views = op.out.width // op.weights.units
                part = Value(views * own[op.weights].units, views)
                matmul = replace(op, out=part, weights=own[op.weights], bias=op.bias and own[op.bias])
                return [matmul, self._gather_parts(op.out, part, op.weights)]
            case ops.InputGradient():
                (*slicing, out_grads), part = self._slice(op.out_grads, op.weights), Value(op.out.width)
                matmul_transposed = ops.InputGradient(part, out_grads, own[op.weights])
                return [*slicing, matmul_transposed, self._sum_parts(op.out, part, op.weights)]
            case ops.WeightGradient() | ops.TableGradient() | ops.BiasGradient():
                *slicing, out_grads = self._slice(op.out_grads, op.parameter)
                return [*slicing, replace(op, parameter=own[op.parameter], out_grads=out_grads)]
            case ops.SumOfSquares():
                terms = (
                    each if isinstance(each, Value) else GradientOf(own.get(each.parameter, each.parameter))
                    for each in op.terms
                )
                return [replace(op, terms=tuple(terms))]
            case ops.LimitNorms():
                return [replace(op, parameter=own[op.parameter])]
            case ops.Update():
                columns = share_of(op.parameter.units, self.team.ranks)
                factors = op.factors and replace(op.factors, columns=op.factors.columns[columns])
                return [replace(op, parameter=own[op.parameter], factors=factors)]
            case (
                ops.LoadFeatures()
                | ops.Noise()
                | ops.Broadcast()
                | ops.HostStage()
                | ops.RowDots()
                | ops.RowSums()
            ):
                return [op]  # `_splittable` leaves their tensors whole
            case _:
                assert_never(op)

    def _slice(self, out_grads: Value, whole: Parameter) -> list:
        """This rank's columns of each view, after the operation that takes them if none has yet."""
        if known := self._slices.get((out_grads, whole.units)):
            return [known]
        own, starts = share_of(whole.units, self.team.ranks), range(0, out_grads.width, whole.units)
        pieces = tuple(ops.Piece(out_grads, start + own.start, own.stop - own.start) for start in starts)
        out = self._slices[out_grads, whole.units] = Value(len(pieces) * pieces[0].width, len(pieces))
        return [ops.Concat(out, pieces), out]

    def _gather_parts(self, out: Value, part: Value, weights: Parameter) -> ops.HostStage:
        ranks, bits = self.team.ranks, self._bits_of(weights.layer)

        def join(settings: np.ndarray, arrays: Arrays) -> None:
            ranks.start(
                all_gather(ranks, self._room, bits, arrays[out].reshape(-1, weights.units), arrays[part])
            )()

        return self.stage("joining columns", join, reads=(part,), writes=(out,))

    def _sum_parts(self, out: Value, part: Value, weights: Parameter) -> ops.HostStage:
        ranks, bits = self.team.ranks, self._bits_of(weights.layer)

        def add_up(settings: np.ndarray, arrays: Arrays) -> None:
            self.team.codec.put_columns(arrays[out], 0, arrays[part])
            ranks.start(all_reduce(ranks, self._room, [Term(arrays[out], bits)]))()

        return self.stage("adding up gradients", add_up, reads=(part,), writes=(out,))
