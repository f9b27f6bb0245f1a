"""Resolve the table names that SQL can use during an evaluation."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

from nightgate.checks.duplicates import Repeats
from nightgate.checks.subject import ReferenceTable, Subject, register_staged_load
from nightgate.config import lineage
from nightgate.config.project import Dataset, Project
from nightgate.core.errors import CannotRun, ExportReadError
from nightgate.core.formatting import format_count
from nightgate.core.records import LoadState
from nightgate.core.schema import (
    FILE_INDEX_COLUMN,
    INTERNAL_COLUMN_PREFIX,
    LOAD_DATE,
    ROW_NUMBER_COLUMN,
    normalize_name,
)
from nightgate.core.sql import parenthesize_sql, quote_identifier, quote_qualified_name
from nightgate.ingest.sources.locations import describe_location, fetch_export, is_dated
from nightgate.ingest.staged import StagedLoad
from nightgate.ingest.staging import stage_files, stage_table
from nightgate.pipeline.context import RunContext
from nightgate.pipeline.materializer import read_stored_version
from nightgate.pipeline.measurement_redaction import redact_result
from nightgate.quarantine.load_history import select_current_load
from nightgate.warehouse.session import PUBLISHED_SCHEMA, Session
from nightgate.warehouse.sql_analysis import find_volatile_call
from nightgate.warehouse.store import Store
from nightgate.warehouse.tables import derived
from nightgate.warehouse.tables.definitions import Table, build_files_select
from nightgate.warehouse.tables.derived import TableVersion

# Staging writes a date into the file. With a constant one, equal rows give equal checksums.
REFERENCE_FILE_DATE = date(1970, 1, 1)


class InvalidReferenceError(CannotRun):
    """A reference is unreadable or violates its declaration."""


def build_declared_table(name: str, dataset: Dataset) -> Table:
    """Return the dataset's table as the project file declares it."""
    declared = {column: spec.type for column, spec in dataset.columns.items()}
    known_names = set(map(normalize_name, declared))
    keys = {column: "text" for column in dataset.grain if normalize_name(column) not in known_names}
    return Table(name, keys | declared | {LOAD_DATE: "date"}, dataset.mode, dataset.grain)


def filter_private_columns(project: Project, columns: Mapping[str, str]) -> frozenset[str]:
    """Return the names in `columns` that are private anywhere in the project."""
    private = project.private_names
    return frozenset(
        name for name in columns if not project.samples or normalize_name(name) in private
    )


def open_session(project: Project, store: Store, temp_directory: Path) -> closing[Session]:
    return closing(
        Session(temp_directory, project.timezone, project.memory_limit, store.tables_directory)
    )


@contextmanager
def open_resolver(
    context: RunContext,
    dataset_name: str | None,
    load_date: date,
    temp_directory: Path,
    rows: int = 0,
) -> Iterator["TableResolver"]:
    """Open a resolver for `load_date`. `rows`, the load's row count, scales the query timeout."""
    with (
        nullcontext(context.session)
        if context.session
        else open_session(context.project, context.store, temp_directory)
    ) as session:
        yield TableResolver(context, dataset_name or "", load_date, session, rows)


