"""Stockfish's networks, against versions 15.1 and 19 of that engine where they are installed."""

import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import ranvier
from ranvier import InputError
from ranvier.data.stored import DataFile
from ranvier.export import leb128, stockfish
from ranvier.export.checks import PROBE_POSITIONS
from ranvier.plan.samples import Samples
from ranvier.recipe import builtin, text
from tests.export.networks import fen, random_model, records_of, with_weights
from tests.tiers import thorough_only

BYTES_AFTER_THE_DESCRIPTION = 47_001_412
UNITS_IN_A_PAWN = 361


@pytest.fixture(scope="module")
def engine():
    program = shutil.which("stockfish", path=os.pathsep.join([*os.get_exec_path(), "/usr/games"]))

    def run(*commands: str) -> str:
        return subprocess.check_output([program], input="\n".join([*commands, "quit\n"]), text=True)

    if not program or not run().startswith("Stockfish 15.1 "):
        pytest.skip("needs Stockfish 15.1, which is Debian 12's stockfish")
    return run


@pytest.fixture(scope="module")
def model():
    return random_model("stockfish-15", table=0.1, first=0.2, second=0.8, output=1.6, psqt=0.5)


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("stockfish") / "ours.nnue"
    return path, model.export(path, "stockfish-15", changes={"description": "Ours"})


def test_the_integers_follow_the_floats(model, exported):
    path, report = exported
    assert path.stat().st_size == 12 + len("Ours") + BYTES_AFTER_THE_DESCRIPTION
    assert report.mean_difference < 0.06 * model.predict(PROBE_POSITIONS).std()


def test_the_engine_evaluates_as_we_do(engine, model, exported, positions):
    path, records = exported[0], records_of(positions)[::2]
    commands = [f"position fen {fen(record, row % 2)}\neval" for row, record in enumerate(records)]
    printed = engine(f"setoption name EvalFile value {path}", *commands)
    theirs = re.findall(r"^NNUE evaluation +(\S+)", printed, re.MULTILINE)
    for_white = stockfish.NETWORKS["stockfish-15"].evaluate(path, model.recipe, Samples(records)) * np.tile(
        [1, -1], 500
    )
    assert theirs == [f"{score / UNITS_IN_A_PAWN:+.2f}" for score in for_white]


@pytest.fixture(scope="module")
def engine_19():
    folder = os.environ.get("RANVIER_STOCKFISH_WEB")
    if not folder:
        pytest.skip("set RANVIER_STOCKFISH_WEB to the folder of npm's @lichess-org/stockfish-web 0.5.0")
    driver, script = Path(__file__).with_name("stockfish_web.mjs"), Path(folder, "sf_19.js").resolve()

    def evaluate(network: Path, records: np.ndarray) -> list[int]:
        fens = "\n".join(fen(record, row % 2) for row, record in enumerate(records))
        printed = subprocess.check_output(
            ["node", driver, script, network], input=fens, text=True, timeout=300
        )
        return [int(each) for each in re.findall(r"(\S+) \(side to move, internal units", printed)]

    return evaluate


def test_stockfish_19_evaluates_a_trained_network_as_we_do(engine_19, positions, tmp_path):
    # Large steps, so that the eight stacks part from each other and weights reach their limits.
    changes = {"epochs": 1, "batch_size": 250, "optimizer.learning_rate": 0.02}
    model, records = ranvier.train("stockfish-19", positions, changes=changes), records_of(positions)[::2]
    model.export(path := tmp_path / "ours.nnue", "stockfish-19")
    theirs = engine_19(path, records)
    ours = stockfish.NETWORKS["stockfish-19"].evaluate(path, model.recipe, Samples(records))
    path.unlink()
    assert theirs == ours.tolist() and len(set(theirs)) > 300
    assert np.abs(model.predict(positions)[::2].ravel() - theirs).max() < 2.5


