"""Training a step at a time, for a caller who has a loop of their own."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ranvier.backends.engine import Hardware, Learner
from ranvier.backends.reference.executor import ReferenceExecutor
from ranvier.backends.scheduler import Scheduler
from ranvier.data import Data
from ranvier.data.preprocessor import NOTHING_FITTED, Preprocessor
from ranvier.errors import InputError, TrainingError
from ranvier.models.memory import check_memory
from ranvier.models.model import Model, PathLike
from ranvier.plan.builder import Builder
from ranvier.plan.initial import Given
from ranvier.plan.operands import GradientOf, Operand, Parameter, Value
from ranvier.plan.operations import HostStage, Plan
from ranvier.plan.samples import Order, Samples
from ranvier.preprocessing.frames import find_names, find_target_names
from ranvier.preprocessing.labels import open_labelled
from ranvier.preprocessing.scaling import warn_of_unusual_values
from ranvier.preprocessing.shapes import adapt_examples, infer_shapes, make_plan
from ranvier.recipe import DenseInput, Recipe, SparseInput, TableInput, builtin, text
from ranvier.recipe.optimizers.updates import lower_updates
from ranvier.recipe.recipe import Optimizer
from ranvier.recipe.section import MAX_BATCH_SIZE


class Trainer:
    """A network that takes one step for each batch that it is given.

    Widths that the recipe does not give are taken from the first batch.
    """

    def __init__(self, recipe: Recipe | PathLike, *, threads: int | None = None, device: str = "cpu") -> None:
        self._recipe, self._hardware = builtin.find(recipe), Hardware(device, threads).present()
        self._learner: Learner | None = None
        self._fitted = NOTHING_FITTED
        if isinstance(self._recipe.input, TableInput):
            raise InputError(
                "a table's preprocessing must be fitted to all of its rows, so use `train` instead of Trainer"
            )
        if self._recipe.workers:
            raise InputError("Trainer takes one step at a time, so it cannot use `workers`; remove that key")
        _refuse_plateaus(text.plain(self._recipe))

    def step(
        self,
        data: Data,
        target: Data | None = None,
        *,
        sample_weight: Data | None = None,
        epochs_done: float = 0,
    ) -> float:
        """Take one step on all these rows, and return their mean loss before the step.

        `epochs_done` tells the schedules how far training has come, and may be fractional.
        """
        if not self._learner and isinstance(self._recipe.input, DenseInput | SparseInput):
            self._fitted = Preprocessor(inputs=find_names(data), target_names=find_target_names(target))
        time, dataset = (
            _time(epochs_done),
            open_labelled(data, target, sample_weight, self._recipe.input, self._fitted),
        )
        if dataset.rows > MAX_BATCH_SIZE:
            raise InputError(
                f"{dataset.name} has {dataset.rows:,} rows; a batch can hold at most {MAX_BATCH_SIZE:,}"
            )
        recipe = self._recipe if self._learner else infer_shapes(self._recipe, dataset)
        plan = self._learner.plan if self._learner else make_plan(recipe, training=True)
        samples = adapt_examples(dataset, recipe, plan.outputs.width).read(0, dataset.slots)
        if not self._learner or len(samples) > plan.batch_size:
            check_memory(plan := replace(plan, batch_size=max(len(samples), plan.batch_size)))
        if not self._learner:
            warn_of_unusual_values(dataset, recipe)
            self._recipe, self._learner = recipe, Learner(plan, recipe.seed, self._hardware)
            weakref.finalize(self, self._learner.close)
        elif plan is not self._learner.plan:
            self._learner.switch_to(plan)
        (loss,), (weight,) = self._learner.train(samples, np.arange(len(samples)), time, recipe.epochs)
        if not np.isfinite(loss):
            raise TrainingError("training diverged: the loss is no longer finite; try a lower learning_rate")
        return float(loss / weight) if weight else 0.0

    @property
    def model(self) -> Model:
        """A copy of the network as it is now."""
        if not self._learner:
            raise InputError("there is no model before the first step")
        return Model(self._recipe, self._learner.weights(), [], self._hardware, self._fitted)


class Updater:
    """Applies an optimiser to your own NumPy arrays, in place. `epochs` is the length of the schedules."""

    def __init__(self, optimizer: Optimizer, arrays: Sequence[np.ndarray], *, epochs: float = 1) -> None:
        optimizer = text.convert(text.plain(optimizer), Optimizer, "optimizer")
        if optimizer.needs_layers or optimizer.averaging != 1:
            raise InputError(
                "this optimiser needs a network's inputs, output gradients or model, but Updater has only "
                "the gradients; use Trainer or `train`"
            )
        _refuse_plateaus(text.plain(optimizer))
        if not epochs > 0:
            raise InputError(f"`epochs` must be above 0, not {epochs}")
        if not (isinstance(arrays, Sequence) and arrays):
            raise InputError("`arrays` must be a list of one or more arrays, such as [weights, bias]")
        for place, array in enumerate(arrays):
            if not (
                isinstance(array, np.ndarray)
                and array.dtype.kind == "f"
                and array.size
                and array.flags.carray
            ):
                raise InputError(f"array {place} must be a NumPy array of floats, contiguous and writable")
        self._shapes: list[tuple[int, ...]] = [array.shape for array in arrays]
        self._epochs: float = epochs
        self._gradients: Sequence[np.ndarray] = []
        builder = Builder(training=True, seed=0)
        views = [
            array.reshape(-1, array.shape[-1]) if array.ndim > 1 else array.reshape(-1) for array in arrays
        ]
        borrowed = {f"array{place}.values": view for place, view in enumerate(views)}
        for name, view in borrowed.items():
            builder.shared(Parameter(name, view.shape, Given(0)), learns=True)
        builder.add(
            HostStage("the gradients", self._hand_over, writes=tuple(map(GradientOf, builder.trained)))
        )
        lower_updates(builder, dict.fromkeys(builder.trained, optimizer), optimizer)
        parts = tuple(builder.operations), tuple(builder.parameters), tuple(builder.settings)
        self._plan: Plan = Plan(*parts, Value(1), Value(1), batch_size=1)
        self._scheduler: Scheduler = Scheduler(self._plan)
        self._executor: ReferenceExecutor = ReferenceExecutor(self._plan, borrowed)

    def step(self, gradients: Sequence[np.ndarray], *, epochs_done: float = 0) -> None:
        """Take a step, given the gradient of the loss for each array. Schedules use `epochs_done`."""
        if (shapes := [np.shape(each) for each in gradients]) != self._shapes:
            raise InputError(f"the gradients have the shapes {shapes}, but the arrays have {self._shapes}")
        self._gradients, one = gradients, np.ones(1)
        settings = self._scheduler.advance(self._plan, one, one, _time(epochs_done), self._epochs)
        self._executor.train(Samples(np.zeros((1, 1))), Order(1, np.arange), settings)

    def _hand_over(self, settings: np.ndarray, arrays: Mapping[Operand, np.ndarray]) -> None:
        for place, gradient in zip(arrays.values(), self._gradients, strict=True):
            place[...] = np.reshape(gradient, place.shape)


def _time(epochs_done: float) -> np.ndarray:
    if not 0 <= epochs_done < np.inf:
        raise InputError(f"`epochs_done` must be a finite number of 0 or more, not {epochs_done}")
    return np.array([epochs_done])


def _refuse_plateaus(data: object) -> None:
    if isinstance(data, dict) and data.get("type") == "plateau":
        raise InputError("a plateau schedule needs each epoch's loss, so it works only with `train`")
    if isinstance(data, dict | list | tuple):
        for part in data.values() if isinstance(data, dict) else data:
            _refuse_plateaus(part)
