"""NVRTC needs no GPU, so the real compiler sees the kernels on any machine."""

import ctypes
import dataclasses
import re
from functools import cache
from importlib import metadata, resources
from itertools import cycle

import pytest

from ranvier.plan.rules import PRIMITIVES
from tests.backends.cases import plan_of
from tests.backends.stages import with_host_stages
from tests.cuda.selection import FOR_THE_STAND_IN, NETWORKS, source_of

NAMES = ["two-tables", "sparse-adamw-dense", "psqt", "word-ranking", "sampled-softmax"]
NAMES += ["method-dense-clip-gradients", "method-dense-max-norm", "method-skip-easy"]
SOURCES = {name: source_of(plan_of(NETWORKS[name])) for name in NAMES} | {
    "bf16": source_of(dataclasses.replace(plan_of(NETWORKS["wide"]), precision="bf16")),
    "host stages": source_of(with_host_stages(plan_of(NETWORKS["two-tables"]))),
    "prediction": source_of(plan_of(NETWORKS["chess"], training=False)),
}


@cache
def load_nvrtc(package):
    try:
        files = metadata.files(package)
    except metadata.PackageNotFoundError:
        pytest.skip(f"install {package}")
    paths = {file.name.partition(".so")[0]: file.locate() for file in files if ".so" in file.name}
    ctypes.CDLL(paths["libnvrtc-builtins"])
    return ctypes.CDLL(paths["libnvrtc"])


def compiled(source, architecture):
    """The size of the machine code, and the compiler's messages. CUDA 13 begins at sm_75."""
    nvrtc = load_nvrtc("nvidia-cuda-nvrtc" + "-cu12" * (architecture < "sm_75"))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"step.cu", 0, None, None) == 0
    options = (ctypes.c_char_p * 2)(b"--std=c++17", f"--gpu-architecture={architecture}".encode())
    nvrtc.nvrtcCompileProgram(program, len(options), options)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return size.value, log.value.decode()


@pytest.mark.parametrize(
    ("name", "architecture"),
    [*zip(SOURCES, cycle(["sm_75", "sm_80", "sm_90"])), *zip(SOURCES, cycle(["sm_60"]))],
)
def test_kernels_compile(name, architecture):
    size, log = compiled(SOURCES[name], architecture)
    assert "error" not in log, log
    assert size > 0


def functions():
    folder = resources.files("ranvier.backends.cuda") / "kernels"
    headers = "".join(path.read_text() for path in folder.iterdir())
    return set(re.findall(r"INLINE [\w<>]+ (\w+)\(", headers)) - {"name", "operator"}


def test_the_compiled_sources_use_every_kernel():
    """A template is checked only where it is used."""
    kernels = functions() - PRIMITIVES
    assert len(kernels) > 20
    for function in kernels:
        uses = (len(re.findall(rf"\b{function}[<(]", source)) for source in SOURCES.values())
        assert max(uses) > 1, function


def test_the_stand_in_runs_every_kernel_that_any_network_calls():
    def calls(name):
        generated = source_of(plan_of(NETWORKS[name])).partition('extern "C" __global__')[2]
        return set(re.findall(r"(\w+)[<(]", generated)) & known

    known = functions()
    covered = set().union(*map(calls, FOR_THE_STAND_IN))
    assert len(covered) > 20
    assert {name: missed for name in NETWORKS if (missed := calls(name) - covered)} == {}
