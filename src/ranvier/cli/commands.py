"""The commands and their options. Each imports what it computes with, so that `--help` is quick."""

import json
import logging
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import ranvier
from ranvier.cli import display, inputs, signals
from ranvier.cli.plugins import run_plugins
from ranvier.errors import InputError
from ranvier.training.callbacks import Callback, Progress

app = typer.Typer(
    help="Train feed-forward networks on sparse or dense inputs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
log = logging.getLogger("ranvier")

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A model file, a run's folder or a checkpoint.")]
DataPaths = Annotated[list[Path], Argument(metavar="DATA", help="One or more data files.")]
Target = Annotated[
    list[str] | None,
    Option(metavar="COLUMN|FILE", help="The column to predict, or a file of targets; may be repeated."),
]
SampleWeight = Annotated[
    list[str] | None,
    Option(
        metavar="COLUMN|FILE", help="The column of sample weights, or a file of weights for each data file."
    ),
]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting; may be repeated.")
]
Reading = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="input.KEY=VALUE",
        help="Set how the table is read, such as its separator; may be repeated.",
    ),
]
Positive = Annotated[
    str | None,
    Option(
        metavar="CLASS",
        help="The positive class, for metrics and --threshold. Default: 1 or true, if that is a label.",
    ),
]
Threshold = Annotated[
    float | None, Option(metavar="P", help="Predict the positive class if its probability is at least P.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace an existing file even if it is a different kind of file.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Seed = Annotated[int, Option(metavar="N", min=0, help="The random seed.")]
Threads = Annotated[int | None, Option(metavar="N", help="The number of threads. Default: one per core.")]
Device = Annotated[str, Option(metavar="cpu|cuda", help="The device to compute on.")]
Plugins = Annotated[
    list[Path] | None,
    Option(
        "--plugin",
        metavar="FILE",
        help="A Python file to run first, which defines your own functions; may be repeated.",
        callback=run_plugins,
    ),
]


def _print_version(asked: bool) -> None:
    if asked:
        display.output(f"ranvier {ranvier.__version__}\n")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


class _WaitForSaving(Callback):
    def on_progress(self, progress: Progress) -> None:
        signals.has_work_to_save.set()


@app.command()
def train(
    data: DataPaths,
    recipe: Annotated[
        str | None,
        Option(metavar="NAME|FILE", help="A built-in recipe or a TOML file. Default: chosen from the data."),
    ] = None,
    assignments: Assignments = None,
    target: Target = None,
    sample_weight: SampleWeight = None,
    valid: Annotated[
        list[str] | None,
        Option(
            metavar="DATA|FRACTION",
            help="A validation file (may be repeated), or the fraction of the data to hold out.",
        ),
    ] = None,
    valid_target: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A file of targets for each validation file.")
    ] = None,
    group: Annotated[
        str | None,
        Option(
            metavar="COLUMN",
            help="A column of group ids. Each group is used only for training or only for validation.",
        ),
    ] = None,
    positive: Positive = None,
    threshold: Threshold = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Short for --set epochs=N.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Short for --set seed=N.")] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The run's folder. Default: runs/NAME, where NAME is the data's name."),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Resume from the folder's checkpoint, if there is one.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in the folder.")] = False,
    init: Annotated[
        Path | None, Option(metavar="MODEL", help="Start a new run from a model or a checkpoint.")
    ] = None,
    vectors: Annotated[
        Path | None,
        Option(metavar="FILE", help="Initialise the words of a text from these pretrained word vectors."),
    ] = None,
    threads: Threads = None,
    device: Device = "cpu",
    plugins: Plugins = None,
) -> None:
    """Train a network and save it in a run's folder."""
    shortcuts = {"epochs": epochs, "seed": seed, "positive": positive, "threshold": threshold}
    changes = parse_changes(assignments) | {
        key: value for key, value in shortcuts.items() if value is not None
    }
    out = out or Path("runs", data[0].name.lstrip(".").partition(".")[0] or "run")
    with display.showing_progress() as progress:
        ranvier.train(
            recipe,
            data,
            changes=changes,
            target=target,
            sample_weight=sample_weight,
            group=group,
            valid=_parse_valid(valid),
            valid_target=valid_target or None,
            out=out,
            resume=resume,
            overwrite=overwrite,
            init=init,
            vectors=vectors,
            threads=threads,
            device=device,
            callbacks=[progress, _WaitForSaving()],
        )
    log.info("The model is in %s", out)


