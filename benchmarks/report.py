"""The results as Markdown tables, with the machine they came from."""

import platform
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks.contenders import ON_ONE_THREAD, RANVIER
from benchmarks.measure import Entry, fastest_forms
from benchmarks.workloads import Result

PACKAGES = ("ranvier", "numba", "numpy", "torch", "jax", "onnxruntime", "cupy")
SPEED = ("Workload", "Peer", "Ranvier", "Peer's", "Ratio", "Range", "Share of limit", "Over one thread")
LEARNING = ("Workload", "Final loss", "Peak MB", "Lowest validation loss", "Target", "Seconds to it")
# The target lies this far above the higher of the two lowest validation losses, so that both reach it.
TARGET_MARGIN = 1.02


def tables(workloads: Mapping[str, list[Entry]], limits: Mapping[str, float]) -> str:
    """Ranvier beside each workload's fastest peer, then a note on whatever has no row."""
    speeds, learnings, notes = [], [], []
    for name, entries in workloads.items():
        fastest = fastest_forms(entries)
        ours, alone = fastest.pop(RANVIER, None), fastest.pop(ON_ONE_THREAD, None)
        pair = [ours, *[*fastest.values()][-1:]] if ours else []
        if ours:
            speeds.append({"Workload": f"`{name}`"} | _speed(pair, alone, limits.get(name)))
            learnings.append({"Workload": f"`{name}`"} | _learning(pair))
        for entry in entries:
            about = f"- `{name}`, {entry.contender.label}:"
            if entry.capture_error:
                notes.append(f"{about} could not run as a graph: {entry.capture_error}")
            if entry.failed or entry.skipped:
                notes.append(
                    f"{about} {'failed' if entry.failed else 'skipped'}: {entry.failed or entry.skipped}"
                )
            elif not any(entry is shown for shown in (*pair, alone)):
                notes.append(
                    f"{about} {_short(entry.rate)} samples/s, final loss {entry.results[-1].loss:.4g}"
                )
    return "\n\n".join(filter(None, (_table(SPEED, speeds), _table(LEARNING, learnings), "\n".join(notes))))


def _speed(pair: list[Entry], alone: Entry | None, limit: float | None) -> dict[str, str]:
    ours, cells = pair[0], {"Ranvier": _short(pair[0].rate)}
    for peer in pair[1:]:
        ratios = [own.rate / other.rate for own, other in zip(ours.results, peer.results, strict=True)]
        cells["Peer"], cells["Peer's"] = peer.contender.label, _short(peer.rate)
        cells["Ratio"], cells["Range"] = f"{np.median(ratios):.2f}", f"{min(ratios):.2f}–{max(ratios):.2f}"
    if limit:
        cells["Share of limit"] = f"{ours.rate / limit:.0%}"
    if alone:
        cells["Over one thread"] = f"{ours.rate / alone.rate:.2f}"
    return cells


def _learning(pair: list[Entry]) -> dict[str, str]:
    cells = {
        "Final loss": _both((entry.results[-1].loss for entry in pair), ".4g"),
        "Peak MB": _both((entry.results[-1].peak_bytes / 1e6 for entry in pair), ",.0f"),
    }
    curves = [(entry.curve, entry.rate) for entry in pair if entry.curve]
    if curves:
        lowest = [_valid_losses(curve).min() for curve, _ in curves]
        target = TARGET_MARGIN * max(lowest)
        cells["Lowest validation loss"], cells["Target"] = _both(lowest, ".4g"), f"{target:.4g}"
        cells["Seconds to it"] = _both((_samples_to(target, curve) / rate for curve, rate in curves), ".3g")
    return cells


def _valid_losses(curve: Result) -> np.ndarray:
    return np.array([epoch.valid_loss for epoch in curve.epochs])


def _samples_to(target: float, curve: Result) -> float:
    """Interpolated between two validations; a target met at the first counts as met no sooner."""
    losses = _valid_losses(curve)
    met = int(np.argmax(losses <= target))
    early = (target - losses[met]) / (losses[met - 1] - losses[met]) if met else 0
    return (met + 1 - early) * curve.job.samples


def _both(numbers: Iterable[float], style: str) -> str:
    return " / ".join(format(number, style) for number in numbers)


def _short(rate: float) -> str:
    rate = float(f"{rate:.3g}")
    return f"{rate / 1e6:.3g} M" if rate >= 1e6 else f"{rate / 1e3:.3g} k"


def _table(headings: tuple[str, ...], rows: list[dict[str, str]]) -> str:
    """Without the columns that no row has."""
    used = [heading for heading in headings if any(heading in row for row in rows)]
    rule = ["---" if heading in ("Workload", "Peer") else "--:" for heading in used]
    lines = [used, rule, *([row.get(heading, "") for heading in used] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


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
