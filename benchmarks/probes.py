"""What this machine can do at best: loops of nothing but multiply-adds, loads, or loads and stores."""

import ctypes
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from llvmlite import binding

TRIES = 7
# Three vectors of four registers each: enough sums to hide an instruction's latency, and none spills.
SUMS, REGISTERS = range(3), 4
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)

_BODIES = {
    "multiply": "%newI = call VECTOR @llvm.fma(VECTOR %sumI, VECTOR %one, VECTOR %one)",
    "read": "%xI = load VECTOR, ptr %atI, align 64\n%newI = fadd VECTOR %sumI, %xI",
    "update": "%xI = load VECTOR, ptr %atI, align 64\n%yI = fadd VECTOR %xI, %one\n"
    "store VECTOR %yI, ptr %atI, align 64\n%newI = bitcast VECTOR %sumI to VECTOR",
}


def _for_each_sum(line: str) -> str:
    return "\n".join(line.replace("I", str(i)) for i in SUMS)


def _source(body: str, floats: int) -> str:
    """A function of (data, vectors, passes) that walks the vectors, a few at a time, so many times."""
    return f"""
    declare VECTOR @llvm.fma(VECTOR, VECTOR, VECTOR)
    define void @probe(ptr %data, i64 %vectors, i64 %passes) "min-legal-vector-width"="512" {{
    entry:
      %scalar = load float, ptr %data
      %first = insertelement VECTOR poison, float %scalar, i32 0
      %one = shufflevector VECTOR %first, VECTOR poison, <{floats} x i32> zeroinitializer
      {_for_each_sum("%homeI = getelementptr VECTOR, ptr %data, i64 I")}
      {_for_each_sum("%startI = load VECTOR, ptr %homeI, align 64")}
      br label %loop
    loop:
      %place = phi i64 [0, %entry], [%wrapped, %loop]
      %pass = phi i64 [0, %entry], [%done, %loop]
      {_for_each_sum("%sumI = phi VECTOR [%startI, %entry], [%newI, %loop]")}
      {_for_each_sum("%atI = getelementptr VECTOR, ptr %homeI, i64 %place")}
      {_for_each_sum(body)}
      %next = add i64 %place, {len(SUMS)}
      %ends = icmp eq i64 %next, %vectors
      %wrapped = select i1 %ends, i64 0, i64 %next
      %carry = zext i1 %ends to i64
      %done = add i64 %pass, %carry
      %stops = icmp eq i64 %done, %passes
      br i1 %stops, label %exit, label %loop
    exit:
      {_for_each_sum("store VECTOR %newI, ptr %homeI, align 64")}
      ret void
    }}""".replace("VECTOR", f"<{floats} x float>").replace("llvm.fma", f"llvm.fma.v{floats}f32")


@cache
def _compiled(kind: str) -> tuple[Callable[[int, int, int], None], int, object]:
    """The probe, the floats in its vectors, and the engine that owns its code. It obeys `--avx2`."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    name = os.environ.get("NUMBA_CPU_NAME", binding.get_host_cpu_name())
    features = os.environ.get("NUMBA_CPU_FEATURES", binding.get_host_cpu_features().flatten())
    floats = REGISTERS * (16 if "+avx512f" in features else 8 if "+avx" in features else 4)
    machine = binding.Target.from_default_triple().create_target_machine(name, features, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(_source(_BODIES[kind], floats)), machine)
    engine.finalize_object()
    return _SIGNATURE(engine.get_function_address("probe")), floats, engine


def floats_a_second(kind: str, threads: int, floats_each: int, total: float) -> float:
    """The best rate of some tries, in each of which every thread goes through about `total` floats."""
    probe, floats, _ = _compiled(kind)
    vectors = len(SUMS) * max(floats_each // (len(SUMS) * floats), 1)
    passes = max(int(total / (vectors * floats)), 1)
    buffers = [np.full(vectors * floats + 16, 0, np.float32) for _ in range(threads)]
    addresses = [-(-buffer.ctypes.data // 64) * 64 for buffer in buffers]
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(TRIES):
            start = time.perf_counter()
            list(pool.map(lambda address: probe(address, vectors, passes), addresses))
            seconds.append(time.perf_counter() - start)
    return threads * passes * vectors * floats / min(seconds)
