"""The program of every rank: `FOLDER MODULE[:NAME]...` runs a module's `CHECKS`, or the one named.

Each rank has its own working folder, as on machines that share no disk.
"""

import importlib
import os
import sys
import time
import traceback
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest

from ranvier.cluster.ranks import ALONE, world


@contextmanager
def alone():
    """`train` acts as it does without a launcher."""
    with mock.patch("ranvier.training.start.world", lambda: ALONE):
        yield


def selected(wanted):
    for module_name, _, name in (each.partition(":") for each in wanted):
        module = importlib.import_module(f"tests.cluster.{module_name}")
        block = nullcontext if hasattr(module, "EXPECTS_FAILURES") else world().together
        yield from ((each, module.CHECKS[each], block) for each in ([name] if name else module.CHECKS))


def main(folder, wanted):
    ranks, outcomes = world(), []
    for number, (name, check, block) in enumerate(selected(wanted)):
        (own := folder / str(number) / f"rank{ranks.rank}").mkdir(parents=True)
        os.chdir(own)
        started, failure = time.monotonic(), None
        try:
            with block():
                check()
        except (Exception, pytest.fail.Exception):
            failure = traceback.format_exc()
        outcomes.append(failure := next(filter(None, ranks.gather(failure)), None))
        if not ranks.rank:
            print(f"{name}: {failure or 'ok'} ({time.monotonic() - started:.1f} s)", flush=True)
    return any(outcomes)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute(), sys.argv[2:]))
