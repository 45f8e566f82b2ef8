"""What epochs are compared by, and the metrics of a run."""

from contextlib import closing
from functools import partial
from unittest import mock

import numpy as np
import pytest
from sklearn import metrics as oracle

import ranvier
from ranvier import InputError
from ranvier.backends.engine import Hardware
from ranvier.cluster.strategy import Strategy
from ranvier.data.preprocessor import Classes, Preprocessor
from ranvier.models import checkpoint, tensor_file
from ranvier.models.epoch import Epoch
from ranvier.models.history import list_watched_losses
from ranvier.plan.samples import UNKNOWN_CLASS
from ranvier.readers.datasets import open_dataset
from ranvier.report.assessment import assess_model
from ranvier.report.runs import read_runs
from ranvier.training.held_out import HeldOutRows
from ranvier.training.validation import Validation
from tests.training.problems import DENSE, dense_classes

X, Y = dense_classes()
IS_RARE = X[:, 0] + 2 * np.roll(X[:, 0], 1) > 2.5
STILL = {"layers.0.units": 4, "optimizer.learning_rate": 0, "epochs": 3}
RAMP = ranvier.LinearSchedule(start=0, end=0.6)


@pytest.fixture
def train(positions, tmp_path):
    return partial(ranvier.train, "chess768", positions, valid=positions, out=tmp_path, resume=True)


class Reblend(ranvier.Callback):
    def on_epoch_end(self, epoch):
        self.run.change({"loss.result_weight": 0.1 * epoch.epoch})


@pytest.mark.parametrize(
    ("changes", "callbacks"),
    [
        ({"loss.result_weight": RAMP}, []),
        ({"loss.exponent": ranvier.StepSchedule(start=3, every_epochs=1, factor=0.8)}, []),
        ({"loss.result_weight": ranvier.InverseTimeSchedule(start=1, decay=0.001)}, []),
        ({"loss.result_weight": ranvier.PlateauSchedule(start=1, patience=0)}, []),
        ({}, [Reblend()]),
    ],
)
def test_the_same_weights_have_the_same_loss_in_every_epoch(train, positions, tmp_path, changes, callbacks):
    model = train(changes=STILL | changes, callbacks=callbacks)
    assert len({epoch.loss for epoch in model.history}) > 1
    evaluated = {each.evaluate(positions)["loss"] for each in (model, ranvier.load(tmp_path))}
    assert {epoch.valid_loss for epoch in model.history} == evaluated and len(evaluated) == 1


@pytest.mark.parametrize(("by_epoch", "moves"), [(False, False), (True, True)])
def test_more_epochs_may_move_the_objective(train, positions, tmp_path, by_epoch, moves):
    ramp = ranvier.LinearSchedule(start=0, end=0.6, by_epoch=by_epoch)
    changes = {"layers.0.units": 4, "loss.result_weight": ramp, "patience": 9}
    first = train(changes=changes | {"epochs": 2})
    model = train(changes=changes | {"epochs": 4})
    assert [epoch.valid_loss for epoch in model.history[:2]] == [epoch.valid_loss for epoch in first.history]
    assert (model.history[1].baseline is not None) == moves
    assert (
        model.evaluate(positions)["loss"]
        == min(list_watched_losses(model.history))
        == model.history[-1].valid_loss
    )
    assert read_runs([tmp_path])[0].best.epoch == 4


def test_a_history_of_format_1_does_not_decide_by_its_moving_loss(train, positions, tmp_path):
    changes = {"layers.0.units": 4, "loss.result_weight": RAMP, "patience": 9, "epochs": 4}
    train(changes=changes | {"max_samples": 4000})
    header, tensors = tensor_file.read(path := max(tmp_path.glob("checkpoints/*")))
    for epoch in header.run["history"]:
        epoch["valid_loss"] /= 100
    header.format_version, header.checksum = 1, checkpoint._checksum_of_format_1(header, tensors)
    tensor_file.write(path, header, tensors)
    model = train(changes=changes)
    assert model.evaluate(positions)["loss"] == model.history[-1].valid_loss


def test_a_baseline_keeps_the_order_of_earlier_epochs():
    history = [
        Epoch(1, 1, 1, 1, 4),
        Epoch(2, 1, 1, 1, 2),
        Epoch(3, 1, 1, 1, 3, baseline=10),
        Epoch(4, 1, 1, 1, 9),
    ]
    assert list_watched_losses(history) == (20, 10, 15, 9)


