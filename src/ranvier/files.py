"""Writing files: whether a path can take one, and atomically."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ranvier.errors import InputError


def writable(path: str | os.PathLike[str], *, overwrite: bool = True) -> Path:
    path = Path(path)
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: is a folder or a device; name a file to write")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"{path}: its folder does not exist, or cannot be written to")
    # Or `convert *.bin` with no name for the output would destroy the last input.
    if path.exists() and path.stat().st_size and not overwrite:
        raise InputError(f"{path} exists; name another file to write, or replace it with --overwrite")
    return path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, and is removed if it fails."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
