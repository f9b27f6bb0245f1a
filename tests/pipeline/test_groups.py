"""Datasets that are evaluated, published and decided together."""

import json
from datetime import UTC, datetime

import pytest

from nightgate.core.errors import UsageError
from nightgate.pipeline import extraction
from nightgate.pipeline.maintenance import read_store
from nightgate.warehouse.store import Commit

PROJECT = """
groups: {shop: {datasets: [orders, lines]}}
datasets:
  orders:
    export: orders_{date}.csv
    grain: [order_id]
    columns: {total: integer}
    checks:
      - {name: totals, type: reconcile, metric: sum(total), to: lines, reference: sum(amount)}
      - {name: positive, type: range, column: total, min: 1}
    # orders
  lines:
    export: lines_{date}.csv
    grain: [order_id, sku]
    columns: {amount: integer}
    checks:
      - {name: parent, type: relationships, column: order_id, to: orders, field: order_id}
      - {name: known, type: accepted_values, column: sku, values: [x, y]}
    # lines
"""
TOTALS = "SELECT (SELECT sum(total) FROM orders), (SELECT sum(amount) FROM lines)"


@pytest.fixture
def shop(workspace):
    write_project(workspace)
    return workspace


def write_project(workspace, top="", orders="", lines=""):
    text = PROJECT.replace("# orders", orders).replace("# lines", lines)
    workspace.write("nightgate.yml", text + top)


def write_exports(workspace, day_number, orders=None, lines=None):
    if orders:
        workspace.write_export(day_number, f"order_id,total\n{orders}\n", "orders")
    if lines:
        workspace.write_export(day_number, f"order_id,sku,amount\n{lines}\n", "lines")


def run_exports(workspace, day_number, orders=None, lines=None, **options):
    write_exports(workspace, day_number, orders, lines)
    return workspace.run_for_outcomes(day_number, **options)


def get_outcomes(workspace):
    return " ".join(report.outcome for report in workspace.gate.loads("shop"))


def list_failures(workspace, name, day_number=1):
    report = workspace.gate.show(name, workspace.get_date(day_number))
    return [result.name for result in report.failed]


def release(workspace, name, day_number=1, **options):
    return workspace.gate.release(name, workspace.get_date(day_number), "checked", **options)


def list_accepted(workspace):
    ledger = read_store(workspace.gate.load_project()).ledger
    names = ("orders", "lines")
    return [name for name in names if any(load.accepted for load in ledger.list_loads(name))]


@pytest.mark.parametrize("name", ["shop", "orders", "lines"])
def test_run_with_group_or_member_name_publishes_group(shop, name):
    assert run_exports(shop, 1, "A,30", "A,x,10\nA,y,20", datasets=[name]) == "published published"
    assert shop.query(TOTALS) == [(30, 30)]


def test_rerun_with_fixed_file_publishes_held_group(shop):
    assert run_exports(shop, 1, "A,5", "A,z,5") == "quarantined quarantined"
    assert (list_failures(shop, "orders"), list_failures(shop, "lines")) == (["group"], ["known"])
    assert shop.query(TOTALS) == [(None, None)]
    fixed = shop.write("fixed.csv", "order_id,sku,amount\nA,x,5\n")
    shop.rerun(1, dataset="lines", files=[fixed])
    assert shop.query(TOTALS) == [(5, 5)]
    assert list_accepted(shop) == ["orders", "lines"]


def test_run_with_late_member_uses_held_copy(shop):
    assert run_exports(shop, 1, "A,5") == "quarantined missing"
    (shop.directory / "orders_2026-01-01.csv").unlink()
    assert run_exports(shop, 1, lines="A,x,5") == "published published"


def test_run_with_unreachable_member_holds_other_export(shop, monkeypatch):
    fetch_delivery = extraction.fetch_delivery

    def fail_for_lines(source, *arguments, **options):
        if "lines" in str(source):
            raise OSError("connection reset")
        return fetch_delivery(source, *arguments, **options)

    monkeypatch.setattr(extraction, "fetch_delivery", fail_for_lines)
    assert run_exports(shop, 1, "A,5", "A,x,5") == "quarantined missing"


