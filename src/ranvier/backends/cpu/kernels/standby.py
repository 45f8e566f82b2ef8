"""Runs single prediction steps in quick succession. Between steps, helper threads spin instead of sleeping.

Step numbers keep increasing, so no counter is ever reset. A helper that comes late finds every task of its
step claimed, and does nothing.
"""

import numpy as np

from ranvier.backends.cpu.kernels import machine
from ranvier.backends.cpu.kernels.frames import DONE, Span, dtype_of
from ranvier.backends.cpu.kernels.team import SPACING, SPINS_BEFORE_YIELDING, Burst
from ranvier.system.jit import compiled, inlined

# The words of the shared state. The last three are addresses: of two `Span`s, and of a flag.
BEGUN, ROWS, AWAKE, INPUTS, OUTPUTS, NON_FINITE = 0, 1, SPACING, SPACING + 1, SPACING + 2, SPACING + 3
STATE_WORDS = 2 * SPACING
PATIENCE = 2000  # spins, which is about a millisecond
BURST, SPAN = dtype_of(Burst), dtype_of(Span)


@compiled
def lead(outputs: np.ndarray, inputs: np.ndarray, state: np.ndarray, call: np.ndarray) -> bool:
    """Predict these rows, and say whether they and their outputs are finite."""
    _point(state[INPUTS], inputs)
    _point(state[OUTPUTS], outputs)
    non_finite = machine.array_at(state[NON_FINITE], 1, np.uint8)
    non_finite[0], state[ROWS] = 0, len(inputs)
    done = _take_part(call, machine.atomic_add(state, BEGUN, 1), len(inputs))
    assert done, "only features and host stages can fail"
    return not non_finite[0]


@compiled
def follow(state: np.ndarray, call: np.ndarray) -> None:
    """Help with each step that begins, until none has begun for a while."""
    seen, spins, burst = np.int64(0), np.int64(0), machine.array_at(call[2], 1, BURST)[0]
    while spins < PATIENCE:
        spins, begun = spins + 1, machine.atomic_read(state, BEGUN)
        if begun > seen:
            _take_part(call, begun - 1, state[ROWS])
            seen, spins = begun, np.int64(0)
        elif spins > SPINS_BEFORE_YIELDING:
            machine.call(burst.yield_function, (spins,))
        else:
            machine.pause()
    machine.atomic_add(state, AWAKE, -1)


@inlined
def _point(address: int, array: np.ndarray) -> None:
    span = machine.array_at(address, 1, SPAN)[0]
    span.address, span.size = machine.address_of(array, 0), array.size


@inlined
def _take_part(c: np.ndarray, step: int, rows: int) -> bool:
    """Work on one step, and return whether it succeeded.

    `c` holds the address of `team.take_part` and then its arguments, which include this thread's own `Burst`.
    """
    burst = machine.array_at(c[2], 1, BURST)[0]
    burst.earlier_steps, burst.samples = step, rows
    return machine.call(c[0], (c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8], c[9])) == DONE
