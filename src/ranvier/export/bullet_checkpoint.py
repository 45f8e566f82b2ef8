"""The folder `optimiser_state` of bullet's checkpoints, whose files are lists of named float tensors."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ranvier.backends.executor import Tensors
from ranvier.data.stored import DataFile
from ranvier.errors import InputError, warn
from ranvier.export.architecture import shapes_of
from ranvier.export.checks import Weights
from ranvier.export.layout import ask_for_recipe
from ranvier.preprocessing.shapes import feature_set
from ranvier.recipe import Recipe
from ranvier.recipe.layers import WeightedLayer

WEIGHTS = Path("optimiser_state", "weights.bin")
# By Adam's names for them here. They have the same names and shapes in them as weights.bin.
_MOMENTS = {"mean": "momentum.bin", "square": "velocity.bin"}
_OPTIMISER_FILES = (*_MOMENTS.values(), "slow.bin")
_LARGEST_MOMENT = 0.01
# A tensor's name, and its number of floats.
_HEADING = re.compile(rb"([\w./-]{1,100})\n(.{5}\0\0\0)", re.DOTALL)
_LONGEST_HEADING = 109


def find_weights(folder: Path) -> Path | None:
    """The folder is a checkpoint, or the `optimiser_state` within one."""
    return next((path for path in (folder / WEIGHTS, folder / WEIGHTS.name) if path.is_file()), None)


def has_names(file: DataFile) -> bool:
    return bool(_HEADING.match(file.head(_LONGEST_HEADING)))


def is_export(file: DataFile) -> bool:
    """A file that bullet wrote has its moments beside it."""
    return has_names(file) and not any(file.path.with_name(name).exists() for name in _OPTIMISER_FILES)


def write(path: Path, recipe: Recipe, weights: Weights) -> None:
    """A layer with no bias gets one of zeros, since bullet's layers all have one."""
    names = list(_pair_names(recipe))
    if unplaced := weights.keys() - {ours for ours, _, _ in names}:
        raise InputError(f"bullet's {WEIGHTS.name} cannot store {', '.join(sorted(unplaced))}")
    with path.open("wb") as file:
        for ours, theirs, shape in names:
            own, virtual = np.split(weights.get(ours, np.zeros(shape)), shape[:1])
            for name, tensor in (theirs, own), (f"{theirs[:-1]}f", virtual):
                if tensor.size:
                    file.write(f"{name}\n".encode() + tensor.size.to_bytes(8, "little"))
                    file.write(np.ascontiguousarray(tensor, "<f4").data)


def read_folder(folder: Path, recipe: Recipe) -> Tensors:
    """The weights, and each one's moments under names such as `layer0.weights.mean`."""
    if not (path := find_weights(folder)):
        raise InputError(f"{folder}: this folder has no {WEIGHTS}, so it is not a bullet checkpoint")
    weights, moments = read_weights(DataFile(path), recipe), Tensors()
    if missing := [name for name in _MOMENTS.values() if not path.with_name(name).exists()]:
        warn(f"{path.parent} has no {' or '.join(missing)}, so the optimiser's moments start at zero.")
        return weights
    for moment, file in _MOMENTS.items():
        tensors = read_tensors(DataFile(path.with_name(file)), recipe)
        if any(name not in tensors or tensors[name].shape != each.shape for name, each in weights.items()):
            raise InputError(f"{path.with_name(file)} does not have the same tensors as {path}")
        if moment == "square" and any((each < 0).any() for each in tensors.values()):
            raise InputError(f"{path.with_name(file)} holds a negative value, so it is damaged or misnamed")
        moments |= {f"{name}.{moment}": tensors[name] for name in weights}
    return weights | moments


def read_weights(file: DataFile, recipe: Recipe) -> Tensors:
    tensors = read_tensors(file, recipe)
    # A renamed file shows by its values: momentum is tiny, and velocity is never negative.
    least, most = min(map(np.min, tensors.values())), max(map(np.max, tensors.values()))
    if file.path.name in _OPTIMISER_FILES or least >= 0 or max(-least, most) < _LARGEST_MOMENT:
        raise InputError(
            f"{file.name} holds the state of bullet's optimiser, not a network; "
            f"import the checkpoint's folder, or its {WEIGHTS}"
        )
    return tensors


def read_tensors(file: DataFile, recipe: Recipe) -> Tensors:
    """The tensors, with the recipe's names and shapes. A factorised table ends with its virtual rows."""
    found, features = read_named(file), feature_set(recipe.input)
    virtual, tensors = features.virtual_features if features else 0, {}
    for ours, theirs, shape in _pair_names(recipe):
        if theirs not in found and ".shared_" in ours:
            continue
        if theirs not in found:
            raise InputError(f"{file.name} has no tensor {theirs}, which the recipe's {ours} needs")
        values, factoriser = found.pop(theirs), f"{theirs[:-1]}f"
        if features and virtual and shape[:-1] == (features.features,):
            factorised = (shape[0] + virtual, shape[1])
            if factoriser in found and found[factoriser].size == virtual * shape[1]:
                values, shape = np.append(values, found.pop(factoriser)), factorised
            elif values.size == math.prod(factorised):
                # Older scripts keep the factoriser at the start of the table.
                values, shape = np.roll(values, -virtual * shape[1]), factorised
        if values.size != math.prod(shape):
            raise InputError(
                f"{file.name}: {theirs} has {values.size:,} values, but the recipe's {ours} needs "
                f"{' × '.join(map(str, shape))}; {ask_for_recipe()}"
            )
        tensors[ours] = values.reshape(shape)
    if found:
        raise InputError(
            f"{file.name}: the recipe has no tensor that matches {', '.join(found)}; {ask_for_recipe()}"
        )
    return tensors


def read_named(file: DataFile) -> Tensors:
    """The file's tensors as flat arrays, under bullet's names."""
    tensors: Tensors = {}
    offset = 0
    while offset < file.size:
        file.read_into(head := np.empty(min(_LONGEST_HEADING, file.size - offset), np.uint8), offset)
        heading = _HEADING.match(head.tobytes())
        if not heading or (name := heading[1].decode()) in tensors:
            raise InputError(f"{file.name}, byte {offset}: expected a new tensor's name and length")
        start, count = offset + heading.end(), int.from_bytes(heading[2], "little")
        if start + 4 * count > file.size:
            raise InputError(
                f"{file.name}, byte {offset}: the file ends in the middle of the {count:,} values of {name}"
            )
        tensors[name] = np.empty(count, "<f4")
        file.read_into(tensors[name], start)
        offset = start + 4 * count
    return tensors


def _pair_names(recipe: Recipe) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Our name, bullet's, and the shape with no factoriser. The layers with weights are l0, l1 and so on."""
    shapes, named = shapes_of(recipe), zip(recipe.layer_names, recipe.layers, strict=True)
    layers = [(name, layer) for name, layer in named if isinstance(layer, WeightedLayer)]
    for position, (name, layer) in enumerate(layers):
        for kind in "weights", "bias":
            yield f"{name}.{kind}", f"l{position}{kind[0]}", (shape := shapes[f"{name}.{kind}"])
            if units := getattr(layer, "shared_units", None):
                yield f"{name}.shared_{kind}", f"l{position}f{kind[0]}", (*shape[:-1], units)
