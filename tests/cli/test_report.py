import base64
import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix, multilabel_confusion_matrix

import ranvier
from ranvier.backends.engine import Hardware
from ranvier.data.preprocessor import Classes, Preprocessor
from ranvier.export.limits import quantisation_limits
from ranvier.recipe import builtin, text
from ranvier.report import charts
from ranvier.report.assessment import assess_model
from ranvier.report.runs import Run, differences, read_runs
from tests.chess.test_features import pieces_of
from tests.export.networks import records_of, with_weights

X = np.random.default_rng(0).normal(size=(300, 4))
TAG = "b" if os.name == "nt" else "<b>"  # a file's name cannot hold one on Windows
MARKUP = ["<script>alert(1)</script>", '"$x^2$" & _co', "猫 '><img src=x>"]


def trained(recipe, target, out="run", **changes):
    np.savez("data.npz", X=X, y=target)
    return ranvier.train(recipe, "data.npz", valid=0.2, out=out, changes={"epochs": 3, **changes})


def page(command, *arguments):
    """The report's body. Parsing it as XML fails if a name has become markup."""
    result = command("report", *arguments)
    assert result.status == 0, result.stderr
    body = Path("report.html").read_text(encoding="utf-8").partition("</head>")[2].removesuffix("</html>\n")
    return ElementTree.fromstring(body.replace("></figure>", "/></figure>"))


def rows(table):
    return [["".join(cell.itertext()) for cell in row] for row in table.iter("tr")]


def table_with(body, corner):
    return next(rows(each) for each in body.iter("table") if rows(each)[0][0].startswith(corner))


def test_runs_are_compared_and_names_stay_text(command):
    name, classes = TAG + "&amp; $x$", X[:, :3].argmax(axis=1)
    model = trained("classifier", classes, name)
    trained("classifier", classes, "other", batch_size=7)
    body = page(command, name, "other", "other/", "--data", "data.npz")
    assert [row[:2] for row in table_with(body, "Run")[1:]] == [[name, "3 of 3"], ["other", "3 of 3"]]
    assert table_with(body, "Key")[1:] == [["batch_size", str(model.recipe.batch_size), "7"]]
    header, *matrix, _ = table_with(body, "True")
    assert header[1:-1] == [row[0] for row in matrix] == ["0", "1", "2"]
    expected = confusion_matrix(classes, model.predict(X))
    assert [list(map(int, row[1:-1])) for row in matrix] == expected.tolist()
    assert not [each for each in body.iter() if each.tag in ("script", "b", "a", "link")]
    figures = [each.get("src").removeprefix("data:image/svg+xml;base64,") for each in body.iter("img")]
    assert [b"<svg" in base64.b64decode(each) for each in figures] == [True] * (4 + 2 * 3)


def test_labels_stay_text(command):
    classes = X[:, :3].argmax(axis=1)
    model = trained("classifier", classes)
    fitted = Preprocessor(target=Classes(labels=tuple(MARKUP)))
    model = ranvier.Model(model.recipe, model.weights, [], Hardware("cpu"), fitted)
    content = assess_model(model, X, np.take(MARKUP, classes), title="").replace("></figure>", "/></figure>")
    body = ElementTree.fromstring(f"<p>{content}</p>")
    header, *matrix, _ = table_with(body, "True")
    assert header[1:-1] == [row[0] for row in matrix] == MARKUP


def test_a_table_with_markup_for_names(command):
    labels = np.take(MARKUP, X[:, :3].argmax(axis=1))
    frame = pd.DataFrame(X, columns=[*MARKUP, "plain"]).assign(**{"<i>kind": labels})
    frame.to_csv(path := f"{TAG}.csv", index=False)
    changes = {"epochs": 3, "input.roles": {MARKUP[0]: "number"}}
    model = ranvier.train("table-classifier", path, target="<i>kind", out="run", changes=changes)
    body = page(command, "run", "--data", path)
    header, *matrix, _ = table_with(body, "True")
    assert sorted(header[1:-1]) == sorted(MARKUP)
    expected = confusion_matrix(labels, model.predict(frame), labels=header[1:-1])
    assert [list(map(int, row[1:-1])) for row in matrix] == expected.tolist()
    assert not [each for each in body.iter() if each.tag in ("script", "i", "b")]


def test_rare_classes_are_pooled(command):
    trained("classifier", np.arange(300) % 40)
    _, *matrix, _ = table_with(page(command, "run", "--data", "data.npz"), "True")
    assert [row[0] for row in matrix] == [*map(str, range(25)), "others"]
    assert sum(int(cell) for row in matrix for cell in row[1:-1]) == 300


def test_labels(command):
    predicted = trained("multilabel", X > 0.5).predict(X) > 0.5
    table = table_with(page(command, "run", "--data", "data.npz"), "Label")
    expected = multilabel_confusion_matrix(X > 0.5, predicted).reshape(4, 4)[:, ::-1]
    assert [list(map(int, row[1:5])) for row in table[1:]] == expected.tolist()


