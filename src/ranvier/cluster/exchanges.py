"""Sums and gathers between ranks. All ranks decode the same bytes, so all end with the same bits."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from ranvier.cluster.codec import Array, BufferPool, Slot
from ranvier.cluster.ranks import Ranks, Rounds


@dataclass(frozen=True)
class Term:
    """A rank's part of a sum. What rounding takes from it is kept in `residual`, and sent with the next."""

    values: Array
    bits: int
    residual: Array | None = None


def shares(count: int, parts: int) -> list[int]:
    """Split `count` into `parts` sizes that are as equal as possible, with the larger ones first."""
    return [count // parts + (part < count % parts) for part in range(parts)]


def share_of(count: int, ranks: Ranks) -> slice:
    sizes = shares(count, ranks.size)
    return slice(sum(sizes[: ranks.rank]), sum(sizes[: ranks.rank + 1]))


def all_reduce(ranks: Ranks, room: BufferPool, terms: Sequence[Term]) -> Rounds[None]:
    """Replace each term by its sum over the ranks.

    Every rank adds up one segment and sends the result to the others, so it sends `2 (ranks - 1) / ranks`
    times the encoded terms. One residual serves both rounds: its own segment is rounded only in the second.
    """
    codec, own, slots = room.codec, ranks.rank, list[Slot]()
    for term in terms:
        length, offset = -(-term.values.size // ranks.size), slots[-1].end if slots else 0
        residual = None if term.residual is None else term.residual.reshape(-1)
        slots.append(Slot(term.values.reshape(-1), term.bits, length, offset, residual))
    messages, parts = (
        room(purpose, (ranks.size, slots[-1].end), np.uint8) for purpose in ("messages", "parts")
    )
    others = {rank: messages[rank] for rank in ranks.others}
    for slot in slots:
        codec.encode(messages, slot, skipped=own)
    yield from codec.travel(others, {rank: parts[rank] for rank in others}, room)
    for segment in (slot.segment(own) for slot in slots):
        codec.add(segment, parts, skipped=own)
        codec.encode(messages[own : own + 1], segment)
    yield from codec.travel(dict.fromkeys(others, messages[own]), others, room)
    for slot in slots:
        codec.decode(slot, messages)


def all_gather(ranks: Ranks, room: BufferPool, bits: int, out: Array, own: Array) -> Rounds[None]:
    """Fill a matrix with every rank's share of its columns."""
    codec, (rows, units) = room.codec, out.shape
    widths = shares(units, ranks.size)
    mine, parts = Slot(own.reshape(-1), bits, rows * widths[0]), room("parts", (ranks.size, rows * widths[0]))
    messages = room("messages", (ranks.size, mine.end), np.uint8)
    codec.encode(messages[ranks.rank : ranks.rank + 1], mine)
    others = {rank: messages[rank] for rank in ranks.others}
    yield from codec.travel(dict.fromkeys(others, messages[ranks.rank]), others, room)
    codec.decode(Slot(parts.reshape(-1), bits, mine.length), messages)
    for rank, (first, width) in enumerate(zip(accumulate(widths, initial=0), widths, strict=False)):
        codec.put_columns(out, first, parts[rank][: rows * width].reshape(rows, width))


def unite(ranks: Ranks, rows: np.ndarray, count: int) -> np.ndarray:
    """The rows that any rank lists, of a table of `count`, in order. A long list travels as bits."""
    if 32 * len(rows) > count:
        marks = np.zeros(count, bool)
        marks[rows] = True
        given = ranks.gather((np.packbits(marks).tobytes(), b""))
    else:
        given = ranks.gather((b"", rows.astype(np.uint32).tobytes()))
    listed = np.frombuffer(b"".join(each for _, each in given), np.uint32)
    if maps := [np.frombuffer(each, np.uint8) for each, _ in given if each]:
        marks = np.unpackbits(np.bitwise_or.reduce(maps)).view(bool)
        marks[listed] = True
        return np.flatnonzero(marks)
    listed = np.sort(listed)
    return listed[np.diff(listed, prepend=-1) > 0].astype(np.int64)
