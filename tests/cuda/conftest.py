"""The CUDA tests run on a GPU where there is one, and otherwise on the host's stand-in."""

import itertools
import os
import shutil

import pytest

from ranvier.backends.cuda import device
from ranvier.backends.engine import Hardware
from ranvier.errors import InputError
from tests.cuda.host_device import Compiler, HostDevice


@pytest.fixture(scope="session")
def has_gpu():
    try:
        device.open_device().close()
    except InputError:
        if os.environ.get("RANVIER_REQUIRE_GPU"):
            raise
        return False
    return True


@pytest.fixture(scope="session")
def compiler(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("the stand-in for a GPU needs g++")
    return Compiler(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="module")
def cuda(request, has_gpu):
    with pytest.MonkeyPatch.context() as patch:
        if not has_gpu:
            # Each executor gets another order of launches and threads.
            compiler, seeds = request.getfixturevalue("compiler"), itertools.count()
            patch.setattr(device, "open_device", lambda: HostDevice(compiler, next(seeds)))
        yield Hardware("cuda")


@pytest.fixture
def gpu(has_gpu):
    if not has_gpu:
        pytest.skip("needs an NVIDIA GPU")
    return Hardware("cuda")
