"""Which files an export or a saved model may replace."""

import os
import re
import stat
from pathlib import Path

from ranvier.data import Data, list_paths
from ranvier.data.stored import DataFile
from ranvier.errors import InputError
from ranvier.export import Destination
from ranvier.models import tensor_file
from ranvier.system.files import refuse_to_replace, writable

# By its start alone, so that a damaged model or one of a later format is known too.
_MODEL = re.compile(rb'.{4}\0{4}\{"__metadata__":\{[^}]*"ranvier":', re.DOTALL)


def place_for_export(path: str | os.PathLike[str], data: Data | None, *, overwrite: bool) -> Destination:
    """Even `overwrite` never replaces the export's inputs, since `export MODEL DATA` is an easy mistake."""
    if not _holds_something(file := writable(path), overwrite):
        return Destination(file, is_free=True)
    if _is_model(file):
        raise InputError(f"{file} holds a model, which an export never replaces; name another file to write")
    if any(each.exists() and each.samefile(file) for each in list_paths(data)):
        raise InputError(f"{file} holds the data that the export is checked on; name another file to write")
    return Destination(file, is_free=overwrite)


def place_for_model(path: str | os.PathLike[str], *, overwrite: bool) -> Path:
    if not _holds_something(file := writable(path), overwrite) or overwrite:
        return file
    try:
        header, _ = tensor_file.read(file, lazily=True)
    except InputError as error:
        cause = str(error) if _is_model(file) else f"{file} exists and is not a model"
        raise refuse_to_replace(cause) from None
    if header.run is not None:
        raise refuse_to_replace(f"{file} is a checkpoint, which a run resumes from")
    return file


def _is_model(file: Path) -> bool:
    return bool(_MODEL.match(DataFile(file).head(256)))


def _holds_something(file: Path, overwrite: bool) -> bool:
    """Refuses a read-only file, which a rename would still replace."""
    if not (file.exists() and (status := file.stat()).st_size):
        return False
    if not (overwrite or status.st_mode & stat.S_IWUSR):
        raise refuse_to_replace(f"{file} is read-only")
    return True
