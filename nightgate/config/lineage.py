"""Dependencies between a project's datasets, references and models."""

import re
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

from nightgate.checks.base import Check
from nightgate.config.project import Project
from nightgate.core.schema import normalize_name

PUBLISHED_NAME = re.compile(r'published"?\s*\.\s*(?:"([^"]+)"|(\w+))', re.IGNORECASE)


def get_model_inputs(project: Project, model: str) -> set[str]:
    """Return the datasets, references and models that a model's SQL names."""
    return set(project.list_inputs(model))


def get_upstream_tables(project: Project, model: str) -> set[str]:
    """Return the tables that `model` reads, directly or through other models."""
    return _add_upstream_tables(project, get_model_inputs(project, model))


def _add_upstream_tables(project: Project, names: set[str]) -> set[str]:
    return names.union(*(get_upstream_tables(project, name) for name in names & {*project.models}))


def sort_models(project: Project) -> list[str]:
    graph = {model: project.list_inputs(model) for model in project.models}
    return [name for name in TopologicalSorter(graph).static_order() if name in project.models]


def get_affected_models(
    project: Project, changed: Iterable[str], references_too: bool
) -> list[str]:
    """Return the models downstream of the `changed` tables, in dependency order.

    With `references_too`, the references of those models count as changed, transitively.
    """
    affected = set(changed)
    reads = {model: get_upstream_tables(project, model) | {model} for model in sort_models(project)}
    while True:
        models = [model for model, names in reads.items() if names & affected]
        references = {name for model in models for name in reads[model] & {*project.references}}
        if not references_too or references <= affected:
            return models
        affected |= references


def get_check_inputs(project: Project, checks: Iterable[Check]) -> set[str]:
    """Return the tables that `checks` read, directly or through models."""
    checks = list(checks)
    texts = [value for check in checks for value in vars(check).values() if isinstance(value, str)]
    in_sql = ["".join(match) for text in texts for match in PUBLISHED_NAME.findall(text)]
    named = {project.owners[key] for key in map(normalize_name, in_sql) if key in project.owners}
    named |= {name for check in checks for name in check.get_table_names()}
    return _add_upstream_tables(project, named)


def get_dataset_dependencies(project: Project, dataset: str) -> list[str]:
    """Return the other datasets that a dataset's checks and its models' checks name."""
    models = get_affected_models(project, [dataset], references_too=False)
    tables = [project.datasets[dataset], *(project.models[name] for name in models)]
    named = get_check_inputs(project, (check for table in tables for check in table.checks))
    return [name for name in project.datasets if name in named and name != dataset]


def find_check_cycle(project: Project) -> list[str]:
    """Return the datasets of a cycle of checks that no group contains, or [] if there is none.

    A group is one node, so the result includes all the members of each group on the cycle.
    """
    graph: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for name, dataset in project.datasets.items():
        members = project.list_members(name)
        inputs = get_check_inputs(project, dataset.checks) & project.datasets.keys()
        graph.setdefault(members, []).extend(map(project.list_members, sorted(inputs - {*members})))
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return [name for name in project.datasets if project.list_members(name) in error.args[1]]
    return []


def sort_datasets(project: Project, datasets: Iterable[str], with_needs: bool = False) -> list[str]:
    """Sort `datasets`, which may name groups, in dependency order.

    A group's members are adjacent, after the dependencies of all of them. A cycle, which checks on
    models can form, is broken deterministically. With `with_needs`, include the dependencies and
    the other members. Raise `DatasetNotFoundError` for an unknown name.
    """
    requested = project.expand_names(datasets)
    ordered: list[str] = []
    seen: set[str] = set()

    def visit_dataset(name: str) -> None:
        if name not in seen:
            members = project.list_members(name)
            seen.update(members)
            for member in members:
                for other in get_dataset_dependencies(project, member):
                    visit_dataset(other)
            ordered.extend(members)

    for name in requested:
        visit_dataset(name)
    return [name for name in ordered if with_needs or name in requested]
