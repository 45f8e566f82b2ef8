"""SIMD for Numba. A `Block` is some rows of one tile, held in registers; a vector is a block of one row.

A result has the shape of the first operand, or of the addend: other operands are repeated or cut to fit, and
LLVM drops the loads of what is cut. Loads and stores check their bounds only when Numba's own checks are on
(NUMBA_BOUNDSCHECK=1).
"""

import operator
from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_model

from ranvier.backends.cpu.kernels.machine import call_llvm

CPU_NAME: str = config.CPU_NAME or binding.get_host_cpu_name()
CPU_FEATURES: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

# LANES floats fill a register, a tile is TILE floats wide, and a matmul keeps ROWS tile rows in registers.
# Tiles are as wide as the registers allow, because a sparse layer reads its lists once for each.
if "+avx512f" in CPU_FEATURES.split(","):
    LANES, TILE, ROWS = 16, 64, 4  # 16 of 32 registers
elif "+avx" in CPU_FEATURES.split(","):
    LANES, TILE, ROWS = 8, 32, 2  # 8 of 16
else:
    LANES, TILE, ROWS = 4, 32, 2  # NEON: 16 of 32
LINE = 16  # floats in a cache line
HAS_BF16 = LANES == 16 and "+avx512bf16" in CPU_FEATURES.split(",")

_FLOAT, _INT16, _INT32, _INT64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_VECTOR, _WORDS = ir.VectorType(_FLOAT, TILE), ir.VectorType(_INT32, TILE)


class Block(types.Type):
    def __init__(self, rows: int, lanes: int = TILE) -> None:
        self.rows, self.lanes = rows, lanes
        super().__init__(name=f"Block{rows}x{lanes}")


@register_model(Block)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block: Block) -> None:
        super().__init__(manager, block, ir.ArrayType(ir.VectorType(_FLOAT, block.lanes), block.rows))


def split(builder: Any, block: Any, shape: Block | None = None) -> list[Any]:
    """Return a block's vectors, repeated or cut to fit `shape`. Missing lanes are zero."""
    vectors = [builder.extract_value(block, i) for i in range(block.type.count)]
    lanes = block.type.element.count
    if shape and shape.lanes != lanes:
        taken = [min(lane, lanes) for lane in range(shape.lanes)]
        vectors = [shuffle(builder, vector, vector.type(None), taken) for vector in vectors]
    return vectors * shape.rows if shape and len(vectors) == 1 else vectors


def point_at(context: Any, builder: Any, kind: Any, array: Any, at: Any, offset: int, vector: Any) -> Any:
    """The address of `array[at + offset]`, as a pointer to a scalar or a vector."""
    assert kind.dtype == types.float32 and kind.ndim == 1 and kind.layout == "C"
    array = context.make_array(kind)(context, builder, array)
    at = builder.add(at, _INT64(offset))
    if config.BOUNDSCHECK:
        for index in (at, builder.add(at, _INT64(getattr(vector, "count", 1) - 1))):
            cgutils.do_boundscheck(context, builder, index, array.nitems)
    return builder.bitcast(builder.gep(array.data, [at], inbounds=True), vector.as_pointer())


def repeat(builder: Any, scalar: Any, lanes: int = TILE) -> Any:
    """IR for a vector with `scalar` in every lane."""
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, _INT32(0))
    return shuffle(builder, first, first, [0] * lanes)


def call_math(builder: Any, name: str, *vectors: Any) -> Any:
    """IR for one of LLVM's float functions, such as `fmuladd`."""
    kind = vectors[0].type
    return call_llvm(builder, f"llvm.{name}.v{kind.count}f32", kind, *vectors)


