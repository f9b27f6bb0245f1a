"""The benchmark's suite in each peer: `python peers.py PEER ORDERS CUSTOMERS`.

It runs in the peer's own environment, and prints how many checks failed.
"""

import json
import os
import sys
from pathlib import Path

os.environ |= {"DO_NOT_TRACK": "1", "GX_ANALYTICS_ENABLED": "false", "OTEL_SDK_DISABLED": "true"}
peer, orders, customers = sys.argv[1:]
directory = Path(orders).resolve().parent
suite = json.loads((directory / "suite.json").read_text())
NOT_NULL_COLUMNS, LISTS, RANGES = suite["filled"], suite["lists"], suite["ranges"]
ROWS, TOTAL = suite["rows"], suite["total"]
USED_COLUMNS = sorted({"customer_id", *NOT_NULL_COLUMNS, *LISTS, *RANGES})
# A CSV is parsed once into a table. Parquet is queried in place.
RELATION = "table" if orders.endswith(".csv") else "view"


def load_duckdb():
    import duckdb

    db = duckdb.connect()
    db.execute("set enable_progress_bar = false")
    db.execute(f"create {RELATION} orders as select {', '.join(USED_COLUMNS)} from '{orders}'")
    db.execute(f"create {RELATION} customers as select customer_id from '{customers}'")
    return db


def load_frames(library, columns_key):
    if orders.endswith(".csv"):
        return library.read_csv(orders, **{columns_key: USED_COLUMNS}), library.read_csv(customers)
    return library.read_parquet(orders, columns=USED_COLUMNS), library.read_parquet(customers)


def count_failed_totals(rows, total):
    return (not ROWS[0] <= rows <= ROWS[1]) + (not TOTAL[0] <= total <= TOTAL[1])


def run_cuallee():
    from cuallee import Check

    db, check = load_duckdb(), Check(table_name="orders")
    check.is_unique("order_id")
    check.satisfies("customer_id", "customer_id in (from customers)")
    for name in NOT_NULL_COLUMNS:
        check.is_complete(name)
    for name in LISTS:
        check.is_contained_in(name, tuple(LISTS[name]))
    for name in RANGES:
        check.is_between(name, tuple(RANGES[name]))
    failing = (check.validate(db).violations > 0).sum()
    return failing + count_failed_totals(
        *db.sql("select count(*), sum(amount) from orders").fetchone()
    )


def run_dataframely():
    import dataframely as dy
    import polars as pl

    frame, parents = load_frames(pl, "columns")
    known = parents["customer_id"].implode()
    tests = {name: (lambda c, allowed=LISTS[name]: c.is_in(allowed)) for name in LISTS}
    tests |= {"order_id": lambda c: c.is_unique(), "customer_id": lambda c: c.is_in(known)}
    columns = {
        n: dy.String(nullable=n not in NOT_NULL_COLUMNS, check=test) for n, test in tests.items()
    }
    for name, (low, high) in RANGES.items():
        columns[name] = dy.Float64(nullable=name not in NOT_NULL_COLUMNS, min=low, max=high)
    failures = type("Orders", (dy.Schema,), columns).filter(frame)[1]
    return len(failures.counts()) + count_failed_totals(len(frame), frame["amount"].sum())


def run_pandera():
    import pandera.polars as pa
    import polars as pl

    frame, parents = load_frames(pl, "columns")
    known = pl.col("customer_id").is_in(parents["customer_id"].implode())
    tests = {name: pa.Check.isin(allowed) for name, allowed in LISTS.items()}
    tests |= {name: pa.Check.in_range(*bounds) for name, bounds in RANGES.items()}
    tests["customer_id"] = pa.Check(lambda data: data.lazyframe.select(known))
    columns = {
        name: pa.Column(
            checks=tests.get(name), nullable=name not in NOT_NULL_COLUMNS, unique=name == "order_id"
        )
        for name in USED_COLUMNS
    }
    failing = count_failed_totals(len(frame), frame["amount"].sum())
    try:
        pa.DataFrameSchema(columns).validate(frame, lazy=True)
    except pa.errors.SchemaErrors as errors:
        failing += len(errors.schema_errors)
    return failing


