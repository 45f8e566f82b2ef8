"""Samples and seconds to a fixed validation loss, for every optimiser and thread mode.

python -m benchmarks.methods --crowdflower X.hdf5 y.hdf5 --rates rates.json --plot docs/methods.svg
"""

import argparse
import json
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import ranvier
from benchmarks.datasets import FASHION_FILES, read_images, read_text

BATCH_SIZE = 128
RATE_FACTORS = (1, 3, 1 / 3, 9, 1 / 9)
SEEDS = (1, 2, 3)
MOST_MINUTES = 0.2  # several times what plain SGD needs

_MOMENTUM = {"type": "sgd", "momentum": 0.9}
_CLASSIC = {"type": "classic-natural", "sparse_updates": "dense"}
_NEURONS = {"type": "classic-natural", "grouping": "neurons", "renormalize": False}
# Each method's changes to the recipe, and the rate in the middle of its search.
METHODS: dict[str, tuple[dict[str, Any], float]] = {
    "sgd": ({"optimizer": {"type": "sgd"}}, 0.3),
    "momentum": ({"optimizer": _MOMENTUM}, 0.03),
    "nesterov": ({"optimizer": _MOMENTUM | {"nesterov": True}}, 0.03),
    "rmsprop": ({"optimizer": {"type": "rmsprop"}}, 0.001),
    "rmsprop, nesterov": ({"optimizer": {"type": "rmsprop", "momentum": 0.7, "nesterov": True}}, 0.001),
    "adam": ({"optimizer": {"type": "adam"}}, 0.003),
    "adam, averaged": ({"optimizer": {"type": "adam", "averaging": 0.05}}, 0.003),
    "natural": ({"optimizer": {"type": "natural"}}, 0.03),
    "classic, neurons": ({"optimizer": _NEURONS}, 0.3),
    "classic, per-neuron": ({"optimizer": _CLASSIC | {"grouping": "per-neuron"}}, 0.002),
    "classic, per-input": ({"optimizer": _CLASSIC | {"grouping": "per-input"}}, 0.002),
    "classic, full": ({"optimizer": _CLASSIC | {"grouping": "full"}}, 0.006),
    "sign-confidence": ({"optimizer": {"type": "sign-confidence"}}, 0.003),
    "sign-confidence, random": ({"optimizer": {"type": "sign-confidence", "random": True}}, 0.003),
    "momentum, hogwild": ({"optimizer": _MOMENTUM, "workers.mode": "hogwild"}, 0.03),
    "momentum, token-passing": ({"optimizer": _MOMENTUM, "workers.mode": "token-passing"}, 0.03),
    "momentum, synchronized": ({"optimizer": _MOMENTUM, "workers.mode": "synchronized"}, 0.03),
}

Trial = tuple[float, float, float]  # samples, least loss, rate


@dataclass(frozen=True)
class Cost:
    samples: float = math.inf
    seconds: float = math.inf
    least_loss: float = math.inf


@dataclass(frozen=True)
class Problem:
    recipe: ranvier.Recipe  # with the loss to reach, and the most epochs to try
    inputs: Any
    targets: np.ndarray
    valid_rows: int  # the last ones

    def cost(self, changes: Mapping[str, Any]) -> Cost:
        """Training alone is timed. A run that never gets there costs infinitely much."""
        try:
            history = ranvier.train(
                self.recipe,
                self.inputs[: -self.valid_rows],
                target=self.targets[: -self.valid_rows],
                valid=self.inputs[-self.valid_rows :],
                valid_target=self.targets[-self.valid_rows :],
                changes=changes,
            ).history
        except ranvier.TrainingError:
            return Cost()
        least = min((epoch.watched_loss for epoch in history), default=math.inf)
        if least > (self.recipe.target_loss or 0):
            return Cost(least_loss=least)
        return Cost(sum(epoch.samples for epoch in history), sum(epoch.seconds for epoch in history), least)

    def best_rate(self, changes: Mapping[str, Any], middle: float) -> Trial:
        """The one that needs the fewest samples. No trial runs longer than the best so far."""
        found: list[Trial] = []
        for rate in (middle * factor for factor in RATE_FACTORS):
            fewest = min(found, default=(math.inf,))[0]
            limit = {"max_samples": int(fewest) + 1} if fewest < math.inf else {}
            cost = self.cost({**changes, **limit, "optimizer.learning_rate": rate})
            found.append((cost.samples, cost.least_loss, rate))
        return min(found)

    def median_cost(self, changes: Mapping[str, Any], rate: float) -> Cost:
        chosen = {**changes, "optimizer.learning_rate": rate}
        self.cost(chosen | {"epochs": 1, "samples_per_epoch": BATCH_SIZE})  # loads the kernels
        costs = [vars(self.cost(chosen | {"seed": seed})).values() for seed in SEEDS]
        return Cost(*map(statistics.median, zip(*costs, strict=True)))


