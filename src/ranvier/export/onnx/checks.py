"""Runs a written file in onnxruntime, beside the model."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from scipy import sparse

from ranvier.data import Data
from ranvier.data.preprocessor import PERIODS, CategoryColumn, Columns, DateColumn, NumberColumn
from ranvier.data.rows import slice_rows
from ranvier.errors import RanvierError
from ranvier.export.checks import ExportReport, report_on
from ranvier.export.subject import Subject, Trained
from ranvier.plan.samples import Samples, SparseRows
from ranvier.preprocessing.columns.transform import Transform
from ranvier.readers.datasets import read_table
from ranvier.recipe import DenseInput, SparseInput, TableInput

_MADE_UP_ROWS, _MADE_UP_ENTRIES = 256, 8
_FIRST_DAY, _LAST_DAY = -300_000, 2_000_000  # years have four digits
_MOST_TABLE_ROWS = 2**13
_MOST_FLOATS = 2**24
# As a share of the largest prediction. Rounding stays far below it.
_MOST_DIFFERENCE = 0.01

# The same rows, as the model takes them and as the graph does.
Trial = tuple[Data, dict[str, np.ndarray]]


def compare(path: Path, subject: Subject) -> ExportReport:
    """Compare the file with the model. For a classifier, compare probabilities, as rounding can flip ties."""
    model, content = subject.model, path.read_bytes()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_outputs()]
    predict = model.predict_proba if len(names) > 1 else model.predict
    with _ignoring_warnings():
        pairs = [(session.run(names[-1:], feed)[0], predict(data)) for data, feed in _trials(subject)]
    exported, expected = (np.concatenate(side) for side in zip(*pairs, strict=True))
    overflowed = ~(np.isfinite(exported) | np.isfinite(expected))
    exported[overflowed] = expected[overflowed] = 0
    report = report_on(exported, expected)
    if not report.max_difference <= _MOST_DIFFERENCE * max(np.abs(expected).max(), 1):
        raise RanvierError(
            f"cannot export: onnxruntime differs from the model by up to {report.max_difference:.3g}"
        )
    return report


@contextmanager
def _ignoring_warnings() -> Iterator[None]:
    """Hide warnings, because the generated test rows have unseen values on purpose."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log, thread = logging.getLogger("ranvier"), threading.get_ident()
    log.addFilter(is_shown)
    try:
        yield
    finally:
        log.removeFilter(is_shown)


def _trials(subject: Subject) -> Iterator[Trial]:
    model = subject.model
    if isinstance(table := model.fitted.inputs, Columns):
        feed = _made_up_cells(table) if subject.data is None else _first_cells(model, table, subject.data)
        dates = {each.name: _dates(feed[each.name]) for each in table.columns if isinstance(each, DateColumn)}
        yield feed | dates, feed
        return
    samples = _made_up(model) if subject.data is None else subject.probe()[0]
    if not isinstance(samples.inputs, SparseRows):
        yield samples.inputs, {"inputs": samples.inputs}
        return
    # The graph gathers a table's row for each entry of a batch, padding included.
    units = max(tensor.shape[-1] for tensor in model.weights.values())
    step = max(1, _MOST_FLOATS // (units * int(np.diff(samples.inputs.starts).max(initial=1))))
    for start in range(0, len(samples), step):
        yield _pad_rows(slice_rows(samples, start, min(start + step, len(samples))).inputs)


def _pad_rows(rows: Any) -> Trial:
    lengths = np.diff(rows.starts)
    stored = np.ones(len(rows.indices), np.float32) if rows.values is None else rows.values
    indices = np.zeros((len(rows), lengths.max(initial=1)), np.int64)
    values = np.zeros(indices.shape, np.float32)
    used = np.arange(indices.shape[1]) < lengths[:, np.newaxis]
    indices[used], values[used] = rows.indices, stored
    matrix = sparse.csr_array((stored, rows.indices, rows.starts), (len(rows), rows.features))
    return matrix, {"indices": indices, "values": values}


def _made_up(model: Trained) -> Samples:
    generator, input = np.random.default_rng(0), model.recipe.input
    assert isinstance(input, DenseInput | SparseInput) and input.features
    if isinstance(input, DenseInput):
        shape = min(_MADE_UP_ROWS, _MOST_FLOATS // input.features), input.features
        return Samples((generator.normal(size=shape) / input.scale).astype(np.float32))
    starts = np.append(0, generator.integers(0, _MADE_UP_ENTRIES, _MADE_UP_ROWS).cumsum())
    indices = generator.integers(0, input.features, starts[-1], np.int32)
    return Samples(SparseRows(starts, indices, generator.random(starts[-1], np.float32), input.features))


def _made_up_cells(table: Columns) -> dict[str, np.ndarray]:
    """Usual, missing and unseen values."""
    generator, cells = np.random.default_rng(0), {}
    for column in table.columns:
        if isinstance(column, CategoryColumn):
            choices = np.array([*column.values, "", "never seen"], object)
            cells[column.name] = generator.choice(choices, _MADE_UP_ROWS)
        elif isinstance(column, NumberColumn | DateColumn):
            values = generator.normal(column.center, 1 / (abs(column.scale) or 1), _MADE_UP_ROWS)
            if isinstance(column, DateColumn):
                values = values.clip(*_find_days_read(column))
            cells[column.name] = np.where(generator.random(_MADE_UP_ROWS) < 0.1, np.nan, values)
    return cells


def _find_days_read(column: DateColumn) -> tuple[float, float]:
    if not (column.short_years and column.first_year):
        return _FIRST_DAY, _LAST_DAY
    first = (column.first_year - 1970) * PERIODS["year"]
    return first + 2, first + 99 * PERIODS["year"]


def _first_cells(model: Trained, columns: Columns, data: Data) -> dict[str, np.ndarray]:
    """Numbers and days as they are parsed, and categories as they were written."""
    settings = model.recipe.input
    assert isinstance(settings, TableInput)
    table = read_table(data, settings, columns)
    block = next(table.read_rows(range(min(table.rows, _MOST_TABLE_ROWS))))
    parsed = Transform(table, settings, model.fitted, labelled=False).read(block).values
    cells = {each.name: values.copy() for each, values in zip(columns.columns, parsed.T, strict=True)}
    for each in columns.columns:
        if isinstance(each, CategoryColumn):
            cells[each.name] = np.array(table.read_texts(table.position(each.name), block.rows), object)
    return cells


def _dates(days: np.ndarray) -> np.ndarray:
    return (days * 86_400e6).round().astype("datetime64[us]")
