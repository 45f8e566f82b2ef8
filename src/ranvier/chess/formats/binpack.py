"""Stockfish's binpack: chunks of games, each a whole position and then a few bits for each move and score."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ranvier.chess.board import KING, count_bits, lowest_bit
from ranvier.chess.formats import bitboards, faults
from ranvier.chess.formats.bitboards import (
    BACK_RANKS,
    CASTLING,
    EN_PASSANT,
    NO_SQUARE,
    PAWN,
    PROMOTION,
    Board,
    bit_length,
    board_fault,
    nth_square,
    swap_bytes,
    wide,
)
from ranvier.chess.formats.filters import STOCKFISH_FILTER
from ranvier.chess.formats.positions import BATCH, set_board, set_labels, signed, unpack, word
from ranvier.chess.formats.reader import PADDING, SeekingReader
from ranvier.data.stored import Bytes
from ranvier.errors import InputError
from ranvier.system.jit import compiled, inlined

MAX_CHUNK_BYTES = 100 * 2**20
_MAGIC = b"BINP"
_HEADER_BYTES = 8
_STEM_BYTES = 34
_WHITES_CORNERS, _BLACKS_CORNERS = 0x81, 0x81 - 0x100 << 56
_FOURTH_RANK = 0xFF << 24
_NO_CHOICE = -1


@inlined
def _unzigzag(bits: int) -> int:
    return bits >> 1 ^ -(bits & 1)


@inlined
def _stem(data: np.ndarray, at: int) -> tuple[Board, int, int, int, int]:
    """The board, whether Black moves, the rooks that may castle, the en passant square, and any fault."""
    (occupied, eights, ones, twos, fours), fault = unpack(
        swap_bytes(word(data, at)), word(data, at + 8), word(data, at + 16)
    )
    # Below 12 a code is twice the type, plus 1 for Black. The four others are special.
    special = eights & fours
    pawn, king = special & ~ones & ~twos, special & ones & twos
    white_rooks, black_rooks = special & ones & ~twos, special & ~ones & twos
    rooks = white_rooks | black_rooks
    blacks = ones & ~special | pawn & ~_FOURTH_RANK | black_rooks | king
    board = (
        occupied,
        blacks,
        twos & ~special | rooks | king,
        fours & ~special | rooks,
        eights & ~special | king,
    )
    black = wide(king != 0)
    if white_rooks & ~_WHITES_CORNERS or black_rooks & ~_BLACKS_CORNERS:
        fault = faults.CASTLING_ROOK
    if pawn and (count_bits(pawn) > 1 or lowest_bit(pawn) >> 3 != 4 - black):
        fault = faults.EN_PASSANT_SQUARE
    return board, black, rooks, lowest_bit(pawn) ^ 8 if pawn else NO_SQUARE, fault or board_fault(board)


@inlined
def _stems_move(bits: int) -> int:
    kind = -(bits >> 14) & 3  # promotion and en passant have each other's numbers here
    return bits >> 8 & 63 | (bits >> 2 & 63) << 6 | (bits & 3) << 12 | kind << 14


@inlined
def _choice(bits: int, left: int, options: int) -> tuple[int, int]:
    """The highest of the `left` lowest bits, as many as a choice takes; and how many are then left."""
    width = bit_length(max(options, 1) - 1)
    return bits >> left - width & (1 << width) - 1, left - width


@inlined
def _move(board: Board, black: int, castling: int, en_passant: int, bits: int, left: int) -> tuple[int, int]:
    own = bitboards.side(board, black)
    choice, left = _choice(bits, left, count_bits(own))
    if choice >= count_bits(own):
        return _NO_CHOICE, left
    origin = nth_square(own, choice)
    piece, targets = (
        bitboards.piece_on(board, origin),
        bitboards.destinations(board, black, origin, en_passant),
    )
    promotes = (piece == PAWN) & (targets & BACK_RANKS != 0)
    steps = count_bits(targets) << 2 * promotes
    rooks = castling & own & -wide(piece == KING)
    choice, left = _choice(bits, left, steps + count_bits(rooks))
    if choice >= steps:
        if choice >= steps + count_bits(rooks):
            return _NO_CHOICE, left
        return origin | nth_square(rooks, choice - steps) << 6 | CASTLING << 14, left
    target = nth_square(targets, choice >> 2 * promotes)
    if promotes:
        return origin | target << 6 | (choice & 3) << 12 | PROMOTION << 14, left
    return origin | target << 6 | EN_PASSANT * ((piece == PAWN) & (target == en_passant)) << 14, left


@inlined
def _score_change(bits: int, left: int) -> tuple[int, int]:
    """Up to four groups of five bits, of which the first says that more follow. -1 if a fifth does."""
    groups = bits >> left - 20
    second = groups >> 19 & 1
    third = second & groups >> 14
    fourth = third & groups >> 9
    value = groups >> 15 & 15 | (groups >> 10 & 15) << 4 | (groups >> 5 & 15) << 8 | (groups & 15) << 12
    count = 1 + second + third + fourth
    return value & (1 << 4 * count) - 1 | -(fourth & groups >> 4), left - 5 * count


@compiled
def _decode(out: np.ndarray, data: np.ndarray, at: int, end: int) -> tuple[int, int, int]:
    count = 0
    while count < BATCH:
        if at + _STEM_BYTES > end:
            return count, end, faults.SOUND
        board, black, castling, en_passant, fault = _stem(data, at)
        fields, further = swap_bytes(word(data, at + 24)), swap_bytes(word(data, at + 26)) & 0xFFFF
        move, score = _stems_move(fields >> 48 & 0xFFFF), _unzigzag(fields >> 32 & 0xFFFF)
        result, ply, clock = _unzigzag(fields >> 30 & 3) + 1, fields >> 16 & 0x3FFF, fields & 0xFFFF
        if fault or result < 0:
            return count, at, fault or faults.RESULT_CODE
        if further and not bitboards.is_playable(board, black, move):
            return count, at + 24, faults.IMPOSSIBLE_MOVE
        bit = 8 * (at + _STEM_BYTES)
        for entry in range(further + 1):
            if entry:
                board, castling, en_passant, clock = bitboards.play_move(board, black, castling, clock, move)
                black, result, ply = 1 - black, 2 - result, ply + 1
                bits = swap_bytes(word(data, bit >> 3))
                move, left = _move(board, black, castling, en_passant, bits, 64 - (bit & 7))
                if move == _NO_CHOICE or board_fault(board):
                    return count, bit >> 3, faults.IMPOSSIBLE_MOVE
                change, left = _score_change(bits, left)
                if change < 0:
                    return count, bit >> 3, faults.SCORE_BITS
                score, bit = signed(_unzigzag(change) - score), (bit & ~7) + 64 - left
                if bit > 8 * end:
                    return count, at, faults.PAST_THE_CHUNK
            set_board(out[count], board, black, castling, en_passant, clock)
            set_labels(out[count], score, result, move, ply, at)
            count += 1
        at = bit + 7 >> 3
    return count, at, faults.SOUND


class Binpack(SeekingReader):
    """A chunk can only be decoded from its start, and belongs to the grain of the file that it starts in.

    The slots of a grain share out its chunks' games evenly, so a validation share can be finer than a chunk.
    """

    decode = staticmethod(_decode)
    usual_filter = STOCKFISH_FILTER
    grain = 2**20
    unit, longest_unit = "chunk", MAX_CHUNK_BYTES

    def __init__(self, file: Bytes) -> None:
        super().__init__(file)
        # A download that was cut short should not be found out hours into a run.
        self._chunks(self._unit_start(max(file.size - 3 * self.grain, 0)), file.size)

    def _header(self, offset: int) -> tuple[bool, int]:
        """Whether a chunk's mark is here, and where the chunk would end."""
        header = self._bytes(offset, min(offset + _HEADER_BYTES, self.file.size)).tobytes()
        return header.startswith(_MAGIC), offset + _HEADER_BYTES + int.from_bytes(header[4:8], "little")

    def _find(self, data: np.ndarray, offset: int, first: int) -> int | None:
        payload: Any = data[:-PADDING].data
        for mark in re.finditer(_MAGIC, payload):
            _, end = self._header(offset + mark.start())
            if end == self.file.size or (end < self.file.size and self._header(end)[0]):
                return mark.start()
        return None

    def _chunks(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The ranges of the payloads."""
        chunks = []
        while start < stop:
            marked, end = self._header(start)
            if not marked:
                raise InputError(f"{self.place(start)}: the file is corrupt: a chunk should begin with BINP")
            if end - start - _HEADER_BYTES > MAX_CHUNK_BYTES:
                raise InputError(
                    f"{self.place(start)}: the chunk is corrupt, or longer than the limit of 100 MiB"
                )
            if end > stop:
                cause = "the file is truncated" if end > self.file.size else "its length is corrupt"
                raise InputError(f"{self.place(start)}: the chunk should end at byte {end}, but {cause}")
            chunks.append((start + _HEADER_BYTES, end))
            start = end
        return chunks

    def positions(self, start: int, stop: int) -> Iterator[np.ndarray]:
        for near in range(start - start % self.grain, stop, self.grain):
            far = min(near + self.grain, self.slots)
            low, high = self._unit_start(near), self._unit_start(far)
            first, last = (low + (slot - near) * (high - low) // (far - near) for slot in (start, stop))
            for batch in self._between(low, high):
                offsets = batch["offset"]
                if len(batch) and not first <= offsets[0] <= offsets[-1] < last:
                    ends_here = offsets[-1] >= last
                    yield batch[slice(*np.searchsorted(offsets, [first, last]))]
                    if ends_here:
                        break
                else:
                    yield batch

    def _between(self, low: int, high: int) -> Iterator[np.ndarray]:
        for start, stop in self._chunks(low, high):
            yield from self._decode_range(self._bytes(start, stop), start, 0, stop - start)

    def game_start(self, slot: int) -> int:
        return slot


READER = Binpack
