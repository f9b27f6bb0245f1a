import pytest

DUPLICATE_ROWS = "id\n{0}\n{0}\n"


@pytest.fixture
def alerting_workspace(workspace, webhook):
    return workspace.write_suite(top=f"alerts: ['{webhook.url}/s3cret-token']")


def list_titles(webhook):
    return [message["title"].removeprefix("Nightgate: ") for message in webhook.received]


def test_held_load_alerts_once_with_commands(alerting_workspace, webhook):
    alerting_workspace.load(1, "id\n1\n")
    alerting_workspace.load(2, DUPLICATE_ROWS.format("<!channel>"))
    alerting_workspace.run(2)
    assert list_titles(webhook) == ["d 2026-01-02 is held"]
    message = webhook.received[0]["message"]
    assert "id unique: 1 value repeats, in 2 rows" in message
    assert "The dashboard still shows d up to 2026-01-01." in message
    assert "nightgate rerun d 2026-01-02 --refetch" in message
    assert "<!channel>" not in message


def test_recovery_alert_requires_no_open_dates(alerting_workspace, webhook):
    alerting_workspace.run(1)
    alerting_workspace.run(1)
    alerting_workspace.load(2, "id\n2\n")
    assert list_titles(webhook) == ["d 2026-01-01 is missing"]
    alerting_workspace.load(1, "id\n1\n")
    assert list_titles(webhook)[1:] == ["d is well again"]
    assert [message["type"] for message in webhook.received] == ["failure", "success"]


def test_warning_alerts_on_first_occurrence(workspace, webhook):
    check = "{type: not_null, column: x, severity: warn}"
    workspace.write_suite(f"grain: [id]\nchecks: [{check}]", f"alerts: ['{webhook.url}']")
    for date_index, value in enumerate(["a", "", "", "a", ""], 1):
        workspace.load(date_index, f"id,x\n{date_index},{value}\n")
    assert list_titles(webhook) == [
        f"d 2026-01-0{n} was published with 1 new warning" for n in (2, 5)
    ]


def test_date_range_sends_one_summary(alerting_workspace, webhook):
    for date_index in (1, 2, 3):
        alerting_workspace.write_export(date_index, DUPLICATE_ROWS.format(date_index))
    alerting_workspace.run(1, 4)
    assert list_titles(webhook) == ["4 alerts on d"]
    assert "* d 2026-01-03 is held" in webhook.received[0]["message"]


def test_repeated_failure_alerts_with_backoff(alerting_workspace, webhook):
    for date_index in range(1, 9):
        alerting_workspace.load(date_index, DUPLICATE_ROWS.format(date_index))
    alerting_workspace.load(9, "id,x\n,1\n")
    assert [int(title[10:12]) for title in list_titles(webhook)] == [1, 2, 4, 7, 9]


def test_failed_delivery_retries_without_leaking_url(alerting_workspace, webhook, caplog):
    caplog.set_level("DEBUG", "apprise")
    webhook.status = 500
    assert alerting_workspace.load(1, DUPLICATE_ROWS.format(1)).outcome == "quarantined"
    assert "will be tried again" in alerting_workspace.problems[0]
    stored = b"".join(
        path.read_bytes() for path in alerting_workspace.home.rglob("*") if path.is_file()
    )
    assert b"s3cret" not in stored + f"{alerting_workspace.problems}{caplog.text}".encode()
    webhook.status = 200
    assert [alerting_workspace.run_command("alerts") for _ in range(2)] == [0, 0]
    assert list_titles(webhook) == ["d 2026-01-01 is held"]


def test_routes_filter_by_tag_dataset_and_audience(workspace, webhook):
    workspace.write_suite(
        "grain: [id]\nchecks: [{type: unique, column: id, tags: [keys]}]",
        f"""
        alerts:
          - {{url: '{webhook.url}/keys', tags: [keys]}}
          - {{url: '{webhook.url}/money', tags: [money]}}
          - {{url: '{webhook.url}/readers', datasets: [d], audience: stakeholders}}
          - nonsense://x""",
    )
    workspace.load(1, DUPLICATE_ROWS.format("value"))
    workspace.run_command("alerts")
    assert [message["path"] for message in webhook.received] == ["/keys", "/readers"]
    assert webhook.received[1]["message"] == (
        "The d data for 2026-01-01 looks wrong, so it is being held back. "
        "The dashboard has no d data yet."
    )
    assert "Alert route 4 is not a URL" in workspace.problems[0]


def test_change_alert_lists_metric_differences(workspace, webhook):
    workspace.write_suite(
        "grain: [id]\ncolumns: {amount: integer}",
        f"alerts: ['{webhook.url}']\n"
        "metrics: {revenue: {table: d, versions: [{sql: sum(amount), effective: 2026-01-01}]}}",
    )
    workspace.load(1, "id,amount\n1,100\n")
    workspace.load(1, "id,amount\n1,100\n2,50\n")
    workspace.gate.retract("d", workspace.get_date(1), "test orders")
    workspace.gate.release("d", workspace.get_date(1), "real after all")
    restated, retracted, released = (message["message"] for message in webhook.received)
    assert "rows from 1 to 2 (+100.0%); revenue from 100 to 150 (+50.0%)" in restated
    assert "It touches 2026-01-01 in d." in restated
    assert "revenue from 150 to none" in retracted
    assert "revenue from none to 150" in released
    assert "real after all" in released


def test_report_only_alerts_with_backoff_and_no_recovery(alerting_workspace, webhook):
    alerting_workspace.load(1, DUPLICATE_ROWS.format(1))
    for date_index in range(1, 6):
        alerting_workspace.load(date_index, DUPLICATE_ROWS.format(date_index), report_only=True)
    assert [int(title[10:12]) for title in list_titles(webhook)] == [1, 1, 2, 4]
