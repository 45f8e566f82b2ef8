"""Dropout's noise is a hash. It must pass for independent uniform numbers along everything that it hashes."""

import numpy as np
import pytest
from msgspec.structs import replace
from scipy import stats

from ranvier.backends.reference.executor import noise
from ranvier.plan.operations import Noise
from ranvier.recipe import Dense, DenseInput, Dropout
from tests.backends.cases import network, plan_of

AXES = ["seeds", "layers", "steps", "rows", "columns"]
RARE = 1e-4


@pytest.fixture(scope="module")
def numbers():
    recipe = network(DenseInput(features=1), *[Dropout()] * 4, Dense(units=1))
    plans = [plan_of(replace(recipe, seed=seed)) for seed in range(4)]
    keys = [[op.key for op in plan.operations if isinstance(op, Noise)] for plan in plans]
    return np.array([[[noise(key, step, 64, 64) for step in range(1, 9)] for key in own] for own in keys])


def test_is_uniform_and_exact_in_float32(numbers):
    assert numbers.min() >= 0 and numbers.max() < 1
    assert (numbers.astype(np.float32) == numbers).all()
    assert stats.kstest(numbers.ravel(), "uniform").pvalue > RARE


@pytest.mark.parametrize("distance", [1, 2, 3])
@pytest.mark.parametrize("axis", AXES)
def test_neighbours_are_independent(numbers, axis, distance):
    bins = np.moveaxis((numbers * 16).astype(int), AXES.index(axis), 0)
    pairs = 16 * bins[:-distance] + bins[distance:]
    assert stats.chisquare(np.bincount(pairs.ravel(), minlength=256)).pvalue > RARE


@pytest.mark.parametrize("axis", ["rows", "columns"])
def test_the_number_dropped_is_binomial(numbers, axis):
    dropped = (numbers < 0.3).sum(axis=AXES.index(axis))
    assert dropped.mean() == pytest.approx(64 * 0.3, rel=0.01)
    assert dropped.var() == pytest.approx(64 * 0.3 * 0.7, rel=0.06)


def test_no_mask_comes_again_in_another_step_layer_or_seed(numbers):
    rows = numbers.reshape(-1, 64)
    assert len(np.unique(rows, axis=0)) == len(rows)
