import json
import random
from pathlib import Path

import duckdb
import pytest

from nightgate.pipeline import maintenance
from nightgate.pipeline.materializer import OUTPUT_VIEW
from nightgate.pipeline.metrics import build_metric_view
from nightgate.warehouse.session import Session
from nightgate.warehouse.tables.catalog import open_warehouse

MODELS = {
    "sales": "SELECT d.*, town FROM d LEFT JOIN shops USING (id)",
    "daily": "WITH s AS (FROM sales) SELECT _load_date AS day, town, sum(n) n FROM s GROUP BY ALL",
    "joined": "SELECT d._load_date, sum(d.n * u.n) AS n FROM d JOIN u USING (id) GROUP BY 1",
    "running": "SELECT day, sum(sum(n)) OVER (ORDER BY day) AS n FROM daily GROUP BY day",
}
METRICS = {"total": ("d", "_load_date"), "by_day": ("daily", "day"), "latest": ("u", "_load_date")}
# Three months, so that loads add, rewrite and remove partitions.
DAY_NUMBERS = [30, 31, 32, 33, 60]


def write_project(workspace, models, metrics=None, **settings):
    dataset = {"settle": "0s", "columns": {"id": "integer", "n": "integer"}}
    project = {
        "references": {"shops": {"path": "shops.csv", "settle": "0s"}},
        "datasets": {
            "d": dataset | {"export": "d_{date}.csv", "grain": []},
            "u": dataset | {"export": "u_{date}.csv", "grain": ["id"], "mode": "upsert"},
        },
        "models": {name: {"sql": sql, "grain": []} for name, sql in models.items()},
        "metrics": {
            name: {
                "table": table,
                "date": column,
                "versions": [{"sql": "sum(n)", "effective": "2026-01-01"}],
            }
            for name, (table, column) in (metrics or {}).items()
        },
    }
    workspace.write("nightgate.yml", json.dumps(project | settings))
    workspace.write("shops.csv", "id,town\n1,Ayr\n2,Bath\n")


def load_rows(workspace, dataset, day_number, rows):
    text = "id,n\n" + "".join(f"{key},{value}\n" for key, value in rows)
    workspace.write_export(day_number, text, dataset)
    [report] = workspace.run(day_number, datasets=[dataset])
    assert report.passed, report.failed


def get_data_files(workspace, table):
    return maintenance.read_store(workspace.gate.load_project()).get_data_files(table)


def compute_from_scratch(workspace, loads):
    """Return the rows of each derived table, as plain views over `loads` give them."""
    project = workspace.gate.load_project()
    with duckdb.connect() as database:
        database.execute("CREATE TABLE loads (name TEXT, id BIGINT, n BIGINT, _load_date DATE)")
        for (name, day_number), rows in loads.items():
            values = (f"('{name}', {k}, {n}, '{workspace.get_date(day_number)}')" for k, n in rows)
            database.execute(f"INSERT INTO loads VALUES {', '.join(values)}")
        select = "SELECT id, n, _load_date FROM loads WHERE name ="
        queries = {
            "d": f"{select} 'd'",
            "u": f"{select} 'u' QUALIFY _load_date = max(_load_date) OVER (PARTITION BY id)",
            "shops": f"FROM '{workspace.directory}/shops.csv'",
            **MODELS,
            **{f"metrics.{name}": build_metric_view(project, name).sql for name in METRICS},
        }
        database.execute("CREATE SCHEMA metrics")
        for name, sql in queries.items():
            database.execute(f"CREATE VIEW {name} AS {sql}")
        del queries["shops"]
        return {name: database.sql(f"FROM {name} ORDER BY ALL").fetchall() for name in queries}


@pytest.mark.parametrize("seed", [1, 2])
def test_incremental_rows_equal_full_recomputation(workspace, seed):
    generator, loads = random.Random(seed), {}
    write_project(workspace, MODELS, METRICS)
    changes = [("u", 30), ("d", 31)]
    changes += [(generator.choice("du"), generator.choice(DAY_NUMBERS)) for _ in range(9)]
    for index, (dataset, day_number) in enumerate(changes):
        if (dataset, day_number) in loads and generator.random() < 0.5:
            workspace.gate.retract(dataset, workspace.get_date(day_number), "wrong")
            del loads[dataset, day_number]
        else:
            keys = generator.sample(range(4), 2)
            loads[dataset, day_number] = [(key, generator.randrange(10**6)) for key in keys]
            load_rows(workspace, dataset, day_number, loads[dataset, day_number])
        if index:
            expected = compute_from_scratch(workspace, loads)
            with open_warehouse(workspace.home / "warehouse.duckdb") as dashboard:
                for name, rows in expected.items():
                    assert dashboard.sql(f"FROM {name} ORDER BY ALL").fetchall() == rows, name


