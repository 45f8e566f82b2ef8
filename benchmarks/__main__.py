"""Time Ranvier beside its fastest peers and print a Markdown table."""

import argparse
import math
import os
import shlex
import sys
from contextlib import closing
from pathlib import Path

from benchmarks import report
from benchmarks.contenders import RANVIER, contenders_for
from benchmarks.datasets import FASHION_FILES
from benchmarks.measure import Entry, Processes, measure
from benchmarks.workloads import WORKLOADS, Job, Workload

DEMO_POSITIONS = Path(__file__).parents[1] / "demo" / "positions.bf"
DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


def parse_arguments() -> argparse.Namespace:
    """Read and check the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--threads", type=int, default=2, help="for every contender (default: 2)")
    add("--rounds", type=int, default=3, help="runs of each contender (default: 3)")
    add("--length", type=float, default=1.0, help="multiplies the steps in an epoch (default: 1)")
    add(
        "--chess",
        type=Path,
        default=DEMO_POSITIONS,
        metavar="FILE",
        help="bulletformat (default: the demo's)",
    )
    add("--fashion", type=Path, default=DEBIAN_FASHION, metavar="DIR", help="default: %(default)s")
    add("--crowdflower", type=Path, nargs=2, default=[], metavar=("X", "Y"), help="sparse HDF5 files")
    add(
        "--bullet",
        type=shlex.split,
        default=[],
        metavar="COMMAND",
        help="the peer for chess-128 and chess-512",
    )
    add("--nntrainer", type=shlex.split, default=[], metavar="COMMAND", help="the peer for halfkp")
    add(
        "--with-torch",
        action="store_true",
        help="on the CPU, also run the GPU's PyTorch peer, without a graph",
    )
    args = parser.parse_args()
    for name in ("threads", "rounds", "length"):
        if not 0 < getattr(args, name) < math.inf:
            parser.error(f"--{name} must be positive, not {getattr(args, name)}")
    return args


def make_job(workload: Workload, args: argparse.Namespace) -> Job:
    """The workload with its files and the length of its epochs."""
    if workload.is_chess:
        files = [args.chess]
    elif workload.input == "images":
        files = [args.fashion / name for name in FASHION_FILES]
    else:
        files = args.crowdflower
    steps = workload.cuda_steps if args.device == "cuda" else workload.cpu_steps
    paths = tuple(file.resolve() for file in files)
    return Job(workload, paths, args.device, args.threads, math.ceil(steps * args.length))


def missing_data(job: Job) -> str:
    """What the job lacks, or an empty string."""
    if not job.files:
        return "no --crowdflower files were given"
    return next((f"there is no file {file}" for file in job.files if not file.is_file()), "")


def main() -> int:
    """Run the benchmark. The exit status is 1 if a contender failed; a skip is no failure."""
    args = parse_arguments()
    if args.device == "cpu" and hasattr(os, "sched_setaffinity"):
        # Children inherit the mask, so no contender's helper threads get a core that the others lack.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    commands = {"bullet": args.bullet, "NNTrainer": args.nntrainer}
    entries: dict[str, list[Entry]] = {}
    with closing(Processes()) as processes:
        for name in args.workloads:
            job = make_job(WORKLOADS[name], args)
            if reason := missing_data(job):
                entries[name] = [Entry(RANVIER, skipped=reason)]
            else:
                entries[name] = measure(
                    job, contenders_for(job, commands, args.with_torch), args.rounds, processes
                )
    print(report.table(entries), report.machine(args.device, args.threads, args.rounds), sep="\n\n")
    return int(any(entry.failed for group in entries.values() for entry in group))


if __name__ == "__main__":
    sys.exit(main())
