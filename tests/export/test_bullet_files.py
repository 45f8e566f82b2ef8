"""bullet's layout with buckets, the C example that reads it, and bullet's three files as imports."""

import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ranvier
from ranvier import InputError
from ranvier.export import bullet
from ranvier.export.architecture import shapes_of
from ranvier.export.layout import Packing
from ranvier.plan.samples import Samples
from tests.export.networks import fen, random_model, records_of

NARROW = {"layers.0.units": 8}


@pytest.fixture(scope="module")
def model():
    return random_model("chess-buckets", NARROW, layer1=1.9)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(("recipe", "options"), [("chess768", []), ("chess-buckets", ["-DBUCKETED"])])
def test_the_c_example_equals_our_integers(recipe, options, positions, tmp_path):
    model, records = random_model(recipe, {"layers.0.units": 24}, layer1=1.5), records_of(positions)
    report = model.export(tmp_path / "net.bin", "bullet", data=positions)
    source = Path(__file__).parents[2] / "examples/evaluate.c"
    options = [*options, "-DUNITS=24", "-std=c99", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", *options, "-o", tmp_path / "evaluate", source], check=True)
    fens = "".join(fen(record, row % 2) + "\n" for row, record in enumerate(records))
    printed = subprocess.check_output([tmp_path / "evaluate", tmp_path / "net.bin"], input=fens, text=True)
    scores = np.array(printed.split(), int)

    network = bullet._network(model.recipe)
    stored = Packing(network.layout(bullet.Settings()), shapes_of(model.recipe)).stored(tmp_path / "net.bin")
    assert scores.tolist() == network.scores(stored, Samples(records), bullet.Settings()).tolist()
    assert report.mean_difference == pytest.approx(np.abs(scores - model.predict(positions)).mean(), rel=1e-4)
    assert report.mean_difference < 0.02 * scores.std()


@pytest.mark.parametrize("filled", [True, False])
def test_an_import_exports_the_same_bytes(model, tmp_path, filled):
    model.export(tmp_path / "net.bin", "bullet", changes={"qb": 32})
    content = (tmp_path / "net.bin").read_bytes()
    (tmp_path / "given.bin").write_bytes(content if filled else content[: 2 * (7681 * 8 + 17 * 8)])
    imported = ranvier.import_model(
        tmp_path / "given.bin", "bullet", "chess-buckets", changes=NARROW | {"qb": 32}, device="reference"
    )
    imported.export(tmp_path / "again.bin", "bullet", changes={"qb": 32})
    assert (tmp_path / "again.bin").read_bytes() == content


def test_an_import_can_be_trained_from_where_it_stands(positions, tmp_path):
    wide = random_model("chess-buckets", NARROW, layer0=0.99)
    wide.export(tmp_path / "net.bin", "bullet")
    imported = ranvier.import_model(
        tmp_path / "net.bin", "bullet", "chess-buckets", changes=NARROW, device="reference"
    )
    assert not imported.recipe.layers[0].factorize
    imported.save(tmp_path / "model")
    tuned = ranvier.train(None, positions, init=tmp_path / "model", changes={"epochs": 1}, device="reference")
    assert tuned.history[0].loss == pytest.approx(wide.evaluate(positions)["loss"], rel=1e-2)


def named(**tensors: np.ndarray) -> bytes:
    return b"".join(
        name.encode() + b"\n" + struct.pack("<Q", each.size) + each.tobytes()
        for name, each in tensors.items()
    )


def bullets_tensors(model) -> dict[str, np.ndarray]:
    table, bias, output, output_bias = model.weights.values()
    return {"l1w": output, "l0f": table[7680:], "l0w": table[:7680], "l0b": bias, "l1b": output_bias}


@pytest.mark.parametrize("older_style", [False, True])
def test_weights_bin(model, tmp_path, older_style):
    tensors = bullets_tensors(model)
    if older_style:
        tensors["l0w"] = np.vstack([tensors.pop("l0f"), tensors["l0w"]])
    (tmp_path / "weights.bin").write_bytes(named(**tensors))
    imported = ranvier.import_model(tmp_path / "weights.bin", "bullet", "chess-buckets", changes=NARROW)
    assert imported.recipe == model.recipe
    np.testing.assert_equal(dict(imported.weights), dict(model.weights))


def test_raw_bin(tmp_path):
    model = random_model("chess768", NARROW)
    (tmp_path / "raw.bin").write_bytes(b"".join(each.tobytes() for each in model.weights.values()))
    imported = ranvier.import_model(tmp_path / "raw.bin", "bullet", changes=NARROW)
    np.testing.assert_equal(dict(imported.weights), dict(model.weights))


def test_raw_bin_is_refused_where_it_lacks_the_factoriser(model, tmp_path):
    tensors, raw = bullets_tensors(model), tmp_path / "raw.bin"
    raw.write_bytes(b"".join(tensors[name].tobytes() for name in ("l0w", "l0b", "l1w", "l1b")))
    with pytest.raises(InputError, match=r"leaves out the factoriser; import optimiser_state.weights\.bin"):
        ranvier.import_model(raw, "bullet", "chess-buckets", changes=NARROW)
    without = NARROW | {"layers.0.factorize": False}
    ranvier.import_model(raw, "bullet", "chess-buckets", changes=without)
    (tmp_path / "optimiser_state").mkdir()
    (tmp_path / "optimiser_state/weights.bin").write_bytes(named(**tensors))
    with pytest.raises(InputError, match=r"weights\.bin, which includes the factoriser"):
        ranvier.import_model(raw, "bullet", "chess-buckets", changes=without)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("momentum.bin", np.negative),
        ("velocity.bin", np.square),
        ("renamed.bin", np.square),
        ("renamed.bin", lambda tensor: tensor / 1000),
    ],
)
def test_the_optimisers_state_is_no_network(model, tmp_path, name, change):
    (tmp_path / name).write_bytes(
        named(**{key: change(each) for key, each in bullets_tensors(model).items()})
    )
    with pytest.raises(InputError, match=r"state of bullet's optimiser.*weights\.bin"):
        ranvier.import_model(tmp_path / name, "bullet", "chess-buckets", changes=NARROW)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: named(**tensors)[:-1], "the file ends in the middle of the 8 values of l1b"),
        (lambda tensors: named(**tensors) + b"?", r"byte \d+: expected a new tensor's name"),
        (lambda tensors: named(**tensors, l2w=tensors["l1b"]), "no tensor that matches l2w"),
        (lambda tensors: named(l0w=tensors["l0w"]), "has no tensor l0b"),
        (lambda tensors: named(**tensors | {"l1w": tensors["l1b"]}), "l1w has 8 values, .* needs 16 × 8"),
        (lambda tensors: named(**tensors | {"l1b": tensors["l1b"] * np.nan}), "layer1.bias .* not finite"),
        (lambda _: bytes(2 * (7681 * 16 + 33 * 8)), "try changes={'layers.0.units': 16}, which matches"),
        (lambda _: bytes(1000), "has 1,000 bytes, but this network takes 123,168 as quantised.bin"),
    ],
)
def test_a_bad_file_is_named(model, tmp_path, change, message):
    (tmp_path / "bad.bin").write_bytes(change(bullets_tensors(model)))
    with pytest.raises(InputError, match=f"bad.bin.*{message}"):
        ranvier.import_model(tmp_path / "bad.bin", "bullet", "chess-buckets", changes=NARROW)


