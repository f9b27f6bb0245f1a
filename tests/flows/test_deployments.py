"""prefect.yaml on a real server, with a process worker."""

import subprocess
from pathlib import Path

import httpx

from nightgate.flows.orchestration.prefect_home import PrefectHome

SUITE = """
timezone: America/New_York
datasets:
  sales: {export: "sales_{date}.csv", grain: [id], due: "02:00", lag_days: 1}
  stock: {export: stock.csv, grain: [id], due: "06:30", mode: snapshot}
"""


def test_worker_runs_every_deployment(workspace, user, server):
    workspace.write("nightgate.yml", SUITE)
    workspace.write_export(1, "id\n1\n1\n", "sales")
    workspace.write("stock.csv", "id\n1\n")
    output = user.run(workspace.directory, "nightgate serve --print-yaml").stdout
    assert output == (Path(__file__).parents[2] / "prefect.yaml").read_text()
    workspace.write("prefect.yaml", output)
    worker = "prefect worker start --pool nightgate --type process"
    user.start(user.home, worker, PREFECT_WORKER_QUERY_SECONDS="0.5")
    user.wait_until(lambda: server.post("work_pools/filter"))
    result = user.run(workspace.directory, "prefect --no-prompt deploy --all")
    assert result.returncode == 0, result.stdout

    schedules = server.read_deployment("nightly")["schedules"]
    assert {
        (s["schedule"]["cron"], s["schedule"]["timezone"], *s["parameters"]["datasets"])
        for s in schedules
    } == {("0 2 * * *", "America/New_York", "sales"), ("30 6 * * *", "America/New_York", "stock")}
    assert not server.read_deployment("rerun")["schedules"]

    # It starts long after its time, and still loads its own date.
    nightly_run = server.run_deployment("nightly", "2026-01-02T07:00:00Z", datasets=["sales"])
    assert (nightly_run["name"], nightly_run["state_name"]) == ("sales 2026-01-01", "Quarantined")
    assert "id unique" in server.read_artifact(nightly_run)
    user.wait_until(lambda: "alert: Completed" in server.list_task_states(nightly_run))

    load = {"dataset": "sales", "date": "2026-01-01"}
    workspace.write_export(1, "id\n1\n2\n", "sales")
    assert server.run_deployment("rerun", **load, refetch=True)["state_name"] == "Published"
    assert server.run_deployment("retract", **load, reason="wrong")["state_name"] == "Retracted"
    assert workspace.query("SELECT count(*) FROM sales") == [(0,)]
    released = server.run_deployment("release", **load, reason="right after all", who="on call")
    assert "release by on call: right after all" in server.read_artifact(released)
    assert workspace.query("SELECT count(*) FROM sales") == [(2,)]

    # Catching up makes subflows. Today's stock.csv is not loaded for a past date.
    workspace.write_export(2, "id\n3\n", "sales")
    workspace.write_export(3, "id\n4\n", "sales")
    late = server.run_deployment("nightly", "2026-01-04T12:00:00Z")
    assert late["state_name"] == "Missing"
    assert "stock 2026-01-04 is missing" in server.read_artifact(late)
    assert workspace.query("SELECT count(*) FROM sales") == [(4,)]

    failed_run = server.run_deployment("rerun", dataset="sale")
    assert failed_run["state_name"] == "Failed"
    assert "Did you mean `sales`" in failed_run["state"]["message"]
    assert server.get(f"flow_runs/{nightly_run['id']}")["state_name"] == "Quarantined"
    server.post(f"deployments/{server.read_deployment('nightly')['id']}/pause_deployment")


SCHEDULED_RUNS = """
import json, sqlite3, sys
from datetime import UTC, datetime
from pathlib import Path
from prefect import get_client
from prefect.flow_engine import run_flow
from prefect.states import Scheduled
from nightgate.flows.deployments import nightly
from nightgate.flows.orchestration.deploying import update_schedules
from nightgate.config.loader import load_project

client, file = get_client(sync_client=True), Path("nightgate.yml")
deployment = client.create_deployment(client.create_flow(nightly), "pausing")
update_schedules(deployment, load_project(file))

def read_schedules():
    return {schedule.slug: schedule for schedule in client.read_deployment_schedules(deployment)}

def set_active(slug, active):
    client.update_deployment_schedule(deployment, read_schedules()[slug].id, active=active)

def run_schedule(slug):
    parameters = read_schedules()[slug].parameters
    noon = Scheduled(scheduled_time=datetime(2026, 1, 1, 12, tzinfo=UTC))
    run = client.create_flow_run_from_deployment(deployment, parameters=parameters, state=noon)
    # Only the scheduler can set these, and it looks once a minute.
    with sqlite3.connect(sys.argv[1], timeout=60) as database:
        database.execute(
            "UPDATE flow_run SET auto_scheduled = 1, created_by = ? WHERE id = ?",
            (json.dumps({"type": "SCHEDULE", "display_value": slug}), str(run.id)),
        )
    run_flow(nightly, flow_run=run)  # As a worker's process does. It must not raise.
    state = client.read_flow_run(run.id).state
    print(state.type.value, state.name)

set_active("due-0500", False)
set_active("due-0600", False)
set_active("due-0600", True)
run_schedule("due-0600")
for due in ("07:00", "06:00"):
    set_active(next(slug for slug, s in read_schedules().items() if not s.active), False)
    file.write_text(file.read_text().replace("05:00", due).replace("07:00", due))
    update_schedules(deployment, load_project(file))
    print(sorted((s.slug, s.active, *s.parameters["datasets"]) for s in read_schedules().values()))
client.delete_deployment(deployment)
"""


def test_serve_preserves_pause_and_completes_quarantined_run(workspace, user, server, project):
    needs_a = "checks: [{type: relationships, column: id, to: a, field: id}]"
    project(a="due: '05:00'", b=f"due: '06:00', {needs_a}")
    workspace.write_export(1, "id\n1\n", "a")
    workspace.write_export(1, "id\n1\n1\n", "b")
    result = user.run(
        workspace.directory, ["python", "-c", SCHEDULED_RUNS, server.home / "prefect.db"]
    )
    assert result.stdout.splitlines() == [
        "FAILED Quarantined",
        "[('due-0700', True, 'b'), ('due-0700-apart', False, 'a')]",
        "[('due-0600', True, 'b'), ('due-0600-apart', False, 'a')]",
    ]
    assert [report.dataset for report in workspace.gate.loads()] == ["b"]


def test_serve_isolates_deployments_on_shared_server(create_workspace, user, server):
    def serve_once(workspace, paused=()):
        child = user.start(workspace.directory, "nightgate serve --prefix shop-", subprocess.PIPE)
        assert "Prefect UI is at" in child.stdout.readline()
        user.wait_until(lambda: PrefectHome(workspace.home).read_paused_datasets() == set(paused))
        child.terminate()
        assert child.wait(60) == 0
        return server.get("deployments/name/nightgate-nightly/shop-nightly")

    shop = create_workspace().write_suite()
    nightly = serve_once(shop)
    path = f"deployments/{nightly['id']}/schedules/{nightly['schedules'][0]['id']}"
    httpx.patch(f"{server.url}/{path}", json={"active": False}).raise_for_status()
    assert [schedule["active"] for schedule in serve_once(shop, paused=["d"])["schedules"]] == [
        False
    ]

    other = user.run(create_workspace().write_suite().directory, "nightgate serve --prefix shop-")
    assert other.returncode == 2 and "another project" in other.stderr
