"""The CUDA backend against the reference, and against itself."""

import dataclasses
import random
from contextlib import closing

import msgspec
import numpy as np
import pytest

from ranvier.backends.cuda import executor, sparse
from ranvier.backends.engine import Hardware, Learner, Predictor
from ranvier.plan import operations as ops
from ranvier.plan.operands import Value
from ranvier.plan.rules import PRIMITIVES, Rule
from ranvier.plan.samples import Samples, SparseRows
from ranvier.recipe import Chess768, MirroredHalfKP, SoftmaxCrossEntropy, SparseInput
from tests.backends import stages
from tests.backends.cases import (
    CASES,
    ENSEMBLES,
    OPTIMIZERS,
    assert_close,
    assert_matches_reference,
    assert_same_bytes,
    dense_network,
    plan_of,
    predicted,
    random_samples,
    sparse_network,
    trained,
)
from tests.backends.graphs import random_network
from tests.cuda.selection import FOR_THE_STAND_IN, NETWORKS, slow

REFERENCE = Hardware("reference")


def seven_batches(recipe):
    return random_samples(recipe, 6 * recipe.batch_size + (recipe.batch_size + 1) // 2, seed=1)


def run(recipe, samples, hardware, steps, state=None):
    """Some steps of one pass in the samples' own order, a call for each."""
    size, order = recipe.batch_size, np.arange(len(samples))
    with closing(Learner(plan_of(recipe), 9 if state else 0, hardware)) as learner:
        if state:
            learner.set_state(state)
        losses = [
            learner.train(samples, order[step * size : (step + 1) * size], np.array([step / 7]), 1)[0]
            for step in steps
        ]
        return np.concatenate(losses), learner.state()


def assert_same_run(actual, expected, tolerance=1e-4):
    assert_close(actual[0], expected[0], "losses", tolerance)
    for name, tensor in expected[1].items():
        assert_close(actual[1][name], tensor, name, tolerance)


@pytest.mark.parametrize("name", [*FOR_THE_STAND_IN, *slow(*sorted({*NETWORKS} - {*FOR_THE_STAND_IN}))])
def test_agrees_with_the_reference(name, cuda, thorough):
    for seed in (0, 1) if name in CASES else (1,):
        assert_matches_reference(NETWORKS[name], cuda, seed, steps=4 if thorough else 2)


@pytest.mark.parametrize("name", ["folds", *slow("dropout", "sparse", "tied")])
def test_ensembles_agree_with_the_reference(name, cuda):
    assert_matches_reference(ENSEMBLES[name], cuda, seed=1, steps=2)


def test_random_graphs_agree_with_the_reference(cuda, thorough):
    for seed in range(15 if thorough else 2):
        assert_matches_reference(random_network(random.Random(seed).choice), cuda, seed, steps=3)


@pytest.mark.parametrize("name", ["word-ranking", *slow("narrow-layers")])
def test_norms(name, cuda):
    stages.assert_runs_as_the_reference(CASES[name], stages.with_norms, cuda)


@pytest.mark.parametrize("name", ["two-tables", *slow("narrow-layers", "sparse-adamw-dense", "word-ranking")])
def test_host_stages(name, cuda):
    stages.assert_runs_as_the_reference(CASES[name], stages.with_host_stages, cuda)


def by_batch_size(size):
    return {
        "dense": dense_network(40, 70, 20, 3, loss=SoftmaxCrossEntropy(), batch_size=size),
        "sparse": sparse_network(SparseInput(features=700), 40, 5, batch_size=size),
        "chess": sparse_network(Chess768(), 64, optimizer=OPTIMIZERS["adam"], batch_size=size),
        "halfkp": sparse_network(MirroredHalfKP(), 36, 1, factorize=True, batch_size=size),
    }


@pytest.mark.parametrize("name", ["dense", "sparse", *slow("chess", "halfkp")])
def test_batches_of_one(name, cuda):
    assert_matches_reference(by_batch_size(1)[name], cuda, seed=1)


@pytest.mark.parametrize("name", by_batch_size(1))
def test_batches_of_65537(name, gpu):
    recipe = by_batch_size(65537)[name]
    assert_matches_reference(recipe, gpu, seed=1, steps=2)
    samples = random_samples(recipe, 2 * 65537 + 9)
    assert_same_bytes(trained(recipe, samples, gpu), trained(recipe, samples, gpu, steps_per_call=1))


def test_a_narrow_layer_on_a_batch_so_large_that_threads_take_several_rows(cuda):
    assert_matches_reference(dense_network(128, 3, batch_size=8195), cuda, steps=2)


@pytest.mark.parametrize("name", ["sparse-small-table", "chess", *slow("halfkp-factorized")])
def test_many_chunks_and_pieces(name, cuda, monkeypatch):
    monkeypatch.setattr(sparse, "CHUNK_LINES", 5)
    monkeypatch.setattr(sparse, "LEAST_PIECE", 3)
    monkeypatch.setattr(sparse, "MOST_PIECE", 4)
    assert_matches_reference(CASES[name], cuda, seed=1, steps=3)


@pytest.mark.parametrize(
    "name", ["dropout", "sparse-adamw-clipped", *slow("sparse-small-table", "halfkp-factorized")]
)
def test_calls_and_restarts_change_no_byte(name, cuda, monkeypatch):
    recipe, samples = CASES[name], seven_batches(CASES[name])
    whole = trained(recipe, samples, cuda, steps_per_call=7)
    assert_same_bytes(whole, trained(recipe, samples, cuda, steps_per_call=1))
    monkeypatch.setattr(executor, "SLICE_ROWS", 2 * recipe.batch_size)
    assert_same_bytes(whole, trained(recipe, samples, cuda, steps_per_call=7))

    early_losses, state = run(recipe, samples, cuda, range(3))
    late_losses, state = run(recipe, samples, cuda, range(3, 7), state)
    assert_same_bytes(run(recipe, samples, cuda, range(7)), (np.append(early_losses, late_losses), state))


@pytest.mark.parametrize("name", ["sparse-adamw-clipped", *slow("halfkp-factorized")])
def test_state_moves_between_the_cpu_and_the_gpu(name, cuda):
    recipe, samples = CASES[name], seven_batches(CASES[name])
    for first, second in [(cuda, Hardware("cpu")), (Hardware("cpu"), cuda)]:
        _, state = run(recipe, samples, first, range(3))
        assert_same_run(*(run(recipe, samples, hardware, range(3, 7), state) for hardware in (second, first)))


@pytest.mark.parametrize("optimizer", ["adamw-clipped", *slow("adamw-dense")])
@pytest.mark.parametrize(
    "longest_in_each_batch",
    [[0, 1, 20, 2, 400], [9, 0, 0, 9]],
    ids=["outgrowing-the-buffers", "empty-between"],
)
def test_sparse_rows_of_any_length(longest_in_each_batch, optimizer, cuda):
    recipe = sparse_network(SparseInput(features=90), 35, optimizer=OPTIMIZERS[optimizer], batch_size=20)
    rng = np.random.default_rng(0)
    starts = np.cumsum([0, *rng.integers(0, np.repeat(longest_in_each_batch, 20) + 1)])
    indices, values = rng.integers(0, 90, starts[-1], np.int32), rng.normal(0, 0.3, starts[-1])
    rows = SparseRows(starts, indices, values.astype(np.float32), 90)
    samples = Samples(rows, rng.random((len(rows), 1), np.float32))
    steps = range(len(longest_in_each_batch))
    stepwise = run(recipe, samples, cuda, steps)
    assert_same_run(stepwise, run(recipe, samples, REFERENCE, steps))
    assert_same_bytes(stepwise, run(recipe, samples, cuda, steps))


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 5e-3), ("bf16", 3e-2)])
def test_lower_precisions_stay_close(precision, tolerance, cuda, has_gpu):
    exact = dense_network(256, 256, 130, 64, batch_size=128)
    recipe, samples = msgspec.structs.replace(exact, precision=precision), seven_batches(exact)
    result = run(recipe, samples, cuda, range(7))
    assert_same_run(result, run(recipe, samples, REFERENCE, range(7)), tolerance)
    if has_gpu or precision == "bf16":
        assert result[0].tobytes() != run(exact, samples, cuda, range(7))[0].tobytes()


