"""NVRTC needs no GPU, so the real compiler sees the kernels on any machine."""

import ctypes
import dataclasses
import re
from importlib import metadata, resources

import pytest

from ranvier.backends.cuda.translation import Translation, state_buffers
from ranvier.plan.rules import PRIMITIVES
from tests.backends.cases import CASES, plan_of

NAMES = ["two-tables", "chess", "sparse-adamw-dense", "graph", "dropout", "softmax", "multilabel"]
NAMES += ["score-result-2.6", "output-buckets"]


def source_of(name, training=True, **changes):
    plan = dataclasses.replace(plan_of(CASES[name], training), **changes)
    return Translation(plan, state_buffers(plan), entries=1000).source


SOURCES = {name: source_of(name) for name in NAMES} | {
    "bf16": source_of("wide", precision="bf16"),
    "prediction": source_of("two-tables", training=False),
}


@pytest.fixture(scope="module")
def nvrtc():
    try:
        files = metadata.files("nvidia-cuda-nvrtc")
    except metadata.PackageNotFoundError:
        pytest.skip("install nvidia-cuda-nvrtc")
    paths = {file.name.partition(".so")[0]: file.locate() for file in files if ".so" in file.name}
    ctypes.CDLL(paths["libnvrtc-builtins"])
    return ctypes.CDLL(paths["libnvrtc"])


def compiled(nvrtc, source, architecture):
    """The size of the machine code, and the compiler's messages."""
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


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", SOURCES)
def test_kernels_compile(nvrtc, name, architecture):
    size, log = compiled(nvrtc, SOURCES[name], architecture)
    assert "error" not in log, log
    assert size > 0


def test_the_compiled_sources_use_every_kernel():
    """A template is checked only where it is used."""
    folder = resources.files("ranvier.backends.cuda") / "kernels"
    headers = "".join(path.read_text() for path in folder.iterdir())
    functions = set(re.findall(r"INLINE [\w<>]+ (\w+)\(", headers)) - PRIMITIVES - {"name", "operator"}
    assert len(functions) > 20
    for function in functions:
        uses = (len(re.findall(rf"\b{function}[<(]", source)) for source in SOURCES.values())
        assert max(uses) > 1, function
