"""Compiles a traced rule to a SIMD loop. It goes straight to LLVM and takes milliseconds, so needs no cache.

The function is `rule(count, float** arrays, double* settings, int64* setting_columns)`. The arrays are the
arguments and then the results, and may be the same. `count` may be rounded up to a whole tile.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock

from ranvier.backends.cpu.kernels.simd import CPU_FEATURES, CPU_NAME, LANES, call_math, repeat
from ranvier.plan.rules import Rule, Trace

_EXPONENTIAL = Rule(lambda x: (np.exp(x),), arrays=1)
_WIDTH = 2 * LANES  # any wider, and an optimiser's values no longer fit in registers
_INT64 = ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), _WIDTH), ir.VectorType(ir.IntType(32), _WIDTH)
_INSTRUCTIONS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv", "negative": "fneg"}
_COMPARISONS = {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}


def rule_address(trace: Trace) -> int:
    with global_compiler_lock:  # LLVM's context is shared with Numba
        return int(_engine(trace).get_function_address("rule"))


def exponential_address() -> int:
    return rule_address(_EXPONENTIAL.trace)


@cache
def _engine(trace: Trace) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(CPU_NAME, CPU_FEATURES, opt=2, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(_module(trace))), machine)
    engine.finalize_object()
    return engine


def _module(trace: Trace) -> Any:
    module = ir.Module()
    module.triple = binding.get_process_triple()
    pointers = [ir.FloatType().as_pointer().as_pointer(), ir.DoubleType().as_pointer(), _INT64.as_pointer()]
    function = ir.Function(module, ir.FunctionType(_INT64, [_INT64, *pointers]), "rule")
    count, table, settings, columns = function.args
    builder = ir.IRBuilder(function.append_basic_block())

    def item(array: Any, at: Any) -> Any:
        return builder.load(builder.gep(array, [at]))

    arrays = [item(table, _INT64(i)) for i in range(trace.arrays + len(trace.results))]
    scalars = [item(settings, item(columns, _INT64(i))) for i in range(trace.settings)]
    scalars = [repeat(builder, builder.fptrunc(scalar, ir.FloatType()), _WIDTH) for scalar in scalars]
    with cgutils.for_range_slice(builder, _INT64(0), count, _INT64(_WIDTH)) as (at, _):
        places = [builder.bitcast(builder.gep(array, [at]), _FLOATS.as_pointer()) for array in arrays]
        lines: list[Any] = []
        for step in trace.steps:
            if step.kind == "array":
                lines.append(builder.load(places[int(step.leaf)], align=4))
            elif step.kind == "setting":
                lines.append(scalars[int(step.leaf)])
            elif step.kind == "constant":
                lines.append(_floats(step.leaf))
            else:
                lines.append(_Math(builder).apply(step.kind, *(lines[operand] for operand in step.operands)))
        for result, place in zip(trace.results, places[trace.arrays :], strict=True):
            builder.store(lines[result], place, align=4)
    builder.ret(_INT64(1))
    return module


def _floats(value: float) -> Any:
    return _FLOATS([float(value)] * _WIDTH)


def _ints(value: int) -> Any:
    return _INTS([value] * _WIDTH)


class _Math:
    """The primitives of rules, on vectors. A NaN in the first operand comes through each of them."""

    def __init__(self, builder: Any) -> None:
        self.ir = builder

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

    def exp(self, x: Any) -> Any:
        power, excess = self._exp_parts(x)
        return self.ir.fmul(power, self.ir.fadd(excess, _floats(1)))

    def tanh(self, x: Any) -> Any:
        # e / (e + 2) with e = exp(2|x|) - 1 keeps its precision near zero.
        size = self.minimum(self.absolute(x), _floats(20))
        power, excess = self._exp_parts(self.ir.fadd(size, size))
        e = self._fma(power, excess, self.ir.fsub(power, _floats(1)))
        return call_math(self.ir, "copysign", self.ir.fdiv(e, self.ir.fadd(e, _floats(2))), x)

    def log(self, x: Any) -> Any:
        # x = m * 2**n with m near 1, and log(m) = 2 artanh((m - 1) / (m + 1)).
        bits = self.ir.bitcast(x, _INTS)
        n = self.ir.ashr(self.ir.sub(bits, _ints(0x3F3504F3)), _ints(23))  # the bits of 1/√2
        m = self.ir.bitcast(self.ir.sub(bits, self.ir.shl(n, _ints(23))), _FLOATS)
        s = self.ir.fdiv(self.ir.fsub(m, _floats(1)), self.ir.fadd(m, _floats(1)))
        series = self._polynomial(self.ir.fmul(s, s), [2 / k for k in (1, 3, 5, 7, 9)])
        result = self._fma(self.ir.sitofp(n, _FLOATS), _floats(math.log(2)), self.ir.fmul(s, series))
        result = self.where(self.apply("less", x, _floats(math.inf)), result, x)
        at_most_zero = self.where(self.apply("less", x, _floats(0)), _floats(math.nan), _floats(-math.inf))
        return self.where(self.apply("less_equal", x, _floats(0)), at_most_zero, result)

    def log1p(self, x: Any) -> Any:
        # The second term restores what rounding 1 + x lost.
        rounded = self.ir.fadd(x, _floats(1))
        lost = self.ir.fsub(x, self.ir.fsub(rounded, _floats(1)))
        return self.ir.fadd(self.log(rounded), self.ir.fdiv(lost, self.maximum(rounded, _floats(1e-30))))

    def _exp_parts(self, x: Any) -> tuple[Any, Any]:
        """(2**n, exp(r) - 1) where x = n log(2) + r. Below -87.7 the power is 0, above 88.4 infinite."""
        x = self.minimum(self.maximum(x, _floats(-88)), _floats(88.5))
        # Adding 1.5 * 2**23 rounds to a whole number, which lands in the low bits with the exponent's bias.
        shift = _floats(1.5 * 2**23 + 127)
        shifted = self._fma(x, _floats(1 / math.log(2)), shift)
        n = self.ir.fsub(shifted, shift)
        high = 355 / 512  # log(2) in two parts; this one's product with n is exact
        r = self._fma(n, _floats(high - math.log(2)), self._fma(n, _floats(-high), x))
        excess = self.ir.fmul(r, self._polynomial(r, [1 / math.factorial(k) for k in range(1, 8)]))
        power = self.ir.bitcast(self.ir.shl(self.ir.bitcast(shifted, _INTS), _ints(23)), _FLOATS)
        return power, excess

    def _polynomial(self, x: Any, coefficients: list[float]) -> Any:
        total = _floats(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self._fma(total, x, _floats(coefficient))
        return total

    def _fma(self, left: Any, right: Any, addend: Any) -> Any:
        return call_math(self.ir, "fmuladd", left, right, addend)
