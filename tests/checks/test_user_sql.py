import json

import pytest


def evaluate_sql(workspace, check, top=""):
    suite = {"grain": [], "checks": [check | {"name": "c"}, {"type": "not_null", "column": "id"}]}
    workspace.write_suite(
        "\n".join(f"{key}: {json.dumps(value)}" for key, value in suite.items()), top
    )
    report = workspace.check("id\n1\n2\n")
    assert workspace.get_verdict(report, "not_null") == "pass"
    return workspace.get_verdict(report, "c")


@pytest.mark.parametrize(
    "query",
    [
        "select * from read_csv('{directory}/private.csv')",
        "select * from '{directory}/private.csv'",
        "select * from 'private.csv'",
        "select * from glob('{directory}/*')",
        "select * from read_parquet('{directory}/nightgate-data/tables/d/*.parquet')",
        "select * from query('select 1')",
        "copy d to '{directory}/private.csv'",
        "select 1; select 2",
        "select 1) union all (select 2",
        "drop view d",
        "set timezone = 'Asia/Tokyo'",
    ],
)
def test_sql_reads_only_tables_and_writes_nothing(workspace, monkeypatch, query):
    monkeypatch.chdir(workspace.directory)
    workspace.write_suite().load(1, "id\n0\n")
    private = workspace.write("private.csv", "x\n1\n")
    assert (
        evaluate_sql(
            workspace, {"type": "sql", "query": query.format(directory=workspace.directory)}
        )
        == "broken"
    )
    assert private.read_text() == "x\n1\n"


@pytest.mark.parametrize(
    ("check", "verdict"),
    [
        ({"type": "sql", "query": "select * from d -- all of it"}, "fail 2"),
        ({"type": "sql", "query": "with a as (from d) select * from a except from d;"}, "pass"),
        ({"type": "sql", "query": "from (describe d) where column_name[1] = '_'"}, "fail 1"),
        ({"type": "sql", "query": "from published.d where id not in (select k from r)"}, "fail 1"),
        ({"type": "expression", "sql": "id in (select k from r) -- known"}, "fail 1"),
        ({"type": "expression", "sql": "_load_date = '2026-01-10' and d.id <> ''"}, "pass"),
        ({"type": "expression", "sql": "cast('x' || id as integer) > 0"}, "broken"),
        ({"type": "expression", "sql": "no_such_column"}, "broken"),
        ({"type": "expression", "sql": "current_setting('TimeZone') = 'Asia/Tokyo'"}, "pass"),
    ],
)
def test_sql_check_visible_tables_and_columns(workspace, check, verdict):
    workspace.write_suite().load(1, "id\n0\n")
    workspace.write("r.csv", "k\n1\n")
    top = "timezone: Asia/Tokyo\nreferences: {r: {path: r.csv}}"
    assert evaluate_sql(workspace, check, top) == verdict


def test_sql_check_times_out(workspace):
    endless = "with recursive n(i) as (select 1 union all select i + 1 from n) from n where i < 0"
    assert (
        evaluate_sql(workspace, {"type": "sql", "query": endless}, "query_timeout: 2s") == "broken"
    )


def test_sql_check_applies_where(workspace):
    assert (
        evaluate_sql(workspace, {"type": "sql", "query": "select 1 from d", "where": "id = '2'"})
        == "fail 1"
    )


def test_sql_check_joins_published_table_on_first_load(workspace):
    query = "from d join published.d using (id)"
    assert evaluate_sql(workspace, {"type": "sql", "query": query}) == "pass"
