"""Commands and the Python API against the user's own Prefect server."""

import os
import pty
import signal
import subprocess
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from textwrap import dedent

VALID_CSV, DUPLICATE_CSV = "id,status\n{0},paid\n", "id,status\n{0},paid\n{0},paid\n"
STEPS = ["extract", "write staging", "run suite"]


def build_wait_settings():
    """Return settings under which today's export is due and awaited, and today's date."""
    due = datetime.now(UTC) - timedelta(minutes=5)
    return f"due: '{due:%H:%M}', wait: 2h", due.date()


def test_range_creates_flow_run_per_load_and_one_redacted_alert(
    project, workspace, user, server, webhook
):
    project("alerts: ['${HOOK}']", ranged="")
    for date_index, text in {1: VALID_CSV, 2: DUPLICATE_CSV, 4: VALID_CSV}.items():
        workspace.write_export(date_index, text.format(date_index), "ranged")

    command = "nightgate run --from 2026-01-01 --to 2026-01-04"
    result = user.run(workspace.directory, command, HOOK=f"{webhook.url}/hunter2")

    assert result.returncode == 3
    assert result.stderr == "4 loads: 2 published, 1 quarantined, 1 missing.\n"
    runs = server.list_flow_runs("ranged 2026")
    assert [(run["name"][-2:], run["state_type"], run["state_name"]) for run in runs] == [
        ("01", "COMPLETED", "Published"),
        ("02", "FAILED", "Quarantined"),
        ("03", "FAILED", "Missing"),
        ("04", "COMPLETED", "Published"),
    ]
    for run, steps in [(runs[1], [*STEPS, "quarantine"]), (runs[3], [*STEPS, "publish", "alert"])]:
        expected = [f"{step}: Completed" for step in steps]
        user.wait_until(lambda run=run, expected=expected: server.list_task_states(run) == expected)
    assert "id unique" in runs[1]["state"]["message"]
    page = server.read_artifact(runs[1])
    parts = ["What happened", "id unique", "dashboard still shows", "nightgate rerun ranged"]
    assert sorted(parts, key=page.index) == parts
    [alert] = webhook.received
    assert "2026-01-02 is held" in alert["message"] and "2026-01-03 is missing" in alert["message"]
    files = [path for root in (server.home, user.home, workspace.home) for path in root.rglob("*")]
    assert not [path for path in files if path.is_file() and b"hunter2" in path.read_bytes()]


def test_group_creates_one_flow_run_and_one_alert(project, workspace, user, server, webhook):
    top = f"alerts: ['{webhook.url}']\ngroups: {{pair: {{datasets: [first, second]}}}}"
    project(top, first="", second="")
    workspace.write_export(1, VALID_CSV.format(1), "first")
    workspace.write_export(1, DUPLICATE_CSV.format(1), "second")

    assert user.run_loads(workspace.directory, "run first --date 2026-01-01") == (
        1,
        ["first 2026-01-01 quarantined", "second 2026-01-01 quarantined"],
    )
    [run] = server.list_flow_runs("pair 2026")
    assert run["state_name"] == "Quarantined" and "id unique" in run["state"]["message"]
    assert [alert["title"] for alert in webhook.received] == [
        "Nightgate: second 2026-01-01 is held"
    ]


def test_run_isolates_dataset_errors_and_retries_io_errors(project, workspace, user, server):
    project("plugins: [trouble]", failing="", flaky="")
    plugin = """
        from nightgate.pipeline import staging
        real, failures = staging.stage_files, [OSError(5, "Input/output error")]
        def stage(files, *args, **options):
            if "failing" in files[0].name:
                raise KeyError("hunter2")
            if failures:
                raise failures.pop()
            return real(files, *args, **options)
        staging.stage_files = stage
    """
    workspace.write("trouble.py", dedent(plugin))
    for name in ("failing", "flaky"):
        workspace.write_export(1, VALID_CSV.format(1), name)

    assert user.run_loads(workspace.directory, "run --date 2026-01-01") == (
        3,
        ["failing 2026-01-01 missing", "flaky 2026-01-01 published"],
    )
    [failing_run] = server.list_flow_runs("failing 2026")
    assert "unexpected KeyError" in failing_run["state"]["message"]
    assert "hunter2" not in str(server.post("logs/filter")) + server.read_artifact(failing_run)

    def list_staging_attempts(run):
        task_runs = server.post("task_runs/filter", flow_runs={"id": {"any_": [run["id"]]}})
        return [
            (t["state_name"], t["run_count"]) for t in task_runs if t["name"] == "write staging"
        ]

    user.wait_until(lambda: list_staging_attempts(failing_run) == [("Failed", 1)])
    user.wait_until(
        lambda: list_staging_attempts(*server.list_flow_runs("flaky 2026")) == [("Completed", 2)]
    )

    result = user.run(workspace.directory, "nightgate rerun flaky")
    assert (result.returncode, result.stdout) == (0, "")
    assert "nothing to rerun" in result.stderr


