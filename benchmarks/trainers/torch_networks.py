"""Every workload as a PyTorch module whose tensors keep their shapes from step to step, as a graph needs."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import datasets
from benchmarks.workloads import Job, Workload

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    # hardtanh's backward is one kernel where clamp's is several.
    "screlu": lambda x: functional.hardtanh(x, 0.0, 1.0).square(),
}


def _uniform(inputs: int, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-(inputs**-0.5), inputs**-0.5))


class DenseInput(nn.Module):
    """A linear layer over chosen rows of a matrix that it holds."""

    def __init__(self, x: NDArray[np.float32], units: int) -> None:
        super().__init__()
        self.x = nn.Buffer(torch.from_numpy(x))
        self.linear = nn.Linear(x.shape[1], units)

    def forward(self, rows: Tensor) -> Tensor:
        """The layer's sums, (rows, units)."""
        return functional.linear(self.x.index_select(0, rows), self.linear.weight, self.linear.bias)


class SparseInput(nn.Module):
    """A sparse layer over chosen rows of the padded features that it holds, (samples, views, slots).

    With `shared_rows`, feature i also uses row i mod `shared_rows` of a second table: the factoriser.
    """

    def __init__(
        self,
        features: tuple[NDArray[np.int32], NDArray[np.float32]],
        inputs: int,
        units: int,
        *,
        multi_hot: bool,
        shared_rows: int = 0,
    ) -> None:
        super().__init__()
        indices, values = features
        # Unused slots have value 0 and point all over the table. A single padding row would collect
        # a large part of the batch, and CUDA's backward pass ends with a serial sum for each row.
        anywhere = np.random.default_rng(0).integers(inputs, size=indices.shape, dtype=np.int32)
        spread = torch.from_numpy(np.where(values == 0, anywhere, indices))
        self.indices = nn.Buffer(spread.long() if multi_hot else spread)
        self.values = nn.Buffer(torch.from_numpy(values))
        self.table, self.bias = _uniform(inputs, inputs, units), _uniform(inputs, units)
        self.shared = nn.Parameter(torch.zeros(shared_rows, units)) if shared_rows else None
        self.multi_hot = multi_hot

    def forward(self, rows: Tensor) -> Tensor:
        """The layer's sums with the views side by side, (rows, views x units)."""
        indices = self.indices.index_select(0, rows).flatten(end_dim=-2)
        values = self.values.index_select(0, rows).flatten(end_dim=-2)
        table: Tensor = self.table
        if self.shared is not None:
            # One pass over the table costs less than looking every feature up twice.
            table = (table.view(-1, *self.shared.shape) + self.shared).view_as(table)
        if self.multi_hot:
            x = values.new_zeros(len(values), len(table)).scatter_add_(1, indices, values)
            sums = torch.addmm(self.bias, x, table)
        else:
            sums = functional.embedding_bag(indices, table, mode="sum", per_sample_weights=values) + self.bias
        return sums.view(len(rows), -1)


class Network(nn.Module):
    """A workload's network together with its data: row numbers in, mean loss out."""

    def __init__(self, workload: Workload, first: nn.Module, targets: NDArray[np.generic]) -> None:
        super().__init__()
        widths = (workload.units[0] * (2 if workload.is_chess else 1), *workload.units[1:])
        self.first = first
        self.rest = nn.ModuleList(nn.Linear(inputs, units) for inputs, units in pairwise(widths))
        self.targets = nn.Buffer(torch.from_numpy(targets))
        self.workload = workload
        # PyTorch averages squared errors over the outputs, and Ranvier sums them.
        self.loss_scale = workload.units[-1] if workload.input == "text" else 1

    def forward(self, rows: Tensor) -> Tensor:
        """The mean loss over those samples."""
        x = self.first(rows)
        for layer in self.rest:
            x = layer(ACTIVATIONS[self.workload.activation](x))
        targets = self.targets.index_select(0, rows)
        if self.workload.input == "images":
            return functional.cross_entropy(x, targets)
        return functional.mse_loss(x.sigmoid() if self.workload.is_chess else x, targets)


class Stockfish(nn.Module):
    """The `stockfish-15` recipe's network, with its data. Its factoriser has one plane for both kings."""

    STACKS, PRODUCT_SCALE, loss_scale = 8, 127 / 128, 1

    def __init__(
        self,
        workload: Workload,
        features: tuple[NDArray[np.int32], NDArray[np.float32]],
        targets: NDArray[np.float32],
    ) -> None:
        super().__init__()
        width, first, second, _ = workload.units
        inputs, shared_rows = datasets.FEATURES["halfka"], datasets.SHARED_ROWS["halfka"]
        # The piece-square values are the table's last columns, so one lookup serves both.
        self.table = SparseInput(
            features, inputs, width + self.STACKS, multi_hot=False, shared_rows=shared_rows
        )
        for tensor in (self.table.table, self.table.bias):
            nn.init.uniform_(tensor[..., :width], -0.05, 0.05)
        shapes = (width, first), (2 * (first - 1), second), (second, 1)
        self.stacks = nn.ModuleList(nn.Linear(inputs, self.STACKS * units) for inputs, units in shapes)
        self.buckets = nn.Buffer((torch.from_numpy(features[1][:, 0].sum(axis=1)).long() - 1) // 4)
        self.targets = nn.Buffer(torch.from_numpy(targets))

    def forward(self, rows: Tensor) -> Tensor:
        """The mean loss over those samples."""
        chosen = torch.arange(len(rows), device=rows.device), self.buckets[rows]

        def pick(x: Tensor) -> Tensor:
            return x.view(len(rows), self.STACKS, -1)[chosen]

        views = self.table(rows).view(len(rows), 2, -1)
        table, material = views.split([views.shape[2] - self.STACKS, self.STACKS], dim=2)
        left, right = functional.hardtanh(table, 0, 1).chunk(2, dim=2)
        sums = pick(self.stacks[0]((left * right).flatten(1) * self.PRODUCT_SCALE))
        hidden, skip = sums[:, :-1], sums[:, -1:]
        x = torch.cat([hidden.square() * self.PRODUCT_SCALE, hidden], dim=1).clamp(0, 1)
        x = pick(self.stacks[2](pick(self.stacks[1](x)).clamp(0, 1)))
        score = 1.5 * (x + skip + pick(material[:, 0] - material[:, 1]) / 2)
        return (score.sigmoid() - self.targets[rows]).abs().pow(2.6).mean()


def build_network(job: Job, multi_hot: bool) -> Network | Stockfish:
    """Read the job's data and wrap fresh weights around it, on the host."""
    workload, units = job.workload, job.workload.units[0]
    if workload.input == "images":
        images, classes = datasets.read_images(*job.files)
        return Network(workload, DenseInput(images, units), classes)
    if workload.input == "text":
        words, labels = datasets.read_text(*job.files)
        first = SparseInput(datasets.pad_rows(words), words.shape[1], units, multi_hot=multi_hot)
        return Network(workload, first, labels)
    positions = datasets.read_positions(*job.files)
    features = datasets.chess_features(positions, workload)
    inputs, shared_rows = datasets.FEATURES[workload.input], datasets.SHARED_ROWS[workload.input]
    targets = datasets.chess_targets(positions, workload)
    if workload.input == "halfka":
        return Stockfish(workload, features, targets)
    first = SparseInput(features, inputs, units, multi_hot=multi_hot, shared_rows=shared_rows)
    return Network(workload, first, targets)
