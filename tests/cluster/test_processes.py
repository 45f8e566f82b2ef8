"""The command under a launcher: what it prints, and how it ends when something stops."""

import json
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ranvier
from benchmarks import link
from tests.cluster.launching import LIMIT_SECONDS, finished, mpiexec, run, started

if os.name == "nt":
    pytest.skip("needs the signals of POSIX", allow_module_level=True)

RANVIER = sys.executable, "-m", "ranvier"
ENDLESS = "--set", "samples_per_epoch=1000000000", "--set", "checkpoints.every_minutes=0.002"
PROMPT_SECONDS = 20  # far more than it takes, and far less than the default time limit


def training(positions, folder, *options):
    return (
        *RANVIER,
        "train",
        positions,
        "--recipe",
        "chess768",
        "--set",
        "batch_size=64",
        "--out",
        folder,
        *options,
    )


def checkpoints(folder):
    return sorted(folder.glob("checkpoints/step-*.safetensors"))


def await_checkpoint(process, folder):
    deadline = time.monotonic() + LIMIT_SECONDS
    while not checkpoints(folder):
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def ranks_of(process):
    """The launcher's descendants that have none of their own."""

    def leaves(pid):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return [leaf for child in children for leaf in leaves(int(child))] or [pid]

    return leaves(process.pid)


def assert_resumes(folder, positions):
    steps = int(checkpoints(folder)[-1].stem.removeprefix("step-"))
    ranvier.train(None, positions, out=folder, resume=True, changes={"max_samples": 64 * (steps + 3)})
    assert checkpoints(folder)[-1].stem == f"step-{steps + 3:012}"


def test_one_rank_prints_and_predicts(positions, tmp_path):
    two = mpiexec(), "-n", 2
    status, output, messages = run(*two, *training(positions, tmp_path, "--epochs", 2))
    assert (status, output) == (0, ""), messages
    assert (
        len(re.findall(r"^2 ranks, each with \d+ threads?: data parallel, in 32 bits\.$", messages, re.M))
        == 1
    )
    assert re.findall(r"^epoch (\d)/2 .* waiting \d+%", messages, re.M) == ["1", "2"]
    assert messages.count("The model is in") == 1
    history = [json.loads(line) for line in (tmp_path / "history.jsonl").read_text().splitlines()]
    assert [each["samples"] for each in history] == [2000, 2000]

    status, output, messages = run(*two, *RANVIER, "predict", tmp_path, positions)
    assert status == 0, messages
    header, *scores = output.split()
    assert header == "prediction"
    np.testing.assert_allclose(np.array(scores, float), ranvier.load(tmp_path).predict(positions), atol=1e-2)


def test_a_mistake_on_one_rank_is_reported_once(positions, tmp_path):
    (tmp_path / "here.py").touch()
    first, second = (
        training(positions, tmp_path, "--plugin", tmp_path / each) for each in ("here.py", "gone.py")
    )
    status, _, messages = run(mpiexec(), "-n", 1, *first, ":", "-n", 1, *second)
    assert status == 2
    assert len(re.findall("^error", messages, re.M)) == 1
    assert re.search(r"^error: rank 1 on .*: --plugin .*gone.py: no such file$", messages, re.M)


def test_separate_runs_are_refused(positions, tmp_path):
    mpiexec()
    slurm = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4"}
    status, _, messages = run(*training(positions, tmp_path / "run"), **slurm)
    assert status == 2
    assert re.search(r"srun started 4 processes, but .* sees 1, .* --mpi=pmix", messages)
    assert not (tmp_path / "run").exists()


def test_a_missing_mpi4py_is_named(monkeypatch):
    from ranvier.cluster.ranks import world

    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(
        ranvier.InputError, match=r"started 2 processes, but mpi4py is not installed; .*pip install mpi4py"
    ):
        world.__wrapped__()


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda each: each.name)
def test_a_signal_to_one_rank_ends_all(number, positions, tmp_path):
    process = started(mpiexec(), "-n", 2, *training(positions, tmp_path, *ENDLESS))
    await_checkpoint(process, tmp_path)
    ranks = ranks_of(process)
    os.kill(ranks[-1], number)
    status, _, messages = finished(process, PROMPT_SECONDS)
    assert len(ranks) == 2
    assert status == 143 if number == signal.SIGTERM else status
    assert messages.count("and saved") == (number == signal.SIGTERM)
    assert_resumes(tmp_path, positions)


@pytest.fixture
def wire():
    if not (sys.platform == "linux" and os.geteuid() == 0 and shutil.which("tc")):
        pytest.skip("network namespaces need root and iproute2")
    if run("unshare", "--net", "true")[0]:
        pytest.skip("this machine allows no network namespaces")
    with link.link("10mbit") as made:
        yield made


def test_a_slow_link_gets_advice_and_a_cut_one_ends_the_run(wire, positions, tmp_path):
    command = training(
        positions, tmp_path, *ENDLESS, "--set", "cluster.timeout_seconds=4", "--set", "cluster.bits=8"
    )
    process = started(mpiexec(), *wire.programs(*command), **link.OVER_TCP)
    advice = next(line for line in process.stderr if line.startswith("One rank would be"))
    assert int(re.search(r"as one rank at a batch_size of about ([\d,]+)", advice)[1].replace(",", "")) > 64
    await_checkpoint(process, tmp_path)
    wire.cut()
    status, _, messages = finished(process, PROMPT_SECONDS)
    assert status
    assert len(re.findall(r"^error: ", messages, re.M)) == 1
    assert "has waited 4 s for rank 1" in messages
    assert_resumes(tmp_path, positions)


def test_a_rank_that_leaves_the_script_ends_the_others(positions):
    script = (
        "import sys, ranvier.cluster\n"
        "if ranvier.cluster.rank(): sys.exit()\n"
        "ranvier.train('chess768', sys.argv[1])"
    )
    status, _, messages = run(mpiexec(), "-n", 3, sys.executable, "-c", script, positions)
    assert status
    assert len(re.findall(r"rank 1 on \S+ has exited", messages)) == 1


def test_ranks_that_lost_contact_refuse_to_try_again():
    """MPI would put the late message into memory that has been freed, or into the next exchange."""
    script = (
        "import time, ranvier.cluster.ranks\n"
        "ranks = ranvier.cluster.ranks.world()\n"
        "for attempt in range(2):\n"
        "    try:\n"
        "        with ranks.together():\n"
        "            ranks.timeout_seconds = 0.2\n"
        "            time.sleep(60 * ranks.rank)\n"
        "            ranks.gather(attempt)\n"
        "    except ranvier.TrainingError as error:\n"
        "        print(error, flush=True)\n"
        "time.sleep(0.3)"  # the launcher drops what it has not passed on when the job is aborted
    )
    status, output, _ = run(mpiexec(), "-n", 2, sys.executable, "-c", script)
    first, second = output.splitlines()[:2]
    assert status and "has waited 0.2 s" in first and "restart the job" in second
