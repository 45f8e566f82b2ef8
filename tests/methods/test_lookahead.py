"""Lookahead in lazy rows and in whole runs, and the recipes that the manual builds from it."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ranvier import SGD, CosineSchedule, InputError, SequenceSchedule, SparseInput, Updater
from ranvier.plan.operands import Clock
from tests.backends.cases import assert_close, plan_of, random_samples, sparse_network, trained
from tests.backends.test_cpu import REFERENCE, on_threads
from tests.methods.table import METHODS, change


def assert_lazy_rows_equal_dense_ones(hardware, share, every, steps):
    """Without momentum or decay, only the synchronisations move an idle row."""
    optimizer = SGD(learning_rate=0.05, lookahead=share, lookahead_every=every)
    lazy = sparse_network(SparseInput(features=40), 70, optimizer=optimizer, batch_size=2)
    samples = random_samples(lazy, 2 * steps, seed=1)
    losses, _, weights = trained(lazy, samples, hardware)
    expected_losses, _, expected = trained(
        change(lazy, **{"optimizer.sparse_updates": "dense"}), samples, REFERENCE
    )
    assert_close(losses, expected_losses, "losses", 1e-5)
    for name, tensor in expected.items():
        assert_close(weights[name], tensor, name, 1e-5)


@settings(max_examples=12)
@given(st.sampled_from([0.2, 0.5]), st.integers(1, 6), st.integers(6, 25))
def test_lazy_rows_equal_dense_ones(share, every, steps):
    for hardware in REFERENCE, on_threads(2):
        assert_lazy_rows_equal_dense_ones(hardware, share, every, steps)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("dense-averaging", {}, "`averaging` and `lookahead` cannot be combined"),
        ("dense-max-norm", {}, "`max_norm` cannot be combined with `lookahead`"),
        ("self-adjusting", {}, "cannot have `lookahead`"),
        ("dense-l1", {"workers.mode": "hogwild"}, "`lookahead` cannot reset all weights"),
    ],
)
def test_what_would_part_the_two_copies_is_refused(name, changes, message):
    with pytest.raises(InputError, match=message):
        plan_of(change(METHODS[name], **{"optimizer.lookahead": 0.5} | changes))


def test_an_updater_takes_the_arrays_back():
    updater = Updater(SGD(learning_rate=1, lookahead=0.25, lookahead_every=2), [weights := np.zeros(1)])
    path = []
    for _ in range(4):
        updater.step([-np.ones(1)])
        path.append(weights.item())
    assert path == [1, 0.5, 1.5, 1]


def test_two_cosines_are_pytorchs_one_cycle():
    """PyTorch peaks in the last step of the rise, and ends in the last step of all."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    cycle = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1e-3, 100, pct_start=0.2, final_div_factor=50, cycle_momentum=False
    )
    expected = []
    for _ in range(100):
        expected += cycle.get_last_lr()
        optimizer.step(), cycle.step()
    cosines = CosineSchedule(start=4e-5, end=1e-3), CosineSchedule(start=1e-3, end=8e-7)
    ours = SequenceSchedule(schedules=cosines, epochs=(19,))(Clock(np.arange(1, 101), np.arange(100.0), 99))
    np.testing.assert_allclose(ours, expected, rtol=1e-9)
