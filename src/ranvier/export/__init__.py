"""Writes and reads networks in other programs' formats. A written file is read back and evaluated."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ranvier.backends.executor import Tensors
from ranvier.data.stored import DataFile
from ranvier.errors import InputError, spell, warn
from ranvier.export import bullet, chess_layers, custom, ethereal, onnx, stockfish, word2vec
from ranvier.export.architecture import engine_layers
from ranvier.export.checks import ExportReport
from ranvier.export.subject import Subject
from ranvier.recipe import Recipe, text
from ranvier.recipe.file_layout import FileLayout, LayoutEntry, list_tensors
from ranvier.recipe.quantization import find_scales
from ranvier.recipe.section import Section, suggest_word
from ranvier.system.files import refuse_to_replace, replacing

__all__ = ["Destination", "ExportReport", "NetworkFormat", "Subject", "find_export_format"]


@dataclass(frozen=True)
class Destination:
    """Unless it `is_free`, the path holds a file that may be replaced only if it is an earlier export."""

    path: Path
    is_free: bool


@dataclass(frozen=True)
class NetworkFormat:
    """A format's `module` has its `Settings`, and these functions, whose last argument is the settings.

    `write(path, subject)` writes a file and checks it. `is_export(file, subject)` tells whether an existing
    file is an earlier export. `read(path, recipe)`, if the format can be imported, gives the weights; a
    factorised table ends with its virtual rows. A format of integers has `find_layout(recipe)`, and if its
    multipliers are settings, `infer_settings`, which takes only a recipe that rounds.
    """

    name: str
    module: ModuleType | stockfish.Network
    usual_recipe: str | None = None

    @property
    def settings(self) -> type[Section]:
        return self.module.Settings

    @property
    def read(self) -> Callable[[Path, Recipe, Any], Tensors] | None:
        return getattr(self.module, "read", None)

    def settings_from(self, values: Mapping[str, Any], recipe: Recipe) -> Section:
        """Build the format's settings.

        A missing multiplier defaults to the one that the recipe rounds with.
        """
        given = {key.lower(): str(each) if isinstance(each, Path) else each for key, each in values.items()}
        if recipe.quantize and hasattr(self.module, "infer_settings"):
            with suppress(InputError):  # the format refuses a network itself, unless it writes floats
                given = self.module.infer_settings(recipe) | given
        origin = f"{spell('--set', '`changes`')} for the format {self.name}"
        return text.convert(text.plain(given), self.settings, origin)

    def find_layout(self, recipe: Recipe, settings: Section) -> FileLayout:
        """The layout as an `export` list; empty if the format has no integers or cannot hold the network."""
        layout: Iterable[LayoutEntry] = ()
        with suppress(InputError):
            if hasattr(self.module, "find_layout"):
                layout = self.module.find_layout(recipe, settings)
        # A fixed layout has a place for a bias that the layer may lack.
        lacking = {
            f"{name}.bias" for name, layer in engine_layers(recipe) if not getattr(layer, "bias", True)
        }
        return tuple(each for each in layout if getattr(each, "name", None) not in lacking)

    def write(self, destination: Destination, subject: Subject, settings: Section) -> ExportReport:
        """An earlier file stays until the new one is complete and has passed its check."""
        path = destination.path
        if not (destination.is_free or self.module.is_export(DataFile(path), subject, settings)):
            raise refuse_to_replace(f"{path} exists and is not recognised as an earlier {self.name} export")
        with replacing(path) as temporary:
            report: ExportReport = self.module.write(temporary, subject, settings)
        if subject.model.recipe.quantize:
            self._warn_of_other_rounding(subject.model.recipe, settings)
        return report

    def _warn_of_other_rounding(self, recipe: Recipe, settings: Section) -> None:
        scales = find_scales(recipe)
        for each in list_tensors(self.find_layout(recipe, settings)):
            if each.type.startswith("int") and not math.isclose(
                scales.get(each.name, each.scale), each.scale
            ):
                warn(
                    f"the model rounds {each.name} at the scale {scales[each.name]:g}, but this file uses "
                    f"the scale {each.scale:g}, so the engine will not round as the model does."
                )
                return


FORMATS = {
    each.name: each
    for each in (
        NetworkFormat("bullet", bullet, "chess768"),
        NetworkFormat("chess-layers", chess_layers, "chess-layers"),
        NetworkFormat("ethereal", ethereal, "ethereal"),
        *(NetworkFormat(name, network, name) for name, network in stockfish.NETWORKS.items()),
        NetworkFormat("custom", custom),
        NetworkFormat("onnx", onnx),
        NetworkFormat("word2vec", word2vec),
    )
}


def find_export_format(name: str) -> NetworkFormat:
    if name not in FORMATS:
        raise InputError(f"unknown format {name!r}; {suggest_word(name, FORMATS)}")
    return FORMATS[name]
