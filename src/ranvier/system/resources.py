"""The memory and the cores that this process may use. A request for more memory is refused beforehand."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from ranvier.errors import InputError

_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")
_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def check_room(size: float, need: str, advice: str) -> None:
    """`need` has a `{}` for the size, and is the start of the message."""
    if size > (limit := memory_limit()):
        start = f"{size / 1e9:,.1f} GB".join(need.rsplit("{}", 1))
        raise InputError(f"{start}, but this process may use {limit / 1e9:,.1f} GB; {advice}")


@cache
def memory_limit() -> float:
    """The least of the machine's, the container's or job's, and that of `ulimit -v`."""
    limits: list[float] = [psutil.virtual_memory().total]
    with suppress(ImportError):
        import resource

        limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    for path in _files_of_limits():
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return min(limit for limit in limits if limit > 0)  # no limit is written as -1


def _files_of_limits() -> list[Path]:
    """Of Linux's control groups, in both versions. A scheduler puts its limit on one that lies above ours."""
    groups = {Path()}
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                own = Path(path.lstrip("/"))
                groups |= {own, *own.parents}
    return [
        path
        for group in groups
        for path in (_GROUPS / group / "memory.max", _GROUPS / "memory" / group / "memory.limit_in_bytes")
    ]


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
