import pytest

from nightgate.pipeline.maintenance import read_store
from nightgate.pipeline.status import get_recorded_status

PROJECT = """
references: {shops: {path: shops.csv}}
models:
  by_town:
    sql: select town, sum(amount) as amount from sales group by town
    grain: [town]
    checks: [{type: reconcile, metric: sum(amount), to: d}]
  sales:
    sql: select d.*, town from d join shops using (shop)
    grain: [id]
metrics:
  revenue:
    table: sales
    versions:
      - {sql: sum(amount), effective: 2026-01-01}
      - {sql: sum(amount) - 1, effective: 2026-01-02, note: net of fees}
"""
TOWNS = "SELECT town, amount FROM by_town ORDER BY town"


@pytest.fixture
def shop(workspace):
    workspace.write("shops.csv", "shop,town\na,Ayr\nb,Bath\n")
    workspace.write_suite("grain: [id]\ncolumns: {amount: integer}", PROJECT)
    assert workspace.load(1, "id,shop,amount\n1,a,10\n2,b,20\n").passed
    return workspace


def test_model_with_join_fanout_holds_load(shop):
    shop.write("shops.csv", "shop,town\na,Ayr\na,Alloa\nb,Bath\n")
    report = shop.load(2, "id,shop,amount\n3,a,5\n")
    assert [result.name for result in report.failed] == [
        "sales: id unique",
        "by_town: sum(amount) agrees with d",
    ]
    assert shop.query(TOWNS) == [("Ayr", 10), ("Bath", 20)]
    assert [status.state for status in shop.gate.status()] == ["held"] * 3
    shop.write("shops.csv", "shop,town\na,Alloa\nb,Bath\n")
    assert shop.rerun(2)[0].passed
    assert shop.query(TOWNS) == [("Alloa", 15), ("Bath", 20)]


def test_decision_notes_describe_model_changes(shop):
    shop.load(2, "id,shop,amount\n3,a,5\n4,unknown,1\n")
    released = " ".join(shop.gate.release("d", shop.get_date(2), "a new shop").notes)
    assert "The model sales goes from 2 to 3 rows." in released
    assert "and fails sum(amount) agrees with d" in released
    (shop.directory / "shops.csv").unlink()
    retracted = shop.gate.retract("d", shop.get_date(1), "wrong").notes
    assert "The model sales goes from 3 to 1 row." in retracted


def test_metric_view_includes_previous_version(shop):
    shop.load(2, "id,shop,amount\n3,a,5\n")
    columns = "value, previous_value, as_reported, version_in_force"
    assert shop.query(f"SELECT {columns} FROM metrics.revenue ORDER BY date") == [
        (29, 30, 30, 1),
        (4, 5, 4, 2),
    ]
    shop.gate.note("revenue", shop.get_date(1), "opening day")
    assert shop.query("""
        SELECT value, text FROM metrics.revenue JOIN nightgate.annotations USING (date)
        WHERE table_name = 'revenue' AND text NOT LIKE 'Version 1%' ORDER BY date""") == [
        (29, "opening day"),
        (4, "Version 2: net of fees"),
    ]


@pytest.mark.parametrize(
    ("sql", "towns", "problems"),
    [("upper(town) as town", ["AYR", "BATH"], 0), ("no_such_column", ["Ayr", "Bath"], 2)],
)
def test_changed_model_is_published_only_if_passing(shop, sql, towns, problems):
    shop.write_suite(
        "grain: [id]\ncolumns: {amount: integer}", PROJECT.replace("d.*, town", f"d.*, {sql}")
    )
    shop.run(1)
    assert [town for town, _ in shop.query(TOWNS)] == towns
    assert len(shop.problems) == problems


