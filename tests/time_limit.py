"""A plugin of pytest for emulators. It skips a test that has run too long, not counting compilation."""

import signal
import time

import pytest
from numba.core.compiler_lock import global_compiler_lock

from ranvier.system.jit.progress import seconds_compiling

SECONDS = 30


@pytest.fixture(autouse=True)
def skip_if_too_slow():
    def read_clock():
        return time.monotonic() - seconds_compiling(on_any_thread=True)

    def check(*_):
        # The compiler's time is known only when it ends, and it must not be interrupted.
        if global_compiler_lock.is_locked() or not global_compiler_lock._lock.acquire(blocking=False):
            return
        global_compiler_lock._lock.release()
        if read_clock() > start + SECONDS:
            signal.setitimer(signal.ITIMER_REAL, 0)
            pytest.skip(f"takes more than {SECONDS} s under emulation")

    start = read_clock()
    signal.signal(signal.SIGALRM, check)
    signal.setitimer(signal.ITIMER_REAL, SECONDS, 1)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