@pytest.mark.parametrize(
    "name", ["activation-relu", "softmax", *slow("activation-screlu", "dense-adamw-clipped")]
)
def test_a_nan_reaches_the_loss(name, cuda):
    recipe, samples = CASES[name], seven_batches(CASES[name])
    samples.inputs[2 * recipe.batch_size + 5] = np.nan
    losses, _ = run(recipe, samples, cuda, range(3))
    assert np.isfinite(losses[:2]).all()
    assert np.isnan(losses[2])


def test_every_primitive_of_a_rule(cuda):
    def each_primitive(x):
        y, size = 0.5 - x, np.abs(x) + 0.25
        tests = [x < y, x <= 0.25, x > y, x >= 0.25, (x > 0) & (y > 0), (x > 1) | (y > 1)]
        numbers = [-x * y / size, np.minimum(x, y), np.maximum(x, y), np.minimum(x, np.inf), np.floor(x)]
        numbers += [function(size) for function in (np.sqrt, np.exp, np.log, np.log1p, np.tanh)]
        return *numbers, *(np.where(test, 1, 0) for test in tests)

    whole = Rule(each_primitive, 1).trace
    assert {step.kind for step in whole.steps} >= PRIMITIVES
    inputs, results = Value(4), [Value(4) for _ in whole.results]
    maps = [
        ops.Map(out, Rule(lambda x, i=i: (each_primitive(x)[i],), 1), (inputs,))
        for i, out in enumerate(results)
    ]
    join = ops.Concat(Value(4 * len(maps)), tuple(ops.Piece(out, 0, 4) for out in results))
    plan = ops.Plan((ops.LoadDense(inputs, 1.0), *maps, join), (), (), inputs, join.out, batch_size=3)
    samples = Samples(np.arange(-8, 8, dtype=np.float32).reshape(4, 4) / 4)
    with closing(Predictor(plan, {}, cuda)) as predictor:
        expected = Predictor(plan, {}, REFERENCE).outputs(samples)
        np.testing.assert_allclose(predictor.outputs(samples), expected, rtol=1e-6, atol=1e-7)


def test_predicting_no_rows_and_rows_with_no_features(cuda):
    recipe = CASES["sparse-linear"]
    weights = {"layer0.weights": np.ones((50, 3), np.float32)}
    empty = SparseRows(np.zeros(3, np.int64), np.zeros(0, np.int32), None, 50)
    assert predicted(recipe, weights, Samples(empty), cuda).tolist() == [[0, 0, 0]] * 2
    nothing = dataclasses.replace(empty, starts=empty.starts[:1])
    assert predicted(recipe, weights, Samples(nothing), cuda).shape == (0, 3)
