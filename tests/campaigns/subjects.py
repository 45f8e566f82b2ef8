"""Everything that reads a user's file: a sound file for each, how to damage it, and how it is used."""

import bz2
import gzip
import io
import lzma
import random
import re
import shutil
import tarfile
import zipfile
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import tomli_w

import ranvier
from ranvier import InputError
from ranvier.cli.engine_options import read_book
from ranvier.models import tensor_file
from ranvier.readers.datasets import open_inputs
from ranvier.recipe import builtin, text
from ranvier.report.runs import read_runs
from tests.campaigns import damage
from tests.campaigns.problems import Problem, narrow, problems
from tests.chess import games, test_pgn
from tests.export.networks import random_model

ROWS = 12
_RULES = ranvier.Filter(max_score=2**15, drop_checks=True)
_BOOK = b'[Event "a"]\n[Variant "Standard"]\n\n1. e4 {book} (1. d4 $1) e5 2. Nf3 *\n\n' * 3
_ONE_STEP = {"max_samples": 1}
_LINES = ("fasttext", "many labels", "several labels")
_TEXT = ("text", "plain", "svmlight", "csv", "json lines", "words", *_LINES)
_TABLES = ("csv", "gzipped csv", "csv in zstd", "parquet", "feather", "xlsx", "json lines", *_LINES)
_SAVED = ("npy", "svmlight", "bulletformat", "stacks", "words", "records", "csv", "feather", *_LINES[:2])
_OPTIMIZERS = [
    {"type": "sgd", "momentum": 0.5, "l1_penalty": 0.1, "clip_gradients": 1, "averaging": 0.5},
    {"type": "rmsprop", "learning_rate": {"type": "cosine", "start": 0.01, "warmup_steps": 3}},
    {"type": "natural", "input_rank": 2, "delta_rank": 2, "learning_rate": {"type": "plateau", "start": 0.1}},
    {"type": "adam", "rectify": True, "lookahead": 0.5, "lookahead_every": 2},
    {"type": "classic-natural", "rank": 2},
    {"type": "sign-confidence"},
]


@dataclass(frozen=True)
class Subject:
    """`use` may raise `InputError`. Its `share` of the cases is lower where they are slow."""

    sound: bytes
    damaged: Callable[[bytes, random.Random], bytes]
    use: Callable[[Path, random.Random], object]
    share: float = 1


def subjects(folder: Path, large: bool) -> dict[str, Subject]:
    known = problems(folder, ROWS)
    models = {
        name: each.train(changes=_ONE_STEP, out=folder / f"run of {name}") for name, each in known.items()
    }
    found = {name: _data(name, each, models[name]) for name, each in known.items()}
    for name in _SAVED:
        run, share = folder / f"run of {name}", 0.3 if name in _TABLES else 1
        model, (saved,) = run / "model.safetensors", (run / "checkpoints").iterdir()
        found[f"model of {name}"] = Subject(
            model.read_bytes(), damage.in_safetensors, partial(_predict, known[name]), share
        )
        found[f"checkpoint of {name}"] = Subject(
            saved.read_bytes(), damage.in_safetensors, partial(_resume, known[name]), share / 2
        )
    found |= _games(models["bulletformat"]) | _networks(folder, known["bulletformat"], large)
    return found | _recipes(known) | _vectors(known["several labels"]) | _history(folder, known["npy"])


def _data(name: str, problem: Problem, model: ranvier.Model) -> Subject:
    def use(path, chance):
        if name in games.WRITERS:
            with _naming(path):
                _decode_positions(path, chance)
        if chance.random() < (0.5 if name in _TABLES else 0.1):
            return Problem(problem.recipe, path, problem.target).train(changes=_ONE_STEP)
        with _naming(path):
            return model.predict(path)

    damaged = damage.in_text if name in _TEXT else partial(damage.in_bytes, head=160)
    return Subject(problem.data.read_bytes(), damaged, use, 0.4 if name in _TABLES else 1)


@contextmanager
def _naming(path: Path):
    try:
        yield
    except InputError as error:
        assert str(path) in str(error), "the message does not name the file"
        raise