def test_publication_with_failing_second_member_publishes_nothing(shop, monkeypatch):
    put = Commit.put

    def fail_for_lines(commit, table, *arguments, **options):
        if table == "lines":
            raise OSError("disk full")
        return put(commit, table, *arguments, **options)

    monkeypatch.setattr(Commit, "put", fail_for_lines)
    assert run_exports(shop, 1, "A,5", "A,x,5") == "missing missing"
    assert shop.query(TOTALS) == [(None, None)]


def test_release_of_failing_member_publishes_and_accepts_other(shop):
    run_exports(shop, 1, "A,5", "A,z,5")
    assert release(shop, "orders").outcome == "quarantined"
    assert release(shop, "lines").outcome == "released"
    assert get_outcomes(shop) == "published released"
    assert list_accepted(shop) == ["orders"]


def test_release_while_other_member_fails_survives_until_publication(shop):
    run_exports(shop, 1, "A,0", "A,z,0")
    assert release(shop, "orders", new_normal=True).outcome == "quarantined"
    assert shop.run_for_outcomes(1) == "quarantined quarantined"
    assert run_exports(shop, 1, lines="A,x,0") == "released published"
    assert len(shop.gate.show("orders", shop.get_date(1)).decisions) == 1
    assert list_accepted(shop) == ["orders", "lines"]


@pytest.mark.parametrize(
    ("orders", "lines"), [(None, "A,x,7"), ("A,-1", "A,x,-1")], ids=["new failure", "new export"]
)
def test_waiver_covers_only_released_export_and_failures(shop, orders, lines):
    run_exports(shop, 1, "A,0", "A,z,0")
    release(shop, "orders")
    assert run_exports(shop, 1, orders, lines) == "quarantined quarantined"


def test_release_with_group_name_waives_every_member(shop):
    run_exports(shop, 1, "A,0", "A,z,0")
    release(shop, "shop")
    assert get_outcomes(shop) == "released released"


def test_release_with_missing_member_publishes_nothing(shop):
    run_exports(shop, 1, "A,5")
    assert release(shop, "shop").outcome == "quarantined"
    assert shop.query(TOTALS) == [(None, None)]


@pytest.mark.parametrize("name", ["shop", "orders", "lines"])
def test_restatement_that_breaks_published_member_is_held_until_release(shop, name):
    run_exports(shop, 1, "A,5", "A,x,5")
    run_exports(shop, 1, "A,6", "A,x,6")
    assert run_exports(shop, 1, lines="A,x,7") == "published quarantined"
    assert list_failures(shop, "lines") == ["orders: totals"]
    assert shop.query(TOTALS) == [(6, 6)]
    release(shop, name)
    assert shop.query(TOTALS) == [(6, 7)]


def test_restatement_of_one_member_after_other_publishes_both(shop):
    run_exports(shop, 1, "A,5", "A,x,5")
    assert run_exports(shop, 1, "A,6") == "quarantined published"
    assert run_exports(shop, 1, lines="A,x,6") == "published published"
    assert shop.query(TOTALS) == [(6, 6)]


@pytest.mark.parametrize("name", ["shop", "lines"])
def test_release_after_joint_restatement_restores_every_member(shop, name):
    run_exports(shop, 1, "A,5", "A,x,5")
    run_exports(shop, 1, "A,6", "A,x,6")
    release(shop, name)
    assert shop.query(TOTALS) == [(5, 5)]


def test_release_with_group_name_undoes_only_last_restatement(shop):
    run_exports(shop, 1, "A,5", "A,x,5")
    run_exports(shop, 1, "A,6", "A,x,6")
    run_exports(shop, 1, lines="A,y,6")
    release(shop, "shop")
    assert shop.query("SELECT total, sku, amount FROM orders, lines") == [(6, "x", 6)]


def test_release_of_each_member_in_turn_keeps_restatement(shop):
    run_exports(shop, 1, "A,5", "A,x,5")
    run_exports(shop, 1, "A,6", "A,z,6")
    release(shop, "lines")
    with pytest.raises(UsageError, match="nothing to release"):
        release(shop, "orders")
    assert shop.query(TOTALS) == [(6, 6)]


def test_retract_and_release_of_member_apply_to_group(shop):
    run_exports(shop, 1, "A,5", "A,x,5")
    shop.gate.retract("lines", shop.get_date(1), "wrong")
    assert shop.run_for_outcomes(1) == "retracted retracted"
    assert shop.query(TOTALS) == [(None, None)]
    release(shop, "orders")
    assert shop.query(TOTALS) == [(5, 5)]


