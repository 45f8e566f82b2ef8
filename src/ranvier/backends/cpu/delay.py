"""Token passing: a worker collects its updates in private buffers until it may write the weights."""

import numpy as np

from ranvier.backends.cpu.calls import (
    Argument,
    Array,
    Buffer,
    Call,
    Extent,
    Split,
    reads,
    reads_all,
    writes,
    writes_all,
)
from ranvier.backends.cpu.kernels import tokens
from ranvier.backends.cpu.memory import aligned_zeros
from ranvier.backends.cpu.touched_rows import TouchedRows


def new_token(workers: int) -> Array:
    token = np.zeros(tokens.TOKEN_WORDS, np.int64)
    token[tokens.WORKERS] = workers
    return Array(token)


class Delay:
    def __init__(self, token: Array, worker: int) -> None:
        self._token, self._worker = token, worker
        self._held: list[tuple[Buffer, Buffer, Array]] = []

    def hold_back(self, weights: Buffer, change: Buffer, touched: TouchedRows | None) -> Call:
        assert weights.storage is not None
        storage = aligned_zeros(weights.storage.size).reshape(weights.storage.shape)
        pending = Buffer(weights.extent, weights.width, storage)
        marks = Array(np.zeros(weights.extent.limit, np.uint8))
        self._held.append((weights, pending, marks))
        rows = (reads_all(touched.rows), reads_all(touched.missed)) if touched else (None, None)
        arguments: list[Argument] = [writes(pending), reads(change), reads(weights), marks, *rows]
        return Call(tokens.hold_back, arguments, change.extent, change.tiles, Split.COLUMNS)

    def flush(self, in_turn: bool) -> list[Call]:
        """Return calls that add pending updates to the weights. With `in_turn`, they need the token.

        A worker whose updates are overdue also writes without it: see `tokens.start_writing`.
        """
        once, writing = Extent.fixed(1, 1), Array(np.zeros(2, np.int64))
        state: list[Argument] = [writes_all(writing), self._token, self._worker]
        everything = [writes_all(pending) for _, pending, _ in self._held]
        return [
            Call(tokens.start_writing, [*state, int(in_turn)], once, also=everything),
            *(
                Call(
                    tokens.flush, [writes_all(weights), writes_all(pending), marks, reads_all(writing)], once
                )
                for weights, pending, marks in self._held
            ),
            Call(tokens.stop_writing, state, once),
        ]
