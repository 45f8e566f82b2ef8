"""What only a real process shows: kills, signals, pipes, terminals and imports."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest

import ranvier

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")


@contextmanager
def running(*arguments, program=("-m", "ranvier"), stderr=subprocess.PIPE):
    command = [sys.executable, *program, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_epoch(process) -> bool:
    """A slow first epoch also prints lines with the share that is done."""
    return any(line.startswith("epoch") and "%" not in line for line in process.stderr)


def training(positions, out, name, **streams):
    """A run that neither ends nor saves by itself. It starts with the signal's default handler."""
    script = f"import signal, ranvier.cli; signal.signal(signal.{name}, signal.SIG_DFL); ranvier.cli.main()"
    never = ["--epochs", 10**9, "--set", f"checkpoints.every_epochs={10**9}"]
    return running("train", positions, *never, "--out", out, program=("-c", script), **streams)


def assert_saved(out):
    (checkpoint,) = (out / "checkpoints").iterdir()
    assert ranvier.load(checkpoint).history


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_saves_and_stops(tmp_path, positions, name, status):
    with training(positions, tmp_path, name) as process:
        assert wait_for_epoch(process)
        process.send_signal(signal.Signals[name])
        assert "--resume to continue" in process.stderr.read()
        assert process.wait() == status
    assert_saved(tmp_path)


def test_a_terminal_that_closes_saves_the_run(tmp_path, positions, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    with training(positions, tmp_path, "SIGHUP", stderr=terminal) as process:
        os.close(terminal)
        with os.fdopen(screen, "rb") as lines:
            assert any(b"epoch 3/" in line for line in lines)
        process.send_signal(signal.SIGHUP)
        assert process.wait() == 129
    assert_saved(tmp_path)


def test_nohup_is_obeyed():
    script = """
import signal
from ranvier.cli.signals import exit_on_signals
signal.signal(signal.SIGHUP, signal.SIG_IGN)
exit_on_signals()
signal.raise_signal(signal.SIGHUP)
"""
    with running(program=("-c", script)) as process:
        assert process.wait() == 0


def test_a_signal_ends_a_native_call_that_does_not_return():
    script = """
import hashlib
from ranvier.cli.signals import exit_on_signals
exit_on_signals()
print(flush=True)
hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
"""
    with running(program=("-c", script)) as process:
        process.stdout.readline()
        time.sleep(0.2)
        process.terminate()
        assert process.wait(timeout=60) == 143


@pytest.mark.parametrize("reaction", ["raise", "raise ImportError"])
def test_ctrl_c_is_quiet_while_the_first_library_loads(reaction):
    script = f"""
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt(event, arguments):
    if event == "import" and arguments[0] in ("numpy", "msgspec", "typer"):
        try:
            signal.raise_signal(signal.SIGINT)
        except BaseException:
            {reaction}
sys.addaudithook(interrupt)
runpy.run_module("ranvier", run_name="__main__")
"""
    with running("recipes", program=("-c", script)) as process:
        assert (*process.communicate(timeout=60), process.returncode) == ("", "", 130)


def test_a_slow_save_is_waited_for():
    script = """
import signal, time
from ranvier.cli import commands
from ranvier.cli import signals
from ranvier.training.signals import deferring_stop_signals
signals._GRACE_SECONDS = 0
signals.exit_on_signals()
commands._WaitForSaving().on_progress(None)
with deferring_stop_signals():
    signal.raise_signal(signal.SIGTERM)
    time.sleep(0.2)
    print("saved")
"""
    with running(program=("-c", script)) as process:
        assert (*process.communicate(timeout=60), process.returncode) == ("saved\n", "", 143)


def test_a_closed_pipe_ends_predict_quietly(tmp_path, positions):
    ranvier.train("chess768", positions, changes={"epochs": 1}, out=tmp_path)
    with running("predict", tmp_path, *[positions] * 20) as process:
        assert process.stdout.readline() == "prediction\n"
        process.stdout.close()
        assert "Error" not in process.stderr.read()
        assert process.wait() == 0


def test_a_terminal_gets_a_live_bar(tmp_path, positions, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    with running("train", positions, "--epochs", 2, "--out", tmp_path, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as file:  # Linux ends it with an error
            while piece := file.read(4096):
                shown += piece
        assert process.wait() == 0
    assert b"epoch 2/2" in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l"), "the cursor is shown again"


def test_help_loads_no_heavy_library():
    with running("train", "--help", program=("-X", "importtime", "-m", "ranvier")) as process:
        usage, imports = process.communicate()
    assert "--resume" in usage
    assert not {line.split()[-1] for line in imports.splitlines()} & {"numpy", "numba", "scipy", "h5py"}
