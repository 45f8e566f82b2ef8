"""Generates the launches and the CUDA source for a plan."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial, reduce
from typing import assert_never

from ranvier.backends.cuda.formulas import Scope, cell
from ranvier.backends.cuda.launches import (
    MANY_BLOCKS,
    WARP,
    Buffer,
    Gemm,
    Kernel,
    Matrix,
    blocks_for,
    instance,
    lanes_for,
    module_source,
    pack_size,
)
from ranvier.backends.cuda.pauses import Pause, StagePause
from ranvier.backends.cuda.sparse import SparseInput
from ranvier.backends.cuda.values import Values
from ranvier.backends.engine import state_shapes
from ranvier.errors import InputError, spell_option
from ranvier.plan import operations as ops
from ranvier.plan.grouping import ungroup
from ranvier.plan.operands import (
    FIRST_PLANNED_SETTING,
    GradientOf,
    Operand,
    Parameter,
    RowsOf,
    Value,
)

# With so few units, reading the inputs limits a matmul's speed, so it is fused with the inputs' formula.
NARROW_UNITS = 16
_WORKSPACE_FLOATS = 2**22
_SQUARING_BLOCKS = 128
_ROW = "Index row, int column"


def state_buffers(plan: ops.Plan) -> dict[str, Buffer]:
    seen = {update.catch_up.seen for update in plan.updates if update.catch_up}
    return {
        name: Buffer("double" if name in seen else "float", math.prod(shape), zeroed=True)
        for name, shape in state_shapes(plan).items()
        if all(name != each.name for each in plan.host_tensors)
    }


def find_transposed_tensors(plan: ops.Plan) -> set[str]:
    """Return the names of the narrow layers' weights and moments, which are stored as (units, inputs).

    In that layout, adjacent threads read adjacent addresses.
    """
    narrow = {op.weights for op in plan.operations if isinstance(op, ops.Matmul) and _is_narrow(op.weights)}
    moments = {name for update in plan.updates if update.parameter in narrow for name in update.moments}
    return {parameter.name for parameter in narrow} | moments


def _is_narrow(weights: Parameter) -> bool:
    return weights.units <= NARROW_UNITS


class CodeGenerator:
    """Generates one step's launches, in a valid order. The last launch moves the feed to the next batch."""

    def __init__(self, plan: ops.Plan, state: Mapping[str, Buffer], entries: int) -> None:
        self._plan, self._state, self._entries = plan, state, entries
        self._updates = {update.parameter: update for update in plan.updates}
        self._missed: dict[Parameter, Buffer] = {}
        self._row_losses: list[Buffer] = []
        self._transposed = find_transposed_tensors(plan)
        self._operand_type = "Bfloat16" if plan.precision == "bf16" else "float"
        self._rounded: dict[Parameter, Buffer] = {}
        self._gradients: dict[Parameter, list[Buffer]] = defaultdict(list)
        self._tables: set[Parameter] = set()
        operands = [each for stage in plan.host_stages for each in stage.operands]
        self._handed_over = {each.parameter for each in operands if isinstance(each, GradientOf | RowsOf)}
        self._plain: dict[Parameter, Buffer] = {}
        self.feed = Buffer("Feed", 1)
        self._values = Values(plan.batch_size, self.feed)
        self._sparse: dict[Parameter, SparseInput] = {}  # by the table that reads it
        self.pauses: list[Pause] = []
        if plan.sharing:
            raise InputError(
                f"{plan.sharing.mode} workers are CPU threads; remove `workers`, "
                f"or use {spell_option('device', 'cpu')}"
            )
        self._used = {each: state[each.name] for each in plan.parameters}
        self._used |= {each: self._transform(each) for each in plan.transformed}
        for operation in ungroup(plan.operations, plan.parameters):  # cuBLAS cannot pick weights by row
            self._generate(operation)
        self.outputs = None if plan.updates else self._values.stored(plan.outputs)
        self._advance()
        self.launches = self._values.launches
        feature_set = plan.features and plan.features.feature_set
        self.fault = next(filter(None, (each.fault for each in self._sparse.values())), None)
        self.source = module_source(self.launches, feature_set.cuda_source if feature_set else "")

    def _generate(self, op: ops.Operation) -> None:
        values = self._values
        match op:
            case ops.LoadDense():
                values.define(op.out, partial(_emit_load, op))
            case ops.LoadFeatures():
                self._load_features(op)
            case ops.LoadIndex():
                values.define(op.out, partial(_load_index, *self._plan.locate(op.field)))
            case ops.LoadTargets():
                values.define(op.out, lambda s: f"targets<{s.size}, {op.out.width}>({s.feed}, row, column)")
            case ops.LoadShares():
                values.define(op.out, _load_share)
            case ops.Matmul() if _is_narrow(op.weights):
                self._narrow_matmul(op)
            case ops.Matmul():
                self._matmul(op)
            case ops.SparseMatmul():
                self._catch_up(op.weights)
                self._sum_rows(op.out, op.weights, self._bias(op))
            case ops.RowDots():
                self._catch_up(op.weights)
                operands = values.stored(op.inputs), op.weights, self._state[op.weights.name]
                self._sparse[op.weights].dot_rows(values.allocate(op.out), *operands)
            case ops.RowSums():
                self._sparse[op.weights].set_values(values.stored(op.amounts))
                self._sum_rows(op.out, op.weights, None)
            case ops.Map():
                values.define(op.out, partial(_emit_map, op))
            case ops.Noise():
                values.define(op.out, partial(_noise, op))
            case ops.Sample():
                values.define(op.out, partial(_sample, op, values.stored(op.indices) if op.indices else None))
            case ops.Concat():
                sources = [values.stored(piece.source) if piece.source else None for piece in op.pieces]
                values.define(op.out, partial(_emit_concat, op, sources))
            case ops.Transpose():
                values.define(op.out, partial(_emit_transpose, op, values.stored(op.inputs)))
            case ops.Reduce():
                self._reduce(op)
            case ops.Broadcast():
                self._broadcast(op)
            case ops.Gather() | ops.Scatter():
                values.define(
                    op.out, partial(_by_bucket, op, values.stored(op.inputs), values.stored(op.index))
                )
            case ops.RuleLoss() | ops.SoftmaxLoss():
                self._loss(op)
            case ops.InputGradient() if _is_narrow(op.weights):
                buffers = values.stored(op.out_grads), self._used[op.weights]
                values.define(op.out, partial(_narrow_input_gradient, op.weights, *buffers))
            case ops.InputGradient():
                out_grads, weights = self._operand(op.out_grads), self._weights(op.weights, transposed=True)
                self._multiply(values.allocate(op.out), out_grads, weights)
            case ops.WeightGradient() if op.parameter.name in self._transposed:
                self._gradients[op.parameter].append(values.column_sums(op.inputs, op.out_grads))
            case ops.WeightGradient():
                gradient = Buffer("float", math.prod(op.parameter.shape))
                self._gradients[op.parameter].append(gradient)
                self._multiply(
                    gradient, self._operand(op.inputs, transposed=True), self._operand(op.out_grads)
                )
            case ops.TableGradient():
                self._tables.add(op.parameter)
                if op.amounts:
                    self._sparse[op.parameter].set_values(values.stored(op.amounts))
                sums = self._sparse[op.parameter].sum_pieces(op.parameter, values.stored(op.out_grads))
                self._gradients[op.parameter].append(sums)
            case ops.BiasGradient():
                self._gradients[op.parameter].append(values.column_sums(op.out_grads))
            case ops.SumOfSquares():
                self._sum_of_squares(op)
            case ops.LimitNorms():
                self._limit_norms(op)
            case ops.HostStage():
                self._host_stage(op)
            case ops.Update():
                self._update(op)
            case _:
                assert_never(op)

    def _bias(self, op: ops.Matmul | ops.SparseMatmul) -> Buffer | None:
        return self._used[op.bias] if op.bias else None

    def _transform(self, parameter: Parameter) -> Buffer:
        assert parameter.transform
        stored = self._state[parameter.name]
        scope, used = self._values.scope(Kernel("transform"), 1), Buffer("float", stored.count)
        weight = scope.load(stored, "offset")
        if shared := parameter.shared:
            row, unit = f"offset / {parameter.units}", f"offset % {shared.units}"
            if parameter.name in self._transposed:
                row, unit = f"offset % {parameter.rows}", f"offset / {parameter.rows} % {shared.units}"
            weight = (
                f"add({weight}, {scope.load(self._state[shared.name], f'{row} * {shared.units} + {unit}')})"
            )
        rule = parameter.transform.rule
        scope.store(used, "offset", scope.apply(rule, [weight], ())[0] if rule else weight)
        self._walk_tensor(scope, stored.count)
        return used

    def _operand(self, value: Value, transposed: bool = False) -> Matrix:
        return Matrix(self._values.stored(value, self._operand_type), value.width, transposed=transposed)

    def _weights(self, weights: Parameter, transposed: bool = False) -> Matrix:
        buffer = self._used[weights]
        if self._operand_type != buffer.ctype and weights not in self._rounded:
            rounded = self._rounded[weights] = Buffer(self._operand_type, buffer.count)
            scope = self._values.scope(Kernel("round_weights"), pack_size(buffer.count))
            scope.store(rounded, "offset", scope.load(buffer, "offset"))
            self._walk_tensor(scope, buffer.count)
        return Matrix(self._rounded.get(weights, buffer), weights.units, weights.rows, transposed)

    def _multiply(self, out: Buffer, left: Matrix, right: Matrix) -> None:
        # Matmuls may run at the same time, so they cannot share a workspace.
        workspace = Buffer("float", _WORKSPACE_FLOATS)
        self._values.launches.append(Gemm(out, left, right, self._plan.precision == "tf32", workspace))

    def _matmul(self, op: ops.Matmul) -> None:
        operands, bias = (self._operand(op.inputs), self._weights(op.weights)), self._bias(op)
        if bias is None:
            self._multiply(self._values.allocate(op.out), *operands)
            return
        sums = Buffer("float", self._plan.batch_size * op.out.width)
        self._multiply(sums, *operands)
        self._values.define(op.out, lambda s: f"add({s.load(sums, cell(op.out))}, {s.load(bias, 'column')})")

    def _narrow_matmul(self, op: ops.Matmul) -> None:
        width, units, size = op.inputs.width, op.out.width, pack_size(op.inputs.width)
        lanes = lanes_for(width // size)
        # Rows that share a thread share its reads of the weights, but small batches need every thread.
        rows = 4 if units > 2 and blocks_for(self._plan.batch_size * lanes) >= MANY_BLOCKS else 1
        kernel = Kernel("narrow_matmul", blocks_for(blocks_for(self._plan.batch_size, rows) * lanes))
        scope = self._values.scope(kernel, size)
        kernel.call(
            "narrow_matmul",
            [size, width, units, lanes, rows],
            kernel.writes(self._values.allocate(op.out)),
            *map(kernel.reads, (self._used[op.weights], self._bias(op))),
            "rows",
            scope.function(_ROW, scope.value(op.inputs)),
        )
        self._values.launch(kernel)

    def _reduce(self, op: ops.Reduce) -> None:
        width, size = op.inputs.width, pack_size(op.inputs.width)
        lanes = lanes_for(width // size)
        kernel = Kernel("row_sums", blocks_for(self._plan.batch_size * lanes))
        scope, out = self._values.scope(kernel, size), kernel.writes(self._values.allocate(op.out))
        kernel.call(
            "row_sums", [size, width, lanes], out, "rows", scope.function(_ROW, scope.value(op.inputs))
        )
        self._values.launch(kernel)

    def _broadcast(self, op: ops.Broadcast) -> None:
        if isinstance(op.source, Value):
            column = self._values.stored(op.source)
            self._values.define(op.out, lambda s: f"splat<{s.size}>({s.kernel.reads(column)}[row])")
        else:
            row = self._state[op.source.name]
            self._values.define(op.out, lambda s: s.load(row, "column"))

    def _load_features(self, op: ops.LoadFeatures) -> None:
        tables = self._plan.list_tables(op.out)
        listed = [table for table in tables if table in self._updates or table.transform]
        relists = any(self._is_lazy(each) and (op.widen or each in self._handed_over) for each in tables)
        are_candidates = op.out is not self._plan.features
        lists = SparseInput(self._values, op, listed, self._entries, relists, are_candidates)
        self._sparse |= dict.fromkeys(tables, lists)
        self.pauses += lists.pauses

    def _catch_up(self, table: Parameter) -> None:
        if (update := self._updates.get(table)) and (clocks := update.catch_up):
            tensors, seen = self._tensors(update), self._state[clocks.seen]
            self._missed[table] = self._sparse[table].catch_up(table, tensors, seen, clocks)

    def _sum_rows(self, out: Value, table: Parameter, bias: Buffer | None) -> None:
        self._sparse[table].product(self._values.allocate(out), table, self._state[table.name], bias)

    def _loss(self, op: ops.RuleLoss | ops.SoftmaxLoss) -> None:
        width, lanes = op.out.width, lanes_for(op.out.width)
        name = "rule_loss" if isinstance(op, ops.RuleLoss) else "softmax_loss"
        kernel = Kernel(name, blocks_for(self._plan.batch_size * lanes))
        scope, row_losses = self._values.scope(kernel, 1), Buffer("float", self._plan.batch_size)
        output = scope.value(op.outputs)
        if isinstance(op, ops.RuleLoss):
            targets = [f"load<1>(targets + {run * width})" for run in range(op.rule.arrays - 1)]
            loss, derivative = scope.apply(op.rule, [output, *targets], op.settings)
            result = f"LossAndDerivative{{{loss}.at[0], {derivative}.at[0]}}"
            function = scope.function(f"{_ROW}, const float* targets", result)
        else:
            function = scope.function(_ROW, output)
        written = map(kernel.writes, (self._values.allocate(op.out), row_losses))
        kernel.call(name, [width, lanes], *written, scope.feed, "rows", function)
        self._values.launch(kernel)
        self._row_losses.append(row_losses)
        if op is self._plan.losses[-1]:  # one kernel adds up all members' losses, since launches may overlap
            total = Kernel("total_loss")
            for goes_on, each in enumerate(self._row_losses):
                total.call(
                    "add_up",
                    [],
                    f"{total.reads(self.feed)}->loss",
                    total.reads(each),
                    "rows",
                    min(goes_on, 1),
                )
            self._values.launch(total)

    def _tensors(self, update: ops.Update) -> list[Buffer]:
        return [self._state[name] for name in (update.parameter.name, *update.moments)]

    def _is_lazy(self, parameter: Parameter) -> bool:
        return parameter in self._updates and bool(self._updates[parameter].catch_up)

    def _gradient_scope(self, name: str, parameter: Parameter, by_rows: bool = False) -> tuple[Scope, str]:
        """Start a kernel over a parameter, and return its scope and the expression for the gradient.

        The code works on the pack at `offset` or, if `by_rows`, at `row` and `column`.
        """
        self._values.finish_sums()
        count, units, terms = math.prod(parameter.shape), parameter.units, self._gradients[parameter]
        is_turned = parameter in self._handed_over and parameter.name in self._transposed
        size = 1 if is_turned else pack_size(units if parameter in self._tables else count)
        scope = self._values.scope(Kernel(name), size)
        if parameter in self._tables:
            scope.add(f"Index offset = row * {units} + column;" if by_rows else _place(units))
        if plain := self._plain.get(parameter):
            exists = (
                f"{self._sparse[parameter].touched(scope.kernel)}.has(row)"
                if self._is_lazy(parameter)
                else "true"
            )
            return (
                scope,
                f"{exists} ? {scope.load(plain, self._plain_place(scope, parameter))} : {scope.constant(0)}",
            )
        if parameter in self._tables:
            return scope, self._sparse[parameter].gradient(scope.kernel, parameter, *terms)
        sums = (
            f"sum_parts<{scope.size}>({scope.kernel.reads(term)} + offset, {term.count // count}, {count})"
            for term in terms
        )
        return scope, reduce("add({}, {})".format, sums)

    def _plain_place(self, scope: Scope, parameter: Parameter) -> str:
        """Return the expression for the current pack's offset in a gradient laid out for a host stage."""
        if self._is_lazy(parameter):
            touched = self._sparse[parameter].touched(scope.kernel)
            return f"(Index){touched}.places[row] * {parameter.units} + column"
        if parameter.name in self._transposed:
            return f"offset % {parameter.rows} * {parameter.units} + offset / {parameter.rows}"
        return "offset"

    def _plain_gradient(self, parameter: Parameter) -> Buffer:
        if parameter not in self._plain:
            is_lazy = self._is_lazy(parameter)
            scope, gradient = self._gradient_scope("add_up_gradient", parameter, by_rows=is_lazy)
            plain = Buffer(
                "float",
                (self._sparse[parameter].most_touched if is_lazy else parameter.rows) * parameter.units,
            )
            scope.store(plain, self._plain_place(scope, parameter), gradient)
            self._walk_parameter(scope, parameter)
            self._plain[parameter] = plain
        return self._plain[parameter]

    def _sum_of_squares(self, op: ops.SumOfSquares) -> None:
        sums = Buffer("float", len(op.terms) * _SQUARING_BLOCKS)
        for position, term in enumerate(op.terms):
            if isinstance(term, Value):
                scope = self._values.scope(Kernel("add_squares"), pack_size(term.width))
                scope.add(_place(term.width))
                element, count = scope.value(term), f"(Index)rows * {term.width}"
            else:
                scope, element = self._gradient_scope("add_squares", term.parameter)
                count = str(math.prod(term.parameter.shape))
            own, scope.kernel.blocks = (
                f"{scope.kernel.writes(sums)} + {position * _SQUARING_BLOCKS}",
                _SQUARING_BLOCKS,
            )
            scope.kernel.call(
                "add_squares", [scope.size], own, count, scope.function("Index offset", element)
            )
            self._values.launch(scope.kernel)
        total = Kernel("total_squares")
        total.call(
            "add_up", [], f"{total.writes(self.feed)}->settings + {op.setting}", total.reads(sums), sums.count
        )
        self._values.launch(total)

    def _limit_norms(self, op: ops.LimitNorms) -> None:
        rows, units = op.parameter.shape
        *strides, lanes = (1, rows, 1) if op.parameter.name in self._transposed else (units, 1, WARP)
        kernel = Kernel("limit_norms", blocks_for(units, lanes))
        weights, feed = kernel.writes(self._state[op.parameter.name]), kernel.reads(self.feed)
        kernel.call("limit_norms", [rows, units, *strides, lanes], weights, f"{feed}->setting({op.limit})")
        self._values.launch(kernel)

    def _host_stage(self, stage: ops.HostStage) -> None:
        if not stage.suits_gpu:
            raise InputError(
                f"{stage.name} runs in NumPy, which a GPU cannot do; use {spell_option('device', 'cpu')}"
            )
        self._values.finish_sums()  # the pending sums may read tensors that the stage will change
        buffers: dict[Operand, Buffer] = {}
        for operand in stage.operands:
            if isinstance(operand, Value):
                place = self._values.allocate if operand is stage.out else self._values.stored
                buffers[operand] = place(operand)
            elif isinstance(operand, Parameter):
                buffers[operand] = self._state[operand.name]
            elif isinstance(operand, GradientOf):
                buffers[operand] = self._plain_gradient(operand.parameter)
        self.pauses.append(StagePause(len(self._values.launches), stage, buffers))

    def _update(self, update: ops.Update) -> None:
        parameter, tensors = update.parameter, self._tensors(update)
        scope, gradient = self._gradient_scope("update", parameter, by_rows=bool(update.catch_up))
        arrays = [scope.let(scope.load(tensor, "offset")) for tensor in tensors]
        if update.factors:
            arrays.append(_factors(scope, update.factors, parameter.name in self._transposed))
        if update.limits is not None:
            limits = Buffer("float", parameter.rows, initial=update.limits)
            arrays.append(f"splat<{scope.size}>({scope.kernel.reads(limits)}[row])")
        if update.catch_up and update.catch_up.shown:
            arrays.append(f"splat<{scope.size}>({scope.kernel.reads(self._missed[parameter])}[row])")
        results = scope.apply(update.rule, [gradient, *arrays], update.settings)
        for tensor, result in zip(tensors, results, strict=True):
            scope.store(tensor, "offset", result)
        self._walk_parameter(scope, parameter)

    def _walk_parameter(self, scope: Scope, parameter: Parameter) -> None:
        """Launch the scope's code over a whole parameter, or over only the touched rows of a lazy table."""
        kernel, size, count, units = scope.kernel, scope.size, math.prod(parameter.shape), parameter.units
        if self._is_lazy(parameter):
            kernel.blocks = blocks_for(self._sparse[parameter].most_touched * units // size)
            constants = [size, units, parameter.rows]
            kernel.call(
                "walk_touched", constants, self._sparse[parameter].touched(kernel), scope.function(_ROW)
            )
            self._values.launch(kernel)
        else:
            self._walk_tensor(scope, count)

    def _walk_tensor(self, scope: Scope, count: int) -> None:
        scope.kernel.blocks = blocks_for(count // scope.size)
        scope.kernel.call("walk_tensor", [scope.size], count, scope.function("Index offset"))
        self._values.launch(scope.kernel)

    def _advance(self) -> None:
        kernel = Kernel("advance", threads=WARP)
        for counters in dict.fromkeys(each for lists in self._sparse.values() for each in lists.counters):
            kernel.call("clear", [], kernel.writes(counters), counters.count)
        columns = FIRST_PLANNED_SETTING + len(self._plan.settings)
        kernel.body += f"if (threadIdx.x == 0) {kernel.writes(self.feed)}->advance(rows, {columns});\n"
        self._values.launch(kernel)


def _place(width: int) -> str:
    return f"Index row = offset / {width}, column = offset % {width};"


def _emit_load(op: ops.LoadDense, scope: Scope) -> str:
    start = f"(const float*){scope.feed}->inputs + {scope.feed}->sample(row) * {op.out.width} + column"
    return f"multiply(load<{scope.size}>({start}), {scope.constant(op.scale)})"


def _load_share(scope: Scope) -> str:
    feed = scope.feed
    return f"splat<{scope.size}>({feed}->weight({feed}->sample(row)) * {feed}->setting(LOSS_SCALE))"


def _load_index(first_column: int, columns: int, scope: Scope) -> str:
    place = f"{scope.feed}->sample(row) * {columns} + {first_column} + column + i"
    return f"each<{scope.size}>([&](int i) {{ return (float){scope.feed}->indices[{place}]; }})"


def _factors(scope: Scope, factors: ops.Factors, transposed: bool) -> str:
    arrays = (factors.columns, factors.rows) if transposed else (factors.rows, factors.columns)
    rows, columns = (scope.kernel.reads(Buffer("float", each.size, initial=each)) for each in arrays)
    product = f"{rows}[(offset + i) / {arrays[1].size}] * {columns}[(offset + i) % {arrays[1].size}]"
    return f"each<{scope.size}>([&](int i) {{ return {product}; }})"


def _noise(op: ops.Noise, scope: Scope) -> str:
    first = "0" if op.first_row is None else f"(Index){scope.feed}->setting({op.first_row})"
    return f"noise<{scope.size}>({scope.feed}, {op.key}u, {first} + row, column)"


def _sample(op: ops.Sample, indices: Buffer | None, scope: Scope) -> str:
    width = op.indices.width if op.indices else 0
    function = instance("sample_index", width, op.count, op.skew, op.halvings)
    key = f"{op.key}u + {f'{scope.feed}->step()' if op.by_step else 0} + (column + i) * 0x9E3779B9u"
    row = f"{scope.kernel.reads(indices)} + row * {width}" if indices else "nullptr"
    return f"each<{scope.size}>([&](int i) {{ return {function}({row}, {key}); }})"


def _emit_map(op: ops.Map, scope: Scope) -> str:
    return scope.apply(op.rule, [scope.value(value) for value in op.inputs], op.settings)[0]


def _emit_concat(op: ops.Concat, sources: list[Buffer | None], scope: Scope) -> str:
    choices, start = "", 0
    for piece, source in zip(op.pieces, sources, strict=True):
        element = "0.0f"
        if piece.source:
            element = f"{scope.kernel.reads(source)}[{cell(piece.source)} + i + {piece.start - start}]"
        start += piece.width
        choices += f"column + i < {start} ? {element} : "
    return f"each<{scope.size}>([&](int i) {{ return {choices}0.0f; }})"


def _emit_transpose(op: ops.Transpose, inputs: Buffer, scope: Scope) -> str:
    rows = op.out.width // op.columns
    origin = f"row * {op.out.width} + (column + i) % {rows} * {op.columns} + (column + i) / {rows}"
    return f"each<{scope.size}>([&](int i) {{ return {scope.kernel.reads(inputs)}[{origin}]; }})"


def _by_bucket(op: ops.Gather | ops.Scatter, inputs: Buffer, buckets: Buffer, scope: Scope) -> str:
    name, views = "gather" if isinstance(op, ops.Gather) else "scatter", op.out.views
    function = instance(name, scope.size, op.inputs.width // views, op.out.width // views)
    reads = scope.kernel.reads
    return f"{function}({reads(inputs)} + row * {op.inputs.width}, {reads(buckets)}[row], column)"


def _narrow_input_gradient(parameter: Parameter, out_grads: Buffer, weights: Buffer, scope: Scope) -> str:
    function = instance("narrow_input_gradient", scope.size, parameter.rows, parameter.units)
    reads = scope.kernel.reads
    return f"{function}({reads(out_grads)} + row * {parameter.units}, {reads(weights)} + column)"
