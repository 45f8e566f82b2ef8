"""Measure training on MPI ranks of one thread each, and print Markdown tables. `link` needs root."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path

from benchmarks import link
from benchmarks.__main__ import DEBIAN_FASHION, DEMO_POSITIONS
from benchmarks.datasets import FASHION_FILES
from benchmarks.trainers.one_rank import Run

ROOT = Path(__file__).parents[1]
MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

# A run, and its ranks: a number on this machine, or one at each end of a link.
Entry = tuple[Run, int | link.Link]


def results_of(runs: list[Run], ranks: int | link.Link) -> list[dict[str, float]]:
    """Of runs that follow each other in one job."""
    program = [
        sys.executable,
        "-m",
        "benchmarks.trainers.one_rank",
        *(json.dumps(asdict(run)) for run in runs),
    ]
    if isinstance(ranks, link.Link):
        command, variables = [MPIEXEC, *ranks.programs(*program)], link.OVER_TCP
    else:
        command, variables = [MPIEXEC, "-n", str(ranks), *program], {}
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, stdout=subprocess.PIPE, check=True)
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith(b"{")]


def compare(entries: Mapping[str, Entry], rounds: int) -> None:
    """The order is reversed each round, so that drift favours nobody. Ratios are to the first entry."""
    results: dict[str, list[dict[str, float]]] = {name: [] for name in entries}
    for number in range(rounds):
        for (ranks, _), group in groupby(
            list(entries)[:: -1 if number % 2 else 1], lambda name: (entries[name][1], entries[name][0].alone)
        ):
            names = list(group)
            for name, result in zip(
                names, results_of([entries[name][0] for name in names], ranks), strict=True
            ):
                results[name].append(result)
                print(name, result, file=sys.stderr)
    print("| Run | ms a step | Range | Speed | Waiting | MB sent | Loss |\n|---|--:|--:|--:|--:|--:|--:|")
    first = statistics.median(each["step"] for each in next(iter(results.values())))
    for name, own in results.items():
        steps, middle = (
            [each["step"] for each in own],
            {key: statistics.median(each[key] for each in own) for key in own[0]},
        )
        waiting = f"{middle['waiting']:.1f}" if middle.get("waiting") else ""
        sent = f"{middle['bytes'] / 1e6:.2f}" if middle["bytes"] else ""
        print(
            f"| {name} | {middle['step']:.1f} | {min(steps):.1f}–{max(steps):.1f} "
            f"| {first / middle['step']:.2f} | {waiting} | {sent} | {middle['loss']:.4f} |"
        )


def accuracies(dense: Run, epochs: int) -> None:
    """Of two ranks, over three seeds."""
    print("| Bits | Test accuracy by seed | Mean |\n|--:|---|--:|")
    for bits in (32, 8):
        runs = [replace(dense, task="accuracy", epochs=epochs, bits=bits, seed=seed) for seed in range(3)]
        found = [each["accuracy"] for each in results_of(runs, 2)]
        print(
            f"| {bits} | {', '.join(f'{each:.2f}' for each in found)} | {statistics.mean(found):.2f} |",
            flush=True,
        )


def peaks() -> None:
    """One process needs about 7 GB of memory, and each run 9 GB of disk."""
    print("| Ranks | Peak GB, saved | Resumed | Loaded and predicted | Loss |\n|--:|--:|--:|--:|--:|")
    for ranks in (4, 1):
        (found,) = results_of([Run("memory")], ranks)
        print(f"| {ranks} |", *(f"{value:.4g} |" for value in found.values()), flush=True)


def main() -> None:
    """Run one of the measurements."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    add = parser.add_argument
    add("measurement", choices=("chess", "link", "link-large-batch", "link-chess", "accuracy", "memory"))
    add("--rounds", type=int, default=3, help="runs of each entry (default: 3)")
    add("--rate", default="1gbit", help="of the link, as `tc` spells it (default: 1gbit)")
    add("--epochs", type=int, default=5, help="for `accuracy` (default: 5)")
    add("--chess", type=Path, default=DEMO_POSITIONS, metavar="FILE", help="default: the demo's")
    add("--fashion", type=Path, default=DEBIAN_FASHION, metavar="DIR", help="default: %(default)s")
    args = parser.parse_args()
    if not MPIEXEC:
        parser.error("there is no mpiexec; run `pip install mpi4py mpich`")
    chess = Run("speed", "chess-512", (str(args.chess.resolve()),), batch_size=16384, steps=16, epochs=4)
    dense = Run(
        "speed", files=tuple(str(args.fashion.resolve() / name) for name in FASHION_FILES), steps=15, epochs=3
    )
    large = replace(dense, batch_size=2048, steps=4, epochs=4)
    with link.link(args.rate) if args.measurement.startswith("link") else nullcontext(2) as two:
        match args.measurement:
            case "accuracy":
                accuracies(dense, args.epochs)
            case "memory":
                peaks()
            case "chess":
                apart = {"two processes apart": (replace(chess, batch_size=8192, alone=True), two)}
                compare({"one rank": (chess, 1), "two ranks": (chess, two)} | apart, args.rounds)
            case "link":
                entries = {
                    f"PyTorch DDP, {bits} bits": (replace(dense, task="torch_ddp", bits=bits), two)
                    for bits in (32, 16)
                }
                compare(entries | _by_bits(dense, two, (32, 16, 8)) | {"one rank": (dense, 1)}, args.rounds)
            case _:
                run = chess if args.measurement == "link-chess" else large
                compare({"one rank": (run, 1)} | _by_bits(run, two, (32, 8)), args.rounds)


def _by_bits(run: Run, ranks: int | link.Link, choices: tuple[int, ...]) -> dict[str, Entry]:
    return {f"two ranks, {bits} bits": (replace(run, bits=bits), ranks) for bits in choices}


if __name__ == "__main__":
    main()
