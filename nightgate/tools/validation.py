"""Static validation: run a project's SQL on empty tables that have the declared columns."""

import os
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import pyarrow as pa

from nightgate.checks.base import Check
from nightgate.checks.measures import Aggregate
from nightgate.checks.sql_ordering import find_ordered_columns
from nightgate.checks.subject import ReferenceTable, Subject
from nightgate.checks.types.keys import Relationships
from nightgate.checks.types.python import Python
from nightgate.checks.types.reconcile import Reconcile
from nightgate.config import lineage
from nightgate.config.loader import VARIABLE_PATTERN, build_project
from nightgate.config.project import DEFAULT_PROJECT_FILE, CheckedTable, Dataset, Project, Reference
from nightgate.config.yaml_reader import Document, Location, read_yaml
from nightgate.core.errors import CannotRun, Fault
from nightgate.core.schema import LOAD_DATE, Column, is_reserved, normalize_name, to_sql_type
from nightgate.core.settings import suggest_name
from nightgate.core.sql import parenthesize_sql, quote_identifier
from nightgate.pipeline.context import RunContext
from nightgate.pipeline.table_resolver import TableResolver, build_declared_table, open_resolver
from nightgate.warehouse.query_errors import ColumnTypeError, UnknownColumnError
from nightgate.warehouse.sql_analysis import find_volatile_call
from nightgate.warehouse.sql_parsing import find_table_names
from nightgate.warehouse.store import Store

Level = Literal["error", "warning"]
TEXT_EXPORT = re.compile(r"\.(csv|tsv|txt)(\.\w+)?$", re.IGNORECASE)
SAMPLE_VALUES = dict.fromkeys(["date", "timestamp", "timestamptz"], "'2000-01-01'")
SAMPLE_VALUES["boolean"] = "true"
MIN_SIMILARITY, MIN_SIMILARITY_ONE_LETTER = 0.85, 0.8
UNKNOWN_COLUMN_HINT = " If the export has it, declare it under `columns`."
LOCATION_KEYS = ("export", "path", "marker", "storage_options", "home", "dask")


@dataclass(frozen=True)
class ValidationIssue:
    level: Level
    where: str
    message: str

    def to_dict(self) -> dict[str, str]:
        """Return the object that `validate --json` prints."""
        return {"level": self.level, "where": self.where, "message": self.message}


def load_project_offline(path: Path | None) -> tuple[Project, Document]:
    """Load the project at `path`, allowing unset variables in data locations."""
    file = path or Path(DEFAULT_PROJECT_FILE)
    file = file / DEFAULT_PROJECT_FILE if file.is_dir() else file
    document = read_yaml(file)
    blocks = [document.data]
    for section in ("datasets", "references"):
        tables = document.data.get(section) if isinstance(document.data, dict) else None
        blocks += tables.values() if isinstance(tables, dict) else ()
    for block in filter(lambda value: isinstance(value, dict), blocks):
        for key in LOCATION_KEYS:
            if set(VARIABLE_PATTERN.findall(str(block.get(key)))) - os.environ.keys():
                block[key] = {} if key == "storage_options" else "unset"
    return build_project(document, file, alerts=False), document


def validate_project(project: Project, document: Document) -> list[ValidationIssue]:
    """Return the problems that would make a check `broken`, found without reading any data."""
    validator = _Validator(project, document)
    with TemporaryDirectory(prefix="nightgate-") as directory:
        for name in [*project.datasets, None]:
            context = validator.create_context()
            with open_resolver(context, name, date.today(), Path(directory)) as resolver:
                if name:
                    validator.validate_dataset(resolver, name)
                else:
                    validator.validate_derived_tables(resolver)
    return validator.issues


