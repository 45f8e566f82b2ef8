"""What the methods promise beyond their formulas."""

from contextlib import closing

import numpy as np
import pytest
import torch

import ranvier
from ranvier import SGD, ClassicNaturalGradient, Dense, DenseInput, InputError, Sparse, SparseInput
from ranvier.backends.engine import Learner
from ranvier.plan.operands import Clock
from ranvier.plan.samples import Samples, SparseRows
from ranvier.recipe.optimizers.natural import Covariance
from tests.backends.cases import CASES, dense_network, network, plan_of, predicted, random_samples, trained
from tests.backends.test_cpu import CPU, REFERENCE
from tests.methods.table import METHODS, around, change


def first_weights(recipe, seed=0):
    with closing(Learner(plan_of(recipe), seed, REFERENCE)) as learner:
        return learner.weights()


def test_at_full_rank_the_natural_gradient_is_the_direct_inverse():
    optimizer = ClassicNaturalGradient(
        learning_rate=1, grouping="full", rank=6, refresh_every=4, damping=0.1, renormalize=False
    )
    weights, covariance = np.zeros(6), np.zeros((6, 6))
    updater = ranvier.Updater(optimizer, [weights])
    for gradient in np.random.default_rng(0).normal(size=(50, 6)) * np.geomspace(0.1, 10, 6):
        weights[:], covariance = 0, 0.99 * covariance + np.outer(gradient, gradient)
        updater.step([gradient])
        np.testing.assert_allclose(
            -weights, np.linalg.inv(covariance + 0.1 * np.eye(6)) @ gradient, rtol=1e-8, atol=1e-11
        )


def test_the_minibatch_estimator_finds_planted_variances():
    rng, variances = np.random.default_rng(0), np.array([100, 30, 10, *[1] * 37])
    turn, basis, spectrum = np.linalg.qr(rng.normal(size=(40, 40)))[0], np.zeros((3, 40)), np.zeros(4)
    for _ in range(200):
        Covariance(basis, spectrum).learn(rng.normal(size=(500, 40)) * np.sqrt(variances) @ turn, 10000)
    np.testing.assert_allclose([*spectrum[:3] + spectrum[3], spectrum[3]], variances[:4], rtol=0.05)
    np.testing.assert_allclose(np.abs(basis @ turn[:3].T), np.eye(3), atol=0.05)


def test_random_signs_are_drawn_with_the_confidence_in_them():
    weights = np.zeros(20000)
    updater = ranvier.Updater(ranvier.SignConfidence(learning_rate=1, random=True), [weights])
    for gradient in (-0.5, 1, 2):
        updater.step([np.full_like(weights, gradient)])
    assert set(weights) == {-1, 1}
    assert np.mean(weights < 0) == pytest.approx(0.8743, abs=0.01)  # Φ(mean / standard error)


def test_sparse_dropout_zeroes_stored_values_and_scales_the_rest():
    recipe = network(
        SparseInput(features=4000),
        ranvier.Dropout(rate=0.25),
        Sparse(units=1, bias=False, initial_range=1e-12),
        optimizer=SGD(learning_rate=0.5),
        batch_size=1,
    )
    row = Samples(
        SparseRows(np.array([0, 4000]), np.arange(4000, dtype=np.int32), None, 4000), np.ones((1, 1), "f")
    )
    weights = trained(recipe, row, CPU)[2]
    values, counts = np.unique(weights["layer1.weights"].round(4), return_counts=True)
    np.testing.assert_allclose(values, [0, 4 / 3], atol=1e-4)
    assert counts[0] == pytest.approx(1000, rel=0.1)
    assert predicted(recipe, weights, row, CPU) == pytest.approx(weights["layer1.weights"].sum(), rel=1e-4)


def test_random_rates_are_powers_shared_by_a_units_weights_and_bias():
    weights, bias = (
        each.factors.columns
        for each in plan_of(METHODS["dense-random-rates"]).updates
        if each.parameter.layer == "layer0"
    )
    np.testing.assert_allclose(np.unique(weights), [1 / 3, 1, 3, 9])
    assert (weights == bias).all()


@pytest.mark.parametrize("hardware", [REFERENCE, CPU], ids=["reference", "cpu"])
def test_self_adjusting_units_reach_their_targets_and_fold_large_scales(hardware):
    layer = ranvier.SelfAdjusting(units=5, activation="identity", initial_range=100, adaptation=0.005)
    recipe = network(DenseInput(features=8), layer, optimizer=SGD(learning_rate=0), batch_size=20)
    samples = random_samples(recipe, 150 * 20)
    weights = trained(recipe, samples, hardware, steps_per_call=64)[2]
    outputs = predicted(recipe, weights, samples, hardware)
    np.testing.assert_allclose(outputs.mean(axis=0), -4, atol=0.5)
    np.testing.assert_allclose(outputs.std(axis=0), 3, rtol=0.15)
    np.testing.assert_allclose(weights["layer0.variance"], 9, rtol=0.3)


@pytest.mark.parametrize(
    ("name", "deviation", "limit"),
    [
        ("uniform-sqrt", 4 * (2 / 500) ** 0.5, 4 * (6 / 500) ** 0.5),
        ("fan-in", 1 / 30, 300**-0.5),
        ("kaiming", (2 / 300) ** 0.5, None),
        ("sparse", (15 / 300) ** 0.5, None),
    ],
)
def test_initializers(name, deviation, limit):
    start = first_weights(network(DenseInput(features=300), Dense(units=200, initializer=name)))
    weights = start["layer0.weights"]
    assert not start["layer0.bias"].any()
    assert weights.std() == pytest.approx(deviation, rel=0.03)
    assert np.abs(weights).max() == pytest.approx(limit, rel=0.01) if limit else weights.max() > 3 * deviation
    assert (np.count_nonzero(weights, axis=0) == (15 if name == "sparse" else 300)).all()


