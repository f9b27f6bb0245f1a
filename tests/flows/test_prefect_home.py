"""With no server of the user's: temporary servers, `serve` and the demo."""

import json
import shutil
import sqlite3
import subprocess
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from textwrap import dedent

import httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from nightgate.cli.main import execute_command

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "[a](http://127.0.0.1:9/a) <img src=planted> www.planted.invalid"


def query_history(home, query):
    with closing(sqlite3.connect(home / "prefect" / "prefect.db", timeout=60)) as history:
        return history.execute(query).fetchall()


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_demo_quarantines_one_load_and_is_repeatable(shell, tmp_path):
    result = shell.run(tmp_path, "nightgate demo")
    directory = tmp_path / "nightgate-demo"
    assert result.returncode == 0
    assert result.stdout.count(" published ") == 13
    assert "orders 2025-06-12  quarantined" in result.stdout
    states = "SELECT state_name, count(*) FROM task_run GROUP BY 1"
    assert query_history(directory / "nightgate-data", states) == [("Completed", 14 * 5 + 1)]
    assert (directory / "nightgate-data/prefect").stat().st_mode & 0o077 == 0

    suggested = result.stdout.partition("Try:\n")[2].replace("nightgate serve", "true")
    suggested_result = shell.run(tmp_path, ["bash", "-ec", suggested])
    assert suggested_result.returncode == 0
    assert "orders 2025-06-12  published" in suggested_result.stdout
    assert shell.run(tmp_path, "nightgate demo").stdout == result.stdout


@pytest.mark.parametrize("files", [["notes.txt"], [".nightgate-demo", "nightgate.yml"]])
def test_demo_preserves_existing_files(tmp_path, files):
    for name in files:
        (tmp_path / name).write_text(name)
    assert execute_command(["demo", str(tmp_path)]) == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {n: n for n in files}


def test_threads_and_command_share_server_and_preserve_caller_settings(workspace, shell):
    workspace.write_suite("grain: [id]\nwait: 30h").write_row_counts(1, 1, 1, 1)
    script = """
        import logging, os
        from concurrent.futures import ThreadPoolExecutor
        from datetime import date
        from nightgate import Gate
        logging.basicConfig(level="ERROR")
        os.environ["http_proxy"] = "http://127.0.0.1:9"
        def get_process_state():
            return dict(os.environ), list(logging.root.handlers), logging.root.level
        before = get_process_state()
        with ThreadPoolExecutor() as pool:
            runs = pool.map(lambda day: Gate().run(date=date(2026, 1, day)), [1, 2, 3])
            print(*(report.outcome for [report] in runs))
        from prefect.settings import get_current_settings
        print(get_process_state() == before, get_current_settings().api.url)
    """
    today = datetime.now(UTC).date()
    waiting = shell.start(workspace.directory, f"nightgate run --date {today}")
    result = shell.run(workspace.directory, ["python", "-c", dedent(script)])
    assert (result.stdout, result.stderr) == ("published published published\nTrue None\n", "")
    published = "SELECT count(*) FROM task_run WHERE name = 'publish' AND state_name = 'Completed'"
    assert query_history(workspace.home, published) == [(3,)]

    shell.wait_until(
        lambda: query_history(workspace.home, f"SELECT 1 FROM flow_run WHERE name = 'd {today}'")
    )
    [server] = psutil.Process(waiting.pid).children()
    waiting.kill()
    shell.wait_until(lambda: has_ended(server))


def test_loads_continue_when_server_exits(workspace, shell):
    workspace.write_suite().write_row_counts(*[1] * 10)
    command = "nightgate run --from 2026-01-01 --to 2026-01-10"
    process = shell.start(
        workspace.directory, command, subprocess.PIPE, PREFECT_CLIENT_MAX_RETRIES="0"
    )
    process.stdout.readline()
    [server] = psutil.Process(process.pid).children()
    server.kill()
    assert process.wait(120) == 0
    assert workspace.query("SELECT count(*) FROM d") == [(10,)]


