"""Every rank holds the whole network, and takes some rows of each batch.

A rank that has no row of a short batch runs on the batch's first row, and adds nothing to any sum.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import assert_never

import numpy as np

from ranvier.backends.engine import Hardware, Learner, Predictor, batch_rows
from ranvier.backends.executor import Tensors
from ranvier.cluster.codec import Array
from ranvier.cluster.exchanges import share_of, unite
from ranvier.cluster.rewrite import Arrays, Rewrite, Team
from ranvier.cluster.sharding import find_places, own_rows
from ranvier.cluster.strategy import Strategy
from ranvier.cluster.tensors import Tensor
from ranvier.data.rows import slice_rows
from ranvier.plan import operations as ops
from ranvier.plan.operands import HostTensor, Operand, Parameter, Value
from ranvier.plan.samples import Order, Samples
from ranvier.recipe import Cluster

_RESIDUAL = ".residual"


class DataParallel(Strategy):
    """A checkpoint holds the residuals of all ranks side by side.

    They are dropped if the number of ranks changes.
    """

    splits_batch = True

    def __init__(self, team: Team, settings: Cluster) -> None:
        super().__init__(team.ranks)
        self.team, self.stopwatch, self._settings = team, team.stopwatch, settings
        self.residuals: dict[str, Array] = {}

    def step(self, plan: ops.Plan) -> ops.Plan:
        rewrite, ranks = Rewrite(plan, self.team), self.ranks
        first = rewrite.setting(lambda clock: find_places(np.asarray(clock.rows), ranks.rank, ranks.size)[0])
        count = rewrite.setting(lambda clock: find_places(np.asarray(clock.rows), ranks.rank, ranks.size)[1])
        bits = {each.parameter: self._settings.bits_of(each.parameter.layer) for each in plan.updates}

        def counts(settings: np.ndarray) -> bool:
            return bool(settings[count])

        rewrite.refuse_drift(bits)
        rewrite.replace_each(lambda op: [self._within_batch(op, first, count)])
        rewrite.combine_norms(lambda term: isinstance(term, Value), counts)
        rewrite.sum_gradients(bits, {each: self._residual(each) for each in bits if bits[each] == 8}, counts)
        rewrite.operations.insert(0, rewrite.stage("a step", lambda settings, arrays: None, "gradients"))
        rows = find_places(np.array(plan.batch_size), ranks.rank, ranks.size)[1]
        return rewrite.finished(batch_size=max(int(rows), 1), sharing=None)

    def learner(self, plan: ops.Plan, seed: int, hardware: Hardware) -> Learner:
        return _SharingLearner(self, plan, seed, hardware)

    def predictor(self, plan: ops.Plan, weights: Mapping[str, np.ndarray], hardware: Hardware) -> Predictor:
        return _SharingPredictor(self, plan, weights, hardware)

    def split_tensors(self, plan: ops.Plan) -> set[str]:
        return {each.name + _RESIDUAL for each in plan.parameters}

    def own(self, plan: ops.Plan, tensors: Mapping[str, Tensor]) -> Tensors:
        widths = {each.name + _RESIDUAL: self.ranks.size * each.units for each in plan.parameters}
        kept = {
            name: each
            for name, each in tensors.items()
            if name not in widths or each.shape[-1] == widths[name]
        }
        return super().own(plan, kept)

    def _residual(self, parameter: Parameter) -> Array:
        if (name := parameter.name + _RESIDUAL) not in self.residuals:
            self.residuals[name] = self.team.codec.zeros(parameter.shape)
        return self.residuals[name]

    def _within_batch(self, op: ops.Operation, first: int, count: int) -> ops.Operation:
        """The operation, told of the other ranks' rows where they matter to it."""
        if isinstance(op, ops.RowWise):
            return op
        match op:
            case ops.Noise():
                return replace(op, first_row=first)
            case ops.LoadFeatures():
                dropout = op.dropout and replace(op.dropout, first_row=first)
                return replace(op, widen=partial(self._unite_used_rows, op.out.count), dropout=dropout)
            case ops.HostStage():
                learns = ops.values_read(op) and any(
                    isinstance(each, HostTensor | Parameter) for each in op.writes
                )
                return replace(op, function=partial(self._on_whole_batch, op, first, count)) if learns else op
            case ops.Broadcast() | ops.Matmul() | ops.SparseMatmul() | ops.InputGradient():
                return op  # every rank has the weights
            case ops.RowDots() | ops.RowSums():
                return op
            case ops.LimitNorms() | ops.Update():
                return op  # and steps them alike
            case ops.WeightGradient() | ops.TableGradient() | ops.BiasGradient() | ops.SumOfSquares():
                return op  # `Rewrite` adds up the ranks' sums
            case _:
                assert_never(op)

    def _unite_used_rows(self, features: int, used: np.ndarray) -> np.ndarray:
        before = self.stopwatch.switch("waiting")
        rows = unite(self.ranks, used, features)
        self.stopwatch.switch(before)
        return rows

    def _on_whole_batch(
        self, stage: ops.HostStage, first: int, count: int, settings: np.ndarray, arrays: Arrays
    ) -> None:
        """A stage that learns from the batch's values sees all of them, on every rank."""
        before, values = self.stopwatch.switch("waiting"), ops.values_read(stage)
        parts = self.ranks.gather([arrays[each][: int(settings[count])] for each in values])
        whole: dict[Operand, Array] = dict(
            zip(values, map(np.concatenate, zip(*parts, strict=True)), strict=True)
        )
        if stage.out:
            whole[stage.out] = np.zeros((len(whole[values[0]]), stage.out.width), np.float32)
        self.stopwatch.switch("updates")
        stage.function(settings, {**arrays, **whole})
        if stage.out:
            arrays[stage.out][...] = whole[stage.out][int(settings[first]) :][: len(arrays[stage.out])]
        self.stopwatch.switch(before)


