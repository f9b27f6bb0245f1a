from nightgate.checks.drift import profiling
from support.synthetic_orders import (
    COLUMNS,
    generate_orders,
    list_causes,
    load_history,
    map_column,
    scale_amounts,
    to_csv,
)

CURRENT_ROWS = generate_orders(10)
MANUAL_SUITE = f"""
    grain: [order_id]{COLUMNS}
    checks:
      - {{type: not_null, column: item}}
      - {{type: accepted_values, column: region, values: [North, South, East, West]}}
      - {{type: history, metric: count(*)}}
      - {{type: history, metric: sum(amount)}}
"""


def build_export_with_four_faults():
    rows = map_column(scale_amounts(CURRENT_ROWS, 100), "region", str.upper)
    return to_csv(map_column(rows, "item", lambda _: "") * 2)


def test_causes_without_drift_check_report_sizes(workspace):
    report = load_history(workspace, MANUAL_SUITE).check(build_export_with_four_faults())
    assert list_causes(report) == [
        ("repeated_rows", None),
        ("unit_change", "amount"),
        ("blanked_column", "item"),
        ("case_change", "region"),
    ]
    repeats, unit, *_ = (cause.message for cause in report.causes)
    assert repeats == "Every row is there twice. Counts and totals would be about 100% too high."
    total = float(f"{sum(float(row['amount']) for row in CURRENT_ROWS) * 200:.3g}")
    assert "about 100 times its usual size: cents?" in unit
    assert f"{total:,.0f} instead of 19,800" in unit
    assert list_causes(workspace.check(to_csv(CURRENT_ROWS[::3]))) == [("partial_load", None)]


def test_causes_without_baseline_come_from_checks(workspace):
    report = workspace.write_suite(MANUAL_SUITE).check(build_export_with_four_faults())
    assert [anomaly_type for anomaly_type, _ in list_causes(report)] == [
        "repeated_rows",
        "blanked_column",
        "case_change",
    ]


def test_causes_of_isolated_failures_skip_profiling(workspace, monkeypatch):
    load_history(workspace, MANUAL_SUITE)
    monkeypatch.delattr(profiling, "profile_load")
    rows = map_column(
        map_column(CURRENT_ROWS, "item", lambda _: "", 150), "region", lambda _: "Mars", 100
    )
    report = workspace.check(to_csv(rows + rows[:1]))
    assert (report.failed_count, report.causes) == (3, [])


def test_causes_of_duplicate_keys_with_different_values(workspace):
    report = workspace.write_suite(MANUAL_SUITE).check(
        to_csv(CURRENT_ROWS + scale_amounts(CURRENT_ROWS[:100], 2))
    )
    assert "100 rows repeat the order_id of another with other values" in report.causes[0].message


def test_causes_of_identical_export_is_replay(workspace):
    report = load_history(workspace, MANUAL_SUITE).check(to_csv(generate_orders(8)))
    assert list_causes(report) == [("replayed_load", None)]
    assert str(workspace.get_date(8)) in report.causes[0].message


def test_causes_of_renamed_column_exclude_blanks(workspace):
    report = load_history(workspace, MANUAL_SUITE).check(
        to_csv(CURRENT_ROWS).replace("item", "product", 1)
    )
    assert list_causes(report) == [("renamed_column", "item")]
    assert "product is new" in report.causes[0].message


def test_causes_of_missing_column_exclude_rename(workspace):
    rows = [{name: row[name] for name in row if name != "item"} for row in CURRENT_ROWS]
    assert workspace.write_suite(MANUAL_SUITE).check(to_csv(rows)).causes == []


def test_causes_of_doubled_cents_report_true_total(workspace):
    workspace.write_suite("grain: []\ncolumns: {amount: integer}\nchecks: [{type: drift}]")
    for day_number in range(1, 11):
        factor, copies = (100, 2) if day_number == 10 else (1, 1)
        rows = "".join(
            f"{day_number}-{index},{(1 + index % 19) * factor}\n" for index in range(190)
        )
        workspace.write_export(day_number, "id,amount\n" + rows * copies)
    report = workspace.run(1, 10)[-1]
    assert "about 380,000 instead of 1,900." in report.causes[1].message
    assert (
        report.summarize_result(workspace.find_result(report, "drift")) == "See the causes above."
    )
    failing_rows = f"'{workspace.home}/quarantine/d/*/*/failing_rows.parquet'"
    assert workspace.query(f"SELECT count(*) FROM {failing_rows}") == [(380,)]
