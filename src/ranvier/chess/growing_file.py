"""A file that games are appended to, so that generation can resume even after the process is killed.

A hidden file beside it holds the settings, and where the latest addition begins and ends. That is written
before the addition, so one that was cut short is known to be ours, and is made again.
"""

import os
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import msgspec

from ranvier.errors import InputError
from ranvier.system.files import replacing, writing

_SECONDS_BETWEEN_SAVES = 1


class _Mark(msgspec.Struct, frozen=True):
    games: int = 0
    positions: int = 0
    size: int = 0
    tail: int = 0  # the bytes before `size` that have the checksum
    checksum: int = 0
    is_cut: bool = False  # whether the last game lacks its end


class _Progress(msgspec.Struct):
    settings: dict[str, str]
    before: _Mark
    after: _Mark


class GrowingFile:
    """`games` is the number of the next game, and `positions` counts those before it."""

    def __init__(self, path: Path, settings: Mapping[str, object]) -> None:
        self.path, self._settings = path, {name: str(value) for name, value in settings.items()}
        self._progress_path = path.with_name(f".{path.name}.progress")
        self._saved, self._saved_at, self._pieces = _Mark(), 0.0, list[bytes]()
        self.games = self.positions = 0
        self.stored = 0  # the positions that the file holds

    @contextmanager
    def claimed(self, *, resume: bool) -> Iterator[None]:
        """The file stays as it was until there are positions to add."""
        lock = filelock.FileLock(self.path.with_name(f".{self.path.name}.lock"), timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"{self.path} is being written by another command; name another file") from None
        try:
            if resume and self.path.exists() and self.path.stat().st_size:
                self._restore()
            try:
                yield
            finally:
                self._save()
        finally:
            lock.release()
            with suppress(OSError):
                Path(lock.lock_file).unlink()

    def add(self, content: bytes, positions: int, *, is_cut: bool) -> None:
        """Append one game, which may have no positions. No game can follow one that `is_cut`."""
        if is_cut:
            self._save()
        self._pieces.append(content)
        self.games, self.positions = self.games + 1, self.positions + positions
        if is_cut or time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES:
            self._save(is_cut)

    def _save(self, is_cut: bool = False) -> None:
        content, self._pieces = b"".join(self._pieces), []
        if not content:
            return
        before = self._saved
        size, checksum = before.size + len(content), zlib.crc32(content)
        after = _Mark(self.games, self.positions, size, len(content), checksum, is_cut)
        with writing(self.path):
            if self.path.exists():  # first, so that the file is never longer than its progress says
                os.truncate(self.path, before.size)
                self.stored = before.positions
            with replacing(self._progress_path) as temporary:
                temporary.write_bytes(msgspec.json.encode(_Progress(self._settings, before, after)))
            try:
                with self.path.open("ab") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            except OSError:  # such as a full disk; the games so far are whole
                os.truncate(self.path, before.size)
                raise
        self._saved, self._saved_at, self.stored = after, time.monotonic(), after.positions

    def _restore(self) -> None:
        remedy = "make another file with another --seed, and train on both"
        try:
            progress = msgspec.json.decode(self._progress_path.read_bytes(), type=_Progress)
        except (OSError, msgspec.DecodeError):
            raise InputError(
                f"{self.path} cannot be continued, because {self._progress_path.name} in the same folder is "
                f"missing or damaged; {remedy}"
            ) from None
        for name, value in self._settings.items():
            if (earlier := progress.settings.get(name)) != value:
                raise InputError(
                    f"{self.path} was started with {name} {earlier}, not {value}; give the same value, or "
                    f"{remedy}"
                )
        before, after, size = progress.before, progress.after, self.path.stat().st_size
        is_whole = size == after.size and self._has(after)
        if not (is_whole or (size < after.size and self._has(before))):
            raise InputError(f"{self.path} has changed since it was generated; {remedy}")
        self._saved = after if is_whole and not after.is_cut else before
        self.games, self.positions = self._saved.games, self._saved.positions
        self.stored = (after if is_whole else before).positions
        if not is_whole:
            os.truncate(self.path, before.size)

    def _has(self, mark: _Mark) -> bool:
        with self.path.open("rb") as file:
            file.seek(max(mark.size - mark.tail, 0))
            return zlib.crc32(file.read(mark.tail)) == mark.checksum
