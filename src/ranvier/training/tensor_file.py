"""The container of models and checkpoints: a safetensors file with one JSON description."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors

from ranvier.backends.executor import Tensors
from ranvier.errors import InputError
from ranvier.files import replacing
from ranvier.fitted import NOTHING_FITTED, Fitted
from ranvier.recipe import Recipe, text

FORMAT_VERSION = 1
_KEY = "ranvier"


class DamagedFileError(InputError):
    """The file's bytes are not the ones that were saved."""


class Header(msgspec.Struct, omit_defaults=True):
    format_version: int
    recipe: dict[str, Any]
    fitted: Fitted = NOTHING_FITTED
    # Only a checkpoint has these.
    run: dict[str, Any] | None = None
    checksum: int | None = None

    @classmethod
    def of(cls, recipe: Recipe, fitted: Fitted = NOTHING_FITTED) -> "Header":
        return cls(FORMAT_VERSION, text.to_data(recipe), fitted)


class _Version(msgspec.Struct):
    format_version: int


def write(path: Path, header: Header, tensors: Mapping[str, np.ndarray]) -> None:
    """Writes the tensors from where they lie, which keeps a stop prompt.

    The library's `save` copies them all first, and its `save_file` makes a file that only its owner can read.
    """
    index: dict[str, Any] = {"__metadata__": {_KEY: msgspec.json.encode(header).decode()}}
    # The widest types come first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0]))
    end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.nbytes
        dtype = f"{tensor.dtype.kind.upper()}{8 * tensor.itemsize}"
        index[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": (start, end)}
    encoded = msgspec.json.encode(index)
    encoded += b" " * (-len(encoded) % 8)
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for _, tensor in ordered:
            file.write(np.ascontiguousarray(tensor, tensor.dtype.newbyteorder("<")).data)


def read(path: Path) -> tuple[Header, Tensors]:
    try:
        path.open("rb").close()  # safetensors would report every cause as a missing file
        with safetensors.safe_open(path, "numpy") as file:
            description = (file.metadata() or {}).get(_KEY)
            if description is None:
                raise DamagedFileError(f"{path}: this safetensors file holds no Ranvier model")
            version = msgspec.json.decode(description, type=_Version).format_version
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{path}: its format version is {version}, and this Ranvier reads up to "
                    f"{FORMAT_VERSION}; upgrade Ranvier"
                )
            names = file.keys()
            return msgspec.json.decode(description, type=Header), {n: file.get_tensor(n) for n in names}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except (safetensors.SafetensorError, msgspec.DecodeError, RecursionError, TypeError) as error:
        raise DamagedFileError(f"{path}: not a model or checkpoint, or a damaged one ({error})") from None
