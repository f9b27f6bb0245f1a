import sys
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

from nightgate.core.errors import Fault, UsageError
from nightgate.ingest.sources import postgres, retries
from nightgate.ingest.sources.locations import (
    QuerySource,
    SourceOptions,
    describe_location,
    fetch_export,
    is_dated,
)

LOAD_DATE = date(2026, 1, 10)


@pytest.fixture
def save_query(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_DELAYS_SECONDS", (0,))

    def save_query(url, query, **options):
        location = QuerySource(url=url, query=query)
        [file] = fetch_export(
            location, SourceOptions(), LOAD_DATE, base=tmp_path, into=tmp_path / "in", **options
        )
        return file

    return save_query


def test_postgres_values_preserve_type_and_precision(postgres_url, save_query, read):
    query = """
        SELECT 9223372036854775807 AS big, 12345678901234567890.123456789 AS exact,
               1.5::numeric(8,2) AS money, 0.1::float8 + 0.2 AS double, true AS yes, {date} AS day,
               '2026-07-01 12:00+02'::timestamptz AS at, ' ' AS blank, '100%' AS share,
               '{"a": 1}'::jsonb AS nested, ARRAY[1, 2] AS list, NULL::int AS none;"""
    load = read(save_query(postgres_url, query))
    assert {name: value for name, [value] in load.values.items()} == {
        "big": 2**63 - 1,
        "exact": Decimal("12345678901234567890.123456789"),
        "money": Decimal("1.50"),
        "double": 0.1 + 0.2,
        "yes": True,
        "day": LOAD_DATE,
        "at": datetime(2026, 7, 1, 10, tzinfo=UTC),
        "blank": None,
        "share": "100%",
        "nested": '{"a": 1}',
        "list": "{1,2}",
        "none": None,
    }
    assert (load.columns["money"], load.columns["none"]) == ("decimal(8,2)", "integer")


def test_postgres_numeric_ignores_decimal_mark(postgres_url, save_query, read):
    file = save_query(postgres_url, "SELECT 1.234 AS x")
    assert read(file, columns={"x": "double"}, decimal_mark=",")["x"] == [1.234]


def test_postgres_date_parameter_uses_project_timezone(postgres_url, save_query, read):
    query = """SELECT current_query() AS sent FROM (SELECT '2026-01-09 23:00Z'::timestamptz AS at) t
               WHERE at::date = '{date}' -- a comment at the end"""
    assert read(save_query(postgres_url, query)).staged.row_count == 0
    assert read(save_query(postgres_url, query, timezone="Asia/Tokyo")).staged.row_count == 1
    assert is_dated(QuerySource(url=postgres_url, query=query))


def test_postgres_file_is_independent_of_row_order(postgres_url, save_query):
    query = "SELECT n FROM generate_series(1, 30000) n ORDER BY random()"
    assert (
        save_query(postgres_url, query).read_bytes() == save_query(postgres_url, query).read_bytes()
    )


def test_postgres_nan_and_infinity_are_not_converted(postgres_url, save_query, read):
    load = read(save_query(postgres_url, "SELECT 'NaN'::numeric AS x, 'infinity'::date AS d"))
    assert (load.raw("x"), load.raw("d")) == (["NaN"], ["infinity"])


@pytest.mark.parametrize(
    "query", ["SELEC 1", "SELECT 1) q; CREATE TABLE t(); SELECT * FROM (SELECT 1"]
)
def test_postgres_invalid_query_raises_usage_error(postgres_url, save_query, query):
    with pytest.raises(UsageError, match="PostgreSQL refused"):
        save_query(postgres_url, query)


def test_postgres_query_cannot_write(postgres_url, save_query):
    with pytest.raises(Fault, match="read-only"):
        save_query(postgres_url, "SELECT oid FROM pg_class FOR UPDATE")


def test_postgres_invalid_password_raises_redacted_fault(postgres_url, save_query):
    url = postgres_url.replace("dummy-secret", "wrong-secret")
    with pytest.raises(Fault, match="password authentication failed") as raised:
        save_query(url, "SELECT 1")
    assert "wrong-secret" not in str(raised.value) + describe_location(
        QuerySource(url=url, query=""), LOAD_DATE
    )


@pytest.mark.parametrize("password", ["sec@ret", "sec/ret", "sec%ret"])
def test_postgres_unescaped_password_is_redacted(save_query, closed_port, password):
    with pytest.raises(UsageError, match="%40") as raised:
        save_query(f"postgresql://gate:{password}@127.0.0.1:{closed_port}/db", "SELECT 1")
    assert "sec" not in str(raised.value)


def test_postgres_unreachable_server_raises_fault(save_query, closed_port):
    with pytest.raises(Fault, match="refused"):
        save_query(f"postgresql://gate:dummy@127.0.0.1:{closed_port}/db", "SELECT 1")


def test_postgres_missing_driver_names_install_command(save_query, closed_port, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(UsageError, match=r'pip install ".\[postgres\]"'):
        save_query(f"postgresql://127.0.0.1:{closed_port}/db", "SELECT 1")


@pytest.mark.parametrize("timezone", ["Europe/Paris", "America/New_York"])
def test_timestamptz_with_local_mean_time_offset(postgres_url, save_query, read, timezone):
    query = "SELECT '1900-01-01 00:00Z'::timestamptz AS a, '1800-01-01 00:00Z'::timestamptz AS b"
    assert read(save_query(postgres_url, query, timezone=timezone), timezone=timezone).values == {
        "a": [datetime(1900, 1, 1, tzinfo=UTC)],
        "b": [datetime(1800, 1, 1, tzinfo=UTC)],
    }


@pytest.mark.parametrize("query_timeout", [None, timedelta(milliseconds=100)])
def test_save_result_times_out_on_locked_table(postgres_url, tmp_path, monkeypatch, query_timeout):
    if query_timeout is None:
        monkeypatch.setattr(postgres, "DEFAULT_LOCK_TIMEOUT", timedelta(milliseconds=100))
    with pytest.importorskip("psycopg").connect(postgres_url) as connection:
        connection.execute("CREATE TABLE IF NOT EXISTS locked_orders (id int)")
        connection.commit()
        connection.execute("LOCK TABLE locked_orders")
        query = "SELECT * FROM locked_orders"
        with pytest.raises(Fault, match=r"timeout is 0\.1 s.*`query_timeout`"):
            postgres.save_result(
                postgres_url, query, LOAD_DATE, "UTC", tmp_path / "x", query_timeout
            )


def test_save_result_times_out_on_slow_query(postgres_url, tmp_path):
    query, query_timeout = "SELECT pg_sleep(60)", timedelta(milliseconds=100)
    with pytest.raises(Fault, match="statement timeout"):
        postgres.save_result(postgres_url, query, LOAD_DATE, "UTC", tmp_path / "x", query_timeout)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("'batch-' || {date}", "batch-2026-01-10"),
        ("DATE '{date}'", LOAD_DATE),
        ("'--' || '{date}'", "--2026-01-10"),
        ("/* it's */ {date} /* it's */", LOAD_DATE),
        (r"E'\'' || {date}", "'2026-01-10"),
        ("$q$'$q$ || {date}", "'2026-01-10"),
        ("1 -- it's for '{date}' or {date:%Y}\n", 1),
        ("1 /* outer /* inner */ 'x-{date}' */", 1),
    ],
)
def test_bind_date_skips_comments_and_literals(
    postgres_url, save_query, read, expression, expected
):
    query = f"SELECT {expression} AS x"
    assert read(save_query(postgres_url, query))["x"] == [expected]
    assert is_dated(QuerySource(url=postgres_url, query=query)) == (expected != 1)


@pytest.mark.parametrize(
    "expression",
    ["'b-{date}'", "'{date} 00:00'", "'{date}''s'", "'x''{date}'", "$${date}$$", '"t_{date}"'],
)
def test_query_rejects_date_inside_literal(expression):
    with pytest.raises(ValueError, match="bound parameter"):
        QuerySource(url="postgresql://127.0.0.1/db", query=f"SELECT {expression}")
