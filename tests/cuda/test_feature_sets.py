"""Each feature set's CUDA source against its compiled function."""

import pytest

from ranvier.recipe import HalfKAv2Hm, HalfKP, ScoreResult
from tests.backends.cases import assert_matches_reference, sparse_network
from tests.chess.test_features import TEN_BUCKETS, UNMIRRORED


@pytest.mark.parametrize(
    "input", [TEN_BUCKETS, UNMIRRORED, HalfKP(), HalfKAv2Hm()], ids=lambda input: type(input).__name__
)
def test_a_factorised_table_trains_as_in_the_reference(input, cuda):
    assert_matches_reference(sparse_network(input, 4, factorize=True, loss=ScoreResult()), cuda, steps=2)
