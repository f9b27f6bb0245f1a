"""Prints the tables of docs/speed.md: `uv run benchmarks/run.py [SECTION...]`."""

import compileall
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from datetime import date, timedelta
from itertools import count
from pathlib import Path

from harness import (
    CACHE,
    NIGHTGATE,
    PEERS,
    build_orders_select,
    build_peer_command,
    create_project,
    delete_store,
    measure_best_run,
    measure_command,
    measure_nightgate,
    print_header,
    print_row,
    write_query,
)

MILLION = 1_000_000
FIRST = date(2023, 1, 1)
HISTORY = [{"type": "history", "metric": metric} for metric in ("count(*)", "sum(amount)")]
LOAD_SCRIPT = """
import sys
from datetime import date
from nightgate.config.loader import load_project
from nightgate.pipeline import maintenance, planning
from nightgate.pipeline.context import RunContext
from nightgate.pipeline.local_run import execute_plan_locally
project = load_project()
context = RunContext(project, maintenance.open_store(project))
first, last = map(date.fromisoformat, sys.argv[1:])
requests = planning.plan_run(context, first=first, last=last)
reports, _ = execute_plan_locally(context, requests)
for report in reports:
    report.raise_if_rejected()
"""


def get_date(day_number):
    return FIRST + timedelta(day_number - 1)


def write_exports(directory, rows, last):
    for day_number in range(1, last + 1):
        write_query(
            build_orders_select(rows, get_date(day_number), salt=day_number),
            directory / f"orders_{get_date(day_number)}.csv",
        )


def measure_loads(directory, first, last):
    """Time the loads of day numbers `first` to `last`, without Prefect."""
    return measure_command(
        [sys.executable, "-c", LOAD_SCRIPT, get_date(first), get_date(last)],
        directory,
        statuses=[0],
    )


