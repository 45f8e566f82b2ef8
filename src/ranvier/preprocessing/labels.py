"""Targets that are given as a model's own class labels, beside inputs that are numbers."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ranvier.data import Data, Dataset, list_paths
from ranvier.data.blocks import targets_in_pieces
from ranvier.data.dataset import DerivedDataset, MappedTargets, Place
from ranvier.data.preprocessor import Classes, Label, Preprocessor
from ranvier.errors import InputError
from ranvier.plan.samples import UNKNOWN_CLASS, Samples
from ranvier.preprocessing.frames import match_columns
from ranvier.preprocessing.shapes import LEAST_SAMPLES_A_CLASS
from ranvier.readers.datasets import check_row_order, open_dataset
from ranvier.recipe import BinaryCrossEntropy, SoftmaxCrossEntropy
from ranvier.recipe.inputs import Input
from ranvier.recipe.losses import Loss
from ranvier.recipe.section import MAX_UNITS, suggest_word

_FEW_CLASSES = 20
_SIGNS = Classes(labels=(-1, 1))
_SEVERAL = (list, tuple, set, frozenset, dict, np.ndarray)


def find_class(labels: Sequence[Label], wanted: Label, origin: str) -> int:
    """The command line gives every label as text. `origin` says where the user has named it."""
    names = [str(label) for label in labels]
    for key, spelt in ((wanted, labels), (str(wanted), names)):
        if key in spelt:
            return spelt.index(key)
    if len(found := [at for at, name in enumerate(names) if name.lower() == str(wanted).lower()]) != 1:
        raise InputError(f"{origin}: the model has no such class; {suggest_word(str(wanted), names)}")
    return found[0]


def weigh_by_class(samples: Samples, class_weights: np.ndarray) -> Samples:
    """A sample of an unknown class keeps its weight."""
    factors = np.append(class_weights, np.float32(1))[np.asarray(samples.targets)[:, 0].astype(np.intp)]
    return replace(samples, weights=factors if samples.weights is None else factors * samples.weights)


class ClassWeighted(DerivedDataset):
    def __init__(self, inner: Dataset, class_weights: np.ndarray) -> None:
        super().__init__(inner)
        self.layout, self._class_weights = replace(inner.layout, weighted=True), class_weights

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        return weigh_by_class(self.inner.read(start, stop), self._class_weights)


def open_labelled(
    data: Data,
    target: Data | None,
    sample_weight: Data | None,
    input: Input | None,
    fitted: Preprocessor,
    *,
    allow_unknown: bool = False,
) -> Dataset:
    """`open_dataset`, with a frame's columns in the model's order, and class numbers for its labels."""
    check_row_order(data, target, "target")
    check_row_order(data, sample_weight, "weight")
    data, target = match_columns(data, fitted.inputs), match_columns(target, fitted.target_names)
    if not isinstance(fitted.target, Classes):
        return open_dataset(data, target, sample_weight, input)
    encode = partial(encode_labels, fitted.target, allow_unknown=allow_unknown)
    if target is not None and (labels := _as_labels(target)).ndim and not _are_files(labels):
        return open_dataset(data, encode(labels, "y, row {}".format), sample_weight, input)
    dataset = open_dataset(data, target, sample_weight, input)
    return MappedTargets(dataset, encode) if dataset.layout.target_columns == 1 else dataset


def find_classes(data: Data, target: Data | None, loss: Loss | None) -> Classes | None:
    """Strings beside an array are its rows' classes, and so are integers that cannot number the outputs."""
    if list_paths(data) or not _may_be_classes(loss):
        return None
    labels = _as_labels(target)
    if not labels.ndim or not len(labels) or labels.size != len(labels) or _are_files(labels):
        return None
    if labels.dtype.kind not in "OU" or not any(isinstance(each, str) for each in labels.flat):
        return _find_codes(target, labels, loss)
    names = sorted({each for each in labels.ravel().tolist() if isinstance(each, str)})
    are_many = len(names) > max(_FEW_CLASSES, len(labels) // LEAST_SAMPLES_A_CLASS)
    if loss is None and are_many and _are_numbers(names):
        raise InputError(
            f"y holds numbers as text, such as {names[0]!r}; convert them with astype(float), or, if they "
            'are classes, ask for the recipe "classifier"'
        )
    return Classes(labels=tuple(map(str, names)))


def _find_codes(target: Data, labels: np.ndarray, loss: Loss | None) -> Classes | None:
    if labels.dtype == object:
        if row := next((at for at, each in enumerate(labels.flat, 1) if isinstance(each, _SEVERAL)), 0):
            raise _several_labels(f"y, row {row - 1}")
        labels = np.array(labels.tolist())
    if labels.dtype.kind not in "iu":
        return None
    is_category = str(getattr(target, "dtype", "")) == "category"
    are_codes = is_category if loss is None else labels.max() >= MAX_UNITS
    return Classes(labels=tuple(np.unique(labels).tolist())) if are_codes else None


def read_signs_as_classes(dataset: Dataset, loss: Loss | None) -> tuple[Dataset, Classes | None]:
    """Targets of −1 and +1, as libsvm's files have, are two classes unless the loss wants numbers."""
    if not (_may_be_classes(loss) and dataset.layout.target_columns == 1):
        return dataset, None
    found: set[float] = set()
    for targets in targets_in_pieces(dataset):
        if (np.abs(targets) != 1).any():
            return dataset, None
        found.update(np.unique(targets).tolist())
    return (
        (MappedTargets(dataset, partial(encode_labels, _SIGNS)), _SIGNS)
        if len(found) == 2
        else (dataset, None)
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


def _as_labels(target: Data) -> np.ndarray:
    """A list is read as objects, since NumPy would turn a number or a NaN among names into a name."""
    return np.asarray(target, object) if isinstance(target, list | tuple) else np.asarray(target)


def _several_labels(place: str) -> InputError:
    return InputError(
        f"{place}: the target is a list of labels; give each row one label, or give a matrix with a column "
        "of zeros and ones for each label, as scikit-learn's MultiLabelBinarizer makes it"
    )


def encode_labels(
    classes: Classes, labels: np.ndarray, place: Place, allow_unknown: bool = False
) -> np.ndarray:
    known, given = {label: number for number, label in enumerate(classes.labels)}, labels.ravel().tolist()
    numbers = np.array(
        [
            UNKNOWN_CLASS if isinstance(label, _SEVERAL) else known.get(label, UNKNOWN_CLASS)
            for label in given
        ],
        np.float32,
    )
    example = classes.labels[0]
    for at in np.flatnonzero(numbers == UNKNOWN_CLASS).tolist():
        label, where = given[at], place(at // (labels.size // len(labels)))
        if isinstance(label, _SEVERAL):
            raise _several_labels(where)
        if not (isinstance(label, str) if isinstance(example, str) else _is_whole(label)):
            raise InputError(
                f"{where}: {label!r} is not the same kind of label as {example!r}; replace it or drop the row"
            )
        # Beside −1 and +1, a 0 is the other way to write two classes, and not a third class.
        if not allow_unknown or classes == _SIGNS:
            listed = ", ".join(map(repr, classes.labels[:_FEW_CLASSES]))
            raise InputError(f"{where}: the model has no class {label!r}; its classes include {listed}")
    return numbers.reshape(labels.shape)


def _is_whole(label: object) -> bool:
    return isinstance(label, int | float | np.number) and float(label).is_integer()


def mark_unknown_classes(dataset: Dataset, outputs: int) -> Dataset:
    """Class numbers that the model has no output for become `UNKNOWN_CLASS`."""
    return MappedTargets(dataset, lambda each, _: np.where(each < outputs, each, np.float32(UNKNOWN_CLASS)))
