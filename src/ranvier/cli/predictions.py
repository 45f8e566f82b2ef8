"""Predictions as CSV."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from ranvier.data import Data
from ranvier.data.preprocessor import Classes, Columns
from ranvier.errors import InputError
from ranvier.models.inference import intervals, predictions, probabilities, top_labels
from ranvier.models.model import Model
from ranvier.preprocessing.shapes import adapt_inputs
from ranvier.preprocessing.transform import transform_inputs
from ranvier.readers.datasets import read_table
from ranvier.recipe import SoftmaxCrossEntropy, TableInput, WinDrawLoss

if TYPE_CHECKING:
    from ranvier.readers.table import Table

_MOST_PROBABILITIES = 1000
# What a spreadsheet would compute: not a lone sign, nor a signed number.
_FORMULA = re.compile(r"\s*(?![-+][\d.,]*([eE][-+]?\d+)?\s*\Z)[-+=@]")


@dataclass(frozen=True)
class Answer:
    """What to print for a sample. With `top`, that many labels, without those below `least`."""

    ids: Sequence[str] = ()
    coverage: float | None = None
    top: int | None = None
    least: float = 0


def csv_blocks(model: Model, data: Data, answer: Answer, *, has_header: bool = True) -> Iterator[str]:
    """The text in pieces, so that data of any size can pass. The first piece has the header."""
    recipe, fitted = model.recipe, model.fitted
    table, copied, done = None, [], 0
    if isinstance(recipe.input, TableInput) and isinstance(fitted.inputs, Columns):
        from ranvier.preprocessing.columns.dataset import read_inputs  # only tables wait for Arrow's import

        table = read_table(data, recipe.input, fitted.inputs)
        copied = _find_ids(table, recipe.input, answer.ids)
        dataset = adapt_inputs(read_inputs(table, recipe, fitted), recipe)
    elif answer.ids:
        raise InputError("--id names a table's column, and this model does not read tables")
    else:
        dataset = transform_inputs(recipe, fitted, data)
    for _, outputs in model._inference.blocks(dataset):
        rows = range(done, done + len(outputs))
        columns = [(table.names[at], _texts(table.read_texts(at, rows))) for at in copied if table]
        columns += (
            _top_labels(model, outputs, answer.top, answer.least) if answer.top else _results(model, outputs)
        )
        names, cells = zip(*columns, *_bounds(model, outputs, answer.coverage), strict=True)
        block = io.StringIO()
        writer = csv.writer(block, lineterminator="\n")
        writer.writerows([_texts(names)] if has_header and not done else [])
        writer.writerows(zip(*cells, strict=True))
        yield block.getvalue()
        done = rows.stop


def _top_labels(model: Model, outputs: np.ndarray, k: int, least: float) -> list[tuple[str, list[str]]]:
    rows, columns = (
        [list(each.items()) for each in top_labels(model.recipe, model.fitted, outputs, k, least)],
        [],
    )
    for at in range(min(k, max(outputs.shape[1], 2))):
        columns.append((f"label_{at + 1}", _texts([row[at][0] if row[at:] else "" for row in rows])))
        columns.append((f"probability_{at + 1}", [f"{row[at][1]:.9g}" if row[at:] else "" for row in rows]))
    return columns


def _find_ids(table: "Table", settings: TableInput, asked: Sequence[str]) -> list[int]:
    if asked:
        return [table.position(name, " for --id") for name in asked]
    found = (table.find(name) for name, role in settings.roles.items() if role == "id")
    return [at for at in found if at is not None]


def _results(model: Model, outputs: np.ndarray) -> list[tuple[str, list[str]]]:
    recipe, fitted = model.recipe, model.fitted
    predicted = predictions(recipe, fitted, outputs)
    if isinstance(fitted.target, Classes) or isinstance(recipe.loss, SoftmaxCrossEntropy):
        labels = fitted.target.labels if isinstance(fitted.target, Classes) else range(outputs.shape[1])
        shown = len(labels) <= _MOST_PROBABILITIES
        chances = zip(labels, probabilities(recipe, fitted, outputs).T, strict=True) if shown else ()
        others = [(f"probability_{label}", _numbers(column)) for label, column in chances]
        return [("prediction", _texts(list(map(_spell_labels, predicted.tolist())))), *others]
    if isinstance(recipe.loss, WinDrawLoss):
        outcomes = zip(recipe.loss.OUTCOMES, probabilities(recipe, fitted, outputs).T, strict=True)
        others = [(f"probability_{name}", _numbers(column)) for name, column in outcomes]
        return [("prediction", _numbers(predicted)), *others]
    columns = predicted.reshape(len(predicted), -1).T
    return list(zip(_name_outputs(model, "prediction", len(columns)), map(_numbers, columns), strict=True))


def _bounds(model: Model, outputs: np.ndarray, coverage: float | None) -> list[tuple[str, list[str]]]:
    if coverage is None:
        return []
    bounds = intervals(model.recipe, model.fitted, outputs, coverage).reshape(len(outputs), -1).T
    names = zip(*(_name_outputs(model, side, outputs.shape[1]) for side in ("lower", "upper")), strict=True)
    return list(zip(chain.from_iterable(names), map(_numbers, bounds), strict=True))


def _name_outputs(model: Model, kind: str, count: int) -> list[str]:
    names = model.recipe.input.targets if isinstance(model.recipe.input, TableInput) else range(count)
    return [f"{kind}_{name}" for name in names] if count > 1 else [kind]


def _spell_labels(predicted: object) -> object:
    return json.dumps(predicted, ensure_ascii=False) if isinstance(predicted, list) else predicted


def _numbers(values: np.ndarray) -> list[str]:
    """Nine digits give a float32 back exactly. A table's target keeps its large mean in a float64."""
    return list(map(("%.9g" if values.dtype == np.float32 else "%.12g").__mod__, values.tolist()))


def _texts(cells: Sequence[object]) -> list[str]:
    """Cells as text. An unquoted carriage return would end the row and start a new one."""
    texts = (str(cell).replace("\r", "\n") for cell in cells)
    return [f"'{text}" if _FORMULA.match(text) else text for text in texts]
