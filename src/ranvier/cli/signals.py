"""Ends the command with the usual status on Ctrl-C, SIGTERM or SIGHUP, even inside a long native call."""

import os
import signal
import socket
import sys
import threading
import time

from ranvier.training.signals import stop_signals

_GRACE_SECONDS = 1.0
# Once steps have been taken, a signal must let the run save itself, however long that takes.
has_work_to_save = threading.Event()


def exit_on_signals() -> None:
    # Python's handlers wait until the compiler returns, but the wake-up socket is written to at once.
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach(), warn_on_full_buffer=False)
    if sys.platform != "win32":  # a signal to a forked child is not one to the command
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    threading.Thread(target=_exit_when_overdue, args=[receiver, stop_signals()], daemon=True).start()
    for number in stop_signals():
        signal.signal(number, _exit)


def _exit(number: int, frame: object) -> None:
    # A library that is loading may turn the exit into an error of its own, and a finaliser would print it.
    sys.excepthook = lambda *error: os._exit(128 + number)
    sys.unraisablehook = lambda error: os._exit(128 + number)
    sys.exit(128 + number)


def _exit_when_overdue(receiver: socket.socket, numbers: list[int]) -> None:
    """Never returns, because Python prints a traceback if a signal finds the socket closed."""
    while True:
        if (number := receiver.recv(1)[0]) in numbers:
            time.sleep(_GRACE_SECONDS)
            if not has_work_to_save.is_set():
                os._exit(128 + number)
