"""Shuffles that are computed from a key, so that any part of one can be computed without the rest.

Saved runs depend on these exact numbers: a change here changes where a checkpoint resumes.
"""

from typing import Any

import numpy as np

from ranvier.data.dataset import digest
from ranvier.system.jit import compiled, inlined

# A Feistel network is visibly uneven when its halves are tiny, and so few numbers are cheap to shuffle whole.
_MOST_SHUFFLED_WHOLE = 1024
_ROUND_PAIRS = 3


def derive_key(seed: int, purpose: str, *counters: int) -> int:
    return int(digest(int(seed), purpose, *map(int, counters)), 16)


def random_bits(key: Any, counter: Any) -> Any:
    """SplitMix64's output at a position of the sequence that starts from `key`. All are uint64."""
    bits = key + (counter + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


_random_bits = inlined(random_bits)


def permute(size: int, key: int, start: int, stop: int) -> np.ndarray:
    """Places `start` up to `stop` of an endless series of permutations of `range(size)`, as int64."""
    out = np.empty(stop - start, np.int64)
    _fill(out, size, (size - 1).bit_length() // 2, np.uint64(key), start)
    return out


@inlined
def _scramble(half: Any, key: Any) -> Any:
    """A 32-bit hash. Numba widens every result, and narrowing it again lets a vector hold twice as many."""
    bits = np.uint32(np.uint32(half ^ key) * np.uint32(0x9E3779B1))
    bits = np.uint32(np.uint32(bits ^ bits >> np.uint32(15)) * np.uint32(0x85EBCA6B))
    return np.uint64(bits)


@inlined
def _feistel(number: int, high_count: int, low_bits: int, key: Any) -> Any:
    """A permutation of the numbers below `high_count << low_bits`. Each half in turn moves the other."""
    count, mask = np.uint32(high_count), np.uint32((1 << low_bits) - 1)
    high, low = np.uint32(number >> low_bits), np.uint32(number & mask)
    for pair in range(_ROUND_PAIRS):
        keys = _random_bits(key, np.uint64(pair))
        high = np.uint32(high + (_scramble(low, np.uint32(keys)) * count >> np.uint64(32)))
        high = min(high, np.uint32(high - count))
        step = _scramble(high, np.uint32(keys >> np.uint64(32))) >> np.uint64(32 - low_bits)
        low = np.uint32(np.uint32(low + step) & mask)
    return np.int64(high) << low_bits | np.int64(low)


@compiled
def _fill(out: np.ndarray, size: int, low_bits: int, series_key: Any, start: int) -> None:
    # The network covers less than `size + 2**low_bits` numbers, so one that lands outside is rare.
    high_count = ((size - 1) >> low_bits) + 1
    whole = np.empty(_MOST_SHUFFLED_WHOLE, np.int64)
    done = 0
    while done < len(out):
        turn, first = divmod(start + done, size)
        key = _random_bits(series_key, np.uint64(turn))
        part = out[done : done + size - first]
        done += len(part)
        if size <= _MOST_SHUFFLED_WHOLE:
            for i in range(size):
                other = (_random_bits(key, np.uint64(i)) >> np.uint64(32)) * np.uint64(i + 1) >> np.uint64(32)
                whole[i] = whole[other]
                whole[other] = i
            for i in range(len(part)):
                part[i] = whole[first + i]
            continue
        # Two loops, so that the first has no branch and is vectorised.
        for i in range(len(part)):
            part[i] = _feistel(first + i, high_count, low_bits, key)
        for i in range(len(part)):
            while part[i] >= size:
                part[i] = _feistel(part[i], high_count, low_bits, key)
