"""Small seeded problems that a network can learn, with recipes that use every source of randomness."""

import numpy as np
from scipy import sparse

import ranvier


def dense_classes(rows: int = 300) -> tuple[np.ndarray, np.ndarray]:
    inputs = np.random.default_rng(0).normal(size=(rows, 10)).astype(np.float32)
    return inputs, inputs[:, :3].argmax(axis=1)


def sparse_numbers(rows: int = 500) -> tuple[sparse.csr_array, np.ndarray]:
    rng = np.random.default_rng(1)
    inputs = sparse.csr_array(rng.random((rows, 400)) * (rng.random((rows, 400)) < 0.01))
    return inputs, inputs @ rng.normal(size=(400, 2))


DENSE = ranvier.Recipe(
    input=ranvier.DenseInput(),
    layers=(ranvier.Dense(units=24, activation="relu"), ranvier.Dropout(rate=0.1), ranvier.Dense()),
    loss=ranvier.SoftmaxCrossEntropy(),
    optimizer=ranvier.Adam(learning_rate=0.01),
    batch_size=32,
    epochs=4,
)
SPARSE = ranvier.Recipe(
    input=ranvier.SparseInput(),
    layers=(ranvier.Sparse(units=40, activation="relu"), ranvier.Dropout(rate=0.2), ranvier.Dense()),
    loss=ranvier.SquaredError(),
    optimizer=ranvier.Adam(
        learning_rate=ranvier.CosineSchedule(start=0.01, end=0.001, epochs=4, warmup_steps=20),
        weight_decay=0.1,
    ),
    batch_size=16,
    epochs=4,
)
# A buffer of 16 kB streams the `positions` file in several windows.
STREAMED_CHESS = ranvier.Recipe(
    input=ranvier.chess.MirroredHalfKP(),
    layers=(ranvier.Sparse(units=8, activation="screlu", factorize=True), ranvier.Dense()),
    loss=ranvier.ScoreResult(result_weight=ranvier.CosineSchedule(start=0.2, end=0.8, epochs=4)),
    batch_size=300,
    epochs=4,
    samples_per_epoch=3100,
    shuffle_buffer_mb=1 / 64,
)


def model_bytes(folder) -> bytes:
    return (folder / "model.safetensors").read_bytes()


def losses(history) -> list[tuple]:
    return [(epoch.epoch, epoch.samples, epoch.loss, epoch.valid_loss) for epoch in history]
