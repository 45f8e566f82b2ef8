"""Estimates the Elo difference of two engines from pairs of games with the same opening.

A pair gives 0 to 4 half points, and `pairs` counts these five outcomes: the pentanomial model. The interval
and the sequential test both compare likelihoods, of the best distribution with a given mean score. Unlike a
normal approximation, that stays valid when all pairs so far have had the same outcome.
"""

import math
from collections.abc import Callable, Sequence

MOST_ELO = 1200.0  # stands for a score of 0 or 1, and is one of 0.001 or 0.999
SPRT_BOUND = math.log(0.95 / 0.05)  # Wald's, for error rates of 5% each

_INTERVAL_DROP = 1.959964**2 / 2  # of the log-likelihood, at the ends of a 95% interval
_HALVINGS = 30


def mean_score(pairs: Sequence[int]) -> float:
    return sum(points * count for points, count in enumerate(pairs)) / (4 * sum(pairs))


def to_elo(score: float) -> float:
    elo = 400 * math.log10(score / (1 - score)) if 0 < score < 1 else math.copysign(math.inf, score - 0.5)
    return max(-MOST_ELO, min(elo, MOST_ELO))


def to_score(elo: float) -> float:
    return 1 / (1 + math.pow(10, -elo / 400))


def elo_interval(pairs: Sequence[int]) -> tuple[float, float]:
    def is_plausible(score: float) -> bool:
        return not 0 < score < 1 or _likelihood_drop(pairs, score) < _INTERVAL_DROP

    low, high = (to_elo(_bisect(is_plausible, mean_score(pairs), end)) for end in (0, 1))
    return low, high


def log_likelihood_ratio(pairs: Sequence[int], elo0: float, elo1: float) -> float:
    """The statistic of the generalised SPRT.

    The test accepts `elo1` above `SPRT_BOUND`, and `elo0` below `-SPRT_BOUND`.
    """
    return _likelihood_drop(pairs, to_score(elo0)) - _likelihood_drop(pairs, to_score(elo1))


def _likelihood_drop(pairs: Sequence[int], score: float) -> float:
    """How far the log-likelihood falls if the mean must be `score`.

    The best distribution then divides each outcome's share by `1 + tilt * (outcome - score)`, with the tilt
    at which the fall is largest. At the ends of the tilt's range, an outcome that was not seen gets the rest.
    """
    gaps = [(count, points / 4 - score) for points, count in enumerate(pairs) if count]
    tilt = _bisect(
        lambda tilt: sum(count * gap / (1 + tilt * gap) for count, gap in gaps) > 0,
        -1 / (1 - score),
        1 / score,
    )
    return sum(count * math.log1p(tilt * gap) for count, gap in gaps)


def _bisect(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    """Where a condition stops holding, on the way from `inside` to `outside`."""
    for _ in range(_HALVINGS):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return (inside + outside) / 2
