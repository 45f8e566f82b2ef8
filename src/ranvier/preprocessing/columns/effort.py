"""Picks a table's recipe, and sizes it to the table."""

from collections.abc import Mapping

from ranvier.preprocessing.columns.classes import Labels
from ranvier.preprocessing.columns.schema import Schema
from ranvier.preprocessing.columns.statistics import MOST_REGRESSIONS
from ranvier.preprocessing.shapes import choose_batch_size
from ranvier.recipe import Recipe, TableInput, builtin
from ranvier.recipe.schedules import highest

# A large table gets larger batches, fewer epochs and fewer members, to keep within these.
_MOST_STEPS_AN_EPOCH, _MOST_SPARSE_STEPS_AN_EPOCH, _MOST_BATCH = 128, 2048, 4096
_MOST_SAMPLES, _LEAST_EPOCHS = 3 * 10**7, 2
_MOST_MEMBER_ROWS = 600_000
# A wide table gets fewer ramps for each number.
_MOST_RAMPS = 1600
_LEAST_ROWS_A_BIN = 10
_MOST_LINEAR_CLASSES, _MOST_SCORED_CLASSES = 128, 5000
# Held-out texts only measure the loss and fit a temperature, and each costs an output for every class.
_LEAST_VALIDATED_ROWS, _MOST_VALIDATED_ROWS, _MOST_VALIDATED_OUTPUTS = 200, 10_000, 5 * 10**7
_LEAST_ROWS_TO_VALIDATE = 20
_LOSSES_OF_NUMBERS = ("squared-error", "absolute-error", "quantile", "poisson", "custom")


def pick_recipe(
    schema: Schema, labels: Labels, given: Mapping[str, object], vector_width: int
) -> tuple[str, dict[str, object]]:
    """A built-in recipe's name, and the changes that adapt it to the table. The user's are `given`.

    `vector_width` is that of the pretrained word vectors, or 0 without any.
    """
    loss = given.get("loss.type") or _find_type(given.get("loss"))
    classes = len(labels.classes.labels) if schema.has_classes and loss not in _LOSSES_OF_NUMBERS else 0
    # A table's network hears of only a few classes from a text.
    texts = schema.find("text")
    if texts and (vector_width or classes > MOST_REGRESSIONS or (classes and texts == schema.inputs)):
        name, changes = _pick_for_text(schema, classes, vector_width)
    else:
        name, changes = _pick_for_table(schema, "classifier" if classes else "regressor")
    if classes and labels.are_several:
        changes["loss.type"] = "binary-cross-entropy"
        changes |= {} if schema.table.is_lines else {"threshold": 0.5}
        changes |= {"fit_temperature": False} if name == "text-sampled" else {}
        # A label must now pass 0.5 by itself, and not only beat the others.
        changes |= (
            {"epochs": 2 * builtin.find(name).epochs} if name in ("text-embedding", "text-sampled") else {}
        )
    return name, changes


def _pick_for_text(schema: Schema, classes: int, vector_width: int) -> tuple[str, dict[str, object]]:
    # The linear classifier's long steps suit only a text's own features.
    is_linear = classes <= _MOST_LINEAR_CLASSES and schema.find("text") == schema.inputs
    name = "text-classifier" if is_linear and not vector_width else "text-embedding"
    name = "text-sampled" if classes > _MOST_SCORED_CLASSES and len(schema.targets) == 1 else name
    recipe, rows = builtin.find(name), schema.table.rows
    batch_size = choose_batch_size(recipe.batch_size, rows)
    changes: dict[str, object] = {"batch_size": batch_size}
    if vector_width:
        changes["layers.0.units"] = vector_width
        changes |= {} if classes else {"loss.type": "squared-error", "fit_temperature": False, "patience": 2}
    if name == "text-classifier" and batch_size < recipe.batch_size:
        start = highest(recipe.optimizer.learning_rate) * batch_size / recipe.batch_size
        changes["optimizer.learning_rate"] = {"type": "linear", "start": start}
    if classes:
        most = max(_MOST_VALIDATED_OUTPUTS // classes, _LEAST_VALIDATED_ROWS)
        share = float(f"{min(most, _MOST_VALIDATED_ROWS) / rows:.2g}")
        changes["valid_fraction"] = (
            min(recipe.valid_fraction, share) if rows >= _LEAST_ROWS_TO_VALIDATE else 0
        )
    return name, changes


def _pick_for_table(schema: Schema, task: str) -> tuple[str, dict[str, object]]:
    is_sparse = bool(schema.find_hashed(schema.settings.max_categories))
    name, rows = f"{'sparse-' * is_sparse}table-{task}", schema.table.rows
    recipe = builtin.find(name)
    batch_size = _choose_batch_size(recipe.batch_size, rows, is_sparse)
    epochs = min(recipe.epochs, max(_MOST_SAMPLES // rows, _LEAST_EPOCHS))
    changes: dict[str, object] = {
        "batch_size": batch_size,
        "epochs": epochs,
        "patience": min(recipe.patience or epochs, max(epochs // 2, 1)),
        "members": min(recipe.members, max(_MOST_MEMBER_ROWS // rows, 1)),
    }
    return name, changes | _choose_bins(schema, recipe)


def _choose_batch_size(usual: int, rows: int, is_sparse: bool) -> int:
    if is_sparse:
        batch_size, steps, growth = choose_batch_size(usual, rows), _MOST_SPARSE_STEPS_AN_EPOCH, 1.0
    else:  # half as many steps suit an ensemble, and a larger table gets more of them as well as larger ones
        batch_size, steps, growth = choose_batch_size(usual, 2 * rows), _MOST_STEPS_AN_EPOCH, 1.5
    while batch_size < _MOST_BATCH and batch_size * steps < rows:
        batch_size, steps = 2 * batch_size, int(steps * growth)
    return batch_size


def _find_type(loss: object) -> object:
    config = getattr(loss, "__struct_config__", None)
    return loss.get("type") if isinstance(loss, Mapping) else config and config.tag


def _choose_bins(schema: Schema, recipe: Recipe) -> dict[str, object]:
    assert isinstance(recipe.input, TableInput)
    steps = [schema.profiles[at].distinct - 1 for at in schema.find("number", "date")]
    bins = min(recipe.input.bins, schema.table.rows // _LEAST_ROWS_A_BIN)
    while bins and sum(min(each, bins) for each in steps if each > 1) > _MOST_RAMPS:
        bins -= 1
    return {} if bins == recipe.input.bins else {"input.bins": bins}
