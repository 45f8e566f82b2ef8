"""Adapts a recipe and its data to each other. The kernels trust whatever passes these checks."""

import logging
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType

import numpy as np

from ranvier.chess.board import BLACK_MOVES, RECORD_BYTES
from ranvier.chess.features import find_chess_features
from ranvier.chess.sampling import find_file_weights, weigh_positions
from ranvier.data import Dataset, Kind, adapt, draw_pass, read_in_order, summarize_targets
from ranvier.errors import InputError, quietly, spell, spell_option, spell_setting
from ranvier.plan.operands import FeatureSet
from ranvier.plan.operations import Plan
from ranvier.plan.samples import UNKNOWN_CLASS
from ranvier.preprocessing.scaling import vary_like_probabilities
from ranvier.preprocessing.windows import WithTargetsOfOne, read_word_numbers, window_features
from ranvier.readers.feature_functions import function_of
from ranvier.recipe import (
    BinaryCrossEntropy,
    DenseInput,
    HalfKP,
    Poisson,
    Ranking,
    Recipe,
    RecordsInput,
    Sampled,
    ScoreResult,
    SoftmaxCrossEntropy,
    SparseInput,
    WinDrawLoss,
    WordsInput,
    builtin,
    text,
)
from ranvier.recipe.inputs import Input
from ranvier.recipe.layers import WeightedLayer
from ranvier.recipe.losses import Loss
from ranvier.recipe.lowering import lower
from ranvier.recipe.section import MAX_UNITS

_MOST_GUESSED_CLASSES = 1000
LEAST_SAMPLES_A_CLASS = 5
_LEAST_STEPS_AN_EPOCH = 32
_LEAST_PICKED_BATCH = 8
_NO_CHANGES: Mapping[str, object] = MappingProxyType({})

log = logging.getLogger("ranvier")


def feature_set(input: Input) -> FeatureSet | None:
    """The feature set that a recipe's input names, if it names one. Equal inputs give the same object."""
    if isinstance(input, WordsInput):
        return window_features(input)
    if isinstance(input, RecordsInput):
        return function_of(input).feature_set
    return find_chess_features(input)


def make_plan(recipe: Recipe, *, training: bool, first_member: bool = False) -> Plan:
    return lower(recipe, feature_set(recipe.network_input), training=training, first_member=first_member)


def make_tensor_plan(recipe: Recipe) -> Plan:
    """A plan with the tensors of a run, which needs none of the user's functions that only training calls."""
    changes = {"skip_backward": None, "optimizer.transform": None}
    for position, layer in enumerate(recipe.layers):
        if "transform" in (getattr(layer, "optimizer", None) or ()):
            changes[f"layers.{position}.optimizer.transform"] = None
    return make_plan(text.apply_changes(recipe, changes), training=True)


def pick_recipe(
    dataset: Dataset, classifies: bool = False, given: Mapping[str, object] = _NO_CHANGES
) -> Recipe:
    """The built-in recipe that the data calls for. The caller makes the changes that the user has `given`."""
    name = _pick_name(dataset, classifies)
    changes: dict[str, float] = {}
    if dataset.layout.kind == "dense" and dataset.layout.byte_valued:
        first_block = np.asarray(dataset.read(0, int(dataset.blocks().edges[1])).inputs)
        if first_block.max() > 127:  # pixels, and not flags or small counts
            changes["input.scale"] = 1 / 255
    own_filter = {key: value for key, value in given.items() if key.partition(".")[0] == "filter"}
    recipe = text.apply_changes(builtin.find(name), own_filter)
    rows = _count_drawn(dataset, recipe) if own_filter else dataset.rows
    changes["batch_size"] = choose_batch_size(recipe.batch_size, rows)
    return announce_recipe(name, changes, given)


def _count_drawn(dataset: Dataset, recipe: Recipe) -> int:
    """About how many samples a pass has. The run says what the filter does when it applies it."""
    with quietly():
        kept = dataset.filtered(recipe.filter)
    weighed = weigh_positions(kept, recipe.filter, find_file_weights(kept, recipe.filter))
    return draw_pass(weighed, recipe.filter.skip, recipe.seed).rows


def choose_batch_size(batch_size: int, rows: int) -> int:
    while batch_size > _LEAST_PICKED_BATCH and batch_size * _LEAST_STEPS_AN_EPOCH > rows:
        batch_size //= 2
    return batch_size


