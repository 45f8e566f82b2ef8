"""UCI engines as child processes, and the threads on which they play many games at once.

A search of a few hundred nodes takes under a millisecond, so an engine's lines are read with blocking calls,
and only the last score is parsed.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import psutil

from ranvier.errors import InputError
from ranvier.recipe.section import suggest_word

Result = TypeVar("Result")

MATE_SCORE = 32000

_LONGEST_LINE = 2**16
_TICK_SECONDS = 0.1
_TASKS_AHEAD = 32  # for each thread, so that one long game leaves no core idle
_SCORE = re.compile(rb"\sscore\s+(cp|mate)\s+([-+]?\d{1,18})\b")
_LATER_VARIATION = re.compile(rb"multipv\s+(?!1\b)")
_OPTION = re.compile(r"option\s+name\s+(.*?)\s+type\s+(\w+)(.*)")
_RANGE = re.compile(r"\smin\s+(-?\d+)\s+max\s+(-?\d+)")


class EngineError(InputError):
    """An engine crashed, hung, or broke the rules."""


@dataclass(frozen=True)
class Player:
    name: str  # for messages
    program: str
    options: Mapping[str, str]
    limit: str  # what follows `go`
    timeout: float  # seconds for an answer

    def __post_init__(self) -> None:
        self.find_program()

    def find_program(self) -> str:
        """Windows starts a program only by its whole name, such as `engine.bat` for `engine`."""
        if (path := shutil.which(self.program) or shutil.which(f"{self.program}.exe")) is None:
            remedy = f"; write ./{self.program}" if shutil.which(f"./{self.program}") else ""
            raise InputError(f"{self.name}: there is no such program, or it is not executable{remedy}")
        return path


class Engine:
    """One thread talks to it, and another calls `tick` and `kill`."""

    def __init__(self, player: Player) -> None:
        self.player, self._chess960 = player, False
        self._options: dict[str, re.Match[str]] | None = None
        self._remarks: deque[bytes] = deque(maxlen=5)
        self._waited: float | None = None
        self._failure: EngineError | None = None
        self._killed = threading.Lock()
        try:
            # In a session or a group of its own, an engine does not get the terminal's Ctrl-C.
            self._process = subprocess.Popen(
                [player.find_program()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            raise EngineError(f"{player.name}: it cannot be started: {error.strerror}") from None
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout

    def begin_game(self, chess960: bool) -> None:
        """The engine forgets its earlier games."""
        commands = self._configure() if self._options is None else ""
        if chess960 != self._chess960:
            commands += self._spell_option("UCI_Chess960", str(chess960))
            self._chess960 = chess960
        for _ in self._ask(f"{commands}ucinewgame\nisready\n", b"readyok", "before a game"):
            pass

    def search(self, position: str) -> tuple[str, int | None]:
        """The best move, and the mover's last exact score. An engine may play a forced move without any."""
        line = scored = b""
        commands = f"position {position}\ngo {self.player.limit}\n"
        for line in self._ask(commands, b"bestmove", f"at: position {position}"):
            if b"score" in line and b"bound" not in line and not _LATER_VARIATION.search(line):
                scored = line
        move = b"".join(line.split()[1:2]).decode(errors="replace")
        if not (found := _SCORE.search(scored)):
            return move, None
        value = int(found[2])
        if found[1] == b"mate":
            return move, (MATE_SCORE if value > 0 else -MATE_SCORE) - max(-1000, min(value, 1000))
        return move, max(-MATE_SCORE, min(value, MATE_SCORE))

    def fail(self, cause: str) -> EngineError:
        """Only the first cause is kept, since later failures follow from it."""
        self._failure = self._failure or EngineError(f"{self.player.name}: {cause}")
        return self._failure

    def tick(self) -> None:
        """Ticks are counted in place of a clock's time, so that a suspended command sees no hang."""
        if (waited := self._waited) is not None:
            self._waited = waited + _TICK_SECONDS
            if waited >= self.player.timeout:
                self.kill()

    def kill(self) -> None:
        """Kill the process and its children, because the program may be a script that starts the engine."""
        if self._killed.acquire(blocking=False):  # only once, for its number may later be another's
            with suppress(OSError):
                if sys.platform == "win32":
                    _kill_children(self._process.pid)
                    self._process.kill()
                else:
                    os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        with suppress(OSError), self._process:  # which closes the pipes, and waits
            self.kill()

    def _configure(self) -> str:
        lines = (line.decode(errors="replace") for line in self._ask("uci\n", b"uciok", "after `uci`"))
        self._options = {each[1].lower(): each for each in map(_OPTION.match, lines) if each}
        return "".join(self._spell_option(name, value) for name, value in self.player.options.items())

    def _spell_option(self, name: str, value: str) -> str:
        """Check an option.

        Engines silently ignore a wrong name or value, and would play with their defaults.
        """
        options = self._options or {}
        if not (option := options.get(name.lower())):
            hint = f"; {suggest_word(name, [each[1] for each in options.values()])}" if options else ""
            raise self.fail(f"it has no option {name}{hint}")
        name, kind, rest = option.groups()
        if kind == "check" and (value := value.lower()) not in ("true", "false"):
            raise self.fail(f"its option {name} must be true or false, not {value!r}")
        if kind == "spin" and (limits := _RANGE.search(rest)):
            low, high = map(int, limits.groups())
            if not (re.fullmatch(r"-?\d{1,20}", value) and low <= int(value) <= high):
                raise self.fail(
                    f"its option {name} must be a whole number from {low} to {high}, not {value!r}"
                )
        return f"setoption name {name}{'' if kind == 'button' else f' value {value}'}\n"

    def _ask(self, commands: str, last: bytes, when: str) -> Iterator[bytes]:
        """The lines of the answer, up to the one that begins with `last`."""
        if self._failure:
            raise self._failure
        self._waited = 0
        with suppress(OSError):  # an engine that has ended may have said why
            self._input.write(os.fsencode(commands))
            self._input.flush()
        while line := self._output.readline(_LONGEST_LINE):
            if line.startswith(b"info string"):
                self._remarks.append(line)
                continue
            yield line
            if line.lstrip().startswith(last):
                self._waited = None
                return
        if self._waited >= self.player.timeout:
            raise self.fail(
                f"it hangs, or needs a longer --timeout: it sent no `{last.decode()}` within "
                f"{self.player.timeout:g} seconds {when}"
            )
        self.kill()
        status = self._process.wait()
        remarks = "".join(f"\n  {line.decode(errors='replace').strip()[:200]}" for line in self._remarks)
        how = f"with status {status}" if status >= 0 else f"by the signal {signal.strsignal(-status)!r}"
        said = f"\nIts last output was:{remarks}" if remarks else ""
        raise self.fail(f"it crashed {how} {when}{said}")


