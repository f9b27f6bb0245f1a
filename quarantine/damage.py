"""Finding the data files that differ from the ledger, and recording which are known to."""

import os
from collections.abc import Collection
from typing import Literal, NamedTuple

from nightgate.warehouse.ledger.data_files import DataFile
from nightgate.warehouse.store import Store
from nightgate.warehouse.tables.data_files import UNPARTITIONED_KEY, compute_checksum
from nightgate.warehouse.tables.definitions import DERIVED_PREFIX

DAMAGE_PREFIX = "damage:"
type DamageType = Literal["missing", "resized", "corrupt"]
DESCRIPTIONS = {
    "missing": "is missing",
    "resized": "is damaged: its size differs from the ledger's",
    "corrupt": "is damaged: its checksum differs from the ledger's",
}


class Damage(NamedTuple):
    """A partition whose file cannot be trusted. `file` is None if the ledger names none."""

    table: str
    key: str
    type: DamageType
    file: DataFile | None = None

    @property
    def table_name(self) -> str:
        """The table's name as dashboards know it."""
        return self.table.removeprefix(DERIVED_PREFIX)

    @property
    def label(self) -> str:
        return self.table_name + ("" if self.key == UNPARTITIONED_KEY else f" {self.key}")

    @property
    def checksum(self) -> str:
        return self.file.checksum if self.file else ""

    def format_message(self) -> str:
        path = self.file.path if self.file else "its data file"
        return f"{self.label}: {path} {DESCRIPTIONS[self.type]}."


def get_recorded_damage(store: Store, table: str) -> dict[str, str]:
    """Return the expected checksum of each partition of `table` that was last found damaged."""
    return dict(store.ledger.get_setting(DAMAGE_PREFIX + table, {}))


def find_damage(store: Store, table: str, suspect_keys: Collection[str] | None) -> list[Damage]:
    """Compare the files of `table` with the ledger. The result is exact under the project lock.

    Checksums are read for `suspect_keys`, or for all keys if it is None.
    """
    files = store.list_data_files(table)
    unlisted_keys = store.ledger.get_live_loads(table).keys() - {file.key for file in files}
    damages = [Damage(table, key, "missing") for key in sorted(unlisted_keys)]
    for file in files:
        read_checksum = suspect_keys is None or file.key in suspect_keys
        if damage_type := _classify_file(f"{store.home}/{file.path}", file, read_checksum):
            damages.append(Damage(table, file.key, damage_type, file))
    return damages


def find_all_damage(store: Store) -> list[Damage]:
    """Read every data file without blocking commits, and confirm each difference under the lock."""
    damages = []
    for table in store.list_tables():
        if suspects := find_damage(store, table.name, None):
            with store.lock():
                damages += find_damage(store, table.name, {damage.key for damage in suspects})
    return damages


def _classify_file(path: str, file: DataFile, read_checksum: bool) -> DamageType | None:
    try:
        # A string, not a Path: every command checks thousands of files.
        if os.stat(path).st_size != file.size_bytes:  # noqa: PTH116
            return "resized"
        return "corrupt" if read_checksum and compute_checksum(path) != file.checksum else None
    except FileNotFoundError:
        return "missing"
    except PermissionError:
        raise
    except OSError:
        return "corrupt"
