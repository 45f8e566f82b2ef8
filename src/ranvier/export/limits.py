"""The layout that holds a network, and how large its weights may grow before an export refuses them."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import structs

from ranvier.data.preprocessor import Preprocessor, Standardized
from ranvier.errors import InputError
from ranvier.export import FORMATS
from ranvier.export.checks import range_of
from ranvier.export.custom import check_layout
from ranvier.recipe import Recipe
from ranvier.recipe.file_layout import FileLayout, list_tensors

log = logging.getLogger("ranvier")


@dataclass(frozen=True)
class Limit:
    """Weights within ±`size` fit `type` once they are multiplied by `scale`."""

    size: float
    type: str
    scale: float
    rows: slice = field(compare=False)  # those of the tensor that have this type


def _list_layouts(recipe: Recipe) -> Iterator[tuple[str, FileLayout]]:
    """The layout of each built-in format that fits the network, with the settings that a run would use."""
    for name, format in FORMATS.items():
        settings = format.settings_from({}, recipe)
        if name == recipe.checkpoints.export and (given := recipe.checkpoints.export_settings):
            with suppress(InputError):  # a run refuses bad settings later, and says where they are
                settings = format.settings_from(
                    {key: given[key] for key in given.keys() - {"checkpoint"}}, recipe
                )
        if name != "custom" and (layout := format.find_layout(recipe, settings)):
            yield name, layout


def add_layout(recipe: Recipe, earlier: Recipe | None = None) -> Recipe:
    """Give a quantising recipe with no `export` list the list of the `earlier` recipe, or of its format."""
    if recipe.export or not recipe.quantize:
        return recipe
    if earlier and earlier.quantize and earlier.export:
        with suppress(InputError):
            check_layout(inherited := structs.replace(recipe, export=earlier.export), earlier.export)
            log.info("The network is rounded as it was before.")
            return inherited
    for name, layout in _list_layouts(recipe):
        log.info("The network is rounded as in the format %s.", name)
        return structs.replace(recipe, export=layout)
    raise InputError(
        "recipe: `quantize` needs to know how the export rounds, but no built-in format supports this "
        "network; list its tensors under `export`"
    )


def check_rounding(recipe: Recipe, fitted: Preprocessor) -> None:
    if recipe.quantize and (fitted.input_scaling or isinstance(fitted.target, Standardized)):
        what = "inputs" if fitted.input_scaling else "targets"
        raise InputError(
            f"recipe: `quantize` cannot round in the same way as the export, because the {what} are "
            f"standardised and the export folds that scaling into the weights; give arrays whose {what} you "
            "have scaled to about ±1"
        )


def quantisation_limits(recipe: Recipe) -> tuple[str | None, dict[str, Limit]]:
    """The format that holds the network, and each quantised tensor's limit."""
    own = _tightest(recipe.export or ())
    for name, layout in _list_layouts(recipe):
        if not recipe.export or _tightest(layout) == own:
            return name, own or _tightest(layout)
    return "custom" if recipe.export else None, own


def _tightest(layout: FileLayout) -> dict[str, Limit]:
    limits = []
    for entry in (each for each in list_tensors(layout) if each.type != "float32"):
        rows = slice(entry.start_input, entry.stop_input) if entry.name.endswith(".weights") else slice(None)
        limits.append(
            (entry.name, Limit(range_of(entry.type)[1] / entry.scale, entry.type, entry.scale, rows))
        )
    return dict(sorted(limits, key=lambda pair: -pair[1].size))
