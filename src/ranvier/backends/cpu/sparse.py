"""The calls for a sparse input and the tables that read it."""

from collections.abc import Callable, Iterator

import numpy as np

from ranvier.backends.cpu.calls import (
    Argument,
    Array,
    Buffer,
    Call,
    Extent,
    Split,
    integers,
    reads,
    reads_all,
    sums_into,
    writes,
    writes_all,
)
from ranvier.backends.cpu.feed import Feed
from ranvier.backends.cpu.host import Host
from ranvier.backends.cpu.kernels import candidates, inverted, sparse, sparse_int16, touched_rows
from ranvier.backends.cpu.kernels import features as listing
from ranvier.backends.cpu.kernels.simd import TILE
from ranvier.backends.cpu.memory import round_up
from ranvier.backends.cpu.rules import UPDATES_AHEAD
from ranvier.backends.cpu.stages import SUMMED_PART_ROWS, TAPER
from ranvier.plan.operands import Parameter
from ranvier.plan.operations import LoadFeatures, Plan

TABLE_BLOCK_ROWS = 32
# By the number of views.
_SUMMING: dict[int, Callable[..., int]] = {1: sparse.sum_rows, 2: sparse.sum_row_pairs}
_SCATTERING: dict[int, Callable[..., int]] = {1: sparse.scatter_rows, 2: sparse.scatter_row_pairs}


