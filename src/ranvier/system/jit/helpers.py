"""Compiles a helper only as far as LLVM's IR.

Numba would optimise each helper and make machine code of it, which nothing ever runs: a helper is inlined,
and is optimised again as a part of its caller.
"""

from typing import Any

from numba import _dynfunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Unoptimized(JITCodeLibrary):
    """IR that is only linked into other libraries."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _name_function(library: _Unoptimized, function: Any, environment: Any) -> Any:
    """Numba finds a function's IR by its entry point, so there must be one, though it has no address."""
    return _dynfunc.make_function(function.lookup_module(), function.qualname, "", 0, environment, (library,))


class HelperCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Unoptimized(self.state.targetctx.codegen(), function.__qualname__)
        self.state.targetctx = self.state.targetctx.subtarget(get_executable=_name_function)
        return super().compile_extra(function)
