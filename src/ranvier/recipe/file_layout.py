"""The layout of an engine's file, which the `custom` format writes and reads."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta

from ranvier.recipe.section import MAX_LAYERS, Count, Name, Positive, Section, Units

Multiple = Annotated[int, Meta(ge=1, le=4096)]


class LayoutEntry:
    """An entry of an `export` list. The kinds have no tag, so their keys tell them apart."""

    __slots__ = ()

    @staticmethod
    def choose_kind(data: Any) -> type[Section]:
        keys = set(data) if isinstance(data, dict) and "name" not in data else set()
        if keys & {"fold", "into"}:
            return FoldedLayer
        return StoredConstant if keys & {"text", "hex", "value"} else StoredTensor


class StoredTensor(Section, LayoutEntry, frozen=True, kw_only=True):
    """A model's tensor, such as `layer0.weights`, times `scale`. An integer is rounded, and never clamped.

    Weights are [inputs][units], or with `transpose` [units][inputs]. `start` and `stop` choose some of the
    units, and `start_input` and `stop_input` some of the inputs. Zeros pad each row to a multiple of
    `pad_rows` values, and then the file to a multiple of `align` bytes. With `input_scale`, the engine
    multiplies the layer's inputs by that number and rounds them down.
    """

    name: str
    type: Literal["int8", "int16", "int32", "float16", "float32"] = "float32"
    scale: Positive = 1
    transpose: bool = False
    start: Annotated[int, Meta(ge=0)] = 0
    stop: Units | None = None
    start_input: Annotated[int, Meta(ge=0)] = 0
    stop_input: Count | None = None
    input_scale: Positive | None = None
    pad_rows: Multiple = 1
    align: Multiple = 1


class StoredConstant(Section, LayoutEntry, frozen=True, kw_only=True):
    """Fixed bytes in the file, such as a header. An import refuses a file that has different bytes there.

    Give exactly one of: `text` in UTF-8, `hex` digits, or a `value` of one or more little-endian integers of
    a `type`. Zeros then pad the file to a multiple of `align` bytes.
    """

    text: str | None = None
    hex: str | None = None
    value: int | tuple[int, ...] | None = None
    type: Literal["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"] | None = None
    align: Multiple = 1


class FoldedLayer(Section, LayoutEntry, frozen=True, kw_only=True):
    """The dense layer `fold` is added to each bucket of the dense layer `into`, and is not stored."""

    fold: Name
    into: Name


FileLayout = Annotated[tuple[LayoutEntry, ...], Meta(min_length=1, max_length=10 * MAX_LAYERS)]


def list_tensors(layout: Iterable[object]) -> list[StoredTensor]:
    return [each for each in layout if isinstance(each, StoredTensor)]