def _decode_positions(path: Path, chance: random.Random) -> None:
    source = open_inputs(path)
    if source.layout.kind != "records":
        return
    cut = chance.randrange(source.slots)
    for each in (source, source.filtered(_RULES)):
        _assert_sound(np.concatenate([each.read(0, cut).inputs, each.read(cut, source.slots).inputs]))
    games.fens(games.decoded(source))


def _games(model: ranvier.Model) -> dict[str, Subject]:
    """Formats whose positions may lack their labels, the same files as books, and archives."""

    def use(path, chance):
        with _naming(path):
            model.predict(path)
            if (source := open_inputs(path)).layout.kind == "records":
                _assert_sound(source.filtered(_RULES).read(0, source.slots).inputs)

    def use_as_book(path, chance):
        with _naming(path):
            read_book(path)

    pgn = test_pgn.generate(0).encode()
    plain = re.sub(rb"\{[^}]*\}", b"", pgn)
    entries = games.entries(games.games(2, 1))[:ROWS]
    epd = "".join(f'{each.board.epd()} ce {each.score % 99}; c9 "1-0";\n' for each in entries).encode()
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as archive:
        for name, content in {"a.pgn.bz2": bz2.compress(pgn), "b.pgn": plain}.items():
            (entry := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("a.epd"), epd, zipfile.ZIP_DEFLATED)
    texts = {"pgn": pgn, "pgn without scores": plain, "epd": epd}
    packed = {
        "tar": tar.getvalue(),
        "tar.gz": gzip.compress(tar.getvalue(), mtime=0),
        "zip": zipped.getvalue(),
        "xz": lzma.compress(games.content("binpack", 2, 4), preset=0),
    }
    return (
        {f"games in {name}": Subject(each, damage.in_text, use, 0.5) for name, each in texts.items()}
        | {
            f"games in {name}": Subject(each, partial(damage.in_bytes, head=512), use, 0.5)
            for name, each in packed.items()
        }
        | {
            f"games in a book of {name}": Subject(each, damage.in_text, use_as_book, 0.3)
            for name, each in {"pgn": _BOOK, "epd": epd}.items()
        }
    )


def _assert_sound(records: np.ndarray) -> None:
    """What the feature sets rely on."""
    occupied = np.unpackbits(records[:, :8], axis=1, bitorder="little").astype(bool)
    codes = np.stack([records[:, 8:24] & 15, records[:, 8:24] >> 4], axis=2).reshape(-1, 32)
    assert (occupied.sum(axis=1) <= 32).all() and (records[:, 26] <= 2).all()
    board = np.where(occupied, np.take_along_axis(codes, (occupied.cumsum(axis=1) - 1) % 32, axis=1), 0)
    rows = np.arange(len(records))
    assert ((board & 7 >= 5).sum(axis=1) == 2).all()
    assert (board[rows, records[:, 27]] == 5).all() and (board[rows, records[:, 28] ^ 56] == 13).all()


def _renew_checksum(path: Path, chance: random.Random) -> None:
    """Nearly any damage fails the checksum, so most cases get a new one and go on to what lies behind it."""
    if chance.random() < 0.8:
        with mock.patch.object(tensor_file, "check_checksum"):
            content = tensor_file.read(path)
        tensor_file.write(path, *content)


def _predict(problem: Problem, path: Path, chance: random.Random) -> None:
    with _naming(path):
        _renew_checksum(path, chance)
        model = ranvier.load(path, threads=1)
    model.predict(problem.data)


def _resume(problem: Problem, path: Path, chance: random.Random) -> None:
    _renew_checksum(path, chance)
    ranvier.load(path, threads=1)
    shutil.rmtree(run := path.with_name("resumed"), ignore_errors=True)
    (run / "checkpoints").mkdir(parents=True)
    path.rename(run / "checkpoints/step-000000000001.safetensors")
    changes = {"max_samples": 33}
    ranvier.train(None, problem.data, target=problem.target, out=run, resume=True, changes=changes, threads=1)


