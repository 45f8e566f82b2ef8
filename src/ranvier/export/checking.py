"""What integer exports share: rounding that never clamps, and the comparison with the float network."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ranvier.errors import InputError

# Self-play positions in bulletformat, for an export that is given no data.
PROBE_POSITIONS = Path(__file__).with_name("probe_positions.bf")

# Gives the records to check an export on, and the float network's predictions for them.
Probe = Callable[[], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class ExportReport:
    """How far the exported file's evaluations lie from the model's, in the units of its predictions."""

    samples: int
    mean_difference: float
    max_difference: float

    @classmethod
    def comparing(cls, exported: np.ndarray, predicted: np.ndarray) -> "ExportReport":
        differences = np.abs(exported - predicted.astype(np.float64))
        return cls(len(differences), float(differences.mean()), float(differences.max()))


def quantised(name: str, tensor: np.ndarray, multiplier: int, dtype: type) -> np.ndarray:
    """`tensor * multiplier` in double precision, with halves rounded away from zero."""
    scaled = tensor.astype(np.float64) * multiplier
    rounded = np.trunc(scaled + np.copysign(0.5, scaled))
    check_fit(f"{name} times {multiplier}", rounded, dtype)
    return np.asarray(rounded.astype(dtype))


def check_fit(what: str, values: np.ndarray, dtype: type) -> None:
    limits: np.iinfo = np.iinfo(dtype)
    for extreme in (values.min(), values.max()):
        if not limits.min <= extreme <= limits.max:
            raise InputError(
                f"cannot export: {what} reaches {extreme:,.0f}, which does not fit {limits.dtype}; "
                "use a smaller multiplier, or train with optimizer.clip_weights"
            )