@thorough_only
@pytest.mark.parametrize(("name", "blocks"), [("stockfish-18", 3), ("stockfish-19", 5)])
def test_a_network_with_threats_comes_back_byte_for_byte(name, blocks, tmp_path):
    model = random_model(name, table=0.05, first=0.1, second=0.5, output=0.5, psqt=0.2)
    model.export(tmp_path / "net", name)
    ranvier.import_model(tmp_path / "net", name).export(tmp_path / "again", name)
    content = (tmp_path / "net").read_bytes()
    is_same = (tmp_path / "again").read_bytes() == content
    assert is_same and content.count(leb128.SIGNATURE) == blocks


def test_a_rounded_network_predicts_as_the_engine_with_its_units_in_any_order(positions, tmp_path):
    name, changes = "stockfish-17-small", {"epochs": 2, "batch_size": 250, "quantize": True}
    model = ranvier.train(name, positions, changes=changes | {"optimizer.learning_rate": 0.01})
    plain = model.export(tmp_path / "plain", name, data=positions)
    assert plain.mean_difference < 2 < model.predict(positions).std() / 50
    assert model.export(tmp_path / "permuted", name, data=positions, changes={"permute": True}) == plain
    is_same = (tmp_path / "permuted").read_bytes() == (tmp_path / "plain").read_bytes()
    assert not is_same


def test_a_narrower_table_is_filled_with_units_that_do_nothing(positions, tmp_path):
    changes = {"layers.0.units": 38, "epochs": 2, "batch_size": 250, "quantize": True}
    model = ranvier.train("stockfish-15", positions, changes=changes | {"optimizer.learning_rate": 0.01})
    model.export(path := tmp_path / "net", "stockfish-17-small")
    whole = ranvier.import_model(path, "stockfish-17-small", changes={"quantize": True})
    assert model.predict(positions).std() > 100
    np.testing.assert_allclose(whole.predict(positions), model.predict(positions), atol=0.01)
    with pytest.raises(InputError, match=r"sparse layer has 38 units, but a small network .* has 128"):
        ranvier.import_model(path, "stockfish-17-small", changes={"layers.0.units": 38})
    with pytest.raises(InputError, match=r"layers\.0 differs"):
        random_model("stockfish-15", {"layers.0.units": 130}).export(path, "stockfish-17-small")


def test_the_engines_own_network_survives_an_import(engine, tmp_path):
    engine(f"export_net {tmp_path / 'theirs.nnue'}")
    imported = ranvier.import_model(tmp_path / "theirs.nnue", "stockfish-15", device="reference")
    report = imported.export(tmp_path / "again.nnue", "stockfish-15")
    theirs, again = ((tmp_path / name).read_bytes() for name in ("theirs.nnue", "again.nnue"))
    is_same = again[-BYTES_AFTER_THE_DESCRIPTION:] == theirs[-BYTES_AFTER_THE_DESCRIPTION:]
    assert is_same
    assert report.mean_difference < 15
    assert imported.recipe == builtin.find("stockfish-15")


@pytest.mark.parametrize(
    ("at", "content", "message"),
    [
        (4, b"\0", "byte 0: the header is not that of a network of Stockfish 15.1"),
        (11, b"\1", "byte 8: the description is cut off"),
        (8, b"\5", "has 47,001,428 bytes, but this network takes 47,001,429"),
        (16, b"\0", "byte 16: the input's hash is 00"),
        (47_001_428 - 17_640, b"\0", "a stack's hash"),
    ],
)
def test_a_damaged_file(exported, tmp_path, at, content, message):
    with shutil.copy(exported[0], tmp_path / "bad.nnue").open("r+b") as file:
        file.seek(at)
        file.write(content)
    with pytest.raises(InputError, match=f"bad.nnue.*{message}"):
        ranvier.import_model(tmp_path / "bad.nnue", "stockfish-15")
    (tmp_path / "bad.nnue").unlink()


