"""Rows are conserved: each that goes in comes out once and in order, or an error names its line."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranvier.errors import InputError
from ranvier.readers import delimited
from ranvier.readers.datasets import read_table
from ranvier.recipe import TableInput
from tests.tables import saved, zipped

PACKINGS = {
    "none": bytes,
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zip": lambda data: zipped({"rows": data}),
}
AWKWARD = " \"'\\,;|\t\r\n\0\x0b\x0c\x1a\x1c\x1f\x85\u2028\ufeff#§éa1"
cells = st.text(st.sampled_from(AWKWARD) | st.characters(codec="utf-8"), max_size=6)
packings = st.sampled_from(list(PACKINGS.values()))
block_sizes = st.sampled_from([1, 2, 7, 64, 2**20])


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows"

    def read(text, pack=bytes, block_bytes=2**20, **settings):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(delimited, "_BLOCK_BYTES", block_bytes)
            patch.setattr(delimited, "_BLOCK_BYTES_A_COLUMN", 0)
            table = read_table(saved(path, pack(text.encode())), TableInput(**settings))
        return list(
            zip(*(table.read_texts(at, range(table.rows)) for at in range(len(table.names))), strict=True)
        )

    return read


@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=8),
    st.sampled_from(",;\t|§"),
    packings,
    block_sizes,
    st.data(),
)
def test_well_written_cells_come_back_as_they_were(read, pairs, separator, pack, block_bytes, data):
    rows, text = [(first, str(number), last) for number, (first, last) in enumerate(pairs)], ""
    for row in [("first", "number", "last"), *rows]:
        csv.writer(line := io.StringIO(), delimiter=separator).writerow(row)
        text += line.getvalue()[:-2] + data.draw(st.sampled_from(["\n", "\r\n", "\r", "\n \n"]))
    text = (
        text.rstrip("\r\n")
        if rows[-1][-1].strip() and text[-2:] != " \n" and data.draw(st.booleans())
        else text
    )
    assert read(text, pack, block_bytes, separator=separator, header=True, quoted=True) == rows


@given(
    st.dictionaries(st.integers(0, 249), cells.filter(lambda cell: "\n" not in cell), max_size=3),
    st.sampled_from(",\t"),
    packings,
)
def test_any_bytes_within_lines_lose_no_row(read, damage, separator, pack):
    lines = [separator.join([str(row), damage.get(row, "a"), "end"]) for row in range(250)]
    try:
        rows = read("\n".join([separator.join(["number", "note", "last"]), *lines]), pack, 4096)
    except InputError as error:
        assert int(re.search(r"line (\d+)", str(error))[1]) - 2 in {
            row + step for row in damage for step in (0, 1, 2)
        }
    else:
        assert [row[0] for row in rows] == list(map(str, range(250)))


@given(
    st.sets(st.integers(0, 19), min_size=1, max_size=4), st.sampled_from(['"a', 'a"', '"', '"a" b', '""a'])
)
def test_quotes_in_a_tsv_are_characters_unless_they_enclose_cells(read, places, cell):
    lines = [f"{row}\t{cell if row in places else 'a'}\tend" for row in range(20)]
    assert [row[0] for row in read("number\tnote\tlast\n" + "\n".join(lines))] == list(map(str, range(20)))


@given(st.lists(cells.filter(lambda cell: "\n" not in cell), min_size=1, max_size=8), packings)
def test_a_labelled_line_is_one_row(read, texts, pack):
    lines = [
        f"__label__{row} {text}\n" if row % 2 else f"w{text.replace(chr(13), '')} __label__{row}\r\n"
        for row, text in enumerate(texts)
    ]
    assert [label for label, _ in read("".join(lines), pack)] == list(map(str, range(len(texts))))


@given(st.lists(cells, min_size=1, max_size=8), packings)
def test_a_json_line_is_one_row(read, texts, pack):
    lines = [json.dumps({"number": row, "text": text}, ensure_ascii=False) for row, text in enumerate(texts)]
    assert read("\n".join(lines), pack) == [(str(row), text) for row, text in enumerate(texts)]


def test_a_key_that_first_appears_late(read):
    assert read('{"a": 1}\n{"a": 2, "b": "x"}\n') == [("1", ""), ("2", "x")]


@pytest.mark.parametrize("packing", list(PACKINGS)[1:])
def test_a_compressed_file_that_is_cut_short_is_refused(read, packing):
    text = "x,y\n" + "".join(f"{row},{row * row}\n" for row in range(50_000))
    with pytest.raises(InputError, match="cannot be read"):
        read(text, lambda data: PACKINGS[packing](data)[:-5])


@pytest.mark.parametrize("packing", ["gzip", "bz2", "xz", "zstd"])
def test_compressed_files_that_were_joined_are_read_whole(read, packing):
    pack = PACKINGS[packing]
    assert read("x,y\n1,2\n", lambda data: pack(data) + pack(b"3,4\n")) == [("1", "2"), ("3", "4")]


def test_empty_rows_among_the_others_are_told(read, caplog):
    assert len(read("x,y\n1,2\n,\n3,4\n,\n")) == 2
    assert "1 empty row(s); the first is line 3" in caplog.text


def test_a_lone_column_keeps_its_quoted_empty_cell_and_a_stray_carriage_return(read):
    assert read('x\r\na\r\n""\r\nb\rc\r\n', separator=",", header=True) == [("a",), ("",), ("b\rc",)]
