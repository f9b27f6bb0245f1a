"""Adding the checks and groups that relate a learned dataset to the project's other datasets."""

import logging
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

from nightgate.checks.drift.profiling import profile_load
from nightgate.checks.registry import build_check
from nightgate.config import lineage
from nightgate.config.editor import CommentedValue, add_to_dataset, add_to_group
from nightgate.config.loader import load_project
from nightgate.config.project import Group, Project
from nightgate.config.yaml_writer import contains_variable
from nightgate.core.errors import NightgateError
from nightgate.core.schema import normalize_name
from nightgate.ingest.sources.locations import is_dated, list_export_dates
from nightgate.pipeline.context import RunContext
from nightgate.pipeline.table_resolver import TableResolver, open_resolver
from nightgate.tools.learning.past_exports import PastExports
from nightgate.tools.learning.relations import PastLoads, Relation, find_relation, is_named_after
from nightgate.tools.learning.suite import find_anomalous_loads
from nightgate.warehouse.store import Store

logger = logging.getLogger(__name__)


def add_relations(file: Path, name: str, dates: list[date]) -> list[str]:
    """Add to `file` what relates dataset `name` to the others on `dates`, and return notes."""
    project = load_project(file, alerts=False)
    notes = []
    for relation in list(_iter_relations(project, name, dates)):
        notes += _add_relation(load_project(file, alerts=False), relation)
    return notes


def _iter_relations(project: Project, name: str, dates: list[date]) -> Iterator[Relation]:
    # A query is left out, since `init` was not asked to run it.
    others = [
        other
        for other, dataset in project.datasets.items()
        if other != name and isinstance(dataset.export, str)
    ]
    if not others:
        return
    context = RunContext(project, Store.create_empty(project.home_path), persist=False)
    with (
        TemporaryDirectory(prefix="nightgate-") as directory,
        open_resolver(context, name, dates[-1], Path(directory), rows=10**8) as resolver,
    ):
        if not (own := _read_loads(resolver, name, dates)):
            return
        for other_name in others:
            if not (other := _read_loads(resolver, other_name, dates)):
                continue
            # If each has every key of the other, the parent is the one that the key is named after.
            is_parent = any(is_named_after(column, name) for column in own.dataset.grain)
            child, parent = (other, own) if is_parent else (own, other)
            if relation := find_relation(child, parent) or find_relation(parent, child):
                yield relation


def _read_loads(resolver: TableResolver, name: str, dates: list[date]) -> PastLoads | None:
    """Return the loads of dataset `name` on `dates`, or None if none can be read."""
    dataset = resolver.project.datasets[name]
    try:
        if is_dated(dataset.export):
            listed = list_export_dates(dataset.export, dataset, resolver.project.directory)
            dates = sorted(set(dates).intersection(listed))
        else:
            dates = dates[-1:]
        loads = PastExports(resolver, name, dataset).read_as_declared(dates)
        anomalous_dates = frozenset(find_anomalous_loads(list(map(profile_load, loads))))
    except NightgateError as error:
        logger.debug("Cannot read the exports of %s: %s", name, type(error).__name__)
        return None
    loads_by_date = {load.day: load for load in loads}
    return PastLoads(name, dataset, loads_by_date, anomalous_dates) if loads else None


def _add_relation(project: Project, relation: Relation) -> list[str]:
    child, parent = relation.child, relation.parent
    dataset = project.datasets[child]
    # A dataset that already reads the other has had its relation written or edited by the user.
    if parent in lineage.get_check_inputs(project, dataset.checks):
        return []
    checks = [item for item in relation.checks if not contains_variable(item[0])]
    extended = dataset.model_copy(
        update={"checks": (*dataset.checks, *(build_check(settings) for settings, _ in checks))}
    )
    trial = project.model_copy(update={"datasets": project.datasets | {child: extended}})
    notes = []
    if relation.group_evidence and (grouped := _group_datasets(trial, parent, child)):
        trial, group = grouped, grouped.get_group(child)
        assert group
        members = trial.groups[group].datasets
        add_to_group(project.file, group, CommentedValue(members, relation.group_evidence))
        notes.append(f"The group {group} publishes {', '.join(members)} together.")
    if lineage.find_check_cycle(trial):
        return notes
    add_to_dataset(project.file, child, {}, {}, [CommentedValue(*item) for item in checks])
    return [
        *(f"Added a {s['type']} check of {child} on {parent}: {why}." for s, why in checks),
        *notes,
    ]


def _group_datasets(project: Project, parent: str, child: str) -> Project | None:
    """Return `project` with both in one group, or None if both have one or it would be invalid."""
    parent_group, child_group = project.get_group(parent), project.get_group(child)
    if parent_group and child_group:
        return None
    name = parent_group or child_group or f"{parent}_group"
    is_new = not (parent_group or child_group)
    if is_new and normalize_name(name) in {*project.owners, *map(normalize_name, project.groups)}:
        return None
    existing = () if is_new else project.groups[name].datasets
    group = Group(datasets=tuple(dict.fromkeys([*existing, parent, child])))
    grouped = project.model_copy(update={"groups": project.groups | {name: group}})
    return None if lineage.find_check_cycle(grouped) else grouped
