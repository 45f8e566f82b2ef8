"""The table of networks that every backend must train as the reference does, and random data for them."""

import numpy as np

from ranvier.backends.engine import Hardware, Learner, Predictor
from ranvier.plan.samples import Samples, SparseRows
from ranvier.preprocessing.shapes import feature_set
from ranvier.preprocessing.windows import as_records
from ranvier.recipe import (
    SGD,
    AbsoluteError,
    Adam,
    Add,
    BinaryCrossEntropy,
    Bucket,
    Chess768,
    Concat,
    ConstantSchedule,
    CosineSchedule,
    Dense,
    DenseInput,
    Dropout,
    Embedding,
    ExponentialSchedule,
    LayerNorm,
    MirroredHalfKP,
    Multiply,
    Pairwise,
    Poisson,
    Quantile,
    Ranking,
    Recipe,
    Sampled,
    Scale,
    ScoreResult,
    Slice,
    SoftmaxCrossEntropy,
    Sparse,
    SparseInput,
    SquaredError,
    StepSchedule,
    TableInput,
    WordsInput,
    text,
)
from ranvier.recipe.lowering import lower

ACTIVATIONS = ["identity", "relu", "crelu", "screlu", "hard-gelu", "square", "sigmoid", "tanh"]

# The velocity is a sum of gradients, so comparing it compares them.
MOMENTUM = SGD(learning_rate=0.05, momentum=0.9)
# With the usual epsilon, Adam turns the rounding error of a tiny gradient into a whole step.
ADAM = {"learning_rate": 0.01, "epsilon": 1e-3}

OPTIMIZERS = {
    "sgd": SGD(learning_rate=0.05),
    "sgd-decay": SGD(learning_rate=StepSchedule(start=0.1, every_epochs=0.3, factor=0.5), weight_decay=0.5),
    "momentum": MOMENTUM,
    "row-rates": Adam(**ADAM, row_rates=((300, 3), (20, 0.25))),
    "l2": Adam(**ADAM, l2_penalty=2, sparse_updates="dense"),
    "nesterov": SGD(
        learning_rate=ExponentialSchedule(start=0.05), momentum=0.8, nesterov=True, weight_decay=0.1
    ),
    "adam": Adam(**ADAM),
    "adam-uncorrected": Adam(**ADAM, bias_correction=False, beta1=0.0),
    "adamw-clipped": Adam(
        learning_rate=CosineSchedule(start=0.02, warmup_steps=3),
        epsilon=1e-3,
        weight_decay=2,
        clip_weights=0.1,
    ),
    "adamw-dense": Adam(**ADAM, weight_decay=2, sparse_updates="dense"),
}


def network(input, *layers, loss=None, optimizer=MOMENTUM, batch_size=37):
    loss = loss or (ScoreResult() if isinstance(input, Chess768 | MirroredHalfKP) else SquaredError())
    return text.check_recipe(
        Recipe(input=input, layers=layers, loss=loss, optimizer=optimizer, batch_size=batch_size)
    )


def dense_network(*widths, activation="tanh", **others):
    hidden = [Dense(units=units, activation=activation) for units in widths[1:-1]]
    return network(DenseInput(features=widths[0], scale=0.5), *hidden, Dense(units=widths[-1]), **others)


def sparse_network(input, units, outputs=1, activation="tanh", factorize=False, **others):
    first = Sparse(units=units, activation=activation, factorize=factorize, initial_range=0.2)
    return network(input, first, Dense(units=outputs), **others)


