"""All code that uses MPI. Importing this module starts MPI.

Only non-blocking messages between two ranks are used. A wait can then have a deadline and notice that another
rank has failed, and what was under way can be cleared up afterwards, which a collective operation cannot.
"""

import atexit
import ctypes
import logging
import math
import pickle
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, cast

import numpy as np
from mpi4py import MPI
from mpi4py.run import set_abort_status

from ranvier.cluster.ranks import Ranks, Round, Rounds, T
from ranvier.errors import InputError, RanvierError, TrainingError, is_shared, share, spell_option
from ranvier.recipe import Cluster

# MPI moves large messages only while it is being called. Calling more often costs the step too much.
_POLL_SECONDS = 0.002
_LONG_WAIT_SECONDS = 0.1
_NAP_SECONDS = 0.00005
_LEADERS_HEAD_START_SECONDS = 2  # so that one rank reports a timeout, and its end ends the others
_FIRST_MESSAGE_BYTES = 2**13
_PIECE_BYTES = 2**30  # before MPI 4, a message's length has 31 bits
# Tags 0 and 1 say that a block has failed. They take turns, for a rank may be in the next block already.
_FIRST_TAG, _TAGS = 2, 2**14

log = logging.getLogger("ranvier")


class _FailedElsewhereError(Exception):
    pass


class _LostError(TrainingError):
    """Contact is gone, so the ranks cannot agree on anything more."""


class _ExitedError(TrainingError):
    pass


@dataclass(eq=False)
class _Exchange:
    rounds: Rounds[Any]
    tag: int
    in_background: bool
    sends: list[tuple[int, MPI.Request]] = field(default_factory=list)  # each with the other rank
    receives: list[tuple[int, MPI.Request]] = field(default_factory=list)
    requests: list[MPI.Request] = field(default_factory=list)
    outcome: Exception | None = None  # a `StopIteration` holds the result


