"""Runs Python code within a step. The thread that claims the task calls back into the interpreter."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np

from ranvier.backends.cpu.calls import Array, Call, Extent, Use, writes_all
from ranvier.backends.cpu.kernels.exchange import ALWAYS, call_host
from ranvier.backends.cpu.kernels.frames import DONE

_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class Host:
    def __init__(self) -> None:
        self.settings = np.empty((0, 0))  # a row for each step of the current run of steps
        self.error: BaseException | None = None
        self._turn = Array()  # every callback writes it, which keeps them in order
        self._callbacks: list[object] = []
        # Kept apart from the callbacks: ctypes holds those in a reference cycle, and these functions
        # would keep the executor's memory alive.
        self._functions: list[Callable[[np.ndarray, int], None]] = []

    def forget_calls(self) -> None:
        self._callbacks.clear()
        self._functions.clear()

    def call(
        self, function: Callable[[np.ndarray, int], None], uses: Sequence[Use], when: int = ALWAYS
    ) -> Call:
        """Return a call that runs `function` with the step's settings and the batch's number of rows."""
        number = len(self._functions)
        self._functions.append(function)

        def callback(address: int, batch_rows: int) -> int:
            try:
                step = address and (address - self.settings.ctypes.data) // self.settings.strides[0]
                self._functions[number](self.settings[step], batch_rows)
            except BaseException as error:  # an exception cannot pass through compiled code
                self.error = error
                return 0
            return DONE

        self._callbacks.append(native := _CALLBACK(callback))
        address = ctypes.cast(native, ctypes.c_void_p).value
        also = [*uses, writes_all(self._turn)]
        return Call(call_host, [address, when], Extent.fixed(1, 1), also=also, runs_python=True)