def test_kaiming_counts_96_inputs_for_any_table():
    start = first_weights(network(SparseInput(features=5000), Sparse(units=8, initializer="kaiming")))
    assert start["layer0.weights"].std() == pytest.approx((2 / 96) ** 0.5, rel=0.03)


def values_at(schedule, epochs, **others):
    return schedule(Clock(np.arange(len(epochs)) + 1.0, np.array(epochs, float), 10, **others))


@pytest.mark.parametrize(
    ("schedule", "epochs", "expected"),
    [
        (
            ranvier.LinearSchedule(start=0.7, end=0.95, epochs=25, by_epoch=True),
            [0, 0.9, 3.5, 40],
            [0.7, 0.7, 0.73, 0.95],
        ),
        (ranvier.HalvingSchedule(start=0.4), [248.9, 249, 310.9, 311, 389], [0.4, 0.2, 0.2, 0.1, 0.05]),
        (
            ranvier.SequenceSchedule(
                schedules=(ranvier.LinearSchedule(start=0, end=1), 2, ranvier.CosineSchedule(start=4)),
                epochs=(2, 4),
            ),
            [0, 1, 2, 5.9, 6, 8],
            [0, 0.5, 2, 2, 4, 2],
        ),
    ],
)
def test_schedules(schedule, epochs, expected):
    np.testing.assert_allclose(values_at(schedule, epochs), expected)


def test_inverse_time_counts_samples():
    recipe = network(DenseInput(features=1), Dense(units=1), batch_size=10)
    recipe = change(recipe, optimizer=SGD(learning_rate=ranvier.InverseTimeSchedule(start=1e-6, decay=0.1)))
    samples = Samples(np.zeros((30, 1), "f"), np.full((30, 1), 5e5, "f"))
    moved = trained(recipe, samples, REFERENCE, 2)[2]["layer0.bias"] - first_weights(recipe)["layer0.bias"]
    assert moved == pytest.approx(1 + 1 / 2 + 1 / 3, rel=1e-4)


def test_inverse_time_counts_from_its_own_start_in_a_sequence():
    falling = ranvier.InverseTimeSchedule(start=6, decay=0.01)
    schedule, epochs = (
        ranvier.SequenceSchedule(schedules=(falling, falling), epochs=(3,)),
        np.array([0, 2, 3, 4, 5]),
    )
    np.testing.assert_allclose(values_at(schedule, epochs, samples=100 * epochs), [6, 2, 6, 3, 2])


@pytest.mark.parametrize("patience", [0, 2])
def test_plateau_is_pytorchs(patience):
    losses = np.random.default_rng(0).random(40) + np.linspace(1, 0.5, 40)
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], lr=1.0), []
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=patience, min_lr=0.01)
    for loss in losses:
        expected.append(optimizer.param_groups[0]["lr"])
        theirs.step(loss)
    ours = ranvier.PlateauSchedule(start=1, factor=0.5, patience=patience, end=0.01)
    np.testing.assert_allclose(values_at(ours, np.arange(40) + 0.5, losses=tuple(losses)), expected)
    assert expected[-1] < 0.1


@pytest.mark.parametrize(
    ("recipe", "changes", "reason"),
    [
        (CASES["sparse-sgd"], {"optimizer.max_norm": 1}, "reads every row of layer0"),
        (CASES["sparse-sgd"], {"optimizer.input_norm_power": 1}, "is for dense layers"),
        (CASES["sparse-sgd"], {"optimizer": ClassicNaturalGradient()}, "updates every row of layer0"),
        (CASES["linear"], {"optimizer.row_rates": [[2, 0]]}, "is only for the weights of a sparse"),
        (CASES["sparse-sgd"], {"layers.1.optimizer.row_rates": [[2, 0]]}, "of layer1: `row_rates` is only"),
        (METHODS["dense-max-norm"], {"optimizer.averaging": 0.5}, "use only one of them"),
        (METHODS["self-adjusting"], {"optimizer.averaging": 0.5}, "cannot have `averaging`"),
        (METHODS["dense-full"], {"optimizer.grouping": ["full", "neurons"]}, 'can be combined are "neurons"'),
        (METHODS["dense-natural"], {"workers.mode": "hogwild"}, "natural gradient runs Python"),
        (METHODS["dense-max-norm"], {"workers.mode": "token-passing"}, "cannot be enforced"),
        (
            CASES["linear"],
            {"optimizer.momentum": ranvier.LinearSchedule(start=0.5, end=1)},
            "must stay below 1",
        ),
        (CASES["linear"], {"skip_backward": "right"}, "only a classifier"),
        (CASES["linear"], {"layers.0.activation": "ReLU"}, "did you mean 'relu'"),
        (CASES["linear"], {"optimizer.transform": "centred"}, "did you mean 'centered'"),
        (CASES["linear"], {"layers.0.activation": "Gain"}, "layers.0: the activation Gain"),
        (
            around(Dense(units=4), ranvier.Maxout()),
            {"layers.1.pieces": 3},
            "cannot be divided evenly into 3 pieces",
        ),
        (dense_network(3, 2), {"layers.0.initializer": "sparse", "layers.0.initial_range": 1}, "not .sparse"),
    ],
)
def test_what_does_not_combine_is_refused_with_the_reason(recipe, changes, reason):
    with pytest.raises(InputError, match=reason):
        plan_of(change(recipe, **changes))
