"""Limits, callbacks, the user's own data and metrics, and single steps."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy import sparse

import ranvier
from ranvier import InputError
from ranvier.recipe import registry
from ranvier.training import loop
from tests.methods.table import FOR_ANY_LAYER, FOR_DENSE_LAYERS, change
from tests.training import problems
from tests.training.problems import losses, model_bytes

X, Y = problems.dense_classes()
train = partial(ranvier.train, problems.DENSE, X, target=Y)


def same_weights(first, second):
    return all(tensor.tobytes() == second.weights[name].tobytes() for name, tensor in first.weights.items())


class StopAt(ranvier.Callback):
    def __init__(self, epoch, samples):
        self.place = epoch, samples

    def on_progress(self, progress):
        if (progress.epoch, progress.samples) == self.place:
            self.run.stop()


@pytest.fixture
def single_steps(monkeypatch):
    monkeypatch.setattr(loop, "BURST_SECONDS", 0)


@pytest.mark.parametrize(
    "changes",
    [
        *({"optimizer": FOR_ANY_LAYER[name]} for name in ("natural", "sign-confidence", "averaging")),
        {"optimizer": FOR_ANY_LAYER["ranger-lite"]},
        {"optimizer": FOR_DENSE_LAYERS["per-neuron"]},
        {"optimizer.learning_rate": ranvier.PlateauSchedule(start=0.01, patience=0, threshold=0.9)},
        {"optimizer.learning_rate": ranvier.InverseTimeSchedule(start=0.01, decay=0.01)},
        {"layers.0": ranvier.SelfAdjusting(units=24), "skip_backward": 0.5},
        {"workers.mode": "synchronized"},
    ],
    ids=[
        "natural",
        "signs",
        "averaging",
        "ranger-lite",
        "classic",
        "plateau",
        "inverse-time",
        "self-adjusting",
        "workers",
    ],
)
def test_a_run_stopped_within_an_epoch_resumes_to_the_same_bytes(changes, tmp_path, single_steps):
    run = partial(train, valid=0.1, changes=changes)
    whole = run(out=tmp_path / "whole")
    assert len(run(out=tmp_path / "parts", callbacks=[StopAt(3, 128)]).history) == 2
    assert losses(run(out=tmp_path / "parts", resume=True).history) == losses(whole.history)
    assert model_bytes(tmp_path / "parts") == model_bytes(tmp_path / "whole")


def test_a_plateau_lowers_the_rate_in_a_run():
    stalling = ranvier.PlateauSchedule(start=0.01, patience=0, threshold=0.9, factor=0)
    first, second = (train(changes={"optimizer.learning_rate": stalling, "epochs": n}) for n in (2, 4))
    assert same_weights(first, second)
    assert not same_weights(first, train(changes={"epochs": 1}))


def test_a_target_loss_ends_the_run_at_the_first_epoch_that_reaches_it():
    whole = train(valid=0.2).history
    assert losses(train(valid=0.2, changes={"target_loss": whole[1].valid_loss}).history) == losses(whole[:2])


def test_raising_max_samples_continues_the_run(tmp_path):
    assert len(train(out=tmp_path, changes={"max_samples": 400}).history) == 1
    assert same_weights(
        train(out=tmp_path, changes={"max_samples": 900}, resume=True), train(changes={"epochs": 3})
    )


def test_a_time_limit_ends_the_run():
    assert not train(changes={"max_minutes": 1e-9}).history


def test_hooks_come_in_order():
    calls = []

    class Recorder(ranvier.Callback):
        def on_start(self, recipe, history):
            calls.append("start")

        def on_epoch_start(self, number):
            calls.append(number)

        def on_epoch_end(self, epoch):
            calls.append(-epoch.epoch)

        def on_end(self, model):
            calls.append(same_weights(model, self.run.model))

    train(changes={"epochs": 2}, callbacks=[Recorder()])
    assert calls == ["start", 1, -1, 2, -2, True]


@pytest.mark.parametrize(("stop_before", "epochs_done"), [(1, 0), (3, 2)])
def test_a_callback_stops_the_run_before_an_epoch(stop_before, epochs_done, tmp_path):
    class Stopper(ranvier.Callback):
        def on_epoch_start(self, number):
            if number == stop_before:
                self.run.stop()

    assert len(train(out=tmp_path, callbacks=[Stopper()]).history) == epochs_done
    assert same_weights(train(out=tmp_path, resume=True), train())


class Changer(ranvier.Callback):
    def __init__(self, changes):
        self.changes = changes

    def on_epoch_start(self, number):
        if number == 2:
            self.run.change(self.changes)


def test_a_changed_setting_acts_as_a_schedule_would_and_outlives_a_resume(tmp_path, single_steps):
    train(out=tmp_path, callbacks=[Changer({"optimizer.learning_rate": 0.002}), StopAt(3, 64)])
    schedule = ranvier.SequenceSchedule(schedules=(0.01, 0.002), epochs=(1,))
    assert same_weights(
        train(out=tmp_path, resume=True), train(changes={"optimizer.learning_rate": schedule})
    )


def test_a_change_replaces_earlier_changes_to_its_parts():
    key = "optimizer.learning_rate"
    changers = [
        Changer({key: ranvier.CosineSchedule(start=1)}),
        Changer({f"{key}.end": 0.5}),
        Changer({key: 0.002}),
    ]
    assert same_weights(train(callbacks=changers), train(callbacks=changers[-1:]))


@pytest.mark.parametrize(("before", "after"), [(None, 0.5), (0.5, None)])
def test_skipping_can_begin_or_end_during_a_run(before, after, tmp_path, single_steps):
    run = partial(train, out=tmp_path, changes={"skip_backward": before})
    run(callbacks=[Changer({"skip_backward": after}), StopAt(3, 64)])
    schedule = ranvier.SequenceSchedule(schedules=(before or 0, after or 0), epochs=(1,))
    expected = train(changes={"skip_backward": schedule}).weights
    for name, tensor in run(resume=True).weights.items():
        np.testing.assert_allclose(tensor, expected[name], atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"batch_size": 9}, "cannot change during a run"),
        ({"optimizer.averaging": 0.5}, "cannot add, remove or reshape"),
    ],
)
def test_a_change_that_does_not_fit_is_refused(changes, reason):
    with pytest.raises(InputError, match=reason):
        train(callbacks=[Changer(changes)])


def test_own_metrics_and_time_by_phase():
    def mistakes(targets, predictions):
        return np.mean(targets != predictions)

    model = train(valid=X[:50], valid_target=Y[:50], metrics=[mistakes])
    last = model.history[-1]
    assert last.metrics == {"mistakes": pytest.approx(1 - model.evaluate(X[:50], Y[:50])["accuracy"])}
    assert last.phases["loading"] + last.phases["steps"] == pytest.approx(last.seconds, abs=1e-4)
    assert last.phases["validation"] > 0


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"callbacks": [Changer]}, "list of Callback objects"),
        ({"callbacks": [print]}, "list of Callback objects"),
        ({"callbacks": Changer({})}, "list of Callback objects"),
        ({"metrics": "accuracy"}, "list of names"),
        ({"metrics": {"mean": np.mean}}, "or of functions"),
        ({"metrics": [np.equal]}, "equal must return one number"),
    ],
)
def test_callbacks_and_metrics_of_the_wrong_kind_are_named(arguments, reason):
    with pytest.raises(InputError, match=reason):
        train(valid=0.1, **arguments)


def test_a_model_loads_without_the_functions_that_only_trained_it(tmp_path, monkeypatch):
    own = {"optimizer.transform": "centered", "layers.0.optimizer.transform": "centered"}
    model = train(out=tmp_path, changes=own | {"skip_backward": "overshoots"})
    monkeypatch.setattr(registry, "_REGISTERED", {})
    for path in (tmp_path, *(tmp_path / "checkpoints").iterdir()):
        ranvier.load(path).save(tmp_path / "copy.safetensors")
        assert same_weights(ranvier.load(tmp_path / "copy.safetensors"), model)


class Rows(ranvier.DataSource):
    def __init__(self, *arrays):
        self.arrays = arrays

    def __len__(self):
        return self.arrays[0].shape[0]

    def read(self, start, stop):
        return tuple(array[start:stop] for array in self.arrays)


def test_an_own_source_trains_as_its_arrays_do():
    assert same_weights(ranvier.train(problems.DENSE, Rows(X, Y), valid=0.1), train(valid=0.1))
    model = ranvier.train(None, Rows(sparse.csr_array(X), Y, np.ones(len(X))))
    np.testing.assert_array_equal(
        model.predict(Rows(sparse.csr_array(X))), model.predict(sparse.csr_array(X))
    )


def test_an_own_source_is_checked():
    spoilt = X.copy()
    spoilt[200] = np.nan
    with pytest.raises(InputError, match=r"Rows\.read"):
        ranvier.train(problems.DENSE, Rows(spoilt, Y))


def test_single_steps_are_the_runs():
    changes = {"shuffle": False, "batch_size": 100, "epochs": 2}
    model = train(changes=changes)
    trainer = ranvier.Trainer(model.recipe)
    seen = [trainer.step(X[first : first + 100], Y[first : first + 100]) for first in [0, 100, 200] * 2]
    assert same_weights(trainer.model, model)
    assert np.mean(seen[3:]) == pytest.approx(model.history[1].loss)
    assert trainer.step(X, Y) < seen[0]  # a larger batch than any before


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ranvier.Adam(weight_decay=0.5), partial(torch.optim.AdamW, weight_decay=0.5)),
        (ranvier.RMSProp(momentum=0.5), partial(torch.optim.RMSprop, lr=0.001, alpha=0.9, momentum=0.5)),
        (
            ranvier.SGD(momentum=0.5, nesterov=True),
            partial(torch.optim.SGD, lr=0.01, momentum=0.5, nesterov=True),
        ),
    ],
)
def test_an_updater_moves_the_callers_arrays_as_pytorch_would(ours, theirs):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in [(5,), (3, 4), (2, 3, 2)]]
    tensors = [torch.tensor(array) for array in arrays]
    updater, optimizer = ranvier.Updater(ours, arrays), theirs(tensors)
    for _ in range(5):
        for tensor in tensors:
            tensor.grad = torch.tensor(rng.normal(size=tensor.shape))
        updater.step([tensor.grad.numpy() for tensor in tensors])
        optimizer.step()
    for array, tensor in zip(arrays, tensors, strict=True):
        np.testing.assert_allclose(array, tensor, rtol=1e-10)
    with pytest.raises(InputError, match="the gradients have the shapes"):
        updater.step(arrays[:2])


def test_an_own_loop_refuses_what_it_would_get_wrong():
    stalling = ranvier.SGD(
        learning_rate=ranvier.SequenceSchedule(schedules=(1, ranvier.PlateauSchedule(start=1)), epochs=(1,))
    )
    point = np.ones(3)
    for attempt, reason in [
        (lambda: ranvier.Trainer(change(problems.DENSE, optimizer=stalling)), "works only with `train`"),
        (lambda: ranvier.Updater(stalling, [point]), "works only with `train`"),
        (lambda: ranvier.Updater(ranvier.SGD(), iter([point])), "must be a list"),
        (lambda: ranvier.Updater(ranvier.SGD(), [point], epochs=0), "above 0"),
        (
            lambda: ranvier.Updater(ranvier.SGD(), [point]).step([point], epochs_done=np.nan),
            "0 or more, not nan",
        ),
        (lambda: ranvier.Trainer(problems.DENSE).step(X, Y, epochs_done=-1), "0 or more, not -1"),
    ]:
        with pytest.raises(InputError, match=reason):
            attempt()


def test_an_error_in_a_hook_loses_no_work(tmp_path):
    class Faulty(ranvier.Callback):
        def on_epoch_end(self, epoch):
            if epoch.epoch == 3:
                raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        train(out=tmp_path, callbacks=[Faulty()])
    assert same_weights(ranvier.load(tmp_path), train(changes={"epochs": 3}))
