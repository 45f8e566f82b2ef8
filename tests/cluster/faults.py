"""Checks on every rank: what goes wrong on one is raised on all, and they can go on afterwards."""

import itertools
import os
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ranvier
from ranvier import InputError, TrainingError, cluster
from ranvier.cluster import setup
from ranvier.cluster.ranks import world
from tests.cluster.in_ranks import alone
from tests.cluster.runs import assert_same_run, problem

# Within a block that runs `together`, a failure would reach the other ranks only at its end.
EXPECTS_FAILURES = True


def is_last():
    return cluster.rank() == cluster.size() - 1


def differences_are_named():
    recipe, given = problem("dense")
    last = f"rank {cluster.size() - 1} on .* differs from rank 0 in its"
    with pytest.raises(InputError, match=f"{last} optimizer.learning_rate: 0.5, not 0.01"):
        ranvier.train(recipe, **given, changes={"optimizer.learning_rate": 0.5} if is_last() else {})
    with pytest.raises(InputError, match=f"{last} fingerprint of the data"):
        ranvier.train(recipe, given["data"] + is_last(), target=given["target"])
    with (
        mock.patch.object(np, "__version__", "1.0" if is_last() else "2.0"),
        pytest.raises(InputError, match=f"{last} version of NumPy"),
    ):
        ranvier.train(recipe, **given)


def a_file_that_one_rank_lacks():
    recipe, given = problem("chess")
    if is_last():
        Path(given["data"]).unlink()
    with pytest.raises(InputError, match=r"positions.bf") as raised:
        ranvier.train(recipe, **given)
    assert str(raised.value).startswith(f"rank {cluster.size() - 1} on ") != is_last()


def the_leaders_folder_is_in_use():
    recipe, given = problem("dense")
    ranvier.train(recipe, **given, out="run")
    with pytest.raises(InputError, match=r"^run already holds a run"):
        ranvier.train(recipe, **given, out="run")


@ranvier.register
class Fragile:
    """Fails in the backward pass, while the last layer's gradient is on its way."""

    steps_left = -1

    def __init__(self, width):
        pass

    def forward(self, x):
        return x

    def backward(self, gradient, x):
        Fragile.steps_left -= 1
        if Fragile.steps_left == 0:
            raise ZeroDivisionError("on purpose")
        return gradient


def an_error_within_a_step_leaves_a_checkpoint():
    layers = [
        {"type": "dense", "units": 400},
        {"type": "custom", "layer": "Fragile"},
        {"type": "dense", "units": 400},
        {"type": "dense"},
    ]
    recipe, given = problem(
        "dense", layers=layers, **{"checkpoints.every_epochs": 1, "optimizer.learning_rate": 1e-3}
    )
    with alone():
        expected = ranvier.train(recipe, **given)
    Fragile.steps_left = 8 if is_last() else -1
    with pytest.raises(ZeroDivisionError if is_last() else TrainingError, match=r"on purpose"):
        ranvier.train(recipe, **given, out="run")
    assert cluster.rank() or ranvier.load("run/checkpoints/step-000000000006.safetensors").history
    assert_same_run(ranvier.train(recipe, **given, out="run", resume=True), expected)


def a_file_that_vanishes_on_one_rank_saves_the_run():
    recipe, given = problem("dense", shuffle_buffer_mb=1 / 512)
    np.savez("whole.npz", X=given["data"], y=given["target"])

    class Remove(ranvier.Callback):
        def __init__(self, path):
            self.path = path

        def on_epoch_end(self, epoch):
            Path(self.path).unlink(missing_ok=True)

    for mode, role in itertools.product(("data", "model"), ("data", "valid")):
        paths = {"data": "whole.npz", "valid": "whole.npz"} | {role: shutil.copy("whole.npz", "copy.npz")}
        train = partial(ranvier.train, recipe, **paths, changes={"cluster.mode": mode})
        with pytest.raises(InputError, match=r"copy\.npz"):
            train(out=mode + role, callbacks=[Remove("copy.npz" if is_last() else "nothing")])
        assert cluster.rank() or ranvier.load(max(Path(mode + role).glob("checkpoints/*"))).history
        shutil.copy("whole.npz", "copy.npz")
        np.testing.assert_equal(dict(train(out=mode + role, resume=True).weights), dict(train().weights))


def a_damaged_model_is_refused_and_a_whole_one_hands_on_its_moments():
    recipe, given = problem("dense", **{"cluster.mode": "model"})
    ranvier.train(recipe, **given, out="run")
    checkpoint = max(Path("run").glob("checkpoints/*"), default="only the leader reads it")
    np.testing.assert_equal(
        *(dict(ranvier.train(None, **given, init=at).weights) for at in ("run", checkpoint))
    )
    if not cluster.rank():
        content = bytearray((path := Path("run/model.safetensors")).read_bytes())
        content[-4] ^= 1
        path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        ranvier.load("run", split=True)


