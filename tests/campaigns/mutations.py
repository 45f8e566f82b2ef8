"""Feeds damaged files to every reader: `python -m tests.campaigns.mutations COUNT [SUBJECT [SEED]]`.

A case may be used, refused or diverge. A crash, a hang, a lack of memory or any other error is a finding,
and its subject and seed repeat it. With NUMBA_BOUNDSCHECK=1 so is an index out of bounds in a kernel.
"""

import logging
import math
import mmap
import os
import random
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

from ranvier import InputError, TrainingError
from ranvier.system import resources
from tests.campaigns.subjects import Subject, subjects

# Processor time ends a loop, however busy the machine is. The clock ends a wait.
PROCESSOR_SECONDS, CLOCK_SECONDS = 30, 900
SPARE_BYTES = 2**31
# Ranvier is told of far less than that, so what it accepts is quick, and what it misjudges badly is found.
STATED_BYTES = 2**26
CASES_A_PROCESS = 1000
OUTCOMES = ("died", "used", "refused", "diverged", "failed")


def outcome(subject: Subject, path: Path, chance: random.Random) -> str:
    path.unlink(missing_ok=True)  # HDF5 shares a file that is still open among all who open it
    path.write_bytes(subject.damaged(subject.sound, chance))
    swallowed = []
    sys.unraisablehook = swallowed.append
    try:
        subject.use(path, chance)
        result = "used"
    except InputError as error:
        if isinstance(error.__cause__, MemoryError):
            raise
        result = "refused"
    except TrainingError as error:
        if "diverged" not in str(error):
            raise
        result = "diverged"
    assert not swallowed, swallowed[0].exc_value
    return result


def work(name: str, subject: Subject, path: Path, seeds: range, marks: mmap.mmap) -> None:
    """In a forked process, which notes each outcome where its parent will find it."""
    size = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE + SPARE_BYTES
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    resources.memory_limit = lambda: STATED_BYTES
    for at, seed in enumerate(seeds):
        signal.setitimer(signal.ITIMER_PROF, PROCESSOR_SECONDS)
        signal.alarm(CLOCK_SECONDS)
        try:
            marks[at] = OUTCOMES.index(outcome(subject, path, random.Random(f"{name} {seed}")))
        except Exception:
            marks[at] = OUTCOMES.index("failed")
            print(f"FINDING: {name!r} {seed}\n{traceback.format_exc(-4)[-1500:]}", flush=True)


def tally(name: str, subject: Subject, path: Path, seeds: range) -> Counter:
    counts = Counter()
    while seeds:
        marks = mmap.mmap(-1, min(len(seeds), CASES_A_PROCESS))
        if not (child := os.fork()):
            try:
                work(name, subject, path, seeds[: len(marks)], marks)
            finally:
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        done = marks[:].find(b"\0") + 1 or len(marks)
        if not marks[done - 1]:
            print(f"FINDING: {name!r} {seeds[done - 1]}\nIt ended with the status {status}.", flush=True)
        counts.update(OUTCOMES[mark] for mark in marks[:done])
        seeds = seeds[done:]
    return counts


def main(folder: Path, count: int, only: str = "", first: int = 0) -> bool:
    logging.disable()
    warnings.simplefilter("ignore")
    chosen = {name: each for name, each in subjects(folder, count > 10_000).items() if name.startswith(only)}
    (path := folder / "case" / "file").parent.mkdir()
    shares, total = sum(each.share for each in chosen.values()), Counter()
    for name, subject in chosen.items():
        path.unlink(missing_ok=True)
        path.write_bytes(subject.sound)
        subject.use(path, random.Random(0))  # it must be sound, and this leaves its kernels loaded
        counts = tally(name, subject, path, range(first, first + math.ceil(count * subject.share / shares)))
        print(name, dict(counts), flush=True)
        total += counts
    print(f"{total.total()} cases:", dict(total))
    return not (total["died"] or total["failed"])


if __name__ == "__main__":
    count, only, first = (*sys.argv[1:], *("", 0)[len(sys.argv) - 2 :])
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch), int(count), only, int(first)))
