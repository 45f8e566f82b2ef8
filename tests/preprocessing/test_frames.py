"""Data frames that a dense recipe reads."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import ranvier
from tests.platforms import needs_polars

X = np.random.default_rng(0).normal(size=(200, 3))
COLUMNS = dict(zip("abc", X.T, strict=True))
FRAME, SHORT = pd.DataFrame(COLUMNS), {"epochs": 1}


@pytest.fixture(
    params=["pandas.DataFrame", pytest.param("polars.DataFrame", marks=needs_polars), "pyarrow.table"]
)
def make_frame(request):
    module, name = request.param.split(".")
    return getattr(pytest.importorskip(module), name)


def test_columns_are_matched_by_name(make_frame, tmp_path):
    other = make_frame({"id": ["x"] * 200, **dict(reversed(COLUMNS.items()))})
    y = X[:, 0]
    trained = ranvier.train("regressor", make_frame(COLUMNS), y, valid=other, valid_target=y, out=tmp_path)
    model = ranvier.load(tmp_path)
    assert_array_equal(model.predict(other), model.predict(X))
    assert model.evaluate(other, y) == model.evaluate(X, y)
    assert trained.history[-1].valid_loss == pytest.approx(model.evaluate(X, y)["loss"], rel=1e-4)
    with pytest.raises(ranvier.InputError, match=r"lacks 1 of the columns.*'c'"):
        model.predict(make_frame({"a": y, "b": y, "d": y}))


def test_a_frame_without_names_is_read_by_position():
    named, unnamed = (
        ranvier.train("regressor", each, X[:, 0], changes=SHORT) for each in (FRAME, pd.DataFrame(X))
    )
    assert_array_equal(named.predict(pd.DataFrame(X)), named.predict(X))
    assert_array_equal(unnamed.predict(FRAME), named.predict(X))
    assert_array_equal(unnamed.predict(pd.DataFrame(X)[[2, 1, 0]]), named.predict(X))


def test_names_that_repeat_must_keep_their_order():
    model = ranvier.train("regressor", FRAME.set_axis(list("aab"), axis=1), X[:, 0], changes=SHORT)
    with pytest.raises(ranvier.InputError, match="with the same name"):
        model.predict(FRAME.set_axis(list("aba"), axis=1))


def test_a_target_whose_index_is_in_another_order_is_refused():
    shuffled = FRAME.a.sample(frac=1, random_state=0)
    with pytest.raises(
        ranvier.InputError, match="target's index has the rows of the data frame in a different order"
    ):
        ranvier.train("regressor", FRAME, shuffled)
    model = ranvier.train("regressor", FRAME, FRAME.a, changes=SHORT)
    assert model.evaluate(FRAME[100:], FRAME.a[100:].reset_index(drop=True))["samples"] == 100
