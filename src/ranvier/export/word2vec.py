"""An embedding layer's table in word2vec's text or binary format."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ranvier.errors import InputError
from ranvier.export.checking import ExportReport, report_on
from ranvier.export.subject import Subject
from ranvier.files import replacing
from ranvier.fitted import Vocabulary
from ranvier.recipe import Embedding
from ranvier.recipe.table import Table

_FLOAT = np.dtype("<f4")


class Settings(Table, frozen=True, kw_only=True):
    binary: bool = False


def write(path: Path, subject: Subject, settings: Settings) -> ExportReport:
    model = subject.model
    layers = zip(model.recipe.layer_names, model.recipe.layers, strict=True)
    names = [name for name, layer in layers if isinstance(layer, Embedding)]
    if len(names) != 1 or not isinstance(model.fitted.inputs, Vocabulary):
        raise InputError("--format word2vec needs a model with one embedding layer, trained on plain text")
    # The first row stands for all unknown words, and is no word itself.
    words, vectors = model.fitted.inputs.words[1:], model.weights[f"{names[0]}.weights"][1:]
    with replacing(path) as temporary:
        with temporary.open("wb") as file:
            file.writelines(_lines(words, vectors, settings))
        return report_on(_read_back(temporary, settings), vectors)


def _lines(words: Sequence[str], vectors: np.ndarray, settings: Settings) -> Iterator[bytes]:
    yield b"%d %d\n" % vectors.shape
    pattern = b" ".join([b"%.9g"] * vectors.shape[1])
    for word, vector in zip(words, vectors, strict=True):
        numbers = vector.astype(_FLOAT).tobytes() if settings.binary else pattern % tuple(vector.tolist())
        yield b"%s %s\n" % (word.encode(), numbers)


def _read_back(path: Path, settings: Settings) -> np.ndarray:
    with path.open("rb") as file:
        vectors = np.empty(tuple(map(int, file.readline().split())), _FLOAT)
        for vector in vectors:
            while file.read(1) not in b" ":
                pass
            if settings.binary:
                vector[:] = np.frombuffer(file.read(vector.nbytes + 1)[:-1], _FLOAT)
            else:
                vector[:] = list(map(float, file.readline().split()))
    return vectors
