"""Predictions as CSV."""

import io
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from ranvier.backends.engine import Hardware
from ranvier.recipe import SoftmaxCrossEntropy
from ranvier.training.inference import Inference, predictions
from ranvier.training.model import Model
from ranvier.training.suiting import inputs_for


def csv_blocks(model: Model, data: list[Path], threads: int | None, device: str) -> Iterator[str]:
    """The text in pieces, so that data of any size can pass. The first piece has the header."""
    source = inputs_for(model.recipe, data)
    with closing(Inference(model.recipe, model.weights, Hardware(device, threads))) as inference:
        for position, (_, outputs) in enumerate(inference.blocks(source)):
            names, table = _table(model, outputs)
            block = io.StringIO()
            # Nine digits give a float32 back exactly.
            np.savetxt(block, table, "%.9g", ",", header="" if position else ",".join(names), comments="")
            yield block.getvalue()


def _table(model: Model, outputs: np.ndarray) -> tuple[list[str], np.ndarray]:
    recipe = model.recipe
    predicted, units = predictions(recipe, model.fitted, outputs), range(outputs.shape[1])
    if isinstance(recipe.loss, SoftmaxCrossEntropy):
        names = ["prediction", *(f"probability_{unit}" for unit in units)]
        return names, np.column_stack([predicted, recipe.loss.predictions(outputs)])
    return ["prediction"] if predicted.ndim == 1 else [f"prediction_{unit}" for unit in units], predicted
