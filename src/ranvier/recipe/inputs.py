"""What a network reads."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, field

from ranvier.errors import InputError
from ranvier.recipe.section import Count, FeatureCount, Name, NonNegative, Positive, Section


class DenseInput(Section, frozen=True, kw_only=True, tag="dense"):
    """Rows of numbers, each multiplied by `scale`. By default, `features` is taken from the data.

    With `standardize` and a `scale` of 1, columns that are far from ±1 are standardised.
    """

    features: FeatureCount | None = None
    scale: Positive = 1.0
    standardize: bool = False


class SparseInput(Section, frozen=True, kw_only=True, tag="sparse"):
    """Sparse rows, binary or with values. By default, `features` is taken from the data."""

    features: FeatureCount | None = None


MAX_TARGETS = 10_000
Role = Literal["number", "category", "text", "date", "weight", "group", "id", "ignore"]


class TableInput(Section, frozen=True, kw_only=True, tag="table"):
    """Named columns, of which `target` is predicted. Each column's role is given in `roles`, or guessed.

    `missing` lists more words that mean a missing value. A numeric column also gets a piecewise-linear
    feature for each of `bins` quantiles.
    A categorical column with more than `max_categories` values is hashed. Hashed columns and text columns
    share `max_hashed` features. A text's terms are n-grams of up to `ngrams` words, and of up to
    `letter_ngrams` letters (by default 4 for short texts and 0 for long ones).
    `match_case` says whether words that differ only in case are different values.
    Only the `max_one_hot` most common values of a column get their own feature. With `target_statistics`, a
    column with many values also gets the count and the mean target of the row's value.
    `target` may name several columns. With `label_separator`, its cells are lists of labels.
    `class_weights` multiplies the weights of the training and validation rows.
    The keys from `separator` to `day_first` say how to read files. `features` is taken from the data.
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
            raise InputError(
                "`letter_ngrams` is the length of the longest character n-gram; it must be from 3 to 8, or 0 "
                "for none"
            )

    @property
    def targets(self) -> tuple[str, ...]:
        return self.target if isinstance(self.target, tuple) else (self.target or "",)


class WordsInput(Section, frozen=True, kw_only=True, tag="words"):
    """Every window of `window` words in plain text, or rows of that many word numbers below `vocabulary`.

    From a text, the most common words that occur at least `min_count` times are kept, and `vocabulary` is set
    to their number.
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

    The table has 64 entries, starting from a1. If `mirrored`, the board is mirrored to put the king on the
    files a to d, and the table has 32 entries for those files.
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
    By default it is true if the data has no colours, or if the run continues a model that has it set.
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

    `targets` says where the targets are in a record. Features whose numbers differ by a multiple of
    `factorize_every` share a virtual feature.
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
                    f"the {target.type} at offset {target.offset} does not fit in a record of "
                    f"{self.record_bytes} bytes"
                )

    @property
    def may_be_chess(self) -> bool:
        """Whether chess files are read too, as bulletformat's records."""
        return self.record_bytes == 32 and not self.targets


ChessInput = Chess768 | KingBuckets | HalfKP | MirroredHalfKP | HalfKAv2Hm
Input = DenseInput | SparseInput | TableInput | WordsInput | ChessInput | RecordsInput
