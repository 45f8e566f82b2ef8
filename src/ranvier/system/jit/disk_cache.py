"""Keeps each compiled function in a file named after all that its machine code depends on.

Numba's own cache watches only a function's own file, runs damaged code, lets two processes race for its
index, fails on a full disk, and never shrinks.
"""

import hashlib
import logging
import os
import pickle
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
import platformdirs
from numba.core import config, serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys

from ranvier.system.files import replacing

DAYS_KEPT_UNUSED = 30
_PACKAGE = Path(__file__).parents[2]
_COMPILER_FILES = [Path(__file__).with_name(name) for name in ("__init__.py", "helpers.py")]
_IMPORT = re.compile(r"^from ranvier((?:\.\w+)*) import (\([^)]*\)|.*)", re.MULTILINE)
_COMPILES = re.compile(r"^(from|import) (numba|ranvier\.system\.jit)\b", re.MULTILINE)
_CHECKSUM_BYTES = 32
_STARTED = time.time()


def cache_for(function: Callable[..., Any]) -> NullCache:
    """After an upgrade under a running process, the files no longer tell which code it holds."""
    files = _sources_of(Path(function.__code__.co_filename))
    fingerprint = hashlib.sha256("".join(sorted(map(_source, files))).encode()).hexdigest()
    if any(map(_is_newer_than_process, files)) or not (config.CACHE_DIR or _users_cache()):
        return NullCache()
    return DiskCache(function, fingerprint)


class DiskCache(NullCache):
    """What a Numba function asks before it compiles, and tells afterwards."""

    def __init__(self, function: Callable[..., Any], fingerprint: str) -> None:
        self._function, self._sources = function, fingerprint

    def load_overload(self, signature: Any, context: Any) -> Any:
        """None if the file is missing or damaged."""
        rtsys.initialize(context)  # Numba's own cache also loads the compiler, which takes 0.4 s
        path = self._path(signature, context.codegen())
        try:
            content = path.read_bytes()
        except OSError:
            return None
        checksum, pickled = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != _checksum(path, pickled):
            return None
        with suppress(OSError):  # a read-only cache is as good
            os.utime(path)
        return CompileResult._rebuild(context, *pickle.loads(pickled))

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # addresses within this process
            return
        path, pickled = self._path(signature, result.codegen), serialize.dumps(result._reduce())
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_unused(path.parent)
            with replacing(path) as temporary:
                temporary.write_bytes(_checksum(path, pickled) + pickled)
        except OSError as error:
            _warn_once(path.parent, error.strerror)

    def _path(self, signature: Any, codegen: Any) -> Path:
        function = self._function
        captured = serialize.dumps(tuple(cell.cell_contents for cell in function.__closure__ or ()))
        tools = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__
        target = codegen.magic_tuple(), config.BOUNDSCHECK
        place = function.__module__, function.__qualname__, function.__code__.co_firstlineno
        key = repr((place, self._sources, captured, str(signature), tools, target))
        root = Path(config.CACHE_DIR, "ranvier") if config.CACHE_DIR else _users_cache()
        assert root
        return root / f"{function.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"


@cache
def _users_cache() -> Path | None:
    """None without a home folder. A shared folder will not do, since what is cached there is run."""
    with suppress(RuntimeError, OSError):
        if (folder := platformdirs.user_cache_path("ranvier")).is_absolute():
            return folder
    _warn_once(Path("~"), "there is no home folder")
    return None


def _checksum(path: Path, pickled: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + pickled).digest()


@cache
def _remove_unused(folder: Path) -> None:
    """Once a process. Other versions may be installed beside this one, so only age tells what is dead."""
    for path in [*folder.glob("*.kernel"), *folder.glob(".*.kernel.*.partial")]:
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > DAYS_KEPT_UNUSED * 86400:
                path.unlink()


@cache
def _warn_once(folder: Path, cause: str) -> None:
    logging.getLogger("ranvier").warning(
        "Kernels cannot be kept in %s (%s); set NUMBA_CACHE_DIR to a writable folder.", folder, cause
    )


@cache
def _sources_of(file: Path) -> set[Path]:
    """A source and the modules that it imports, and so on through those that hold compiled code."""
    found, waiting = {file, *_COMPILER_FILES}, [file]
    while waiting:
        fresh = set(_imported_by(waiting.pop())) - found
        found |= fresh
        waiting += [each for each in fresh if _COMPILES.search(_source(each))]
    return found


@cache
def _is_newer_than_process(file: Path) -> bool:
    status = file.stat()  # some installers keep a file's old mtime
    return any(_STARTED < moment <= time.time() for moment in (status.st_mtime, status.st_ctime))


@cache
def _imported_by(file: Path) -> list[Path]:
    def candidates() -> Iterator[Path]:
        for module, names in _IMPORT.findall(_source(file)):
            path = _PACKAGE.joinpath(*module.split("."))
            if path.is_dir():
                yield from (path / f"{name}.py" for name in re.findall(r"\w+", names))
            else:
                yield path.with_suffix(".py")

    return [path for path in candidates() if path.is_file()]


@cache
def _source(file: Path) -> str:
    return file.read_text(encoding="utf-8")
