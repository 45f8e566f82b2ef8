"""Check the CUDA backend on this machine's GPU, then time it. Arguments go to `python -m benchmarks`."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "--quiet", "--tb=short"]
# Each worker holds a CUDA context and its cuBLAS, about 1 GB of the GPU's memory.
WORKERS = ["--numprocesses=auto", "--maxprocesses=8"]
# Between them these reach every kernel. The sanitizer is too slow for all the tests.
SANITIZED = "batches_of_one or many_chunks or any_length or two-tables or several_rows or lower_precisions"


def check(name: str, command: list[str]) -> tuple[bool, str]:
    """Whether the command passed, and its row of the table."""
    print(f"{name}...", file=sys.stderr)
    started = time.monotonic()
    environment = os.environ | {"RANVIER_REQUIRE_GPU": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    lines = [line.strip("= ") for line in result.stdout.splitlines()]
    summary = "; ".join(line for line in lines if " passed" in line or "SUMMARY" in line)
    if result.returncode:
        print(result.stdout, result.stderr, file=sys.stderr)
    verdict = "FAILED" if result.returncode else "ok"
    return not result.returncode, f"| {name} | {verdict} | {summary} | {time.monotonic() - started:.0f} |"


def sanitize(tool: str) -> tuple[bool, str]:
    """Run some of the tests under one of compute-sanitizer's tools."""
    name = f"compute-sanitizer {tool}"
    if not shutil.which("compute-sanitizer"):
        return True, f"| {name} | skipped | it comes with the CUDA toolkit | |"
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    return check(name, [*sanitizer, *PYTEST, "tests/cuda/test_agreement.py", "-k", SANITIZED])


def main() -> int:
    """The exit status is 1 if anything failed. Nothing is timed then."""
    results = [check("tests", [*PYTEST, *WORKERS, "tests/cuda"])]
    if results[0][0]:
        results += [sanitize("memcheck"), sanitize("racecheck")]
    print(
        "| Check | Result | Summary | Seconds |", "|---|---|---|--:|", *(row for _, row in results), sep="\n"
    )
    print(flush=True)
    if not all(passed for passed, _ in results):
        return 1
    return subprocess.call([sys.executable, "-m", "benchmarks", "--device", "cuda", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
