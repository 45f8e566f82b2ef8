"""Softmax as one compiled call. NumPy's five calls take longer than a small network does for one row."""

import numpy as np

from ranvier.system.jit import compiled, inlined

_LEAST = np.float32(-87)  # exp of less would be a denormal number
_LOG2_E, _LOG_2, _LOG_2_REST = np.float32(1.44269504), np.float32(0.693359375), np.float32(-2.12194440e-4)
_TAYLOR = tuple(np.float32(1 / factorial) for factorial in (720, 120, 24, 6, 2, 1, 1))


def softmax(logits: np.ndarray) -> np.ndarray:
    """The softmax of each row of finite float32 numbers."""
    shares = np.empty(logits.shape, np.float32)
    _write_softmax(shares, logits)
    return shares


@compiled
def _write_softmax(shares: np.ndarray, logits: np.ndarray) -> None:
    rows, columns = logits.shape
    for row in range(rows):
        peak = logits[row, 0]
        for column in range(columns):
            peak = max(peak, logits[row, column])
        for column in range(columns):
            shares[row, column] = logits[row, column] - peak
    flat = shares.reshape(shares.size)
    for at in range(len(flat)):  # over all rows at once, so that short ones vectorise too
        flat[at] = _exp(flat[at])
    for row in range(rows):
        total = 0.0
        for column in range(columns):
            total += shares[row, column]
        for column in range(columns):
            shares[row, column] /= np.float32(total)


@inlined
def _exp(x: np.float32) -> np.float32:
    """exp(x) for x <= 0, computed as 2**n * exp(rest)."""
    n = np.floor(np.maximum(x, _LEAST) * _LOG2_E + np.float32(0.5))
    rest, series = x - n * _LOG_2 - n * _LOG_2_REST, np.float32(1 / 5040)
    for term in _TAYLOR:
        series = series * rest + term
    power = np.int32((np.int32(n) + 127) << 23).view(np.float32)
    return np.float32(series * power if x > _LEAST else 0)
