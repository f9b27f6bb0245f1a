"""Loads and alerts while Prefect is unavailable."""

import json
import shutil
import subprocess
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import version
from pathlib import Path

import httpx
import psutil
import pytest

from nightgate.config.loader import load_project
from nightgate.flows.orchestration.project_monitor import ProjectMonitor


class ReadOnlyPrefectHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        if "csrf-token" in self.path:
            self.send_error(403)
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(version("prefect")).encode())

    def do_POST(self):
        self.send_error(403)

    def log_message(self, *args):
        pass


@pytest.fixture
def read_only_url():
    with HTTPServer(("127.0.0.1", 0), ReadOnlyPrefectHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/api"
        server.shutdown()


def corrupt_database(workspace):
    (workspace.home / "prefect").mkdir(0o700, parents=True, exist_ok=True)
    (workspace.home / "prefect" / "prefect.db").write_text("corrupt\n" * 1000)


def join_messages(webhook):
    return "\n".join(alert["message"] for alert in webhook.received)


@pytest.mark.parametrize("cause", ["is corrupt", "cannot be used", "HTTP 403", "Prefect"])
def test_run_loads_and_alerts_without_prefect(
    project, workspace, shell, webhook, read_only_url, cause
):
    project(f"alerts: ['{webhook.url}']", d="settle: 0s")
    workspace.write_export(1, "id\n1\n")
    workspace.write_export(2, "id\n2\n2\n")
    corrupt_database(workspace)
    environment = {
        "is corrupt": {},
        "cannot be used": {
            "PREFECT_API_URL": f"http://me:hunter2@127.0.0.1:{shell.find_free_port()}"
        },
        "HTTP 403": {"PREFECT_API_URL": read_only_url},
        "Prefect": {"PREFECT_CLIENT_MAX_RETRIES": "not a number"},
    }[cause]

    command = "nightgate run --from 2026-01-01 --to 2026-01-02"
    result = shell.run(workspace.directory, command, **environment)

    assert result.returncode == 1
    assert workspace.query("SELECT count(*) FROM d") == [(1,)]
    assert len(webhook.received) == 1
    assert "2026-01-02 is held" in join_messages(webhook)
    for text in (result.stderr, join_messages(webhook)):
        assert "not recorded in Prefect" in text and cause in text and "hunter2" not in text


def test_run_sends_failure_alert_when_load_raises(project, workspace, shell, webhook):
    project(f"alerts: ['{webhook.url}']\nplugins: [raising]", d="")
    workspace.write("raising.py", "from nightgate.pipeline import steps\nsteps.run_loads = None\n")
    url = f"http://127.0.0.1:{shell.find_free_port()}/api"
    shell.run(workspace.directory, "nightgate run --date 2026-01-01", PREFECT_API_URL=url)
    assert "could not be run" in join_messages(webhook)
    assert webhook.received[0]["type"] == "failure"


def test_serve_schedules_unpaused_datasets_during_outage(project, workspace, shell, webhook):
    project(f"alerts: ['{webhook.url}']", d="settle: 0s", paused="settle: 0s")
    today = datetime.now(UTC).date()
    workspace.write(f"d_{today}.csv", "id\n1\n")
    corrupt_database(workspace)
    (workspace.home / "prefect" / "paused.json").write_text('["paused"]')

    command = "nightgate serve --port 0 --json"
    serving = shell.start(
        workspace.directory, command, subprocess.PIPE, PREFECT_CLIENT_MAX_RETRIES="0"
    )
    shell.wait_until(lambda: f"Loads from d {today} on are not recorded" in join_messages(webhook))
    assert "cannot use Prefect" in webhook.received[0]["title"]
    assert "prefect.db is corrupt" in webhook.received[0]["message"]
    assert [(load.dataset, load.outcome) for load in workspace.gate.loads()] == [("d", "published")]

    shutil.rmtree(workspace.home / "prefect")
    password = Path(json.loads(serving.stdout.readline())["password_at"]).read_text().strip()
    [server] = [
        child
        for child in psutil.Process(serving.pid).children()
        if child.status() != psutil.STATUS_ZOMBIE and "ui" in child.cmdline()
    ]
    server.kill()
    announcement = json.loads(serving.stdout.readline())
    assert shell.connect_api(f"{announcement['ui']}/api", password).read_deployment("nightly")
    serving.terminate()
    assert serving.wait(60) == 0


def test_project_monitor_alerts_once_when_file_is_invalid(project, workspace, webhook):
    routes = f"alerts: [{{url: '{webhook.url}', datasets: [second]}}]"
    project(routes, first="", second="")
    monitor = ProjectMonitor(
        load_project(workspace.directory / "nightgate.yml"), lambda problem: None
    )
    for content in ("datasets: [", "dataset: {}"):
        workspace.write("nightgate.yml", content)
        assert not monitor.reload_project()
    [alert] = webhook.received
    assert "nightgate.yml is invalid" in alert["title"] and alert["type"] == "failure"

    project(routes, second="")
    assert monitor.reload_project()
    assert list(monitor.project.datasets) == ["second"]


def test_api_runs_load_when_prefect_is_down(project, workspace, shell, webhook):
    project(f"alerts: ['{webhook.url}']", d="settle: 0s")
    workspace.write_export(1, "id\n1\n")
    url = f"http://127.0.0.1:{shell.find_free_port()}/api"
    api = shell.start(
        workspace.directory, "nightgate api --port 0 --json", subprocess.PIPE, PREFECT_API_URL=url
    )
    announcement = json.loads(api.stdout.readline())
    request = {"url": f"{announcement['url']}/runs", "json": {"dataset": "d", "date": "2026-01-01"}}
    assert httpx.post(**request, timeout=60).status_code == 401
    headers = {"Authorization": f"Bearer {Path(announcement['token_at']).read_text().strip()}"}
    assert httpx.post(**request, headers=headers, timeout=60).json()["outcome"] == "published"
    assert "not recorded in Prefect" in join_messages(webhook)


def test_nightly_flow_alerts_when_planning_fails(project, workspace, user, webhook):
    project(f"alerts: ['{webhook.url}']", d="")
    script = "from nightgate.flows.deployments import nightly; nightly(['typo'], return_state=True)"
    user.run(workspace.directory, ["python", "-c", script])
    [alert] = webhook.received
    assert "The nightly run failed" in alert["title"] and "typo" in alert["message"]


def test_step_runs_once_when_task_engine_raises(project, workspace, user):
    project("plugins: [raising]", d="settle: 0s")
    plugin = "from nightgate.flows.orchestration import tasks\ntasks._build_task = None\n"
    workspace.write("raising.py", plugin)
    workspace.write_export(1, "id\n1\n")
    result = user.run(workspace.directory, "nightgate run --date 2026-01-01")
    assert result.returncode == 0 and "not recorded in Prefect" in result.stderr
    assert workspace.query("SELECT count(*) FROM d") == [(1,)]
