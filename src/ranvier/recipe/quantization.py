"""What a recipe's `export` list means for training: limits on the weights, and the engine's rounding."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ranvier.errors import InputError, spell_setting
from ranvier.plan.operands import Grid
from ranvier.recipe.file_layout import StoredTensor, list_tensors
from ranvier.recipe.inputs import DenseInput, TableInput
from ranvier.recipe.layers.elementwise import Dropout
from ranvier.recipe.losses import Poisson, SquaredError
from ranvier.recipe.recipe import Recipe


def find_grids(recipe: Recipe) -> dict[str, Grid]:
    """The grid of each tensor that the engine holds in integers or whose inputs it rounds, by name."""
    entries, rescaled = defaultdict(list), _list_rescaled(recipe)
    for entry in list_tensors(recipe.export or ()):
        if entry.name.partition(".")[0] not in rescaled:
            entries[entry.name].append(entry)
    return {name: _make_grid(name, parts, recipe.quantize) for name, parts in entries.items()}


def find_scales(recipe: Recipe) -> dict[str, float]:
    """The scale of each rounded tensor, by name. The tensor is rounded to multiples of `1 / scale`."""
    return {name: grid.scale for name, grid in find_grids(recipe).items() if grid.scale}


def _list_rescaled(recipe: Recipe) -> list[str]:
    """The layers into which an export may fold a standardisation, so that it stores other numbers."""
    named = zip(recipe.layer_names, recipe.layers, strict=True)
    names = [name for name, layer in named if not isinstance(layer, Dropout)]
    first = names[:1] if isinstance(recipe.input, DenseInput) and recipe.input.standardize else []
    last = (
        names[-1:]
        if isinstance(recipe.input, TableInput) and isinstance(recipe.loss, SquaredError | Poisson)
        else []
    )
    return [] if recipe.quantize else first + last


def _make_grid(name: str, parts: Sequence[StoredTensor], rounds: bool) -> Grid:
    integers = [each for each in parts if each.type.startswith("int")]
    limits = tuple(
        (slice(each.start_input, each.stop_input), np.iinfo(each.type).max / each.scale) for each in integers
    )
    if not rounds:
        return Grid(limits)
    forms = {(each.scale if each in integers else None, each.input_scale) for each in parts}
    if len(forms) > 1:
        raise InputError(
            f"recipe: export: `quantize` rounds all of {name} in the same way, but its parts differ in "
            "`scale` or `input_scale`, or only some are integers; make them agree, or use "
            f"{spell_setting('quantize', False)}"
        )
    return Grid(limits, *forms.pop())
