"""Prediction with one trained network: by Ranvier from its model file, or by onnxruntime from the export."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.datasets import read_images
from benchmarks.workloads import Epoch, Job, Result

Predict = Callable[[np.ndarray], np.ndarray]


def _write_model(job: Job, path: Path, onnx: bool) -> None:
    from benchmarks.trainers.ranvier_api import fit

    brief = replace(job, workload=replace(job.workload, batch_size=128), steps=20, epochs=1)
    model = fit(brief, job.threads)
    if onnx:
        model.export(path, "onnx")
    else:
        model.save(path)


@cache
def _predictor(job: Job, threads: int, onnx: bool) -> Predict:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model")
        # Training in a process of its own keeps its memory out of the figure.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(_write_model, job, path, onnx).result()
        if not onnx:
            import ranvier

            return ranvier.load(path, threads=threads).predict_proba
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options)
        return lambda rows: session.run(["probabilities"], {"inputs": rows})[0]


def train(job: Job, threads: int | None = None, onnx: bool = False) -> Result:
    """Predict class probabilities, a call for each batch. The loss is their cross-entropy."""
    predict, size = _predictor(job, threads or job.threads, onnx), job.workload.batch_size
    images, classes = read_images(*job.files)
    starts = (np.arange(job.steps) % (len(images) // size) * size).tolist()
    labels = np.concatenate([classes[first : first + size] for first in starts])
    epochs = []
    for _ in range(job.epochs):
        start = time.perf_counter()
        chances = [predict(images[first : first + size]) for first in starts]
        seconds = time.perf_counter() - start
        loss = -np.log(np.concatenate(chances)[np.arange(len(labels)), labels]).mean()
        epochs.append(Epoch(seconds, float(loss)))
    return Result.of(job, epochs)
