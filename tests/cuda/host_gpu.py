"""Stand-ins for the parts of CuPy and cuBLAS that the backend calls, so all of it runs on the host unchanged.

They are as unkind as a GPU may be: memory starts as NaN, nothing queued runs until its stream is waited for,
and a graph's nodes run in any order that its edges allow. A write just outside an allocation is caught.
"""

import ctypes
import hashlib
import random
import re
import subprocess
import weakref
from functools import partial
from graphlib import TopologicalSorter
from pathlib import Path
from types import SimpleNamespace

import numpy as np

HERE = Path(__file__).parent
MARGIN = 256
TO_DEVICE, TO_HOST = 1, 2
FLOAT32, BFLOAT16 = 0, 14
# Compiling takes longer than running. The process already holds the C library, so nothing need be linked.
QUICKLY = ["-O0", "-pipe", "-nostdlib", "-fno-exceptions", "-fno-asynchronous-unwind-tables"]


class CudaError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class CompileError(Exception):
    pass


class Compiler:
    def __init__(self, folder):
        self._folder = folder
        self.runtime = self._library((HERE / "shim.cpp").read_text(), ["-O2"], ctypes.RTLD_GLOBAL)
        self.runtime.launch.restype = ctypes.c_bool

    def module(self, source):
        entries = []
        for name, parameters in re.findall(r"__launch_bounds__\(\d+\) (\w+)\(([^)]*)\)", source):
            types = re.findall(r"(\w+\*|Index) (?:__restrict__ )?\w+,", parameters)
            arguments = "".join(f"({kind})b[{i}], " for i, kind in enumerate(types))
            entries.append(f'extern "C" void run_{name}(void** b, int rows) {{ {name}({arguments}rows); }}')
        return self._library("\n".join([(HERE / "shim.h").read_text(), source, *entries]), QUICKLY)

    def _library(self, source, options, mode=ctypes.RTLD_LOCAL):
        path = self._folder / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
        if not path.exists():
            flags = ["-std=c++17", "-shared", "-fPIC", "-fno-gnu-unique", "-Wl,-Bsymbolic-functions", "-w"]
            command = ["g++", *flags, *options, "-x", "c++", "-", "-o", path]
            result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
            if result.returncode:
                raise CompileError(result.stderr)
        return ctypes.CDLL(path, mode)


class Memory:
    def __init__(self, nbytes):
        self.nbytes, self.bytes = nbytes, np.full(nbytes + 2 * MARGIN, 0xFF, np.uint8)
        self.ptr = self.bytes.ctypes.data + MARGIN


class Stream:
    def __init__(self, gpu, non_blocking):
        self._gpu, self.ptr, self._queue = gpu, id(self), []
        gpu.streams[self.ptr] = self
        # While capturing: the graph, as each node's prerequisites, and the nodes that the next one follows.
        self._graph, self._last = None, set()

    def __enter__(self):
        self._gpu.current = self

    def __exit__(self, *exception):
        self._gpu.current = None

    def put(self, work):
        if self._graph is None:
            self._queue.append(work)
        else:
            self._graph[work], self._last = self._last, {work}

    def synchronize(self):
        assert self._graph is None, "a stream cannot be waited for while it captures"
        while self._queue:
            self._queue.pop(0)()

    def begin_capture(self):
        self._graph = {}

    def record(self):
        return self._graph, self._last

    def wait_event(self, event):
        self._graph, self._last = event[0], self._last | event[1]

    def end_capture(self):
        graph, last, self._graph, self._last = self._graph, self._last, None, set()
        assert last.union(*graph.values()) == set(graph), "a stream did not join the capture's origin"
        return SimpleNamespace(launch=lambda stream: stream.put(partial(self._replay, graph)))

    def _replay(self, graph):
        sorter, ready = (
            TopologicalSorter({node: sorted(graph[node], key=[*graph].index) for node in graph}),
            [],
        )
        sorter.prepare()
        while sorter.is_active():
            ready += sorter.get_ready()
            work = ready.pop(self._gpu.random.randrange(len(ready)))
            work()
            sorter.done(work)