def test_model_with_empty_dataset_is_skipped(workspace):
    workspace.write(
        "nightgate.yml",
        """
datasets:
  d: {export: "d_{date}.csv", grain: [id]}
  e: {export: "e_{date}.csv", grain: [id], mode: snapshot}
models:
  m: {sql: "select id, x, y from d join e using (id)", grain: [id]}""",
    )
    workspace.write_export(1, "id,x\n1,a\n")
    workspace.write_export(1, "id,y\n1,b\n", "e")
    assert [workspace.get_verdict(report, "builds") for report in workspace.run(1)] == [
        "skipped",
        "pass",
    ]
    assert workspace.query("FROM m") == [("1", "a", "b")]


def load_with_model(workspace, sql, grain="[]", extra_settings=""):
    columns = "{t: timestamptz, mail: {private: true}}"
    top = (
        f"timezone: Asia/Tokyo\nmodels:\n  m:\n    grain: {grain}\n    sql: {sql}\n{extra_settings}"
    )
    workspace.write_suite(f"grain: []\ncolumns: {columns}", top)
    return workspace.load(1, "t,mail\n2026-01-01T01:00:00+09,a@b.c\n2026-01-01T23:00:00+09,a@b.c\n")


def test_model_and_metric_dates_use_project_time_zone(workspace):
    metric = "metrics: {n: {table: d, date: t, versions: [{sql: count(*), effective: 2026-01-01}]}}"
    assert load_with_model(workspace, "select t::date from d", extra_settings=metric).passed
    assert workspace.query("SET TimeZone = 'UTC'; SELECT DISTINCT * FROM m") == [
        (workspace.get_date(1),)
    ]
    assert workspace.query("SET TimeZone = 'UTC'; SELECT date, value FROM metrics.n") == [
        (workspace.get_date(1), 2)
    ]


def test_model_redacts_renamed_private_column(workspace):
    report = load_with_model(workspace, "select mail as who from d", "[who]")
    assert report.failed_count == 1
    assert "a@b.c" not in str(report.to_dict())
    workspace.gate.release("d", workspace.get_date(1), "twins")
    statuses = get_recorded_status(
        workspace.gate.load_project(), read_store(workspace.gate.load_project())
    )
    assert statuses[1].why == "It fails its checks: who unique."


@pytest.mark.parametrize("newest_file_exists", [True, False])
def test_restating_old_date_keeps_newest_dated_reference(workspace, newest_file_exists):
    workspace.write_suite(
        "grain: [id]\ncolumns: {amount: integer}",
        PROJECT.replace("shops.csv", "'shops_{date}.csv'"),
    )
    workspace.write_export(1, "shop,town\na,Ayr\n", "shops")
    newest = workspace.write_export(2, "shop,town\na,Ayr\nb,Bath\n", "shops")
    workspace.load(1, "id,shop,amount\n1,a,10\n")
    workspace.load(2, "id,shop,amount\n2,b,20\n")
    if not newest_file_exists:
        newest.unlink()
    assert workspace.load(1, "id,shop,amount\n1,a,11\n").passed
    assert workspace.query(TOWNS) == [("Ayr", 11), ("Bath", 20)]


def test_change_alert_reports_metric_on_model(shop, webhook):
    alerts = f"alerts: [{{url: '{webhook.url}', audience: stakeholders}}]"
    shop.write_suite("grain: [id]\ncolumns: {amount: integer}", PROJECT + alerts)
    shop.load(1, "id,shop,amount\n1,a,10\n2,b,50\n")
    assert "revenue changes on 2026-01-01 from 29 to 59." in webhook.received[-1]["message"]
    shop.gate.retract("d", shop.get_date(1), "wrong")
    assert "revenue changes on 2026-01-01 from 59 to none." in webhook.received[-1]["message"]


@pytest.mark.parametrize(("table", "column"), [("d", "t"), ("m", "renamed")])
def test_metric_sql_uses_project_time_zone(workspace, table, column):
    version = f"{{sql: max(hour({column})), effective: 2026-01-01}}"
    metric = f"metrics: {{n: {{table: {table}, versions: [{version}]}}}}"
    assert load_with_model(
        workspace, "select t as renamed, _load_date from d", extra_settings=metric
    ).passed
    assert workspace.query("SET TimeZone = 'UTC'; SELECT value FROM metrics.n") == [(23,)]
