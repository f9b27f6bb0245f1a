"""The request for one load, and the context that the loads of a run share."""

from __future__ import annotations

import getpass
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from nightgate.checks.base import Check
from nightgate.config.project import DEFAULT_PROJECT_FILE, Dataset, Project
from nightgate.quarantine.load_history import LoadHistory
from nightgate.warehouse.store import Store

if TYPE_CHECKING:
    import pyarrow as pa

    from nightgate.ingest.staged import StagedLoad
    from nightgate.warehouse.session import Session
    from nightgate.warehouse.tables.definitions import Table
    from nightgate.warehouse.tables.derived import TableVersion


def get_current_time() -> datetime:
    return datetime.now(UTC)


def get_current_user() -> str:
    try:
        return getpass.getuser()
    except OSError:
        return "unknown"


def get_load_history(
    project: Project, store: Store, name: str, now: datetime | None = None
) -> LoadHistory:
    dataset = project.get_dataset(name)
    found_by_default = project.file == Path.cwd() / DEFAULT_PROJECT_FILE
    option = "" if found_by_default else f"--project {shlex.quote(str(project.file))}"
    return LoadHistory(
        store,
        name,
        dataset.mode,
        dataset,
        project.zone,
        now or get_current_time(),
        dataset.tags,
        option,
        project.get_group(name),
    )


@dataclass(frozen=True)
class LoadRequest:
    """The dataset and date to load. It is picklable and holds no secrets."""

    dataset_name: str
    load_date: date
    files: tuple[Path, ...] = ()
    """Files to evaluate instead of the dataset's export."""
    rerun: bool = False
    """Evaluate a held or missing load again."""
    refetch: bool = False
    skip_reason: str = ""
    """If set, no export is fetched, and the date is recorded as missing with this reason."""
    report_only: bool = False
    who: str = field(default_factory=get_current_user)


@dataclass(frozen=True)
class Candidate:
    """The change that a member of a group proposes for the date under evaluation."""

    table: Table
    staged: StagedLoad | None
    """The date's new rows, or None if the date is retracted."""
    rewritten_files: Mapping[str, str] = field(default_factory=dict)
    """The table's files by date, if its columns' names or types change."""


@dataclass(frozen=True, repr=False)
class RunContext:
    """The project, store, clock and options that the loads of a run share."""

    project: Project
    store: Store
    now: datetime = field(default_factory=get_current_time)
    persist: bool = True
    """False for `check`, which stores nothing and so stages in memory."""
    selected_tags: tuple[str, ...] = ()
    """If set, only the user's checks with one of these tags run."""
    in_memory_tables: Mapping[str, pa.Table] = field(default_factory=dict)
    """Data that replaces the files of a dataset or reference, by its name."""
    session: Session | None = None
    """An open DuckDB session to reuse."""
    candidates: Mapping[str, Candidate] = field(default_factory=dict)
    """The changes of the group's other members, which checks and models see as published."""
    derived_versions: Mapping[str, TableVersion] = field(default_factory=dict)
    """The rows of models that were already computed for another member of the group."""

    def get_dataset(self, name: str) -> Dataset:
        return self.project.get_dataset(name)

    def get_history(self, name: str) -> LoadHistory:
        return get_load_history(self.project, self.store, name, self.now)

    def select_checks(self, checks: tuple[Check, ...]) -> list[Check]:
        tags = set(self.selected_tags)
        return [check for check in checks if not tags or tags & set(check.tags)]
