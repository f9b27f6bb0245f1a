"""Transferring a dataset's records and files to a new name."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nightgate.core.records import Load
from nightgate.core.schema import normalize_name
from nightgate.core.sql import quote_identifier
from nightgate.warehouse.ledger.database import REPORT_KEY, Ledger, to_json
from nightgate.warehouse.store import Commit, Store

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

OBSOLETE_NAMES_KEY = "obsolete_directories"
"""The old names whose evidence and key index are not deleted yet."""


def rename_records(ledger: Ledger, old: str, new: str) -> None:
    """Move the loads, notes and alerts of `old` to `new`, whose loads must have no export."""
    placeholders = "SELECT id FROM loads WHERE dataset = ?"
    for table in ("events", "facts"):
        ledger.execute(f"DELETE FROM {table} WHERE load_id IN ({placeholders})", new)
    ledger.execute("DELETE FROM loads WHERE dataset = ?", new)
    ledger.execute("UPDATE loads SET dataset = ? WHERE dataset = ?", new, old)
    ledger.execute("UPDATE notes SET table_name = ? WHERE table_name = ?", new, old)
    for alert_id, alert, _ in ledger.list_outbox():
        if alert["dataset"] == old:
            fields = to_json(alert | {"dataset": new})
            ledger.execute("UPDATE outbox SET notice = ? WHERE id = ?", fields, alert_id)
    # Other datasets' results name it too, and redaction looks up private columns by that name.
    query = "SELECT load_id FROM facts WHERE key = ? AND instr(value, ?)"
    load_ids = [load_id for (load_id,) in ledger.execute(query, REPORT_KEY, to_json(old))]
    for load_id, report in ledger.get_measurements(load_ids, REPORT_KEY).items():
        ledger.put_metadata({(load_id, REPORT_KEY): _rename_in_report(report, {old: new})})


def _rename_in_report(report: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    for result in (*report["checks"], *report.get("quoted_results", ())):
        if result.get("table") in names:
            result["table"] = names[result["table"]]
        if queries := result.get("reference_sql"):
            result["reference_sql"] = {names.get(name, name): queries[name] for name in queries}
    return report | {"dataset": names.get(report["dataset"], report["dataset"])}


def rename_files(commit: Commit, old: str, new: str) -> None:
    """Add the table and the evidence of `old` to `commit` as those of `new`, and drop `old`.

    The evidence of `old` stays until `delete_obsolete_directories`, in case of a rollback.
    """
    store = commit.store
    commit.rename_table(old, new)
    source = store.quarantine_directory / old
    for path in filter(Path.is_file, source.rglob("*")):
        destination = store.quarantine_directory / new / path.relative_to(source)
        shutil.copyfile(path, commit.get_pending_path(destination))
    obsolete_names = store.ledger.get_setting(OBSOLETE_NAMES_KEY, [])
    store.ledger.set_setting(OBSOLETE_NAMES_KEY, [*obsolete_names, old])


def delete_obsolete_directories(store: Store) -> None:
    """Delete the evidence and key indexes that committed renames left under the old names."""
    if not store.ledger.get_setting(OBSOLETE_NAMES_KEY):
        return
    with store.lock():
        for name in store.ledger.get_setting(OBSOLETE_NAMES_KEY, []):
            for parent in (store.quarantine_directory, store.key_index_directory):
                shutil.rmtree(parent / name, ignore_errors=True)
        store.ledger.set_setting(OBSOLETE_NAMES_KEY, None)


class RenamedStore(Store):
    """A read-only view of `store`, whose copy of the ledger has new names for unmoved files."""

    def __init__(self, store: Store, ledger_path: Path, old_names: Mapping[str, str]) -> None:
        super().__init__(store.home, ledger_path, throwaway=True)
        self._store, self._old_names = store, old_names
        self.is_read_only = True

        def get_evidence_directory(load: Load) -> Path:
            dataset = old_names.get(load.dataset, load.dataset)
            return store.get_evidence_directory(replace(load, dataset=dataset))

        self.get_evidence_directory = get_evidence_directory

    @contextmanager
    def open_warehouse(self) -> Iterator["DuckDBPyConnection"]:
        """Yield a connection to the dashboard tables that also accepts their new names."""
        with self._store.open_warehouse() as connection:
            for new, old in self._old_names.items():
                if table := self._store.get_table(old):
                    aliases = replace(table, name=new).view_names
                    for alias, name in zip(aliases, table.view_names, strict=True):
                        view, source = quote_identifier(alias), quote_identifier(name)
                        connection.execute(f"CREATE OR REPLACE TEMP VIEW {view} AS FROM {source}")
            yield connection


def create_renamed_store(store: Store, old_names: Mapping[str, str]) -> tuple[Store, Ledger]:
    """Return `store` as it would be with the renames in `old_names` (new name to old name).

    `store` is unchanged. The second value is the copy's ledger, open for writing.
    """
    directory = tempfile.mkdtemp(prefix="nightgate-")
    path = Path(directory) / "ledger.sqlite"
    renamed = RenamedStore(store, path, old_names)
    weakref.finalize(renamed, shutil.rmtree, directory, ignore_errors=True)
    store.ledger.copy_to(path)
    ledger = Ledger(path, durable=False)
    with ledger.begin_transaction():
        for new, old in old_names.items():
            rename_records(ledger, old, new)
            ledger.execute("UPDATE data_files SET table_name = ? WHERE table_name = ?", new, old)
            if table := store.get_table(old):
                definition = replace(table, name=new).to_dict()
                ledger.set_setting(f"table:{normalize_name(new)}", definition)
            ledger.set_setting(f"table:{normalize_name(old)}", None)
    return renamed, ledger
