"""Feature sets: which inputs of a network a position switches on, from each side's view.

A set is a decoder, the same decoder in CUDA C, and a row of `_FEATURE_SETS`. View 0 is the mover's.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from ranvier.chess import board
from ranvier.chess.board import (
    FLIP_FILES,
    FLIP_RANKS,
    MAX_PIECES,
    MOVERS_KING,
    OPPONENTS,
    OPPONENTS_KING,
    lowest_bit,
    piece_code,
    word_at,
)
from ranvier.jit import inlined, native
from ranvier.plan.operands import FeatureSet
from ranvier.recipe.inputs import Chess768, Input, MirroredHalfKP


def _by_code(first_feature: Callable[[int, int], int]) -> np.ndarray:
    """A function of (side, type) as a table over the piece codes."""
    return np.array([first_feature(code >> 3, code & 7) for code in range(16)], np.uint32)


_CHESS768_FIRST = _by_code(lambda side, kind: 384 * side + 64 * kind)
_HALF_KP_FIRST = _by_code(lambda side, kind: 320 * (1 - side) + 64 * kind)


def _decode_chess768(record: Any, indices: Any) -> int:
    """bullet's 384 × side + 64 × type + square, with the viewer's own pieces first."""
    squares, entry = word_at(record, 0), 0
    while squares and entry < MAX_PIECES:
        square, code = lowest_bit(squares), np.uint8(piece_code(record, entry))
        indices[2 * entry] = _CHESS768_FIRST[code] + square
        indices[2 * entry + 1] = _CHESS768_FIRST[code ^ np.uint8(OPPONENTS)] + (square ^ FLIP_RANKS)
        squares &= squares - 1
        entry += 1
    return entry


_CUDA_CHESS768 = """
__device__ int decode(const unsigned char* record, unsigned* indices) {
    Board board(record);
    int entry = 0;
    for (unsigned long long squares = board.occupancy; squares && entry < 32; squares &= squares - 1) {
        int square = __ffsll(squares) - 1, code = board.piece_code(entry);
        int side = code >> 3, kind = code & 7;
        indices[2 * entry] = 384 * side + 64 * kind + square;
        indices[2 * entry + 1] = 384 * (1 - side) + 64 * kind + (square ^ FLIP_RANKS);
        entry++;
    }
    return entry;
}
"""


@inlined
def _mirrored_king(king: int) -> tuple[int, int]:
    """The first of a king's 640 features, and the flip that puts that king on files e to h."""
    mirror = 0 if king & 4 else FLIP_FILES
    return 640 * (4 * (king >> 3) + ((king ^ mirror) & 3)), mirror


def _decode_mirrored_half_kp(record: Any, indices: Any) -> int:
    """Ethereal's 640 × king + 320 × side + 64 × type + square, with the viewer's enemies first."""
    movers_first, movers_flip = _mirrored_king(record[MOVERS_KING])
    opponents_first, opponents_flip = _mirrored_king(record[OPPONENTS_KING])
    opponents_flip ^= FLIP_RANKS
    movers_king, opponents_king = np.int64(record[MOVERS_KING]), record[OPPONENTS_KING] ^ FLIP_RANKS
    squares = word_at(record, 0) & ~(1 << movers_king | 1 << opponents_king)
    entry = 0
    while squares and entry < MAX_PIECES - 2:
        square = lowest_bit(squares)
        code = np.uint8(piece_code(record, entry + (square > movers_king) + (square > opponents_king)))
        opponents_code = code ^ np.uint8(OPPONENTS)
        indices[2 * entry] = movers_first + _HALF_KP_FIRST[code] + (square ^ movers_flip)
        indices[2 * entry + 1] = opponents_first + _HALF_KP_FIRST[opponents_code] + (square ^ opponents_flip)
        squares &= squares - 1
        entry += 1
    return entry


_CUDA_MIRRORED_HALF_KP = """
struct MirroredKing {
    int flip, first;
    __device__ MirroredKing(int king)
        : flip(king & 4 ? 0 : FLIP_FILES), first(640 * (4 * (king >> 3) + ((king ^ flip) & 3))) {}
};

__device__ int decode(const unsigned char* record, unsigned* indices) {
    Board board(record);
    MirroredKing mover(record[MOVERS_KING]), opponent(record[OPPONENTS_KING]);
    opponent.flip ^= FLIP_RANKS;
    int movers_king = record[MOVERS_KING], opponents_king = record[OPPONENTS_KING] ^ FLIP_RANKS;
    unsigned long long squares = board.occupancy & ~(1ull << movers_king | 1ull << opponents_king);
    int entry = 0;
    for (; squares && entry < 30; squares &= squares - 1) {
        int square = __ffsll(squares) - 1;
        int code = board.piece_code(entry + (square > movers_king) + (square > opponents_king));
        int side = code >> 3, kind = code & 7;
        indices[2 * entry] = mover.first + 320 * (1 - side) + 64 * kind + (square ^ mover.flip);
        indices[2 * entry + 1] = opponent.first + 320 * side + 64 * kind + (square ^ opponent.flip);
        entry++;
    }
    return entry;
}
"""


def _of_positions(
    name: str,
    decode: Callable[[Any, Any], int],
    cuda_decode: str,
    *,
    features: int,
    max_active: int,
    shared_every: int | None = None,
) -> FeatureSet:
    """With `shared_every`, features that lie that far apart share a row of the factoriser."""
    rows = np.arange(features, dtype=np.int32).reshape(-1, 1)
    return FeatureSet(
        name=name,
        record_bytes=board.RECORD_BYTES,
        features=features,
        views=2,
        max_active=max_active,
        compile=partial(native, decode, FeatureSet.DECODER),
        unlisted_pieces=MAX_PIECES - max_active,
        cuda_source=board.CUDA_SOURCE + cuda_decode,
        virtual_rows=rows % shared_every if shared_every else None,
    )


_FEATURE_SETS: dict[type, Callable[[Any], FeatureSet]] = {
    Chess768: lambda _: _of_positions(
        "chess768", _decode_chess768, _CUDA_CHESS768, features=768, max_active=MAX_PIECES
    ),
    MirroredHalfKP: lambda _: _of_positions(
        "mirrored-halfkp",
        _decode_mirrored_half_kp,
        _CUDA_MIRRORED_HALF_KP,
        features=32 * 640,
        max_active=MAX_PIECES - 2,
        shared_every=640,
    ),
}


@cache
def feature_set(input: Input) -> FeatureSet | None:
    """The feature set that a recipe's input names, if it names one. Equal inputs give the same object."""
    build = _FEATURE_SETS.get(type(input))
    return build(input) if build else None
