"""Whole `fit` calls of Ranvier's estimators beside scikit-learn's, at equal settings."""

import argparse
import statistics
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from sklearn import neural_network
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split

import ranvier
from benchmarks.datasets import FASHION_FILES, read_images, read_text
from benchmarks.workloads import WORKLOADS

EPOCHS = {"iris": 200, "dense-small": 5, "dense-large": 1, "text": 5, "text-alone": 50, "text-wide": 50}
IMAGES = {"dense-small": 60_000, "dense-large": 20_000}
WIDE_COLUMNS = 2**18


@dataclass(frozen=True)
class Task:
    """An estimator's name and arguments, and what it is fitted to and scored on."""

    estimator: str
    arguments: dict[str, Any]
    X: Any
    y: Any
    with_peer: bool = True


def _arguments(name: str) -> dict[str, Any]:
    workload = WORKLOADS[name]
    return {"hidden_layer_sizes": workload.units[:-1], "batch_size": workload.batch_size}


def _task(name: str, options: argparse.Namespace) -> Task:
    if name == "iris":
        return Task("MLPClassifier", {}, *load_iris(return_X_y=True))
    if name.startswith("dense"):
        images = read_images(*(options.fashion / file for file in FASHION_FILES))
        return Task("MLPClassifier", _arguments(name), *(each[: IMAGES[name]] for each in images))
    if not options.crowdflower:
        raise FileNotFoundError("give the files with --crowdflower")
    X, y = read_text(*options.crowdflower)
    task = Task("MLPRegressor", _arguments("text"), X, y)
    if name != "text-wide":
        return replace(task, with_peer=name == "text")
    # The words are scattered as a hash would. scikit-learn would step every row, and take too long.
    places = np.random.default_rng(0).choice(WIDE_COLUMNS, X.shape[1], replace=False).astype(np.int32)
    wide = csr_array((X.data, places[X.indices], X.indptr), shape=(X.shape[0], WIDE_COLUMNS))
    return replace(task, X=wide, with_peer=False)


def _rows(name: str, task: Task, epochs: int, rounds: int) -> Iterator[str]:
    X, X_test, y, y_test = train_test_split(task.X, task.y, test_size=0.1, random_state=0)
    libraries = {"Ranvier": ranvier} | ({"scikit-learn": neural_network} if task.with_peer else {})
    seconds: dict[str, list[float]] = {label: [] for label in libraries}
    scores: dict[str, list[float]] = {label: [] for label in libraries}
    getattr(ranvier, task.estimator)(**task.arguments, max_iter=1).fit(X[:1000], y[:1000])  # load the kernels
    for seed in range(rounds):
        for label in list(libraries)[:: -1 if seed % 2 else 1]:
            kind = getattr(libraries[label], task.estimator)
            estimator = kind(**task.arguments, max_iter=epochs, n_iter_no_change=epochs, random_state=seed)
            time.sleep(0.3)  # BLAS's threads spin for a while after the last product
            start = time.perf_counter()
            estimator.fit(X, y)
            seconds[label].append(time.perf_counter() - start)
            scores[label].append(estimator.score(X_test, y_test))
            print(f"{name}, {label}: {seconds[label][-1]:.3f} s, {scores[label][-1]:.4f}", file=sys.stderr)
    for label, times in seconds.items():
        median = statistics.median(times)
        spread, ratio = (max(times) - min(times)) / median, median / statistics.median(seconds["Ranvier"])
        score = statistics.mean(scores[label])
        yield f"| {name} | {epochs} | {label} | {median:.3f} | {spread:.0%} | {ratio:.2f} | {score:.4f} |"


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Say where the data sets are."""
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--crowdflower", type=Path, nargs=2, metavar=("X", "Y"))


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=EPOCHS, default=list(EPOCHS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, help="in place of each workload's own number")
    add_data_options(parser)
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    print("| Workload | Epochs | Library | Seconds | Spread | Over Ranvier's | Held-out score |")
    print("|---|--:|---|--:|--:|--:|--:|")
    for name in options.workloads:
        try:
            task = _task(name, options)
        except FileNotFoundError as error:
            print(f"| {name} | | skipped: {error} | | | | |")
            continue
        print(*_rows(name, task, options.epochs or EPOCHS[name], options.rounds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
