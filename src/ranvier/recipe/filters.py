"""Which positions are left out of training and evaluation, and how often the others are drawn."""

from itertools import pairwise
from typing import Annotated, Any, Literal

from msgspec import Meta, structs

from ranvier.recipe.section import NonNegative, Section, Share, ShareBelowOne

MoveKind = Literal["capture", "en-passant", "castling", "promotion"]
Ply = Annotated[int, Meta(ge=0, lt=2**16)]
PieceCount = Annotated[int, Meta(ge=0, le=32)]
FileWeight = Annotated[float, Meta(ge=1e-6, le=1000)]
Coefficient = Annotated[float, Meta(ge=-1e6, le=1e6)]
Cubic = tuple[Coefficient, Coefficient, Coefficient, Coefficient]  # the highest power first


class Filter(Section, frozen=True, kw_only=True):
    """Rules that choose which chess positions are used.

    A rule that is not given has the default for each file's format, or is off if `defaults` is false.
    `skip` drops that fraction of the samples at random, with a new choice in each pass. The keys after `skip`
    give each position its own chance of being drawn in a pass; validation uses that chance as a weight. Pairs
    such as (ply, chance) are points of a curve that is linear between them and constant outside them.
    """

    defaults: bool = True
    drop_checks: bool | None = None
    drop_moves: tuple[MoveKind, ...] | None = None
    drop_placeholders: bool | None = None
    drop_suspect_zeros: bool | None = None
    drop_forfeits: bool | None = None
    min_ply: Ply | None = None
    max_ply: Ply | None = None
    min_pieces: PieceCount | None = None
    max_score: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    skip: ShareBelowOne = 0
    keep_by_result: Literal["nnue-pytorch", "viriformat"] | None = None
    result_cubics: tuple[Cubic, Cubic] | None = None
    keep_by_ply: tuple[tuple[Ply, Share], ...] | None = None
    keep_by_pieces: tuple[tuple[PieceCount, Share], ...] | None = None
    piece_shares: tuple[tuple[PieceCount, NonNegative], ...] | None = None
    piece_shares_min_keep: Annotated[float, Meta(ge=1e-6, le=1)] | None = None
    file_weights: tuple[FileWeight, ...] | dict[str, FileWeight] | None = None

    def __post_init__(self) -> None:
        for key in ("keep_by_ply", "keep_by_pieces", "piece_shares"):
            if (points := getattr(self, key)) is None:
                continue
            if any(left[0] >= right[0] for left, right in pairwise(points)):
                raise ValueError(f"the points of {key} must be in increasing order of their first numbers")
            if not any(point[1] for point in points):
                raise ValueError(f"{key} needs a point whose second number is above 0")
        for key, needed in (("result_cubics", "keep_by_result"), ("piece_shares_min_keep", "piece_shares")):
            if getattr(self, key) is not None and getattr(self, needed) is None:
                raise ValueError(f"{key} has no effect without {needed}")

    @property
    def rules(self) -> dict[str, Any]:
        """The rules about positions that are given."""
        values = structs.asdict(self)
        return {
            key: values[key] for key in values if key not in ("defaults", "skip") and values[key] is not None
        }

    def over(self, usual: "Filter") -> "Filter":
        """These rules, with a format's usual ones where none is given."""
        return structs.replace(usual, **self.rules) if self.defaults else self

    def without(self, *keys: str) -> "Filter":
        if "keep_by_result" in keys:
            keys += ("result_cubics",)
        return structs.replace(self, **dict.fromkeys(keys))
