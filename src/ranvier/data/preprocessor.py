"""What a run learns from its data before the first step: plain values, kept in the header of its model.

A recipe says what the user asks for. These say how raw values become the network's inputs, and what its
outputs mean. Each docstring is the whole formula. A field's default is what format 1 did without it.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

MOST_BUCKETS, MOST_TERMS = 2**30, 2**23
TERM_COUNT_BITS = 4

Label = str | bool | int | float
Buckets = Annotated[int, Meta(ge=1, le=MOST_BUCKETS)]
Hash = Literal["md5", "fnv"]
Deviation = Annotated[float, Meta(gt=0)]

CLIP = 3
# How a missing value is written, in lower case.
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "nat", "none", "-", "\\n")
UNKNOWN_WORD = "<unknown>"
# A date's cycles, in days.
PERIODS = {"year": 365.2425, "week": 7, "day": 1}


class Step(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class BaseColumn(Step, frozen=True, kw_only=True):
    """A column of a table, which becomes `width` features."""

    name: str

    @property
    def width(self) -> int:
        raise NotImplementedError


class _Measured(BaseColumn, frozen=True, kw_only=True):
    center: float
    scale: float
    knots: tuple[float, ...] = ()
    ramp_height: float = 1
    flag_missing: bool = False

    @property
    def width(self) -> int:
        return 1 + max(len(self.knots) - 1, 0) + self.flag_missing


class NumberColumn(_Measured, frozen=True, kw_only=True, tag="number"):
    """A missing value `v` is replaced by `center`. Then, in this order:

    - `z / sqrt(1 + (z / CLIP)²)` with `z = (v - center) * scale`;
    - `ramp_height * (clip((v - a) / (b - a), 0, 1) - 0.5)` for each two neighbours `a < b` of `knots`;
    - with `flag_missing`, 1 if the value was missing and otherwise 0.

    If training had the sign `currency`, an amount with another sign is refused.
    """

    currency: str = ""


class DateColumn(_Measured, frozen=True, kw_only=True, tag="date"):
    """A `NumberColumn` of the days `d` since 1970, then `sin` and `cos` of `2π d / period` for each period.

    Those are 0 where the date is missing. A year of two digits lies in the century from `first_year`; with
    None it is refused. With `short_years` training had only such years, so it knows no other century.
    """

    periods: tuple[Annotated[float, Meta(gt=0)], ...] = ()
    first_year: Annotated[int, Meta(ge=-100, le=9999)] | None = 1969
    short_years: bool = False
    reads_zone_names: bool = False

    @property
    def width(self) -> int:
        return super().width + 2 * len(self.periods)


class KeyedColumn(BaseColumn, frozen=True, kw_only=True):
    """It reads a cell's key. That is the cell trimmed, with `3.0` as `3`, and in lower case with `fold_case`.

    The key is empty if the cell, in lower case, is one of `missing` or of the recipe's `input.missing`.
    """

    fold_case: bool = True
    missing: tuple[str, ...] = MISSING


class CategoryColumn(KeyedColumn, frozen=True, kw_only=True, tag="category"):
    """A feature for each of `values`: 1 for the one that the cell's key is, so all are 0 for any other.

    A key that is not listed stands for a listed one if just one means the same number, truth value or date.
    With `one_hot`, only so many of the first values have such a feature. Each of `statistics` is one more
    feature, with a number for each of `values`. It is 0 for any other key.
    """

    values: tuple[str, ...]
    one_hot: Annotated[int, Meta(ge=1)] | None = None
    statistics: tuple[tuple[float, ...], ...] = ()

    def __post_init__(self) -> None:
        if any(len(each) != len(self.values) for each in self.statistics):
            raise ValueError("a category's statistics need a number for each of its values")

    @property
    def one_hot_width(self) -> int:
        return min(self.one_hot or len(self.values), len(self.values))

    @property
    def width(self) -> int:
        return self.one_hot_width + len(self.statistics)


class HashedColumn(KeyedColumn, frozen=True, kw_only=True, tag="hashed"):
    """A category of too many values to list: 1 for the feature that the hash of the cell's key picks.

    With `trims_zeros` the key first loses its leading zeros, as it does when a program reads it as a number.
    """

    buckets: Buckets
    hash: Hash = "md5"
    trims_zeros: bool = False

    @property
    def width(self) -> int:
        return self.buckets


class TextColumn(KeyedColumn, frozen=True, kw_only=True, tag="text"):
    """Format 1's. Each of its `n` runs of up to `ngrams` words adds `1 / sqrt(n)` to a hashed feature."""

    buckets: Buckets
    ngrams: Annotated[int, Meta(ge=1, le=8)]

    @property
    def width(self) -> int:
        return self.buckets


