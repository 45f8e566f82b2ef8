"""Chooses the kernel calls for dense layers and their gradients, by shape.

A grouped matmul uses the calls for the shape of one group, once for each run of rows with the same index.
"""

from collections.abc import Mapping

from ranvier.backends.cpu import formulas
from ranvier.backends.cpu.calls import Buffer, Split, reads, reads_all, sums_into, writes, writes_all
from ranvier.backends.cpu.kernels import dense, dense_bf16
from ranvier.backends.cpu.kernels.frames import CACHED_FLOATS
from ranvier.backends.cpu.kernels.simd import CPU_FEATURES, HAS_BF16, LANES, TILE
from ranvier.backends.cpu.parameters import ParameterCalls
from ranvier.backends.cpu.rounding import RoundedValues
from ranvier.backends.cpu.stages import MAX_VIEWS
from ranvier.backends.cpu.values import LARGE_LAYER, LONG_BLOCK_ROWS, Values
from ranvier.plan import operations as ops
from ranvier.plan.operands import Parameter

# With fewer rows per thread than this, reading a large layer's weights costs more than using them.
FEW_ROWS = 24
# Intel's bf16 dot instruction is slower than its float32 arithmetic. Only AMD's processors have SSE4a.
BF16_IS_FASTER = HAS_BF16 and "+sse4a" in CPU_FEATURES.split(",")
LEAST_ROUNDED_INPUTS = 32


def is_narrow(op: ops.Matmul) -> bool:
    """Whether a dense layer leaves most of a tile empty, and is long enough that dot products are faster."""
    return 2 * op.out.width <= TILE and op.inputs.width >= 8 * op.out.width


def choose_rounded(plan: ops.Plan) -> set[Parameter]:
    """Return the weights whose forward and backward matmuls use bf16. Prediction always uses float32."""
    if plan.precision != "bf16" or not BF16_IS_FASTER:
        return set()
    matmuls = [op for op in plan.operations if isinstance(op, ops.Matmul)]
    exact = {op.weights for op in matmuls if op.groups or is_narrow(op) or op.weights.auxiliary}
    return {op.weights for op in matmuls if op.inputs.width >= LEAST_ROUNDED_INPUTS} - exact