@dataclass
class _Validator:
    project: Project
    document: Document
    issues: list[ValidationIssue] = field(default_factory=list)

    def __post_init__(self) -> None:
        datasets = {n: self._infer_columns(n, d) for n, d in self.project.datasets.items()}
        references = {n: self._infer_columns(n, r) for n, r in self.project.references.items()}
        update = {"datasets": datasets, "references": references}
        self.inferred = self.project.model_copy(update=update)

    def _infer_columns(self, name: str, table: Dataset | Reference) -> Dataset | Reference:
        """Return `table` with a declaration for every column that some setting refers to."""
        known = _get_declared_names(table)
        named = {normalize_name(c): c for c in _iter_used_columns(self.project, name, table)}
        extra = {n: Column() for key, n in named.items() if key not in known and not is_reserved(n)}
        return table.model_copy(update={"columns": table.columns | extra})

    def create_context(self) -> RunContext:
        empty = {
            name: pa.table({column: pa.nulls(0) for column in reference.columns or ["_"]})
            for name, reference in self.inferred.references.items()
        }
        store = Store.create_empty(self.project.home_path)
        return RunContext(self.inferred, store, persist=False, in_memory_tables=empty)

    def validate_dataset(self, resolver: TableResolver, name: str) -> None:
        select = _build_sample_row(build_declared_table(name, self.inferred.datasets[name]).columns)
        resolver.register_query(name, select)
        dataset, location = self.project.datasets[name], ("datasets", name)
        self._validate_checks(resolver.create_query_subject(name, select, 1), dataset, location)
        for keys, column in _iter_setting_columns(dataset):
            self._warn_if_misspelled(name, column, (*location, *keys))

    def _warn_if_misspelled(self, name: str, column: str, location: Location) -> None:
        table = _find_source_table(self.project, name)
        if not table or normalize_name(column) in _get_declared_names(table):
            return
        if similar := [other for other in table.columns if _is_similar(column, other)]:
            message = f"`{column}` is not declared in {name}. {suggest_name(column, similar)}"
            self._add_issue("warning", location, message)

    def validate_derived_tables(self, resolver: TableResolver) -> None:
        project = self.project
        for key, owner in project.owners.items():
            if owner in project.datasets:
                select = partial(resolver.build_proposed_select, owner, key)
                resolver.session.register_table(key, select)
            elif owner in project.models:
                resolver.register_query(key, project.models[owner].sql)

        def resolve_table(name: str, one_load: bool = False) -> ReferenceTable:
            table = quote_identifier(name)
            return ReferenceTable(table, resolver.session.describe_columns(f"FROM {table}"))

        def create_subject(name: str) -> Subject:
            subject = resolver.create_query_subject(name, f"FROM {quote_identifier(name)}", 0)
            return replace(subject, resolve_table=resolve_table)

        invalid_models: set[str] = set()
        for name in lineage.sort_models(project):
            is_blocked = invalid_models & lineage.get_upstream_tables(project, name)
            bind, location = partial(resolve_table, name), ("models", name, "sql")
            if is_blocked or not self._try_query(bind, f"the model {name}", location, [name]):
                invalid_models.add(name)
            else:
                self._validate_model(create_subject(name))
            self._warn_if_volatile(project.models[name].sql, f"the model {name}", location)
        for name, metric in project.metrics.items():
            date_sql = f"max(CAST({quote_identifier(metric.date)} AS DATE))"
            tables = [metric.table]
            parts: dict[Location, str] = {("date",): date_sql}
            parts |= {("versions", i, "sql"): v.sql for i, v in enumerate(metric.versions)}
            for keys, sql in parts.items() if metric.table not in invalid_models else ():
                take = partial(Aggregate(sql).take, create_subject(metric.table))
                label, location_of_sql = f"the metric {name}", ("metrics", name, *keys)
                self._try_query(take, label, location_of_sql, tables)
                self._warn_if_volatile(f"SELECT {parenthesize_sql(sql)}", label, location_of_sql)

    def _warn_if_volatile(self, query: str, label: str, location: Location) -> None:
        if call := find_volatile_call(query):
            message = (
                f"{label}: {call} is evaluated at each run, and not at each dashboard query, "
                "because the rows are stored. For a current value, use it in the dashboard's query."
            )
            self._add_issue("warning", location, message)

    def _validate_model(self, subject: Subject) -> None:
        model, location = self.project.models[subject.name], ("models", subject.name)
        skip = set()
        level: Level = "warning" if self._find_undeclared([subject.name]) else "error"
        for keys, column in _iter_setting_columns(model):
            if subject.resolve_column(column) not in (*subject.columns, LOAD_DATE):
                hint = suggest_name(column, subject.columns)
                message = f"{subject.name} has no column `{column}`. {hint}"
                self._add_issue(level, (*location, *keys), message)
                skip.add(keys[-1])
        self._validate_checks(subject, model, location, skip)

    def _validate_checks(
        self, subject: Subject, table: CheckedTable, root: Location, skip: Container[object] = ()
    ) -> None:
        owners = self.project.owners
        for index, check in enumerate(table.checks):
            if index in skip:
                continue
            settings = normalize_name(" ".join(map(str, vars(check).values())))
            words = set(re.findall(r"\w+", settings))
            tables = [subject.name, *(owner for key, owner in owners.items() if key in words)]
            location = (*root, "checks", index)
            self._try_query(partial(_measure_check, check, subject), check.title, location, tables)
            self._warn_if_text_ordering(subject, check, location)
            for other, column in iter_foreign_columns(check):
                self._warn_if_misspelled(owners.get(normalize_name(other), other), column, location)

    def _warn_if_text_ordering(self, subject: Subject, check: Check, location: Location) -> None:
        queries = [(subject.name, query) for query in check.list_sql_queries()]
        if isinstance(check, Reconcile):
            expressions = filter(None, (check.reference or check.metric, check.to_where))
            queries += [(check.to, f"SELECT {parenthesize_sql(sql)}") for sql in expressions]
        undeclared: list[str] = []
        for table, query in queries:
            for columns in find_ordered_columns(query):
                typed = self._get_typed_columns(subject, table, query)
                if typed.isdisjoint(map(normalize_name, columns)):
                    undeclared += columns
        if names := " and ".join(f"`{name}`" for name in dict.fromkeys(undeclared)):
            message = (
                f"{check.title}: from a text file, {names} would be compared as text, where 100 "
                "is less than 20. Declare each under `columns`, or CAST it."
            )
            self._add_issue("warning", location, message)

    def _get_typed_columns(self, subject: Subject, table: str, query: str) -> set[str]:
        """Return the normalized names of the declared or computed columns that `query` can read."""
        project, read, typed = self.project, {normalize_name(table)}, set[str]()
        with suppress(CannotRun):
            read |= {name.rpartition(".")[2] for name in find_table_names(query)}
        names = {project.owners[key] for key in read & project.owners.keys()}
        for model in names & project.models.keys():
            names |= lineage.get_upstream_tables(project, model)
            with suppress(CannotRun):
                types = subject.session.describe_columns(f"FROM {quote_identifier(model)}")
                typed |= {normalize_name(name) for name in types if types[name] != "text"}
        sources = (_find_source_table(project, name) for name in names)
        return typed.union(*(_get_declared_names(source) for source in sources if source))

    def _try_query(
        self, attempt: Callable[[], object], label: str, location: Location, tables: Sequence[str]
    ) -> bool:
        """Call `attempt` and return whether it succeeded. Record an error as an issue."""
        try:
            attempt()
        except Fault:
            raise
        except (UnknownColumnError, ColumnTypeError) as error:
            is_type_error = isinstance(error, ColumnTypeError)
            if table := self._find_undeclared(tables, is_type_error):
                advice = f"It cannot be tried until {table} declares its `columns`."
                self._add_issue("warning", location, f"{label}: {advice} {error}")
            else:
                advice = "" if is_type_error else UNKNOWN_COLUMN_HINT
                self._add_issue("error", location, f"{label}: {error}{advice}")
        except CannotRun as error:
            self._add_issue("error", location, f"{label}: {error}")
        except Exception as error:  # A check type may be a user's own code.
            self._add_issue("error", location, f"{label}: {type(error).__name__}: {error}")
        else:
            return True
        return False

    def _find_undeclared(self, tables: Sequence[str], for_types: bool = False) -> str | None:
        """Return one of `tables`, or of their inputs, whose schema is known only from its file."""
        project = self.project
        models = set(tables) & project.models.keys()
        upstream = (lineage.get_upstream_tables(project, model) for model in models)
        for name in sorted(set(tables).union(*upstream)):
            if table := _find_source_table(project, name):
                source = table.export if isinstance(table, Dataset) else table.path
                # Only in a typed file can an undeclared column be anything but text.
                is_typed_file = not TEXT_EXPORT.search(str(source))
                is_inferred = table != _find_source_table(self.inferred, name)
                if (is_typed_file and is_inferred) if for_types else not table.columns:
                    return name
        return None

    def _add_issue(self, level: Level, location: Location, message: str) -> None:
        where = self.document.describe_location(location)
        self.issues.append(ValidationIssue(level, where, message))


