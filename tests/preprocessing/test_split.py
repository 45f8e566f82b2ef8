"""Validation is honest: copies stay together, and nothing is fitted to the rows that are held out."""

import numpy as np
import pandas as pd
import pytest

from ranvier.plan.samples import select_rows
from tests import tables
from tests.tables import houses, kinds, samples


@pytest.fixture(params=[1, 6])
def prepared(request):
    """A lone network holds out a share, and an ensemble's members each hold out a fold."""

    def with_members(data, target="price", changes=None):
        return tables.prepared(data, target, {"members": request.param, **(changes or {})})

    return with_members


def sides(preparation):
    """What the first member trains on, and what it holds out."""
    training = samples(preparation.training)
    if not preparation.folds:
        return training, samples(preparation.valid)
    return select_rows(training, np.flatnonzero(training.inputs[:, -1])), samples(preparation.folds[0])


def prices(preparation):
    scale = preparation.fitted.target
    return [
        set(np.rint(each.targets[:, 0] * scale.deviation + scale.mean).tolist())
        for each in sides(preparation)
    ]


@pytest.mark.parametrize("copies", [3, 8])
def test_copies_hold_out_the_same_rows_and_change_no_role(prepared, copies):
    table = [
        row | {"price": at, "note": f"a house of {row['area']} metres"} for at, row in enumerate(houses(200))
    ]
    once, several = prepared(table), prepared(table * copies)
    assert kinds(several) == kinds(once)
    assert prices(several) == prices(once)


def test_rows_are_equal_whatever_their_ids_and_spellings(prepared):
    frame = pd.DataFrame({"x": np.arange(100) / 4, "city": ["Lyon", "Nice"] * 50, "price": np.arange(100)})
    other = frame.assign(x=frame.x.map("{:.4f}".format), city=frame.city.str.upper())
    training, valid = prices(prepared(pd.concat([frame, other]).assign(id=np.arange(200))))
    assert len(valid) == 10 and not training & valid


def test_natural_repeats_are_on_both_sides(prepared):
    stores = np.random.default_rng(0).integers(100, size=3000)
    training, valid = prices(prepared({"store": [f"s{store}" for store in stores], "price": stores}))
    assert len(training) == 100 and len(valid) > 80


def test_nothing_is_fitted_to_held_out_rows(prepared):
    def fitted(last):
        table = {"x": [*range(90), *[last] * 10], "kind": ["a", "b"] * 45 + [f"k{last}"] * 10}
        return prepared(table | {"price": [*range(90), *[last] * 10]}, changes={"valid_last": True}).fitted

    assert fitted(5) == fitted(70)
    assert fitted(5).inputs.columns[1].values == ("a", "b")


@pytest.mark.parametrize("repeats", [[1] * 500 + [25] * 20, [12] * 40])
def test_oversampled_rows_stay_together(prepared, repeats):
    rows = np.repeat(np.arange(len(repeats)), repeats)
    inputs = np.random.default_rng(0).normal(size=(len(repeats), 3))[rows]
    training, valid = prices(prepared(pd.DataFrame(inputs).add_prefix("x").assign(price=rows)))
    assert valid and not training & valid


def test_votes_on_one_input_stay_together(prepared):
    random = np.random.default_rng(0)
    preparation = prepared(
        {"x": random.normal(size=100).repeat(12), "y": random.choice(["a", "b"], 1200)}, "y"
    )
    training, valid = (set(each.inputs[:, 0]) for each in sides(preparation))
    assert len(valid) == 10 and not training & valid
