"""Source settings, and the functions that fetch and list exports."""

import logging
import time
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Discriminator, Field, Tag, field_validator

from nightgate.core.errors import ExportReadError, Fault, UsageError
from nightgate.core.schema import ReadOptions
from nightgate.core.settings import Duration, Settings
from nightgate.ingest.sources import patterns, polling
from nightgate.ingest.sources.filesystems import Entry, LocalFileSystem, create_filesystem
from nightgate.ingest.sources.polling import Delivery, ExportPoller
from nightgate.ingest.sources.query_parameters import bind_date
from nightgate.ingest.sources.retries import call_with_retries, find_secrets

logger = logging.getLogger(__name__)


class QuerySource(Settings):
    """The result of a query on PostgreSQL."""

    url: str = Field(description="postgresql://user:password@host/database", repr=False)
    query: str = Field(description="One SELECT. `{date}` is the load's date, as a parameter.")

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        if not url.startswith(("postgresql://", "postgres://")):
            raise ValueError("the URL must start with postgresql://")
        return url

    @field_validator("query")
    @classmethod
    def _validate_query(cls, query: str) -> str:
        bind_date(query)  # raises ValueError for a {date} that cannot be a parameter
        return query


Pattern = Annotated[str, AfterValidator(patterns.validate_pattern)]
SourceLocation = Annotated[
    Annotated[Pattern, Tag("(path)")] | Annotated[QuerySource, Tag("(query)")],
    Discriminator(lambda value: "(query)" if isinstance(value, dict | QuerySource) else "(path)"),
]


class SourceOptions(ReadOptions):
    """File fetching options of a dataset or reference."""

    storage_options: dict[str, Any] = Field(
        {}, description="For the object store's driver, such as endpoint_url.", repr=False
    )
    marker: Pattern | None = Field(
        None, description="A file that marks the export complete. A bare name is next to it."
    )
    settle: Duration = Field(
        timedelta(seconds=5), description="How long a file must stay unchanged to be read."
    )
    multiple_files: Literal["combine", "latest"] | None = Field(
        None,
        description="Read all the files that `*` matches, or the last by name. Unset, they are "
        "combined, but a second file holds a dataset that has always had one.",
    )

    @field_validator("storage_options")
    @classmethod
    def _coerce_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        return {name: _coerce_option(name, value) for name, value in options.items()}


def _coerce_option(name: str, value: Any) -> Any:
    """Convert a string option to bool or int, since a driver treats "false" as true."""
    if isinstance(value, dict):
        return {key: _coerce_option(key, inner) for key, inner in value.items()}
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    is_count = name.endswith(("port", "timeout", "size", "attempts", "retries"))
    return int(value) if is_count and str(value).isdecimal() else value


def fetch_export(
    location: SourceLocation, source: SourceOptions, load_date: date, **options: Any
) -> list[Path]:
    """Return the files of `fetch_delivery`, or raise `ExportReadError` with its error."""
    delivery = fetch_delivery(location, source, load_date, **options)
    if delivery.error:
        raise ExportReadError(delivery.error)
    return delivery.files


def fetch_delivery(
    location: SourceLocation,
    source: SourceOptions,
    load_date: date,
    *,
    base: Path,
    into: Path,
    copy: bool = True,
    until: datetime | None = None,
    timezone: str = "UTC",
    query_timeout: timedelta | None = None,
) -> Delivery:
    """Return the export's files in a stable order, or no files if it is missing at `until`.

    Files are copied to `into`, except local files if `copy` is false.
    A query runs in `timezone`.
    """
    deadline = until.timestamp() if until else 0
    if isinstance(location, QuerySource):
        from nightgate.ingest.sources.postgres import save_result

        started, target = time.time(), into / "query.parquet"
        arguments = (location.url, location.query, load_date, timezone, target, query_timeout)
        while not save_result(*arguments) and polling.sleep_before_poll(started, deadline):
            logger.debug("The query for %s returned no rows; retrying", load_date)
        return Delivery([target])
    poller = _create_poller(location, source, load_date, base)
    return poller.collect(into if copy or patterns.is_url(location) else None, deadline)


def list_export_files(
    location: SourceLocation, source: SourceOptions, load_date: date, base: Path
) -> list[Entry]:
    """Return the metadata of the export's files. A query has none."""
    if isinstance(location, QuerySource):
        return []
    return _create_poller(location, source, load_date, base).list_files()


def _create_poller(path: str, source: SourceOptions, load_date: date, base: Path) -> ExportPoller:
    pattern = patterns.expand_date(path, load_date)
    marker = source.marker and patterns.expand_date(source.marker, load_date)
    secrets = list(find_secrets(pattern, source.storage_options))
    connect = partial(create_filesystem, pattern, source.storage_options, base)
    filesystem = call_with_retries(connect, patterns.redact_url(pattern), secrets)
    settle, latest_only = source.settle.total_seconds(), source.multiple_files == "latest"
    return ExportPoller(filesystem, pattern, marker, settle, secrets, latest_only)


def copy_files(paths: Sequence[Path], into: Path) -> list[Path]:
    """Copy `paths`, which are literal and not patterns, to `into`, and return the copies."""
    for path in paths:
        if path.is_dir() or not path.exists():
            raise UsageError(f"There is no file {path}.")
    copies = [into / name for name in polling.get_copy_names([path.as_posix() for path in paths])]
    try:
        into.mkdir(parents=True, exist_ok=True)
        for path, copy in zip(paths, copies, strict=True):
            LocalFileSystem(into).copy(str(path), copy)
    except OSError as error:
        raise Fault(f"Could not copy the export: {error}") from error
    return copies


def is_dated(location: SourceLocation) -> bool:
    if isinstance(location, QuerySource):
        return bind_date(location.query).has_date
    return bool(patterns.DATE.search(location))


def describe_location(location: SourceLocation, load_date: date) -> str:
    """Return a description of `location` without credentials."""
    if isinstance(location, QuerySource):
        return f"the query on {patterns.redact_url(location.url)}"
    return patterns.redact_url(patterns.expand_date(location, load_date))


def list_export_dates(location: SourceLocation, source: SourceOptions, base: Path) -> list[date]:
    """Return the dates that have an export, oldest first, or none for a query."""
    if isinstance(location, QuerySource) or not is_dated(location):
        return []

    def list_dates() -> set[date | None]:
        filesystem = create_filesystem(location, source.storage_options, base)
        directory, pattern = filesystem.locate(location.rstrip("/"))
        entries = filesystem.matches(directory, patterns.to_date_glob(pattern))
        return {patterns.extract_date(entry.path, pattern) for entry in entries}

    secrets = find_secrets(location, source.storage_options)
    dates = call_with_retries(list_dates, patterns.redact_url(location), secrets)
    return sorted(filter(None, dates))
