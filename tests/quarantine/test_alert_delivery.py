"""Alerts reach a service despite size limits, refusals and delays, and are true when sent."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import apprise
import pytest
from apprise.plugins.custom_json import NotifyJSON

from nightgate.pipeline.maintenance import deliver_alerts, open_store
from nightgate.quarantine.alerts.delivery import Route, deliver_outbox, send_test_alert
from nightgate.warehouse.store import Store

LONG_LINES = [
    "Every row is there twice.",
    *(f"- check {index}: {'é <x> ' * 900}" for index in range(8)),
    "The dashboard has no d data yet.",
    "What to do:",
    "  nightgate show d 2026-01-01",
]


@pytest.fixture
def server():
    """A loopback webhook that refuses each message for which `accepts(message)` is false."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.request_count += 1
            is_accepted = server.accepts(message)
            if is_accepted:
                server.messages.append(message)
            self.send_response(200 if is_accepted else 400)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.messages, server.request_count, server.accepts = [], 0, lambda message: True
    server.url = f"json://127.0.0.1:{server.server_port}"
    server.routes = [Route(url=server.url)]
    Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def store(tmp_path):
    return Store.open(tmp_path / "home")


def enqueue_alert(store, headline, lines=(), dataset="d", level="failure"):
    """Store an alert with exactly the fields of store format 1."""
    fields = {"dataset": dataset, "headline": headline, "lines": [*lines], "plain": headline}
    store.ledger.enqueue_alert(fields | {"tags": [], "quiet": False, "level": level})


def join_bodies(server):
    return "\n".join(message["message"] for message in server.messages)


@pytest.mark.parametrize("alert_count", [1, 3, 60])
@pytest.mark.parametrize("audience", ["engineers", "stakeholders"])
@pytest.mark.parametrize(
    "limits",
    [
        {"body_maxlen": 160, "title_maxlen": 0},
        {"body_maxlen": 1000, "title_maxlen": 20},
        {"body_maxlen": 2000, "overflow_amalgamate_title": True},
        {"body_maxlen": 4096, "title_maxlen": 0, "notify_format": apprise.NotifyFormat.HTML},
    ],
)
def test_deliver_fits_declared_limits(store, server, monkeypatch, limits, audience, alert_count):
    for name, value in limits.items():
        monkeypatch.setattr(NotifyJSON, name, value)
    for index in range(alert_count):
        enqueue_alert(store, f"load_{index} is held", LONG_LINES)
    assert deliver_outbox(store, [Route(url=server.url, audience=audience)]) == []
    [message] = server.messages
    title_size = len(message["title"].encode())
    shared_size = title_size if NotifyJSON.overflow_amalgamate_title else 0
    assert title_size <= NotifyJSON.title_maxlen
    assert len(message["message"].encode()) + shared_size <= NotifyJSON.body_maxlen
    assert f"load_{alert_count - 1}" in message["message"]


def test_deliver_shortens_for_undeclared_limit(store, server):
    server.accepts = lambda message: len(message["message"]) <= 1000
    enqueue_alert(store, "d is held", LONG_LINES)
    assert deliver_outbox(store, server.routes) == []
    lines = join_bodies(server).splitlines()
    assert lines[:2] == ["d is held.", LONG_LINES[0]]
    assert lines[-4:] == [*LONG_LINES[-3:], "(Shortened.)"]


def test_deliver_sends_headline_of_refused_body(store, server):
    server.accepts = lambda message: "blocked" not in message["message"]
    enqueue_alert(store, "first is held", ["blocked"])
    enqueue_alert(store, "second is held", ["details"])
    assert deliver_outbox(store, server.routes) == []
    first, second = (message["message"] for message in server.messages)
    assert first.startswith("first is held.\nThe service refused")
    assert second == "second is held.\ndetails"


def test_deliver_retains_only_undeliverable_alerts(store, server):
    server.accepts = lambda message: "blocked" not in message["message"]
    for headline in ["blocked", "blocked", "blocked", "first", "second"]:
        enqueue_alert(store, headline)
    [problem] = deliver_outbox(store, server.routes)
    assert "Its 3 alerts will be tried again" in problem
    assert sorted(join_bodies(server).split()) == ["first.", "second."]
    assert [alert["headline"] for _, alert, _ in store.ledger.list_outbox()] == ["blocked"] * 3


def test_deliver_retries_in_full_after_outage(store, server):
    server.accepts = lambda message: False
    for index in range(30):
        enqueue_alert(store, f"load_{index}", [f"details_{index}"])
    assert "Its 30 alerts" in deliver_outbox(store, server.routes)[0]
    assert server.request_count == 5
    server.accepts = lambda message: True
    assert deliver_outbox(store, server.routes) == []
    assert "details_29" in join_bodies(server)
    assert store.ledger.list_outbox() == []


def test_summary_omits_no_dataset(store, server):
    enqueue_alert(store, "orders is held", dataset="orders")
    for index in range(50):
        enqueue_alert(store, f"load_{index} is held")
    deliver_outbox(store, server.routes)
    assert "orders is held" in join_bodies(server)
    assert "(10 more alerts omitted.)" in join_bodies(server)


def test_deliver_retains_alerts_of_excluded_datasets(store, server):
    enqueue_alert(store, "own")
    enqueue_alert(store, "foreign", dataset="other")
    assert deliver_outbox(store, server.routes, excluded={"other"}) == []
    assert join_bodies(server) == "own."
    assert [alert["headline"] for _, alert, _ in store.ledger.list_outbox()] == ["foreign"]


def test_message_type_is_never_info(store, server):
    enqueue_alert(store, "d could not be run", level="info")
    assert deliver_outbox(store, server.routes) + send_test_alert(server.routes) == []
    assert [message["type"] for message in server.messages] == ["warning", "warning"]


@pytest.fixture
def stakeholder_workspace(workspace, server):
    return workspace.write_suite(top=f"alerts: [{{url: '{server.url}', audience: stakeholders}}]")


def test_range_alert_has_final_dashboard_date(stakeholder_workspace, server):
    for date_index in (1, 3, 4):
        stakeholder_workspace.write_export(date_index, f"id\n{date_index}\n")
    stakeholder_workspace.run(1, 4)
    assert join_bodies(server) == (
        "The d data for 2026-01-02 has not been loaded. "
        "The dashboard shows d up to 2026-01-04, without 2026-01-02."
    )


def test_delayed_alert_reports_resolved_date(stakeholder_workspace, server):
    server.accepts = lambda message: False
    stakeholder_workspace.run(1)
    server.accepts = lambda message: True
    stakeholder_workspace.load(1, "id\n1\n")
    assert join_bodies(server).split("\n\n") == [
        "The d data for 2026-01-01 was missing, and is now published.",
        "No d load is held or missing any more. The dashboard has d up to 2026-01-01.",
    ]


def test_outdated_recovery_alert_is_dropped(stakeholder_workspace, server):
    stakeholder_workspace.run(1)
    server.accepts = lambda message: False
    stakeholder_workspace.load(1, "id\n1\n")
    stakeholder_workspace.load(2, "id\n2\n2\n")
    server.accepts = lambda message: True
    project = stakeholder_workspace.gate.load_project(alerts=True)
    assert deliver_alerts(project, open_store(project)) == []
    assert "2026-01-02 looks wrong" in join_bodies(server)
    assert "any more" not in join_bodies(server)
