"""Targets that are given as a model's own class labels, beside inputs that are numbers."""

import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ranvier.data import Data, Source, paths_in
from ranvier.data.reading import targets_in_pieces
from ranvier.data.source import DerivedSource
from ranvier.errors import InputError
from ranvier.fitted import NOTHING_FITTED, Classes, Fitted
from ranvier.preparation.suiting import LEAST_SAMPLES_A_CLASS, open_data
from ranvier.recipe import BinaryCrossEntropy, SoftmaxCrossEntropy
from ranvier.recipe.inputs import Input
from ranvier.recipe.losses import Loss
from ranvier.samples import Samples

_FEW_CLASSES = 20


def open_labelled(
    data: Data, target: Data | None, sample_weight: Data | None, input: Input | None, fitted: Fitted
) -> Source:
    """`open_data`, with class numbers in place of the labels if the model has any."""
    if not isinstance(fitted.target, Classes):
        return open_data(data, target, sample_weight, input)
    if target is not None and (labels := np.asarray(target)).ndim and not _are_files(labels):
        numbers = _class_numbers(fitted.target, labels, lambda row: f"y, row {row}")
        return open_data(data, numbers, sample_weight, input)
    source = open_data(data, target, sample_weight, input)
    return _Numbered(source, fitted.target) if source.layout.target_columns == 1 else source


def names_as_classes(data: Data, target: Data | None, loss: Loss | None) -> Fitted:
    """Strings beside an array are its rows' classes. Beside files they are paths."""
    if paths_in(data) or not _may_be_classes(loss):
        return NOTHING_FITTED
    # As objects, since NumPy would spell a missing label's NaN as a name.
    labels = np.asarray(target, object) if isinstance(target, list | tuple) else np.asarray(target)
    if not labels.ndim or labels.size != len(labels) or labels.dtype.kind not in "OU":
        return NOTHING_FITTED
    names = sorted({each for each in labels.ravel().tolist() if isinstance(each, str)})
    if not names or _are_files(labels):
        return NOTHING_FITTED
    are_many = len(names) > max(_FEW_CLASSES, len(labels) // LEAST_SAMPLES_A_CLASS)
    if loss is None and are_many and _are_numbers(names):
        raise InputError(
            f"y holds numbers as text, such as {names[0]!r}; convert them with astype(float), or, if they "
            'are classes, ask for the recipe "classifier"'
        )
    return Fitted(target=Classes(labels=tuple(names)))


def with_signs_as_classes(source: Source, loss: Loss | None) -> tuple[Source, Fitted]:
    """Targets of −1 and +1, as libsvm's files have, are two classes unless the loss wants numbers."""
    if not (_may_be_classes(loss) and source.layout.target_columns == 1):
        return source, NOTHING_FITTED
    found: set[float] = set()
    for targets in targets_in_pieces(source):
        if (np.abs(targets) != 1).any():
            return source, NOTHING_FITTED
        found.update(np.unique(targets).tolist())
    classes = Classes(labels=(-1, 1))
    return (
        (_Numbered(source, classes), Fitted(target=classes)) if len(found) == 2 else (source, NOTHING_FITTED)
    )


def outputs_suit_classes(classes: Classes, loss: Loss, outputs: int) -> bool:
    is_binary = outputs == 1 and isinstance(loss, BinaryCrossEntropy)
    return len(classes.labels) in (outputs, outputs + is_binary)


def _may_be_classes(loss: Loss | None) -> bool:
    return loss is None or isinstance(loss, SoftmaxCrossEntropy | BinaryCrossEntropy)


def _are_numbers(names: list[str]) -> bool:
    try:
        np.array(names, float)
    except ValueError:
        return False
    return True


def _are_files(labels: np.ndarray) -> bool:
    return all(isinstance(each, str | os.PathLike) and os.path.isfile(each) for each in labels)  # noqa: PTH113


def _class_numbers(classes: Classes, labels: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
    known, given = {label: number for number, label in enumerate(classes.labels)}, labels.ravel().tolist()
    numbers = np.array([known.get(label, -1) for label in given], np.float32)
    if numbers.min(initial=0) < 0:
        row = int(numbers.argmin())
        raise InputError(f"{place(row)}: the model has no class {given[row]!r}")
    return numbers.reshape(labels.shape)


class _Numbered(DerivedSource):
    def __init__(self, inner: Source, classes: Classes) -> None:
        super().__init__(inner)
        self._classes = classes

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        samples = self.inner.read(start, stop)
        assert samples.targets is not None
        numbers = _class_numbers(
            self._classes, samples.targets, lambda row: self.place(start + row, of_target=True)
        )
        return replace(samples, targets=numbers)
