"""The bf16 copies of a step's values. Each value is rounded once, while its producer has it in cache."""

from ranvier.backends.cpu.calls import Buffer, reads, writes
from ranvier.backends.cpu.kernels import dense_bf16
from ranvier.backends.cpu.values import Values
from ranvier.plan import operations as ops
from ranvier.plan.operands import Parameter, Value


class RoundedValues:
    """Makes the bf16 copies. A matmul needs pairs along the axis that it sums, so a value may have two."""

    def __init__(self, values: Values, weights: set[Parameter]) -> None:
        self.weights, self._values = weights, values
        self._by_columns: dict[Value, Buffer] = {}
        self._by_rows: dict[Value, Buffer] = {}
        self._written: set[Value] = set()
        for op in values.plan.operations:
            if isinstance(op, ops.Matmul | ops.InputGradient) and op.weights in weights:
                self._by_columns |= self._make_copies(op)
            elif isinstance(op, ops.WeightGradient) and op.parameter in weights:
                self._by_rows |= self._make_copies(op)

    def pair_columns(self, value: Value) -> Buffer:
        self._write_copies(value)
        return self._by_columns[value]

    def pair_rows(self, value: Value) -> Buffer:
        self._write_copies(value)
        return self._by_rows[value]

    def _make_copies(self, op: ops.Operation) -> dict[Value, Buffer]:
        batch = self._values.batch
        return {each: Buffer(batch, each.width, row_floats=dense_bf16.PAIRS) for each in ops.values_read(op)}

    def _write_copies(self, value: Value) -> None:
        if value not in self._written:
            self._written.add(value)
            source, copies = self._values[value], (self._by_columns.get(value), self._by_rows.get(value))
            results = [writes(copy) if copy else None for copy in copies]
            self._values.call(dense_bf16.round_values, [*results, reads(source)], source.tiles)
