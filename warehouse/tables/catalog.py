"""warehouse.duckdb, which has only views. It is replaced, never written, so no reader blocks it."""

import json
import logging
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from nightgate.core.errors import Fault
from nightgate.core.schema import LOAD_DATE
from nightgate.core.sql import (
    GREGORIAN_CALENDAR,
    NO_EXTENSIONS,
    literal,
    quote_identifier,
    quote_qualified_name,
)
from nightgate.warehouse.ledger.data_files import count_data_files, list_data_files
from nightgate.warehouse.paths import StorePaths
from nightgate.warehouse.tables.data_files import PLACEHOLDER_FILE
from nightgate.warehouse.tables.definitions import SYSTEM_PREFIX, ViewSource, list_view_sources
from nightgate.warehouse.tables.manifests import ManifestLog
from nightgate.warehouse.tables.parquet_files import write_rows
from nightgate.warehouse.tables.registry import TableRegistry
from nightgate.warehouse.tables.view_sql import build_view_select

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

logger = logging.getLogger(__name__)


class CatalogBuildError(Fault):
    """DuckDB could not write warehouse.duckdb."""


class Catalog:
    """Keeps the manifests and warehouse.duckdb equal to the ledger.

    warehouse.views records the SQL of the views in warehouse.duckdb.
    """

    def __init__(self, paths: StorePaths, registry: TableRegistry) -> None:
        self._paths, self._registry = paths, registry
        self._record_path = paths.home / "warehouse.views"
        self.manifests = ManifestLog(paths)

    def is_outdated(self, commit_number: int) -> bool:
        """Return whether the manifest or the catalog is absent, or `home` has moved."""
        sources = list_view_sources(self._registry.list_tables())
        return (
            self.manifests.get_last_commit_number() != commit_number
            or bool(self._list_missing_placeholders(sources))
            or self._build_selects(sources) != self._read_record()
        )

    def publish_commit(self, commit_number: int, force: bool = False) -> None:
        """Publish the ledger's state as `commit_number`. With `force`, rewrite current files."""
        sources = list_view_sources(self._registry.list_tables())
        for path in self._list_placeholders(sources) if force else ():
            path.unlink(missing_ok=True)
        for path in self._list_missing_placeholders(sources):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_rows(path.with_suffix(".incomplete"), {LOAD_DATE: "date"}, [])
            self._paths.fsync_paths(path.with_suffix(".incomplete"))
            path.with_suffix(".incomplete").replace(path)
        selects, built = self._build_selects(sources), None if force else self._read_record()
        directory = self._paths.create_private_directory("pending") / "catalog"
        # Build first: from the new manifest until the new catalog, a changed view gives an error.
        if selects != built:
            self._build_file(directory, selects, built or {})
        if force or self.manifests.get_last_commit_number() != commit_number:
            files = list_data_files(self._registry.ledger)
            self.manifests.publish_manifest(commit_number, files, sources)
        if selects != built:
            self.manifests.wait_until_visible()
            # Delete the record first and write it last, so that a crash causes a rebuild.
            self._record_path.unlink(missing_ok=True)
            (directory / "warehouse.duckdb").replace(self._paths.catalog_path)
            (directory / "warehouse.views").replace(self._record_path)
            shutil.rmtree(directory)

    def build_temporary_file(self, directory: Path) -> Path:
        """Return a current catalog: warehouse.duckdb, or else a new one in `directory`."""
        sources = list_view_sources(self._registry.list_tables())
        if (selects := self._build_selects(sources)) == self._read_record():
            return self._paths.catalog_path
        self._build_file(directory, selects, {})
        return directory / "warehouse.duckdb"

    def _build_file(self, directory: Path, selects: dict[str, str], built: dict[str, str]) -> None:
        """Write the catalog and its record to `directory`, reusing the views in `built`."""
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        if built:
            shutil.copyfile(self._paths.catalog_path, directory / "warehouse.duckdb")
        # A system view stores the column types of its table, so it is always created again.
        system_views = self._get_system_views()
        changed = {n: sql for n, sql in selects.items() if built.get(n) != sql or n in system_views}
        logger.debug("Rebuilding catalog views %s", list(changed))
        _write_views(directory / "warehouse.duckdb", changed, built.keys() - selects.keys())
        (directory / "warehouse.views").write_text(json.dumps(selects))
        self._paths.fsync_paths(*directory.iterdir())

    def _build_selects(self, sources: Iterable[ViewSource]) -> dict[str, str]:
        """Return the SELECT of every view by name, in dependency order."""
        file_counts = count_data_files(self._registry.ledger)
        selects = {
            source.name: build_view_select(
                self._paths, source, file_counts.get(source.table.name, 0)
            )
            for source in sources
        }
        return selects | self._get_system_views()

    def _get_system_views(self) -> dict[str, str]:
        views = self._registry.get_views().items()
        return {name: view.sql for name, view in views if name.startswith(SYSTEM_PREFIX)}

    def _list_placeholders(self, sources: Iterable[ViewSource]) -> list[Path]:
        tables = {source.table.name for source in sources}
        directories = [
            self._paths.manifests_directory,
            *map(self._paths.get_data_directory, tables),
        ]
        return [directory / PLACEHOLDER_FILE for directory in directories]

    def _list_missing_placeholders(self, sources: Iterable[ViewSource]) -> list[Path]:
        return [path for path in self._list_placeholders(sources) if not path.exists()]

    def _read_record(self) -> dict[str, str] | None:
        with suppress(FileNotFoundError, ValueError):
            if self._paths.catalog_path.exists():
                return dict(json.loads(self._record_path.read_bytes()))
        return None


def open_warehouse(path: Path, read_only: bool = True) -> "DuckDBPyConnection":
    """Return a new connection to the current file at `path`, with extension downloads disabled."""
    import duckdb

    connection = duckdb.connect(config=NO_EXTENSIONS)
    connection.execute(GREGORIAN_CALENDAR)
    mode = " (READ_ONLY)" if read_only else ""
    return connection.execute(
        f"SET enable_progress_bar = false; ATTACH {literal(path)} AS warehouse{mode}; USE warehouse"
    )


def _write_views(path: Path, views: dict[str, str], dropped: Iterable[str]) -> None:
    """Drop the views `dropped` from the catalog at `path`, and create `views` in order."""
    import duckdb

    try:
        with open_warehouse(path, read_only=False) as catalog:
            for schema in {name.rpartition(".")[0] for name in views} - {""}:
                catalog.execute(f"CREATE SCHEMA IF NOT EXISTS {quote_identifier(schema)}")
            for name in dropped:
                catalog.execute(f"DROP VIEW IF EXISTS {quote_qualified_name(name)}")
            for name, select in views.items():
                catalog.execute(f"CREATE OR REPLACE VIEW {quote_qualified_name(name)} AS {select}")
            catalog.execute("CHECKPOINT")
    except duckdb.Error as error:
        raise CatalogBuildError(
            f"warehouse.duckdb could not be built. If it is damaged, delete it. {error}"
        ) from error
    path.chmod(0o444)