class FeatureLists:
    """Lists a batch's features, at most `entries` of them. In training they are renumbered as slots.

    A *slot* is a row's position in the compact copy of the table rows that the batch touches.
    """

    def __init__(self, plan: Plan, loading: LoadFeatures, batch: Extent, entries: int, partials: int) -> None:
        features = loading.out
        entries = batch.limit * loading.indices.width if loading.indices else entries
        self._features, self._batch, self._partials = features, batch, partials
        self.bounds = Array(np.zeros(2 * batch.limit, np.int64))
        self.indices = Array(np.zeros(entries + sparse.ENTRIES_AHEAD, np.uint32))
        self.values = Array(None if features.max_active else np.zeros(entries, np.float32))
        self._amounts: Buffer | None = None
        self._inverted: list[Argument] = []
        self._widen, self._dropout = loading.widen, loading.dropout
        tables = plan.list_tables(features)
        self._lazy = any(update.catch_up for update in plan.updates if update.parameter in tables)
        factorizer = next((each.factorizer for each in tables if each.factorizer), None)
        self._table_rows = factorizer.stored_rows if factorizer else features.count
        self.virtual = Array(factorizer.virtual_of.astype(np.uint32) if factorizer else None)
        self.virtual_per_feature = factorizer.virtual_of.shape[1] if factorizer else 0
        # Without a lazy update, every row counts as touched and is its own slot.
        real = min(features.count, entries) if self._lazy and not self._widen else features.count
        counts = np.array([real, real + self._table_rows - features.count], np.int64)
        self._counts = Array(counts)
        self.real, self._all = (
            Extent(int(counts[level]), TABLE_BLOCK_ROWS, TILE, counts[level:], self._counts)
            for level in (0, 1)
        )
        self.touched = Array(np.arange(self._all.limit + UPDATES_AHEAD, dtype=np.uint32))
        self.slots = Array(np.arange(self._table_rows, dtype=np.uint32) if plan.updates else None)

    def slots_of(self, table: Parameter) -> Extent:
        return self._all if table.factorizer else self.real

    def list_rows(self, feed: Feed, host: Host, indices: Buffer | None = None) -> list[Call]:
        lists: list[Argument] = [writes_all(self.bounds), writes_all(self.indices)]
        if indices:
            calls = [self._by_rows(listing.list_indices, [*lists, reads_all(indices)])]
        elif feature_set := self._features.feature_set:
            views, count = self._features.views, feature_set.features
            shape = integers(feature_set.record_bytes, views, feature_set.max_active, count)
            lists += [feed.inputs, feed.order, int(feature_set.compile().address), shape]
            calls = [self._by_rows(listing.decode_records, lists)]
        else:
            placing: list[Argument] = [writes_all(self.bounds), feed.row_starts, feed.order]
            lists += [writes_all(self.values), feed.row_starts, feed.inputs, feed.row_values, feed.order]
            calls = [
                Call(listing.place_rows, placing, Extent.fixed(1, 1)),
                self._by_rows(listing.copy_rows, lists),
            ]
            if dropout := self._dropout:
                first_row = -1 if dropout.first_row is None else dropout.first_row
                entries = writes_all(self.values), reads_all(self.bounds)
                calls.append(
                    self._by_rows(listing.drop_entries, [*entries, dropout.key, first_row, dropout.rate])
                )
        if not self._lazy:
            return calls
        return [*calls, *self._renumber_rows(host)]

    def _renumber_rows(self, host: Host) -> Iterator[Call]:
        group_rows = listing.FAN**2
        groups = np.zeros(round_up(self._table_rows, listing.FAN**3) // group_rows, np.uint8)
        rows = np.zeros(len(groups) * group_rows, np.uint8)
        marks = [writes_all(Array(each)) for each in (rows, groups)]
        found = [writes_all(array) for array in (self._counts, self.touched, self.slots)]
        collecting: list[Argument] = [*found, *marks, self.virtual, self.virtual_per_feature]
        yield self._by_rows(listing.mark_rows, [*marks, reads_all(self.bounds), reads_all(self.indices)])
        yield Call(listing.collect_rows, collecting, Extent.fixed(1, 1))
        if widen := self._widen:

            def mark_again(settings: np.ndarray, batch_rows: int) -> None:
                features = widen(self.rows_in(self.real))
                rows[features] = groups[features // group_rows] = 1

            yield host.call(mark_again, [*marks, *found])
            yield Call(listing.collect_rows, collecting, Extent.fixed(1, 1))
        renumbering: list[Argument] = [
            reads_all(self.bounds),
            writes_all(self.indices),
            reads_all(self.slots),
        ]
        yield self._by_rows(listing.renumber, renumbering)

    def rows_in(self, slots: Extent) -> np.ndarray:
        """Return the table row in each slot. Valid only during a step."""
        assert self.touched.data is not None and slots.count is not None
        return self.touched.data[: slots.count[0]]

    def _by_rows(self, kernel: Callable[..., int], arguments: list[Argument]) -> Call:
        return Call(kernel, arguments, self._batch, split=Split.ROWS)

    def matmul_call(
        self, out: Buffer, table: Buffer, bias: Buffer | None, split: Split | None, int16_scale: float | None
    ) -> Call:
        kernel = _SUMMING.get(self._features.views, sparse.sum_views)
        arguments = [writes(out), reads(table), reads(bias), *self._lists()]
        if int16_scale:
            kernel, arguments[-1] = sparse_int16.sum_row_pairs, Array(np.array([1 / int16_scale], np.float32))
        return Call(kernel, arguments, self._batch, table.tiles, split, sweeps=True)

    def dot_call(self, out: Buffer, inputs: Buffer, table: Buffer) -> Call:
        arguments: list[Argument] = [
            writes(out),
            reads_all(inputs),
            reads_all(table),
            reads_all(self.indices),
        ]
        return Call(candidates.dot_rows, arguments, self._batch, out.tiles, Split.ROWS)

    def set_values(self, amounts: Buffer) -> list[Call]:
        """Return the calls that make `amounts` the values of the entries."""
        if amounts is self._amounts:
            return []
        self._amounts, self.values = amounts, Array(np.zeros(self._batch.limit * amounts.width, np.float32))
        return [self._by_rows(candidates.copy_amounts, [writes_all(self.values), reads_all(amounts)])]

    def invert(self) -> Call:
        """Return the call that builds inverted lists. Gradients of wide tables use them from then on."""
        assert self._features.max_active
        room, slots = 2 * self._features.max_active + 1, self.real.limit
        size, parts = room * self._batch.limit, self._partials * len(TAPER)
        heads, lines = Array(np.zeros(3 * size, np.uint32)), Array(np.zeros(size, np.uint16))
        self._inverted = [reads_all(heads), reads_all(lines), room]
        results = map(writes_all, (heads, lines, Array(np.zeros(parts * slots, np.uint32))))
        return self._by_rows(inverted.invert_lists, [*results, *self._lists()[:2], room, slots])

    def gradient_call(self, gradient: Buffer, out_grads: Buffer, split: Split | None) -> Call:
        if self._inverted and gradient.width >= TILE:
            arguments = [sums_into(gradient), reads(out_grads), *self._inverted]
            return Call(inverted.gather_gradient, arguments, self._batch, gradient.tiles, split, sweeps=True)
        shares = min(self._partials // gradient.tiles, sparse.MOST_SHARES)
        if split is Split.COLUMNS and shares > 2 * max(self._batch.limit // SUMMED_PART_ROWS, 1):
            lists = reads_all(self.bounds), reads_all(self.indices), reads_all(self.values)
            arguments = [writes(gradient), reads(out_grads), *lists, self._features.views, shares]
            extent = Extent(shares, 1, 1, np.array([shares], np.int64))
            return Call(sparse.scatter_share, arguments, extent, gradient.tiles, split)
        kernel = _SCATTERING.get(self._features.views, sparse.scatter_views)
        arguments = [sums_into(gradient), reads(out_grads), *self._lists()]
        return Call(kernel, arguments, self._batch, gradient.tiles, split, sweeps=True)

    def _lists(self) -> list[Argument]:
        views = self._features.views
        return [
            reads_all(self.bounds),
            reads_all(self.indices),
            reads_all(self.values) if views == 1 else views,
        ]

    def virtual_gradient_call(self, gradient: Buffer, table: Parameter) -> Call:
        shares = Extent(self._partials, 1, 1, np.array([self._partials], np.int64))
        lists = reads_all(self.touched), *self.list_virtual_rows(table), reads_all(self._counts)
        arguments: list[Argument] = [writes(gradient), *lists, shares.limit]
        return Call(touched_rows.sum_virtual_rows, arguments, shares, gradient.tiles, Split.COLUMNS)

    def list_virtual_rows(self, table: Parameter) -> tuple[Argument, ...]:
        return reads_all(self.slots), self.virtual, self.virtual_per_feature if table.factorizer else 0
