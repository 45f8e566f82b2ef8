"""Writes trained networks in other programs' formats. Every file is read back and evaluated."""

from collections.abc import Callable

from ranvier.errors import InputError
from ranvier.export import bullet
from ranvier.export.checking import ExportReport
from ranvier.recipe.table import suggestion

__all__ = ["FORMATS", "ExportReport", "exporter"]

FORMATS = {"bullet": bullet.export}


def exporter(format: str) -> Callable[..., ExportReport]:
    if format not in FORMATS:
        raise InputError(f"unknown export format {format!r}; {suggestion(format, FORMATS)}")
    return FORMATS[format]
