"""What every table of a recipe shares: a frozen base, the limits on numbers, and help with misspelt words."""

import difflib
from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import Meta

MAX_FEATURES = 2**30
MAX_UNITS = 2**20
MAX_BATCH_SIZE = 2**22
MAX_LAYERS = 1000

Count = Annotated[int, Meta(ge=1, le=2**62)]
Units = Annotated[int, Meta(ge=1, le=MAX_UNITS)]
FeatureCount = Annotated[int, Meta(ge=1, le=MAX_FEATURES)]
# The upper limits keep a value finite in float32.
Positive = Annotated[float, Meta(ge=1e-30, le=1e30)]
NonNegative = Annotated[float, Meta(ge=0, le=1e30)]
Share = Annotated[float, Meta(ge=0, le=1)]
ShareBelowOne = Annotated[float, Meta(ge=0, lt=1)]
Name = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_-]*\Z", max_length=100)]


class Table(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table of a recipe."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"the choices are {', '.join(choices)}"