class MpiRanks(Ranks):
    def __init__(self) -> None:
        self._comm = MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._comm.rank, self._comm.size
        name, version = MPI.get_vendor()
        self.library = f"{name} {'.'.join(map(str, version))}"
        self.timeout_seconds = Cluster().timeout_seconds
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise InputError(
                'MPI was started without thread support; leave mpi4py.rc.thread_level as "multiple"'
            )
        self._lock, self._in_flight = threading.RLock(), threading.Event()
        self._exchanges: list[_Exchange] = []
        self._started = self._blocks = 0
        self._inside = self._is_lost = False
        self._abandoned: list[object] = []  # MPI may use an unfinished request's memory at any time
        if self.size > 1:
            threading.Thread(target=self._keep_moving, name="ranvier-mpi", daemon=True).start()
            self._usual_hook, sys.excepthook = sys.excepthook, self._on_uncaught
            atexit.register(self._on_exit)

    def start(self, rounds: Rounds[T], in_background: bool = False) -> Callable[[], T]:
        if self._is_lost:  # messages from before could be taken for new ones
            raise _LostError(f"{self._name()} has lost contact with the other ranks; restart the job")
        exchange = _Exchange(rounds, _FIRST_TAG + self._started % _TAGS, in_background)
        with self._lock:
            self._started += 1
            self._exchanges.append(exchange)
            self._advance()
        if in_background:
            self._in_flight.set()
        return lambda: cast(T, self._finish(exchange))

    def swap(self, outgoing: Mapping[int, T], sources: list[int]) -> dict[int, T]:
        return self.start(_swap_objects(outgoing, sources))()

    @contextmanager
    def together(self) -> Iterator[None]:
        if self._inside:
            yield
            return
        self._inside, self.timeout_seconds = True, Cluster().timeout_seconds
        log.addFilter(self._is_leader)
        try:
            with self._block():
                yield
        finally:
            log.removeFilter(self._is_leader)
            self._inside = False

    @contextmanager
    def attempt(self) -> Iterator[None]:
        self.gather(None)  # so that a failure before the block is not taken for one within it
        self._blocks += 1
        with self._block():
            yield

    @contextmanager
    def _block(self) -> Iterator[None]:
        try:
            yield
            self.gather(None)
        except BaseException as error:
            share(agreed := self._agree_on_error(error))
            if agreed is error:
                raise
            raise agreed from None
        finally:
            self._blocks += 1

    def _is_leader(self, record: logging.LogRecord) -> bool:
        return self.rank == 0

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if not is_shared(error):
            self._abort_at_exit()
        if not (is_shared(error) and self.rank):
            self._usual_hook(kind, error, trace)

    def _abort_at_exit(self) -> None:
        """Abort the job at exit. Otherwise this rank and the others would wait for each other forever."""
        atexit.unregister(self._on_exit)
        set_abort_status(1)

    def _on_exit(self) -> None:
        """Fail every block that the others still begin. Like MPI's own ending, it waits until they exit."""
        farewell = _ExitedError(f"{self._name()} has exited, but every rank must make the same calls")
        with self._lock:
            self.timeout_seconds = math.inf
            while not MPI.Is_finalized():
                if all(isinstance(each, _ExitedError) for each in self._last_words(farewell).values()):
                    break
                self._blocks += 1

    def _advance(self, in_background: bool = False) -> None:
        for exchange in list(self._exchanges):
            try:
                while MPI.Request.Testall(exchange.requests) and exchange.in_background >= in_background:
                    self._post(exchange, next(exchange.rounds))
            except Exception as outcome:
                # A traceback would make a cycle, which keeps the messages until the next collection.
                exchange.outcome = (
                    outcome.with_traceback(None) if isinstance(outcome, StopIteration) else outcome
                )
                self._exchanges.remove(exchange)

    def _post(self, exchange: _Exchange, round: Round) -> None:
        comm, tag = self._comm, exchange.tag
        exchange.receives = [(at, comm.Irecv(room, at, tag)) for at, room in _pieces(round.receives)]
        exchange.sends = [(to, comm.Isend(data, to, tag)) for to, data in _pieces(round.sends)]
        exchange.requests = [request for _, request in exchange.receives + exchange.sends]

    def _keep_moving(self) -> None:
        while self._in_flight.wait():
            time.sleep(_POLL_SECONDS)
            if self._lock.acquire(blocking=False):  # whoever holds it is doing the same
                self._advance(in_background=True)
                if not self._exchanges:
                    self._in_flight.clear()
                self._lock.release()

    def _finish(self, exchange: _Exchange) -> Any:
        with self._lock:
            for is_long in self._poll(lambda: _list_awaited(exchange)):
                has_failed = is_long and self._comm.Iprobe(tag=self._blocks % 2)
                self._advance()  # what was sent before a failure still counts
                if exchange.outcome is not None:
                    break
                if has_failed:
                    raise _FailedElsewhereError
        if isinstance(exchange.outcome, StopIteration):
            return exchange.outcome.value
        if isinstance(exchange.outcome, MPI.Exception):
            cause = str(exchange.outcome).strip().splitlines()[-1]
            raise _LostError(
                f"{self._name()} lost contact with the other ranks ({cause}). {_advise_resuming()}"
            )
        raise cast(Exception, exchange.outcome)

    def _poll(self, awaited: Callable[[], list[int]]) -> Iterator[bool]:
        """Yields whether the wait has become a long one, until the time is up."""
        limit = self.timeout_seconds + _LEADERS_HEAD_START_SECONDS * bool(self.rank)
        waited, napped, then = 0.0, 0.0, time.monotonic()
        while waited < limit:
            yield waited > _LONG_WAIT_SECONDS
            # MPI may move only a few kB in a call, so sleeping after each would throttle a large message.
            if naps := self.is_crowded and waited - napped > _NAP_SECONDS:
                time.sleep(_NAP_SECONDS)
            now = time.monotonic()
            waited, then = waited + min(now - then, 1), now  # the time that a job is suspended does not count
            napped = waited if naps else napped
        ranks = awaited()
        raise _LostError(
            f"{self._name()} has waited {self.timeout_seconds:g} s for rank{'s' * (len(ranks) > 1)} "
            f"{', '.join(map(str, ranks))}: a process or the link to it has stopped. If the process was only "
            f"busy, raise cluster.timeout_seconds. {_advise_resuming()}"
        )

    def _agree_on_error(self, error: BaseException) -> BaseException:
        """Tell the others of a failure, and give the error of the first rank that has one."""
        with self._lock:
            try:
                if self._is_lost or isinstance(error, _LostError):
                    raise error
                is_known = isinstance(error, _FailedElsewhereError) or is_shared(error)
                own = None if is_known else self._for_others(error)
                errors = self._last_words(own) | {self.rank: own and error}
            except BaseException:
                self._is_lost = True
                self._abandoned += self._exchanges
                self._abort_at_exit()
                raise
            finally:
                self._exchanges.clear()
        self._started = 0
        return next((each for _, each in sorted(errors.items()) if each), error)

    def _last_words(self, own: BaseException | None) -> dict[int, BaseException | None]:
        """Messages between two ranks keep their order, so none is left once each one's last has come."""
        tag, words, status = self._blocks % 2, pickle.dumps(own), MPI.Status()
        requests = [self._comm.Isend(words, rank, tag) for rank in self.others]
        for exchange in self._exchanges:
            for _, request in reversed(exchange.receives):  # or a piece could meet a later one's room
                if request:
                    request.Cancel()
            requests += exchange.requests
        found: dict[int, bytearray] = {}
        for _ in self._poll(lambda: sorted({*self.others} - {*found})):
            for rank in self.others:
                if rank not in found and self._comm.Iprobe(rank, status=status):
                    requests.append(self._comm.Irecv(room := bytearray(status.count), rank, status.tag))
                    if status.tag == tag:
                        found[rank] = room
            if MPI.Request.Testall(requests) and len(found) == len(self.others):
                break
        return {rank: pickle.loads(each) for rank, each in found.items()}

    def _for_others(self, error: BaseException) -> BaseException:
        place = f"{self._name()}: " * bool(self.rank)
        if isinstance(error, KeyboardInterrupt | SystemExit):
            return type(error)(*error.args)
        if isinstance(error, RanvierError | OSError | MemoryError):
            kind = InputError if isinstance(error, InputError) else TrainingError
            return kind(place + (str(error) or "out of memory"))
        return TrainingError(f"{self._name()} failed.\n{''.join(traceback.format_exception(error)).strip()}")

    def _name(self) -> str:
        return f"rank {self.rank} on {socket.gethostname()}"


