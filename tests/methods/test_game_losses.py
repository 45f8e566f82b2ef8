"""The losses for positions with a score and a result: the three-way head, and `emphasis`."""

from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import log_loss

import ranvier
from ranvier import InputError, LinearSchedule, ScoreResult, WinDrawLoss
from ranvier.backends.engine import Learner
from ranvier.chess.board import ABSENT_SCORES
from ranvier.plan.operands import Clock
from tests.backends.cases import (
    assert_close,
    assert_same_bytes,
    dense_network,
    plan_of,
    random_samples,
    trained,
)
from tests.backends.test_cpu import REFERENCE, on_threads, run
from tests.methods.table import change
from tests.methods.test_table import STEPS, assert_follows_twin

NOW = Clock(np.ones(1), np.zeros(1), 1)
BLENDED = WinDrawLoss(result_weight=LinearSchedule(start=0.2, end=0.9), scale=300, draw_margin=150)
THREE_WAY = dense_network(9, 20, 3, loss=BLENDED)
CHESS = {"loss": {"type": "win-draw-loss"}, "layers.0.units": 16, "layers.1.units": None, "batch_size": 100}


def games(steps, seed):
    """The last batch is short."""
    return random_samples(change(THREE_WAY, loss=ScoreResult()), steps * THREE_WAY.batch_size - 20, seed)


def assert_three_ways_match_reference(hardware):
    samples = games(4, seed=1)
    (losses, state, _), (expected_losses, expected, _) = (
        trained(THREE_WAY, samples, each) for each in (hardware, REFERENCE)
    )
    assert_close(losses, expected_losses, "losses")
    for name, tensor in expected.items():
        assert_close(state[name], tensor, name)


@pytest.mark.parametrize(("skip", "seed"), [(None, 0), (None, 1), (1.1, 1)])
def test_three_ways_follow_pytorchs_cross_entropy(skip, seed):
    assert_follows_twin(change(THREE_WAY, skip_backward=skip), games(STEPS, seed), seed)


def test_the_cpu_agrees_with_the_reference_and_resumes():
    assert_three_ways_match_reference(on_threads(2, 3))
    samples = games(6, seed=1)
    early, state = run(THREE_WAY, samples, on_threads(2), range(3))
    late, state = run(THREE_WAY, samples, on_threads(1), range(3, 6), state, seed=9)
    assert_same_bytes(run(THREE_WAY, samples, on_threads(2), range(6)), (np.append(early, late), state))


def test_validation_measures_the_loss_that_training_does():
    recipe, samples = change(THREE_WAY, **{"loss.result_weight": 0.3}), games(1, seed=0)
    with closing(Learner(plan_of(recipe), 0, REFERENCE)) as learner:
        weights = learner.weights()
        (total,), _ = learner.train(samples, np.arange(len(samples)), np.zeros(1), 1)
    hidden = np.tanh(samples.inputs * 0.5 @ weights["layer0.weights"] + weights["layer0.bias"])
    outputs = hidden @ weights["layer1.weights"] + weights["layer1.bias"]
    assert recipe.loss.sample_losses(outputs, samples.targets, NOW).sum() == pytest.approx(total)


@given(st.lists(st.floats(-12, 12), min_size=3, max_size=3), st.floats(0, 2000))
def test_the_score_gives_as_many_points_as_the_three_chances(outputs, offset):
    loss, outputs = WinDrawLoss(draw_margin=offset), np.array([outputs])
    (win, draw, _), score = loss.probabilities(outputs)[0], loss.predictions(outputs).item()
    points = (1 + expit((score - offset) / 400) - expit((-score - offset) / 400)) / 2
    assert points == pytest.approx(win + draw / 2, abs=1e-9)


def test_certain_outcomes_have_finite_scores():
    scores = WinDrawLoss(draw_margin=8000).predictions(np.eye(3, dtype=np.float32) * 1e30)[:, 0]
    assert np.isfinite(scores).all()
    assert scores[0] == -scores[2] > scores[1] == 0


