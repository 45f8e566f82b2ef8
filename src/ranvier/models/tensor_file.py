"""The container of models and checkpoints: a safetensors file with one JSON description and a checksum."""

import weakref
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors

from ranvier.cluster.tensors import Tensor, blocks_of, bytes_of
from ranvier.data.preprocessor import NOTHING_FITTED, Preprocessor
from ranvier.errors import InputError
from ranvier.models.eight_bits import pack_tensors, unpack_tensors
from ranvier.recipe import Embedding, HalfKP, Recipe, Sparse, text
from ranvier.system.files import replacing
from ranvier.system.resources import check_room

FORMAT_VERSION = 2
MAX_HEADER_BYTES = 10**8
_KEY, _CHECKSUM_KEY = "ranvier", "crc32"
_FLOATS = {"F32": "<f4", "F64": "<f8"}
_TYPES = {*_FLOATS, "F16", "I64", "I8"}  # a checkpoint counts in integers


class DamagedFileError(InputError):
    """The file's bytes are not the ones that were saved."""


class Header(msgspec.Struct, omit_defaults=True):
    format_version: int
    recipe: dict[str, Any]
    fitted: Preprocessor = NOTHING_FITTED
    run: dict[str, Any] | None = None  # only a checkpoint has it
    checksum: int | None = None  # only a checkpoint of format 1 has it

    @classmethod
    def of(cls, recipe: Recipe, fitted: Preprocessor = NOTHING_FITTED) -> "Header":
        return cls(FORMAT_VERSION, text.to_data(recipe), fitted)

    def decode_recipe(self, origin: object) -> Recipe:
        """Every stored recipe is read here, so this is the place to bring an earlier format's up to date."""
        recipe = text.convert(self.recipe, Recipe, str(origin))
        if self.format_version > 1:
            return recipe
        changes: dict[str, object] = {}
        if recipe.input == HalfKP():  # it did not keep the mover's colour
            changes["input.mover_is_white"] = True
        if getattr(recipe.input, "missing", None) == ():  # that was the default
            changes["input.missing"] = None
        if any(isinstance(layer, Sparse | Embedding) for layer in recipe.layers):
            changes["compensate_momentum"] = False
        return text.apply_changes(recipe, changes)


class _Version(msgspec.Struct):
    format_version: int


def decode_header(origin: object, description: bytes, has_checksum: bool) -> Header:
    """A checksum is checked before this, so a flipped bit cannot be mistaken for another version."""
    version = msgspec.json.decode(description, type=_Version).format_version
    if version > FORMAT_VERSION:
        raise InputError(
            f"{origin}: its format version is {version}, but this Ranvier reads versions up to "
            f"{FORMAT_VERSION}; upgrade Ranvier"
        )
    if version != 1 and not has_checksum:
        raise DamagedFileError(f"{origin}: it is damaged or has been edited (its checksum is missing)")
    return msgspec.json.decode(description, type=Header)


def compute_checksum(
    description: bytes, tensors: Mapping[str, Tensor], consume: Callable[[memoryview], object] = len
) -> str:
    """The CRC-32 of all that is stored. `consume` gets the tensors' bytes, so that they are read once."""
    checksum = zlib.crc32(description)
    for name, tensor in _sort_for_file(tensors):
        checksum = zlib.crc32(msgspec.json.encode([name, _name_type(tensor), tensor.shape]), checksum)
        for block in blocks_of(tensor):
            consume(content := np.asarray(block, block.dtype.newbyteorder("<")).data)
            checksum = zlib.crc32(content, checksum)
    return f"{checksum:08x}"


def check_checksum(origin: object, stored: object, found: object) -> None:
    if stored != found:
        raise DamagedFileError(f"{origin}: it is damaged or has been edited (its checksum does not match)")


def _sort_for_file(tensors: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    """The widest types come first, so that every tensor is aligned."""
    return sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0]))


def _name_type(tensor: Tensor) -> str:
    return f"{tensor.dtype.kind.upper()}{8 * tensor.dtype.itemsize}"


