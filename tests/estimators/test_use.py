"""What the estimators add to scikit-learn's, and how they get on with its tools, threads and processes."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_digits, load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency

import ranvier
from ranvier import MLPClassifier, MLPRegressor
from ranvier.estimators.epochs import EpochRunner
from ranvier.estimators.problem import Problem
from tests.platforms import not_under_wine

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(900, 40))
SIGNALS = X[:, :3] + 0.5 * RNG.normal(size=(900, 3))
Y = np.array(["ant", "bee", "cat"])[SIGNALS.argmax(axis=1)]
WORDS = sparse.random_array((900, 5000), density=0.001, rng=1, format="csr")
ADDED_SOLVERS = ["rmsprop", "natural", "sign-confidence"]


def classifier(**arguments):
    return MLPClassifier(**{"max_iter": 5, "random_state": 0, "learning_rate_init": 0.01} | arguments)


def assert_same_weights(first, second):
    for mine, other in zip(first.coefs_ + first.intercepts_, second.coefs_ + second.intercepts_, strict=True):
        np.testing.assert_array_equal(mine, other)


def python(code, **options):
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300, **options)


def test_importing_the_package_loads_neither_scikit_learn_nor_numba():
    python("import sys, ranvier; assert not {'sklearn', 'numba'} & set(sys.modules)")


@not_under_wine("joblib's worker processes hang under Wine 8")
def test_a_grid_search_over_a_pipeline_in_two_processes():
    frame, y = load_iris(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), classifier(max_iter=60))
    grid = {"mlpclassifier__alpha": [1e-4, 1e4]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(frame, y)
    assert search.best_params_ == {"mlpclassifier__alpha": 1e-4}
    assert search.best_score_ > 0.9
    assert list(search.best_estimator_[-1].feature_names_in_) == list(frame.columns)


def test_threads_change_no_result():
    alone = [classifier(random_state=seed, n_jobs=1, dropout=0.1).fit(X, Y) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda each: clone(each).set_params(n_jobs=2).fit(X, Y), alone))
        predictions = list(pool.map(alone[0].predict_proba, np.split(X, 9)))
    for first, second in zip(alone, together, strict=True):
        assert_same_weights(first, second)
    np.testing.assert_allclose(np.vstack(predictions), alone[0].predict_proba(X))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_trains_on_as_its_parent_does():
    python("""
import os, numpy as np, ranvier
X = np.random.default_rng(0).normal(size=(2000, 50))
mlp = ranvier.MLPRegressor(random_state=0, n_jobs=2).partial_fit(X, X[:, 0])
reader, writer = os.pipe()
child = os.fork()
result = mlp.partial_fit(X, X[:, 0]).predict(X[:1]).tobytes()
if not child:
    os.write(writer, result)
    os._exit(0)
