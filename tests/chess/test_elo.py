"""A match's statistics, against simulated matches whose true Elo is known."""

import numpy as np
import pytest
from scipy import optimize

from ranvier.chess import elo
from tests.tiers import THOROUGH

POINTS = np.arange(5) / 4
MATCHES = 3000 if THOROUGH else 200
# Of a rate of 5% over that many matches: 2.5 standard errors, and a little for counts that are whole numbers.
LEEWAY = 2.5 * (0.05 * 0.95 / MATCHES) ** 0.5 + 0.005


def chances(true_elo, shape):
    """Of a pair's five outcomes: the shape, tilted until its mean score is the Elo's."""

    def tilt(by):
        return (weights := shape * np.exp(by * POINTS)) / weights.sum()

    return tilt(optimize.brentq(lambda by: tilt(by) @ POINTS - 1 / (1 + 10 ** (-true_elo / 400)), -50, 50))


@pytest.mark.parametrize(
    ("true_elo", "shape", "pairs"),
    [(0, [1, 4, 6, 4, 1], 200), (-150, [3, 2, 5, 2, 3], 50), (20, [1, 9, 80, 9, 1], 200)],
)
def test_the_interval_covers_the_truth_95_times_in_100(true_elo, shape, pairs):
    matches = np.random.default_rng(0).multinomial(pairs, chances(true_elo, shape), MATCHES).tolist()
    covered = [low < true_elo < high for low, high in map(elo.elo_interval, matches)]
    assert np.mean(covered) == pytest.approx(0.95, abs=LEEWAY)


@pytest.mark.parametrize("true_elo", [0, 50])
def test_the_sprt_errs_5_times_in_100(true_elo):
    generator, shares, errors = np.random.default_rng(1), chances(true_elo, [1, 4, 8, 4, 1]), []
    for _ in range(MATCHES):
        pairs, ratio = [0] * 5, 0
        outcomes = iter(generator.choice(5, 2000, p=shares))
        while abs(ratio) < elo.SPRT_BOUND:
            pairs[next(outcomes)] += 1
            ratio = elo.log_likelihood_ratio(pairs, 0, 50)
        errors.append((ratio > 0) != (true_elo > 0))
    assert np.mean(errors) == pytest.approx(0.05, abs=LEEWAY)


def test_many_games_agree_with_the_normal_approximation():
    pairs = [500, 4000, 9000, 4300, 560]
    mean = np.average(POINTS, weights=pairs)
    variance = np.average((POINTS - mean) ** 2, weights=pairs) / sum(pairs)
    scores = mean + np.array([-1.96, 1.96]) * np.sqrt(variance)
    assert elo.elo_interval(pairs) == pytest.approx(400 * np.log10(scores / (1 - scores)), abs=0.01)
    low, high = 0.5, 1 / (1 + 10 ** (-5 / 400))
    expected = (high - low) * (2 * mean - low - high) / (2 * variance)
    assert elo.log_likelihood_ratio(pairs, 0, 5) == pytest.approx(expected, rel=0.01)


def test_pairs_that_all_end_alike_leave_room_for_doubt():
    assert [elo.elo_interval([0, 0, n, 0, 0])[1] for n in (1, 100)] == pytest.approx([440.9, 6.6], abs=0.5)
    assert elo.elo_interval([0, 0, 0, 0, 10]) == pytest.approx((269.7, elo.MOST_ELO), abs=0.5)
    assert elo.elo_interval([10, 0, 0, 0, 0]) == pytest.approx((-elo.MOST_ELO, -269.7), abs=0.5)