def divergence():
    recipe, given = problem("sparse", optimizer={"type": "sgd", "learning_rate": 1e25})
    for bits in (32, 16, 8):
        with pytest.raises(TrainingError, match=r"^training diverged"):
            ranvier.train(recipe, **given, changes={"cluster.bits": bits})


@ranvier.register
def by_rank(gradient, name):
    return gradient * (1 + cluster.rank())


def replicas_that_drift_are_caught():
    recipe, given = problem("dense", **{"optimizer.transform": "by_rank"})
    with pytest.raises(TrainingError, match=r"rank 1's copy of layer0.weights now differs from rank 0's"):
        ranvier.train(recipe, **given)


def refusals():
    recipe, given = problem("dense")
    for changes, message in (
        ({"workers.mode": "hogwild"}, "hogwild workers share one machine's memory"),
        ({"cluster.layer_bits.layer1": 8}, "no layer with weights is named 'layer1'"),
        ({"cluster.mode": "model", "layers.0.units": 16}, "no layer can be split"),
        ({"cluster.mode": "model", "optimizer": {"type": "sign-confidence"}}, "no layer can be split"),
    ):
        with pytest.raises(InputError, match=message):
            ranvier.train(recipe, **given, changes=changes)
    with (
        mock.patch.object(setup, "LANES", cluster.rank()),
        pytest.raises(InputError, match=r"`max_norm` may round differently"),
    ):
        ranvier.train(recipe, **given, changes={"optimizer.max_norm": 1})
    with pytest.raises(InputError, match=r"every rank must use the same batch size"):
        cluster.SplitMatrix(3, 8).product(np.ones((1 + is_last(), 3)))


def a_split_model_needs_the_same_data_everywhere():
    recipe, given = problem("dense", **{"cluster.mode": "model"})
    model, (inputs, target) = ranvier.train(recipe, **given), given.values()
    for own in (np.roll(inputs, is_last(), axis=0), inputs[is_last() :]):
        with pytest.raises(InputError, match=f"^rank {cluster.size() - 1} has different data from rank 0"):
            model.predict(own)
    with pytest.raises(InputError, match=r"gone.npy"):
        model.evaluate("gone.npy" if is_last() else inputs, target)
    assert model.evaluate(**given)["samples"] == len(inputs)


def the_time_limit_covers_the_reading_of_a_checkpoint():
    recipe, given = problem("dense", **{"cluster.timeout_seconds": 4000})
    limits, usual = [], world().on_leader

    def noting(function):
        limits.append(world().timeout_seconds)
        return usual(function)

    for asked, changes in ((recipe, {}), (None, {"cluster.timeout_seconds": 5000})):
        with mock.patch.object(world(), "on_leader", noting):
            ranvier.train(asked, **given, changes=changes, out="run", resume=True)
    assert (limits[0], limits[-1]) == (4000, 5000)


def cores_are_divided():
    hardware = setup.Hardware(partials=8)
    for own, threads in (
        (set(range(12)), 12 // cluster.size()),
        ({2 * cluster.rank(), 2 * cluster.rank() + 1}, 2),
        ({0}, 1),
    ):
        with mock.patch.object(os, "sched_getaffinity", lambda process, own=own: own, create=True):
            share_machine = setup.share_machine(hardware, world())
        assert (share_machine.threads, share_machine.partials, share_machine.place) == (
            threads,
            8 // cluster.size(),
            cluster.rank(),
        )


def long_messages_travel_in_pieces():
    """An MPI older than version 4 refuses one of 2 GiB."""
    ranks, own = world(), np.arange(10_000) + cluster.rank()
    with (
        mock.patch("ranvier.cluster.mpi._PIECE_BYTES", 2**14),
        mock.patch.object(ranks, "_comm", wraps=ranks._comm) as comm,
    ):
        for rank, theirs in enumerate(ranks.gather(own)):
            np.testing.assert_array_equal(theirs, np.arange(10_000) + rank)
        assert max(len(call.args[0]) for call in comm.Isend.call_args_list) == 2**14
        with pytest.raises(InputError, match="on purpose"), ranks.together():
            if is_last():
                raise InputError("on purpose")
            ranks.gather(own)
        assert ranks.gather(cluster.rank()) == list(range(cluster.size()))


CHECKS = {
    check.__name__: check
    for check in (
        differences_are_named,
        a_file_that_one_rank_lacks,
        the_leaders_folder_is_in_use,
        an_error_within_a_step_leaves_a_checkpoint,
        a_file_that_vanishes_on_one_rank_saves_the_run,
        a_damaged_model_is_refused_and_a_whole_one_hands_on_its_moments,
        divergence,
        replicas_that_drift_are_caught,
        refusals,
        a_split_model_needs_the_same_data_everywhere,
        the_time_limit_covers_the_reading_of_a_checkpoint,
        cores_are_divided,
        long_messages_travel_in_pieces,
    )
}
