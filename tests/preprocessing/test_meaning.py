"""The same data means the same in every container, and values that differ stay apart."""

import datetime
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pyarrow import feather, parquet

from ranvier.data.preprocessor import HashedColumn
from ranvier.errors import InputError
from ranvier.plan.samples import SparseRows
from ranvier.preprocessing.columns.hashing import hash_categories
from ranvier.preprocessing.columns.numbers import read_number, read_numbers
from ranvier.preprocessing.transform import transform_examples, transform_inputs
from tests.platforms import UNDER_WINE, needs_polars
from tests.tables import as_text, kinds, prepared, samples, saved, workbook

ALL_ROWS = {"valid_fraction": 0}
ROWS = 40
START = datetime.datetime(2020, 1, 1)
# What a column's cells are made of, from a whole number.
KINDS = {
    "whole": lambda n: n - 500,
    "fraction": lambda n: n / 64 - 3.3,
    "tiny": lambda n: n * 1e-9,
    "flag": lambda n: n % 2 == 0,
    "word": lambda n: ["red", "Grün", "a, b", 'say "x"'][n % 4],
    "code": lambda n: f"{n % 5:05}",
    "shop_id": lambda n: 20_000_001 + n % 6,
    "day": lambda n: (START + datetime.timedelta(n)).date(),
    "time": lambda n: START + datetime.timedelta(n, 61 * n),
    "text": lambda n: f"the {n} cats of Zürich",
}


def features(preparation, data):
    rows = samples(transform_inputs(preparation.recipe, preparation.fitted, data)).inputs
    return np.concatenate([rows.starts, rows.indices, rows.values]) if isinstance(rows, SparseRows) else rows


def containers(table, folder):
    rows = [dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)]
    arrow, frame = pa.table(table), pd.DataFrame(table)
    parquet.write_table(arrow, folder / "arrow.parquet")
    feather.write_feather(arrow, folder / "arrow.feather")
    frame.set_axis(np.arange(len(frame))[::-1] ** 2).to_parquet(folder / "pandas.parquet")
    frame.to_csv(folder / "pandas.csv", index=False)
    saved(folder / "rows.csv", as_text(rows))
    saved(folder / "rows.jsonl", "".join(json.dumps(row, default=str) + "\n" for row in rows))
    saved(folder / "rows.xlsx", workbook(Sheet=[list(table), *(list(row.values()) for row in rows)]))
    frames = [
        frame,
        frame.convert_dtypes(),
        frame.convert_dtypes(dtype_backend="pyarrow"),
        frame.astype(object),
    ]
    if not UNDER_WINE:  # where Polars does not load
        frames.append(pl.from_arrow(arrow))
        frames[-1].write_csv(folder / "polars.tsv", separator="\t")
    return [table, rows, arrow, *frames, *sorted(folder.iterdir())]


@settings(max_examples=15)
@given(st.sets(st.sampled_from(list(KINDS)), min_size=2, max_size=5), st.integers(0, 999), st.booleans())
def test_every_container_gives_the_same_features(tmp_path_factory, names, seed, has_gaps):
    random = np.random.default_rng(seed)
    table = {name: [KINDS[name](int(n)) for n in random.integers(1000, size=ROWS)] for name in sorted(names)}
    for cells in table.values() if has_gaps else ():
        cells[random.integers(1, ROWS)] = None
    table["price"] = (random.integers(1000, size=ROWS) / 16).tolist()
    reference = prepared(table)
    expected = features(reference, table)
    for data in containers(table, tmp_path_factory.mktemp("all")):
        assert_allclose(features(reference, data), expected, atol=1e-6, err_msg=str(data))
        assert_allclose(features(prepared(data), table), expected, atol=1e-6, err_msg=str(data))
    few = {name: cells[:2] for name, cells in table.items()}
    for data in containers(few, tmp_path_factory.mktemp("few")):
        assert_allclose(features(reference, data), features(reference, few), atol=1e-6, err_msg=str(data))


numerals = st.text("0123456789.,-+eE $%(_)", max_size=7) | st.floats().map(repr) | st.integers().map(str)
numerals |= st.builds("{:.{}f}".format, st.floats(-1e9, 1e9), st.integers(0, 12))


@given(st.lists(numerals, min_size=1, max_size=9), st.sampled_from([".", ",", None]))
def test_numbers_in_bulk_are_those_of_single_cells(cells, decimal):
    assert_array_equal(read_numbers(pa.array(cells), decimal), [read_number(cell, decimal) for cell in cells])


@given(
    st.lists(st.text("aAN 0.1-é\u00a0İ", max_size=5) | st.none(), min_size=1, max_size=9),
    st.booleans(),
    st.booleans(),
)
def test_hashes_in_bulk_are_those_of_single_cells(cells, fold_case, trims_zeros):
    column = HashedColumn(name="x", buckets=9, hash="fnv", fold_case=fold_case, trims_zeros=trims_zeros)
    assert_array_equal(
        hash_categories(pa.array(cells, pa.string()), column, {"a1"}), hash_categories(cells, column, {"a1"})
    )


