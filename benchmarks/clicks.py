"""Trains on a generated click log with the command line's defaults, and then with LightGBM's."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import duckdb

USERS, ADS, SITES = 10_000_000, 200_000, 300
_BYTES_A_ROW = 70
_TEST_ROWS = 10**6


def write_log(path: Path, rows: range) -> None:
    """In time order. The user, the ad, the site, the device and the bid all move the chance of a click."""

    def uniform(*keys: str) -> str:
        return f"(hash(hash({', '.join(keys)})) / 2.0**64)"

    def effect(column: str) -> str:
        return f"({uniform(column, repr(column))} - 0.5)"

    def draw(name: str) -> str:
        return uniform("i", repr(name))

    visits = f"""
        SELECT i, if(i % 2, (i // 2 * 7919) % {USERS}, floor({USERS} * {draw("user")}**3)::BIGINT) AS person,
            floor({ADS} * {draw("ad")}**4)::BIGINT AS ad, floor({SITES} * {draw("site")}**2)::BIGINT AS site,
            floor(3 * {draw("device")})::BIGINT AS device, round(5 * {draw("bid")}**2, 2) AS bid
        FROM range({rows.start}, {rows.stop}) AS each_row(i)"""
    effects = f"2 * {effect('person')} + 2 * {effect('ad')} + 1.5 * {effect('site')}"
    log_odds = f"-4.75 + {effects} + 0.2 * device + 0.2 * bid"
    duckdb.execute(
        f"""COPY (
            SELECT make_timestamp((1700000000 + i // 10) * 1000000) AS time,
                printf('%016x', hash(person)) AS user_id, 'ad' || ad AS ad_id,
                'site' || site || '.test' AS site,
                ['phone', 'tablet', 'desktop'][device + 1] AS device, bid,
                ({draw("click")} < 1 / (1 + exp(-({log_odds}))))::INTEGER AS clicked
            FROM ({visits})
        ) TO $path""",
        {"path": str(path)},
    )


def run_lightgbm(log: Path, test: Path) -> None:
    """With its defaults. It trains on all of the log, and each column of words is a category."""
    import pandas as pd
    from lightgbm import LGBMClassifier
    from pyarrow import csv
    from sklearn import metrics

    def read(path: Path) -> tuple[pd.DataFrame, pd.Series]:
        table = csv.read_csv(path).to_pandas(strings_to_categorical=True, self_destruct=True)
        return table.assign(time=table.time.astype("int64")).drop(columns="clicked"), table.clicked

    start = time.perf_counter()
    model = LGBMClassifier(verbose=-1).fit(*read(log))
    print(f"LightGBM has read the log and trained in {time.perf_counter() - start:.0f} s")
    X, y = read(test)
    chances = model.predict_proba(X)[:, 1]
    print(f"log_loss {metrics.log_loss(y, chances):.6g}, roc_auc {metrics.roc_auc_score(y, chances):.6g}")


def measured(*arguments: object, output: Path, module: str = "ranvier") -> str:
    """Runs a command, and gives its time and its peak resident memory."""
    start = time.perf_counter()
    with output.open("wb") as file:
        process = subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)], stdout=file)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed")
    seconds, busy = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return f"{seconds:.0f} s, {busy:.0f} s of processor time, {usage.ru_maxrss / 1024:,.0f} MiB at the peak"


def main() -> None:
    """Print the log's facts, the cost of training, and the predictions on the million rows that follow it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="for the logs, which are kept for the next time, and the run"
    )
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--only-lightgbm", action="store_true", help="as the whole comparison runs it")
    options = parser.parse_args()
    rows, folder = round(options.gigabytes * 1e9 / _BYTES_A_ROW), options.folder / f"{options.gigabytes:g}"
    log, test, run, output = (folder / name for name in ("log.csv", "test.csv", "run", "output"))
    if not test.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_log(log, range(rows))
        write_log(test, range(rows, rows + _TEST_ROWS))
    if options.only_lightgbm:
        run_lightgbm(log, test)
        return
    training = ["--target", "clicked", "--set", "valid_last=true", "--out", run, "--overwrite"]
    print("train:", measured("train", log, *training, output=output))
    measured("evaluate", run, test, output=output)
    print(output.read_text(encoding="utf-8"), end="")
    print("predict:", measured("predict", run, test, output=output))
    peer, peers_output = (
        [options.folder, "--gigabytes", options.gigabytes, "--only-lightgbm"],
        folder / "peer",
    )
    print("LightGBM:", measured(*peer, output=peers_output, module="benchmarks.clicks"))
    print(peers_output.read_text(encoding="utf-8"), end="")
    # These come last, since a child's peak memory starts from its parent's.
    for name, query, path in [
        ("distinct users", "count(DISTINCT user_id)", log),
        ("click rate in the log", "avg(clicked)", log),
        ("click rate in the test", "avg(clicked)", test),
        ("mean predicted probability", "avg(probability_1)", output),
    ]:
        print(
            f"{name}: {duckdb.execute(f'SELECT {query} FROM read_csv(?)', [str(path)]).fetchall()[0][0]:.8g}"
        )
    print(f"the log has {rows:,} rows in {log.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