def shuffle(builder: Any, left: Any, right: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_INT32, len(lanes))(list(lanes)))


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """A vector with `value` in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.pack_array(builder, [repeat(builder, arguments[0])])

    return Block(1)(types.float32), generate


@intrinsic(prefer_literal=True)
def stack(typing: Any, vector: Any, rows: Any) -> Any:
    """A block of a constant number of copies of a vector."""
    if not isinstance(rows, types.Literal):
        return None
    return Block(rows.literal_value, vector.lanes)(vector, rows), _fit


@intrinsic
def first_half(typing: Any, block: Any) -> Any:
    """The first half of the lanes. Sums that start from it cost half as much."""
    return Block(block.rows, TILE // 2)(block), _fit


@intrinsic
def first_register(typing: Any, block: Any) -> Any:
    return Block(block.rows, LANES)(block), _fit


@intrinsic
def as_wide_as(typing: Any, block: Any, other: Any) -> Any:
    return Block(block.rows, other.lanes)(block, other), _fit


def _fit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return cgutils.pack_array(builder, split(builder, arguments[0], signature.return_type))


def _loader(rows: int) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = (context, builder, signature.args[0], arguments[0], arguments[1])
        pointers = [point_at(*place, row * TILE, _VECTOR) for row in range(rows)]
        return cgutils.pack_array(builder, [builder.load(pointer, align=4) for pointer in pointers])

    return generate


@intrinsic
def load(typing: Any, array: Any, at: Any) -> Any:
    """The vector that starts at `array[at]`."""
    return Block(1)(array, types.int64), _loader(1)


@intrinsic(prefer_literal=True)
def load_rows(typing: Any, array: Any, at: Any, rows: Any) -> Any:
    """The block of a constant number of rows that starts at `array[at]`."""
    if not isinstance(rows, types.Literal):
        return None
    return Block(rows.literal_value)(array, types.int64, rows), _loader(rows.literal_value)


@intrinsic
def store(typing: Any, array: Any, at: Any, block: Any) -> Any:
    """Write whole rows of a tile, with zeros after the block's lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for row, vector in enumerate(split(builder, arguments[2], Block(block.rows))):
            pointer = point_at(context, builder, array, arguments[0], arguments[1], row * TILE, _VECTOR)
            builder.store(vector, pointer, align=4)

    return types.void(array, types.int64, block), generate


@intrinsic
def load_register(typing: Any, array: Any, at: Any) -> Any:
    """The LANES floats from `array[at]` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = point_at(
            context, builder, array, arguments[0], arguments[1], 0, ir.VectorType(_FLOAT, LANES)
        )
        return cgutils.pack_array(builder, [builder.load(pointer, align=4)])

    return Block(1, LANES)(array, types.int64), generate


@intrinsic
def add_to(typing: Any, array: Any, at: Any, vector: Any) -> Any:
    """Add a vector to the floats from `array[at]` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (addend,) = split(builder, arguments[2])
        pointer = point_at(context, builder, array, arguments[0], arguments[1], 0, addend.type)
        builder.store(
            builder.fadd(builder.load(pointer, align=4), addend, flags=("contract",)), pointer, align=4
        )

    return types.void(array, types.int64, vector), generate


