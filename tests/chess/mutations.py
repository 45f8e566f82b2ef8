"""Reads damaged files of every format: `python -m tests.chess.mutations COUNT`.

With NUMBA_BOUNDSCHECK=1, an index out of bounds in a decoder, the filter or a writer ends the run.
"""

import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from ranvier import Filter, InputError
from ranvier.chess.formats import FORMATS
from ranvier.data import open_inputs
from tests.chess import games as g

_RULES = Filter(max_score=2**15, drop_checks=True)


def mutated(content: bytes, chance: random.Random) -> bytes:
    damaged = bytearray(content)
    for _ in range(chance.choice([1, 1, 1, 2, 8])):
        at, length = chance.randrange(len(damaged)), chance.choice([1, 1, 2, 4, 32, 300])
        other = chance.randrange(len(damaged))
        match chance.randrange(8):
            case 0 | 1:
                damaged[at] ^= 1 << chance.randrange(8)
            case 2:
                damaged[at : at + length] = chance.randbytes(length)
            case 3:
                damaged[at : at + length] = chance.choice([b"\0", b"\xff"]) * length
            case 4:
                damaged[at : at + length] = damaged[other : other + length]
            case 5:
                damaged[at:at] = damaged[other : other + length]
            case 6:
                del damaged[at + 1 : at + 1 + length]
            case 7:
                del damaged[at + 1 :]
    return bytes(damaged)


def assert_sound(records: np.ndarray) -> None:
    """What the feature sets rely on."""
    occupied = np.unpackbits(records[:, :8], axis=1, bitorder="little").astype(bool)
    codes = np.stack([records[:, 8:24] & 15, records[:, 8:24] >> 4], axis=2).reshape(-1, 32)
    assert (occupied.sum(axis=1) <= 32).all() and (records[:, 26] <= 2).all()
    board = np.where(occupied, np.take_along_axis(codes, (occupied.cumsum(axis=1) - 1) % 32, axis=1), 0)
    rows = np.arange(len(records))
    assert ((board & 7 >= 5).sum(axis=1) == 2).all()
    assert (board[rows, records[:, 27]] == 5).all() and (board[rows, records[:, 28] ^ 56] == 13).all()


def outcomes(format: str, count: int, path: Path) -> Counter:
    """How many files were read, refused at a place, or refused as a whole."""
    content, tally = g.content(format, 2, 4), Counter()
    for seed in range(count):
        chance = random.Random(f"{format} {seed}")
        path.write_bytes(mutated(content, chance))
        try:
            source = open_inputs(path, FORMATS)
            cut = chance.randrange(source.slots)
            for each in (source, source.filtered(_RULES)):
                assert_sound(np.concatenate([each.read(0, cut).inputs, each.read(cut, source.slots).inputs]))
            g.fens(g.decoded(source))
            tally["read"] += 1
        except InputError as error:
            assert str(error).startswith(str(path)) and error.__cause__ is None, f"seed {seed}: {error}"
            tally["placed" if re.match(r"[^:]*byte \d+: ", str(error)) else "refused"] += 1
    return tally


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in g.WRITERS:
            print(name, dict(outcomes(name, int(sys.argv[1]), Path(folder, "data"))), flush=True)
