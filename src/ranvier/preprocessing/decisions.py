"""From a classifier's probabilities to its classes: the positive class and the threshold."""

from collections.abc import Sequence

import numpy as np

from ranvier.data.preprocessor import Classes, Label, Preprocessor
from ranvier.errors import InputError, spell_option
from ranvier.preprocessing.labels import find_class
from ranvier.recipe import BinaryCrossEntropy, Recipe, SoftmaxCrossEntropy, text
from ranvier.recipe.losses import Loss

_TRUE = {"1", "+1", "1.0", "true"}
_FALSE = {"0", "-1", "0.0", "-1.0", "false"}


class Decider:
    """Without a threshold it picks the most likely class, or each label with a probability above 0.5.

    `positive` is the number of the class that was named, or that is 1 or true, if there is one.
    """

    def __init__(
        self,
        loss: Loss,
        outputs: int,
        fitted: Preprocessor,
        positive: Label | None = None,
        threshold: float | None = None,
    ) -> None:
        classes = fitted.target if isinstance(fitted.target, Classes) else None
        is_binary = (
            isinstance(loss, BinaryCrossEntropy) and outputs == 1 and not (classes and classes.several)
        )
        self.has_one_class = is_binary or isinstance(loss, SoftmaxCrossEntropy)  # for each sample
        self.labels: Sequence[Label] = classes.labels if classes else range(outputs + is_binary)
        self.are_two = self.has_one_class and len(self.labels) == 2
        self.threshold = threshold
        for name, value in {"positive": positive, "threshold": threshold}.items():
            if value is not None and not isinstance(loss, SoftmaxCrossEntropy | BinaryCrossEntropy):
                what = "names a class" if name == "positive" else "is for a class's probability"
                raise InputError(
                    f"{spell_option(name, value)} {what}, but this model does not predict classes"
                )
        self.positive = self._find_true_class()
        if positive is not None:
            self.positive = find_class(self.labels, positive, spell_option("positive", positive))
        if threshold and self.has_one_class and self.positive is None:
            raise InputError(
                f"{spell_option('threshold', threshold)} is for the probability of one class; name that "
                f"class, as in {spell_option('positive', self.labels[-1])}"
            )

    def choose_classes(self, probabilities: np.ndarray) -> np.ndarray:
        """The number of each sample's class, from a column for each class."""
        if not self.threshold or self.positive is None:
            return np.asarray(probabilities.argmax(axis=1))
        others = np.where(np.arange(probabilities.shape[1]) == self.positive, -1, probabilities)
        return np.where(
            probabilities[:, self.positive] >= self.threshold, self.positive, others.argmax(axis=1)
        )

    def choose_labels(self, probabilities: np.ndarray) -> np.ndarray:
        """Whether each sample has each label."""
        return probabilities >= self.threshold if self.threshold else probabilities > 0.5

    def _find_true_class(self) -> int | None:
        words = [str(label).lower() for label in self.labels] if self.are_two else []
        return next((at for at, word in enumerate(words) if word in _TRUE and words[1 - at] in _FALSE), None)


def make_decider(recipe: Recipe, outputs: int, fitted: Preprocessor) -> Decider:
    return Decider(recipe.loss, outputs, fitted, recipe.positive, recipe.threshold)


def change_decision(recipe: Recipe, positive: Label | None, threshold: float | None) -> Recipe:
    """The recipe with a new positive class or threshold. An argument that is None changes nothing."""
    given = {"positive": positive, "threshold": threshold}
    changes = {key: value for key, value in given.items() if value is not None}
    return text.apply_changes(recipe, changes) if changes else recipe
