"""Record which project file defines which tables, so that several can share a home."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nightgate.config import lineage
from nightgate.config.project import Project
from nightgate.core.errors import UsageError
from nightgate.core.schema import normalize_name
from nightgate.warehouse.store import Store

PROJECTS = "projects"
DATASET = "dataset"
# A project's `definitions` map each of its names to DATASET or to a digest of its definition.
Record = dict[str, Any]


class NameConflictError(UsageError):
    """Another project file in the same home defines the name differently."""


def _get_path_key(project: Project, store: Store) -> str:
    # A relative path stays valid when the project and its home are moved together.
    return os.path.relpath(project.file.resolve(), store.home)


def _get_definitions(project: Project) -> dict[str, str]:
    def get_digest(value: object) -> str:
        return hashlib.sha256(repr(value).encode()).hexdigest()[:16]

    model_inputs = {
        name for model in project.models for name in lineage.get_model_inputs(project, model)
    }
    return (
        dict.fromkeys(project.datasets, DATASET)
        | {name: get_digest(model.sql) for name, model in project.models.items()}
        | {f"metrics.{name}": get_digest(metric) for name, metric in project.metrics.items()}
        | {
            name: get_digest(ref.path)
            for name, ref in project.references.items()
            if name in model_inputs
        }
    )


def _split_records(project: Project, store: Store) -> tuple[Record, dict[str, Record]]:
    """Return this project's record, which may be empty, and the other projects' by path."""
    records: dict[str, Record] = store.ledger.get_setting(PROJECTS, {})
    own_key, others = _get_path_key(project, store), {}
    own_record: Record = {}
    for key, record in records.items():
        shares_dataset = any(
            record["definitions"].get(name) == DATASET
            for current, dataset in project.datasets.items()
            for name in (current, *dataset.previous_names)
        )
        is_moved = Path(key).name == project.file.name or not (store.home / key).is_file()
        if key == own_key or (shares_dataset and is_moved):
            own_record = record if key == own_key else own_record or record
        else:
            others[key] = record
    return own_record, others


def get_own_record(project: Project, store: Store) -> Record:
    return _split_records(project, store)[0]


def list_foreign_names(project: Project, store: Store) -> set[str]:
    """Return the datasets, references and views that only other project files define."""
    others = _split_records(project, store)[1].values()
    names = {name for record in others for name in record["definitions"]}
    return names - _get_definitions(project).keys() if names else names


def find_other_owner(project: Project, store: Store, dataset: str) -> str | None:
    """Return the path of another project file that defines `dataset`, if there is one."""
    for key, record in _split_records(project, store)[1].items():
        if record["definitions"].get(dataset) == DATASET:
            return os.path.normpath(store.home / key)
    return None


def save_record(project: Project, store: Store, **values: object) -> None:
    record = {"definitions": _get_definitions(project), **values}
    others = _split_records(project, store)[1]
    store.ledger.set_setting(PROJECTS, others | {_get_path_key(project, store): record})


def reset_other_records(project: Project, store: Store) -> None:
    """Make every other project rewrite its rows of the system tables at its next command."""
    others = _split_records(project, store)[1]
    records = {key: {"definitions": record["definitions"]} for key, record in others.items()}
    store.ledger.set_setting(PROJECTS, records)


def reject_foreign_names(project: Project, store: Store) -> None:
    """Raise UsageError if a new name would replace a different table of another project file."""
    own_record, others = _split_records(project, store)
    for key, record in others.items():
        other_definitions = _index_by_name_key(record["definitions"].items())
        for name, digest in _get_definitions(project).items():
            is_new = name not in own_record.get("definitions", ())
            if key and is_new and other_definitions.get(normalize_name(name), digest) != digest:
                raise NameConflictError(
                    f"{os.path.normpath(store.home / key)} shares {store.home} and defines "
                    f"`{name}` differently. Rename it in {project.file.name}, or set another "
                    "`home`."
                )


def _index_by_name_key(items: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {normalize_name(name): value for name, value in items}