CASES = {
    **{f"activation-{name}": dense_network(19, 45, 3, activation=name) for name in ACTIVATIONS},
    **{
        f"dense-{name}": dense_network(19, 45, 3, optimizer=each)
        for name, each in OPTIMIZERS.items()
        if not each.row_rates
    },
    **{
        f"sparse-{name}": sparse_network(SparseInput(features=700), 40, 2, optimizer=each)
        for name, each in OPTIMIZERS.items()
    },
    "linear": dense_network(1, 1),
    "deep": dense_network(5, 33, 1, 64, 7, 31, 16, 2),
    "wide": dense_network(301, 260, 129, 70),
    "wide-one-row": dense_network(301, 260, 129, 5, batch_size=1),
    "narrow-layers": dense_network(200, 13, 130, 8, 64, 1, batch_size=150),
    "large-batch": dense_network(40, 70, 3, batch_size=1031),
    "large-batch-large-layer": dense_network(150, 140, 3, batch_size=261),
    "softmax": dense_network(20, 30, 10, loss=SoftmaxCrossEntropy()),
    "softmax-many": dense_network(20, 30, 75, loss=SoftmaxCrossEntropy(), batch_size=130),
    "absolute-error": dense_network(20, 30, 3, loss=AbsoluteError()),
    "quantile": dense_network(20, 30, 3, loss=Quantile(quantile=0.8)),
    "gain": network(DenseInput(features=70), Dense(units=20, activation="tanh", gain_rate=3), Dense(units=2)),
    "poisson": dense_network(20, 30, 3, loss=Poisson()),
    "binary": dense_network(20, 30, 1, loss=BinaryCrossEntropy()),
    "multilabel": dense_network(20, 30, 41, loss=BinaryCrossEntropy()),
    "score-result-2.6": sparse_network(Chess768(), 32, loss=ScoreResult(exponent=2.6, scale=300)),
    "win-rate": sparse_network(
        Chess768(),
        32,
        loss=ScoreResult(scale=340, offset=270, teacher_scale=380, teacher_offset=200, asymmetry=0.25),
    ),
    "score-result-1": sparse_network(
        Chess768(),
        16,
        loss=ScoreResult(exponent=1, result_weight=ConstantSchedule(start=0.5, warmup_steps=4)),
    ),
    "dropout": network(
        DenseInput(features=21),
        Dropout(rate=0.2),
        Dense(units=50, activation="sigmoid"),
        Dropout(rate=CosineSchedule(start=0.5)),
        Dense(units=2),
        batch_size=150,
    ),
    "frozen-and-biasless": network(
        DenseInput(features=9),
        Dense(units=20, frozen=True),
        Dense(units=35, activation="tanh", bias=False, optimizer={"clip_weights": 0.1}),
        Dense(units=17, frozen=True),
        Dense(units=2, bias=False, optimizer={"learning_rate": 0.01}),
    ),
    "layer-norm": network(
        DenseInput(features=12), LayerNorm(), Dense(units=70), LayerNorm(activation="tanh"), Dense(units=3)
    ),
    "graph": network(
        DenseInput(features=11),
        Dense(name="trunk", units=70, activation="tanh"),
        Slice(name="left", stop=35),
        Slice(name="right", inputs=("trunk",), start=35, stop=70),
        Multiply(name="pairs", inputs=("left", "right")),
        Add(name="twice", inputs=("pairs", "pairs")),
        Concat(inputs=("twice", "input", "trunk")),
        Dense(name="deep", units=2),
        Dense(name="skip", inputs=("input",), units=2),
        Add(inputs=("deep", "skip")),
    ),
    "sparse-linear": network(SparseInput(features=50), Sparse(units=3, bias=False)),
    "sparse-small-table": sparse_network(SparseInput(features=30), 70, batch_size=300),
    "sparse-huge-table": sparse_network(SparseInput(features=70001), 5, optimizer=OPTIMIZERS["adam"]),
    "sparse-one-row": sparse_network(SparseInput(features=90), 65, batch_size=1),
    "sparse-frozen": network(SparseInput(features=90), Sparse(units=20, frozen=True), Dense(units=2)),
    "chess": sparse_network(Chess768(), 64, activation="screlu", optimizer=OPTIMIZERS["adamw-clipped"]),
    "chess-large-batch": sparse_network(Chess768(), 96, batch_size=1600),
    "chess-odd-width": sparse_network(Chess768(), 37, batch_size=1600),
    "halfkp": sparse_network(MirroredHalfKP(), 32, batch_size=200),
    "halfkp-factorized": sparse_network(
        MirroredHalfKP(), 67, factorize=True, optimizer=OPTIMIZERS["nesterov"]
    ),
    "halfkp-factorized-dense": sparse_network(
        MirroredHalfKP(), 8, factorize=True, optimizer=OPTIMIZERS["adamw-dense"]
    ),
    "output-buckets": network(
        Chess768(),
        Sparse(units=70, activation="tanh", initial_range=0.2),
        Pairwise(),
        Dense(units=8 * 19),
        Bucket(),
        Scale(activation="tanh"),
        Dense(units=8),
        Bucket(rule="stockfish"),
        batch_size=150,
    ),
    "psqt": network(
        MirroredHalfKP(),
        Sparse(units=8 * 6, factorize=True, initial_range=0.2),
        Bucket(name="views", rule="stockfish"),
        Scale(factor=-0.5, activation="sigmoid"),
        Add(inputs=("views", "layer2")),
        Pairwise(),
        Dense(units=1),
    ),
    "word-tags": network(
        WordsInput(window=3, vocabulary=90), Embedding(units=64), Dense(units=4), loss=SoftmaxCrossEntropy()
    ),
    "word-ranking": network(
        WordsInput(window=5, vocabulary=400),
        Embedding(units=37, initial_range=1),
        Dense(units=70, activation="tanh"),
        Dropout(rate=0.1),
        Dense(units=1, bias=False),
        loss=Ranking(squared=True, zipf=0.75),
        optimizer=OPTIMIZERS["row-rates"],
    ),
    "word-ranking-large-batch": network(
        WordsInput(window=1, vocabulary=30),
        Embedding(units=128, initial_range=1),
        Dense(units=20, activation="tanh"),
        Dense(units=1, bias=False),
        loss=Ranking(margin=0.1),
        batch_size=300,
    ),
    "sampled-softmax": network(
        SparseInput(features=300),
        Sparse(units=70, initial_range=0.5),
        Sampled(units=1000, negatives=67, initial_range=0.5),
        loss=SoftmaxCrossEntropy(),
        optimizer=Adam(**ADAM, weight_decay=0.5),
    ),
    "sampled-labels": network(
        DenseInput(features=5),
        Dense(units=9, activation="tanh"),
        Sampled(units=37, negatives=6, most_labels=3, initial_range=0.5),
        loss=BinaryCrossEntropy(),
        batch_size=150,
    ),
    "two-tables": network(
        MirroredHalfKP(),
        Sparse(units=64, activation="tanh", factorize=True, initial_range=0.1),
        Dense(units=8, activation="tanh"),
        Dense(name="deep", units=2),
        Sparse(name="direct", inputs=("input",), units=1, bias=False),
        Add(inputs=("deep", "direct")),
        Dense(units=1),
        optimizer=OPTIMIZERS["nesterov"],
        batch_size=150,
    ),
}