def _kill_children(pid: int) -> None:
    """The process is left suspended, or a script could start the engine after its children are listed."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        process.suspend()
        for child in process.children(recursive=True):
            with suppress(psutil.Error):
                child.kill()


def play_in_order(
    players: Sequence[Player],
    play: Callable[[Sequence[Engine], int], Result],
    numbers: Iterable[int],
    threads: int,
    is_stopped: Callable[[], bool],
) -> Generator[Result, None, None]:
    """`play(engines, number)` for each number, on threads that each have an engine for every player.

    Results and errors come in order, whatever the timing. They end early, even within a search, once
    `is_stopped`. No engine outlives the generator.
    """
    started: list[Engine] = []
    own, starting, ended = threading.local(), threading.Lock(), threading.Event()

    def start(player: Player) -> Engine:
        with starting:
            if ended.is_set():
                raise EngineError("the games have ended")
            started.append(Engine(player))
            return started[-1]

    def run(number: int) -> Result:
        if not hasattr(own, "engines"):
            own.engines = [start(player) for player in players]
        return play(own.engines, number)

    pool = ThreadPoolExecutor(threads, "ranvier-play")
    try:
        tasks = (pool.submit(run, number) for number in numbers)
        pending = deque(islice(tasks, _TASKS_AHEAD * threads))
        while pending and not is_stopped():
            if wait([pending[0]], _TICK_SECONDS).done:
                pending.extend(islice(tasks, 1))
                yield pending.popleft().result()
            else:
                for engine in started:
                    engine.tick()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        with starting:
            ended.set()
        for engine in started:
            engine.kill()
        pool.shutdown()
        for engine in started:
            engine.close()
