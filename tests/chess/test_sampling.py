"""Rules that give each position a chance: against their formulas, and in training and validation."""

import math
from collections import Counter

import chess
import numpy as np
import pytest
from msgspec import structs

import ranvier
from ranvier import Filter, InputError
from ranvier.chess.sampling import find_file_weights, repeat_files, weigh_positions
from ranvier.data import Loader
from ranvier.plan.samples import select_rows
from ranvier.readers.datasets import open_dataset
from ranvier.recipe import text
from tests.chess import games as g
from tests.chess import test_filters
from tests.chess.test_filters import GAMES, RECIPE, RECORDS, rows
from tests.data.matrices import everything

files, trained = test_filters.files, test_filters.trained

ENTRIES = g.entries(GAMES)
PIECES = np.array([len(entry.board.piece_map()) for entry in ENTRIES])
PLY_CURVE = ((0, 0.1), (6, 0.15), (10, 0.25), (18, 0.75), (20, 1.0))
PIECE_CURVE = ((10, 0.0), (20, 1.0), (30, 0.5))
CUBICS = ((1.0, -2.0, 30.0, 100.0), (0.0, 1.0, -3.0, 60.0))


def chance_of_result(entry: g.Entry, model: str, cubics=None, ply=None) -> float:
    if model == "nnue-pytorch":
        m, x = min(ply or entry.board.ply(), 240) / 64, min(max(100 * entry.score / 208, -2000), 2000)
        a = -3.68389304 * m**3 + 30.07065921 * m**2 - 60.52878723 * m + 149.53378557
        b = -2.0181857 * m**3 + 15.85685038 * m**2 - 29.83452023 * m + 47.59078827
    else:
        values = dict(zip(chess.PIECE_TYPES, (1, 3, 3, 5, 9, 0), strict=True))
        material = sum(values[piece.piece_type] for piece in entry.board.piece_map().values())
        m, x = min(max(material, 17), 78) / 58, entry.score
        a = 6.87155862 * m**3 - 39.65226391 * m**2 + 90.68460352 * m + 170.66996364
        b = -7.1989071 * m**3 + 56.13947185 * m**2 - 139.91091183 * m + 182.81007427
    if cubics:
        a, b = (sum(factor * m ** (3 - at) for at, factor in enumerate(cubic)) for cubic in cubics)
    win, loss = ((1 + math.tanh((each - a) / (3 * b))) / 2 for each in (x, -x))
    return (loss, 1 - win - loss, win)[entry.result]


def on_curve(points, x: int) -> float:
    for (left, low), (right, high) in zip(points, points[1:], strict=False):  # noqa: RUF007
        if left <= x <= right:
            return low + (high - low) * (x - left) / (right - left)
    return points[0][1] if x < points[0][0] else points[-1][1]


ALL_RULES = Filter(
    defaults=False, keep_by_result="nnue-pytorch", keep_by_ply=PLY_CURVE, keep_by_pieces=PIECE_CURVE
)
ALL_CHANGES = {f"filter.{key}": value for key, value in (ALL_RULES.rules | {"defaults": False}).items()}
ALL_CHANCES = np.array(
    [
        chance_of_result(entry, "nnue-pytorch")
        * on_curve(PLY_CURVE, entry.board.ply())
        * on_curve(PIECE_CURVE, count)
        for entry, count in zip(ENTRIES, PIECES, strict=True)
    ]
)


def sampled(paths, rules: Filter):
    dataset = open_dataset(paths).filtered(rules)
    weights = find_file_weights(dataset, rules)
    return repeat_files(weigh_positions(dataset, rules, weights), weights)


def count_draws(dataset, passes: int, skip: float = 0) -> Counter:
    counts = Counter()
    options = {"batch_size": 1, "seed": 3, "shuffle": True, "buffer_bytes": 2**16, "whole_passes": True}
    with Loader(dataset, skip=skip, **options) as loader:
        while loader.cursor.passes < passes:
            samples, order = loader.take(10**6)
            assert samples.weights is None
            counts.update(rows(select_rows(samples, order[:])) if len(order) else ())
    return counts


