"""Which files an export replaces."""

import lzma
import pickle
import sqlite3
import stat
from contextlib import closing

import numpy as np
import onnx
import pytest
from gensim.models import KeyedVectors

import ranvier
from ranvier import InputError
from ranvier.backends.engine import Hardware
from ranvier.data.preprocessor import Preprocessor, Vocabulary
from ranvier.export import stockfish
from ranvier.export.checks import PROBE_POSITIONS
from tests.export.networks import random_model, with_weights
from tests.export.test_custom import LAYOUT
from tests.platforms import posix_only

WORDS = ("<unknown>", *(f"word{number}" for number in range(49)))
# The recipe, its changes, the format and its settings.
KINDS = {
    "bullet": ("chess768", {}, "bullet", {}),
    "ethereal": ("ethereal", {}, "ethereal", {}),
    "checkpoint": ("ethereal", {}, "ethereal", {"checkpoint": True}),
    "custom": ("chess768", {"export": LAYOUT}, "custom", {}),
    "onnx": (
        "regressor",
        {"input.features": 3, "layers": [ranvier.Dense(), ranvier.Dense(units=1)]},
        "onnx",
        {},
    ),
    "text": ("word-vectors", {"input.vocabulary": len(WORDS), "layers.2.units": 1}, "word2vec", {}),
    "binary": (
        "word-vectors",
        {"input.vocabulary": len(WORDS), "layers.2.units": 1},
        "word2vec",
        {"binary": True},
    ),
}


def exporter(kind, units=4):
    name, changes, format, settings = KINDS[kind]
    model = random_model(name, changes | {"layers.0.units": units})
    if format == "word2vec":
        fitted = Preprocessor(inputs=Vocabulary(words=WORDS))
        model = ranvier.Model(model.recipe, model.weights, [], Hardware("reference"), fitted)
    return lambda path, **options: model.export(path, format, changes=settings, **options)


def assert_survives(path, export):
    before = path.read_bytes()
    with pytest.raises(InputError, match="name another file to write, or replace it with overwrite=True"):
        export(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("kind", KINDS)
def test_an_earlier_export_of_any_width_is_replaced(kind, tmp_path):
    sizes = []
    for units in (4, 4, 7, 2):
        exporter(kind, units)(tmp_path / "net")
        sizes.append((tmp_path / "net").stat().st_size)
    assert sizes[3] < sizes[0] == sizes[1] < sizes[2]


@pytest.mark.parametrize("kind", KINDS)
def test_other_files_survive_even_at_the_exports_size(kind, tmp_path):
    export, path = exporter(kind), tmp_path / "net"
    export(path)
    size, table = path.stat().st_size, "name,price\nhouse,12\n"
    with closing(sqlite3.connect(tmp_path / "database")) as database:
        database.execute("create table houses (price)")
    for content in (
        table.encode(),
        table.encode("utf-16"),
        lzma.compress(table.encode()),
        pickle.dumps({"weights": [0.5]}),
        (tmp_path / "database").read_bytes(),
        b"MZ\x90\0\3\0\0\0\4\0\0\0\xff\xff\0\0",
        PROBE_POSITIONS.read_bytes(),
        np.random.default_rng(0).bytes(2**16),
    ):
        for each in (content, (content * (size // len(content) + 1))[:size]):
            path.write_bytes(each)
            assert_survives(path, export)
    export(path, overwrite=True)
    assert path.stat().st_size == size and path.read_bytes() != each


def test_an_export_of_another_kind_survives(tmp_path):
    for kind, other in [("checkpoint", "ethereal"), ("ethereal", "bullet"), ("bullet", "onnx")]:
        exporter(kind)(tmp_path / kind)
        assert_survives(tmp_path / kind, exporter(other))


def test_another_programs_graph_survives(tmp_path):
    (export := exporter("onnx"))(path := tmp_path / "net.onnx")
    graph = onnx.load(path)
    graph.producer_name = "pytorch"
    onnx.save(graph, path)
    assert_survives(path, export)


@pytest.mark.parametrize("kind", ["text", "binary"])
def test_another_programs_vectors_survive(kind, tmp_path):
    vectors, path = KeyedVectors(4), tmp_path / "vectors"
    vectors.add_vectors(WORDS[1:], np.random.default_rng(0).normal(size=(49, 4)))
    vectors.save_word2vec_format(path, binary=kind == "binary")
    assert_survives(path, exporter(kind))
    for content in (b"1 2\ncat 0.5 0.25\n", b"1 2\ncat 0.123456 -0.654321 \n", b"1 1\n</s> \0\0\x80?\n"):
        path.write_bytes(content)
        assert_survives(path, exporter(kind))


@pytest.mark.parametrize(
    ("description", "is_ours"),
    [(b"Trained with Ranvier", True), (b"mine", True), (b"Network trained", False)],
)
def test_a_stockfish_network_is_known_by_its_description(description, is_ours, tmp_path):
    header = bytes.fromhex("202ff37a f22e101c") + len(description).to_bytes(4, "little")
    (path := tmp_path / "net.nnue").write_bytes(header + description + bytes(100))
    settings = stockfish.Settings(description="mine")
    assert stockfish.NETWORKS["stockfish-15"].is_export(stockfish.DataFile(path), None, settings) == is_ours


def test_a_failed_check_leaves_the_earlier_export(tmp_path):
    model = random_model("chess768", {"layers.0.units": 4})
    model.export(path := tmp_path / "net", "bullet")
    before = path.read_bytes()
    with pytest.raises(InputError, match="an accumulator"):
        with_weights(model, {"layer0.weights": 100}).export(path, "bullet", overwrite=True)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


@posix_only("needs POSIX's links and permissions")
def test_a_link_and_the_permissions_stay(tmp_path):
    (link := tmp_path / "link").symlink_to(path := tmp_path / "net")
    exporter("bullet")(link)
    size = path.stat().st_size
    path.chmod(0o600)
    exporter("bullet", 8)(link)
    assert link.is_symlink() and path.stat().st_size > size
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o400)
    assert_survives(link, exporter("bullet"))
