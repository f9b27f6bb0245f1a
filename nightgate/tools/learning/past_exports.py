"""Reading past exports for `init`: first untyped, then with the inferred types."""

import logging
from collections import Counter
from collections.abc import Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from pathlib import Path
from tempfile import mkdtemp

import pyarrow as pa

from nightgate.checks.subject import Subject, register_staged_load
from nightgate.config.project import Dataset
from nightgate.core.errors import ExportReadError, UsageError
from nightgate.core.formatting import format_list, format_value
from nightgate.core.schema import INTERNAL_COLUMN_PREFIX, Column, normalize_name
from nightgate.core.sql import quote_identifier
from nightgate.ingest.conversion.types import find_common_type
from nightgate.ingest.sources.locations import fetch_export
from nightgate.ingest.staged import StagedLoad
from nightgate.ingest.staging import stage_files
from nightgate.pipeline.table_resolver import TableResolver, filter_private_columns
from nightgate.tools.learning import types
from nightgate.tools.learning.types import ColumnSample, TypeChoice

logger = logging.getLogger(__name__)

RECENT_EXPORTS, MAX_SAMPLE_CELLS, MIN_SAMPLE_ROWS = 5, 5_000_000, 100

type Header = dict[str, str]
"""The type of each column, as the file declares it."""


class NoUsableExportError(UsageError):
    """Every export is empty, unreadable or otherwise excluded."""


