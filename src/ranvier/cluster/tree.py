"""Dettmers' dynamic tree (2016) on SIMD vectors. `codes.cuh` has the same arithmetic.

A code is a sign and one of 128 magnitudes: zero, and the midpoints of `2^j` equal cells of
`[0.1, 1] * 10^(j - 6)`, for `j` from 0 to 6. They are stretched so that the last is exactly 1.
No product is fused with a sum, so every processor gets the same bits.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ranvier.backends.cpu.kernels.simd import LANES, repeat

WIDTH = 2 * LANES
LAST_MIDPOINT = 1 - 0.45 / 64
_DECADES = (4, 2, 1)


class _Vectors:
    def __init__(self, context: Any, builder: Any, lanes: int) -> None:
        self._context, self._ir, self._lanes = context, builder, lanes
        self.floats, self.words, self.bytes = (
            ir.VectorType(kind, lanes) for kind in (ir.FloatType(), ir.IntType(32), ir.IntType(8))
        )

    def pointer(self, kind: Any, array: Any, at: Any, vector: Any) -> Any:
        data = self._context.make_array(kind)(self._context, self._ir, array).data
        return self._ir.bitcast(self._ir.gep(data, [at]), vector.as_pointer())

    def times(self, values: Any, factor: Any) -> Any:
        is_constant = isinstance(factor, float)
        return self._ir.fmul(
            values, self._all(factor) if is_constant else repeat(self._ir, factor, self._lanes)
        )

    def codes_of(self, shares: Any) -> Any:
        """The codes of numbers within ±1, by a binary search for the level. NaN gives the last code."""
        build, words = self._ir, self._ir.bitcast(shares, self.words)
        share, cells = build.bitcast(build.and_(words, self._all(0x7FFFFFFF)), self.floats), self._all(64.0)
        for decades in _DECADES:
            is_below = build.fcmp_ordered("<", share, self._all(10.0**-decades))
            share = build.select(is_below, self.times(share, 10.0**decades), share)
            cells = build.select(is_below, self.times(cells, 0.5**decades), cells)
        code, last = (
            build.fmul(cells, self.times(build.fadd(share, self._all(0.8)), 1 / 0.9)),
            self._all(127.0),
        )
        code = build.fptosi(build.select(build.fcmp_ordered("<", code, last), code, last), self.words)
        return build.trunc(
            build.or_(code, build.and_(build.lshr(words, self._all(24)), self._all(128))), self.bytes
        )

    def values_of(self, codes: Any) -> Any:
        """As a float, `2 * code + 1` has the level in its exponent. Looking up a table is far slower."""
        build, codes = self._ir, self._ir.sext(codes, self.words)
        magnitude = build.and_(codes, self._all(127))
        middle = build.sitofp(build.or_(build.shl(magnitude, self._all(1)), self._all(1)), self.floats)
        middle = build.bitcast(middle, self.words)
        place = build.or_(build.and_(middle, self._all(0x7FFFFF)), self._all(0x3F800000))
        value = build.fsub(self.times(build.bitcast(place, self.floats), 9.0), self._all(8.0))
        value = self.times(value, 1e-6 / 10 / LAST_MIDPOINT)
        for decades in _DECADES:
            value = build.select(self._has(middle, decades << 23), self.times(value, 10.0**decades), value)
        value = build.select(self._has(codes, 127), build.bitcast(value, self.words), self._all(0))
        return build.bitcast(build.or_(value, build.and_(codes, self._all(-(2**31)))), self.floats)

    def _has(self, words: Any, bits: int) -> Any:
        return self._ir.icmp_unsigned("!=", self._ir.and_(words, self._all(bits)), self._all(0))

    def _all(self, number: float) -> Any:
        return (self.floats if isinstance(number, float) else self.words)([number] * self._lanes)


@intrinsic(prefer_literal=True)
def store_codes(typing: Any, codes: Any, values: Any, at: Any, lanes: Any, shift: Any, factor: Any) -> Any:
    """Encode `values * shift * factor`, for a constant number of lanes from `at` on."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        vectors = _Vectors(context, builder, lanes.literal_value)
        loaded = builder.load(vectors.pointer(values, given[1], given[2], vectors.floats), align=4)
        result = vectors.codes_of(vectors.times(vectors.times(loaded, given[4]), given[5]))
        builder.store(result, vectors.pointer(codes, given[0], given[2], vectors.bytes), align=1)

    signature = types.void(codes, values, types.int64, lanes, types.float32, types.float32)
    return (signature, generate) if isinstance(lanes, types.Literal) else None


@intrinsic(prefer_literal=True)
def store_values(typing: Any, values: Any, codes: Any, at: Any, lanes: Any, scale: Any, adding: Any) -> Any:
    """Decode a constant number of lanes from `at` on, times `scale`."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        vectors = _Vectors(context, builder, lanes.literal_value)
        loaded = builder.load(vectors.pointer(codes, given[1], given[2], vectors.bytes), align=1)
        result = vectors.times(vectors.values_of(loaded), given[4])
        out = vectors.pointer(values, given[0], given[2], vectors.floats)
        with builder.if_else(given[5]) as (adding, replacing):
            with adding:
                builder.store(builder.fadd(builder.load(out, align=4), result), out, align=4)
            with replacing:
                builder.store(result, out, align=4)

    signature = types.void(values, codes, types.int64, lanes, types.float32, types.boolean)
    return (signature, generate) if isinstance(lanes, types.Literal) else None
