"""Loading and validation of the project file, with a line number for each error."""

import os
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nightgate.checks.base import Check
from nightgate.config.lineage import find_check_cycle
from nightgate.config.project import DEFAULT_PROJECT_FILE, CheckedTable, Project
from nightgate.config.yaml_reader import Document, Location, read_yaml
from nightgate.core.errors import UsageError

VARIABLE_PATTERN = re.compile(r"\$\{(\w+)\}")
SQL_KEYS = ("sql", "query", "where", "metric", "reference", "to_where", "residual", "fail_if")
MAX_REPORTED_ERRORS = 10
TYPE_ERROR_MESSAGES = {
    "dict_type": "keys and values are expected here",
    "model_type": "keys and values are expected here",
    "tuple_type": "a list is expected here, such as [a, b]",
    "string_type": "text is expected here; put quotes around a value that starts with { or [",
}


class ProjectNotFoundError(UsageError):
    """The project file does not exist."""


def load_project(path: Path | str | None = None, *, alerts: bool = True) -> Project:
    """Load the project file. With `alerts=False`, variables under `alerts` may be unset."""
    file = Path(path or DEFAULT_PROJECT_FILE)
    file = file / DEFAULT_PROJECT_FILE if file.is_dir() else file
    if not file.exists():
        raise ProjectNotFoundError(
            f"There is no {file}. Change to the project directory or pass --project FILE; "
            "`nightgate init` starts a project, and `nightgate demo` makes an example."
        )
    return build_project(read_yaml(file), file, alerts=alerts)


def build_project(document: Document, file: Path, *, alerts: bool = True) -> Project:
    """Validate `document` as the project at `file`, or raise `UsageError`."""
    file = file.absolute()
    if not isinstance(document.data, dict):
        raise document.build_error((), "a project file needs `datasets:` at the top level.")
    data = {
        key: _expand_variables(value, (key,), document, strict=alerts or key != "alerts")
        for key, value in document.data.items()
    }
    if isinstance(data.get("alerts"), str):
        data["alerts"] = [data["alerts"]]
    # Python checks are imported from the project directory. Append it, to shadow no library.
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    _import_plugins(data.get("plugins") or [], document)
    try:
        project = Project.model_validate(data)
    except ValidationError as error:
        messages = dict.fromkeys(_format_error(details, document) for details in error.errors())
        raise UsageError("\n".join(list(messages)[:MAX_REPORTED_ERRORS])) from None
    if cycle := find_check_cycle(project):
        names = ", ".join(cycle)
        raise document.build_error(
            ("datasets", cycle[0], "checks"),
            f"the checks of {names} form a cycle, so none can be published first. Publish them "
            f"together with `groups: {{NAME: {{datasets: [{names}]}}}}`, or remove a check.",
        )
    project._file = file
    variable_names = VARIABLE_PATTERN.findall(str(document.data))
    project._variables = {name: os.environ.get(name, "") for name in variable_names}
    if project._variables:
        project._sql_templates = dict(_find_sql_templates(document.data, data))
        _mask_check_names(project)
    return project


def _find_sql_templates(written: Any, resolved: Any, key: object = "") -> Iterator[tuple[str, str]]:
    """Yield (expanded, as written) for each SQL setting that contains a variable."""
    if isinstance(written, dict):
        for child_key, child in written.items():
            if child_key not in ("export", "path") or key in ("datasets", "models", "metrics"):
                yield from _find_sql_templates(child, resolved[child_key], child_key)
    elif isinstance(written, list):
        for child, resolved_child in zip(written, resolved, strict=True):
            yield from _find_sql_templates(child, resolved_child)
    elif key in SQL_KEYS and isinstance(written, str) and written != resolved:
        yield resolved.strip().rstrip(";"), written.strip().rstrip(";")


def _mask_check_names(project: Project) -> None:
    """Name each check after its SQL as written, since names are published to dashboards."""

    def mask_name(check: Check) -> Check:
        masked = {
            key: project._sql_templates[value.strip().rstrip(";")]
            for key, value in vars(check).items()
            if key in SQL_KEYS and isinstance(value, str) and project.has_variables(value)
        }
        if not masked:
            return check
        name = project.mask_sql(check.name) if check.name else check.model_copy(update=masked).title
        return check.model_copy(update={"name": name})

    def mask_names[T: CheckedTable](tables: dict[str, T]) -> None:
        for name, table in tables.items():
            tables[name] = table.model_copy(update={"checks": tuple(map(mask_name, table.checks))})

    mask_names(project.datasets)
    mask_names(project.models)


def _expand_variables(value: Any, location: Location, document: Document, strict: bool) -> Any:
    """Substitute environment variables in `value`, recursively."""

    def expand_child(key: str | int, child: Any) -> Any:
        return _expand_variables(child, (*location, key), document, strict)

    if isinstance(value, list):
        return [expand_child(index, item) for index, item in enumerate(value)]
    if isinstance(value, dict):
        # Keys in these sections are user-defined names, so one with no value is a declaration.
        if len(location) in (1, 3) and location[-1] in ("datasets", "references", "columns"):
            value = {key: {} if item is None else item for key, item in value.items()}
        return {key: expand_child(key, item) for key, item in value.items()}

    def get_variable(match: re.Match[str]) -> str:
        if strict and match[1] not in os.environ:
            raise document.build_error(location, f"the environment variable {match[1]} is not set.")
        return os.environ.get(match[1], match[0])

    return VARIABLE_PATTERN.sub(get_variable, value) if isinstance(value, str) else value


def _import_plugins(modules: Any, document: Document) -> None:
    for module in modules if isinstance(modules, list) else [modules]:
        try:
            import_module(str(module).removesuffix(".py"))
        except Exception as error:
            problem = f"`{module}` cannot be imported. {type(error).__name__}: {error}"
            raise document.build_error(("plugins",), problem) from None


def _format_error(error: ErrorDetails, document: Document) -> str:
    # Never include the input value, which may come from a secret variable.
    location = (*error["loc"], *error.get("ctx", {}).get("location", ()))
    keys = [key for key in location if isinstance(key, str) and key[:1] not in "(["]
    problem = TYPE_ERROR_MESSAGES.get(error["type"]) or error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        fix = ": list the key's columns, or write [] if rows have no key"
        problem = f"`{keys[-1]}` is required{fix if keys[-1] == 'grain' else ''}"
    elif keys and error["type"] != "setting":
        problem = f"{keys[-1]}: {problem}"
    return f"{document.describe_location(location)}: {problem}{'' if problem[-1] in '.?' else '.'}"