def test_weights_bin_is_written_back(model, tmp_path):
    path = tmp_path / "weights.bin"
    for _ in range(2):  # the second replaces the first
        assert model.export(path, "bullet", changes={"checkpoint": True}).max_difference < 1e-3
    tensors = bullets_tensors(model)
    assert path.read_bytes() == named(**{name: tensors[name] for name in ("l0w", "l0f", "l0b", "l1w", "l1b")})
    (tmp_path / "momentum.bin").touch()
    with pytest.raises(InputError, match="not recognised as an earlier"):
        model.export(path, "bullet", changes={"checkpoint": True})


def test_a_shared_layer_has_its_own_names(tmp_path):
    model = random_model("chess768", NARROW | {"layers.1.shared_units": 1})
    model.export(tmp_path / "net", "bullet", changes={"checkpoint": True})
    assert b"l1fw\n" in (content := (tmp_path / "net").read_bytes()) and b"l1fb\n" in content
    imported = ranvier.import_model(tmp_path / "net", "bullet", model.recipe)
    np.testing.assert_equal(dict(imported.weights), dict(model.weights))


@pytest.fixture
def checkpoint(model, tmp_path):
    (state := tmp_path / "net-10/optimiser_state").mkdir(parents=True)
    changes = {
        "weights": np.positive,
        "momentum": lambda each: each / 1e3,
        "velocity": lambda each: (each**2 + 1) / 1e6,
    }
    for file, change in changes.items():
        tensors = {name: change(each) for name, each in bullets_tensors(model).items()}
        (state / f"{file}.bin").write_bytes(named(**tensors))
    return state.parent