@pytest.fixture
def executed_sql(monkeypatch):
    """Record every statement that a session executes."""
    statements, open_cursor = [], Session._open_cursor

    def record_statement(session, sql):
        statements.append(sql)
        return open_cursor(session, sql)

    monkeypatch.setattr(Session, "_open_cursor", record_statement)
    return statements


def count_computations(statements, sql):
    prefix = f'CREATE OR REPLACE VIEW "{OUTPUT_VIEW}"'
    return sum(statement.startswith(prefix) and sql in statement for statement in statements)


def test_newest_load_reads_no_older_load(workspace, executed_sql):
    write_project(workspace, {"sales": MODELS["sales"]}, {"total": METRICS["total"]})
    for dataset in "du":
        load_rows(workspace, dataset, 31, [(1, 10), (2, 20)])
    old_files = [file for name in "du" for file in get_data_files(workspace, name).values()]
    january_file = get_data_files(workspace, "derived.sales")["2026-01"]
    executed_sql.clear()
    for dataset in "du":
        load_rows(workspace, dataset, 32, [(2, 5)])
    assert count_computations(executed_sql, MODELS["sales"]) == 1
    # Only the checks' baselines may read an older load.
    scans = [sql for sql in executed_sql if any(file in sql for file in old_files)]
    assert all("_nightgate_past" in sql for sql in scans)
    assert get_data_files(workspace, "derived.sales")["2026-01"] == january_file
    assert workspace.query("SELECT id, n FROM u ORDER BY id") == [(1, 10), (2, 5)]


def test_model_is_computed_once_per_group_load(workspace, executed_sql):
    write_project(workspace, {"m": MODELS["joined"]}, groups={"g": {"datasets": ["d", "u"]}})
    for day_number in (1, 2):
        for dataset in "du":
            workspace.write_export(day_number, f"id,n\n1,{day_number}\n", dataset)
    assert workspace.run_for_outcomes(1, 2) == " ".join(["published"] * 4)
    assert count_computations(executed_sql, MODELS["joined"]) == 2
    assert workspace.query("SELECT sum(n) FROM m") == [(6,)]
    workspace.gate.retract("d", workspace.get_date(2), "wrong")
    assert workspace.query("SELECT sum(n) FROM m") == [(1,)]


def test_upsert_mode_change_drops_derived_table(workspace):
    workspace.write_suite("grain: [id]\nmode: upsert").load(1, "id\n1\n")
    workspace.load(2, "id,n\n1,2\n")
    assert workspace.query("SELECT id, n FROM d") == [("1", "2")]
    workspace.write_suite("grain: []").load(3, "id,n\n1,3\n")
    assert workspace.query("SELECT count(*) FROM d") == [(3,)]
    assert not get_data_files(workspace, "derived.d")


def test_unchanged_reference_is_stored_once(workspace):
    write_project(workspace, {"sales": MODELS["sales"]})
    load_rows(workspace, "d", 1, [(1, 10)])
    files = get_data_files(workspace, "shops")
    load_rows(workspace, "d", 2, [(1, 20)])
    assert get_data_files(workspace, "shops") == files
    workspace.write("shops.csv", "id,town\n1,York\n")
    load_rows(workspace, "d", 3, [(1, 30)])
    assert workspace.query("SELECT town, sum(n) FROM sales GROUP BY 1") == [("York", 60)]


def test_volatile_model_is_recomputed_on_every_run(workspace, capsys):
    write_project(workspace, {"m": "SELECT now()::TEXT AS t FROM d", "copy": "FROM m"})
    load_rows(workspace, "d", 1, [(1, 10)])
    [(before,)] = workspace.query("FROM copy")
    workspace.run(1, datasets=["d"])
    assert workspace.query("FROM copy") == workspace.query("FROM m") != [(before,)]
    assert (
        "now()"
        in workspace.query("SELECT why FROM nightgate.status WHERE table_name = 'copy'")[0][0]
    )
    assert workspace.run_command("validate") == 0
    assert "now() is evaluated at each run" in " ".join(capsys.readouterr().out.split())


