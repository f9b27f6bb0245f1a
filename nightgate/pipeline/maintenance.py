"""Open the store before a run, and finalize it afterwards."""

from functools import partial

from nightgate.config.project import Project
from nightgate.core.errors import UsageError, translate_io_errors
from nightgate.core.schema import LOAD_DATE
from nightgate.pipeline import materialization, models, ownership, renames, system_tables
from nightgate.pipeline.context import get_current_time, get_load_history
from nightgate.pipeline.damage_reporting import record_damage
from nightgate.pipeline.dependent_checks import reevaluate_dependent_checks
from nightgate.pipeline.table_resolver import build_declared_table
from nightgate.quarantine import retention
from nightgate.quarantine.alerts import delivery
from nightgate.warehouse.ledger.migrations.format_1 import migrate_store
from nightgate.warehouse.store import Store


class NameReusedError(UsageError):
    """The store has the name with another case or table type."""


def open_store(project: Project) -> Store:
    """Open the store for writing, and create the table of each new dataset."""
    with translate_io_errors():
        store = _open_project_store(project, create=True)
        _reject_reused_names(project, store)
        ownership.reject_foreign_names(project, store)
        renames.apply_renames(project, store)
        has_new_dataset = any(store.get_table(name) is None for name in project.datasets)
        if has_new_dataset or system_tables.needs_rewrite(project, store):
            _refresh_catalog(project, store)
        record_damage(project, store)
        return store


def _open_project_store(project: Project, create: bool) -> Store:
    hooks = [
        partial(materialization.refresh_derived_tables, project),
        partial(reevaluate_dependent_checks, project),
        partial(system_tables.refresh_system_tables, project),
    ]
    # A backfill would otherwise wait for each commit. `finalize_run` waits for the last.
    return Store.open(
        project.home_path, create, hooks=hooks, defer_visibility=create, migrate=migrate_store
    )


def _reject_reused_names(project: Project, store: Store) -> None:
    for name in [*project.datasets, *project.references]:
        if stored := store.get_table(name):
            table_type = "dataset" if LOAD_DATE in stored.columns else "reference"
            if stored.name != name or (table_type == "dataset") != (name in project.datasets):
                raise NameReusedError(
                    f"{store.home} already has a {table_type} named `{stored.name}`. Keep that "
                    f"as it was, or give `{name}` a name that differs in more than case."
                )


def read_store(project: Project, preview_renames: bool = True) -> Store:
    """Open the store without updating its tables. A store that does not exist is empty.

    Without `preview_renames`, a dataset whose rename is pending keeps its stored name.
    """
    with translate_io_errors():
        store = _open_project_store(project, create=False)
        return renames.preview_renames(project, store) if preview_renames else store


def recover_store(project: Project, apply_renames: bool = False) -> Store:
    """Open the store, and rewrite system tables left outdated by a crash or a privacy change.

    While a rename is pending, the store is read-only, unless `apply_renames` commits it.
    """
    with translate_io_errors():
        store = _open_project_store(project, create=False)
        if apply_renames and renames.find_pending_renames(project, store):
            return open_store(project)
        store = renames.preview_renames(project, store)
        if not store.is_read_only and system_tables.are_outdated(project, store):
            _reject_reused_names(project, store)
            ownership.reject_foreign_names(project, store)
            _refresh_catalog(project, store)
        record_damage(project, store)
        return store


def finalize_run(project: Project, store: Store, dataset: str | None = None) -> list[str]:
    """Send the alerts, of one dataset or all, and update the warehouse's other tables.

    Return a message per non-fatal failure; none of them loses data.
    """
    with translate_io_errors():
        try:
            problems = models.publish_changed_models(project, store)
            _refresh_catalog(project, store)
            # The run may have replaced a damaged file.
            record_damage(project, store)
            if project.keep_days:
                foreign = ownership.list_foreign_names(project, store)
                retention.prune_closed_loads(
                    store, project.keep_days, get_current_time(), excluded=foreign
                )
            store.delete_unused_files()
        finally:
            store.wait_until_visible()
            undelivered = deliver_alerts(project, store, dataset)
        return problems + undelivered


def deliver_alerts(project: Project, store: Store, dataset: str | None = None) -> list[str]:
    """Send the pending alerts of `dataset`, or of all datasets. Return a line per failure."""
    histories = {name: get_load_history(project, store, name) for name in project.datasets}
    excluded = ownership.list_foreign_names(project, store)
    return delivery.deliver_outbox(store, project.alerts, dataset, histories, excluded)


def _refresh_catalog(project: Project, store: Store) -> None:
    with store.commit() as commit:
        for name, dataset in project.datasets.items():
            if store.get_table(name) is None:
                commit.define_table(build_declared_table(name, dataset))
        materialization.refresh_definitions(project, commit)
