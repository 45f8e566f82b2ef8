"""A user's feature function: what it computes, and that its mistakes are caught."""

import ctypes
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import ranvier
from ranvier import InputError, RecordField, RecordsInput
from ranvier.backends.reference.executor import decode
from ranvier.preprocessing.shapes import feature_set
from ranvier.readers.datasets import open_dataset
from ranvier.recipe import text

EXAMPLES = Path(__file__).parents[2] / "examples"
CUDA = """
__device__ int decode(const unsigned char* record, unsigned* indices) {
    for (int i = 0; i < record[0]; i++) indices[i] = record[1 + i];
    return record[0];
}
"""


@ranvier.feature_function(cuda_source=CUDA)
def listed(record, indices):
    """A count, and that many features. Counts from 100 up make other mistakes."""
    if record[0] == 100:
        raise ValueError("no such piece")
    if record[0] > 100:
        indices[0, 0] = -7 if record[0] == 101 else 0
        return (1, -1, 4, 2)[record[0] - 101]
    for entry in range(record[0]):
        indices[entry, 0] = record[1 + entry]
    return record[0]


INPUT = RecordsInput(function="listed", record_bytes=7, features=50, max_active=3, factorize_every=10)
RECIPE = ranvier.Recipe(
    input=INPUT,
    layers=(ranvier.Sparse(units=5, activation="tanh"), ranvier.Dense()),
    loss=ranvier.SquaredError(),
    optimizer=ranvier.SGD(),
    batch_size=50,
    epochs=2,
)


def sound_records(rows=200):
    records = np.random.default_rng(0).integers(0, 50, (rows, 7), np.uint8)
    records[:, 0] %= 4
    return records


def test_records_train_as_their_sparse_rows_do(tmp_path):
    records = sound_records()
    records.tofile(tmp_path / "records")
    target = records[:, 5:].copy().view("<i2")[:, 0] / 4096
    rows, places = np.nonzero(np.arange(3) < records[:, :1])
    matrix = sparse.csr_array((np.ones(len(rows)), (rows, records[rows, 1 + places])), (200, 50))
    expected = ranvier.train(RECIPE, matrix, target=target, changes={"input": ranvier.SparseInput()})
    from_array = ranvier.train(RECIPE, records, target=target)
    fields = [RecordField(offset=5, type="int16", scale=1 / 4096)]
    from_file = ranvier.train(RECIPE, tmp_path / "records", changes={"input.targets": fields})
    for model in (from_array, from_file):
        np.testing.assert_allclose(model.predict(records), expected.predict(matrix), atol=1e-5)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ([1, 50], r"leaves 50 in indices\[0, 0\]; features are 0 to 49"),
        ([4], "indexes past the end of an array"),
        ([100], "raises ValueError.*no such piece"),
        ([101], "leaves -7 in"),
        ([102], "returns -1 entries"),
        ([103], "returns 4 entries, but max_active is 3"),
        ([104], r"leaves nothing, or -1, in indices\[1, 0\]"),
    ],
)
def test_a_mistake_names_the_record_and_never_reaches_a_kernel(tmp_path, start, cause):
    records = sound_records()
    records[120, : len(start)] = start
    records.tofile(tmp_path / "records")
    with pytest.raises(InputError, match=f"record 120 at byte 840: the feature function listed {cause}"):
        ranvier.train(RECIPE, tmp_path / "records", target=np.zeros(200))

    indices, decoder = np.zeros(8, np.uint32), feature_set(INPUT).compile().ctypes
    pointers = map(np.ctypeslib.as_ctypes, (records[120], indices))
    assert decoder(*map(ctypes.cast, pointers, decoder.argtypes)) == 1
    assert indices[0] >= 50 and not indices[3:].any()


def test_random_bytes_are_refused_or_within_bounds():
    rng, accepted = np.random.default_rng(1), 0
    for record in rng.choice(np.array([0, 1, 2, 3, 4, 49, 50, 99, 100, 104], np.uint8), (300, 1, 7)):
        is_sound = record[0, 0] <= 3 and (record[0, 1 : 1 + record[0, 0]] < 50).all()
        if is_sound:
            found = decode(feature_set(INPUT), open_dataset(record, input=INPUT).read(0, 1).inputs[0])
            assert found[:, 0].tolist() == record[0, 1 : 1 + record[0, 0]].tolist()
            accepted += 1
        else:
            with pytest.raises(InputError, match="the feature function listed"):
                open_dataset(record, input=INPUT).read(0, 1)
    assert 30 < accepted < 270


def test_bad_data_and_descriptions(tmp_path):
    (tmp_path / "cut").write_bytes(bytes(17))
    with pytest.raises(InputError, match="record 2 at byte 14: the file ends after 3"):
        open_dataset(tmp_path / "cut", input=INPUT)
    with pytest.raises(InputError, match="does not hold records"):
        open_dataset(np.zeros((3, 7)), input=INPUT)
    with pytest.raises(InputError, match="reads 7"):
        open_dataset(np.zeros((3, 6), np.uint8), input=INPUT)
    with pytest.raises(InputError, match="the int16 at offset 6 does not fit in a record"):
        text.apply_changes(RECIPE, {"input.targets": [{"offset": 6, "type": "int16"}]})
    floats = text.apply_changes(RECIPE, {"input.targets": [{"offset": 3, "type": "float32"}]}).input
    with pytest.raises(InputError, match="target 0: the value is NaN"):
        open_dataset(np.array([[0, 0, 0, 255, 255, 255, 255]], np.uint8), input=floats).read(0, 1)
    with pytest.raises(InputError, match=r"must take the arguments \(record, indices\)"):
        ranvier.feature_function(lambda record: [])


def test_a_function_cannot_change_its_record():
    @ranvier.feature_function
    def scribbles(record, indices):
        record[0] = 0
        return 0

    with pytest.raises(InputError, match="Numba cannot compile the feature function scribbles"):
        ranvier.train(RECIPE, sound_records(), changes={"input.function": "scribbles"})


def test_a_function_reads_chess_files(positions):
    @ranvier.feature_function
    def kings(record, indices):
        indices[0, 0], indices[0, 1] = record[27], record[28]
        return 1

    input = RecordsInput(function="kings", record_bytes=32, features=64, max_active=1, views=2)
    samples = open_dataset(positions, input=input).read(0, 5)
    assert samples.targets.tolist() == open_dataset(positions).read(0, 5).targets.tolist()
    assert decode(feature_set(input), samples.inputs[4]).tolist() == [samples.inputs[4, 27:29].tolist()]


def test_the_examples_games_end_with_the_winners_move():
    example = runpy.run_path(str(EXAMPLES / "connect_four.py"))
    assert len(example["LINES"]) == 69
    game = np.frombuffer(example["random_game"](example["random"].Random(1)), np.uint8).reshape(-1, 43)
    assert np.count_nonzero(game[:, :42], axis=1).tolist() == list(range(len(game)))[::-1]
    assert game[:4, 42].tolist() == [2, 0, 2, 0]
