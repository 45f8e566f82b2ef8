"""Writes and reads networks in other programs' formats. A written file is read back and evaluated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ranvier.backends.executor import Tensors
from ranvier.errors import InputError
from ranvier.export import bullet, custom, ethereal, onnx, stockfish, word2vec
from ranvier.export.checking import ExportReport
from ranvier.export.subject import Subject
from ranvier.recipe import Recipe, text
from ranvier.recipe.table import Table, suggestion

__all__ = ["ExportReport", "NetworkFormat", "Subject", "format_named"]


@dataclass(frozen=True)
class NetworkFormat:
    """Both functions take the format's `settings`. A factorised table's weights end with its virtual rows."""

    settings: type[Table]
    write: Callable[[Path, Subject, Any], ExportReport]
    read: Callable[[Path, Recipe, Any], Tensors] | None = None
    usual_recipe: str | None = None

    def settings_from(self, values: Mapping[str, Any]) -> Table:
        given = {key.lower(): str(each) if isinstance(each, Path) else each for key, each in values.items()}
        return text.convert(text.plain(given), self.settings, "--set")


def _engine_file(module: ModuleType, usual_recipe: str | None) -> NetworkFormat:
    """A format that holds only weights, and can be imported too."""

    def write(path: Path, subject: Subject, settings: Table) -> ExportReport:
        return module.write(path, subject.model.recipe, subject.model.weights, settings, subject.probe)

    return NetworkFormat(module.Settings, write, module.read, usual_recipe)


FORMATS = {
    "bullet": _engine_file(bullet, "chess768"),
    "ethereal": _engine_file(ethereal, "ethereal"),
    "stockfish-15": _engine_file(stockfish, "stockfish-15"),
    "custom": _engine_file(custom, None),
    "onnx": NetworkFormat(onnx.Settings, onnx.write),
    "word2vec": NetworkFormat(word2vec.Settings, word2vec.write),
}


def format_named(name: str) -> NetworkFormat:
    if name not in FORMATS:
        raise InputError(f"unknown format {name!r}; {suggestion(name, FORMATS)}")
    return FORMATS[name]
