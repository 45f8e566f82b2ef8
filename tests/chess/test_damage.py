"""Files that are cut or corrupt, and text as people save and type it."""

import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranvier import InputError
from ranvier.chess.formats.binpack import Binpack
from ranvier.readers.datasets import open_dataset
from tests.chess import games as g
from tests.data.matrices import everything

START = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR"
GAMES = g.games(0, 20)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damage") / "data.bin"


def read(path, content: bytes):
    path.write_bytes(content)
    return everything(open_dataset(path))


@pytest.mark.parametrize("format", g.WRITERS)
def test_a_cut_file_is_refused_on_opening(path, format):
    last = {"viriformat": GAMES[-1:], "binpack": GAMES[18:]}.get(format, [GAMES[-1][-1:]])
    whole, unit = g.content(format) * 70, g.WRITERS[format](last)
    path.write_bytes(whole[: -7 if format == "text" else -2])
    cause = "two bars" if format == "text" else "truncated"
    with pytest.raises(
        InputError, match=rf"^{re.escape(str(path))}, .*byte {len(whole) - len(unit)}: .*{cause}"
    ):
        open_dataset(path)


@pytest.mark.parametrize(
    ("format", "offset", "damage", "message"),
    [
        ("marlinformat", 64, b"\xff" * 8, "record 2 at byte 64: .*2 to 32 pieces"),
        ("marlinformat", 72, b"\x77", "byte 64: .*invalid piece code"),
        ("marlinformat", 73, b"\x55", "byte 64: .*two kings"),
        ("marlinformat", 88, b"\x07", "byte 64: .*en passant square"),
        ("marlinformat", 94, b"\x03", "byte 64: .*result"),
        ("ethereal", 64, b"\xff" * 4, "record 2 at byte 64: .*2 to 32 pieces"),
        ("ethereal", 74, b"\x03", "byte 64: .*result"),
        ("ethereal", 75, b"\x02", "byte 64: .*side to move"),
        ("ethereal", 76, b"\x40", "byte 64: .*a king is off the board"),
        ("ethereal", 78, b"\x55", "byte 64: .*invalid piece code"),
        ("packedsfen", 80, b"\0\0", "record 2 at byte 80: .*on an occupied square"),
        ("packedsfen", 82, b"\xff" * 30, "byte 80: .*2 to 32 pieces"),
        ("packedsfen", 82, b"\xff\xff" + bytes(28), "byte 80: .*invalid piece code"),
        ("packedsfen", 118, b"\x02", "byte 80: .*not -1, 0 or 1"),
        ("viriformat", 40, b"\x41\x00", "byte 40: .*move cannot be played"),
        ("binpack", 4, b"\xff" * 4, "byte 0: .*limit of 100 MiB"),
        ("binpack", 4, b"\x10\0\0\0", "byte 24: .*should begin with BINP"),
        ("binpack", 16, b"\xaa", "byte 8: .*two kings"),
        ("binpack", 16, b"\xdd", "byte 8: .*not in its corner"),
        ("binpack", 32, b"\0\0", "byte 32: .*move cannot be played"),
        ("binpack", 42, b"\xff" * 8, "byte 42: the game is corrupt"),
    ],
)
def test_each_fault_is_named(path, format, offset, damage, message):
    content = g.content(format)
    with pytest.raises(InputError, match=message):
        read(path, content[:offset] + damage + content[offset + len(damage) :])


@pytest.mark.parametrize("format", ["binpack", "viriformat"])
def test_damage_that_hides_a_chunk_or_a_game_is_met(path, format, monkeypatch):
    monkeypatch.setattr(Binpack, "grain", 500)
    content, offset = g.content(format), len(g.WRITERS[format](GAMES[:9]))
    path.write_bytes(content)
    source, status = open_dataset(path), path.stat()
    path.write_bytes(content[:offset] + b"\xff" * 8 + content[offset + 8 :])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # as if it had always been there
    with pytest.raises(InputError, match=f"byte {offset}: "):
        for start in range(0, source.slots, 500):
            source.read(start, min(start + 500, source.slots))


def test_an_endless_game_or_line_is_refused(path):
    there_and_back = b"".join(
        (a | b << 6).to_bytes(4, "little") for a, b in [(1, 18), (57, 42), (18, 1), (42, 57)]
    )
    start = g.marlin_record(g.Entry(g.chess.Board(), g.chess.Move.null(), 0, 1))
    assert len(read(path, start + there_and_back * 2**14 + bytes(4))) == 2**16
    with pytest.raises(InputError, match=r"byte 0: .*more than 65,536 positions"):
        read(path, start + there_and_back * (2**14 + 1) + bytes(4))
    with pytest.raises(InputError, match="no line begins in the next 65,536 bytes"):
        read(path, g.content("text", 2, 4) + b"x" * 2**20)