@dataclass
class PastExports:
    resolver: TableResolver
    name: str
    dataset: Dataset
    files: dict[date, list[Path]] = field(default_factory=dict)
    excluded: dict[date, str] = field(default_factory=dict)
    """The reason for each date that is not used."""
    choices: dict[str, TypeChoice] = field(default_factory=dict)
    """The columns that every export has, in the newest export's order."""
    optional_columns: list[str] = field(default_factory=list)
    """The newest export's other columns."""
    null_values: list[str] = field(default_factory=list)

    def read(self, dates: list[date]) -> list[Subject]:
        """Return the typed loads, oldest first. Raise `NoUsableExportError` if there are none."""
        samples = {key: sample for key in dates if (sample := self._read_sample(key, len(dates)))}
        self._require_exports(samples)
        self._select_columns({key: header for key, (header, _) in samples.items()})
        self._choose_types({key: samples[key] for key in self.files})
        while (loads := self._read_typed_loads()) is None:
            logger.debug("Reading the exports again with wider types")
        self._require_exports(loads)
        return loads

    def read_as_declared(self, dates: list[date]) -> list[Subject]:
        """Return the readable loads of `dates`, with only the types that `dataset` declares."""
        for load_date in dates:
            with suppress(ExportReadError):
                self.files[load_date] = self._fetch_export(load_date)
        return [load for load in self._read_typed_loads() or [] if load.rows]

    def _fetch_export(self, load_date: date) -> list[Path]:
        project = self.resolver.project
        files = fetch_export(
            self.dataset.export,
            self.dataset.model_copy(update={"settle": timedelta()}),
            load_date,
            base=project.directory,
            into=Path(mkdtemp(dir=self.resolver.session.temp_directory)),
            copy=False,
            timezone=project.timezone,
            query_timeout=project.query_timeout,
        )
        if not files:
            raise ExportReadError("There is no export.")
        return files

    def _require_exports(self, exports: Sized) -> None:
        if not exports:
            last_date = max(self.excluded, default=None)
            reason = f" {last_date}: {self.excluded[last_date]}" if last_date else ""
            raise NoUsableExportError(f"No export has rows to learn from.{reason}")

    def _exclude_export(self, load_date: date, reason: str) -> None:
        self.excluded[load_date] = reason
        self.files.pop(load_date, None)

    def _stage_export(self, load_date: date, dataset: Dataset, keep: bool) -> StagedLoad:
        project = self.resolver.project
        private_columns = filter_private_columns(project, dict.fromkeys(dataset.columns, "text"))
        return stage_files(
            self.files[load_date],
            dataset,
            timezone=project.timezone,
            day=load_date,
            into=Path(mkdtemp(dir=self.resolver.session.temp_directory)) / "staged.parquet",
            keep=keep,
            known=dict.fromkeys(self.choices, "text"),
            has_private_values=not project.samples or bool(private_columns),
        )

    def _read_sample(self, load_date: date, export_count: int) -> tuple[Header, pa.Table] | None:
        """Return an export's header and its first rows as text, or None if it is excluded."""
        session = self.resolver.session
        try:
            self.files[load_date] = self._fetch_export(load_date)
            staged = self._stage_export(load_date, self.dataset, keep=False)
            if not staged.row_count:
                raise ExportReadError("The export has no rows.")
        except ExportReadError as error:
            self._exclude_export(load_date, str(error))
            return None
        casts = ", ".join(f"CAST({quote_identifier(name)} AS VARCHAR)" for name in staged.columns)
        row_count = max(MAX_SAMPLE_CELLS // (export_count * len(staged.columns)), MIN_SAMPLE_ROWS)
        view = f"{INTERNAL_COLUMN_PREFIX}sample"
        register_staged_load(session, view, staged, load_date, {})
        sample = session.fetch_arrow(f"SELECT {casts} FROM {view} LIMIT {row_count}")
        session.release_scans()
        return staged.columns, sample.rename_columns(list(map(normalize_name, staged.columns)))

    def _select_columns(self, headers: dict[date, Header]) -> None:
        """Select the columns of most recent exports, and exclude the exports that lost any."""
        keys = {load_date: set(map(normalize_name, headers[load_date])) for load_date in headers}
        recent = list(headers)[-RECENT_EXPORTS:]
        votes = Counter(key for load_date in recent for key in keys[load_date])
        names = {normalize_name(name): name for past in recent[::-1] for name in headers[past]}
        expected = [key for key in names if 2 * votes[key] > len(recent)] or list(names)
        established: set[str] = set()
        previous: set[str] = set()
        for load_date, present in keys.items():
            missing = [key for key in expected if key not in present]
            if established.intersection(missing) or 2 * len(missing) >= len(expected):
                missing_names = format_list(format_value(names[key]) for key in missing)
                self._exclude_export(load_date, f"It lacks {missing_names}.")
            else:
                # A column is established once two consecutive exports have it.
                established |= present & previous
                previous = present
        self._require_exports(self.files)
        common = set(expected).intersection(*(keys[load_date] for load_date in self.files))
        self.choices = {names[key]: TypeChoice(Column()) for key in expected if key in common}
        newest = headers[max(self.files)]
        self.optional_columns = [name for name in newest if normalize_name(name) not in common]

    def _choose_types(self, exports: dict[date, tuple[Header, pa.Table]]) -> None:
        declared, samples = self.dataset.columns, {}
        fields = [item for header, _ in exports.values() for item in header.items()]
        typed = [(name, column_type) for name, column_type in fields if column_type != "text"]
        is_typed_file = any(name not in declared for name, _ in typed)
        file_types: dict[str, list[str]] = {}
        for name, column_type in typed:
            file_types.setdefault(normalize_name(name), []).append(column_type)
        for name in self.choices:
            key = normalize_name(name)
            if name in declared:
                self.choices[name] = TypeChoice(declared[name])
            elif file_type := find_common_type(file_types.get(key, ())):
                self.choices[name] = TypeChoice(Column(type=file_type), "the file's own type")
            else:
                texts = {past: rows[key].combine_chunks() for past, (_, rows) in exports.items()}
                samples[name], mark = ColumnSample(texts), self.dataset.decimal_mark
                self.choices[name] = types.choose_type(samples[name], mark, is_typed_file)
        untyped = [samples[name] for name in samples if self.choices[name].column.type == "text"]
        for name, choice in self.choices.items():
            if codes := [word for word in choice.null_words if types.is_valid_code(word, untyped)]:
                reason = f"{min(codes)} is among its values, and is a real value in another column"
                self.choices[name] = TypeChoice(Column(), reason)
            elif choice.null_words and self.dataset.null_values:
                reason = "it has words that are not in `null_values`"
                self.choices[name] = TypeChoice(Column(), reason)
        self.null_values = sorted({word for c in self.choices.values() for word in c.null_words})

    def _read_typed_loads(self) -> list[Subject] | None:
        """Return None after widening a type for a value that the samples did not contain."""
        columns = {name: self.choices[name].column for name in self.choices} | self.dataset.columns
        null_values = (*self.dataset.null_values, *self.null_values)
        dataset = self.dataset.model_copy(update={"columns": columns, "null_values": null_values})
        resolver, loads = self.resolver, []
        for load_date in list(self.files):
            try:
                staged = self._stage_export(load_date, dataset, keep=True)
            except ExportReadError as error:
                self._exclude_export(load_date, str(error))
                continue
            if narrow := [name for name in staged.unconverted if self._can_widen(name, load_date)]:
                for name in narrow:
                    reason = f"the export of {load_date} fits no narrower type"
                    self.choices[name] = TypeChoice(types.widen_type(columns[name]), reason)
                return None
            if staged.unconverted:
                name = min(staged.unconverted)
                reason = f"{name} has values that are not {staged.columns[name]}."
                self._exclude_export(load_date, reason)
                continue
            view = f"{INTERNAL_COLUMN_PREFIX}past_{self.name}_{load_date}"
            header = register_staged_load(resolver.session, view, staged, load_date, {})
            subject = resolver.create_subject(self.name, view, header, staged.row_count)
            loads.append(replace(subject, day=load_date))
        return loads

    def _can_widen(self, name: str, load_date: date) -> bool:
        choice = self.choices.get(name)
        if not choice or name in self.dataset.columns:
            return False
        return choice.column.type != "text" and load_date not in choice.invalid_dates
