"""A stand-in for the GPU, on which the executor and the kernels' own source run unchanged.

It is stricter than a GPU: memory starts as NaN, a write just outside a buffer is caught, and launches run in
any order that their stated prerequisites allow.
"""

import ctypes
import hashlib
import random
import subprocess
import weakref
from graphlib import TopologicalSorter
from pathlib import Path

import numpy as np

from ranvier.backends.cuda.launches import Kernel, prerequisites

HERE = Path(__file__).parent
MARGIN = 256


class Compiler:
    def __init__(self, folder):
        self._folder = folder
        self.runtime = self._library((HERE / "shim.cpp").read_text(), "-O2", ctypes.RTLD_GLOBAL)
        self.runtime.launch.restype = ctypes.c_bool

    def module(self, source, kernels):
        entries = [
            f'extern "C" void run_{kernel.name}(void** b, int rows) {{ {kernel.name}('
            + "".join(f"({buffer.ctype}*)b[{i}], " for i, buffer in enumerate(kernel.buffers))
            + "rows); }"
            for kernel in kernels
        ]
        return self._library("\n".join([(HERE / "shim.h").read_text(), source, *entries]), "-O0")

    def _library(self, source, optimization, mode=ctypes.RTLD_LOCAL):
        path = self._folder / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
        if not path.exists():
            flags = ["-std=c++17", "-shared", "-fPIC", "-fno-gnu-unique", "-Wl,-Bsymbolic-functions", "-w"]
            command = ["g++", *flags, optimization, "-x", "c++", "-", "-o", path]
            result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
            assert result.returncode == 0, result.stderr[:4000]
        return ctypes.CDLL(path, mode)


class Memory:
    def __init__(self, nbytes, zeroed):
        self.nbytes, self._bytes = nbytes, np.full(nbytes + 2 * MARGIN, 0xFF, np.uint8)
        self.ptr = self._bytes.ctypes.data + MARGIN
        if zeroed:
            self._bytes[MARGIN:-MARGIN] = 0

    def margins_are_intact(self):
        return self._bytes[:MARGIN].min() == self._bytes[-MARGIN:].min() == 0xFF


class HostDevice:
    def __init__(self, compiler, seed=0, capacity=2**33):
        self._compiler, self._random, self._capacity = compiler, random.Random(seed), capacity
        self._memory = weakref.WeakSet()
        self.uploaded_bytes = 0

    def free_bytes(self):
        return self._capacity - sum(memory.nbytes for memory in self._memory)

    def allocate(self, nbytes, zeroed=False):
        assert 0 < nbytes <= self.free_bytes()
        self._memory.add(memory := Memory(nbytes, zeroed))
        return memory

    def upload(self, address, array):
        self.uploaded_bytes += array.nbytes
        self._view(address, array.shape, array.dtype)[...] = array

    def download(self, out, address):
        assert all(memory.margins_are_intact() for memory in self._memory), "a kernel wrote out of bounds"
        out[...] = self._view(address, out.shape, out.dtype)

    def load(self, source, launches, addresses, batch_size):
        module = self._compiler.module(source, [each for each in launches if isinstance(each, Kernel)])
        waits = dict(enumerate(prerequisites(launches)))

        def step(rows):
            assert 1 <= rows <= batch_size
            sorter, ready = TopologicalSorter(waits), []
            sorter.prepare()
            while sorter.is_active():
                ready += sorter.get_ready()
                position = ready.pop(self._random.randrange(len(ready)))
                if isinstance(launches[position], Kernel):
                    self._run_kernel(module, launches[position], addresses, rows)
                else:
                    self._multiply(launches[position], addresses, rows)
                sorter.done(position)

        return step

    def close(self):
        pass

    def _run_kernel(self, module, kernel, addresses, rows):
        buffers = (ctypes.c_void_p * len(kernel.buffers))(*(addresses[each] for each in kernel.buffers))
        entry, backwards = getattr(module, f"run_{kernel.name}"), self._random.random() < 0.5
        agreed = self._compiler.runtime.launch(entry, buffers, rows, kernel.blocks, kernel.threads, backwards)
        assert agreed, f"the threads of {kernel.name} disagree about a shuffle or a barrier"

    def _multiply(self, product, addresses, rows):
        def read(matrix):
            shape, address = (matrix.rows or rows, matrix.columns), addresses[matrix.buffer]
            if matrix.buffer.ctype == "Bfloat16":
                stored = (self._view(address, shape, np.uint16).astype(np.uint32) << 16).view(np.float32)
            else:
                stored = self._view(address, shape, np.float32)
            return stored.T if matrix.transposed else stored

        with np.errstate(all="ignore"):
            result = read(product.left) @ read(product.right)
        self._view(addresses[product.out], result.shape, np.float32)[...] = result

    def _view(self, address, shape, dtype):
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        assert any(each.ptr <= address <= each.ptr + each.nbytes - nbytes for each in list(self._memory))
        return np.ndarray(shape, dtype, (ctypes.c_char * nbytes).from_address(address))
