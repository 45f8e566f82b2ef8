import logging
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from ranvier.cli import dispatch
from tests.platforms import UNDER_WINE, posix_only


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, which saves a second a call, within an empty folder."""
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("ranvier")

    def run(*arguments) -> Result:
        monkeypatch.setattr(sys, "argv", ["ranvier", *map(str, arguments)])
        monkeypatch.setattr(logger, "handlers", [])
        with pytest.raises(SystemExit) as exited:
            dispatch.run()
        return Result(exited.value.code, *capsys.readouterr())

    yield run
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """A script that starts `mock_engine.py`. No process of it may be left when the test ends."""
    script, started = tmp_path / ("engine.bat" if os.name == "nt" else "engine"), tmp_path / "alive"
    started.mkdir()
    line = f'"{sys.executable}" "{Path(__file__).with_name("mock_engine.py")}" "{started}"\n'
    script.write_text(("@" if os.name == "nt" else "#!/bin/sh\n") + line)
    script.chmod(0o755)
    monkeypatch.setenv("COMMAND_PROCESS", str(os.getpid()))
    stops = signal.SIGINT, signal.SIGTERM
    usual = {each: signal.signal(each, lambda number, _: sys.exit(128 + number)) for each in stops}
    yield script
    for number, handler in usual.items():
        signal.signal(number, handler)
    for _ in range(500):
        if not any(_is_running(int(each.name)) for each in started.iterdir()):
            return
        time.sleep(0.01)
    pytest.fail("an engine was left running")


def _is_running(process):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def stockfish():
    if UNDER_WINE:
        pytest.skip("Wine cannot talk to the host's Stockfish")
    return (
        shutil.which("stockfish")
        or shutil.which("/usr/games/stockfish")
        or pytest.skip("install Debian's stockfish")
    )


def with_signal(*values):
    """The parameters of a test in which the mock engine sends a signal to the command."""
    return pytest.param(*values, marks=posix_only("on Windows, a signal from another process kills at once"))
