"""Roles, encodings, held-out rows and shuffling."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ranvier.data.cells import Cells, CellStore
from ranvier.data.external_shuffle import shuffle_on_disk
from ranvier.data.preprocessor import Classes, Standardized
from ranvier.errors import InputError
from ranvier.preprocessing.columns.transform import Transform
from ranvier.preprocessing.transform import transform_inputs
from ranvier.readers.datasets import read_table
from tests.tables import houses, kinds, prepared, samples

ALL_ROWS = {"valid_fraction": 0}
NO_BINS = ALL_ROWS | {"input.bins": 0}


def encoded(preparation, data):
    return samples(transform_inputs(preparation.recipe, preparation.fitted, data)).inputs


def test_guessed_roles():
    table = [
        row | {"note": f"a house of {row['area']} metres", "country": "x", "user": f"u{at % 20}"}
        for at, row in enumerate(houses())
    ]
    assert kinds(prepared(table, changes={"input.max_categories": 10})) == {
        "area": "number",
        "rooms": "number",
        "city": "category",
        "sold": "date",
        "note": "terms",
        "user": "hashed",
    }


def test_given_roles():
    roles = {"rooms": "category", "City": "text", "sold": "ignore", "area": "weight"}
    preparation = prepared(houses(), changes={"input.roles": roles}, valid=houses(10))
    assert kinds(preparation) == {"rooms": "category", "city": "terms"}
    assert_allclose(samples(preparation.training).weights, [row["area"] for row in houses()])


@pytest.mark.parametrize(
    ("values", "role", "expected"),
    [
        (["No", "yes", "no", "no"], None, Classes(labels=("no", "yes"))),
        ([10, 2, 2, 3], None, Classes(labels=(2, 3, 10))),
        ([1, 3, 1, 3], "number", Standardized(mean=2, deviation=1)),
        ([0.5, 1.5, 0.5, 1.5], None, Standardized(mean=1, deviation=0.5)),
    ],
)
def test_the_task(values, role, expected):
    changes = ALL_ROWS | ({"input.roles": {"y": role}} if role else {})
    assert prepared({"x": np.arange(40) / 3, "y": values * 10}, "y", changes).fitted.target == expected


def test_an_outlier_moves_no_scale_and_is_clipped():
    preparation = prepared({"x": [*range(100), 1e12], "price": range(101)}, changes=NO_BINS)
    z = np.array([0, 1, -1, 2e10])
    found = encoded(preparation, {"x": [50, 100, 0, 1e12]})
    assert_allclose(found[:, 0], z / np.sqrt(1 + (z / 3) ** 2), rtol=1e-6)


def test_bins_and_missing_numbers():
    preparation = prepared(
        {"x": [*range(41), None], "price": range(42)}, changes=ALL_ROWS | {"input.bins": 2}
    )
    found = encoded(preparation, {"x": [5, 30, None]})
    assert_allclose(found[:, 1:], [[-0.25, -0.5, 0], [0.5, 0, 0], [0.5, -0.5, 1]])


def test_unseen_and_missing_categories():
    preparation = prepared({"x": ["a", "b", None] * 10, "price": range(30)})
    assert_array_equal(encoded(preparation, {"x": [" B", "c", "NA"]}), [[0, 0, 1], [0, 0, 0], [1, 0, 0]])


def test_accents_match_however_they_are_stored():
    preparation = prepared({"caf\u00e9": ["\u00e9", "b"] * 10, "price": range(20)})
    assert_array_equal(encoded(preparation, {"cafe\u0301": ["e\u0301"]}), [[0, 1]])


def test_the_share_of_unseen_values_is_told(caplog):
    preparation = prepared({"x": ["yes", "no"] * 10, "price": range(20)})
    encoded(preparation, {"x": ["no", "Yes"]})
    assert not caplog.text
    encoded(preparation, {"x": ["no", "maybe"]})
    assert "column 'x': 1 of 2 rows (50%)" in caplog.text and "'maybe'" in caplog.text


@pytest.mark.parametrize("code", ["{}_{}", "{} {}", "{}' {}"])
def test_codes_of_digits_are_no_numbers(code):
    table = {"x": [code.format(row % 3, row % 2) for row in range(30)], "price": range(30)}
    assert kinds(prepared(table)) == {"x": "category"}


def test_dates_have_the_cycles_that_they_span():
    days = np.datetime64("2024-01-01") + np.arange(60)
    preparation = prepared({"day": days, "price": range(60)}, changes=NO_BINS)
    assert preparation.fitted.inputs.columns[0].periods == (7,)
    first, next_day, next_week = encoded(preparation, {"day": ["2024-03-04", "2024-03-05", "11.03.2024"]})
    assert_allclose(next_week[1:], first[1:], atol=1e-6)
    assert next_week[0] > next_day[0] > first[0]
    assert np.abs(next_day[1:] - first[1:]).max() > 0.1


def test_rows_without_a_target_are_left_out(caplog):
    preparation = prepared({"x": range(30), "price": [None] * 4 + list(np.arange(26) / 3)})
    assert preparation.training.rows == 26
    assert "leaving out 4 row(s)" in caplog.text


@pytest.mark.parametrize("last", [False, True])
def test_held_out_rows(last):
    preparation = prepared({"x": range(200), "price": range(200)}, changes={"valid_last": last}, valid=0.1)
    scale = preparation.fitted.target
    training, valid = (
        np.rint(samples(source).targets[:, 0] * scale.deviation + scale.mean)
        for source in (preparation.training, preparation.valid)
    )
    assert sorted([*training, *valid]) == list(range(200))
    assert len(valid) == 20 and set(valid // 50) == ({3} if last else {0, 1, 2, 3})
    assert (valid.min() == 180) == last


def test_a_large_table_is_shuffled_across_the_whole_file():
    rows, store = np.arange(20_000), CellStore()
    store.append(Cells(np.column_stack([rows, rows % 3]).astype(float), {1: np.int32(rows.repeat(rows % 3))}))
    cells = Cells.join(list(shuffle_on_disk(store.drain(), store.size, 2**15, key=0)))
    order = cells.values[:, 0].astype(int)
    assert_array_equal(np.sort(order), rows)
    assert_array_equal(cells.words[1], order.repeat(order % 3))
    assert abs(np.corrcoef(order, rows)[0, 1]) < 0.03
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.03


def test_a_table_past_the_buffer_is_mixed_before_it_is_streamed():
    rows = np.arange(150_000)
    source = prepared({"x": rows, "price": rows}, changes={"shuffle_buffer_mb": 1} | NO_BINS).training
    assert np.ptp(source.read(0, 100).targets) > 3


def test_a_hashed_column_needs_a_sparse_layer():
    layers = [{"type": "dense"}]
    with pytest.raises(InputError, match="'city' is hashed"):
        prepared(houses(), changes={"input.max_categories": 2, "layers": layers})


def test_durations_are_seconds_in_any_unit():
    hours = np.arange(21).astype("m8[h]")
    for cells in (hours, hours.astype("m8[ns]"), list(hours), hours.tolist(), list(pd.Series(hours))):
        assert (
            prepared({"x": cells, "price": range(21)}, changes=ALL_ROWS).fitted.inputs.columns[0].center
            == 36_000
        )


@pytest.mark.parametrize(
    ("zone", "hours"), [("", 0), (" UTC", 0), (" PST", -8), (" Europe/Amsterdam", 1), ("+0530", 5.5)]
)
def test_a_time_is_taken_to_utc(zone, hours):
    cells = [f"1970-01-{day:02} 12:00:00{zone}" for day in range(1, 22)]
    (column,) = prepared({"x": cells, "price": range(21)}, changes=ALL_ROWS).fitted.inputs.columns
    assert column.center == pytest.approx(10.5 - hours / 24)


def test_a_target_by_number_or_as_a_frame():
    frame = pd.DataFrame(houses())
    expected = prepared(frame, "city").fitted.target
    assert prepared(frame, 4).fitted.target == prepared(frame, np.int64(4)).fitted.target == expected
    assert prepared(frame.drop(columns="city"), frame[["city"]]).fitted.target == expected


def test_a_series_can_be_the_only_column():
    frame = pd.DataFrame(houses())[["city", "price"]]
    assert_array_equal(encoded(prepared(frame), frame.city), encoded(prepared(frame), frame))


def test_a_frame_that_gives_no_columns():
    with pytest.raises(InputError, match="the data frame cannot be read"):
        prepared(SimpleNamespace(columns=["price"]))


def test_columns_stay_in_step_when_threads_read_them(monkeypatch):
    monkeypatch.setattr("ranvier.readers.table._MOST_BYTES_IN_MEMORY", 0)
    rows = np.arange(190_000)
    words = np.array(["a", "b c", "d e f"])[rows % 3]
    table = {"x": rows, "kind": rows % 7, "text": words, "price": rows % 5}
    settings = {"input.roles": {"kind": "category", "text": "text"}}
    preparation = prepared({name: cells[:105] for name, cells in table.items()}, changes=settings)
    cells = read_table(table, preparation.recipe.input)
    found = Cells.join(list(Transform(cells, preparation.recipe.input, preparation.fitted, labelled=True)))
    assert_array_equal(found.values.T, [rows, rows % 7, 3 * (rows % 3) + 3, rows % 5])
    assert (found.words[2][: 18 * 63_333].reshape(-1, 18) == found.words[2][:18]).all()
