"""`ranvier report`."""

import logging
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ranvier.cli.commands import Device, Plugins, Target, Threads
from ranvier.errors import InputError
from ranvier.files import replacing, writable

log = logging.getLogger("ranvier")


def report(
    folders: Annotated[list[Path], Argument(metavar="DIR", help="One or more runs' folders.")],
    out: Annotated[Path, Option(metavar="FILE", help="The page to write.")] = Path("report.html"),
    data: Annotated[
        list[Path] | None,
        Option("--data", metavar="DATA", help="For a confusion matrix or residual plot; may be repeated."),
    ] = None,
    target: Target = None,
    threads: Threads = None,
    device: Device = "cpu",
    plugins: Plugins = None,
) -> None:
    """Write one HTML page about one or more runs."""
    from ranvier.backends.engine import Hardware
    from ranvier.report.assessment import assessment
    from ranvier.report.page import page
    from ranvier.report.runs import read_runs

    if target and not data:
        raise InputError("--target needs the data that it belongs to, in --data")
    if writable(out).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out}: the report is a web page, so name a file that ends in .html")
    title = f"On {', '.join(path.name for path in data or [])}"
    assess = partial(assessment, data=data, target=target, title=title) if data else None
    content = page(read_runs(folders), Hardware(device, threads), assess)
    with replacing(out) as temporary:
        temporary.write_text(content, encoding="utf-8", errors="replace")
    log.info("The report is in %s", out)