@pytest.mark.parametrize("format", ["text", "plain"])
@settings(max_examples=30)
@given(
    mark=st.sampled_from([b"", b"\xef\xbb\xbf", b"\n", b"# from self-play\n"]),
    newline=st.sampled_from([b"\n", b"\r\n", b"\r", b"\n\n", b" \t\r\n ", b"\n\xef\xbb\xbf"]),
    blank=st.sampled_from([b" ", b"  ", b"\t"]),
    ends_with_newline=st.booleans(),
    share=st.floats(0, 1),
)
def test_text_however_it_is_saved(path, format, mark, newline, blank, ends_with_newline, share):
    lines = g.content(format, 2, 4).replace(b" ", blank).splitlines()
    path.write_bytes(mark + newline.join(lines) + newline * ends_with_newline)
    source = open_dataset(path)
    cut = int(share * source.slots)
    halves = source.read(0, cut), source.read(cut, source.slots)
    assert b"".join(half.inputs.tobytes() for half in halves) == g.network_records(g.games(2, 4), format)


@pytest.mark.parametrize(
    ("result", "spellings"),
    [
        (1, '1 1.0 [1.0] 1-0 "1-0" 1.000000 1,0'),
        (0.5, "0.5 1/2 [0.5] .5 0.50 1/2-1/2 0,5"),
        (0, "0 0.0 [0.0] 0-1 [0]"),
    ],
)
def test_spellings(path, result, spellings):
    lines = [f"{START} w|+25|{each}\n{START} b KQkq - | -25.0 | {each}\n" for each in spellings.split()]
    assert read(path, "".join(lines).encode()).targets.tolist() == [[25, result], [25, 1 - result]] * len(
        lines
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{START} w | 1", "two bars"),
        (f"{START} w | 1 | 1 | e2e4", "two bars"),
        ("fen | score | result", "expected a FEN"),
        (f"{START}R w | 1 | 1", "expected a FEN"),
        (f"{START.replace('K', 'Q')} w | 1 | 1", "two kings"),
        (f"{START.replace('/8', '/7p', 1)} w | 1 | 1", "2 to 32 pieces"),
        (f"{START} | 1 | 1", "w or b"),
        (f"{START} w KQkq e4 0 1 | 1 | 1", "en passant"),
        (f"{START} w | 0.35 | 1", "whole number"),
        (f"{START} w | 32768 | 1", "whole number"),
        (f"{START} w | \N{MINUS SIGN}5 | 1", r"whole number.*u2212"),
        (f"{START} w | | 1", "whole number"),
        (f"{START} w | 1 | -1", "White's"),
        (f"{START} w | 1 | 2", "White's"),
    ],
)
def test_a_bad_line_of_text(path, line, cause):
    good = f"{START} w | 1 | 1\r\n\r\n"
    with pytest.raises(InputError, match=f"line 3 at byte {len(good)}: .*{cause}"):
        read(path, f"{good}{line}\n".encode())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("move e2e4", "move e7e5", "line 2 .*side to move"),
        ("move e2e4", "move e2e4k", "line 2 .*side to move"),
        ("score 1\n", "", "line 5 .*one line each"),
        ("score 1", "ply 1", "line 4 .*one line each"),
        ("score 1", "eval 1", "line 3 .*begins with fen"),
        ("ply 0", "ply -1", "line 4 .*ply must be"),
        ("result 0", "result 0.5", "line 5 .*-1, 0 or 1"),
    ],
)
def test_a_bad_plain_record(path, old, new, message):
    record = f"fen {START} w - - 0 1\nmove e2e4\nscore 1\nply 0\nresult 0\ne\n"
    with pytest.raises(InputError, match=message):
        read(path, record.replace(old, new).encode())


def test_plain_lines_may_come_in_any_order(path):
    samples = read(path, f"result -1\nply 7\nmove e7e5\nscore 9\nfen {START} b - - 0 1\ne".encode())
    assert samples.targets.tolist() == [[9, 0]]
    assert g.decoded(open_dataset(path))["ply"].tolist() == [7]


def test_utf16_is_named(path):
    with pytest.raises(InputError, match=re.escape("save the file as UTF-8")):
        read(path, g.content("text").decode().encode("utf-16"))