@app.command()
def predict(
    model: ModelPath,
    data: Annotated[
        list[Path] | None, Argument(metavar="DATA", help="One or more data files. Default: standard input.")
    ] = None,
    ids: Annotated[
        list[str] | None,
        Option("--id", metavar="COLUMN", help="A column to copy to the output; may be repeated."),
    ] = None,
    interval: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="Add a prediction interval that covers this fraction of targets, such as 0.9.",
        ),
    ] = None,
    top: Annotated[
        int | None,
        Option(metavar="K", min=1, help="Print the K most likely labels, without those below --threshold."),
    ] = None,
    positive: Positive = None,
    threshold: Threshold = None,
    assignments: Reading = None,
    threads: Threads = None,
    device: Device = "cpu",
    plugins: Plugins = None,
) -> None:
    """Print predictions as CSV, one row per sample."""
    from ranvier.cli.predictions import Answer, csv_blocks
    from ranvier.cli.table_options import load_with_changes
    from ranvier.cluster.ranks import world

    with world().together():
        loaded = load_with_changes(model, assignments, threads, device)
        if top:
            loaded._check_top(top, "--top")
        loaded = loaded.with_decision(positive=positive, threshold=None if top else threshold)
        answer = Answer(ids or (), interval, top, threshold or 0)
        with inputs.reading_standard_input(data or [], loaded.fitted.inputs, loaded.recipe.input) as pieces:
            for number, piece in enumerate(pieces):
                for block in csv_blocks(loaded, piece, answer, has_header=not number):
                    display.output(block)


@app.command()
def evaluate(
    model: ModelPath,
    data: Annotated[
        list[Path],
        Argument(metavar="DATA", help="More models to compare (optional), followed by the data files."),
    ],
    target: Target = None,
    sample_weight: SampleWeight = None,
    positive: Positive = None,
    threshold: Threshold = None,
    top: Annotated[
        int | None,
        Option(metavar="K", min=1, help="Add precision and recall among the K most likely labels."),
    ] = None,
    as_json: AsJson = False,
    assignments: Reading = None,
    threads: Threads = None,
    device: Device = "cpu",
    plugins: Plugins = None,
) -> None:
    """Print a model's loss and metrics on data. Several models are compared with the first one's loss."""
    from ranvier.cluster.ranks import world
    from ranvier.models.comparison import evaluate_like
    from ranvier.models.model import model_error_context

    def load(path: Path) -> "ranvier.Model":
        loaded = ranvier.load(path, threads=threads, device=device, split=True)
        return loaded.with_decision(positive=positive, threshold=threshold)

    changes = parse_changes(assignments)
    with world().together():
        others, data = world().on_leader(partial(inputs.split_off_models, data))
        first = load(model)
        found = [first.evaluate(data, target, sample_weight=sample_weight, top=top, changes=changes)]
        for path in others:
            other = load(path)
            with model_error_context(path):
                found.append(evaluate_like(first, other, data, target, sample_weight, changes, top))
    rows: list[dict[str, Any]] = [
        ({"model": str(path)} if others else {})
        | scores
        | ({} if scores.positive is None else {"positive": scores.positive})
        for path, scores in zip([model, *others], found, strict=True)
    ]
    display.output(json.dumps(rows if others else rows[0]) + "\n" if as_json else _side_by_side(rows))


@app.command()
def importance(
    model: ModelPath,
    data: Annotated[
        list[Path] | None,
        Argument(
            metavar="DATA", help="Tables that the model was not trained on. Default: the run's held-out rows."
        ),
    ] = None,
    target: Target = None,
    sample_weight: SampleWeight = None,
    as_json: AsJson = False,
    assignments: Reading = None,
    threads: Threads = None,
    device: Device = "cpu",
    plugins: Plugins = None,
) -> None:
    """Print how much the loss rises when each column of a table is shuffled."""
    from ranvier.preprocessing.columns.summary import show_name

    if not data and (target or sample_weight or assignments):
        raise InputError("--target, --sample-weight and --set can be used only together with DATA")
    loaded = ranvier.load(model, threads=threads, device=device)
    rises = loaded.importance(
        data or None, target, sample_weight=sample_weight, changes=parse_changes(assignments)
    )
    width = max(len(show_name(name)) for name in rises)
    lines = (f"{show_name(name):<{width}}  {rise: .4g}" for name, rise in rises.items())
    display.output((json.dumps(rises) if as_json else "\n".join(lines)) + "\n")


