"""bulletformat: a file of the 32-byte records that `board` describes, with no header."""

from functools import cached_property
from typing import Any

import numpy as np

from ranvier.chess.board import (
    FLIP_RANKS,
    KING,
    MAX_PIECES,
    MOVERS_KING,
    OPPONENTS,
    OPPONENTS_KING,
    PIECES,
    RECORD_BYTES,
    RESULT,
    SCORE,
    count_bits,
    piece_code,
    row_pointer,
    word_at,
)
from ranvier.data import Format, Layout, Source
from ranvier.data.stored import DataFile, StoredArray, sampled_digest
from ranvier.errors import InputError
from ranvier.jit import compiled, inlined
from ranvier.samples import Samples

# In the order of the tests in `_fault`.
_FAULTS = (
    "it does not have 2 to 32 pieces",
    "a piece has a code that is not pawn to king",
    "it does not have exactly two kings",
    "the mover's king is not on the square recorded for it",
    "the opponent's king is not on the square recorded for it",
    "the result is not 0, 1 or 2",
)
_SOUND = -1
_LOW_BIT_OF_EACH_CODE = 0x1111_1111_1111_1111


@inlined
def _codes_in_use(pieces: int) -> int:
    """The low bit of each of a word's first codes. The shift is halved because one of 64 is undefined."""
    half = 2 * min(max(pieces, 0), 16)
    return _LOW_BIT_OF_EACH_CODE & ~(-1 << half << half)


@inlined
def _stands_on(record: Any, square: Any, code: int) -> bool:
    occupancy = word_at(record, 0)
    if square >= 64 or not occupancy >> square & 1:
        return False
    return piece_code(record, count_bits(occupancy & ~(-1 << square))) == code


@inlined
def _fault(record: Any) -> int:
    pieces = count_bits(word_at(record, 0))
    if not 2 <= pieces <= MAX_PIECES:
        return 0
    # Sixteen codes at once: types 6 and 7 have bits 1 and 2 set, and of the rest only a king has 0 and 2.
    unknown = kings = 0
    for word in range(2):
        codes, in_use = word_at(record, PIECES + 8 * word), _codes_in_use(pieces - 16 * word)
        unknown |= codes >> 2 & codes >> 1 & in_use
        kings += count_bits(codes >> 2 & codes & in_use)
    if unknown:
        return 1
    if kings != 2:
        return 2
    if not _stands_on(record, np.int64(record[MOVERS_KING]), KING):
        return 3
    if not _stands_on(record, np.int64(record[OPPONENTS_KING]) ^ FLIP_RANKS, OPPONENTS + KING):
        return 4
    return 5 if record[RESULT] > 2 else _SOUND


@compiled
def _check_and_label(targets: np.ndarray, records: np.ndarray) -> tuple[int, int]:
    """Fill float32 (rows, 2) from uint8 (rows, 32). Stops at a bad record, and returns its row and fault."""
    for row in range(len(records)):
        record = row_pointer(records, row)
        fault = _fault(record)
        if fault != _SOUND:
            return row, fault
        targets[row, 0] = np.int16(word_at(record, SCORE))
        targets[row, 1] = np.float32(0.5) * np.float32(record[RESULT])
    return len(records), _SOUND


class _Positions(Source):
    def __init__(self, file: DataFile) -> None:
        self.name = file.name
        self.rows, extra = divmod(file.size, RECORD_BYTES)
        if extra:
            raise InputError(
                f"{self.place(self.rows)}: the file is truncated, with {extra} of this record's "
                f"{RECORD_BYTES} bytes"
            )
        self.layout = Layout("records", RECORD_BYTES, target_columns=2)
        self.row_bytes = RECORD_BYTES + 8
        self._records = StoredArray(file, 0, (self.rows, RECORD_BYTES), np.dtype(np.uint8))

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        if out and isinstance(out.inputs, np.ndarray) and out.targets is not None:
            records, targets = self._records.read_into(out.inputs, start), out.targets
        else:
            records, targets = self._records[start:stop], np.empty((stop - start, 2), np.float32)
        row, fault = _check_and_label(targets, records)
        if fault != _SOUND:
            raise InputError(f"{self.place(start + row)}: the position is corrupt, for {_FAULTS[fault]}")
        return Samples(records, targets)

    def place(self, row: int, *, of_target: bool = False) -> str:
        return f"{self.name}, record {row} at byte {row * RECORD_BYTES}"

    @cached_property
    def fingerprint(self) -> str:
        return sampled_digest(self._records)


def _matches(head: bytes) -> bool:
    """Whether half of the records have both kings where they say, so that damage is reported as damage.

    It compiles nothing, because files of every other kind pass through here too.
    """
    records = np.frombuffer(head, np.uint8, len(head) - len(head) % RECORD_BYTES).reshape(-1, RECORD_BYTES)
    rows = np.arange(len(records))
    occupied = np.unpackbits(records[:, :PIECES], axis=1, bitorder="little")
    places = (occupied.cumsum(axis=1, dtype=np.int64) - 1) % MAX_PIECES
    plausible = np.ones(len(records), bool)
    kings = {KING: records[:, MOVERS_KING], OPPONENTS + KING: records[:, OPPONENTS_KING] ^ FLIP_RANKS}
    for king, squares in kings.items():
        place = places[rows, squares % 64]
        codes = records[rows, PIECES + place // 2] >> place % 2 * 4 & 15
        plausible &= (squares < 64) & (occupied[rows, squares % 64] == 1) & (codes == king)
    return bool(plausible.any() and plausible.mean() >= 0.5)


BULLETFORMAT = Format("bulletformat", _matches, _Positions)
