"""Decoders translated to CUDA C, compiled for the host, against what Numba makes of the same Python."""

import ctypes
import random
import runpy

import numba
import numpy as np
import pytest

import ranvier
from ranvier import InputError, RecordsInput, WordsInput
from ranvier.backends.reference.executor import decode
from ranvier.chess import Chess768
from ranvier.preprocessing.shapes import feature_set
from ranvier.system.jit.cuda_source import UntranslatableError, translate_decoder
from tests.backends.cases import random_positions
from tests.chess.test_features import INPUTS
from tests.chess.test_threats import ONLY_PAIRS, STOCKFISH_18, STOCKFISH_19, crowded_records
from tests.cuda.test_compiling import compiled
from tests.readers.test_feature_functions import EXAMPLES

CHESS = [Chess768(), *INPUTS, STOCKFISH_19, STOCKFISH_18, ONLY_PAIRS]
BYTES = np.random.default_rng(0).choice(np.array([0, 1, 2, 7, 63, 127, 128, 255], np.uint8), (300, 8))
SIGNED = np.array([[-(2**63), 2**63 - 1], [-5, 3]])
PRIMES = (2, 3, 5, 7)
KERNEL = 'extern "C" __global__ void run(unsigned char* r, unsigned* i, int* n) { *n = decode(r, i); }'


def assert_same_indices(compiler, features, records):
    module = compiler.module(features.cuda_source + KERNEL)
    for record in records:
        indices, count = np.zeros((features.max_active + 1, features.views), np.uint32), ctypes.c_int()
        module.run(record.ctypes, indices.ctypes, ctypes.byref(count))
        assert indices[: count.value].tolist() == decode(features, record).tolist(), record
        assert not indices[-1].any()


def features_of(function, max_active=40):
    ranvier.feature_function(function)
    sizes = {"record_bytes": 8, "features": 2**26, "max_active": max_active, "views": 2}
    return feature_set(RecordsInput(function=function.__name__, **sizes))


@pytest.mark.parametrize("input", CHESS, ids=lambda input: type(input).__name__)
def test_chess_features(compiler, input):
    records = np.vstack([crowded_records(), random_positions(np.random.default_rng(0), 300)])
    records[::2, 29:] = list(b"blk")
    assert_same_indices(compiler, feature_set(input), records)


def test_words(compiler):
    assert_same_indices(compiler, feature_set(WordsInput(window=2)), BYTES)


@numba.njit
def append(indices, count, number):
    indices[count, 0], indices[count][-1] = number & 0xFFFFFF, number >> 40 & 0xFFFFFF
    return count + 1


def every_statement(record, indices):
    """The names are words of C, and of the translation."""
    int_, at, stop = np.int64(record[0]) - 128, record[-1] - 100, 0
    count: int = append(indices, 0, int_ // 7 + (int_ % -5 << 8) + (1000 // (at | 1) << 16))
    count = append(indices, count, SIGNED[record[1] % 2][-(record[2] % 2)] + (1 << 40) * at)
    int_, at = at, int_
    for step in range(record[3] % 8, -3, -2):
        if step == 3:
            continue
        elif 0 < step <= record[4] or not at:
            step *= 3
        count = append(indices, count, step + (at and int_) + (record[5] or 9))
    count = append(indices, count, step)
    while True:
        stop += PRIMES[stop % len(PRIMES)]
        if stop > record[6]:
            break
    if not stop:
        raise ValueError("never")
    count = append(
        indices, count, abs(at) + min(at, int_) * max(stop, 9) + np.int8(record[7]) + np.uint16(at)
    )
    return append(indices, count, ~at if record[0] | record[1] << 8 > 300 else -at)


def test_every_statement(compiler):
    assert_same_indices(compiler, features_of(every_statement), BYTES)


def draw_expression(rng, depth):
    if not depth:
        return rng.choice(
            [f"r[{rng.randrange(8)}]"] * 3 + ["3", "-7", "SIGNED[r[0] & 1, r[1] & 1]", "(r[2] > r[3])"]
        )
    a, b = (draw_expression(rng, rng.randrange(depth)) for _ in range(2))
    forms = [f"({a} {operator} {b})" for operator in ("+", "-", "*", "&", "|", "^", "<", "==")]
    forms += [f"({a} {operator} ({b} & 63))" for operator in ("<<", ">>")]
    forms += [f"({a} {operator} (np.uint8({b}) | np.uint8(1)))" for operator in ("//", "%")]
    return rng.choice([*forms, f"({a} // -3)", f"(-{a})", f"(~{a})", f"np.int32({a})", f"({a} << 60)"])


def load_function(path, lines):
    body = "".join(f"    {line}\n" for line in lines)
    path.write_text(f"import numpy as np\ndef drawn(r, out):\n{body}")
    return runpy.run_path(str(path), {"SIGNED": SIGNED, "append": append})["drawn"]


def test_random_expressions_are_refused_or_agree(compiler, tmp_path, thorough):
    rng, accepted = random.Random(0), []
    for number in range(80 if thorough else 30):
        line = f"n = append(out, n, np.int64({draw_expression(rng, 3)}))"
        try:
            translate_decoder(load_function(tmp_path / f"{number}.py", ["n = 0", line]), ((8,), (80, 2)))
            accepted.append(line)
        except UntranslatableError as error:
            assert "np.int64()" in str(error)
    assert number / 2 < len(accepted) <= number
    function = load_function(tmp_path / "all.py", ["n = 0", *accepted, "return n"])
    assert_same_indices(compiler, features_of(function, 80), BYTES)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("out[0, 0] = r[0] / 2", r"`r\[0\] / 2` has no form in CUDA C"),
        ("out[0, 0] = r[0] - r[1] < 0", r"`r\[0\] - r\[1\]` is unsigned, and may wrap around"),
        ("out[0, 0] = ~(r[0] > 1)", "is unsigned or a truth value"),
        ("out[0, 0] += 1", r"`out\[0, 0\]` has no form"),
        ("out[0] = 1", "is not one number"),
    ],
)
def test_a_refusal_names_the_line(tmp_path, line, cause):
    features = features_of(load_function(tmp_path / "own.py", [line, "return 0"]))
    with pytest.raises(
        InputError, match=rf"cannot run the feature function drawn: .*own.py, line 3: .*{cause}"
    ):
        features.translate()


def test_an_edited_file_is_not_taken_for_the_function(tmp_path):
    features = features_of(load_function(tmp_path / "own.py", ["return r[0] & 0"]))
    load_function(tmp_path / "own.py", ["return r[0] | 0"])
    with pytest.raises(InputError, match="has changed since Python read it"):
        features.translate()


def test_nvrtc_compiles_the_translations():
    for features in (feature_set(STOCKFISH_19), features_of(every_statement)):
        size, log = compiled(features.cuda_source + KERNEL, "sm_90")
        assert size > 0, log


def test_the_examples_function(compiler):
    runpy.run_path(str(EXAMPLES / "connect_four.py"))
    input = RecordsInput(function="discs", record_bytes=43, features=84, max_active=42, views=2)
    assert_same_indices(
        compiler, feature_set(input), np.random.default_rng(0).integers(0, 3, (50, 43), np.uint8)
    )
