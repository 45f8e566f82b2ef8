"""Copies samples to device memory, and builds the `Feed` struct that tells the kernels where they are."""

import threading
from weakref import WeakKeyDictionary

import numpy as np

from ranvier.backends.cuda.device import Device, Memory
from ranvier.backends.executor import read_indices
from ranvier.plan.operations import Plan
from ranvier.plan.samples import Samples, SparseRows

# A streamed run holds two shuffle buffers at once, and validation needs memory too.
_SHARE_OF_FREE_MEMORY = 0.6
FEED_WORDS, SETTINGS_WORD = 11, 8


def list_arrays(plan: Plan, samples: Samples) -> list[np.ndarray | None]:
    """Return the samples' arrays in the order of the fields of `Feed` in `kernels/feed.cuh`."""
    rows = samples.inputs
    inputs = [rows.indices, rows.starts, rows.values] if isinstance(rows, SparseRows) else [rows, None, None]
    return [*inputs, read_indices(plan, samples), samples.targets, samples.weights]


class DeviceSamples:
    def __init__(self, device: Device, arrays: list[np.ndarray | None]) -> None:
        self._memory: list[Memory] = []
        self._fields = [0 if array is None else self._copy(device, array) for array in arrays]
        *_, targets, _ = arrays
        self._fields.append(0 if targets is None else targets.shape[1])

    def feed(self, order: int, settings: int = 0, exact_settings: int = 0, losses: int = 0) -> np.ndarray:
        """Return a `Feed` struct for these samples as 64-bit words. The arguments are device addresses."""
        return np.array([*self._fields, order, settings, exact_settings, losses], np.uint64)

    def _copy(self, device: Device, array: np.ndarray) -> int:
        self._memory.append(memory := device.allocate(max(array.nbytes, 1)))
        device.upload(memory.ptr, array)
        return int(memory.ptr)


class Residents:
    """Caches a device copy of each `Samples` object that fits, until the host object is freed."""

    def __init__(self, plan: Plan, device: Device) -> None:
        self._plan, self._device = plan, device
        self._copies: WeakKeyDictionary[Samples, DeviceSamples | None] = WeakKeyDictionary()
        self._uploading = threading.Lock()

    def copy_of(self, samples: Samples) -> DeviceSamples | None:
        # Check before locking, so that training on one buffer does not wait for the next one's upload.
        if samples not in self._copies:
            with self._uploading:
                if samples not in self._copies:
                    arrays = list_arrays(self._plan, samples)
                    nbytes = sum(array.nbytes for array in arrays if array is not None)
                    fits = nbytes <= _SHARE_OF_FREE_MEMORY * self._device.free_bytes()
                    self._copies[samples] = DeviceSamples(self._device, arrays) if fits else None
        return self._copies[samples]

    def clear(self) -> None:
        self._copies.clear()
