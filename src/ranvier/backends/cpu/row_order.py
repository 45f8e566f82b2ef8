"""Computes which rows are in the next batches, on several threads if that is faster.

A batch may be sorted, so that adjacent rows use the same weights. That changes only the order of sums:
dropout, host stages and predictions see each row at its original position.
"""

import numpy as np

from ranvier.backends.cpu.kernels.frames import CACHED_FLOATS
from ranvier.backends.cpu.kernels.simd import TILE
from ranvier.backends.cpu.memory import round_up
from ranvier.plan import operations as ops
from ranvier.plan.samples import Order, Samples
from ranvier.system.forks import ThreadPool
from ranvier.system.jit import compiled

LEAST_SORTED_ROWS = 1024
LEAST_ROWS_A_THREAD = 2**16
# The mean length of a run of rows with the same index. Longer runs would undo more of the sort by table.
RUN_ROWS = 256


class Ordering:
    def __init__(self, plan: ops.Plan, threads: int) -> None:
        self._plan, self._threads, self._pool = plan, threads, ThreadPool(max(1, threads - 1))
        self._grouping_bytes = _find_grouping_bytes(plan)
        groups = {op.groups for op in plan.operations if isinstance(op, ops.Matmul)}
        self._fields = [
            op.field for op in plan.operations if isinstance(op, ops.LoadIndex) and op.out in groups
        ]

    def rows(
        self, samples: Samples, indices: np.ndarray | None, order: Order | np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the rows in the order they will run and, if sorted, each one's position in `order`."""
        shares = max(min(self._threads, len(order) // LEAST_ROWS_A_THREAD), 1)
        places = np.empty(len(order), np.int64) if self._grouping_bytes or self._fields else None
        if shares == 1 and places is None:
            return order[:], None
        rows, each = np.empty(len(order), np.int64), round_up(-(-len(order) // shares), self._plan.batch_size)

        def fill(start: int) -> None:
            share = slice(start, start + each)
            given = order[share]
            if places is not None:
                own = self._sort(samples, indices, given)
                given, places[share] = given.take(own), start + own
            rows[share] = given

        others = self._pool.map(fill, range(each, len(order), each))
        fill(0)
        list(others)
        return rows, places

    def close(self) -> None:
        self._pool.shutdown()

    def _sort(self, samples: Samples, indices: np.ndarray | None, rows: np.ndarray) -> np.ndarray:
        """Return positions sorted by the region of a large table that a record uses, then by group index."""
        places, size = np.arange(len(rows)), self._plan.batch_size
        if self._grouping_bytes:
            records = np.asarray(samples.inputs).take(rows, axis=0)
            keys = records[:, self._grouping_bytes[0]] * np.uint16(256) + records[:, self._grouping_bytes[1]]
            for first in range(0, len(rows), size):
                places[first : first + size] = first + keys[first : first + size].argsort(kind="stable")
        for field in self._fields:
            keys = np.asarray(indices).take(rows, axis=0)[:, self._plan.locate(field)[0]].copy()
            window = RUN_ROWS * field.count if self._grouping_bytes else size
            places = _sort_windows(places, keys, field.count, size, window)
        return places


def _find_grouping_bytes(plan: ops.Plan) -> tuple[int, int] | None:
    """Return the two bytes of a record to sort by, or None if sorting would not save time."""
    features = plan.features and plan.features.feature_set
    if not features or features.features * TILE <= CACHED_FLOATS or plan.batch_size < LEAST_SORTED_ROWS:
        return None
    return features.grouping_bytes


@compiled
def _sort_windows(
    places: np.ndarray, keys: np.ndarray, count: int, batch_size: int, window: int
) -> np.ndarray:
    """A stable sort by `keys[places]`, which are below `count`, within each window of each batch."""
    result, starts = np.empty_like(places), np.empty(count + 1, np.int64)
    for first in range(0, len(places), batch_size):
        for start in range(first, first + batch_size, window):
            own = places[start : min(start + window, first + batch_size)]
            starts[0], starts[1:] = start, 0
            for place in own:
                starts[keys[place] + 1] += 1
            for key in range(count):
                starts[key + 1] += starts[key]
            for place in own:
                result[starts[keys[place]]] = place
                starts[keys[place]] += 1
    return result
