"""A table that has been transformed, as a dataset."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ranvier.data import Dataset, Layout
from ranvier.data.cells import Cells, CellStore, cut_pages
from ranvier.data.dataset import digest
from ranvier.data.external_shuffle import shuffle_on_disk
from ranvier.data.permutation import derive_key
from ranvier.data.preprocessor import (
    CategoryColumn,
    Classes,
    Columns,
    HashedColumn,
    Preprocessor,
    TermsColumn,
    TextColumn,
)
from ranvier.errors import InputError, spell_setting, warn
from ranvier.plan.samples import UNKNOWN_CLASS, Samples
from ranvier.preprocessing.columns.features import Features, make_features
from ranvier.preprocessing.columns.split import Split
from ranvier.preprocessing.columns.statistics import Block, OutOfFold
from ranvier.preprocessing.columns.totals import refuse_totals
from ranvier.preprocessing.columns.transform import Transform, Unseen, has_label_lists
from ranvier.preprocessing.labels import weigh_by_class
from ranvier.readers.spellings import make_key
from ranvier.readers.table import Table
from ranvier.recipe import Poisson, Recipe, SparseInput, TableInput
from ranvier.recipe.layers.sampled import MAX_ROW_LABELS

# Shuffling a pile takes a few copies of it.
_PILES_A_BUFFER = 4
_BLOCK_CELLS = 2**21


@dataclass(frozen=True, eq=False)
class _Reading:
    """How stored cells become samples. After the inputs they hold the targets, any weight, and any fold."""

    columns: Columns
    layout: Layout  # without class weights and the column of folds
    out_of_fold: OutOfFold = field(default_factory=dict)
    class_weights: np.ndarray | None = None
    shows_folds: bool = False  # as `Recipe.reads_folds` asks
    holds_out_folds: bool = False
    lists_labels: bool = False


def _read_targets(cells: Cells, first: int, count: int, as_lists: bool = False) -> np.ndarray:
    """Labels get a column each, or `as_lists` their numbers are filled up with -1."""
    if first not in cells.words:
        return cells.values[:, first : first + count].astype(np.float32)
    lengths, labels = cells.values[:, first].astype(np.int64), cells.words[first]
    if as_lists:
        lists = np.full((len(cells), count), -1, np.float32)
        lists[np.arange(count) < lengths[:, np.newaxis]] = np.maximum(labels, -1)
        return lists
    targets = np.zeros((len(cells), count), np.float32)
    targets[np.repeat(np.arange(len(cells)), lengths)[labels >= 0], labels[labels >= 0]] = 1
    return targets


class TableDataset(Dataset):
    """It holds cells, and widens them to features as they are read. It outlives its `Table`."""

    def __init__(self, name: str, store: CellStore, reading: _Reading) -> None:
        self.name, self.rows, self._store, self._reading = name, store.rows, store, reading
        layout, columns = reading.layout, reading.columns
        self.layout = layout = replace(
            layout,
            features=layout.features + reading.shows_folds,
            weighted=layout.weighted or reading.class_weights is not None,
        )
        if reading.out_of_fold or reading.shows_folds:
            self._features = Features(
                columns, layout.kind == "sparse", reading.out_of_fold, reading.shows_folds
            )
        else:
            self._features = make_features(columns, layout.kind == "sparse")
        entries = self._features.entries + store.words / store.rows
        self.row_bytes = 4 * layout.features if layout.kind == "dense" else 8 + 8 * entries
        self.row_bytes += 4 * (layout.target_columns + layout.weighted)

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        cells, reading, count = self._store.read(start, stop), self._reading, self.layout.target_columns
        first = len(reading.columns.columns)
        targets, weights = _read_targets(cells, first, count, reading.lists_labels) if count else None, None
        after = first + (1 if cells.words.pop(first, None) is not None else count)
        if reading.layout.weighted:
            weights = cells.values[:, after].astype(np.float32)
        inputs = self._features.widen(cells)
        if reading.shows_folds and isinstance(inputs, np.ndarray):
            inputs[:, -1] = cells.values[:, -1] if reading.holds_out_folds else -1
        samples = Samples(inputs, targets, weights)
        return samples if reading.class_weights is None else weigh_by_class(samples, reading.class_weights)

    def as_predicted(self) -> "TableDataset":
        return TableDataset(self.name, self._store, replace(self._reading, out_of_fold={}, shows_folds=False))

    def place(self, row: int, *, of_target: bool = False) -> str:
        return self.name  # rows have been dropped and moved since

    @property
    def fingerprint(self) -> str:
        return digest(self.rows, self._store.checksum)

    def shuffle(self, recipe: Recipe) -> "TableDataset":
        """Shuffle row by row. The loader shuffles a table that is larger than its buffer only in blocks."""
        buffer_bytes = recipe.shuffle_buffer_mb * 2**20
        if not recipe.shuffle or self.size <= buffer_bytes:
            return self
        store, key = CellStore(), derive_key(recipe.seed, "table")
        piles = shuffle_on_disk(self._store.drain(), self._store.size, buffer_bytes / _PILES_A_BUFFER, key)
        for pile in piles:
            store.append(pile)
        return TableDataset(self.name, store, self._reading)


def _read_cells(
    table: Table, transform: Transform, fitted: Preprocessor, *, is_new: bool, labelled: bool
) -> Iterator[Cells]:
    """The table `is_new` unless the columns were fitted to it."""
    assert isinstance(fitted.inputs, Columns)
    if labelled or table.parts[0].format != "frame":  # a server's batch of rows has no totals
        known = (
            {make_key(label) for label in fitted.target.labels}
            if isinstance(fitted.target, Classes)
            else set()
        )
        known.update(*(each.values for each in fitted.inputs.columns if isinstance(each, CategoryColumn)))
        refuse_totals(table, transform, known if is_new else ())
    unseen = Unseen(table, fitted.inputs)
    has_terms = any(isinstance(each, TermsColumn) for each in fitted.inputs.columns)
    for cells in cut_pages(transform, min(_BLOCK_CELLS // len(table.names), 2**12 if has_terms else 2**16)):
        unseen.add(cells)
        yield cells
    if is_new:
        unseen.warn()


def read_inputs(table: Table, recipe: Recipe, fitted: Preprocessor) -> TableDataset:
    """Every row, in order."""
    assert isinstance(recipe.input, TableInput)
    store = CellStore()
    for cells in _read_cells(
        table, Transform(table, recipe.input, fitted, labelled=False), fitted, is_new=True, labelled=False
    ):
        store.append(cells)
    return TableDataset(table.name, store, _describe_reading(recipe, fitted, targets=0, weighted=False))


@dataclass(frozen=True)
class Datasets:
    training: TableDataset
    valid: TableDataset | None
    folds: dict[int, TableDataset]


@dataclass(frozen=True)
class Examples:
    """The cells of a table's rows that have a target. `folds` holds copies of some `training` rows."""

    name: str
    fitted: Preprocessor
    target_columns: int
    weighted: bool
    training: CellStore
    valid: CellStore | None
    folds: dict[int, CellStore]
    lists_labels: bool

    def read_training(self) -> Iterator[Block]:
        assert isinstance(self.fitted.inputs, Columns)
        rows, first = self.training.rows, len(self.fitted.inputs.columns)
        step = max(1, _BLOCK_CELLS // (first + self.target_columns + self.training.words // rows))
        for start in range(0, rows, step):
            cells = self.training.read(start, min(start + step, rows))
            after = first + (1 if first in cells.words else self.target_columns)
            weights = cells.values[:, after] if self.weighted else np.ones(len(cells))
            yield cells, _read_targets(cells, first, self.target_columns, self.lists_labels), weights

    def count_classes(self) -> np.ndarray:
        """The training rows of each class or label."""
        if not isinstance(classes := self.fitted.target, Classes):
            return np.zeros(0)
        sizes = np.zeros(len(classes.labels))
        for cells, *_ in self.read_training():
            first = len(self.fitted.inputs.columns) if isinstance(self.fitted.inputs, Columns) else 0
            if classes.several and first not in cells.words:
                sizes += cells.values[:, first : first + len(sizes)].sum(axis=0)
            else:
                numbers = cells.words.get(first, cells.values[:, first]).astype(np.intp)
                sizes += np.bincount(numbers[numbers >= 0], minlength=len(sizes))
        return sizes

    def open(
        self, recipe: Recipe, fitted: Preprocessor, out_of_fold: OutOfFold, class_weights: np.ndarray | None
    ) -> Datasets:
        plain = _describe_reading(recipe, fitted, targets=self.target_columns, weighted=self.weighted)
        of_valid = replace(plain, class_weights=class_weights)
        of_folds = replace(of_valid, out_of_fold=out_of_fold)
        of_training = replace(of_folds, shows_folds=recipe.reads_folds, holds_out_folds=bool(self.folds))
        return Datasets(
            TableDataset(self.name, self.training, of_training),
            TableDataset(self.name, self.valid, of_valid) if self.valid else None,
            {member: TableDataset(self.name, store, of_folds) for member, store in self.folds.items()},
        )


def read_examples(table: Table, recipe: Recipe, fitted: Preprocessor) -> TableDataset:
    """The rows that have a target, to evaluate on."""
    examples = store_examples(table, recipe, fitted, None, is_new=True)
    reading = _describe_reading(recipe, fitted, targets=examples.target_columns, weighted=examples.weighted)
    return TableDataset(table.name, examples.training, reading)


def store_examples(
    table: Table, recipe: Recipe, fitted: Preprocessor, split: Split | None, *, is_new: bool
) -> Examples:
    """Store the rows that have a target. If a `split` is given, they are for training."""
    settings = recipe.input
    assert isinstance(settings, TableInput) and isinstance(fitted.inputs, Columns)
    transform, held_out = Transform(table, settings, fitted, labelled=True), split and split.held_out
    training, valid = CellStore(), CellStore() if held_out else None
    folds = [CellStore() for _ in range(split.validating if split else 0)]
    first, listed = len(fitted.inputs.columns), has_label_lists(settings, fitted.target)
    start, longest, first_dropped, unknown = 0, 1, None, _UnknownLabels(table, settings, to_train=bool(split))
    for cells in _read_cells(table, transform, fitted, is_new=is_new, labelled=True):
        rows, targets = (
            range(start, start + len(cells)),
            cells.values[:, first : first + len(settings.targets)],
        )
        _check_targets(table, recipe, fitted, rows, targets, to_train=bool(split))
        if listed:
            unknown.add(rows, targets[:, 0], cells.words[first])
            longest = max(longest, _check_longest(table, recipe, rows, targets))
        lacking = targets == 0 if listed else np.isnan(targets)
        labelled = ~lacking.any(axis=1)
        if not (first_dropped or labelled.all()):
            first_dropped = _quote_first(table, settings, rows, lacking)
        if split and split.folds:
            cells = Cells(np.column_stack([cells.values, split.folds(rows)]), cells.words)
        is_valid = held_out(rows) if held_out else np.zeros(len(cells), bool)
        sides = [(training, ~is_valid), (valid, is_valid)]
        for store, side in sides + [(store, cells.values[:, -1] == at) for at, store in enumerate(folds)]:
            if store and (chosen := labelled & side).any():
                store.append(cells if chosen.all() else cells.take(np.flatnonzero(chosen)))
        start = rows.stop
    if not training.rows or (valid and not valid.rows) or (folds and not any(each.rows for each in folds)):
        which = "the training rows or the validation rows" if held_out or folds else "its rows"
        raise InputError(f"{table.name}: none of {which} has a value for the target {settings.target!r}")
    unknown.warn()
    if first_dropped:
        place, cell = first_dropped
        is_word = cell.strip() and isinstance(fitted.target, Classes) and not is_new and not settings.missing
        warn(
            f"leaving out {table.rows - training.rows - (valid.rows if valid else 0):,} row(s) with no "
            f"target, such as {place}."
            + f" If {cell!r} is a class, use {spell_setting('input.missing', [])}."
            * bool(is_word),
        )
    count = len(settings.targets)
    if listed and isinstance(fitted.target, Classes):
        count = longest if recipe.lists_labels else len(fitted.target.labels)
    filled = {member: store for member, store in enumerate(folds) if store.rows}
    return Examples(
        table.name, fitted, count, transform.weighted, training, valid, filled, recipe.lists_labels
    )


@dataclass
class _UnknownLabels:
    """Counts the rows whose lists have a label that the model has no output for."""

    table: Table
    settings: TableInput
    to_train: bool
    count: int = 0
    first: str = ""

    def add(self, rows: range, lengths: np.ndarray, labels: np.ndarray) -> None:
        found = np.unique(np.repeat(rows, lengths.astype(np.intp))[labels == UNKNOWN_CLASS])
        self.count += len(found)
        if len(found) and not self.first:
            place, cell = self.table.quote(found[0], self.table.position(self.settings.targets[0]))
            self.first = f"{place}: {cell!r}"
            if self.to_train:
                raise InputError(f"{self.first} has a label that the model was not trained on")

    def warn(self) -> None:
        if self.count:
            warn(
                f"{self.count:,} of {self.table.rows:,} rows have a label that the model was not trained on, "
                f"such as {self.first}. The metrics leave those labels out."
            )


def _check_targets(
    table: Table, recipe: Recipe, fitted: Preprocessor, rows: range, targets: np.ndarray, *, to_train: bool
) -> None:
    assert isinstance(recipe.input, TableInput)
    if to_train and isinstance(fitted.target, Classes) and (unknown := targets == UNKNOWN_CLASS).any():
        place, cell = _quote_first(table, recipe.input, rows, unknown)
        raise InputError(f"{place}: {cell!r} is not one of the classes that the model was trained on")
    if isinstance(recipe.loss, Poisson) and (targets < 0).any():
        place, cell = _quote_first(table, recipe.input, rows, targets < 0)
        raise InputError(f"{place}: {cell!r} is not a count or a rate of 0 or more")


def _check_longest(table: Table, recipe: Recipe, rows: range, lengths: np.ndarray) -> int:
    assert isinstance(recipe.input, TableInput)
    if recipe.lists_labels and lengths.max() > MAX_ROW_LABELS:
        place, _ = _quote_first(table, recipe.input, rows, lengths > MAX_ROW_LABELS)
        raise InputError(f"{place}: with a sampled layer, a row can have at most {MAX_ROW_LABELS:,} labels")
    return int(lengths.max())


def _quote_first(table: Table, settings: TableInput, rows: range, marked: np.ndarray) -> tuple[str, str]:
    """The place and the text of the first target that is marked."""
    row, target = np.argwhere(marked)[0]
    return table.quote(rows[row], table.position(settings.targets[target]))


def _describe_reading(recipe: Recipe, fitted: Preprocessor, *, targets: int, weighted: bool) -> _Reading:
    assert isinstance(fitted.inputs, Columns)
    is_sparse = isinstance(recipe.network_input, SparseInput)
    if not is_sparse and any(
        isinstance(each, HashedColumn | TextColumn) or (isinstance(each, TermsColumn) and not each.one_hot)
        for each in fitted.inputs.columns
    ):
        raise InputError("the model has hashed columns, which need a sparse first layer")
    layout = Layout("sparse" if is_sparse else "dense", fitted.inputs.width, targets, weighted)
    return _Reading(fitted.inputs, layout, lists_labels=recipe.lists_labels)
