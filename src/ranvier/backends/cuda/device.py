"""Access to the GPU. All code that needs CuPy or a driver is here and in `cublas`."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ranvier.backends.cuda.cublas import INSTALL_CUPY, Cublas
from ranvier.backends.cuda.launches import THREADS, Buffer, Gemm, Kernel, Launch, prerequisites
from ranvier.errors import InputError, TrainingError, spell_option

_STAGING_BYTES = 2**22
_OUT_OF_MEMORY, _OLD_DRIVER = 2, 35
_LEAST_CAPABILITY, _LEAST_CAPABILITY_OF_CUDA_13 = 60, 75
_INSTALL_CUDA_12 = 'run `pip install "cupy-cuda12x[ctk]"` in a new environment'

# Device memory: it has an address, `ptr`, and is freed with its last reference.
Memory = Any


def open_device(place: int = 0) -> "Device":
    """Open the GPU with index `place`, modulo the number of visible GPUs. An error says what is missing."""
    try:
        import cupy
    except ImportError as error:
        reason = "is not installed" if error.name == "cupy" else f"does not load ({_first_line(error)})"
        raise InputError(
            f"the cuda device needs CuPy, which {reason}; {INSTALL_CUPY}, "
            f"or use {spell_option('device', 'cpu')}"
        ) from None
    runtime = cupy.cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status == _OLD_DRIVER and (driver := runtime.driverGetVersion()):
            raise InputError(
                f"the NVIDIA driver supports CUDA {driver // 1000}.{driver % 1000 // 10}, which is too old "
                f"for this CuPy; update the driver, or, to use CUDA 12, {_INSTALL_CUDA_12}"
            ) from None
        cause = "there is no NVIDIA driver" if error.status == _OLD_DRIVER else _first_line(error)
        raise InputError(
            f"no NVIDIA GPU was found ({cause}); check `nvidia-smi` and CUDA_VISIBLE_DEVICES, "
            f"or use {spell_option('device', 'cpu')}"
        ) from None
    try:
        version = cupy.cuda.nvrtc.getVersion()[0]  # CuPy would look for it only at the first step
    except RuntimeError:
        raise InputError(f"NVRTC, the CUDA compiler, was not found; {INSTALL_CUPY}") from None
    device = Device(cupy, place % count)
    card = f"{device.kind().decode()} has the compute capability {device.capability / 10}"
    if device.capability < _LEAST_CAPABILITY:
        remedy = spell_option("device", "cpu")
        raise InputError(f"{card}, but Ranvier needs at least {_LEAST_CAPABILITY / 10}; use {remedy}")
    if version >= 13 and device.capability < _LEAST_CAPABILITY_OF_CUDA_13:
        raise InputError(f"{card}, which CUDA {version} no longer supports; {_INSTALL_CUDA_12}")
    return device


def _first_line(error: Exception) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip(" =")), type(error).__name__)


def _first_error(log: str) -> str:
    """Return a compiler log's first error, without its line number, which refers to generated code."""
    return log.partition("error: ")[2].partition("\n")[0] or log


