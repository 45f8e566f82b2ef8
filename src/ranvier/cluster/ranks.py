"""The processes of a job. Without a launcher there is one, and MPI is never loaded."""

import faulthandler
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar, cast

from ranvier.errors import InputError
from ranvier.recipe import Cluster
from ranvier.system.launcher import launch

T = TypeVar("T")
_STDERR = 2


@dataclass(frozen=True)
class Round:
    """Buffers to send and to fill, by rank. A message may be shorter than a room of up to 1 GiB."""

    sends: Mapping[int, Any] = field(default_factory=dict)
    receives: Mapping[int, Any] = field(default_factory=dict)


# An exchange: it goes on when the round that it has yielded is over.
Rounds = Generator[Round, None, T]


class Ranks:
    """Every rank must make the same calls in the same order. Rank 0 is the leader."""

    rank, size = 0, 1
    timeout_seconds = 0.0
    is_crowded = False  # with other ranks on its cores, which a wait must then leave to them

    @property
    def others(self) -> list[int]:
        """The other ranks, from the next one on, so that they do not all contact the same rank first."""
        return [(self.rank + distance) % self.size for distance in range(1, self.size)]

    def start(self, rounds: Rounds[T], in_background: bool = False) -> Callable[[], T]:
        """Begin an exchange. The result waits for its end.

        Its messages travel meanwhile, and `in_background` lets another thread run what lies between rounds.
        """
        try:
            while True:
                next(rounds)
        except StopIteration as end:
            result = end.value
        return lambda: cast(T, result)

    def swap(self, outgoing: Mapping[int, T], sources: list[int]) -> dict[int, T]:
        """Send objects to some other ranks, and take one from each source."""
        return {}

    @contextmanager
    def together(self) -> Iterator[None]:
        """An exception on any rank within the block is raised on all of them."""
        yield

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Like `together` and within it, but all ranks may catch an error that `is_shared`, and continue."""
        yield

    def gather(self, own: T) -> list[T]:
        found = self.swap(dict.fromkeys(self.others, own), self.others) | {self.rank: own}
        return [found[rank] for rank in range(self.size)]

    def leaders(self, own: T) -> T:
        """The leader's value."""
        if self.rank:
            return self.swap(dict[int, T](), [0])[0]
        self.swap(dict.fromkeys(self.others, own), [])
        return own

    def on_leader(self, function: Callable[[], T]) -> T:
        return cast(T, self.leaders(None if self.rank else function()))


ALONE = Ranks()


@cache
def world() -> Ranks:
    """Starts MPI if a launcher has started several processes."""
    launched = launch()
    if launched.tasks == 1 and "mpi4py.MPI" not in sys.modules:
        return ALONE
    started = f"{launched.launcher} started {launched.tasks} processes"
    # MPI starts only when every process has come here. It holds the GIL, so no other timer would ring.
    faulthandler.dump_traceback_later(Cluster().timeout_seconds, exit=True, file=_STDERR)
    try:
        import mpi4py

        mpi4py.rc.thread_level = "serialized"
        from ranvier.cluster.mpi import MpiRanks
    except (ImportError, RuntimeError) as error:
        is_missing = isinstance(error, ImportError) and error.name == "mpi4py"
        reason = "is not installed" if is_missing else f"does not load ({str(error).splitlines()[0]})"
        library = "install Microsoft MPI" if sys.platform == "win32" else "`pip install mpich`"
        raise InputError(
            f"{started}, but mpi4py {reason}; run `pip install mpi4py` on every machine, and {library} if "
            "the system has no MPI"
        ) from None
    finally:
        faulthandler.cancel_dump_traceback_later()
    ranks = MpiRanks()
    if launched.launcher and ranks.size != launched.tasks:
        raise InputError(
            f"{started}, but {ranks.library} sees {ranks.size}, so each process would train separately. Use "
            "the mpiexec that belongs to that library (`pip uninstall mpich` leaves only the system's MPI), "
            "or give srun --mpi=pmix or --mpi=pmi2"
        )
    return ranks if ranks.size > 1 else ALONE


def rank() -> int:
    """This process's number in the job, from 0."""
    return world().rank


def size() -> int:
    """The number of processes in the job."""
    return world().size
