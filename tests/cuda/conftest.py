"""The CUDA tests run on a GPU where there is one, and otherwise on the host's stand-in."""

import os
import shutil
import sys

import pytest

from ranvier.backends.cuda import cublas, device
from ranvier.backends.engine import Hardware
from ranvier.errors import InputError
from tests.cuda.host_gpu import Compiler, HostCublas, HostGpu
from tests.tiers import THOROUGH


def pytest_configure(config):
    config.addinivalue_line("markers", "slow_on_the_stand_in: runs on a GPU, or with RANVIER_THOROUGH=1")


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
def thorough(has_gpu):
    """Whether to run the cases that are too slow on the stand-in."""
    return has_gpu or THOROUGH


@pytest.fixture(autouse=True)
def skip_if_slow(request, thorough):
    if not thorough and request.node.get_closest_marker("slow_on_the_stand_in"):
        pytest.skip("needs an NVIDIA GPU, or RANVIER_THOROUGH=1")


@pytest.fixture(scope="session")
def compiler(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("the stand-in for a GPU needs g++")
    return Compiler(tmp_path_factory.mktemp("kernels"))


def stand_in(patch, compiler):
    host = HostGpu(compiler)
    patch.setitem(sys.modules, "cupy", host.cupy)
    patch.setattr(cublas, "load_library", lambda: HostCublas(host))
    return host


@pytest.fixture(scope="module")
def cuda(request, has_gpu):
    with pytest.MonkeyPatch.context() as patch:
        if not has_gpu:
            stand_in(patch, request.getfixturevalue("compiler"))
        yield Hardware("cuda")


@pytest.fixture
def host_gpu(monkeypatch, compiler):
    """The stand-in, even where there is a GPU."""
    return stand_in(monkeypatch, compiler)


@pytest.fixture
def gpu(has_gpu):
    if not has_gpu:
        pytest.skip("needs an NVIDIA GPU")
    return Hardware("cuda")
