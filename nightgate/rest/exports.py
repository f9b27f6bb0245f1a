"""The allowlist of files that a request may name: the dataset's own exports."""

from collections.abc import Iterator, Sequence
from os.path import normpath
from pathlib import Path

from nightgate.config.project import Project
from nightgate.core.errors import UsageError
from nightgate.ingest.sources import patterns
from nightgate.ingest.sources.filesystems import LocalFileSystem


class ForbiddenFileError(UsageError):
    """A file is not one of the dataset's exports. The message hides whether it exists."""


def resolve_exports(project: Project, dataset: str, names: Sequence[str]) -> list[Path]:
    """Return the exports that `names` identify, or raise `ForbiddenFileError`.

    A name is only compared with the existing exports, and is never opened.
    """
    exports = {normpath(file): file for file in _iter_exports(project, dataset)} if names else {}
    try:
        return [exports[normpath(project.directory / name)] for name in names]
    except KeyError as error:
        raise ForbiddenFileError(
            f"A request may name only the local files that match the `export` of {dataset}, for "
            "any date and with any text after the date. Give the path from the project's directory."
        ) from error


def _iter_exports(project: Project, dataset: str) -> Iterator[Path]:
    location = project.get_dataset(dataset).export
    if not isinstance(location, str) or patterns.is_url(location):
        return
    filesystem = LocalFileSystem(project.directory)
    directory, relative_pattern = filesystem.locate(location.rstrip("/"))
    prefix = patterns.to_date_glob(relative_pattern).partition("*")[0]
    root = Path(directory + prefix.rpartition("/")[0])
    if placeholders := list(patterns.DATE.finditer(relative_pattern)):
        end = placeholders[-1].end()
        relative_pattern = f"{relative_pattern[:end]}*{relative_pattern[end:].removeprefix('*')}"
    # An export may be a directory of parts.
    for pattern in (relative_pattern, f"{relative_pattern}/*"):
        for entry in filesystem.matches(directory, patterns.to_date_glob(pattern)):
            file = Path(entry.path)
            is_dated = not placeholders or patterns.extract_date(entry.path, pattern)
            # A symbolic link could point outside the export directory.
            is_direct = file.resolve() == root.resolve() / file.relative_to(root)
            if is_dated and is_direct and not entry.is_directory and _is_data(project, file):
                yield file


def _is_data(project: Project, file: Path) -> bool:
    """Return whether `file` is neither the project file nor in the store, which `*` can match."""
    resolved, home = file.resolve(), project.home_path.resolve()
    return resolved != project.file.resolve() and not resolved.is_relative_to(home)