@pytest.mark.parametrize("imports_first", [False, True])
@pytest.mark.parametrize("optimizer", [{"sparse_updates": "dense"}, {"bias_correction": True}])
def test_a_checkpoints_moments_make_the_next_step(model, checkpoint, positions, imports_first, optimizer):
    changes = NARROW | {f"optimizer.{key}": value for key, value in optimizer.items()}
    if imports_first:
        imported = ranvier.import_model(
            checkpoint / "optimiser_state", "bullet", "chess-buckets", changes=NARROW
        )
        imported.save(checkpoint := checkpoint / "imported")
        np.testing.assert_equal(dict(ranvier.load(checkpoint).weights), dict(model.weights))
    changes |= {"epochs": 1, "optimizer.learning_rate": 0.01, "optimizer.weight_decay": 0}
    changes |= {"optimizer.clip_weights": None, "optimizer.beta1": 1 - 1e-4, "optimizer.beta2": 1 - 1e-4}
    tuned = ranvier.train("chess-buckets", positions, init=checkpoint, changes=changes, device="reference")
    for name, before in model.weights.items():
        steps = tuned.weights[name] - before
        used = steps != 0  # a lazy row that the batch does not use stays
        assert used.all() == (name != "layer0.weights" or "sparse_updates" in optimizer)
        expected = -0.01 * before / np.sqrt(before**2 + 1)
        assert np.median(np.abs(steps - expected)[used]) < 0.05 * np.abs(expected).mean()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: (state / "weights.bin").unlink(), "not a bullet checkpoint"),
        (lambda state: shutil.copy(state / "momentum.bin", state / "velocity.bin"), "holds a negative value"),
        (lambda state: (state / "momentum.bin").write_bytes(named(x=np.ones(0))), "momentum.bin has no"),
    ],
)
def test_a_bad_checkpoint_is_named(checkpoint, change, message):
    change(checkpoint / "optimiser_state")
    with pytest.raises(InputError, match=message):
        ranvier.import_model(checkpoint, "bullet", "chess-buckets", changes=NARROW)


def test_a_checkpoint_without_moments_is_told(checkpoint, caplog):
    (checkpoint / "optimiser_state/velocity.bin").unlink()
    ranvier.import_model(checkpoint, "bullet", "chess-buckets", changes=NARROW)
    assert "has no velocity.bin" in caplog.text


@settings(max_examples=60)
@given(st.sampled_from([*range(12), *range(3084, 3140)]), st.integers(1, 255), st.booleans())
def test_a_damaged_weights_bin_is_refused_or_differs_in_one_value(tmp_path_factory, at, flipped, is_cut):
    sizes = {"l0w": 768, "l0b": 1, "l1w": 2, "l1b": 1}
    tensors = {name: np.resize(np.float32([1, -1]), size) for name, size in sizes.items()}
    content = bytearray(named(**tensors))
    at = min(at, len(content) - 1)
    content[at] ^= flipped
    path = tmp_path_factory.getbasetemp() / "damaged.bin"
    path.write_bytes(content[:at] if is_cut else content)
    try:
        imported = ranvier.import_model(path, "bullet", changes={"layers.0.units": 1})
    except InputError as error:
        assert "damaged.bin" in str(error)
    else:
        assert not is_cut
        assert (
            np.count_nonzero(
                np.concatenate([*imported.weights.values()], None) != np.hstack([*tensors.values()])
            )
            == 1
        )
