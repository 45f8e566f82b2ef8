"""A trained network."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from ranvier.backends.engine import Hardware, weights_of
from ranvier.data import Data, thinned
from ranvier.errors import InputError
from ranvier.export import ExportReport, Subject, format_named
from ranvier.fitted import NOTHING_FITTED, Classes, Fitted, Label, Standardized
from ranvier.recipe import BinaryCrossEntropy, Recipe, SoftmaxCrossEntropy, text
from ranvier.samples import Samples
from ranvier.training import tensor_file
from ranvier.training.callbacks import Epoch, clock_at
from ranvier.training.checkpoint import Checkpoint
from ranvier.training.feeding import check_fitted, examples_for, inputs_for
from ranvier.training.folder import MODEL_FILE
from ranvier.training.inference import Inference, predictions, probabilities
from ranvier.training.metrics import Metrics
from ranvier.training.suiting import plan_of

PathLike = str | os.PathLike[str]


class Model:
    """A network with its weights, as `train` and `load` give it. Several threads may use it at once.

    `weights` holds read-only float32 arrays: `NAME.weights`, (inputs, units), and `NAME.bias`. A factorised
    table has its virtual rows at the end. `history` is empty for a model that was read from a model file.
    """

    def __init__(
        self,
        recipe: Recipe,
        weights: Mapping[str, np.ndarray],
        history: Iterable[Epoch],
        hardware: Hardware,
        fitted: Fitted = NOTHING_FITTED,
    ) -> None:
        self.recipe, self.fitted = recipe, fitted
        self.weights = MappingProxyType({name: _read_only(tensor) for name, tensor in weights.items()})
        self.history = list(history)
        self._hardware = hardware
        self._lock = threading.Lock()
        self._opened: Inference | None = None

    @property
    def classes(self) -> tuple[Label, ...] | None:
        """The labels of `predict_proba`'s columns, or None if those are known only by their numbers."""
        return self.fitted.target.labels if isinstance(self.fitted.target, Classes) else None

    def predict(self, data: Data) -> np.ndarray:
        """Classes, probabilities of labels, numbers or the mover's scores, according to the loss.

        The shape is (samples,), or (samples, outputs) where there are several.
        """
        return np.concatenate([predictions(self.recipe, self.fitted, each) for each in self._outputs(data)])

    def predict_proba(self, data: Data) -> np.ndarray:
        """The probability of each class or label, (samples, outputs)."""
        if not isinstance(self.recipe.loss, SoftmaxCrossEntropy | BinaryCrossEntropy):
            raise InputError("only a model trained on a cross-entropy gives probabilities; use predict")
        return np.concatenate([probabilities(self.recipe, self.fitted, each) for each in self._outputs(data)])

    def evaluate(
        self, data: Data, target: Data | None = None, *, sample_weight: Data | None = None
    ) -> dict[str, float]:
        """`samples`, `loss`, and the metrics of a classifier or of a regressor."""
        # Just before the end, so that a scheduled loss has the value of the last epoch.
        end = clock_at(self.recipe, self.history, np.inf, np.nextafter(self.recipe.epochs, 0))
        unit = self.fitted.target.deviation if isinstance(self.fitted.target, Standardized) else 1
        metrics = Metrics(self.recipe.loss, end, unit=unit)
        for samples, outputs in self._labelled_outputs(data, target, sample_weight):
            metrics.add(samples, outputs)
        return metrics.result()

    def _labelled_outputs(
        self, data: Data, target: Data | None, sample_weight: Data | None = None
    ) -> Iterator[tuple[Samples, np.ndarray]]:
        """Samples with the targets that the loss reads, and their raw outputs. Reports use it too."""
        outputs = self._inference.predictor.plan.outputs.width
        source = examples_for(self.recipe, self.fitted, outputs, data, target, sample_weight)
        return self._inference.blocks(thinned(source, self.recipe.filter.skip, self.recipe.seed))

    def export(
        self,
        path: PathLike,
        format: str,
        *,
        data: Data | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> ExportReport:
        """Write the network in another program's format, and check the file on the first rows of `data`."""

        def first_block(data: Data) -> tuple[Samples, np.ndarray]:
            return next(self._inference.blocks(inputs_for(self.recipe, self.fitted, data)))

        known, subject = format_named(format), Subject(self, data, first_block)
        return known.write(_writable(path), subject, known.settings_from(settings or {}))

    def save(self, path: PathLike) -> None:
        """Write a model file, which holds the recipe, what was fitted and the weights, and nothing else."""
        tensor_file.write(_writable(path), tensor_file.Header.of(self.recipe, self.fitted), self.weights)

    def _outputs(self, data: Data) -> Iterator[np.ndarray]:
        source = inputs_for(self.recipe, self.fitted, data)
        return (outputs for _, outputs in self._inference.blocks(source))

    @property
    def _inference(self) -> Inference:
        with self._lock:
            if self._opened is None:
                self._opened = Inference(self.recipe, self.weights, self._hardware)
                weakref.finalize(self, self._opened.close)
            return self._opened

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as for another process, opens an engine of its own."""
        return Model, (self.recipe, dict(self.weights), self.history, self._hardware, self.fitted)


def load(path: PathLike, *, threads: int | None = None, device: str = "cpu") -> Model:
    """Read a model file, a run's folder or a checkpoint."""
    return read_model(Path(path), Hardware(device, threads))[0]


def read_model(path: Path, hardware: Hardware) -> tuple[Model, Checkpoint | None]:
    """The model at a path, and the checkpoint that holds it if it is one."""
    if path.is_dir():
        path /= MODEL_FILE
    header, tensors = tensor_file.read(path)
    checkpoint = None if header.run is None else Checkpoint.from_content(path, header, tensors)
    recipe = text.convert(header.recipe, Recipe, str(path))
    with blaming(path), np.errstate(over="ignore"):
        plan = plan_of(recipe, training=True)
        check_fitted(recipe, header.fitted, plan.outputs.width)
        weights = weights_of(plan, tensors) if checkpoint else tensors
        model = Model(recipe, weights, checkpoint.run.history if checkpoint else [], hardware, header.fitted)
        shapes = {parameter.name: parameter.shape for parameter in plan.model_parameters}
        for name in sorted({*shapes, *weights}):
            shape, wanted = weights[name].shape if name in weights else None, shapes.get(name)
            if shape != wanted:
                raise InputError(f"the tensor {name} has the shape {shape}, but the recipe needs {wanted}")
            if not np.isfinite(model.weights[name]).all():
                raise InputError(f"the tensor {name} holds a value that is not finite")
    return model, checkpoint


@contextmanager
def blaming(culprit: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{culprit}: {error}") from None


def _read_only(tensor: np.ndarray) -> np.ndarray:
    view = np.asarray(tensor, np.float32).view()
    view.flags.writeable = False
    return view


def _writable(path: PathLike) -> Path:
    path = Path(path)
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: is a folder or a device; name a file to write")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"{path}: its folder does not exist, or cannot be written to")
    return path
