"""The results as a Markdown table, with the machine they came from."""

import platform
import shutil
import subprocess
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from statistics import median

from benchmarks.contenders import RANVIER
from benchmarks.measure import Entry

PACKAGES = ("ranvier", "numba", "numpy", "torch", "jax", "cupy")
HEADER = (
    "| Workload | Contender | Samples/s | Spread | Ranvier's ratio | Final loss |",
    "|---|---|--:|--:|--:|--:|",
)


def table(workloads: Mapping[str, list[Entry]]) -> str:
    """A row for the fastest form of each contender, then a note on whatever has no row."""
    rows, notes = list(HEADER), []
    for name, entries in workloads.items():
        timed = [entry for entry in entries if entry.results]
        ours = next((entry for entry in timed if entry.contender == RANVIER), None)
        for entry in entries:
            about = f"- `{name}`, {entry.contender.label}:"
            if entry.capture_error:
                notes.append(f"{about} could not run as a graph: {entry.capture_error}")
            forms = [other for other in timed if other.contender.name == entry.contender.name]
            if not entry.results:
                notes.append(
                    f"{about} failed: {entry.failed}" if entry.failed else f"{about} skipped: {entry.skipped}"
                )
            elif entry is max(forms, key=_median_rate):
                rows.append(_row(name, entry, ours))
            else:
                notes.append(f"{about} a slower form, at {_median_rate(entry):,.0f} samples/s")
    return "\n".join([*rows, "", *notes]).rstrip()


def _median_rate(entry: Entry) -> float:
    return median(result.rate for result in entry.results)


def _row(workload: str, entry: Entry, ours: Entry | None) -> str:
    rate, rates = _median_rate(entry), [result.rate for result in entry.results]
    loss = entry.results[-1].loss
    cells = (
        f"`{workload}`",
        entry.contender.label,
        f"{rate:,.0f}",
        f"{(max(rates) - min(rates)) / rate:.0%}" if len(rates) > 1 else "",
        f"{_median_rate(ours) / rate:.2f}" if ours and ours is not entry else "",
        "" if loss is None else f"{loss:.4g}",
    )
    return f"| {' | '.join(cells)} |"


def machine(device: str, threads: int, rounds: int) -> str:
    """The hardware, the settings and the versions of the packages that are installed."""
    hardware = f"{_gpu_name()}; {_cpu_name()}" if device == "cuda" else _cpu_name()
    # CuPy's distribution is named after its CUDA version, as in cupy-cuda12x.
    installed = {
        dist.name.partition("-cuda")[0]: dist.version for dist in metadata.distributions() if dist.name
    }
    versions = [f"{name} {installed[name]}" for name in PACKAGES if name in installed]
    software = ", ".join([f"Python {platform.python_version()}", *versions])
    return f"{hardware}. Threads: {threads}. Rounds: {rounds}.\n{software}."


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _gpu_name() -> str:
    names = ""
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        names = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return names.strip().partition("\n")[0] or "Unknown GPU"
