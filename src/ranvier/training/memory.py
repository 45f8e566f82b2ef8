"""Refuses a network that cannot fit in memory, before anything is allocated."""

import math
import os
from contextlib import suppress
from pathlib import Path

from ranvier.backends.engine import state_shapes
from ranvier.errors import InputError
from ranvier.plan.operations import Plan, value_written

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# The engine's tensors, and the copy that a checkpoint takes.
_COPIES_OF_STATE = 2


def widest_value(plan: Plan) -> int:
    return max(value.width for value in map(value_written, plan.operations) if value)


def check_memory(plan: Plan, shares_of_batch: int = 1) -> None:
    """The estimate is a low one, so nothing that could run is refused."""
    state = 4 * _COPIES_OF_STATE * sum(map(math.prod, state_shapes(plan).values()))
    batch = 4 * (plan.batch_size // shares_of_batch) * widest_value(plan)
    if state + batch > (limit := _memory_limit()):
        raise InputError(
            f"the recipe needs at least {state / 1e9:,.1f} GB for weights, optimiser and checkpoint, "
            f"and {batch / 1e9:,.1f} GB for a batch, but this machine has {limit / 1e9:,.1f} GB; "
            "use fewer features or units, or a smaller batch_size"
        )


def _memory_limit() -> float:
    limits = [math.inf]
    with suppress(AttributeError, ValueError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