def test_late_export_delays_only_dependents(project, workspace, user, server, webhook):
    wait_settings, load_date = build_wait_settings()
    due = wait_settings.partition(",")[0]
    dependency_check = "checks: [{type: relationships, column: id, to: late, field: id}]"
    project(
        f"alerts: ['{webhook.url}']",
        child=f"{due}, {dependency_check}",
        late=wait_settings,
        prompt=due,
    )
    workspace.write(f"child_{load_date}.csv", VALID_CSV.format(1))
    workspace.write(f"prompt_{load_date}.csv", DUPLICATE_CSV.format(1))

    process = user.start(workspace.directory, "nightgate run", subprocess.PIPE)
    user.wait_until(lambda: webhook.received)
    assert f"prompt {load_date} is held" in webhook.received[0]["title"]
    assert not server.list_flow_runs(f"child {load_date}")
    workspace.write(f"late_{load_date}.csv", VALID_CSV.format(1))

    lines = process.communicate(timeout=120)[0].splitlines()
    assert [line.split()[:3:2] for line in lines if line[0] != " "] == [
        ["late", "published"],
        ["child", "published"],
        ["prompt", "quarantined"],
    ]


def test_range_sends_summary_when_interrupted(project, workspace, user, server, webhook):
    wait_settings, load_date = build_wait_settings()
    project(f"alerts: ['{webhook.url}']", cut=wait_settings)
    before = load_date - timedelta(1)
    workspace.write(f"cut_{before}.csv", DUPLICATE_CSV.format(1))

    process = user.start(workspace.directory, f"nightgate run --from {before} --to {load_date}")
    user.wait_until(
        lambda: [run for run in server.list_flow_runs(f"cut {load_date}") if run["start_time"]]
    )
    process.send_signal(signal.SIGTERM)

    assert process.wait(60) == 130
    assert [alert["title"] for alert in webhook.received] == [f"Nightgate: cut {before} is held"]
    assert [run["state_name"] for run in server.list_flow_runs("cut 2")] == [
        "Quarantined",
        "Cancelled",
    ]


def test_range_shows_progress_bar_on_terminal(project, workspace, user):
    project(barred="")
    screen, terminal = pty.openpty()
    command = "nightgate run --from 2026-01-01 --to 2026-01-02 --json"
    env = user.env | {"TERM": "xterm"}
    process = subprocess.Popen(
        command.split(), cwd=workspace.directory, env=env, stdout=subprocess.PIPE, stderr=terminal
    )
    os.close(terminal)
    screen_output = b""
    with suppress(OSError):  # Linux raises EIO once the child closes the terminal.
        while chunk := os.read(screen, 4096):
            screen_output += chunk
    os.close(screen)
    assert b"1/2" in screen_output
    assert [line[:1] for line in process.communicate()[0].splitlines()] == [b"{", b"{"]


def test_gate_runs_inside_user_flow(project, workspace, user, server):
    project(nested="")
    workspace.write_export(1, DUPLICATE_CSV.format(1), "nested")
    workspace.write("fixed.csv", VALID_CSV.format(1))
    script = """
        import asyncio, datetime
        from prefect import flow
        from nightgate import Gate
        day = datetime.date(2026, 1, 1)

        @flow
        def theirs():
            print(Gate().run(date=day)[0].outcome)

        @flow
        async def theirs_async():
            print((await Gate().arerun("nested", day, files=["fixed.csv"]))[0].outcome)

        theirs()
        asyncio.run(theirs_async())
    """
    result = user.run(workspace.directory, ["python", "-c", dedent(script)])
    assert result.stdout.split() == ["quarantined", "published"]
    assert [bool(run["parent_task_run_id"]) for run in server.list_flow_runs("nested 2026")] == [
        True,
        True,
    ]


def test_run_rejects_invalid_usage_before_startup(workspace, capsys):
    workspace.write_suite()
    assert workspace.run_command("run", "nope") == 2
    assert workspace.run_command("run", "--file", "absent.csv") == 2
    assert workspace.run_command("rerun", "d", "--file", "absent.csv") == 2
    assert "no file absent.csv" in capsys.readouterr().err
    assert not workspace.home.exists()
