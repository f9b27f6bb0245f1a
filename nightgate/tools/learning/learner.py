"""Learning a dataset's suite from its past exports, and writing it to the project file."""

import logging
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nightgate.checks.drift.profiling import profile_load
from nightgate.config import lineage
from nightgate.config.editor import CommentedValue, add_to_dataset
from nightgate.config.loader import VARIABLE_PATTERN, build_project, load_project
from nightgate.config.project import DEFAULT_PROJECT_FILE, Dataset, Project
from nightgate.config.yaml_reader import Document, read_yaml
from nightgate.core.errors import UsageError, translate_io_errors
from nightgate.core.schema import Column, normalize_name
from nightgate.ingest.sources import patterns
from nightgate.ingest.sources.locations import describe_location, is_dated, list_export_dates
from nightgate.pipeline.context import RunContext, get_current_time
from nightgate.pipeline.table_resolver import open_resolver
from nightgate.tools.learning import suite
from nightgate.tools.learning.keys import GrainChoice, TrainingLoads, choose_key
from nightgate.tools.learning.past_exports import PastExports
from nightgate.tools.learning.related_datasets import add_relations
from nightgate.warehouse.store import Store

logger = logging.getLogger(__name__)

MAX_EXPORTS = 60


class InvalidArgumentError(UsageError):
    """The export pattern or the date range is invalid."""


class ExportNotFoundError(UsageError):
    """No export matches the pattern within the date range."""


@dataclass(frozen=True)
class LearningResult:
    """What `init` learned, and what it added to the project file."""

    project_file: Path
    dataset: str
    dates: list[date]
    """The dates of the training loads."""
    row_count: int
    excluded: dict[date, str]
    """The reason for each date that was not used."""
    grain: tuple[str, ...]
    mode: str
    columns_added: int
    checks_added: int
    notes: list[str]
    next_command: str

    def to_dict(self) -> dict[str, Any]:
        """Return the result as `init --json` prints it."""
        return {
            "file": str(self.project_file),
            "dataset": self.dataset,
            "days": list(map(str, self.dates)),
            "rows": self.row_count,
            "left_out": {str(load_date): reason for load_date, reason in self.excluded.items()},
            "grain": list(self.grain),
            "mode": self.mode,
            "columns_added": self.columns_added,
            "checks_added": self.checks_added,
            "notes": self.notes,
            "next_command": self.next_command,
        }


def learn_dataset(
    project_file: Path | None,
    name: str,
    export: str,
    first: date | None = None,
    last: date | None = None,
) -> LearningResult:
    """Learn dataset `name` from its exports of `first` to `last`, and add it to `project_file`.

    `export` is a pattern relative to the working directory. No load is stored. Raise `UsageError`
    if an argument is invalid or no export is usable.
    """
    if first and last and first > last:
        raise InvalidArgumentError(f"--from {first} is after --to {last}.")
    file = Path(project_file or DEFAULT_PROJECT_FILE)
    file = file / DEFAULT_PROJECT_FILE if file.is_dir() else file
    export, single_date = _normalize_pattern(export, file)
    project, declared = _build_trial_project(file, name, export)
    dataset = project.get_dataset(name)
    all_dates = [single_date] if single_date else _list_dates(project, dataset, first, last)
    context = RunContext(project, Store.create_empty(project.home_path), persist=False)
    with (
        translate_io_errors(),
        TemporaryDirectory(prefix="nightgate-") as directory,
        open_resolver(context, name, all_dates[-1], Path(directory), rows=10**8) as resolver,
    ):
        exports = PastExports(resolver, name, dataset)
        past, excluded = _load_training_data(exports, all_dates[-MAX_EXPORTS:])
        names = {normalize_name(column): column for column in past.columns}
        grain = [names.get(normalize_name(column), column) for column in dataset.grain]
        key = choose_key(past, grain if "grain" in declared else None)
        checks = list(_iter_new_checks(past, key, dataset))
    settings = _build_settings(export, key, exports, all_dates)
    settings = {setting: value for setting, value in settings.items() if setting not in declared}
    columns = {
        column: CommentedValue(_serialize_column(choice.column), choice.evidence)
        for column, choice in exports.choices.items()
        if column not in dataset.columns
    }
    add_to_dataset(file, name, settings, columns, checks)
    notes = []
    if len(all_dates) > MAX_EXPORTS:
        notes.append(f"Only the newest {MAX_EXPORTS} exports were read.")
    if declared.get("export", export) != export:
        notes.append("The dataset's `export` is kept as it was, and differs from the one given.")
    if optional := exports.optional_columns:
        notes.append(f"Not in every export, so not declared: {', '.join(optional)}.")
    dates = [load.day for load in past.loads]
    with translate_io_errors():
        notes += add_relations(file, name, all_dates[-MAX_EXPORTS:])
    return LearningResult(
        project_file=file,
        dataset=name,
        dates=dates,
        row_count=past.row_count,
        excluded=dict(sorted(excluded.items())),
        grain=key.grain,
        mode=declared.get("mode", key.mode),
        columns_added=len(columns),
        checks_added=len(checks),
        notes=notes,
        next_command=_format_run_command(load_project(file, alerts=False), name, dates),
    )