class _SharingLearner(Learner):
    """Takes the order of the whole batches, and reads only this rank's places in it."""

    def __init__(self, strategy: DataParallel, plan: ops.Plan, seed: int, hardware: Hardware) -> None:
        super().__init__(strategy.step(plan), seed, hardware)
        self._strategy, self._step_size, self._sharing = strategy, plan.batch_size, plan.sharing

    def train(
        self, samples: Samples, order: Order | np.ndarray, epochs_done: np.ndarray, total_epochs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        ranks, rows = self._strategy.ranks, batch_rows(len(order), self._step_size)
        counts = find_places(rows, ranks.rank, ranks.size)[1] > 0
        own, weights = self._weigh_batches(samples, own_rows(order, self._step_size, ranks.rank, ranks.size))
        weights = (
            rows.astype(np.float64) if samples.weights is None else self._sum_over_ranks(weights, counts)
        )
        whole = replace(self.plan, batch_size=self._step_size, sharing=self._sharing)
        settings = self.scheduler.advance(whole, rows, weights, epochs_done, total_epochs)
        return self._sum_over_ranks(self._take_steps(samples, own, settings), counts), weights

    def _sum_over_ranks(self, by_step: np.ndarray, counts: np.ndarray) -> np.ndarray:
        parts = self._strategy.ranks.gather(np.where(counts, by_step, 0))
        with np.errstate(all="ignore"):  # a diverged run shows in its loss
            return np.asarray(sum(parts))

    def state(self) -> Tensors:
        read = self._strategy.team.codec.read
        return super().state() | {name: read(each) for name, each in self._strategy.residuals.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().set_state(state)
        for name, residual in self._strategy.residuals.items():
            if name in state and state[name].shape == residual.shape:
                self._strategy.team.codec.write(residual, state[name])


class _SharingPredictor(Predictor):
    def __init__(
        self, strategy: DataParallel, plan: ops.Plan, weights: Mapping[str, np.ndarray], hardware: Hardware
    ) -> None:
        super().__init__(plan, weights, hardware)
        self._ranks = strategy.ranks

    def outputs(self, samples: Samples) -> np.ndarray:
        rows = share_of(len(samples), self._ranks)
        return np.concatenate(self._ranks.gather(super().outputs(slice_rows(samples, rows.start, rows.stop))))
