"""SIMD for Numba. A `Block` is some rows of one tile, held in registers; a vector is a block of one row.

Arithmetic between blocks repeats a one-row operand. Loads and stores check their bounds only when Numba's
own checks are on (NUMBA_BOUNDSCHECK=1).
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_model

CPU_NAME: str = config.CPU_NAME or binding.get_host_cpu_name()
CPU_FEATURES: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

# LANES floats fill a register, a tile is TILE floats wide, and a product keeps ROWS of them in registers.
if "+avx512f" in CPU_FEATURES.split(","):
    LANES, TILE, ROWS = 16, 32, 8  # 16 of 32 registers
elif "+avx" in CPU_FEATURES.split(","):
    LANES, TILE, ROWS = 8, 16, 4  # 8 of 16
else:
    LANES, TILE, ROWS = 4, 16, 4  # NEON: 16 of 32
LINE = 16  # floats in a cache line

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, TILE)


class Block(types.Type):
    def __init__(self, rows: int) -> None:
        self.rows = rows
        super().__init__(name=f"Block{rows}x{TILE}")


@register_model(Block)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block: Block) -> None:
        super().__init__(manager, block, ir.ArrayType(_VECTOR, block.rows))


def _split(builder: Any, block: Any, rows: int | None = None) -> list[Any]:
    vectors = [builder.extract_value(block, i) for i in range(block.type.count)]
    return vectors * rows if rows and len(vectors) == 1 else vectors


def _pointer(context: Any, builder: Any, kind: Any, array: Any, at: Any, offset: int, vector: Any) -> Any:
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
    return _shuffle(builder, first, first, [0] * lanes)


def call_math(builder: Any, name: str, *vectors: Any) -> Any:
    """IR for one of LLVM's float functions, such as `fmuladd`."""
    kind = vectors[0].type
    signature = ir.FunctionType(kind, [kind] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{kind.count}f32")
    return builder.call(function, vectors)


def _shuffle(builder: Any, left: Any, right: Any, lanes: Any) -> Any:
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

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.pack_array(builder, _split(builder, arguments[0], rows.literal_value))

    return (Block(rows.literal_value)(vector, rows), generate) if isinstance(rows, types.Literal) else None


def _loader(rows: int) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = (context, builder, signature.args[0], arguments[0], arguments[1])
        pointers = [_pointer(*place, row * TILE, _VECTOR) for row in range(rows)]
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
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for row, vector in enumerate(_split(builder, arguments[2])):
            pointer = _pointer(context, builder, array, arguments[0], arguments[1], row * TILE, _VECTOR)
            builder.store(vector, pointer, align=4)

    return types.void(array, types.int64, block), generate


@intrinsic
def add_outer(typing: Any, block: Any, array: Any, at: Any, stride: Any, vector: Any) -> Any:
    """`block[i] + array[at + i * stride] * vector` for each row `i`: one step of a matrix product."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (right,), sums = _split(builder, arguments[4]), []
        for row, total in enumerate(_split(builder, arguments[0])):
            index = builder.add(arguments[2], builder.mul(arguments[3], _INT64(row)))
            left = builder.load(_pointer(context, builder, array, arguments[1], index, 0, _FLOAT))
            sums.append(call_math(builder, "fmuladd", repeat(builder, left), right, total))
        return cgutils.pack_array(builder, sums)

    return block(block, array, types.int64, types.int64, vector), generate


@intrinsic
def fma(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = zip(*(_split(builder, block, addend.rows) for block in arguments), strict=True)
        return cgutils.pack_array(builder, [call_math(builder, "fmuladd", *row) for row in rows])

    return addend(left, right, addend), generate


def _define_operator(instruction: str, *operators: Any) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            rows = zip(*(_split(builder, block, left.rows) for block in arguments), strict=True)
            return cgutils.pack_array(builder, [getattr(builder, instruction)(*row) for row in rows])

        return left(left, right), generate

    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba compares this signature with the lambda's
        return (lambda left, right: apply(left, right)) if isinstance(left, Block) else None

    for each in operators:
        overload(each, jit_options={"forceinline": True, "_nrt": False})(choose)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fmul", operator.mul)


@intrinsic
def keep_lanes(typing: Any, vector: Any, count: Any) -> Any:
    """The vector with zeros after its first `count` lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = ir.VectorType(_INT32, TILE)(list(range(TILE)))
        kept = builder.icmp_signed("<", lanes, repeat(builder, arguments[1]))
        return cgutils.pack_array(
            builder, [builder.select(kept, *_split(builder, arguments[0]), _VECTOR(None))]
        )

    return vector(vector, types.int32), generate


@intrinsic
def add_row_sums(typing: Any, array: Any, at: Any, stride: Any, block: Any) -> Any:
    """`array[at + i * stride] += sum(block[i])` for each row `i`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for row, vector in enumerate(_split(builder, arguments[3])):
            while (lanes := vector.type.count) > 1:
                halves = (range(lanes // 2), range(lanes // 2, lanes))
                vector = builder.fadd(*(_shuffle(builder, vector, vector, half) for half in halves))
            index = builder.add(arguments[1], builder.mul(arguments[2], _INT64(row)))
            pointer = _pointer(context, builder, array, arguments[0], index, 0, _FLOAT)
            builder.store(
                builder.fadd(builder.load(pointer), builder.extract_element(vector, _INT32(0))), pointer
            )

    return types.void(array, types.int64, types.int64, block), generate


@intrinsic
def transpose(typing: Any, out: Any, out_at: Any, source: Any, source_at: Any) -> Any:
    """Copy a square of LANES by LANES floats, transposed. Rows are TILE floats apart on both sides."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def pointers(kind: Any, array: Any, at: Any) -> list[Any]:
            register = ir.VectorType(_FLOAT, LANES)
            return [_pointer(context, builder, kind, array, at, row * TILE, register) for row in range(LANES)]

        rows = [builder.load(pointer, align=4) for pointer in pointers(source, *arguments[2:])]
        # Each round swaps the off-diagonal squares of one size.
        for size in (1 << power for power in range(LANES.bit_length() - 1)):
            upper = [LANES + lane - size if lane & size else lane for lane in range(LANES)]
            lower = [LANES + lane if lane & size else lane + size for lane in range(LANES)]
            rows = [
                _shuffle(builder, rows[row & ~size], rows[row | size], lower if row & size else upper)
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
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INT32(0), _INT32(2), _INT32(1)])  # to read, into L2, as data

    return types.void(array, types.int64), generate