def announce_recipe(
    name: str, changes: Mapping[str, object], given: Mapping[str, object] = _NO_CHANGES
) -> Recipe:
    """A built-in recipe with the data's changes. The choice is logged as the arguments that repeat it.

    The log leaves out what the user's own changes, `given`, will replace. The caller makes those.
    """
    recipe = builtin.find(name)
    changes = {key: value for key, value in changes.items() if value != getattr(recipe, key, None)}
    kept = {
        key: value
        for key, value in changes.items()
        if not any(f"{key}.".startswith(f"{own}.") for own in given)
    }
    flags = "".join(f" {spell_setting(key, value)}" for key, value in kept.items())
    settings = spell(flags, f", changes={kept!r}" if kept else "")
    others = f"; you set {', '.join(given)}" if given else ""
    log.info("Chosen from the data: %s%s%s", spell_option("recipe", name), settings, others)
    return text.apply_changes(recipe, changes)


def _pick_name(dataset: Dataset, classifies: bool) -> str:
    if dataset.layout.kind == "records":
        return "chess768"
    _require_targets(dataset)
    targets, columns = summarize_targets(dataset), dataset.layout.target_columns
    most_classes = np.clip(dataset.rows // LEAST_SAMPLES_A_CLASS, 2, _MOST_GUESSED_CLASSES)
    prefix = "sparse-" if dataset.layout.kind == "sparse" else ""
    if classifies or (columns == 1 and targets.whole and targets.min >= 0 and targets.max < most_classes):
        return f"{prefix}classifier"
    are_shares = columns > 1 and targets.min >= 0 and targets.max <= 1
    if are_shares and (targets.whole or vary_like_probabilities(dataset)):
        return f"{prefix}multilabel"
    return f"{prefix}regressor"


def infer_shapes(recipe: Recipe, dataset: Dataset, earlier: Recipe | None = None) -> Recipe:
    """Fill in the widths that a recipe leaves open: from the `earlier` one that it continues, or the data."""
    changes: dict[str, int] = {}
    if isinstance(recipe.input, DenseInput | SparseInput) and recipe.input.features is None:
        inherited = getattr(earlier.input, "features", None) if earlier else None
        changes["input.features"] = inherited or dataset.layout.features
    if isinstance(recipe.input, HalfKP) and recipe.input.mover_is_white is None:
        inherited = getattr(earlier.input, "mover_is_white", None) if earlier else None
        changes["input.mover_is_white"] = _lacks_colours(dataset) if inherited is None else inherited
    last = recipe.layers[-1]
    if isinstance(last, WeightedLayer) and last.units is None:
        inherited = getattr(earlier.layers[-1], "units", None) if earlier else None
        changes[f"layers.{len(recipe.layers) - 1}.units"] = inherited or _outputs_needed(recipe.loss, dataset)
    if isinstance(last, Sampled):
        if last.units is None:
            inherited = getattr(earlier.layers[-1], "units", None) if earlier else None
            changes[f"layers.{len(recipe.layers) - 1}.units"] = inherited or _count_labels(dataset)
        changes[f"layers.{len(recipe.layers) - 1}.most_labels"] = dataset.layout.target_columns or 1
    return text.apply_changes(recipe, changes)


def _count_labels(dataset: Dataset) -> int:
    _require_targets(dataset)
    checked = adapt(dataset, dataset.layout.kind, None, partial(_first_bad_label, MAX_UNITS))
    return max(2, int(summarize_targets(checked).max) + 1)


def _lacks_colours(dataset: Dataset) -> bool:
    """Whether a file has only White to move, as bulletformat has.

    The network must then read all data that way.
    """
    for part in (
        dataset.parts if dataset.layout.kind == "records" and dataset.layout.features == RECORD_BYTES else ()
    ):
        flags = np.asarray(next(read_in_order(part)).inputs)[:, -3:] @ [1, 2**8, 2**16]
        if not (flags == BLACK_MOVES).any():
            log.info(
                "%s does not record which colour is to move, so this network will always treat the side to "
                "move as White.",
                part.name,
            )
            return True
    return False


def _outputs_needed(loss: Loss, dataset: Dataset) -> int:
    if isinstance(loss, Ranking):
        return 1
    _require_targets(dataset)
    columns = dataset.layout.target_columns
    if isinstance(loss, ScoreResult):
        return 1
    if isinstance(loss, WinDrawLoss):
        return len(loss.OUTCOMES)
    if isinstance(loss, SoftmaxCrossEntropy) and columns == 1:
        checked = adapt(dataset, dataset.layout.kind, None, partial(_first_bad_target, loss, MAX_UNITS))
        return max(2, int(summarize_targets(checked).max) + 1)
    return columns


def adapt_inputs(dataset: Dataset, recipe: Recipe) -> Dataset:
    """The dataset, with its inputs in the form that a resolved recipe's network reads."""
    input = recipe.network_input
    if isinstance(input, DenseInput | SparseInput):
        kind: Kind = "dense" if isinstance(input, DenseInput) else "sparse"
        return adapt(dataset, kind, input.features)
    if isinstance(input, WordsInput) and dataset.layout.kind != "records":
        return read_word_numbers(dataset, input)
    features = feature_set(input)
    assert features
    return adapt(dataset, "records", features.record_bytes)


def adapt_examples(
    dataset: Dataset, recipe: Recipe, outputs: int, option: str = "target", *, allow_unknown: bool = False
) -> Dataset:
    """Inputs as the network reads them, and targets that suit the loss.

    A user gives those by the argument `option`. With `allow_unknown`, a class may be `UNKNOWN_CLASS`.
    """
    dataset = adapt_inputs(dataset, recipe)
    if isinstance(recipe.loss, Ranking) and not dataset.layout.target_columns:
        dataset = WithTargetsOfOne(dataset)
    return check_targets(dataset, recipe, outputs, option, allow_unknown=allow_unknown)


def check_targets(
    dataset: Dataset, recipe: Recipe, outputs: int, option: str = "target", *, allow_unknown: bool = False
) -> Dataset:
    """The dataset, which refuses any target that does not suit the loss."""
    _require_targets(dataset, option)
    if recipe.lists_labels:
        return adapt(dataset, dataset.layout.kind, None, partial(_first_bad_label, outputs))
    loss_name, wanted = recipe.loss.__struct_config__.tag, recipe.loss.target_columns(outputs)
    wanted = (1,) if isinstance(recipe.layers[-1], Sampled) else wanted
    if dataset.layout.target_columns not in wanted:
        raise InputError(
            f"{dataset.name} has {dataset.layout.target_columns} target column(s), but the loss "
            f"{loss_name} on {outputs} output(s) needs {' or '.join(map(str, wanted))}"
        )
    check = partial(_first_bad_target, recipe.loss, outputs, allow_unknown=allow_unknown)
    return adapt(dataset, dataset.layout.kind, None, check)


def apply_filter(dataset: Dataset, recipe: Recipe) -> Dataset:
    """The dataset without what the recipe's filter drops. Its reader does the random skipping."""
    kept = dataset.filtered(recipe.filter)
    if kept.rows != dataset.rows or recipe.filter.skip:
        share = min(kept.rows / dataset.rows, 1) * (1 - recipe.filter.skip)
        log.info("The filter keeps about %.3g%% of %s.", 100 * share, dataset.name)
    return kept


def _require_targets(dataset: Dataset, option: str = "target") -> None:
    if not dataset.layout.target_columns:
        raise InputError(f"{dataset.name} has no targets; give them with {spell_option(option)}")


def _first_bad_target(
    loss: Loss, outputs: int, targets: np.ndarray, *, allow_unknown: bool = False
) -> tuple[int, str] | None:
    if isinstance(loss, SoftmaxCrossEntropy) and targets.shape[1] == 1:
        wanted, most, whole = f"a class number from 0 to {outputs - 1}", outputs - 1, True
    elif isinstance(loss, SoftmaxCrossEntropy | BinaryCrossEntropy):
        wanted, most, whole = "a probability from 0 to 1", 1, False
    elif isinstance(loss, ScoreResult | WinDrawLoss):
        wanted, most, whole = "a game's result from 0 to 1", 1, False
        targets = targets[:, 1:]
    elif isinstance(loss, Poisson):
        wanted, most, whole = "a count or a rate of 0 or more", 2**127, False
    else:
        return None
    bad = (targets < 0) | (targets > most)
    if whole:
        bad |= targets != np.rint(targets)
    if allow_unknown:
        bad &= targets != UNKNOWN_CLASS
    if not bad.any():
        return None
    row, column = np.argwhere(bad)[0]
    return int(row), f"the target {targets[row, column]:.7g} is not {wanted}"


def _first_bad_label(outputs: int, targets: np.ndarray) -> tuple[int, str] | None:
    if not (bad := (targets < -1) | (targets >= outputs) | (targets != np.rint(targets))).any():
        return None
    row, column = np.argwhere(bad)[0]
    return int(
        row
    ), f"the target {targets[row, column]:.7g} is not a label number from 0 to {outputs - 1}, or -1"


def count_outputs(recipe: Recipe) -> int:
    return make_plan(recipe, training=True, first_member=True).outputs.width
