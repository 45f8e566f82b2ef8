"""The one place where Numba's options and its disk cache are set."""

import hashlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs
from numba.core import config, event

Function = TypeVar("Function", bound=Callable[..., Any])

# Without NumPy's error model every division is tested for zero, which stops loops from vectorising.
_OPTIONS = {"error_model": "numpy", "nogil": True}


def compiled(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk."""
    with _cache_for(function) as cached:
        return cast(Function, numba.njit(cache=cached, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Compile a helper of other compiled functions. It cannot allocate, and Python must not call it."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(forceinline=True, _nrt=False, **wrappers, **_OPTIONS)(function))


@cache
def native(function: Callable[..., Any], signature: Any) -> Any:
    """Compile a function that cannot allocate to a C function, which has `.address` and `.ctypes`.

    An exception inside it is printed and makes it return 0.
    """
    with _cache_for(function) as cached:
        return numba.cfunc(signature, cache=cached, _nrt=False, **_OPTIONS)(function)


@contextmanager
def _cache_for(function: Callable[..., Any]) -> Iterator[bool]:
    """Numba watches only a function's own file, so name the cache after every source in its folder."""
    users_choice = config.CACHE_DIR
    root = Path(users_choice) if users_choice else platformdirs.user_cache_path("ranvier")
    folder = root / _fingerprint(Path(function.__code__.co_filename).parent)
    config.CACHE_DIR = str(folder)
    try:
        yield _is_writable(folder)
    finally:
        config.CACHE_DIR = users_choice


@cache
def _is_writable(folder: Path) -> bool:
    """Otherwise Numba would pick a folder that ignores the fingerprint, or fail."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        logging.getLogger("ranvier").warning(
            "Kernels cannot be kept in %s (%s); set NUMBA_CACHE_DIR to a writable folder.",
            folder,
            error.strerror,
        )
        return False
    return True


@cache
def _fingerprint(folder: Path) -> str:
    digest = hashlib.sha256(repr((config.BOUNDSCHECK, config.CPU_NAME, config.CPU_FEATURES)).encode())
    for source in [Path(__file__), *sorted(folder.glob("*.py"))]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


class _CompileNotice(event.Listener):
    """Says why the first run is slow. Numba raises no compile event for what it loads from the cache."""

    given = False

    def on_start(self, started: event.Event) -> None:
        if not self.given and started.data["module"].startswith("ranvier."):
            self.given = True
            logging.getLogger("ranvier").info("Compiling kernels for this processor; later runs reuse them.")

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:run_pass", _CompileNotice())
