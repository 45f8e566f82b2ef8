"""Kills the command at random moments, and resumes it: `python -m tests.campaigns.kills COUNT`.

Each run, of another data format and optimiser, must end with the bytes of an undisturbed one.
"""

import itertools
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from ranvier.cli import dispatch  # noqa: F401 (so that no child spends its time on imports)
from ranvier.cli import main as command
from ranvier.recipe import text
from tests.campaigns.problems import Problem, problems

ROWS, EPOCHS, KILLS_A_RUN = 300, 6, 4
_FALLING = {"type": "cosine", "start": 0.01, "warmup_steps": 5}
OPTIMIZERS = [
    {"type": "adam", "learning_rate": _FALLING, "weight_decay": 0.1},
    {"type": "sgd", "learning_rate": {"type": "plateau", "start": 0.01}, "momentum": 0.8},
    {"type": "rmsprop", "averaging": 0.3},
    {"type": "adam", "rectify": True, "lookahead": 0.5, "lookahead_every": 5},
    {"type": "natural", "learning_rate": 0.01, "input_rank": 3, "delta_rank": 2, "refresh_every": 7},
    {"type": "sign-confidence", "learning_rate": 0.001},
]


def started(arguments: list, log: Path) -> int:
    """The command's process. It is forked, which saves a second of imports."""
    if not (child := os.fork()):
        status = 1
        try:
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
            sys.argv = ["ranvier", *map(str, arguments)]
            command()
        except SystemExit as exit:
            status = exit.code or 0
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(status)
    return child


def ended(child: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def stepping(arguments: list, log: Path, out: Path) -> int:
    """Setting up takes longer than these runs do, so wait for the records that the first steps begin."""
    (records := out / "recipe.toml").unlink(missing_ok=True)
    child = started(arguments, log)
    while not (records.exists() or os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
        time.sleep(0.002)
    return child


def results(out: Path) -> dict:
    """All that does not hold a time."""
    history = [json.loads(line) for line in (out / "history.jsonl").read_text().splitlines()]
    paths = [out / "model.safetensors", out / "recipe.toml", *out.glob("models/*"), *out.rglob("*.partial")]
    files = {str(path.relative_to(out)): path.read_bytes() for path in paths}
    return files | {"history": [(each["samples"], each["loss"], each["valid_loss"]) for each in history]}


def moment(out: Path) -> str:
    if any(out.rglob("*.partial")):
        return "within a write"
    return "after a checkpoint" if any(out.glob("checkpoints/*")) else "before any checkpoint"


def kill_and_resume(problem: Problem, optimizer: dict, folder: Path, chance: random.Random) -> Counter:
    # A checkpoint after every burst, so that many kills fall within the writing of one.
    saving = {"every_minutes": 1e-9, "every_epochs": 2, "keep_models": True}
    changes = {"optimizer": optimizer, "epochs": EPOCHS, "valid_fraction": 0.2, "checkpoints": saving}
    changes |= chance.choice([{}, {"samples_per_epoch": 250}]) | chance.choice([{}, {"patience": EPOCHS}])
    changes |= chance.choice([{}, {"shuffle_buffer_mb": 1 / 512}])
    recipe = text.apply_changes(problem.recipe, changes)
    problem.train(recipe, changes={"epochs": 1})  # which leaves its kernels loaded
    (folder / "recipe.toml").write_text(text.to_toml(recipe))
    train = ["train", problem.data, "--recipe", folder / "recipe.toml", "--resume"]
    train += ["--target", problem.target] if problem.target else []
    log, out, moments = folder / "log", folder / "killed", Counter()
    child = stepping([*train, "--out", folder / "whole", "--threads", 1], log, folder / "whole")
    began = time.monotonic()
    assert ended(child) == 0, log.read_text()
    seconds = min(time.monotonic() - began, 1)  # which a busy machine must not stretch
    for _ in range(KILLS_A_RUN):
        arguments, is_early = [*train, "--out", out, "--threads", chance.randint(1, 3)], chance.random() < 0.1
        child = started(arguments, log) if is_early else stepping(arguments, log, out)
        time.sleep(chance.uniform(0, 0.3 if is_early else 0.4 * seconds))
        os.kill(child, signal.SIGKILL)
        status = ended(child)
        assert status in (0, -signal.SIGKILL) and "the one before" not in log.read_text(), log.read_text()
        if not status:
            break
        moments[moment(out)] += 1
    assert ended(started([*train, "--out", out], log)) == 0, log.read_text()
    found, expected = results(out), results(folder / "whole")
    differing = [name for name in found | expected if found.get(name) != expected.get(name)]
    assert not differing, f"the resumed run differs in {differing}, with {changes}"
    return moments


def main(folder: Path, count: int) -> None:
    tempfile.tempdir = str(folder)  # a killed run cannot clear up
    known, chance, moments = list(problems(folder, ROWS).items()), random.Random(0), Counter()
    chance.shuffle(known)
    for number in itertools.count():
        name, problem = known[number % len(known)]
        optimizer = OPTIMIZERS[(number % len(known) + number // len(known)) % len(OPTIMIZERS)]
        print(name, optimizer["type"], flush=True)
        (place := folder / f"run {number}").mkdir()
        moments += kill_and_resume(problem, optimizer, place, chance)
        if moments.total() >= count:
            print(f"{moments.total()} kills in {number + 1} runs:", dict(moments))
            return


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]))
