"""A small share of each campaign, or with RANVIER_THOROUGH=1 all of it, which takes half an hour."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiers import THOROUGH

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they fork, and cap memory as Linux does")


def campaign(name, count, **variables) -> int:
    """In a process of its own, since pytest's has threads and cannot safely fork."""
    command = [sys.executable, "-m", f"tests.campaigns.{name}", str(count)]
    root, environment = Path(__file__).parents[2], os.environ | variables
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stdout[-6000:]}\n{done.stderr[-3000:]}"
    return int(done.stdout.splitlines()[-1].split()[0])


def test_damaged_files_are_refused_or_harmless():
    count, checks = (100_000, {"NUMBA_BOUNDSCHECK": "1"}) if THOROUGH else (300, {})
    assert campaign("mutations", count, **checks) >= count


def test_killed_runs_resume_to_the_same_bytes():
    count = 200 if THOROUGH else 8
    assert campaign("kills", count) >= count
