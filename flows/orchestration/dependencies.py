"""Which loads of a plan may run concurrently, and what each must wait for."""

from collections.abc import Sequence
from dataclasses import dataclass

from nightgate.config import lineage
from nightgate.config.project import Project
from nightgate.pipeline.context import LoadRequest, get_current_time


@dataclass(frozen=True)
class QueueEntry:
    index: int
    """The batch's index in the plan."""
    dependency_indices: tuple[int, ...]


def build_queues(
    project: Project, batches: Sequence[Sequence[LoadRequest]]
) -> list[list[QueueEntry]]:
    """Split `batches` into queues, each of which runs serially in plan order.

    Batches that may wait for an export, and their dependents, get a queue per dataset or group, so
    that they delay no other. The rest share one queue, or on Dask one per connected component.
    """
    dependencies = {
        name: [name, *lineage.get_dataset_dependencies(project, name)] for name in project.datasets
    }
    components = _find_components(project) if project.dask else dict.fromkeys(project.datasets, "")
    queues: dict[tuple[bool, str], list[QueueEntry]] = {}
    latest_indices: dict[str, int] = {}
    delayed: set[int] = set()
    for index, batch in enumerate(batches):
        names = [request.dataset_name for request in batch]
        dependency_indices = tuple(
            latest_indices[other]
            for name in names
            for other in dependencies[name]
            if other in latest_indices
        )
        is_waiting = any(may_wait(project, request) for request in batch)
        if is_delayed := is_waiting or not delayed.isdisjoint(dependency_indices):
            delayed.add(index)
        queue = names[0] if is_delayed else components[names[0]]
        queues.setdefault((is_delayed, queue), []).append(QueueEntry(index, dependency_indices))
        latest_indices |= dict.fromkeys(names, index)
    return list(queues.values())


def may_wait(project: Project, request: LoadRequest) -> bool:
    dataset = project.get_dataset(request.dataset_name)
    deadline = dataset.get_wait_deadline(request.load_date, project.zone)
    return (
        bool(dataset.wait)
        and not (request.files or request.rerun)
        and deadline > get_current_time()
    )


def _find_components(project: Project) -> dict[str, str]:
    """Map each dataset to the name of its component: those linked by checks, models or groups."""
    links = [{name, *lineage.get_dataset_dependencies(project, name)} for name in project.datasets]
    links += [set(group.datasets) for group in project.groups.values()]
    for name, model in project.models.items():
        compared = {other for check in model.checks for other in check.get_table_names()}
        links.append(
            {name, *lineage.get_model_inputs(project, name), *compared} - project.references.keys()
        )
    components: dict[str, set[str]] = {}
    for link in links:
        joined = link.union(*(components.get(name, ()) for name in link))
        components |= dict.fromkeys(joined, joined)
    return {name: min(component) for name, component in components.items()}
