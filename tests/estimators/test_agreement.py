"""From one seed, a fit follows scikit-learn's."""

import inspect

import numpy as np
import pytest
from scipy import sparse
from sklearn import neural_network

import ranvier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(530, 11)) * (RNG.random((530, 11)) < 0.6)
SIGNALS = np.tanh(X @ RNG.normal(size=(11, 3))) + 0.3 * RNG.normal(size=(530, 3))
WEIGHTS = RNG.integers(0, 4, 530) * 0.7
TASKS = {
    "binary": ("MLPClassifier", np.where(SIGNALS[:, 0] > 0.4, "yes", "no"), {}),
    "multiclass": ("MLPClassifier", np.array([7, -2, 30])[SIGNALS.argmax(axis=1)], {}),
    "multilabel": ("MLPClassifier", (SIGNALS > 0).astype(int), {}),
    "regression": ("MLPRegressor", SIGNALS[:, 0], {}),
    "multioutput": ("MLPRegressor", SIGNALS, {}),
    "poisson": ("MLPRegressor", RNG.poisson(np.exp(SIGNALS[:, :2])), {"loss": "poisson"}),
}
COMMON = {"hidden_layer_sizes": (17, 9), "batch_size": 64, "max_iter": 12, "learning_rate_init": 0.005}


def pair(task, **arguments):
    """Ours, theirs and the targets."""
    name, y, own = TASKS[task]
    arguments = COMMON | own | {"random_state": 1} | arguments
    return getattr(ranvier, name)(**arguments), getattr(neural_network, name)(**arguments), y


def assert_alike(ours, theirs):
    np.testing.assert_allclose(ours.loss_curve_, theirs.loss_curve_, rtol=1e-3)
    for mine, other in zip(ours.coefs_ + ours.intercepts_, theirs.coefs_ + theirs.intercepts_, strict=True):
        np.testing.assert_allclose(mine, other, atol=2e-3)
        assert mine.dtype == other.dtype
    for name in (name for name in vars(theirs) if name.endswith("_")):
        mine, other = getattr(ours, name), getattr(theirs, name)
        if isinstance(other, float) or (name == "validation_scores_" and other):
            assert mine == pytest.approx(other, rel=1e-3), name
        elif name not in ("coefs_", "intercepts_", "loss_curve_"):
            np.testing.assert_array_equal(mine, other, err_msg=name)
    for method in ("predict_proba", "predict_log_proba") if hasattr(theirs, "classes_") else ("predict",):
        np.testing.assert_allclose(
            getattr(ours, method)(X), getattr(theirs, method)(X), atol=5e-3, strict=True
        )
    if hasattr(theirs, "classes_"):
        assert (ours.predict(X) == theirs.predict(X)).mean() > 0.995


@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
def test_every_argument_has_its_default_and_its_place(name):
    ours, theirs = (inspect.signature(getattr(each, name)).parameters for each in (ranvier, neural_network))
    for place, (key, wanted) in enumerate(theirs.items()):
        assert (ours[key].default, ours[key].kind) == (wanted.default, wanted.kind)
        assert wanted.kind == wanted.KEYWORD_ONLY or list(ours)[place] == key


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("solver", ["sgd", "adam"])
@pytest.mark.parametrize("task", TASKS)
def test_loss_curves(task, solver, weights):
    ours, theirs, y = pair(task, solver=solver, shuffle=False)
    assert_alike(ours.fit(X, y, weights), theirs.fit(X, y, weights))


@pytest.mark.parametrize("task", ["multiclass", "regression"])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"activation": "logistic"},
        {"activation": "tanh", "hidden_layer_sizes": 5},
        {"activation": "identity"},
        {"hidden_layer_sizes": ()},
        {"alpha": 0},
        {"alpha": 10, "activation": "tanh"},
        {"alpha": 1, "solver": "sgd", "learning_rate_init": 0.05, "batch_size": 8, "activation": "tanh"},
        {"batch_size": "auto"},
        {"batch_size": 530},
        {"beta_1": 0.5, "beta_2": 0.9, "epsilon": 0.01},
        {"solver": "sgd", "momentum": 0},
        {"solver": "sgd", "momentum": 1, "max_iter": 3},
        {"solver": "sgd", "nesterovs_momentum": False},
        {"solver": "sgd", "learning_rate": "invscaling", "power_t": 0.2},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.02, "n_iter_no_change": 1, "max_iter": 99},
        {"learning_rate": "adaptive", "tol": 0.05, "n_iter_no_change": 2, "max_iter": 99},
        {"early_stopping": True, "validation_fraction": 0.3, "n_iter_no_change": 2, "tol": 0.01},
    ],
    ids=str,
)
def test_arguments_mean_the_same(task, arguments):
    ours, theirs, y = pair(task, **arguments)
    assert_alike(ours.fit(X, y), theirs.fit(X, y))


