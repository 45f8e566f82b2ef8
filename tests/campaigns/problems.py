"""A small file of each data format, with a recipe that trains on it."""

import gzip
import json
import lzma
import random
import runpy
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
from pyarrow import feather, parquet

import ranvier
from ranvier.recipe import builtin, text
from tests.chess import games
from tests.data import matrices
from tests.tables import workbook

EXAMPLE = Path(__file__).parents[2] / "examples/connect_four.py"
_WORDS = "the quick brown fox jumps over a lazy dog and then runs far away".split()  # noqa: SIM905


@dataclass(frozen=True)
class Problem:
    recipe: ranvier.Recipe
    data: Path
    target: Path | str | None = None

    def train(self, recipe=None, **options) -> ranvier.Model:
        return ranvier.train(recipe or self.recipe, self.data, target=self.target, threads=1, **options)


def narrow(name, **changes) -> ranvier.Recipe:
    recipe = builtin.find(name)
    hidden = [at for at, layer in enumerate(recipe.layers) if (getattr(layer, "units", 0) or 0) > 32]
    return text.apply_changes(
        recipe, {f"layers.{at}.units": 8 for at in hidden} | {"batch_size": 16} | changes
    )


def problems(folder: Path, rows: int) -> dict[str, Problem]:
    """Each has about that many rows."""
    kinds = _arrays, _chess, _tables, _lines, _records
    return {name: problem for kind in kinds for name, problem in kind(folder, rows).items()}


def _written(path: Path, content: bytes) -> Path:
    path.write_bytes(content)
    return path


def _arrays(folder, rows):
    rng = np.random.default_rng(0)
    inputs = rng.choice(np.float32([0, 0, 1, 0.5, -2]), (rows, 5))
    np.save(target := folder / "targets.npy", labels := np.arange(rows) % 3)
    found = {
        form: Problem(
            narrow("classifier" if form in matrices.DENSE_WRITERS else "sparse-classifier"),
            matrices.saved(folder / form, form, inputs),
            target,
        )
        for form in matrices.WRITERS
    }
    lines = (
        f"{label} " + " ".join(f"{at}:{value}" for at, value in enumerate(row) if value or not at) + "\n"
        for label, row in zip(labels, inputs, strict=True)
    )
    svmlight = _written(folder / "svmlight", "".join(lines).encode())
    return found | {"svmlight": Problem(narrow("sparse-classifier"), svmlight)}


def _chess(folder, rows):
    recipes = [narrow("chess768"), narrow("chess-buckets")]
    found = {
        format: Problem(recipes[at % 2], _written(folder / format, games.content(format, 2, 4 + rows // 100)))
        for at, format in enumerate(games.WRITERS)
    }
    small = {"input": {"type": "chess768", "pawn_pairs": True}, "layers.0.factorize": False}
    small |= {"layers.0.units": 8, "layers.2.units": 16, "layers.2.shared_units": 2, "batch_size": 16}
    stacks = text.apply_changes(builtin.find("chess-layers"), small)
    packed = _written(folder / "stacks.xz", lzma.compress(found["viriformat"].data.read_bytes(), preset=0))
    return found | {"stacks": Problem(stacks, packed)}


def _texts(rows):
    chance = random.Random(0)
    return [" ".join(chance.choices(_WORDS, k=6)) for _ in range(rows)]


def _tables(folder, rows):
    chance, texts = random.Random(1), _texts(rows)
    lines = [
        f'{chance.uniform(1, 9):.2f},{_WORDS[row % 3]},2020-0{1 + row % 9}-15,"{words}",{"ab"[row % 2]}\n'
        for row, words in enumerate(texts)
    ]
    csv = _written(folder / "csv", ("size,kind,day,remark,label\n" + "".join(lines)).encode())
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.read_csv(str(csv)).write_parquet(str(folder / "parquet"), compression="uncompressed")
    table = parquet.read_table(folder / "parquet")
    feather.write_feather(table, folder / "feather", compression="uncompressed")
    sheet = workbook(Sheet=[table.column_names, *(list(row.values()) for row in table.to_pylist())])
    objects = "".join(json.dumps(row, default=str) + "\n" for row in table.to_pylist())
    hashed = narrow("sparse-table-classifier", **{"input.max_hashed": 64, "input.target": "label"})
    mixed = text.apply_changes(hashed, {"input.roles.remark": "text", "input.bins": 3})
    dense = narrow("table-regressor", **{"input.roles.remark": "ignore", "input.target": "size"})
    roles = {"day": "category", "remark": "text"}
    settings = {"members": 2, "input.target": "label", "input.roles": roles, "input.max_one_hot": 4}
    ensemble = narrow("table-classifier", **settings, **{"input.bins": 3})
    return {
        "csv": Problem(mixed, csv),
        "gzipped csv": Problem(dense, _written(folder / "csv.gz", gzip.compress(csv.read_bytes(), mtime=0))),
        "parquet": Problem(mixed, folder / "parquet"),
        "csv in zstd": Problem(mixed, _written(folder / "zstd", pa.compress(csv.read_bytes(), "zstd", True))),
        "xlsx": Problem(mixed, _written(folder / "xlsx", sheet)),
        "feather": Problem(ensemble, folder / "feather"),
        "json lines": Problem(ensemble, _written(folder / "jsonl", objects.encode())),
    }


def _lines(folder, rows):
    texts = _texts(rows)

    def labelled(name, labels):
        lines = (" ".join([*(f"__label__{each}" for each in labels(row)), texts[row]]) for row in range(rows))
        return _written(folder / name, "\n".join(lines).encode())

    words, sampled = (
        narrow("word-vectors", **{"input.min_count": 1}),
        narrow("text-sampled", **{"layers.1.negatives": 3}),
    )
    return {
        "fasttext": Problem(builtin.find("text-classifier"), labelled("fasttext", lambda row: "ab"[row % 2])),
        "many labels": Problem(sampled, labelled("many", lambda row: "abcdef"[row % 6])),
        "several labels": Problem(
            narrow("text-embedding", **{"loss.type": "binary-cross-entropy"}),
            labelled("several", lambda row: "abc"[row % 3 :]),
        ),
        "words": Problem(words, _written(folder / "words", "\n".join(texts[: 2 + rows // 6]).encode())),
    }


def _records(folder, rows):
    play, chance = runpy.run_path(str(EXAMPLE))["random_game"], random.Random(0)
    data = _written(folder / "records", b"".join(play(chance) for _ in range(1 + rows // 20)))
    return {"records": Problem(narrow(EXAMPLE.with_suffix(".toml")), data)}