def test_run_after_discard_holds_new_rows_until_release(shop):
    run_exports(shop, 1, "A,5", "A,z,5")
    shop.gate.discard("orders", shop.get_date(1), "wrong")
    assert get_outcomes(shop) == "discarded discarded"
    assert run_exports(shop, 1, lines="A,x,5") == "discarded quarantined"
    release(shop, "orders")
    assert shop.query(TOTALS) == [(5, 5)]


def test_release_of_retracted_member_while_other_fails_changes_nothing(shop):
    run_exports(shop, 1, "A,5", "A,x,5")
    shop.gate.retract("shop", shop.get_date(1), "wrong")
    run_exports(shop, 1, lines="A,z,5")
    with pytest.raises(UsageError, match="lines fails known"):
        release(shop, "orders")
    assert get_outcomes(shop) == "retracted quarantined"


def test_checks_do_not_see_rows_that_other_member_sets_aside(shop):
    shop.write("nightgate.yml", PROJECT.replace("min: 1}", "min: 1, set_aside: 1}"))
    assert run_exports(shop, 1, "A,5\nB,0", "A,x,5\nB,x,0") == "quarantined quarantined"
    assert list_failures(shop, "lines") == ["parent"]


def test_model_sees_every_candidate_and_one_release_waives_it(shop):
    model = """models:
  sales:
    sql: SELECT order_id, sku FROM orders JOIN lines USING (order_id)
    grain: [order_id, sku]
    checks: [{type: row_count, min: 1, max: 1}]
"""
    write_project(shop, model)
    assert run_exports(shop, 1, "A,5", "A,x,5") == "published published"
    assert run_exports(shop, 2, "B,5", "B,x,5") == "quarantined quarantined"
    release(shop, "lines", 2)
    assert shop.query("SELECT count(*) FROM sales") == [(2,)]


def test_checks_see_other_member_with_changed_column_type(shop):
    shop.write("nightgate.yml", PROJECT.replace("{amount: integer}", "{amount: double}"))
    run_exports(shop, 1, "A,5", "A,x,5")
    shop.write("nightgate.yml", PROJECT)
    assert run_exports(shop, 2, "B,6", "B,x,6") == "published published"
    assert shop.query(TOTALS) == [(11, 11)]


def test_sql_check_reads_candidate_and_published_load_is_checked_again(shop):
    query = (
        "FROM orders WHERE order_id NOT IN (SELECT order_id FROM published.lines WHERE sku = 'x')"
    )
    check = f'- {{name: sold, type: sql, query: "{query}"}}\n      - {{name: positive'
    shop.write("nightgate.yml", PROJECT.replace("- {name: positive", check))
    assert run_exports(shop, 1, "A,5", "A,x,5") == "published published"
    file = shop.write("new.csv", "order_id,sku,amount\nA,y,5\n")
    report = shop.gate.check("lines", file, date=shop.get_date(1))
    assert [(result.name, result.status) for result in report.failed] == [("orders: sold", "fail")]


def test_investigate_with_group_name_marks_every_member(shop):
    run_exports(shop, 1, "A,5", "A,x,5")
    shop.gate.investigate("shop", "totals look low")
    assert all("Under investigation" in str(table) for table in shop.gate.status())


def test_report_only_with_missing_member_holds_group(shop):
    assert run_exports(shop, 1, "A,5", report_only=True) == "quarantined missing"
    assert run_exports(shop, 1, lines="A,z,5", report_only=True) == "published published"


def test_nightly_run_waits_for_latest_due_time(shop):
    write_project(shop, orders='due: "02:00"', lines='due: "06:00"')
    write_exports(shop, 1, "A,5", "A,x,5")
    write_exports(shop, 2, "B,5")
    reports = shop.run(now=datetime(2026, 1, 2, 3, tzinfo=UTC))
    assert [(report.date.day, report.outcome) for report in reports] == [(1, "published")] * 2
    write_exports(shop, 2, lines="B,x,5")
    assert shop.run_for_outcomes(current_day=2) == "published published"