def _side_by_side(columns: list[dict[str, Any]]) -> str:
    names = dict.fromkeys(name for column in columns for name in column)
    values = [[column.get(name, "-") for name in names] for column in columns]
    cells = [[format(each, ".6g" if isinstance(each, float) else "") for each in column] for column in values]
    padded = [[each.ljust(max(map(len, column))) for each in column] for column in cells]
    return "".join(
        f"{name:<20}{'  '.join(row).rstrip()}\n" for name, *row in zip(names, *padded, strict=True)
    )


@app.command()
def export(
    model: ModelPath,
    file: Annotated[Path, Argument(metavar="FILE", help="The file to write.")],
    format: Annotated[
        str,
        Option(
            "--format",
            metavar="FORMAT",
            help="bullet, chess-layers, ethereal, stockfish-15 to -19, -17-small, custom, onnx or word2vec.",
        ),
    ],
    data: Annotated[
        list[Path] | None,
        Option(
            "--data",
            metavar="DATA",
            help="Samples to check the export on; may be repeated. Default: built-in chess positions.",
        ),
    ] = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    threads: Threads = None,
    device: Device = "cpu",
    plugins: Plugins = None,
) -> None:
    """Write a model in another program's format, and check the file."""
    loaded = ranvier.load(model, threads=threads, device=device)
    report = loaded.export(
        file, format, data=data or None, changes=parse_changes(assignments), overwrite=overwrite
    )
    log.info(
        f"Wrote {file}. On {report.samples:,} samples its output differs from the model's by "
        f"{report.mean_difference:.3g} on average and {report.max_difference:.4g} at most."
    )


@app.command("import")
def import_model(
    file: Annotated[
        Path, Argument(metavar="FILE", help="Another program's network, or a bullet checkpoint.")
    ],
    model: Annotated[Path, Argument(metavar="MODEL", help="The model file to write.")],
    format: Annotated[
        str,
        Option(
            "--format",
            metavar="FORMAT",
            help="bullet, chess-layers, ethereal, stockfish-15 to -19, -17-small or custom.",
        ),
    ],
    recipe: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE",
            help="The recipe that describes the network. Default: the format's usual recipe.",
        ),
    ] = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    plugins: Plugins = None,
) -> None:
    """Turn an engine's network into a model, which --init can train further."""
    ranvier.import_model(file, format, recipe, changes=parse_changes(assignments)).save(
        model, overwrite=overwrite
    )
    log.info("The model is in %s", model)


@app.command()
def recipes(
    name: Annotated[str | None, Argument(metavar="NAME", help="A recipe to print.")] = None,
) -> None:
    """List the built-in recipes, or print one to edit."""
    from ranvier.recipe import builtin

    if name is not None:
        display.output(builtin.toml(name))
        return
    width = max(map(len, builtin.names())) + 2
    display.output("".join(f"{each:<{width}}{builtin.description(each)}\n" for each in builtin.names()))


def parse_changes(assignments: list[str] | None) -> dict[str, Any]:
    """The changes, ordered by each key's last assignment, since a later one may edit an earlier table."""
    from ranvier.recipe import text

    changes: dict[str, Any] = {}
    for key, value in map(text.parse_assignment, assignments or []):
        changes.pop(key, None)
        changes[key] = value
    return changes


def _parse_valid(values: list[str] | None) -> float | list[Path] | None:
    if not values:
        return None
    if not (absent := [value for value in values if not Path(value).exists()]):
        return list(map(Path, values))
    if len(values) > 1:
        raise InputError(f"--valid {absent[0]}: no such file; give either files, or one fraction such as 0.1")
    try:
        return float(values[0])
    except ValueError:
        raise InputError(
            f"--valid {values[0]}: expected an existing file, or a fraction such as 0.1"
        ) from None
