"""The pydantic models of the project file."""

import re
from collections.abc import Iterable
from datetime import date, timedelta
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Self
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    ByteSize,
    Field,
    PrivateAttr,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from nightgate.checks.base import Check
from nightgate.checks.registry import AnyCheck
from nightgate.core.errors import CannotRun, UsageError
from nightgate.core.schedule import Schedule
from nightgate.core.schema import INTERNAL_COLUMN_PREFIX, map_aliases, normalize_name
from nightgate.core.settings import Duration, Names, Settings, build_validation_error, suggest_name
from nightgate.ingest.sources.locations import SourceLocation, SourceOptions
from nightgate.quarantine.alerts.delivery import Route
from nightgate.warehouse.tables.definitions import HISTORY_SUFFIX, Mode

DEFAULT_PROJECT_FILE = "nightgate.yml"
MIN_SECRET_LENGTH = 6
MIN_GROUP_SIZE = 2


class DatasetNotFoundError(UsageError):
    """The project has no dataset of the requested name."""


def _validate_table_name(name: str) -> str:
    if not re.fullmatch(r"\w([\w -]{0,98}\w)?", name) or name.startswith(INTERNAL_COLUMN_PREFIX):
        raise ValueError("a name has up to 100 letters, digits, spaces, `_` and `-`")
    return name


def _validate_select(sql: str) -> str:
    from nightgate.warehouse.sql_parsing import find_table_names

    try:
        if any("." in name for name in find_table_names(sql)):
            raise ValueError("name datasets, models and references without a schema or a dot")
    except CannotRun as error:
        raise ValueError(str(error)) from None
    return sql.strip().rstrip(";")


def _validate_expression(sql: str) -> str:
    _validate_select(f"SELECT ({sql}\n)")
    return sql


TableName = Annotated[str, AfterValidator(_validate_table_name)]


class CheckedTable(Settings):
    """Settings common to datasets and models."""

    description: str | None = Field(None, description="What the table is, for its readers.")
    grain: Names = Field(description="The columns of a row's key; [] says that there is none.")
    checks: tuple[AnyCheck, ...] = Field((), description="The suite, beside the built-in checks.")
    tags: Names = Field((), description="For routing alerts.")

    @field_validator("checks")
    @classmethod
    def _deduplicate_check_names(cls, checks: tuple[Check, ...]) -> tuple[Check, ...]:
        named: dict[str, Check] = {}
        for index, check in enumerate(checks):
            if check.title in named and check.name:
                raise build_validation_error(f"two checks are named `{check.name}`", index, "name")
            if check.title in named:
                check = check.model_copy(update={"name": f"{check.title} (check {index + 1})"})
            named[check.title] = check
        return tuple(named.values())


