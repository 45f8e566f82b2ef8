"""Ranvier, through the public interface that its users call."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

import ranvier
from benchmarks.datasets import read_images, read_text
from benchmarks.workloads import EPOCHS, LEARNING_RATE, Epoch, Job, Result, Workload
from ranvier.recipe.inputs import Input
from ranvier.recipe.losses import Loss


def make_recipe(job: Job) -> ranvier.Recipe:
    """The job as a recipe."""
    workload = job.workload
    inputs: dict[str, Input] = {
        "chess768": ranvier.Chess768(),
        "halfkp": ranvier.MirroredHalfKP(),
        "images": ranvier.DenseInput(),
        "text": ranvier.SparseInput(),
    }
    # Follow the peer, so that the losses compare: bullet never corrects Adam's bias, and its last layer
    # starts as if it had one view's inputs.
    against_bullet = workload.input == "chess768" and job.device == "cpu"
    return ranvier.Recipe(
        input=inputs[workload.input],
        layers=_layers(workload, workload.units[0] ** -0.5 if against_bullet else None),
        loss=_loss(workload),
        optimizer=ranvier.Adam(
            learning_rate=LEARNING_RATE,
            weight_decay=workload.weight_decay,
            clip_weights=workload.clip_weights,
            bias_correction=not against_bullet,
        ),
        batch_size=workload.batch_size,
        epochs=EPOCHS,
        samples_per_epoch=job.samples,
    )


def _layers(workload: Workload, last_range: float | None) -> tuple[ranvier.Dense | ranvier.Sparse, ...]:
    *widths, outputs = workload.units
    hidden = [ranvier.Dense(units=units, activation=workload.activation) for units in widths]
    if workload.input == "images":
        return *hidden, ranvier.Dense(units=outputs)
    table = ranvier.Sparse(
        units=widths[0], activation=workload.activation, factorize=workload.input == "halfkp"
    )
    return table, *hidden[1:], ranvier.Dense(units=outputs, initial_range=last_range)


def _loss(workload: Workload) -> Loss:
    if workload.is_chess:
        return ranvier.ScoreResult(result_weight=workload.result_weight, scale=workload.score_scale)
    return ranvier.SoftmaxCrossEntropy() if workload.input == "images" else ranvier.SquaredError()


def train(job: Job) -> Result:
    """Train on the chess file itself, or on the arrays that the peer also starts from."""
    data: Path | NDArray[np.float32] | csr_array
    target: NDArray[np.generic] | None
    if job.workload.is_chess:
        data, target = job.files[0], None
    else:
        data, target = (read_images if job.workload.input == "images" else read_text)(*job.files)
    model = ranvier.train(make_recipe(job), data, target=target, threads=job.threads, device=job.device)
    return Result.from_epochs([Epoch(epoch.samples, epoch.seconds, epoch.loss) for epoch in model.history])
