"""The gradient of each operation. Layers write only a forward pass, and the backward pass follows from it."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import reduce
from typing import assert_never

from ranvier.plan import operations as ops
from ranvier.plan.builder import AffineUse, Builder
from ranvier.plan.derivatives import derive_gradient
from ranvier.plan.operands import Value
from ranvier.plan.operations import Piece

# Adds the gradients of a layer's weights and bias, and returns the output gradient to pass on.
Learn = Callable[[AffineUse], Value]
# A part of a value's gradient, with the column of the value at which it starts.
_Part = tuple[int, Piece]


def add_backward_pass(builder: Builder, gradients: Iterable[tuple[Value, Value]], learn: Learn) -> None:
    """Pass the gradient of each output back through the operations so far, as far as something learns."""
    backward = _Backward(builder, learn)
    for outputs, gradient in gradients:
        backward.pass_to(outputs, gradient)
    if builder.penalties:
        builder.add(ops.LoadShares(shares := Value(1)))
        for penalty in builder.penalties:
            backward.pass_to(penalty, shares)
    for op in reversed([*builder.operations]):
        if (out := ops.value_written(op)) in backward.parts:
            backward.pass_through(op, backward.sum_parts(out))
    for finish in builder.after_backward:
        finish()


class _Backward:
    def __init__(self, builder: Builder, learn: Learn) -> None:
        self._builder, self._learn = builder, learn
        self.parts: dict[Value, list[_Part]] = defaultdict(list)
        self._needs_gradient: set[object] = set(builder.trained)
        for op in builder.operations:
            out = ops.value_written(op)
            if (
                out
                and out not in builder.detached
                and self._needs_gradient.intersection(ops.operands_read(op))
            ):
                self._needs_gradient.add(out)

    def pass_to(self, value: Value, gradient: Value) -> None:
        self._pass_part(value, 0, Piece(gradient, 0, value.width))

    def _pass_part(self, value: Value, column: int, piece: Piece) -> None:
        if value in self._needs_gradient:
            self.parts[value].append((column, piece))

    def pass_through(self, op: ops.Operation, out_grads: Value) -> None:
        """A gradient that nothing needs is still generated, and dropped from the finished plan."""
        builder = self._builder
        assert not isinstance(op, ops.TrainingOnly | ops.Source), f"{op} has no gradient"
        match op:
            case ops.Matmul():
                out_grads = self._pass_to_weights(
                    AffineUse(op.weights, op.bias, op.inputs, out_grads, op.groups)
                )
                self.pass_to(op.inputs, builder.matmul_transposed(out_grads, op.weights, op.groups))
            case ops.SparseMatmul():
                self._pass_to_weights(AffineUse(op.weights, op.bias, op.inputs, out_grads))
            case ops.RowDots():
                builder.add(ops.RowSums(sums := Value(op.inputs.width), out_grads, op.features, op.weights))
                self.pass_to(op.inputs, sums)
                if op.weights in builder.trained:
                    builder.add(ops.TableGradient(op.weights, op.features, op.inputs, out_grads))
            case ops.Map():
                for position, value in enumerate(op.inputs):
                    rule = op.gradient or derive_gradient(op.rule, position)
                    self.pass_to(
                        value, builder.map(rule, out_grads, op.out, *op.inputs, settings=op.settings)
                    )
            case ops.Concat():
                column = 0
                for piece in op.pieces:
                    if piece.source:
                        self._pass_part(piece.source, piece.start, Piece(out_grads, column, piece.width))
                    column += piece.width
            case ops.Transpose():
                self.pass_to(op.inputs, builder.transpose(out_grads, op.out.width // op.columns))
            case ops.Reduce():
                self.pass_to(op.inputs, builder.broadcast(out_grads, op.inputs.width))
            case ops.Broadcast():
                if isinstance(op.source, Value):
                    self.pass_to(op.source, builder.reduce(out_grads))
                else:
                    builder.add(ops.BiasGradient(op.source, out_grads))
            case ops.Gather():
                builder.add(ops.Scatter(wide := Value(op.inputs.width, op.out.views), out_grads, op.index))
                self.pass_to(op.inputs, wide)
            case ops.HostStage():
                assert op.gradient, f"{op.name} has no gradient"
                builder.add(stage := op.gradient(out_grads))
                assert stage.out
                self.pass_to(ops.values_read(op)[0], stage.out)
            case _:
                assert_never(op)

    def _pass_to_weights(self, use: AffineUse) -> Value:
        if use.weights not in self._builder.trained:
            return use.out_grads
        if shared := use.weights.shared:
            width, starts = shared.units, range(0, use.out_grads.width, shared.units)
            runs = (self._builder.concat(Piece(use.out_grads, start, width)) for start in starts)
            self._builder.add_gradients(
                AffineUse(shared, use.bias and use.bias.shared, use.inputs, self._add_up(runs))
            )
        self._builder.uses.append(use)
        return self._learn(use)

    def _add_up(self, values: Iterable[Value]) -> Value:
        return reduce(lambda total, term: self._builder.map(operator.add, total, term), values)

    def sum_parts(self, value: Value) -> Value:
        """Parts that do not overlap are put side by side, which is cheaper than adding them."""
        terms: list[list[_Part]] = []
        for part in self.parts[value]:
            if term := next(
                (each for each in terms if not any(_overlap(part, other) for other in each)), None
            ):
                term.append(part)
            else:
                terms.append([part])
        return self._add_up(self._concat(_fill_gaps(term, value.width)) for term in terms)

    def _concat(self, pieces: list[Piece]) -> Value:
        """Where one rule made all the pieces, it is applied once to the whole, so that none is stored."""
        builder = self._builder
        if len(pieces) == 1 and (source := pieces[0].source) and source.width == pieces[0].width:
            return source
        origins = [builder.origins[piece.source] for piece in pieces if piece.source]
        maps = [op for op in origins if isinstance(op, ops.Map)]
        if not 1 < len(maps) == len(pieces) or len({(op.rule.trace, op.settings) for op in maps}) > 1:
            return builder.concat(*pieces)
        inputs = (
            builder.concat(
                *(Piece(each, piece.start, piece.width) for each, piece in zip(sources, pieces, strict=True))
            )
            for sources in zip(*(op.inputs for op in maps), strict=True)
        )
        return builder.map(lambda *each: maps[0].rule.function(*each)[0], *inputs, settings=maps[0].settings)


def _overlap(first: _Part, second: _Part) -> bool:
    return first[0] < second[0] + second[1].width and second[0] < first[0] + first[1].width


def _fill_gaps(parts: list[_Part], width: int) -> list[Piece]:
    """The parts in the order of their columns, with zeros between them."""
    pieces, end = [], 0
    for column, piece in sorted(parts, key=operator.itemgetter(0)):
        pieces += [Piece(None, 0, column - end), piece]
        end = column + piece.width
    return [piece for piece in (*pieces, Piece(None, 0, width - end)) if piece.width]
