"""What a second thread gives where a batch is small: one sample at a time, and sparse text.

python -m benchmarks.threads --crowdflower X.hdf5 y.hdf5
"""

import argparse
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ranvier
from benchmarks import methods

EPOCHS = 3


def rate(problem: methods.Problem, changes: Mapping[str, Any], threads: int) -> float:
    """Samples a second, after a first epoch that loads the kernels."""
    changes = {**changes, "epochs": EPOCHS, "target_loss": 0}
    model = ranvier.train(
        problem.recipe, problem.inputs, target=problem.targets, changes=changes, threads=threads
    )
    steady = model.history[1:]
    return sum(epoch.samples for epoch in steady) / sum(epoch.seconds for epoch in steady)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--crowdflower", type=Path, nargs=2, required=True, metavar=("X", "Y"))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    images, text = methods.images(options.fashion), methods.text(*options.crowdflower)
    one_sample = {"layers.0.units": 1024, "layers.1.units": 1024, "batch_size": 1, "samples_per_epoch": 100}
    long = {"samples_per_epoch": 200 * methods.BATCH_SIZE}
    cases = [
        ("784→1024→1024→10, batch 1", images, one_sample, {}),
        ("text", text, long, {}),
        *((f"text, {mode}", text, long, {"workers.mode": mode}) for mode in ("hogwild", "token-passing")),
    ]
    print("| Network | One thread | Two | Ratio | Range |\n|---|--:|--:|--:|--:|")
    for name, problem, common, sharing in cases:
        pairs = [
            (rate(problem, common, 1), rate(problem, common | sharing, 2)) for _ in range(options.rounds)
        ]
        one, two = map(statistics.median, zip(*pairs, strict=True))
        ratios = [second / first for first, second in pairs]
        spread = f"{statistics.median(ratios):.2f} | {min(ratios):.2f}–{max(ratios):.2f}"
        print(f"| {name} | {one:,.0f} | {two:,.0f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