def _advise_resuming() -> str:
    return f"Use {spell_option('resume', True)} to continue from the last checkpoint."


def reads_gpu_memory() -> bool:
    """Whether this MPI is CUDA-aware. Open MPI and MPICH have the same function to tell."""
    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return bool(query and query())


def memory_at(address: int, nbytes: int) -> MPI.buffer:
    return MPI.buffer.fromaddress(address, nbytes)


def _pieces(messages: Mapping[int, Any]) -> Iterator[tuple[int, MPI.buffer]]:
    for rank, message in messages.items():
        whole = MPI.buffer(message)
        for start in range(0, len(whole) or 1, _PIECE_BYTES):
            yield rank, whole[start : start + _PIECE_BYTES]


def _list_awaited(exchange: _Exchange) -> list[int]:
    return sorted({rank for rank, request in exchange.receives + exchange.sends if not request.Test()})


def _swap_objects(outgoing: Mapping[int, T], sources: list[int]) -> Rounds[dict[int, T]]:
    """An object's first message gives its length, and most need no second."""
    pickled = {id(each): each for each in outgoing.values()}
    framed = {key: _frame(pickle.dumps(each, pickle.HIGHEST_PROTOCOL)) for key, each in pickled.items()}
    sends = {rank: framed[id(each)] for rank, each in outgoing.items()}
    rooms = {rank: np.empty(_FIRST_MESSAGE_BYTES, np.uint8) for rank in sources}
    yield Round({rank: data[:_FIRST_MESSAGE_BYTES] for rank, data in sends.items()}, rooms)
    for rank, first in rooms.items():
        if (length := int.from_bytes(first[:8].data, "little")) > len(first):
            rooms[rank] = np.empty(length, np.uint8)
            rooms[rank][: len(first)] = first
    yield Round(_beyond_first(sends), _beyond_first(rooms))
    return {rank: pickle.loads(room[8:].data) for rank, room in rooms.items()}


def _frame(data: bytes) -> memoryview:
    return memoryview((8 + len(data)).to_bytes(8, "little") + data)


def _beyond_first(messages: Mapping[int, Any]) -> dict[int, Any]:
    cut = _FIRST_MESSAGE_BYTES
    return {rank: data[cut:] for rank, data in messages.items() if len(data) > cut}
