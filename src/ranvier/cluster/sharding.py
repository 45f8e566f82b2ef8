"""Which rank trains on which rows of a batch, and how rows get there from the rank that read them."""

import numpy as np

from ranvier.backends.engine import batch_rows
from ranvier.cluster.ranks import Ranks
from ranvier.data.rows import concatenate_samples
from ranvier.plan.samples import Order, Samples, ranges, select_rows


def find_places(rows: np.ndarray, rank: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """A rank's first row and its number of rows in batches of these lengths. With no rows, both are 0."""
    even, extra = np.divmod(rows, size)
    counts = even + (rank < extra)
    return (rank * even + np.minimum(rank, extra)) * (counts > 0), counts


def own_rows(order: Order | np.ndarray, batch_size: int, rank: int, size: int) -> np.ndarray:
    """A rank's part of each batch, which is never empty. The rest of the order is not computed."""
    return np.concatenate(
        [order[start:stop] for start, stop in zip(*_runs(len(order), batch_size, rank, size), strict=True)]
    )


def _runs(length: int, batch_size: int, rank: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    firsts, counts = find_places(batch_rows(length, batch_size), rank, size)
    starts = np.arange(0, length, batch_size) + firsts
    return starts, starts + np.maximum(counts, 1)


def shard_rows(ranks: Ranks, held: Samples, order: Order, batch_size: int) -> tuple[Samples, Order]:
    """The rows that this rank trains on, and an order that is right in its own places.

    The given order is negative where another rank holds the row.
    """
    rows = order[:]

    def parcel(rank: int) -> tuple[np.ndarray, Samples] | None:
        places = ranges(*_runs(len(rows), batch_size, rank, ranks.size))
        places = places[rows[places] >= 0]
        return (places, select_rows(held, rows[places])) if len(places) else None

    arrived = ranks.swap({rank: parcel(rank) for rank in ranks.others}, ranks.others)
    places, pieces = zip(*filter(None, [parcel(ranks.rank), *arrived.values()]), strict=True)
    samples, own = concatenate_samples(pieces), np.zeros(len(rows), np.int64)
    own[np.concatenate(places)] = np.arange(len(samples))
    return samples, Order(len(own), lambda start, stop: own[start:stop])
