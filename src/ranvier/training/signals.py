"""Holds Ctrl-C and SIGTERM back until a run has saved itself."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def deferring_stop_signals(
    gather: Callable[[int], list[int]] = lambda own: [own],
) -> Iterator[Callable[[], bool]]:
    """Yield a test of whether a stop signal has come. After the block, every rank's usual handler gets it."""
    received: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in map(int, STOP_SIGNALS):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                handlers[number] = signal.signal(number, lambda number, frame: received.append(number))
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if number := max(gather(received[0] if received else 0)):
        signal.raise_signal(number)
