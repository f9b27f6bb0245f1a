import pytest

ORDERS = "region,amount,day\nnorth,0.10,2026-01-09\nnorth,0.20,2026-01-10\n,5.00,2026-01-10\n"
COLUMNS = 'columns: {amount: "decimal(18,2)", day: date}'


@pytest.mark.parametrize(
    ("check", "verdict"),
    [
        ("row_count, min: 3, max: 3", "pass"),
        ("row_count, min: 3, where: region = 'north'", "fail 1"),
        ("metric, metric: sum(amount), min: 5.3, max: 5.3", "pass"),
        ("metric, metric: sum(amount), min: 0, where: amount > 9", "fail 1"),
        ("metric, metric: max(day), min: 2026-01-10", "pass"),
        ("metric, metric: min(day), min: 2026-01-10", "fail 1"),
        ("metric, metric: 0 / 0 * count(*), min: 0", "fail 1"),
        ("metric, metric: amount, min: 0", "broken"),
        ("metric, metric: max(region), min: 0", "broken"),
    ],
)
def test_aggregate_check_statuses(workspace, check, verdict):
    workspace.write_suite(f"grain: []\n{COLUMNS}\nchecks: [{{name: c, type: {check}}}]")
    assert workspace.get_verdict(workspace.check(ORDERS), "c") == verdict


@pytest.mark.parametrize(
    ("seen", "settings", "verdict"),
    [
        ("2026-03-28 12:00", "", "pass"),  # 23 elapsed hours, across a DST transition.
        ("2026-03-28 11:59", "", "fail 1"),
        ("2026-03-29 23:00", "", "pass"),
        ("2026-03-30 00:00", "", "fail 1"),
        ("2026-03-29 12:00", "lag_days: 1", "fail 1"),
        ("2026-03-30 01:00", "lag_days: 1", "pass"),
        ("", "", "fail 1"),
    ],
)
def test_freshness_statuses(workspace, seen, settings, verdict):
    workspace.write_suite(
        f"grain: []\ndue: 12:00\n{settings}\ncolumns: {{seen: timestamp}}\n"
        "checks: [{type: freshness, column: seen, max_age: 23h}]",
        "timezone: Europe/Berlin",
    )
    assert (
        workspace.get_verdict(workspace.check(f"id,seen\n1,{seen}\n", day_number=88), "freshness")
        == verdict
    )


def check_reconciliation(workspace, settings, billing, column_type="decimal(18,2)"):
    workspace.write("r.csv", f"area,total\n{billing}")
    workspace.write_suite(
        f'grain: []\ncolumns: {{amount: "{column_type}"}}\nchecks: [{{type: reconcile, to: r, '
        f"metric: sum(amount), reference: sum(total){settings}}}]",
        f'references: {{r: {{path: r.csv, columns: {{total: "{column_type}"}}}}}}',
    )
    return workspace.check(ORDERS)


@pytest.mark.parametrize("column_type", ["decimal(18,2)", "double"])
@pytest.mark.parametrize(
    ("settings", "billing", "verdict"),
    [
        (", by: {region: area}", "north,0.30\n,5\n", "pass"),
        (", by: {region: area}", "north,0.30\nsouth,5\n", "fail 2"),
        (", by: {region: area}, tolerance: 9", "north,0.30\n,5\nwest,0\n", "fail 1"),
        ("", "all,5.31\n", "fail 1"),
        (", tolerance: 0.01", "all,5.31\n", "pass"),
        (", tolerance: 6%", "all,5\n", "pass"),
        (", tolerance: 5%", "all,5\n", "fail 1"),
        (", to_where: area = 'a'", "a,5.30\nb,1\n", "pass"),
        (", to_where: area = 'c'", "a,5.30\n", "fail 1"),
        (", residual: metric / reference, fail_if: residual > 1.05", "all,5\n", "fail 1"),
        (", fail_if: residual < 0", "all,5\n", "pass"),
    ],
)
def test_reconcile_statuses(workspace, column_type, settings, billing, verdict):
    assert (
        workspace.get_verdict(
            check_reconciliation(workspace, settings, billing, column_type), "reconcile"
        )
        == verdict
    )


def test_reconcile_message_has_both_values_and_difference(workspace):
    result = workspace.find_result(
        check_reconciliation(workspace, ", by: {region: area}", "north,1\n,5\n"), "reconcile"
    )
    assert (
        result.message == "1 group disagrees. north: 0.30 here and 1 in r, a difference of -0.70."
    )


def test_referenced_dataset_runs_first_and_is_read_as_of_load_date(workspace):
    workspace.write(
        "nightgate.yml",
        """
datasets:
  d:
    export: d_{date}.csv
    grain: []
    checks:
      - {type: relationships, column: k, to: parents, field: k}
      - {type: reconcile, metric: count(*), to: parents}
  parents: {export: "parents_{date}.csv", grain: [k]}""",
    )
    for date_index, (children, parents) in enumerate(
        [("1", "1"), ("1\n2", "2\n3"), ("4", "4\n4")], 1
    ):
        workspace.write_export(date_index, f"k\n{children}\n")
        workspace.write_export(date_index, f"k\n{parents}\n", "parents")
    *earlier, last = workspace.run(1, 3)
    assert [report.passed for report in earlier] == [True] * 4 + [False]
    assert "parents is held for 2026-01-03" in workspace.find_result(last, "relationships").message
    assert (
        workspace.get_verdict(workspace.check("k\n2\n", day_number=1), "relationships") == "fail 1"
    )


def test_freshness_hides_private_timestamp(workspace):
    workspace.write_suite(
        "grain: []\ncolumns: {t: {private: true}}\n"
        "checks: [{type: freshness, column: t, max_age: 2h}]"
    )
    result = workspace.find_result(workspace.check("t\n1971-03-04\n"), "freshness")
    assert (result.message, result.details) == ("The newest t is older than allowed.", {})


def test_freshness_converts_undeclared_column(workspace):
    workspace.write_suite("grain: []\nchecks: [{type: freshness, column: seen, max_age: 2h}]")
    assert (
        workspace.get_verdict(workspace.check("seen\n2026-01-09T23:00:00Z\n"), "freshness")
        == "pass"
    )
    assert (
        workspace.get_verdict(workspace.check("seen\n2026-01-09 21:00\n"), "freshness") == "fail 1"
    )