def plan_of(recipe, training=True):
    return lower(recipe, feature_set(recipe.input), training=training)


def random_positions(rng, rows):
    """Records in bulletformat, with the pieces placed anywhere."""
    ranks = rng.random((rows, 64)).argsort(axis=1).argsort(axis=1)
    codes = np.where(
        ranks < 2, 5 + 8 * ranks, rng.integers(0, 5, (rows, 64)) + 8 * rng.integers(0, 2, (rows, 64))
    )
    occupied = ranks < rng.integers(2, 33, (rows, 1))
    listed = np.take_along_axis(codes * occupied, np.argsort(~occupied, axis=1, kind="stable"), axis=1)[
        :, :32
    ]
    records = np.zeros((rows, 32), np.uint8)
    records[:, :8] = np.packbits(occupied, axis=1, bitorder="little")
    records[:, 8:24] = listed[:, ::2] | listed[:, 1::2] << 4
    records[:, 27], records[:, 28] = (ranks == 0).argmax(axis=1), (ranks == 1).argmax(axis=1) ^ 56
    return records


ENSEMBLES = {
    name: text.apply_changes(recipe, {"members": 3})
    for name, recipe in {
        "folds": network(
            TableInput(features=70),
            Dense(units=33, activation="hard-gelu", gain_rate=3),
            Dense(units=4),
            loss=SoftmaxCrossEntropy(),
        ),
        "dropout": CASES["dropout"],
        "sparse": CASES["sparse-adam"],
        "tied": dense_network(19, 45, 3, optimizer=Adam(**ADAM, clip_gradients=0.5), batch_size=300),
    }.items()
}


