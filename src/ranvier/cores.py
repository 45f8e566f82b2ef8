"""The processor's cores that this process may run on."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def own_cores() -> set[int]:
    """Only some systems can bind a process to a few."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def available_cores() -> int:
    return int(min(len(own_cores()), _cores_in_quota()))


@cache
def _cores_in_quota() -> float:
    """A container sees all of its host's cores, but threads beyond its share would only be throttled."""
    with suppress(OSError, ValueError):  # no quota is written as "max"
        quota, period = map(int, _QUOTA.read_text().split())
        return math.ceil(quota / period)
    return math.inf
