import pytest


def get_verdict(workspace, check, values, column_type="integer"):
    workspace.write_suite(
        f"grain: []\ncolumns: {{x: {column_type}}}\nchecks: [{{name: c, type: {check}}}]"
    )
    export = "id,x\n" + "".join(f"{index},{value}\n" for index, value in enumerate(values))
    return workspace.get_verdict(workspace.check(export), "c")


@pytest.mark.parametrize(
    ("thresholds", "expected"),
    [
        ("fail_above: 39%", "fail 1"),
        ("fail_above: 40%", "warn 1"),
        ("fail_above: 1", "warn 1"),
        ("fail_above: 50%, warn_above: 20%", "warn 1"),
        ("fail_above: 50%, warn_above: 40%", "pass 1"),
    ],
)
def test_unique_share_counts_rows(workspace, thresholds, expected):
    values = [0, 0, 0, 0, 1, 2, 3, 4, 5, 6]
    assert get_verdict(workspace, f"unique, column: x, {thresholds}", values) == expected


@pytest.mark.parametrize(("last_value", "expected"), [(11, "warn 1"), (12, "fail 1")])
def test_sequence_share_counts_missing_rows(workspace, last_value, expected):
    values = [*range(1, 10), last_value]
    assert get_verdict(workspace, "sequence, column: x, fail_above: 10%", values) == expected


@pytest.mark.parametrize("metric", ["max(x)", "min(x)", "sum(x)", "avg(x)", "max(abs(x))"])
@pytest.mark.parametrize("value", ["0.12345678901234568", "7.999999999999991", "1.1e-300", "0.1"])
def test_metric_passes_equal_double_bound(workspace, metric, value):
    check = f"metric, metric: {metric}, min: {value}, max: {value}"
    assert get_verdict(workspace, check, [value], "double") == "pass"


@pytest.mark.parametrize(
    ("check", "values", "expected"),
    [
        ("metric, metric: max(x), max: 100", ["100.00000000000001"], "fail 1"),
        ("metric, metric: sum(x), max: 0.3", ["0.1", "0.2"], "pass"),
        ("metric, metric: sum(x), max: 0.3", ["0.1", "0.2000000001"], "fail 1"),
        ("range, column: x, max: 0.12345678901234568", ["0.12345678901234568"], "pass"),
    ],
)
def test_double_bound_tolerates_only_rounding(workspace, check, values, expected):
    assert get_verdict(workspace, check, values, "double") == expected


@pytest.mark.parametrize("check", ["metric, metric: max(x), max: 50", "history, metric: max(x)"])
def test_text_metric_is_broken(workspace, check):
    assert get_verdict(workspace, check, [9, 100], "text") == "broken"


def test_history_reports_groups_without_band(workspace):
    workspace.write_suite(
        "grain: []\nchecks: [{name: c, type: history, metric: count(*), by: region}]"
    )
    for day in (1, 2, 3):
        workspace.load(day, f"id,region\n{day},north\n")
    result = workspace.find_result(workspace.check("id,region\n4,north\n5,south\n"), "c")
    assert result.status == "pass"
    assert result.message.endswith("and 1 with too little history to judge.")


@pytest.mark.parametrize(("value", "expected"), [("1.1", "pass"), ("1.1000000001", "fail 1")])
def test_reconcile_share_includes_double_at_tolerance(workspace, value, expected):
    workspace.write("r.csv", "x\n1\n")
    workspace.write_suite(
        "grain: []\ncolumns: {x: double}\n"
        "checks: [{name: c, type: reconcile, metric: sum(x), to: r, tolerance: 10%}]",
        "references: {r: {path: r.csv, columns: {x: double}}}",
    )
    assert workspace.get_verdict(workspace.check(f"x\n{value}\n"), "c") == expected
