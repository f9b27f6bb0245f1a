from datetime import UTC, datetime, time, timedelta
from textwrap import dedent

from nightgate.flows.orchestration import running, schedules, serving
from nightgate.flows.orchestration.dependencies import build_queues

DEPENDS_ON_A = "checks: [{type: relationships, column: id, to: a, field: id}]"


def test_schedule_starts_dataset_after_dependencies(project, workspace):
    project(a="due: '03:00'", b=f"due: '02:00', {DEPENDS_ON_A}", c="due: '02:00'")
    loaded_project = workspace.gate.load_project()
    assert schedules.group_by_start_time(loaded_project) == {time(2): ["c"], time(3): ["a", "b"]}


def test_schedule_starts_group_at_latest_due_time(project, workspace):
    project("groups: {g: {datasets: [a, b]}}", a="due: '01:00'", b="due: '03:00'", c="due: '01:00'")
    loaded_project = workspace.gate.load_project()
    assert schedules.group_by_start_time(loaded_project) == {time(1): ["c"], time(3): ["a", "b"]}
    plan = schedules.plan_scheduled_run(loaded_project, ["a"], datetime(2026, 1, 1, 3, tzinfo=UTC))
    assert [[request.dataset_name for request in batch] for batch in plan.batches] == [["a", "b"]]


def test_scheduled_run_waits_when_started_early():
    schedules.wait_until(due := datetime.now(UTC) + timedelta(seconds=0.2))
    assert datetime.now(UTC) >= due


def test_scheduled_run_includes_dependency_only_without_load(project, workspace):
    project(a="due: '01:00', wait: 3h", b=f"due: '02:00', {DEPENDS_ON_A}")
    loaded_project = workspace.gate.load_project()

    def list_planned_datasets():
        plan = schedules.plan_scheduled_run(
            loaded_project, ["b"], datetime(2026, 1, 1, 2, tzinfo=UTC)
        )
        return [request.dataset_name for request in plan.requests]

    assert list_planned_datasets() == ["a", "b"]
    workspace.write_export(1, "id\n1\n", "a")
    workspace.run(1, datasets=["a"])
    assert list_planned_datasets() == ["b"]


def test_serve_catches_up_only_on_starts_since_it_first_ran(project, workspace):
    project(a="")
    loaded_project = workspace.gate.load_project()
    assert serving._list_missed_datasets(datetime(2025, 1, 1, tzinfo=UTC), loaded_project) == ["a"]
    assert serving._list_missed_datasets(datetime.now(UTC), loaded_project) == []


def test_dask_runs_only_independent_datasets_concurrently(project, workspace):
    top = "dask: tcp://127.0.0.1:1\nmodels: {m: {sql: 'FROM c JOIN d USING (id)', grain: []}}"
    project(top, a="", b=DEPENDS_ON_A, c="", d="", e="")
    loaded_project = workspace.gate.load_project()
    requests = running.plan_run(
        loaded_project, (), workspace.get_date(1), workspace.get_date(2)
    ).requests
    names = [
        "".join(requests[entry.index].dataset_name for entry in queue)
        for queue in build_queues(loaded_project, [[request] for request in requests])
    ]
    assert names == ["abab", "cdcd", "ee"]


def test_every_date_is_scheduled_once_through_clock_changes(project, workspace, shell):
    project("timezone: Europe/London", a="due: '01:30', lag_days: 1")
    script = """
        import asyncio, datetime as dt
        from prefect.server.schemas.schedules import CronSchedule
        from nightgate import Gate
        from nightgate.flows.orchestration.schedules import build_schedules
        project = Gate().load_project()
        [given] = build_schedules(project)
        cron = CronSchedule(cron=given["cron"], timezone=given["timezone"])
        for start in asyncio.run(cron.get_dates(365, dt.datetime(2026, 1, 2, tzinfo=dt.UTC))):
            print(project.datasets["a"].get_latest_due_date(start, project.zone))
    """
    dates = shell.run(workspace.directory, ["python", "-c", dedent(script)]).stdout.split()
    assert dates == [str(workspace.get_date(date_index)) for date_index in range(1, 366)]
