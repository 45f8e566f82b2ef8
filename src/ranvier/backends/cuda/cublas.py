"""Matrix products through cuBLAS's C interface. CuPy's wrappers refuse to run while a graph is captured."""

import ctypes
from collections.abc import Mapping
from ctypes import byref, c_float, c_size_t, c_void_p

from ranvier.backends.cuda.launches import Buffer, Gemm
from ranvier.errors import InputError, TrainingError

# The same package as in the `cuda` extra. Without `[ctk]`, CuPy includes neither NVRTC nor cuBLAS.
INSTALL_CUPY = 'run `pip install "cupy-cuda13x[ctk]"`'
_DATA_TYPES = {"float": 0, "Bfloat16": 14}
_COMPUTE_FLOAT32, _COMPUTE_TF32 = 68, 77
_DEFAULT_ALGORITHM = -1


def load_library() -> ctypes.CDLL:
    from cuda import pathfinder  # comes with CuPy, and finds the library in a wheel or a toolkit

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        raise InputError(f"cuBLAS was not found; {INSTALL_CUPY}") from None


class Cublas:
    def __init__(self) -> None:
        self._library = load_library()
        self._library.cublasGetStatusString.restype = ctypes.c_char_p
        self._handle = c_void_p()
        self._call("cublasCreate_v2", byref(self._handle))

    def multiply(self, product: Gemm, addresses: Mapping[Buffer, int], rows: int, stream: int) -> None:
        left, right, workspace = product.left, product.right, product.workspace
        (height, depth), width = left.shape(rows), right.shape(rows)[1]
        # Setting the stream resets the workspace, so the stream must be set first.
        self._call("cublasSetStream_v2", self._handle, c_void_p(stream))
        self._call(
            "cublasSetWorkspace_v2", self._handle, c_void_p(addresses[workspace]), c_size_t(workspace.nbytes)
        )

        def stored(buffer: Buffer, columns: int) -> tuple[c_void_p, int, int]:
            return c_void_p(addresses[buffer]), _DATA_TYPES[buffer.ctype], columns

        # cuBLAS is column-major, so it is asked for out.T = right.T @ left.T.
        self._call(
            "cublasGemmEx",
            self._handle,
            *(int(right.transposed), int(left.transposed), width, height, depth),
            byref(c_float(1)),
            *stored(right.buffer, right.columns),
            *stored(left.buffer, left.columns),
            byref(c_float(0)),
            *stored(product.out, width),
            _COMPUTE_TF32 if product.tf32 else _COMPUTE_FLOAT32,
            _DEFAULT_ALGORITHM,
        )

    def close(self) -> None:
        self._call("cublasDestroy_v2", self._handle)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise TrainingError(
                f"the GPU failed in {name}: {self._library.cublasGetStatusString(status).decode()}"
            )