def fit(values, copies=10, **changes):
    table = {"x": list(values) * copies, "price": np.arange(len(values) * copies) / 3}
    return prepared(table, changes=ALL_ROWS | {f"input.{key}": value for key, value in changes.items()})


@pytest.mark.parametrize(
    "values",
    [
        ["None", "NA", "-", ""],
        ["AA", "Aa", "aa"],
        ["mW", "MW"],
        ["01234", "1234", "02139"],
    ],
)
@pytest.mark.parametrize("max_categories", [1000, 1])
def test_values_that_differ_stay_apart(values, max_categories):
    preparation = (
        fit(values, max_categories=max_categories, max_hashed=2**20)
        if max_categories > 1
        else fit(values + [f"v{n}" for n in range(300)], 4, max_categories=1)
    )
    assert len({features(preparation, {"x": value}).tobytes() for value in values}) == len(values)


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (["01234", "02139"], [1234, 2139.0]),
        ([True, False], [1, 0]),
        ([0, 1], [False, True]),
        ([0, 1], ["FALSE", "true"]),
        (["a", "NA"], ["A ", None]),
        ([0.5, 1.25], [Decimal("0.50"), np.float32(1.25)]),
    ],
)
def test_another_spelling_of_a_value(trained, given):
    preparation = fit(trained)
    for copies in (1, 20):
        assert_array_equal(
            features(preparation, {"x": given * copies}), features(preparation, {"x": trained * copies})
        )


@needs_polars
def test_a_declared_category_is_one(tmp_path):
    frame = pd.DataFrame(
        {"x": pd.Categorical(np.arange(60) % 30), "price": pd.Categorical(np.arange(60) % 25)}
    )
    frame.to_parquet(tmp_path / "a.parquet")
    in_polars = pl.DataFrame({name: frame[name].astype(str).tolist() for name in frame}).cast(pl.Categorical)
    for data in (frame, pa.table(frame), tmp_path / "a.parquet", in_polars):
        preparation = prepared(data)
        assert (kinds(preparation), len(preparation.fitted.target.labels)) == ({"x": "category"}, 25)
    assert kinds(prepared(frame, changes={"input.roles.x": "number"})) == {"x": "number"}


def labels_of(values, **changes):
    changes = {f"input.{key}": value for key, value in changes.items()}
    return prepared({"x": np.arange(len(values) * 9) / 3, "y": values * 9}, "y", changes).fitted.target.labels


def test_classes_that_differ_stay_apart():
    assert labels_of(["AA", "Aa", "aa", "BB"]) == ("AA", "Aa", "BB", "aa")
    assert labels_of(["01", "1", "02"]) == ("01", "02", "1")
    assert labels_of(["EU", "NA", "APAC"]) == ("APAC", "EU", "NA")
    assert labels_of(["yes", "no", "NA"]) == ("no", "yes")
    assert labels_of(["yes", "no", "NA"], missing=[]) == ("NA", "no", "yes")
    with pytest.raises(InputError, match=r"'Polish' and 'polish'.*input\.match_case"):
        labels_of(["Polish", "polish", "wax"])
    assert labels_of(["Polish", "polish", "wax"], match_case=False) == ("Polish", "wax")
    assert labels_of(["Polish", "polish", "wax"], match_case=True) == ("Polish", "polish", "wax")


def test_lists_are_not_turned_into_words():
    with pytest.raises(InputError, match="holds lists of numbers"):
        prepared({"x": np.arange(30.0)}, [[0, 1, 0], [1, 0, 0], [0, 1, 1]] * 10)
    with pytest.raises(InputError, match="lists of numbers"):
        prepared({"x": list(np.random.default_rng(0).random((30, 4))), "price": range(30)})


def test_a_target_never_replaces_a_feature():
    frame = pd.DataFrame({"target": np.arange(30.0), "x": np.arange(30.0) % 7})
    assert list(kinds(prepared(frame, frame.x.to_numpy() * 2))) == ["target", "x"]
    assert list(kinds(prepared(frame, frame.x))) == ["target"]
    with pytest.raises(InputError, match="a column with different values has the same name"):
        prepared(frame, frame.x > 3)
    with pytest.raises(InputError, match="in a different order"):
        prepared(frame[["target"]], frame.x[::-1])


def test_one_column_cannot_stand_for_two():
    preparation = prepared({"a": np.arange(30) / 3, "A": np.arange(30) % 7, "price": range(30)})
    with pytest.raises(InputError, match="matches two of the model's columns"):
        features(preparation, {"a": 1})


DAYS = [f"{day}/01/2024" for day in range(10, 30)]