def classifier(labels, loss):
    """With its classes in this order, where the first is the usual one."""
    binary = isinstance(loss, ranvier.BinaryCrossEntropy)
    model = ranvier.train(DENSE, X, IS_RARE, changes={"loss": loss, "layers.2.units": 2 - binary})
    return ranvier.Model(
        model.recipe, model.weights, [], Hardware(), Preprocessor(target=Classes(labels=labels))
    )


LOSSES = [ranvier.SoftmaxCrossEntropy(), ranvier.BinaryCrossEntropy()]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("labels", "asked", "positive"),
    [
        (("bad", "good"), None, "bad"),
        (("bad", "good"), "good", "good"),
        ((1, 2), None, 1),
        ((1, 2), "2", 2),
        ((-1, 1), None, 1),
        ((False, True), None, True),
        ((False, True), "false", False),
        (("FALSE", "TRUE"), None, "TRUE"),
    ],
)
def test_the_positive_class(loss, labels, asked, positive):
    model, target = classifier(labels, loss), np.array(labels)[1 - IS_RARE]
    scores = model.evaluate(X, target, positive=asked)
    chances = model.predict_proba(X)[:, labels.index(positive)]
    assert scores.positive == positive and repr(positive) in repr(scores)
    assert scores["average_precision"] == pytest.approx(
        oracle.average_precision_score(target == positive, chances)
    )
    assert all(isinstance(value, int | float) for value in scores.values())


@pytest.mark.parametrize("loss", LOSSES)
def test_metrics_by_name_and_functions_that_want_probabilities(loss):
    target = np.where(IS_RARE, "rare", "usual")
    functions = [oracle.roc_auc_score, oracle.average_precision_score, oracle.log_loss, oracle.accuracy_score]
    changes = {"loss": loss, "layers.2.units": 2 - isinstance(loss, ranvier.BinaryCrossEntropy)}
    given = {"valid": X, "valid_target": target, "changes": changes}
    model = ranvier.train(DENSE, X, target, **given, metrics=["roc_auc", "average_precision", *functions])
    scores = model.evaluate(X, target)
    for name, value in model.history[-1].metrics.items():
        assert value == pytest.approx(scores[name.removesuffix("_score")])
    assert len(model.history[-1].metrics) == 6 and scores.positive == "rare"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metrics": ["r2"]}, "no metric 'r2'; its metrics are loss, accuracy"),
        ({"metrics": "accuracy"}, "must be a list of names"),
        ({"metrics": ["roc_auc"], "positive": 7}, "positive=7: the model has no such class"),
    ],
)
def test_metrics_that_cannot_be_measured_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        ranvier.train(DENSE, X, Y, valid=0.2, **arguments)


def test_a_class_that_only_validation_has_is_a_miss(caplog):
    """The samples are numbered here as the data layer numbers them."""
    target, seen = np.array(list("abc"))[Y], []
    model = ranvier.train(DENSE, X, target)
    source = open_dataset(X, np.where(np.arange(300) < 270, Y, UNKNOWN_CLASS))

    def accuracy_score(targets, predictions):
        seen.append(set(targets))
        return oracle.accuracy_score(targets, predictions)

    arguments = model.recipe, model.fitted, HeldOutRows(source), model.weights, Hardware(), Strategy()
    with closing(Validation(*arguments, ["accuracy", accuracy_score])) as validation:
        for _ in range(2):
            measured = validation.measure(model.weights, lambda: False)
    right = (model.predict(X) == target)[:270].sum() / 300
    assert validation.compute_metrics(measured) == pytest.approx({"accuracy": right, "accuracy_score": right})
    assert measured.scores["loss"] == pytest.approx(model.evaluate(X[:270], target[:270])["loss"])
    assert caplog.text.count("30 of 300 rows have a class") == 1 and seen == [{*"abc", "<unknown>"}]
    with mock.patch.object(model, "_open_examples", return_value=source):
        assert '<em class="label">others</em>' in assess_model(model, X, None, title="")


def test_validation_without_weight_gives_no_perfect_loss():
    with pytest.raises(InputError, match="every sample has a weight of zero"):
        changes = {"valid_last": True}
        ranvier.train(DENSE, X, Y, sample_weight=np.arange(300) < 200, valid=0.2, changes=changes)
