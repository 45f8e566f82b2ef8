"""`ranvier report`."""

import logging
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ranvier.cli.commands import (
    Device,
    Overwrite,
    Plugins,
    Positive,
    Reading,
    Target,
    Threads,
    Threshold,
    parse_changes,
)
from ranvier.errors import InputError
from ranvier.system.files import replacing, writable

log = logging.getLogger("ranvier")


def report(
    folders: Annotated[list[Path], Argument(metavar="DIR", help="One or more run folders.")],
    out: Annotated[Path, Option(metavar="FILE", help="The page to write.")] = Path("report.html"),
    data: Annotated[
        list[Path] | None,
        Option("--data", metavar="DATA", help="Data to evaluate the models on; may be repeated."),
    ] = None,
    target: Target = None,
    positive: Positive = None,
    threshold: Threshold = None,
    assignments: Reading = None,
    overwrite: Overwrite = False,
    threads: Threads = None,
    device: Device = "cpu",
    plugins: Plugins = None,
) -> None:
    """Write one HTML page about one or more runs."""
    from ranvier.backends.engine import Hardware
    from ranvier.report.assessment import assess_model
    from ranvier.report.page import is_report, page
    from ranvier.report.runs import read_runs

    for flag, value in {
        "--target": target,
        "--positive": positive,
        "--threshold": threshold,
        "--set": assignments,
    }.items():
        if value and not data:
            raise InputError(f"{flag} can be used only together with --data")
    if writable(out).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out}: the report is a web page, so name a file that ends in .html")
    if out.exists() and out.stat().st_size and not (overwrite or is_report(out)):
        raise InputError(f"{out} is not a report; name another --out, or replace it with --overwrite")
    title = f"On {', '.join(path.name for path in data or [])}"
    changes = parse_changes(assignments)
    assess = partial(
        assess_model,
        data=data,
        target=target,
        title=title,
        positive=positive,
        threshold=threshold,
        changes=changes,
    )
    content = page(read_runs(folders), Hardware(device, threads), assess if data else None)
    with replacing(writable(out)) as temporary:
        temporary.write_text(content, encoding="utf-8", errors="replace")
    log.info("The report is in %s", out)
