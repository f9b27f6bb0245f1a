"""Adding files and definitions to a commit."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from nightgate.core.schema import normalize_name
from nightgate.warehouse.ledger import data_files as file_records
from nightgate.warehouse.paths import StorePaths
from nightgate.warehouse.tables import data_files
from nightgate.warehouse.tables.definitions import Table, View
from nightgate.warehouse.tables.parquet_files import read_row_count
from nightgate.warehouse.tables.registry import TableRegistry


@dataclass
class TableWriter:
    """Writes the changes of commit `number`.

    With `at_once`, the table's superseded files are deleted without a grace period.
    """

    _paths: StorePaths
    _registry: TableRegistry
    number: int
    changed_keys: dict[str, set[str]] = field(default_factory=dict, init=False)
    """The keys that this commit writes or removes, by table."""
    purged_tables: set[str] = field(default_factory=set, init=False)
    new_files: list[Path] = field(default_factory=list, init=False)

    def get_pending_path(self, destination: Path) -> Path:
        """Return the path at which to write a file that this commit moves to `destination`."""
        relative_path = destination.relative_to(self._paths.home)
        path = self._paths.pending_directory / str(self.number) / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def put(self, table: str, key: str, file: Path, at_once: bool = False) -> None:
        """Move the Parquet `file` into `table`, as the rows of partition `key`."""
        size_bytes, checksum = file.stat().st_size, data_files.compute_checksum(file)
        record = file_records.DataFile(table, key, "", size_bytes, read_row_count(file), checksum)
        file.replace(self._add_file(record, at_once))

    def put_empty(self, table: str, key: str, at_once: bool = False) -> None:
        """Remove partition `key` from `table`."""
        self._supersede_file(table, key, at_once)
        file_records.delete_data_file(self._registry.ledger, table, key, self.number)

    def define_table(self, table: Table) -> None:
        previous = self._registry.get_table(table.name)
        # A scan may open a superseded file, and would fail to cast its values to the new types.
        if previous and not previous.columns.items() <= table.columns.items():
            self.purged_tables.add(table.name)
        if previous != table:
            self._registry.set_definition(f"table:{normalize_name(table.name)}", table.to_dict())

    def drop_table(self, name: str) -> None:
        """Remove the definition and all partitions of table `name`."""
        for file in file_records.list_data_files(self._registry.ledger, name):
            self.put_empty(name, file.key, at_once=True)
        self._registry.set_definition(f"table:{normalize_name(name)}", None)

    def rename_table(self, old_name: str, new_name: str) -> None:
        """Move the definition and all partitions of table `old_name` to `new_name`."""
        ledger, table = self._registry.ledger, self._registry.get_table(old_name)
        files = file_records.list_data_files(ledger, old_name)
        self.drop_table(old_name)
        for file in files:
            source = self._paths.home / file.path
            path = self._add_file(file._replace(table=new_name))
            # A missing file stays recorded, so that it is still reported.
            if source.exists():
                shutil.copyfile(source, path)
        if table:
            self.define_table(replace(table, name=new_name))

    def define_view(self, view: View) -> None:
        if self._registry.ledger.get_setting(f"view:{view.name}") != view.to_dict():
            self._registry.set_definition(f"view:{view.name}", view.to_dict())

    def drop_view(self, name: str) -> None:
        self._registry.set_definition(f"view:{name}", None)

    def _add_file(self, file: file_records.DataFile, at_once: bool = False) -> Path:
        """Record `file` under a new path, and return that path for the caller to write."""
        directory = self._paths.get_data_directory(file.table)
        directory.mkdir(parents=True, exist_ok=True)
        path = directory / data_files.build_file_name(file.key, self.number, file.checksum)
        self._supersede_file(file.table, file.key, at_once)
        record = file._replace(path=path.relative_to(self._paths.home).as_posix())
        file_records.put_data_file(self._registry.ledger, record, self.number)
        self.new_files.append(path)
        return path

    def _supersede_file(self, table: str, key: str, at_once: bool) -> None:
        self.changed_keys.setdefault(table, set()).add(key)
        if at_once:
            self.purged_tables.add(table)
        if previous := file_records.get_data_file(self._registry.ledger, table, key):
            data_files.mark_superseded(self._paths.home / previous.path)
