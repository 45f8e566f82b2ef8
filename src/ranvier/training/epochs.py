"""Cuts the loader's rows into epochs: of a set number of samples, or of one pass of any length."""

from collections.abc import Callable

import numpy as np

from ranvier.cluster.sharding import shard_rows
from ranvier.cluster.strategy import Strategy
from ranvier.data import Dataset, Loader
from ranvier.models.checkpoint import RunState
from ranvier.plan.samples import Order, Samples
from ranvier.recipe import Recipe


class Epochs:
    def __init__(
        self,
        dataset: Dataset,
        recipe: Recipe,
        run: RunState,
        announce: Callable[[Samples], None],
        strategy: Strategy,
    ) -> None:
        self._length, self._batch_size, self._run = recipe.samples_per_epoch, recipe.step_size, run
        self._ranks = strategy.ranks
        self.stream = Loader(
            dataset,
            batch_size=recipe.step_size,
            seed=recipe.seed,
            shuffle=recipe.shuffle,
            buffer_bytes=recipe.shuffle_buffer_mb * 2**20,
            skip=recipe.filter.skip,
            interleave=recipe.interleave,
            whole_passes=self._length is None,
            cursor=run.cursor,
            announce=announce,
            readers=strategy.ranks if strategy.splits_batch else None,
        )

    @property
    def at_end(self) -> bool:
        """Whether all samples of the first epoch that is not in the history have been taken."""
        if self._length:
            return self._run.totals.samples == self._length
        return self.stream.cursor.passes > len(self._run.history)

    @property
    def length(self) -> int:
        """The samples of this epoch, or an estimate that improves as it goes on."""
        taken = self._run.totals.samples
        if self.at_end:
            return taken
        return (
            self._length or self.stream.pass_rows() or max(taken + 1, int(taken / self.stream.share_done()))
        )

    def take(self, steps: int) -> tuple[Samples, Order, np.ndarray]:
        """The next batches, at most `steps` and maybe none, and the fractional epochs done before each."""
        taken, wanted = self._run.totals.samples, steps * self._batch_size
        offsets = np.arange(steps) * self._batch_size
        if self._length:
            shares, wanted = (taken + offsets) / self._length, min(wanted, self._length - taken)
        else:
            shares = self.stream.shares_ahead(offsets)
        samples, order = self.stream.take(wanted)
        if self.stream.is_shared and order:
            samples, order = shard_rows(self._ranks, samples, order, self._batch_size)
        return samples, order, len(self._run.history) + shares[offsets < len(order)]

    def close(self) -> None:
        self.stream.close()
