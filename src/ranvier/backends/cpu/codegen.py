"""Generates the kernel calls for a plan's operations."""

from collections.abc import Callable, Mapping, Sequence
from typing import assert_never

import numpy as np

from ranvier.backends.cpu import formulas
from ranvier.backends.cpu.calls import (
    Argument,
    Array,
    Buffer,
    Call,
    Extent,
    Split,
    Use,
    integers,
    reads,
    reads_all,
    sums_into,
    writes,
    writes_all,
)
from ranvier.backends.cpu.delay import Delay
from ranvier.backends.cpu.feed import Feed
from ranvier.backends.cpu.host import Host
from ranvier.backends.cpu.kernels import elementwise, exchange, indexing, losses, norms
from ranvier.backends.cpu.kernels.simd import TILE
from ranvier.backends.cpu.matmuls import Matmuls
from ranvier.backends.cpu.memory import TiledTensor
from ranvier.backends.cpu.parameters import ParameterCalls
from ranvier.backends.cpu.rules import exponential_address, rule_address
from ranvier.backends.cpu.sparse import FeatureLists
from ranvier.backends.cpu.stages import TAPER
from ranvier.backends.cpu.touched_rows import find_int16_scale
from ranvier.backends.cpu.values import Values
from ranvier.plan import operations as ops
from ranvier.plan.operands import GradientOf, Operand, Parameter, RowsOf, Value


