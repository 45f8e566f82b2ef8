"""The manual's examples run as pasted, a page at a time.

Blocks of `sh` and `python` are run. Those of `console` and `bash` need a GPU, a cluster or another project's
files, so only their commands' words are checked.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from ranvier.recipe import builtin, registry, text
from tests.cli.conftest import command  # noqa: F401
from tests.surface.listing import commands
from tests.tiers import THOROUGH

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
# These install, or have tests and a page of their own.
LEFT_OUT = ("pip install", "python -m benchmarks")


def blocks(page, *languages):
    content = PAGES[page].read_text(encoding="utf-8").replace("\\\n", "")
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```", content, re.DOTALL | re.MULTILINE)


def pages_with(*languages):
    return [page for page in sorted(PAGES) if blocks(page, *languages)]


def in_bash(line):
    result = subprocess.run(["bash", "-eo", "pipefail", "-c", line], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def in_this_process(line, run):
    """Which saves a second or two a command. The shell still expands the words."""
    words, _, file = line.removeprefix("ranvier ").partition(" > ")
    if "fashion-mnist.toml" in words and not THOROUGH:
        words += " --epochs 1"
    result = run(*in_bash(f"printf '%s\\n' {words}").splitlines())
    assert result.status == 0, result.stderr
    if file:
        Path(file).write_text(result.stdout, encoding="utf-8")
    return result.stdout


# What some pages' examples must come to, given their variables and the last command's output.
OUTCOMES = {
    "chess": lambda names, output: int(output) < 0,  # for the side that is a rook down
    "onnx": lambda names, output: names["prices"][0] == pytest.approx(400, rel=0.1),
    "scikit-learn": lambda names, output: names["mlp"].best_validation_score_ > 0.95,
}


@pytest.mark.skipif(not (shutil.which("bash") and shutil.which("cc")), reason="needs bash and a C compiler")
@pytest.mark.parametrize("page", pages_with("sh", "python"))
def test_examples_run(page, command, monkeypatch):  # noqa: F811
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    # What a page registers must not replace what other tests in this process know by the same name.
    monkeypatch.setattr(registry, "_REGISTERED", dict(registry._REGISTERED))
    for folder in ("demo", "examples"):
        shutil.copytree(ROOT / folder, folder)
    names, output, missing = {}, "", []
    for language, code in blocks(page, "sh", "python"):
        if language == "python":
            exec(code, names)
        elif absent := [path for path in re.findall(r"/usr/\S+", code) if not Path(path).exists()]:
            missing += absent
        else:
            for line in (line for line in code.splitlines() if not line.startswith(LEFT_OUT)):
                is_quick = line.startswith("ranvier ") and page != "README"
                output = in_this_process(line, command) if is_quick else in_bash(line)
    assert page not in OUTCOMES or OUTCOMES[page](names, output)
    if missing:
        pytest.skip(f"one example needs {missing[0]}")


@pytest.mark.parametrize("page", pages_with("console", "bash"))
def test_examples_for_other_machines_use_real_words(page):
    options = {name: {word for each in known.params for word in each.opts} for name, known in commands()}
    for _, code in blocks(page, "console", "bash"):
        for name, rest in re.findall(r"\b(ranvier (?:data )?\w+)(.*)", code):
            words = shlex.split(rest, comments=True)
            assert {word for word in words if word.startswith("--")} <= options[name]
            pairs = list(pairwise(words))
            changes = dict(text.parse_assignment(value) for flag, value in pairs if flag == "--set")
            recipe = dict(pairs).get("--recipe")
            text.apply_changes(builtin.find(recipe if recipe in builtin.names() else "chess768"), changes)


@pytest.mark.parametrize("page", pages_with("toml"))
def test_recipes_or_their_parts_are_valid(page, tmp_path):
    for _, code in blocks(page, "toml"):
        (tmp_path / "part.toml").write_text(code, encoding="utf-8")
        text.apply_changes(builtin.find("chess768"), text.read_table(tmp_path / "part.toml"))


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
