"""Alerts about the scheduler and Prefect, which concern no single load."""

from collections.abc import Iterable
from dataclasses import replace

from nightgate.config.project import Project
from nightgate.core.errors import normalize_error
from nightgate.pipeline.context import get_load_history
from nightgate.pipeline.maintenance import read_store
from nightgate.quarantine.alerts import delivery, messages
from nightgate.warehouse.store import Store


def post_outage(
    project: Project,
    store: Store,
    datasets: Iterable[str],
    headline: str,
    detail: str,
    level: messages.AlertLevel,
) -> None:
    """Queue an alert for each route that covers one of `datasets`, in as few copies as possible."""
    routes = list(project.alerts)
    for name in datasets:
        history = get_load_history(project, store, name)
        alert = messages.Alert(name, headline, [project.redact_variables(detail)], level=level)
        tagged_alert = replace(alert, tags=list(history.tags))
        remaining_routes = [route for route in routes if not route.matches(tagged_alert)]
        if len(remaining_routes) < len(routes):
            messages.enqueue_alert(history, alert)
        routes = remaining_routes


def send_outage(project: Project, headline: str, detail: str) -> list[str]:
    """Send a failure alert about the whole project now. Returns the delivery errors."""
    try:
        store = read_store(project, preview_renames=False)
        store = store if store.exists else Store.open(project.home_path)
        post_outage(project, store, project.datasets, headline, detail, "failure")
        histories = {name: get_load_history(project, store, name) for name in project.datasets}
        return delivery.deliver_outbox(store, project.alerts, None, histories)
    except Exception as error:
        return [f"The alert was not sent. {normalize_error(error)}"]