def _define_outer(multiply_add: Callable[..., Any]) -> Any:
    @intrinsic
    def add(typing: Any, block: Any, array: Any, at: Any, stride: Any, vector: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            (right,), sums = split(builder, arguments[4], Block(1, block.lanes)), []
            for row, total in enumerate(split(builder, arguments[0])):
                index = builder.add(arguments[2], builder.mul(arguments[3], _INT64(row)))
                left = builder.load(point_at(context, builder, array, arguments[1], index, 0, _FLOAT))
                sums.append(multiply_add(builder, repeat(builder, left, block.lanes), right, total))
            return cgutils.pack_array(builder, sums)

        return block(block, array, types.int64, types.int64, vector), generate

    return add


def _registers(builder: Any, vector: Any) -> list[Any]:
    return [shuffle(builder, vector, vector, range(i, i + LANES)) for i in range(0, vector.type.count, LANES)]


def join(builder: Any, vectors: list[Any]) -> Any:
    if len(vectors) == 1:
        return vectors[0]
    left, right = join(builder, vectors[: len(vectors) // 2]), join(builder, vectors[len(vectors) // 2 :])
    return shuffle(builder, left, right, range(2 * left.type.count))


def _dot_pairs(builder: Any, left: Any, right: Any, total: Any) -> Any:
    words = ir.VectorType(_INT32, total.type.count)
    factors = [builder.bitcast(each, words) for each in (left, right)]
    if HAS_BF16:
        steps = zip(*(_registers(builder, each) for each in (total, *factors)), strict=True)
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return join(builder, [call_llvm(builder, name, step[0].type, *step) for step in steps])
    for take, operand in (builder.and_, -(2**16)), (builder.shl, 16):
        halves = (builder.bitcast(take(each, words(operand)), total.type) for each in factors)
        total = call_math(builder, "fmuladd", *halves, total)
    return total


# `block[i] + array[at + i * stride] * vector` for each row `i`: one step of a matrix product.
add_outer = _define_outer(lambda builder, *operands: call_math(builder, "fmuladd", *operands))
# Two such steps at once, where each 32-bit lane holds a pair of bf16 numbers.
add_outer_pairs = _define_outer(_dot_pairs)


def _round_to_bf16(builder: Any, low: Any, high: Any) -> Any:
    """Round two registers to one of bf16. Ties go to even, NaN stays NaN, and denormals become zero."""
    halves, words = ir.VectorType(_INT16, 2 * LANES), ir.VectorType(_INT32, 2 * LANES)
    if HAS_BF16:
        return call_llvm(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", halves, high, low)
    bits = builder.bitcast(join(builder, [low, high]), words)
    size, odd = builder.and_(bits, words(2**31 - 1)), builder.and_(builder.lshr(bits, words(16)), words(1))
    rounded = builder.add(bits, builder.add(odd, words(0x7FFF)))
    rounded = builder.select(builder.icmp_unsigned(">", size, words(0x7F800000)), words(-1), rounded)
    rounded = builder.select(builder.icmp_unsigned("<", size, words(0x00800000)), words(0), rounded)
    return builder.trunc(builder.lshr(rounded, words(16)), halves)


def _define_pairing(across: bool) -> Any:
    @intrinsic
    def pair(typing: Any, first: Any, second: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            one, other = (_registers(builder, *split(builder, each)) for each in arguments)
            lows, highs = (one, other) if across else ((one + other)[::2], (one + other)[1::2])
            rounded = [_round_to_bf16(builder, *each) for each in zip(lows, highs, strict=True)]
            order = [i // 2 + i % 2 * LANES if across else i for i in range(2 * LANES)]
            pairs = join(builder, [shuffle(builder, each, each, order) for each in rounded])
            return cgutils.pack_array(builder, [builder.bitcast(pairs, _VECTOR)])

        return first(first, second), generate

    return pair


# These round two vectors to one vector of bf16 pairs. `pair_rows` pairs the same lane of both vectors, and
# `pair_columns` pairs adjacent lanes of each.
pair_rows, pair_columns = _define_pairing(across=True), _define_pairing(across=False)


@intrinsic(prefer_literal=True)
def add_products(typing: Any, block: Any, left: Any, left_at: Any, right: Any, right_at: Any, n: Any) -> Any:
    """Add row `i` of `left` times row `j` of `right` to `block[i * n + j]`: one step of many dot products."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def rows(kind: Any, array: Any, at: Any, count: int) -> list[Any]:
            vector = arguments[0].type.element
            pointers = (
                point_at(context, builder, kind, array, at, row * TILE, vector) for row in range(count)
            )
            return [builder.load(pointer, align=4) for pointer in pointers]

        lefts = rows(left, arguments[1], arguments[2], block.rows // n.literal_value)
        factors = product(lefts, rows(right, arguments[3], arguments[4], n.literal_value))
        steps = zip(factors, split(builder, arguments[0]), strict=True)
        return cgutils.pack_array(
            builder, [call_math(builder, "fmuladd", *pair, sums) for pair, sums in steps]
        )

    signature = block(block, left, types.int64, right, types.int64, n)
    return (signature, generate) if isinstance(n, types.Literal) else None


@intrinsic
def fma(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = zip(*(split(builder, block, addend) for block in arguments), strict=True)
        return cgutils.pack_array(builder, [call_math(builder, "fmuladd", *row) for row in rows])

    return addend(left, right, addend), generate


def _define_operator(instruction: str, *operators: Any) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            rows = zip(*(split(builder, block, left) for block in arguments), strict=True)
            return cgutils.pack_array(builder, [getattr(builder, instruction)(*row) for row in rows])

        return left(left, right), generate

    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba compares this signature with the lambda's
        return (lambda left, right: apply(left, right)) if isinstance(left, Block) else None

    for each in operators:
        overload(each, jit_options={"forceinline": True, "_nrt": False})(choose)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fmul", operator.mul)


@intrinsic
def keep_lanes(typing: Any, vector: Any, count: Any, filler: Any) -> Any:
    """The vector with `filler` after its first `count` lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = ir.VectorType(_INT32, TILE)(list(range(TILE)))
        kept = builder.icmp_signed("<", lanes, repeat(builder, arguments[1]))
        return cgutils.pack_array(
            builder, [builder.select(kept, *split(builder, arguments[0]), repeat(builder, arguments[2]))]
        )

    return vector(vector, types.int32, types.float32), generate


@intrinsic
def nonzero_lanes(typing: Any, block: Any) -> Any:
    """Return a mask with a bit for each lane, set if any row's bits in that lane are not all zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        merged = reduce(builder.or_, (builder.bitcast(row, _WORDS) for row in split(builder, arguments[0])))
        flags = builder.icmp_unsigned("!=", merged, _WORDS(None))
        return builder.zext(builder.bitcast(flags, ir.IntType(TILE)), _INT64)

    return types.uint64(block), generate


@intrinsic
def list_nonzero_rows(typing: Any, out: Any, array: Any, rows: Any) -> Any:
    """Set bit `row` of `out[lane]` where `array[row * TILE + lane]` has a bit set. `rows` is at most 64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.VectorType(_INT64, TILE)
        found = cgutils.alloca_once_value(builder, kind(None))
        with cgutils.for_range(builder, arguments[2]) as loop:
            at = builder.mul(loop.index, _INT64(TILE))
            words = builder.load(point_at(context, builder, array, arguments[1], at, 0, _WORDS), align=4)
            before, bit = builder.load(found), repeat(builder, builder.shl(_INT64(1), loop.index))
            flags = builder.icmp_unsigned("!=", words, _WORDS(None))
            builder.store(builder.select(flags, builder.or_(before, bit), before), found)
        data = context.make_array(out)(context, builder, arguments[0]).data
        builder.store(builder.load(found), builder.bitcast(data, kind.as_pointer()), align=8)

    return types.void(out, array, types.int64), generate


def _fold(builder: Any, combine: Callable[[Any, Any], Any], vector: Any) -> Any:
    while (lanes := vector.type.count) > 1:
        halves = (range(lanes // 2), range(lanes // 2, lanes))
        vector = combine(*(shuffle(builder, vector, vector, half) for half in halves))
    return builder.extract_element(vector, _INT32(0))


@intrinsic
def sum_of_lanes(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _fold(builder, builder.fadd, *split(builder, arguments[0]))

    return types.float32(vector), generate


@intrinsic
def largest_lane(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def larger(left: Any, right: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", left, right), left, right)

        return _fold(builder, larger, *split(builder, arguments[0]))

    return types.float32(vector), generate


@intrinsic(prefer_literal=True)
def add_row_sums(typing: Any, array: Any, at: Any, n: Any, block: Any) -> Any:
    """Add the sum of `block[i * n + j]` to column `j` of row `i`, counted from `array[at]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for place, vector in enumerate(split(builder, arguments[3])):
            i, j = divmod(place, n.literal_value)
            pointer = point_at(context, builder, array, arguments[0], arguments[1], i * TILE + j, _FLOAT)
            builder.store(builder.fadd(builder.load(pointer), _fold(builder, builder.fadd, vector)), pointer)

    return (types.void(array, types.int64, n, block), generate) if isinstance(n, types.Literal) else None


@intrinsic
def transpose(typing: Any, out: Any, out_at: Any, source: Any, source_at: Any) -> Any:
    """Copy a square of LANES by LANES floats, transposed. Rows are TILE floats apart on both sides."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def pointers(kind: Any, array: Any, at: Any) -> list[Any]:
            register = ir.VectorType(_FLOAT, LANES)
            return [point_at(context, builder, kind, array, at, row * TILE, register) for row in range(LANES)]

        rows = [builder.load(pointer, align=4) for pointer in pointers(source, *arguments[2:])]
        # Each round swaps the off-diagonal squares of one size.
        for size in (1 << power for power in range(LANES.bit_length() - 1)):
            upper = [LANES + lane - size if lane & size else lane for lane in range(LANES)]
            lower = [LANES + lane if lane & size else lane + size for lane in range(LANES)]
            rows = [
                shuffle(builder, rows[row & ~size], rows[row | size], lower if row & size else upper)
                for row in range(LANES)
            ]
        for row, pointer in zip(rows, pointers(out, *arguments[:2]), strict=True):
            builder.store(row, pointer, align=4)

    return types.void(out, types.int64, source, types.int64), generate


@intrinsic
def prefetch(typing: Any, array: Any, at: Any) -> Any:
    """Start bringing the line of `array[at]` into the cache. Any index is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        prefetch_address(builder, builder.gep(data, [arguments[1]]))

    return types.void(array, types.int64), generate


def prefetch_address(builder: Any, pointer: Any) -> None:
    manner = _INT32(0), _INT32(3), _INT32(1)  # to read, into L1, as data
    call_llvm(
        builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(pointer, cgutils.voidptr_t), *manner
    )
