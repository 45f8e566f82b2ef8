"""Tensors to and from a file that lists them one after another, little-endian, between fixed marks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ranvier.backends.executor import Tensors
from ranvier.data.stored import DataFile
from ranvier.errors import InputError, spell
from ranvier.export.architecture import Shapes
from ranvier.export.checks import Weights, check_fit
from ranvier.export.leb128 import decode_block, encode_block
from ranvier.recipe.file_layout import LayoutEntry, StoredConstant, StoredTensor
from ranvier.recipe.section import suggest_word
from ranvier.system.resources import check_room


@dataclass(frozen=True)
class Mark:
    """Bytes that every file of a format has."""

    name: str
    content: bytes


@dataclass(frozen=True)
class Compressed:
    """A whole tensor of int16 or int32 that the file holds as a block of `leb128`."""

    entry: StoredTensor


def quantise(name: str, tensor: np.ndarray, multiplier: float, dtype: DTypeLike) -> np.ndarray:
    """`tensor * multiplier` in double precision. For an integer type, halves are rounded away from zero."""
    scaled = np.multiply(tensor, multiplier, dtype=np.float64)
    if np.dtype(dtype).kind == "i":
        scaled += np.copysign(0.5, scaled)
        np.trunc(scaled, out=scaled)
    check_fit(f"{name} times {multiplier:g}", scaled, dtype)
    return np.asarray(scaled.astype(dtype))


def _encode(constant: StoredConstant, place: str) -> bytes:
    match constant.text, constant.hex, constant.value, constant.type:
        case str(text), None, None, None:
            return text.encode(errors="replace")
        case None, str(digits), None, None:
            try:
                return bytes.fromhex(digits)
            except ValueError:
                raise InputError(f'{place}: `hex` takes two digits for each byte, as in "0a ff"') from None
        case None, None, int() | tuple() as value, str(kind):
            try:
                return np.array(value, np.dtype(kind).newbyteorder("<")).tobytes()
            except OverflowError:
                raise InputError(f"{place}: the value {value} does not fit {kind}") from None
    raise InputError(
        f'{place} must have either `text`, or `hex`, or a `value` with a `type` such as "uint32"'
    )


@dataclass(frozen=True)
class Slot:
    """Where a tensor, or a part of it, lies in the file."""

    entry: StoredTensor
    offset: int
    part: tuple[slice, ...]  # its inputs, if it has any, and its units
    rows: int
    columns: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.entry.type).newbyteorder("<")

    @property
    def stride(self) -> int:
        return (self.columns + -self.columns % self.entry.pad_rows) * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + self.rows * self.stride

    def within(self, content: np.ndarray) -> np.ndarray:
        """A view of the file's bytes, in the model's order."""
        strides = self.stride, self.dtype.itemsize
        stored: np.ndarray = np.ndarray((self.rows, self.columns), self.dtype, content, self.offset, strides)
        return stored.T if self.entry.transpose and self.entry.name.endswith(".weights") else stored


class Packing:
    """A layout applied to a network's shapes. `size` is the file's in bytes, before any compression."""

    def __init__(self, layout: Sequence[LayoutEntry | Compressed | Mark], shapes: Shapes) -> None:
        self.shapes, self.size = shapes, 0
        self._marks: list[tuple[int, Mark]] = []
        self.slots: list[Slot] = []
        self._compressed: list[Slot] = []
        for position, entry in enumerate(layout):
            if isinstance(entry, StoredConstant):
                content = _encode(entry, f"entry {position} of the list")
                filling = bytes(-(self.size + len(content)) % entry.align)
                entry = Mark(f"the constant of export.{position}", content + filling)
            if isinstance(entry, Mark):
                self._marks.append((self.size, entry))
                self.size += len(entry.content)
            elif isinstance(entry, StoredTensor | Compressed):
                self.slots.append(slot := self._slot(entry.entry if isinstance(entry, Compressed) else entry))
                self._compressed += [slot] * isinstance(entry, Compressed)
                self.size += slot.rows * slot.stride
                self.size += -self.size % slot.entry.align

    def _slot(self, entry: StoredTensor) -> Slot:
        if entry.name not in self.shapes:
            raise InputError(
                f"the network has no tensor {entry.name!r}; {suggest_word(entry.name, self.shapes)}"
            )
        *inputs, units = self.shapes[entry.name]
        start, stop = entry.start, entry.stop or units
        if not start < stop <= units:
            raise InputError(
                f"the units {start} to {stop} are not a valid range within the {units} units of {entry.name}"
            )
        count = inputs[0] if inputs else 1
        first, last = entry.start_input, entry.stop_input or count
        if not first < last <= count:
            raise InputError(
                f"the inputs {first} to {last} are not a valid range within the {count} inputs of "
                f"{entry.name}"
            )
        shape, part = (last - first, stop - start), (slice(first, last), slice(start, stop))
        rows, columns = shape[::-1] if entry.transpose and inputs else shape
        return Slot(entry, self.size, part if inputs else part[1:], rows, columns)

    def left_out(self) -> Iterator[str]:
        """The tensors of which the file lacks a part."""
        for name, shape in self.shapes.items():
            missing = np.ones(shape, bool)
            for slot in self.slots:
                if slot.entry.name == name:
                    missing[slot.part] = False
            if missing.any():
                yield name

    def pack(self, weights: Weights) -> bytes:
        """A tensor that `weights` lacks is written as zeros."""
        content = np.zeros(self.size, np.uint8)
        for offset, mark in self._marks:
            content[offset : offset + len(mark.content)] = np.frombuffer(mark.content, np.uint8)
        for slot in self.slots:
            if (tensor := weights.get(name := slot.entry.name)) is not None:
                slot.within(content)[:] = quantise(name, tensor[slot.part], slot.entry.scale, slot.dtype)
        pieces, start = list[Any](), 0
        for slot in self._compressed:
            pieces += content[start : slot.offset], encode_block(slot.within(content).ravel())
            start = slot.end
        return b"".join([*pieces, content[start:].data])

    def stored(self, file: Path) -> Tensors:
        """The numbers as they are in a file, in the model's shapes."""
        tensors: Tensors = {}
        for slot, values in self._values(file):
            if (name := slot.entry.name) not in tensors:
                types = (each.dtype for each in self.slots if each.entry.name == name)
                tensors[name] = np.zeros(self.shapes[name], np.result_type(*types))
            tensors[name][slot.part] = values
        return tensors

    def weights(self, file: Path) -> Tensors:
        """The float32 weights that a file stands for."""
        size = self.size + 4 * sum(map(math.prod, self.shapes.values()))
        check_room(size, "reading this network takes {}", "use a machine with more memory")
        tensors: Tensors = {}
        for slot, values in self._values(file):
            tensor = tensors.setdefault(slot.entry.name, np.zeros(self.shapes[slot.entry.name], np.float32))
            with np.errstate(over="ignore", invalid="ignore"):
                np.divide(
                    values.squeeze(0) if tensor.ndim == 1 else values,
                    slot.entry.scale,
                    out=tensor[slot.part],
                    dtype=np.float64,
                )
        return tensors

    def _values(self, path: Path) -> Iterator[tuple[Slot, np.ndarray]]:
        content = np.empty(self.size, np.uint8)
        file, start, shift = DataFile(path), 0, 0  # `shift` leads from a place in `content` to the file
        shifts = {}
        for slot in self._compressed:
            file.read_into(content[start : slot.offset], start + shift)
            length = decode_block(content[slot.offset : slot.end].view(slot.dtype), file, slot.offset + shift)
            start, shift = slot.end, shift + length - (slot.end - slot.offset)
            shifts[start] = shift
        if self._compressed and file.size != self.size + shift:
            raise wrong_size(file, f"{self.size + shift:,}", "it holds a different architecture")
        file.read_into(content[start:], start + shift)
        for offset, mark in self._marks:
            if (found := content[offset : offset + len(mark.content)].tobytes()) != mark.content:
                offset += next((each for end, each in reversed(shifts.items()) if end <= offset), 0)
                raise InputError(
                    f"{path}, byte {offset}: {mark.name} is {found.hex()}, not {mark.content.hex()}; the "
                    "file is corrupt, or holds a different architecture"
                )
        return ((slot, slot.within(content)) for slot in self.slots)


def wrong_size(file: DataFile, sizes: str, advice: str | None = None) -> InputError:
    return InputError(
        f"{file.name} has {file.size:,} bytes, but this network takes {sizes}; if the file is complete, "
        f"{advice or ask_for_recipe()}"
    )


def ask_for_recipe() -> str:
    return f"describe its network with {spell('--recipe or --set', '`recipe` or `changes`')}"
