"""An ensemble's members. Each is a copy of the layers, whose names end in its number, as in `layer0@3`."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

MAX_MEMBERS = 64


def name_member_layer(layer: str, member: int, members: int) -> str:
    return f"{layer}@{member}" if members > 1 else layer


def strip_member(layer: str) -> str:
    """The name that the recipe has for a member's layer."""
    return layer.partition("@")[0]


def select_member(tensors: Mapping[str, T], member: int) -> dict[str, T]:
    """One member's tensors under the names of the first, so that one plan can run any member."""
    own = f"@{member}."
    return {name.replace(own, "@0."): tensor for name, tensor in tensors.items() if own in name}
