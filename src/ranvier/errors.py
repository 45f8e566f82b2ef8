"""The errors and warnings that users see, and helpers that write the advice in them."""

import json
import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

# Not a context variable, because the threads that read data raise errors too.
_on_command_line = False


class RanvierError(Exception):
    """The base of Ranvier's own errors."""


class InputError(RanvierError, ValueError):
    """Bad data, a bad recipe or bad usage. The message names the place and the cause."""


class TrainingError(RanvierError, RuntimeError):
    """A run that started and could not continue, such as one that diverged."""


def warn(message: str) -> None:
    logging.getLogger("ranvier").warning("warning: %s", message)


@contextmanager
def quietly() -> Iterator[None]:
    """Suppress log messages, during a trial of work that is repeated later."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    logging.getLogger("ranvier").addFilter(drop)
    try:
        yield
    finally:
        logging.getLogger("ranvier").removeFilter(drop)


def share(error: BaseException) -> None:
    """Mark an error that every MPI rank raises, so that only the first reports it."""
    vars(error)["on_every_rank"] = True


def is_shared(error: BaseException) -> bool:
    return "on_every_rank" in vars(error)


@contextmanager
def speaking_in_flags() -> Iterator[None]:
    """Within this block, advice names command-line flags. Elsewhere it names Python arguments."""
    global _on_command_line
    before, _on_command_line = _on_command_line, True
    try:
        yield
    finally:
        _on_command_line = before


def spell(command_line: str, python: str) -> str:
    """The wording for the command line or for Python, whichever the user is using."""
    return command_line if _on_command_line else python


def spell_option(name: str, value: object = None) -> str:
    """An argument by its Python name: `--resume` or `resume=True`, or without a value just its name."""
    flag = "--" + name.replace("_", "-")
    if value is None:
        return spell(flag, f"`{name}`")
    return spell(flag if value is True else f"{flag} {shlex.quote(str(value))}", f"{name}={value!r}")


def spell_setting(key: str, value: object) -> str:
    """A change to a recipe: `--set input.header=false` or `changes={'input.header': False}`."""
    return spell(f"--set {shlex.quote(f'{key}={_as_toml(value)}')}", f"changes={ {key: value}!r}")


def _as_toml(value: object, nested: bool = False) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_toml(k, True)} = {_as_toml(v, True)}" for k, v in value.items()) + "}"
    is_word = isinstance(value, str) and re.fullmatch(
        r"(?i)[.,]|(?!(none|true|false|inf|nan)$)[a-z][\w-]*", value
    )
    return str(value) if is_word and not nested else json.dumps(value, ensure_ascii=False)
