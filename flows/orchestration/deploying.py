"""Keeping the nightly deployment's schedules the same as the project file's."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.schedules import CronSchedule

from nightgate.config.loader import load_project
from nightgate.config.project import Project
from nightgate.flows.orchestration import schedules as nightly_schedules


def describe_project() -> dict[str, Any]:
    """Return prefect.yaml's build values for $NIGHTGATE_PROJECT, or the working directory."""
    project = load_project(os.environ.get("NIGHTGATE_PROJECT"), alerts=False)
    return {
        "file": str(project.file),
        "folder": str(project.directory),
        "schedules": nightly_schedules.build_schedules(project),
    }


@dataclass(frozen=True)
class ScheduleState:
    """The project's datasets, as the server's schedules list them."""

    by_slug: dict[str, list[str]]
    paused: set[str]
    unscheduled: list[str]


def get_schedule_state(schedules: Sequence[DeploymentSchedule], project: Project) -> ScheduleState:
    """Map schedules to datasets, by slug where pausing or resuming cleared the parameters."""
    managed = _select_managed(schedules)
    configured = {
        slug: (schedule.parameters or {}).get("datasets", []) for slug, schedule in managed.items()
    }
    listed = set(chain(*configured.values()))
    by_slug = {
        slug: names
        or [
            name
            for name in nightly_schedules.list_slug_datasets(project, slug)
            if name not in listed
        ]
        for slug, names in configured.items()
    }
    scheduled = set(chain(*by_slug.values()))
    unscheduled = [name for name in project.datasets if name not in scheduled]
    inactive = [slug for slug, schedule in managed.items() if not schedule.active]
    paused = {name for slug in inactive for name in by_slug[slug]}
    if all(configured[slug] for slug in inactive):
        return ScheduleState(by_slug, paused, unscheduled)
    # An unscheduled dataset may have been in the cleared schedule until its `due` changed.
    return ScheduleState(by_slug, paused.union(unscheduled), [])


def update_schedules(
    deployment: UUID, project: Project, paused: Collection[str] = ()
) -> ScheduleState:
    """Sync the schedules and return their previous state. `paused` adds to the paused set."""
    with get_client(sync_client=True) as client:
        existing = client.read_deployment_schedules(deployment)
        previous_state = get_schedule_state(existing, project)
        paused = previous_state.paused.union(paused)
        expected = {
            schedule["slug"]: _build_schedule(schedule, paused)
            for schedule in nightly_schedules.build_schedules(project, paused)
        }
        for slug, old in _select_managed(existing).items():
            new = expected.get(slug)
            if not new or (new.schedule, new.active) != (old.schedule, old.active):
                client.delete_deployment_schedule(deployment, old.id)
                continue
            del expected[slug]
            # The client's own methods cannot give a schedule its slug or parameters.
            if new.parameters != old.parameters:
                client.request(
                    "PATCH",
                    "/deployments/{id}/schedules/{schedule_id}",
                    path_params={"id": deployment, "schedule_id": old.id},
                    json={"parameters": new.parameters},
                )
        if expected:
            client.request(
                "POST",
                "/deployments/{id}/schedules",
                path_params={"id": deployment},
                json=[schedule.model_dump(mode="json") for schedule in expected.values()],
            )
    return previous_state


def read_paused_datasets(deployment: UUID, project: Project) -> set[str]:
    with get_client(sync_client=True) as client:
        return get_schedule_state(client.read_deployment_schedules(deployment), project).paused


def read_inactive_datasets(deployment: UUID, project: Project) -> set[str]:
    """Return the datasets whose schedule is paused, or all if `deployment` itself is paused."""
    with get_client(sync_client=True) as client:
        response = client.read_deployment(deployment)
    if response.paused:
        return set(project.datasets)
    return get_schedule_state(response.schedules, project).paused


def restore_parameters(deployment: UUID, project: Project) -> None:
    """Restore the parameters that a pause cleared, while `project` still matches the slugs."""
    with get_client(sync_client=True) as client:
        managed = _select_managed(client.read_deployment_schedules(deployment))
    if not all(schedule.parameters for schedule in managed.values()):
        update_schedules(deployment, project)


def _select_managed(schedules: Sequence[DeploymentSchedule]) -> dict[str, DeploymentSchedule]:
    return {
        schedule.slug: schedule
        for schedule in schedules
        if schedule.slug and schedule.slug.startswith(nightly_schedules.SLUG_PREFIX)
    }


def _build_schedule(
    configured: dict[str, Any], paused: Collection[str]
) -> DeploymentScheduleCreate:
    return DeploymentScheduleCreate(
        schedule=CronSchedule(cron=configured["cron"], timezone=configured["timezone"]),
        active=configured["parameters"]["datasets"][0] not in paused,
        slug=configured["slug"],
        parameters=configured["parameters"],
    )
