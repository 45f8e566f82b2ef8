"""Differentiates a rule, so that a layer, an activation or a loss need give only its value."""

from collections.abc import Callable, Sequence

import numpy as np

from ranvier.plan.rules import Number, Rule, Trace


def _sign(x: Number) -> Number:
    return np.where(x > 0, 1, np.where(x < 0, -1, 0))


# From (result, *operands) to the result's derivative along each operand.
_PARTIALS: dict[str, Callable[..., tuple[Number, ...]]] = {
    "add": lambda y, a, b: (1, 1),
    "subtract": lambda y, a, b: (1, -1),
    "multiply": lambda y, a, b: (b, a),
    "divide": lambda y, a, b: (1 / b, -y / b),
    "negative": lambda y, a: (-1,),
    "absolute": lambda y, a: (_sign(a),),
    "sqrt": lambda y, a: (0.5 / y,),
    "exp": lambda y, a: (y,),
    "log": lambda y, a: (1 / a,),
    "log1p": lambda y, a: (1 / (1 + a),),
    "tanh": lambda y, a: (1 - y * y,),
}
# Their derivatives can be infinite.
_UNBOUNDED = frozenset({"divide", "sqrt", "exp", "log", "log1p"})


def differentiate(rule: Rule) -> Callable[..., tuple[Number, Number]]:
    """A function that returns a rule's one result, and its derivative with respect to the first array."""
    return lambda *arguments: _evaluate(rule.trace, arguments, position=0, seed=1.0)


def derive_gradient(rule: Rule, position: int) -> Callable[..., Number]:
    """A function from (the result's gradient, the result, *the rule's arguments) to one array's gradient."""
    return lambda out_grad, out, *arguments: _evaluate(rule.trace, arguments, position, out_grad, out)[1]


def _evaluate(
    trace: Trace, arguments: Sequence[Number], position: int, seed: Number, out: Number | None = None
) -> tuple[Number, Number]:
    """The result, unless `out` has it already, and `seed` times its derivative along one array."""
    (result,) = trace.results
    values: list[Number] = []
    derivatives: list[Number | None] = []  # None where it is zero throughout
    multiply = _multiply
    for line, step in enumerate(trace.steps):
        operands, given = [values[i] for i in step.operands], [derivatives[i] for i in step.operands]
        if step.kind == "constant":
            values.append(step.leaf)
        elif step.kind in ("array", "setting"):
            values.append(arguments[int(step.leaf) + trace.arrays * (step.kind == "setting")])
        else:
            values.append(out if line == result and out is not None else getattr(np, step.kind)(*operands))
        if any(each is not None for each in given):
            multiply = _multiply_guarded if step.kind in _UNBOUNDED else multiply
            derivatives.append(_chain(step.kind, values[-1], operands, given, multiply))
        else:
            derivatives.append(seed if step.kind == "array" and step.leaf == position else None)
    return values[result], 0 * seed if derivatives[result] is None else derivatives[result]


def _multiply(partial: Number, derivative: Number) -> Number:
    return derivative if isinstance(partial, int) and partial == 1 else partial * derivative


def _multiply_guarded(partial: Number, derivative: Number) -> Number:
    """Multiply so that zero times infinity is zero: a saturated sigmoid is flat, and so is √max(z, 0)."""
    if any(isinstance(each, float | int) and each for each in (partial, derivative)):
        return _multiply(partial, derivative)
    return np.where((partial == 0) | (derivative == 0), 0, partial * derivative)


def _chain(
    kind: str,
    result: Number,
    operands: list[Number],
    derivatives: list[Number | None],
    multiply: Callable[[Number, Number], Number],
) -> Number | None:
    if kind in _PARTIALS:
        pairs = zip(_PARTIALS[kind](result, *operands), derivatives, strict=True)
        first, *others = (multiply(partial, each) for partial, each in pairs if each is not None)
        return sum(others, first)
    # A choice picks a derivative rather than weighs both, since the other may be infinite.
    choices = [0.0 if derivative is None else derivative for derivative in derivatives[-2:]]
    if kind == "where":
        return np.where(operands[0], *choices)
    if kind in ("maximum", "minimum"):
        left, right = operands
        return np.where(left > right if kind == "maximum" else left < right, *choices)
    return None  # a comparison, or a floor
