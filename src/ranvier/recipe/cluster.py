"""How the ranks of an MPI job share a run. One process ignores all of it."""

from typing import Annotated, Literal

from msgspec import Meta, field

from ranvier.recipe.members import strip_member
from ranvier.recipe.section import Name, Section

Bits = Literal[32, 16, 8]


class Cluster(Section, frozen=True, kw_only=True):
    """The `mode` "data" gives each rank some rows of every batch, and "model" some columns of every layer.

    Numbers are sent with `bits` bits each, unless `layer_bits` has a value for their layer. 16 means bf16,
    and 8 means dynamic-tree quantisation. A rank that waits `timeout_seconds` for the others ends the run.
    """

    mode: Literal["data", "model"] = "data"
    bits: Bits = 32
    layer_bits: dict[Name, Bits] = field(default_factory=dict)
    timeout_seconds: Annotated[float, Meta(ge=1, le=1e9)] = 300

    def bits_of(self, layer: str) -> Bits:
        return self.layer_bits.get(strip_member(layer), self.bits)
