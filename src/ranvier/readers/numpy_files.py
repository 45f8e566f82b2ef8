"""NumPy's .npy and .npz files, SciPy's sparse ones included. Only headers go through NumPy's own reader."""

import io
import math
import struct
import zipfile
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ranvier.data.dataset import Dataset
from ranvier.data.matrices import DenseMatrix, from_scipy
from ranvier.data.stored import DataFile, StoredArray
from ranvier.data.temporary import unpack_to_disk
from ranvier.errors import InputError
from ranvier.readers.bundles import Bundle, make_bundle
from ranvier.system.resources import check_room

_MOST_HEADER_BYTES = 2**14
# The fixed part of the header before a zip member, which ends with the lengths of two variable parts.
_MEMBER_HEADER = struct.Struct("<26xHH")


def open_npy(file: DataFile) -> Bundle:
    with file.opened() as stream:
        shape, by_columns, dtype = _read_header(file.name, stream)
        array = StoredArray(file, stream.tell(), shape, dtype, by_columns=by_columns)
    if array.end < file.size:
        raise InputError(
            f"{file.name} has extra bytes after its array, which ends at byte {array.end}; save one array in "
            "each file"
        )
    return {"inputs": lambda: DenseMatrix(file.name, array)}


def open_npz(file: DataFile) -> Bundle:
    with zipfile.ZipFile(file.path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if {"format", "shape", "data"} <= set(names):
        with np.load(file.path, allow_pickle=False) as arrays:
            sparse_format = arrays["format"].astype(str).item()
        if sparse_format != "csr":
            return {"inputs": lambda: _load_as_csr(file, sparse_format)}
    return make_bundle(file.name, names, lambda name: _member(file, name))


def _load_as_csr(file: DataFile, sparse_format: str) -> Dataset:
    """Only CSR keeps a row's entries together, so the other formats are loaded whole."""
    import scipy.sparse

    if sparse_format not in ("csc", "coo"):
        raise InputError(f"{file.name} holds a sparse matrix in the format {sparse_format!r}; save it as CSR")
    with zipfile.ZipFile(file.path) as archive:
        size = 2 * sum(member.file_size for member in archive.infolist())
    check_room(size, f"{file.name}: turning it into CSR takes {{}}", "save it as CSR, which is streamed")
    return from_scipy(file.name, scipy.sparse.load_npz(file.path))


def _member(file: DataFile, key: str) -> StoredArray:
    name = f"{file.name} ({key})"
    with zipfile.ZipFile(file.path) as archive, archive.open(f"{key}.npy") as stream:
        member = archive.getinfo(f"{key}.npy")
        shape, by_columns, dtype = _read_header(name, stream)
        header_size, size = stream.tell(), math.prod(shape) * dtype.itemsize
        if header_size + size != member.file_size:
            raise InputError(
                f"{name} has {member.file_size - header_size} bytes of values, "
                f"but a {dtype.name} array of shape {shape} takes {size}"
            )
        if member.compress_type != zipfile.ZIP_STORED:
            return StoredArray(unpack_to_disk(name, stream, size), 0, shape, dtype, by_columns=by_columns)
    header = np.empty(_MEMBER_HEADER.size, np.uint8)
    file.read_into(header, member.header_offset)
    start = member.header_offset + len(header) + sum(_MEMBER_HEADER.unpack(header.data))
    return StoredArray(file, start + header_size, shape, dtype, by_columns=by_columns)


def _read_header(name: str, stream: IO[bytes] | io.BufferedIOBase) -> tuple[tuple[int, ...], bool, np.dtype]:
    major, _ = npy.read_magic(stream)
    read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    start = stream.tell()
    head = io.BytesIO(stream.read(_MOST_HEADER_BYTES))  # or NumPy would read as much as the header claims
    shape, by_columns, dtype = read(head)
    stream.seek(start + head.tell())
    if dtype.hasobject:
        raise InputError(f"{name} holds pickled Python objects, which are never loaded; save numbers instead")
    if min(shape, default=0) < 0:
        raise InputError(f"{name} has a corrupt header, with the shape {shape}")
    return shape, by_columns, dtype
