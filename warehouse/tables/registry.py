"""The definitions of the store's tables and views, kept in the ledger's settings."""

from typing import Any

from nightgate.core.schema import normalize_name
from nightgate.warehouse.ledger.database import Ledger
from nightgate.warehouse.tables.definitions import Table, View


class TableRegistry:
    """Reads and writes definitions."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    def get_table(self, name: str) -> Table | None:
        stored = self.ledger.get_setting(f"table:{normalize_name(name)}")
        return Table.from_dict(stored) if stored else None

    def list_tables(self) -> list[Table]:
        return list(map(Table.from_dict, self.ledger.list_settings("table:")))

    def get_views(self) -> dict[str, View]:
        return {view.name: view for view in map(View.from_dict, self.ledger.list_settings("view:"))}

    def set_definition(self, key: str, definition: dict[str, Any] | None) -> None:
        """Store a serialized definition under `key`. None deletes it."""
        self.ledger.set_setting(key, definition)
