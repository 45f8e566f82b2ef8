"""The table of training methods on a GPU: each runs as the reference does, or is refused by name."""

import pytest

from ranvier import InputError
from ranvier.backends.engine import Learner
from tests.backends.cases import assert_matches_reference, plan_of
from tests.methods.table import COMBINED, METHODS

ALL = METHODS | COMBINED
REFUSED = {
    "dense-sign-confidence": "sign-confidence",
    "dense-per-neuron": "classic natural gradient",
    "dense-transform": "the transform centered",
    "own-layer": "the layer Gain",
    "skip-own": "the rule overshoots",
    "synchronized": "workers",
}
ACCEPTED = [
    name
    for name, recipe in ALL.items()
    if not recipe.workers and all(stage.suits_gpu for stage in plan_of(recipe).host_stages)
]
# These have every operation that only the methods use.
FOR_THE_STAND_IN = ["natural-ranking", "maxout-views", "self-adjusting", "skip-right", "sparse-dropout"]


@pytest.mark.parametrize("name", ACCEPTED)
def test_agrees_with_the_reference(name, cuda, has_gpu):
    if not has_gpu and name not in FOR_THE_STAND_IN:
        pytest.skip("needs an NVIDIA GPU")
    assert_matches_reference(ALL[name], cuda, seed=1, steps=4)


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_by_name(name, cuda):
    with pytest.raises(InputError, match=REFUSED[name]):
        Learner(plan_of(ALL[name]), 0, cuda)
