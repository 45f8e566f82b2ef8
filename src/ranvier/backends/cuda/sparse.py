"""Generates the launches for a sparse input and the weight tables that it indexes.

`kernels/features.cuh` and `kernels/tables.cuh` explain the algorithm and its terms.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ranvier.backends.cuda.launches import (
    MANY_BLOCKS,
    TILE_THREADS,
    WARP,
    Buffer,
    Kernel,
    blocks_for,
    brace,
    instance,
    lanes_for,
    pack_size,
)
from ranvier.backends.cuda.pauses import Relisting
from ranvier.backends.cuda.values import Values
from ranvier.errors import InputError
from ranvier.plan.operands import Parameter
from ranvier.plan.operations import LazyDecay, LoadFeatures

# The tile widths, in floats, and the lines in a chunk. These values were the fastest on an H100.
FORWARD_TILE, BACKWARD_TILE = 128, 64
CHUNK_LINES = 1024
LEAST_PIECE, MOST_PIECE = 32, 128
READ_AHEAD = 8
# Entries and segments are numbered in 32 bits.
MOST_ENTRIES = 2**31
_MOST_SEGMENTS = 2**26
_LEAST_TILE_BLOCKS = 128
_SHARED_WORDS = 2**13


class SparseInput:
    def __init__(
        self,
        values: Values,
        loading: LoadFeatures,
        tables: Sequence[Parameter],
        entries: int,
        relists: bool,
        are_candidates: bool = False,
    ) -> None:
        """Add the launches that list a batch's entries, of which there are at most `entries`.

        `tables` are the tables that need the list of touched rows. With `relists`, the host sorts that list
        and may add rows. With `are_candidates`, the entries get their values later, from `set_values`.
        """
        features = loading.out
        self._values, self._features, self._dropout = values, features, loading.dropout
        self._lines = values.batch_size * features.views
        is_binary, self._tables, self._has_values = features.max_active and not are_candidates, tables, False
        if features.max_active:
            entries = self._lines * 4 * blocks_for(features.max_active, 4)
        if entries > MOST_ENTRIES:
            raise InputError(
                f"a batch on the GPU can hold at most {MOST_ENTRIES:,} features; lower batch_size"
            )
        self._entry_count = entries
        self._entries = self._entry_list("BinaryEntry" if is_binary else "ValuedEntry")
        self._spans = Buffer("Span", self._lines)

        self._factorizer = factorizer = next((table.factorizer for table in tables if table.factorizer), None)
        no_rows = np.empty((0, 0), np.int32)
        self._virtual_of = factorizer.virtual_of - features.count if factorizer else no_rows
        self._virtual_rows = _constants(self._virtual_of)
        table_rows = max((table.rows for table in tables), default=0)
        self.most_touched = min(table_rows, entries * (1 + self._virtual_of.shape[1]))
        if relists and loading.widen:
            self.most_touched = table_rows
        most_chunks = min(WARP, blocks_for(_MOST_SEGMENTS, features.count))
        self._chunks = min(blocks_for(self._lines, CHUNK_LINES), most_chunks)
        self._chunk_lines = blocks_for(self._lines, self._chunks)
        self._counts = Buffer("unsigned", features.count * self._chunks, zeroed=True)
        self._claimed, self._places = (Buffer("unsigned", table_rows, zeroed=True) for _ in range(2))
        self._touched_rows = Buffer("unsigned", self.most_touched)
        self._touched_count, self._used = (Buffer("unsigned", 1, zeroed=True) for _ in range(2))
        self._tallies = Buffer("unsigned", 2 + self._chunks, zeroed=True)
        self._queue_room = self.most_touched + entries // MOST_PIECE
        self._pieces = Buffer("Span", min(self._queue_room + entries // LEAST_PIECE, entries))
        self._pieces_of = Buffer("Span", features.count)
        self._queues = Buffer("unsigned", self._chunks * self._queue_room)
        self._sorted = self._entry_list(self._entries.ctype)

        self.counters = [self._used, self._touched_count, self._tallies]  # a step must leave these at zero
        self.fault = Buffer("unsigned", 1, zeroed=True) if is_binary else None
        self._load(loading, census=bool(tables))
        self.pauses = [self._relist(loading)] if relists else []
        if tables and not are_candidates:
            self._list_by_feature()

    def set_values(self, amounts: Buffer) -> None:
        if self._has_values:
            return
        kernel, self._has_values = Kernel("set_amounts", blocks_for(amounts.count)), True
        count = f"(Index)rows * {self._features.max_active}"
        kernel.call("set_amounts", [], kernel.writes(self._entries), kernel.reads(amounts), count)
        self._values.launch(kernel)
        if self._tables:
            self._list_by_feature()

    def dot_rows(self, out: Buffer, inputs: Buffer, table: Parameter, weights: Buffer) -> None:
        kernel, shape = Kernel("dot_rows", blocks_for(out.count)), [table.units, self._features.max_active]
        read = map(kernel.reads, (inputs, weights, self._entries))
        kernel.call("dot_rows", shape, kernel.writes(out), *read, "rows")
        self._values.launch(kernel)

    def touched(self, kernel: Kernel) -> str:
        return "Touched" + brace(*map(kernel.reads, (self._touched_count, self._touched_rows, self._places)))

    def catch_up(
        self, table: Parameter, tensors: Sequence[Buffer], seen: Buffer, clocks: LazyDecay
    ) -> Buffer:
        """Add the launch that applies pending lazy decay to the touched rows.

        Returns a buffer with each row's decay factor for the moment `clocks.shown`, if there is one.
        """
        kernel = Kernel("catch_up", self._blocks_for_touched(WARP))
        shown = Buffer("float", table.rows if clocks.shown else 1)
        kernel.call(
            "catch_up",
            [pack_size(table.units), table.units, table.rows, len(tensors), clocks.shown, clocks.released],
            brace(*map(kernel.writes, tensors)),
            kernel.writes(seen),
            brace(*clocks.before),
            brace(*clocks.after),
            kernel.writes(shown),
            f"{float(clocks.released_share)!r}f",
            kernel.reads(self._values.feed),
            self.touched(kernel),
        )
        self._values.launch(kernel)
        return shown

    def product(self, out: Buffer, table: Parameter, weights: Buffer, bias: Buffer | None) -> None:
        weights = self._transform(table, weights) if table.transform else weights
        size, lanes, tiles = _choose_tiling(table, FORWARD_TILE)
        blocks_a_tile = max(blocks_for(self._lines, CHUNK_LINES), blocks_for(_LEAST_TILE_BLOCKS, tiles))
        blocks_a_tile = min(blocks_a_tile, blocks_for(self._lines * lanes, TILE_THREADS))
        kernel = Kernel("sparse_matmul", tiles * blocks_a_tile, TILE_THREADS)
        kernel.call(
            "sparse_matmul",
            [size, table.units, lanes, blocks_a_tile],
            kernel.writes(out),
            *map(kernel.reads, (weights, bias, self._entries, self._spans)),
            f"rows * {self._features.views}",
        )
        self._values.launch(kernel)

    def sum_pieces(self, table: Parameter, out_grads: Buffer) -> Buffer:
        """Add the launch that sums each piece's output gradients, and return the sums for `gradient`."""
        sums = Buffer("float", self._pieces.count * table.units)
        size, lanes, tiles = _choose_tiling(table, BACKWARD_TILE)
        shares = blocks_for(_LEAST_TILE_BLOCKS, tiles * self._chunks)
        kernel = Kernel("sum_pieces", tiles * self._chunks * shares, TILE_THREADS)
        kernel.call(
            "sum_pieces",
            [size, table.units, lanes, self._chunks, shares],
            kernel.writes(sums),
            *map(kernel.reads, (out_grads, self._sorted, self._pieces, self._queues, self._tallies)),
            self._queue_room,
        )
        self._values.launch(kernel)
        return sums

    def gradient(self, kernel: Kernel, table: Parameter, sums: Buffer) -> str:
        """An expression for the table's gradient at `row` and `column`."""
        members = self._members if table.factorizer else (None, None)
        fields = kernel.reads(sums), kernel.reads(self._pieces_of), self.touched(kernel)
        kind = instance("TableGradient", pack_size(table.units), table.units, self._features.count)
        return f"{kind}{brace(*fields, *map(kernel.reads, members))}(row, column)"

    @cached_property
    def _members(self) -> tuple[Buffer, Buffer]:
        """The features that use each virtual row, in CSR form: the start offsets and the features."""
        virtual = self._virtual_of.ravel()
        starts = np.append(0, np.cumsum(np.bincount(virtual)))
        return _constants(starts), _constants(np.argsort(virtual, kind="stable") // self._virtual_of.shape[1])

    def _entry_list(self, ctype: str) -> Buffer:
        return Buffer(ctype, self._entry_count + READ_AHEAD)

    def _blocks_for_touched(self, threads_each: int) -> int:
        return min(blocks_for(self.most_touched * threads_each), 4 * MANY_BLOCKS)

    def _census(self, kernel: Kernel) -> str:
        shape = self._features.count, *self._virtual_of.shape, self._chunks, self._chunk_lines
        written = self._counts, self._claimed, self._touched_count, self._touched_rows, self._places
        fields = *map(kernel.writes, written), kernel.reads(self._virtual_rows)
        return instance("Census", *shape) + brace(*fields)

    def _load(self, loading: LoadFeatures, census: bool) -> None:
        rows, features = self._values.batch_size, self._features
        kernel = Kernel("load_features", blocks_for(rows * WARP))
        lists, feed = (
            (kernel.writes(self._entries), kernel.writes(self._spans)),
            kernel.reads(self._values.feed),
        )
        count = self._census(kernel) if census else "NoCensus{}"
        if features.max_active and self.fault:
            block_rows = min(_SHARED_WORDS // (features.max_active * features.views + 2), WARP)
            kernel.blocks = blocks_for(rows, block_rows)
            shape = [features.count, features.views, features.max_active, block_rows]
            decode = f"[&](Index row, unsigned* indices) {{ {self._generate_decoding(loading, kernel)} }}"
            kernel.call("expand_rows", shape, *lists, kernel.writes(self.fault), "rows", decode, count)
        elif loading.indices:
            indices = kernel.reads(self._values.stored(loading.indices))
            kernel.call("list_candidates", [loading.indices.width], *lists, indices, "rows", count)
        else:
            factor = f"[&](Index row, int place) {{ return {self._entry_factor(feed)}; }}"
            kernel.call(
                "copy_sparse_rows", [], *lists, kernel.writes(self._used), feed, "rows", count, factor
            )
        self._values.launch(kernel)

    def _generate_decoding(self, loading: LoadFeatures, kernel: Kernel) -> str:
        """Return C++ statements that write the `indices` of a `row` and return its number of entries."""
        if loading.indices:
            given, views = kernel.reads(self._values.stored(loading.indices)), loading.indices.width
            return f"for (int i = 0; i < {views}; i++) indices[i] = {given}[row * {views} + i]; return 1;"
        assert loading.out.feature_set
        feed, size = kernel.reads(self._values.feed), loading.out.feature_set.record_bytes
        return f"return decode((const unsigned char*){feed}->inputs + {feed}->sample(row) * {size}, indices);"

    def _relist(self, loading: LoadFeatures) -> Relisting:
        listed = self._touched_count, self._touched_rows
        pause = Relisting(len(self._values.launches), *listed, loading, self._factorizer, tuple(self._tables))
        kernel = Kernel("place_rows", self._blocks_for_touched(1))
        kernel.call("place_rows", [], kernel.writes(self._places), *map(kernel.reads, listed[::-1]))
        self._values.launch(kernel)
        return pause

    def _entry_factor(self, feed: str) -> str:
        if not (dropout := self._dropout):
            return "1.0f"
        first = "0" if dropout.first_row is None else f"(Index){feed}->setting({dropout.first_row})"
        rate = f"{feed}->setting({dropout.rate})"
        return (
            f"noise<1>({feed}, {dropout.key}u, {first} + row, place).at[0] >= {rate} ? 1 / (1 - {rate}) : 0"
        )

    def _list_by_feature(self) -> None:
        segments = Buffer("unsigned", self._features.count * (self._chunks + 1))
        unsorted, segment_of = self._entry_list(self._entries.ctype), Buffer("unsigned", self._entry_count)

        plan = Kernel("plan_pieces", self._blocks_for_touched(WARP))
        written = segments, self._pieces, self._pieces_of, self._queues, self._tallies, self._claimed
        plan.call(
            "plan_pieces",
            [self._features.count, self._chunks, LEAST_PIECE, MOST_PIECE],
            *map(plan.writes, written),
            plan.reads(self._counts),
            self.touched(plan),
            self._queue_room,
        )
        fill = Kernel("fill_segments", blocks_for(self._lines * WARP))
        fill.call(
            "fill_segments",
            [self._features.count, self._chunks, self._chunk_lines],
            *map(fill.writes, (unsorted, segment_of, self._counts)),
            *map(fill.reads, (segments, self._entries, self._spans)),
            f"(Index)rows * {self._features.views}",
        )
        sort = Kernel("sort_segments", min(blocks_for(self._entry_count), 4 * MANY_BLOCKS))
        read = unsorted, segment_of, segments, self._tallies
        sort.call("sort_segments", [], sort.writes(self._sorted), *map(sort.reads, read))
        for kernel in (plan, fill, sort):
            self._values.launch(kernel)

    def _transform(self, table: Parameter, weights: Buffer) -> Buffer:
        assert table.transform
        used, size = Buffer("float", self._features.count * table.units), pack_size(table.units)
        kernel = Kernel("transform_rows", self._blocks_for_touched(table.units // size))
        scope, rule = self._values.scope(kernel, size), table.transform.rule
        kernel.call(
            "transform_rows",
            [
                size,
                table.units,
                self._features.count,
                *(self._virtual_of.shape if table.factorizer else (0, 0)),
            ],
            kernel.writes(used),
            *map(kernel.reads, (weights, self._virtual_rows)),
            self.touched(kernel),
            scope.function(f"Pack<{size}> sum", scope.apply(rule, ["sum"], ())[0] if rule else "sum"),
        )
        self._values.launch(kernel)
        return used


def _constants(numbers: np.ndarray) -> Buffer:
    return Buffer("unsigned", numbers.size, initial=numbers.astype(np.uint32))


def _choose_tiling(table: Parameter, floats: int) -> tuple[int, int, int]:
    """Return the pack size, the threads across a tile, and the number of tiles across the table."""
    size = pack_size(table.units)
    lanes = lanes_for(table.units // size, min(floats // size, WARP))
    return size, lanes, blocks_for(table.units, lanes * size)
