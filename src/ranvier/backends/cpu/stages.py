"""Groups calls so that data stays in cache and threads seldom wait.

A *chain* is a list of calls that all finish one tile of one block of rows before the next tile, so their
intermediate results stay in L1. A *job* is a list of chains that one thread runs with no barrier: on its
rows, a block at a time, or on its column tile. A *stage* is a set of independent jobs, ended by a barrier.

Where a table outgrows L2, a job by rows takes a *sweep* of several blocks at a time. A chain that uses the
table stays on each tile for the whole sweep, so the tile is fetched once for all of them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from ranvier.backends.cpu.calls import Call, Extent, Split, Use

MAX_VIEWS = 2
# Fewer rows are not worth a copy of a large table's gradient.
SUMMED_PART_ROWS = 2048
LEAST_PART_ROWS = 32
# Cores differ in speed, so a thread's rows end in small parts that a faster thread can take over.
TAPER, LEAST_SPARE_ROWS = (6, 1, 1), 512


@dataclass(eq=False)
class Chain:
    calls: list[Call]

    @property
    def extent(self) -> Extent:
        return self.calls[0].extent

    @property
    def split(self) -> Split | None:
        return next((call.split for call in self.calls if call.split), None)

    @property
    def sweeps(self) -> bool:
        return self.extent.sweep_blocks > 1 and any(call.sweeps for call in self.calls)


@dataclass(eq=False)
class Job:
    chains: list[Chain]

    @property
    def calls(self) -> list[Call]:
        return [call for chain in self.chains for call in chain.calls]

    @property
    def by_columns(self) -> bool:
        return self.chains[0].split is Split.COLUMNS

    def period(self, chain: Chain) -> int:
        """Return the chain's number of turns. Turn `t` handles tiles `t`, `t + period`, ...: one per view."""
        return min(call.tiles for call in (self.calls if self.by_columns else chain.calls))

    @cached_property
    def legs(self) -> list[list[Chain]]:
        """The groups of consecutive chains that all finish one block before they start the next."""
        legs = [[self.chains[0]]]
        for earlier, chain in pairwise(self.chains):
            if self.by_columns or earlier.sweeps or chain.sweeps:
                legs.append([])
            legs[-1].append(chain)
        return legs

    def parts(self, partials: int) -> Sequence[int]:
        """Return each part's relative size. This fixes the order of sums, so it ignores the thread count."""
        extent = self.chains[0].extent
        if self.by_columns:
            return [1] * self._parts_of_a_tile(partials)
        if extent.count is None and extent.limit >= partials * sum(TAPER) * LEAST_SPARE_ROWS:
            return TAPER * partials
        return [1] * max(1, min(partials, extent.limit // extent.alignment))

    def _parts_of_a_tile(self, partials: int) -> int:
        extent = self.chains[0].extent
        period, sums = self.period(self.chains[0]), any(use.sums for use in _uses(self.calls))
        if len(self.chains) > 1 or (sums and extent.count is not None):
            return 1
        if sums:
            return max(1, min(-(-partials // period), extent.limit // SUMMED_PART_ROWS))
        return max(
            1, min(-(-2 * partials // period), extent.limit // min(extent.block_rows, LEAST_PART_ROWS))
        )


def schedule(calls: Sequence[Call], partials: int) -> list[list[Job]]:
    chains: list[Chain] = []
    for call in calls:
        if chains and _extends_chain(chains[-1], call):
            chains[-1].calls.append(call)
        else:
            chains.append(Chain([call]))
    jobs: list[Job] = []
    for chain in chains:
        if jobs and _extends_job(jobs[-1], chain, partials):
            jobs[-1].chains.append(chain)
        else:
            jobs.append(Job([chain]))
    stages: list[list[Job]] = []
    for job in jobs:
        if stages and not any(_clashes(other.calls, job.calls) for other in stages[-1]):
            stages[-1].append(job)
        else:
            stages.append([job])
    return stages


def _extends_chain(chain: Chain, call: Call) -> bool:
    splits = {chain.split, call.split} - {None}
    # An unrelated call of another width would be mistaken for a second view, and halve the chain's turns.
    belongs = any(call.tiles == each.tiles for each in chain.calls) or bool(_clashes(chain.calls, [call]))
    return call.extent is chain.extent and len(splits) < 2 and belongs and _tile_by_tile(chain.calls, [call])


def _extends_job(job: Job, chain: Chain, partials: int) -> bool:
    if job.by_columns != (chain.split is Split.COLUMNS):
        return False
    if job.by_columns and job.period(chain) < partials:
        return False  # with too few tiles for the cores, a chain on its own can also be split by rows
    if job.by_columns:
        return bool(_clashes(job.calls, chain.calls)) and _tile_by_tile(job.calls, chain.calls)
    return chain.extent is job.chains[0].extent


def _tile_by_tile(earlier: Sequence[Call], later: Sequence[Call]) -> bool:
    """Whether `later` can run on a tile as soon as `earlier` has finished that tile."""
    counts = {call.tiles for call in (*earlier, *later)}
    alike = counts <= {min(counts), min(counts) * MAX_VIEWS}
    return alike and all(first.own_tile and second.own_tile for first, second in _clashes(earlier, later))


def _uses(calls: Iterable[Call]) -> list[Use]:
    return [use for call in calls for use in call.uses]


def _clashes(earlier: Sequence[Call], later: Sequence[Call]) -> list[tuple[Use, Use]]:
    later_uses = _uses(later)
    return [(first, second) for first in _uses(earlier) for second in later_uses if first.clashes(second)]
