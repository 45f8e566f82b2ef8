"""A table as people save it gives the clean file's samples, or a message that names the cause."""

import bz2
import csv
import gzip
import json
import lzma

import duckdb
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pyarrow import parquet

from ranvier.errors import InputError
from ranvier.readers.datasets import read_table
from ranvier.recipe import TableInput
from tests.tables import as_text, houses, kinds, prepared, respelt, samples, saved, workbook, zipped

TABLE = houses()
CLEAN = as_text(TABLE)
HEADER, BODY = CLEAN.split("\n", 1)


def with_comma(number):
    return str(number).replace(".", ",")


def with_cell(row, **cells):
    return as_text([*TABLE[:row], TABLE[row] | cells, *TABLE[row + 1 :]])


SAME = {
    "semicolons": as_text(TABLE, delimiter=";"),
    "tabs": as_text(TABLE, delimiter="\t"),
    "all quoted": as_text(TABLE, quoting=csv.QUOTE_ALL),
    "windows": "\ufeff" + as_text(TABLE, lineterminator="\r\n"),
    "title": "Houses sold\n\n" + CLEAN,
    "padded title": "Houses sold,,,,,\n,,,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\nh7,", "\n\n,,,,,\nh7,") + ",,,,,\n\n",
    "wrapped title": '"Houses\nsold",,,,,\n' + CLEAN,
    "wrapped name": CLEAN.replace("rooms", '"rooms\nin all"'),
    "wrapped first name": "\ufeff" + CLEAN.replace("id", '"house\nnumber"', 1),
    "long cell": CLEAN.replace("h7,", "h" * 140_000 + ","),
    "capitals": CLEAN.upper(),
    "spaces": CLEAN.replace(",", ", "),
    "gzip": gzip.compress(CLEAN.encode()),
    "bz2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": zipped({"houses.csv": CLEAN, "__MACOSX/._houses.csv": "x"}),
    "json lines": "".join(json.dumps(row, default=str) + "\n" for row in TABLE),
    "xlsx": workbook(
        Houses=[["Houses sold"], [], list(TABLE[0]), *(list(row.values()) for row in TABLE)], Notes=[["x"]]
    ),
    "a line of spaces": CLEAN.replace("\nh7,", "\n \t \nh7,"),
    "mixed line endings": CLEAN.replace("\nh7,", "\r\nh7,").replace("\nh9,", "\rh9,"),
    "a repeated header": CLEAN.replace("\nh7,", f"\n\ufeff{HEADER}\nh7,"),
    "spaces around quotes": as_text(TABLE, quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "decimal commas": as_text(respelt(TABLE, area=with_comma, price=with_comma), delimiter=";"),
    "quoted decimal commas": as_text(respelt(TABLE, area=with_comma, price=with_comma)),
    "money": as_text(respelt(TABLE, price="${:,.2f}".format)),
    "grouped by gaps": as_text(respelt(TABLE, price=lambda price: f"{price:_} ₹".replace("_", "\u2019"))),
    "midnight as 12 AM": as_text(respelt(TABLE, sold="{} 12:00:00 AM".format)),
    "words for missing": as_text(respelt(TABLE, rooms=lambda rooms: rooms or "N/A")),
    "day first": as_text(respelt(TABLE, sold="{:%d/%m/%Y}".format)),
    "month first": as_text(respelt(TABLE, sold="{:%m/%d/%y}".format)),
    "month's name": as_text(respelt(TABLE, sold="{:%d %b %Y}".format)),
    "all at once": "\ufeffHouses;;;;;\r\n\r\n" + as_text(TABLE, delimiter=";", lineterminator="\r\n").upper(),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return samples(prepared(saved(tmp_path_factory.mktemp("clean") / "houses.csv", CLEAN)).training)


def assert_same(preparation, clean):
    found = samples(preparation.training)
    assert_allclose(found.inputs, clean.inputs, atol=1e-6)
    assert_allclose(found.targets, clean.targets, atol=1e-6)


@pytest.mark.parametrize("name", SAME)
def test_same_as_the_clean_file(name, clean, tmp_path):
    assert_same(prepared(saved(tmp_path / "houses.csv", SAME[name])), clean)


@pytest.mark.parametrize("target", [None, "6", "column6"])
def test_no_header(target, clean, tmp_path):
    assert_same(prepared(saved(tmp_path / "houses.csv", BODY), target), clean)


@pytest.mark.parametrize("text", [CLEAN, BODY])
def test_a_cell_that_holds_the_targets_number_is_no_header(text, tmp_path):
    path = saved(tmp_path / "houses.csv", text)
    for number, name in enumerate(HEADER.split(",")[1:3], 2):
        preparation = prepared(path, str(number), valid=path)
        assert preparation.recipe.input.target == (name if text == CLEAN else f"column{number}")


@pytest.mark.parametrize("first", ["a,,\n", "0,1,5\n"])
def test_a_first_row_of_data_is_kept(first, tmp_path):
    path = saved(tmp_path / "rows.csv", first + "b,1,2\nc,3,4\n" * 5)
    table = read_table(path, TableInput())
    assert table.rows == 11


def test_columns_that_pandas_numbered(tmp_path):
    text = ",0,1,2\n" + "".join(f"{row},{row % 7},{row % 5},{row}.5\n" for row in range(30))
    assert kinds(prepared(saved(tmp_path / "frame.csv", text), "2")) == {"0": "number", "1": "number"}


def test_two_columns_that_pandas_numbered(tmp_path):
    rows = [f"{row % 7}.25,{row}.5\n" for row in range(30)]
    indexed = saved(
        tmp_path / "indexed.csv", ",0,1\n" + "".join(f"{at},{row}" for at, row in enumerate(rows))
    )
    assert kinds(prepared(indexed, "1")) == {"0": "number"}
    bare = saved(tmp_path / "bare.csv", "0,1\n" + "".join(rows))
    with pytest.raises(InputError, match="may be data or column names"):
        prepared(bare, "1")
    assert kinds(prepared(bare, "1", {"input.header": True})) == {"0": "number"}
    assert kinds(prepared(bare, "1", {"input.header": False})) == {"column2": "number"}


def test_an_empty_last_column_is_not_the_target(clean, tmp_path):
    assert_same(prepared(saved(tmp_path / "houses.csv", CLEAN.replace("\n", ",\n")), None), clean)


def test_parquet(clean, tmp_path):
    duckdb.read_csv(saved(tmp_path / "houses.csv", CLEAN)).to_parquet(str(tmp_path / "houses.parquet"))
    assert_same(prepared(tmp_path / "houses.parquet"), clean)


def test_files_with_columns_in_other_orders(clean, tmp_path):
    first = saved(tmp_path / "a[1].csv", as_text(TABLE[:25]))
    second = saved(tmp_path / "it's b.tsv", as_text([dict(reversed(row.items())) for row in TABLE[25:]]))
    assert_same(prepared([first, second]), clean)


def test_fasttext_lines_from_several_editors(tmp_path):
    lines = "__label__a one two\n__label__b three\n" * 10
    untidy = "\ufeff" + lines.replace("a one two\n", "a\u00a0one  two\r\n \n", 3)
    tidy, found = (prepared(saved(tmp_path / "lines.txt", text), None) for text in (lines, untidy))
    assert found.fitted.target.labels == ("a", "b")
    assert_allclose(samples(found.training).inputs.starts, samples(tidy.training).inputs.starts)


def test_dicts(clean):
    assert_same(prepared(TABLE), clean)


REFUSED = {
    "stray word": (with_cell(4, area="unknown"), "row 5, column 'area': 'unknown' .*input.missing"),
    "stray target": (with_cell(4, price="ask"), "row 5, column 'price': 'ask'"),
    "one decimal comma": (with_cell(4, area="12,5"), "row 5, column 'area': '12,5'"),
    "two numbers": (with_cell(4, area="12 5"), "row 5, column 'area': '12 5'"),
    "an underscore": (with_cell(4, area="12_5"), "row 5, column 'area': '12_5'"),
    "infinity": (with_cell(4, area="inf"), "'inf' is not a finite number"),
    "bad date": (with_cell(4, sold="2023-02-30"), "row 5, column 'sold'"),
    "short row": (CLEAN.replace("\nh7,", "\n"), "line 9: expected 6 cells but found 5"),
    "unclosed quote": (CLEAN.replace("\nh7,", '\n"h7,'), "line 9: a quote opens"),
    "two stray quotes": (
        CLEAN.replace("\nh7,", '\n"h7,').replace("\nh9,", '\nh9",'),
        "line 9: .*input.quoted",
    ),
    "unnamed totals": (CLEAN + ",45000,190,,,26000000\n", "row 61 is a row of totals"),
    "totals first": (
        CLEAN.replace("\nh0,", "\nTotal sold,45000,190,,,26000000\nh0,"),
        "row 1 is a row of totals",
    ),
    "units": (CLEAN.replace("\nh0,", "\n,m²,,,,$\nh0,"), "line 2 holds units"),
    "a rule": (CLEAN.replace("\nh0,", "\n--,-,-,----,-,-\nh0,"), "line 2 holds units or a dividing line"),
    "two currencies": (
        as_text(respelt(TABLE, price=lambda price: f"{'$€'[int(price) % 2]}{price}")),
        r"\$ and €",
    ),
    "an ambiguous zone": (with_cell(4, sold="2023-02-03 10:00 IST"), "row 5, column 'sold'.*IST"),
    "another header": (CLEAN + "price,id,area,rooms,city,sold\n", "row 61 is a header"),
    "sqlite": (b"SQLite format 3\0" + bytes(99), "is an SQLite database"),
    "xls": (b"\xd0\xcf\x11\xe0" + bytes(99), "is an old Excel workbook"),
    "vowpal wabbit": ("1 |w a fine film\n-1 |w a dull film\n" * 9, "Vowpal Wabbit"),
    "gzipped parquet": (gzip.compress(b"PAR1" + bytes(99)), "compressed with gzip.*unpack"),
    "latin-1": (CLEAN.encode("latin-1"), "not UTF-8.*input.encoding"),
    "utf-16 with no mark": (CLEAN.replace("ö", "o").encode("utf-16-le"), "input.encoding"),
    "utf-16": (CLEAN.encode("utf-16"), "not UTF-8"),
    "totals": (CLEAN + "Total,1,2,,,3\n", "row of totals"),
    "json": ('[{"area": 80, "price": 1}, {"area": 90, "price": 2}]', "is JSON"),
    "truncated parquet": (b"PAR1" + bytes(20), r"houses.csv cannot be read: .*\Z"),
    "only a header": (HEADER + "\n", "no rows"),
    "a name twice": (CLEAN.replace("rooms", "area"), "two columns named 'area'"),
    "no target": (CLEAN.replace("price", "prize"), "no column 'price'.*did you mean"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name, tmp_path):
    text, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        prepared(saved(tmp_path / "houses.csv", text))


@pytest.mark.parametrize(
    ("target", "roles", "message"),
    [("price", {"price": "weight"}, "'price' is the target"), ("sold", {}, "'sold' holds dates")],
)
def test_what_cannot_be_a_target(target, roles, message):
    with pytest.raises(InputError, match=message):
        prepared(TABLE, target, {"input.roles": roles})


def test_totals_are_refused_in_validation_data_unless_training_knew_the_word(tmp_path):
    with pytest.raises(InputError, match=r"valid\.csv, data row 61 is a row of totals"):
        prepared(TABLE, valid=saved(tmp_path / "valid.csv", CLEAN + "Total,1,2,,,3\n"))
    table = [{"operation": ["mean", "sum"][row % 2], "price": row + 0.5} for row in range(30)]
    for target in ("price", "operation"):
        assert prepared(table, target, valid=table[:2]).valid.rows == 2


def test_a_stray_word_can_be_called_missing(tmp_path):
    path = saved(tmp_path / "houses.csv", with_cell(4, area="Unknown"))
    area = prepared(path, changes={"input.missing": ["unknown"]}).fitted.inputs.columns[0]
    assert (area.name, area.flag_missing) == ("area", True)


@pytest.mark.parametrize(
    ("cell", "key", "centers"),
    [
        ("1,{:03}", "input.decimal", {",": 1.002, ".": 1002}),
        ("1.{:03}", "input.decimal", {".": 1.002, ",": 1002}),
        ("0{}/04/1970", "input.day_first", {True: 91, False: 34}),
    ],
)
def test_what_is_ambiguous_needs_a_setting(cell, key, centers, tmp_path):
    table = [{"x": cell.format(1 + row % 3), "price": row} for row in range(30)]
    path = saved(tmp_path / "houses.csv", as_text(table, delimiter=";"))
    with pytest.raises(InputError, match=f"changes=.'{key}'"):
        prepared(path)
    for value, center in centers.items():
        assert prepared(path, changes={key: value, "valid_fraction": 0}).fitted.inputs.columns[
            0
        ].center == pytest.approx(center)


def test_names_and_cells_never_become_sql(tmp_path):
    name = 'x"); DROP TABLE cells; --'
    table = [{name: ["it's", "'); --", "a\\"][row % 3], "price": row} for row in range(30)]
    preparation = prepared(saved(tmp_path / "houses.csv", as_text(table)))
    assert kinds(preparation) == {name: "category"}
    assert preparation.fitted.inputs.columns[0].values == ("'); --", "a\\", "it's")
    assert (samples(preparation.training).inputs[:, :3].sum(axis=1) == 1).all()


def test_cells_of_several_lines_in_a_file_that_is_read_in_pieces(tmp_path):
    letter = "\n".join(["Dear sir, thanks, bye"] * 150)
    text = "x,price,letter\n" + "".join(f'{row},1,"{letter}"\n' for row in range(5000))
    table = read_table(saved(tmp_path / "letters.csv", text), TableInput())
    assert table.read_texts(0, range(table.rows)) == list(map(str, range(5000)))


def test_damage_far_into_a_gzipped_file(tmp_path):
    packed = gzip.compress(b"x,price\n" + b"1,2\n" * 300_000 + b"3,456\n", compresslevel=0)
    with pytest.raises(InputError, match="CRC check failed"):
        prepared(saved(tmp_path / "damaged.csv.gz", packed.replace(b"3,456", b"3,457")))


def test_tabs_between_long_cells_of_several_lines(tmp_path):
    rows = [{"x": row, "letter": "a line of words\n" * 500, "price": 1} for row in range(150)]
    table = read_table(saved(tmp_path / "letters.tsv", as_text(rows, delimiter="\t")), TableInput())
    assert (table.names, table.rows) == (("x", "letter", "price"), 150)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be"])
def test_a_named_encoding(encoding, clean, tmp_path):
    path = saved(tmp_path / "houses.csv", gzip.compress(CLEAN.encode(encoding)))
    assert_same(prepared(path, changes={"input.encoding": encoding}), clean)


def test_a_named_sheet(clean, tmp_path):
    rows = [list(TABLE[0]), *(list(row.values()) for row in TABLE)]
    path = saved(tmp_path / "houses.xlsx", workbook(Notes=[["a", "b"], [1, 2]], Houses=rows))
    assert_same(prepared(path, changes={"input.sheet": "houses"}), clean)
    with pytest.raises(InputError, match=r"no sheet 'Huoses'.*Houses"):
        prepared(path, changes={"input.sheet": "Huoses"})


@pytest.mark.parametrize("header", ["country,2021,2022,2023", "country,2024-01-01,2024-02-01,2024-03-01"])
def test_years_and_dates_above_numbers_are_names(header, tmp_path):
    text = header + "\n" + "".join(f"c{row % 5},{row}.5,{row % 7},{row % 4}\n" for row in range(30))
    assert read_table(saved(tmp_path / "a.csv", text), TableInput()).names == tuple(header.split(","))


@pytest.mark.parametrize("first", ["country,2021", "400,410,420"])
def test_a_first_row_that_may_be_names_needs_a_setting(first, tmp_path):
    rows = (f"c{row % 5},{row}.5\n" if "c" in first else f"{row}.5,{row % 7},3\n" for row in range(30))
    with pytest.raises(InputError, match=r"input\.header"):
        read_table(saved(tmp_path / "a.csv", first + "\n" + "".join(rows)), TableInput())


def test_a_subtotal_among_the_rows(tmp_path):
    subtotal = dict.fromkeys(TABLE[0]) | {
        "id": "Subtotal north",
        "price": sum(row["price"] for row in TABLE[:9]),
    }
    with pytest.raises(InputError, match="row 10 is a row of totals"):
        prepared(saved(tmp_path / "a.csv", as_text([*TABLE[:9], subtotal, *TABLE[9:]])))


def test_a_large_last_value_is_no_total():
    assert prepared([*TABLE, TABLE[0] | {"id": "Total Recall", "price": 3e7}]).training.rows > 50


def test_a_guessed_target_is_never_a_text(tmp_path):
    text = "".join(f"{row % 2}|a {['fine', 'dull'][row % 2]} film\n" for row in range(30))
    with pytest.raises(InputError, match="holds texts or names"):
        prepared(saved(tmp_path / "a.txt", text), None)


@pytest.mark.parametrize(("encoding", "bad"), [("utf-8", b"\xff"), ("utf-16-le", b"\x00\xdc")])
def test_a_byte_that_is_not_text_is_placed_on_its_line(tmp_path, encoding, bad):
    lines = "word,price\n" + "上上,1\n" * 5000  # in UTF-16, that letter has the byte of a line feed
    (path := tmp_path / "words.csv").write_bytes(lines.encode(encoding) + bad + ",2\n".encode(encoding))
    with pytest.raises(InputError, match="line 5002: the text is not"):
        prepared(path, changes={"input.encoding": encoding})


@pytest.mark.parametrize(
    ("kind", "extreme"),
    [(pa.date32(), 2**31 - 1), (pa.timestamp("us"), -(2**63) + 1), (pa.timestamp("ms", "UTC"), 2**50)],
)
def test_a_date_beyond_pythons_years_is_refused(kind, extreme, tmp_path):
    table = pa.table({"day": pa.array([*range(40), None, extreme], kind), "price": range(42)})
    parquet.write_table(table, tmp_path / "a.parquet", row_group_size=10)
    for data in (table, tmp_path / "a.parquet"):
        with pytest.raises(InputError, match="row 42: the date in the column 'day' is outside"):
            prepared(data)
