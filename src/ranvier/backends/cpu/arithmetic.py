"""Translates the primitive operations of rules to LLVM vector instructions."""

import math
from typing import Any

from llvmlite import ir

from ranvier.backends.cpu.kernels.simd import call_math

_INSTRUCTIONS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv", "negative": "fneg"}
_COMPARISONS = {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}


class Arithmetic:
    """Emits the IR for each primitive. Each one propagates a NaN in its first operand."""

    def __init__(self, builder: Any, width: int) -> None:
        self.ir = builder
        self._floats_type = ir.VectorType(ir.FloatType(), width)
        self._ints_type = ir.VectorType(ir.IntType(32), width)

    def floats(self, value: float) -> Any:
        return self._floats_type([float(value)] * self._floats_type.count)

    def _ints(self, value: int) -> Any:
        return self._ints_type([value] * self._ints_type.count)

    def apply(self, kind: str, *operands: Any) -> Any:
        if kind in _INSTRUCTIONS:
            return getattr(self.ir, _INSTRUCTIONS[kind])(*operands, flags=("contract",))
        if kind in _COMPARISONS:
            return self.ir.fcmp_ordered(_COMPARISONS[kind], *operands)
        return getattr(self, kind)(*operands)

    def bitwise_and(self, left: Any, right: Any) -> Any:
        return self.ir.and_(left, right)

    def bitwise_or(self, left: Any, right: Any) -> Any:
        return self.ir.or_(left, right)

    def where(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        return self.ir.select(condition, chosen, otherwise)

    def maximum(self, x: Any, floor: Any) -> Any:
        return self.where(self.apply("less", x, floor), floor, x)

    def minimum(self, x: Any, ceiling: Any) -> Any:
        return self.where(self.apply("greater", x, ceiling), ceiling, x)

    def absolute(self, x: Any) -> Any:
        return call_math(self.ir, "fabs", x)

    def sqrt(self, x: Any) -> Any:
        return call_math(self.ir, "sqrt", x)

    def floor(self, x: Any) -> Any:
        return call_math(self.ir, "floor", x)

    def exp(self, x: Any) -> Any:
        power, excess = self._exp_parts(x)
        return self.ir.fmul(power, self.ir.fadd(excess, self.floats(1)))

    def tanh(self, x: Any) -> Any:
        # e / (e + 2) with e = exp(2|x|) - 1 keeps its precision near zero.
        size = self.minimum(self.absolute(x), self.floats(20))
        power, excess = self._exp_parts(self.ir.fadd(size, size))
        e = self._fma(power, excess, self.ir.fsub(power, self.floats(1)))
        return call_math(self.ir, "copysign", self.ir.fdiv(e, self.ir.fadd(e, self.floats(2))), x)

    def log(self, x: Any) -> Any:
        # x = m * 2**n with m near 1, and log(m) = 2 artanh((m - 1) / (m + 1)).
        bits = self.ir.bitcast(x, self._ints_type)
        n = self.ir.ashr(self.ir.sub(bits, self._ints(0x3F3504F3)), self._ints(23))  # the bits of 1/√2
        m = self.ir.bitcast(self.ir.sub(bits, self.ir.shl(n, self._ints(23))), self._floats_type)
        s = self.ir.fdiv(self.ir.fsub(m, self.floats(1)), self.ir.fadd(m, self.floats(1)))
        series = self._polynomial(self.ir.fmul(s, s), [2 / k for k in (1, 3, 5, 7, 9)])
        result = self._fma(
            self.ir.sitofp(n, self._floats_type), self.floats(math.log(2)), self.ir.fmul(s, series)
        )
        result = self.where(self.apply("less", x, self.floats(math.inf)), result, x)
        at_most_zero = self.where(
            self.apply("less", x, self.floats(0)), self.floats(math.nan), self.floats(-math.inf)
        )
        return self.where(self.apply("less_equal", x, self.floats(0)), at_most_zero, result)

    def log1p(self, x: Any) -> Any:
        # The second term corrects the rounding error of 1 + x.
        rounded = self.ir.fadd(x, self.floats(1))
        lost = self.ir.fsub(x, self.ir.fsub(rounded, self.floats(1)))
        return self.ir.fadd(self.log(rounded), self.ir.fdiv(lost, self.maximum(rounded, self.floats(1e-30))))

    def _exp_parts(self, x: Any) -> tuple[Any, Any]:
        """Return (2**n, exp(r) - 1), where x = n log(2) + r.

        The power is 0 for x below -87.7, and infinite for x above 88.4.
        """
        x = self.minimum(self.maximum(x, self.floats(-88)), self.floats(88.5))
        # Adding 1.5 * 2**23 rounds to a whole number, which lands in the low bits with the exponent's bias.
        shift = self.floats(1.5 * 2**23 + 127)
        shifted = self._fma(x, self.floats(1 / math.log(2)), shift)
        n = self.ir.fsub(shifted, shift)
        high = 355 / 512  # log(2) in two parts; this one's product with n is exact
        r = self._fma(n, self.floats(high - math.log(2)), self._fma(n, self.floats(-high), x))
        excess = self.ir.fmul(r, self._polynomial(r, [1 / math.factorial(k) for k in range(1, 8)]))
        power = self.ir.bitcast(
            self.ir.shl(self.ir.bitcast(shifted, self._ints_type), self._ints(23)), self._floats_type
        )
        return power, excess

    def _polynomial(self, x: Any, coefficients: list[float]) -> Any:
        total = self.floats(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self._fma(total, x, self.floats(coefficient))
        return total

    def _fma(self, left: Any, right: Any, addend: Any) -> Any:
        return call_math(self.ir, "fmuladd", left, right, addend)
