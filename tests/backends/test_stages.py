"""Norms and host stages on the CPU."""

from contextlib import closing
from dataclasses import replace

import pytest

from ranvier.backends.engine import Hardware, Learner, Predictor
from ranvier.plan.operations import HostStage
from tests.backends import stages
from tests.backends.cases import CASES, assert_close, plan_of, random_samples


@pytest.mark.parametrize("rewrite", [stages.with_norms, stages.with_host_stages])
@pytest.mark.parametrize("name", stages.NETWORKS)
def test_agrees_with_the_reference_on_any_threads(name, rewrite):
    state = stages.assert_runs_as_the_reference(CASES[name], rewrite, Hardware("cpu", threads=3, partials=4))
    alone = stages.final_state(CASES[name], rewrite, Hardware("cpu", threads=1, partials=4))
    assert all(state[name].tobytes() == alone[name].tobytes() for name in state)


def test_a_prediction_runs_its_stages_though_it_has_no_settings():
    recipe, seen = CASES["wide"], []
    plan, weights = (
        plan_of(recipe, training=False),
        Learner(plan_of(recipe), 0, Hardware("reference")).weights(),
    )
    looking = HostStage(
        "looking", lambda _, arrays: seen.append(arrays[plan.outputs].copy()), (plan.outputs,)
    )
    looked = replace(plan, operations=(*plan.operations, looking))
    with closing(Predictor(looked, weights, Hardware())) as predictor:
        outputs = predictor.outputs(random_samples(recipe, 3, seed=1))
    assert_close(*seen, outputs, "outputs")


def test_an_exception_in_a_stage_reaches_the_caller():
    failing = HostStage("failing", lambda settings, arrays: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        stages.final_state(
            CASES["wide"], lambda plan: stages.before_updates(plan, failing), Hardware(threads=2)
        )
