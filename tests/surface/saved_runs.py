"""The runs whose files are kept for each format version. Run as a module, it saves those of a new version.

Each is stopped within its second epoch. Beside it lie its predictions, and those of the whole run.
"""

import json
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import ranvier
from ranvier.models.tensor_file import FORMAT_VERSION
from tests.tables import as_text, houses

KEPT = Path(__file__).with_name("formats")
ROWS = 240
# With the usual epsilon, Adam turns another processor's rounding into whole steps.
_COMMON = {"epochs": 3, "batch_size": 32, "optimizer.epsilon": 1e-3, "optimizer.learning_rate": 0.01}
_ROLES = {"id": "category", "remark": "text"}
RUNS = {
    "chess": ("chess768", {"layers.0.units": 4}),
    "stacks": (
        "chess-layers",
        {"input": {"type": "chess768"}, "layers.0.units": 4, "layers.0.factorize": False}
        | {"layers.2.units": 16, "layers.2.shared_units": 2, "layers.4.units": 16, "layers.4.shared_units": 2}
        | {"layers.1.activation_penalty": 0.01, "loss.offset": 100, "optimizer.lookahead": 0.5},
    ),
    "table": (
        "sparse-table-classifier",
        {"layers.0.units": 4, "input.target": "dear", "input.roles": _ROLES}
        | {"input.max_categories": 10, "input.max_hashed": 128, "input.bins": 3},
    ),
    "ensemble": (
        "table-regressor",
        {
            "members": 2,
            "layers.0.units": 4,
            "layers.2.units": 4,
            "input.target": "price",
            "precision": "float32",
        }
        | {"input.roles": {"sold": "category", "city": "text"}, "input.max_one_hot": 5, "input.bins": 3},
    ),
    "text": (
        "text-sampled",
        {"layers.0.units": 4, "layers.1.negatives": 5, "input.target": "dear", "input.max_hashed": 200}
        | {
            "input.roles": dict.fromkeys(("id", "area", "rooms", "city", "sold"), "ignore")
            | {"remark": "text"}
        },
    ),
}
FIRST_VERSIONS = {"chess": 1, "table": 1, "stacks": 2, "ensemble": 2, "text": 2}


def _data(name):
    if name in ("chess", "stacks"):
        return (Path(__file__).parents[2] / "demo/positions.bf").read_bytes()[: 32 * ROWS]
    rows = houses(ROWS)
    for row in rows if name in ("table", "text") else ():
        row["remark"] = f"A {'large' if row['area'] > 700 else 'small'} house in {row['city']}"
        row["dear"] = "yes" if row.pop("price") > 400_000 else "no"
    return as_text(rows).encode()


def outputs(model, data):
    predicted = model.predict_proba(data)[:, 1] if model.classes else model.predict(data)
    return np.asarray(predicted[:20], float).tolist()


def _save(name, folder):
    (recipe, changes), data = RUNS[name], folder / "data"
    folder.mkdir(parents=True)  # fails for a version that has been saved
    data.write_bytes(_data(name))
    whole = ranvier.train(recipe, data, changes=_COMMON | changes)
    with tempfile.TemporaryDirectory() as out:
        stopped = ranvier.train(recipe, data, changes=_COMMON | changes | {"max_samples": 320}, out=out)
        shutil.copy(Path(out, "model.safetensors"), folder)
        shutil.copytree(Path(out, "checkpoints"), folder / "checkpoints")
    expected = {"stopped": outputs(stopped, data), "whole": outputs(whole, data)}
    expected["losses"] = [epoch.loss for epoch in whole.history]
    (folder / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


def estimator_data():
    X = np.sin(np.arange(300.0).reshape(60, 5))
    return X, np.array(["low", "high"])[(X[:, 0] > X[:, 3]).astype(int)]


def _save_pickles(folder):
    """A pipeline has no other way to be stored, so these must keep opening too."""
    (X, y), settings = estimator_data(), {"hidden_layer_sizes": (4,), "epsilon": 1e-3, "random_state": 0}
    classifier = ranvier.MLPClassifier(**settings).partial_fit(X, y, classes=np.unique(y))
    regressor = ranvier.MLPRegressor(**settings).partial_fit(X, X[:, 0])
    model = ranvier.train("classifier", X, y == "high", changes={"layers.0.units": 4, "epochs": 2})
    folder.mkdir()
    (folder / "kept.pickle").write_bytes(pickle.dumps((model, classifier, regressor)))
    (folder / "expected.json").write_text(
        json.dumps(uses(model, classifier, regressor)) + "\n", encoding="utf-8"
    )


def tabular_data():
    X = pd.DataFrame(houses(60))
    return X, X.pop("price")


def _save_tabular_pickles(folder):
    (X, y), changes = tabular_data(), {"layers.0.units": 4, "layers.2.units": 4, "input.bins": 3}
    classifier = ranvier.TabularClassifier(members=2, changes=changes).fit(X, y > 400_000)
    regressor = ranvier.TabularRegressor(members=2, changes=changes).fit(X, y)
    folder.mkdir()
    (folder / "kept.pickle").write_bytes(pickle.dumps((classifier, regressor)))
    expected = json.dumps(use_tabular(classifier, regressor))
    (folder / "expected.json").write_text(expected + "\n", encoding="utf-8")


def use_tabular(classifier, regressor):
    X = tabular_data()[0][:5]
    return {
        "classifier": classifier.predict_proba(X)[:, 1].tolist(),
        "regressor": regressor.predict(X).tolist(),
    }


def uses(model, classifier, regressor):
    X, y = estimator_data()
    return {
        "model": model.predict_proba(X[:5])[:, 1].tolist(),
        "history": [epoch.loss for epoch in model.history],
        "classifier": classifier.partial_fit(X, y).predict_proba(X[:5])[:, 1].tolist(),
        "regressor": regressor.partial_fit(X, X[:, 0]).predict(X[:5]).tolist(),
    }


if __name__ == "__main__":
    for each in RUNS:
        _save(each, KEPT / f"{FORMAT_VERSION}-{each}")
    _save_pickles(KEPT / f"{FORMAT_VERSION}-pickles")
    _save_tabular_pickles(KEPT / f"{FORMAT_VERSION}-tabular-pickles")