def test_what_the_engine_cannot_load_leaves_no_file(model, tmp_path):
    with pytest.raises(InputError, match=r"second\.weights times 64 reaches 128"):
        with_weights(model, {"second.weights": 2}).export(tmp_path / "net", "stockfish-15")
    for changes, message in [
        ({"layers.0.activation": "relu"}, "layers.0 differs"),
        ({"layers.9.inputs": ["clipped", "squared"]}, "layers.9 differs"),
        ({"input": ranvier.chess.HalfKP()}, "the input is halfkp"),
        ({"input.pawn_pairs": True}, "the input's threats or pawn pairs differ"),
    ]:
        other = ranvier.Model(text.apply_changes(model.recipe, changes), model.weights, [], None)
        with pytest.raises(InputError, match=message):
            other.export(tmp_path / "net", "stockfish-15")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("version", "hash", "message"),
    [
        (0x7AF32F20, 0x1C102EF2, "use format='stockfish-15'"),
        (0x7AF32F20, 0x1C102B72, "use format='stockfish-16'"),
        (0x7AF32F20, 0x1C103072, "Stockfish 16.1, which cannot be imported"),
        (0x7AF32F20, 0x1C1020F2, "use format='stockfish-17'"),
        (0x7AF32F20, 0xEC102EF2, "use format='stockfish-18'"),
        (0x6A448AFA, 0xA85B2205, "use format='stockfish-19'"),
        (0x7AF32F20, 0xA85B2205, "its version is unknown"),
    ],
)
def test_a_file_of_another_version_is_named(tmp_path, version, hash, message):
    (tmp_path / "net").write_bytes(struct.pack("<III", version, hash, 0))
    with pytest.raises(InputError, match=message):
        ranvier.import_model(tmp_path / "net", "stockfish-17-small")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    model = random_model("stockfish-17-small", table=0.3, first=0.4, second=0.8, output=1.6, psqt=0.5)
    model.export(path := tmp_path_factory.mktemp("stockfish") / "small.nnue", "stockfish-17-small")
    return path.read_bytes()


def test_a_compressed_network_comes_back_byte_for_byte(small, tmp_path):
    assert small[4:8] == struct.pack("<I", 0x1C103C92) and small.count(b"COMPRESSED_LEB128") == 3
    (tmp_path / "net").write_bytes(small)
    ranvier.import_model(tmp_path / "net", "stockfish-17-small").export(
        tmp_path / "again", "stockfish-17-small"
    )
    is_same = (tmp_path / "again").read_bytes() == small
    assert is_same


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:100_000], "truncated"),
        (lambda content: content + b"\0", "but this network takes"),
        (
            lambda content: content.replace(b"LEB128", b"LEB127"),
            "byte 36: expected a compressed block of 128 numbers",
        ),
        (lambda content: content[:5000] + b"\xff" * 6 + content[5006:], r"byte (499\d|5000): .* fit int16"),
        (lambda content: content[:-3304] + b"\0" + content[-3303:], "a stack's hash"),
    ],
)
def test_a_damaged_compressed_file(small, tmp_path, damage, message):
    (tmp_path / "bad.nnue").write_bytes(damage(small))
    with pytest.raises(InputError, match=f"bad.nnue.*{message}"):
        ranvier.import_model(tmp_path / "bad.nnue", "stockfish-17-small")


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.sampled_from([np.int16, np.int32]).flatmap(lambda kind: arrays(kind, st.integers(1, 50))))
def test_any_integers_survive_compression(tmp_path_factory, values):
    (path := tmp_path_factory.getbasetemp() / "block").write_bytes(block := leb128.encode_block(values))
    assert leb128.decode_block(found := np.empty_like(values), DataFile(path), 0) == len(block)
    assert found.tolist() == values.tolist()


def test_the_bytes_of_signed_leb128():
    block = leb128.encode_block(np.array([2, -2, 63, 64, -64, -65, -123456], np.int32))
    assert block == b"COMPRESSED_LEB128" + bytes.fromhex("0b000000 02 7e 3f c000 40 bf7f c0bb78")
