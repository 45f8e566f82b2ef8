"""The text workload in PyTorch on the CPU, where only the rows that a batch uses are updated."""

import time

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.datasets import epoch_order, read_text
from benchmarks.workloads import LEARNING_RATE, Epoch, Job, Result


def train(job: Job, threads: int) -> Result:
    """Train an `EmbeddingBag` with `SparseAdam`, and the rest with fused Adam."""
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # idle moments decay into denormals, which are slow
    torch.manual_seed(0)
    x, y = read_text(*job.files)
    rows, inputs, (width, outputs) = job.training_rows(x.shape[0]), x.shape[1], job.workload.units
    batch_size = job.workload.batch_size

    table = nn.EmbeddingBag(inputs, width, mode="sum", sparse=True)
    nn.init.uniform_(table.weight, -(inputs**-0.5), inputs**-0.5)
    bias = nn.Parameter(torch.zeros(width))
    head = nn.Linear(width, outputs)
    optimizers = (
        torch.optim.SparseAdam(table.parameters(), LEARNING_RATE),
        torch.optim.Adam([bias, *head.parameters()], LEARNING_RATE, fused=True),
    )

    def mean_loss(columns: Tensor, offsets: Tensor, values: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.mse_loss(head((table(columns, offsets, values) + bias).relu()), targets)

    def valid_loss() -> float:
        held = x[rows:]
        parts = held.indices, held.indptr[:-1], held.data, y[rows:]
        return mean_loss(*map(torch.from_numpy, parts)).item() * outputs

    rng = np.random.default_rng(0)
    epochs = []
    for _ in range(job.epochs):
        start = time.perf_counter()
        # Gathering the whole epoch at once makes each batch a slice.
        order = epoch_order(rng, rows, job.samples)
        shuffled, targets = x[order], torch.from_numpy(y[order])
        columns, values, offsets = map(torch.from_numpy, (shuffled.indices, shuffled.data, shuffled.indptr))
        total = 0.0
        for first in range(0, job.samples, batch_size):
            batch = slice(first, first + batch_size)
            low, high = int(shuffled.indptr[batch.start]), int(shuffled.indptr[batch.stop])
            loss = mean_loss(columns[low:high], offsets[batch] - low, values[low:high], targets[batch])
            torch.autograd.backward(loss)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            total += loss.item() * outputs  # PyTorch averages over the outputs; Ranvier sums
        seconds = time.perf_counter() - start
        epochs.append(Epoch(seconds, total / job.steps, valid_loss() if job.validates else None))
    return Result.of(job, epochs)
