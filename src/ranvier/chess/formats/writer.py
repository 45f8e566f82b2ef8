"""Writing positions. Each format is first made as 32-byte records, which are what gets mixed."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import numpy as np

from ranvier.chess.board import RECORD_BYTES
from ranvier.chess.formats.positions import BATCH, POSITION
from ranvier.chess.formats.reader import PADDING
from ranvier.errors import InputError
from ranvier.recipe.section import suggest_word
from ranvier.system.files import replacing, writable, writing

GAMES_FORMAT = "viri"

_ENCODERS = {
    "bullet": "bulletformat",
    "marlin": "marlinformat",
    "ethereal": "ethereal",
    "text": "marlinformat",
    GAMES_FORMAT: "marlinformat",
}


def check_format(format: str) -> str:
    """Check a format's name, and return its short form, such as `bullet` for `bulletformat`."""
    if (name := format.removesuffix("format")) not in _ENCODERS:
        raise InputError(f"--to {format}: unknown format; {suggest_word(format, _ENCODERS)}")
    return name


def encode_game(format: str, positions: np.ndarray) -> bytes:
    """For `GAMES_FORMAT`, each position must be followed by the one that its move leads to."""
    if format != GAMES_FORMAT or not len(positions):
        records = _encode(format, positions)
        return b"".join(map(bytes, _lines(records))) if format == "text" else records.tobytes()
    entries = np.zeros((len(positions) + 1, 2), "<u2")  # zeros end the game
    scores = positions["score"]
    entries[:-1, 0], entries[:-1, 1] = positions["move"], np.where(positions["black"], -scores, scores)
    return _encode(format, positions[:1]).tobytes() + entries.tobytes()


def _encode(format: str, positions: np.ndarray) -> np.ndarray:
    words = np.empty((len(positions), RECORD_BYTES // 8), np.int64)
    import_module(f"{__package__}.{_ENCODERS[format]}").encode(words, positions)
    return words


class Writer:
    def __init__(self, path: Path, format: str, *, overwrite: bool) -> None:
        self.format = check_format(format)
        if self.format == GAMES_FORMAT:
            raise InputError(f"--to {format} holds whole games, which only `data generate` writes")
        self.path = writable(path, overwrite=overwrite)
        self.count = 0  # of the positions written

    def records(self, positions: np.ndarray) -> np.ndarray:
        """int64 (positions, 4)."""
        return _encode(self.format, positions)

    @contextmanager
    def opened(self) -> Iterator[Callable[[np.ndarray], None]]:
        """Yield a function that writes a piece of `records`. The file appears if the block succeeds."""
        with replacing(self.path) as temporary:
            temporary.touch()

            def write(piece: np.ndarray) -> None:
                size = temporary.stat().st_size
                try:
                    with writing(self.path, temporary), temporary.open("ab") as file:
                        file.writelines(_lines(piece) if self.format == "text" else [piece.data])
                except OSError:  # such as a full disk; the pieces so far are whole
                    os.truncate(temporary, size)
                    raise
                self.count += len(piece)

            yield write


def _lines(marlin_records: np.ndarray) -> Iterator[memoryview]:
    from ranvier.chess.formats import marlinformat, text

    positions, room = np.empty(BATCH, POSITION), np.empty(BATCH * text.MAX_LINE_BYTES, np.uint8)
    for start in range(0, len(marlin_records), BATCH):
        data = np.append(marlin_records[start : start + BATCH], np.zeros(PADDING // 8, np.int64)).view(
            np.uint8
        )
        count, _, _ = marlinformat.decode(positions, data, 0, len(data) - PADDING)
        yield room[: text.write(room, positions[:count])].data
