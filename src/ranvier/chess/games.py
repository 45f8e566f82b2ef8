"""Which positions come from one game, as far as their 32-byte records tell.

Saved runs depend on these rules: a change here changes the data that a checkpoint resumes on.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ranvier.chess.board import PIECES, RESULT, SCORE, count_bits, row_pointer, word_at
from ranvier.chess.formats.bitboards import Board, flip, swap_bytes
from ranvier.chess.formats.positions import unpack
from ranvier.data.permutation import random_bits
from ranvier.system.jit import compiled, inlined

BOARD_BYTES = SCORE

_LONGEST_GAME = 2**10
# In game order, nearly every position differs from the one before on a few squares at most.
_NEAR_SQUARES, _LEAST_SHARE_NEAR = 16, 0.85
# With these, a shuffled file of 546 games gave the validation loss that the games themselves give.
_SORTINGS, _MOST_LINKED_SQUARES, _LARGEST_GROUP = 16, 8, 256
_LONGEST_SHUFFLED_RUN = 16
_FILE_A = 0x0101_0101_0101_0101

_random_bits = inlined(random_bits)


def _gains_pieces(records: np.ndarray) -> np.ndarray:
    """Whether each record has more pieces than the one before it, which no move can cause."""
    pieces = np.bitwise_count(records[:, :PIECES]).sum(axis=1)
    return np.asarray(pieces[1:] > pieces[:-1])


def is_shuffled(records: np.ndarray) -> bool:
    return bool(_gains_pieces(records).sum() > len(records) / 3)


def number_games(files: Sequence[np.ndarray]) -> np.ndarray:
    """Where a file is not in game order, groups of similar positions stand for its games."""
    records, lengths = np.concatenate(files), [len(file) for file in files]
    rows, gains = np.arange(len(records)), np.append(True, _gains_pieces(records))
    follows = ~gains & np.append(False, _steps(records) <= _NEAR_SQUARES)
    starts = np.cumsum([0, *lengths[:-1]])
    ordered = [
        each[1:].sum() >= _LEAST_SHARE_NEAR * (len(each) - 1) for each in np.split(follows, starts[1:])
    ]
    in_order = np.repeat(ordered, lengths)
    numbers = np.maximum.accumulate(np.where(gains | np.isin(rows, starts), rows, 0))
    numbers = rows - (rows - numbers) % np.where(in_order, _LONGEST_GAME, _LONGEST_SHUFFLED_RUN)
    if len(mixed := np.flatnonzero(~in_order)):
        positions = records[mixed, :BOARD_BYTES].view(f"V{BOARD_BYTES}")[:, 0]
        _, firsts, which = np.unique(positions, return_index=True, return_inverse=True)
        distinct = mixed[firsts]
        groups = _group_similar(_both_views(records[distinct]), records[distinct, RESULT])
        # Groups keep the number of one row, for a file in order may have only a few positions of each game.
        numbers[mixed] = numbers[distinct[groups[which]]]
    return np.asarray(numbers)


@inlined
def _board(records: np.ndarray, row: int) -> Board:
    record = row_pointer(records, row)
    return unpack(word_at(record, 0), word_at(record, PIECES), word_at(record, PIECES + 8))[0]


@compiled
def _both_views(records: np.ndarray) -> np.ndarray:
    """int64 (rows, 2, 5): each `Board` as the mover sees it, and as the opponent does."""
    boards = np.empty((len(records), 2, 5), np.int64)
    for row in range(len(records)):
        board = _board(records, row)
        other = flip(board)
        for plane in range(5):
            boards[row, 0, plane], boards[row, 1, plane] = board[plane], other[plane]
    return boards


@inlined
def _distance(board: Any, other: Any) -> int:
    """The number of squares on which two boards differ."""
    squares = 0
    for plane in range(5):
        squares |= board[plane] ^ other[plane]
    return count_bits(squares)


@compiled
def _steps(records: np.ndarray) -> np.ndarray:
    """The distance from each board to the next, whichever side moves there."""
    steps = np.empty(len(records) - 1, np.uint8)
    for row in range(len(steps)):
        board, following = _board(records, row), _board(records, row + 1)
        steps[row] = min(_distance(board, following), _distance(board, flip(following)))
    return steps


def _group_similar(boards: np.ndarray, results: np.ndarray) -> np.ndarray:
    """Single-linkage clusters of bounded size, as one of the rows of each.

    Sorted by result and occupancy, a position lies beside those that share most of its first squares.
    Each sorting begins at another square, so most positions meet their neighbours in the game.
    """
    occupied = boards[:, :, 0].reshape(-1).view(np.uint64)
    outcomes = np.column_stack([results, 2 - results]).reshape(-1)
    # The index is part of the key, so that ties fall alike on every machine.
    mask = np.uint64(2 ** len(occupied).bit_length() - 1)
    frame = outcomes.astype(np.uint64) << np.uint64(62) | np.arange(len(occupied), dtype=np.uint64)
    links = []
    for turn in np.arange(0, 64, 64 // _SORTINGS, dtype=np.uint64):
        turned = occupied << turn | occupied >> np.uint64(64) - turn
        order = (np.sort(turned >> np.uint64(2) & ~mask | frame) & mask).astype(np.int32)
        links.append(_near_pairs(boards, outcomes, order))
    parents, sizes = np.arange(len(boards)), np.ones(len(boards), np.int64)
    largest = min(_LARGEST_GROUP, len(boards) // 32)  # a small file must still have many groups
    for distance in range(_MOST_LINKED_SQUARES + 1):
        for pairs, distances in links:
            _join(parents, sizes, pairs[distances == distance], largest)
    while (parents != (grandparents := parents[parents])).any():
        parents = grandparents
    return parents


@compiled
def _near_pairs(boards: np.ndarray, outcomes: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of views that are next in the order and could be of one game, and their distances."""
    pairs, distances, count = np.empty((len(order), 2), np.int32), np.empty(len(order), np.uint8), 0
    for place in range(1, len(order)):
        first, second = order[place - 1], order[place]
        distance = _distance(boards[first >> 1, first & 1], boards[second >> 1, second & 1])
        if distance <= _MOST_LINKED_SQUARES and outcomes[first] == outcomes[second]:
            pairs[count, 0], pairs[count, 1], distances[count] = first >> 1, second >> 1, distance
            count += 1
    return pairs[:count].copy(), distances[:count].copy()


