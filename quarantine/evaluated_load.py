"""An export, and the result of evaluating it."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from nightgate.checks.results import CheckResult, Report
from nightgate.core.records import NO_EXPORT
from nightgate.ingest.staged import StagedLoad
from nightgate.quarantine.waivers import Waiver
from nightgate.warehouse.tables.definitions import Table, View
from nightgate.warehouse.tables.derived import TableVersion


@dataclass(frozen=True)
class Export:
    """The files of an export. If `files` is empty, `missing_reason` gives the cause."""

    files: tuple[Path, ...] = ()
    missing_reason: str = ""
    stored_identity: tuple[str, int] | None = None
    """The digest and size of the load, when the files are the store's own copy of it."""
    signatures: tuple[str, ...] = ()
    """The signature of each file at the source, if the export was fetched from there."""
    error: str | None = None
    """Why the files cannot be read as one export, such as an unexpected subdirectory."""

    @cached_property
    def size_bytes(self) -> int:
        if self.stored_identity:
            return self.stored_identity[1]
        return sum(file.stat().st_size for file in self.files)

    @cached_property
    def digest(self) -> str:
        if self.stored_identity:
            return self.stored_identity[0]
        parts = sorted(map(_hash_file, self.files)) or [NO_EXPORT]
        return parts[0] if len(parts) == 1 else hashlib.sha256("".join(parts).encode()).hexdigest()


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class ModelChanges:
    """The changes to models and references that are committed with a load."""

    views: tuple[View, ...] = ()
    references: dict[str, TableVersion] = field(default_factory=dict)
    derived_versions: dict[str, TableVersion] = field(default_factory=dict)
    """The rows of the models and upsert tables that the checks have read."""
    effects: tuple[str, ...] = ()
    """Descriptions of the effect on each model."""
    failing: dict[str, str] = field(default_factory=dict)
    """The checks that would fail, for each evaluated model."""
    metric_changes: tuple[str, ...] = ()
    """A sentence for each metric on a model whose values the change alters."""
    failed_results: tuple[CheckResult, ...] = ()
    """The results whose messages `effects` quotes, for redaction."""


@dataclass(frozen=True)
class EvaluatedLoad:
    """An evaluated load, with everything needed to publish or hold it."""

    export: Export
    report: Report
    age_days: int
    staged: StagedLoad | None = None
    table: Table | None = None
    """The definition of the dataset's table after this load is published."""
    rewritten_files: dict[str, str] = field(default_factory=dict)
    """The table's files by date, if its columns' names or types change."""
    blocking_errors: tuple[str, ...] = ()
    """Failures that neither report-only nor a release may override."""
    failing_rows: Path | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    """The metrics that an alert compares before and after a change."""
    measurements: dict[str, Any] = field(default_factory=dict)
    backfilled_measurements: dict[tuple[int, str], Any] = field(default_factory=dict)
    reset_keys: tuple[str, ...] = ()
    models: ModelChanges = field(default_factory=ModelChanges)
    waiver: Waiver | None = None

    @property
    def unconverted(self) -> list[str]:
        """A message for each column that has values that did not convert to its type."""
        failed = self.report.failed
        return [f"{check.name}: {check.message}" for check in failed if check.type == "column_type"]