class Matmuls:
    def __init__(self, values: Values, parameters: Mapping[Parameter, ParameterCalls]) -> None:
        self._values, self._parameters, self._operations = values, parameters, values.plan.operations
        self._origins = {ops.value_written(op): op for op in self._operations}
        self._rounded = RoundedValues(values, choose_rounded(values.plan))

    def forward(self, op: ops.Matmul) -> None:
        values, own, runs = self._values, self._parameters[op.weights], self._values.runs.get(op.groups)
        out, inputs, weights = values[op.out], values[op.inputs], own.used
        bias = reads(self._parameters[op.bias].used) if op.bias else None
        if not own.tensor.transposed:
            kernel = dense.multiply
            if op.weights in self._rounded.weights:
                kernel, inputs = dense_bf16.multiply, self._rounded.pair_columns(op.inputs)
            arguments = [writes(out), reads_all(inputs), reads(weights), bias]
            values.call(kernel, arguments, out.tiles, self._choose_split(op.weights, out), runs)
        elif values.has_tables_by_rows and out.width <= formulas.MOST_UNITS and inputs.tiles > 1:
            # As a formula, it is fused with the loop that computes its inputs, so they need not be stored.
            sums = Buffer(values.batch, out.width * LANES)
            values.add(formulas.narrow_matmul(sums, values.cells(op.inputs), weights), runs)
            values.call(dense.finish_narrow, [writes(out), writes_all(sums), bias], runs=runs)
        else:
            arguments = [writes(out), reads_all(inputs), reads_all(weights), bias]
            values.call(dense.multiply_narrow, arguments, runs=runs)

    def input_gradient(self, op: ops.InputGradient) -> None:
        values, own, runs = self._values, self._parameters[op.weights], self._values.runs.get(op.groups)
        out, out_grads, weights = values[op.out], values[op.out_grads], own.used
        given, split = (writes(out), reads_all(out_grads)), self._choose_split(op.weights, out)
        if op.weights in self._rounded.weights:
            arguments = [writes(out), reads_all(self._rounded.pair_columns(op.out_grads)), reads_all(weights)]
            values.call(dense_bf16.multiply_transposed, arguments, out.tiles, split)
        elif not own.tensor.transposed:
            values.call(dense.multiply_transposed, [*given, reads_all(weights)], out.tiles, split, runs)
        elif out_grads.width <= formulas.MOST_UNITS:
            values.add(formulas.narrow_input_gradient(out, out_grads, weights), runs)
        else:
            values.call(dense.multiply, [*given, reads(weights), None], out.tiles, split, runs)

    def weight_gradient(self, op: ops.WeightGradient) -> None:
        values, own, runs = self._values, self._parameters[op.parameter], self._values.runs.get(op.groups)
        inputs, out_grads, in_parts = (
            values[op.inputs],
            values[op.out_grads],
            self._sums_in_parts(op.parameter),
        )
        left, right = (out_grads, inputs) if own.tensor.transposed else (inputs, out_grads)
        kernels = dense_bf16 if op.parameter in self._rounded.weights else dense
        if kernels is dense_bf16:
            left, right = self._rounded.pair_rows(op.inputs), self._rounded.pair_rows(op.out_grads)
        if not in_parts and not runs:
            own.add_factored_term(kernels.batch_gradient, left, right)
        elif in_parts and own.tensor.transposed and out_grads.width <= formulas.MOST_UNITS:
            gradient = own.add_summed_term()
            values.add(formulas.narrow_weight_gradient(gradient, self._recompute_inputs(op), out_grads), runs)
        else:
            arguments = [sums_into(own.add_summed_term()), reads_all(left), reads(right)]
            values.call(
                kernels.add_block_gradient, arguments, right.tiles, None if in_parts else Split.COLUMNS, runs
            )

    def bias_gradient(self, op: ops.BiasGradient) -> None:
        values, units, width = self._values, op.parameter.units, op.out_grads.width
        gradient, views = self._parameters[op.parameter].add_summed_term(), 1 if op.groups else width // units
        if views == 1 or (views == MAX_VIEWS and units % TILE == 0):
            formula = formulas.column_sums(gradient, values.cells(op.out_grads), width, views)
            values.add(formula, values.runs.get(op.groups))
        else:
            out_grads = values.views_apart(op.out_grads, units)
            values.call(
                dense.add_bias_gradient, [sums_into(gradient), reads(out_grads), views], gradient.tiles
            )

    def _recompute_inputs(self, op: ops.WeightGradient) -> formulas.Operand:
        """Recompute the inputs if nothing else needs them, and the values they come from are kept anyway."""
        origin, later = self._origins[op.inputs], self._operations[self._operations.index(op) + 1 :]
        kept = {value for each in later for value in ops.values_read(each)}
        repeats = isinstance(origin, ops.Map) and not origin.settings and kept.issuperset(origin.inputs)
        if not repeats or op.inputs in kept:
            return self._values.cells(op.inputs)
        assert isinstance(origin, ops.Map)
        self._values.map(origin, again := Buffer(self._values.batch, op.inputs.width))
        return formulas.Operand(again)

    def _sums_in_parts(self, weights: Parameter) -> bool:
        return self._values.worth_summing(weights.rows * weights.units, weights.rows + weights.units)

    def _choose_split(self, weights: Parameter, out: Buffer) -> Split | None:
        """Split by columns if a thread would take longer to fetch all the weights than all the rows."""
        values, size = self._values, weights.rows * weights.units
        own_rows = values.batch.limit / values.partials
        # Weights that are updated by columns lie in the cache of the thread that owns them.
        are_far = size >= CACHED_FLOATS or (bool(values.plan.updates) and not self._sums_in_parts(weights))
        pays = own_rows < FEW_ROWS or (
            are_far and own_rows < LONG_BLOCK_ROWS and out.tiles >= values.partials
        )
        return Split.COLUMNS if pays and size >= LARGE_LAYER and out.tiles > 1 else None