@compiled
def _join(parents: np.ndarray, sizes: np.ndarray, pairs: np.ndarray, largest: int) -> None:
    """Union by size, unless the group would pass the `largest`."""
    for pair in range(len(pairs)):
        first, second = pairs[pair, 0], pairs[pair, 1]
        while parents[first] != first:
            first = parents[first]
        while parents[second] != second:
            second = parents[second]
        if first != second and sizes[first] + sizes[second] <= largest:
            root, child = (first, second) if sizes[first] >= sizes[second] else (second, first)
            parents[child] = root
            sizes[root] += sizes[child]


@inlined
def _hash_side(own: int, pawns: int, board: Board, all_pawns: int) -> np.uint64:
    """`pawns` are seen from their own side."""
    key = 0
    for file in range(8):
        key = key << 3 | count_bits(pawns & _FILE_A << file)
    # The files alone would put most openings in one group, and most endings in another.
    if all_pawns <= 2:
        for plane in range(2, 5):
            key = key << 4 | count_bits(own & board[plane])
    return _random_bits(np.uint64(0), np.uint64(pawns if all_pawns >= 15 else key))


@compiled
def hash_structures(records: np.ndarray) -> np.ndarray:
    """How many pawns each side has on each file, which few moves change. The mover makes no difference."""
    hashes = np.empty(len(records), np.uint64)
    for row in range(len(records)):
        board = _board(records, row)
        pawns, theirs = board[0] & ~(board[2] | board[3] | board[4]), board[1]
        count = count_bits(pawns)
        hashes[row] = _hash_side(~theirs, pawns & ~theirs, board, count) + _hash_side(
            theirs, swap_bytes(pawns & theirs), board, count
        )
    return hashes
