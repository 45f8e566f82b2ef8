"""Networks with shared layers, limits and rounding. Scales are coarse, so float32 rounds as float64 does."""

from msgspec.structs import replace

from ranvier.recipe import (
    SGD,
    Bucket,
    Chess768,
    Dense,
    DenseInput,
    KingBuckets,
    Pairwise,
    ScoreResult,
    Sparse,
    SparseInput,
    StoredTensor,
)
from tests.backends.cases import OPTIMIZERS, network

FAST = SGD(learning_rate=0.5, momentum=0.9)


def stored(layer, scale, bias_scale=None, type="int8", **others):
    return (
        StoredTensor(name=f"{layer}.weights", type=type, scale=scale, **others),
        StoredTensor(name=f"{layer}.bias", type="int32", scale=bias_scale or scale),
    )


def stacks(width, units, shared, buckets=8, batch_size=150, **others):
    return network(
        Chess768(),
        Sparse(name="table", units=width, activation="crelu", initial_range=0.3),
        Pairwise(),
        Dense(name="first", units=buckets * units, shared_units=shared, activation="tanh"),
        Bucket(buckets=buckets),
        Dense(name="output", units=1),
        batch_size=batch_size,
        **others,
    )


def rounded(recipe, *layouts, quantize=True):
    return replace(recipe, export=sum(layouts, ()), quantize=quantize)


_SPARSE = network(
    SparseInput(features=90),
    Sparse(name="table", units=20, activation="tanh", initial_range=0.5),
    Dense(name="output", units=2),
    optimizer=OPTIMIZERS["row-rates"],
)
# At these scales int8 ends at 0.25 and at 0.031, which the first weights pass.
_PARTS = (*stored("table", 512, type="int16", stop_input=40), *stored("table", 512, start_input=40)[:1])
_TIGHT = stored("first", 4096)

QUANTIZED = {
    "shared-narrow": stacks(136, 5, 5),
    "shared-wide": stacks(16, 70, 70, batch_size=300),
    "shared-few-units": stacks(8, 3, 3, buckets=4),
    "shared-halves": stacks(12, 6, 3),
    "shared-across-buckets": stacks(12, 3, 12),
    "shared-without-buckets": network(
        DenseInput(features=9), Dense(units=35, shared_units=7, activation="tanh"), Dense(units=2)
    ),
    "shared-limited": rounded(stacks(12, 6, 6, optimizer=FAST), _TIGHT, quantize=False),
    "limits-by-row": rounded(_SPARSE, _PARTS, quantize=False),
    "limits-by-row-dense": rounded(
        replace(_SPARSE, optimizer=OPTIMIZERS["adamw-dense"]), _PARTS, quantize=False
    ),
    "rounded-stacks": rounded(
        stacks(4, 5, 5, optimizer=FAST),
        stored("table", 8, type="int16"),
        stored("first", 8, 64, input_scale=8),
    ),
    "rounded-factorized": rounded(
        network(
            KingBuckets(buckets=(0, 1) * 32),
            Sparse(name="table", units=5, activation="tanh", factorize=True, initial_range=0.5),
            Dense(name="output", units=1),
            loss=ScoreResult(),
            optimizer=FAST,
        ),
        stored("table", 5, type="int16"),
        stored("output", 7),
    ),
    # Only the pieces have virtual rows.
    "factorized-in-part": network(
        KingBuckets(buckets=(0, 1) * 32, pawn_pairs=True),
        Sparse(units=5, activation="tanh", factorize=True, initial_range=0.2),
        Dense(units=1),
        loss=ScoreResult(),
    ),
    "rounded-dense": rounded(
        network(
            DenseInput(features=9),
            Dense(name="first", units=21, activation="tanh"),
            Dense(name="output", units=2),
        ),
        stored("first", 16, input_scale=2),
        stored("output", 12),
    ),
}
