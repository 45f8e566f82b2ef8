"""Windows of word numbers, as records that an embedding layer reads."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ranvier.data import Dataset, adapt
from ranvier.data.dataset import DerivedDataset, MappedInputs, Place
from ranvier.errors import InputError
from ranvier.plan.operands import FeatureSet
from ranvier.plan.samples import Samples
from ranvier.recipe.inputs import WordsInput
from ranvier.system.jit import native
from ranvier.system.jit.cuda_source import translate_decoder

NUMBER = np.dtype("<u4")


@cache
def window_features(input: WordsInput) -> FeatureSet:
    """Each place of the window is a view with one feature."""
    decode = _make_decoder(input.window)
    return FeatureSet(
        name="words",
        record_bytes=NUMBER.itemsize * input.window,
        features=input.vocabulary,
        views=input.window,
        max_active=1,
        compile=partial(native, decode, FeatureSet.DECODER),
        translate=partial(translate_decoder, decode),
    )


@cache
def _make_decoder(window: int) -> Any:
    def decode(record: Any, indices: Any) -> int:
        for place in range(window):
            at = 4 * place
            indices[place] = record[at] | record[at + 1] << 8 | record[at + 2] << 16 | record[at + 3] << 24
        return 1

    # Cached variants of one name can share a symbol, and the wrong one would run.
    decode.__qualname__ += str(window)
    return decode


def as_records(windows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(windows, NUMBER).view(np.uint8)


def read_word_numbers(dataset: Dataset, input: WordsInput) -> Dataset:
    """Dense rows of word numbers, as records."""

    def convert(numbers: np.ndarray, place: Place) -> np.ndarray:
        bad = (numbers < 0) | (numbers >= input.vocabulary) | (numbers % 1 != 0)
        for row, column in np.argwhere(bad)[:1]:
            raise InputError(
                f"{place(int(row))}, column {column}: {numbers[row, column]:.9g} is not a word number from 0 "
                f"to {input.vocabulary - 1}; see input.vocabulary"
            )
        return as_records(numbers)

    layout = replace(dataset.layout, kind="records", features=NUMBER.itemsize * input.window)
    return MappedInputs(adapt(dataset, "dense", input.window), convert, layout)


class WithTargetsOfOne(DerivedDataset):
    """The ranking loss asks the same margin of every window."""

    def __init__(self, inner: Dataset) -> None:
        super().__init__(inner)
        self.layout = replace(inner.layout, target_columns=1)
        self.row_bytes += 4

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        samples = self.inner.read(start, stop)
        return replace(samples, targets=np.ones((len(samples), 1), np.float32))
