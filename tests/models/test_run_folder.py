"""What a run leaves in its folder, and what it does with a folder that is in use or damaged."""

import json
import os
import shutil
from functools import partial

import msgspec
import pytest

import ranvier
from ranvier import InputError, TrainingError
from ranvier.models import tensor_file
from ranvier.recipe import builtin, text
from tests.training.problems import DENSE, dense_classes, model_bytes

X, Y = dense_classes()
EVERY_EPOCH = {"checkpoints.every_epochs": 1}


@pytest.fixture
def train(tmp_path):
    return partial(ranvier.train, DENSE, X, target=Y, out=tmp_path)


def checkpoints(folder):
    return sorted((folder / "checkpoints").iterdir())


def test_the_files_of_a_run(train, tmp_path):
    model = train(valid=0.2, changes=EVERY_EPOCH)
    lines = [json.loads(line) for line in (tmp_path / "history.jsonl").read_text().splitlines()]
    assert lines == msgspec.to_builtins(model.history)
    assert [(line["epoch"], line["samples"]) for line in lines] == [(epoch, 240) for epoch in (1, 2, 3, 4)]
    assert lines[0].keys() == {"epoch", "samples", "seconds", "loss", "valid_loss", "phases"}
    assert text.read(tmp_path / "recipe.toml") == model.recipe
    assert (model.recipe.input.features, model.recipe.layers[-1].units) == (10, 3)
    assert [path.stem for path in checkpoints(tmp_path)] == ["step-000000000024", "step-000000000032"]


def test_a_run_is_replaced_only_when_asked_and_other_files_stay(train, tmp_path):
    train()
    others = [tmp_path / "notes.txt", tmp_path / "checkpoints/best.safetensors"]
    for path in others:
        path.write_text("mine")
    with pytest.raises(InputError, match="already holds a run"):
        train()
    before = model_bytes(tmp_path)
    with pytest.raises(InputError, match="not a class number"):
        train(overwrite=True, target=Y - 1)
    assert model_bytes(tmp_path) == before
    train(overwrite=True, changes={"epochs": 1})
    assert [path.stem for path in checkpoints(tmp_path)] == ["best", "step-000000000010"]
    assert all(path.read_text() == "mine" for path in others)


@pytest.mark.parametrize("flags", [{}, {"resume": True}, {"overwrite": True}])
def test_a_recipe_of_the_users_is_not_taken_for_a_run(train, tmp_path, flags):
    (tmp_path / "recipe.toml").write_text("# mine")
    with pytest.raises(InputError, match=r"recipe\.toml does not belong to a run"):
        train(**flags)
    assert (tmp_path / "recipe.toml").read_text() == "# mine"


def test_a_history_of_the_users_is_not_taken_for_a_run(train, tmp_path):
    (tmp_path / "history.jsonl").write_text('{"said": "hello"}')
    with pytest.raises(InputError, match=r"history\.jsonl does not belong to a run"):
        train(resume=True)


def test_a_kill_while_a_run_is_replaced_leaves_one_of_the_two(train, tmp_path, monkeypatch):
    """A copy of the folder before each change to its names is what a kill at that moment would leave."""
    run, moments, wholes = tmp_path / "run", [], []
    changes = {"checkpoints": {"every_epochs": 1, "keep_models": True}}

    def files(folder):
        models = {path.name: path.read_bytes() for path in folder.glob("models/*")}
        return model_bytes(folder), models, [path.name for path in checkpoints(folder)]

    def after_copying(change, *arguments, **options):
        moments.append(shutil.copytree(run, tmp_path / str(len(moments))))
        return change(*arguments, **options)

    train(out=run, changes=changes)
    wholes.append(files(run))
    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, partial(after_copying, getattr(os, name)))
        train(out=run, overwrite=True, changes=changes | {"seed": 1, "epochs": 1})
    wholes.append(files(run))
    found = []
    for folder in moments:
        assert ranvier.load(folder).weights
        ranvier.train(None, X, target=Y, out=folder, resume=True)
        found.append(wholes.index(files(folder)))
    assert found == sorted(found) and set(found) == {0, 1}


def test_the_best_checkpoint_outlives_the_pruning(train, tmp_path):
    worsening = partial(train, valid=X, valid_target=(Y + 1) % 3, resume=True)
    for epochs in (3, 5):
        history = worsening(changes=EVERY_EPOCH | {"epochs": epochs}).history
    assert min(history, key=lambda epoch: epoch.valid_loss).epoch == 1
    assert [len(ranvier.load(path).history) for path in checkpoints(tmp_path)] == [1, 4, 5]
    worsening(changes=EVERY_EPOCH | {"epochs": 6, "checkpoints.keep": 1})
    assert [len(ranvier.load(path).history) for path in checkpoints(tmp_path)] == [1, 6]


