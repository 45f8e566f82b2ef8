"""`ranvier data`: looking at, converting, making and relabelling data. Commands import late, for `--help`."""

import json
import logging
import math
from collections.abc import Iterable, Iterator, Sized
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer
from typer import Argument, Option

import ranvier
from ranvier.cli import display, engine_options
from ranvier.cli.commands import (
    AsJson,
    DataPaths,
    Device,
    Plugins,
    Reading,
    SampleWeight,
    Seed,
    Target,
    Threads,
)
from ranvier.cli.engine_options import BookPath, GamesAtOnce, Timeout
from ranvier.cli.inputs import is_model_file
from ranvier.errors import InputError, warn
from ranvier.system.files import writable
from ranvier.system.resources import available_cores

if TYPE_CHECKING:
    from ranvier.recipe import Filter

Piece = TypeVar("Piece", bound=Sized)

app = typer.Typer(help="Inspect, convert and generate data.", no_args_is_help=True)
log = logging.getLogger("ranvier")

_DEFAULT_NODES = 5000
_VALID_FRACTION = 0.05

NewFile = Annotated[Path, Argument(metavar="FILE", help="The file to write.")]
Filtering = Annotated[bool, Option("--filter", help="Drop positions with the default filter of each format.")]
Rules = Annotated[
    list[str] | None,
    Option("--set", metavar="filter.KEY=VALUE", help="Add or change a filter rule; may be repeated."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace FILE if it exists.")]


@app.command()
def info(
    data: DataPaths,
    as_json: AsJson = False,
    assignments: Reading = None,
) -> None:
    """Print the format, the number of samples, and statistics."""
    from ranvier.chess.statistics import position_statistics
    from ranvier.cli.table_options import parse_reading
    from ranvier.data import read_in_order
    from ranvier.data.statistics import matrix_statistics
    from ranvier.data.stored import DataFile
    from ranvier.readers.datasets import holds_a_table, open_dataset, read_table
    from ranvier.readers.formats import find_format

    if assignments or holds_a_table(data):
        from ranvier.preprocessing.columns.summary import format_facts, list_facts

        settings = parse_reading(ranvier.TableInput(), assignments)
        facts = list_facts(read_table(data, settings), settings)
        display.output(
            json.dumps(facts) + "\n" if as_json else _table(facts | {"columns": format_facts(facts)})
        )
        return
    dataset = open_dataset(data)
    formats = filter(None, map(find_format, map(DataFile, data)))
    facts = {"format": ", ".join(dict.fromkeys(each.name for each in formats))}
    pieces = _report_progress(read_in_order(dataset), dataset.rows)
    is_chess = dataset.layout.kind == "records"
    facts |= position_statistics(pieces) if is_chess else matrix_statistics(dataset.layout, pieces)
    display.output(json.dumps(facts) + "\n" if as_json else _table(facts))


@app.command()
def convert(
    data: DataPaths,
    file: NewFile,
    to: Annotated[str, Option(metavar="bullet|marlin|ethereal|text|hdf5", help="The format to write.")],
    target: Target = None,
    sample_weight: SampleWeight = None,
    filtering: Filtering = False,
    assignments: Rules = None,
    shuffle: Annotated[bool, Option("--shuffle", help="Shuffle all positions, on disk.")] = False,
    interleave: Annotated[
        bool, Option("--interleave", help="Interleave the files, keeping the order within each file.")
    ] = False,
    valid_file: Annotated[
        Path | None,
        Option(metavar="FILE", help="Hold out whole games for validation, and write them to this file."),
    ] = None,
    valid_fraction: Annotated[
        float | None,
        Option(metavar="FRACTION", help=f"The fraction to hold out. Default: {_VALID_FRACTION}."),
    ] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Convert, filter or mix chess positions, or write numeric data as HDF5."""
    if valid_fraction is not None and not (valid_file and 0 < valid_fraction < 1):
        raise InputError("--valid-fraction must be above 0 and below 1, and needs --valid-file")
    if to == "hdf5":
        from ranvier.readers.datasets import holds_a_table, open_dataset
        from ranvier.readers.hdf5_writer import write_hdf5

        if filtering or assignments or interleave or valid_file:
            raise InputError(
                "--filter, --set, --interleave and --valid-file are for chess positions, not for --to hdf5"
            )
        if holds_a_table(data):
            raise InputError(
                f"{data[0]} is a table, which cannot be converted because each model fits its own "
                "preprocessing; train on the table directly"
            )
        place = writable(file, overwrite=overwrite)
        dataset = open_dataset(data, target, sample_weight)
        write_hdf5(place, dataset, seed if shuffle else None, _report_progress)
        log.info("%s", f"Wrote {dataset.rows:,} samples to {file}.")
        return
    if target or sample_weight:
        raise InputError("--target and --sample-weight are for --to hdf5; a position holds its own targets")
    from ranvier.chess import conversion
    from ranvier.chess.formats.writer import Writer
    from ranvier.readers.datasets import open_inputs

    writer, rules = Writer(file, to, overwrite=overwrite), _parse_rules(filtering, assignments)
    if valid_file and valid_file.resolve() in map(Path.resolve, [file, *data]):
        raise InputError(f"--valid-file {valid_file} is also the output or an input; name another file")
    fraction = valid_fraction or _VALID_FRACTION
    valid = (Writer(valid_file, to, overwrite=overwrite), fraction) if valid_file else None
    read = conversion.convert(
        list(map(open_inputs, data)),
        writer,
        rules,
        shuffle=shuffle,
        interleave=interleave,
        seed=seed,
        watch=_report_progress,
        valid=valid,
    )
    for each in [writer, valid[0]] if valid else [writer]:
        share = f", {each.count / read:.1%} of {read:,}," if each.count != read else ""
        log.info("%s", f"Wrote {each.count:,} positions{share} to {each.path}.")


@app.command()
def relabel(
    data: DataPaths,
    file: NewFile,
    model: Annotated[
        Path, Option("--model", metavar="MODEL", help="The teacher model, which scores the positions.")
    ],
    to: Annotated[str, Option(metavar="bullet|marlin|ethereal|text", help="The format to write.")] = "bullet",
    neighbours: Annotated[
        int, Option(metavar="N", min=0, max=10**9, help="Add N nearby positions for each position.")
    ] = 0,
    plies: Annotated[
        int, Option(metavar="N", min=1, max=100, help="Make each neighbour with 1 to N random plies.")
    ] = 8,
    factor: Annotated[
        float, Option(metavar="X", help="Multiply the scores by X, to change their units.")
    ] = 1,
    filtering: Filtering = False,
    assignments: Rules = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    threads: Threads = None,
    device: Device = "cpu",
    plugins: Plugins = None,
) -> None:
    """Score chess positions, and optionally their neighbours, with a model, and write them to a file."""
    from ranvier.chess.formats.position_file import PositionFile
    from ranvier.chess.formats.writer import Writer
    from ranvier.models import relabelling
    from ranvier.readers.datasets import open_inputs

    if not 0 < factor < math.inf:
        raise InputError(f"--factor {factor}: give a number above 0")
    if file.resolve() == model.resolve() or is_model_file(file):
        raise InputError(f"{file} is a model; name another file to write")
    writer, rules, files = Writer(file, to, overwrite=overwrite), _parse_rules(filtering, assignments), []
    for dataset in map(open_inputs, data):
        if not isinstance(dataset, PositionFile):
            raise InputError(
                f"{dataset.name} holds no chess positions; only chess positions can be relabelled"
            )
        files.append(dataset.filtered(rules) if filtering or rules.rules else dataset)
    teacher = relabelling.Teacher(ranvier.load(model, threads=threads, device=device), str(model), factor)
    pieces = relabelling.relabel(files, teacher, writer, rules, neighbours=neighbours, plies=plies, seed=seed)
    expected = math.ceil(
        sum(each.rows * each.mean_weight for each in files) * (1 - rules.skip) * (1 + neighbours)
    )
    with writer.opened() as write:
        for piece in _report_progress(pieces, expected):
            write(piece)
        if not writer.count:
            raise InputError(f"{file} was not written, because the filter drops every position")
    if teacher.clipped:
        warn(
            f"{teacher.clipped:,} scores were clipped to ±{relabelling.MOST_SCORE:,}; give a smaller "
            "--factor."
        )
    log.info(
        "%s", f"Wrote {writer.count:,} positions to {file}. Train on them with loss.scale={teacher.scale:g}."
    )


@app.command()
def generate(
    file: NewFile,
    engine: Annotated[str, Option(metavar="PROGRAM", help="A UCI engine.")],
    samples: Annotated[
        int, Option(metavar="N", min=1, help="The total number of positions that FILE should hold.")
    ],
    to: Annotated[
        str, Option(metavar="bullet|marlin|viri|ethereal|text", help="The format to write.")
    ] = "bullet",
    nodes: Annotated[
        int | None,
        Option(metavar="N", min=1, help=f"Nodes to search for each move. Default: {_DEFAULT_NODES}."),
    ] = None,
    depth: Annotated[
        int | None, Option(metavar="N", min=1, help="Search to this depth instead of --nodes.")
    ] = None,
    book: BookPath = None,
    variant: Annotated[
        Literal["standard", "chess960", "double-chess960"],
        Option(help="The starting positions, if there is no book."),
    ] = "standard",
    opening_plies: Annotated[
        int | None,
        Option(
            metavar="N",
            min=0,
            max=100,
            help="Random plies at the start of a game. Default: 8, or 0 with a book.",
        ),
    ] = None,
    max_opening_score: Annotated[
        int, Option(metavar="SCORE", min=0, help="Discard a game whose first score is outside ±SCORE.")
    ] = 400,
    adjudicate_win: Annotated[
        tuple[int, int],
        Option(
            metavar="SCORE PLIES", help="A game is won after PLIES plies in a row with a score beyond SCORE."
        ),
    ] = (2000, 1),
    adjudicate_draw: Annotated[
        tuple[int, int],
        Option(
            metavar="SCORE PLIES",
            help="A game is drawn after PLIES plies in a row with a score within ±SCORE.",
        ),
    ] = (10, 20),
    options: Annotated[
        list[str] | None, Option("--option", metavar="NAME=VALUE", help="Set a UCI option; may be repeated.")
    ] = None,
    threads: GamesAtOnce = None,
    timeout: Timeout = None,
    seed: Seed = 0,
    resume: Annotated[bool, Option("--resume", help="Continue FILE, if it exists.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Generate positions by letting an engine play against itself."""
    engine_options.require_python_chess("data generate")
    from ranvier.chess.formats import writer
    from ranvier.chess.growing_file import GrowingFile
    from ranvier.chess.openings import Openings
    from ranvier.chess.self_play import Adjudication, SelfPlay, play_games

    if resume and overwrite:
        raise InputError("give --resume to continue the file, or --overwrite to replace it, but not both")
    if book and variant != "standard":
        raise InputError("give --book or --variant, but not both; a book may hold Chess960 positions")
    if not book and opening_plies is not None and opening_plies < 2:
        raise InputError("without --book, give 2 or more --opening-plies, or the games would repeat")
    if min(*adjudicate_win, *adjudicate_draw) < 0:
        raise InputError("--adjudicate-win and --adjudicate-draw need SCORE and PLIES to be 0 or more")
    if file.is_file() and file.stat().st_size and not (resume or overwrite):
        raise InputError(
            f"{file} exists; name another file, continue it with --resume, or replace it with --overwrite"
        )
    to, nodes = writer.check_format(to), nodes or (None if depth else _DEFAULT_NODES)
    play = SelfPlay(
        engine_options.make_player(f"--engine {engine}", engine, options, timeout, nodes, depth),
        Openings(seed, engine_options.read_book(book), variant, opening_plies),
        Adjudication(max_opening_score, adjudicate_win, adjudicate_draw),
        whole_games=to == writer.GAMES_FORMAT,
    )
    settings = {
        "--to": to,
        "--engine": Path(engine).name,
        "the search": play.player.limit,
        "--option": sorted(f"{name}={value}" for name, value in play.player.options.items()),
        "--book": play.openings.book and f"of checksum {play.openings.book.checksum:08x}",
        "--variant": variant,
        "--opening-plies": opening_plies,
        "--max-opening-score": max_opening_score,
        "--adjudicate-win": adjudicate_win,
        "--adjudicate-draw": adjudicate_draw,
        "--seed": seed,
    }
    out = GrowingFile(writable(file), settings)
    with engine_options.stopping_in_good_order() as is_stopped:
        try:
            with out.claimed(resume=resume):
                if out.stored >= samples:
                    return
                meter = display.Meter("positions", samples, out.positions)
                with closing(play_games(play, out.games, threads or available_cores(), is_stopped)) as games:
                    for game in games:
                        kept = game[: samples - out.positions]
                        out.add(writer.encode_game(to, kept), len(kept), is_cut=len(kept) < len(game))
                        if out.positions == samples:
                            break
                        meter.show(out.positions)
        finally:
            if out.stored:
                advice = " To continue, add --resume." * (out.stored < samples)
                log.info("%s", f"Wrote {out.stored:,} positions to {file}.{advice}")


def _parse_rules(filtering: bool, assignments: list[str] | None) -> "Filter":
    from ranvier.recipe import Filter, text

    given = {
        key.removeprefix("filter."): value for key, value in map(text.parse_assignment, assignments or [])
    }
    return text.convert({"defaults": filtering} | given, Filter, "--set", "filter")


def _report_progress(pieces: Iterable[Piece], expected: int) -> Iterator[Piece]:
    count, meter = 0, display.Meter("samples", expected)
    for piece in pieces:
        meter.show(count := count + len(piece))
        yield piece


def _table(facts: dict[str, Any]) -> str:
    return "".join(f"{name:<16}{_shown(value)}\n" for name, value in facts.items() if value is not None)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "  ".join(f"{name} {_shown(each)}" for name, each in value.items())
    if isinstance(value, list):
        shares = [f"{count / sum(value):6.1%}" for count in value]
        return f"\n{'':16}".join(" ".join(shares[at : at + 8]) for at in range(0, len(shares), 8))
    return value if isinstance(value, str) else format(value, "," if isinstance(value, int) else ".6g")
