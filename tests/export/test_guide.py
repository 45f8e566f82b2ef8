"""The guide's commands run as pasted."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not (shutil.which("bash") and shutil.which("cc")), reason="needs bash and a C compiler")
def test_the_guide_ends_with_a_score_against_the_side_that_is_a_rook_down(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for folder in ("demo", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    guide = (ROOT / "docs/chess.md").read_text(encoding="utf-8")
    script = "".join(re.findall(r"^```sh\n(.*?)^```", guide, re.DOTALL | re.MULTILINE))
    result = subprocess.run(["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < 0