class TermsColumn(KeyedColumn, frozen=True, kw_only=True, tag="terms"):
    """A text, with a feature for each of `keys`, which are uint32. `preprocessing.terms` makes them.

    Its terms are runs of up to `ngrams` words, and of up to `letter_ngrams` letters. One that occurs `n`
    times has the value `1 + log(n)` times its byte in `weights`, and all values are scaled to a length of 1.
    With `one_hot`, only so many of the first keys have a feature. They are followed by the product of all
    values with the float16 matrix `statistics`, which has a row for each key.
    """

    ngrams: Annotated[int, Meta(ge=1, le=8)]
    letter_ngrams: Annotated[int, Meta(ge=0, le=8)] = 0
    keys: bytes = b""
    weights: Annotated[bytes, Meta(max_length=MOST_TERMS)] = b""
    one_hot: Annotated[int, Meta(ge=1)] | None = None
    statistics: bytes = b""

    def __post_init__(self) -> None:
        if len(self.keys) != 4 * len(self.weights) or len(self.statistics) % (2 * len(self.weights) or 2):
            raise ValueError("a text needs a weight and its statistics for each of its keys")

    @property
    def one_hot_width(self) -> int:
        return min(self.one_hot or len(self.weights), len(self.weights))

    @property
    def width(self) -> int:
        return self.one_hot_width + (
            len(self.statistics) // (2 * len(self.weights) or 2) if self.one_hot else 0
        )


Column = NumberColumn | DateColumn | CategoryColumn | HashedColumn | TextColumn | TermsColumn


class Columns(Step, frozen=True, kw_only=True, tag="columns", cache_hash=True):
    """A table's row as the features of `columns`, side by side in this order.

    `names` lists every column of the training table, for reading files that have no header. `decimal` and
    `day_first` are how it wrote numbers and dates, for cells that could be read either way, or None if it did
    not show that. With `lines`, it was fastText's lines, so a text file may have a sample on each line. `ids`
    were recognised as identifiers and left out. The categories' statistics are of `statistics_rows` rows.
    """

    columns: tuple[Column, ...]
    names: tuple[str, ...] = ()
    ids: tuple[str, ...] = ()
    statistics_rows: int = 0
    weight: str | None = None
    decimal: Literal[".", ","] | None = "."
    day_first: bool | None = None
    lines: bool = False
    durations_in_seconds: bool = False  # or else those in Parquet are in whatever unit the file has

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)


class Names(Step, frozen=True, kw_only=True, tag="names"):
    """The network reads numbers as they are, and in training its columns had these names."""

    names: tuple[str, ...]


class Vocabulary(Step, frozen=True, kw_only=True, tag="vocabulary"):
    """A word's number is its place in `words`, by falling frequency. The first stands for all others."""

    words: Annotated[tuple[str, ...], Meta(min_length=2)]


class Classes(Step, frozen=True, kw_only=True, tag="classes", cache_hash=True):
    """Output `i` stands for `labels[i]`. A lone output under a binary cross-entropy is for the second.

    With `several`, a sample may have any number of them, and each has a probability of its own.
    """

    labels: Annotated[tuple[Label, ...], Meta(min_length=1)]
    several: bool = False


class Standardized(Step, frozen=True, kw_only=True, tag="standardized"):
    """The prediction is `output * deviation + mean`. Several outputs may each have their own."""

    mean: float | tuple[float, ...]
    deviation: Deviation | tuple[Deviation, ...]


class Errors(Step, frozen=True, kw_only=True):
    """The prediction errors for one target on held-out rows, in the units of the network.

    Errors have a size of about `sizes` at the `predictions`, and between those it is interpolated.
    `quantiles` are those of `(target - prediction) / size` at even steps from 0 to 1, among `rows` rows.
    """

    predictions: Annotated[tuple[float, ...], Meta(min_length=1)]
    sizes: tuple[Deviation, ...]
    quantiles: Annotated[tuple[float, ...], Meta(min_length=2)]
    rows: Annotated[int, Meta(ge=1)]

    def __post_init__(self) -> None:
        if len(self.sizes) != len(self.predictions):
            raise ValueError("errors need a size for each of their predictions")


class HeldOutFit(Step, frozen=True, kw_only=True):
    """What the end of a run on a table has learnt from its held-out rows.

    There are `errors` for each number that the model predicts.
    `importance` says for each column how much the loss rose when that column was shuffled.
    """

    errors: tuple[Errors, ...] = ()
    importance: tuple[float, ...] = ()


class Cuts(Step, frozen=True, kw_only=True):
    """How a table's rows were assigned to folds that get about these `shares` of them.

    A row's random number in [0, 1) is a hash of the `seed` and its content. Its fold is the count of `places`
    up to that number.
    """

    seed: Annotated[int, Meta(ge=0, lt=2**32)]
    shares: tuple[float, ...] = ()
    places: Annotated[tuple[float, ...], Meta(max_length=255)] = ()

    def __post_init__(self) -> None:
        if self.shares and len(self.places) != len(self.shares) - 1:
            raise ValueError("there must be a cut between every two neighbouring folds")


class Preprocessor(Step, frozen=True, kw_only=True):
    """Without `inputs` the network reads the data as it is; without `target` the loss reads its outputs."""

    inputs: Columns | Names | Vocabulary | None = None
    target: Classes | Standardized | None = None
    target_names: Names | None = None  # of several targets that were a frame
    input_scaling: Standardized | None = None  # a dense input reads `(value - mean) / deviation`
    held_out: HeldOutFit = HeldOutFit()
    cuts: Cuts | None = None  # between the rows that validate and the others, or between the members' folds


NOTHING_FITTED = Preprocessor()