def write(path: Path, header: Header, tensors: Mapping[str, Tensor]) -> None:
    """Write the tensors without copying them, so that a run can stop quickly.

    The library's `save` copies them all first, and its `save_file` makes a file that only its owner can read.
    """
    description, blank = msgspec.json.encode(header), "?" * 8
    if header.run is None and header.recipe.get("model_bits") == 8:
        tensors = pack_tensors(tensors)
    index: dict[str, Any] = {"__metadata__": {_CHECKSUM_KEY: blank, _KEY: description.decode()}}
    end = 0
    for name, tensor in _sort_for_file(tensors):
        start, end = end, end + bytes_of(tensor)
        index[name] = {"dtype": _name_type(tensor), "shape": tensor.shape, "data_offsets": (start, end)}
    encoded = msgspec.json.encode(index)
    encoded += b" " * (-len(encoded) % 8)
    if len(encoded) > MAX_HEADER_BYTES:
        raise InputError(
            f"{path}: its vocabulary, labels and history take {len(encoded):,} bytes, but safetensors reads "
            f"at most {MAX_HEADER_BYTES:,}; lower input.vocabulary, or use fewer and longer epochs"
        )
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        checksum = compute_checksum(description, tensors, file.write)
        file.seek(8 + encoded.index(blank.encode()))
        file.write(checksum.encode())


class _StoredMatrix:
    """Reads rows when they are asked for, without mapping the file. Another process gets only its shape."""

    def __init__(self, path: Path, name: str) -> None:
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        entry = msgspec.json.decode(self._file.read(int.from_bytes(self._file.read(8), "little")))[name]
        self._start = self._file.tell() + entry["data_offsets"][0]
        self.shape, self.dtype = tuple(entry["shape"]), np.dtype(_FLOATS[entry["dtype"]])

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = self.shape[1] * self.dtype.itemsize
        self._file.seek(self._start + start * row_bytes)
        data = self._file.read((stop - start) * row_bytes)
        return np.frombuffer(data, self.dtype).reshape(stop - start, self.shape[1])

    def __getstate__(self) -> dict[str, Any]:
        return {"shape": self.shape, "dtype": self.dtype}


def _read_parts(path: Path, lazily: bool) -> tuple[bytes, str | None, dict[str, Tensor]]:
    """The file is unmapped on return. Windows could not replace it while an error held on to the mapping."""
    with safetensors.safe_open(path, "numpy") as file:
        if _KEY not in (metadata := file.metadata() or {}):
            raise DamagedFileError(f"{path}: this safetensors file holds no Ranvier model, or is damaged")
        tensors: dict[str, Tensor] = {}
        for name in list(file.keys()):
            stored = file.get_slice(name)
            if (dtype := stored.get_dtype()) not in _TYPES:
                raise DamagedFileError(f"{path}: the tensor {name} is of type {dtype}, so it is damaged")
            stays = lazily and len(stored.get_shape()) == 2 and dtype in _FLOATS
            tensors[name] = _StoredMatrix(path, name) if stays else file.get_tensor(name)
    return metadata[_KEY].encode(), metadata.get(_CHECKSUM_KEY), tensors


def read(path: Path, lazily: bool = False) -> tuple[Header, dict[str, Tensor]]:
    """Read a file's header and tensors. With `lazily`, matrices stay in the file until they are needed."""
    try:
        path.open("rb").close()  # safetensors would report every cause as a missing file
        if not lazily:
            check_room(path.stat().st_size, f"{path}: loading it takes {{}}", "split it among MPI ranks")
        description, checksum, tensors = _read_parts(path, lazily)
        if checksum is not None:
            check_checksum(path, checksum, compute_checksum(description, tensors))
        return decode_header(path, description, checksum is not None), unpack_tensors(tensors)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except (safetensors.SafetensorError, msgspec.DecodeError, RecursionError, TypeError) as error:
        raise DamagedFileError(f"{path}: not a model or checkpoint, or a damaged one ({error})") from None
