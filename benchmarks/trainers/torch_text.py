"""The text workload in PyTorch on the CPU, where only the rows that a batch uses are updated."""

import time

import numpy as np
import torch
from torch import nn

from benchmarks.datasets import epoch_order, read_text
from benchmarks.workloads import EPOCHS, LEARNING_RATE, Epoch, Job, Result


def train(job: Job, threads: int) -> Result:
    """Train an `EmbeddingBag` with `SparseAdam`, and the rest with fused Adam."""
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # idle moments decay into denormals, which are slow
    torch.manual_seed(0)
    x, y = read_text(*job.files)
    (rows, inputs), (width, outputs) = x.shape, job.workload.units
    batch_size = job.workload.batch_size

    table = nn.EmbeddingBag(inputs, width, mode="sum", sparse=True)
    nn.init.uniform_(table.weight, -(inputs**-0.5), inputs**-0.5)
    bias = nn.Parameter(torch.zeros(width))
    head = nn.Linear(width, outputs)
    optimizers = (
        torch.optim.SparseAdam(table.parameters(), LEARNING_RATE),
        torch.optim.Adam([bias, *head.parameters()], LEARNING_RATE, fused=True),
    )

    rng = np.random.default_rng(0)
    epochs = []
    for _ in range(EPOCHS):
        start = time.perf_counter()
        # Gathering the whole epoch at once makes each batch a slice.
        order = epoch_order(rng, rows, job.samples)
        shuffled, targets = x[order], torch.from_numpy(y[order])
        columns, values, offsets = map(torch.from_numpy, (shuffled.indices, shuffled.data, shuffled.indptr))
        total = 0.0
        for first in range(0, job.samples, batch_size):
            batch = slice(first, first + batch_size)
            low, high = int(shuffled.indptr[batch.start]), int(shuffled.indptr[batch.stop])
            hidden = table(columns[low:high], offsets[batch] - low, values[low:high]) + bias
            loss = nn.functional.mse_loss(head(hidden.relu()), targets[batch])
            torch.autograd.backward(loss)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            total += loss.item() * outputs  # PyTorch averages over the outputs; Ranvier sums
        epochs.append(Epoch(job.samples, time.perf_counter() - start, total / job.steps))
    return Result.from_epochs(epochs)
