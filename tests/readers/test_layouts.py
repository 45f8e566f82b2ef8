"""Headers, titles, quotes and totals that are easy to mistake for something else."""

import pytest

from ranvier.errors import InputError
from ranvier.preprocessing.transform import transform_inputs
from ranvier.readers.datasets import read_table
from ranvier.recipe import TableInput
from tests.tables import as_text, prepared, saved, workbook


@pytest.fixture
def read(tmp_path):
    return lambda text, **settings: read_table(saved(tmp_path / "table", text), TableInput(**settings))


def lines(row, count=30):
    return [row.format(n=n, kind=["ham", "spam"][n % 2]) + "\n" for n in range(count)]


def test_stray_quotes_are_refused_though_other_cells_need_quotes(read):
    rows = lines("{n},a word,{kind}")
    rows[2], rows[10], rows[14] = '2,"a, b",ham\n', '10,"open,ham\n', '14,six inches",ham\n'
    with pytest.raises(InputError, match="line 12: a quoted cell contains lines"):
        read("n,text,kind\n" + "".join(rows))


def test_a_cell_of_two_lines_whose_commas_lie_elsewhere_is_one(read):
    rows = [*lines("{n},a word,{kind}"), '30,"one, two, three\nfour",ham\n']
    assert read("n,text,kind\n" + "".join(rows)).rows == 31


def test_stray_quotes_in_a_lone_column(read):
    text = 'text\n"open\nmiddle\nsix inches"\n' + "".join(lines("text {n}"))
    with pytest.raises(InputError, match=r"input\.quoted"):
        read(text, target="text")
    assert read(text, target="text", quoted=False).rows == 33


def test_empty_columns_on_the_right_make_no_titles(read):
    table = read("kind,text,,,\n" + "".join(lines("{kind},the text {n},,,")))
    assert (table.names[:2], table.rows) == (("kind", "text"), 30)


def test_a_name_that_is_also_a_value_needs_a_setting(read):
    rows = "".join(lines("the text {n},{kind}"))
    with pytest.raises(InputError, match=r"input\.header"):
        read("message,spam\n" + rows)
    assert read(rows).rows == 30


def test_a_title_may_be_the_targets_name(read):
    table = read("Price,,\narea,rooms,price\n" + "".join(lines("{n},2,{n}.5")), target="price")
    assert (table.names, table.rows) == (("area", "rooms", "price"), 30)


def test_a_first_row_of_missing_words_holds_no_units(read):
    assert read("a,b\nunknown,unknown\n" + "".join(lines("{n},{n}.5")), missing=("Unknown",)).rows == 31


def test_rows_that_a_setting_or_their_emptiness_leaves_out_are_told(read, caplog):
    assert read("".join(lines("{n},{n}.5")), skip_rows=2, header=False).rows == 28
    assert "skip_rows leaves out 2 row(s)" in caplog.text
    for content in "a,b\n,\n1,2\n3,4\n", workbook(Sheet=[["a", "b"], [], [1, 2], [3, 4]]):
        caplog.clear()
        assert read(content).rows == 2
        assert "1 empty row(s); the first is line 2" in caplog.text


@pytest.mark.parametrize("row", ["__label__{kind} text {n}", "text {n} __label__{kind}"])
def test_labelled_lines_that_end_in_several_ways(read, row):
    ends = ["\n", "\r", "\r\n"]
    table = read("".join(line[:-1] + ends[n % 3] for n, line in enumerate(lines(row))))
    assert table.read_texts(0, range(table.rows)) == ["ham", "spam"] * 15


def test_what_a_model_of_lines_takes_for_a_table(tmp_path):
    model = prepared(saved(tmp_path / "a.txt", "".join(lines("__label__{kind} the text {n}"))), None)
    texts = saved(tmp_path / "b.txt", "call, text, or write\none text\nanother text\n")
    assert transform_inputs(model.recipe, model.fitted, texts).rows == 3
    with pytest.raises(InputError, match="give the name `text` to the column"):
        transform_inputs(model.recipe, model.fitted, saved(texts, "id,review\na1,one text\na2,another\n"))


def test_a_formula_with_no_saved_value(read):
    with pytest.raises(InputError, match="cell B3 has a formula"):
        read(workbook(Sheet=[["a", "b"], [1, 2], [3, "=A3*2"], [5, 6]]))


def test_a_sheet_that_is_named_by_a_year(read):
    assert read(workbook(Notes=[["x"]], **{"2024": [["a", "b"], [1, 2], [3, 4]]}), sheet=2024).rows == 2


SHOPS = [{"shop": f"s{n % 4}", "rate": n % 3 + 0.5, "stars": n % 5, "price": 100.5 + n} for n in range(30)]


@pytest.mark.parametrize(
    ("last", "footer"),
    [
        ({"shop": "All", "rate": 1.5, "stars": 2, "price": 3450}, ""),
        ({"shop": "Total", "rate": 1.5, "stars": 2, "price": 3450}, "Source: the shops,,,\n"),
        ({"shop": "Average", "rate": 1.5, "stars": 2, "price": 115}, ""),
    ],
)
def test_totals_beside_averages_or_above_a_note(last, footer, tmp_path):
    with pytest.raises(InputError, match="row 31 is a row of totals"):
        prepared(saved(tmp_path / "a.csv", as_text([*SHOPS, last]) + footer))


@pytest.mark.parametrize("name", ["Total", "Average"])
def test_a_last_sample_may_be_named_like_a_total(name):
    assert prepared([*SHOPS, SHOPS[0] | {"shop": name}], changes={"valid_fraction": 0}).training.rows == 31
