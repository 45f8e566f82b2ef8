import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

import ranvier
from ranvier.data.rows import to_dense
from ranvier.readers import svmlight
from ranvier.readers.datasets import open_dataset

RNG = np.random.default_rng(0)
X = np.float32(RNG.normal(size=(300, 12)) * (RNG.random((300, 12)) < 0.3))
Y = X[:, :3].argmax(axis=1)
CLEAN = "1 1:0.5 3:2\n0\n2 2:-1e-3\n"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.svm"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def read(data):
    source = open_dataset(data)
    samples = source.read(0, source.rows)
    return to_dense(samples.inputs), samples.targets[:, 0]


@pytest.mark.parametrize("first_index", [0, 1])
def test_an_index_is_a_column(first_index, tmp_path, monkeypatch):
    monkeypatch.setattr(svmlight, "BLOCK_BYTES", 500)
    path = str(tmp_path / "data")
    dump_svmlight_file(X, Y, path, zero_based=not first_index, comment="made here", query_id=Y)
    inputs, targets = read(path)
    assert_array_equal(inputs, np.pad(X, [(0, 0), (first_index, 0)]))
    assert_array_equal(targets, Y)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\t").strip(),
        "# títle\n\n" + CLEAN.replace("\n", "  # 9:9\n \n").replace("1 1", "+1  1").replace("e", "E"),
    ],
)
def test_other_spellings(content, saved):
    for found, expected in zip(read(saved(content)), read(saved(CLEAN, "clean")), strict=True):
        assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 1:0,5", "'1:0,5' has a comma"),
        ("1,2 1:1", "give each line only one label"),
        ("cat 1:1", "'cat' is not a label"),
        ("1:1 2:1", "'1:1' is not a label"),
        ("1 3:1 2:1", "'2:1' follows '3:1'"),
        ("1 2:1 4", "'4' is not INDEX:VALUE"),
        ("1 2:1 4:", "'4:' is not INDEX:VALUE"),
        ("1 -1:1", "'-1:1' is not INDEX:VALUE"),
        ("1 99999999999999999999:1", "is not INDEX:VALUE"),
        ("1 2000000000:1", "out of the range"),
        ("1 2:nan", "index 2: the value is NaN"),
        ("1 2:1e99", "too large for float32"),
        ("inf 2:1", "label: the value is infinite"),
        ("1\xa02:1", "plain spaces"),
    ],
)
def test_faults_name_their_line(line, message, saved, monkeypatch):
    monkeypatch.setattr(svmlight, "BLOCK_BYTES", 100)
    with pytest.raises(ranvier.InputError, match=f"data.svm, line 32.*{message}"):
        read(saved(f"# title\n{CLEAN * 10}{line}\n{CLEAN}"))


def test_a_bad_target_names_its_line(saved):
    with pytest.raises(ranvier.InputError, match=r"data.svm, line 5: the target 0.5"):
        ranvier.train("sparse-classifier", saved(f"{CLEAN}\n0.5 1:1\n"))


def test_any_text_is_read_or_refused(saved):
    @settings(max_examples=200, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.sampled_from([*"012 ::.,-e#\n\r\0\x1cé", "qid", " 7:1"]), max_size=20).map("".join))
    def check(tail):
        try:
            inputs, targets = read(saved(CLEAN + tail))
        except ranvier.InputError as error:
            assert "data.svm, line" in str(error)
        else:
            assert targets[:3].tolist() == [1, 0, 2] and np.isfinite(inputs).all()

    check()


@pytest.mark.parametrize(
    "text",
    ["time,n\n10:30,1\n", "10:30,1\n", "2024-01-02 10:30,1\n", "1,10:30\n", "id\tat\n1\t10:30\n", "1\n2\n"],
)
def test_tables_are_not_mistaken_for_it(text):
    assert not svmlight.is_svmlight(text.encode())


def test_files_of_other_widths(saved, caplog):
    wide = saved("1 0:1 9:3\n", "wide")
    assert read([saved(CLEAN), wide])[0][:, [1, 9]].tolist() == [[0.5, 0], [0, 0], [0, 0], [0, 3]]
    model = ranvier.train("sparse-classifier", sparse.csr_array(X), target=Y, changes={"epochs": 1})
    expected = model.predict_proba(np.float32([np.eye(12)[2], np.zeros(12)]))
    assert_allclose(model.predict_proba(saved("0 2:1\n0\n")), expected, rtol=1e-6)
    assert_allclose(model.predict_proba(saved("0 2:1 12:5\n0 40:1\n")), expected, rtol=1e-6)
    assert "indices up to 40; indices above 11, the network's last feature, are ignored" in caplog.text
    for width in (11, 13):
        with pytest.raises(ranvier.InputError, match=rf"X has {width} columns.*resize\(1, 12\)"):
            model.predict(sparse.csr_array((1, width)))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_every_line_gives_one_sample_or_is_named(tmp_path_factory, data):
    """Line `n` has the label `n`, and one byte is put into one line."""
    count = data.draw(st.integers(2, 30))
    lines = [b"%d 1:0.5 7:%d # note" % (number, number) for number in range(1, count + 1)]
    row = data.draw(st.integers(1, count - 1))
    at = data.draw(st.integers(1, len(lines[row])))
    byte = data.draw(st.sampled_from(b'\0\v\f\x1a\x1c\x85"#') | st.integers(14, 255))
    lines[row] = lines[row][:at] + bytes([byte]) + lines[row][at:]
    path = tmp_path_factory.getbasetemp() / "lines.svm"
    path.write_bytes(b"".join(line + data.draw(st.sampled_from([b"\n", b"\r\n", b"\r"])) for line in lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(svmlight, "BLOCK_BYTES", data.draw(st.integers(1, 200)))
        try:
            labels = open_dataset(path).read_targets(0, count)
        except ranvier.InputError as error:
            assert re.search(rf"line {row + 1}\b", str(error))
        else:
            assert open_dataset(path).rows == count
            assert_array_equal(np.delete(labels, row), np.delete(np.arange(1, count + 1), row))