def test_positions_without_scores_teach_their_results_alone():
    outputs, targets = np.tile([0.5, -1, 2], (3, 1)), np.column_stack([ABSENT_SCORES, [0, 0.5, 1]])
    expected = -torch.tensor([2, -1, 0.5]).log_softmax(0).numpy()
    assert WinDrawLoss(result_weight=0).sample_losses(outputs, targets, NOW) == pytest.approx(expected)


def test_a_result_between_two_outcomes_is_their_mixture():
    outputs, targets = np.tile([0.5, -1, 2], (3, 1)), np.array([[0, 1], [0, 0.5], [0, 0.75]])
    win, draw, between = WinDrawLoss().sample_losses(outputs, targets, NOW)
    assert between == pytest.approx((win + draw) / 2)


def test_a_change_of_type_keeps_the_chance_of_a_draw():
    """It takes over the keys of the same name, and score-result's `offset` is usually zero."""
    recipe = change(dense_network(9, 3, loss=ScoreResult()), **{"loss.type": "win-draw-loss"})
    assert recipe.loss == WinDrawLoss(result_weight=0.75)


def test_a_chess_network_predicts_scores_and_three_chances(positions, tmp_path):
    changes = CHESS | {"epochs": 3, "optimizer.learning_rate": 0.01}
    metrics = ["log_loss", log_loss_by_outcome]
    history = ranvier.train(
        "chess768", positions, valid=positions, changes=changes, metrics=metrics, out=tmp_path / "run"
    ).history
    model = ranvier.load(tmp_path / "run")
    records = np.fromfile(positions, np.uint8).reshape(-1, 32)
    scores, outcomes = records[:, 24:26].copy().view("<i2")[:, 0], 2 - records[:, 26]
    predicted, chances, measured = (
        each(positions) for each in (model.predict, model.predict_proba, model.evaluate)
    )
    assert (predicted.shape, chances.shape) == ((2000,), (2000, 3))
    assert np.corrcoef(predicted, scores)[0, 1] > 0.5
    assert measured["accuracy"] == np.mean(chances.argmax(axis=1) == outcomes) > 0.6
    assert measured["mae"] == pytest.approx(np.abs(predicted - scores).mean(), rel=1e-5)
    each_loss = [measured["loss"], measured["log_loss"], *history[-1].metrics.values()]
    assert each_loss == pytest.approx([log_loss(outcomes, chances)] * 4, rel=1e-5)


def log_loss_by_outcome(targets, y_proba):
    return -np.log((targets * y_proba).sum(axis=1)).mean()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers.1.units": 2}, "win-draw-loss needs three outputs, but the last layer gives 2"),
        ({"loss.scale": 4}, "more than 20 times `scale`"),
        ({"loss.result_weight": {"type": "linear", "start": 2}}, "cannot exceed 1"),
    ],
)
def test_what_cannot_be_meant_is_refused(changes, message, positions):
    with pytest.raises(InputError, match=message):
        ranvier.train("chess768", positions, changes=CHESS | changes)


@pytest.mark.parametrize("power", [0.5, 2])
def test_emphasis_weighs_a_position_by_the_teachers_points(power):
    plain, samples = ScoreResult(offset=270, teacher_scale=380, exponent=2.5), games(1, seed=0)
    recipes = [dense_network(9, 1, loss=plain)]
    recipes.append(change(recipes[0], **{"loss.emphasis": 30, "loss.emphasis_power": power}))
    scores = samples.targets[:, 0].astype(np.float64)
    p = (1 + expit((scores - 270) / 380) - expit((-scores - 270) / 380)) / 2
    weights = (1 + 30 * ((p - 0.5) ** 2 * p * (1 - p)) ** power).astype(np.float32)
    expected_losses, expected, _ = trained(
        recipes[0], type(samples)(samples.inputs, samples.targets, weights), REFERENCE
    )
    losses, state, _ = trained(recipes[1], samples, on_threads(1))
    assert_close(losses, expected_losses * weights.mean(), "losses")
    name = "layer0.weights.velocity"
    assert_close(state[name], expected[name] * weights.mean(), name)