class Device:
    """One executor's GPU streams. A second thread may call only `allocate`, `upload` and `free_bytes`."""

    def __init__(self, cupy: Any, number: int) -> None:
        self._cupy, self._runtime, self._number = cupy, cupy.cuda.runtime, number
        self._uploads = threading.local()
        with self._error_context():
            self._stream, properties = self._new_stream(), self._runtime.getDeviceProperties(number)
        self.capability: int = 10 * properties["major"] + properties["minor"]
        self._cublas: Cublas | None = None

    def free_bytes(self) -> int:
        with self._error_context():
            return int(self._runtime.memGetInfo()[0])

    def kind(self) -> bytes:
        with self._error_context():
            return bytes(self._runtime.getDeviceProperties(self._number)["name"])

    def pinned(self, nbytes: int) -> np.ndarray:
        """Allocate page-locked host memory, which the GPU copies to and from at full speed."""
        with self._error_context():
            return np.frombuffer(self._cupy.cuda.alloc_pinned_memory(max(nbytes, 1)), np.uint8)[:nbytes]

    def clear(self, address: int, nbytes: int) -> None:
        with self._error_context():
            self._runtime.memsetAsync(address, 0, nbytes, self._stream.ptr)

    def synchronize(self) -> None:
        with self._error_context():
            self._stream.synchronize()

    def allocate(self, nbytes: int, zeroed: bool = False) -> Memory:
        # Not from CuPy's pool, which would keep the memory after a run and hide overruns from the sanitizer.
        with self._error_context():
            memory = self._cupy.cuda.Memory(nbytes)
            if zeroed:
                self.clear(memory.ptr, nbytes)
                self._stream.synchronize()
        return memory

    def upload(self, address: int, array: np.ndarray) -> None:
        """Copy an array to the device through pinned memory, on the calling thread's own stream.

        It waits for the copy to finish, but does not wait for any kernel.
        """
        own, data = self._uploads, np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        with self._error_context():
            if not hasattr(own, "stream"):
                own.stream = self._new_stream()
                own.halves = [self.pinned(_STAGING_BYTES) for _ in range(2)]
            for number, start in enumerate(range(0, len(data), _STAGING_BYTES)):
                part, staging = data[start : start + _STAGING_BYTES], own.halves[number % 2]
                staging[: len(part)] = part  # overlaps with the transfer of the other half
                own.stream.synchronize()
                kind = self._runtime.memcpyHostToDevice
                self._runtime.memcpyAsync(
                    address + start, staging.ctypes.data, len(part), kind, own.stream.ptr
                )
            own.stream.synchronize()

    def upload_in_turn(self, address: int, array: np.ndarray) -> None:
        """Copy a contiguous array directly to the device after all queued work, and wait for the copy."""
        with self._error_context():
            kind = self._runtime.memcpyHostToDevice
            self._runtime.memcpyAsync(address, array.ctypes.data, array.nbytes, kind, self._stream.ptr)
            self._stream.synchronize()

    def download(self, out: np.ndarray, address: int) -> None:
        """Copy device memory into the contiguous array `out` after all queued work, and wait for the copy."""
        with self._error_context():
            kind = self._runtime.memcpyDeviceToHost
            self._runtime.memcpyAsync(out.ctypes.data, address, out.nbytes, kind, self._stream.ptr)
            self._stream.synchronize()

    def load(
        self, source: str, launches: Sequence[Launch], addresses: Mapping[Buffer, int], batch_size: int
    ) -> Callable[[int], None]:
        """Compile the launches, and return a function that queues them for a batch of `rows` rows.

        That function does not wait for the GPU.
        """
        with self._error_context():
            module = self._cupy.RawModule(code=source, options=("--std=c++17",))
            starts = [self._starter(module, launch, addresses) for launch in launches]
            for launch, start in zip(launches, starts, strict=True):
                if isinstance(launch, Gemm):
                    # cuBLAS initialises itself on first use, which cannot happen during graph capture.
                    start(batch_size, self._stream)
            graph = self._capture(starts, prerequisites(launches), batch_size)

        def step(rows: int) -> None:
            with self._error_context():
                if rows == batch_size:
                    graph.launch(self._stream)
                else:
                    for start in starts:
                        start(rows, self._stream)

        return step

    def kernels(self, source: str) -> Callable[..., None]:
        """Compile `source`, and return a function that queues one of its kernels by name.

        Each kernel's last argument must be an `int`, and all its other arguments must have 64 bits.
        """
        with self._error_context():
            module = self._cupy.RawModule(code=source, options=("--std=c++17",))

        def start(name: str, blocks: int, *arguments: int) -> None:
            with self._error_context(), self._stream:
                typed = *map(np.int64, arguments[:-1]), np.int32(arguments[-1])
                module.get_function(name)((blocks,), (THREADS,), typed)

        return start

    def close(self) -> None:
        """Wait for the work that was launched, so that its memory may be freed."""
        self.synchronize()
        if self._cublas:
            self._cublas.close()
            self._cublas = None

    def _new_stream(self) -> Any:
        return self._cupy.cuda.Stream(non_blocking=True)

    def _starter(
        self, module: Any, launch: Launch, addresses: Mapping[Buffer, int]
    ) -> Callable[[int, Any], None]:
        if isinstance(launch, Kernel):
            function = module.get_function(launch.name)
            pointers = [np.uint64(addresses[buffer]) for buffer in launch.buffers]

            def start(rows: int, stream: Any) -> None:
                with stream:
                    function((launch.blocks,), (launch.threads,), (*pointers, np.int32(rows)))

            return start
        cublas = self._cublas = self._cublas or Cublas()
        return lambda rows, stream: cublas.multiply(launch, addresses, rows, stream.ptr)

    def _capture(
        self, starts: Sequence[Callable[[int, Any], None]], waits: list[list[int]], rows: int
    ) -> Any:
        """Capture the launches as a CUDA graph.

        Each launch is recorded on its own stream, so the graph has only the dependencies in `waits`.
        """
        streams = [self._new_stream() for _ in starts]
        ends: list[Any] = []
        self._stream.begin_capture()
        try:
            beginning = self._stream.record()
            for start, stream, earlier in zip(starts, streams, waits, strict=True):
                for event in [ends[position] for position in earlier] or [beginning]:
                    stream.wait_event(event)
                start(rows, stream)
                ends.append(stream.record())
        finally:
            for event in ends:
                self._stream.wait_event(event)
            graph = self._stream.end_capture()
        return graph

    @contextmanager
    def _error_context(self) -> Iterator[None]:
        try:
            self._runtime.setDevice(self._number)  # each thread has its own current device
            yield
        except self._cupy.cuda.compiler.CompileException as error:
            raise InputError(f"the CUDA source does not compile: {_first_error(str(error))}") from None
        except (self._runtime.CUDARuntimeError, self._cupy.cuda.driver.CUDADriverError) as error:
            if error.status == _OUT_OF_MEMORY:
                raise TrainingError(
                    "the GPU ran out of memory; lower batch_size or shuffle_buffer_mb, "
                    "or stop the other programs that `nvidia-smi` lists"
                ) from None
            raise TrainingError(f"the GPU failed: {error}") from error
