"""What the classifier and the regressor share: the steps of a fit, and the fitted network."""

import warnings
from typing import Any, Self

import numpy as np
from msgspec import structs
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.model_selection import train_test_split
from sklearn.utils import assert_all_finite, check_random_state, column_or_1d
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from ranvier.backends.executor import Tensors
from ranvier.data.preprocessor import Names, Preprocessor
from ranvier.errors import InputError
from ranvier.estimators import lbfgs
from ranvier.estimators.arguments import STOCHASTIC_SOLVERS, Arguments
from ranvier.estimators.problem import Problem, make_samples, merge_duplicates
from ranvier.estimators.stochastic import SolverState, StochasticSolver
from ranvier.models.inference import run_layers
from ranvier.models.model import Model, PathLike
from ranvier.plan.rules import Number, Rule
from ranvier.plan.samples import Samples, select_rows
from ranvier.recipe import BinaryCrossEntropy, Poisson, SoftmaxCrossEntropy, SquaredError, text
from ranvier.recipe.losses import Loss


class _HalfSquaredError(SquaredError, frozen=True, kw_only=True):
    def _rule(self) -> Any:
        def rule(z: Number, y: Number) -> tuple[Number, Number]:
            return 0.5 * (z - y) * (z - y), z - y

        return Rule(rule, arrays=2), []


_LOSSES: dict[str, Loss] = {  # by `out_activation_`
    "identity": _HalfSquaredError(),
    "exp": Poisson(),
    "logistic": BinaryCrossEntropy(),
    "softmax": SoftmaxCrossEntropy(),
}


def _copy_if_read_only(array: np.ndarray) -> np.ndarray:
    return array if array.flags.writeable else np.array(array)


