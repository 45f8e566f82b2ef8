"""Time Ranvier beside its fastest peers and print Markdown tables."""

import argparse
import math
import multiprocessing
import os
import shlex
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import limits, report
from benchmarks.contenders import RANVIER, Contender, contenders_for
from benchmarks.datasets import FASHION_FILES
from benchmarks.measure import Entry, measure
from benchmarks.workloads import GROUPS, WORKLOADS, Job, Workload

DEMO_POSITIONS = Path(__file__).parents[1] / "demo" / "positions.bf"
DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")
HELD_TO_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+sse,+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt,+avx,+avx2,+fma,+bmi,+bmi2,+lzcnt",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def parse_arguments() -> argparse.Namespace:
    """Read and check the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=[*GROUPS, *WORKLOADS], default=["main"], help="default: main")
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
    add("--words", type=Path, nargs=1, default=[], metavar="FILE", help="plain text")
    add("--bullet", type=shlex.split, default=[], metavar="COMMAND", help="the peer for chess-*")
    add("--nntrainer", type=shlex.split, default=[], metavar="COMMAND", help="the peer for halfkp")
    add(
        "--with-torch",
        action="store_true",
        help="on the CPU, also run the GPU's PyTorch peer, without a graph",
    )
    add("--scaling", action="store_true", help="also run Ranvier on one thread")
    add("--learning", action="store_true", help="also find the time to a validation loss")
    add("--avx2", action="store_true", help="hold the Python packages to AVX2")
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
        files = args.words if workload.input == "words" else args.crowdflower
    steps = workload.cuda_steps if args.device == "cuda" else workload.cpu_steps
    paths = tuple(file.resolve() for file in files)
    return Job(workload, paths, args.device, args.threads, math.ceil(steps * args.length))


def jobs_of(args: argparse.Namespace) -> list[Job]:
    """Those that the command line asks for, and that suit the device."""
    workloads = (each for name in args.workloads for each in GROUPS.get(name) or [WORKLOADS[name]])
    return [job for workload in workloads if (job := make_job(workload, args)).steps]


def missing_data(job: Job) -> str:
    """What the job lacks, or an empty string."""
    if not job.files:
        return f"{'--words' if job.workload.input == 'words' else '--crowdflower'} was not given"
    return next((f"there is no file {file}" for file in job.files if not file.is_file()), "")


def hold_to_hardware(args: argparse.Namespace) -> None:
    """For the processes that this one starts."""
    if args.device == "cpu" and hasattr(os, "sched_setaffinity"):
        # Children inherit the mask, so no contender's helper threads get a core that the others lack.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    if args.avx2:
        os.environ.update(HELD_TO_AVX2)


def main() -> int:
    """Run the benchmark. The exit status is 1 if a contender failed; a skip is no failure."""
    hold_to_hardware(args := parse_arguments())
    commands = {"bullet": args.bullet, "NNTrainer": args.nntrainer}
    entries: dict[str, list[Entry]] = {}
    rates_at_limit: dict[str, float] = {}
    for job in jobs_of(args):
        workload = job.workload
        if reason := missing_data(job):
            entries[workload.name] = [Entry(Contender(RANVIER, ""), skipped=reason)]
            continue
        contenders = contenders_for(job, commands, args.with_torch, args.scaling)
        entries[workload.name] = measure(job, contenders, args.rounds, args.learning)
        if args.device == "cpu":
            # A child's peak memory starts from its parent's, so the large arrays stay out of this process.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rates_at_limit[workload.name] = process.submit(limits.rate_at_limit, job).result()
    print(report.tables(entries, rates_at_limit), end="\n\n")
    print(report.machine(args.device, args.threads, args.rounds))
    return int(any(entry.failed for group in entries.values() for entry in group))


if __name__ == "__main__":
    sys.exit(main())
