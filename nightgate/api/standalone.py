"""Evaluate data against a suite, with no project, store or Prefect."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date as Date
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Protocol

from nightgate.api.frames import to_arrow
from nightgate.checks.base import Check
from nightgate.checks.results import Report
from nightgate.config.loader import build_project
from nightgate.config.project import Project
from nightgate.config.yaml_reader import Document, parse_yaml, read_yaml
from nightgate.core.schedule import parse_date
from nightgate.pipeline import steps
from nightgate.pipeline.context import LoadRequest, RunContext, get_current_time
from nightgate.warehouse.store import Store


class Frame(Protocol):
    """An Arrow table, a pandas or polars DataFrame, or any other Arrow stream."""

    @property
    def __arrow_c_stream__(self) -> Callable[..., object]: ...


type Data = str | PathLike[str] | Frame | Iterable[Mapping[str, Any]]
type CheckLike = Check | Mapping[str, Any] | Callable[[Any], object]
type Suite = str | PathLike[str] | Mapping[str, Any] | Sequence[CheckLike]

PROJECT_SETTINGS = ("references", "timezone", "plugins", "samples", "memory_limit", "query_timeout")
NO_FILE = "(given)"


def judge(
    data: Data,
    suite: Suite = (),
    *,
    references: Mapping[str, Data] | None = None,
    timezone: str | None = None,
    date: Date | str | None = None,
    name: str = "data",
) -> Report:
    """Judge `data` as the load of `date`, which is today unless given. Nothing is stored.

    `suite` is a list of checks, or a dataset's block of the project file: as a dict, as YAML
    text, or in a YAML file. SQL knows the data as `name`, and each reference by its key.
    """
    references = references or {}
    project = _build_suite_project(suite, name, references, timezone)
    tables = {**references, name: data}
    in_memory_tables = {
        key: to_arrow(table) for key, table in tables.items() if _to_path(table) is None
    }
    file = _to_path(data)
    dataset = project.datasets[name]
    load_date = (
        dataset.get_latest_due_date(get_current_time(), project.zone)
        if date is None
        else parse_date(date)
    )
    store = Store.create_empty(project.home_path)
    context = RunContext(project, store, in_memory_tables=in_memory_tables)
    return steps.check_load(context, LoadRequest(name, load_date, (file,) if file else ()))


def _to_path(value: object) -> Path | None:
    return Path(fspath(value)).absolute() if isinstance(value, str | PathLike) else None


class _SuiteAsProject(Document):
    """A suite wrapped as a project file. Error locations refer to the original suite."""

    def __init__(self, suite: Document, data: dict[str, Any]) -> None:
        super().__init__(suite.name, data)
        self.suite = suite

    def describe_location(self, location: Sequence[str | int]) -> str:
        suite_location = location[2:] if location and location[0] == "datasets" else location
        if not isinstance(self.suite.data, Mapping):
            suite_location = suite_location[1:]
        if self.suite.lines:
            return self.suite.describe_location(suite_location)
        return self.name + "".join(f"[{key!r}]" for key in suite_location)


def _build_suite_project(
    suite: Suite, name: str, references: Mapping[str, Data], timezone: str | None
) -> Project:
    document, file = _read_suite(suite)
    dataset_settings = _get_dataset_settings(document)
    project_settings = {
        key: dataset_settings.pop(key) for key in PROJECT_SETTINGS if key in dataset_settings
    }
    project_settings["datasets"] = {name: {"export": NO_FILE, "grain": []} | dataset_settings}
    if timezone:
        project_settings["timezone"] = timezone
    declared = project_settings.setdefault("references", {})
    for key, table in references.items():
        settings = declared.get(key) or {} if isinstance(declared, dict) else None
        if not isinstance(settings, dict):
            raise document.build_error(
                ["references"], "write references as {name: {columns: ...}}."
            )
        project_settings["references"] = project_settings["references"] | {
            key: settings | {"path": str(_to_path(table) or NO_FILE)}
        }
    return build_project(_SuiteAsProject(document, project_settings), file)


def _read_suite(suite: Suite) -> tuple[Document, Path]:
    """Return the suite's document, and the file that its paths are relative to."""
    if isinstance(suite, str) and ("\n" in suite or not suite.endswith((".yml", ".yaml"))):
        return parse_yaml(suite, "suite"), Path("suite")
    if isinstance(suite, str | PathLike):
        return read_yaml(Path(suite)), Path(suite)
    return Document("suite", suite), Path("suite")


def _get_dataset_settings(document: Document) -> dict[str, Any]:
    suite, wrapper = document.data, _SuiteAsProject(document, {})
    if isinstance(suite, list | tuple):
        suite = {"checks": suite}
    if not isinstance(suite, Mapping) or "type" in suite:
        raise wrapper.build_error(
            (), "give a list of checks, a dict with `checks`, or a .yml file."
        )
    if "datasets" in suite:
        raise wrapper.build_error(
            (), "this is a whole project. Use Gate(path).check(dataset, file)."
        )
    dataset_settings = dict(suite)
    if isinstance(dataset_settings.get("checks"), list | tuple):
        dataset_settings["checks"] = [
            _normalize_check(check) for check in dataset_settings["checks"]
        ]
    return dataset_settings


def _normalize_check(check: object) -> object:
    if callable(check) and not isinstance(check, type):
        return {"type": "python", "function": check}
    return dict(check) if isinstance(check, Mapping) else check
