"""The heavy steps on a real Dask scheduler, with worker processes of their own."""

import json
import subprocess

from nightgate.flows.orchestration import cluster

SUITE = """
datasets:
  a:
    export: a_{date}.csv
    grain: [id]
    columns: {amount: "decimal(9,2)"}
    checks:
      - {type: history, metric: sum(amount)}
      - {type: python, function: "probe:stall_once"}
  b: {export: "b_{date}.csv", grain: [id]}
  c:
    export: c_{date}.csv
    grain: [id]
    checks: [{type: relationships, column: id, to: d, field: id}]
  d: {export: "d_{date}.csv", grain: [id]}
groups: {g: {datasets: [c, d]}}
models:
  totals: {sql: "SELECT _load_date AS day, sum(amount) FROM a GROUP BY 1", grain: [day]}
"""
PROBE = """
import os, time
from pathlib import Path

def stall_once(table):
    stall = Path(__file__).with_name("stall")
    if len(table) == 11 and stall.exists():
        stall.unlink()
        stall.with_name("stalled").write_text(str(os.getpid()))
        time.sleep(600)
    return True
"""
RANGE = "nightgate run a b --from 2026-01-01 --to 2026-01-06 --json"


def write_project(workspace, top=""):
    workspace.write("nightgate.yml", top + SUITE)
    workspace.write("probe.py", PROBE)
    for date_index, count in enumerate([10, 10, 11, 10, 50, 10], 1):
        workspace.write_export(
            date_index,
            "id,amount\n" + "".join(f"{date_index}-{i},2.50\n" for i in range(count)),
            "a",
        )
        workspace.write_export(
            date_index, "id\n" + f"{date_index}\n" * (1 + (date_index == 2)), "b"
        )
    return workspace


def test_dask_results_match_local_when_worker_is_killed(create_workspace, user):
    address = f"tcp://127.0.0.1:{(port := user.find_free_port())}"
    loopback_options = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"
    local_workspace, dask_workspace = (
        write_project(create_workspace()),
        write_project(create_workspace(), f"dask: {address}"),
    )
    user.start(user.home, f"dask scheduler --port {port} {loopback_options}")
    worker = f"dask worker {address} --no-nanny --nthreads 1 {loopback_options}"
    workers = {item.pid: item for item in [user.start(user.home, worker) for _ in range(2)]}
    expected = user.run(local_workspace.directory, RANGE).stdout
    dask_workspace.write("stall", "")

    process = user.start(dask_workspace.directory, RANGE, subprocess.PIPE)
    stalled = dask_workspace.directory / "stalled"
    workers[int(user.wait_until(lambda: stalled.exists() and stalled.read_text()))].kill()
    output = process.communicate(timeout=200)[0]

    assert process.returncode == 1
    assert output == expected
    held = [
        report
        for report in map(json.loads, output.splitlines())
        if report["outcome"] != "published"
    ]
    assert [(report["dataset"], report["date"]) for report in held] == [
        ("b", "2026-01-02"),
        ("a", "2026-01-05"),
    ]
    for table in ("a", "b", "totals"):
        assert dask_workspace.query(f"FROM {table} ORDER BY ALL") == local_workspace.query(
            f"FROM {table} ORDER BY ALL"
        )

    for name in ("c", "d"):
        dask_workspace.write_export(1, "id\n1\n", name)
    assert user.run_loads(dask_workspace.directory, "run g --date 2026-01-01") == (
        0,
        ["c 2026-01-01 published", "d 2026-01-01 published"],
    )

    dask_workspace.write("probe.py", PROBE.replace("return True", "return False"))
    dask_workspace.write_export(7, "id,amount\n7,25\n", "a")
    stale = user.run(dask_workspace.directory, "nightgate run a --date 2026-01-07")
    assert stale.returncode == 3 and "Restart the workers" in stale.stdout


def test_missing_extra_error_names_install_command(workspace, monkeypatch, capsys):
    workspace.write_suite(top="dask: tcp://127.0.0.1:1")
    monkeypatch.setattr(cluster, "find_spec", lambda name: None)
    assert workspace.run_command("run") == 2
    assert 'pip install ".[dask]"' in capsys.readouterr().err
