"""The processor's cores that this process may run on."""

import os


def own_cores() -> set[int]:
    """Only some systems can bind a process to a few."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def available_cores() -> int:
    return len(own_cores())