@pytest.mark.parametrize(
    "arguments",
    [
        {"tol": 0.01, "n_iter_no_change": 3},
        {"alpha": 30, "n_iter_no_change": np.inf, "max_iter": 37},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.01, "n_iter_no_change": 4},
        {"solver": "sgd", "learning_rate": "invscaling", "power_t": 0.2},
    ],
    ids=str,
)
def test_epochs_of_one_batch_stop_and_slow_down_on_time(arguments):
    common = {"batch_size": len(X), "max_iter": 99, "activation": "tanh", "warm_start": True}
    ours, theirs, y = pair("multiclass", **common | arguments)
    for _ in range(2):
        assert_alike(ours.fit(X, y), theirs.fit(X, y))


@pytest.mark.parametrize("task", TASKS)
def test_early_stopping_with_weights_and_a_warm_start(task):
    ours, theirs, y = pair(task, early_stopping=True, warm_start=True, n_iter_no_change=2, activation="tanh")
    for _ in range(2):
        assert_alike(ours.fit(X, y, WEIGHTS), theirs.fit(X, y, WEIGHTS))


def test_a_warm_start_that_gains_nothing_still_learns_its_data():
    ours, theirs, y = pair("regression", early_stopping=True, warm_start=True)
    first = ours.fit(X, y).predict(X)
    assert_alike(ours.fit(X, y[::-1]), theirs.fit(X, y).fit(X, y[::-1]))
    assert np.abs(ours.predict(X) - first).mean() > 0.1


@pytest.mark.parametrize("solver", ["sgd", "adam"])
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel", "multioutput"])
def test_partial_fit(task, solver):
    ours, theirs, y = pair(task, solver=solver, learning_rate="invscaling", power_t=0.1)
    classes = {"multioutput": {}, "multilabel": {"classes": [0, 1, 2]}}.get(task, {"classes": np.unique(y)})
    for rows in np.array_split(np.arange(len(X)), 4):
        for each in (ours, theirs):
            each.partial_fit(X[rows], y[rows], **classes)
    assert_alike(ours, theirs)


def test_weights_that_the_user_sets_are_used():
    ours, theirs, y = pair("multiclass", max_iter=2)
    for each in (ours, theirs):
        each.fit(X, y).predict(X)
        each.coefs_[0][:5] = 0.1
        each.intercepts_[1] = np.ones(9)
    assert_alike(ours, theirs)
    assert_alike(ours.partial_fit(X, y), theirs.partial_fit(X, y))


@pytest.mark.parametrize("solver", ["sgd", "adam"])
@pytest.mark.parametrize("matrix", [sparse.csr_array, sparse.csc_matrix])
def test_sparse_input_with_dense_updates(matrix, solver):
    ours, theirs, y = pair("multiclass", solver=solver, batch_size=3, max_iter=2, activation="tanh")
    ours.set_params(sparse_updates="dense")
    assert_alike(ours.fit(matrix(X), y), theirs.fit(matrix(X), y))


def test_float32_stays_float32():
    ours, theirs, y = pair("regression")
    single = X.astype(np.float32)
    assert_alike(ours.fit(single, y), theirs.fit(single, y))
    assert ours.predict(single).dtype == np.float32


@pytest.mark.parametrize("matrix", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("task", [task for task in TASKS if task != "multioutput"])
def test_lbfgs_takes_the_same_first_steps(task, matrix, monkeypatch):
    monkeypatch.setattr("ranvier.estimators.lbfgs.BATCH_SIZE", 100)
    ours, theirs, y = pair(task, solver="lbfgs", alpha=2, max_iter=6, activation="tanh")
    weights = np.where(np.arange(len(X)) < 100, 0, WEIGHTS)  # a whole batch weighs nothing
    for each in (ours, theirs):
        each.fit(matrix(X), y, weights)
    assert (ours.n_iter_, ours.loss_) == (theirs.n_iter_, pytest.approx(theirs.loss_, rel=1e-4))
    np.testing.assert_allclose(ours.coefs_[0], theirs.coefs_[0], atol=1e-3)
    assert not hasattr(ours, "partial_fit")


@pytest.mark.parametrize("task", ["multiclass", "multioutput"])
def test_lbfgs_converges_to_as_good_a_fit(task):
    ours, theirs, y = pair(task, solver="lbfgs", alpha=5, max_iter=2000, hidden_layer_sizes=())
    assert ours.fit(X, y).score(X, y) == pytest.approx(theirs.fit(X, y).score(X, y), abs=0.005)