def run_great_expectations():
    import great_expectations as gx
    import pandas as pd
    from great_expectations import expectations as e

    frame, parents = load_frames(pd, "usecols")
    # A list of a million parents as an expectation's setting would be far slower than this join.
    frame["known"] = frame.customer_id.isin(parents.customer_id)
    context = gx.get_context(mode="ephemeral")
    expected = [
        e.ExpectColumnValuesToBeUnique(column="order_id"),
        e.ExpectColumnValuesToBeInSet(column="known", value_set=[True]),
        e.ExpectTableRowCountToBeBetween(min_value=ROWS[0], max_value=ROWS[1]),
        e.ExpectColumnSumToBeBetween(column="amount", min_value=TOTAL[0], max_value=TOTAL[1]),
        *(e.ExpectColumnValuesToNotBeNull(column=name) for name in NOT_NULL_COLUMNS),
        *(e.ExpectColumnValuesToBeInSet(column=name, value_set=LISTS[name]) for name in LISTS),
        *(
            e.ExpectColumnValuesToBeBetween(column=name, min_value=low, max_value=high)
            for name, (low, high) in RANGES.items()
        ),
    ]
    batch = context.data_sources.pandas_default.read_dataframe(frame)
    results = batch.validate(gx.ExpectationSuite("orders", expected)).results
    return sum(not result.success for result in results)


def run_soda():
    os.environ["HOME"] = str(directory)
    (directory / ".soda").mkdir(exist_ok=True)
    (directory / ".soda/config.yml").write_text("send_anonymous_usage_stats: false\n")
    from soda.scan import Scan

    checks = [
        "duplicate_count(order_id) = 0",
        "values in (customer_id) must exist in customers (customer_id)",
        f"row_count between {ROWS[0]} and {ROWS[1]}",
        f"sum(amount) between {TOTAL[0]} and {TOTAL[1]}",
        *(f"missing_count({name}) = 0" for name in NOT_NULL_COLUMNS),
        *({f"invalid_count({name}) = 0": {"valid values": LISTS[name]}} for name in LISTS),
        *(
            {f"invalid_count({name}) = 0": {"valid min": low, "valid max": high}}
            for name, (low, high) in RANGES.items()
        ),
    ]
    scan = Scan()
    scan.add_duckdb_connection(load_duckdb())
    scan.set_data_source_name("duckdb")
    scan.add_sodacl_yaml_str(json.dumps({"checks for orders": checks}))
    scan.execute()
    return len(scan.get_checks_fail())


def run_dbt(database=":memory:", relation=RELATION, columns=USED_COLUMNS):
    from dbt.cli.main import dbtRunner

    tests = {name: ["not_null"] * (name in NOT_NULL_COLUMNS) for name in USED_COLUMNS}
    tests["order_id"] += ["unique"]
    tests["customer_id"] += [{"relationships": {"to": "ref('customers')", "field": "customer_id"}}]
    for name in LISTS:
        tests[name] += [{"accepted_values": {"values": LISTS[name]}}]
    outside = "select 1 from {{{{ ref('orders') }}}} {} not between {} and {}"
    sql_tests = [("having count(*)", ROWS), ("having sum(amount)", TOTAL)]
    sql_tests += [(f"where {name}", bounds) for name, bounds in RANGES.items()]
    described = [{"name": name, "data_tests": column_tests} for name, column_tests in tests.items()]
    target = {"type": "duckdb", "path": database, "threads": os.cpu_count()}
    files = {
        "dbt_project.yml": {
            "name": "shop",
            "profile": "shop",
            "flags": {"send_anonymous_usage_stats": False},
            "models": {"+materialized": relation},
        },
        "profiles.yml": {"shop": {"target": "here", "outputs": {"here": target}}},
        "models/schema.yml": {"version": 2, "models": [{"name": "orders", "columns": described}]},
        "models/orders.sql": f"select {', '.join(columns)} from '{orders}'",
        "models/customers.sql": f"select customer_id from '{customers}'",
    } | {
        f"tests/t{index}.sql": outside.format(test, *bounds)
        for index, (test, bounds) in enumerate(sql_tests)
    }
    # The project stays between runs, so that dbt's parse cache is warm.
    project = directory / f"{peer}{Path(orders).suffix}"
    for name, content in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(content if isinstance(content, str) else json.dumps(content))
    path_options = ["--project-dir", str(project), "--profiles-dir", str(project)]
    results = (
        dbtRunner()
        .invoke(["build", "--log-level", "none", "--no-write-json", *path_options])
        .result
    )
    assert all(result.status in ("success", "pass", "fail") for result in results)
    return sum(result.status == "fail" for result in results)


def run_dbt_load():
    """Store every column in a table, then test it, as `nightgate run` does."""
    (directory / "dbt.duckdb").unlink(missing_ok=True)
    return run_dbt(str(directory / "dbt.duckdb"), "table", ["*"])


print(int(globals()[f"run_{peer}"]()))