os.close(writer)
assert os.read(reader, 8) == result
""")


@pytest.mark.parametrize("solver", ["adam", *ADDED_SOLVERS])
@pytest.mark.parametrize("inputs", [X, WORDS], ids=["dense", "sparse"])
def test_partial_fits_of_pickled_copies_make_one_fit(inputs, solver):
    stepped = classifier(solver=solver, hidden_layer_sizes=24, shuffle=False, batch_size=100)
    for rows in [slice(0, 300), slice(300, 900)] * 5:
        stepped = pickle.loads(pickle.dumps(stepped.partial_fit(inputs[rows], Y[rows], classes=Y)))
    assert_same_weights(stepped, clone(stepped).fit(inputs, Y))


@pytest.mark.parametrize("solver", ["adam", *ADDED_SOLVERS])
def test_partial_fit_takes_up_a_sparse_fit_on_other_columns(solver):
    fitted, stepped = classifier(solver=solver, max_iter=1), classifier(solver=solver)
    fitted.fit(WORDS[:300], Y[:300])
    stepped.partial_fit(WORDS[:300], Y[:300], classes=Y)
    assert len(pickle.dumps(fitted)) < 0.8 * len(pickle.dumps(stepped))
    assert_same_weights(*(each.partial_fit(WORDS[300:], Y[300:]) for each in (fitted, stepped)))


@pytest.mark.parametrize("inputs", [X, WORDS], ids=["dense", "sparse"])
def test_partial_fit_of_a_copy_that_is_mapped_read_only(inputs, tmp_path):
    original = classifier().partial_fit(inputs, Y, classes=Y)
    joblib.dump(original, tmp_path / "model")
    mapped = joblib.load(tmp_path / "model", mmap_mode="r")
    assert_same_weights(mapped.partial_fit(inputs, Y), original.partial_fit(inputs, Y))


def test_leaving_out_unused_columns_changes_nothing(monkeypatch):
    words = WORDS.astype(np.float32)  # or only the rows that pass through the engine would be rounded
    narrow = classifier(alpha=0.1).fit(words[:600], Y[:600], X_val=words[600:], y_val=Y[600:])
    monkeypatch.setattr(Problem, "drop_unused_rows", lambda problem: problem)
    whole = clone(narrow).fit(words[:600], Y[:600], X_val=words[600:], y_val=Y[600:])
    assert_same_weights(narrow, whole)
    np.testing.assert_allclose(narrow.loss_curve_, whole.loss_curve_, rtol=1e-6)
    assert narrow.validation_loss_curve_ == whole.validation_loss_curve_
    assert whole.loss_curve_[-1] < 0.7 * whole.loss_curve_[0]


@pytest.mark.parametrize("solver", ADDED_SOLVERS)
def test_added_solvers_learn_at_the_default_rate(solver):
    digits, labels = load_digits(return_X_y=True)
    mlp = MLPClassifier(solver=solver, max_iter=20, random_state=0).fit(digits[::2] / 16, labels[::2])
    assert mlp.score(digits[1::2] / 16, labels[1::2]) > 0.9
    unscaled = 20 * X[:, 0] + 50
    regressor = MLPRegressor(solver=solver, batch_size=50, max_iter=25, random_state=0)
    assert regressor.fit(X[:, :4], unscaled).score(X[:, :4], unscaled) > 0.9


@pytest.mark.parametrize("solver", ADDED_SOLVERS)
def test_added_solvers_follow_the_schedule(solver):
    steady = classifier(solver=solver, learning_rate_init=0.001).fit(X, Y)
    slowed = clone(steady).set_params(learning_rate="invscaling").fit(X, Y)
    assert slowed.loss_curve_[0] == steady.loss_curve_[0]
    assert slowed.loss_ > 1.1 * steady.loss_


def test_dropout_acts_in_training_alone():
    plain, dropped = (classifier(dropout=rate, max_iter=30).fit(X, Y) for rate in (0, 0.7))
    assert dropped.loss_ > 2 * plain.loss_
    assert log_loss(Y, dropped.predict_proba(X)) < 0.7 * dropped.loss_


def test_class_weights_multiply_sample_weights():
    weights = RNG.integers(1, 4, len(Y))
    by_class = classifier(class_weight={"bee": 8}).fit(X, Y, weights)
    assert_same_weights(by_class, classifier().fit(X, Y, weights * np.where(Y == "bee", 8, 1)))
    rare = SIGNALS[:, 0] > 1.5
    balanced = classifier(class_weight="balanced").fit(X, rare)
    assert_same_weights(balanced, classifier().fit(X, rare, len(X) / (2 * np.bincount(rare)[rare * 1])))


@pytest.mark.parametrize("early_stopping", [False, True])
def test_a_validation_set_of_ones_own(early_stopping):
    X_val, y_val, weights = X[600:], Y[600:], RNG.random(300)
    mlp = classifier(early_stopping=early_stopping, max_iter=40, n_iter_no_change=3, tol=0)
    mlp.fit(X[:600], Y[:600], X_val=sparse.csr_array(X_val), y_val=y_val, sample_weight_val=weights)
    assert (mlp.n_iter_ < 40) == early_stopping
    assert len(mlp.validation_loss_curve_) == len(mlp.validation_scores_) == mlp.n_iter_ == mlp.t_ / 600
    kept = np.argmax(mlp.validation_scores_) if early_stopping else -1
    assert mlp.validation_scores_[kept] == pytest.approx(mlp.score(X_val, y_val, weights))
    loss = log_loss(y_val, mlp.predict_proba(X_val), sample_weight=weights)
    assert mlp.validation_loss_curve_[kept] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    ("mlp", "inputs", "y"),
    [
        (classifier(dropout=0.2, hidden_layer_sizes=(9, 5)), X, Y),
        (classifier(activation="logistic"), WORDS, pd.Series(Y)),
        (classifier(solver="sgd", momentum=1), X, np.where(SIGNALS[:, 0] > 0, 7, -3)),
        (classifier(solver="lbfgs"), X, SIGNALS[:, 0] > 0),
        *((classifier(solver=solver), X, Y) for solver in ADDED_SOLVERS),
        (classifier(), X, SIGNALS > 0),
        (MLPRegressor(max_iter=5), X, SIGNALS),
        (MLPRegressor("poisson", max_iter=5), X, np.exp(SIGNALS[:, 0])),
    ],
)
def test_a_saved_model_predicts_the_same(mlp, inputs, y, tmp_path):
    mlp.fit(inputs, y).save(tmp_path / "model.safetensors")
    model = ranvier.load(tmp_path / "model.safetensors")
    if isinstance(mlp, MLPRegressor):
        np.testing.assert_allclose(model.predict(inputs), mlp.predict(inputs), atol=1e-5)
        return
    np.testing.assert_allclose(model.predict_proba(inputs), mlp.predict_proba(inputs), atol=1e-5)
    if y.ndim == 1:
        assert model.predict(inputs).tolist() == mlp.predict(inputs).tolist()


def test_a_layer_that_the_recipe_gains_acts_in_prediction():
    class Doubling(MLPRegressor):
        def _build_layers(self, widths, sparse):
            return (*super()._build_layers(widths, sparse), ranvier.Add(inputs=("layer1", "layer1")))

    mlp = Doubling(max_iter=30, learning_rate_init=0.01, random_state=0).fit(X, X[:, 0])
    assert mlp.score(X, X[:, 0]) > 0.95


@pytest.mark.parametrize(
    "convert", [np.asarray, np.asfortranarray, np.ndarray.tolist, sparse.csc_matrix, sparse.coo_array]
)
def test_prediction_keeps_float64_and_refuses_what_scikit_learn_does(convert):
    mlp = MLPRegressor(max_iter=1).fit(X, X[:, 0])
    (first, second), (bias, intercept) = mlp.coefs_, mlp.intercepts_
    for rows in (X[:3], X[:3].astype(int), X[:3] > 0):
        expected = np.maximum(rows @ first + bias, 0) @ second[:, 0] + intercept
        np.testing.assert_allclose(mlp.predict(convert(rows)), expected, atol=1e-13, rtol=0, strict=True)
    faults = {"NaN": X * np.nan, "infinity": X + np.inf, "39 features": X[:, 1:], "0 sample|2D": X[:0]}
    for message, rows in faults.items():
        with pytest.raises(ValueError, match=message):
            mlp.predict(convert(rows))


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_the_columns_names_are_checked_as_in_scikit_learn(kind):
    check_dataframe_column_names_consistency(kind.__name__, kind(max_iter=2))
    frame = pd.DataFrame(X).add_prefix("x")
    with pytest.raises(ValueError, match="same order"):
        kind(max_iter=2).fit(frame, X[:, 0] > 0, X_val=frame.iloc[:, ::-1], y_val=X[:, 0] > 0)


def test_a_saved_model_keeps_the_columns_names(tmp_path):
    frame, path = pd.DataFrame(X).add_prefix("x"), tmp_path / "model.safetensors"
    mlp = classifier(max_iter=2).fit(frame, Y)
    path.write_text("notes")
    with pytest.raises(ValueError, match="overwrite=True"):
        mlp.save(path)
    mlp.save(path, overwrite=True)
    assert ranvier.load(path).fitted.inputs.names == tuple(frame)


def test_ctrl_c_keeps_the_epochs_so_far(monkeypatch):
    two_epochs, run = classifier(max_iter=2).fit(X, Y), EpochRunner.run
    mlp = classifier()

    def interrupted(self, *arguments):
        if mlp.n_iter_ == 2:
            raise KeyboardInterrupt
        return run(self, *arguments)

    monkeypatch.setattr(EpochRunner, "run", interrupted)
    with pytest.warns(UserWarning, match="interrupted"):
        assert_same_weights(mlp.fit(X, Y), two_epochs)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_running_out_of_iterations_warns_and_verbose_prints(solver, capsys):
    with pytest.warns(ConvergenceWarning) as caught:
        classifier(solver=solver, verbose=True).fit(X, Y)
    assert caught[0].filename == __file__
    assert capsys.readouterr().out.count("loss = ") == 5


def past_its_columns():
    matrix = WORDS.copy()
    matrix.indices[7] = 5000
    return matrix


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: classifier(dropout=1).fit(X, Y), "'dropout' parameter"),
        (lambda: classifier(n_jobs=0).fit(X, Y), "'n_jobs' parameter"),
        (lambda: classifier(hidden_layer_sizes=(4, 0)).fit(X, Y), "hidden_layer_sizes must be > 0"),
        (lambda: classifier(solver="lbfgs", dropout=0.1).fit(X, Y), "dropout"),
        (lambda: classifier().fit(X * 1e40, Y), "X holds .* too large for float32"),
        (lambda: classifier().fit(past_its_columns(), Y), "must be < 5000"),
        (lambda: classifier().fit(X, Y, X_val=X), "both X_val and y_val"),
        (lambda: classifier().fit(X, Y, X_val=X[:, 1:], y_val=Y), "39 features"),
        (lambda: classifier().fit(X, Y, X_val=X[:2], y_val=["ant", "dog"]), "classes not in .*dog"),
        (lambda: MLPRegressor().fit(X, SIGNALS, X_val=X, y_val=SIGNALS[:, 0]), "y_val has the shape"),
        (lambda: classifier(class_weight={"ant": -1}).fit(X, Y), "not negative"),
        (lambda: classifier(class_weight="balanced").fit(X, SIGNALS > 0), "multilabel"),
        (
            lambda: classifier(class_weight="balanced").partial_fit(X, Y, classes=Y),
            "cannot use class_weight='balanced'",
        ),
        (lambda: classifier().partial_fit(X, Y), "classes must be passed"),
        (lambda: classifier(early_stopping=True).fit(X[:9], Y[:9]), "too small"),
        (lambda: classifier(warm_start=True).fit(X, Y).fit(X, Y == "ant"), "same classes"),
        (lambda: MLPRegressor().partial_fit(X, SIGNALS).partial_fit(X, SIGNALS[:, 0]), "widths"),
        (lambda: MLPRegressor("poisson").fit(X, SIGNALS), "zero or more"),
        (lambda: MLPRegressor(solver="sgd").fit(X * 1e6, SIGNALS), "non-finite"),
        (lambda: MLPRegressor(solver="lbfgs").fit(X * 1e30, SIGNALS), "non-finite"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
