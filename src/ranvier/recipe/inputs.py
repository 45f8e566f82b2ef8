"""What a network reads."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, field

from ranvier.errors import InputError
from ranvier.recipe.section import Count, FeatureCount, Name, NonNegative, Positive, Section


class DenseInput(Section, frozen=True, kw_only=True, tag="dense"):
    """Rows of numbers, each multiplied by `scale`. Left out, `features` is taken from the data.

    With `standardize` and a `scale` of 1, columns that are far from ±1 are standardised.
    """

    features: FeatureCount | None = None
    scale: Positive = 1.0
    standardize: bool = False


class SparseInput(Section, frozen=True, kw_only=True, tag="sparse"):
    """Sparse rows, binary or valued. Left out, `features` is taken from the data."""

    features: FeatureCount | None = None


MAX_TARGETS = 10_000
Role = Literal["number", "category", "text", "date", "weight", "group", "id", "ignore"]


class TableInput(Section, frozen=True, kw_only=True, tag="table"):
    """Named columns, of which `target` is to be predicted. A column's role is in `roles`, or else guessed.

    `missing` lists more words for a missing value. A number also gets a ramp for each of `bins` quantiles.
    A category of more than `max_categories` values is hashed. It shares `max_hashed` features with the terms
    of texts, which are runs of up to `ngrams` words, and of up to `letter_ngrams` letters. Left out, that is
    4 for short texts and 0 for long ones. `match_case` says whether words that differ only in case are
    different values.
    Only a category's `max_one_hot` commonest values have a feature each. With `target_statistics`, one of
    many values also gets the count and the mean target of the row's value.
    `target` may name several columns. With `label_separator`, its cells are lists of labels.
    `class_weights` multiplies the weights of the rows that a run trains and validates on.
    The keys from `separator` to `day_first` say how files are written. `features` is taken from the data.
    """

    target: str | Annotated[tuple[str, ...], Meta(min_length=2, max_length=MAX_TARGETS)] | None = None
    roles: dict[str, Role] = field(default_factory=dict)
    missing: tuple[str, ...] | None = None
    match_case: bool | None = None
    bins: Annotated[int, Meta(ge=0, le=1024)] = 0
    max_categories: Annotated[int, Meta(ge=1, le=2**20)] = 1000
    max_one_hot: Annotated[int, Meta(ge=1, le=2**20)] | None = None
    target_statistics: bool = False
    class_weights: Literal["balanced"] | dict[str, NonNegative] | None = None
    label_separator: Annotated[str, Meta(min_length=1, max_length=4)] | None = None
    max_hashed: FeatureCount = 2**18
    ngrams: Annotated[int, Meta(ge=1, le=8)] = 2
    letter_ngrams: Annotated[int, Meta(ge=0, le=8)] | None = None
    separator: Annotated[str, Meta(min_length=1, max_length=4)] | None = None
    quoted: bool | None = None
    encoding: str = "utf-8"
    sheet: str | int | None = None  # a name, which may be a year
    header: bool | None = None
    skip_rows: Annotated[int, Meta(ge=0, le=2**20)] | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None
    features: FeatureCount | None = None

    def __post_init__(self) -> None:
        if self.letter_ngrams in (1, 2):
            raise InputError("`letter_ngrams` is the longest run of letters, from 3 to 8, or 0 for none")

    @property
    def targets(self) -> tuple[str, ...]:
        return self.target if isinstance(self.target, tuple) else (self.target or "",)


class WordsInput(Section, frozen=True, kw_only=True, tag="words"):
    """Every run of `window` words in plain text, or rows of as many word numbers below `vocabulary`.

    Of a text, the commonest words that occur `min_count` times are kept; `vocabulary` becomes their count.
    """

    window: Annotated[int, Meta(ge=1, le=1024)] = 11
    vocabulary: Annotated[int, Meta(ge=2, le=2**24)] = 100_000
    min_count: Count = 5
    lowercase: bool = True


class PositionInput(Section, frozen=True, kw_only=True):
    """Chess positions from both sides' views. The features of single pieces come first in the table.

    `threats` adds Stockfish 19's 59,808 features for a piece that attacks another, or Stockfish 18's 79,856.
    After those, `pawn_pairs` adds 4,560 for two pawns that are at most one file apart.
    """

    threats: bool | Literal["stockfish-18"] = False
    pawn_pairs: bool = False


class Chess768(PositionInput, frozen=True, kw_only=True, tag="chess768"):
    """Chess positions from both sides' views, with a feature for each colour, piece and square."""


class KingBuckets(PositionInput, frozen=True, kw_only=True, tag="king-buckets"):
    """`Chess768` once for each bucket, which the viewer's king square picks from the table `buckets`.

    The table has 64 entries from a1, or if `mirrored` 32 for the files a to d, where the king is put.
    """

    buckets: tuple[Annotated[int, Meta(ge=0, lt=64)], ...]
    mirrored: bool = False

    def __post_init__(self) -> None:
        if len(self.buckets) != (32 if self.mirrored else 64):
            raise InputError(
                f"`buckets` has {len(self.buckets)} entries; it needs 64, or 32 with `mirrored = true`"
            )


class HalfKP(PositionInput, frozen=True, kw_only=True, tag="halfkp"):
    """Stockfish 12's features: each king square (64), piece other than a king, and square.

    With `mover_is_white`, every position is read as bulletformat stores it, as if White were to move.
    Left out, it is false, or else that of the model which the run continues.
    """

    mover_is_white: bool | None = None


class HalfKAv2Hm(PositionInput, frozen=True, kw_only=True, tag="halfka-v2-hm"):
    """The features of Stockfish 15.1 to 17.1: each mirrored king square (32), piece and square."""


class MirroredHalfKP(PositionInput, frozen=True, kw_only=True, tag="mirrored-halfkp"):
    """Chess positions from both sides' views, with a feature for each king square (32), piece and square."""


class RecordField(Section, frozen=True, kw_only=True):
    """A little-endian number at a byte offset within a record, times `scale`."""

    offset: Annotated[int, Meta(ge=0)]
    type: Literal["int8", "uint8", "int16", "uint16", "int32", "uint32", "float32"]
    scale: Annotated[float, Meta(ge=-1e30, le=1e30)] = 1


class RecordsInput(Section, frozen=True, kw_only=True, tag="records"):
    """Records of a fixed size, whose features are listed by the `feature_function` named `function`.

    `targets` says where a record holds them. Features that lie `factorize_every` apart share a virtual one.
    """

    function: Name
    record_bytes: Annotated[int, Meta(ge=1, le=2**16)]
    features: Annotated[int, Meta(ge=1, le=2**26)]
    max_active: Annotated[int, Meta(ge=1, le=1024)]
    views: Literal[1, 2] = 1
    targets: tuple[RecordField, ...] = ()
    factorize_every: FeatureCount | None = None

    def __post_init__(self) -> None:
        for target in self.targets:
            if target.offset + np.dtype(target.type).itemsize > self.record_bytes:
                raise InputError(
                    f"the {target.type} at offset {target.offset} ends past its {self.record_bytes} bytes"
                )

    @property
    def may_be_chess(self) -> bool:
        """Whether chess files are read too, as bulletformat's records."""
        return self.record_bytes == 32 and not self.targets


ChessInput = Chess768 | KingBuckets | HalfKP | MirroredHalfKP | HalfKAv2Hm
Input = DenseInput | SparseInput | TableInput | WordsInput | ChessInput | RecordsInput