class HostGpu:
    """Its attribute `cupy` stands for that module."""

    def __init__(self, compiler, capacity=2**33):
        self._compiler, self._capacity, self.random = compiler, capacity, random.Random(0)
        self._memory, self.streams = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()
        self.current, self.uploaded_bytes = None, 0
        self.count, self.chosen = 1, set()  # the GPUs that it claims to have, and those that were used
        runtime = SimpleNamespace(
            CUDARuntimeError=CudaError,
            getDeviceCount=lambda: self.count,
            getDeviceProperties=lambda number: {"name": b"host", "major": 9, "minor": 0},
            setDevice=self.chosen.add,
            memGetInfo=lambda: (self.free_bytes(), capacity),
            memsetAsync=self._fill,
            memcpyAsync=self._copy,
            memcpyHostToDevice=TO_DEVICE,
            memcpyDeviceToHost=TO_HOST,
        )
        cuda = SimpleNamespace(
            runtime=runtime,
            driver=SimpleNamespace(CUDADriverError=CudaError),
            compiler=SimpleNamespace(CompileException=CompileError),
            nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
            Memory=self._allocate,
            Stream=partial(Stream, self),
            alloc_pinned_memory=bytearray,
        )
        self.cupy = SimpleNamespace(cuda=cuda, RawModule=self._module)

    def free_bytes(self):
        return self._capacity - sum(memory.nbytes for memory in self._allocations())

    def view(self, address, count, dtype=np.uint8):
        nbytes = count * np.dtype(dtype).itemsize
        assert any(each.ptr <= address <= each.ptr + each.nbytes - nbytes for each in self._allocations())
        return np.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype)

    def _allocations(self):
        return [memory for reference in self._memory.valuerefs() if (memory := reference())]

    def _allocate(self, nbytes):
        if nbytes > self.free_bytes():
            raise CudaError(2, "out of memory")
        memory = Memory(nbytes)
        self._memory[memory.ptr] = memory
        return memory

    def _fill(self, address, byte, nbytes, stream):
        self.streams[stream].put(lambda: self.view(address, nbytes).fill(byte))

    def _copy(self, to, origin, nbytes, kind, stream):
        def work():
            self.view(to if kind == TO_DEVICE else origin, nbytes)
            ctypes.memmove(to, origin, nbytes)
            for memory in self._allocations() if kind == TO_HOST else []:
                margins = memory.bytes[:MARGIN], memory.bytes[-MARGIN:]
                assert np.min(margins) == 0xFF, "a kernel wrote out of bounds"

        self.uploaded_bytes += nbytes * (kind == TO_DEVICE)
        self.streams[stream].put(work)

    def _module(self, code, options):
        module = self._compiler.module(code)

        def launch(name, grid, block, arguments):
            self.current.put(lambda: self._run(module, name, *grid, *block, arguments))

        return SimpleNamespace(get_function=lambda name: partial(launch, name))

    def _run(self, module, name, blocks, threads, arguments):
        *addresses, rows = map(int, arguments)
        buffers, backwards = (ctypes.c_void_p * len(addresses))(*addresses), self.random.random() < 0.5
        agreed = self._compiler.runtime.launch(
            module[f"run_{name}"], buffers, rows, blocks, threads, backwards
        )
        assert agreed, f"the threads of {name} disagree about a shuffle or a barrier"


class HostCublas:
    """One handle's worth of cuBLAS, with its column-major matrices. Every call returns 0, for success."""

    def __init__(self, gpu):
        self._gpu = gpu
        self.cublasGetStatusString = SimpleNamespace()

    def cublasCreate_v2(self, handle):
        return 0

    cublasDestroy_v2 = cublasCreate_v2

    def cublasSetStream_v2(self, handle, stream):
        self._stream, self._workspace = stream.value, None
        return 0

    def cublasSetWorkspace_v2(self, handle, address, nbytes):
        self._workspace = self._gpu.view(address.value, nbytes.value)
        return 0

    def cublasGemmEx(self, handle, turn_a, turn_b, m, n, k, alpha, *others):
        a, b, beta, c = others[:3], others[3:6], others[6], others[7:10]
        assert self._workspace is not None, "without a workspace, cuBLAS allocates during a capture"
        assert (alpha._obj.value, beta._obj.value, c[1]) == (1, 0, FLOAT32)

        def work():
            left = self._matrix(*a, k, m).T if turn_a else self._matrix(*a, m, k)
            right = self._matrix(*b, n, k).T if turn_b else self._matrix(*b, k, n)
            with np.errstate(all="ignore"):
                self._matrix(*c, m, n)[...] = left @ right

        self._gpu.streams[self._stream].put(work)
        return 0

    def _matrix(self, address, data_type, leading, rows, columns):
        assert leading >= rows
        words = self._gpu.view(
            address.value, leading * columns, {FLOAT32: np.uint32, BFLOAT16: np.uint16}[data_type]
        )
        if data_type == BFLOAT16:
            words = words.astype(np.uint32) << 16
        return words.view(np.float32).reshape(columns, leading)[:, :rows].T
