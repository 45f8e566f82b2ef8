"""What stays on the device, and what happens when something is missing."""

import dataclasses
import sys
from contextlib import closing

import numpy as np
import pytest

from ranvier.backends.cuda import device, executor, feed
from ranvier.backends.engine import Hardware, Learner
from ranvier.errors import InputError, TrainingError
from ranvier.preprocessing.shapes import feature_set
from ranvier.recipe import Chess768
from ranvier.recipe.lowering import lower
from tests.backends.cases import (
    CASES,
    assert_same_bytes,
    dense_network,
    plan_of,
    random_samples,
    sparse_network,
    trained,
)
from tests.cuda.host_gpu import CudaError


def one_step(learner, samples):
    return learner.train(samples, np.arange(learner.plan.batch_size), np.zeros(1), 1)[0]


def test_samples_travel_once_and_leave_with_the_hosts_copy(host_gpu):
    recipe, idle = CASES["softmax"], host_gpu.free_bytes()
    with closing(Learner(plan_of(recipe), 0, Hardware("cuda"))) as learner:
        samples = random_samples(recipe, 10_000)
        learner.prefetch(samples)
        uploaded, size = host_gpu.uploaded_bytes, samples.inputs.nbytes
        assert uploaded > size
        one_step(learner, samples)
        assert host_gpu.uploaded_bytes - uploaded < size / 100
        free = host_gpu.free_bytes()
        del samples
        assert host_gpu.free_bytes() - free > size
    assert host_gpu.free_bytes() == idle


@pytest.mark.parametrize("name", ["softmax", "sparse-adam"])
def test_samples_that_do_not_fit_give_the_same_bytes(name, cuda, monkeypatch):
    recipe, samples = CASES[name], random_samples(CASES[name], 300, seed=1)
    resident = trained(recipe, samples, cuda, steps_per_call=5)
    monkeypatch.setattr(feed, "_SHARE_OF_FREE_MEMORY", 0)
    monkeypatch.setattr(executor, "GATHERED_ROWS", 80)
    assert_same_bytes(resident, trained(recipe, samples, cuda, steps_per_call=5))


def test_a_recipe_too_large_for_the_device_is_refused_before_any_allocation(cuda):
    plan = plan_of(dense_network(10, 2**20, 1, batch_size=2**20))
    with pytest.raises(InputError, match=r"needs [\d,.]+ GB of GPU memory.*smaller batch_size"):
        Learner(plan, 0, cuda)


def test_an_array_longer_than_the_pinned_buffers_arrives_whole(cuda):
    sent = np.arange(2**22 + 5, dtype=np.int32)
    with closing(device.open_device()) as opened:
        memory, received = opened.allocate(sent.nbytes), np.empty_like(sent)
        opened.upload(memory.ptr, sent)
        opened.download(received, memory.ptr)
    np.testing.assert_array_equal(received, sent)


def test_running_out_of_memory_later_names_a_remedy(cuda):
    with closing(device.open_device()) as opened, pytest.raises(TrainingError, match="lower batch_size"):
        opened.allocate(2**42)


def test_a_decoder_that_gives_a_feature_out_of_range_stops_the_run(cuda):
    recipe = sparse_network(Chess768(), 8)
    too_few = dataclasses.replace(feature_set(Chess768()), features=700)
    with closing(Learner(lower(recipe, too_few, training=True), 0, cuda)) as learner:
        with pytest.raises(TrainingError, match="out of range"):
            one_step(learner, random_samples(recipe, 50))
        assert np.isfinite(learner.weights()["layer0.weights"]).all()


def test_features_without_sound_cuda_source_are_refused(cuda):
    recipe = sparse_network(Chess768(), 8)
    plan = lower(
        recipe, dataclasses.replace(feature_set(Chess768()), translate=lambda: "oops x;"), training=True
    )
    with (
        pytest.raises(InputError, match=r"does not compile: .*oops"),
        closing(Learner(plan, 0, cuda)) as learner,
    ):
        one_step(learner, random_samples(recipe, 50))


def test_without_cupy_the_message_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(
        InputError, match=r'CuPy, which is not installed; run `pip install "cupy-cuda13x\[ctk\]"`'
    ):
        device.open_device()


@pytest.mark.parametrize(
    ("status", "driver", "message"),
    [
        (35, 0, r"no NVIDIA GPU was found \(there is no NVIDIA driver\).*device='cpu'"),
        (35, 12040, "supports CUDA 12.4.*update the driver, or.*cupy-cuda12x"),
        (100, 13000, r"no NVIDIA GPU was found \(no device is detected\).*CUDA_VISIBLE_DEVICES"),
    ],
)
def test_without_a_usable_gpu_the_message_names_the_cause(status, driver, message, host_gpu):
    def fail():
        raise CudaError(status, "no device is detected")

    runtime = host_gpu.cupy.cuda.runtime
    runtime.getDeviceCount, runtime.driverGetVersion = fail, lambda: driver
    with pytest.raises(InputError, match=message):
        device.open_device()


def test_cupy_without_its_compiler_is_refused_at_once(host_gpu):
    def fail():
        raise RuntimeError("Failure finding libnvrtc.so")

    host_gpu.cupy.cuda.nvrtc.getVersion = fail
    with pytest.raises(InputError, match=r"NVRTC.* was not found; .*cupy-cuda13x\[ctk\]"):
        Hardware("cuda").present()


@pytest.mark.parametrize(
    ("major", "cuda", "message"),
    [(6, 13, r"6\.1, which CUDA 13 no longer.*cupy-cuda12x"), (5, 12, r"needs at least 6\.0")],
)
def test_an_old_card_gets_its_remedy(host_gpu, major, cuda, message):
    host_gpu.cupy.cuda.nvrtc.getVersion = lambda: (cuda, 0)
    host_gpu.cupy.cuda.runtime.getDeviceProperties = lambda _: {"name": b"old", "major": major, "minor": 1}
    with pytest.raises(InputError, match=message):
        Hardware("cuda").present()


def test_a_card_without_bf16_trains_in_float32(host_gpu):
    host_gpu.cupy.cuda.runtime.getDeviceProperties = lambda _: {"name": b"T4", "major": 7, "minor": 5}
    with closing(
        Hardware("cuda").executor(dataclasses.replace(plan_of(CASES["wide"]), precision="bf16"))
    ) as executor:
        assert executor._plan.precision == "float32"