class TableResolver:
    """Registers references by name and published tables as `published.NAME`, lazily."""

    def __init__(
        self, context: RunContext, dataset_name: str, load_date: date, session: Session, rows: int
    ) -> None:
        project = context.project
        self.context, self.project, self.store = context, project, context.store
        self.dataset_name, self.load_date, self.session = dataset_name, load_date, session
        self.persists_references = False
        self.uses_stored_references = False
        self.reference_date = load_date
        """The date for which dated references are read."""
        self.references: dict[str, StagedLoad] = {}
        self.proposed_loads: dict[str, StagedLoad | None] = {}
        self._changes: dict[str, tuple[Table, Mapping[str, str], str | None]] = {}
        tables: dict[str, Callable[[], str]] = {}
        for name in project.references:
            tables[name] = partial(self._build_reference_select, name)
            tables[f"{PUBLISHED_SCHEMA}.{name}"] = partial(
                self._build_stored_reference_select, name
            )
        for key, name in project.owners.items():
            if name in project.datasets:
                tables[f"{PUBLISHED_SCHEMA}.{key}"] = partial(
                    self._build_published_select, name, key
                )
        for name in project.models:
            tables[f"{PUBLISHED_SCHEMA}.{name}"] = partial(self._build_published_model_select, name)
        for name in {*project.list_members(dataset_name)} - {dataset_name}:
            tables[name] = partial(
                self.build_proposed_select, name, first=load_date, last=load_date
            )
        session.replace_tables(tables)
        session.can_show_values = project.samples and not project.private_names
        session.timeout_seconds = project.get_query_timeout_seconds(
            rows + self.store.ledger.count_live_rows()
        )
        for candidate in context.candidates.values():
            self.propose_load(candidate.table, candidate.rewritten_files, candidate.staged)

    @property
    def dataset(self) -> Dataset:
        return self.project.get_dataset(self.dataset_name)

    def create_subject(
        self, name: str, view: str, columns: Mapping[str, str], rows: int
    ) -> Subject:
        return Subject(
            self.session,
            name,
            self.load_date,
            view,
            columns,
            rows,
            private=filter_private_columns(self.project, columns),
            redact_result=partial(redact_result, self.project, name),
            resolve_table=self.resolve_table,
        )

    def create_query_subject(self, name: str, select: str, rows: int) -> Subject:
        """Return a subject for the rows of `select`, which have no row numbers."""
        columns = self.session.describe_columns(select)
        date_column = "" if LOAD_DATE in columns else f", DATE '{self.load_date}' AS {LOAD_DATE}"
        internal_columns = f"CAST(NULL AS BIGINT) AS {ROW_NUMBER_COLUMN}, 0 AS {FILE_INDEX_COLUMN}"
        view = f"{INTERNAL_COLUMN_PREFIX}rows_of_{name}"
        self.register_query(
            view, f"SELECT *{date_column}, {internal_columns} FROM {parenthesize_sql(select)}"
        )
        columns.pop(LOAD_DATE, None)
        return self.create_subject(name, view, columns, rows)

    def register_query(self, name: str, select: str) -> None:
        self.session.register_table(name, partial(self.session.prepare, select))

    # Datasets

    def get_table(self, name: str) -> tuple[Table, Mapping[str, str]]:
        """Return a dataset's table and files, with any proposed change applied."""
        if name in self._changes:
            return self._changes[name][:2]
        return self._get_stored_table(name)

    def _get_stored_table(self, name: str) -> tuple[Table, Mapping[str, str]]:
        stored = self.store.get_table(name) or build_declared_table(
            name, self.project.datasets[name]
        )
        return stored, self.store.get_data_files(name)

    def propose_change(self, table: Table, files: Mapping[str, str], view: str | None) -> None:
        """Treat `load_date` as having the rows of `view`, or no rows if `view` is None."""
        other_files = {key: file for key, file in files.items() if key != str(self.load_date)}
        self._changes[table.name] = table, other_files, view

    def propose_load(
        self, table: Table, rewritten_files: Mapping[str, str], staged: StagedLoad | None
    ) -> None:
        """Treat `load_date` as having the rows of `staged`, or no rows if `staged` is None."""
        view = f"{INTERNAL_COLUMN_PREFIX}candidate_{table.name}"
        if staged:
            register_staged_load(self.session, view, staged, self.load_date, {})
        files = rewritten_files or self.store.get_data_files(table.name)
        self.propose_change(table, files, view if staged else None)
        self.proposed_loads[table.name] = staged

    def build_proposed_select(
        self, name: str, key: str = "", first: date = date.min, last: date = date.max
    ) -> str:
        """Return SQL for the dataset's rows from `first` to `last`, with any proposed change."""
        table, files = self.get_table(name)
        files_in_range = {
            date_key: file
            for date_key, file in files.items()
            if str(first) <= date_key <= str(last)
        }
        view = self._changes[name][2] if name in self._changes else None
        candidate = (
            (self.load_date, self.session.prepare(f"FROM {quote_identifier(view)}"))
            if view
            else None
        )
        if table.mode == "upsert" and (
            select := self._merge_upsert(table, files_in_range, candidate)
        ):
            return select
        return build_files_select(table, files_in_range, _get_view_name(table, key), candidate)

    def _merge_upsert(
        self, table: Table, files: Mapping[str, str], candidate: tuple[date, str] | None
    ) -> str | None:
        """Return SQL for an upsert table that reads its stored rows, if they consist of `files`."""
        loads = read_stored_version(self.store, table.name)
        current = derived.read_derived_version(self.store, table.name)
        if not (loads and current) or (loads.table, loads.files) != (table, files):
            return None
        if derived.find_unmerged_dates(current, loads) != []:
            return None
        if not candidate:
            return current.build_select()
        if str(candidate[0]) <= max(files, default=""):
            return None
        newer_select = build_files_select(table, {}, table.name, candidate)
        return derived.build_merge_select(table, current.build_select(), newer_select)

    def _build_published_select(self, name: str, key: str) -> str:
        if name in self.context.candidates:
            return self.build_proposed_select(name, key)
        table, files = self._get_stored_table(name)
        if name in self._changes and not self.store.ledger.count_live_rows(name):
            # Before its first rows, a table has only its declared columns.
            table, files = self._changes[name][0], {}
        if table.mode == "upsert" and (select := self._merge_upsert(table, files, None)):
            return select
        return build_files_select(table, files, _get_view_name(table, key))

    def _find_stored_model(self, name: str) -> TableVersion | None:
        """Return the stored rows of a model, if its SQL in the project file would give them."""
        project, views = self.project, self.store.get_views()
        names = lineage.get_upstream_tables(project, name) | {name}
        is_current = names.isdisjoint(self.context.candidates) and all(
            model in views
            and views[model].sql == project.models[model].sql
            and not find_volatile_call(views[model].sql)
            for model in names & project.models.keys()
        )
        return derived.read_derived_version(self.store, name) if is_current else None

    def _build_published_model_select(self, name: str) -> str:
        if stored := self._find_stored_model(name):
            return stored.build_select()
        model = self.project.models[name]
        known_names = sorted(model.reads & self.project.owners.keys())
        aliases = ", ".join(
            f"{quote_identifier(key)} AS (FROM {PUBLISHED_SCHEMA}.{quote_identifier(key)})"
            for key in known_names
        )
        prefix = f"WITH {aliases} " if aliases else ""
        for key in known_names:
            self.session.prepare(f"FROM {PUBLISHED_SCHEMA}.{quote_identifier(key)}")
        return f"{prefix}SELECT * FROM {parenthesize_sql(model.sql)}"

    def resolve_table(self, name: str, one_load: bool) -> ReferenceTable:
        """Return the table that a check's `to` setting names."""
        load_date = self.load_date
        if name in self.project.references:
            staged = self.get_reference(name)
            return ReferenceTable(
                quote_identifier(name), staged.columns, decimal_mark=staged.decimal_mark
            )
        if name in self.project.models:
            view = quote_qualified_name(f"{PUBLISHED_SCHEMA}.{name}")
            return ReferenceTable(view, self.session.describe_columns(f"FROM {view}"))
        table, _ = self.get_table(name)
        first = load_date if one_load and table.mode == "append" else date.min
        view = f"{INTERNAL_COLUMN_PREFIX}{name}_from_{first}"
        self.session.register_table(
            view, partial(self.build_proposed_select, name, first=first, last=load_date)
        )
        return ReferenceTable(
            quote_identifier(view), table.columns, self._describe_load_state(name)
        )

    def _describe_load_state(self, name: str) -> str:
        load = select_current_load(
            self.store.ledger.list_loads(name, self.load_date, self.load_date)
        )
        is_proposed = name == self.dataset_name or name in self.context.candidates
        if is_proposed or (load and load.state == LoadState.LIVE):
            return ""
        return f"({name} is {load.state if load else 'missing'} for {self.load_date}.)"

    # References

    def _build_stored_reference_select(self, name: str) -> str:
        """Return SQL for the stored copy of a reference, or for its source if there is none."""
        if table := self.store.get_table(name):
            return build_files_select(table, self.store.get_data_files(name), name)
        return self._build_reference_select(name)

    def _build_reference_select(self, name: str) -> str:
        if not (staged := self.find_model_reference(name)):
            return self._build_stored_reference_select(name)
        columns = ", ".join(map(quote_identifier, staged.columns))
        return f"SELECT {columns} FROM {self.session.scan(staged)}"

    def find_model_reference(self, name: str) -> StagedLoad | None:
        """Return the staged reference that SQL reads, or None if SQL reads its stored copy."""
        if self.uses_stored_references and self.store.get_table(name):
            return None
        try:
            return self.get_reference(name)
        except CannotRun:
            # A later load was evaluated with this reference, so its stored copy can be used.
            is_later = self.reference_date > self.load_date
            is_dated_path = is_dated(self.project.references[name].path)
            if is_later and is_dated_path and self.store.get_table(name):
                return None
            raise

    def get_reference(self, name: str) -> StagedLoad:
        """Return the staged reference. Raise CannotRun if it is unreadable or invalid."""
        if name not in self.references:
            # A persisted reference's file moves into the store, so it cannot be cached.
            is_uncacheable = self.persists_references or is_dated(
                self.project.references[name].path
            )
            read = self._read_valid_reference if is_uncacheable else self._get_cached_reference
            self.references[name] = read(name)
        return self.references[name]

    def _get_cached_reference(self, name: str) -> StagedLoad:
        if name not in self.session.cached_references:
            self.session.cached_references[name] = self._read_valid_reference(name)
        return self.session.cached_references[name]

    def _read_valid_reference(self, name: str) -> StagedLoad:
        try:
            staged = self._read_reference(name)
        except ExportReadError as error:
            message = self.project.redact_variables(str(error))
            raise InvalidReferenceError(f"The reference {name} cannot be read. {message}") from None
        if problem := self._find_reference_error(name, staged):
            raise InvalidReferenceError(f"The reference {name} {problem}")
        return staged

    def _read_reference(self, name: str) -> StagedLoad:
        reference, zone = self.project.references[name], self.project.timezone
        if name in self.context.in_memory_tables:
            return stage_table(self.context.in_memory_tables[name], reference, timezone=zone)
        if not self.context.persist:
            reference = reference.model_copy(update={"settle": timedelta()})
        directory = Path(mkdtemp(dir=self.session.temp_directory))
        location, base = reference.path, self.project.directory
        load_date = self.reference_date
        files = fetch_export(
            location,
            reference,
            load_date,
            base=base,
            into=directory,
            copy=False,
            timezone=zone,
            query_timeout=self.project.query_timeout,
        )
        if not files:
            raise ExportReadError(f"There is no {describe_location(location, load_date)}.")
        is_private = not self.project.samples or bool(
            filter_private_columns(self.project, dict.fromkeys(reference.columns, "text"))
        )
        into, keep = directory / f"{INTERNAL_COLUMN_PREFIX}staged.parquet", self.persists_references
        return stage_files(
            files,
            reference,
            timezone=zone,
            day=REFERENCE_FILE_DATE,
            into=into,
            keep=keep,
            has_private_values=is_private,
        )

    def _find_reference_error(self, name: str, staged: StagedLoad) -> str | None:
        reference, present_names = (
            self.project.references[name],
            set(map(normalize_name, staged.columns)),
        )
        if not present_names:
            return "is empty."
        for column in (*reference.columns, *reference.grain):
            if normalize_name(column) not in present_names:
                return f"has no column {column}."
        for column, hint in staged.unconverted.items():
            return f"has a value of {column} that is not {staged.columns[column]}. {hint}"
        if not reference.grain:
            return None
        view = f"{INTERNAL_COLUMN_PREFIX}reference_{name}"
        register_staged_load(self.session, view, staged, self.load_date, {})
        subject = self.create_subject(name, view, staged.columns, staged.row_count)
        duplicate_count = Repeats(reference.grain).take(subject).failures
        return (
            f"has {format_count(duplicate_count, 'repeated key')} in its grain."
            if duplicate_count
            else None
        )


def _get_view_name(table: Table, key: str) -> str:
    return next((name for name in table.view_names if normalize_name(name) == key), table.name)