class CodeGenerator:
    def __init__(
        self,
        plan: ops.Plan,
        tensors: Mapping[str, TiledTensor],
        plain_state: Mapping[str, np.ndarray],
        feed: Feed,
        host: Host,
        partials: int,
        entries: int,
        delay: Delay | None = None,
    ) -> None:
        self._values = values = Values(plan, partials)
        self._work, self._batch, self._host = values.work, values.batch, host
        self._plan, self._plain_state, self._feed, self._partials = plan, plain_state, feed, partials
        self._table_split = None if values.has_tables_by_rows else Split.COLUMNS
        updates = {update.parameter: update for update in plan.updates}
        self._parameters = {
            each: ParameterCalls(self._work, each, updates.get(each), tensors, delay)
            for each in plan.parameters
        }
        for parameter in plan.transformed:
            shared = self._parameters[parameter.shared] if parameter.shared else None
            self._parameters[parameter].transform(shared)
        self._lists = {
            op.out: FeatureLists(plan, op, self._batch, entries, partials)
            for op in plan.operations
            if isinstance(op, ops.LoadFeatures)
        }
        self._matmuls = Matmuls(values, self._parameters)
        self._plain_values: dict[Value, Array] = {}
        indices = {op.index for op in plan.operations if isinstance(op, ops.Gather)}
        indices |= {op.groups for op in plan.operations if isinstance(op, ops.Matmul) and op.groups}
        for operation in plan.operations:
            self._generate(operation)
            if (out := ops.value_written(operation)) and out in indices:
                values.find_runs(out)
        if not plan.updates:
            outputs = self._values[plan.outputs]
            storing = feed.results, reads(outputs), feed.places, feed.non_finite
            self._values.call(elementwise.store_outputs, storing, outputs.tiles)
        self.calls = formulas.fuse(self._work, self._batch, reads_all(self._work.settings))

    def _generate(self, op: ops.Operation) -> None:
        feed = self._feed
        if written := ops.value_written(op):
            out = self._values[written] = Buffer(self._batch, written.width)
        given = [self._values[value] for value in ops.values_read(op)]
        match op:
            case ops.LoadDense():
                scale = Array(np.array([op.scale], np.float32))
                loading = writes_all(out), feed.inputs, feed.order, scale, feed.non_finite
                self._values.call(elementwise.load_inputs, loading, 1, Split.ROWS)
            case ops.LoadFeatures():
                self._work += self._lists[op.out].list_rows(feed, self._host, *given)
                if self._values.inverts_lists and op.out is self._plan.features:
                    self._work.append(self._lists[op.out].invert())
            case ops.LoadIndex():
                place = feed.indices, feed.order, *self._plan.locate(op.field)
                self._values.call(indexing.load_index, [writes(out), *place], out.tiles)
            case ops.LoadTargets():
                data = feed.targets, feed.order, feed.target_columns
                self._values.call(elementwise.load_targets, [writes(out), *data], out.tiles)
            case ops.LoadShares():
                self._values.call(losses.load_shares, [writes(out), feed.order, feed.weights])
            case ops.Matmul():
                self._matmuls.forward(op)
            case ops.InputGradient():
                self._matmuls.input_gradient(op)
            case ops.SparseMatmul():
                self._sparse_matmul(op, out)
            case ops.RowDots():
                lists = self._lists[op.features]
                self._parameters[op.weights].compact_copy(lists, self._plain_state, None)
                self._work.append(lists.dot_call(out, given[0], self._parameters[op.weights].used))
            case ops.RowSums():
                lists, table = self._lists[op.features], self._parameters[op.weights].used
                self._work += lists.set_values(given[0])
                self._work.append(lists.matmul_call(out, table, None, Split.COLUMNS, None))
            case ops.Map():
                self._values.map(op, out)
            case ops.Noise():
                first_row = -1 if op.first_row is None else op.first_row
                self._values.call(
                    elementwise.fill_noise, [writes(out), op.key, first_row, feed.places], out.tiles
                )
            case ops.Sample():
                draw = op.count, op.key, op.skew, op.halvings, int(op.by_step)
                indices = reads_all(*given) if given else None
                self._values.call(indexing.sample, [writes(out), indices, *draw], out.tiles, Split.ROWS)
            case ops.Concat():
                self._values.concat(op)
            case ops.Transpose():
                self._values.call(
                    elementwise.transpose_rows, [writes(out), reads_all(*given), op.columns], out.tiles
                )
            case ops.Reduce():
                self._values.reduce(op)
            case ops.Broadcast():
                source = self._parameters[op.source].stored if isinstance(op.source, Parameter) else given[0]
                self._values.broadcast(op, source)
            case ops.Gather() | ops.Scatter():
                kernel = indexing.gather if isinstance(op, ops.Gather) else indexing.scatter
                sources = reads_all(given[0]), reads_all(self._values.runs[op.index])
                self._values.call(kernel, [writes(out), *sources, op.out.views], out.tiles)
            case ops.RuleLoss():
                assert op.rule.arrays <= 1 + losses.MAX_TARGETS_PER_OUTPUT
                rule, targets = rule_address(op.rule.trace), op.rule.arrays - 1
                self._loss(losses.rule_loss, out, given[0], [rule, targets, integers(*op.settings)])
            case ops.SoftmaxLoss():
                self._loss(losses.softmax_loss, out, given[0], [exponential_address(), feed.target_columns])
            case ops.WeightGradient():
                self._matmuls.weight_gradient(op)
            case ops.TableGradient():
                gradient = self._parameters[op.parameter].add_summed_term()
                out_grads = self._values.views_apart(op.out_grads, op.parameter.units)
                lists, split = self._lists[op.inputs], Split.COLUMNS if op.amounts else self._table_split
                self._work += lists.set_values(self._values[op.amounts]) if op.amounts else []
                self._work.append(lists.gradient_call(gradient, out_grads, split))
            case ops.BiasGradient():
                self._matmuls.bias_gradient(op)
            case ops.SumOfSquares():
                self._sum_of_squares(op)
            case ops.LimitNorms():
                self._parameters[op.parameter].limit_norms(op.limit)
            case ops.HostStage():
                self._host_stage(op)
            case ops.Update():
                self._parameters[op.parameter].step()
            case _:
                assert_never(op)

    def _sparse_matmul(self, op: ops.SparseMatmul, out: Buffer) -> None:
        own, lists, units = self._parameters[op.weights], self._lists[op.inputs], op.weights.units
        scale = find_int16_scale(op.weights, self._plan)
        if self._plan.updates:
            own.compact_copy(lists, self._plain_state, scale)
        table = own.used
        aligned = op.inputs.views == 1 or units % TILE == 0
        starts = range(0, op.inputs.views * table.tiles * TILE, table.tiles * TILE)
        sums = out if aligned else Buffer(self._batch, starts[-1] + units)
        bias = self._parameters[op.bias].used if op.bias else None
        self._work.append(lists.matmul_call(sums, table, bias, self._table_split, scale))
        if not aligned:
            self._values.copy_pieces(out, [(sums, start, units) for start in starts])

    def _loss(
        self, kernel: Callable[..., int], out: Buffer, outputs: Buffer, details: Sequence[Argument]
    ) -> None:
        feed = self._feed
        data = [feed.order, feed.targets, feed.weights, feed.results]
        self._values.call(
            kernel,
            [writes_all(out), reads_all(outputs), *details, *data, self._partials * len(TAPER)],
            1,
            Split.ROWS,
        )

    def _sum_of_squares(self, op: ops.SumOfSquares) -> None:
        all_sums, one_row = [], Extent.fixed(1, 1)
        for term in op.terms:
            source = (
                self._values[term] if isinstance(term, Value) else self._parameters[term.parameter].gradient()
            )
            all_sums.append(sums := Buffer(one_row, source.width))
            split = None if isinstance(term, Value) else Split.COLUMNS
            self._work.append(
                Call(norms.add_squares, [sums_into(sums), reads(source)], source.extent, source.tiles, split)
            )
        arguments: list[Argument] = [op.setting, list(map(writes_all, all_sums))]
        self._work.append(
            Call(
                norms.drain_into_setting,
                arguments,
                Extent.fixed(1, 1),
                also=[writes_all(self._work.settings)],
            )
        )

    def _host_stage(self, stage: ops.HostStage) -> None:
        uses, getters = [writes_all(self._work.settings)] if stage.changes_settings else [], {}
        when = exchange.ALWAYS if stage.when is None else stage.when
        for operand in stage.operands:
            target, getters[operand] = self._on_host(operand, operand in stage.reads, when)
            uses.append(Use(target, operand in stage.writes, own_tile=False))
        written = [each for each in stage.writes if isinstance(each, Parameter)]

        def run(settings: np.ndarray, batch_rows: int) -> None:
            arrays = {operand: get(batch_rows) for operand, get in getters.items()}
            stage.function(settings, arrays)
            for parameter in written:
                self._parameters[parameter].tensor.write(arrays[parameter])

        self._work.append(self._host.call(run, uses, when))
        if stage.out:
            out, plain = self._values[stage.out], self._plain_values[stage.out]
            layout = out.width, 1, out.width, self._feed.places
            self._values.call(exchange.load_plain, [writes(out), reads_all(plain), *layout], out.tiles)

    def _on_host(
        self, operand: Operand, read: bool, when: int
    ) -> tuple[Buffer | Array, Callable[[int], np.ndarray]]:
        """Return the memory behind a host stage's operand, and a function from batch size to its array."""
        match operand:
            case Value():
                plain, value = self._plain_values.get(operand), self._values[operand]
                if not plain:
                    plain = Array(np.zeros((self._batch.limit, operand.width), np.float32))
                    if read:
                        layout = value.width, 1, value.width, self._feed.places
                        arguments: list[Argument] = [writes_all(plain), reads(value), *layout, when]
                        self._values.call(exchange.store_plain, arguments, value.tiles)
                    if when == exchange.ALWAYS:
                        self._plain_values[operand] = plain
                rows = np.asarray(plain.data)
                return plain, lambda batch_rows: rows[:batch_rows]
            case GradientOf():
                own = self._parameters[operand.parameter]
                own.send_gradient()
                gradient = np.asarray(own.plain_gradient.data)
                return (
                    own.plain_gradient,
                    lambda _: gradient[: len(own.rows())] if gradient.ndim == 2 else gradient,
                )
            case RowsOf():
                own = self._parameters[operand.parameter]
                return own.lists.touched, lambda _: own.rows()
            case Parameter():
                return self._parameters[operand].stored, lambda _: self._parameters[operand].tensor.read()
        return Array(), lambda _: self._plain_state[operand.name]
