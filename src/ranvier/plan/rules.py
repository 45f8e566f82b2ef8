"""Element-wise rules: written once as NumPy arithmetic, and traced into expressions for the compilers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

# A rule's arguments are arrays in the reference and expressions when it is traced.
Number = Any

PRIMITIVES = frozenset(
    {"add", "subtract", "multiply", "divide", "negative", "absolute", "minimum", "maximum"}
    | {"sqrt", "exp", "log", "log1p", "tanh", "floor"}
    | {"less", "less_equal", "greater", "greater_equal", "bitwise_and", "bitwise_or", "where"}
)
_TESTS = frozenset({"less", "less_equal", "greater", "greater_equal", "bitwise_and", "bitwise_or"})
_TESTS_TAKEN = {"bitwise_and": 2, "bitwise_or": 2, "where": 1}  # as their first operands


class Expression(NDArrayOperatorsMixin):
    """A primitive applied to operands, or a leaf: an "array" or "setting" by position, or a "constant"."""

    def __init__(self, kind: str, operands: Iterable[Number] = (), leaf: float = 0) -> None:
        self.kind = kind
        tests = _TESTS_TAKEN.get(kind, 0)
        self.operands = tuple(
            (_as_test if i < tests else _as_number)(each) for i, each in enumerate(operands)
        )
        self.leaf = leaf

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Number, **options: Any) -> Number:
        if ufunc in _COMPOSED and method == "__call__" and not options:
            return _COMPOSED[ufunc](*operands)
        if ufunc.__name__ not in PRIMITIVES or method != "__call__" or options:
            raise TypeError(
                f"a rule cannot use {ufunc.__name__} in this way; it can use {sorted(PRIMITIVES)}"
            )
        return Expression(ufunc.__name__, operands)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Number:
        if function is np.where:
            return Expression("where", arguments)
        if function is np.clip:
            value, low, high = arguments
            return np.minimum(np.maximum(value, low), high)
        raise TypeError(f"a rule cannot use {function.__name__}; it can use clip and {sorted(PRIMITIVES)}")

    def __bool__(self) -> bool:
        raise TypeError("a rule cannot branch on its arguments; use numpy.where")


def _power(base: Number, exponent: Number) -> Number:
    if isinstance(exponent, Expression) or abs(exponent) not in range(17):
        return np.exp(exponent * np.log(base))
    product = reduce(np.multiply, [base] * int(abs(exponent))) if exponent else _as_number(1)
    return 1 / product if exponent < 0 else product


_COMPOSED: dict[np.ufunc, Callable[..., Number]] = {
    np.power: _power,
    np.square: lambda x: x * x,
    np.equal: lambda a, b: (a <= b) & (a >= b),
    np.not_equal: lambda a, b: (a < b) | (a > b),
}


def _as_number(value: Number) -> Expression:
    """NumPy counts a test as 1 or 0, as in `z * (z > 0)`. The compilers keep the two types apart."""
    if not isinstance(value, Expression):
        return Expression("constant", leaf=float(value))
    return Expression("where", (value, 1, 0)) if value.kind in _TESTS else value


def _as_test(value: Number) -> Expression:
    if isinstance(value, Expression) and value.kind in _TESTS:
        return value
    return Expression("greater", (abs(value), 0))


@dataclass(frozen=True)
class Step:
    """One line of a traced rule. Operands are the positions of earlier lines."""

    kind: str
    operands: tuple[int, ...]
    leaf: float


@dataclass(frozen=True)
class Trace:
    """A rule as straight-line code. Equal rules have equal traces, so compilers can key on it."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]
    arrays: int
    settings: int


@dataclass(frozen=True, eq=False)
class Rule:
    """A branch-free function of `arrays` arrays and then `settings` scalars, which returns a tuple."""

    function: Callable[..., tuple[Number, ...]]
    arrays: int
    settings: int = 0

    @cached_property
    def trace(self) -> Trace:
        arrays = [Expression("array", leaf=i) for i in range(self.arrays)]
        settings = [Expression("setting", leaf=i) for i in range(self.settings)]
        roots = [_as_number(result) for result in self.function(*arrays, *settings)]
        positions: dict[Step, int] = {}
        visited: dict[int, int] = {}

        def visit(node: Expression) -> int:
            if id(node) not in visited:
                step = Step(node.kind, tuple(map(visit, node.operands)), node.leaf)
                visited[id(node)] = positions.setdefault(step, len(positions))
            return visited[id(node)]

        results = tuple(map(visit, roots))
        return Trace(tuple(positions), results, self.arrays, self.settings)

    def arrays_read(self) -> Iterator[int]:
        return (int(step.leaf) for step in self.trace.steps if step.kind == "array")

    def without_unread_arrays(self) -> tuple["Rule", list[int]]:
        """The same rule over only the arrays that it reads, and their positions in this one."""
        read = sorted(self.arrays_read())

        def narrowed(*arguments: Number) -> tuple[Number, ...]:
            given = dict(zip(read, arguments, strict=False))
            return self.function(*(given.get(i, np.nan) for i in range(self.arrays)), *arguments[len(read) :])

        return Rule(narrowed, len(read), self.settings), read