def _recipes(known: dict[str, Problem]) -> dict[str, Subject]:
    """Those that are built in, made narrow, and one for each optimiser."""
    names = ("npy", "svmlight", "bulletformat", "marlinformat", "gzipped csv", "words", "records")
    names += ("stacks", "feather", "fasttext", "many labels")
    pairs = {name: (known[name].recipe, known[name]) for name in names}
    narrower = {"layers.0.units": 2, "layers.1.type": "pairwise", "batch_size": 16}
    pairs["stockfish-15"] = text.apply_changes(builtin.find("stockfish-15"), narrower), known["bulletformat"]
    for at, optimizer in enumerate(_OPTIMIZERS):
        problem = known[("npy", "svmlight")[at % 2] if "natural" not in optimizer["type"] else "npy"]
        pairs[optimizer["type"]] = text.apply_changes(problem.recipe, {"optimizer": optimizer}), problem
    workers = {"workers": {"count": 2, "mode": "synchronized"}, "skip_backward": "right"}
    pairs["workers"] = text.apply_changes(known["npy"].recipe, workers), known["npy"]
    trees = {name: text.to_data(recipe) for name, (recipe, _) in pairs.items()}

    def damaged(name, content, chance):
        if chance.random() < 0.25:
            return damage.in_text(content, chance)
        donors = chance.sample(list(trees.values()), 2)
        return tomli_w.dumps(damage.in_values(trees[name], chance, donors)).encode()

    def use(problem, path, chance):
        problem.train(path, changes=_ONE_STEP)

    return {
        f"recipe {name}": Subject(
            text.to_toml(recipe).encode(), partial(damaged, name), partial(use, each), 0.4
        )
        for name, (recipe, each) in pairs.items()
    }


def _vectors(problem: Problem) -> dict[str, Subject]:
    def use(path, chance):
        with _naming(path):
            problem.train(vectors=path, changes=_ONE_STEP | {"layers.0.units": 2})

    content = b"3 2\nfox 0.5 -1\ndog 1e-1 2\nowl 0 0.25\n"
    return {"word vectors": Subject(content, damage.in_text, use, 0.3)}


def _networks(folder: Path, problem: Problem, large: bool) -> dict[str, Subject]:
    """The files that `import` reads."""

    def subject(format, recipe, content, share=0.5):
        def use(path, chance):
            ranvier.import_model(path, format, recipe, threads=1).predict(problem.data)

        return Subject(content, partial(damage.in_bytes, head=64), use, share)

    def exported(format, recipe):
        problem.train(recipe, changes=_ONE_STEP).export(folder / f"{format} network", format)
        return (folder / f"{format} network").read_bytes()

    small, ethereal = narrow("chess768", **{"layers.0.units": 1}), narrow("ethereal", **{"layers.0.units": 1})
    weights = problem.train(small, changes=_ONE_STEP).weights
    custom = text.apply_changes(small, {"export": [{"name": name} for name in weights]})
    named = b"".join(
        name + b"\n" + each.size.to_bytes(8, "little") + each.tobytes()
        for name, each in zip([b"l0w", b"l0b", b"l1w", b"l1b"], weights.values(), strict=True)
    )
    found = {
        "import bullet": subject("bullet", small, exported("bullet", small)),
        "import bullet's weights": subject("bullet", small, named),
        "import custom": subject("custom", custom, exported("custom", custom)),
        "import ethereal": subject("ethereal", ethereal, exported("ethereal", ethereal), 0.1),
    }
    stacks = text.apply_changes(builtin.find("chess-layers"), {"layers.0.units": 2})
    found["import chess-layers"] = subject("chess-layers", stacks, exported("chess-layers", stacks), 0.1)
    # Each of these formats has only one size, from 3 to 90 MB.
    shares = {"stockfish-15": 0.02, "stockfish-17-small": 0.05, "stockfish-19": 0.005} if large else {}
    for format, share in shares.items():
        model = random_model(format, spread=0.01)
        model.export(path := folder / f"{format} network", format)
        found[f"import {format}"] = subject(format, model.recipe, path.read_bytes(), share)
    return found


def _history(folder: Path, problem: Problem) -> dict[str, Subject]:
    problem.train(valid=0.3, changes={"epochs": 3}, out=(run := folder / "reported"))

    def use(path, chance):
        shutil.copy(run / "recipe.toml", path.parent)
        path.replace(path.with_name("history.jsonl"))
        (read,) = read_runs([path.parent])
        return read.history and read.rates()

    return {"history": Subject((run / "history.jsonl").read_bytes(), damage.in_text, use, 0.3)}
