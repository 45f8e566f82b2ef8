"""Compression on its own, and sums between ranks that are only objects."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranvier import InputError
from ranvier.cluster import Compressed, SplitMatrix, codes, compress, compressed, decompress, matmul
from ranvier.cluster.codec import BufferPool, Codec
from ranvier.cluster.exchanges import Term, all_reduce
from ranvier.cluster.profiler import Profiler
from ranvier.plan import initial

MIDPOINTS = np.concatenate(
    [[0], *((0.1 + 0.9 * (np.arange(2**j) + 0.5) / 2**j) * 10.0 ** (j - 6) for j in range(7))]
)
TREE = MIDPOINTS / MIDPOINTS[-1]


def test_the_codes_are_the_dynamic_tree():
    values = decompress(Compressed(np.arange(256, dtype=np.uint8), np.ones(1, np.float32)))
    np.testing.assert_allclose(values, np.append(TREE, -TREE), rtol=3e-7)
    assert values[127] == 1
    np.testing.assert_array_equal(compress(values).codes, np.arange(256))


@pytest.mark.parametrize(("draw", "papers"), [("random", 0.0139), ("standard_normal", 0.0246)])
def test_the_mean_relative_error_is_below_the_papers(draw, papers):
    values = getattr(np.random.default_rng(0), draw)(10**6)
    assert np.mean(np.abs(decompress(compress(values)) / values - 1)) < 0.75 * papers


@settings(max_examples=60)
@given(st.integers(0, 700), st.integers(-44, 37), st.integers(0, 2**32))
def test_a_value_stays_within_its_cell(count, power, seed):
    rng = np.random.default_rng(seed)
    values = (rng.uniform(-1, 1, count) * 10.0 ** (power - rng.integers(0, 9, count))).astype(np.float32)
    packed = compress(values)
    scales = np.repeat(packed.scales.astype(np.float64), codes.BLOCK)[:count]
    for start, scale in zip(range(0, count, codes.BLOCK), packed.scales, strict=True):
        assert scale == np.abs(values[start : start + codes.BLOCK]).max()
    shares = np.abs(values) / np.where(scales, scales, 1) * MIDPOINTS[-1]
    level = np.clip(np.ceil(np.log10(np.maximum(shares * 1.00001, 1e-30))) + 6, 0, 6)
    half_cells = 0.45 * 10.0 ** (level - 6) / 2**level / MIDPOINTS[-1]
    assert np.all(np.abs(decompress(packed) - values) <= 1.001 * half_cells * scales + 1.5e-45)


@pytest.mark.parametrize("size", [0, 1e-45, 1e-39, 1e-30, 1, 1e30, np.finfo(np.float32).max])
def test_zeros_and_the_largest_survive(size):
    values = np.tile(np.array([size, 0, -size], np.float32), 99).reshape(9, 33)
    np.testing.assert_array_equal(decompress(compress(values)), values)


def test_bf16_rounds_as_pytorch_does():
    torch = pytest.importorskip("torch")
    words = np.random.default_rng(0).integers(0, 2**32, 5001, np.uint32)
    words[:4] = 0x3F808000, 0x3F818000, 0x7F800001, 0xFF800000
    values, message = words.view(np.float32), np.empty(codes.message_bytes(16, len(words)), np.uint8)
    codes.encode(16, message, len(values), values, np.empty(0, np.float32))
    codes.decode(16, found := np.empty_like(values), message, len(values), False)
    np.testing.assert_array_equal(found, torch.from_numpy(values).bfloat16().float().numpy())


def test_the_product_is_that_of_the_decompressed(monkeypatch):
    monkeypatch.setattr(compressed, "_PANEL_FLOATS", 1000)
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(37, 301)), np.asfortranarray(rng.normal(size=(301, 53)))
    found = matmul(compress(left), compress(right))
    np.testing.assert_allclose(found, decompress(compress(left)) @ decompress(compress(right)), atol=1e-4)
    assert np.linalg.norm(found - left @ right) < 0.017 * np.linalg.norm(left @ right)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compress([1, np.nan]), "finite"),
        (lambda: compress([1e39]), "finite"),
        (lambda: compress(["a"]), "real numbers"),
        (lambda: decompress(np.ones(3)), "what `compress` returns"),
        (lambda: decompress(Compressed(np.ones(300, np.uint8), np.ones(1))), "with 2 scales"),
        (lambda: matmul(compress(np.ones((2, 3))), compress(np.ones((2, 3)))), r"\(2, 3\) and \(2, 3\)"),
        (lambda: SplitMatrix(2, 3, bits=4), "32, 16 or 8"),
        (lambda: SplitMatrix(2, 3).product(np.ones((1, 3))), "inputs with 2 columns"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("bits", [32, 16, 8])
@pytest.mark.parametrize("size", [2, 7, 96])
def test_any_number_of_ranks_get_the_same_sum_for_less_than_twice_the_bytes(size, bits):
    rng, counts = np.random.default_rng(0), (1, 2**18, 1024)
    values = [[rng.standard_normal(count, np.float32) for count in counts] for _ in range(size)]
    exact, sent = np.sum([np.concatenate(own) for own in values], axis=0, dtype=np.float64), np.zeros(size)
    exchanges = [
        all_reduce(
            SimpleNamespace(rank=rank, size=size, others=[*{*range(size)} - {rank}]),
            BufferPool(Codec()),
            [Term(each, bits) for each in own],
        )
        for rank, own in enumerate(values)
    ]
    for rounds in zip(*exchanges, strict=True):
        for rank, round in enumerate(rounds):
            for other, message in round.sends.items():
                rounds[other].receives[rank][:] = message
                sent[rank] += message.nbytes
    assert len({np.concatenate(own).tobytes() for own in values}) == 1
    error = np.linalg.norm(np.concatenate(values[0]) - exact) / np.linalg.norm(exact)
    assert error < {32: 1e-6, 16: 3e-3, 8: 2e-2}[bits]
    assert sent.max() < 2 * sum(codes.message_bytes(bits, count) for count in counts)


@pytest.mark.parametrize(
    "whole", [initial.Uniform(2), initial.Normal(2), initial.FewNormal(3, 20), initial.Given(2)], ids=repr
)
def test_a_rank_draws_its_own_columns_of_the_initial_weights(whole, monkeypatch):
    monkeypatch.setattr(initial, "_BLOCK_FLOATS", 40)
    expected, part = (
        each(np.random.Generator(np.random.Philox(1)), (23, units))
        for each, units in ((whole, 9), (initial.SomeColumns(whole, 9, 4), 3))
    )
    np.testing.assert_array_equal(part, expected[:, 4:7])


def advice(waiting, splits_batch=True):
    profiler, busiest = Profiler(splits_batch), {"gradients": 1, "updates": 1, "waiting": waiting}
    for seconds in ({"gradients": 90, "updates": 0, "waiting": 0}, busiest):
        profiler.add([seconds | {"waiting": 50}, seconds, seconds, seconds], steps=10, samples=1000)
    return profiler.advice(is_last_chance=False), profiler.advice(is_last_chance=True)


def test_advice_is_given_once_and_only_when_one_rank_is_faster():
    assert advice(waiting=2.9) == (None, None)
    first, second = advice(waiting=18)
    assert "about 4.0 times as fast as these 4" in first
    assert "batch_size of about 600." in first
    assert second is None
    assert "A larger batch would not help" in advice(waiting=18, splits_batch=False)[0]
