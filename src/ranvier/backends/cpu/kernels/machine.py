"""What Numba lacks besides SIMD: raw addresses, atomics, calls by address, and the floating-point mode."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_ARCHITECTURE = binding.get_process_triple().split("-")[0]


def build_array(context: Any, builder: Any, kind: Any, address: Any, size: Any) -> Any:
    """IR for a one-dimensional array that owns no memory."""
    array = context.make_array(kind)(context, builder)
    item = _INT64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    populate_array(array, builder.inttoptr(address, array.data.type), [size], [item], item, meminfo=None)
    return array._getvalue()


@intrinsic
def array_at(typing: Any, address: Any, size: Any, dtype: Any) -> Any:
    """The array of `size` items that lies at an address."""
    kind = types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return build_array(context, builder, kind, *arguments[:2])

    return kind(types.int64, types.int64, dtype), generate


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, size: Any, dtype: Any) -> Any:
    """An uninitialised array of a constant size, aligned to a cache line, that lasts until the return."""
    if not isinstance(size, types.Literal):
        return None
    kind = types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            pointer = builder.alloca(context.get_data_type(kind.dtype), size.literal_value)
            pointer.align = 64
        return build_array(
            context, builder, kind, builder.ptrtoint(pointer, _INT64), _INT64(size.literal_value)
        )

    return kind(size, dtype), generate


def _item(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [at])


@intrinsic
def address_of(typing: Any, array: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(_item(context, builder, array, *arguments), _INT64)

    return types.int64(array, types.int64), generate


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of 64-bit integers. It may ignore the last ones."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        values = cgutils.unpack_tuple(builder, given[1])
        kind = ir.FunctionType(_INT64, [_INT64] * len(values))
        return builder.call(builder.inttoptr(given[0], kind.as_pointer()), values)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate


@intrinsic
def atomic_read(typing: Any, array: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_item(context, builder, array, *arguments), "acquire", 8)

    return types.int64(array, types.int64), generate


def _atomic(operation: str) -> Any:
    @intrinsic
    def change(typing: Any, array: Any, at: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = _item(context, builder, array, *arguments[:2])
            return builder.atomic_rmw(operation, pointer, arguments[2], "acq_rel")

        return types.int64(array, types.int64, types.int64), generate

    return change


# Each returns the value before the change.
atomic_add = _atomic("add")
atomic_max = _atomic("max")


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@intrinsic
def pause(typing: Any) -> Any:
    """Tell the core that this is a spin-wait loop."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if _ARCHITECTURE == "x86_64":
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif _ARCHITECTURE in ("aarch64", "arm64"):
            call_llvm(builder, "llvm.aarch64.hint", ir.VoidType(), _INT32(1))

    return types.void(), generate


# Denormal numbers, which idle moments decay into, are many times slower than zeros.
FLUSH_DENORMALS = {"x86_64": 0x8040, "aarch64": 1 << 24, "arm64": 1 << 24}.get(_ARCHITECTURE, 0)


@intrinsic
def float_mode(typing: Any) -> Any:
    """This thread's floating-point control register."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if _ARCHITECTURE == "x86_64":
            slot = cgutils.alloca_once(builder, _INT32)
            call_llvm(
                builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(slot, cgutils.voidptr_t)
            )
            return builder.zext(builder.load(slot), _INT64)
        return call_llvm(builder, "llvm.aarch64.get.fpcr", _INT64) if FLUSH_DENORMALS else _INT64(0)

    return types.int64(), generate


@intrinsic
def set_float_mode(typing: Any, mode: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if _ARCHITECTURE == "x86_64":
            slot = cgutils.alloca_once_value(builder, builder.trunc(arguments[0], _INT32))
            call_llvm(
                builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(slot, cgutils.voidptr_t)
            )
        elif FLUSH_DENORMALS:
            call_llvm(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), arguments[0])

    return types.void(types.int64), generate


@intrinsic
def trailing_zeros(typing: Any, bits: Any) -> Any:
    """The position of the lowest set bit of a number that is not zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return types.int64(types.uint64), generate


@intrinsic
def count_bits(typing: Any, bits: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, arguments: builder.ctpop(arguments[0])


@intrinsic
def rest_of(typing: Any, array: Any, at: Any) -> Any:
    """Return `array[at:]`, with its address hidden from LLVM so that it is computed only once.

    LLVM would otherwise use base + index in every instruction, which costs two micro-ops on Intel's cores.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _hidden(builder, builder.ptrtoint(_item(context, builder, array, *arguments), _INT64))
        size = builder.sub(context.make_array(array)(context, builder, arguments[0]).nitems, arguments[1])
        return build_array(context, builder, array, address, size)

    return array(array, types.int64), generate


def _hidden(builder: Any, number: Any) -> Any:
    return builder.asm(ir.FunctionType(_INT64, [_INT64]), "", "=r,0", [number], side_effect=False)


@intrinsic
def after(typing: Any, index: Any) -> Any:
    """`index + 1`, hidden from LLVM so that it does not unroll the loop.

    The end of a short list is mispredicted once in a plain loop, and up to three times in an unrolled one.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _hidden(builder, builder.add(arguments[0], _INT64(1)))

    return types.uint64(types.uint64), generate