_trial = partial(ranvier.Recipe, batch_size=BATCH_SIZE, epochs=50, max_minutes=MOST_MINUTES)


def images(folder: Path) -> Problem:
    recipe = _trial(
        input=ranvier.DenseInput(),
        layers=(*[ranvier.Dense(units=128, activation="relu")] * 2, ranvier.Dense()),
        loss=ranvier.SoftmaxCrossEntropy(),
        samples_per_epoch=64 * BATCH_SIZE,
        target_loss=0.35,
    )
    return Problem(recipe, *read_images(*(folder / name for name in FASHION_FILES)), valid_rows=5000)


def text(inputs: Path, targets: Path) -> Problem:
    recipe = _trial(
        input=ranvier.SparseInput(),
        layers=(ranvier.Sparse(units=128, activation="relu"), ranvier.Dense()),
        loss=ranvier.SquaredError(),
        samples_per_epoch=32 * BATCH_SIZE,
        target_loss=0.7,
        compensate_momentum=False,
    )
    return Problem(recipe, *read_text(inputs, targets), valid_rows=2000)


def plot(path: Path, costs: Mapping[str, Mapping[str, Cost]]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((9, 5), layout="constrained")
    panels = iter(figure.subplots(1, 2 * len(costs), sharey=True))
    for problem, by_method in costs.items():
        for measure in ("samples", "seconds"):
            panel, values = next(panels), [getattr(cost, measure) for cost in by_method.values()]
            panel.plot(values, list(by_method), "o")
            for row in np.flatnonzero(np.isinf(values)):
                panel.text(
                    0.97, row, "not reached", ha="right", va="center", transform=panel.get_yaxis_transform()
                )
            panel.set(xscale="log", xlabel=measure, title=problem, ylim=(len(values) - 0.5, -0.5))
            panel.tick_params(which="minor", labelbottom=False)
            panel.grid(alpha=0.3)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--crowdflower", type=Path, nargs=2, required=True, metavar=("X", "Y"))
    parser.add_argument("--only", nargs="+", choices=METHODS, default=list(METHODS), metavar="METHOD")
    parser.add_argument("--rates", type=Path, help="keeps the rates that were found, for another run")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    problems: dict[str, Callable[[], Problem]] = {
        "Fashion-MNIST": lambda: images(options.fashion),
        "Crowdflower": lambda: text(*options.crowdflower),
    }
    rates = json.loads(options.rates.read_text()) if options.rates and options.rates.exists() else {}
    costs: dict[str, dict[str, Cost]] = {name: {} for name in problems}
    print("| Data | Method | Rate | Samples | Seconds | Least loss |\n|---|---|--:|--:|--:|--:|")
    for name, read in problems.items():
        problem = read()
        for method in options.only:
            changes, middle = METHODS[method]
            if (key := f"{name}: {method}") not in rates:
                rates[key] = problem.best_rate(changes, middle)
            if options.rates:
                options.rates.write_text(json.dumps(rates, indent=1))
            samples, least_loss, rate = rates[key]
            cost = problem.median_cost(changes, rate) if samples < math.inf else Cost(least_loss=least_loss)
            costs[name][method] = cost
            figures = f"{rate:.2g} | {cost.samples:,.0f} | {cost.seconds:.2f} | {cost.least_loss:.3f}"
            print(f"| {name} | {method} | {figures} |", flush=True)
    if options.plot:
        plot(options.plot, costs)


if __name__ == "__main__":
    main()
