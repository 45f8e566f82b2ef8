"""Tables and labelled text on the command line."""

import csv
import io
import json
import re

import numpy as np
import pandas as pd
import pytest

import ranvier
from tests.tables import as_text, houses, respelt, saved


def rows_of(result):
    assert result.status == 0, result.stderr
    return list(csv.reader(io.StringIO(result.stdout)))


def test_it_says_how_it_read_the_table(command, tmp_path):
    saved(tmp_path / "houses.csv", "Sales\n" + as_text(houses(), delimiter=";"))
    said = command("train", "houses.csv", "--target", "Price", "--epochs", 1).stderr
    assert "table-regressor" in said
    assert "60 rows of houses.csv, separated by semicolons, below 1 title row(s)" in said
    roles = {"id": "id", "area": "number", "rooms": "number", "city": "category", "sold": "date"}
    assert dict(re.findall(r"^  (\w+) +(\w+)", said, re.MULTILINE)) == roles | {"price": "target"}
    facts = json.loads(command("data", "info", "houses.csv", "--json").stdout)
    assert {name: each["role"] for name, each in facts["columns"].items()} == roles | {"price": "number"}


def test_labels_and_ids_stay_text(command, tmp_path):
    labels = ["=1+1", 'a,"b"\nc', "007"]
    table = [{"@id": f"-x{row}", "x": row % 3, "label": labels[row % 3]} for row in range(90)]
    saved(tmp_path / "t.csv", as_text(table))
    assert command("train", "t.csv", "--epochs", 20).status == 0
    header, *rows = rows_of(command("predict", "runs/t", "t.csv", "--id", "@id"))
    assert header == ["'@id", "prediction", *(f"probability_{label}" for label in sorted(labels))]
    assert [row[:2] for row in rows[:3]] == [["'-x0", "'=1+1"], ["'-x1", labels[1]], ["'-x2", "007"]]
    assert np.array([row[2:] for row in rows], float).sum(axis=1) == pytest.approx(1, abs=1e-6)
    found = json.loads(command("evaluate", "runs/t", "t.csv", "--json").stdout)
    assert found["accuracy"] == found["roc_auc"] == found["average_precision"] == 1


def test_set_settles_a_file_to_predict_on(command, tmp_path):
    saved(tmp_path / "houses.csv", as_text(houses()))
    command("train", "houses.csv", "--epochs", 1)
    early = respelt(houses(5), sold=lambda day: day.replace(day=2))
    saved(tmp_path / "clean.csv", as_text(early))
    saved(tmp_path / "new.csv", as_text(respelt(early, sold="{:%d/%m/%Y}".format)))
    refused = command("predict", "runs/houses", "new.csv")
    assert (refused.status, "--set input.day_first=true" in refused.stderr) == (2, True)
    settled = command("predict", "runs/houses", "new.csv", "--set", "input.day_first=true")
    assert rows_of(settled) == rows_of(command("predict", "runs/houses", "clean.csv"))


def test_fasttext_lines_and_word_order(command, tmp_path):
    lines = [f"__label__{a} the {a} bit {b}, day {day}\n" for day in range(60) for a, b in ["xy", "yx"]]
    saved(tmp_path / "bites.txt", "".join(lines))
    saved(tmp_path / "new.txt", "the y bit x\n\nThe X bit Y\n")
    assert command("train", "bites.txt").status == 0
    assert [row[0] for row in rows_of(command("predict", "runs/bites", "new.txt"))] == [
        "prediction",
        "y",
        "x",
    ]


def test_several_labels_on_a_line(command, tmp_path):
    lines = ["__label__hot __label__wet steam\n", "__label__hot fire\n", "__label__wet rain\n"]
    saved(tmp_path / "tags.txt", "".join(lines * 100))
    assert command("train", "tags.txt").status == 0
    header, *rows = rows_of(command("predict", "runs/tags", "tags.txt"))
    assert header == ["prediction", "probability_hot", "probability_wet"]
    assert np.array([row[1:] for row in rows[:3]], float).round().tolist() == [[1, 1], [1, 0], [0, 1]]


def test_libsvm_signs_are_classes(command, tmp_path):
    saved(tmp_path / "signs.svm", "+1 1:1\n-1 2:1\n" * 200)
    assert command("train", "signs.svm").status == 0
    header, *rows = rows_of(command("predict", "runs/signs", "signs.svm"))
    assert header == ["prediction", "probability_-1", "probability_1"]
    assert [row[0] for row in rows[:2]] == ["1", "-1"]


def test_intervals_importance_thresholds_and_groups(command):
    frame = pd.DataFrame(houses(300))
    frame.assign(rent=frame.price / 200).to_csv("houses.csv", index=False)
    quick = "--set", "members=2"
    assert command("train", "houses.csv", "--target", "price", "--target", "rent", *quick).status == 0
    model = ranvier.load("runs/houses")
    found = pd.read_csv(
        io.StringIO(command("predict", "runs/houses", "houses.csv", "--interval", 0.8).stdout)
    )
    bounds = ["lower_price", "upper_price", "lower_rent", "upper_rent"]
    assert list(found) == ["prediction_price", "prediction_rent", *bounds]
    np.testing.assert_allclose(found[bounds], model.predict_interval(frame, 0.8).reshape(-1, 4))
    assert json.loads(command("importance", "runs/houses", "--json").stdout) == model.importance()
    assert command("importance", "runs/houses", "houses.csv").stdout.split()[:3:2] == ["area", "city"]

    decision = "--positive", "Lyon", "--threshold", 0.02
    assert (
        command(
            "train", "houses.csv", "--target", "city", "--group", "rooms", "--epochs", 1, "--out", "c", *quick
        ).status
        == 0
    )
    scores = [
        json.loads(command("evaluate", "c", "houses.csv", "--json", *decision[:n]).stdout) for n in (2, 4)
    ]
    assert scores[1]["recall"] == 1 and scores[1]["precision"] < scores[0]["precision"]
    said = pd.read_csv(io.StringIO(command("predict", "c", "houses.csv", *decision).stdout))
    assert ((said.prediction == "Lyon") == (said.probability_Lyon >= 0.02)).all()
