"""scikit-learn estimators that train the default model for tables."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, Self

import numpy as np
from msgspec import structs
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from ranvier.data.preprocessor import Classes, Label
from ranvier.errors import InputError
from ranvier.estimators.arguments import choose_hardware
from ranvier.models.inference import probabilities
from ranvier.models.model import Model
from ranvier.preprocessing.decisions import make_decider
from ranvier.readers.datasets import check_row_order
from ranvier.readers.frames import list_columns
from ranvier.readers.text_lists import Texts, holds_strings
from ranvier.training.start import train


@dataclass(eq=False, repr=False, kw_only=True)
class _Tabular(BaseEstimator):
    members: int | None = None
    epochs: int | None = None
    roles: dict[str, str] | None = None
    changes: dict[str, Any] | None = None
    random_state: int | np.random.RandomState | None = 0
    n_jobs: int | None = None
    device: str = "cpu"

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "members": [Interval(Integral, 1, None, closed="left"), None],
        "epochs": [Interval(Integral, 1, None, closed="left"), None],
        "roles": [dict, None],
        "changes": [dict, None],
        "random_state": ["random_state"],
        "n_jobs": [Integral, None],
        "device": [StrOptions({"cpu", "cuda"})],
    }

    @property
    def feature_importances_(self) -> np.ndarray:
        """How much the loss on held-out rows rose when each column was shuffled. It is 0 for unused ones."""
        check_is_fitted(self)
        if not self.model_.fitted.held_out.importance:
            raise AttributeError("feature_importances_ needs held-out rows, and this fit had none")
        rises = self.model_.importance()
        return np.array([rises.get(name, 0) for name in self._names], np.float64)

    def _read_columns(self, X: Any, *, to_fit: bool = False) -> dict[str, Any]:
        """As everywhere in scikit-learn, columns must come in the order of training."""
        if not to_fit:
            check_is_fitted(self)
        self._names: list[str]
        if (to_fit or self._names == ["text"]) and holds_strings(X, expected=not to_fit):
            if to_fit:
                validate_data(self, np.empty((1, 1)), skip_check_array=True)
                self._names = ["text"]
            return Texts(text=X)
        if not (is_frame := hasattr(X, "columns")):
            X = (
                np.array(X, object) if isinstance(X, list | tuple) else X
            )  # or NaN beside words would be a word
            X = check_array(
                X, dtype=None, ensure_all_finite=False, ensure_min_samples=1 + to_fit, estimator=self
            )
        validate_data(self, X, reset=to_fit, skip_check_array=True)
        columns = list_columns(X) if is_frame else [(f"x{at}", each) for at, each in enumerate(X.T)]
        if to_fit:
            self._names = [name for name, _ in columns]
            if len(set(self._names)) < len(columns):
                raise InputError("two columns of X have the same name; rename one of them")
        return {name: values for name, (_, values) in zip(self._names, columns, strict=True)}

    def _read_targets(self, X: Any, y: Any, dtype: Any, **beside: Any) -> np.ndarray:
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        for name, values in {"target": y, **beside}.items():
            check_row_order(X, values, name)
        targets = check_array(y, dtype=dtype, ensure_2d=False, input_name="y", estimator=self)
        check_consistent_length(X, targets)
        return np.asarray(targets)

    def _train(
        self,
        columns: dict[str, Any],
        targets: np.ndarray,
        names: list[str],
        role: str,
        changes: dict[str, Any],
        weights: Any,
        groups: Any,
    ) -> Model:
        """`targets` has a column for each of `names`."""
        while not columns.keys().isdisjoint(names):
            names = [f"{name}_" for name in names]
        seed = self.random_state
        given = {
            "members": self.members,
            "epochs": self.epochs,
            "seed": seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31),
            "input.roles": ({"text": "text"} if isinstance(columns, Texts) else {})
            | (self.roles or {})
            | dict.fromkeys(names, role),
            **changes,
        }
        return train(
            None,
            columns | dict(zip(names, targets.T, strict=True)),
            names if len(names) > 1 else names[0],
            sample_weight=weights,
            group=None if groups is None else np.asarray(groups),
            changes={key: value for key, value in given.items() if value is not None} | (self.changes or {}),
            threads=choose_hardware(self.device, self.n_jobs).threads,
            device=self.device,
        )

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


def _name_targets(y: Any, count: int) -> list[str]:
    given = list(getattr(y, "columns", [getattr(y, "name", None)]))
    if len(set(given)) == count and all(isinstance(name, str) and name for name in given):
        return given
    return [f"target{at}" for at in range(count)] if count > 1 else ["target"]


@dataclass(eq=False, repr=False, kw_only=True)
class TabularClassifier(ClassifierMixin, _Tabular):
    """Ranvier's default model for a table, which may hold words, dates and missing values.

    members : the number of networks to average. More are better but slower. The default depends on the table.
    epochs : the maximum number of epochs. Training stops earlier if the held-out loss stops falling.
    roles : the roles of columns whose role is guessed wrongly, such as `{"zip": "category"}`.
    changes : any other keys of the recipe, such as `{"optimizer.weight_decay": 0.3}`.
    class_weight : a weight for each class, or "balanced". It multiplies `sample_weight`.
    positive, threshold : `predict` gives the class `positive` where its probability reaches `threshold`.
    random_state, n_jobs, device : the seed, the threads, and "cpu" or "cuda". The threads change no result.

    After `fit`, `model_` is the `ranvier.Model`, which can be saved and exported.
    """

    class_weight: dict[Any, float] | Literal["balanced"] | None = None
    positive: Label | None = None
    threshold: float | None = None

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **_Tabular._parameter_constraints,
        "class_weight": [dict, StrOptions({"balanced"}), None],
        "positive": [str, Real, "boolean", None],
        "threshold": [Interval(Real, 0, 1, closed="neither"), None],
    }

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train on `X` and `y`, which has a class for each row, or a column of 0 and 1 for each label.

        Rows with the same value in `groups` are held out together.
        """
        self._validate_params()
        columns = self._read_columns(X, to_fit=True)
        targets = self._read_targets(X, y, None, sample_weight=sample_weight, group=groups)
        for key, argument in {"input.class_weights": "class_weight", "positive": "positive"}.items():
            if any(each.startswith(key) for each in self.changes or ()):
                raise InputError(f"`changes` cannot name a class in {key}; use the argument `{argument}`")
        check_classification_targets(targets)
        weights = None if sample_weight is None else _check_sample_weight(sample_weight, targets)
        if self.class_weight:
            weights = compute_sample_weight(self.class_weight, targets) * (1 if weights is None else weights)
        self._answers = None  # how no and yes are written, if each row has several labels
        if type_of_target(targets) != "multilabel-indicator":
            self.classes_, numbers = np.unique(column_or_1d(targets, warn=True), return_inverse=True)
            if len(self.classes_) < 2:
                raise InputError(
                    f"y has only one class, {self.classes_[0]!r}; a classifier needs two or more"
                )
            targets = numbers[:, np.newaxis]
        else:
            yes = max(int(targets.max()), 1)
            self._answers = np.array([min(int(targets.min()), yes - 1), yes], targets.dtype)
            self.classes_, targets = np.arange(targets.shape[1]), (targets == yes).astype(np.int8)
        model = self._train(
            columns, targets, _name_targets(y, targets.shape[1]), "category", {}, weights, groups
        )
        # It has trained on the classes' numbers, so that no label could be read as missing or as another.
        if self._answers is None:
            self._numbers = np.array(model.classes, np.intp)  # of the model's outputs
            labels = (
                each if isinstance(each, Label) else str(each)
                for each in self.classes_[self._numbers].tolist()
            )
            model.fitted = structs.replace(model.fitted, target=Classes(labels=tuple(labels)))
        self.model_ = model.with_decision(positive=self.positive, threshold=self.threshold)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class or label, in the order of `classes_`."""
        columns = self._read_columns(X)
        chances = self.model_.predict_proba(columns).astype(np.float64)
        return chances if self._answers is not None else chances[:, np.argsort(self._numbers)]

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self.predict_proba(X)))

    def predict(self, X: Any) -> np.ndarray:
        """Each row's class, or a 0 or a 1 for each label."""
        columns = self._read_columns(X)
        model, decider = self.model_, make_decider(self.model_.recipe, len(self.classes_), self.model_.fitted)
        blocks = (probabilities(model.recipe, model.fitted, each) for each in model._outputs(columns, None))
        if self._answers is not None:
            return np.concatenate(
                [self._answers[decider.choose_labels(each).astype(np.intp)] for each in blocks]
            )
        return np.concatenate([self.classes_[self._numbers[decider.choose_classes(each)]] for each in blocks])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@dataclass(eq=False, repr=False, kw_only=True)