def test_named_labels(command):
    Path("lines.txt").write_text("__label__<a> __label__b red fox\n__label__b hen\n__label__c owl\n" * 20)
    ranvier.train(
        "sparse-table-classifier",
        "lines.txt",
        out="run",
        changes={"epochs": 1, "loss.type": "binary-cross-entropy"},
    )
    table = table_with(page(command, "run", "--data", "lines.txt"), "Label")
    assert {row[0]: int(row[1]) + int(row[2]) for row in table[1:]} == {"<a>": 20, "b": 40, "c": 20}


def test_only_a_report_is_replaced(command):
    trained("regressor", X[:, 0])
    Path("report.html").write_text("<title>Mine</title>")
    assert "is not a report" in command("report", "run").stderr
    assert Path("report.html").read_text() == "<title>Mine</title>"
    assert [command("report", "run", *flag).status for flag in (["--overwrite"], [])] == [0, 0]


def test_word_vectors_have_metrics_and_no_residuals(command):
    Path("words.txt").write_text("one two three four five six seven eight nine ten eleven twelve\n" * 50)
    ranvier.train("word-vectors", "words.txt", out="run", changes={"epochs": 1})
    body = page(command, "run", "--data", "words.txt")
    assert "loss" in table_with(body, "samples")[0]
    assert len(list(body.iter("img"))) == 4


def test_residuals(command, monkeypatch):
    model, drawn, draw = trained("regressor", X[:, 0]), [], charts.residuals
    monkeypatch.setattr(charts, "residuals", lambda *values: drawn.append(values) or draw(*values))
    assert len(list(page(command, "run", "--data", "data.npz").iter("img"))) == 6
    expected = sorted(zip(X[:, 0], model.predict(X), strict=True))
    np.testing.assert_allclose(sorted(zip(*drawn[0][::-1], strict=True)), expected, atol=1e-5)


def test_the_rate_follows_the_schedule(command):
    schedule = {"type": "step", "start": 0.1, "every_epochs": 2, "warmup_steps": 4}
    trained("regressor", X[:, 0], **{"optimizer.learning_rate": schedule, "batch_size": 80})
    epochs, rates = read_runs([Path("run")])[0].rates()
    np.testing.assert_allclose(epochs, np.arange(9) / 3)
    np.testing.assert_allclose(rates, [0.025, 0.05, 0.075, 0.1, 0.1, 0.1, 0.01, 0.01, 0.01])


def test_the_rate_follows_a_callback(tmp_path):
    class Slowing(ranvier.Callback):
        def on_epoch_end(self, epoch):
            self.run.change({"optimizer.learning_rate": 0.01 / epoch.epoch})

    changes = {"epochs": 3, "batch_size": 150, "optimizer.learning_rate": 0.1}
    ranvier.train("regressor", X, target=X[:, 0], changes=changes, callbacks=[Slowing()], out=tmp_path)
    np.testing.assert_allclose(read_runs([tmp_path])[0].rates()[1], np.repeat([0.1, 0.01, 0.005], 2))


def test_weights_beyond_the_limits_are_those_that_an_export_refuses(command):
    layout = [{"name": f"layer{n}.{part}"} for n in (0, 1) for part in ("weights", "bias")]
    layout[0] |= {"type": "int8", "scale": 1000}
    layers = [{"type": "dense", "units": 8}, {"type": "dense"}]
    model = trained("regressor", X[:, 0], export=layout, layers=layers)
    first, second = table_with(page(command, "run"), "Tensor")[1:3]
    beyond = (abs(model.weights["layer0.weights"]) > 0.127).sum()
    assert first[-3:-1] == ["int8 × 1000", "±0.127"] and first[-1].endswith(f"{beyond} over the limit")
    assert second[-3] == "float32"
    assert "does not fit int8" in command("export", "run", "a.bin", "--format", "custom").stderr


@pytest.mark.parametrize(
    ("recipe", "format", "tensor", "limit"),
    [("chess768", "bullet", 0, 32767 / 255), ("ethereal", "ethereal", 1, 127 / 32)],
)
def test_the_limits_of_engines(recipe, format, tensor, limit):
    found, limits = quantisation_limits(builtin.find(recipe))
    assert (found, limits[f"{builtin.find(recipe).layer_names[tensor]}.weights"].size) == (format, limit)
    assert quantisation_limits(builtin.find("stockfish-15"))[0] == "stockfish-15"


