"""Translates a plan's operations into kernel calls, choosing by shape how each is split among threads."""

from collections import defaultdict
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
from ranvier.backends.cpu.feed import Feed
from ranvier.backends.cpu.kernels import buckets, dense, elementwise, losses
from ranvier.backends.cpu.kernels.frames import CACHED_FLOATS
from ranvier.backends.cpu.kernels.simd import ROWS, TILE
from ranvier.backends.cpu.memory import TiledTensor
from ranvier.backends.cpu.rules import exponential_address, rule_address
from ranvier.backends.cpu.tables import FeatureLists, TouchedRows, integers
from ranvier.plan import operations as ops
from ranvier.plan.operands import Features, Parameter, Value
from ranvier.plan.rules import Rule

BATCH_BLOCK_ROWS = 64
# Weights that outgrow L2 are fetched anew for each block, so they are worth more rows.
LONG_BLOCK_ROWS = 128
PARAMETER_BLOCK_ROWS = TILE
# With fewer rows than this to a thread, reading a large layer's weights costs more than using them.
FEW_ROWS = 24
LARGE_LAYER = 2**15
_SUM = Rule(lambda left, right: (left + right,), arrays=2)


def is_narrow(weights: Parameter) -> bool:
    """Whether a dense layer would leave most of a tile empty, and is long enough for dot products to pay."""
    return 2 * weights.units <= TILE and weights.rows >= 8 * weights.units


