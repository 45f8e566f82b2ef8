"""Time the start of a command, a run beside a busy process, and a run of ten times the length.

It takes the flags of `python -m benchmarks`.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from statistics import median

from benchmarks.__main__ import DEMO_POSITIONS, hold_to_hardware, jobs_of, missing_data, parse_arguments
from benchmarks.contenders import RANVIER, Contender
from benchmarks.measure import Processes
from benchmarks.workloads import Job, Result

TRIES = 5
_RANVIER = Contender(RANVIER, "ranvier_api")


def seconds_of(*arguments: str, **variables: str) -> float:
    """Of the whole command, with Python's bytecode cached as it is after an install."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    start = time.perf_counter()
    command = [sys.executable, "-m", "ranvier", *arguments]
    subprocess.run(command, env=environment | variables, capture_output=True, check=True)
    return time.perf_counter() - start


def start_up() -> dict[str, float]:
    """A run of one step also saves a model and exits."""
    with tempfile.TemporaryDirectory() as folder:
        one_step = "train", str(DEMO_POSITIONS), "--set=max_samples=1", f"--out={folder}/run", "--overwrite"
        helped = median(seconds_of("--help") for _ in range(TRIES))
        cold, *warm = (seconds_of(*one_step, NUMBA_CACHE_DIR=f"{folder}/cache") for _ in range(1 + TRIES))
    return {"`ranvier --help`": helped, "one step, warm": median(warm), "one step, compiling first": cold}


@contextmanager
def busy_process() -> Iterator[None]:
    """Another program that wants a core all the time."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def row_for(job: Job, rounds: int) -> list[str]:
    """The long run has its own process, for its peak memory. Short runs before and after it meet its load."""
    kept = []
    with closing(Processes()) as processes, closing(Processes()) as other:
        for _ in range(rounds):
            before = processes.train(_RANVIER, job)
            with busy_process():
                kept.append(processes.train(_RANVIER, job).rate / before.rate)
        before = processes.train(_RANVIER, job)
        long = other.train(_RANVIER, replace(job, epochs=10 * job.epochs))
        after = processes.train(_RANVIER, job)
    with closing(Processes()) as processes:
        short = processes.train(_RANVIER, job)

    def seconds(result: Result) -> float:
        return sum(epoch.seconds for epoch in result.epochs)

    return [
        f"`{job.workload.name}`",
        f"{median(kept):.2f}",
        f"{seconds(long) / median(map(seconds, (before, after))):.1f}",
        f"{short.peak_bytes / 1e6:,.0f} / {long.peak_bytes / 1e6:,.0f}",
        f"{replace(long, epochs=long.epochs[-job.epochs :]).rate / after.rate:.2f}",
    ]


def main() -> None:
    """Print Markdown tables."""
    hold_to_hardware(args := parse_arguments())
    print("| Command | Seconds |\n| --- | --: |")
    for name, seconds in start_up().items():
        print(f"| {name} | {seconds:.2f} |")
    print(
        "\n| Workload | Beside a busy process | Time, long over short | Peak MB, short / long | Last epochs |"
    )
    print("| --- | --: | --: | --: | --: |", flush=True)
    for job in jobs_of(args):
        if not (job.workload.predicts or missing_data(job)):
            print(f"| {' | '.join(row_for(job, args.rounds))} |", flush=True)


if __name__ == "__main__":
    main()
