from datetime import UTC, datetime

import pytest

from nightgate.core.errors import UsageError
from nightgate.pipeline.maintenance import read_store
from nightgate.pipeline.status import get_status


def test_run_after_retraction_keeps_decisions(workspace):
    workspace.write_suite().load(1, "id\n1\n1\n")
    assert (
        workspace.gate.release("d", workspace.get_date(1), "known twins", who="ops").outcome
        == "released"
    )
    workspace.gate.retract("d", workspace.get_date(1), "not twins")
    assert workspace.run_for_outcomes(1) == "retracted"
    first, second = workspace.gate.show("d", workspace.get_date(1)).decisions
    assert (first.action, first.who, first.reason) == ("release", "ops", "known twins")
    assert second.action == "retract"
    assert workspace.query("SELECT kind, text FROM nightgate.annotations ORDER BY kind") == [
        ("release", "known twins"),
        ("retract", "not twins"),
    ]


def test_release_repeated_requires_version(workspace):
    workspace.write_suite().load(1, "id\n1\n")
    workspace.load(1, "id\n2\n")
    workspace.gate.release("d", workspace.get_date(1), "the first was right")
    with pytest.raises(UsageError, match="give --version") as raised:
        workspace.gate.release("d", workspace.get_date(1), "again")
    assert workspace.query("SELECT id FROM d") == [("1",)]
    workspace.gate.release("d", workspace.get_date(1), "no", version=str(raised.value).split()[-2])
    assert workspace.query("SELECT id FROM d") == [("2",)]


@pytest.mark.parametrize(
    ("suite", "text", "expected_message"),
    [
        ("grain: [id]", "id\n1,2\n", "line 2"),
        ("grain: [id]\nmode: upsert", "id\n1\n1\n", "unique key"),
        ("grain: []\ncolumns: {id: integer}", "id\n1\nx\n", "would become NULL"),
    ],
)
def test_release_of_invalid_load_is_refused(workspace, suite, text, expected_message):
    workspace.write_suite(suite).load(1, text)
    with pytest.raises(UsageError, match=expected_message):
        workspace.gate.release("d", workspace.get_date(1), "please")
    assert workspace.query("SELECT count(*) FROM d") == [(0,)]


def test_release_with_blank_bad_values_publishes_null(workspace):
    workspace.write_suite("grain: []\ncolumns: {id: integer}").load(1, "id\n1\nx\n")
    report = workspace.gate.release("d", workspace.get_date(1), "fine", blank_bad_values=True)
    assert "Published as NULL" in report.notes[0]
    assert workspace.query("SELECT id FROM d ORDER BY id") == [(1,), (None,)]


def test_decision_without_reason_or_valid_state_is_refused(workspace):
    workspace.write_suite().load(1, "id\n1\n")
    for decide in (workspace.gate.discard, workspace.gate.release):
        with pytest.raises(UsageError, match="is published"):
            decide("d", workspace.get_date(1), "why")
    with pytest.raises(UsageError, match="Give a reason"):
        workspace.gate.retract("d", workspace.get_date(1), " ")
    with pytest.raises(UsageError, match="not loaded"):
        workspace.gate.retract("d", workspace.get_date(2), "why")


def test_decision_accepts_datetime_or_text_date(workspace):
    workspace.write_suite().load(1, "id\n1\n")
    assert workspace.gate.retract("d", datetime(2026, 1, 1, 9), "wrong").date == workspace.get_date(
        1
    )
    assert workspace.gate.show("d", "2026-01-01").outcome == "retracted"


def get_status_on(workspace, day_number):
    project = workspace.gate.load_project()
    return get_status(project, read_store(project), datetime(2026, 1, day_number, 12, tzinfo=UTC))[
        0
    ]


def test_status_after_published_load_lists_open_dates(workspace):
    workspace.write_suite("grain: [id]\nchecks: [{name: c, type: history, metric: count(*)}]")
    workspace.load(1, "id\n1\n")
    workspace.load(2, "id\n2\n2\n")
    workspace.load(5, "id\n5\n")
    status = get_status_on(workspace, 5)
    assert (status.state, status.as_of, status.skipped_checks) == (
        "held",
        workspace.get_date(5),
        ["c"],
    )
    assert (status.held_dates, status.missing_dates) == (
        [workspace.get_date(2)],
        [workspace.get_date(3), workspace.get_date(4)],
    )
    workspace.gate.discard("d", workspace.get_date(2), "a test file")
    assert get_status_on(workspace, 5).state == "stale"
    assert (
        len(
            workspace.gate.discard_range(
                "d", workspace.get_date(1), workspace.get_date(5), "closed"
            )
        )
        == 2
    )
    assert (get_status_on(workspace, 5).state, get_status_on(workspace, 6).state) == (
        "fresh",
        "stale",
    )


def test_status_of_newer_snapshot_is_fresh(workspace):
    workspace.write_suite("grain: [id]\nmode: snapshot").load(1, "id\n1\n1\n")
    workspace.load(2, "id\n1\n")
    assert get_status_on(workspace, 2).state == "fresh"


def test_status_view_uses_current_time(workspace):
    workspace.write_suite().load(1, "id\n1\n")
    assert workspace.query("SELECT state FROM nightgate._status") == [("fresh",)]
    assert workspace.query("SELECT state, why FROM nightgate.status") == [
        ("stale", "The load for 2026-01-02, due at 2026-01-02 00:00 UTC, is not published.")
    ]
    workspace.gate.investigate("d", "totals look low")
    assert workspace.query("SELECT state FROM nightgate.status") == [("investigating",)]
    workspace.gate.investigate("d", "they are right", done=True)
    assert workspace.gate.status()[0].state == "stale"


def test_system_tables_list_results_and_measurements(workspace):
    workspace.write_suite(
        "grain: [id]\nchecks: [{name: c, type: history, metric: count(*), min_history: 1}]"
    )
    workspace.write_row_counts(4, 1)
    workspace.run(1, 2)
    assert workspace.query(
        "SELECT date, check_name FROM nightgate.check_results WHERE status = 'fail'"
    ) == [(workspace.get_date(2), "c")]
    assert workspace.query("SELECT value, low, high FROM nightgate.measurements WHERE low > 0") == [
        (1, 2, 6)
    ]
    assert workspace.query(
        "SELECT outcome, published_rows, provisional FROM nightgate.loads ORDER BY date"
    ) == [
        ("published", 4, False),
        ("quarantined", 0, False),
    ]


def test_released_load_accepts_new_normal_and_survives_report_only(workspace):
    workspace.write_suite(
        "grain: [id]\nchecks: [{type: history, metric: count(*), min_history: 1}]"
    )
    workspace.write_row_counts(2, 9, 9)
    workspace.run(1, 2)
    workspace.gate.release("d", workspace.get_date(2), "a sale")
    workspace.gate.release("d", workspace.get_date(2), "it has lasted", new_normal=True)
    assert workspace.run_for_outcomes(3) == "published"
    workspace.load(4, "id\n1\n")
    workspace.gate.release("d", workspace.get_date(4), "a holiday")
    assert workspace.load(4, "id\n2\n", report_only=True).outcome == "quarantined"


def test_release_with_unconverted_upsert_key_is_refused(workspace):
    workspace.write_suite("grain: [id]\nmode: upsert\ncolumns: {id: integer}").load(
        1, "id\nA1\nA2\n"
    )
    with pytest.raises(UsageError, match="unique key"):
        workspace.gate.release("d", workspace.get_date(1), "fine", blank_bad_values=True)