@pytest.mark.parametrize("name", ["chess768", "chess-buckets", "ethereal", "stockfish-15"])
def test_chess_recipes_keep_their_models(name):
    assert builtin.find(name).checkpoints.keep_models


def test_kept_models_are_those_of_their_epochs(train, tmp_path):
    changes = {"checkpoints": {"every_epochs": 2, "every_minutes": 1e-9, "keep_models": True}, "patience": 9}
    worsening = partial(train, valid=X, valid_target=(Y + 1) % 3, overwrite=True)
    worsening(changes=changes | {"epochs": 5})
    kept = {path.stem: ranvier.load(path).weights for path in (tmp_path / "models").iterdir()}
    assert sorted(kept) == ["epoch-0002", "epoch-0004", "epoch-0005"]
    fourth = train(overwrite=True).weights
    assert all((kept["epoch-0004"][name] == fourth[name]).all() for name in fourth)
    assert not list((tmp_path / "models").iterdir())


def test_two_runs_cannot_share_a_folder(train):
    class Intrude(ranvier.Callback):
        def on_epoch_end(self, epoch):
            with pytest.raises(InputError, match="another run is using"):
                train(overwrite=True)

    train(callbacks=[Intrude()])


def test_resuming_a_finished_run_only_mends_its_files(train, tmp_path):
    history, saved = train().history, model_bytes(tmp_path)
    (tmp_path / "model.safetensors").rename(partial_file := tmp_path / ".model.safetensors.0a1b.partial")
    assert ranvier.train(None, X, target=Y, out=tmp_path, resume=True).history == history
    assert model_bytes(tmp_path) == saved
    assert not partial_file.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"changes": {"layers.0.units": 5}}, "layers.0.units was 24 and is now 5"),
        ({"changes": {"epochs": 3}}, "epochs was 4 and is now 3"),
        ({"target": (Y + 1) % 3}, "training data differs from the data"),
        ({"valid": 0.5}, "validation data differs from the data"),
    ],
)
def test_resume_refuses_changes(train, arguments, message):
    train()
    with pytest.raises(InputError, match=message):
        train(resume=True, **arguments)


def test_changed_data_is_not_blamed_on_the_share_held_out(train):
    train(valid=0.5)
    with pytest.raises(InputError, match="training data differs from the data"):
        train(resume=True, valid=0.5, target=(Y + 1) % 3)


def test_resume_does_not_replace_a_model_whose_checkpoints_are_gone(train, tmp_path):
    train()
    checkpoints(tmp_path)[0].unlink()
    with pytest.raises(InputError, match="no checkpoint"):
        train(resume=True)


@pytest.mark.parametrize(
    "damage",
    [lambda content: content[:-9], lambda content: content[:-9] + b"x" * 9, lambda content: b""],
    ids=["cut", "changed", "empty"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, tmp_path, caplog, damage):
    train(changes=EVERY_EPOCH)
    saved, newest = model_bytes(tmp_path), checkpoints(tmp_path)[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    assert len(train(changes=EVERY_EPOCH, resume=True).history) == 4
    assert "using the one before" in caplog.text
    assert model_bytes(tmp_path) == saved
    assert len((tmp_path / "history.jsonl").read_text().splitlines()) == 4

    for path in checkpoints(tmp_path):
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match="no older checkpoint"):
        train(changes=EVERY_EPOCH, resume=True)


def test_a_later_format_is_refused_and_not_skipped(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tensor_file, "FORMAT_VERSION", tensor_file.FORMAT_VERSION + 1)
        train()
    for read in (partial(ranvier.load, tmp_path), partial(train, resume=True)):
        with pytest.raises(InputError, match="upgrade Ranvier"):
            read()


def test_divergence_keeps_the_last_good_checkpoint(train, tmp_path):
    soaring = ranvier.SGD(learning_rate=ranvier.CosineSchedule(start=0, end=1e4, epochs=1000))
    changes = {"optimizer": soaring, "loss.type": "squared-error", "epochs": 50} | EVERY_EPOCH
    with pytest.raises(
        TrainingError, match=r"diverged.*lower optimizer\.learning_rate.*last good checkpoint"
    ):
        train(changes=changes)
    assert ranvier.load(checkpoints(tmp_path)[-1]).history