class Dataset(CheckedTable, SourceOptions, Schedule):
    """A nightly export, and the table that it feeds."""

    export: SourceLocation = Field(
        description="A path or URL with {date}, or {url, query} for PostgreSQL."
    )
    mode: Mode = Field("append", description="What the dashboard table holds.")
    allow_empty: bool = Field(False, description="Publish an export that has no rows.")
    report_only: bool = Field(False, description="Publish a failing load, and alert.")
    previous_names: Names = Field(
        (), description="Earlier names, whose loads, baseline and decisions it takes over."
    )

    @field_validator("grain")
    @classmethod
    def _resolve_aliases(cls, grain: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        declared = map_aliases(info.data.get("columns", {}))
        return tuple(declared.get(normalize_name(name), name) for name in grain)

    @model_validator(mode="after")
    def _validate_upsert_grain(self) -> Self:
        if self.mode == "upsert" and not self.grain:
            raise build_validation_error("`upsert` needs a grain to match rows by", "grain")
        return self


class Group(Settings):
    """Datasets whose loads of one date are evaluated together and published in one commit."""

    datasets: Names = Field(description="Its members, two or more.")


class Reference(SourceOptions):
    """A table that checks compare against."""

    path: SourceLocation = Field(description="A path or URL ({date} is optional), or {url, query}.")
    grain: Names = Field((), description="If its key repeats, the checks that use it are broken.")


class Model(CheckedTable):
    """A dashboard view over datasets, references and other models."""

    sql: Annotated[str, AfterValidator(_validate_select)] = Field(description="One SELECT.")

    @cached_property
    def reads(self) -> frozenset[str]:
        from nightgate.warehouse.sql_parsing import find_table_names

        return find_table_names(self.sql)


class MetricVersion(Settings):
    """One definition of a metric."""

    sql: Annotated[str, AfterValidator(_validate_expression)] = Field(description="An aggregate.")
    effective: date = Field(description="The first date that was reported this way.")
    note: str = Field("", description="What changed, and why.")


class Metric(Settings):
    """A daily series in the warehouse."""

    table: str = Field(description="A dataset or a model.")
    date: str = Field("_load_date", description="The column that gives each row's day.")
    versions: tuple[MetricVersion, ...] = Field(min_length=1, description="Its definitions.")

    @field_validator("versions")
    @classmethod
    def _sort_versions(cls, versions: tuple[MetricVersion, ...]) -> tuple[MetricVersion, ...]:
        if len({version.effective for version in versions}) < len(versions):
            raise ValueError("two versions have the same `effective` date")
        return tuple(sorted(versions, key=lambda version: version.effective))


class Project(Settings):
    """The top level of the project file."""

    home: str = Field("nightgate-data", description="The directory where Nightgate stores data.")
    timezone: str = Field("UTC", description="The zone of `due`, timestamps and all SQL.")
    alerts: tuple[Route, ...] = Field((), description="Apprise URLs, or routes.")
    plugins: Names = Field((), description="Python modules that define check types.")
    samples: bool = Field(True, description="`false` makes every column private.")
    memory_limit: str | None = Field(
        None, pattern=r"^\d+(\.\d+)? ?[KMGTkmgt]i?[Bb]$", description="Such as 2GB."
    )
    query_timeout: Duration | None = Field(
        None, description="For one query. The default is 1m, plus 1m per 10 million rows."
    )
    keep_days: int | None = Field(None, ge=1, description="Days a closed load stays in quarantine.")
    dask: str | None = Field(None, description="A Dask scheduler's address, for the heavy steps.")
    references: dict[TableName, Reference] = Field({}, description="Tables to compare against.")
    datasets: dict[TableName, Dataset] = Field({}, description="The nightly exports.")
    groups: dict[TableName, Group] = Field({}, description="Datasets that publish together.")
    models: dict[TableName, Model] = Field({}, description="Dashboard views.")
    metrics: dict[TableName, Metric] = Field({}, description="Daily series, with versions.")
    _file: Path = PrivateAttr(default_factory=lambda: Path.cwd() / DEFAULT_PROJECT_FILE)
    _variables: dict[str, str] = PrivateAttr(default_factory=dict)
    _sql_templates: dict[str, str] = PrivateAttr(default_factory=dict)
    """Each SQL setting that has a `${NAME}`, as written, by its expanded text."""

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            from zoneinfo import available_timezones

            hint = suggest_name(name, available_timezones(), default="Example: Europe/London.")
            raise ValueError(f"`{name}` is not a time zone. {hint}") from None
        return name

    @property
    def file(self) -> Path:
        return self._file

    @property
    def directory(self) -> Path:
        return self._file.parent

    @property
    def home_path(self) -> Path:
        return self.directory / Path(self.home).expanduser()

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)

    def get_dataset(self, name: str) -> Dataset:
        if name not in self.datasets:
            hint = suggest_name(name, self.datasets)
            if name in self.groups:
                hint = f"It is a group; name one of {', '.join(self.groups[name].datasets)}."
            for new_name, dataset in self.datasets.items():
                if name in dataset.previous_names:
                    hint = f"It was renamed to `{new_name}`."
            raise DatasetNotFoundError(f"{self.file.name} has no dataset `{name}`. {hint}")
        return self.datasets[name]

    def get_group(self, dataset: str) -> str | None:
        """Return the name of the group that `dataset` is a member of, if any."""
        groups = self.groups.items()
        return next((name for name, group in groups if dataset in group.datasets), None)

    def list_members(self, dataset: str) -> tuple[str, ...]:
        """Return the members of the group of `dataset`, or `dataset` alone if it has none."""
        group = self.get_group(dataset)
        return (dataset,) if group is None else self.groups[group].datasets

    def expand_names(self, names: Iterable[str]) -> list[str]:
        """Replace each group in `names` with its members, and remove duplicates.

        Raise `DatasetNotFoundError` for a name that is neither a dataset nor a group.
        """
        datasets: list[str] = []
        for name in names:
            if name in self.groups:
                datasets += self.groups[name].datasets
            else:
                self.get_dataset(name)
                datasets.append(name)
        return list(dict.fromkeys(datasets))

    @cached_property
    def owners(self) -> dict[str, str]:
        """Map each normalized table name that SQL may use to its dataset, reference or model."""
        names = (*self.references, *self.datasets, *self.models)
        return {normalize_name(name): name for name in names} | {
            normalize_name(name + HISTORY_SUFFIX): name
            for name, dataset in self.datasets.items()
            if dataset.mode == "snapshot"
        }

    def list_inputs(self, model: str) -> list[str]:
        """Return the sorted names of the tables that the SQL of `model` reads directly."""
        return sorted({self.owners[key] for key in self.models[model].reads if key in self.owners})

    @property
    def has_user_code(self) -> bool:
        tables = (*self.datasets.values(), *self.models.values())
        return bool(self.plugins) or any(c.type == "python" for t in tables for c in t.checks)

    def redact_variables(self, text: str) -> str:
        """Replace environment values in `text`, which may be secrets, with `${NAME}`."""
        for name, value in self._variables.items():
            text = text.replace(value, f"${{{name}}}") if len(value) >= MIN_SECRET_LENGTH else text
        return text

    def has_variables(self, sql: str) -> bool:
        return sql.strip().rstrip(";") in self._sql_templates

    def list_sql_templates(self) -> list[str]:
        return sorted(self._sql_templates.values())

    def mask_sql(self, text: str) -> str:
        """Return `text` with each expanded SQL setting replaced by the SQL as it was written."""
        for expanded in sorted(self._sql_templates, key=len, reverse=True):
            # A check's default name has its SQL on one line, and at most 80 characters of a query.
            one_line = " ".join(expanded.split())
            variants = "|".join(map(re.escape, (expanded, one_line, one_line[:80])))
            if len(one_line) >= MIN_SECRET_LENGTH:
                parts = re.split(rf"(?<!\w)(?:{variants})(?![\w$])", text)
                text = self._sql_templates[expanded].join(parts)
        return text

    def mask_sql_values(self, text: str) -> str:
        """Apply `mask_sql`, and also mask those variables' values wherever `text` quotes them."""
        text, templates = self.mask_sql(text), " ".join(self._sql_templates.values())
        for name, value in self._variables.items():
            if len(value) >= MIN_SECRET_LENGTH and f"${{{name}}}" in templates:
                text = text.replace(value, f"${{{name}}}")
        return text

    def expand_sql(self, text: str) -> str:
        """Reverse `mask_sql`."""
        for expanded, template in self._sql_templates.items():
            text = text.replace(template, expanded)
        return text

    @cached_property
    def private_names(self) -> frozenset[str]:
        """The normalized names and aliases of all private columns."""
        return frozenset(
            normalize_name(alias)
            for options in (*self.datasets.values(), *self.references.values())
            for name, column in options.columns.items()
            if column.private
            for alias in (name, *column.aliases)
        )

    @property
    def max_in_memory_bytes(self) -> int:
        """The size above which `check` stages a load on disk: a quarter of `memory_limit`."""
        if self.memory_limit is None:
            return 1 << 30
        return int(TypeAdapter(ByteSize).validate_python(self.memory_limit)) // 4

    def get_query_timeout_seconds(self, rows: int) -> float:
        return (self.query_timeout or timedelta(minutes=1 + rows // 10**7)).total_seconds()

    @model_validator(mode="after")
    def _validate_table_names(self) -> Self:
        """Reject duplicate table names, unknown tables and cycles between models."""
        tables = [*self.references, *self.datasets, *self.models]
        seen: set[str] = set()
        for section in ("references", "datasets", "models"):
            for name, table in getattr(self, section).items():
                has_history = getattr(table, "mode", "") == "snapshot"
                names = [name, name + HISTORY_SUFFIX] if has_history else [name]
                for key in map(normalize_name, names):
                    if key in seen:
                        raise build_validation_error(f"two tables are named `{key}`", section, name)
                    seen.add(key)
                for index, check in enumerate(getattr(table, "checks", ())):
                    for other in check.get_table_names():
                        _require_name(other, tables, "table", section, name, "checks", index, "to")
        for name, metric in self.metrics.items():
            sources = [*self.datasets, *self.models]
            _require_name(metric.table, sources, "dataset or model", "metrics", name, "table")
        for index, route in enumerate(self.alerts):
            for name in route.datasets:
                _require_name(name, list(self.datasets), "dataset", "alerts", index, "datasets")
        try:
            TopologicalSorter({name: self.list_inputs(name) for name in self.models}).prepare()
        except CycleError as error:
            message = f"models read each other: {' -> '.join(error.args[1])}"
            raise build_validation_error(message, "models", error.args[1][0]) from error
        return self

    @model_validator(mode="after")
    def _validate_groups(self) -> Self:
        """Reject ambiguous group names, unknown members and datasets in two groups."""
        group_by_member: dict[str, str] = {}
        for name, group in self.groups.items():
            if normalize_name(name) in self.owners:
                raise build_validation_error(
                    f"a group and a table are named `{name}`", "groups", name
                )
            for index, member in enumerate(group.datasets):
                location = ("groups", name, "datasets", index)
                _require_name(member, list(self.datasets), "dataset", *location)
                if member in group_by_member:
                    message = f"`{member}` is already in the group `{group_by_member[member]}`"
                    raise build_validation_error(f"{message}; list a dataset once", *location)
                group_by_member[member] = name
            if len(group.datasets) < MIN_GROUP_SIZE:
                raise build_validation_error("a group needs two or more datasets", "groups", name)
        return self

    @model_validator(mode="after")
    def _validate_previous_names(self) -> Self:
        """Reject a previous name that a dataset still has, or that two datasets list."""
        successors: dict[str, str] = {}
        for name, dataset in self.datasets.items():
            location = ("datasets", name, "previous_names")
            for previous in dataset.previous_names:
                # Names that differ only in case are one table, and may be one directory.
                if normalize_name(previous) in map(normalize_name, self.datasets):
                    message = f"`{previous}` is the current name of a dataset, ignoring case"
                    raise build_validation_error(message, *location)
                if successors.setdefault(previous, name) != name:
                    message = f"`{previous}` is already a previous name of `{successors[previous]}`"
                    raise build_validation_error(message, *location)
        return self


def _require_name(name: str, known: list[str], table_type: str, *location: str | int) -> None:
    if name not in known:
        hint = suggest_name(name, known)
        raise build_validation_error(f"there is no {table_type} `{name}`. {hint}", *location)
