import dataclasses

import pytest

from ranvier import Bucket, Dense, DenseInput, InputError, Pairwise, Sparse
from ranvier.chess import Chess768, MirroredHalfKP
from ranvier.chess.features import feature_set
from tests.backends.cases import network, plan_of


def test_the_rules_count_kings_whether_or_not_the_features_do():
    with_kings, without = feature_set(Chess768()), feature_set(MirroredHalfKP())
    assert Bucket().by_entries(with_kings)[2:] == Bucket().by_entries(without)
    assert Bucket().by_entries(without)[:6] == (0, 0, 0, 0, 1, 1)
    assert Bucket(rule="stockfish").by_entries(without)[:6] == (0, 0, 0, 1, 1, 1)
    assert Bucket(buckets=3).by_entries(without) == (0,) * 11 + (1,) * 11 + (2,) * 9


def test_other_games_pick_by_the_number_of_features():
    game = dataclasses.replace(feature_set(Chess768()), max_active=8, unlisted_pieces=None)
    assert Bucket(buckets=3, rule="features").by_entries(game) == (0, 0, 0, 1, 1, 1, 2, 2, 2)
    with pytest.raises(InputError, match="counts chess pieces"):
        Bucket().by_entries(game)


@pytest.mark.parametrize(
    ("input", "layers", "message"),
    [
        (
            Chess768(),
            [Sparse(units=12), Bucket()],
            "layers.1: its input's 12 columns a view do not divide into 8",
        ),
        (Chess768(), [Sparse(units=3), Pairwise()], "layers.1: .* do not divide into 2 halves"),
        (DenseInput(features=3), [Dense(units=8), Bucket()], "layers.1: buckets are picked from a position"),
    ],
)
def test_layers_that_do_not_fit_are_named(input, layers, message):
    with pytest.raises(InputError, match=message):
        plan_of(network(input, *layers))