@pytest.mark.parametrize("model", ["nnue-pytorch", "viriformat"])
@pytest.mark.parametrize("cubics", [None, CUBICS])
def test_the_chance_of_the_result(files, model, cubics):
    rules = Filter(defaults=False, keep_by_result=model, result_cubics=cubics)
    for format, ply in [("binpack", None), ("bulletformat", 64)]:
        wanted = [chance_of_result(entry, model, cubics, ply) for entry in ENTRIES]
        assert everything(sampled(files[format], rules)).weights == pytest.approx(wanted, abs=1e-7)


@pytest.mark.parametrize("skip", [0, 0.5])
def test_positions_are_drawn_by_the_product_of_their_chances(files, skip):
    dataset, passes = sampled(files["viriformat"], ALL_RULES), 60
    assert everything(dataset).weights == pytest.approx(ALL_CHANCES, abs=1e-7)
    assert dataset.mean_weight == pytest.approx(ALL_CHANCES.mean())
    counts = count_draws(dataset, passes, skip)
    drawn, chances = np.array([counts[record] for _, record in RECORDS]), ALL_CHANCES * (1 - skip)
    deviations = np.sqrt(passes * chances * (1 - chances))
    assert not drawn[chances == 0].any()
    assert abs(drawn.sum() - passes * chances.sum()) < 4 * np.linalg.norm(deviations)
    errors = (drawn - passes * chances)[deviations > 1] / deviations[deviations > 1]
    assert errors.std() == pytest.approx(1, abs=0.1)  # so each pass draws anew


@pytest.mark.parametrize("min_keep", [1e-6, 0.5])
def test_wanted_shares_of_piece_counts(files, tmp_path, min_keep):
    """They hold for all files together, and after the other rules."""
    for name, wanted in {"late": PIECES < 22, "early": PIECES >= 22}.items():
        (tmp_path / name).write_bytes(b"".join(map(g.marlin_record, np.array(ENTRIES)[wanted])))
    rules = Filter(keep_by_ply=PLY_CURVE, file_weights=(0.5, 1))
    paths = [tmp_path / "late", tmp_path / "early"]
    counts = np.append(PIECES[PIECES < 22], PIECES[PIECES >= 22])
    before = np.bincount(counts, everything(sampled(paths, rules)).weights)
    rules = structs.replace(rules, piece_shares=PIECE_CURVE, piece_shares_min_keep=min_keep)
    after = np.bincount(counts, everything(sampled(paths, rules)).weights)
    wanted = np.array([on_curve(PIECE_CURVE, count) for count in range(33)])[before > 0]
    before, after = before[before > 0], after[before > 0]
    ratios = wanted / before
    if min_keep < 0.5:
        assert after / after.sum() == pytest.approx(wanted / wanted.sum(), abs=1e-6)
        assert (after / before).max() == pytest.approx(1)
    else:
        assert after / before == pytest.approx(
            np.minimum(1, 0.5 * ratios / ratios[ratios > 0].min()), abs=1e-6
        )


@pytest.mark.parametrize("weights", [[2.5, 0.25], {"bullet*": 2.5, "other": 0.25}])
@pytest.mark.parametrize("buffer", [1 / 32, 9])
def test_the_weights_of_files(files, trained, tmp_path, weights, buffer):
    (tmp_path / "other").write_bytes(g.content("text", 3, 20))
    paths = [files["bulletformat"], tmp_path / "other"]
    first, second = (set(rows(everything(open_dataset(path)))) for path in paths)
    for epoch in trained(paths, shuffle_buffer_mb=buffer, **{"filter.file_weights": weights}):
        counts = Counter(epoch)
        assert np.mean([counts[row] for row in first]) == pytest.approx(2.5, abs=0.06)
        assert np.mean([counts[row] for row in second]) == pytest.approx(0.25, abs=0.04)


