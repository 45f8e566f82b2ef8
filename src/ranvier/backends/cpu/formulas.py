"""Fuses adjacent element-wise operations on a batch into one loop, which stores only the needed results.

Each pass over a value loads it from L2 and stores it again, which costs more than the arithmetic.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from ranvier.backends.cpu.calls import Argument, Array, Buffer, Call, Extent, Split, Use, integers, tiles_for
from ranvier.backends.cpu.kernels import elementwise
from ranvier.backends.cpu.kernels.frames import MAX_BLOCK_ROWS
from ranvier.backends.cpu.kernels.simd import LANES, TILE
from ranvier.backends.cpu.memory import aligned_zeros
from ranvier.backends.cpu.rules import Access, Place, formula_address
from ranvier.plan.rules import Number, Rule

# With more units, the column sums would no longer fit in registers.
MOST_UNITS = 8
_MOST_FUSED = 8

# A concatenation that is not copied. Each of its tiles is a (buffer, tile) pair, or None for zeros.
Concatenated = tuple[tuple[Buffer, int] | None, ...]


@dataclass(frozen=True)
class Operand:
    source: Buffer | Concatenated
    access: Access = Access.CELLS
    unit: int = 0

    @property
    def buffers(self) -> list[Buffer]:
        return [self.source] if isinstance(self.source, Buffer) else [each[0] for each in self.source if each]

    @property
    def is_own_cell(self) -> bool:
        return self.access is Access.CELLS and isinstance(self.source, Buffer)


@dataclass(frozen=True)
class Formula:
    """A rule applied to `width` columns. A column sum as wide as one view adds up all the `views`."""

    rule: Rule
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    width: int
    settings: Sequence[int] = ()
    views: int = 1
    runs: Array | None = None  # as in `Call`


_IDENTITY = Rule(lambda x: (x,), arrays=1)


def copy_formula(out: Buffer, source: Operand) -> Formula:
    return Formula(_IDENTITY, [source], [Operand(out)], out.width)


def column_sums(sums: Buffer, inputs: Operand, width: int, views: int) -> Formula:
    return Formula(_IDENTITY, [inputs], [Operand(sums, Access.COLUMN_SUMS)], width, views=views)


def row_sums(sums: Buffer, inputs: Operand, width: int) -> Formula:
    """Sum each row into one SIMD register of `sums`. `dense.finish_narrow` then adds up its lanes."""
    return Formula(_IDENTITY, [inputs], [Operand(sums, Access.ROW_SUMS)], width)


def narrow_matmul(sums: Buffer, inputs: Operand, weights: Buffer) -> Formula:
    """Multiply by a narrow layer's weights. `dense.finish_narrow` adds up each unit's register in `sums`."""
    units = sums.width // LANES
    factors, results = _each(weights, Access.COLUMNS, units), _each(sums, Access.ROW_SUMS, units)
    return Formula(_times_each(units), [inputs, *factors], results, weights.width)


def narrow_weight_gradient(gradient: Buffer, inputs: Operand, out_grads: Buffer) -> Formula:
    units = out_grads.width
    factors, results = _each(out_grads, Access.ROWS, units), _each(gradient, Access.COLUMN_SUMS, units)
    return Formula(_times_each(units), [inputs, *factors], results, gradient.width)


def narrow_input_gradient(out: Buffer, out_grads: Buffer, weights: Buffer) -> Formula:
    units = out_grads.width

    def dot(*factors: Number) -> tuple[Number]:
        first, *others = (factors[unit] * factors[units + unit] for unit in range(units))
        return (sum(others, first),)

    factors = [*_each(out_grads, Access.ROWS, units), *_each(weights, Access.COLUMNS, units)]
    return Formula(Rule(dot, 2 * units), factors, [Operand(out)], out.width)


def _each(buffer: Buffer, access: Access, units: int) -> list[Operand]:
    return [Operand(buffer, access, unit) for unit in range(units)]


def _times_each(units: int) -> Rule:
    return Rule(lambda x, *factors: tuple(x * factor for factor in factors), 1 + units)


def fuse(work: Sequence[Call | Formula], batch: Extent, settings: Use) -> list[Call]:
    """Turn consecutive formulas into fused calls. `settings` is how they access the step's settings."""
    calls: list[Call] = []
    needed: set[Buffer | Array] = set()
    run: list[Formula] = []

    def add(call: Call) -> None:
        calls.append(call)
        needed.update(use.target for use in call.uses)

    def end_run() -> None:
        if run:
            add(_call(_merge(run, needed), batch, settings))
        run.clear()

    for item in reversed(work):
        if isinstance(item, Call):
            end_run()
            add(item)
            continue
        wanted = needed.union(*(each.buffers for later in run for each in later.inputs))
        if any(each.access is not Access.CELLS or each.source in wanted for each in item.outputs):
            if run and not _can_precede(item, run):
                end_run()
            run.insert(0, item)
    end_run()
    return calls[::-1]


