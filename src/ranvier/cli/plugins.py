"""`--plugin`: the one place where the command runs a user's code."""

import runpy
import traceback
from pathlib import Path

from ranvier.errors import InputError


def run_plugins(paths: list[Path] | None) -> list[Path] | None:
    if paths:
        from ranvier.cluster.ranks import world

        with world().together():  # one machine may lack a file
            _run(paths)
    return paths


def _run(paths: list[Path]) -> None:
    for path in paths:
        if not path.is_file():
            raise InputError(f"--plugin {path}: no such file")
        try:
            runpy.run_path(str(path))
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
            raise InputError(
                f"--plugin {path}{''.join(lines[-1:])}: {type(error).__name__}: {error}"
            ) from None