def test_unbuildable_model_gives_readers_error(workspace):
    write_project(workspace, {"m": "SELECT CAST(sum(n) AS TINYINT) AS n FROM d"})
    load_rows(workspace, "d", 1, [(1, 10)])
    with open_warehouse(workspace.home / "warehouse.duckdb") as dashboard:
        assert dashboard.sql("FROM m").fetchall() == [(10,)]
        workspace.write_export(2, "id,n\n1,1000\n")
        assert workspace.run_for_outcomes(2, datasets=["d"]) == "quarantined"
        workspace.gate.release("d", workspace.get_date(2), "needed")
        with pytest.raises(duckdb.Error):
            dashboard.sql("FROM m").fetchall()
    with pytest.raises(duckdb.Error, match="m cannot be built"):
        workspace.query("SELECT count(*) FROM m")
    workspace.gate.retract("d", workspace.get_date(2), "wrong")
    assert workspace.query("FROM m") == [(10,)]


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b"PAR1")])
def test_damaged_derived_file_is_recomputed(workspace, damage):
    write_project(workspace, {})
    load_rows(workspace, "u", 1, [(1, 10)])
    damage(Path(get_data_files(workspace, "derived.u")["_all"]))
    load_rows(workspace, "u", 2, [(2, 20)])
    assert workspace.query("SELECT id, n FROM u ORDER BY id") == [(1, 10), (2, 20)]


def test_model_keeps_types_that_parquet_lacks(workspace):
    columns = """10::HUGEINT * 9007199254740993 AS a, -INTERVAL 1500 MICROSECOND AS b,
        [9007199254740993::HUGEINT] AS c, {'Key': 'x', 'n': 1.5} AS d, NULL AS e, 1::TINYINT AS f,
        '101'::BIT AS g, TIME '10:00:00.000001' AS h, MAP {'k': 1} AS i, '[1]'::JSON AS j,
        ['{}'::JSON] AS k, union_value(x := 1) AS l, [1, 2]::INT[2] AS m, 'a'::BLOB AS o,
        TIMESTAMP_NS '2026-01-01 00:00:00.000000001' AS p, TIMESTAMP_S '2026-01-01' AS q"""
    write_project(workspace, {"m": f"SELECT {columns} FROM d"})
    load_rows(workspace, "d", 1, [(1, 10)])
    query = "SELECT COLUMNS(*)::TEXT, typeof(COLUMNS(*)) FROM"
    expected = workspace.query(f"{query} (SELECT {columns.replace('NULL', 'NULL::INT')})")
    assert workspace.query(f"{query} m") == expected


def test_build_error_of_published_sql_omits_rotated_variable(workspace, monkeypatch):
    sql = "SELECT CAST(if(count(*) = 1, '${SALT}', '1') AS INTEGER) AS n FROM d"
    models = {"m": {"sql": sql, "grain": []}, "n": {"sql": "FROM m", "grain": []}}
    monkeypatch.setenv("SALT", "previous-secret")
    workspace.write_suite(top=f"models: {json.dumps(models)}").write_row_counts(2, 1)
    workspace.run(1, 2)
    monkeypatch.setenv("SALT", "current-secret")
    workspace.gate.retract("d", workspace.get_date(1), "wrong")
    for name in models:
        with pytest.raises(duckdb.Error, match="cannot be built") as error:
            workspace.query(f"FROM {name}")
        assert "secret" not in str(error.value)


def test_status_of_model_over_removed_dataset_is_stale(workspace):
    workspace.write_suite(top="models: {m: {sql: FROM d, grain: []}}").load(1, "id\n1\n")
    path = workspace.directory / "nightgate.yml"
    path.write_text(path.read_text().replace("  d:\n", "  other:\n"))
    workspace.run(1)
    query = "SELECT state, why FROM nightgate.status WHERE table_name = 'm'"
    assert workspace.query(query) == [("stale", "It reads d, which the project file lacks.")]