def test_unfinished_runs(command):
    trained("regressor", X[:, 0])
    shutil.copytree("run", "new", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("new/history.jsonl").write_text("")
    assert table_with(page(command, "new"), "Run")[1][1] == "0 of 3"
    first = json.dumps({"epoch": 1, "samples": 240, "seconds": 0, "loss": 0})
    Path("run/history.jsonl").write_text(first + '\n{"epoch": 2, "sam')
    assert table_with(page(command, "new", "run"), "Run")[2][1] == "1 of 3"


def test_mistakes(command):
    def refused(*arguments):
        result = command("report", *arguments)
        assert result.status == 2 and not Path("report.html").exists()
        return result.stderr

    trained("regressor", X[:, 0])
    np.savez("narrow.npz", X=X[:, :2], y=X[:, 0])
    assert "no such folder" in refused("run", "missing")
    assert "it has no history.jsonl" in refused(".")
    assert "ends in .html" in refused("run", "--out", "run/model.safetensors")
    assert "--data" in refused("run", "--target", "data.npz")
    assert "run: narrow.npz (X) has 2 features" in refused("run", "--data", "narrow.npz")
    Path("run/history.jsonl").write_text("\n{}\n")
    assert "history.jsonl, line 2" in refused("run")


def test_a_chess_networks_buckets_and_units(command, positions):
    changes = {"epochs": 1, "layers.0.units": 8}
    model = ranvier.train("chess-buckets", positions, out="run", changes=changes)
    bias = np.array([-100, -100, -100, -100, 100, 0, 0, 0], np.float32)
    model = with_weights(model, {f"{model.recipe.layer_names[0]}.bias": bias})
    model.save("run/model.safetensors")
    body, records = page(command, "run", "--data", positions), records_of(positions)
    buckets = np.array([(len(list(pieces_of(record))) - 2) // 4 for record in records])
    for bucket, _, count, _, loss, *_ in table_with(body, "Bucket")[1:]:
        records[buckets == int(bucket)].tofile("part.bf")
        assert count == f"{(buckets == int(bucket)).sum():,}"
        assert count == "0" or float(loss) == pytest.approx(model.evaluate("part.bf")["loss"], rel=1e-3)
    for each in (body, page(command, "run")):
        _, inputs, dead, stuck, zero, groups = table_with(each, "Layer")[1]
        assert (inputs, dead, stuck, groups) == ("16", "8 (50.0%)", "2 (12.5%)", "50.0%")
        assert 50 < float(zero.rstrip("%")) < 87.5


def test_a_win_draw_loss_network(command, positions):
    changes = {"epochs": 1, "layers.0.units": 8, "layers.1.units": 3, "loss": {"type": "win-draw-loss"}}
    model = ranvier.train("chess768", positions, out="run", changes=changes)
    assert len(table_with(page(command, "run", "--data", positions), "Bucket")) == 9
    header, first, *_ = (line.split(",") for line in command("predict", "run", positions).stdout.split())
    assert header == ["prediction", "probability_win", "probability_draw", "probability_loss"]
    expected = [model.predict(positions)[0], *model.predict_proba(positions)[0]]
    assert list(map(float, first)) == pytest.approx(expected)


def test_unlike_objectives_stand_apart(command):
    for name, loss in {"a": "squared-error", "b": "poisson", "c": "squared-error"}.items():
        trained("regressor", abs(X[:, 0]), name, loss={"type": loss})
    body = page(command, "a", "b", "c")
    tables = [each for each in map(rows, body.iter("table")) if each[0][0] == "Run"]
    assert [[row[0] for row in each[1:]] for each in tables] == [["a", "c"], ["b"]]
    assert [each.text for each in body.iter("h3")][:2] == [
        "Objective 1: squared-error",
        "Objective 2: poisson",
    ]
    assert len(list(body.iter("img"))) == 6


def test_differences_leave_out_what_follows_from_others():
    def runs(*recipes):
        return [
            Run("", text.apply_changes(builtin.find(name), changes), [], None) for name, changes in recipes
        ]

    found = differences(runs(("chess768", {}), ("stockfish-15", {})))
    assert found["layers"][0] == "2 layers, of 128 → 1 units" and len(found) <= 15
    assert not [key for key in found if key.startswith("layers.")]
    sgd = {"optimizer": {"type": "sgd", "learning_rate": 0.5}}
    found = differences(runs(("regressor", {"optimizer.learning_rate": 0.1}), ("regressor", sgd)))
    assert found["optimizer.learning_rate"] == [0.1, 0.5] and "optimizer.beta1" not in found
    found = differences(runs(("chess768", {}), ("chess768", {"layers.0.units": 8}), ("ethereal", {})))
    assert found["layers.0.units"][:2] == [128, 8] and "layers.1.units" not in found


def test_a_tables_report_has_curves_roles_and_importance(command):
    frame = pd.DataFrame(X[:, :3], columns=MARKUP).assign(same=1, y=np.where(X[:, 1] > 0.5, "<b>", "no"))
    frame.to_csv("data.csv", index=False)
    model = ranvier.train(None, "data.csv", "y", out="run", changes={"members": 2})
    body = page(command, "run", "--data", "data.csv", "--threshold", 0.3, "--positive", "<b>")
    captions = {each.text for each in body.iter("figcaption")}
    assert captions >= {"ROC", "Precision and recall", "Calibration"}
    _, target, first, *_, last = table_with(body, "Column")
    assert [target[:2], first[:2], last[:3]] == [
        ["y", "target"],
        [MARKUP[1], "number"],
        ["same", "ignore", "–"],
    ]
    assert float(first[2]) == pytest.approx(model.importance()[MARKUP[1]], rel=1e-3)
    said = model.predict_proba(frame)[:, 0] >= 0.3
    assert int(table_with(body, "True")[1][1]) == (said & (frame.y == "<b>")).sum()
