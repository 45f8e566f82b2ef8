"""Results on stdout; progress and messages on stderr, as a live bar on a terminal and lines in a log."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TextIO

from ranvier.models.epoch import Epoch
from ranvier.training.callbacks import Callback, Progress

_SECONDS_BETWEEN_LINES = 10

log = logging.getLogger("ranvier")


def output(text: str) -> None:
    """Write to stdout. If the reader, such as `head`, has exited, the command ends quietly."""
    try:
        print(text, end="", flush=True)
    except OSError as error:
        _discard(sys.stdout)
        if isinstance(error, BrokenPipeError):
            sys.exit(0)
        raise


def _discard(stream: TextIO) -> None:
    """Python flushes its streams once more at exit, which must not fail."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Messages(logging.Handler):
    """Looks up stderr for each message, since the live bar replaces it. A closed stderr is ignored."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(record.getMessage(), file=sys.stderr, flush=True)
        except OSError:
            _discard(sys.stderr)


class _Lines(Callback):
    """A line for each epoch, and some in between when epochs are long."""

    def __init__(self) -> None:
        self._shown_at = time.monotonic()

    def on_progress(self, progress: Progress) -> None:
        self._progress = progress
        if progress.samples < progress.samples_per_epoch:
            self._show_partial(progress)

    def _show_partial(self, progress: Progress) -> None:
        if time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_LINES:
            self._line(f"{progress.samples / progress.samples_per_epoch:.0%}  loss {progress.loss:.6g}")

    def on_epoch_end(self, epoch: Epoch) -> None:
        valid = "" if epoch.valid_loss is None else f"  valid_loss {epoch.valid_loss:.6g}"
        waiting = (
            f"  waiting {epoch.phases['waiting'] / epoch.seconds:.0%}" if "waiting" in epoch.phases else ""
        )
        self._line(f"loss {epoch.loss:.6g}{valid}{waiting}")

    def _line(self, losses: str) -> None:
        log.info("%s", _status(self._progress, losses))
        self._shown_at = time.monotonic()


class _Bar(_Lines):
    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        super().__init__()
        columns = progress.BarColumn(20), progress.TextColumn("{task.description}", markup=False)
        self.bar = progress.Progress(*columns, console=Console(stderr=True), transient=True)
        self._task = self.bar.add_task("", total=1)

    def _show_partial(self, progress: Progress) -> None:
        done = (progress.epoch - 1 + progress.samples / progress.samples_per_epoch) / progress.epochs
        self.bar.update(
            self._task, completed=done, description=_status(progress, f"loss {progress.loss:.6g}")
        )
        self.bar.start()


class Meter:
    """Prints a line from time to time with a long job's count, its rate and the time left."""

    def __init__(self, unit: str, expected: int, done: int = 0) -> None:
        self._unit, self._expected, self._done_before = unit, expected, done
        self._began_at = self._shown_at = time.monotonic()

    def show(self, done: int, remark: Callable[[], str] = str) -> None:
        if (now := time.monotonic()) - self._shown_at < _SECONDS_BETWEEN_LINES or done == self._done_before:
            return
        self._shown_at, rate = now, (done - self._done_before) / (now - self._began_at)
        parts = [
            f"{done:,} {self._unit}, {min(done / self._expected, 1):.0%}",
            remark(),
            f"{rate:,.{0 if rate >= 100 else 1}f} {self._unit}/s",
            f"{_round_duration(max(self._expected - done, 0) / rate)} left",
        ]
        log.info("%s", "  ".join(filter(None, parts)))


def _round_duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(min(seconds, timedelta(days=99999).total_seconds())))


def _status(progress: Progress, losses: str) -> str:
    left = _round_duration(progress.seconds_left)
    speed = f"{progress.samples_per_second:,.0f} samples/s"
    return f"epoch {progress.epoch}/{progress.epochs}  {losses}  {speed}  {left} left"


@contextmanager
def showing_progress() -> Iterator[Callback]:
    if not sys.stderr.isatty():
        yield _Lines()
        return
    display = _Bar()
    try:
        yield display
    finally:
        display.bar.stop()