def test_a_repeated_file_is_held_out_once(files, tmp_path):
    def train(**changes):
        return ranvier.train(RECIPE, files["text"], valid=0.2, changes={"epochs": 1} | changes).history[0]

    assert train(**{"filter.file_weights": [3]}).samples == 3 * train().samples


def test_validation_weights_positions_and_draws_none(files):
    changes = ALL_CHANGES | {"filter.file_weights": [2], "epochs": 1}
    model = ranvier.train(RECIPE, files["binpack"], valid=files["text"], changes=changes)
    scores = model.evaluate([files["plain"], files["marlinformat"]])
    assert scores["samples"] == 2 * len(ENTRIES)
    assert scores["loss"] == pytest.approx(model.history[0].valid_loss, rel=1e-5)
    model.recipe = structs.replace(model.recipe, filter=Filter())
    weighted = model.evaluate(files["bulletformat"], sample_weight=ALL_CHANCES)["loss"]
    assert scores["loss"] == pytest.approx(weighted, rel=1e-5)
    assert scores["loss"] != pytest.approx(model.evaluate(files["bulletformat"])["loss"], rel=0.01)


def test_a_converted_file_is_one_draw(files):
    dataset = open_dataset(files["binpack"]).filtered(ALL_RULES)
    assert len(g.decoded(dataset)) == pytest.approx(ALL_CHANCES.sum(), abs=4 * ALL_CHANCES.sum() ** 0.5)
    with pytest.raises(InputError, match="file_weights is for training only"):
        g.decoded(open_dataset(files["text"]).filtered(Filter(file_weights=(2,))))


def test_a_file_without_plies_is_read_beside_one_with_them(files, caplog):
    dataset = sampled([files["bulletformat"], files["text"]], Filter(keep_by_ply=PLY_CURVE))
    wanted = [1] * len(ENTRIES) + [on_curve(PLY_CURVE, entry.board.ply()) for entry in ENTRIES]
    assert everything(dataset).weights == pytest.approx(wanted)
    assert "does not record what filter.keep_by_ply needs" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keep_by_ply": [[5, 1], [5, 0]]}, "filter: the points of keep_by_ply must be in increasing order"),
        ({"keep_by_pieces": []}, "needs a point"),
        ({"keep_by_pieces": [[3, 1.5]]}, r"keep_by_pieces.0.1: expected `float` <= 1"),
        ({"result_cubics": CUBICS}, "no effect without keep_by_result"),
        ({"keep_by_result": "viriformat", "result_cubics": [[0, 0, 0, 1], [0, 0, 1, -1]]}, "above 0"),
        ({"piece_shares": [[2, 1], [3, 0]]}, "a share of 0 to every piece count"),
        ({"file_weights": [1]}, r"1 weight\(s\) for 2 file\(s\)"),
        ({"file_weights": {"*.vf": 2}}, "matches no file"),
        ({"file_weights": {"": 2}}, "matches no file"),
        ({"file_weights": {"text": 2, "t*": 3}}, "and also another pattern"),
    ],
)
def test_bad_rules_are_refused(files, changes, message):
    with pytest.raises(InputError, match=message):
        recipe = text.apply_changes(RECIPE, {f"filter.{key}": value for key, value in changes.items()})
        ranvier.train(recipe, [files["text"], files["binpack"]])


def test_weights_of_samples_are_not_taken_for_chances(files):
    for changes in ({"filter.file_weights": [2]}, {"filter.keep_by_pieces": PIECE_CURVE}):
        with pytest.raises(InputError, match="weights"):
            ranvier.train(RECIPE, files["bulletformat"], sample_weight=np.ones(len(ENTRIES)), changes=changes)
    with pytest.raises(InputError, match=r"filter\.file_weights is for chess positions"):
        ranvier.train("regressor", np.eye(3), target=np.ones(3), changes={"filter.file_weights": [2]})
