"""HDF5 files, whose root group holds dense arrays or the parts of one sparse matrix."""

import math
from typing import Any

import numpy as np

from ranvier.data.stored import Array, DataFile, StoredArray
from ranvier.errors import InputError
from ranvier.readers.bundles import Bundle, make_bundle
from ranvier.system.resources import check_room

_MAGIC = b"\x89HDF\r\n\x1a\n"
_STARTS = (0, 512, 1024, 2048, 4096, 8192)  # a block of the writer's own may come first


def is_hdf5(head: bytes) -> bool:
    return any(head.startswith(_MAGIC, start) for start in _STARTS)


def import_h5py(name: str) -> Any:
    """Import h5py. `name` is the file that needs it, for the error message."""
    try:
        import h5py
    except ModuleNotFoundError:
        raise InputError(f"{name}: HDF5 needs h5py; run `pip install h5py`") from None
    return h5py


def open_hdf5(file: DataFile) -> Bundle:
    h5py = import_h5py(file.name)
    with h5py.File(file.path, "r") as root:
        names = [name for name in root if root.get(name, getclass=True) is h5py.Dataset]
        if len(root) and not names:
            raise InputError(
                f"{file.name} has only groups, such as {next(iter(root))}; move X and y to its root"
            )

    def open_array(name: str) -> Array:
        with h5py.File(file.path, "r") as root:
            return _array(file, root, name)

    return make_bundle(file.name, names, open_array)


class _ReadByLibrary:
    """Each read opens the file again, so a run may have more files than a process has descriptors."""

    def __init__(self, file: DataFile, name: str, dataset: Any) -> None:
        self._file, self._name = file, name
        self.shape, self.dtype, self.chunks = dataset.shape, dataset.dtype, dataset.chunks

    def __getitem__(self, rows: slice, /) -> np.ndarray:
        # `opened` refuses a file that has been rewritten.
        with self._file.opened(), import_h5py(self._file.name).File(self._file.path, "r") as root:
            return np.asarray(root[self._name][rows])


def _array(file: DataFile, root: Any, name: str) -> Array:
    """Plain datasets are read without h5py, which would let only one thread read at a time."""
    dataset = root[name]
    if dataset.size and not dataset.is_virtual and not dataset.external and not dataset.id.get_storage_size():
        raise InputError(f"{file.name}: nothing was ever written to the dataset {name}")
    if dataset.chunks and dataset.id.get_create_plist().get_nfilters():
        size = math.prod(dataset.chunks) * dataset.dtype.itemsize
        check_room(size, f"{file.name}: a chunk of {name} unpacks to {{}}", "save it with smaller chunks")
    offset = dataset.id.get_offset()
    is_plain = offset is not None and dataset.file == root and dataset.dtype.kind in "iuf"
    if is_plain and dataset.id.get_type() == import_h5py(file.name).h5t.py_create(dataset.dtype):
        return StoredArray(file, offset, dataset.shape, dataset.dtype)
    return _ReadByLibrary(file, name, dataset)
