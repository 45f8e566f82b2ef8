"""What the commands that run engines share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ranvier.cli import signals
from ranvier.errors import InputError
from ranvier.training.signals import deferring_stop_signals

if TYPE_CHECKING:
    from ranvier.chess.openings import Book
    from ranvier.chess.uci import Player

_LEAST_TIMEOUT, _SLOWEST_NODES_A_SECOND, _TIMEOUT_AT_A_DEPTH = 20, 10_000, 600
_MOST_BOOK_BYTES = 2**30

BookPath = Annotated[Path | None, Option(metavar="FILE", help="Openings, as lines of FEN or EPD, or as PGN.")]
GamesAtOnce = Annotated[
    int | None, Option(metavar="N", min=1, max=1024, help="Games to play at once. Default: one per core.")
]
Timeout = Annotated[
    float | None,
    Option(
        metavar="SECONDS",
        min=0.1,
        help="How long an engine may take to answer. Default: depends on the search limit.",
    ),
]


def require_python_chess(command: str) -> None:
    if find_spec("chess") is None:
        raise InputError(f"`{command}` needs python-chess; run `pip install chess`")


def make_player(
    name: str,
    program: str,
    options: list[str] | None,
    timeout: float | None,
    nodes: int | None,
    depth: int | None = None,
) -> "Player":
    from ranvier.chess.uci import Player

    if malformed := [each for each in options or [] if "=" not in each or not each.isprintable()]:
        raise InputError(f"{name}: expected an option as NAME=VALUE, such as Hash=16, not {malformed[0]!r}")
    settings = {key.strip(): value.strip() for key, value in (each.split("=", 1) for each in options or [])}
    if "uci_chess960" in map(str.lower, settings):  # it changes how castling is written
        raise InputError(
            f"{name}: leave out the option UCI_Chess960, which is set automatically for Chess960 games"
        )
    limit = " ".join(f"{word} {value}" for word, value in {"depth": depth, "nodes": nodes}.items() if value)
    usual = _LEAST_TIMEOUT + nodes // _SLOWEST_NODES_A_SECOND if nodes else _TIMEOUT_AT_A_DEPTH
    return Player(name, program, settings, limit, timeout or usual)


def read_book(path: Path | None) -> "Book | None":
    from ranvier.chess.openings import Book
    from ranvier.data.stored import DataFile
    from ranvier.readers.text import open_bytes

    if path is None:
        return None
    with open_bytes(DataFile(path)) as stream:
        content = b"".join(_read_pieces(path, stream.read))
    return Book(str(path), content)


def _read_pieces(path: Path, read: Callable[[int], bytes]) -> Iterator[bytes]:
    size = 0
    while piece := read(2**22):
        if (size := size + len(piece)) > _MOST_BOOK_BYTES:
            raise InputError(f"{path}: a book can have at most 1 GiB of text; give a part of it")
        yield piece


@contextmanager
def stopping_in_good_order() -> Iterator[Callable[[], bool]]:
    """Yield a test for a stop signal. The signal is delayed until the block has ended the engines."""
    with deferring_stop_signals() as is_stopped:
        signals.has_work_to_save.set()
        yield is_stopped
