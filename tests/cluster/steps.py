"""Checks on every rank: a few steps of each network and method, against the float64 reference."""

from contextlib import closing
from functools import partial
from unittest import mock

import numpy as np

from ranvier.backends.engine import Hardware, Learner
from ranvier.cluster import rewrite
from ranvier.cluster.exchanges import share_of
from ranvier.cluster.ranks import world
from ranvier.cluster.setup import choose_strategy, share_machine
from ranvier.recipe import Dense, text
from tests.backends.cases import CASES, assert_close, plan_of, predicted, random_samples
from tests.backends.quantized import QUANTIZED
from tests.methods.table import COMBINED, METHODS, around

NETWORKS = CASES | QUANTIZED | METHODS | COMBINED
NETWORKS["self-adjusting-and-dense"] = around(*METHODS["self-adjusting"].layers[:1], Dense(units=20))
# Every layer of these is too narrow to split, or has Python read its weights.
WHOLE = {
    "shared-without-buckets",
    "linear",
    "sparse-linear",
    "clamp",
    "sampled-labels",
    "self-adjusting",
    "an-optimizer-a-layer",
    "random-signs",
    "dense-full",
    "dense-rank-past-the-length",
}
WHOLE |= {name for name in NETWORKS if name.endswith(("confidence", "transform", "per-neuron", "per-input"))}
REFERENCE = Hardware("reference")
STEPS = 4


def stepped(recipe, samples, device):
    """Each step's mean loss, this rank's state and weights, and the strategy."""
    hardware, plan = share_machine(Hardware(device), world()), plan_of(recipe)
    strategy, order = (
        choose_strategy(recipe, plan, world(), hardware),
        np.random.default_rng(1).permutation(len(samples)),
    )
    with closing(strategy.learner(plan, recipe.seed, hardware)) as learner:
        totals, weights = learner.train(
            samples, order, np.arange(0, len(order), plan.batch_size) / len(order), 1
        )
        state = learner.state()
        strategy.check_replicas(learner.plan, state)
        return totals / weights, state, learner.weights(), strategy


def matches_one_process(name, mode, device="cpu", bits=32, tolerance=1e-4, **changes):
    """The last batch has one row, so every rank but one is idle. Three ranks get sample weights."""
    recipe = text.apply_changes(NETWORKS[name], {"cluster.mode": mode, "cluster.bits": bits} | changes)
    ranks, plan = world(), plan_of(recipe)
    samples = random_samples(recipe, (STEPS - 1) * plan.batch_size + 1, ranks.size)
    with mock.patch.object(rewrite, "BUCKET_FLOATS", 300):
        losses, state, weights, strategy = stepped(recipe, samples, device)
    expected_losses, expected_state, expected_weights = _alone(recipe, samples)
    assert_close(losses, expected_losses, "losses", tolerance)
    split = strategy.split_tensors(plan)
    assert bool(split & state.keys()) == (mode == "model" or bits == 8)
    for tensor, expected in expected_state.items():
        own = expected[..., share_of(expected.shape[-1], ranks)] if tensor in split else expected
        if not tensor.endswith(("basis", "factor", "gram", "projection", "of_ones")):  # free in their signs
            assert_close(
                state[tensor], own, tensor, tolerance * np.abs(expected).max() / (np.abs(own).max() or 1)
            )
    hardware = share_machine(Hardware(device), ranks)
    with closing(strategy.predictor(plan_of(recipe, training=False), weights, hardware)) as predictor:
        outputs = predictor.outputs(samples)
    assert_close(
        outputs, predicted(recipe, expected_weights, samples, REFERENCE), "predictions", 3 * tolerance
    )


def _alone(recipe, samples):
    plan, order = plan_of(recipe), np.random.default_rng(1).permutation(len(samples))
    with closing(Learner(plan, recipe.seed, REFERENCE)) as learner:
        totals, weights = learner.train(
            samples, order, np.arange(0, len(order), plan.batch_size) / len(order), 1
        )
        return totals / weights, learner.state(), learner.weights()


CHECKS = {
    f"{mode}/{name}": partial(matches_one_process, name, mode)
    for mode in ("data", "model")
    for name in NETWORKS
    if mode == "data" or name not in WHOLE
}
CHECKS["8-bits"] = partial(matches_one_process, "two-tables", "data", bits=8, tolerance=0.05)
