"""The manual's examples run as pasted, and it lists every option."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from ranvier.cli.commands import app

ROOT = Path(__file__).parents[2]
# These install, or need a data set of the system's.
LEFT_OUT = ("pip ", "apt", "cd /", "python -m benchmarks")


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    "page",
    [
        "README",
        "docs/chess-data",
        "docs/cluster",
        "docs/commands",
        "docs/data",
        "docs/python",
        "docs/runs",
        "docs/tables",
        "docs/word-vectors",
    ],
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    shutil.copytree(ROOT / "demo", "demo")
    text, names = (ROOT / f"{page}.md").read_text(encoding="utf-8"), {}
    examples = re.findall(r"^```(sh|python)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert examples
    for language, code in examples:
        if language == "python":
            exec(code, names)
        elif not code.startswith(LEFT_OUT):
            result = subprocess.run(["bash", "-ec", code], capture_output=True, text=True)
            assert result.returncode == 0, result.stderr


def test_options():
    top = typer.main.get_command(app)
    commands = [top, *top.commands.values(), *top.commands["data"].commands.values()]
    words = {word for command in commands for parameter in command.params for word in parameter.opts}
    documented = re.findall(r"(?<=[ `])--[a-z-]+", (ROOT / "docs/commands.md").read_text(encoding="utf-8"))
    assert set(documented) == {word for word in words if word.startswith("--")}
