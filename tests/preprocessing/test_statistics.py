"""Large categories: features for the commonest values, and target statistics of the other folds."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ranvier
from ranvier.data.rows import to_dense
from ranvier.preprocessing.transform import transform_inputs
from tests.tables import prepared, samples


def shops(rows=3000, count=1500, seed=0):
    effects, random = np.random.default_rng(7).normal(size=count), np.random.default_rng(seed)
    shop = (count * random.random(rows) ** 1.5).astype(int)
    price = effects[shop] + 0.3 * random.normal(size=rows)
    return pd.DataFrame({"shop": [f"Shop {each}" for each in shop], "x": random.random(rows), "price": price})


def test_a_rows_statistics_are_the_shrunk_mean_and_the_count_of_the_other_folds():
    frame = shops(600, 40)
    preparation = prepared(frame, changes={"input.max_one_hot": 5})
    column, inputs = preparation.fitted.inputs.columns[0], samples(preparation.training).inputs
    assert frame.shop.str.lower().value_counts()[list(column.values)].is_monotonic_decreasing
    assert column.width == 7
    frame = frame.assign(fold=inputs[:, -1], z=(frame.price - frame.price.mean()) / frame.price.std(ddof=0))
    within = (frame.z - frame.groupby("shop").z.transform("mean")).pow(2).sum() / (600 - 40)
    whole, own = (frame.groupby(keys).z for keys in ("shop", ["shop", "fold"]))
    count, total = (whole.transform(kind) - own.transform(kind) for kind in ("count", "sum"))
    prior = max(within / (1 - within), 0.1)
    assert_allclose(inputs[:, 5:7], np.c_[np.log1p(count) / 4, total / (count + prior)], atol=1e-4)
    rows = pd.DataFrame({"shop": [frame.shop[0], "never seen"], "x": 0})
    known, unseen = samples(transform_inputs(preparation.recipe, preparation.fitted, rows)).inputs[:, :7]
    same = frame.z[frame.shop == frame.shop[0]]
    assert known[6] == pytest.approx(same.sum() / (len(same) + prior), abs=1e-4) and not unseen.any()


@pytest.mark.parametrize("classes", [2, 12])
def test_sparse_rows_have_the_same_features(classes):
    frame = shops(500, 30)
    frame["price"] = pd.qcut(frame.price, classes, labels=False).map("c{}".format)
    changes = {"members": 1, "input.max_one_hot": 7}
    dense = prepared(frame, changes=changes)
    sparse = prepared(frame, changes=changes | {"layers.0": {"type": "sparse", "units": 4}})
    assert len(dense.fitted.inputs.columns[0].statistics) == {2: 2, 12: 9}[classes]
    assert_allclose(to_dense(samples(sparse.training).inputs), samples(dense.training).inputs)


def test_a_thousand_values_are_learnt_by_the_dense_recipe_and_exported(tmp_path):
    training, test = shops(6000), shops(1000, seed=1)
    model = ranvier.train(None, training, "price", changes={"members": 2})
    assert training.shop.nunique() > 1000 and model.recipe.input.features < 200
    assert model.evaluate(test)["r2"] > 0.7
    for data in (None, test.assign(shop=" " + test.shop.str.upper())):
        assert model.export(tmp_path / "m.onnx", "onnx", data=data).max_difference < 1e-4


def test_groups_stay_whole(tmp_path):
    frame = shops(1000, 50).assign(price=lambda each: each.shop.str[5:].astype(float))
    for valid in (None, 0.3):
        changes = {"input.roles.shop": "group"}
        preparation = prepared(frame, changes=changes, valid=valid)
        sides = preparation.folds.values() or [preparation.training, preparation.valid]
        prices = [set(samples(each).targets[:, 0]) for each in sides]
        assert len(prices) > 1 and sum(map(len, prices)) == len(set().union(*prices))
    frame.to_parquet(path := tmp_path / "shops.parquet")
    model = ranvier.train(None, path, "price", group="shop", out=tmp_path / "run", changes={"epochs": 1})
    assert model.roles == {"shop": "group", "x": "number", "price": "target"}
    assert (
        len(ranvier.train(None, path, out=tmp_path / "run", resume=True, changes={"epochs": 2}).history) == 2
    )
    with pytest.raises(ranvier.InputError, match="only one group"):
        ranvier.train(None, frame, "price", group=np.zeros(1000))


def test_rare_values_do_not_give_away_the_targets_that_are_held_out():
    ratios = []
    for seed in range(3):
        frame = shops(3300, 100, seed)
        frame["price"] += np.random.default_rng(seed + 9).normal(size=3300)
        model = ranvier.train(None, frame[:300], "price", changes={"patience": None, "epochs": 60})
        ratios.append(model.history[-1].valid_loss / model.evaluate(frame[300:])["loss"])
    assert np.mean(ratios) > 0.9


def test_a_column_that_is_constant_in_each_group_has_its_importance():
    site, x = np.repeat(np.arange(10), 40), np.random.default_rng(0).normal(size=400)
    rows = {"height": site * 10.0, "x": x, "price": site + x}
    assert list(ranvier.train(None, rows, "price", group=site).importance()) == ["height", "x"]


def test_rows_without_a_group_are_dealt_one_by_one():
    frame = shops(600, 50).assign(site=["north", *[None] * 599])
    assert {each.rows for each in prepared(frame, changes={"input.roles.site": "group"}).folds.values()} == {
        60
    }