def _can_precede(formula: Formula, run: list[Formula]) -> bool:
    written = {each.source for each in formula.outputs}
    later_inputs, together = [each for later in run for each in later.inputs], [formula, *run]
    outputs = [each for one in together for each in one.outputs]
    operands = {(each.source, each.access) for each in (*formula.inputs, *later_inputs, *outputs)}
    return (
        formula.width == run[0].width
        and all(each.is_own_cell for each in later_inputs if written.intersection(each.buffers))
        and len({each.runs for each in together} - {None}) < 2
        and len(run) < _MOST_FUSED
        and 2 * len(operands) <= elementwise.MAX_RULE_ARRAYS
        and sum(each.access is Access.COLUMN_SUMS for each in outputs) <= MOST_UNITS + 2
    )


def _merge(run: list[Formula], needed: set[Buffer | Array]) -> Formula:
    """Merge the formulas into one. Its rule's first argument is 1 in real columns and 0 in padding."""
    made = [each for formula in run for each in formula.outputs]
    inputs = list(dict.fromkeys(each for formula in run for each in formula.inputs if each not in made))
    outputs = [each for each in made if each.access is not Access.CELLS or each.source in needed]
    columns, formulas = [column for formula in run for column in formula.settings], list(run)

    def function(is_used: Number, *arguments: Number) -> tuple[Number, ...]:
        values = dict(zip(inputs, arguments, strict=False))
        settings = dict(zip(columns, arguments[len(inputs) :], strict=True))
        for formula in formulas:
            given = *(values[each] for each in formula.inputs), *(settings[each] for each in formula.settings)
            for output, result in zip(formula.outputs, formula.rule.function(*given), strict=True):
                is_padded = formula.width % TILE and output.access is Access.CELLS
                values[output] = np.where(is_used, result, 0) if is_padded else result
        return tuple(values[each] for each in outputs)

    rule = Rule(function, 1 + len(inputs), len(columns))
    views, runs = max(each.views for each in run), next((each.runs for each in run if each.runs), None)
    return Formula(rule, inputs, outputs, run[0].width, columns, views, runs)


def _call(formula: Formula, batch: Extent, settings: Use) -> Call:
    operands, tiles = [*formula.inputs, *formula.outputs], tiles_for(formula.width)
    uses = list(dict.fromkeys(_uses(formula)))
    matrix_of = {use.target: position for position, use in enumerate(uses)}
    # Operands that differ only by an offset share an address.
    addresses: dict[tuple[tuple[int, int, int], ...], int] = {}
    places = [Place(Access.USED, 0, 0)]
    for operand in operands:
        located = [_locate(operand, tile) for tile in range(tiles)]
        by_tile = tuple(
            (matrix_of[buffer], tile, _getter(buffer, operand.access)) for buffer, tile, _ in located
        )
        places.append(Place(operand.access, addresses.setdefault(by_tile, len(addresses)), located[0][2]))
    assert len(addresses) <= elementwise.MAX_RULE_ARRAYS
    table = Array(np.array(list(zip(*addresses, strict=True)), np.int64))
    loop = formula_address(formula.rule.trace, tuple(places))
    arguments: list[Argument] = [
        loop,
        uses,
        table,
        len(addresses),
        formula.width,
        formula.views,
        integers(*formula.settings),
    ]
    accesses = [each.access for each in formula.outputs]
    joined = [each.source for each in operands if not isinstance(each.source, Buffer)]
    turns = tiles // formula.views
    return Call(
        elementwise.apply_formula,
        arguments,
        batch,
        turns,
        Split.ROWS if Access.ROW_SUMS in accesses else None,
        formula.runs,
        gathers=[[tile for each in joined for tile in each[turn::turns] if tile] for turn in range(turns)],
        in_place=accesses == [Access.CELLS],
        also=[settings] if formula.settings else [],
    )


def _getter(buffer: Buffer, access: Access) -> int:
    if access is Access.COLUMNS or buffer is _zeros():
        return elementwise.WHOLE
    return elementwise.OWN_PART if access is Access.COLUMN_SUMS else elementwise.BLOCK


def _uses(formula: Formula) -> Iterator[Use]:
    for writes, operands in enumerate((formula.inputs, formula.outputs)):
        for operand in operands:
            own_tile = operand.is_own_cell or operand.access in (Access.COLUMNS, Access.COLUMN_SUMS)
            for buffer in operand.buffers:
                yield Use(buffer, bool(writes), own_tile, sums=operand.access is Access.COLUMN_SUMS)
            if not isinstance(operand.source, Buffer) and None in operand.source:
                yield Use(_zeros(), writes=False, own_tile=False)


def _locate(operand: Operand, tile: int) -> tuple[Buffer, int, int]:
    """Return the operand's buffer, tile and offset in floats for one tile of the formula."""
    source, unit = operand.source, operand.unit
    if not isinstance(source, Buffer):
        return *(source[tile] or (_zeros(), 0)), 0
    if operand.access is Access.ROWS:
        return source, 0, unit
    if operand.access is Access.ROW_SUMS:
        return source, *divmod(unit * LANES, TILE)
    return source, tile % source.tiles, unit * TILE


@cache
def _zeros() -> Buffer:
    """Return one block of zeros, which is reused for every block of rows."""
    storage = aligned_zeros(MAX_BLOCK_ROWS * TILE).reshape(1, MAX_BLOCK_ROWS, TILE)
    return Buffer(Extent.fixed(MAX_BLOCK_ROWS, MAX_BLOCK_ROWS), TILE, storage)
