"""Verify a project's store, and rebuild its missing and damaged files."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from nightgate.config import lineage
from nightgate.config.project import Project
from nightgate.core.errors import NightgateError, translate_io_errors
from nightgate.core.records import LoadState
from nightgate.pipeline import (
    groups,
    maintenance,
    materialization,
    models,
    planning,
    steps,
    system_tables,
)
from nightgate.pipeline.context import RunContext
from nightgate.pipeline.damage_reporting import record_damage
from nightgate.pipeline.load_recovery import RepairError, fetch_current_export, rebuild_load_file
from nightgate.quarantine import evidence, integrity
from nightgate.quarantine.damage import Damage, find_all_damage, find_damage
from nightgate.warehouse.store import Store
from nightgate.warehouse.tables.data_files import compute_checksum
from nightgate.warehouse.tables.definitions import DERIVED_PREFIX, SYSTEM_PREFIX


@dataclass
class RepairLog:
    """A message for each file that was rebuilt, and for each that could not be."""

    repairs: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def verify_project(project: Project) -> list[str]:
    """Return a message per difference from the ledger, and mark the damaged tables as stale."""
    store = maintenance.recover_store(project)
    # While a rename is pending, that store is a read-only preview.
    stored = maintenance.read_store(project, preview_renames=False)
    with translate_io_errors():
        damages = find_all_damage(stored)
        record_damage(project, store, damages)
        return list(integrity.verify_store(stored, damages))


def repair_project(project: Project) -> RepairLog:
    """Rebuild loads, references and evidence, and then everything that is derived from them."""
    store, log = maintenance.recover_store(project, apply_renames=True), RepairLog()
    if not store.exists:
        return log
    context = RunContext(project, store)
    with translate_io_errors():
        catalog_errors = integrity.verify_catalog(store)
        if catalog_errors:
            # A commit would copy the unchanged views from a damaged catalog.
            store.rewrite_catalog()
        damages = find_all_damage(store)
        for table in dict.fromkeys(damage.table for damage in damages if "." not in damage.table):
            _repair_table(
                context, table, {item.key for item in damages if item.table == table}, log
            )
        for dataset in project.datasets:
            with store.lock_dataset(dataset):
                _repair_evidence(context, dataset, log)
        if damages:
            _recompute_tables(store, damages, log)
        elif catalog_errors and not integrity.verify_catalog(store):
            log.repairs.append("Rebuilt the manifest and warehouse.duckdb from the ledger.")
        record_damage(project, store, damages)
    if damages:
        _rerun_blocked_loads(context, log)
    return log


def _repair_table(context: RunContext, table: str, keys: set[str], log: RepairLog) -> None:
    """Rebuild the partitions `keys` of a dataset or reference, and publish them in one commit."""
    store, project = context.store, context.project
    with store.lock_dataset(table), store.create_temp_directory() as temp_directory:
        loads, files = store.ledger.get_live_loads(table), {}
        for damage in find_damage(store, table, keys):
            with _log_attempt(project, log, damage.label):
                if file := _copy_kept_file(store, damage, temp_directory):
                    files[damage.key], source = file, "a kept copy"
                elif table in project.datasets:
                    load = loads[damage.key]
                    file = rebuild_load_file(context, load, damage.checksum, temp_directory)
                    files[damage.key], source = file, "its export"
                else:
                    source = _reload_reference(project, store, damage)
                log.repairs.append(f"Rebuilt {damage.label} from {source}.")
        if files:
            with store.commit() as commit:
                for key, file in files.items():
                    commit.put(table, key, file, at_once=True)
                materialization.invalidate_derived_tables(store)


@contextmanager
def _log_attempt(
    project: Project, log: RepairLog, label: str, action: str = "rebuilt"
) -> Iterator[None]:
    """Record an error as a failure, so that it does not prevent the other repairs."""
    try:
        with translate_io_errors():
            yield
    except NightgateError as error:
        message = project.redact_variables(str(error))
        log.failures.append(f"{label} could not be {action}. {message}")


def _copy_kept_file(store: Store, damage: Damage, temp_directory: Path) -> Path | None:
    """Return a copy of any archived, superseded or orphaned file with the expected checksum."""
    if not damage.file:
        return None
    patterns = (
        f"quarantine/{damage.table}/{damage.key}/*/{evidence.ROWS_FILE}",
        f"tables/{damage.table}/*/{damage.key}_*.parquet",
        f"orphaned/*/{damage.table}/{damage.key}_*.parquet",
    )
    for path in (path for pattern in patterns for path in store.home.glob(pattern)):
        with suppress(OSError):
            if compute_checksum(path) == damage.checksum:
                return shutil.copyfile(path, temp_directory / f"{damage.key}.parquet")
    return None


def _reload_reference(project: Project, store: Store, damage: Damage) -> str:
    if damage.table not in project.references:
        raise RepairError(f"{project.file.name} does not define it. Use the project that does.")
    problems = models.publish_changed_models(project, store, [damage.table])
    if find_damage(store, damage.table, None):
        raise RepairError(" ".join(problems) or "No published model reads it.")
    return "its current source"


def _repair_evidence(context: RunContext, dataset: str, log: RepairLog) -> None:
    """Replace each damaged copy in quarantine whose export the source still has."""
    store = context.store
    for load, _ in integrity.find_damaged_evidence(store, dataset):
        label = f"{dataset} {load.load_date} ({load.state})"
        with _log_attempt(context.project, log, label), store.create_temp_directory() as directory:
            export = fetch_current_export(context, load, directory)
            if export.digest != load.digest:
                raise RepairError("Its export has changed since it was read.")
            evidence.replace_stored_export(store, load, export)
            log.repairs.append(f"Rebuilt {label} from its export.")


def _recompute_tables(store: Store, damages: Sequence[Damage], log: RepairLog) -> None:
    computed = [item for item in damages if item.table.startswith((DERIVED_PREFIX, SYSTEM_PREFIX))]
    with store.commit():
        materialization.invalidate_derived_tables(store)
        system_tables.request_rewrite(store)
    for damage in computed:
        if damage not in find_damage(store, damage.table, {damage.key}):
            log.repairs.append(f"Recomputed {damage.label}.")


def _rerun_blocked_loads(context: RunContext, log: RepairLog) -> None:
    """Evaluate again each held load with a check that could not run, as on a damaged file."""
    project = context.project
    for name in lineage.sort_datasets(project, project.datasets):
        history = context.get_history(name)
        for load_date in sorted(history.list_open_dates()):
            load = history.find_load(load_date, LoadState.HELD)
            results = history.read_stored_report(load).failed if load else []
            if not any(result.status == "broken" for result in results):
                continue
            with _log_attempt(project, log, f"{name} {load_date}", "evaluated again"):
                requests = planning.plan_rerun(context, name, load_date)
                for batch in groups.batch_requests(project, requests):
                    log.repairs += [
                        f"Evaluated {report.dataset} {load_date} again: {report.outcome}."
                        for report in steps.run_loads(context, batch)
                    ]
