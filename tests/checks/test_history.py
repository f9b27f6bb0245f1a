import pytest


def write_history_suite(workspace, settings="", metric="count(*)"):
    check = f"{{name: c, type: history, metric: {metric}{settings}}}"
    return workspace.write_suite(f"grain: []\ncolumns: {{amount: integer}}\nchecks: [{check}]")


def run_and_list_statuses(workspace, last):
    return [workspace.find_result(report, "c").status for report in workspace.run(1, last)]


def test_band_is_inclusive_and_reported(workspace):
    write_history_suite(workspace, ", tolerance: 0.3").write_row_counts(10, 10, 10, 13, 7, 6)
    assert run_and_list_statuses(workspace, 6) == ["skipped"] * 3 + ["pass", "pass", "fail"]
    result = workspace.find_result(workspace.gate.show("d", workspace.get_date(6)), "c")
    assert result.details == {"value": 6, "low": 7, "high": 13}
    assert result.message == "count(*) is 6, below the band of 7 to 13 (from 5 loads)."


@pytest.mark.parametrize("report_only", [False, True])
def test_baseline_excludes_failed_loads(workspace, report_only):
    write_history_suite(workspace).write_row_counts(20, 20, 20, 2, 2, 2, 2, 2, 20)
    reports = workspace.run(1, 9, report_only=report_only)
    assert [report.passed for report in reports] == [True] * 3 + [False] * 5 + [True]
    assert workspace.query("SELECT count(*) FROM d") == [(90 if report_only else 80,)]


def test_baseline_excludes_later_dates(workspace):
    write_history_suite(workspace).write_row_counts(2, 20, 20, 20)
    workspace.run(2, 4)
    assert run_and_list_statuses(workspace, 1) == ["skipped"]


@pytest.mark.parametrize(
    ("method", "counts", "low", "high"),
    [
        ("mad", [8, 10, 12], 10 - 4 * 1.4826 * 2, 10 + 4 * 1.4826 * 2),
        ("zscore", [8, 10, 12], 4, 16),
    ],
)
def test_band_limits_by_method(workspace, method, counts, low, high):
    write_history_suite(workspace, f", method: {method}, min_history: 3").write_row_counts(
        *counts, 10
    )
    details = workspace.find_result(workspace.run(1, 4)[-1], "c").details
    assert (details["low"], details["high"]) == pytest.approx((low, high))


@pytest.mark.parametrize("method", ["mad", "zscore"])
def test_band_with_zero_spread_uses_fallback_ratio(workspace, method):
    write_history_suite(workspace, f", method: {method}, min_history: 2").write_row_counts(
        200, 200, 80, 201
    )
    assert run_and_list_statuses(workspace, 4)[2:] == ["fail", "pass"]


def test_history_handles_zero_median_and_null(workspace):
    write_history_suite(workspace, ", min_history: 1", "sum(amount)")
    for date_index, amount in enumerate(["0", "0", "1", ""], 1):
        workspace.write_export(date_index, f"id,amount\n{date_index},{amount}\n")
    assert run_and_list_statuses(workspace, 4) == ["skipped", "pass", "fail", "fail"]


def test_season_compares_same_weekday(workspace):
    write_history_suite(workspace, ", season: weekday, min_history: 1").write_row_counts(
        2, *[20] * 6, 2, 2
    )
    assert run_and_list_statuses(workspace, 9)[-2:] == ["pass", "fail"]


@pytest.mark.parametrize("metric", ["count(*)", "sum(amount)"])
def test_history_evaluates_each_group(workspace, metric):
    write_history_suite(workspace, ", by: region", metric)
    for date_index, regions in enumerate(["NSSS", "NSSS", "NSSS", "NSSSW", "SSSS"], 1):
        workspace.write_export(
            date_index, "id,region,amount\n" + "".join(f"{date_index},{r},1\n" for r in regions)
        )
    assert run_and_list_statuses(workspace, 5)[3:] == ["pass", "fail"]
    [group] = workspace.find_result(workspace.gate.show("d", workspace.get_date(5)), "c").details[
        "groups"
    ]
    assert (group["group"], group["low"]) == ("N", 0.5)


def test_baseline_backfills_changed_metric(workspace):
    write_history_suite(workspace).write_row_counts(10, 10, 10, 10)
    workspace.run(1, 3)
    write_history_suite(workspace, metric="sum(amount)")
    assert workspace.find_result(workspace.run(4)[0], "c").details == {
        "value": 100,
        "low": 50,
        "high": 150,
    }


def test_new_normal_resets_only_failed_checks(workspace):
    workspace.write_suite("""
        grain: []
        columns: {amount: integer}
        checks:
          - {name: rows, type: history, metric: count(*)}
          - {name: mean, type: history, metric: avg(amount), tolerance: 0.1}""")
    workspace.write_row_counts(10, 10, 10, 30, 30, 3)
    workspace.run(1, 4)
    workspace.gate.release("d", workspace.get_date(4), "a second shop", new_normal=True)
    good, bad = workspace.run(5, 6)
    assert workspace.find_result(good, "rows").details == {"value": 30, "low": 15, "high": 45}
    assert workspace.find_result(good, "mean").details == {"value": 10, "low": 9, "high": 11}
    assert (good.outcome, bad.outcome) == ("published", "quarantined")
    for date_index in (4, 5):
        workspace.gate.retract("d", workspace.get_date(date_index), "it closed")
    workspace.write_row_counts(10, first=7)
    assert workspace.run_for_outcomes(7) == "published"


def test_provisional_load_uses_baseline_of_same_age(workspace):
    workspace.write_suite(
        "grain: [id]\nrestate_days: 2\nchecks: [{name: c, type: history, metric: count(*)}]"
    )
    for run_index in range(1, 7):
        workspace.write_row_counts(10, first=run_index)
        workspace.write_row_counts(40, first=max(run_index - 1, 0))
        reports = workspace.run(current_day=run_index)
        assert {report.outcome for report in reports} == {"published"}
    assert [(report.rows, report.provisional) for report in reports] == [
        (40, False),
        (40, True),
        (10, True),
    ]
    assert workspace.find_result(reports[-1], "c").details == {"value": 10, "low": 5, "high": 15}
    workspace.write_row_counts(2, first=7)
    assert workspace.run(current_day=7)[-1].outcome == "quarantined"


def test_warning_does_not_reset_baseline(workspace):
    write_history_suite(workspace, ", severity: warn").write_row_counts(10, 10, 10, 30, 10)
    assert run_and_list_statuses(workspace, 5)[3:] == ["warn", "pass"]


BLANKS_PLUGIN = """
from nightgate import Aggregate, Check, Finding

class BlanksBefore(Check):
    type = "blanks_before"

    def measure(self, load):
        return Aggregate(f"count_if({load.blank('note')})")

    def judge(self, blanks, night):
        past = night.baseline.values(self.measure(night.load), 30)
        return Finding(0, str([value for _, value in past]))
"""


def test_blank_measure_baseline_is_stable_across_loads(workspace):
    workspace.write("blanks_plugin.py", BLANKS_PLUGIN)
    workspace.write_suite(
        "grain: [id]\nchecks: [{type: blanks_before}]", "plugins: [blanks_plugin]"
    )
    workspace.load(1, "id,note\n1,\n2,\n3,x\n")
    assert (
        workspace.find_result(workspace.check("id,note\n4,y\n"), "blanks_before").message == "[2]"
    )