def test_serve_updates_schedule_and_shows_quarantine_cause(workspace, shell):
    checks = "checks: [{type: accepted_values, column: status, values: [paid]}]"
    due_time = datetime.now(UTC) + timedelta(hours=6)
    workspace.write_suite(f"grain: [id]\ndue: '{due_time:%H}:00'\n{checks}")
    workspace.write_export(1, f"id,status\n1,{MARKUP}\n")
    serving = shell.start(
        workspace.directory,
        "nightgate serve --port 0 --json",
        subprocess.PIPE,
        PREFECT_API_AUTH_STRING="other:server",
    )
    announcement = json.loads(serving.stdout.readline())
    address, password_file = announcement["ui"], Path(announcement["password_at"])
    password = password_file.read_text().strip()
    api = shell.connect_api(f"{address}/api", password)
    assert httpx.post(f"{address}/api/artifacts/filter").status_code == 401
    for file in (password_file, workspace.home / "prefect" / "serve.json"):
        assert file.stat().st_mode & 0o077 == 0

    names = {item["name"] for item in api.post("deployments/filter")}
    assert names == {"nightly", "rerun", "release", "retract"}
    second = shell.run(workspace.directory, "nightgate serve --port 0")
    assert second.returncode == 2 and address in second.stderr
    assert httpx.get(address, headers={"Origin": "http://other.invalid"}).status_code == 403

    assert shell.run_loads(workspace.directory, "run --date 2026-01-01") == (
        1,
        ["d 2026-01-01 quarantined"],
    )
    assert [run["state_name"] for run in api.list_flow_runs("d 2026-01-01")] == ["Quarantined"]
    workspace.write_suite(f"grain: [id]\ndue: '{due_time:%H}:15'\n{checks}")
    rerun = api.run_deployment("rerun", dataset="d")
    assert (rerun["name"], rerun["state_name"]) == ("d 2026-01-01", "Quarantined")
    # Task runs arrive through the event websocket, here from the runner's subprocess.
    shell.wait_until(lambda: "run suite: Completed" in api.list_task_states(rerun))

    def list_cron_expressions():
        return [item["schedule"]["cron"] for item in api.read_deployment("nightly")["schedules"]]

    shell.wait_until(lambda: list_cron_expressions() == [f"15 {due_time.hour} * * *"])
    if CHROMIUM:
        [page] = api.post("artifacts/filter", artifacts={"flow_run_id": {"any_": [rerun["id"]]}})
        assert_pages_escape_markup(
            address, password, f"runs/flow-run/{rerun['id']}", f"artifacts/artifact/{page['id']}"
        )

    port, token = shell.find_free_port(), "a-token-for-this-test"
    shell.start(workspace.directory, f"nightgate api --port {port}", NIGHTGATE_API_TOKEN=token)

    def post_run(load_date):
        body, headers = {"dataset": "d", "date": load_date}, {"Authorization": f"Bearer {token}"}
        url = f"http://127.0.0.1:{port}/runs"
        return httpx.post(url, json=body, headers=headers, timeout=120).json().get("outcome")

    workspace.write_export(2, "id,status\n2,paid\n")
    workspace.write_export(3, "id,status\n3,paid\n")
    assert shell.wait_until(lambda: post_run("2026-01-02")) == "published"
    children = psutil.Process(serving.pid).children()
    assert password not in str([child.cmdline() for child in children]) + str(announcement)
    serving.terminate()
    assert serving.wait(60) == 0
    assert children and all(map(has_ended, children))
    assert query_history(workspace.home, "SELECT active FROM deployment_schedule") == [(1,)]
    assert post_run("2026-01-03") == "published"
    for file in (workspace.home / "prefect").glob("*.*"):
        assert password.encode() not in file.read_bytes()


def assert_pages_escape_markup(address, password, *paths):
    """Assert that each page shows the cause as text and requests no other host."""
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[only_loopback])
        page, requested_urls = browser.new_page(), []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(address)
        page.get_by_placeholder("admin:pass").fill(password, timeout=60_000)
        page.get_by_role("button", name="Login").click()
        page.wait_for_url("**/dashboard*")
        for path in paths:
            page.goto(f"{address}/{path}")
            expect(page.locator("body")).to_contain_text("<img src=planted>", timeout=60_000)
            expect(page.locator("body")).to_contain_text("d 2026-01-01 is held")
            live = "a[href*='127.0.0.1:9/'], a[href*=planted], img[src*=planted]"
            assert page.locator(live).count() == 0
        assert [
            url for url in requested_urls if not url.startswith((address, "data:", "blob:"))
        ] == []
