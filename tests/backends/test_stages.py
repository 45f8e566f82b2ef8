"""Norms and host stages on the CPU."""

import pytest

from ranvier.backends.engine import Hardware
from ranvier.plan.operations import HostStage
from tests.backends import stages
from tests.backends.cases import CASES


@pytest.mark.parametrize("rewrite", [stages.with_norms, stages.with_host_stages])
@pytest.mark.parametrize("name", stages.NETWORKS)
def test_agrees_with_the_reference_on_any_threads(name, rewrite):
    state = stages.assert_runs_as_the_reference(CASES[name], rewrite, Hardware("cpu", threads=3, partials=4))
    alone = stages.final_state(CASES[name], rewrite, Hardware("cpu", threads=1, partials=4))
    assert all(state[name].tobytes() == alone[name].tobytes() for name in state)


def test_an_exception_in_a_stage_reaches_the_caller():
    failing = HostStage("failing", lambda settings, arrays: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        stages.final_state(
            CASES["wide"], lambda plan: stages.before_updates(plan, failing), Hardware(threads=2)
        )
