import pytest

from ranvier.backends.engine import Hardware
from tests.backends.cases import CASES, assert_matches_reference


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("partials", "seed"), [(1, 0), (2, 1), (5, 2)])
def test_agrees_with_the_reference(name, partials, seed):
    assert_matches_reference(CASES[name], Hardware("cpu", threads=2, partials=partials), seed)
