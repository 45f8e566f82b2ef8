"""Whether a file with no header is an earlier export. Only its size and its numbers can tell."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ranvier.data.stored import DataFile
from ranvier.errors import InputError
from ranvier.export.checks import range_of
from ranvier.export.layout import Packing
from ranvier.recipe import Recipe, text
from ranvier.recipe.layers import WeightedLayer

_MOST_VALUES = 2**20
# With smaller units, too many other files would have the size of some width.
_LEAST_UNIT_BYTES = 2**10
_OTHER_ARRAYS = (b"\x93NUMPY", b"\x89HDF", b"RIFF")


def holds_network(file: DataFile, recipe: Recipe, packing_of: Callable[[Recipe], Packing]) -> bool:
    """Whether the file holds the recipe's network, whose first layer may have had another width."""
    packing = packing_of(recipe)
    first, layer = next(each for each in enumerate(recipe.layers) if isinstance(each[1], WeightedLayer))

    def at_width(units: int) -> Packing:
        return packing_of(text.apply_changes(recipe, {f"layers.{first}.units": units}))

    if file.size != packing.size:
        assert isinstance(layer, WeightedLayer) and layer.units
        # The size grows in step with the width. Not every layout allows another width.
        with suppress(InputError, ZeroDivisionError):
            unit_bytes = (at_width(2 * layer.units).size - packing.size) / layer.units
            if unit_bytes >= _LEAST_UNIT_BYTES:
                packing = at_width(layer.units + round((file.size - packing.size) / unit_bytes))
    slot = max(packing.slots, key=lambda slot: slot.rows * slot.columns)
    return file.size == packing.size and holds_weights(file, slot.dtype, slot.offset, slot.rows * slot.stride)


def holds_weights(file: DataFile, dtype: np.dtype, offset: int, size: int) -> bool:
    """Whether the numbers look like weights: both signs (unlike text), and small (unlike packed data)."""
    file.read_into(values := np.empty(min(size // dtype.itemsize, _MOST_VALUES), dtype), offset)
    if file.head(8).startswith(_OTHER_ARRAYS) or not (np.isfinite(values).all() and values.any()):
        return False
    values = values[values != 0].astype(np.float64)
    is_small = np.sqrt(np.mean(values * values)) < range_of(dtype.name)[1] ** 0.8
    return bool(is_small and 0.1 < np.mean(values < 0) < 0.9)
