"""Feature sets: which inputs of a network a position switches on, from each side's view.

All sets except plain Chess768 share one table-driven decoder, which is translated to CUDA C for a GPU. View 0
belongs to the side to move.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from ranvier.chess.board import (
    CUDA_INTRINSICS,
    FLIP_FILES,
    FLIP_RANKS,
    KING,
    MAX_PIECES,
    MOVERS_KING,
    OPPONENTS,
    OPPONENTS_KING,
    PIECES,
    RECORD_BYTES,
    black_moves,
    count_bits,
    lowest_bit,
    piece_code,
    put_word,
    word_at,
)
from ranvier.chess.threats import PAWN_PAIRS, bound_entries, list_threats_and_pairs, number_threats
from ranvier.plan.operands import FeatureSet
from ranvier.recipe.inputs import (
    Chess768,
    HalfKAv2Hm,
    HalfKP,
    Input,
    KingBuckets,
    MirroredHalfKP,
    PositionInput,
)
from ranvier.system.jit import native
from ranvier.system.jit.cuda_source import translate_decoder

# For each piece code on a1, both views' features as one word. Another square only flips bits in each.
_CHESS768_ON_A1 = np.array(
    [
        384 * side + 64 * kind | (384 * (1 - side) + 64 * kind + FLIP_RANKS) << 32
        for side in range(2)
        for kind in range(8)
    ]
)


def _decode_chess768(record: Any, indices: Any) -> int:
    """bullet's 384 × side + 64 × type + square, with the viewer's own pieces first.

    It fills eight entries at a time, which is quicker than mispredicting where the pieces end.
    """
    occupancy = squares = word_at(record, 0)
    for quarter in range(4):
        codes = word_at(record, PIECES + 4 * quarter)
        for place in range(8):
            pair = _CHESS768_ON_A1[codes >> 4 * place & 15] ^ lowest_bit(squares) * (1 << 32 | 1)
            put_word(indices, 2 * (8 * quarter + place), pair)
            squares &= squares - 1
        if not squares:
            break
    return min(count_bits(occupancy), MAX_PIECES)


def _by_code(first_feature: Callable[[int, int], int]) -> np.ndarray:
    """A function of (side, type) as a table over the piece codes."""
    return np.array([first_feature(code >> 3, code & 7) for code in range(16)], np.uint32)


_SQUARES = np.arange(64)
_RANKS, _FILES = np.divmod(_SQUARES, 8)
# For each king square: the flip that puts it on files e to h, and its number among those 32 squares.
_TO_KING_SIDE = np.where(_FILES < 4, FLIP_FILES, 0)
_HALF_BOARD = 4 * _RANKS + (_FILES ^ _TO_KING_SIDE) - 4


@dataclass(frozen=True)
class _KingRelative:
    """A set in which a piece's feature is `first[king] + plane[code] + (square ^ flip[king])`.

    `first` and `flip` are (64,), or (views, 64). Squares and codes are as the viewer sees them.
    With `blacks_flip`, all squares of both views are flipped by it first when Black moves.
    """

    features: int
    first: np.ndarray
    flip: np.ndarray
    plane: np.ndarray
    with_kings: bool
    virtual_rows: np.ndarray | None
    blacks_flip: int = 0


def _chess768(_: Chess768) -> _KingRelative:
    plane = _by_code(lambda side, kind: 384 * side + 64 * kind)
    return _KingRelative(768, 0 * _SQUARES, 0 * _SQUARES, plane, True, None)


def _king_buckets(input: KingBuckets) -> _KingRelative:
    flip = np.where((_FILES >= 4) & input.mirrored, FLIP_FILES, 0)
    buckets = np.array(input.buckets)[4 * _RANKS + (_FILES ^ flip) if input.mirrored else _SQUARES]
    features = 768 * (max(input.buckets) + 1)
    plane = _by_code(lambda side, kind: 384 * side + 64 * kind)
    return _KingRelative(features, 768 * buckets, flip, plane, True, np.arange(features) % 768)


def _half_kp(input: HalfKP) -> _KingRelative:
    # Black's view is turned by 180 degrees, which flips its files as well as its ranks.
    flip = np.array([[0], [FLIP_FILES]])
    king, piece = np.divmod(np.arange(64 * 641), 641)
    virtual_rows = np.column_stack([king, 64 + np.maximum(piece - 1, 0)])
    plane = _by_code(lambda side, kind: 1 + 64 * (2 * kind + side))
    blacks_flip = 0 if input.mover_is_white else FLIP_FILES
    return _KingRelative(64 * 641, 641 * (_SQUARES ^ flip), flip, plane, False, virtual_rows, blacks_flip)


def _mirrored_half_kp(_: MirroredHalfKP) -> _KingRelative:
    plane = _by_code(lambda side, kind: 320 * (1 - side) + 64 * kind)
    return _KingRelative(32 * 640, 640 * _HALF_BOARD, _TO_KING_SIDE, plane, False, np.arange(32 * 640) % 640)


def _half_ka_v2_hm(_: HalfKAv2Hm) -> _KingRelative:
    bucket, piece = np.divmod(np.arange(32 * 704), 704)
    # The kings share a plane, but not in the factoriser. The bucket tells which square is the viewer's.
    own_king = 640 + _SQUARES[_FILES >= 4][31 - bucket]
    virtual_rows = piece + 64 * ((piece >= 640) & (piece != own_king))
    plane = _by_code(lambda side, kind: 64 * min(2 * kind + side, 10))
    return _KingRelative(32 * 704, 704 * (31 - _HALF_BOARD), _TO_KING_SIDE, plane, True, virtual_rows)


def _make_decoder(rule: _KingRelative, threats: np.ndarray, first_pair: int) -> Callable[..., int]:
    first, flip = (np.broadcast_to(each, (2, 64)).astype(np.int32, "C") for each in (rule.first, rule.flip))
    plane, with_kings, blacks_flip = rule.plane, rule.with_kings, rule.blacks_flip
    with_more = bool(first_pair or threats.max() > 0)

    def decode(record: Any, indices: Any) -> int:
        turn = blacks_flip * black_moves(record)
        mover, opponent = record[MOVERS_KING] & 63 ^ turn, record[OPPONENTS_KING] & 63 ^ turn
        movers_first, movers_flip = first[0, mover], flip[0, mover] ^ turn
        opponents_first, opponents_flip = first[1, opponent], flip[1, opponent] ^ turn ^ FLIP_RANKS
        squares, entry = word_at(record, 0), 0
        for place in range(min(count_bits(squares), MAX_PIECES)):
            square, code = lowest_bit(squares), np.uint8(piece_code(record, place))
            squares &= squares - 1
            if with_kings or (code & 7 != KING and entry < MAX_PIECES - 2):
                opponents_plane = plane[code ^ np.uint8(OPPONENTS)]
                indices[2 * entry] = movers_first + plane[code] + (square ^ movers_flip)
                indices[2 * entry + 1] = opponents_first + opponents_plane + (square ^ opponents_flip)
                entry += 1
        if with_more:
            return list_threats_and_pairs(record, indices, entry, threats, first_pair)
        return entry

    # Cached variants of one name can share a symbol, and the wrong one would run.
    tables = b"".join(each.tobytes() for each in (first, flip, plane, threats))
    decode.__qualname__ += hashlib.sha256(tables + f"{blacks_flip} {first_pair}".encode()).hexdigest()[:16]
    return decode


_KING_RELATIVE: dict[type, Callable[[Any], _KingRelative]] = {
    Chess768: _chess768,
    KingBuckets: _king_buckets,
    HalfKP: _half_kp,
    MirroredHalfKP: _mirrored_half_kp,
    HalfKAv2Hm: _half_ka_v2_hm,
}


def find_chess_features(input: Input) -> FeatureSet | None:
    """The feature set of an input that reads positions. Equal inputs give the same object."""
    # A table's input holds a dict, so it cannot be a key of the cache.
    return _build_features(input) if isinstance(input, PositionInput) else None


@cache
def _build_features(input: PositionInput) -> FeatureSet:
    rule = _KING_RELATIVE[type(input)](input)
    threats, first_pair = number_threats(input.threats, rule.features)
    decode = (
        _decode_chess768
        if input == Chess768()
        else _make_decoder(rule, threats, first_pair * input.pawn_pairs)
    )
    shared = rule.virtual_rows
    return FeatureSet(
        name=str(input.__struct_config__.tag),
        record_bytes=RECORD_BYTES,
        features=first_pair + PAWN_PAIRS * input.pawn_pairs,
        views=2,
        max_active=MAX_PIECES - 2 * (not rule.with_kings) + bound_entries(input.threats, input.pawn_pairs),
        compile=partial(native, decode, FeatureSet.DECODER),
        translate=partial(translate_decoder, decode, intrinsics=CUDA_INTRINSICS),
        virtual_rows=None if shared is None else shared.astype(np.int32).reshape(rule.features, -1),
        grouping_bytes=None if isinstance(input, Chess768) else (MOVERS_KING, OPPONENTS_KING),
        is_chess=True,
        pieces=_list_pieces(rule),
    )


def _list_pieces(rule: _KingRelative) -> np.ndarray:
    pieces, firsts = np.zeros(rule.features, np.int8), np.unique(rule.first)[:, np.newaxis]
    for kind in range(KING):
        pieces[firsts + rule.plane[kind] + _SQUARES] = kind + 1
        pieces[firsts + rule.plane[OPPONENTS + kind] + _SQUARES] = -kind - 1
    return pieces
