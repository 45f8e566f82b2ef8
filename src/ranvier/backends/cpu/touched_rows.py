"""The calls that copy the rows of a table that a batch touches, and update them in place."""

from itertools import count

import numpy as np

from ranvier.backends.cpu.calls import (
    Argument,
    Array,
    Buffer,
    Call,
    Split,
    Use,
    integers,
    reads,
    reads_all,
    rule_operands,
    writes,
    writes_all,
)
from ranvier.backends.cpu.kernels import features as listing
from ranvier.backends.cpu.kernels import sparse_int16, touched_rows
from ranvier.backends.cpu.kernels.simd import TILE
from ranvier.backends.cpu.memory import round_up
from ranvier.backends.cpu.rules import Access, Place, exponential_address, formula_address
from ranvier.backends.cpu.sparse import FeatureLists
from ranvier.plan.operands import Parameter
from ranvier.plan.operations import LazyDecay, Plan, Update
from ranvier.plan.rules import Number, Rule


def find_int16_scale(table: Parameter, plan: Plan) -> float | None:
    """Return the table's scale if the forward pass can read it as int16. Its update keeps it in range."""
    scale = table.transform.scale if table.transform else None
    is_trained = any(update.parameter is table for update in plan.updates)
    if not (scale and is_trained and plan.features and plan.features.views == 2 and table.units >= TILE):
        return None
    largest = scale * table.grid.limit_rows(table.rows).max()
    return scale if abs(largest - sparse_int16.LARGEST) < 0.5 else None  # a narrower type has other limits


class TouchedRows:
    def __init__(self, lists: FeatureLists, table: Parameter, catch_up: LazyDecay | None) -> None:
        self.rows, self._catch_up, self._lists, self._table = lists.touched, catch_up, lists, table
        self.slots = lists.slots_of(table)
        tensors = len(catch_up.before) if catch_up else 0
        self._missed = np.zeros((tensors, round_up(self.slots.limit, TILE)), np.float32)
        self.missed = Array(self._missed)

    def catch_up_call(self, seen: np.ndarray) -> Call:
        assert self._catch_up
        clocks = [integers(*self._catch_up.before), integers(*self._catch_up.after)]
        arguments: list[Argument] = [writes_all(self.missed), Array(seen), reads_all(self.rows)]
        return Call(
            listing.measure_missed, [*arguments, *clocks, exponential_address()], self.slots, split=Split.ROWS
        )

    def release_call(self, tensors: list[Buffer]) -> Call:
        assert self._catch_up
        moment, share = self._catch_up.released, np.array([self._catch_up.released_share], np.float32)
        rows = reads_all(self.rows), reads_all(self.missed), moment * self._missed.shape[1], Array(share)
        arguments: list[Argument] = [writes(tensors[0]), reads(tensors[moment]), *rows]
        return Call(touched_rows.release_rows, arguments, self.slots, tensors[0].tiles, Split.COLUMNS)

    def fetch_call(self, compact: Buffer, table: Buffer, int16_scale: float | None) -> Call:
        rows = reads_all(self.rows), reads_all(self.missed), *self._lists.list_virtual_rows(self._table)
        scale = Array(np.array([int16_scale], np.float32)) if int16_scale else None
        arguments: list[Argument] = [writes(compact), reads(table), *rows, scale]
        return Call(touched_rows.fetch_rows, arguments, compact.extent, table.tiles, Split.COLUMNS)

    def update_call(
        self, rule: Rule, update: Update, given: list[Buffer], change: Buffer | None, clears: bool, also: Use
    ) -> Call:
        """Return the call that updates the touched rows.

        `given` is the gradient, the table's tensors and any factors. The rule's first result goes to
        `change`, if there is one. With `clears`, the gradient is reset to zero.
        """
        stored, factors = given[1 : 2 + len(update.moments)], given[2 + len(update.moments) :]
        compact = [given[0], *factors, *filter(None, [change])]
        arrays = count(1)  # in the order of the kernel's arguments, after the list of rows

        def place(access: Access, number: int) -> list[Place]:
            return [Place(access, next(arrays), 0) for _ in range(number)]

        cells, state = place(Access.CELLS, len(compact)), place(Access.LISTED_CELLS, len(stored))
        limits, missed = place(Access.LISTED_ROWS, 1), place(Access.SLOTS, len(self._missed))
        constants = cells[1 : 1 + len(factors)] + (limits if update.limits is not None else [])
        shown = [missed[self._catch_up.shown]] if self._catch_up and self._catch_up.shown else []
        read = [Place(Access.USED, 0, 0), cells[0], *state, *missed, *constants]
        written = [cells[-1] if change else state[0], *state[1:], *cells[:1] * clears]

        def step(*arguments: Number) -> tuple[Number, ...]:
            value, settings = dict(zip(read, arguments, strict=False)), arguments[len(read) :]
            for tensor, factor in zip(state, missed, strict=False):
                value[tensor] = value[tensor] * value[factor]
            operands = (value[each] for each in (cells[0], *state, *constants, *shown))
            weights, *moments = rule.function(*operands, *settings)
            if stored[0].width % TILE:
                weights = np.where(value[read[0]], weights, 0)
            return weights, *moments, *[0.0] * clears

        changed = [change, given[0] if clears else None]
        arguments: list[Argument] = [
            formula_address(Rule(step, len(read), rule.settings).trace, (*read, *written)),
            reads_all(self.rows),
            [Use(each, writes=each in changed, own_tile=True) for each in compact],
            rule_operands(stored[:1], stored[1:]) if change else rule_operands([], stored),
            integers(*update.settings),
            Array(update.limits),
            reads_all(self.missed),
            len(missed),
        ]
        tiles = given[0].tiles
        return Call(touched_rows.update_rows, arguments, self.slots, tiles, Split.COLUMNS, also=[also])