@contextmanager
def run_prefect_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}/api"
    environment = {
        "PREFECT_HOME": str(CACHE / "prefect"),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    }
    start = [sys.executable, "-m", "prefect", "server", "start", "--no-ui", "--port", str(port)]
    with subprocess.Popen(start, env=os.environ | environment, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                    break
                time.sleep(0.2)
            os.environ["PREFECT_API_URL"] = url
            yield
        finally:
            os.environ.pop("PREFECT_API_URL", None)
            server.terminate()


def run_peers_benchmark():
    print_header("rows", "format", "Nightgate", *PEERS, "fastest peer / Nightgate")
    for rows, wide in ((100, False), (MILLION, False), (MILLION, True), (10 * MILLION, False)):
        for suffix in ("csv", "parquet"):
            directory = create_project(f"race-{rows}-{wide}", rows, suffix, wide)
            file = write_query(
                build_orders_select(rows, wide=wide, faults=True), directory / f"orders.{suffix}"
            )
            nightgate_timing = measure_nightgate(directory, "check", "orders", file, "--json")
            files = file, directory / f"customers.{suffix}"
            peer_timings = [
                measure_best_run(build_peer_command(peer, *files), directory) for peer in PEERS
            ]
            failure_counts = [
                json.loads(nightgate_timing.output)["failed_count"],
                *(t.output.split()[-1] for t in peer_timings),
            ]
            assert set(map(int, failure_counts)) == {5}, failure_counts
            ratio = min(peer_timings).seconds / nightgate_timing.seconds
            print_row(
                f"{rows:,}{' × 50 columns' * wide}",
                suffix,
                nightgate_timing,
                *peer_timings,
                f"{ratio:.2f}",
            )


def print_comparison(work, timing, other, against):
    print_row(work, timing, f"{other}: {against}", f"{timing.seconds / against.seconds:.2f}")


def run_loads_benchmark():
    print_header("work", "measured", "compared with", "ratio")
    rows = 10 * MILLION
    directory = create_project("loads", rows)
    write_exports(directory, rows, 1)
    export = directory / f"orders_{get_date(1)}.csv"
    run = "run", "--date", get_date(1)
    with run_prefect_server():
        clean = measure_nightgate(directory, *run, before=lambda: delete_store(directory))
        dbt = measure_best_run(
            build_peer_command("dbt_load", export, directory / "customers.csv"), directory
        )
        print_comparison("`run`, 10 million rows", clean, "dbt-duckdb", dbt)
        create_project("loads", rows, checks=[{"type": "range", "column": "amount", "min": 1000}])
        failing = measure_nightgate(directory, *run, before=lambda: delete_store(directory))
        print_comparison("`run`, every row fails", failing, "a clean `run`", clean)

    create_project("loads", rows)
    check = "check", "orders", export, "--date", get_date(30)
    plain = measure_nightgate(directory, *check)
    learned = CACHE / "learned"
    write_exports(learned, 20_000, 14)
    delete_store(learned)
    (learned / "nightgate.yml").unlink(missing_ok=True)
    measure_command([NIGHTGATE, "init", "orders", "orders_{date}.csv"], learned)
    measure_loads(learned, 1, 14)
    print_comparison(
        "`check`, learned suite with `drift`",
        measure_nightgate(learned, *check),
        "plain `check`",
        plain,
    )


def run_large_files_benchmark():
    print_header("work", "measured", "compared with", "ratio")
    timings = []
    with run_prefect_server():
        for rows in (10 * MILLION, 100 * MILLION):
            directory = create_project(f"large-{rows}", rows, top={"memory_limit": "2GB"})
            write_exports(directory, rows, 1)
            check = measure_nightgate(directory, "check", "orders", f"orders_{get_date(1)}.csv")
            timings.append(
                (check, measure_command([NIGHTGATE, "run", "--date", get_date(1)], directory, [0]))
            )
            delete_store(directory)
    for command, (small, big) in zip(("check", "run"), zip(*timings, strict=True), strict=True):
        print_comparison(
            f"`{command}`, 100 million rows, `memory_limit: 2GB`", big, "10 million", small
        )


def run_history_benchmark():
    print_header("work", "measured", "compared with", "ratio")
    directory = create_project("history", 1000, checks=HISTORY)
    write_exports(directory, 1000, 1002)

    def measure_run_and_check(first):
        later = count(first)
        runs = [
            measure_command([NIGHTGATE, "run", "--date", get_date(next(later))], directory, [0])
            for _ in range(3)
        ]
        file = f"orders_{get_date(first + 2)}.csv"
        return min(runs), measure_nightgate(
            directory, "check", "orders", file, "--date", get_date(first + 2)
        )

    with run_prefect_server():
        measure_loads(directory, 1, 9)
        early = measure_run_and_check(10)
        measure_loads(directory, 13, 999)
        late = measure_run_and_check(1000)
    for command, one, other in zip(("run", "check"), late, early, strict=True):
        print_comparison(f"`{command}`, night 1,000", one, "night 10", other)
    query = f"SELECT sum(amount) FROM orders WHERE _load_date = '{get_date(500)}'"
    warehouse = "duckdb.connect('nightgate-data/warehouse.duckdb', read_only=True)"
    dashboard = [
        sys.executable,
        "-c",
        f'import duckdb; db = {warehouse}; print(db.sql("{query}").fetchall())',
    ]
    print_row(
        "a one-day dashboard query, 1,000 nights", measure_best_run(dashboard, directory), "", ""
    )
    for arguments in (["status"], ["show", "orders", get_date(500)], ["loads"], ["report"]):
        print_row(
            f"`{arguments[0]}`, 1,000 nights", measure_nightgate(directory, *arguments), "", ""
        )
    backtest = "backtest", "orders", "--from", get_date(1), "--to", get_date(365)
    print_row(
        "`backtest`, 365 nights of 1,000 rows", measure_nightgate(directory, *backtest), "", ""
    )


def run_features_benchmark():
    print_header("work", "10,000 rows", "1 million rows")
    table = {}
    for rows in (10_000, MILLION):
        for work, timing in _iter_feature_timings(rows):
            table.setdefault(work, []).append(timing)
    for work, timings in table.items():
        print_row(work, *timings)
    print_header("work", "measured")
    directory = create_project("columns", 10_000)
    columns = ", ".join(f"hash(i, {k}) % 1000 / 10 AS x{k}" for k in range(500))
    write_query(f"SELECT {columns} FROM range(20000) AS t(i)", directory / f"x_{get_date(1)}.csv")
    (directory / "nightgate.yml").unlink()
    print_row(
        "`init`, 500 columns of 20,000 rows",
        measure_command([NIGHTGATE, "init", "x", "x_{date}.csv"], directory),
    )
    print_row(
        "`check` with that suite",
        measure_nightgate(directory, "check", "x", f"x_{get_date(1)}.csv"),
    )
    directory = create_project("datasets", 1000)
    write_exports(directory, 1000, 1)
    project = json.loads((directory / "nightgate.yml").read_text())
    project["datasets"] = {f"orders_{k}": project["datasets"]["orders"] for k in range(200)}
    (directory / "nightgate.yml").write_text(json.dumps(project))
    print_row("a night of 200 datasets, without Prefect", measure_loads(directory, 1, 1))
    print_row("`status`, 200 datasets", measure_nightgate(directory, "status"))


def _iter_feature_timings(rows):
    name = f"features-{rows}"
    directory = create_project(name, rows)
    write_exports(directory, rows, 4)
    for suffix in ("csv", "csv.gz", "csv.zst", "jsonl", "parquet"):
        file = write_query(build_orders_select(rows), directory / f"one.{suffix}")
        yield f"`check`, {suffix}", measure_nightgate(directory, "check", "orders", file)
    code = (
        "import nightgate, polars; nightgate.judge(polars.read_parquet('one.parquet'), "
        "{'grain': ['order_id'], 'checks': [{'type': 'range', 'column': 'amount', 'min': 0}]})"
    )
    yield (
        "the Python API, a polars frame",
        measure_best_run([sys.executable, "-c", code], directory),
    )
    reconcile = {"type": "reconcile", "metric": "sum(amount)", "to": "billing", "by": "customer_id"}
    references = {"customers": {"path": "customers.csv"}, "billing": {"path": "one.parquet"}}
    create_project(name, rows, checks=[reconcile], top={"references": references})
    yield (
        "`check` with `reconcile` by customer",
        measure_nightgate(directory, "check", "orders", "one.csv"),
    )
    model = {"sql": "FROM orders JOIN customers USING (customer_id)", "grain": ["order_id"]}
    variants = {
        "append": {},
        "upsert": {"mode": "upsert"},
        "a model": {"top": {"models": {"m": model}}},
    }
    for label, settings in variants.items():
        create_project(name, rows, **settings)
        measure_loads(directory, 1, 3)
        yield f"a fourth load without Prefect, {label}", measure_loads(directory, 4, 4)
        yield (
            f"`sql`, a total, {label}",
            measure_nightgate(directory, "sql", "SELECT sum(amount) FROM orders"),
        )
    shutil.move(directory / "nightgate.yml", directory / "earlier.yml")
    yield (
        "`init`, 4 nights",
        measure_command([NIGHTGATE, "init", "orders", "orders_{date}.csv"], directory),
    )


SECTIONS = {
    "race": run_peers_benchmark,
    "loads": run_loads_benchmark,
    "large": run_large_files_benchmark,
    "history": run_history_benchmark,
    "features": run_features_benchmark,
}

if __name__ == "__main__":
    # An installed package has its bytecode, as the peers do. A checkout may not.
    for package in ("nightgate", "flows", "checks", "quarantine", "warehouse"):
        compileall.compile_dir(Path(__file__).resolve().parent.parent / package, quiet=1)
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
