"""Process timing, peer environments and seeded data."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import duckdb

CACHE = Path(
    os.environ.get("NIGHTGATE_BENCHMARKS", Path(tempfile.gettempdir()) / "nightgate-bench")
)
NIGHTGATE = str(Path(sys.executable).with_name("nightgate"))
# peer: (its Python, its packages). Soda and Great Expectations do not install on 3.13.
PEERS = {
    "cuallee": ("3.13", "cuallee==0.15.2 duckdb==1.3.1 pandas==2.3.0"),
    "dataframely": ("3.13", "dataframely==1.6.0 polars==1.31.0"),
    "pandera": ("3.13", "pandera[polars]==0.24.0 polars==1.31.0"),
    "dbt": ("3.13", "dbt-duckdb==1.9.4 duckdb==1.3.1"),
    "soda": ("3.11", "soda-core-duckdb==3.5.5"),
    "great_expectations": ("3.11", "great-expectations==1.5.3 numpy==1.26.4 pyarrow==20.0.0"),
}
SLOW_SECONDS = 6


@dataclass(frozen=True, order=True)
class Timing:
    seconds: float
    megabytes: int
    output: str

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.megabytes:,} MB"


def measure_command(command, directory, statuses=(0, 1)):
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        child = subprocess.Popen(
            list(map(str, command)), cwd=directory, stdout=output, stderr=errors
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        stderr = errors.read()
        if os.waitstatus_to_exitcode(status) not in statuses or "Traceback" in stderr:
            sys.exit(f"{command} failed:\n{stderr[-2000:]}")
        return Timing(seconds, usage.ru_maxrss // 1024, output.read())


def measure_best_run(command, directory, before=lambda: None):
    """Return the best of three runs, or of two if they exceed `SLOW_SECONDS`."""
    timings = []
    while len(timings) < 3 and not (len(timings) == 2 and min(timings).seconds > SLOW_SECONDS):
        before()
        timings.append(measure_command(command, directory))
    return min(timings)


def measure_nightgate(directory, *arguments, **options):
    return measure_best_run([NIGHTGATE, *arguments], directory, **options)


def build_peer_command(peer, *files):
    name = peer.removesuffix("_load")
    home, (python, packages) = CACHE / "peers" / name, PEERS[name]
    if not (home / "ready").exists():
        subprocess.run(["uv", "venv", "-q", "--no-project", "--python", python, home], check=True)
        install = ["uv", "pip", "install", "-q", "--compile-bytecode", "--python", home]
        subprocess.run([*install, *packages.split()], check=True)
        (home / "ready").touch()
    return [home / "bin/python", Path(__file__).with_name("peers.py"), peer, *files]


def build_orders_select(rows, load_date="2026-01-01", wide=False, faults=False, salt=0):
    """Return SQL for orders with shuffled keys. With `faults`, five checks fail."""

    def get_random(name, choices):
        return f"CAST(hash(hash(i + {salt * rows}) // 7, '{name}') % {choices} AS INT)"

    def is_faulty(part):
        return f"i = {rows * part // 11}" if faults else "false"

    key = f"CASE WHEN {is_faulty(2)} THEN 0 ELSE i * 2654435761 % {rows} END + {salt * rows}"
    extra = [f"{get_random(f'n{k}', 90000)} / 100 AS n{k}" for k in range(33 * wide)]
    extra += [f"['ab', 'cd', 'ef'][1 + {get_random(f'c{k}', 3)}] AS c{k}" for k in range(11 * wide)]
    return f"""SELECT
        CASE WHEN NOT {is_faulty(1)} THEN format('R{{:010}}', {key}) END AS order_id,
        DATE '{load_date}' - {get_random("day", 2)} AS order_date,
        format('K{{:08}}', CASE WHEN {is_faulty(4)} THEN 99999999
            ELSE {get_random("who", get_customer_count(rows))} END)
            AS customer_id,
        CASE WHEN {is_faulty(6)} THEN 'lost' WHEN {get_random("paid", 10)} > 0 THEN 'paid'
            ELSE ['refunded', 'cancelled'][1 + {get_random("other", 2)}] END AS status,
        'EUR' AS currency,
        CASE WHEN {is_faulty(9)} THEN -1 ELSE {get_random("amount", 40000)} / 100 END AS amount,
        {", ".join(extra)}
        FROM range({rows}) AS t(i)"""


def get_customer_count(rows):
    return min(rows // 10, 1_000_000)


def write_query(select, path):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        temp_path = path.with_name(f"unfinished-{path.name}")
        duckdb.execute(f"SET enable_progress_bar = false; COPY ({select}) TO '{temp_path}'")
        temp_path.replace(path)
    return path


def create_project(name, rows, suffix="csv", wide=False, checks=(), top=(), **dataset):
    """Write customers, the peers' suite and the equivalent project file. Return the directory."""
    directory = CACHE / name
    count = get_customer_count(rows)
    customers = f"SELECT format('K{{:08}}', i) AS customer_id FROM range({count}) AS t(i)"
    write_query(customers, directory / f"customers.{suffix}")
    numbers, codes = [f"n{k}" for k in range(33 * wide)], [f"c{k}" for k in range(11 * wide)]
    suite = {
        "filled": ["order_id", *numbers, *codes],
        "lists": {"status": ["paid", "refunded", "cancelled"], "currency": ["EUR"]}
        | dict.fromkeys(codes, ("ab", "cd", "ef")),
        "ranges": dict.fromkeys(["amount", *numbers], (0, 1000)),
        "rows": (10, 10**9),
        "total": (1, 10**12),
    }
    base_checks = [
        *({"type": "not_null", "column": column} for column in suite["filled"]),
        *({"type": "accepted_values", "column": c, "values": v} for c, v in suite["lists"].items()),
        *({"type": "range", "column": c, "min": 0, "max": 1000} for c in suite["ranges"]),
        {
            "type": "relationships",
            "column": "customer_id",
            "to": "customers",
            "field": "customer_id",
        },
        {"type": "row_count", "min": suite["rows"][0], "max": suite["rows"][1]},
        {"type": "metric", "metric": "sum(amount)", "min": 1, "max": suite["total"][1]},
    ]
    orders = {
        "export": "orders_{date}.csv",
        "settle": "0s",
        "grain": ["order_id"],
        "columns": {"order_date": "date"} | dict.fromkeys(suite["ranges"], "double"),
        "checks": [*base_checks, *checks],
    }
    project = {
        "references": {"customers": {"path": f"customers.{suffix}", "settle": "0s"}},
        "datasets": {"orders": orders | dataset},
    }
    (directory / "suite.json").write_text(json.dumps(suite))
    (directory / "nightgate.yml").write_text(json.dumps(project | dict(top)))
    delete_store(directory)
    return directory


def delete_store(directory):
    shutil.rmtree(directory / "nightgate-data", ignore_errors=True)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
