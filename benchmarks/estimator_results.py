"""What the estimators learn: how closely they follow scikit-learn, and what each solver scores."""

import argparse
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn import datasets, neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

import ranvier
from benchmarks.datasets import FASHION_FILES, read_images, read_text
from benchmarks.estimators import Task, add_data_options

SOLVERS = ["sgd", "adam", "rmsprop", "natural", "sign-confidence"]
IMAGES = 8000


def _tasks(options: argparse.Namespace) -> Iterator[tuple[str, Task]]:
    for name, epochs in (("wine", 200), ("breast_cancer", 200), ("digits", 30)):
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        yield name, Task("MLPClassifier", {"max_iter": epochs}, scale(X), y)
    X, y = datasets.load_diabetes(return_X_y=True)
    yield "diabetes", Task("MLPRegressor", {"max_iter": 200}, scale(X), scale(y))
    stopping = {"max_iter": 200, "early_stopping": True}
    yield "diabetes, stopping early", Task("MLPRegressor", stopping, scale(X), scale(y))
    X, y = datasets.make_friedman1(2000, noise=1, random_state=0)
    yield "friedman1", Task("MLPRegressor", {"max_iter": 50}, scale(X), y)
    if options.fashion.is_dir():
        X, y = read_images(*(options.fashion / file for file in FASHION_FILES))
        yield "Fashion-MNIST", Task("MLPClassifier", {"max_iter": 4}, X[:IMAGES], y[:IMAGES])
    if options.crowdflower:
        yield "Crowdflower", Task("MLPRegressor", {"max_iter": 4}, *read_text(*options.crowdflower))


def _agreement(task: Task) -> Iterator[str]:
    """The largest relative gap between the loss curves, and the largest of the model's ONNX export."""
    for solver in SOLVERS[:2]:
        arguments = task.arguments | {"solver": solver, "shuffle": False, "random_state": 0}
        theirs = getattr(neural_network, task.estimator)(**arguments).fit(task.X, task.y)
        ours = getattr(ranvier, task.estimator)(**arguments, sparse_updates="dense").fit(task.X, task.y)
        gaps = [abs(a / b - 1) for a, b in zip(ours.loss_curve_, theirs.loss_curve_, strict=False)]
        yield f"{max(gaps):.4%}"
    with tempfile.TemporaryDirectory() as folder:
        ours.save(path := Path(folder, "model.safetensors"))
        report = ranvier.load(path).export(Path(folder, "model.onnx"), "onnx", data=task.X)
    yield f"{report.max_difference:.0e}"


def _scores(task: Task) -> Iterator[str]:
    X, X_test, y, y_test = train_test_split(task.X, task.y, random_state=0)
    for solver in SOLVERS:
        fits = (
            getattr(ranvier, task.estimator)(**task.arguments, solver=solver, random_state=s) for s in (0, 1)
        )
        yield f"{np.mean([each.fit(X, y).score(X_test, y_test) for each in fits]):.3f}"


TABLES = {"agreement": (["sgd", "adam", "ONNX"], _agreement), "solvers": (SOLVERS, _scores)}


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    add_data_options(parser)
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    header, cells = TABLES[options.table]
    print(f"| Data | Epochs | {' | '.join(header)} |\n|---|{'--:|' * (1 + len(header))}")
    for name, task in _tasks(options):
        print(f"| {name} | {task.arguments['max_iter']} | {' | '.join(cells(task))} |", flush=True)


if __name__ == "__main__":
    main()
