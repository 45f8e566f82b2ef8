"""A peer that is a separate program, called as benchmarks/README.md describes."""

import math
import shutil
import subprocess

from benchmarks.workloads import EPOCHS, Job, Result, UnavailableError


def train(job: Job, command: list[str], flag: str) -> Result:
    """Run `command DATA WIDTH THREADS SAMPLES EPOCHS` and read `RATE [LOSS]` from its last line."""
    if not command:
        raise UnavailableError(f"no {flag} command was given")
    if shutil.which(command[0]) is None:
        raise UnavailableError(f"there is no program {command[0]}")
    arguments = job.files[0], job.workload.units[0], job.threads, job.samples, EPOCHS
    finished = subprocess.run(
        [*command, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=False
    )
    if finished.returncode:
        raise RuntimeError(f"{command[0]} ended with status {finished.returncode}")
    last_line = finished.stdout.strip().rpartition("\n")[2]
    try:
        numbers = [float(word) for word in last_line.split()]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, 2) or not 0 < numbers[0] < math.inf:
        raise ValueError(f"the last line from {command[0]} should be RATE [LOSS], not {last_line!r}")
    return Result(numbers[0], numbers[1] if len(numbers) == 2 else None)
