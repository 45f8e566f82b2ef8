"""Writes and reads networks in other programs' formats. A written file is read back and evaluated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ranvier.backends.executor import Tensors
from ranvier.errors import InputError
from ranvier.export import bullet, custom, ethereal, stockfish
from ranvier.export.checking import ExportReport, Probe, Weights
from ranvier.recipe import Recipe, text
from ranvier.recipe.table import Table, suggestion

__all__ = ["ExportReport", "NetworkFormat", "format_named"]


@dataclass(frozen=True)
class NetworkFormat:
    """Both functions take the format's `settings`. A factorised table's weights end with its virtual rows."""

    settings: type[Table]
    write: Callable[[Path, Recipe, Weights, Any, Probe], ExportReport]
    read: Callable[[Path, Recipe, Any], Tensors]
    usual_recipe: str | None

    def settings_from(self, values: Mapping[str, Any]) -> Table:
        given = {key.lower(): str(each) if isinstance(each, Path) else each for key, each in values.items()}
        return text.convert(text.plain(given), self.settings, "--set")


_FORMATS = {
    "bullet": NetworkFormat(bullet.Settings, bullet.write, bullet.read, "chess768"),
    "ethereal": NetworkFormat(ethereal.Settings, ethereal.write, ethereal.read, "ethereal"),
    "stockfish-15": NetworkFormat(stockfish.Settings, stockfish.write, stockfish.read, "stockfish-15"),
    "custom": NetworkFormat(custom.Settings, custom.write, custom.read, None),
}


def format_named(name: str) -> NetworkFormat:
    if name not in _FORMATS:
        raise InputError(f"unknown format {name!r}; {suggestion(name, _FORMATS)}")
    return _FORMATS[name]
