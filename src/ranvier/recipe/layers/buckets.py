"""Output buckets: the layer, and the index fields that say which bucket a record uses."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from ranvier.errors import InputError
from ranvier.plan.builder import Builder
from ranvier.plan.operands import FeatureSet, IndexField, Value
from ranvier.recipe.layers.base import BaseLayer, Inputs, one_value, run_width
from ranvier.recipe.registry import check_returned, get_registered
from ranvier.recipe.section import Name

_MOST_PIECES = 32
_RULES = ("bullet", "stockfish", "features")
_ONLY_CHESS = (
    "the bucket rule counts chess pieces, but the records are not chess positions; "
    'use "features", or a function of your own'
)


class Bucket(BaseLayer, frozen=True, kw_only=True, tag="bucket"):
    """Splits each view into `buckets` equal groups of columns, and keeps the group that the position picks.

    With `p` pieces, kings included, bullet's rule picks `(p - 2) // ceil(32 / buckets)`, Stockfish's
    `(p - 1) * buckets // 32`, and a table of 33 buckets `rule[p]`. For any game, "features" divides the
    possible numbers of active features evenly among the buckets. Any other name is a registered function from
    uint8 (rows, record bytes) to the rows' buckets.
    """

    buckets: Annotated[int, Meta(ge=1, le=_MOST_PIECES)] = 8
    rule: Name | tuple[Annotated[int, Meta(ge=0)], ...] = "bullet"

    def __post_init__(self) -> None:
        if not isinstance(self.rule, str) and len(self.rule) != _MOST_PIECES + 1:
            raise InputError(f"`rule` has {len(self.rule)} entries; it needs 33, for 0 to 32 pieces")
        if not isinstance(self.rule, str) and max(self.rule) >= self.buckets:
            raise InputError(
                f"`rule` has the bucket {max(self.rule)}, but the buckets are 0 to {self.buckets - 1}"
            )

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        value, feature_set = one_value(inputs), builder.feature_set
        if not feature_set:
            raise InputError("buckets are picked from a position, so the input must be a set of features")
        width = value.views * run_width(value, self.buckets, "buckets")
        pick = self._make_picker(feature_set)
        label = f"{self.buckets} buckets by {self.rule}"
        field = IndexField(label, self.buckets, 1, lambda records: pick(records)[:, np.newaxis])
        return builder.gather(value, builder.load_index(field), width)

    def pick(self, feature_set: FeatureSet, records: np.ndarray) -> np.ndarray:
        """The buckets of uint8 (rows, record bytes), as int32 (rows,)."""
        return self._make_picker(feature_set)(np.ascontiguousarray(records))

    def _make_picker(self, feature_set: FeatureSet) -> Callable[[np.ndarray], np.ndarray]:
        if self.rule == "features":
            if self.buckets > 1 and feature_set.pieces is not None and feature_set.max_active > _MOST_PIECES:
                raise InputError(
                    'with threats or pawn pairs, the rule "features" puts nearly all positions in the first '
                    'buckets; count the pieces with "bullet", "stockfish" or a table'
                )
            counts = np.arange(feature_set.max_active + 1, dtype=np.int32)
            by_features = counts * self.buckets // len(counts)
            return lambda records: by_features[_count_features(records, feature_set)]
        if isinstance(self.rule, str) and self.rule not in _RULES:
            return partial(self._call_own, get_registered(self.rule, "bucket rule", _RULES))
        if not feature_set.is_chess:
            raise InputError(_ONLY_CHESS)
        by_pieces = self._tabulate().clip(0, self.buckets - 1).astype(np.int32)
        return lambda records: by_pieces.take(_count_pieces(records), mode="clip")

    def _tabulate(self) -> np.ndarray:
        pieces = np.arange(_MOST_PIECES + 1)
        if self.rule == "bullet":
            return (pieces - 2) // math.ceil(_MOST_PIECES / self.buckets)
        return (
            (pieces - 1) * self.buckets // _MOST_PIECES if self.rule == "stockfish" else np.array(self.rule)
        )

    def _call_own(self, function: Callable[..., Any], records: np.ndarray) -> np.ndarray:
        name, records = f"the bucket rule {self.rule}", records.view()
        records.flags.writeable = False
        picked = check_returned(name, "a bucket for each record", function(records), (len(records),))
        if picked.size and picked.dtype.kind not in "biu":
            raise InputError(f"{name} must return whole numbers, but gave {picked.dtype}")
        for row in np.flatnonzero((picked < 0) | (picked >= self.buckets))[:1]:
            raise InputError(
                f"{name} gave {picked[row]} for the record that begins {records[row, :64].tobytes().hex()}; "
                f"the buckets are 0 to {self.buckets - 1}"
            )
        return picked.astype(np.int32)


def _count_pieces(records: np.ndarray) -> np.ndarray:
    """A chess record starts with a bit for each occupied square, and has its kings' squares at 27 and 28."""
    occupancy = records.view(np.uint64)[:, 0]
    # A user's function may read another game's records of this size. A few of them tell that.
    kings = records[:64, 27:29] ^ np.array([0, 56], np.uint8)
    if not (occupancy[:64, np.newaxis] >> kings & 1).all():
        raise InputError(_ONLY_CHESS)
    return np.bitwise_count(occupancy)


def _count_features(records: np.ndarray, feature_set: FeatureSet) -> np.ndarray:
    counts = np.empty(len(records), np.int16)
    features = np.empty(feature_set.max_active * feature_set.views, np.uint32)
    _compile_counting()(counts, records, feature_set.compile().ctypes, features)
    return counts


@cache
def _compile_counting() -> Callable[..., None]:
    from ranvier.system.jit import compiled  # Numba is slow to import

    @compiled
    def count_features(counts: np.ndarray, records: np.ndarray, decode: Any, features: np.ndarray) -> None:
        for row in range(len(records)):
            counts[row] = decode(records[row].ctypes, features.ctypes)

    return count_features
