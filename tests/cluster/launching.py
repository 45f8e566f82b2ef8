"""Runs programs under a real `mpiexec`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
OPEN_MPI = Path("/usr/bin/mpiexec.openmpi")
LIMIT_SECONDS = 900  # enough to compile every kernel on a busy machine


def mpiexec():
    """The one that belongs to mpi4py's library: the `mpich` wheel's, or else the system's."""
    pytest.importorskip("mpi4py")
    return shutil.which("mpiexec", path=f"{BIN}{os.pathsep}{os.environ['PATH']}") or pytest.skip(
        "needs mpiexec"
    )


def environment(**variables):
    lenient = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    lenient |= {
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }
    return os.environ | lenient | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])} | variables


def started(*command, **variables):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(list(map(str, command)), text=True, env=environment(**variables), **pipes)


def finished(process, within=LIMIT_SECONDS):
    """The exit status, stdout and stderr."""
    try:
        output, messages = process.communicate(timeout=within)
    except subprocess.TimeoutExpired:
        process.terminate()
        pytest.fail(f"still running after {within} s:\n{process.communicate()[1]}")
    return process.returncode, output, messages


def run(*command, **variables):
    return finished(started(*command, **variables))


def assert_pass(launch, names, folder, **variables):
    """Runs some checks in one job."""
    program = sys.executable, "-m", "tests.cluster.in_ranks", folder, *names
    status, output, messages = run(*launch(*program), **variables)
    print(output)
    assert status == 0, messages
    assert output.count(": ok (") >= len(names)


def on_ranks(count):
    return lambda *program: [mpiexec(), "-n", count, *program]
