import numpy as np
import pytest

import ranvier
from ranvier import Bucket, Dense, DenseInput, InputError, Pairwise, RecordsInput, Sparse
from ranvier.chess import Chess768, MirroredHalfKP
from ranvier.preprocessing.shapes import feature_set
from ranvier.recipe import builtin, text
from tests.backends.cases import network, plan_of, random_positions
from tests.chess.test_features import pieces_of
from tests.readers.test_feature_functions import INPUT as ANOTHER_GAME
from tests.readers.test_feature_functions import sound_records

TABLE = tuple(pieces * 7 % 5 for pieces in range(33))
RECORDS = random_positions(np.random.default_rng(0), 200)
OWN_FEATURES = RecordsInput(function="both_kings", record_bytes=32, features=64, max_active=1, views=2)


@ranvier.feature_function
def both_kings(record, indices):
    indices[0, 0], indices[0, 1] = record[27], record[28]
    return 1


@ranvier.register
def by_kings_file(records):
    return records[:, 27] % 8 // 2


def read_field(input, layer, records):
    (field,) = plan_of(network(input, Sparse(units=25), layer, layer, Dense(units=1))).index_fields
    assert field.read(records)[:, 0].tolist() == layer.pick(feature_set(input), records).tolist()
    return field.read(records)[:, 0].tolist()


@pytest.mark.parametrize("input", [Chess768(), MirroredHalfKP(threats=True), OWN_FEATURES])
@pytest.mark.parametrize(
    ("rule", "formula"),
    [
        ("bullet", lambda pieces, _: (pieces - 2) // 7),
        ("stockfish", lambda pieces, _: (pieces - 1) * 5 // 32),
        (TABLE, lambda pieces, _: pieces * 7 % 5),
        ("by_kings_file", lambda _, king: king % 8 // 2),
    ],
)
def test_buckets_follow_from_the_position_whatever_the_features(input, rule, formula):
    expected = [formula(len(pieces_of(record)), record[27]) for record in RECORDS]
    assert read_field(input, Bucket(buckets=5, rule=rule), RECORDS) == expected


def test_other_games_pick_by_the_number_of_features():
    records = sound_records()
    assert read_field(ANOTHER_GAME, Bucket(buckets=5, rule="features"), records) == records[:, 0].tolist()
    expected = [(len(pieces_of(record)) - 2) * 5 // 31 for record in RECORDS]
    assert read_field(MirroredHalfKP(), Bucket(buckets=5, rule="features"), RECORDS) == expected


@pytest.mark.parametrize("input", [ANOTHER_GAME, OWN_FEATURES])
def test_other_games_have_no_pieces_to_count(input):
    records = np.random.default_rng(0).integers(0, 3, (20, input.record_bytes), np.uint8)
    with pytest.raises(InputError, match="counts chess pieces"):
        Bucket().pick(feature_set(input), records)


def test_own_features_train_and_load_with_a_table_and_a_function(positions, tmp_path):
    layers = [
        Sparse(units=5),
        Bucket(buckets=5, rule=TABLE),
        Dense(units=4),
        Bucket(buckets=4, rule="by_kings_file"),
    ]
    changes = {"input": OWN_FEATURES, "layers": layers, "max_samples": 500, "batch_size": 250}
    model = ranvier.train("chess768", positions, changes=changes)
    model.save(tmp_path / "model")
    weights, pieces = model.weights, np.array([len(pieces_of(record)) for record in RECORDS])
    column, unit = pieces[:, np.newaxis] * 7 % 5, by_kings_file(RECORDS)
    views = weights["layer0.weights"][RECORDS[:, 27:29], column] + weights["layer0.bias"][column]
    expected = (views * weights["layer2.weights"].T[unit]).sum(axis=1) + weights["layer2.bias"][unit]
    predicted = ranvier.load(tmp_path / "model").predict(RECORDS)
    np.testing.assert_allclose(predicted, model.recipe.loss.scale * expected, atol=1e-3)


@pytest.mark.parametrize(
    ("give", "message"),
    [
        (
            lambda records: np.full(len(records), 8),
            "gave 8 for the record that begins [0-9a-f]{64}; .* 0 to 7",
        ),
        (lambda records: np.full(len(records), -1), "gave -1"),
        (lambda records: np.full(len(records), 2**32), "gave 4294967296"),
        (lambda records: np.zeros(len(records)), "must return whole numbers, but gave float64"),
        (lambda _: 0, r"must return a bucket for each record with the shape \(200,\)"),
    ],
)
def test_a_functions_mistakes_are_named(give, message):
    @ranvier.register
    def mistaken(records):
        assert not records.flags.writeable
        return give(records)

    with pytest.raises(InputError, match=f"the bucket rule mistaken {message}"):
        Bucket(rule="mistaken").pick(feature_set(Chess768()), RECORDS)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ([0] * 32, "has 32 entries; it needs 33"),
        ([0] * 32 + [8], "has the bucket 8, but the buckets are 0 to 7"),
        ([0] * 32 + [-1], "rule.32: expected"),
        ("stockfsh", "unknown bucket rule 'stockfsh'.*did you mean 'stockfish'"),
    ],
)
def test_a_bad_rule_is_refused(rule, message):
    layers = [{"type": "sparse", "units": 8}, {"type": "bucket", "rule": rule}, {"type": "dense", "units": 1}]
    with pytest.raises(InputError, match=message):
        plan_of(text.apply_changes(builtin.find("chess768"), {"layers": layers}))


@pytest.mark.parametrize(
    ("input", "layers", "message"),
    [
        (
            Chess768(),
            [Sparse(units=12), Bucket()],
            "layers.1: its input's 12 columns per view cannot be divided evenly into 8",
        ),
        (Chess768(), [Sparse(units=3), Pairwise()], "layers.1: .* cannot be divided evenly into 2 halves"),
        (DenseInput(features=3), [Dense(units=8), Bucket()], "layers.1: buckets are picked from a position"),
    ],
)
def test_layers_that_do_not_fit_are_named(input, layers, message):
    with pytest.raises(InputError, match=message):
        plan_of(network(input, *layers))


@pytest.mark.parametrize("input", [Chess768(threats=True), MirroredHalfKP(pawn_pairs=True)])
def test_threats_and_pawn_pairs_are_not_counted_for_buckets(input):
    with pytest.raises(InputError, match="threats or pawn pairs"):
        Bucket(rule="features").pick(feature_set(input), RECORDS)
    assert not Bucket(buckets=1, rule="features").pick(feature_set(input), RECORDS).any()
