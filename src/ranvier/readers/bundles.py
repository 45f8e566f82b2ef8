"""Which of the named arrays in an .npz or HDF5 file are the inputs, the targets and the weights."""

from collections.abc import Callable, Collection
from difflib import SequenceMatcher
from functools import cache, partial
from typing import Literal

from ranvier.data.dataset import Dataset
from ranvier.data.matrices import DenseMatrix, SparseMatrix
from ranvier.data.stored import Array
from ranvier.errors import InputError, warn

Role = Literal["inputs", "targets", "weights"]

# A file's matrices, each opened only if it is wanted. A file with just one serves in any role.
Bundle = dict[Role, Callable[[], Dataset]]

SPARSE_PARTS = ("indptr", "indices", "data")
_OF_A_SPARSE_MATRIX = (*SPARSE_PARTS, "shape", "format", "_is_array")
_NAMES: dict[Role, tuple[str, ...]] = {
    "inputs": ("X", "x"),
    "targets": ("y", "Y"),
    "weights": ("sample_weight",),
}


def make_bundle(file_name: str, names: Collection[str], load: Callable[[str], Array]) -> Bundle:
    is_sparse = "indptr" in names
    if len(names) == 1 and not is_sparse:
        return {"inputs": lambda: DenseMatrix(file_name, load(next(iter(names))))}

    def opener(name: str) -> Callable[[], Dataset]:
        return lambda: DenseMatrix(f"{file_name} ({name})", load(name))

    found = {role: [name for name in choices if name in names] for role, choices in _NAMES.items()}
    if not (is_sparse or found["inputs"]) or any(len(matches) > 1 for matches in found.values()):
        listed = _spell_names(names)
        raise InputError(
            f"{file_name} holds {f'the arrays {listed}' if names else 'no arrays'}; it should hold just one, "
            "or name the inputs X, any targets y and any weights sample_weight"
        )
    bundle = {role: opener(matches[0]) for role, matches in found.items() if matches}
    if is_sparse:
        bundle["inputs"] = lambda: _sparse(file_name, names, load)
    if unused := sorted(set(names).difference(*found.values(), _OF_A_SPARSE_MATRIX if is_sparse else ())):
        _warn_once(file_name, _spell_names(unused))
        for role, (name, *_) in _NAMES.items():
            if role not in bundle and (near := [each for each in unused if _resembles(each, name)]):
                bundle[role] = partial(_refuse_misspelt, file_name, near[0], name)
    return bundle


def _spell_names(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:12]) + (", ..." if len(names) > 12 else "")


@cache
def _warn_once(file_name: str, unused: str) -> None:
    warn(f"{file_name}: only X, y and sample_weight are read; ignoring {unused}.")


def _resembles(given: str, name: str) -> bool:
    return SequenceMatcher(None, given.strip().lower(), name).ratio() >= 0.8


def _refuse_misspelt(file_name: str, given: str, name: str) -> Dataset:
    raise InputError(f"{file_name} holds an array {given!r}; did you mean {name!r}? Rename it")


def _sparse(file_name: str, names: Collection[str], load: Callable[[str], Array]) -> Dataset:
    for part in (*SPARSE_PARTS, "shape"):
        if part not in names:
            raise InputError(f"{file_name} looks like a sparse matrix, but has no array named {part}")
    shape = load("shape")
    if shape.shape != (2,) or shape.dtype.kind not in "iu":
        raise InputError(f"{file_name}: a sparse matrix's shape must be two integers, rows and columns")
    return SparseMatrix(file_name, tuple(shape[:].tolist()), *map(load, SPARSE_PARTS))