class TabularRegressor(RegressorMixin, _Tabular):
    """Ranvier's default regression model for a table.

    It has the arguments of `TabularClassifier`, except those about classes, and also these:

    loss : "squared_error", "absolute_error", "quantile" or "poisson".
    quantile : the quantile that the loss "quantile" predicts.
    """

    loss: str = "squared_error"
    quantile: float = 0.5

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **_Tabular._parameter_constraints,
        "loss": [StrOptions({"squared_error", "absolute_error", "quantile", "poisson"})],
        "quantile": [Interval(Real, 0, 1, closed="neither")],
    }

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train on `X` and `y`, which may have several columns.

        Rows with the same value in `groups` are held out together.
        """
        self._validate_params()
        columns = self._read_columns(X, to_fit=True)
        targets = self._read_targets(X, y, np.float64, sample_weight=sample_weight, group=groups)
        weights = None if sample_weight is None else _check_sample_weight(sample_weight, targets)
        self._target_shape, targets = targets.shape[1:], targets.reshape(len(targets), -1)
        loss = {"loss.type": self.loss.replace("_", "-")}
        changes = loss | ({"loss.quantile": self.quantile} if self.loss == "quantile" else {})
        names = _name_targets(y, targets.shape[1])
        self.model_ = self._train(columns, targets, names, "number", changes, weights, groups)
        return self

    def predict(self, X: Any) -> np.ndarray:
        columns = self._read_columns(X)
        return self.model_.predict(columns).reshape(-1, *self._target_shape)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """The lower and upper bounds, along the last axis, that contain this fraction of the targets."""
        columns = self._read_columns(X)
        return self.model_.predict_interval(columns, coverage)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
