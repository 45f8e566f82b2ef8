"""Translates a plan's operations into kernel calls, choosing by shape how each is split among threads."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ranvier.backends.cpu.calls import (
    Argument,
    Array,
    Buffer,
    Call,
    Extent,
    Split,
    Use,
    reads,
    reads_all,
    sums_into,
    writes,
    writes_all,
)
from ranvier.backends.cpu.delay import Delay
from ranvier.backends.cpu.feed import Feed
from ranvier.backends.cpu.host import Host
from ranvier.backends.cpu.kernels import buckets, dense, elementwise, exchange, losses, norms
from ranvier.backends.cpu.kernels.frames import CACHED_FLOATS
from ranvier.backends.cpu.kernels.simd import ROWS, TILE
from ranvier.backends.cpu.memory import TiledTensor
from ranvier.backends.cpu.parameters import Calls, ParameterCalls
from ranvier.backends.cpu.rules import exponential_address, rule_address
from ranvier.backends.cpu.tables import FeatureLists, integers
from ranvier.plan import operations as ops
from ranvier.plan.operands import Features, GradientOf, Operand, Parameter, RowsOf, Value

BATCH_BLOCK_ROWS = 64
# Weights that outgrow L2 are fetched anew for each block, so they are worth more rows.
LONG_BLOCK_ROWS = 128
# With fewer rows than this to a thread, reading a large layer's weights costs more than using them.
FEW_ROWS = 24
LARGE_LAYER = 2**15


def is_narrow(weights: Parameter) -> bool:
    """Whether a dense layer would leave most of a tile empty, and is long enough for dot products to pay."""
    return 2 * weights.units <= TILE and weights.rows >= 8 * weights.units


class Translation:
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
        self.calls, self._host = Calls(), host
        self._plan, self._plain_state, self._feed, self._partials = plan, plain_state, feed, partials
        products = {op.weights for op in plan.operations if isinstance(op, ops.Product)}
        cached = sum(weights.rows * weights.units for weights in products) < CACHED_FLOATS
        self._batch = Extent(plan.batch_size, BATCH_BLOCK_ROWS if cached else LONG_BLOCK_ROWS, ROWS, None)
        updates = {update.parameter: update for update in plan.updates}
        self._parameters = {
            each: ParameterCalls(self.calls, each, updates.get(each), tensors, delay)
            for each in plan.parameters
        }
        if isinstance(plan.inputs, Features):
            self._lists = FeatureLists(plan, plan.inputs, self._batch, entries)
        self._values: dict[Value, Buffer] = {}
        self._plain_values: dict[Value, Array] = {}
        for operation in plan.operations:
            self._translate(operation)
        if not plan.updates:
            outputs = self._values[plan.outputs]
            self._on_batch(elementwise.store_outputs, [feed.results, reads(outputs)], outputs.tiles)

    def _translate(self, op: ops.Operation) -> None:
        feed = self._feed
        if written := ops.value_written(op):
            out = self._values[written] = Buffer(self._batch, written.width)
        given = [self._values[value] for value in ops.values_read(op)]
        match op:
            case ops.Load():
                scale = Array(np.array([op.scale], np.float32))
                self._on_batch(
                    elementwise.load_inputs, [writes_all(out), feed.inputs, feed.order, scale], 1, Split.ROWS
                )
            case ops.LoadFeatures():
                self.calls += self._lists.listing_calls(feed, self._host)
            case ops.LoadTargets():
                data = feed.targets, feed.order, feed.target_columns
                self._on_batch(elementwise.load_targets, [writes(out), *data], out.tiles)
            case ops.Product():
                weights, bias = self._parameters[op.weights].stored, reads(self._bias(op.bias))
                if is_narrow(op.weights):
                    self._on_batch(
                        dense.multiply_narrow, [writes(out), *map(reads_all, (*given, weights)), bias]
                    )
                else:
                    arguments = [writes(out), reads_all(*given), reads(weights), bias]
                    self._on_batch(dense.multiply, arguments, out.tiles, self._product_split(op.weights, out))
            case ops.InputGradient():
                weights, split = self._parameters[op.weights].stored, self._product_split(op.weights, out)
                if is_narrow(op.weights):
                    self._on_batch(
                        dense.multiply,
                        [writes(out), reads_all(*given), reads(weights), None],
                        out.tiles,
                        split,
                    )
                else:
                    arguments = [writes(out), reads_all(*given), reads_all(weights)]
                    self._on_batch(dense.multiply_transposed, arguments, out.tiles, split)
            case ops.SparseProduct():
                self._sparse_product(op, out)
            case ops.Map():
                self.calls.apply(op.rule, op.settings, given, [out], None)
            case ops.Noise():
                first_row = -1 if op.first_row is None else op.first_row
                self._on_batch(elementwise.fill_noise, [writes(out), op.key, first_row], out.tiles)
            case ops.Join():
                self._join(
                    out,
                    [
                        (self._values[piece.source] if piece.source else None, piece.start, piece.width)
                        for piece in op.pieces
                    ],
                )
            case ops.Transpose():
                self._on_batch(
                    elementwise.transpose_rows, [writes(out), reads_all(*given), op.columns], out.tiles
                )
            case ops.LoadBuckets():
                lists = reads_all(self._lists.bounds), integers(*op.by_entries)
                self._on_batch(buckets.load_buckets, [writes(out), *lists, op.inputs.views], 1, Split.ROWS)
            case ops.Pick() | ops.Spread():
                kernel = buckets.pick if isinstance(op, ops.Pick) else buckets.spread
                self._on_batch(kernel, [writes(out), *map(reads_all, given), op.out.views], out.tiles)
            case ops.RuleLoss():
                assert op.rule.arrays <= 1 + losses.MAX_TARGETS_PER_OUTPUT
                rule, targets = rule_address(op.rule.trace), op.rule.arrays - 1
                self._loss(losses.rule_loss, out, given[0], [rule, targets, integers(*op.settings)])
            case ops.SoftmaxLoss():
                self._loss(losses.softmax_loss, out, given[0], [exponential_address(), feed.target_columns])
            case ops.WeightGradient():
                self._weight_gradient(op.parameter, *given)
            case ops.TableGradient():
                gradient = self._parameters[op.parameter].summed_term()
                deltas = self._views_apart(given[0], op.parameter.units)
                self.calls.append(self._lists.gradient_call(gradient, deltas, self._table_split(op.inputs)))
            case ops.BiasGradient():
                gradient = self._parameters[op.parameter].summed_term()
                deltas, views = (
                    self._views_apart(given[0], op.parameter.units),
                    op.deltas.width // op.parameter.units,
                )
                self._on_batch(
                    dense.add_bias_gradient, [sums_into(gradient), reads(deltas), views], gradient.tiles
                )
            case ops.SumOfSquares():
                self._sum_of_squares(op)
            case ops.LimitNorms():
                self._parameters[op.parameter].limit_norms(op.limit)
            case ops.HostStage():
                self._host_stage(op)
            case ops.Update():
                self._parameters[op.parameter].step()

    def _on_batch(
        self,
        kernel: Callable[..., int],
        arguments: Sequence[Argument],
        tiles: int = 1,
        split: Split | None = None,
    ) -> None:
        self.calls.append(Call(kernel, list(arguments), self._batch, tiles, split))

    def _bias(self, bias: Parameter | None) -> Buffer | None:
        return self._parameters[bias].stored if bias else None

    def _product_split(self, weights: Parameter, out: Buffer) -> Split | None:
        size, own_rows = weights.rows * weights.units, self._batch.limit / self._partials
        few_rows = size >= LARGE_LAYER and own_rows < FEW_ROWS and out.tiles > 1
        far_weights = size >= CACHED_FLOATS and own_rows < LONG_BLOCK_ROWS and out.tiles >= self._partials
        return Split.COLUMNS if few_rows or far_weights else None

    def _worth_summing(self, gradient_size: int, factors_size: int) -> bool:
        """Whether a gradient for each part is clearly smaller than its factors for the whole batch."""
        return max(self._partials, 4) * gradient_size <= self._batch.limit * factors_size

    def _table_split(self, features: Features) -> Split | None:
        return None if self._worth_summing(features.count, features.views) else Split.COLUMNS

    def _join(self, out: Buffer, pieces: Sequence[tuple[Buffer | None, int, int]]) -> None:
        """Each piece is a source or None for zeros, the first column to take, and a width."""
        if out.width % TILE or not all(source for source, _, _ in pieces):
            self._on_batch(elementwise.clear, [writes(out)], out.tiles)
        column = 0
        for source, start, width in pieces:
            if source:
                self._on_batch(
                    elementwise.copy_columns,
                    [writes(out), column, reads_all(source), start, width],
                    out.tiles,
                )
            column += width

    def _views_apart(self, value: Buffer, units: int) -> Buffer:
        """The value with each view starting on a tile, as the sparse kernels need it."""
        if value.width == units or units % TILE == 0:
            return value
        gap, starts = -units % TILE, range(0, value.width, units)
        apart = Buffer(self._batch, len(starts) * (units + gap) - gap)
        self._join(apart, [piece for start in starts for piece in ((value, start, units), (None, 0, gap))])
        return apart

    def _sparse_product(self, op: ops.SparseProduct, out: Buffer) -> None:
        table, units = self._parameters[op.weights].stored, op.weights.units
        if self._plan.updates:
            table = self._parameters[op.weights].compact_copy(self._lists, self._plain_state)
        aligned = op.inputs.views == 1 or units % TILE == 0
        starts = range(0, op.inputs.views * table.tiles * TILE, table.tiles * TILE)
        sums = out if aligned else Buffer(self._batch, starts[-1] + units)
        self.calls.append(
            self._lists.product_call(sums, table, self._bias(op.bias), self._table_split(op.inputs))
        )
        if not aligned:
            self._join(out, [(sums, start, units) for start in starts])

    def _loss(
        self, kernel: Callable[..., int], out: Buffer, outputs: Buffer, details: Sequence[Argument]
    ) -> None:
        feed = self._feed
        data = [feed.order, feed.targets, feed.weights, feed.results]
        self._on_batch(
            kernel, [writes_all(out), reads_all(outputs), *details, *data, self._partials], 1, Split.ROWS
        )

    def _weight_gradient(self, weights: Parameter, inputs: Buffer, deltas: Buffer) -> None:
        left, right = (deltas, inputs) if self._parameters[weights].tensor.transposed else (inputs, deltas)
        if self._worth_summing(weights.rows * weights.units, weights.rows + weights.units):
            gradient = self._parameters[weights].summed_term()
            self._on_batch(
                dense.add_block_gradient, [sums_into(gradient), reads_all(left), reads(right)], right.tiles
            )
        else:
            self._parameters[weights].add_factored_term(left, right)

    def _sum_of_squares(self, op: ops.SumOfSquares) -> None:
        all_sums, one_row = [], Extent.fixed(1, 1)
        for term in op.terms:
            source = (
                self._values[term] if isinstance(term, Value) else self._parameters[term.parameter].gradient()
            )
            all_sums.append(sums := Buffer(one_row, source.width))
            split = None if isinstance(term, Value) else Split.COLUMNS
            self.calls.append(
                Call(norms.add_squares, [sums_into(sums), reads(source)], source.extent, source.tiles, split)
            )
        arguments: list[Argument] = [op.setting, list(map(writes_all, all_sums))]
        self.calls.append(
            Call(
                norms.drain_into_setting,
                arguments,
                Extent.fixed(1, 1),
                also=[writes_all(self.calls.settings)],
            )
        )

    def _host_stage(self, stage: ops.HostStage) -> None:
        uses, getters = [writes_all(self.calls.settings)] if stage.changes_settings else [], {}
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

        self.calls.append(self._host.call(run, uses, when))
        if stage.out:
            out, plain = self._values[stage.out], self._plain_values[stage.out]
            self._on_batch(exchange.load_plain, [writes(out), reads_all(plain), out.width, 1], out.tiles)

    def _on_host(
        self, operand: Operand, read: bool, when: int
    ) -> tuple[Buffer | Array, Callable[[int], np.ndarray]]:
        """What a host stage touches through the operand, and its array for a batch of some rows."""
        match operand:
            case Value():
                plain, value = self._plain_values.get(operand), self._values[operand]
                if not plain:
                    plain = Array(np.zeros((self._batch.limit, operand.width), np.float32))
                    if read:
                        arguments: list[Argument] = [writes_all(plain), reads(value), value.width, 1, when]
                        self._on_batch(exchange.store_plain, arguments, value.tiles)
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
                return self._lists.touched, lambda _: self._parameters[operand.parameter].rows()
            case Parameter():
                return self._parameters[operand].stored, lambda _: self._parameters[operand].tensor.read()
        return Array(), lambda _: self._plain_state[operand.name]