def _find_source_table(project: Project, name: str) -> Dataset | Reference | None:
    return project.datasets.get(name) or project.references.get(name)


def _get_declared_names(table: Dataset | Reference) -> set[str]:
    aliases = [alias for column in table.columns.values() for alias in column.aliases]
    return set(map(normalize_name, [*table.columns, *aliases]))


def _is_similar(left: str, right: str) -> bool:
    left, right = normalize_name(left), normalize_name(right)
    # One extra letter lowers the ratio more in a short name, such as `idd`.
    threshold = MIN_SIMILARITY_ONE_LETTER if abs(len(left) - len(right)) == 1 else MIN_SIMILARITY
    return SequenceMatcher(None, left, right).ratio() >= threshold


def iter_foreign_columns(check: Check) -> Iterator[tuple[str, str]]:
    """Yield each (table, column) of another table that the settings of `check` name."""
    if isinstance(check, Relationships):
        yield from ((check.to, name) for name in ([check.field] if check.field else check.fields))
    if isinstance(check, Reconcile):
        yield from ((check.to, name) for name in check.by.values())


def _measure_check(check: Check, subject: Subject) -> None:
    if isinstance(check, Python):
        # The function expects real rows. Its `where` can still be validated.
        check = check.model_copy(update={"function": lambda table: True})
    if measure := check.measure(subject):
        measure.take(subject)


def _build_sample_row(columns: Mapping[str, str]) -> str:
    """Return a one-row SELECT, since DuckDB rejects an invalid literal only against a value."""
    return "SELECT " + ", ".join(
        f"CAST({SAMPLE_VALUES.get(type_, 'NULL')} AS {to_sql_type(type_)}) AS {quote_identifier(c)}"
        for c, type_ in columns.items()
    )


def _iter_setting_columns(table: CheckedTable) -> Iterator[tuple[Location, str]]:
    yield from ((("grain",), column) for column in table.grain)
    for index, check in enumerate(table.checks):
        yield from ((("checks", index), column) for column in check.get_column_names())


def _iter_used_columns(project: Project, name: str, table: Dataset | Reference) -> Iterator[str]:
    yield from table.grain
    for owner, settings in (project.datasets | project.models).items():
        for check in settings.checks:
            if owner == name:
                yield from check.get_column_names()
            yield from (column for other, column in iter_foreign_columns(check) if other == name)
