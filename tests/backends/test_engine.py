"""The engine's guards. Kernels check no bounds, so nothing of the wrong shape or type may reach them."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from ranvier.backends.engine import MAX_THREADS, Hardware, Learner, Predictor
from ranvier.errors import InputError
from tests.backends.cases import CASES, assert_same_bytes, plan_of, random_samples

CPU = Hardware("cpu", threads=1, partials=1)
ROWS = 10


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def sparse_with(field, spoil):
    return lambda rows: replace(rows, **{field: spoil(getattr(rows, field))})


BAD_INPUTS = {
    "float64": ("softmax", lambda x: x.astype(np.float64), "dense inputs.*float64"),
    "big-endian": ("softmax", lambda x: x.astype(">f4"), "dense inputs"),
    "narrow": ("softmax", lambda x: x[:, 1:].copy(), r"\(10, 20\), not float32 \(10, 19\)"),
    "by-columns": ("softmax", np.asfortranarray, "contiguous"),
    "misaligned": ("softmax", misaligned, "dense inputs"),
    "list": ("softmax", np.ndarray.tolist, "as an array, not list"),
    "short-records": ("chess", lambda x: x[:, 1:].copy(), "records"),
    "dense-for-sparse": ("sparse-adam", lambda _: np.zeros((ROWS, 700), np.float32), "sparse rows of 700"),
    "more-features": ("sparse-adam", sparse_with("features", lambda n: n + 1), "sparse rows of 700"),
    "int32-starts": ("sparse-adam", sparse_with("starts", np.int32), "row starts"),
    "int64-indices": ("sparse-adam", sparse_with("indices", np.int64), "feature indices"),
    "few-indices": ("sparse-adam", sparse_with("indices", lambda x: x[1:]), "feature indices"),
    "few-values": ("sparse-adam", sparse_with("values", lambda x: x[1:]), "feature values"),
}


@pytest.fixture
def learner_and_samples():
    """Makes them for a case, and checks afterwards that nothing was learnt."""
    made = []

    def make(name):
        learner = Learner(plan_of(CASES[name]), 0, CPU)
        made.append((learner, learner.state()))
        return learner, random_samples(CASES[name], ROWS, seed=1)

    yield make
    for learner, state in made:
        with closing(learner):
            assert_same_bytes((np.empty(0), state), (np.empty(0), learner.state()))


@pytest.mark.parametrize(("name", "spoil", "message"), BAD_INPUTS.values(), ids=BAD_INPUTS)
def test_bad_inputs(learner_and_samples, name, spoil, message):
    learner, samples = learner_and_samples(name)
    samples = replace(samples, inputs=spoil(samples.inputs))
    with pytest.raises(InputError, match=message):
        learner.train(samples, np.arange(ROWS), np.zeros(1), 1)
    predictor = Predictor(plan_of(CASES[name], training=False), learner.weights(), CPU)
    with closing(predictor), pytest.raises(InputError, match=message):
        predictor.outputs(samples)


@pytest.mark.parametrize("name", ["softmax", "multilabel", "chess"])
@pytest.mark.parametrize(
    ("field", "spoil"),
    [
        ("targets", lambda y: None),
        ("targets", lambda y: y[1:]),
        ("targets", lambda y: y[:, 1:].copy()),
        ("targets", lambda y: y[:, 0].copy()),
        ("targets", np.float64),
        ("weights", lambda w: w[1:]),
        ("weights", np.float64),
    ],
)
def test_bad_targets_and_weights(learner_and_samples, name, field, spoil):
    learner, samples = learner_and_samples(name)
    samples = replace(samples, **{field: spoil(getattr(samples, field))})
    with pytest.raises(InputError, match=field):
        learner.train(samples, np.arange(ROWS), np.zeros(1), 1)


@pytest.mark.parametrize("order", [[], [0, -1], [0, ROWS]])
def test_an_order_outside_the_samples(learner_and_samples, order):
    learner, samples = learner_and_samples("softmax")
    with pytest.raises(ValueError, match="rows 0 to 9"):
        learner.train(samples, np.array(order), np.zeros(1), 1)


@pytest.mark.parametrize(
    "key", ["layer1.bias", "layer0.weights.mean", "layer0.weights.seen", "layer0.weights.clock", "steps"]
)
def test_a_state_that_does_not_fit_is_refused_whole(learner_and_samples, key):
    learner, _ = learner_and_samples("sparse-adam")
    state = {name: tensor + 1 for name, tensor in learner.state().items()}
    with pytest.raises(InputError, match=f"{key} has the shape"):
        learner.set_state(state | {key: state[key][1:]})
    del state[key]
    with pytest.raises(InputError, match=f"{key} is missing"):
        learner.set_state(state)


def test_weights_that_do_not_fit(learner_and_samples):
    learner, _ = learner_and_samples("softmax")
    weights = learner.weights() | {"layer1.weights": np.zeros((10, 30), np.float32)}
    with pytest.raises(InputError, match=r"layer1.weights .* \(10, 30\).* \(30, 10\)"):
        learner.set_weights(weights)
    with pytest.raises(InputError, match=r"layer1\.weights"):
        Predictor(plan_of(CASES["softmax"], training=False), weights, CPU)


@pytest.mark.parametrize(
    ("field", "value"), [("device", "tpu"), ("threads", 0), ("threads", MAX_THREADS + 1), ("partials", 0)]
)
def test_bad_hardware(field, value):
    with pytest.raises(InputError, match=f"{field}.*{value}"):
        Hardware(**{field: value})
