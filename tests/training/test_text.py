"""From raw text to predictions, as users of fastText and of data frames work."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import ranvier
from ranvier import InputError
from ranvier.backends.reference.executor import sample
from ranvier.models.eight_bits import pack_tensors, round_rows, unpack_tensors
from ranvier.plan.operands import Value
from ranvier.plan.operations import Sample
from tests.cli.conftest import command  # noqa: F401
from tests.tables import prepared

TOPICS = {"food": "bread cheese tomato", "sport": "football tennis running", "work": "meeting office salary"}


def notes(rows, seed=0, wrong=0.0):
    """Each has one word of its topic among words of none. A share of the labels is `wrong`."""
    random = np.random.default_rng(seed)
    labels = random.choice(list(TOPICS), rows).tolist()
    words = [
        [random.choice(TOPICS[each].split()), *map("w{}".format, random.integers(300, size=5))]
        for each in labels
    ]
    labels = [str(random.choice(list(TOPICS))) if random.random() < wrong else each for each in labels]
    return [" ".join(random.permutation(each)) for each in words], labels


@pytest.fixture(scope="module")
def model():
    return ranvier.train(None, *notes(600))


def test_strings_in_every_form_give_the_same_predictions(model, tmp_path):
    texts, labels = notes(40, seed=1)
    assert model.predict(texts).tolist() == labels and model.evaluate(texts, labels)["accuracy"] == 1
    (tmp_path / "lines.txt").write_text("\n".join(texts), encoding="utf-8")
    forms = (
        tuple(texts),
        np.array(texts),
        pd.Series(texts),
        pa.array(texts),
        {"Text": texts},
        [str(tmp_path / "lines.txt")],
    )
    for form in forms:
        assert_array_equal(model.predict_proba(form), model.predict_proba(texts))
    assert_allclose(model.predict_proba(texts[:1]), model.predict_proba(texts)[:1], rtol=1e-5)
    assert model.predict(["FOOTBAL", "my cheeses", "offices"]).tolist() == ["sport", "food", "work"]


def test_a_text_that_names_a_file_is_not_read(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tennis").write_text("bread\nbread\n", encoding="utf-8")
    with pytest.raises(InputError, match="may be texts or the paths"):
        model.predict(["tennis"])
    assert model.predict({"text": ["tennis"]}).tolist() == ["sport"]
    with pytest.raises(InputError, match=r"absent\.csv"):
        model.predict(["absent.csv"])


def test_short_and_unspaced_texts_are_recognised():
    random = np.random.default_rng(0)
    labels = random.choice(["好", "差"], 300).tolist()
    noise = ["".join(map(chr, random.integers(0x4E00, 0x4E40, 8))) for _ in labels]
    chinese = {"x": [f"{each[:4]}很{label}{each[4:]}" for each, label in zip(noise, labels, strict=True)]}
    names = {
        "x": [
            "".join(random.choice(list("bcdfgh"), 6)) + ("ova" if each == "好" else "sky") for each in labels
        ]
    }
    for table in (chinese, names):
        model = ranvier.train(None, pd.DataFrame(table | {"label": labels})[:250])
        assert model.roles["x"] == "text"
        assert (model.predict(table["x"][250:]) == labels[250:]).mean() > 0.95


def test_probabilities_are_calibrated_where_labels_are_noisy():
    (texts, labels), (others, truths) = notes(16_000, wrong=0.4), notes(3000, 1, 0.4)
    gaps = []
    for fit_temperature in (True, False):
        model = ranvier.train(None, texts, labels, changes={"fit_temperature": fit_temperature})
        gaps.append(model.predict_proba(others).max(axis=1).mean() - (model.predict(others) == truths).mean())
    assert abs(gaps[0]) < 0.05 < gaps[1]


def test_a_model_is_stored_in_eight_bits_and_a_run_resumes(tmp_path):
    data = notes(600)
    whole = ranvier.train(None, *data, out=tmp_path / "whole", threads=2)
    assert_array_equal(
        ranvier.load(tmp_path / "whole").weights["layer0.weights"], whole.weights["layer0.weights"]
    )
    ranvier.train(None, *data, out=tmp_path / "cut", changes={"max_samples": 900}, threads=1)
    for _ in range(2):  # the second finds it finished
        ranvier.train(None, *data, out=tmp_path / "cut", resume=True, changes={"max_samples": None})
        assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "cut")}) == 1
    exact = ranvier.train(None, *data, out=tmp_path / "exact", changes={"model_bits": 32})
    assert 0 < np.abs(exact.predict_proba(data[0]) - whole.predict_proba(data[0])).max() < 0.01
    sizes = [(tmp_path / name / "model.safetensors").stat().st_size for name in ("exact", "whole")]
    assert sizes[0] - sizes[1] > 0.6 * exact.weights["layer0.weights"].nbytes


def test_packing_loses_nothing():
    random = np.random.default_rng(0)
    matrix = np.float32(random.normal(size=(200, 7)) * 10.0 ** random.integers(-20, 20, (200, 1)))
    matrix[0], matrix[1, 0] = 0, 127.4 * 2**70
    tensors = {"rounded": round_rows(matrix), "exact": matrix}
    assert (np.abs(tensors["rounded"] - matrix).max(axis=1) <= np.abs(matrix).max(axis=1) / 127).all()
    packed = pack_tensors(tensors)
    assert (packed["rounded"].dtype, packed["exact"].dtype) == (np.int8, np.float32)
    np.testing.assert_equal(unpack_tensors(packed), tensors)


def test_the_top_labels_and_their_precision_and_recall():
    (first, topics), (second, others) = notes(900), notes(900, 1)
    frame = pd.DataFrame({"text": np.char.add(first, np.char.add(" ", second))})
    frame["tags"] = [sorted({*each}) for each in zip(topics, others, strict=True)]
    model = ranvier.train(None, frame[:800], "tags")
    test, chances = frame[800:], model.predict_proba(frame[800:])
    top = model.predict_top(test, 2)
    assert_array_equal([list(each.values()) for each in top], -np.sort(-chances)[:, :2])
    assert [sorted(each) for each in model.predict_top(test, 9, 0.5)] == model.predict(test).tolist()
    right = sum(len(each.keys() & set(tags)) for each, tags in zip(top, test.tags, strict=True))
    scores = model.evaluate(test, top=2)
    assert (scores["precision_at_2"], scores["recall_at_2"]) == (
        right / 200,
        right / test.tags.map(len).sum(),
    )
    assert scores["recall_at_2"] > 0.98
    with pytest.raises(InputError, match="1 or more, not 0"):
        model.predict_top(test, 0)


def test_the_command_line_gives_the_top_labels(model, command, monkeypatch):  # noqa: F811
    model.save("m.safetensors")
    Path("test.txt").write_text("tennis __label__sport\n__label__work bread\n", encoding="utf-8")
    scores = json.loads(command("evaluate", "m.safetensors", "test.txt", "--top", 3, "--json").stdout)
    assert (scores["precision_at_3"], scores["recall_at_3"]) == (1 / 3, 1)
    options = "--top", 2, "--threshold", 0.3
    printed = command("predict", "m.safetensors", "test.txt", *options).stdout
    table = pd.read_csv(io.StringIO(printed))
    assert table.label_1.tolist() == ["sport", "food"] and table.probability_2.isna().all()
    for piped in (b"\xef\xbb\xbftennis\r\nbread __label__work", b'id,"Text"\n1,tennis\n2,bread\n'):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(piped))))
        assert command("predict", "m.safetensors", *options).stdout == printed


def test_lines_are_answered_as_they_come(model, tmp_path):
    model.save(tmp_path / "m.safetensors")
    arguments = [sys.executable, "-m", "ranvier", "predict", tmp_path / "m.safetensors", "--top", "1"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        answers = []
        for line, count in (("tennis", 2), ("", 1), ("cheese", 1)):
            print(line, file=process.stdin, flush=True)
            answers += [process.stdout.readline().split(",")[0] for _ in range(count)]
    assert (answers[:2], answers[3], process.returncode) == (["label_1", "sport"], "food", 0)


def test_the_estimator_takes_a_list_of_strings():
    texts, labels = notes(400)
    classifier = ranvier.TabularClassifier().fit(texts[:300], labels[:300])
    assert classifier.score(pd.Series(texts[300:]), labels[300:]) == 1


def test_text_beside_other_columns_uses_the_ensemble_and_leaks_nothing():
    random, (texts, labels) = np.random.default_rng(0), notes(1200)
    frame = pd.DataFrame({"note": texts, "x": random.normal(size=1200)})
    frame["price"] = frame.x + 2 * (np.array(labels) == "food") + random.normal(size=1200)
    model = ranvier.train(None, frame[:600], "price", changes={"members": 3})
    scores = model.evaluate(frame[600:])
    assert model.roles["note"] == "text" and "layer0@2.gain" in model.weights and scores["r2"] > 0.55
    assert min(each.valid_loss for each in model.history) == pytest.approx(scores["loss"], rel=0.2)


@pytest.mark.parametrize("header", ["", "41 8\n"])
def test_pretrained_vectors_teach_words_that_training_lacks(tmp_path, header):
    random, path = np.random.default_rng(0), tmp_path / "vectors.txt"
    vectors = {
        f"{kind}{n}": 3 * np.eye(8)[at] + random.normal(size=8) / 4
        for at, kind in enumerate("XY")
        for n in range(20)
    }
    lines = [
        f"{word} {' '.join(map(str, each))} \r\n"
        for word, each in (vectors | {"new york": np.ones(8)}).items()
    ]
    path.write_text(header + "".join(lines), encoding="utf-8")
    known, new = (
        [word.lower() for word in vectors if (int(word[1:]) < 10) == side] for side in (True, False)
    )
    texts = [f"{word} w{n}" for word in known for n in range(20)]
    given = {"changes": {"input.letter_ngrams": 0}, "vectors": path}
    model = ranvier.train(None, texts, [each[0] for each in texts], **given)
    assert model.predict(new).tolist() == [each[0] for each in new]
    with pytest.raises(InputError, match="a sparse layer of 8 units"):
        ranvier.train("text-embedding", texts, [each[0] for each in texts], **given)
    path.write_text("a 1 2\nb 1 nan\n", encoding="utf-8")
    with pytest.raises(InputError, match=r"vectors\.txt, line 2: expected a word and then 2 numbers"):
        ranvier.train(None, texts, [each[0] for each in texts], **given)


def test_draws_have_the_chances_that_the_loss_allows_for():
    draw = Sample(Value(4000), None, count=37, key=5, skew=128, by_step=True)
    found = np.bincount(np.concatenate([sample(draw, step, np.empty((1, 0)))[0] for step in range(100)]))
    assert_allclose(found / found.sum(), draw.measure_chance(np.arange(37)), rtol=0.05)


@pytest.mark.parametrize("several", [False, True])
def test_a_sampled_layer_learns_the_true_probabilities(several, tmp_path):
    random = np.random.default_rng(0)
    logits, kinds = random.normal(size=(3, 40)) - np.log(np.arange(1, 41)), random.integers(3, size=30_000)
    chances = special.expit(logits) if several else special.softmax(logits, axis=1)
    if several:
        targets = np.where(random.random((len(kinds), 40)) < chances[kinds], np.arange(40), -1)
    else:
        targets = (logits[kinds] + random.gumbel(size=(len(kinds), 40))).argmax(axis=1)
    recipe = ranvier.Recipe(
        input=ranvier.DenseInput(),
        layers=(ranvier.Sampled(negatives=64),),
        loss=ranvier.BinaryCrossEntropy() if several else ranvier.SoftmaxCrossEntropy(),
        optimizer=ranvier.SGD(learning_rate=ranvier.LinearSchedule(start=3)),
        batch_size=50,
    )
    model = ranvier.train(recipe, np.eye(3)[kinds], targets, valid=0.01)
    assert_allclose(model.predict_proba(np.eye(3)), chances, atol=0.04)
    assert model.export(tmp_path / "m.onnx", "onnx").max_difference < 1e-5
    with pytest.raises(InputError, match="the target 40 is not a"):
        ranvier.train(model.recipe, np.eye(3)[kinds], np.where(targets == 39, 40, targets))


def test_thousands_of_labels_pick_a_sampled_layer():
    numbers = np.append(np.arange(5100), [77] * 9)
    texts, labels = [f"item {each}" for each in numbers], [f"c{each}" for each in numbers]
    targets, changes = (labels, [[each, "all"] for each in labels]), {"input.roles.text": "text"}
    one, several = (prepared({"text": texts, "y": y}, target="y", changes=changes) for y in targets)
    assert one.recipe.layers[-1] == ranvier.Sampled(units=5100, most_labels=1) and not one.recipe.lists_labels
    assert (several.recipe.layers[-1].most_labels, several.fitted.target.labels[:2]) == (2, ("all", "c77"))
    classifier = ranvier.TabularClassifier(epochs=3).fit(texts * 2, labels * 2)
    predicted = classifier.predict(texts[:300])
    assert_array_equal(classifier.classes_[classifier.predict_proba(texts[:300]).argmax(axis=1)], predicted)
    assert_array_equal(classifier.model_.predict(texts[:300]), predicted)
    scores = classifier.model_.evaluate(texts[:300], labels[:300], top=1)
    assert scores["accuracy"] == scores["precision_at_1"] == (predicted == labels[:300]).mean() > 0.3


@pytest.mark.parametrize(
    ("content", "of_file", "of_pipe"),
    [
        ("tennis\nbread\ncalls, text\nslow, heavy\nfine, ok\n", "line 3 may be a text", 5),
        ("photos, text, and more\nbad battery\nslow one\n", 3, 3),
        ("review,label\ngreat tennis,sport\n", "is a table", "is a table"),
        ("tennis\rbread\r", 2, 2),
        ("t\0e\0n\0n\0i\0s\0\n\0", "not UTF-8", "not UTF-8"),
    ],
)
def test_lines_are_never_taken_for_a_table_unnoticed(model, command, monkeypatch, content, of_file, of_pipe):  # noqa: F811
    model.save("m.safetensors")
    Path("lines").write_bytes(content.encode())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content.encode()))))
    for data, expected in (("lines", of_file), ("-", of_pipe)):
        result = command("predict", "m.safetensors", data)
        assert (
            expected in result.stderr
            if isinstance(expected, str)
            else result.stdout.count("\n") == expected + 1
        )


def test_missing_texts_and_a_lone_string(model):
    for texts in ([None], pd.Series([np.nan]), [np.float64("nan")]):
        assert_array_equal(model.predict_proba(texts), model.predict_proba([""]))
    with pytest.raises(InputError, match="if that is a text, give it in a list"):
        model.predict("great tennis")


def test_repeated_texts_are_text_and_do_not_leak_across_folds():
    (texts, labels), (others, truths) = notes(300, wrong=0.5), notes(1000, 1, 0.5)
    frame = pd.DataFrame(
        {"note": texts * 4, "x": np.random.default_rng(0).normal(size=1200), "y": labels * 4}
    )
    preparation = prepared(frame, target="y")
    rows = preparation.training.read(0, 1200)
    scores = rows.inputs[:, 128:131]
    assert 0.45 < (scores.argmax(axis=1) == rows.targets[:, 0]).mean() < 0.7
    assert (ranvier.train(None, frame[["note", "y"]]).predict(others) == truths).mean() > 0.45


def test_rows_without_weight_change_no_statistics():
    (texts, labels), shops = notes(400), [f"s{n % 12}" for n in range(400)]
    frame = pd.DataFrame({"note": texts, "shop": shops, "w": [1, 0] * 200, "y": labels})
    changed = frame.assign(y=np.where(frame.w, frame.y, "work"))
    first, second = (
        prepared(each, "y", {"input.roles.w": "weight"}).fitted.inputs for each in (frame, changed)
    )
    assert first == second and all(each.statistics for each in first.columns)


def test_the_only_text_of_a_class_is_trained_on():
    texts, labels = [f"item {n}" for n in range(100)], [f"c{n}" for n in range(100)]
    assert ranvier.train(None, texts, labels).predict(texts).tolist() == labels
