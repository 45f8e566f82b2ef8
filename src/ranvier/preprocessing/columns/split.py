"""Which rows of a table are held out, and which fold each other row is in.

Rows are equal if the network would read the same of them.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
from msgspec import structs

from ranvier.data.cells import Cells
from ranvier.data.holdout import (
    MOST_DISCRETE_VALUES,
    MOST_GROUPED_ROWS,
    Folds,
    Hashes,
    HeldOut,
    choose_folds,
    count_held_out,
    describe_empty_side,
    hash_ragged,
    hash_rows,
)
from ranvier.data.permutation import derive_key, random_bits
from ranvier.data.preprocessor import (
    MOST_BUCKETS,
    CategoryColumn,
    Column,
    Columns,
    Cuts,
    HashedColumn,
    Preprocessor,
    TermsColumn,
    TextColumn,
)
from ranvier.errors import InputError, spell_option, warn
from ranvier.preprocessing.columns.hashing import hash_categories, hash_keys
from ranvier.preprocessing.columns.numbers import read_numbers
from ranvier.preprocessing.columns.transform import Transform
from ranvier.preprocessing.request import Request
from ranvier.readers.columns import take_rows
from ranvier.readers.table import Block, Table
from ranvier.recipe import Recipe, SoftmaxCrossEntropy, TableInput
from ranvier.recipe.members import MAX_MEMBERS

_LABEL = HashedColumn(name="", buckets=1, hash="fnv", fold_case=False, missing=())
_GROUP = HashedColumn(name="", buckets=1, hash="fnv", missing=("",))
_USUAL_FOLDS, _OTHER_SEED = 10, 0x9E3779B9


@dataclass(frozen=True)
class Split:
    """`held_out` rows only validate. The others lie in `folds`, if the recipe needs those.

    Each of an ensemble's first `validating` members holds out the fold with its number.
    """

    held_out: HeldOut | None = None
    folds: Folds | None = None
    fold_count: int = 0
    validating: int = 0
    cuts: Cuts | None = None


def split_rows(table: Table, request: Request, recipe: Recipe, columns: Columns) -> Split:
    """Split the rows. No fitted column is used, so the split is the same before fitting and on resuming."""
    settings, share, split = recipe.input, request.valid_fraction(recipe), Split()
    assert isinstance(settings, TableInput)
    if recipe.valid_last and "group" in settings.roles.values():
        raise InputError("recipe: valid_last holds out the last rows, so it cannot keep groups together")

    def deal(shares: Sequence[float], earlier: Cuts) -> tuple[Folds, Cuts]:
        hashes, combinations = _hash_rows(table, settings, columns)
        return choose_folds(hashes, table.rows, shares, earlier, combinations)

    if share and recipe.reads_folds and request.valid is None and not recipe.valid_last:
        if table.rows < 2:
            raise InputError(describe_empty_side(table.name, table.rows, share, to_train=False))
        count = min(max(round(1 / share), recipe.members), MAX_MEMBERS)
        folds, cuts = _deal_as_before(deal, (1 / count,) * count, recipe.members, table, request, recipe)
        return Split(None, folds, count, recipe.members, cuts)
    if share is not None and (recipe.valid_last or not request.splits_by_content):
        split = Split(_hold_out_by_place(table.name, table.rows, share, recipe))
    elif share is not None:
        count_held_out(table.name, table.rows, share)
        sides, cuts = _deal_as_before(deal, (share, 1 - share), 1, table, request, recipe)
        split = Split(lambda rows: sides(rows) == 0, cuts=cuts)
        if isinstance(recipe.loss, SoftmaxCrossEntropy) and "group" not in settings.roles.values():
            split = _keep_every_class(table, table.position(settings.targets[0], " to be the target"), split)
    if not settings.target_statistics:
        return split
    # With the seed of the cuts, the first fold would be the rows that are held out.
    folds = deal((1 / _USUAL_FOLDS,) * _USUAL_FOLDS, Cuts(seed=recipe.seed ^ _OTHER_SEED))[0]
    return replace(split, folds=folds, fold_count=_USUAL_FOLDS)


def _keep_every_class(table: Table, target: int, split: Split) -> Split:
    """The rows of a class that would otherwise never be trained on are not held out."""
    if not split.held_out or table.rows > MOST_GROUPED_ROWS:
        return split
    labels = np.concatenate(
        list(table.map_blocks(lambda block: hash_categories(block.columns[target], _GROUP, ())))
    )
    held_out = split.held_out(range(table.rows))
    held_out[held_out] = np.isin(labels[held_out], labels[~held_out])
    return replace(
        split, held_out=(lambda rows: held_out[rows.start : rows.stop]) if held_out.any() else None
    )


def _deal_as_before(
    deal: Callable[[Sequence[float], Cuts], tuple[Folds, Cuts]],
    shares: tuple[float, ...],
    validating: int,
    table: Table,
    request: Request,
    recipe: Recipe,
) -> tuple[Folds, Cuts]:
    """A run that continues a model reuses its cuts, so it does not validate on rows the model has seen."""
    if (earlier := request.fitted.cuts) and earlier.shares == shares:
        folds, cuts = deal(shares, earlier)
        sizes = np.bincount(folds(range(table.rows)))
        if np.count_nonzero(sizes) > 1 and sizes[:validating].any():
            return folds, cuts
    if request.earlier:
        warn(
            f"the held-out rows of {table.name} are not chosen as in the run that trained the model. If the "
            "model has trained on some of them, valid_loss, intervals and importance will be too optimistic; "
            f"validate on new rows with {spell_option('valid')}."
        )
    return deal(shares, Cuts(seed=recipe.seed))


def _hash_rows(table: Table, settings: TableInput, columns: Columns) -> tuple[Iterable[Hashes], float | None]:
    """The arguments that say which rows belong together."""
    if groups := [name for name, role in settings.roles.items() if role == "group"]:
        return _hash_groups(table, groups), None
    columns = structs.replace(columns, columns=tuple(map(_unfit, columns.columns)))
    transform = Transform(table, settings, Preprocessor(inputs=columns), labelled=False)
    targets = [table.position(name, " to be the target") for name in settings.targets]

    def hash_target(block: Block, target: int) -> np.ndarray:
        numbers = read_numbers(block.columns[target], columns.decimal)
        hashes = hash_rows(numbers.reshape(-1, 1).copy())
        if len(labelled := np.flatnonzero(np.isinf(numbers))):
            hashes[labelled] = hash_categories(take_rows(block.columns[target], labelled), _LABEL, ())
        return hashes

    def hash_block(block: Block) -> Hashes:
        cells = transform.read(block)
        inputs = hash_rows(cells.values)
        for index, words in cells.words.items():
            starts = np.append(0, np.cumsum(cells.values[:, index], dtype=np.int64))
            inputs = random_bits(inputs, hash_ragged(starts, words, None))
        return inputs, reduce(random_bits, (hash_target(block, each) for each in targets))

    has_text = any(isinstance(each, TermsColumn) for each in columns.columns)
    combinations = math.inf if has_text else _count_combinations(transform.read(table.sample), columns)
    return table.map_blocks(hash_block), combinations


def _hash_groups(table: Table, names: Sequence[str]) -> Iterable[Hashes]:
    if len(names) > 1:
        raise InputError("recipe: input.roles has more than one group")
    at = table.position(names[0], " to be the group")

    def hash_block(block: Block) -> Hashes:
        hashes = hash_categories(block.columns[at], _GROUP, ())
        alone = hashes == hash_keys([""], "fnv")  # a row with no group is one of its own
        hashes[alone] = np.asarray(block.rows)[alone]
        return hashes, hashes

    if len(np.unique(hash_block(table.sample)[0])) < 2:
        raise InputError(f"{table.name}: the column {names[0]!r} has only one group, so none can be held out")
    return table.map_blocks(hash_block)


def _unfit(column: Column) -> Column:
    match column:
        case CategoryColumn() | HashedColumn():
            return HashedColumn(
                name=column.name,
                buckets=MOST_BUCKETS,
                hash="fnv",
                fold_case=column.fold_case,
                missing=column.missing,
            )
        case TextColumn() | TermsColumn():  # its words alone are much quicker to read
            return TermsColumn(name=column.name, ngrams=1, fold_case=column.fold_case)
    return column


def _count_combinations(sample: Cells, columns: Columns) -> float:
    """How many different rows of inputs the columns allow."""
    combinations = 1.0
    for column, values in zip(columns.columns, sample.values.T, strict=True):
        if combinations < math.inf:
            count = len(np.unique(values))
            combinations *= (
                count if isinstance(column, HashedColumn) or count <= MOST_DISCRETE_VALUES else math.inf
            )
    return combinations


def _hold_out_by_place(name: str, rows: int, share: float, recipe: Recipe) -> HeldOut:
    """The last rows, or for a resumed run of format 1 a row of each stretch."""
    count = count_held_out(name, rows, share)
    if recipe.valid_last:
        return lambda part: np.arange(part.start, part.stop) >= rows - count
    return partial(_pick_one_a_stretch, rows, count, derive_key(recipe.seed, "split"))


def _pick_one_a_stretch(rows: int, stretches: int, key: int, part: range) -> np.ndarray:
    row = np.arange(part.start, part.stop)
    stretch = row * stretches // rows
    first, end = (-(-each * rows // stretches) for each in (stretch, stretch + 1))
    lots = (random_bits(np.uint64(key), stretch.astype(np.uint64)) >> np.uint64(1)).astype(np.int64)
    return np.asarray(row == first + lots % (end - first))