class Perceptron(Arguments):
    """`coefs_` and `intercepts_` are the whole network.

    A fit opens an engine on them and closes it again, so users may change them, and pickling, forking and
    threads are safe.
    """

    coefs_: list[np.ndarray]
    intercepts_: list[np.ndarray]
    loss_: float
    loss_curve_: list[float]
    best_loss_: float | None
    validation_scores_: list[float] | None
    validation_loss_curve_: list[float] | None
    best_validation_score_: float | None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train on `X` and `y`.

        `X_val` and `y_val` are evaluated after each epoch, and the results go into `validation_loss_curve_`
        and `validation_scores_`. With `early_stopping` they are used instead of `validation_fraction`.
        """
        self._validate_params()
        given = (X_val, y_val, sample_weight_val)
        if all(each is None for each in given):
            return self._fit(X, y, sample_weight)
        if X_val is None or y_val is None:
            raise InputError("a validation set needs both X_val and y_val")
        if self.solver == "lbfgs":
            raise InputError("solver='lbfgs' has no epochs to validate; leave out X_val, or use 'adam'")
        return self._fit(X, y, sample_weight, given)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a model file, for `ranvier.load` and the command line. `overwrite` replaces any file."""
        check_is_fitted(self)
        recipe = self._build_recipe(self._get_widths(), _LOSSES[self.out_activation_], self._sparse_input)
        fitted = self._describe_targets()
        if hasattr(self, "feature_names_in_") and not self._sparse_input:
            fitted = structs.replace(fitted, inputs=Names(names=tuple(map(str, self.feature_names_in_))))
        model = Model(text.check_recipe(recipe), self._get_weights(), [], self._choose_hardware(), fitted)
        model.save(path, overwrite=overwrite)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _check_targets(self, y: Any, sample_weight: Any, fresh: bool, incremental: bool) -> tuple[int, str]:
        """Learn or check what the training targets are; give the number of outputs and their activation."""
        raise NotImplementedError

    def _encode_targets(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """The engine's targets, (rows, columns), and the rows' weights."""
        raise NotImplementedError

    def _score(self, predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray | None) -> float:
        raise NotImplementedError

    def _describe_targets(self) -> Preprocessor:
        return Preprocessor()

    def _is_stochastic(self) -> bool:
        if self.solver not in STOCHASTIC_SOLVERS:
            raise AttributeError(f"partial_fit needs a stochastic solver, but the solver is {self.solver}")
        return True

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, given: tuple[Any, ...] = (), incremental: bool = False
    ) -> Self:
        if self.early_stopping and incremental:
            raise InputError("partial_fit does not support early_stopping=True")
        if self.dropout and self.solver == "lbfgs":
            raise InputError(
                "solver='lbfgs' cannot be used with dropout, which makes the loss noisy; use 'adam' or 'sgd'"
            )
        fresh = not (hasattr(self, "coefs_") and (self.warm_start or incremental))
        hidden = self._check_hidden_units()
        X, y, sample_weight = self._check_data(X, y, sample_weight, reset=fresh)
        outputs, activation = self._check_targets(y, sample_weight, fresh, incremental)
        samples, validation = make_samples(X, *self._encode_targets(y, sample_weight)), None
        if given:
            validation = self._make_validation(X, y, *given)
        widths, rng = [X.shape[1], *hidden, outputs], check_random_state(self.random_state)
        if fresh:
            self._start(widths, X.dtype, rng)
        elif widths != (fitted := self._get_widths()):
            raise InputError(f"the fitted layers have the widths {fitted}; this fit needs {widths}")
        else:
            self._make_writable()
        self.n_layers_, self.n_outputs_, self.out_activation_ = len(widths), outputs, activation
        self._sparse_input = sparse.issparse(X)
        if self.solver == "lbfgs":
            problem = self._pose_problem(samples, None, lbfgs.BATCH_SIZE, rng)
            self.loss_, self.n_iter_ = lbfgs.fit_lbfgs(self, problem)
            return self
        if self.early_stopping and not validation:
            samples, validation = self._split(samples, rng)
        if validation and len(validation) < 2:
            raise InputError("The validation set is too small. Raise validation_fraction, or give more rows.")
        if not hasattr(self, "loss_curve_"):
            self._start_curves()
        if not incremental:
            self._solver_state = SolverState()
        problem = self._pose_problem(samples, validation, self._choose_batch_size(len(samples)), rng)
        if self._sparse_input and self.sparse_updates == "lazy":
            problem = problem.drop_unused_rows()
        StochasticSolver(self, problem, len(samples)).fit(rng, incremental)
        return self

    def _check_data(self, X: Any, y: Any, sample_weight: Any, reset: bool) -> tuple[Any, Any, Any]:
        X, y = validate_data(
            self,
            X,
            y,
            reset=reset,
            accept_sparse="csr",
            dtype=(np.float64, np.float32),
            multi_output=True,
            y_numeric=not is_classifier(self),
        )
        if y.shape[1:] == (1,):
            y = column_or_1d(y, warn=True)
        if sample_weight is not None:
            sample_weight = _check_sample_weight(sample_weight, X, ensure_non_negative=True)
        return X, y, sample_weight

    def _make_validation(self, X: Any, y: Any, X_val: Any, y_val: Any, weights: Any) -> Samples:
        X_val, y_val, weights = self._check_data(X_val, y_val, weights, reset=False)
        if y_val.shape[1:] != y.shape[1:]:
            raise InputError(f"y_val has the shape {y_val.shape}, which does not match y's shape {y.shape}")
        if sparse.issparse(X_val) != sparse.issparse(X):
            X_val = sparse.csr_array(X_val) if sparse.issparse(X) else X_val.toarray()
        return make_samples(X_val, *self._encode_targets(y_val, weights))

    def _start(self, widths: list[int], dtype: np.dtype, rng: np.random.RandomState) -> None:
        tensors = self._draw_weights(widths, dtype, rng)
        self.coefs_, self.intercepts_ = tensors[::2], tensors[1::2]
        self.n_iter_ = self.t_ = 0
        if self.solver != "lbfgs" or hasattr(self, "loss_curve_"):
            self._start_curves()

    def _make_writable(self) -> None:
        """A fit works in place, and joblib may have mapped the arrays read-only."""
        self.coefs_ = list(map(_copy_if_read_only, self.coefs_))
        self.intercepts_ = list(map(_copy_if_read_only, self.intercepts_))
        if state := getattr(self, "_solver_state", None):
            state.tensors = {name: _copy_if_read_only(each) for name, each in state.tensors.items()}

    def _start_curves(self) -> None:
        self.loss_curve_, self._stalled_epochs, self._solver_state = [], 0, SolverState()
        self.validation_scores_ = self.validation_loss_curve_ = None
        self.best_loss_, self.best_validation_score_ = (
            (None, -np.inf) if self.early_stopping else (np.inf, None)
        )

    def _split(self, samples: Samples, rng: np.random.RandomState) -> tuple[Samples, Samples]:
        binary = is_classifier(self) and self.n_outputs_ == 1  # scikit-learn stratifies nothing else
        kept, held_out = train_test_split(
            np.arange(len(samples)),
            test_size=self.validation_fraction,
            random_state=rng,
            stratify=samples.targets if binary else None,
        )
        return select_rows(samples, kept), select_rows(samples, held_out)

    def _choose_batch_size(self, rows: int) -> int:
        if self.batch_size == "auto":
            return 200
        if self.batch_size > rows:
            warnings.warn(f"`batch_size` is clipped to the {rows} samples", stacklevel=4)
        return int(self.batch_size)

    def _pose_problem(
        self, samples: Samples, validation: Samples | None, batch_size: int, rng: np.random.RandomState
    ) -> Problem:
        if len(samples) <= batch_size and not self.dropout:
            samples = merge_duplicates(samples)
        loss = _LOSSES[self.out_activation_]
        recipe = structs.replace(
            self._build_recipe(self._get_widths(), loss, self._sparse_input),
            batch_size=min(batch_size, len(samples)),
            # Without dropout nothing is drawn, which keeps the shuffles those of scikit-learn.
            seed=rng.randint(2**31 - 1) if self.dropout else 0,
        )
        # scikit-learn reports the mean squared error of the outputs, though it descends their sum.
        factor = 1 / self.n_outputs_ if isinstance(loss, SquaredError) else 1
        hardware = self._choose_hardware()
        return Problem(recipe, self._get_weights(), samples, validation, factor, hardware, rows=slice(None))

    def _get_widths(self) -> list[int]:
        return [len(self.coefs_[0]), *(len(each[0]) for each in self.coefs_)]

    def _get_weights(self) -> Tensors:
        tensors: Tensors = {}
        for position, (weights, bias) in enumerate(zip(self.coefs_, self.intercepts_, strict=True)):
            tensors |= {f"layer{position}.weights": weights, f"layer{position}.bias": bias}
        return tensors

    def _predict_outputs(self, X: Any) -> np.ndarray:
        """`coefs_` may have been edited since the last call, so no engine may keep a copy of it."""
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse=["csr", "csc"], reset=False, ensure_all_finite=False)
        if not np.isfinite(X.data if sparse.issparse(X) else X).all():  # much quicker than scikit-learn's way
            assert_all_finite(X, estimator_name=type(self).__name__, input_name="X")
        layers = self._build_layers(self._get_widths(), sparse=False)
        return _LOSSES[self.out_activation_].predictions(run_layers(layers, self._get_weights(), X))
