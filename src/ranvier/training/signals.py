"""Holds Ctrl-C, SIGTERM and SIGHUP back until a run has saved itself."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_STOP_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")  # Windows has no SIGHUP


def stop_signals() -> list[int]:
    """The stop signals that this process does not ignore. Under `nohup` it ignores SIGHUP."""
    numbers = (int(each) for each in signal.Signals if each.name in _STOP_NAMES)
    return [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]


@contextmanager
def deferring_stop_signals(
    gather: Callable[[int], list[int]] = lambda own: [own],
) -> Iterator[Callable[[], bool]]:
    """Yield a test of whether a stop signal has come. After the block, every rank's usual handler gets it."""
    received: list[int] = []
    handlers: dict[int, Any] = {}
    process = os.getpid()

    def receive(number: int, frame: object) -> None:
        if os.getpid() == process:
            received.append(number)
        else:  # a forked child has no run to save, and its parent may be waiting for it to end
            signal.signal(number, handlers[number])
            signal.raise_signal(number)

    if threading.current_thread() is threading.main_thread():
        for number in stop_signals():
            handlers[number] = signal.signal(number, receive)
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if number := max(gather(received[0] if received else 0)):
        signal.raise_signal(number)
