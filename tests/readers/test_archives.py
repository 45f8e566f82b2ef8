"""Chess positions in compressed files and archives."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import tarfile
import zipfile

import pyarrow as pa
import pytest

import ranvier
from ranvier import InputError
from ranvier.readers import archives
from ranvier.readers.datasets import open_dataset
from tests.chess import games as g
from tests.chess.test_filters import RECIPE
from tests.chess.test_pgn import generate
from tests.data.matrices import everything
from tests.training.problems import model_bytes


def tar(*contents: bytes) -> bytes:
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for number, content in enumerate(contents):
            entry = tarfile.TarInfo(f"data/{number}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


def zipped(*contents: bytes) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for number, content in enumerate(contents):
            archive.writestr(f"data/{number}", content)
    return stream.getvalue()


def zstd(content: bytes) -> bytes:
    return pa.compress(content, "zstd", asbytes=True)


PACKERS = {
    "gzip": lambda *parts: b"".join(map(gzip.compress, parts)),
    "bz2": lambda *parts: b"".join(map(bz2.compress, parts)),
    "xz": lambda *parts: lzma.compress(b"".join(parts), preset=0),
    "zstd": lambda *parts: b"".join(map(zstd, parts)),
    "zip": zipped,
    "tar": tar,
    "tar.zst": lambda *parts: zstd(tar(*parts)),
    "tar of bz2": lambda *parts: tar(*map(bz2.compress, parts)),
}


def read(path, content: bytes) -> bytes:
    path.write_bytes(content)
    return everything(open_dataset(path)).inputs.tobytes()


@pytest.mark.parametrize("format", [*g.WRITERS, "pgn"])
def test_every_format_in_every_container(tmp_path, format):
    parts = [generate(seed).encode() if format == "pgn" else g.content(format, seed, 4) for seed in (0, 2)]
    plain = read(tmp_path / "data", b"".join(parts))
    for name, pack in PACKERS.items():
        assert read(tmp_path / "data", pack(*parts)) == plain, name


def test_other_files_are_left_out_and_a_last_line_may_have_no_end(tmp_path, caplog):
    text = g.content("text", 2, 4)
    found = read(tmp_path / "data", tar(b"Read me.", text.strip(), b"", text))
    assert (
        f"1 file(s) that are not in a chess format; the first is {tmp_path / 'data'}, file data/0"
        in caplog.text
    )
    assert found == read(tmp_path / "data", text * 2)


@pytest.mark.parametrize("name", PACKERS)
def test_a_cut_or_corrupt_container_is_refused(tmp_path, name):
    content = PACKERS[name](*(g.content("bulletformat", seed, 4) for seed in (0, 2)))
    for length in (30, len(content) // 3, len(content.rstrip(b"\0")) - 9):
        with pytest.raises(InputError, match="^" + re.escape(str(tmp_path / "data"))):
            read(tmp_path / "data", content[:length])


@pytest.mark.parametrize("name", ["gzip", "bz2", "xz", "zstd"])
def test_a_damaged_later_stream_is_not_taken_for_the_end(tmp_path, name):
    stream = PACKERS[name](g.content("bulletformat"))
    with pytest.raises(InputError, match="data cannot be read"):
        read(tmp_path / "data", stream + b"x" + stream[1:])


def test_a_tar_that_loses_its_later_files_is_refused(tmp_path):
    content = tar(*[g.content("bulletformat")[:1024]] * 2)
    for damaged in (content[:1536], content[:1536] + b"x" + content[1537:], content * 2):
        with pytest.raises(InputError, match="truncated or corrupt"):
            read(tmp_path / "data", damaged)


@pytest.mark.parametrize(
    ("format", "second", "message"),
    [
        ("text", lambda good: good[:500].rpartition(b"|")[0], r"line \d at byte \d{3}: expected"),
        ("marlinformat", lambda good: good[:-1], r"record \d+ at byte \d+: the file is truncated"),
        ("marlinformat", lambda good: good[:94] + b"\3" + good[95:], "record 2 at byte 64: .*result"),
        ("viriformat", lambda good: good[:40] + b"\x41\0" + good[42:], "byte 40: .*cannot be played"),
        ("binpack", lambda good: g.content("text"), "is text, but the files before it are binpack"),
    ],
)
def test_an_error_names_the_file_within(tmp_path, format, second, message):
    good = g.content(format)
    with pytest.raises(InputError, match=f"^{re.escape(str(tmp_path / 'data'))}, file data/1,? {message}"):
        read(tmp_path / "data", gzip.compress(tar(good, second(good), good), 1))


def test_unpacking_stops_before_the_disk_is_full(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(archives, "_LARGE_BYTES", 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2**20))
    with pytest.raises(InputError, match=r"data unpacks to more than 1,048,576 bytes.*set TMPDIR"):
        read(tmp_path / "data", zstd(g.content("bulletformat") * 20))


def test_a_run_resumes_on_the_same_games_however_they_are_packed(tmp_path):
    content = generate(0).encode() + generate(2).encode()
    (tmp_path / "plain").write_bytes(content)
    (tmp_path / "packed").write_bytes(zstd(content))

    def train(name: str, out: str, epochs: int) -> None:
        changes = {"epochs": epochs, "shuffle_buffer_mb": 1 / 256, "filter.keep_by_ply": [[0, 0.5]]}
        ranvier.train(RECIPE, tmp_path / name, valid=0.2, changes=changes, out=tmp_path / out, resume=True)

    train("plain", "whole", 3)
    train("packed", "parts", 1)
    train("plain", "parts", 2)
    train("packed", "parts", 3)
    assert model_bytes(tmp_path / "parts") == model_bytes(tmp_path / "whole")


def test_xz_streams_may_have_padding_between_them(tmp_path):
    content = g.content("bulletformat")
    padded = (PACKERS["xz"](content) + bytes(8)) * 2
    assert read(tmp_path / "packed", padded) == read(tmp_path / "plain", content * 2)
