"""A peer that is a separate program, called as benchmarks/README.md describes."""

import shutil
import subprocess

from benchmarks.datasets import position_files
from benchmarks.workloads import Epoch, Job, Result, UnavailableError


def train(job: Job, command: list[str], flag: str) -> Result:
    """Run `command DATA WIDTH BATCH THREADS SAMPLES EPOCHS [VALID]`, and read a line for each epoch."""
    if not command:
        raise UnavailableError(f"no {flag} command was given")
    if shutil.which(command[0]) is None:
        raise UnavailableError(f"there is no program {command[0]}")
    settings = job.workload.units[0], job.workload.batch_size, job.threads, job.samples, job.epochs
    with position_files(job) as (data, *valid):
        arguments = map(str, (data, *settings, *valid))
        finished = subprocess.run([*command, *arguments], stdout=subprocess.PIPE, text=True, check=False)
    if finished.returncode:
        raise RuntimeError(f"{command[0]} ended with status {finished.returncode}")
    lines = [line.split() for line in finished.stdout.strip().splitlines()[-job.epochs :]]
    wanted = ["SECONDS", "LOSS", "VALID_LOSS"][: 2 + job.validates]
    if [len(line) for line in lines] != [len(wanted)] * job.epochs:
        raise ValueError(f"the last {job.epochs} lines from {command[0]} should be {' '.join(wanted)}")
    return Result.of(job, [Epoch(*map(float, line)) for line in lines], of_children=True)
