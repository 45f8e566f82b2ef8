"""The bulletformat reader, against a plain reading of the record, and the features of what it reads."""

import re
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ranvier
from ranvier import InputError
from ranvier.backends.reference.executor import decode
from ranvier.preprocessing.shapes import feature_set
from ranvier.readers.datasets import open_dataset
from tests.data.matrices import everything

MOVERS_KING, OPPONENTS_KING = 5, 13


def record(board: dict[int, int], score: int = 0, result: int = 1) -> bytes:
    """`board` gives the piece code on each occupied square."""
    codes = sum(board[square] << 4 * place for place, square in enumerate(sorted(board)))
    squares = {code: square for square, code in board.items()}
    kings = squares[MOVERS_KING], squares[OPPONENTS_KING] ^ 56
    occupancy = sum(1 << square for square in board)
    return struct.pack("<Q16shBBB3x", occupancy, codes.to_bytes(16, "little"), score, result, *kings)


def is_sound(content: bytes) -> bool:
    occupancy, codes, _, result, own_king, other_king = struct.unpack("<Q16shBBB3x", content)
    squares = [square for square in range(64) if occupancy >> square & 1]
    board = {square: int.from_bytes(codes, "little") >> 4 * at & 15 for at, square in enumerate(squares)}
    kings = {square: code for square, code in board.items() if code & 7 >= 5}
    expected = {own_king: MOVERS_KING, other_king ^ 56: OPPONENTS_KING}
    return len(board) <= 32 and result <= 2 and len(kings) == 2 and kings == expected


@st.composite
def records(draw) -> bytes:
    squares = draw(st.permutations(range(64)))
    pieces = st.sampled_from([*range(5), *range(8, 13)])
    count = draw(st.integers(0, 30))
    codes = [MOVERS_KING, OPPONENTS_KING, *draw(st.lists(pieces, min_size=count, max_size=count))]
    board = dict(zip(squares, codes, strict=False))
    return record(board, draw(st.integers(-(2**15), 2**15 - 1)), draw(st.integers(0, 2)))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("records") / "data.bin"


@settings(max_examples=50)
@given(st.lists(records(), min_size=1, max_size=3))
def test_any_position_is_read_with_its_labels(path, contents):
    path.write_bytes(b"".join(contents))
    samples = everything(open_dataset(path))
    assert [row.tobytes() for row in samples.inputs] == contents
    labels = [struct.unpack("<24xhB5x", content) for content in contents]
    assert samples.targets.tolist() == [[score, result / 2] for score, result in labels]


@settings(max_examples=300)
@given(records(), st.integers(0, 255))
def test_exactly_the_unsound_records_are_refused(path, sound, bit):
    changed = (int.from_bytes(sound, "little") ^ 1 << bit).to_bytes(32, "little")
    path.write_bytes(sound * 2 + changed)
    if not is_sound(changed):
        with pytest.raises(InputError, match=re.escape(f"{path}, record 2 at byte 64: the position is")):
            open_dataset(path).read(1, 3)
        return
    row = open_dataset(path).read(2, 3).inputs[0]
    for features in map(feature_set, (ranvier.chess.Chess768(), ranvier.chess.MirroredHalfKP())):
        assert decode(features, row).max(initial=0) < features.features


@pytest.mark.parametrize(
    ("offset", "content", "cause"),
    [
        (0, bytes(8), "2 to 32 pieces"),
        (0, b"\xff" * 8, "2 to 32 pieces"),
        (8, b"\x75", "invalid piece code"),
        (8, b"\x55", "exactly two kings"),
        (27, b"\x40", "the king of the side to move"),
        (28, b"\x3c", "the opponent's king"),
        (26, b"\x03", "the result"),
    ],
)
def test_each_fault_is_named(path, offset, content, cause):
    sound = record({4: MOVERS_KING, 12: 0, 60: OPPONENTS_KING})
    path.write_bytes(sound + sound[:offset] + content + sound[offset + len(content) :])
    with pytest.raises(InputError, match=f"record 1 at byte 32: .*{cause}"):
        everything(open_dataset(path))


def test_a_truncated_file(path, positions):
    path.write_bytes(positions.read_bytes()[:-5])
    with pytest.raises(InputError, match="record 1999 at byte 63968: the file is truncated"):
        open_dataset(path)


@pytest.mark.parametrize("magic", [b"PK\x03\x04", b"\x1f\x8b\x08", b"\0\0\x08"])
def test_a_position_may_begin_like_another_format(path, magic):
    pawns = {square: 0 for square in range(32) if int.from_bytes(magic, "little") >> square & 1}
    path.write_bytes(record(pawns | {40: MOVERS_KING, 60: OPPONENTS_KING}))
    assert path.read_bytes().startswith(magic)
    assert open_dataset(path).layout.kind == "records"


def test_positions_take_weights_but_no_other_targets(positions):
    assert everything(open_dataset(positions, None, np.arange(2000))).weights.tolist() == list(range(2000))
    with pytest.raises(InputError, match="holds its own targets"):
        open_dataset(positions, np.zeros(2000))


@pytest.fixture(scope="module")
def batch(sample_data):
    return everything(open_dataset(sample_data / "batch.bf"))


def test_bullets_own_file(batch):
    scores, results = batch.targets.astype(np.float64).T
    assert (len(batch), scores.sum(), np.abs(scores).sum()) == (16_273, 177_505, 8_965_001)
    assert (scores.min(), scores.max()) == (-2000, 2000)
    assert [np.count_nonzero(results == value) for value in (0, 0.5, 1)] == [5188, 6005, 5080]
    assert np.unpackbits(batch.inputs[:, :8]).sum() == 263_852
    ends = [[-343, 0], [356, 1], [-332, 0], [-1796, 0], [1782, 1], [-1697, 0]]
    assert batch.targets[[0, 1, 2, -3, -2, -1]].tolist() == ends


@pytest.mark.parametrize(
    ("input", "sums"),
    [
        (ranvier.chess.Chess768(), [85_575_923, 84_975_555]),
        (ranvier.chess.MirroredHalfKP(), [612_496_460, 623_783_210]),
    ],
)
def test_the_features_of_bullets_own_file(batch, input, sums):
    assert sum(decode(feature_set(input), row).sum(axis=0) for row in batch.inputs).tolist() == sums
