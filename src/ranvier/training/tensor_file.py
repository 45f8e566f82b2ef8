"""The container of models and checkpoints: a safetensors file with one JSON description."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from ranvier.backends.executor import Tensors
from ranvier.errors import InputError
from ranvier.files import replacing
from ranvier.recipe import Recipe, text

FORMAT_VERSION = 1
# safetensors writes several metadata keys in varying order, so everything goes under one.
_KEY = "ranvier"


class DamagedFileError(InputError):
    """The file's bytes are not the ones that were saved."""


class Header(msgspec.Struct, omit_defaults=True):
    format_version: int
    recipe: dict[str, Any]
    # Only a checkpoint has these.
    run: dict[str, Any] | None = None
    checksum: int | None = None

    @classmethod
    def of(cls, recipe: Recipe) -> "Header":
        return cls(FORMAT_VERSION, text.to_data(recipe))


class _Version(msgspec.Struct):
    format_version: int


def write(path: Path, header: Header, tensors: Mapping[str, np.ndarray]) -> None:
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    content = safetensors.numpy.save(contiguous, {_KEY: msgspec.json.encode(header).decode()})
    with replacing(path) as temporary:
        temporary.write_bytes(content)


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