def write_plain_project(workspace, top="groups: {g: {datasets: [a, b]}}", b=""):
    workspace.write(
        "nightgate.yml",
        f"""{top}
datasets:
  a: {{export: "a_{{date}}.csv", grain: [id]}}
  b: {{export: "b_{{date}}.csv", grain: [id], {b}}}
""",
    )


def test_member_not_expected_on_date_does_not_hold_group(workspace):
    write_plain_project(workspace, b="expected: [mon]")
    workspace.write_export(1, "id\n1\n", "a")
    assert workspace.run_for_outcomes(1) == "published"


def test_member_added_later_does_not_hold_earlier_restatement(workspace):
    write_plain_project(workspace, top="")
    workspace.write_export(1, "id\n1\n", "a")
    workspace.run(1, datasets=["a"])
    write_plain_project(workspace)
    workspace.write_export(1, "id\n2\n", "a")
    assert workspace.run_for_outcomes(1) == "published"
    assert workspace.query("SELECT id FROM a") == [("2",)]


def test_held_group_sends_one_alert_per_route(shop, webhook):
    routes = f"alerts: ['{webhook.url}/all', {{url: '{webhook.url}/orders', datasets: [orders]}}]"
    write_project(shop, routes)
    run_exports(shop, 1, "A,5", "A,z,5")
    shop.run(1)
    everything, orders = webhook.received
    assert everything["title"] == "Nightgate: lines 2026-01-01 is held"
    assert "orders is held with it" in everything["message"]
    assert orders["title"] == "Nightgate: orders 2026-01-01 is held"
    assert "lines fails known" in orders["message"]


def test_commands_with_group_name_print_every_member(shop, capsys):
    write_exports(shop, 1, "A,5", "A,z,5")
    write_exports(shop, 2, "B,5", "B,x,5")
    shop.run(1)

    def list_outcomes(*arguments):
        shop.run_command(*arguments, "--json")
        reports = map(json.loads, capsys.readouterr().out.splitlines())
        return " ".join(report["outcome"] for report in reports)

    assert list_outcomes("show", "shop", "2026-01-01") == "quarantined quarantined"
    assert list_outcomes("release", "shop", "2026-01-01", "--reason", "r") == "published released"
    assert list_outcomes("retract", "shop", "2026-01-01", "--reason", "r") == "retracted retracted"
    backtest = list_outcomes("backtest", "shop", "--from", "2026-01-01", "--to", "2026-01-02")
    assert backtest == "quarantined published quarantined published"
    shop.run_command("backtest", "orders", "--from", "2026-01-01", "--to", "2026-01-01")
    assert "together with lines" in " ".join(capsys.readouterr().out.split())


def test_sql_check_reads_other_member_load_by_name(workspace):
    query = "SELECT count(*) FROM lines HAVING count(*) != 1"
    write_project(workspace, orders=f"  - {{name: one line, type: sql, query: {query}}}")
    assert workspace.run_command("validate") == 0
    assert run_exports(workspace, 1, "a,10", "a,x,10") == "published published"
    assert run_exports(workspace, 2, "b,20", "b,x,20") == "published published"
    write_exports(workspace, 2, lines="b,x,5\nb,y,15")
    workspace.run(2)
    assert list_failures(workspace, "lines", 2) == ["orders: one line"]
    assert workspace.query("SELECT count(*) FROM lines") == [(2,)]


@pytest.mark.parametrize("held_sku", ["y", "z"])
def test_run_with_reverted_export_does_not_publish_held_restatement(shop, held_sku):
    run_exports(shop, 1, "1,10", "1,x,10")
    assert run_exports(shop, 1, "1,11", f"1,{held_sku},10") == "quarantined quarantined"
    assert run_exports(shop, 1, "1,4\n2,6", "1,x,10") == "published published"
    assert shop.query("SELECT sku, (SELECT count(*) FROM orders) FROM lines") == [("x", 2)]


def test_run_with_file_for_each_member_in_turn_publishes_both(shop):
    run_exports(shop, 1, "1,10", "1,x,10")
    orders = shop.write("orders.csv", "order_id,total\n1,20\n")
    lines = shop.write("lines.csv", "order_id,sku,amount\n1,x,20\n")
    shop.run(1, datasets=["orders"], files=[orders])
    shop.run(1, datasets=["lines"], files=[lines])
    assert shop.query(TOTALS) == [(20, 20)]
