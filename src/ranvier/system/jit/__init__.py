"""The one place where Numba's options are set. A change to this file compiles every kernel anew."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import numba
from numba.core.ccallback import CFunc
from numba.core.sigutils import normalize_signature

from ranvier.system import forks  # noqa: F401 (a fork waits for the compiler from here on)
from ranvier.system.jit import progress  # noqa: F401 (it listens from the first compile on)
from ranvier.system.jit.disk_cache import cache_for
from ranvier.system.jit.helpers import HelperCompiler

Function = TypeVar("Function", bound=Callable[..., Any])

# Without NumPy's error model every division is tested for zero, which stops loops from vectorising.
_OPTIONS = {"error_model": "numpy", "nogil": True}


def compiled(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk."""
    dispatcher = numba.njit(no_cfunc_wrapper=True, **_OPTIONS)(function)
    dispatcher._cache = cache_for(function)
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """Compile a helper of other compiled functions. It cannot allocate, and Python must not call it."""
    options = {"forceinline": True, "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(pipeline_class=HelperCompiler, **options, **_OPTIONS)(function))


@cache
def native(function: Callable[..., Any], signature: Any) -> Any:
    """Compile a function that cannot allocate to a C function, which has `.address` and `.ctypes`.

    An exception inside it is printed and makes it return 0.
    """
    callback: Any = CFunc(function, normalize_signature(signature), {}, {"_nrt": False, **_OPTIONS})
    callback._cache = cache_for(function)
    callback.compile()
    return callback
