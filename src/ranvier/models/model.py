"""A trained network."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import msgspec
import numpy as np

from ranvier.backends.engine import Hardware, weights_of
from ranvier.cluster.ranks import ALONE, world
from ranvier.cluster.setup import share_machine, split_model
from ranvier.cluster.strategy import Strategy
from ranvier.cluster.tensors import Tensor
from ranvier.data import Data, Dataset, subsample
from ranvier.data.preprocessor import NOTHING_FITTED, Classes, Columns, Label, Preprocessor
from ranvier.errors import InputError, spell_option
from ranvier.export import ExportReport, Subject, find_export_format
from ranvier.models import tensor_file
from ranvier.models.checkpoint import Checkpoint
from ranvier.models.description import describe_model, list_roles, tabulate_history
from ranvier.models.destinations import place_for_export, place_for_model
from ranvier.models.epoch import Epoch
from ranvier.models.history import objective_of
from ranvier.models.importance import draw_rows, measure_importance, rank_columns
from ranvier.models.inference import Inference, intervals, predictions, probabilities, top_labels
from ranvier.models.metrics import Metrics, Scores, gives_probabilities
from ranvier.models.run_folder import MODEL_FILE
from ranvier.models.table_changes import change_reading
from ranvier.models.top_labels import check_top
from ranvier.plan.operations import Plan
from ranvier.plan.samples import Samples
from ranvier.preprocessing.decisions import change_decision, make_decider
from ranvier.preprocessing.shapes import count_outputs, make_tensor_plan
from ranvier.preprocessing.transform import check_fitted, transform_examples, transform_inputs
from ranvier.recipe import BinaryCrossEntropy, Recipe, SoftmaxCrossEntropy
from ranvier.system.forks import renew_after_fork

PathLike = str | os.PathLike[str]
_MOMENTS = "moments/"  # no layer's name has a slash
_MOST_SHUFFLED_ROWS = 20_000


class Model:
    """A network with its weights, as returned by `train` and `load`. Several threads may use it at once.

    `weights` holds read-only float32 arrays: `NAME.weights`, (inputs, units), and `NAME.bias`. A factorised
    table has its virtual rows at the end. `history` is empty for a model that was read from a model file. If
    the model is split among MPI ranks, each rank has some columns of the weights, and all ranks must make the
    same calls.
    """

    recipe: Recipe
    weights: Mapping[str, np.ndarray]
    history: list[Epoch]

    def __init__(
        self,
        recipe: Recipe,
        weights: Mapping[str, np.ndarray],
        history: Iterable[Epoch],
        hardware: Hardware,
        fitted: Preprocessor = NOTHING_FITTED,
        strategy: Strategy | None = None,
    ) -> None:
        self.recipe, self.fitted = recipe, fitted
        self.weights = MappingProxyType({name: _read_only(tensor) for name, tensor in weights.items()})
        self.history = list(history)
        self._hardware, self._strategy = hardware, strategy.of_models if strategy else Strategy()
        self._moments: Mapping[str, np.ndarray] = {}  # of the optimiser of an imported checkpoint
        self._lock = threading.Lock()
        self._opened: Inference | None = None
        renew_after_fork(self)

    @property
    def classes(self) -> tuple[Label, ...] | None:
        """The labels of `predict_proba`'s columns, or None if those are known only by their numbers."""
        return self.fitted.target.labels if isinstance(self.fitted.target, Classes) else None

    @property
    def roles(self) -> dict[str, str]:
        """What each column of the training table was used for. Empty if the model reads no table."""
        return list_roles(self.recipe, self.fitted)

    def history_frame(self) -> Any:
        """The history as a pandas DataFrame, with a row for each epoch."""
        import pandas as pd

        return pd.DataFrame(tabulate_history(self.history))

    def with_decision(self, *, positive: Label | None = None, threshold: float | None = None) -> "Model":
        """A copy that predicts the class `positive` where its probability reaches `threshold`."""
        if positive is None and threshold is None:
            return self
        model = self._with_recipe(change_decision(self.recipe, positive, threshold))
        make_decider(model.recipe, count_outputs(self.recipe), self.fitted)  # to refuse a mistake now
        return model

    def _with_recipe(self, recipe: Recipe) -> "Model":
        return Model(recipe, self.weights, self.history, self._hardware, self.fitted, self._strategy)

    def predict(self, data: Data, *, changes: Mapping[str, Any] | None = None) -> np.ndarray:
        """Predict classes, label probabilities, numbers or chess scores, depending on the loss.

        Chess scores are for the side to move. The shape is (samples,), or (samples, outputs) if there are
        several outputs. `changes` says how to read a table, as in `{"input.decimal": ","}`.
        """
        blocks = self._outputs(data, changes)
        return _join([predictions(self.recipe, self.fitted, each) for each in blocks])

    def predict_interval(
        self, data: Data, coverage: float = 0.9, *, changes: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        """Bounds that contain the fraction `coverage` of the targets, for rows like the training rows.

        The shape is (samples, 2), or (samples, targets, 2) if there are several targets.
        """
        blocks = self._outputs(data, changes)
        return _join([intervals(self.recipe, self.fitted, each, coverage) for each in blocks])

    def predict_proba(self, data: Data, *, changes: Mapping[str, Any] | None = None) -> np.ndarray:
        """The probability of each class or label, (samples, outputs)."""
        if not gives_probabilities(self.recipe.loss):
            raise InputError("only a model trained on a cross-entropy gives probabilities; use predict")
        blocks = self._outputs(data, changes)
        return _join([probabilities(self.recipe, self.fitted, each) for each in blocks])

    def predict_top(
        self, data: Data, k: int = 1, threshold: float = 0, *, changes: Mapping[str, Any] | None = None
    ) -> list[dict[Label, float]]:
        """Each sample's `k` most likely labels with their probabilities, without those below `threshold`."""
        self._check_top(k, "`k`")
        blocks = self._outputs(data, changes)
        return [row for each in blocks for row in top_labels(self.recipe, self.fitted, each, k, threshold)]

    def _check_top(self, k: int, option: str) -> None:
        if not isinstance(self.recipe.loss, SoftmaxCrossEntropy | BinaryCrossEntropy):
            raise InputError(f"{option} is for classifiers, but this model does not predict classes")
        check_top(k, option)

    def evaluate(
        self,
        data: Data,
        target: Data | None = None,
        *,
        sample_weight: Data | None = None,
        positive: Label | None = None,
        top: int | None = None,
        changes: Mapping[str, Any] | None = None,
    ) -> Scores:
        """A dictionary of `samples`, `loss`, and the metrics of a classifier or of a regressor.

        Its attribute `positive` is the positive class for `roc_auc` and the metrics after it. With two
        classes, the default is 1 or true if that is a label, and otherwise the rarer class. `top=k` adds the
        precision and the recall among each sample's `k` most likely labels.
        """
        if top is not None:
            self._check_top(top, spell_option("top"))
        width, recipe = (
            self._inference.predictor.plan.outputs.width,
            change_decision(self.recipe, positive, None),
        )
        metrics = Metrics(
            objective_of(self.recipe), width, self.fitted, recipe.positive, recipe.threshold, top=top
        )
        dataset = self._open_examples(data, target, sample_weight, changes)
        for samples, outputs in self._inference.blocks(dataset):
            metrics.add(samples, outputs)
        scores = metrics.result(dataset.name)
        metrics.warn_of_unknown_classes(dataset.name)
        return scores

    def importance(
        self,
        data: Data | None = None,
        target: Data | None = None,
        *,
        sample_weight: Data | None = None,
        changes: Mapping[str, Any] | None = None,
    ) -> dict[str, float]:
        """How much the loss rises when each column of a table is shuffled, with the largest rise first.

        Without `data`, it returns what the run measured on its held-out rows.
        """
        if not isinstance(columns := self.fitted.inputs, Columns):
            raise InputError(
                "importance is measured for a table's columns, but this model does not read tables"
            )
        if data is None:
            if not self.fitted.held_out.importance:
                raise InputError(
                    "the model has no stored importance, because its run had no held-out rows, is not "
                    "finished or was made by an earlier release; give it a table of new rows"
                )
            return rank_columns(columns, self.fitted.held_out.importance)
        dataset, seed = self._open_examples(data, target, sample_weight, changes), self.recipe.seed
        rows = draw_rows(dataset, _MOST_SHUFFLED_ROWS, seed)
        sum_losses = partial(self._inference.sum_losses, objective_of(self.recipe))
        return rank_columns(columns, measure_importance(columns, [rows], [sum_losses], seed).tolist())

    def _open_examples(
        self, data: Data, target: Data | None, sample_weight: Data | None, changes: Mapping[str, Any] | None
    ) -> Dataset:
        """Samples with the targets that the loss reads. Reports use it too."""
        outputs, recipe = self._inference.predictor.plan.outputs.width, change_reading(self.recipe, changes)
        with self._strategy.ranks.together():
            dataset = transform_examples(recipe, self.fitted, outputs, data, target, sample_weight)
        return subsample(dataset, recipe.filter.skip, recipe.seed)

    def export(
        self,
        path: PathLike,
        format: str,
        *,
        data: Data | None = None,
        changes: Mapping[str, Any] | None = None,
        overwrite: bool = False,
    ) -> ExportReport:
        """Write the network in another program's format, and check the file on the first rows of `data`."""
        self._refuse_if_split("exported")

        def first_block(data: Data) -> tuple[Samples, np.ndarray]:
            return next(self._inference.blocks(transform_inputs(self.recipe, self.fitted, data)))

        known, subject = find_export_format(format), Subject(self, data, first_block, self._hardware)
        return known.write(
            place_for_export(path, data, overwrite=overwrite),
            subject,
            known.settings_from(changes or {}, self.recipe),
        )

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a model file, which holds the recipe, the fitted preprocessing and the weights.

        If the model was imported from another trainer's checkpoint, the optimiser's moments are saved too.
        """
        header, plan = tensor_file.Header.of(self.recipe, self.fitted), make_tensor_plan(self.recipe)
        self._strategy.with_whole(
            plan,
            lambda whole: tensor_file.write(place_for_model(path, overwrite=overwrite), header, whole),
            {**self.weights, **{_MOMENTS + name: each for name, each in self._moments.items()}},
        )

    def _refuse_if_split(self, action: str) -> None:
        if self._strategy.ranks.size > 1:
            raise InputError(
                f"a model that is split among ranks cannot be {action}; save it, and load the file"
            )

    def _outputs(self, data: Data, changes: Mapping[str, Any] | None) -> Iterable[np.ndarray]:
        if (
            not (changes or isinstance(self.fitted.inputs, Columns))
            and (outputs := self._inference.outputs_at_once(data)) is not None
        ):
            return outputs
        with self._strategy.ranks.together():
            dataset = transform_inputs(change_reading(self.recipe, changes), self.fitted, data)
        return (outputs for _, outputs in self._inference.blocks(dataset))

    @property
    def _inference(self) -> Inference:
        with self._lock:
            if self._opened is None:
                self._opened = Inference(
                    self.recipe, self.weights, self._hardware, self._strategy, self.fitted.input_scaling
                )
                weakref.finalize(self, self._opened.close)
            return self._opened

    def _renew(self) -> None:
        """An engine that another thread was using at a fork is left half way through its work."""
        self._lock = threading.Lock()
        if self._opened and self._opened.is_in_use():
            self._opened = None

    def __repr__(self) -> str:
        return f"<ranvier.Model: {describe_model(self.recipe, self.fitted, self.weights)}>"

    def __getstate__(self) -> dict[str, Any]:
        """What a file would hold, as plain data, so that a pickle outlives changes to our classes."""
        self._refuse_if_split("copied")
        described = tensor_file.Header.of(self.recipe, self.fitted), self.history
        where = {"device": self._hardware.device, "threads": self._hardware.threads}
        state = {"described": msgspec.json.encode(described), "weights": dict(self.weights), **where}
        return state | {"checksum": _checksum_of_pickle(state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        origin = "the pickle"
        try:
            if "checksum" in state:
                tensor_file.check_checksum(origin, state["checksum"], _checksum_of_pickle(state))
            described, epochs = msgspec.json.decode(state["described"], type=tuple[msgspec.Raw, msgspec.Raw])
            header = tensor_file.decode_header(origin, bytes(described), has_checksum="checksum" in state)
            history = msgspec.json.decode(epochs, type=list[Epoch])
            weights, hardware = state["weights"], Hardware(state["device"], state["threads"])
        except (KeyError, AttributeError, TypeError, msgspec.DecodeError) as error:
            raise tensor_file.DamagedFileError(f"{origin}: its model is damaged ({error!r})") from None
        Model.__init__(self, header.decode_recipe(origin), weights, history, hardware, header.fitted)


def _checksum_of_pickle(state: Mapping[str, Any]) -> str:
    where = f"{state['device']} {state['threads']}".encode()
    return tensor_file.compute_checksum(state["described"] + where, state["weights"])


def load(path: PathLike, *, threads: int | None = None, device: str = "cpu", split: bool = False) -> Model:
    """Read a model file, a run's folder or a checkpoint.

    With `split`, each MPI rank loads some columns of the weights, and only the first rank needs the file.
    """
    ranks = world() if split else ALONE
    with ranks.together():
        hardware = share_machine(Hardware(device, threads), ranks).present()
        saved = ranks.on_leader(lambda: Saved.at(Path(path), lazily=ranks.size > 1))
        return saved.opened(hardware, split_model(saved.plan, ranks, hardware))[0]


def read_model(path: Path, hardware: Hardware) -> tuple[Model, Checkpoint | None]:
    """The model at a path, and the checkpoint that holds it if it is one."""
    return Saved.at(path).opened(hardware, Strategy())


@dataclass(frozen=True)
class Saved:
    """A model's file or a checkpoint, before it is known how ranks will share its tensors."""

    path: Path
    recipe: Recipe
    fitted: Preprocessor
    tensors: Mapping[str, Tensor]
    checkpoint: Checkpoint | None
    moments: Mapping[str, Tensor]  # of an imported checkpoint

    @classmethod
    def at(cls, path: Path, lazily: bool = False) -> "Saved":
        if path.is_dir():
            path /= MODEL_FILE
        header, tensors = tensor_file.read(path, lazily)
        checkpoint = None if header.run is None else Checkpoint.from_content(path, header, tensors)
        names = [name for name in tensors if name.startswith(_MOMENTS)]
        moments = {name.removeprefix(_MOMENTS): tensors.pop(name) for name in names}
        return cls(path, header.decode_recipe(path), header.fitted, tensors, checkpoint, moments)

    @cached_property
    def plan(self) -> Plan:
        with model_error_context(self.path):
            return make_tensor_plan(self.recipe)

    def opened(self, hardware: Hardware, strategy: Strategy) -> tuple[Model, Checkpoint | None]:
        plan, checkpoint = (
            strategy.part_of(self.plan),
            self.checkpoint and self.checkpoint.own(strategy, self.plan),
        )
        with model_error_context(self.path), np.errstate(over="ignore"):
            check_fitted(self.recipe, self.fitted, plan.outputs.width)
            weights = (
                weights_of(plan, checkpoint.tensors) if checkpoint else strategy.own(self.plan, self.tensors)
            )
            history = checkpoint.run.history if checkpoint else []
            model = Model(self.recipe, weights, history, hardware, self.fitted, strategy)
            shapes = {parameter.name: parameter.shape for parameter in plan.model_parameters}
            for name in sorted({*shapes, *weights}):
                shape, wanted = weights[name].shape if name in weights else None, shapes.get(name)
                if shape != wanted:
                    raise InputError(
                        f"the tensor {name} has the shape {shape}, but the recipe needs {wanted}"
                    )
                if not np.isfinite(model.weights[name]).all():
                    raise InputError(f"the tensor {name} holds a value that is not finite")
        return model, checkpoint


@contextmanager
def model_error_context(culprit: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{culprit}: {error}") from None


def _read_only(tensor: np.ndarray) -> np.ndarray:
    view = np.asarray(tensor, np.float32).view()
    view.flags.writeable = False
    return view


def _join(blocks: list[np.ndarray]) -> np.ndarray:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
