"""Keep the stored upsert tables, models and metrics equal to their SQL, in every commit."""

from collections.abc import Iterable
from contextlib import closing
from functools import partial

from nightgate.config import lineage
from nightgate.config.project import Project
from nightgate.core.errors import CannotRun
from nightgate.core.schema import normalize_name
from nightgate.pipeline import ownership
from nightgate.pipeline.materializer import (
    VOLATILE_EPOCH_KEY,
    Materializer,
    MissingInputError,
    read_stored_version,
)
from nightgate.pipeline.metrics import build_metric_view
from nightgate.pipeline.references import clean_stored_references
from nightgate.quarantine.stale_reasons import set_stale_reason
from nightgate.warehouse.sql_analysis import find_volatile_call
from nightgate.warehouse.sql_parsing import find_table_names
from nightgate.warehouse.store import Commit, Store
from nightgate.warehouse.tables import derived
from nightgate.warehouse.tables.definitions import SYSTEM_PREFIX

STALE_CAUSE = "build"


def refresh_derived_tables(project: Project, commit: Commit) -> None:
    """Recompute the derived rows that are missing, or whose SQL or inputs have changed.

    A table that cannot be computed gives its readers an error, and is retried in the next commit.
    """
    store = commit.store
    views, queries = store.get_views(), _get_published_queries(project, store)
    upsert_names = [table.name for table in store.list_tables() if table.mode == "upsert"]
    for name in derived.list_derived_names(store):
        if name not in views and name not in upsert_names:
            derived.drop_derived_table(commit, name)
            set_stale_reason(store, name, STALE_CAUSE, None)
    foreign = ownership.list_foreign_names(project, store)
    foreign_queries = {name: view.sql for name, view in views.items() if name in foreign}
    changed_datasets = project.datasets.keys() & commit.changed_keys.keys()
    changed_tables = [key for key, owner in project.owners.items() if owner in changed_datasets]
    names = [
        *(name for name in upsert_names if name not in views),
        *queries,
        *_list_dependent_queries(changed_tables, foreign_queries),
    ]
    if not names:
        return
    queries |= foreign_queries
    get_source = partial(read_stored_version, store)
    with (
        store.create_temp_directory() as temp_directory,
        closing(Materializer(project, store, temp_directory, queries, get_source)) as materializer,
    ):
        for name in names:
            message = None
            try:
                materializer.get_version(name)
            except CannotRun as error:
                message = _format_build_error(project, name, queries, error)
                derived.save_build_error(commit, name, message)
            set_stale_reason(store, name, STALE_CAUSE, message)
        # Saving moves the files, so it waits until nothing else reads them.
        for name, version in materializer.derived_versions.items():
            derived.save_derived_version(commit, name, version)


def _format_build_error(
    project: Project, name: str, queries: dict[str, str], error: CannotRun
) -> str:
    """Return the message for readers of `name`. `queries` has the published SQL by name.

    `error` may quote the value of a `${NAME}`, which `project` can mask only in its current SQL.
    """
    current = {model_name: model.sql for model_name, model in project.models.items()}
    for metric in project.metrics:
        view = build_metric_view(project, metric)
        current[view.name] = view.sql
    outdated = {key for key, sql in queries.items() if current.get(key) != sql}
    affected = {*outdated, *_list_dependent_queries(outdated, queries)}
    if name in affected and not isinstance(error, MissingInputError):
        return (
            f"{name} cannot be built from its published SQL. Run the project file that defines it "
            "to see the cause."
        )
    return project.mask_sql_values(f"{name} cannot be built: {error}")


def _list_dependent_queries(tables: Iterable[str], queries: dict[str, str]) -> list[str]:
    """Return the names in `queries` that read one of `tables`, directly or through one another."""
    keys = set(map(normalize_name, tables))
    dependents: list[str] = []
    while readers := [
        name
        for name, sql in queries.items()
        if name not in dependents and keys & find_table_names(sql)
    ]:
        dependents += readers
        keys.update(map(normalize_name, readers))
    return dependents


def refresh_definitions(project: Project, commit: Commit) -> None:
    """Publish the metrics' SQL, drop removed models and metrics, and expire volatile results."""
    store = commit.store
    metric_views = [build_metric_view(project, name) for name in project.metrics]
    for view in metric_views:
        commit.define_view(view)
    retained = {*project.models, *(view.name for view in metric_views)}
    for name in store.get_views().keys() - retained - ownership.list_foreign_names(project, store):
        if not name.startswith(SYSTEM_PREFIX):
            commit.drop_view(name)
    if any(map(find_volatile_call, _get_published_queries(project, store).values())):
        epoch = store.ledger.get_setting(VOLATILE_EPOCH_KEY, 0)
        store.ledger.set_setting(VOLATILE_EPOCH_KEY, epoch + 1)
    with store.create_temp_directory() as temp_directory:
        clean_stored_references(project, commit, temp_directory)


def invalidate_derived_tables(store: Store) -> None:
    """Make the open commit recompute every upsert table, model and metric from its inputs."""
    for name in derived.list_derived_names(store):
        derived.invalidate_derived_table(store, name)


def describe_volatility(project: Project, model: str) -> str:
    """Return a sentence for the status of a model that reads the clock, or "" for any other."""
    upstream = lineage.get_upstream_tables(project, model) & project.models.keys()
    for name in [model, *sorted(upstream)]:
        if call := find_volatile_call(project.models[name].sql):
            return f"It depends on {call}, which is evaluated at each run and not at each query."
    return ""


def _get_published_queries(project: Project, store: Store) -> dict[str, str]:
    """Return the published SQL of the project's models and metrics.

    Another project's SQL needs that project's time zone and limits, so it is computed here only
    if this project changes a dataset that it reads.
    """
    names = {*project.models, *(f"metrics.{name}" for name in project.metrics)}
    return {name: view.sql for name, view in store.get_views().items() if name in names}