@pytest.mark.parametrize(
    ("trained", "changes", "given", "same"),
    [
        (DAYS, {"day_first": True}, ["01/12/2024", "02/13/2024", "02/14/2024", "02/15/2024"], None),
        (DAYS, {}, ["01/12/2024", "02/13/2024"], None),
        (DAYS, {}, ["01/12/2024"], ["2024-12-01"]),
        (
            DAYS,
            {},
            ["01/12/24", "01/13/24", "01/14/24", "01/15/24"],
            [f"2024-01-{day}" for day in range(12, 16)],
        ),
        (DAYS, {"day_first": True}, ["1.12.2024"], ["2024-12-01"]),
        (
            [f"15/06/{year % 100:02}" for year in range(1940, 2005)],
            {},
            ["15/06/50", "15/06/03"],
            ["1950-06-15", "2003-06-15"],
        ),
        ([f"15/06/{year}" for year in range(25, 56)], {}, ["15/06/2050"], None),
        ([f"{year}-06-15" for year in range(1930, 1990)], {}, ["15 Jun 40"], ["1940-06-15"]),
        ([f"{year}-06-15" for year in range(1880, 2020)], {}, ["15 Jun 05"], None),
        (["1,5", "2,25", "7"], {"decimal": ","}, ["1.5", "2.5", "3.5", "4.5"], None),
        (["1,5", "2,25", "7"], {}, ["1.875"], [1875]),
        ([1, 2, 7], {}, ["1,875"], None),
    ],
)
def test_a_notation_is_never_guessed_against_what_is_known(trained, changes, given, same):
    preparation = fit(trained, 2, **changes)
    if same:
        assert_array_equal(features(preparation, {"x": given}), features(preparation, {"x": same}))
    else:
        with pytest.raises(InputError):
            features(preparation, {"x": given})


def test_hashed_codes_match_with_and_without_their_zeros():
    preparation = fit([f"{code:05}" for code in range(0, 30_000, 100)], 2, max_categories=10)
    assert kinds(preparation) == {"x": "hashed"}
    written = features(preparation, {"x": ["01200", "00000"] * 20})
    assert_array_equal(features(preparation, {"x": [1200, 0] * 20}), written)


@pytest.mark.parametrize("odd", [" 01234", "12345.0"])
def test_one_odd_cell_does_not_turn_codes_into_numbers(odd):
    assert kinds(fit([odd, *(f"{code:05}" for code in range(0, 30_000, 1000))])) == {"x": "category"}


@pytest.mark.parametrize("spelling", ["€{}", " {}", "-{}"])
def test_a_point_among_hundreds_needs_a_setting(spelling):
    with pytest.raises(InputError, match=r"input\.decimal"):
        fit([spelling.format(number) for number in ("400", "1.875", "950")])


@pytest.mark.parametrize(
    ("trained", "given"), [("x;price\n{},5;{}\n", "n,x\n1,1.875\n"), ("x,price\n{}.5,{}\n", "n;x\n1;1,875\n")]
)
def test_a_decimal_mark_is_not_carried_to_a_file_with_the_other_separator(trained, given, tmp_path):
    header, row = trained.splitlines(keepends=True)
    preparation = prepared(saved(tmp_path / "a.csv", header + "".join(row.format(n, n) for n in range(30))))
    with pytest.raises(InputError, match=r"input\.decimal"):
        features(preparation, saved(tmp_path / "b.csv", given))


def test_whole_classes_with_a_decimal_comma(tmp_path):
    text = "x;y\n" + "".join(f"{n},5;{n % 2},0\n" for n in range(30))
    preparation = prepared(saved(tmp_path / "a.csv", text), "y", ALL_ROWS)
    assert preparation.fitted.target.labels == (0, 1)
    assert_array_equal(samples(preparation.training).targets[:, 0], np.arange(30) % 2)


@pytest.mark.parametrize("rows", [1, 40])
def test_another_currency_than_in_training(rows):
    with pytest.raises(InputError, match=r"'¥5' is not in \$"):
        features(fit([f"${n}" for n in range(30)]), {"x": ["¥5"] * rows})


@pytest.mark.parametrize("step", [7, 31])
def test_dates_that_begin_with_a_short_year(step):
    days = [START + datetime.timedelta(step * n) for n in range(100)]
    days = [day.replace(day=1) for day in days] if step > 7 else days
    with pytest.raises(InputError, match="may have the year first"):
        fit([f"{day:%y-%m-%d}" for day in days])
    if step == 7:
        assert kinds(fit([f"{day:%d-%m-%y}" for day in days])) == {"x": "date"}


def test_dicts_that_pandas_made():
    frame = pd.DataFrame({"x": np.arange(30.0), "z": np.arange(30.0) ** 2, "price": np.arange(30) / 7})
    preparation = prepared(frame)
    assert_array_equal(features(preparation, frame.to_dict()), features(preparation, frame))
    with pytest.raises(InputError, match="a different order"):
        features(preparation, {"x": frame.x, "z": frame.z[::-1]})
    valid = transform_examples(preparation.recipe, preparation.fitted, 1, frame[["x", "z"]][:1], [400_000])
    assert samples(valid).targets[0, 0] > 1000
