"""What shows only in a fresh process: another instruction set, bounds checks, and the disk cache."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from numba.core import codegen

from ranvier.backends.engine import Hardware
from tests.backends.cases import CASES, assert_matches_reference
from tests.tiers import thorough_only

AVX2 = ["+sse", "+sse2", "+sse3", "+ssse3", "+sse4.1", "+sse4.2", "+avx", "+avx2", "+fma"]

SECOND_PROCESS = """
import sys
import numba
from numba.core import event
from ranvier.backends.engine import Hardware
from tests.backends.cases import CASES, assert_matches_reference

with event.install_recorder("numba:run_pass") as recorder:
    for name in sys.argv[1:]:
        assert_matches_reference(CASES[name], Hardware("cpu"), steps=2)
    print(sorted({each.data["qualname"] for _, each in recorder.buffer}))
    numba.njit(lambda: 0)()
    assert recorder.buffer, "the recorder misses compiles"
"""


def python(*arguments, **variables):
    root, environment = Path(__file__).parents[2], os.environ | variables
    done = subprocess.run(
        [sys.executable, *arguments], cwd=root, env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, f"{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done


def checked_run(**variables):
    done = python("-m", "tests.backends.checked_run", NUMBA_BOUNDSCHECK="1", **variables)
    assert "IndexError" in done.stderr
    return done.stdout.splitlines()[-1]


def has_avx2():
    return set(AVX2) <= set(codegen.get_host_cpu_features().split(","))


@thorough_only
@pytest.mark.skipif(not has_avx2(), reason="this processor lacks AVX2 or FMA")
def test_with_avx512_off_and_bounds_checked():
    assert checked_run(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=",".join(AVX2)) == "passed with 8 lanes"


@thorough_only
@pytest.mark.skipif(not has_avx2(), reason="the run for this processor has four lanes already")
def test_with_the_lanes_and_tiles_of_neon():
    assert checked_run(NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="+sse,+sse2") == "passed with 4 lanes"


def test_with_bounds_checked():
    assert checked_run().startswith("passed")


def test_a_second_process_compiles_nothing():
    names = ["softmax", "dropout", "graph", "wide", "sparse-adam", "chess", "two-tables"]
    for name in names:
        assert_matches_reference(CASES[name], Hardware("cpu"), steps=2)
    assert python("-c", SECOND_PROCESS, *names).stdout.strip() == "[]"


def test_without_a_writable_cache_kernels_still_run(tmp_path):
    (tmp_path / "file").touch()
    script = "from ranvier.data.permutation import permute; print(sorted(permute(3, 0, 0, 3).tolist()))"
    done = python("-c", script, NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"))
    assert done.stdout.strip() == "[0, 1, 2]"
    assert "set NUMBA_CACHE_DIR" in done.stderr
