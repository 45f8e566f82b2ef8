"""The classifier."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target, unique_labels

from ranvier.data.preprocessor import Classes, Preprocessor
from ranvier.errors import InputError
from ranvier.estimators.perceptron import Perceptron


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassifierMixin, Perceptron):
    """A replacement for `sklearn.neural_network.MLPClassifier`, with its arguments, attributes and methods.

    It adds `save`, a validation set in `fit`, and these arguments:

    solver : also "rmsprop", "natural" or "sign-confidence".
    dropout : the fraction of each hidden layer's values that training sets to zero.
    class_weight : a weight for each label, or "balanced". It multiplies `sample_weight`.
    precision : "bf16" lets Adam and SGD round the operands of dense layers, where that is faster.
    compensate_momentum : False lets the rare columns of a sparse `X` learn more slowly.
    sparse_updates : "lazy" updates only the rows of the first layer that a batch of sparse `X` uses.
        "dense" updates them all, as scikit-learn does.
    n_jobs : the number of threads, by default one per core. It does not change the results.
    device : "cpu" or "cuda", for training.
    """

    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"
    _: KW_ONLY
    class_weight: dict[Any, float] | Literal["balanced"] | None = None

    loss: ClassVar[str] = "log_loss"
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **Perceptron._parameter_constraints,
        "class_weight": [dict, StrOptions({"balanced"}), None],
    }

    @available_if(Perceptron._is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch. The first call must list all the `classes`."""
        self._validate_params()
        if self.class_weight == "balanced":
            raise InputError(
                "partial_fit never sees all of y, so it cannot use class_weight='balanced'; give a dict of "
                "weights"
            )
        if not hasattr(self, "classes_"):
            if classes is None:
                raise InputError("classes must be passed on the first call to partial_fit.")
            self._learn_labels(y if type_of_target(y) == "multilabel-indicator" else classes)
        elif classes is not None and not np.array_equal(unique_labels(classes), self.classes_):
            raise InputError(f"classes={classes!r} is not the same as the earlier {self.classes_!r}")
        return self._fit(X, y, sample_weight, incremental=True)

    def predict(self, X: Any) -> Any:
        """Each row's most likely class or, if multilabel, its labels with a probability above 0.5."""
        probabilities = self._predict_outputs(X)
        return self._label_binarizer.inverse_transform(probabilities)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class or label, in the order of `classes_`."""
        probabilities = self._predict_outputs(X)
        return np.hstack([1 - probabilities, probabilities]) if self.n_outputs_ == 1 else probabilities

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return np.asarray(np.log(self.predict_proba(X)))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _learn_labels(self, y: Any) -> None:
        self._label_binarizer = LabelBinarizer().fit(y)
        self.classes_ = self._label_binarizer.classes_

    @property
    def _is_multilabel(self) -> bool:
        return bool(self._label_binarizer.y_type_ == "multilabel-indicator")

    def _describe_targets(self) -> Preprocessor:
        if self._is_multilabel:
            return Preprocessor()
        if len(self.classes_) < 2:
            raise InputError(f"a model file needs two classes or more, but y had only {self.classes_}")
        return Preprocessor(target=Classes(labels=tuple(np.array(self.classes_.tolist()).tolist())))

    def _check_targets(self, y: Any, sample_weight: Any, fresh: bool, incremental: bool) -> tuple[int, str]:
        if fresh and not incremental:
            self._learn_labels(y)
        elif not incremental and set(classes := unique_labels(y)) != set(self.classes_):
            raise InputError(f"warm_start needs the same classes as before, {self.classes_}; y has {classes}")
        self._class_weights = self._weigh_classes(y, sample_weight)
        if self._is_multilabel:
            return len(self.classes_), "logistic"
        return (len(self.classes_), "softmax") if len(self.classes_) > 2 else (1, "logistic")

    def _weigh_classes(self, y: Any, sample_weight: Any) -> np.ndarray | None:
        if self.class_weight is None:
            return None
        if self._is_multilabel:
            raise InputError("class_weight needs one class for each row; for multilabel y, use sample_weight")
        weights = compute_class_weight(
            self.class_weight, classes=self.classes_, y=y, sample_weight=sample_weight
        )
        if self.class_weight == "balanced":
            return np.asarray(np.nan_to_num(weights, posinf=0))  # a class whose rows all weigh nothing
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise InputError(f"class_weight must be finite and not negative; got {self.class_weight}")
        return np.asarray(weights)

    def _encode_targets(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray | None]:
        if self._is_multilabel != (y.ndim == 2):
            fitted = "several labels" if self._is_multilabel else "one class"
            raise InputError(
                f"y has the shape {y.shape}, but the classifier was fitted with {fitted} for each row"
            )
        if self._is_multilabel:
            labels = self._label_binarizer.transform(y)
            return (labels.toarray() if sparse.issparse(labels) else labels) > 0, sample_weight
        known = np.isin(y, self.classes_)
        if not known.all():
            raise InputError(f"`y` has classes not in `classes_`, {self.classes_}: {np.unique(y[~known])}")
        numbers = np.searchsorted(self.classes_, y)
        if self._class_weights is not None:
            sample_weight = self._class_weights[numbers] * (1 if sample_weight is None else sample_weight)
        return numbers[:, np.newaxis], sample_weight

    def _score(self, predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray | None) -> float:
        if self.out_activation_ == "softmax":
            right = predictions.argmax(axis=1) == targets[:, 0]
        else:
            right = ((predictions > 0.5) == targets).all(axis=1)
        return float(np.average(right, weights=weights))
