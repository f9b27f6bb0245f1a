"""Writing report pages to a directory that may contain other files."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from nightgate.core.errors import UsageError
from nightgate.core.files import write_atomically

logger = logging.getLogger(__name__)

Pages = dict[str, Callable[[], str]]
"""The render function of each page, by its path in the report."""

INDEX = "index.html"
SUBDIRECTORY = "nights"


class OutputConflictError(UsageError):
    """A path that the report needs is occupied by a file that Nightgate did not write."""


def write_pages(pages: Pages, output_directory: Path) -> Path:
    """Replace the report in `output_directory`, and return the path of its index page.

    Raise `OutputConflictError` rather than overwrite a file that Nightgate did not write.
    """
    for name in pages:
        if os.path.lexists(file := output_directory / name) and not _is_generated(
            output_directory, name
        ):
            raise OutputConflictError(
                f"{file} is not a page that Nightgate wrote, so nothing was written. "
                "Move it, or give another directory with --out."
            )
    for directory in (output_directory, output_directory / SUBDIRECTORY):
        if os.path.lexists(directory) and not directory.is_dir():
            raise OutputConflictError(f"{directory} is not a directory. Move it, or change --out.")
        directory.mkdir(parents=True, exist_ok=True)
    # Write the index page last, so that its links are never broken.
    for name in sorted(pages, key=lambda name: name == INDEX):
        logger.debug("Writing report page %s", name)
        write_atomically(output_directory / name, _build_signature(name) + pages[name]().encode())
    # A page from an earlier report could contain values that are now private or deleted.
    for file in (output_directory / SUBDIRECTORY).glob("*.html"):
        name = file.relative_to(output_directory).as_posix()
        if name not in pages and _is_generated(output_directory, name):
            file.unlink(missing_ok=True)
    return output_directory / INDEX


def _build_signature(name: str) -> bytes:
    """Return the page's first line. It includes `name`, so that a user's copy does not match."""
    return f"<!-- Nightgate writes and replaces this page: {name} -->\n".encode()


def _is_generated(output_directory: Path, name: str) -> bool:
    file, signature = output_directory / name, _build_signature(name)
    if file.is_symlink() or not file.is_file():
        return False
    with file.open("rb") as page:
        return page.read(len(signature)) == signature
