"""Writing files: whether a path can take one, atomically, and with errors that name the place."""

import errno
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ranvier.errors import InputError, spell_option

FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.5, 1, 1, 2)  # in seconds


def writable(path: str | os.PathLike[str], *, overwrite: bool = True) -> Path:
    """The file to replace. For a symbolic link that is its target, so that the link stays."""
    path = Path(path)
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: is a folder or a device; name a file to write")
    if path.is_symlink():
        path = Path(os.path.realpath(path))
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"{path}: its folder does not exist, or cannot be written to")
    # Or `convert *.bin` with no name for the output would destroy the last input.
    if path.exists() and path.stat().st_size and not overwrite:
        raise refuse_to_replace(f"{path} exists")
    return path


def refuse_to_replace(cause: str) -> InputError:
    remedy = spell_option("overwrite", True)
    return InputError(f"{cause}; name another file to write, or replace it with {remedy}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, and is removed if it fails."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with writing(path, temporary):
            yield temporary
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            with suppress(OSError):  # the file may be new, or on a disk that keeps no permissions
                shutil.copymode(path, temporary)
            retry_while_in_use(partial(temporary.replace, path))
    finally:
        with suppress(OSError):
            temporary.unlink()


def retry_while_in_use(change: Callable[[], object]) -> None:
    """Windows refuses to replace, move or delete a file while a virus scanner or a reader has it open."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            change()
            return
        time.sleep(pause)
    change()


@contextmanager
def writing(path: Path, stand_in: Path | None = None) -> Iterator[None]:
    """Puts the path in an error of the system that names no file, or only its stand-in."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename in (None, str(stand_in)):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
        raise


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in FULL_DISK


@contextmanager
def writing_scratch() -> Iterator[None]:
    """Around writes to a nameless temporary file, whose errors would name no place."""
    try:
        yield
    except OSError as error:
        if is_full_disk(error):
            raise no_room_for_scratch() from None
        raise


def no_room_for_scratch() -> OSError:
    advice = "no room for temporary files; free some, or set TMPDIR to a folder on another disk"
    return OSError(errno.ENOSPC, advice, tempfile.gettempdir())
