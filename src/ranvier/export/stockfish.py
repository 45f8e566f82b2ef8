"""The `.nnue` files of Stockfish 15.1 to 19. Each holds the network of the recipe of its name."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from msgspec import Meta, structs

from ranvier.backends.executor import Tensors
from ranvier.data.stored import DataFile
from ranvier.errors import InputError, spell_option
from ranvier.export import checks
from ranvier.export.architecture import Shapes, shapes_of, without_factorisers
from ranvier.export.checks import ExportReport, Weights, check_difference, divide
from ranvier.export.layout import Compressed, Mark, Packing, wrong_size
from ranvier.export.permutation import PermutingSettings, permute_weights
from ranvier.export.subject import Subject
from ranvier.plan.samples import Samples
from ranvier.preprocessing.shapes import feature_set
from ranvier.recipe import Recipe, Scale, ScoreResult, StoredTensor, builtin, text
from ranvier.recipe.file_layout import FileLayout, list_tensors

# By the architecture's hash, so that a refusal can name them.
_OTHER_VERSIONS = {0x1C103072: "16.1"}
_DESCRIPTION_AT = 12
_LONGEST_DESCRIPTION = 2**16

_BUCKETS = 8
_PIECE_FEATURES, _PAIR_FEATURES = 22_528, 4_560
_LARGEST_ACTIVATION = 127
_UNITS_IN_AN_OUTPUT = 600
_OUTPUT_DIVISOR = 16
_OUTPUT_ONE = _UNITS_IN_AN_OUTPUT * _OUTPUT_DIVISOR

_Block = StoredTensor | Compressed
_Layer = Callable[[str, np.ndarray], np.ndarray]  # from a dense layer's name and inputs to its bucket's sums


class Settings(PermutingSettings, frozen=True, kw_only=True):
    """`description` is the text at the start of the file."""

    description: Annotated[str, Meta(max_length=_LONGEST_DESCRIPTION // 4)] = "Trained with Ranvier"


class _Names(NamedTuple):
    """What a recipe calls the layers that have these names in the built-in one."""

    table: str
    first: str
    second: str
    output: str
    psqt: str


@dataclass(frozen=True)
class Network(ABC):
    """One format. `name` is its recipe's too, which gives the sizes."""

    name: str
    engine: str
    is_compressed: bool = True
    divides_apart: bool = True  # the material and the positional score are each rounded to internal units

    version: ClassVar[int] = 0x7AF32F20
    features_hash: ClassVar[int] = 0x7F234CB8
    # The accumulators are cut at this value, and their products are shifted by so many bits.
    table_limit: ClassVar[int] = 255
    product_shift: ClassVar[int] = 9

    Settings = Settings

    def write(self, path: Path, subject: Subject, settings: Any) -> ExportReport:
        recipe = subject.model.recipe
        packing = self.make_packing(recipe, settings.description.encode(errors="replace"))
        layout = [slot.entry for slot in packing.slots]
        weights = without_factorisers(recipe, permute_weights(subject, settings, layout))
        path.write_bytes(packing.pack(self._reorder(recipe, self._widen(recipe, weights), to_file=True)))
        samples, outputs = subject.probe()
        last, loss = recipe.layers[-1], recipe.loss
        assert isinstance(last, Scale) and isinstance(loss, ScoreResult)
        scores = self.evaluate(path, recipe, samples) * (last.factor * loss.scale / _UNITS_IN_AN_OUTPUT)
        remedy = "train for longer, because small weights lose most when they are rounded"
        return check_difference(scores, loss.predictions(outputs), loss, settings.tolerance, remedy)

    def is_export(self, file: DataFile, subject: Subject, settings: Any) -> bool:
        """Whether the file's description is the default one, or the one that is being written now."""
        texts = (each.description.encode(errors="replace") for each in (Settings(), settings))
        starts = (self._start + struct.pack("<I", len(each)) + each for each in texts)
        return any(file.head(len(start)) == start for start in starts)

    def read(self, path: Path, recipe: Recipe, settings: Any) -> Tensors:
        if (width := self._find_width(recipe)) < self._width:
            raise InputError(
                f"the recipe's sparse layer has {width} units, but {self.engine} has {self._width}; an "
                "import needs all of them"
            )
        return self._reorder(recipe, self._read_packing(DataFile(path), recipe).weights(path))

    def evaluate(self, path: Path, recipe: Recipe, samples: Samples) -> np.ndarray:
        """What the engine computes from a file, in its internal units and for the side to move."""
        stored = self._reorder(recipe, self._read_packing(DataFile(path), recipe).stored(path))
        names, features = self._name_layers(recipe), feature_set(recipe.input)
        assert features
        active = checks.active_features(features, samples)
        buckets = np.array([(np.count_nonzero(each[:, 0] < _PIECE_FEATURES) - 1) // 4 for each in active])

        def layer(name: str, inputs: np.ndarray) -> np.ndarray:
            sums = checks.integer_layer(getattr(names, name), stored, inputs)
            return checks.in_bucket(sums, buckets, _BUCKETS)

        clipped = checks.accumulators(names.table, stored, active).clip(0, self.table_limit)
        left, right = np.split(clipped, 2, axis=2)
        positional = self._run_stack(layer, layer("first", left * right >> self.product_shift))
        mover, opponent = checks.accumulators(names.psqt, stored, active)[range(len(active)), :, buckets].T
        material = divide(mover - opponent, 2)
        if self.divides_apart:
            return np.asarray(divide(material, _OUTPUT_DIVISOR) + divide(positional, _OUTPUT_DIVISOR))
        return divide(material + positional, _OUTPUT_DIVISOR)

    def find_layout(self, recipe: Recipe, settings: Any) -> FileLayout:
        """The layout, with each tensor listed once, though the file stores each bucket's part separately."""
        slots = self.make_packing(recipe, b"").slots
        return tuple(dict.fromkeys(structs.replace(each.entry, start=0, stop=None) for each in slots))

    def make_packing(self, recipe: Recipe, description: bytes) -> Packing:
        names = self._name_layers(recipe)

        def rename(block: _Block) -> _Block:
            entry = block.entry if isinstance(block, Compressed) else block
            layer, _, tensor = entry.name.partition(".")
            entry = structs.replace(entry, name=f"{getattr(names, layer)}.{tensor}")
            return Compressed(entry) if isinstance(block, Compressed) else entry

        layout: list[_Block | Mark] = [
            Mark("the version and the architecture's hash", self._start),
            Mark("the description", struct.pack("<I", len(description)) + description),
            Mark("the input's hash", struct.pack("<I", self._input_hash)),
            *map(rename, self._list_tables()),
        ]
        for bucket in range(_BUCKETS):
            layout.append(Mark("a stack's hash", struct.pack("<I", self._stack_hash)))
            layout += map(rename, self._list_stack(bucket))
        return Packing(layout, shapes_of(self._set_width(recipe, self._width)))

    @abstractmethod
    def _list_types(self) -> Sequence[StoredTensor]:
        """The type and the scale of each tensor. Of a table in two types, the pieces' part is the first."""

    @abstractmethod
    def _run_stack(self, layer: _Layer, first: np.ndarray) -> np.ndarray:
        """The positional score in sixteenths of an internal unit, from the first dense layer's sums."""

    def _find(self, name: str, part: int = 0, **changes: Any) -> StoredTensor:
        return structs.replace([each for each in self._list_types() if each.name == name][part], **changes)

    def _list_tables(self) -> list[_Block]:
        tables = map(self._find, ("table.bias", "table.weights", "psqt.weights"))
        return [Compressed(each) if self.is_compressed else each for each in tables]

    def _list_stack(self, bucket: int) -> Iterator[StoredTensor]:
        for name, units in self._stack_units.items():
            own = {"start": bucket * units, "stop": (bucket + 1) * units}
            yield self._find(f"{name}.bias", **own)
            yield self._find(f"{name}.weights", **own, transpose=True, pad_rows=32)

    def _reorder(self, recipe: Recipe, tensors: Weights, *, to_file: bool = False) -> Tensors:
        """Reorder the rows from the file's order to the model's, or the reverse with `to_file`."""
        return dict(tensors)

    def _widen(self, recipe: Recipe, weights: Tensors) -> Tensors:
        """Fills each half of a narrower table with units that are always zero."""
        names, added = self._name_layers(recipe), (self._width - self._find_width(recipe)) // 2

        def fill_halves(tensor: np.ndarray) -> np.ndarray:
            return np.concatenate(
                [np.pad(half, [(0, 0)] * (half.ndim - 1) + [(0, added)]) for half in np.split(tensor, 2, -1)],
                -1,
            )

        table = {
            name: fill_halves(weights[name])
            for name in (f"{names.table}.weights", f"{names.table}.bias")
            if added
        }
        return (
            weights | table | {f"{names.first}.weights": fill_halves(weights[f"{names.first}.weights"].T).T}
        )

    @staticmethod
    def _find_width(recipe: Recipe) -> int:
        return getattr(recipe.layers[0], "units", None) or 0

    @staticmethod
    def _set_width(recipe: Recipe, width: int) -> Recipe:
        return text.apply_changes(recipe, {"layers.0.units": width})

    @property
    def _width(self) -> int:
        return self._find_width(self._recipe)

    @cached_property
    def _recipe(self) -> Recipe:
        return builtin.find(self.name)

    @cached_property
    def _shapes(self) -> Shapes:
        return shapes_of(self._recipe)

    @property
    def _stack_units(self) -> dict[str, int]:
        return {name: self._shapes[f"{name}.bias"][0] // _BUCKETS for name in ("first", "second", "output")}

    @property
    def _input_hash(self) -> int:
        return self.features_hash ^ 2 * self._width

    @property
    def _stack_hash(self) -> int:
        bits = 0xEC42E90D ^ 2 * self._width
        for units, activation in zip(self._stack_units.values(), (0x538D24C7, 0x538D24C7, 0), strict=True):
            bits = (((0xCC03DAE4 + units) ^ bits >> 1 ^ bits << 31) + activation) % 2**32
        return bits

    @property
    def _start(self) -> bytes:
        return struct.pack("<II", self.version, self._input_hash ^ self._stack_hash)

    def _read_packing(self, file: DataFile, recipe: Recipe) -> Packing:
        head = file.head(_DESCRIPTION_AT + _LONGEST_DESCRIPTION)
        if not head.startswith(self._start):
            raise InputError(
                f"{file.name}, byte 0: the header is not that of {self.engine}; {_identify(head)}"
            )
        length = int.from_bytes(head[_DESCRIPTION_AT - 4 : _DESCRIPTION_AT], "little")
        if _DESCRIPTION_AT + length > len(head):
            raise InputError(
                f"{file.name}, byte 8: the description is cut off, or over {_LONGEST_DESCRIPTION:,} bytes"
            )
        packing = self.make_packing(recipe, head[_DESCRIPTION_AT : _DESCRIPTION_AT + length])
        if not self.is_compressed and file.size != packing.size:
            raise wrong_size(file, f"{packing.size:,}", f"it is not {self.engine}")
        return packing

    def _name_layers(self, recipe: Recipe) -> _Names:
        def refuse(cause: str) -> InputError:
            return InputError(
                f"{cause}; {self.engine} must match the recipe {self.name}, except that its sparse layer may "
                "have fewer units"
            )

        if type(recipe.input) is not type(self._recipe.input):
            raise refuse(f"the input is {recipe.input.__struct_config__.tag}")
        if recipe.input != self._recipe.input:
            raise refuse("the input's threats or pawn pairs differ")
        width = self._find_width(recipe)
        wanted = self._set_width(self._recipe, width) if 0 < width < self._width else self._recipe
        try:
            return _Names(*checks.match_layers(recipe, wanted))
        except InputError as error:
            raise refuse(str(error)) from None


class _Stockfish15(Network):
    """Up to 17.1. An activation of 1 is 127, and a dense layer's weight of 1 is 64."""

    table_limit, product_shift = 127, 7
    _SUM_ONE = 127 * 64

    def _list_types(self) -> Sequence[StoredTensor]:
        types = [
            StoredTensor(name="table.bias", type="int16", scale=self.table_limit),
            StoredTensor(name="table.weights", type="int16", scale=self.table_limit),
            StoredTensor(name="psqt.weights", type="int32", scale=_OUTPUT_ONE),
        ]
        for name, one in ("first", self._SUM_ONE), ("second", self._SUM_ONE), ("output", _OUTPUT_ONE):
            types.append(StoredTensor(name=f"{name}.bias", type="int32", scale=one))
            types.append(StoredTensor(name=f"{name}.weights", type="int8", scale=one / 127, input_scale=127))
        return types

    def _run_stack(self, layer: _Layer, first: np.ndarray) -> np.ndarray:
        skip = first[:, -1] * _OUTPUT_ONE
        checks.check_fit(f"the first dense layer's last unit times {_OUTPUT_ONE}", skip, np.int32)
        second = layer("second", _square_and_clip(first[:, :-1], 6))
        return np.asarray(layer("output", _clip(second, 6))[:, 0] + divide(skip, self._SUM_ONE))


class _Stockfish18(_Stockfish15):
    """The same stacks, after a finer table that has threats."""

    features_hash = 0x8F234CB8
    table_limit, product_shift = 255, 9

    def _list_tables(self) -> list[_Block]:
        return [
            Compressed(self._find("table.bias")),
            self._find("table.weights", type="int8", start_input=_PIECE_FEATURES),
            Compressed(self._find("table.weights", stop_input=_PIECE_FEATURES)),
            Compressed(self._find("psqt.weights")),
        ]

    def _reorder(self, recipe: Recipe, tensors: Weights, *, to_file: bool = False) -> Tensors:
        # One block holds the threats' piece-square values, and then the pieces'.
        name, shift = f"{self._name_layers(recipe).psqt}.weights", -1 if to_file else 1
        return {**tensors, name: np.roll(tensors[name], shift * _PIECE_FEATURES, axis=0)}


class _Stockfish19(Network):
    """Its scales are powers of two, and its recipe lists them."""

    version, features_hash = 0x6A448AFA, 0xCB685B13

    def _list_types(self) -> Sequence[StoredTensor]:
        return list_tensors(self._recipe.export or ())

    def _list_tables(self) -> list[_Block]:
        first_pair = self._shapes["table.weights"][0] - _PAIR_FEATURES
        blocks: list[_Block] = [Compressed(self._find("table.bias"))]
        for start, stop in (_PIECE_FEATURES, first_pair), (first_pair, None), (0, _PIECE_FEATURES):
            table = self._find("table.weights", part=start > 0, start_input=start, stop_input=stop)
            blocks.append(table if table.type == "int8" else Compressed(table))
            blocks.append(Compressed(self._find("psqt.weights", start_input=start, stop_input=stop)))
        return blocks

    def _run_stack(self, layer: _Layer, first: np.ndarray) -> np.ndarray:
        hidden = _square_and_clip(first, 7)
        both = np.hstack([hidden, _square_and_clip(layer("second", hidden), 6)])
        total = layer("output", both)[:, 0] + first[:, -2] - first[:, -1]
        checks.check_fit("the output with the two units that skip the stack", total, np.int32)
        return divide(total * _OUTPUT_ONE, round(self._find("output.bias").scale))


NETWORKS: dict[str, Network] = {
    each.name: each
    for each in (  # the narrowest first, for a network counts as that of the first format which holds it
        _Stockfish15("stockfish-17-small", "a small network of Stockfish 17 or 18"),
        _Stockfish15("stockfish-15", "a network of Stockfish 15.1", is_compressed=False, divides_apart=False),
        _Stockfish15("stockfish-16", "a network of Stockfish 16", divides_apart=False),
        _Stockfish15("stockfish-17", "a large network of Stockfish 17"),
        _Stockfish18("stockfish-18", "a large network of Stockfish 18"),
        _Stockfish19("stockfish-19", "a network of Stockfish 19"),
    )
}


def _identify(head: bytes) -> str:
    for each in NETWORKS.values():
        if head.startswith(each._start):
            return f"it is {each.engine}, so use {spell_option('format', each.name)}"
    if version := _OTHER_VERSIONS.get(int.from_bytes(head[4:8], "little")):
        return f"it is a network of Stockfish {version}, which cannot be imported"
    return "its version is unknown"


def _clip(sums: np.ndarray, shift: int) -> np.ndarray:
    return np.asarray((sums >> shift).clip(0, _LARGEST_ACTIVATION))


def _square_and_clip(sums: np.ndarray, shift: int) -> np.ndarray:
    """Side by side. The square comes before its clip, so negative sums count too."""
    return np.hstack([_clip(sums * sums, 2 * shift + 7), _clip(sums, shift)])