class Translation:
    def __init__(
        self,
        plan: ops.Plan,
        tensors: Mapping[str, TiledTensor],
        seen: Mapping[str, np.ndarray],
        feed: Feed,
        partials: int,
        entries: int,
    ) -> None:
        self.calls: list[Call] = []
        self._plan, self._seen, self._feed, self._partials = plan, seen, feed, partials
        products = {op.weights for op in plan.operations if isinstance(op, ops.Product)}
        self._narrow = set(filter(is_narrow, products))
        cached = sum(weights.rows * weights.units for weights in products) < CACHED_FLOATS
        self._batch = Extent(plan.batch_size, BATCH_BLOCK_ROWS if cached else LONG_BLOCK_ROWS, ROWS, None)
        self._updates = {update.parameter: update for update in plan.updates}
        self._stored: dict[str, Buffer] = {}
        for parameter in plan.parameters:
            extent = Extent.fixed(tensors[parameter.name].rows, PARAMETER_BLOCK_ROWS)
            for name in (
                parameter.name,
                *(self._updates[parameter].moments if parameter in self._updates else ()),
            ):
                self._stored[name] = Buffer(extent, tensors[name].width, tensors[name].storage)
        if isinstance(plan.inputs, Features):
            self._lists = FeatureLists(plan, plan.inputs, self._batch, entries)
        self._values: dict[Value, Buffer] = {}
        self._touched: dict[Parameter, TouchedRows] = {}
        # Each term of a gradient is summed as the batch goes by, or made from its two factors when needed.
        self._terms: dict[Parameter, list[Buffer | tuple[Buffer, Buffer]]] = defaultdict(list)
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
                self.calls += self._lists.listing_calls(feed)
            case ops.Product():
                weights, bias = self._stored[op.weights.name], reads(self._bias(op.bias))
                if is_narrow(op.weights):
                    self._on_batch(
                        dense.multiply_narrow, [writes(out), *map(reads_all, (*given, weights)), bias]
                    )
                else:
                    arguments = [writes(out), reads_all(*given), reads(weights), bias]
                    self._on_batch(dense.multiply, arguments, out.tiles, self._product_split(op.weights, out))
            case ops.InputGradient():
                weights, split = self._stored[op.weights.name], self._product_split(op.weights, out)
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
                self._apply(op.rule, op.settings, given, [out], None)
            case ops.Noise():
                self._on_batch(elementwise.fill_noise, [writes(out), op.key], out.tiles)
            case ops.Join():
                self._join(
                    out,
                    [
                        (self._values[piece.source] if piece.source else None, piece.start, piece.width)
                        for piece in op.pieces
                    ],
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
                gradient = self._summed_term(op.parameter)
                deltas = self._views_apart(given[0], op.parameter.units)
                self.calls.append(self._lists.gradient_call(gradient, deltas, self._table_split(op.inputs)))
            case ops.BiasGradient():
                gradient = self._summed_term(op.parameter)
                deltas, views = (
                    self._views_apart(given[0], op.parameter.units),
                    op.deltas.width // op.parameter.units,
                )
                self._on_batch(
                    dense.add_bias_gradient, [sums_into(gradient), reads(deltas), views], gradient.tiles
                )
            case ops.Update():
                self._update(op)

    def _on_batch(
        self,
        kernel: Callable[..., int],
        arguments: Sequence[Argument],
        tiles: int = 1,
        split: Split | None = None,
    ) -> None:
        self.calls.append(Call(kernel, list(arguments), self._batch, tiles, split))

    def _bias(self, bias: Parameter | None) -> Buffer | None:
        return self._stored[bias.name] if bias else None

    def _like(self, parameter: Parameter) -> Buffer:
        """Room for the parameter as it is stored or, for a table, for its touched rows."""
        stored, touched = self._stored[parameter.name], self._touched.get(parameter)
        return Buffer(touched.slots if touched else stored.extent, stored.width)

    def _summed_term(self, parameter: Parameter) -> Buffer:
        self._terms[parameter].append(term := self._like(parameter))
        return term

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

    def _apply(
        self,
        rule: Rule,
        settings: Sequence[int],
        given: list[Buffer],
        results: list[Buffer],
        split: Split | None,
    ) -> None:
        operands = [*(Use(each, writes=False, own_tile=True) for each in given), *map(writes, results)]
        assert len(operands) <= elementwise.MAX_RULE_ARRAYS
        arguments: list[Argument] = [rule_address(rule.trace), operands, len(given), integers(*settings)]
        first, in_place = results[0], len(results) == 1
        self.calls.append(Call(elementwise.apply_rule, arguments, first.extent, first.tiles, split, in_place))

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
        table, units = self._stored[op.weights.name], op.weights.units
        if self._plan.updates:
            table = self._compact_copy(op.weights)
        aligned = op.inputs.views == 1 or units % TILE == 0
        starts = range(0, op.inputs.views * table.tiles * TILE, table.tiles * TILE)
        sums = out if aligned else Buffer(self._batch, starts[-1] + units)
        self.calls.append(
            self._lists.product_call(sums, table, self._bias(op.bias), self._table_split(op.inputs))
        )
        if not aligned:
            self._join(out, [(sums, start, units) for start in starts])

    def _compact_copy(self, table: Parameter) -> Buffer:
        catch_up = self._updates[table].catch_up if table in self._updates else None
        touched = self._touched[table] = TouchedRows(self._lists, table, catch_up)
        compact = Buffer(touched.slots, table.units)
        if catch_up:
            self.calls.append(touched.catch_up_call(self._seen[catch_up.seen]))
        self.calls.append(touched.fetch_call(compact, self._stored[table.name], 0))
        if table.virtual_rows:
            self.calls.append(self._lists.sharing_call(compact, backward=False))
        return compact

    def _loss(
        self, kernel: Callable[..., int], out: Buffer, outputs: Buffer, details: Sequence[Argument]
    ) -> None:
        feed = self._feed
        data = [feed.order, feed.targets, feed.weights, feed.results]
        self._on_batch(
            kernel, [writes_all(out), reads_all(outputs), *details, *data, self._partials], 1, Split.ROWS
        )

    def _weight_gradient(self, weights: Parameter, inputs: Buffer, deltas: Buffer) -> None:
        left, right = (deltas, inputs) if is_narrow(weights) else (inputs, deltas)
        if self._worth_summing(weights.rows * weights.units, weights.rows + weights.units):
            gradient = self._summed_term(weights)
            self._on_batch(
                dense.add_block_gradient, [sums_into(gradient), reads_all(left), reads(right)], right.tiles
            )
        else:
            self._terms[weights].append((left, right))

    def _gradient(self, parameter: Parameter) -> Buffer:
        terms = [self._finished_term(parameter, term) for term in self._terms[parameter]]
        for term in terms[1:]:
            self._apply(_SUM, (), [terms[0], term], terms[:1], Split.COLUMNS)
        return terms[0]

    def _finished_term(self, parameter: Parameter, term: Buffer | tuple[Buffer, Buffer]) -> Buffer:
        out = self._like(parameter)
        if isinstance(term, tuple):
            self._by_columns(dense.batch_gradient, out, reads_all(term[0]), reads(term[1]))
            return out
        if parameter.virtual_rows:
            self.calls.append(self._lists.sharing_call(term, backward=True))
        self._by_columns(elementwise.drain_gradient, out, writes(term))
        return out

    def _by_columns(self, kernel: Callable[..., int], out: Buffer, *arguments: Argument) -> None:
        self.calls.append(Call(kernel, [writes(out), *arguments], out.extent, out.tiles, Split.COLUMNS))

    def _factors(self, parameter: Parameter, factors: ops.Factors) -> Buffer:
        out, touched = self._like(parameter), self._touched.get(parameter)
        rows, columns = factors.rows, factors.columns
        if parameter in self._narrow:
            rows, columns = columns, rows
        padded = np.pad(columns, (0, -len(columns) % TILE))
        slots = reads_all(touched.rows) if touched else None
        self._by_columns(elementwise.fill_factors, out, Array(rows), Array(padded), slots)
        return out

    def _update(self, update: ops.Update) -> None:
        parameter, touched = update.parameter, self._touched.get(update.parameter)
        state = stored = [self._stored[name] for name in (parameter.name, *update.moments)]
        gradient = self._gradient(parameter)
        if touched:
            state = [self._like(parameter) for _ in stored]
            self.calls += map(touched.fetch_call, state, stored, range(len(stored)))
        factors = [self._factors(parameter, update.factors)] if update.factors else []
        self._apply(update.rule, update.settings, [gradient, *state, *factors], state, Split.COLUMNS)
        if touched:
            self.calls += map(touched.put_call, stored, state)