def _normalize_pattern(export: str, file: Path) -> tuple[str, date | None]:
    """Return `export` relative to the project `file`, and its date if it has a literal one."""
    try:
        patterns.validate_pattern(export)
    except ValueError as error:
        raise InvalidArgumentError(f"EXPORT: {error}.") from error
    if not (patterns.is_url(export) or Path(export).is_absolute() or export.startswith("~")):
        export = Path(os.path.relpath(export, file.parent)).as_posix()
    if not is_dated(export) and (dates := re.findall(r"\d{4}-\d\d-\d\d", Path(export).name)):
        with suppress(ValueError):
            return export.replace(dates[-1], "{date}"), date.fromisoformat(dates[-1])
    return export, None


def _build_trial_project(file: Path, name: str, export: str) -> tuple[Project, dict[str, Any]]:
    """Return the project with `export` set on dataset `name`, and that dataset's YAML settings."""
    document = read_yaml(file) if file.exists() else Document(str(file))
    document.data = document.data or {}
    declared: Any = {}
    if isinstance(document.data, dict):
        datasets = document.data["datasets"] = document.data.get("datasets") or {}
        if isinstance(datasets, dict) and isinstance(declared := datasets.get(name) or {}, dict):
            declared = {key: value for key, value in declared.items() if value is not None}
            # `mode: upsert` is invalid without a grain, which is not yet learned.
            overrides = {} if "grain" in declared else {"grain": [], "mode": "append"}
            datasets[name] = declared | overrides | {"export": export}
    return build_project(document, file, alerts=False), declared


def _list_dates(
    project: Project, dataset: Dataset, first: date | None, last: date | None
) -> list[date]:
    if not is_dated(dataset.export):
        if first:
            message = "--from and --to need an EXPORT with {date}, as in orders_{date}.csv."
            raise InvalidArgumentError(message)
        return [dataset.get_latest_due_date(get_current_time(), project.zone)]
    dates = list_export_dates(dataset.export, dataset, project.directory)
    if selected := [value for value in dates if (first or value) <= value <= (last or value)]:
        return selected
    if dates:
        message = f"There are exports from {dates[0]} to {dates[-1]}, but none in the range"
        raise ExportNotFoundError(f"{message} (--from {first} --to {last}).")
    example = describe_location(dataset.export, last or get_current_time().date())
    raise ExportNotFoundError(f"There is no export such as {example}, for any date. Check EXPORT.")


def _load_training_data(
    exports: PastExports, dates: list[date]
) -> tuple[TrainingLoads, dict[date, str]]:
    """Return the valid loads of `dates`, and the reason for each date that is excluded."""
    loads = exports.read(dates)
    profiles = list(map(profile_load, loads))
    excluded = exports.excluded | suite.find_anomalous_loads(profiles)
    logger.debug("Excluded from training: %s", sorted(map(str, excluded)))
    loads = [load for load in loads if load.day not in excluded]
    profiles = [profile for profile in profiles if profile.load_date not in excluded]
    return TrainingLoads(loads, profiles, list(exports.choices)), excluded


def _build_settings(
    export: str, key: GrainChoice, exports: PastExports, dates: list[date]
) -> dict[str, CommentedValue]:
    settings = {"export": CommentedValue(export)}
    if weekdays := suite.infer_expected_weekdays(dates):
        evidence = f"no export on another day since {dates[0]}"
        settings["expected"] = CommentedValue(weekdays, evidence)
    settings["grain"] = CommentedValue(key.grain, key.grain_evidence)
    settings["mode"] = CommentedValue(key.mode, key.mode_evidence)
    if null_values := exports.null_values:
        settings["null_values"] = CommentedValue(null_values, "found among numbers or dates")
    return settings


def _serialize_column(column: Column) -> str | dict[str, Any]:
    if not (formats := column.format):
        return column.type
    return {"type": column.type, "format": formats if len(formats) > 1 else formats[0]}


def _iter_new_checks(
    past: TrainingLoads, key: GrainChoice, dataset: Dataset
) -> Iterator[CommentedValue]:
    """Yield the suggested checks for which `dataset` has none of that type and those columns."""
    existing = {(c.type, *map(normalize_name, c.get_column_names())) for c in dataset.checks}
    for settings, evidence in suite.suggest_checks(past, key):
        columns = settings.get("columns") or filter(None, [settings.get("column")])
        is_new = (settings["type"], *map(normalize_name, columns)) not in existing
        # ${NAME} in a value would be expanded as a variable.
        if is_new and not VARIABLE_PATTERN.search(str(settings)):
            yield CommentedValue(settings, evidence)


def _format_run_command(project: Project, name: str, dates: list[date]) -> str:
    # Its checks can only pass once the datasets that they read are published.
    names = lineage.sort_datasets(project, [name], with_needs=True)
    arguments = ["nightgate", "run", *dict.fromkeys(project.get_group(n) or n for n in names)]
    if is_dated(project.get_dataset(name).export):
        arguments += ["--from", str(dates[0]), "--to", str(dates[-1])]
    if project.file != Path.cwd() / DEFAULT_PROJECT_FILE:
        arguments += ["--project", str(project.file)]
    return shlex.join(arguments)