def random_samples(recipe, rows, seed=0):
    """Odd seeds give sample weights, valued sparse rows, and probabilities in place of class numbers."""
    rng, rich = np.random.default_rng(seed), seed % 2
    if isinstance(recipe.input, DenseInput):
        inputs = rng.normal(0, 2, (rows, recipe.input.features)).astype(np.float32)
    elif recipe.reads_folds:
        inputs = np.float32(np.c_[rng.normal(0, 2, (rows, recipe.input.features)), rng.integers(-1, 5, rows)])
    elif isinstance(recipe.input, SparseInput):
        starts = np.cumsum([0, *rng.integers(0, 12, rows)])
        indices = (rng.random(starts[-1]) ** 2 * recipe.input.features).astype(np.int32)
        indices[-1:] = recipe.input.features - 1
        values = rng.normal(size=starts[-1]).astype(np.float32) if rich else None
        inputs = SparseRows(starts, indices, values, recipe.input.features)
    elif isinstance(recipe.input, WordsInput):
        inputs = as_records(rng.random((rows, recipe.input.window)) ** 2 * recipe.input.vocabulary)
    else:
        inputs = random_positions(rng, rows)
    width = plan_of(recipe, training=False).outputs.width
    if isinstance(recipe.loss, ScoreResult):
        targets = np.column_stack([rng.normal(0, 400, rows), rng.integers(0, 3, rows) / 2])
    elif isinstance(recipe.loss, Ranking):
        targets = np.ones((rows, 1))
    elif isinstance(last := recipe.layers[-1], Sampled):
        targets = rng.integers(0, width, (rows, last.most_labels or 1))
        targets[:, 1:][rng.random(targets[:, 1:].shape) < 0.5] = -1
    elif isinstance(recipe.loss, SoftmaxCrossEntropy) and not rich:
        targets = rng.integers(0, width, (rows, 1))
    else:
        targets = rng.dirichlet(np.ones(width + 1), rows)[:, :width]
    weights = rng.random(rows).astype(np.float32) * 3 if rich else None
    return Samples(inputs, np.ascontiguousarray(targets, np.float32), weights)


def trained(recipe, samples, hardware, steps_per_call=4, state=None):
    """One shuffled pass. Returns each step's mean loss, the engine's state, and the model's weights."""
    order = np.random.default_rng(1).permutation(len(samples))
    learner = Learner(plan_of(recipe), recipe.seed, hardware)
    if state:
        learner.set_state(state)
    starts, losses = np.arange(0, len(order), recipe.batch_size), []
    for first in range(0, len(starts), steps_per_call):
        own = starts[first : first + steps_per_call]
        totals, weights = learner.train(
            samples, order[own[0] : own[-1] + recipe.batch_size], own / len(order), 1
        )
        losses += list(totals / weights)
    result = np.array(losses), learner.state(), learner.weights()
    learner.close()
    return result


def predicted(recipe, weights, samples, hardware):
    predictor = Predictor(plan_of(recipe, training=False), weights, hardware)
    outputs = predictor.outputs(samples)
    predictor.close()
    return outputs


def assert_close(actual, expected, name, tolerance=1e-4):
    """Within `tolerance` of the largest expected value. NaN never passes."""
    assert actual.shape == expected.shape, name
    error, size = np.abs(actual - expected).max(), np.abs(expected).max()
    assert error <= tolerance * size + 1e-8, f"{name}: off by {error:.3g} where values reach {size:.3g}"


def assert_matches_reference(recipe, hardware, seed=0, steps=6, tolerance=1e-4):
    """Trains with a short last batch, and compares the losses, all the state, and predictions."""
    reference = Hardware("reference")
    samples = random_samples(recipe, (steps - 1) * recipe.batch_size + (recipe.batch_size + 2) // 3, seed)
    losses, state, weights = trained(recipe, samples, hardware)
    expected_losses, expected_state, _ = trained(recipe, samples, reference)
    assert_close(losses, expected_losses, "losses", tolerance)
    assert state.keys() == expected_state.keys()
    for name, expected in expected_state.items():
        # Eigenvectors are not unique; the weights show whether they span the same space.
        if not name.endswith((".basis", ".projection", ".projection_of_ones", ".factor")):
            assert_close(state[name], expected, name, tolerance)
    if recipe.reads_folds:
        samples = Samples(samples.inputs[:, :-1].copy())
    outputs = predicted(recipe, weights, samples, hardware)
    assert_close(outputs, predicted(recipe, weights, samples, reference), "predictions")


def assert_same_bytes(first, second):
    assert first[0].tobytes() == second[0].tobytes(), "losses"
    for name, tensor in first[1].items():
        assert tensor.tobytes() == second[1][name].tobytes(), name
