"""The word-vectors workload in PyTorch on the CPU."""

import time

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.datasets import VOCABULARY, WINDOW, epoch_order, read_windows
from benchmarks.workloads import LEARNING_RATE, Epoch, Job, Result

ZIPF = 0.75  # the share of training's random words that are mostly common ones, as in the recipe


def train(job: Job, sparse: bool) -> Result:
    """Train the table with `SparseAdam`, or all of it at each step with fused Adam."""
    torch.set_num_threads(job.threads)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    windows = torch.from_numpy(read_windows(*job.files)).long()
    rows, (length, width, _) = job.training_rows(len(windows)), job.workload.units

    table = nn.Embedding(VOCABULARY, length, sparse=sparse)
    nn.init.uniform_(table.weight, -0.1, 0.1)
    head = nn.Sequential(nn.Linear(WINDOW * length, width), nn.ReLU(), nn.Linear(width, 1, bias=False))
    optimizers = [torch.optim.Adam(head.parameters(), LEARNING_RATE, fused=True)]
    if sparse:
        optimizers.append(torch.optim.SparseAdam(table.parameters(), LEARNING_RATE))
    else:
        optimizers[0].add_param_group({"params": table.parameters()})

    def mean_loss(real: Tensor, zipf: float) -> Tensor:
        both = real.repeat(2, 1)
        shifts = torch.randint(VOCABULARY.bit_length() - 1, (len(real),)) * (torch.rand(len(real)) < zipf)
        both[len(real) :, WINDOW // 2] = torch.randint(VOCABULARY, (len(real),)) >> shifts
        real_scores, corrupted_scores = head(table(both).flatten(1)).chunk(2)
        return (1 - real_scores + corrupted_scores).relu().mean()

    rng = np.random.default_rng(0)
    epochs = []
    for _ in range(job.epochs):
        start, total = time.perf_counter(), 0.0
        for batch in windows[epoch_order(rng, rows, job.samples)].split(job.workload.batch_size):
            loss = mean_loss(batch, ZIPF)
            torch.autograd.backward(loss)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            total += loss.item()
        seconds = time.perf_counter() - start
        with torch.no_grad():
            valid_loss = mean_loss(windows[rows:], 0).item() if job.validates else None
        epochs.append(Epoch(seconds, total / job.steps, valid_loss))
    return Result.of(job, epochs)
